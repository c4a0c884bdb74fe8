"""Deciding the label coding of a data set that does not declare one. Values alone rarely can."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from jaxseg.data import boxes, nifti
from jaxseg.data.cases import Case, Dataset
from jaxseg.data.codings import CHOICES, CODINGS
from jaxseg.data.task import Coding
from jaxseg.errors import UserError

_COHORT = re.compile(r"brats-(?P<cohort>[a-z-]+)-\d+-(?P<time>\d+)", re.IGNORECASE)
_EARLY = re.compile(r"brats(1[789]|20|2021)_", re.IGNORECASE)
_SAMPLE = 32
"""Label files to look at. A value that only the others hold is refused when they are read."""
_ENOUGH_PED = 20
"""Cases without a 4 that show paediatric data to be from 2023. In 2024 it is oedema, which many cases lack."""
_ENOUGH = 10
"""Cases among which one would have enhancing tumour."""


def by_ids(dataset: Dataset) -> Coding | None:
    """The coding that goes with these ids, if just one does."""
    return _only({_by_id(case) for case in dataset.cases})


def by_names(dataset: Dataset) -> Coding | None:
    """The same, with the ends of file names as a guess where an id says nothing."""
    return _only({_by_id(case) or _by_suffix(case) for case in dataset.cases})


def _only(names: set[str | None]) -> Coding | None:
    names -= {None}
    return CODINGS.get(str(names.pop())) if len(names) == 1 else None


def by_labels(dataset: Dataset, path: Path) -> Coding:
    """The coding of the label files, from their headers, then their cases' ids, then their values."""
    cases = [case for case in dataset.cases if case.label]
    if not cases:
        raise UserError(f"{path}: found no label files")
    sample = cases[:: max(1, len(cases) // _SAMPLE)]

    def undecided(reason: str) -> UserError:
        return UserError(f"{path}: cannot tell how the labels are coded, as {reason}; say with --labels ({CHOICES})")

    def unless_odd(coding: Coding, enough: int = _ENOUGH, nested: bool = True) -> Coding:
        if oddity := _oddity(sample, coding, enough, nested):
            raise undecided(f"the names suggest {coding.name}, but {oddity}")
        return coding

    recorded = {nifti.recorded_coding(header) for header in _headers(sample)}
    if len(recorded) > 1:
        raise undecided("only some of the files record a coding, or they record different ones")
    if coding := next(iter(recorded), None):
        return coding

    editions = {edition: case.id for case in cases if (edition := _by_id(case))}
    if len(editions) > 1:
        raise undecided(f"the cases are of different editions or cohorts: {', '.join(editions.values())}")
    if "PED" in editions:
        if _any_four(cases):
            return CODINGS["brats2024ped"]
        if len(cases) < _ENOUGH_PED:
            raise undecided("these few BraTS-PED cases hold no 4, which fits both brats2023 and brats2024ped")
        return unless_odd(CODINGS["brats2023"], nested=False)  # Many of these tumours have no oedema around them.
    if "GLI" in editions:
        raise undecided(f"the time point and the grid of {editions['GLI']} point to different years")
    if _any_four([case for case in cases if case.id.upper().startswith("BRATS-MET-")]):
        return unless_odd(CODINGS["brats2025met"], enough=1)  # With no 3 anywhere, the 4 may be the enhancing tumour.
    if editions:
        coding = CODINGS[next(iter(editions))]
        return coding if coding.name == "binary" else unless_odd(coding)

    found = {file: {0, *np.unique(values[values != 0]).tolist()} for file, values in _labels(sample)}
    values = set().union(*found.values())
    if not values:
        nifti.read_labels(cases[0].label or path)  # none could be read: say why
    named = by_names(dataset)
    if values <= {0, 1}:
        return CODINGS["binary"]
    if named and values <= set(named.values):
        return unless_odd(named, enough=1)
    if not named and values - {0} == {1, 2, 4}:
        return CODINGS["brats2017"]
    expected = set((named or CODINGS["brats2017"]).values)
    odd = max(found, key=lambda file: len(found[file] - expected))
    raise undecided(f"{odd} holds the values {', '.join(map(str, sorted(found[odd])[:12]))}")


def _any_four(cases: Sequence[Case]) -> bool:
    return any((values == 4).any() for _, values in _labels(cases))


def _oddity(cases: Sequence[Case], coding: Coding, enough: int, nested: bool) -> str | None:
    """Why labels whose values fit a glioma's `coding` are plainly not in it. One usual case ends the search."""
    _, necrosis, oedema, enhancing, *_ = coding.values
    seen: set[int] = set()
    labelled, swapped = 0, None
    for path, values in _labels(cases):
        if not (box := boxes.bounding(values != 0)):
            continue
        labelled += 1
        seen.update(present := np.unique(tumour := values[box]).tolist())
        if enhancing in present:
            if not (nested and _inside_out(np.pad(tumour, 1), necrosis, oedema, enhancing)):
                return None
            swapped = path
    if swapped:
        return f"in {swapped} the value for necrosis surrounds the tumour, and that for oedema is inside it"
    if seen - {0} == {1}:
        return "the labels hold only 0 and 1"
    if labelled >= enough and seen <= {0, *coding.values}:
        return f"no label holds its value for enhancing tumour, {enhancing}"
    return None


def _inside_out(tumour: np.ndarray, necrosis: int, oedema: int, enhancing: int) -> bool:
    def faces(one: int, other: int) -> int:
        here, there = tumour == one, tumour == other
        return sum(int((here & np.roll(there, step, axis)).sum()) for axis in range(3) for step in (1, -1))

    return (
        faces(necrosis, 0) > 20 * faces(oedema, 0)
        and faces(oedema, enhancing) > 3 * faces(oedema, 0)
        and faces(necrosis, enhancing) > faces(necrosis, oedema)
    )


def _by_id(case: Case) -> str | None:
    """The coding of a BraTS case, or its cohort where that leaves the year open."""
    if _EARLY.match(case.id):
        return "brats2017"
    if not (match := _COHORT.fullmatch(case.id)):
        return None
    cohort = match["cohort"].upper()
    if cohort != "GLI":
        return {"PED": "PED", "MEN-RT": "binary"}.get(cohort, "brats2023")
    late = int(match["time"]) >= 100
    with suppress(UserError, IndexError):
        if nifti.read_header(case.files[0]).grid.ras.shape == ((240, 240, 155) if late else (182, 218, 182)):
            return "GLI"
    return "brats2024gli" if late else "brats2023"


def _by_suffix(case: Case) -> str | None:
    name = case.channels["t1ce"].name.lower() if "t1ce" in case.channels else ""
    return "brats2017" if "_t1ce." in name else "brats2023" if "-t1c." in name else None


def _headers(cases: Sequence[Case]) -> Iterator[nifti.Header]:
    # A damaged file has no say here, and is named when its case is read.
    for case in cases:
        with suppress(UserError):
            if case.label:
                yield nifti.read_header(case.label)


def _labels(cases: Sequence[Case]) -> Iterator[tuple[Path, np.ndarray]]:
    for header in _headers(cases):
        with suppress(UserError):
            yield header.path, nifti.labels_of(header).values
