"""Binary masks, their components, and the boxes that keep work on them small."""

import numpy as np
import scipy
from jaxtyping import Bool, Int

from jaxseg.data import boxes

Mask = Bool[np.ndarray, "x y z"]


def bounding_box(mask: Mask, margin: int = 0) -> boxes.Box:
    """The smallest box that holds the mask, widened by `margin` within the array. Empty if the mask is."""
    box = boxes.bounding(mask)
    return boxes.widened(box, margin, mask.shape) if box else boxes.whole((0, 0, 0))


def components(mask: Mask) -> tuple[Int[np.ndarray, "x y z"], Int[np.ndarray, " number"]]:
    """The number of each voxel's 26-connected component, and each number's size. 0 is the rest, and has size 0."""
    numbers, box = np.zeros(mask.shape, np.int32), bounding_box(mask)
    scipy.ndimage.label(mask[box], np.ones((3, 3, 3)), output=numbers[box])
    return numbers, np.bincount(numbers[box][mask[box]], minlength=1)
