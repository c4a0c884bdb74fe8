"""Where voxels lie in the world, and how large a volume may be."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from nibabel import orientations

from jaxseg.errors import UserError

MAX_VOXELS = 2**29
MAX_SIDE = 4096
NOISE_MM = 0.01
"""Grids whose corners are this close differ only by the rounding of their headers."""
NOISE_VOXELS = 0.1


@dataclass(frozen=True, eq=False)
class Grid:
    shape: tuple[int, ...]
    affine: np.ndarray
    """To millimetres."""
    readings: tuple[np.ndarray, ...] = ()
    """The affines that other programs take from the same header."""

    @property
    def spacing(self) -> tuple[float, float, float]:
        # Rounded, so that the float32 noise of a header changes no decision that follows from it.
        x, y, z = (float(f"{length:.6g}") for length in np.linalg.norm(self.affine[:3, :3], axis=0))
        return x, y, z

    @property
    def voxel_ml(self) -> float:
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000

    @cached_property
    def _orientation(self) -> np.ndarray:
        return orientations.io_orientation(self.affine)

    @cached_property
    def ras(self) -> "Grid":
        """The same voxels, with the axes swapped and flipped to run right, anterior and superior."""
        shape = tuple(self.shape[axis] for axis in np.argsort(self._orientation[:, 0]))
        return Grid(shape, self.affine @ orientations.inv_ornt_aff(self._orientation, self.shape))

    def to_ras(self, array: np.ndarray) -> np.ndarray:
        """A view on `self.ras` of an array on this grid."""
        return orientations.apply_orientation(array, self._orientation)

    def matches(self, other: "Grid") -> bool:
        """Whether both have the same voxels, in whatever axis order."""
        if self.ras.shape != other.ras.shape:
            return False
        apart = np.linalg.norm(corners(self.ras.shape) @ (self.ras.affine - other.ras.affine).T, axis=1).max()
        return bool(apart <= min(NOISE_MM, NOISE_VOXELS * min(self.spacing)))

    def summary(self) -> str:
        spacing = "×".join(f"{length:.4g}" for length in self.spacing)
        return f"{'×'.join(map(str, self.shape))} at {spacing} mm, {''.join(orientations.aff2axcodes(self.affine))}"

    def __str__(self) -> str:
        rows = "; ".join(" ".join(f"{value + 0.0:.6g}" for value in row) for row in self.affine[:3].round(4))
        return f"{self.summary()}, affine [{rows}]"


def corners(shape: tuple[int, ...]) -> np.ndarray:
    """The eight corner voxels, as rows that an affine takes."""
    return np.array([(*corner, 1) for corner in itertools.product(*((0, n - 1) for n in shape))])


def check_size(shape: tuple[int, ...], subject: str) -> None:
    if min(shape) < 1 or max(shape) > MAX_SIDE or math.prod(shape) > MAX_VOXELS:
        raise UserError(
            f"{subject} {'×'.join(map(str, shape))} voxels, outside the limit of 1 to {MAX_SIDE} a side "
            f"and {MAX_VOXELS:,} in all"
        )
