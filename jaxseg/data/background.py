"""Telling tissue from the blank around it, when a tool has left that blank offset, rippled or ringing."""

from dataclasses import dataclass

import numpy as np
import scipy

from jaxseg.data import boxes

# As shares of the tissue's typical intensity:
_QUIET = 0.0025  # the noise in a scanner's air is louder than this
_FAINT = 0.03  # hardly any tissue is darker
_RINGING = 0.2  # no lobe of a spline or a sinc is brighter

_FACES = [(axis, end) for axis in range(3) for end in (0, -1)]


@dataclass(frozen=True)
class Background:
    value: float = 0
    ripple: float = 0
    """Voxels this near to `value` are background too."""
    padded: bool = False
    """Whether 0 is background as well as `value`, as when a tool fills what it moves into view."""


def at_corners(volume: np.ndarray) -> Background:
    """0 unless all eight corners agree on another value, as they do in a skull-stripped scan that was standardised."""
    corners = volume[np.ix_([0, -1], [0, -1], [0, -1])]
    values = np.unique(corners[np.isfinite(corners)])
    return Background(values.item() if values.size == 1 else 0)


def on_faces(volume: np.ndarray) -> Background:
    """The value at which most of the volume's six faces lie, if they are flat beside the tissue."""
    faces = np.concatenate([boxes.sample(np.moveaxis(volume, axis, 0)[end, None], 400) for axis, end in _FACES])
    faces, inside = faces[np.isfinite(faces)], boxes.sample(volume)
    inside = inside[np.isfinite(inside) & (inside != 0)]
    if not faces.size or not inside.size:
        return at_corners(volume)
    if np.mean(faces == 0) > 0.02:  # inside the zeros there may be a second background
        value, spread = _middle(inside[inside <= np.quantile(inside, 0.5)])
        level = typical(inside - value)
        below_tissue = np.unique(inside).size > 32 and np.mean(inside < value - level / 2) < 0.03
        if below_tissue and spread < _QUIET * level / 2 and abs(value) > _FAINT * level:
            return Background(value, 12 * spread, padded=True)
    value, spread = _middle(faces)
    level = typical(inside - value)
    if abs(value) <= spread / 2 and spread <= _FAINT * level:  # a scanner's noise is all above 0
        return Background(0, min(12 * spread, _FAINT * level))
    return Background(value, 12 * spread) if spread <= _QUIET * level else at_corners(volume)


def _middle(values: np.ndarray) -> tuple[float, float]:
    """The median, and the median distance from it."""
    value = np.quantile(values, 0.5, method="lower")
    return float(value), float(np.median(abs(values - value)))


def typical(values: np.ndarray) -> float:
    """The median size of the tissue among `values`, whatever share of them is background or hot."""
    sizes = np.sort(abs(values[values != 0]))
    if not sizes.size:
        return 0
    tissue = sizes[np.searchsorted(sizes, 0.1 * sizes[int(0.97 * sizes.size)]) :]
    return float(tissue[tissue.size // 2])


def remove(volume: np.ndarray, background: Background) -> tuple[np.ndarray, boxes.Box]:
    """A copy of the tissue's box with a background of 0, and that box."""
    value, ripple = background.value, background.ripple
    tissue = (volume < value - ripple) | (volume > value + ripple) if ripple else volume != (value or 0)
    if background.padded:
        tissue &= (volume != 0) & ~_seam(volume, value)
    if ripple:
        tissue = without_specks(tissue)
    box = boxes.bounding(tissue) or boxes.whole((0, 0, 0))
    result = boxes.copy_across(np.empty(boxes.shape_of(box), np.float32 if value else volume.dtype), volume[box])
    if value:
        result -= value
    if ripple or background.padded:
        result[~tissue[box]] = 0
    return result, box


def _seam(volume: np.ndarray, value: float) -> np.ndarray:
    """Where resampling has blended a background of `value` with the zeros around it, and no tissue is near."""
    near = scipy.ndimage.maximum_filter(volume == 0, 9, mode="constant", cval=True)
    sizes = abs(volume - np.float32(value)) * ~near
    core = without_specks(sizes > _RINGING * typical(boxes.sample(sizes)))
    return near & ~scipy.ndimage.maximum_filter(core, 11) & core.any()


def has_ringing(volume: np.ndarray) -> bool:
    """Whether interpolation has spread a faint fringe around the tissue of a volume whose background is 0."""
    sampled = [boxes.lines(volume, axis) for axis in range(3)]
    level, signed = _level(sampled[2])
    rings, air, tissue = False, 0, 0
    for lines in sampled:
        inner = boxes.between((abs(lines) if signed else lines) > _FAINT * level)
        fringe = np.count_nonzero(lines[~inner])
        rings |= fringe > max(0.025 * inner.sum(), inner.any(1).sum())
        inner = boxes.between(abs(lines) > _RINGING * level)
        noise = ~inner & (lines > _QUIET * level)
        air, tissue = air + np.sum(noise[:, :-2] & noise[:, 1:-1] & noise[:, 2:]), tissue + inner.sum()
    return bool(rings and air <= 0.25 * tissue)  # ringing alternates, but air's noise stays above 0


def solid(volume: np.ndarray) -> np.ndarray:
    """The tissue of a volume whose edge is blurred and rings. Clefts and holes count, as fluid is as dark as a lobe."""
    level, signed = _level(boxes.sample(volume))
    sizes = abs(volume) if signed else volume
    edge = (0.4 * scipy.ndimage.maximum_filter(sizes, 5)).clip(_RINGING * level, 0.45 * level)
    grown = scipy.ndimage.maximum_filter(np.pad(without_specks(sizes > edge), 2), 3)
    around, _ = scipy.ndimage.label(~grown)
    return scipy.ndimage.minimum_filter(around != around[0, 0, 0], 3)[2:-2, 2:-2, 2:-2]


def without_specks(mask: np.ndarray) -> np.ndarray:
    pieces, _ = scipy.ndimage.label(mask, np.ones((3, 3, 3)))
    sizes = np.bincount(pieces[mask], minlength=1)
    return mask & (sizes >= 0.005 * sizes.max())[pieces]


def _level(values: np.ndarray) -> tuple[float, bool]:
    """The typical size, and whether tissue lies on both sides of 0, as in a scan standardised within its brain."""
    level = typical(values)
    return level, bool(np.sum(values < -level / 2) > 0.05 * np.sum(values > level / 2))
