"""Binary masks, and the boxes that keep work on them small."""

import numpy as np
from jaxtyping import Bool

Mask = Bool[np.ndarray, "x y z"]
Spacing = tuple[float, float, float]


def bounding_box(mask: Mask, margin: int = 0) -> tuple[slice, ...]:
    """The smallest box that holds the mask, widened by `margin` within the array. Empty if the mask is."""
    plane = np.asarray(mask.any(axis=2))
    if not plane.any():
        return (slice(0, 0),) * 3
    extents = map(np.flatnonzero, (plane.any(axis=1), plane.any(axis=0), mask.any(axis=(0, 1))))
    return tuple(slice(max(held[0] - margin, 0), held[-1] + 1 + margin) for held in extents)
