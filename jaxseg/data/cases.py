"""A case's files, and the names that channels and patients go by in every layout."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from jaxseg.data.task import Coding

if TYPE_CHECKING:
    from jaxseg.data.dicom.series import Series

CHANNELS = {
    "flair": ("t2f", "t2flair"),
    "t1": ("t1n", "t1w"),
    "t1ce": ("t1c", "t1gd", "t1wce", "t1wgd"),
    "t2": ("t2w",),
    "dwi": (),
    "adc": (),
}
"""The channels that file names can identify, in the order a model takes them, each with its other names."""
BRATS_CHANNELS = ("flair", "t1", "t1ce", "t2")

CT_CHANNELS = ("ct", "ncct", "cta")
UNSPECIFIC_CHANNELS = ("mri", "mr", "image", "scan", "zscore", "nonorm")
"""Channels whose names do not say which sequence they are."""
BRAIN_MASK = "brain_mask"
"""The name under which a mask of the brain can be given beside the channels."""

_PERSON = r"(?:p|pt|pat|patient|sub|subj|subject|training)[-_ ]?\d+"
_PATIENT = re.compile(
    "|".join(
        (
            r"(brats-[a-z-]+-\d+)-\d+",
            r"(brats1[789]_.+_.+)_\d+",
            r"(sub-[a-z0-9]+)_.+",
            r"(upenn-gbm-\d+)_\d+",
            rf"((?:.*[-_ ])?{_PERSON})[-_. ](?:\d\d?|(?:19|20)\d\d)",
        )
    ),
    re.IGNORECASE,
)
_VISIT = re.compile(
    r"""(?:^|[-_. ]|(?<=\d))
    (?: (?:tp|time[-_ ]?point|ses|session|visit|week|month)[-_ ]?(?:\d+[a-z]?|[a-z]\b|(?<=-)[a-z0-9]+)
      | baseline | (?:follow[-_ ]?up|recurrence|retest|rescan)(?:[-_ ]?\d|\d\d)?
      | (?:pre|post)[-_ ]?(?:op|operative|surgery|treatment|rt) )
    (?=$|[-_. ])""",
    re.IGNORECASE | re.VERBOSE,
)
"""Words that name a time point wherever they stand."""
_TRAILING_VISIT = re.compile(
    r"""(?<=\d)
    (?: [-_. ]? (?:[tvwmdy]|(?:fu|time|run|scan|study|exam|mri?|wk|mo|day|yr|year)[-_ ]?) \d\d?
      | [-_. ] (?: bl | fu(?:\d+[a-z]?)? | pre | post | test | (?:mr_d|day[-_]?)\d+ | \d+(?:d|wk?|m|mo|y|yr)
                 | (?:19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d ) )$""",
    re.IGNORECASE | re.VERBOSE,
)
"""Short forms and dates, which do so only after a person's number: brain_scan_01 and brain_scan_02 are two people."""
_PLACE = re.compile(r"(?:site|cent(?:er|re)|hospital|scanner|batch|cohort|group|dataset|task)[-_ ]?\d+$", re.IGNORECASE)


@dataclass(frozen=True)
class Case:
    id: str
    patient: str
    channels: dict[str, Path]
    label: Path | None = None
    stacked: bool = False
    """Whether the channels are, in their order here, the fourth axis of one file."""
    faults: tuple[str, ...] = ()
    """What is wrong with the set of files. It is reported when the case is used, so that others still can be."""
    label_faults: tuple[str, ...] = ()
    """The same, for what matters only where the label is needed."""
    series: dict[str, "Series"] = field(default_factory=dict)
    """The channels that are DICOM. Their paths only name them in messages."""
    brain_mask: Path | None = None

    @property
    def volumes_per_file(self) -> int:
        return len(self.channels) if self.stacked else 1

    @property
    def files(self) -> tuple[Path, ...]:
        """Every input path, with both halves of a .hdr/.img pair."""
        paths = [*self.channels.values(), *filter(None, (self.label, self.brain_mask))]
        halves = {".hdr": ".img", ".img": ".hdr"}
        paths += [path.with_suffix(halves[path.suffix]) for path in paths if path.suffix in halves]
        return tuple(dict.fromkeys(paths))

    def problems(self, channels: Collection[str], *, labelled: bool) -> list[str]:
        """What can be seen to be wrong without opening a file."""
        found = [*self.faults, *(self.label_faults if labelled else ())]
        if (self.channels or not self.faults) and (missing := [name for name in channels if name not in self.channels]):
            present = ", ".join(self.channels) or "none"
            found.append(f"no {' or '.join(missing)} channel (needed: {', '.join(channels)}; found: {present})")
        if labelled and self.label is None:
            found.append("no label file")
        where = f" in {self.files[0].parent}" if found and self.files else ""
        return [f"case {self.id}{where}: {problem}" for problem in found]


@dataclass(frozen=True)
class Dataset:
    layout: str
    cases: tuple[Case, ...]
    channels: tuple[str, ...]
    coding: Coding | None = None
    overruled: str | None = None
    """The coding that the names suggest, if the user named another."""
    normalisations: dict[str, str] = field(default_factory=dict)
    """For each channel that declares one: "ct" for Hounsfield units, or "none" to take the values as they are."""
    numbered: tuple[str, ...] = ()
    """The channels in the order of the dataset.json, if there is one."""


def channel_name(name: str) -> str:
    """The one name for a channel that layouts spell in different ways."""
    bare = re.sub(r"[\s_-]", "", name.lower())
    return next((known for known, others in CHANNELS.items() if bare in (known, *others)), name.strip().lower())


def in_model_order(channels: Iterable[str]) -> tuple[str, ...]:
    present = set(channels)
    return (*(name for name in CHANNELS if name in present), *sorted(present - CHANNELS.keys()))


def normalisations_by_name(channels: Iterable[str]) -> dict[str, str]:
    """For `Dataset.normalisations`: the channels that have CT among the words of their names."""
    return {name: "ct" for name in channels if set(re.findall("[a-z]+", name)) & set(CT_CHANNELS)}


def patient_of(case_id: str) -> str:
    """The id without its time point, session or visit."""
    if match := _PATIENT.fullmatch(case_id):
        return next(filter(None, match.groups()))
    patient = _VISIT.sub("", case_id).strip("-_. ")
    if patient != case_id:
        serial = re.search(r"\d{3}", case_id) and not re.search(r"\d", patient)  # as in stroke_session_001
        return patient_of(patient) if patient and not serial else case_id
    patient = _TRAILING_VISIT.sub("", case_id)
    return case_id if _PLACE.search(patient) else patient


def patient_key(patient: str) -> str:
    """What all spellings of a patient's name share. Compare these between data sets."""
    name = unicodedata.normalize("NFKC", patient).casefold()
    # BraTS kept its patients' names from 2017 to 2019, but for the year and a number that it gave TCIA's sites.
    name = re.sub(r"^brats1[789]_(?:(tcia)\d*)?", r"brats_\1", name)
    return " ".join(re.findall(r"\d+|[^\W\d_]+", re.sub(r"(?<=\D)[\s_-]+(?=\D)", "", name))) or name


def with_one_spelling(cases: Iterable[Case]) -> list[Case]:
    """Each patient under the first of their names' spellings."""
    names: dict[str, str] = {}
    return [replace(case, patient=names.setdefault(patient_key(case.patient), case.patient)) for case in cases]


def nifti_stem(name: str) -> str | None:
    """A file name without .nii or .nii.gz, or None if the file is hidden or of another kind."""
    match = re.fullmatch(r"([^.].*)\.nii(\.gz)?", name, re.IGNORECASE)
    return match[1] if match else None


def scan_stem(name: str) -> str | None:
    """The same, for NRRD and MHA files too."""
    match = re.fullmatch(r"([^.].*?)(\.seg\.nrrd|\.nrrd|\.mha)", name, re.IGNORECASE)
    return match[1] if match else nifti_stem(name)
