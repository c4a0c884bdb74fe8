"""Finding how far a head moved between two channels, by their mutual information. Lengths are in millimetres."""

import itertools
from dataclasses import dataclass

import numpy as np
import scipy
from jaxtyping import Float

from jaxseg.data import background, boxes
from jaxseg.data.channels import Channel

LEAST_MM = 1.5
"""A smaller movement is within the error of finding it, and not worth the blur of resampling."""

_BINS = 20
_GLANCE, _COARSE, _FINE = 3_000, 6_000, 25_000
"""Numbers of points."""
_LEAST_GAIN = 0.01
"""In nats. Channels that have nothing in common gain less by chance."""
_MOST_STEPS = 60
_LEAST_SHARE = 0.2
"""Of the other channel's tissue. A thin slab or a map of lesions matches better in many wrong places."""

Pose = Float[np.ndarray, "6"]
"""Three shifts, and three turns as the distance that they move a point at the tissue's typical radius."""


@dataclass(frozen=True)
class Movement:
    matrix: np.ndarray
    """From a voxel of the fixed channel's grid to where the moved channel shows the same tissue."""
    mm: float
    """How far the middle of the tissue moved."""
    degrees: float


def movement(fixed: Channel, moved: Channel, spacing: np.ndarray) -> Movement | None:
    """None if the two agree, which costs one glance, or cannot be compared. Both are on one grid."""
    if _same_outline(fixed, moved) or min(fixed.lit, moved.lit) < _LEAST_SHARE * max(fixed.lit, moved.lit):
        return None
    glance, still = _Match(fixed, moved, spacing, _GLANCE), np.zeros(6)
    if not glance.climb(still, 2, steps=1).any():
        return None
    coarse, fine = _Match(fixed, moved, spacing, _COARSE, blur=2), _Match(fixed, moved, spacing, _FINE, blur=0.8)
    pose = still
    for match, step in ((coarse, 6), (coarse, 3), (coarse, 1.5), (fine, 0.8), (fine, 0.4), (fine, 0.2)):
        pose = match.climb(pose, step)
    if np.linalg.norm(pose) < LEAST_MM or fine.information(pose) < fine.information(still) + _LEAST_GAIN:
        return None
    degrees = np.degrees(np.linalg.norm(pose[3:]) / fine.radius)
    return Movement(fine.matrix(pose), float(np.linalg.norm(pose[:3])), float(degrees))


def _same_outline(first: Channel, second: Channel) -> bool:
    """Brains that were stripped with one mask were aligned before that."""
    if first.box != second.box or {first.kind, second.kind} != {"brain"}:
        return False
    return bool(np.mean((boxes.sample(first.values) == 0) != (boxes.sample(second.values) == 0)) < 0.01)


class _Match:
    """Two channels, compared at random points in and just around the first one's tissue."""

    def __init__(self, fixed: Channel, moved: Channel, spacing: np.ndarray, count: int, blur: float = 0) -> None:
        self._spacing, self._corner = spacing, np.array([[side.start] for side in moved.box])
        source, self._moved = (
            scipy.ndimage.gaussian_filter(one.values, blur / spacing, output=np.float32, truncate=2)
            if blur
            else one.values
            for one in (fixed, moved)
        )
        # Between the voxels, since a point on one is not blurred by interpolation, which would favour some poses.
        points = np.random.default_rng(0).uniform(0, 1, (3, 3 * count)) * (np.array(source.shape)[:, None] - 1)
        lit = abs(source[*points.astype(int)]) > 0.2 * background.typical(boxes.sample(source))
        points = (points[:, lit] if lit.any() else points)[:, :count]
        points = points + np.random.default_rng(1).normal(0, 3, points.shape) / spacing[:, None]
        points = points[:, np.lexsort(points.astype(int)[::-1])]
        values = scipy.ndimage.map_coordinates(source, points, np.float32, order=1, mode="nearest")
        self._points = points + np.array([[side.start] for side in fixed.box])
        self._rows = np.rint(_binned(values, _limits(values))).astype(int) * (_BINS + 1)
        self._limits = _limits(boxes.sample(self._moved))
        self._centre = self._points.mean(1) * spacing
        self.radius = max(float(np.linalg.norm(self._points.std(1) * spacing)), 1)

    def matrix(self, pose: Pose) -> np.ndarray:
        turn = scipy.spatial.transform.Rotation.from_rotvec(pose[3:] / self.radius).as_matrix()
        rows = np.column_stack([turn * self._spacing, self._centre + pose[:3] - turn @ self._centre])
        return np.vstack([rows / self._spacing[:, None], (0, 0, 0, 1)])

    def information(self, pose: Pose) -> float:
        matrix = self.matrix(pose)
        points = matrix[:3, :3] @ self._points + matrix[:3, 3:] - self._corner
        values = scipy.ndimage.map_coordinates(self._moved, points, np.float32, order=1, mode="nearest")
        above, bins = np.modf(_binned(values, self._limits))
        cells, size = self._rows + bins.astype(int), (_BINS + 1) ** 2
        joint = (np.bincount(cells, 1 - above, size) + np.bincount(cells + 1, above, size)).reshape(_BINS + 1, -1)
        joint = joint / len(cells)
        return float(scipy.special.rel_entr(joint, np.outer(joint.sum(1), joint.sum(0))).sum())

    def climb(self, pose: Pose, step: float, steps: int = _MOST_STEPS) -> Pose:
        """Along one axis at a time, until no step gains."""
        best = self.information(pose)
        for _ in range(steps):
            before = best
            for axis, way in itertools.product(np.eye(6), (step, -step)):
                if (value := self.information(pose + way * axis)) > best:
                    pose, best = pose + way * axis, value
            if best == before:
                break
        return pose


def _limits(values: np.ndarray) -> tuple[float, float]:
    low, high = np.quantile(values, (0.002, 0.995))
    return low, max(high, low + 1e-6)


def _binned(values: np.ndarray, limits: tuple[float, float]) -> np.ndarray:
    return np.interp(values, limits, (0, _BINS - 1))
