"""The two definitions of the 95th-percentile Hausdorff distance (HD95), in mm.

Distances come from KD-trees of surface points, which cost far less than distance transforms of the volume.
"""

import functools

import numpy as np
import scipy
from jaxtyping import Float, UInt8

from jaxseg.data.task import Spacing
from jaxseg.metrics.masks import Mask, bounding_box

MISS_PENALTY = 374.0
"""BraTS 2023's HD95 when just one mask is empty: the diagonal of its grid, rounded up."""


@functools.lru_cache
def _area_table(spacing: Spacing) -> np.ndarray:
    from surface_distance import lookup_tables  # Late, since opening a model imports this module.

    return lookup_tables.create_table_neighbour_code_to_surface_area(spacing)


def hd95_pooled(truth: Mask, predicted: Mask, spacing: Spacing) -> float:
    """As medpy: the interpolated percentile of both directions' distances between border voxels, in one list."""
    if not (truth.any() and predicted.any()):
        return _without_a_surface(truth, predicted)
    box = bounding_box(truth | predicted)
    first, second = (mask[box] & ~scipy.ndimage.binary_erosion(mask[box]) for mask in (truth, predicted))
    return float(np.percentile(np.concatenate(_distances(first, second, spacing)), 95))


def hd95_area(truth: Mask, predicted: Mask, spacing: Spacing) -> float:
    """As DeepMind's surface-distance and BraTS 2023: the larger direction's percentile, weighted by surface area."""
    if not (truth.any() and predicted.any()):
        return _without_a_surface(truth, predicted)
    box = bounding_box(truth | predicted)
    codes = _corner_codes(truth[box]), _corner_codes(predicted[box])
    surfaces = [(code != 0) & (code != 255) for code in codes]
    areas = [_area_table(spacing)[code[surface]] for code, surface in zip(codes, surfaces, strict=True)]
    return max(map(_weighted_percentile, _distances(surfaces[0], surfaces[1], spacing), areas))


def _without_a_surface(truth: Mask, predicted: Mask) -> float:
    return MISS_PENALTY if truth.any() or predicted.any() else 0.0


def _corner_codes(mask: Mask) -> UInt8[np.ndarray, "x+1 y+1 z+1"]:
    """The eight voxels around each corner as bits, in the order of surface-distance's area table."""
    codes = np.pad(mask, 1).view(np.uint8)
    codes = codes[:, :, :-1] * 2 + codes[:, :, 1:]
    codes = codes[:, :-1] * 4 + codes[:, 1:]
    return codes[:-1] * 16 + codes[1:]


def _distances(first: Mask, second: Mask, spacing: Spacing) -> list[Float[np.ndarray, " point"]]:
    """From each point of one surface to the nearest of the other, in both directions."""
    points = [np.column_stack(np.unravel_index(np.flatnonzero(s), s.shape)) * spacing for s in (first, second)]
    distances = [np.zeros(len(own)) for own in points]
    # A point that lies on both needs no search.
    for own, apart in enumerate((~second[first], ~first[second])):
        distances[own][apart] = scipy.spatial.KDTree(points[1 - own], leafsize=32, balanced_tree=False).query(
            points[own][apart]
        )[0]
    return distances


def _weighted_percentile(distances: Float[np.ndarray, " point"], areas: Float[np.ndarray, " point"]) -> float:
    # Summing in the reference's order keeps its rounding, which decides when the share is exactly 95%.
    order = np.lexsort((areas, distances))
    shares = np.cumsum(areas[order]) / areas[order].sum()
    return float(distances[order[np.searchsorted(shares, 0.95)]])
