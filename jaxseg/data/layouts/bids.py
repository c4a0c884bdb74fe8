"""BIDS: a case for each session, or for each run of one, with the mask that is of a lesion."""

import csv
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from jaxseg.data import codings, lattice, nifti
from jaxseg.data.cases import Case, scan_stem
from jaxseg.data.layouts.listing import LABEL, Listing, channel_of, gather, walk
from jaxseg.data.task import Coding
from jaxseg.errors import UserError

_NAME = re.compile(r"(?P<id>sub-[a-z0-9]+(?:_ses-[a-z0-9]+)?)(?P<rest>.*[_-](?P<suffix>[a-z0-9]+))", re.IGNORECASE)
_ACQUISITION = re.compile(r"_((?:task|acq|ce|rec|dir|run|echo|flip|inv|mt|part|chunk|space|res|desc)-[^_]+)")
"""The entities by which two scans of one session and kind can differ."""
_MASK = re.compile(r"(lesions?|tumou?r)?(msk|d?seg|mask|roi)|manual|lesions?", re.IGNORECASE)
_LESION = re.compile(r"lesion|tumou?r|stroke|infarct|wmh|glioma|metasta|ha?emorr", re.IGNORECASE)
_ORGAN = re.compile(
    r"BG|GM|WM|CSF|B|ST|NB|CGM|SGM|BS|CBM|SC|.*(brain|head|skull|face|tissue|matter|cord|canal|disc|vert|spin[ea]"
    r"|ventric|eye|aseg|aparc|ribbon|liver|kidney).*",
    re.IGNORECASE,
)
_OF_A_LESION, _UNNAMED, _OF_ANYTHING, _OF_AN_ORGAN = range(4)

_log = logging.getLogger("jaxseg")


@dataclass(frozen=True)
class _File:
    path: Path
    session: str
    rest: str
    """The name after the subject and session."""
    suffix: str

    @property
    def tags(self) -> list[str]:
        return _ACQUISITION.findall(self.rest)

    def entity(self, key: str) -> str | None:
        return match[1] if (match := re.search(f"_{key}-([^_]+)", self.rest)) else None

    def beside(self, ending: str) -> Path:
        return self.path.with_name(f"{scan_stem(self.path.name)}{ending}")

    def sidecar(self) -> str:
        with suppress(OSError):
            return self.beside(".json").read_text("utf-8", "replace")
        return ""


def read(
    root: Path, listing: Listing, *, labelled: bool, wanted: Sequence[str]
) -> tuple[tuple[Case, ...], Coding | None]:
    """The cases, and the coding if a table gives one."""
    files = list(_files(listing))
    scans = _scans(root, files, wanted)
    masks = [file for file in files if _MASK.fullmatch(file.suffix)]
    top = root
    while top.name in ("rawdata", "anat", "dwi") or top.name.startswith(("sub-", "ses-")):
        top = top.parent
    if scans and top != root and (top / "derivatives").is_dir() and all(_rank(file) > _UNNAMED for file in masks):
        higher = _files(walk(top / "derivatives"))
        masks += [file for file in higher if _MASK.fullmatch(file.suffix) and file.session in scans]

    # Judged over the whole data set: beside others' lesion masks, one subject's plain _seg is of something else.
    ranks = {file: _rank(file) for file in masks}
    best = min([*ranks.values(), _OF_ANYTHING])
    labels, skipped = (_by_session(file for file in masks if (ranks[file] == best) == side) for side in (True, False))
    if labelled and labels and (skipped or best == _OF_ANYTHING):
        others = f", and skipping those like {_example(skipped).name}" if skipped else ""
        _log.warning(f"{root}: taking masks like {_example(labels).name} as the labels{others}")

    cases = []
    for session in sorted(scans.keys() | labels.keys()):
        found = _cases(session, scans.get(session, {}), labels.get(session, []), labelled)
        if session in skipped and session not in labels:
            fault = f"{skipped[session][0].path.name} is not named as a lesion's mask; a CSV manifest can name any file"
            found = [replace(case, label_faults=(fault,)) for case in found]
        cases += found
    return tuple(cases), _tabled_coding(top, [file for file in masks if labelled and ranks[file] == best])


def _files(listing: Listing) -> Iterator[_File]:
    for stems in listing.values():
        for path, stem in stems.items():
            if match := _NAME.fullmatch(stem):
                yield _File(path, match["id"], match["rest"], match["suffix"])


def _by_session(files: Iterable[_File]) -> dict[str, list[_File]]:
    groups: dict[str, list[_File]] = {}
    for file in files:
        groups.setdefault(file.session, []).append(file)
    return groups


def _example(groups: dict[str, list[_File]]) -> Path:
    return groups[min(groups)][0].path


def _scans(root: Path, files: list[_File], wanted: Sequence[str]) -> dict[str, dict[str, list[_File]]]:
    """Each session's 3D scans by channel: the raw ones, or the derived ones of a data set that has no others."""
    named = {
        file: "t1ce" if channel == "t1" and file.entity("ce") else channel
        for file in files
        if (channel := channel_of(file.suffix, wanted)) and file.entity("part") in (None, "mag")
    }
    folders = {file: set(file.path.relative_to(root).parts) for file in named}
    kept = [file for file in named if "sourcedata" not in folders[file]]
    kept = [file for file in kept if "derivatives" not in folders[file]] or kept
    if series := {file for file in kept if nifti.is_series(file.path)}:
        example = min(file.path for file in series)
        _log.warning(f"{root}: skipping {len(series)} 4D series, such as {example.name}; a channel is one 3D volume")
    scans: dict[str, dict[str, list[_File]]] = defaultdict(dict)
    for file in sorted(set(kept) - series, key=lambda file: (len(file.tags), file.path)):
        scans[file.session].setdefault(named[file], []).append(file)
    return dict(scans)


