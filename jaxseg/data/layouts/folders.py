"""Layouts in which the names of files say what they hold: BraTS, BIDS and WMH."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxseg.data.cases import (
    BRATS_CHANNELS,
    CHANNELS,
    Case,
    Dataset,
    channel_name,
    in_model_order,
    nifti_stem,
    patient_of,
)
from jaxseg.data.codings import CODINGS

_LABEL = "label"
_SUFFIXED = re.compile(r"(?:(?P<id>.+)[_-])?(?P<suffix>[a-z0-9]+)", re.IGNORECASE)
_BIDS = re.compile(r"(?P<id>sub-[a-z0-9]+(?:_ses-[a-z0-9]+)?)(?P<entities>.*)[_-](?P<suffix>[a-z0-9]+)", re.IGNORECASE)
_BRATS_ID = re.compile(r"brats(\d+_.+_\d+|2021_\d+|-[a-z]+-\d+-\d+)", re.IGNORECASE)

Listing = dict[Path, dict[Path, str]]
"""The NIfTI files in each folder, with their names less the ending."""
Roles = list[tuple[str, Path]]


def read(root: Path) -> Dataset:
    listing = dict(_walk(root, set()))
    if cases := tuple(_wmh(listing)):
        return Dataset("WMH", cases, ("flair", "t1"), CODINGS["wmh"])
    layout, cases = "BIDS", tuple(_bids(root, listing))
    if not cases:
        layout, cases = "BraTS", tuple(_brats(listing))
    channels = {name for case in cases for name in case.channels}
    if channels and any(_BRATS_ID.fullmatch(case.id) for case in cases):
        channels.update(BRATS_CHANNELS)
    return Dataset(layout, cases, in_model_order(channels))


def flat_labels(folder: Path) -> tuple[Case, ...]:
    """Label files named `<case>` or `<case>_seg`, side by side."""
    stems = niftis_in(folder)
    ids = {path: re.sub(r"[_-](seg|gtv|msk)$", "", stem, flags=re.IGNORECASE) for path, stem in stems.items()}
    if any(case_id in (folder.absolute().name, "wmh") for case_id in ids.values()):
        return ()  # one case's own folder, where other files are strays
    return tuple(Case(case_id, patient_of(case_id), {}, path) for path, case_id in ids.items())


def niftis_in(folder: Path) -> dict[Path, str]:
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    return {path: stem for path in paths if (stem := nifti_stem(path.name)) and not path.is_dir()}


def gather(case_id: str, roles: Iterable[tuple[str, Path]]) -> Case:
    """A case from its files and the role of each: a channel's name, or "label"."""
    paths: dict[str, Path] = {}
    faults: list[str] = []
    label_faults: list[str] = []
    for role, path in roles:
        if paths.setdefault(role, path) != path:
            fault = f"both {paths[role]} and {path} could be its {role}; remove one, or use a CSV manifest"
            (label_faults if role == _LABEL else faults).append(fault)
    label = paths.pop(_LABEL, None)
    return Case(case_id, patient_of(case_id), paths, label, faults=tuple(faults), label_faults=tuple(label_faults))


def _walk(folder: Path, ancestors: set[Path]) -> Iterator[tuple[Path, dict[Path, str]]]:
    real = folder.resolve()
    if real in ancestors:  # a link back up the tree
        return
    yield folder, niftis_in(folder)
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.is_dir() and not entry.name.startswith((".", "__MACOSX", "@eaDir", "lost+found")):
            yield from _walk(folder / entry.name, ancestors | {real})


def _role(suffix: str, labels: tuple[str, ...]) -> str | None:
    name = channel_name(suffix)
    return _LABEL if name in labels else name if name in CHANNELS else None


def _brats(listing: Listing) -> Iterator[Case]:
    parents = {folder.parent for folder in listing}
    for folder, stems in listing.items():
        groups: dict[str, Roles] = defaultdict(list)
        for path, stem in stems.items():
            if (match := _SUFFIXED.fullmatch(stem)) and (role := _role(match["suffix"], ("seg", "gtv"))):
                groups[match["id"] or folder.name].append((role, path))
        if folder.name in groups or (not groups and folder not in parents and _BRATS_ID.fullmatch(folder.name)):
            # A case's own folder: files under other ids are strays, bar one truth in Kaggle's copy of BraTS 2020.
            roles = groups[folder.name]
            if all(role != _LABEL for role, _ in roles):
                roles += [(_LABEL, path) for path, stem in stems.items() if stem.endswith("_Segm")]
            groups = {folder.name: roles}
        yield from (gather(case_id, roles) for case_id, roles in groups.items())


def _wmh(listing: Listing) -> Iterator[Case]:
    for folder, stems in listing.items():
        scans = listing.get(folder / "pre") or listing.get(folder / "orig") or {}
        roles = [(stem.lower(), path) for path, stem in scans.items() if stem in ("FLAIR", "T1")]
        roles += [(_LABEL, path) for path, stem in stems.items() if stem == "wmh"]
        if roles:
            yield gather(f"{folder.parent.name}_{folder.name}", roles)


def _bids(root: Path, listing: Listing) -> Iterator[Case]:
    scans: dict[str, Roles] = defaultdict(list)
    labels: dict[str, Roles] = defaultdict(list)
    for case_id, role, path in _bids_files(listing):
        if role == _LABEL:
            labels[case_id].append((role, path))
        elif not {"derivatives", "sourcedata"} & set(path.relative_to(root).parts):
            scans[case_id].append((role, path))
    if scans and not labels:
        # Given rawdata, a subject or a session, the masks are higher up.
        top = root
        while top.name == "rawdata" or top.name.startswith(("sub-", "ses-")):
            top = top.parent
        if top != root and (top / "derivatives").is_dir():
            for case_id, role, path in _bids_files(dict(_walk(top / "derivatives", set()))):
                if role == _LABEL and case_id in scans:
                    labels[case_id].append((role, path))
    return (gather(case_id, scans[case_id] + labels[case_id]) for case_id in sorted(scans.keys() | labels.keys()))


def _bids_files(listing: Listing) -> Iterator[tuple[str, str, Path]]:
    for stems in listing.values():
        for path, stem in stems.items():
            if match := _BIDS.fullmatch(stem):
                # A plain mask is usually the brain's.
                masks = ("mask", "roi", "dseg") if "lesion" in match["entities"].lower() else ()
                role = _role(match["suffix"], ("msk", "seg", *masks))
                if role:
                    yield match["id"], "t1ce" if role == "t1" and "_ce-" in match["entities"] else role, path
