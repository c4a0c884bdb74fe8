"""Putting a label on the voxels of its scan, or of another label, without resampling it.

A label may be cropped or padded, have its axes in another order, or have been saved by a program that reads the scan's
header in another way.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from nibabel import orientations

from jaxseg.data import boxes
from jaxseg.data.boxes import Box
from jaxseg.data.grids import NOISE_VOXELS, Grid, corners

Name = TypeVar("Name")


@dataclass(frozen=True)
class Placement:
    orientation: tuple[tuple[int, int], ...]
    """For each axis of the label, the host's axis that it runs along, and 1 or -1 for the way."""
    box: Box
    """The label's extent in the host's voxels, which may reach beyond them."""

    def apply(self, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """On a host of that shape, with 0 where the label does not reach."""
        return boxes.move(orientations.apply_orientation(values, self.orientation), self.box, boxes.whole(shape))


def placements(label: Grid, hosts: Mapping[Name, Grid]) -> Iterator[dict[Name, list[Placement]]]:
    """The hosts that `label` can lie on, and how. The evidence for each answer is weaker than for the one before."""

    def found(affines: tuple[np.ndarray, ...], readings: bool, cropped: bool) -> dict[Name, list[Placement]]:
        result = {}
        for name, host in hosts.items():
            pairs = itertools.product(affines, (host.affine, *(host.readings if readings else ())))
            ways = (_on_lattice(label.shape, *pair) for pair in pairs)
            if fits := [way for way in ways if way and (_overlaps if cropped else _fills)(way.box, host.shape)]:
                result[name] = [way for index, way in enumerate(fits) if way not in fits[:index]]
        return result

    yield found((label.affine,), readings=False, cropped=False)
    yield found((label.affine, *label.readings), readings=True, cropped=False)
    # A program that crops may leave one form as it was, so only the label's main one counts.
    yield found((label.affine,), readings=True, cropped=True)


def hosts_of(label: Grid, hosts: Mapping[Name, Grid]) -> list[Name]:
    """Those that `label` lies on, as far as headers show."""
    return list(next(filter(None, placements(label, hosts)), {}))


def place(values: np.ndarray, label: Grid, hosts: Mapping[Name, Grid]) -> tuple[Name, np.ndarray] | None:
    """The first host that takes every labelled voxel, and `values` on its voxels. None if there is doubt where."""
    for found in placements(label, hosts):
        for name, ways in found.items():
            shape = hosts[name].shape
            placed = [way.apply(values, shape) for way in ways]
            if _fills(ways[0].box, shape):
                return name, placed[0]
            whole = [array for array in placed if np.count_nonzero(array) == np.count_nonzero(values)]
            if whole and all(np.array_equal(whole[0], other) for other in whole[1:]):
                return name, whole[0]
    return None


def unit_ratio(source: np.ndarray, target: np.ndarray) -> float:
    """The power of 1,000 between two affines' voxels. It is not 1 where a program has dropped a header's unit."""
    return 1000.0 ** round(np.log10(np.linalg.norm(target[:3, :3]) / np.linalg.norm(source[:3, :3])) / 3)


def _on_lattice(shape: tuple[int, ...], label: np.ndarray, host: np.ndarray) -> Placement | None:
    if not (np.isfinite([label, host]).all() and np.linalg.det([label, host]).all()):
        return None
    matrix = np.linalg.solve(host, np.diag([*[unit_ratio(label, host)] * 3, 1]) @ label)[:3]
    steps = np.rint(matrix)
    if abs(corners(shape) @ (matrix - steps).T).max() > NOISE_VOXELS:
        return None
    turn = steps[:, :3]
    if not np.array_equal(turn @ turn.T, np.eye(3)):
        return None
    reached = corners(shape) @ steps.T
    return Placement(
        tuple((int(abs(column).argmax()), int(column.sum())) for column in turn.T),
        tuple(slice(int(low), int(high) + 1) for low, high in zip(reached.min(0), reached.max(0), strict=True)),
    )


def _fills(box: Box, shape: tuple[int, ...]) -> bool:
    return box == boxes.whole(shape)


def _overlaps(box: Box, shape: tuple[int, ...]) -> bool:
    # The host's own shape in another place is a wrong origin, and no crop.
    return boxes.shape_of(box) != shape and all(s.stop > 0 and s.start < n for s, n in zip(box, shape, strict=True))
