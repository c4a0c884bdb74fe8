"""DICOM studies to predict: a case for each, wherever its files lie."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from jaxseg.data.cases import Case, scan_stem
from jaxseg.data.dicom import choice, sequences, sorting
from jaxseg.data.layouts.listing import walk
from jaxseg.errors import UserError, require


def files_in(path: Path) -> Iterator[Path]:
    root = path.parent if path.name.upper() == "DICOMDIR" else path
    paths = (each for folder in walk(root) for each in sorted(folder.iterdir())) if root.is_dir() else [root]
    return filter(sorting.is_dicom, (each for each in paths if not (each.name[:2] == "._" or scan_stem(each.name))))


def read(inputs: Sequence[Path], channels: Sequence[str], asked: Mapping[str, str]) -> list[Case]:
    """The inputs may be the series of one study. A doubtful study among others fails when it is loaded."""
    studies = sorting.studies(file for path in inputs for file in files_in(path))
    require(studies, f"{inputs[0]}: its DICOM files hold no slices with a position, as a scan's have")
    scanned = [study for study in studies if any(map(sequences.is_volume, study.series))]
    cases = [_case(study, channels, asked) for study in scanned or studies]
    require(any(case.series for case in cases), "\n".join(fault for case in cases for fault in case.faults))
    return cases


def _case(study: sorting.Study, channels: Sequence[str], asked: Mapping[str, str]) -> Case:
    try:
        chosen = choice.choose(study.series, channels, asked)
    except UserError as error:
        return Case(study.id, study.id, {}, faults=(f"{study.folder}: {error}",))
    for name in set(channels) - {*chosen, *asked}:
        advice = f"no series is {name}; --channel {name}=SERIES names one"
        logging.getLogger("jaxseg").warning(f"{study.folder}: {advice}. {choice.listing(study.series)}")
    names = {name: study.folder / f"series {series.number}" for name, series in chosen.items()}
    return Case(study.id, study.id, names, series=chosen)


def describe(case: Case) -> str:
    lines = (f"\n  {name}: {series}" for name, series in case.series.items())
    return f"{case.id} is the study in {case.files[0].parent}{''.join(lines)}"
