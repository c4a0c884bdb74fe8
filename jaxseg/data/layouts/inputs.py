"""All that one call of `predict` is given: files of any layout, DICOM studies, and masks of their brains."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from jaxseg.data.cases import BRAIN_MASK, Case, Dataset, channel_name
from jaxseg.data.layouts import find_inputs, manifest, studies, with_output_coding
from jaxseg.data.layouts.listing import niftis_in
from jaxseg.data.task import Task
from jaxseg.errors import UserError, require


@dataclass(frozen=True)
class Options:
    labels: str | None = None
    assigned: Sequence[str] = ()
    """Each as CHANNEL=SERIES."""
    name: str | None = None
    """For the one case."""
    brain_mask: Path | None = None
    """A file for the one case, or a folder with a file for each."""


def find(paths: Sequence[Path], task: Task, options: Options) -> list[Dataset]:
    asked = _asked(options.assigned, task)
    found = {path: _converted(path, task, options) for path in paths}
    datasets = [dataset for path in paths if (dataset := found[path])]
    if dicom := [path for path in found if not found[path]]:
        cases = tuple(studies.read(dicom, task.channels, asked))
        datasets.append(with_output_coding(Dataset("DICOM", cases, task.channels), task, options.labels))
    require(dicom or not asked, f"--channel chooses among DICOM series, and {paths[0]} has none")
    count = sum(len(dataset.cases) for dataset in datasets)
    require(count == 1 or not options.name, f"--name is for one case, and the inputs hold {count}")
    if faults := options.name and manifest.id_faults(options.name, Path("--name")):
        raise UserError(faults[0])
    mask = options.brain_mask
    require(not mask or mask.exists(), f"{mask}: no such file or folder")
    if mask and mask.is_file() and count > 1:
        raise UserError(f"{mask}: is one mask, and the inputs hold {count} cases; give a folder of <case>.nii.gz files")
    masks = {stem: path for path, stem in niftis_in(mask).items()} if mask else {}

    def completed(case: Case) -> Case:
        case = replace(case, id=options.name or case.id, brain_mask=case.channels.get(BRAIN_MASK))
        if mask and not (own := mask if mask.is_file() else masks.get(case.id)):
            return replace(case, faults=(*case.faults, f"{mask} has no {case.id}.nii.gz"))
        return replace(case, brain_mask=own) if mask else case

    return [replace(dataset, cases=tuple(map(completed, dataset.cases))) for dataset in datasets]


def _converted(path: Path, task: Task, options: Options) -> Dataset | None:
    """None for DICOM. Where there is both, that is read if series are chosen, or the other files make no whole case."""
    try:
        dataset = find_inputs(path, task, options.labels)
    except UserError:
        if any(studies.files_in(path)):
            return None
        raise
    whole = any(case.channels.keys() >= set(task.channels) for case in dataset.cases)
    if dicom := next(studies.files_in(path), None):
        if options.assigned or not whole:
            return None
        logging.getLogger("jaxseg").warning(
            f"{path}: its DICOM files, such as those in {dicom.parent}, are left out, as its other files make a case; "
            "to read them, name their own folder, or give --channel"
        )
    return dataset


def _asked(assignments: Sequence[str], task: Task) -> dict[str, str]:
    asked = {}
    for assignment in assignments:
        name, _, series = assignment.partition("=")
        require(
            series and channel_name(name) in task.channels,
            f"--channel {assignment}: expected CHANNEL=SERIES, with one of {', '.join(task.channels)}",
        )
        asked[channel_name(name)] = series.strip()
    return asked
