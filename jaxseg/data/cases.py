"""A case's files, and the names that channels and patients go by in every layout."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from jaxseg.data.task import Coding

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

_PATIENT = re.compile(r"(brats-[a-z-]+-\d+)-\d+|(brats1[789]_.+_.+)_\d+|(sub-[a-z0-9]+)_.+", re.IGNORECASE)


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

    @property
    def volumes_per_file(self) -> int:
        return len(self.channels) if self.stacked else 1

    @property
    def files(self) -> tuple[Path, ...]:
        """Every input path, with both halves of a .hdr/.img pair."""
        paths = [*self.channels.values(), *([self.label] if self.label else [])]
        halves = {".hdr": ".img", ".img": ".hdr"}
        paths += [path.with_suffix(halves[path.suffix]) for path in paths if path.suffix in halves]
        return tuple(dict.fromkeys(paths))

    def problems(self, channels: Iterable[str], *, labelled: bool) -> list[str]:
        """What can be seen to be wrong without opening a file."""
        found = [*self.faults, *(self.label_faults if labelled else ())]
        if missing := [name for name in channels if name not in self.channels]:
            found.append(f"no {' or '.join(missing)} channel (found: {', '.join(self.channels) or 'none'})")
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


def patient_of(case_id: str) -> str:
    """The id without its time point or session, for ids in the style of BraTS or BIDS."""
    match = _PATIENT.fullmatch(case_id)
    return next(filter(None, match.groups())) if match else case_id


def nifti_stem(name: str) -> str | None:
    """A file name without .nii or .nii.gz, or None if the file is hidden or of another kind."""
    match = re.fullmatch(r"([^.].*)\.nii(\.gz)?", name, re.IGNORECASE)
    return match[1] if match else None
