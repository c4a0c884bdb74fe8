"""The scans and labels under a folder, and how some of them become a case."""

import os
from collections import deque
from collections.abc import Collection, Iterable
from pathlib import Path

from jaxseg.data.cases import CHANNELS, CT_CHANNELS, Case, channel_name, nifti_stem, patient_of, scan_stem
from jaxseg.errors import UserError

LABEL = "label"

Listing = dict[Path, dict[Path, str]]
"""The scans and labels in each folder, with their names less the ending."""
Roles = list[tuple[str, Path]]
"""Files, each with a channel's name or LABEL."""


def niftis_in(folder: Path) -> dict[Path, str]:
    """With NRRD and MHA files, unless a NIfTI file has the same name: converters leave their sources behind."""
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    stems = {path: stem for path in paths if (stem := scan_stem(path.name)) and not os.path.isdir(path)}
    converted = {nifti_stem(path.name) for path in stems}
    copies = {path for path, stem in stems.items() if stem in converted and not nifti_stem(path.name)}
    return {path: stem for path, stem in stems.items() if path not in copies or is_segmentation(path)}


def is_segmentation(path: Path) -> bool:
    """Whether 3D Slicer saved it as one, which makes it a label whatever the rest of its name."""
    return path.name.lower().endswith(".seg.nrrd")


def walk(root: Path) -> Listing:
    """Each folder once, however many links lead to it, and under its own name rather than a link's."""
    listing: Listing = {}
    seen = {_identity(above) for above in root.resolve().parents}
    waiting = deque([root])
    while waiting:
        folder = waiting.pop()
        try:
            if (identity := _identity(folder)) in seen:
                continue
            seen.add(identity)
            listing[folder] = niftis_in(folder)
            with os.scandir(folder) as entries:
                for entry in sorted(entries, key=lambda entry: entry.name):
                    if entry.name.startswith((".", "__MACOSX", "@eaDir", "lost+found")):
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        waiting.append(folder / entry.name)
                    elif entry.is_symlink() and os.path.isdir(entry):
                        waiting.appendleft(folder / entry.name)
        except OSError as error:
            raise UserError(f"{str(folder)[:300]}: cannot be searched: {error.strerror}") from error
    return dict(sorted(listing.items(), key=lambda item: item[0].parts))


def _identity(folder: Path) -> object:
    status = folder.stat()
    return (status.st_dev, status.st_ino) if status.st_ino else folder.resolve()  # Some network drives give no inodes.


def channel_of(suffix: str, others: Collection[str] = ()) -> str | None:
    """The channel that the end of a file's name stands for, among the known ones and `others`."""
    name = channel_name(suffix)
    return name if name in CHANNELS or name in CT_CHANNELS or name in others else None


def gather(case_id: str, roles: Iterable[tuple[str, Path]]) -> Case:
    paths: dict[str, Path] = {}
    faults: list[str] = []
    label_faults: list[str] = []
    for role, path in roles:
        if paths.setdefault(role, path) != path:
            fault = f"both {paths[role]} and {path} could be its {role}; remove one, or use a CSV manifest"
            (label_faults if role == LABEL else faults).append(fault)
    label = paths.pop(LABEL, None)
    return Case(case_id, patient_of(case_id), paths, label, faults=tuple(faults), label_faults=tuple(label_faults))
