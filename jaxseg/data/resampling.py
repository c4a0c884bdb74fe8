"""Interpolation between grids. A `matrix` is 4×4, and takes a voxel of the result to a position in the source."""

import itertools
from collections.abc import Sequence

import numpy as np
import scipy

from jaxseg.data import boxes
from jaxseg.data.boxes import Box


def zoom(source: Sequence[int], target: Sequence[int]) -> np.ndarray:
    """The matrix between two shapes that fill the same field of view."""
    scale = np.divide(source, target)
    matrix = np.diag([*scale, 1.0])
    matrix[:3, 3] = (scale - 1) / 2
    return matrix


def is_identity(matrix: np.ndarray) -> bool:
    return np.array_equal(matrix, np.eye(4))


def window(matrix: np.ndarray, source: Box, target_shape: Sequence[int]) -> tuple[Box, np.ndarray]:
    """The box of target voxels whose centres can lie in the `source` box, and the matrix between the two boxes."""
    corners = np.array([(*c, 1) for c in itertools.product(*((side.start - 0.5, side.stop - 0.5) for side in source))])
    reached = (corners @ np.linalg.inv(matrix).T)[:, :3].round(6)
    low, high = (np.ceil(edge).clip(0, target_shape).astype(int) for edge in (reached.min(0), reached.max(0)))
    between = matrix.copy()
    between[:3, 3] += matrix[:3, :3] @ low - [side.start for side in source]
    return tuple(slice(int(start), int(stop)) for start, stop in zip(low, high, strict=True)), between


def linear(array: np.ndarray, matrix: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Trilinear samples in float32, with the edge repeated."""
    scale, offset = np.diag(matrix)[:3], matrix[:3, 3]
    if not np.array_equal(matrix[:3, :3], np.diag(scale)):
        return scipy.ndimage.affine_transform(
            array, matrix, output_shape=shape, output=np.float32, order=1, mode="nearest"
        )
    # An axis at a time is ten times faster than the general case.
    x, y, z = (np.arange(shape[axis]) * scale[axis] + offset[axis] for axis in range(3))
    result = np.empty(shape, np.float32)
    for slab in boxes.slabs(shape):
        result[slab] = _along(_along(_along(array, x[slab], 0), y, 1), z, 2)
    return result


def _along(array: np.ndarray, positions: np.ndarray, axis: int) -> np.ndarray:
    positions = positions.clip(0, array.shape[axis] - 1)
    below = positions.astype(np.intp)
    weight = (positions - below).astype(np.float32).reshape(-1, *(1,) * (2 - axis))
    low = array.take(below, axis).astype(np.float32, copy=False)
    return low + (array.take(below + 1, axis, mode="clip") - low) * weight if weight.any() else low


def tissue(array: np.ndarray, matrix: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Linear samples of a scan whose background is 0. The faint fringe, and all beyond the scan's edge, is 0."""
    mask = np.pad(array != 0, 1).view(np.uint8)
    padded = matrix.copy()
    padded[:3, 3] += 1
    inside = linear(mask, padded, shape) >= 0.25  # a corner of the field of view is only partly surrounded
    result = linear(array, matrix, shape)
    result *= inside
    return result


def labels(classes: np.ndarray, matrix: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """The class with the greatest interpolated share: smoother than the nearest voxel's, and never a new one."""
    result, best = np.zeros(shape, np.uint8), np.zeros(shape, np.float32)
    for value, found in enumerate(scipy.ndimage.find_objects(classes + np.int16(1))):
        if found:
            source = boxes.widened(found, 1, classes.shape)
            box, between = window(matrix, source, shape)
            share = linear((classes[source] == value).view(np.uint8), between, boxes.shape_of(box))
            result[box][(share >= best[box]) & (share > 0)] = value
            np.maximum(best[box], share, out=best[box])
    return result


def lesions(classes: np.ndarray, matrix: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, Box]:
    """Resample only the box around the lesions, with a margin of background, and give its box in `shape`."""
    source = boxes.widened(boxes.bounding(classes != 0) or boxes.whole((1, 1, 1)), 1, classes.shape)
    box, matrix = window(matrix, source, shape)
    return labels(np.ascontiguousarray(classes[source]), matrix, boxes.shape_of(box)), box
