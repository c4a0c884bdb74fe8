"""From files in any arrangement to studies and their series, by the headers alone."""

import hashlib
import logging
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxseg.data.dicom.series import Acquisition, Series, Slice, library
from jaxseg.errors import UserError, extra

_PARTS = {"P": "PHASE", "R": "REAL", "I": "IMAGINARY"}
_KINDS = {
    "DERIVED",
    "LOCALIZER",
    "MOSAIC",
    "ADC",
    "DIFFUSION",
    "PERFUSION",
    "SUB",
    "SUBTRACTION",
    "MIP",
    *_PARTS.values(),
}
"""The words of an image type that matter here. Others can differ between the slices of one volume."""
_NO_AGENT = re.compile(r"|no|none|n|n/?a|nil|nein|keine?|0|-|no contrast|without", re.IGNORECASE)


@dataclass(frozen=True)
class Study:
    id: str
    """Made from its identifier, since the name of a folder is often the patient's."""
    folder: Path
    series: tuple[Series, ...]


@dataclass(frozen=True)
class _Visit:
    study: str
    """Its identifier and the patient's."""
    day: str
    """The patient and the date."""


def is_dicom(path: Path) -> bool:
    """By its first bytes. Old archives leave out the preamble."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(132)
            return start[128:] == b"DICM" or (start[:2] in (b"\2\0", b"\x08\0") and start[3:4] == b"\0")
    return False


def studies(paths: Iterable[Path]) -> list[Study]:
    """Files that hold no slice of a scan are passed over: DICOMDIR, reports, screenshots and segmentations."""
    visits: dict[str, _Visit] = {}
    stacks: dict[str, list[tuple[Series, dict[object, Slice]]]] = defaultdict(list)
    for path in paths:
        for visit, one, identity in _slices_in(path):
            visits.setdefault(uid := one.acquisition.uid, visit)
            stack = next((own for first, own in stacks[uid] if _of_one_volume(first, one)), None)
            if stack is None:
                stacks[uid].append((one, stack := {}))
            stack.setdefault(identity, one.slices[0])

    grouped: dict[str, list[str]] = defaultdict(list)
    for uid, visit in visits.items():
        grouped[visit.study].append(uid)
    # Some converters make a study of each series.
    lone: dict[str, list[str]] = defaultdict(list)
    for study, (uid, *others) in grouped.items():
        lone[visits[uid].day] += [] if others else [study]
    for first, *rest in map(sorted, filter(None, lone.values())):
        if len({stacks[grouped[study][0]][0][0].description for study in (first, *rest)}) > len(rest):
            grouped[first] += [uid for study in rest for uid in grouped.pop(study)]

    found = []
    for study, uids in grouped.items():
        series = [replace(head, slices=tuple(stack.values())) for uid in uids for head, stack in stacks[uid]]
        folder = Path(os.path.commonpath([one.path.absolute().parent for each in series for one in each.slices]))
        found.append(Study(f"study_{hashlib.sha256(study.encode()).hexdigest()[:10]}", folder, _numbered(series)))
    return sorted(found, key=lambda study: (study.folder, study.id))


def _of_one_volume(first: Series, second: Series) -> bool:
    """The echo time can differ a little between the acquisitions of one stack."""
    if first.description != second.description:  # A script that derives a series may leave it its source's identifier.
        return False
    one, other = first.acquisition, second.acquisition
    parallel = abs(np.subtract(first.axes, second.axes)).max() < 2e-3 * max(map(abs, first.axes))
    return parallel and math.isclose(one.echo, other.echo, rel_tol=0.05) and replace(one, echo=other.echo) == other


def _numbered(series: list[Series]) -> tuple[Series, ...]:
    """In order, and each with a number of its own: parts that share 5 become 5.1 and 5.2."""
    series = sorted(
        series, key=lambda one: (int(one.number), -len(one.slices), one.acquisition.echo, one.acquisition.uid)
    )
    numbers = [one.number for one in series]
    return tuple(
        replace(one, number=f"{one.number}.{index - numbers.index(one.number) + 1}")
        if numbers.count(one.number) > 1
        else one
        for index, one in enumerate(series)
    )


def _slices_in(path: Path) -> list[tuple[_Visit, Series, object]]:
    """Each as a series of one slice, with what its copies would share."""
    with extra("clinical", f"{path.parent}: reading DICOM"):
        import pydicom

    try:
        with library(f"{path}: skipped, as it cannot be read"):
            return list(_frames(path, pydicom.dcmread(path, stop_before_pixels=True, force=True)))
    except UserError as error:
        logging.getLogger("jaxseg").warning(str(error))
    return []


def _frames(path: Path, file: Any) -> Iterator[tuple[_Visit, Series, object]]:
    if "Rows" not in file or file.get("SamplesPerPixel", 1) != 1 or file.get("Modality") in ("SEG", "RTDOSE"):
        return
    study, patient, name, day = map(file.get, ("StudyInstanceUID", "PatientID", "PatientName", "StudyDate"))
    visit = _Visit(f"{study or path.parent} {patient}", f"{patient} {name} {day}")
    shared = [*file.get("SharedFunctionalGroupsSequence", ()), *file.get("ContrastBolusAgentSequence", ())]
    for frame, own in enumerate(file.get("PerFrameFunctionalGroupsSequence") or [None]):
        tags = _Tags([*_macros(own), *(macro for group in shared for macro in _macros(group)), file])
        if tags.get("ImagePositionPatient") and tags.get("ImageOrientationPatient") and tags.get("PixelSpacing"):
            one = _slice(path, frame, tags)
            # An archive may give a copy a new identifier, but not a new place in its series.
            copy = tags.text("InstanceNumber") or tags.text("SOPInstanceUID"), frame, tags.text("AcquisitionTime")
            yield visit, one, (one.slices[0].position, copy)


def _macros(group: Any) -> list[Any]:
    """An enhanced file keeps a frame's tags in sequences of one item."""
    return [each.value[0] for each in group or () if each.VR == "SQ" and each.value and not each.is_private]


