"""From the first network's detections to the second one's mask."""

import numpy as np
from jaxtyping import Bool

from jaxseg.metrics.masks import bounding_box, components


def lesion_box(found: Bool[np.ndarray, "x y z"], min_voxels: int, margin: int) -> Bool[np.ndarray, "x y z"]:
    """The box around the largest 26-connected component and all others of at least `min_voxels`."""
    box = np.zeros_like(found)
    numbers, sizes = components(found)
    if sizes.any():
        kept = (sizes >= max(min_voxels, 1)) | (np.arange(len(sizes)) == sizes.argmax())
        box[bounding_box(kept[numbers], margin)] = True
    return box