def _rank(mask: _File) -> int:
    """How sure it is that a mask is of a lesion."""
    stated = re.search(r'"Type"\s*:\s*"(\w+)"', mask.sidecar())
    structure = mask.entity("label") or mask.entity("seg")
    words = [word for word in (structure, mask.entity("desc"), stated and stated[1]) if word]
    if structure == "L" or _LESION.search(structure or " ".join((mask.rest, *words))):
        return _OF_A_LESION
    if any(_ORGAN.fullmatch(word) for word in (*words, *re.findall("_([^_-]+)(?=_)", mask.rest))):
        return _OF_AN_ORGAN
    pipeline = re.search(r"/derivatives/([^/]+)/", mask.path.as_posix())
    if _LESION.search(" ".join(words)) or (not structure and mask.suffix.lower() == "msk"):
        return _OF_A_LESION
    if not structure and (mask.suffix.lower() == "seg" or (pipeline and _LESION.search(pipeline[1]))):
        return _UNNAMED
    # A plain mask is usually the brain's.
    return _OF_ANYTHING if mask.suffix.lower() in ("seg", "dseg", "msk") else _OF_AN_ORGAN


def _cases(session: str, channels: dict[str, list[_File]], labels: list[_File], labelled: bool) -> list[Case]:
    """One case for each acquisition. If `labelled`, those that repeat a labelled one are left out."""
    spaces = {None, "orig", *(file.entity("space") for files in channels.values() for file in files)}
    labels = [label for label in labels if label.entity("space") in spaces] or labels
    runs = _runs(channels)
    masks: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    faults: dict[tuple[str, ...], tuple[str, ...]] = {}
    for label in labels:
        first, *others = _runs_of(label, runs)
        masks[first].append(label.path)
        if others:
            names = " or ".join("_".join((session, *tags)) for tags in (first, *others))
            faults[first] = (f"{label.path.name} could be of {names}; start its name with one of these",)
    if labelled and masks and len(masks) < len(runs):
        left = ", ".join("_".join((session, *tags)) for tags in runs if tags not in masks)
        _log.warning(f"skipping {left}, as the session's mask is of another acquisition")
        runs = {tags: runs[tags] for tags in masks}
    cases = []
    for tags, scans in runs.items():
        roles = [*((channel, file.path) for channel, file in scans), *((LABEL, path) for path in masks[tags])]
        case = gather("_".join((session, *tags)), roles)
        cases.append(replace(case, label_faults=case.label_faults + faults.get(tags, ())))
    return cases


_Runs = dict[tuple[str, ...], list[tuple[str, _File]]]


def _runs(channels: dict[str, list[_File]]) -> _Runs:
    """Each acquisition's scans, by the entities that tell it apart. A channel that it lacks comes from the first."""
    own = {
        file: tuple(tag for tag in file.tags if any(tag not in other.tags for other in files))
        for files in channels.values()
        for file in files
    }
    repeated = dict.fromkeys(own[file] for files in channels.values() if len(files) > 1 for file in files)
    return {
        tags: [
            (channel, file)
            for channel, files in channels.items()
            for file in [file for file in files if own[file] == tags] or files[:1]
        ]
        for tags in repeated or [()]
    }


def _runs_of(label: _File, runs: _Runs) -> list[tuple[str, ...]]:
    """The acquisitions that a mask can be of: by its entities, its sidecar and its grid."""
    named = set(label.tags) & {tag for tags in runs for tag in tags}
    found = [tags for tags in runs if set(tags) == named] or [tags for tags in runs if set(tags) > named] or list(runs)
    if len(found) == 1:
        return found
    scans = list(dict.fromkeys(file for tags in found for _, file in runs[tags]))
    scans = [file for file in scans if file.path.name in label.sidecar()] or scans
    scans = [file for file in scans if file.suffix in label.rest.split("_")] or scans
    with suppress(UserError):
        grids = {file: nifti.read_header(file.path).grid for file in scans}
        scans = lattice.hosts_of(nifti.read_header(label.path).grid, grids) or scans
    hosts = {tags: shared for tags in found if (shared := {file for _, file in runs[tags]} & set(scans))}
    return list(hosts)[:1] if set.intersection(*hosts.values()) else list(hosts)


def _tabled_coding(top: Path, labels: list[_File]) -> Coding | None:
    """From the look-up tables of dseg files, each of which is beside its file or inherited from a folder above."""
    tables = set()
    for label in labels:
        folders = [folder for folder in label.path.parents if folder.is_relative_to(top)] * (label.suffix == "dseg")
        words = set(label.beside("").name.split("_"))
        above = (path for folder in folders for path in sorted(folder.glob("*dseg.tsv"), key=lambda p: -len(p.name)))
        tables |= {next((path for path in above if set(path.stem.split("_")) <= words), None)}
    names: dict[int, str] = {}
    for table in (paths := sorted(filter(None, tables))):
        try:
            rows = csv.DictReader(table.read_text("utf-8-sig").splitlines(), delimiter="\t")
            differs = [row for row in rows if names.setdefault(int(row["index"]), row["name"]) != row["name"]]
        except (OSError, KeyError, TypeError, ValueError, csv.Error) as error:
            raise UserError(f"{table}: needs the tab-separated columns index and name") from error
        if differs:
            raise UserError(f"{table}: gives {differs[0]['index']} another name than {paths[0]} does")
    regions = {name: {value for value in names if names[value] == name} for name in names.values()}
    return codings.from_regions(regions, paths[0]) if paths else None
