"""Layouts in which the names of files say what they hold: BraTS and its like, and WMH."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxseg.data.cases import (
    BRATS_CHANNELS,
    CHANNELS,
    CT_CHANNELS,
    Case,
    Dataset,
    in_model_order,
    normalisations_by_name,
    patient_of,
)
from jaxseg.data.codings import CODINGS
from jaxseg.data.layouts import bids
from jaxseg.data.layouts.listing import LABEL, Listing, Roles, channel_of, gather, is_segmentation, niftis_in, walk

_SUFFIXED = re.compile(r"(?:(?P<id>.+)[_-])?(?P<suffix>[a-z0-9]+)", re.IGNORECASE)
_BRATS_ID = re.compile(r"brats(\d+_.+_\d+|2021_\d+|-[a-z]+-\d+-\d+)", re.IGNORECASE)


def read(root: Path, *, labelled: bool, wanted: Sequence[str] = ()) -> Dataset:
    """`wanted` are a model's channels, whose names identify files as the known ones do."""
    listing = walk(root)
    if cases := tuple(_wmh(listing)):
        return Dataset("WMH", cases, ("flair", "t1"), CODINGS["wmh"])
    layout, (cases, coding) = "BIDS", bids.read(root, listing, labelled=labelled, wanted=wanted)
    if not cases:
        layout, cases = "BraTS", tuple(_brats(listing, wanted))
    channels = {name for case in cases for name in case.channels}
    if channels - set(CT_CHANNELS):
        # A CT that only some of the patients had is no channel of an MRI study.
        channels -= {name for name in CT_CHANNELS for case in cases if name not in case.channels}
        if any(_BRATS_ID.fullmatch(case.id) for case in cases):
            channels.update(BRATS_CHANNELS)
    return Dataset(layout, cases, in_model_order(channels), coding, normalisations=normalisations_by_name(channels))


def flat_labels(folder: Path) -> tuple[Case, ...]:
    """Label files named `<case>` or `<case>_seg`, side by side."""
    stems = niftis_in(folder)
    ids = {path: re.sub(r"[_-](seg|gtv|msk)$", "", stem, flags=re.IGNORECASE) for path, stem in stems.items()}
    if any(case_id in (folder.absolute().name, "wmh") for case_id in ids.values()):
        return ()  # one case's own folder, where other files are strays
    return tuple(Case(case_id, patient_of(case_id), {}, path) for path, case_id in ids.items())


def split_name(stem: str, wanted: Sequence[str] = ()) -> tuple[str | None, str | None]:
    """The id, if there is one, and the role that a file's name ends with."""
    for name in sorted(set(wanted) - CHANNELS.keys(), key=len, reverse=True):
        spelled = "[ _-]?".join(map(re.escape, re.split("[ _-]", name)))
        if match := re.fullmatch(f"(?:(.+)[_-])?{spelled}", stem, re.IGNORECASE):
            return match[1], name
    if not (match := _SUFFIXED.fullmatch(stem)):
        return None, None
    return match["id"], LABEL if match["suffix"].lower() in ("seg", "gtv") else channel_of(match["suffix"])


def _brats(listing: Listing, wanted: Sequence[str]) -> Iterator[Case]:
    parents = {folder.parent for folder in listing}
    for folder, stems in listing.items():
        groups: dict[str, Roles] = defaultdict(list)
        drawn = []
        for path, stem in stems.items():
            case_id, role = split_name(stem, wanted)
            if is_segmentation(path) and role != LABEL:
                drawn.append(path)
            elif role:
                groups[case_id or folder.name].append((role, path))
        for case_id, roles in groups.items():
            if all(role != LABEL for role, _ in roles):
                own = [path for path in drawn if case_id in (stems[path], split_name(stems[path], wanted)[0])]
                roles += [(LABEL, path) for path in own or (drawn if list(groups) == [folder.name] else ())]
        if folder.name in groups or (not groups and folder not in parents and _BRATS_ID.fullmatch(folder.name)):
            # A case's own folder: files under other ids are strays, bar one truth in Kaggle's copy of BraTS 2020.
            roles = groups[folder.name]
            if all(role != LABEL for role, _ in roles):
                roles += [(LABEL, path) for path, stem in stems.items() if stem.endswith("_Segm")]
            groups = {folder.name: roles}
        yield from (gather(case_id, roles) for case_id, roles in groups.items())


def _wmh(listing: Listing) -> Iterator[Case]:
    for folder, stems in listing.items():
        scans = listing.get(folder / "pre") or listing.get(folder / "orig") or {}
        roles = [(stem.lower(), path) for path, stem in scans.items() if stem in ("FLAIR", "T1")]
        roles += [(LABEL, path) for path, stem in stems.items() if stem == "wmh"]
        if roles:
            yield gather(f"{folder.parent.name}_{folder.name}", roles)
