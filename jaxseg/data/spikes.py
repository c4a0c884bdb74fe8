"""Hot voxels: values that no tissue gives. A bright lesion differs in that it is less extreme, and has neighbours."""

import itertools

import numpy as np
import scipy

from jaxseg.data import background, boxes

_AROUND = np.array([step for step in itertools.product((-1, 0, 1), repeat=3) if any(step)])
_MOST = 5000
"""More than this many are what the channel is meant to show, as in a map of probabilities."""
_INTEGER_LIMITS = np.array([-32768, -32767, 32767, 65535], np.float32)


def remove(volume: np.ndarray, offset: float = 0, peaks: bool = False) -> int:
    """Give each hot voxel its neighbours' median, and count them. `volume` is a scan less its background `offset`.

    With `peaks`, only absurd and saturated values are hot.
    """
    sizes = abs(boxes.sample(volume))
    sizes = sizes[sizes > 0.1 * background.typical(sizes)]
    if not sizes.size:
        return 0
    bright = float(np.quantile(sizes, 0.95, method="lower"))
    places = np.flatnonzero((volume > 1.5 * bright) | (volume < -1.5 * bright))
    if not places.size:
        return 0
    at = np.transpose(np.unravel_index(places, volume.shape))
    values = volume[*at.T].astype(np.float64)
    size, saturated = abs(values), np.isin(values + offset, _INTEGER_LIMITS)

    # Less extreme voxels are hot only where they stand in the background, and one neighbour rules out most of those.
    extreme = (size > 5 * bright) | saturated
    hot = extreme | (abs(volume[at[:, 0] - 1, at[:, 1], at[:, 2]]) < 0.02 * bright) | (at[:, 0] == 0)
    around = np.sort(abs(_neighbours(volume, at[hot])))
    alone = size[hot] / 3 > around[:, -4]  # a few of its neighbours may be hot as well
    hot[hot] = alone & (extreme[hot] | (around[:, -1] < 0.02 * bright))
    if (absurd := size > 200 * bright).any():  # with the rings that resampling has spread it into
        distances, _ = scipy.spatial.KDTree(at[absurd]).query(at, distance_upper_bound=8)
        absurd = (size > 3 * bright) & (distances < 8)
        hot |= absurd
    # A clump is hot if a gap parts it from all tissue.
    for suspect, gap in ((size > 20 * bright, 3), (saturated, 1.5)):
        ranked = np.sort(np.append(size[~hot], 1.5 * bright))
        beyond = ranked[1:][ranked[1:] > gap * ranked[:-1]]
        hot |= suspect & (size >= beyond.min(initial=np.inf))
    if peaks:
        hot &= absurd | saturated
    if hot.sum() > _MOST:
        return 0
    _fill(volume, at[hot])
    return int(hot.sum())


def _neighbours(volume: np.ndarray, at: np.ndarray, beyond: float = 0) -> np.ndarray:
    around = [at[:, axis, None] + _AROUND[:, axis] for axis in range(3)]
    inside = np.all([(index >= 0) & (index < n) for index, n in zip(around, volume.shape, strict=True)], axis=0)
    values = volume[tuple(index * inside for index in around)].astype(np.float32)
    return np.where(inside, values, np.float32(beyond))


def _fill(volume: np.ndarray, at: np.ndarray) -> None:
    """From the outside of each clump inwards."""
    if not len(at):
        return
    known = volume.astype(np.float32)
    known[*at.T] = np.nan
    while len(at):
        around = np.sort(_neighbours(known, at, np.nan))
        count = np.isfinite(around).sum(1)
        known[*at.T] = medians = around[np.arange(len(at)), count // 2]
        volume[*at[count > 0].T] = medians[count > 0]
        at = at[count == 0]
