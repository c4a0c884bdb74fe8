"""From the first network's detections to the second one's mask."""

import numpy as np
from jaxtyping import Bool
from scipy import ndimage


def lesion_box(found: Bool[np.ndarray, "x y z"], min_voxels: int, margin: int) -> Bool[np.ndarray, "x y z"]:
    """The box around the largest 26-connected component and all others of at least `min_voxels`."""
    box = np.zeros_like(found)
    components, count = ndimage.label(found, np.ones((3, 3, 3)))
    if count:
        sizes = np.bincount(components[found])
        kept = (sizes >= max(min_voxels, 1)) | (np.arange(len(sizes)) == sizes.argmax())
        (extent,) = ndimage.find_objects(kept[components].astype(np.uint8))
        box[tuple(slice(max(side.start - margin, 0), side.stop + margin) for side in extent)] = True
    return box
