"""Finding the cases in a folder or a manifest, whatever its layout."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from jaxseg.data import codings, itk
from jaxseg.data.cases import Case, Dataset, scan_stem, with_one_spelling
from jaxseg.data.layouts import folders, identify, loose, manifest, nnunet
from jaxseg.data.layouts.listing import is_segmentation
from jaxseg.data.task import Coding, Task
from jaxseg.errors import UserError, require

_MANIFESTS = (".csv", ".tsv", ".txt")


def find_dataset(path: Path, coding: str | None = None) -> Dataset:
    """The cases to train on in a case folder, a folder of cases or a CSV manifest. Every one must be complete."""
    dataset = discover(path, labelled=True)
    if not dataset.channels:
        raise no_scans(path)
    _require(dataset, dataset.channels)
    return with_coding(dataset, path, coding)


def find_inputs(path: Path, task: Task, coding: str | None = None) -> Dataset:
    """The cases that a model of `task` is to segment, and their masks' coding. An incomplete one fails when loaded."""
    path = Path(os.path.abspath(path))
    described = path.exists() and nnunet.root_of(path)
    if path.is_file() and not described and (scan_stem(path.name) or path.suffix in (".hdr", ".img")):
        dataset = Dataset("file", (loose.one_file(path, task),), task.channels)
    elif path.is_file() and not described and path.suffix.lower() not in _MANIFESTS:
        raise loose.no_inputs(path, task, "this is no NIfTI, NRRD, MHA or DICOM file, and no manifest")
    else:
        dataset = discover(path, labelled=False, wanted=task.channels)
        if path.is_dir() and not described:
            dataset = _sorted(loose.extend(dataset, path, task))
    if not any(name in case.channels for case in dataset.cases for name in task.channels):
        found = f"the scans here are {', '.join(dataset.channels)}" if dataset.channels else "no scan here is named so"
        raise loose.no_inputs(path, task, found)
    return with_output_coding(dataset, task, coding)


def with_output_coding(dataset: Dataset, task: Task, coding: str | None) -> Dataset:
    # The end of a file's name is no ground to leave the model's coding, and nor is a guess that was wrong in training.
    chosen = codings.named(coding) if coding else dataset.coding or identify.by_ids(dataset)
    fits = chosen and chosen.classes == task.coding.classes
    require(fits or not coding, f"--labels {coding} does not fit {codings.describe(task.coding)}")
    return replace(
        dataset, coding=chosen if chosen and fits and (coding or chosen.name != task.overruled) else task.coding
    )


def find_truths(path: Path, coding: str | None = None) -> tuple[dict[str, Path], Coding]:
    """Each case's label file, and their coding. Takes any layout, with or without scans, or a flat folder of labels."""
    dataset = discover(path, labelled=True)
    nested = any(file.parent != Path(os.path.abspath(path)) for case in dataset.cases for file in case.files)
    if not dataset.channels and not nested and (flat := folders.flat_labels(Path(path))):
        dataset = _sorted(replace(dataset, cases=flat))
    if not dataset.cases:
        raise UserError(f"{path}: found no label files")
    _require(dataset, ())
    return {case.id: case.label for case in dataset.cases if case.label}, _choose_coding(dataset, path, coding)


def discover(path: Path, *, labelled: bool, wanted: Sequence[str] = ()) -> Dataset:
    """What the names of the files say, however incomplete. `labelled` leaves out a layout's own test set."""
    # Absolute but not resolved: ids come from the names of links, not of their targets.
    path = Path(os.path.abspath(path))
    if not path.exists():
        raise UserError(f"{path}: no such file or folder")
    if root := nnunet.root_of(path):
        return _sorted(nnunet.read(root, path, labelled=labelled))
    if path.is_dir():
        return _sorted(folders.read(path, labelled=labelled, wanted=wanted))
    if path.suffix.lower() in _MANIFESTS:
        return _sorted(manifest.read(path))
    raise UserError(f"{path}: give a case folder, a folder of cases or a .csv manifest, not a single file")


def with_coding(dataset: Dataset, path: Path, name: str | None) -> Dataset:
    """With its coding decided, and a record of the one that was passed over for it."""
    coding, guess = _choose_coding(dataset, path, name), dataset.coding or identify.by_names(dataset)
    return replace(dataset, coding=coding, overruled=guess.name if guess and guess.values != coding.values else None)


def _choose_coding(dataset: Dataset, path: Path, name: str | None) -> Coding:
    """The user's choice, else the one that the data set declares, else what its label files show."""
    itk.require_one_numbering(case.label for case in dataset.cases if case.label and is_segmentation(case.label))
    return codings.named(name) if name else dataset.coding or identify.by_labels(dataset, path)


def no_scans(path: Path) -> UserError:
    return UserError(
        f"{path}: found no scans in a known layout (BraTS, BIDS, WMH, or Decathlon and nnU-Net with their "
        "dataset.json); for any other, give a CSV manifest with the columns case, label and one for each channel"
    )


def _sorted(dataset: Dataset) -> Dataset:
    """Cases in order of id, with one spelling for each patient.

    Ids name output files, so they must differ even where the file system ignores case.
    """
    unique: dict[str, Case] = {}
    for case in with_one_spelling(sorted(dataset.cases, key=lambda case: (case.id, not case.channels))):
        first = unique.setdefault(case.id.casefold(), case)
        if first is case:
            continue
        fault = f"{case.files[0] if case.files else 'another case'} has the same id"
        faults, label_faults = ((fault,), ()) if case.channels else ((), (fault,))
        unique[case.id.casefold()] = replace(
            first, faults=first.faults + faults, label_faults=first.label_faults + label_faults
        )
    return replace(dataset, cases=tuple(unique.values()))


def _require(dataset: Dataset, channels: tuple[str, ...]) -> None:
    problems = [problem for case in dataset.cases for problem in case.problems(channels, labelled=True)]
    if problems:
        more = f" (and {len(problems) - 1} more; `jaxseg check` lists them all)" if len(problems) > 1 else ""
        raise UserError(problems[0] + more)