@dataclass(frozen=True)
class _Tags:
    """A frame's, from the first data set that states each."""

    sources: list[Any]

    def get(self, *names: str) -> Any:
        values = (source.get(name) for name in names for source in self.sources)
        return next((value for value in values if value is not None and value != ""), None)

    def text(self, *names: str) -> str:
        return "" if (value := self.get(*names)) is None else str(value).strip()

    def number(self, *names: str, default: float = 0) -> float:
        with suppress(TypeError, ValueError):
            return float(self.get(*names))
        return default


def _slice(path: Path, frame: int, tags: _Tags) -> Series:
    file = tags.sources[-1]
    words = re.findall(r"[A-Z]+", tags.text("FrameType", "ImageType").upper())
    kinds = frozenset(_PARTS.get(word, word) for word in words) & _KINDS
    shape, echo = (int(file.Columns), int(file.Rows)), round(tags.number("EffectiveEchoTime", "EchoTime"), 1)
    uid = tags.text("SeriesInstanceUID") or f"{path.parent} {tags.text('SeriesNumber')}"
    steps = np.array(tags.get("PixelSpacing"), float)[::-1, None]  # The spacing of the rows comes first.
    axes = np.array(tags.get("ImageOrientationPatient"), float).reshape(2, 3) * steps
    position = np.array(tags.get("ImagePositionPatient"), float).reshape(3)
    if not (np.isfinite([*axes, position]).all() and np.cross(*axes).any()):
        raise ValueError("its position, orientation or spacing is impossible")
    scaling = tags.number("RescaleSlope") or 1, tags.number("RescaleIntercept")
    clock = re.match(r"(\d\d):?(\d\d):?(\d\d)", tags.text("AcquisitionTime", "SeriesTime"))
    agent = not _NO_AGENT.fullmatch(tags.text("ContrastBolusAgent")) or tags.text("ContrastBolusAgentDetected") == "YES"
    return Series(
        str(int(tags.number("SeriesNumber"))),
        "".join(filter(str.isprintable, tags.text("SeriesDescription", "ProtocolName"))),
        tags.text("Modality"),
        Acquisition(uid, shape, kinds, echo, _b_value(tags)),
        tuple(axes.ravel().tolist()),
        (Slice(path, frame, tuple(position.tolist()), *scaling),),
        tags.number("RepetitionTime"),
        tags.number("InversionTime", "InversionTimes"),
        tags.text("ScanningSequence") + " EP" * (tags.text("EchoPlanarPulseSequence") == "YES"),
        agent,
        3600 * int(clock[1]) + 60 * int(clock[2]) + int(clock[3]) if clock else None,
    )


def _b_value(tags: _Tags) -> float:
    """The standard's tag, or where Siemens and GE put it."""
    if siemens := re.search(r"ep_b(\d+)", tags.text("SequenceName")):
        return float(siemens[1])
    if (general_electric := tags.sources[-1].get((0x0043, 0x1039))) and "GE" in tags.text("Manufacturer"):
        return float(re.findall(r"\d+|$", str(general_electric.value))[0] or 0) % 1e6
    return round(tags.number("DiffusionBValue"))
