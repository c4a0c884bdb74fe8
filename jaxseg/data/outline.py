"""A coarse look at where a prepared scan's tissue lies."""

import numpy as np
from jaxtyping import Bool, Float

_SAMPLES = 40


def coarse(shape: tuple[int, ...]) -> tuple[slice, ...]:
    """Strides that leave at least 40 voxels of a long axis."""
    return tuple(slice(None, None, max(1, length // _SAMPLES)) for length in shape)


def levels(image: Float[np.ndarray, "x y z channel"], brain: np.ndarray) -> Float[np.ndarray, "2 channel"]:
    """How dark and how bright each channel gets within `brain`, which must not be empty."""
    some = np.unravel_index(np.flatnonzero(brain)[:: 1 + brain.size // 10_000], brain.shape)
    return np.quantile(image[some].astype(np.float32), (0.01, 0.99), axis=0).astype(np.float32)


def tissue(image: Float[np.ndarray, "x y z channel"], brain: np.ndarray) -> Bool[np.ndarray, "x y z"]:
    """`brain` without air. A brain fills half of its box; a much fuller mask has air or a noisy background in it."""
    if brain.mean() < 0.7:
        return brain
    dark, bright = levels(image, brain)
    solid = brain & (image > dark + 0.1 * (bright - dark)).any(-1)
    return solid if solid.any() else brain


def spread(voxels: Bool[np.ndarray, "x y z"]) -> Float[np.ndarray, "2 axis"]:
    """The mean and the standard deviation of the voxels' positions."""
    moments = []
    for others in ((1, 2), (0, 2), (0, 1)):
        counts = voxels.sum(others)
        centre = np.average(at := np.arange(len(counts)), weights=counts)
        moments.append((centre, np.average((at - centre) ** 2, weights=counts) ** 0.5))
    return np.transpose(moments)
