"""From raw channels to what the network sees."""

from collections.abc import Sequence

import numpy as np

from jaxseg.data import boxes


def standardise(channels: Sequence[np.ndarray], brain: np.ndarray) -> np.ndarray:
    """Stack `channels` as float16, each with mean 0 and variance 1 in `brain`; 0 outside it or if constant."""
    moments = [_moments(channel, brain) for channel in channels]
    image = np.empty((*brain.shape, len(channels)), np.float16)
    for slab in boxes.slabs(brain.shape):
        outside = ~brain[slab]
        for index, (channel, (mean, deviation)) in enumerate(zip(channels, moments, strict=True)):
            values = np.subtract(channel[slab], np.float32(mean), dtype=np.float32)
            values *= np.float32(1 / deviation if deviation > 1e-6 * abs(mean) else 0)
            np.copyto(values, 0, where=outside)
            image[slab, ..., index] = values
    return image


def _moments(channel: np.ndarray, brain: np.ndarray) -> tuple[float, float]:
    count, total, squares = 0, 0.0, 0.0
    for slab in boxes.slabs(brain.shape):
        values = channel[slab][brain[slab]].astype(np.float64)
        count, total, squares = count + values.size, total + values.sum(), squares + np.square(values).sum()
    mean = total / count
    return mean, max(squares / count - mean**2, 0.0) ** 0.5


def count_classes(label: np.ndarray, brain: np.ndarray, classes: int) -> tuple[int, ...]:
    inside = label[brain]
    return tuple(int(np.count_nonzero(inside == index)) for index in range(classes))
