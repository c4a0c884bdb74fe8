"""Scans to predict whose names only the model can explain: x_0000, or for a model of one channel, plain x."""

import logging
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from jaxseg.data import nifti
from jaxseg.data.cases import UNSPECIFIC_CHANNELS, Case, Dataset, in_model_order, scan_stem
from jaxseg.data.layouts import folders, nnunet
from jaxseg.data.layouts.listing import LABEL, gather, is_segmentation, niftis_in
from jaxseg.data.task import Task
from jaxseg.errors import UserError

_NUMBERED = re.compile(r"(.+)_(\d{4})")
_MASK = re.compile(r"(.*[_-])?(seg|dseg|gtv|gt|msk|\w*mask|labels?|roi|truth)", re.IGNORECASE)

_log = logging.getLogger("jaxseg")


def no_inputs(path: Path, task: Task, cause: str = "found no scans for it") -> UserError:
    names = [" and ".join(f"x_{name}.nii.gz" for name in task.channels)]
    if len(task.channels) == 1:
        names += ["x_0000.nii.gz", "x.nii.gz"]
    else:
        names += [f"x_0000.nii.gz and so on for {', '.join(task.numbered or task.channels)}"]
    return UserError(
        f"{path}: the model takes {', '.join(task.channels)}, but {cause}. Give a folder with {', or '.join(names)}; "
        "a data set with its dataset.json; or a CSV manifest with the columns case and one for each channel"
    )


def one_file(path: Path, task: Task) -> Case:
    stem = scan_stem(path.name) or path.stem
    if len(task.channels) > 1:
        raise no_inputs(path, task, "this is one file")
    (channel,) = task.channels
    case_id, role = (None, LABEL) if is_segmentation(path) else folders.split_name(stem, task.channels)
    if role == channel:
        return gather(case_id or path.parent.name, [(channel, path)])
    if role and (role == LABEL or channel not in UNSPECIFIC_CHANNELS):
        raise no_inputs(path, task, f"this is named as a {role}")
    return gather(stem.removesuffix("_0000"), [(channel, path)])


def extend(dataset: Dataset, folder: Path, task: Task) -> Dataset:
    """With the scans that no layout took. Other folders may hold anything, so only a case's own is looked into."""
    named = [case for case in dataset.cases if case.channels]
    channel, *further = task.channels
    if not further and channel in UNSPECIFIC_CHANNELS and len(dataset.channels) == 1:
        named = [replace(case, channels=dict.fromkeys(task.channels, case.files[0])) for case in named]
    stems = niftis_in(folder) | {
        path: stem
        for path in sorted(folder.glob("*/*_[0-9][0-9][0-9][0-9].*"))
        if (stem := scan_stem(path.name)) and stem[:-5] == path.parent.name
    }
    used = {path for case in dataset.cases for path in case.files}
    used |= set(filter(is_segmentation, stems))
    stems = {path: stem for path, stem in stems.items() if path not in used and not _MASK.fullmatch(stem)}
    found = [] if any(set(task.channels) & set(case.channels) for case in named) else _numbered(folder, stems, task)
    used = {path for case in found for path in case.files}
    plain = [path for path in stems if not further and path not in used and not _is_output(path)]
    if plain and (named or found):
        _log.warning(
            f"{folder}: skipping {len(plain)} files that are not named as its other scans are, such as {plain[0].name}"
        )
    elif plain:
        found = [gather(stems[path], [(channel, path)]) for path in plain]
    cases = (*named, *found) if found or channel in UNSPECIFIC_CHANNELS else dataset.cases
    return replace(dataset, cases=cases, channels=in_model_order(name for case in cases for name in case.channels))


def _numbered(folder: Path, stems: dict[Path, str], task: Task) -> list[Case]:
    groups: dict[str, list[tuple[int, Path]]] = defaultdict(list)
    for path, stem in stems.items():
        if match := _NUMBERED.fullmatch(stem):
            groups[match[1]].append((int(match[2]), path))
    # Ids can end in four digits too: case_0001 and case_0002 are two cases, and so are case_0000 to case_0050.
    groups = {name: files for name, files in groups.items() if max(files)[0] < max(10, len(task.channels))}
    if not groups:
        return []
    order = nnunet.channels(folder / "dataset.json")[0] if (folder / "dataset.json").is_file() else task.numbered
    if len(order or task.channels) == 1:
        order = order or task.channels
        groups = {name: files for name, files in groups.items() if min(files)[0] == 0}
    if not order:
        order = task.channels
        _log.warning(
            f"{folder}: taking _0000, _0001 and so on as {', '.join(order)}, the order of the model's channels; "
            'for another, put a dataset.json with "channel_names" in the folder'
        )
    if extra := [path for files in groups.values() for number, path in files if number >= len(order)]:
        raise no_inputs(folder, task, f"{extra[0].name} is numbered as a further channel")
    return [gather(name, [(order[number], path) for number, path in files]) for name, files in groups.items()]


def _is_output(path: Path) -> bool:
    with suppress(UserError):
        return nifti.recorded_coding(nifti.read_header(path)) is not None
    return False
