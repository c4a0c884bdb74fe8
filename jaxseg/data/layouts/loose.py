"""Scans to predict whose names only the model can explain: x_0000, or for a model of one channel, plain x."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from jaxseg.data import nifti
from jaxseg.data.cases import CHANNELS, CT_CHANNELS, Case, nifti_stem
from jaxseg.data.layouts import folders, nnunet
from jaxseg.data.layouts.listing import Roles, gather, niftis_in
from jaxseg.data.task import Task
from jaxseg.errors import UserError

_NUMBERED = re.compile(r"(.+)_(\d{4})")
_MASK = re.compile(r"(.*[_-])?(seg|dseg|gtv|gt|msk|\w*mask|labels?|roi|truth)", re.IGNORECASE)


def no_inputs(path: Path, task: Task, cause: str = "found no scans for it") -> UserError:
    names = [" and ".join(f"x_{name}.nii.gz" for name in task.channels)]
    if len(task.channels) == 1:
        names += ["x_0000.nii.gz", "x.nii.gz"]
    elif task.numbered:
        names += [f"x_0000.nii.gz and so on for {', '.join(task.numbered)}"]
    return UserError(
        f"{path}: the model takes {', '.join(task.channels)}, but {cause}. Give a folder with {', or '.join(names)}; "
        "a data set with its dataset.json; or a CSV manifest with the columns case and one for each channel"
    )


def one_file(path: Path, task: Task) -> Case:
    stem = nifti_stem(path.name) or path.stem
    if len(task.channels) > 1:
        raise no_inputs(path, task, "this is one file")
    (channel,) = task.channels
    case_id, role = folders.split_name(stem, task.channels)
    if role == channel:
        return gather(case_id or path.parent.name, [(channel, path)])
    if role and (channel in (*CHANNELS, *CT_CHANNELS) or _MASK.fullmatch(stem)):
        raise no_inputs(path, task, f"this is named as a {role}")
    return gather(stem.removesuffix("_0000"), [(channel, path)])


def in_folder(folder: Path, task: Task, named: Sequence[Case]) -> list[Case]:
    """The cases besides those `named` ones. Other folders may hold anything, so only a case's own is looked into."""
    taken = {case.id for case in named if case.channels}
    if folder.name in taken:
        return []
    stems = niftis_in(folder) | {
        path: stem
        for path in sorted(folder.glob("*/*_[0-9][0-9][0-9][0-9].nii*"))
        if (stem := nifti_stem(path.name)) and stem[:-5] == path.parent.name
    }
    used = {path for case in named for path in case.files}
    stems = {path: stem for path, stem in stems.items() if path not in used and not _MASK.fullmatch(stem)}
    cases = _numbered(folder, stems, task, taken)
    if len(task.channels) == 1:
        used = {path for case in cases for path in case.files}
        owners = tuple(f"{name}{mark}" for name in (*taken, *(case.id for case in cases)) for mark in "_-.")
        for path, stem in stems.items():
            if path in used or _is_output(path):
                continue
            if f"{stem}.".startswith(owners):
                logging.getLogger("jaxseg").warning(f"{path}: skipped, as it is named as another file of a case")
            else:
                cases.append(gather(stem, [(task.channels[0], path)]))
    return cases


def _numbered(folder: Path, stems: dict[Path, str], task: Task, taken: set[str]) -> list[Case]:
    groups: dict[str, list[tuple[int, Path]]] = defaultdict(list)
    for path, stem in stems.items():
        if match := _NUMBERED.fullmatch(stem):
            groups[match[1]].append((int(match[2]), path))
    # Ids can end in four digits too: case_0001 to case_0050 are fifty cases.
    groups = {
        name: files
        for name, files in groups.items()
        if name not in taken and max(files)[0] < max(10, len(task.channels))
    }
    described = (folder / "dataset.json").is_file() and groups
    order = nnunet.channels(folder / "dataset.json")[0] if described else task.numbered
    if len(order or task.channels) == 1:
        order = order or task.channels
        groups = {name: files for name, files in groups.items() if min(files)[0] == 0}
    if groups and not order and not taken:
        raise no_inputs(folder, task, "it does not record which of them _0000, _0001 and so on stand for")
    cases = []
    for name, files in groups.items() if order else ():
        if (last := max(files))[0] >= len(order):
            raise no_inputs(folder, task, f"{last[1].name} is numbered as a further channel")
        roles: Roles = [(order[number], path) for number, path in files]
        cases.append(gather(name, roles))
    return cases


def _is_output(path: Path) -> bool:
    with suppress(UserError):
        return nifti.recorded_coding(nifti.read_header(path)) is not None
    return False
