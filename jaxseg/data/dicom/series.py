"""A stack of DICOM slices as a volume."""

import itertools
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from jaxseg.data import forms, nifti
from jaxseg.errors import UserError, require

_WIDEST_GAP_MM = 4.0
"""Between the slices on either side of missing ones. A wider gap could hide a lesion."""
_OFF_LATTICE = 0.1
"""How far a slice may lie from its place, in slices. Scanners round positions."""


@dataclass(frozen=True)
class Slice:
    path: Path
    frame: int
    """Its index in the file, which is 0 unless that is multi-frame."""
    position: tuple[float, ...]
    slope: float
    intercept: float


@dataclass(frozen=True)
class Acquisition:
    """What slices share if they belong to one volume. Times are in milliseconds, and 0 if they are not stated."""

    uid: str
    shape: tuple[int, int]
    """Columns and rows."""
    kinds: frozenset[str]
    """The words of its image type."""
    echo: float
    b_value: float


@dataclass(frozen=True)
class Series:
    """A series, or one of its parts if it has several echoes, b-values or planes."""

    number: str
    description: str
    modality: str
    acquisition: Acquisition
    axes: tuple[float, ...]
    """The steps to the next column and to the next row, in millimetres."""
    slices: tuple[Slice, ...]
    repetition: float = 0
    inversion: float = 0
    technique: str = ""
    """Its scanning sequence: SE, GR, EP and so on."""
    contrast: bool = False
    """Whether its tags name a contrast agent."""
    seconds: float | None = None
    """The time of day at which it was acquired."""

    @cached_property
    def normal(self) -> np.ndarray:
        normal = np.cross(self.axes[:3], self.axes[3:])
        return normal / np.linalg.norm(normal)

    @cached_property
    def ordered(self) -> list[Slice]:
        return sorted(self.slices, key=lambda one: self.normal @ one.position)

    @cached_property
    def _heights(self) -> np.ndarray:
        heights = np.array([one.position for one in self.ordered]) @ self.normal
        return heights - heights[0]

    @cached_property
    def volumes(self) -> int:
        """More than one in a time series."""
        return -(-len(self.slices) // (1 + int(np.sum(np.diff(self._heights) > 0.01))))

    @cached_property
    def thickness(self) -> float:
        """From one slice to the next."""
        gaps = np.diff(self._heights)
        gaps = gaps[gaps > 0.01]
        return float(np.median(gaps[gaps <= 1.4 * np.quantile(gaps, 0.2, method="lower")])) if gaps.size else 0.0

    @property
    def depth(self) -> float:
        return float(self._heights[-1]) + self.thickness

    @property
    def plane(self) -> str:
        return ("sagittal", "coronal", "axial")[abs(self.normal).argmax()]

    def __str__(self) -> str:
        spacing = (*np.linalg.norm(np.reshape(self.axes, (2, 3)), axis=1), self.thickness)
        shape = "×".join(map(str, (*self.acquisition.shape, len(self.slices))))
        size = f"{shape} at {'×'.join(f'{mm:.2g}' for mm in spacing)} mm"
        return f'series {self.number} "{self.description}", {self.plane}, {size}'

    def places(self, name: Path) -> np.ndarray:
        """Where each of the ordered slices lies along the volume's third axis."""
        require(self.volumes == 1, f"{name}: has several slices at one position, so it is not one volume")
        require(self.thickness, f"{name}: has only one slice")
        gaps = np.diff(self._heights)
        steps = np.rint(gaps / self.thickness).astype(int)
        places = np.cumsum([0, *steps])
        positions = np.array([one.position for one in self.ordered])
        expected = positions[0] + np.outer(places / places[-1], positions[-1] - positions[0])
        if not steps.all() or np.linalg.norm(positions - expected, axis=1).max() > _OFF_LATTICE * self.thickness:
            raise UserError(f"{name}: its slices are not evenly spaced ({gaps.min():.3g} to {gaps.max():.3g} mm apart)")
        if steps.max() > 1 and (gaps.max() > _WIDEST_GAP_MM + 0.01 or places[-1] > 1.1 * len(steps)):
            raise UserError(
                f"{name}: {places[-1] - len(steps)} of its slices are missing, leaving a gap of {gaps.max():.3g} mm "
                f"after {self.ordered[gaps.argmax()].path.name}; export the series again"
            )
        return places

    def header(self, name: Path) -> nifti.Header:
        """Messages call it `name`. A tilted gantry gives a sheared affine."""
        places, first, last = self.places(name), self.ordered[0].position, self.ordered[-1].position
        affine = np.eye(4)
        affine[:3] = np.transpose([self.axes[:3], self.axes[3:], np.subtract(last, first) / places[-1], first])
        shape = (*self.acquisition.shape, int(places[-1]) + 1)
        return nifti.checked(forms.deferred_image(shape, forms.LPS @ affine, lambda: self._read(name)), name)

    def _read(self, name: Path) -> np.ndarray:
        from pydicom import dcmread, uid

        places = self.places(name).tolist()
        volume = np.empty((*self.acquisition.shape, places[-1] + 1), np.float32, order="F")
        by_file = sorted(zip(self.ordered, places, strict=True), key=lambda pair: pair[0].path)
        for path, pairs in itertools.groupby(by_file, lambda pair: pair[0].path):
            with library(f"{name}: its file {path.name} cannot be read"):
                file = dcmread(path, force=True)
                file.file_meta.setdefault("TransferSyntaxUID", uid.ImplicitVRLittleEndian)
                frames = file.pixel_array.reshape(-1, *volume.shape[1::-1])
                for one, place in pairs:
                    volume[..., place] = frames[one.frame].T * np.float32(one.slope) + np.float32(one.intercept)
        for below, above in itertools.pairwise(places):
            for place in range(below + 1, above):
                share = (place - below) / (above - below)
                volume[..., place] = (1 - share) * volume[..., below] + share * volume[..., above]
        if missing := volume.shape[2] - len(places):
            logging.getLogger("jaxseg").warning(f"{name}: {missing} of its slices are missing, and are interpolated")
        return volume


@contextmanager
def library(failure: str) -> Iterator[None]:
    """pydicom and its decoders raise errors of any kind for a damaged file."""
    # Nearly every archive breaks some rule of the standard, and the warnings can quote a patient's name.
    warnings.filterwarnings("ignore", module="pydicom|highdicom")
    try:
        yield
    except (MemoryError, UserError):
        raise
    except Exception as error:
        raise UserError(f"{failure} ({' '.join(str(error).split())[:300]})") from error
