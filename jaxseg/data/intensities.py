"""From raw channels to what the network sees."""

from collections.abc import Sequence

import numpy as np

from jaxseg.data import boxes

LARGEST = float(np.finfo(np.float16).max)
_OUTLYING = 10
"""Times the 99th percentile. The brightest voxels of real gliomas reach 3."""


def standardise(channels: Sequence[np.ndarray], brain: np.ndarray, robust: bool = False) -> np.ndarray:
    """Stack `channels` as float16, each with mean 0 and variance 1 in `brain`; 0 outside it or if constant.

    If `robust`, outlying voxels are clipped, and count in neither the mean nor the variance.
    """
    limits = [_limit(channel) if robust else None for channel in channels]
    moments = [_moments(channel, brain, limit) for channel, limit in zip(channels, limits, strict=True)]
    image = np.empty((*brain.shape, len(channels)), np.float16)
    for slab in boxes.slabs(brain.shape):
        outside = ~brain[slab]
        for index, (channel, limit, (mean, deviation)) in enumerate(zip(channels, limits, moments, strict=True)):
            values = channel[slab].astype(np.float32).clip(-limit, limit) if limit else channel[slab]
            values = np.subtract(values, np.float32(mean), dtype=np.float32)
            values *= np.float32(1 / deviation if deviation > 1e-6 * abs(mean) else 0)
            np.copyto(values, 0, where=outside)
            image[slab, ..., index] = values
    return image


def _limit(channel: np.ndarray) -> float | None:
    """The size beyond which a voxel is outlying, if any is."""
    sizes = abs(boxes.sample(channel))
    limit = _OUTLYING * float(np.quantile(sizes[sizes > 0], 0.99)) if sizes.any() else np.inf
    return limit if max(float(channel.max()), -float(channel.min())) > limit else None


def _moments(channel: np.ndarray, brain: np.ndarray, limit: float | None) -> tuple[float, float]:
    count, total, squares = 0, 0.0, 0.0
    for slab in boxes.slabs(brain.shape):
        values = channel[slab][brain[slab]].astype(np.float64)
        values = values[abs(values) <= limit] if limit else values
        count, total, squares = count + values.size, total + values.sum(), squares + np.square(values).sum()
    mean = total / count
    return mean, max(squares / count - mean**2, 0.0) ** 0.5


def count_classes(label: np.ndarray, brain: np.ndarray, classes: int) -> tuple[int, ...]:
    inside = label[brain]
    return tuple(int(np.count_nonzero(inside == index)) for index in range(classes))
