"""From a model's answer back to the grid of the files that it was asked about."""

import numpy as np
from jaxtyping import Float, UInt8
from numpy.typing import ArrayLike

from jaxseg.data import boxes, resampling
from jaxseg.data.prepare import Scan


def labels_on_grid(classes: UInt8[np.ndarray, "x y z"], scan: Scan) -> np.ndarray:
    """From `scan.image`'s voxels to the input's."""
    grid, box = scan.frame.grid, scan.box
    classes = np.asarray(classes, np.uint8)
    assert classes.shape == scan.brain.shape, (classes.shape, scan.brain.shape)
    if grid.ras.shape != scan.frame.shape:
        uncropped = boxes.move(classes, box, boxes.whole(scan.frame.shape))
        classes, box = resampling.lesions(uncropped, resampling.zoom(scan.frame.shape, grid.ras.shape), grid.ras.shape)
    output = np.zeros(grid.shape, np.uint8, order="F")
    boxes.copy_across(grid.to_ras(output)[box], classes)
    return output


def map_on_grid(values: Float[np.ndarray, "x y z *k"], scan: Scan, outside: ArrayLike) -> np.ndarray:
    """One or k maps as float32 on the input's grid, with `outside` beyond the brain's box."""
    grid, values = scan.frame.grid, np.asarray(values)
    assert values.shape[:3] == scan.brain.shape, (values.shape, scan.brain.shape)
    box, matrix = resampling.window(resampling.zoom(scan.frame.shape, grid.ras.shape), scan.box, grid.ras.shape)
    output = np.full((*grid.shape, *values.shape[3:]), outside, np.float32, order="F")
    for index in np.ndindex(values.shape[3:]):
        one = resampling.linear(np.ascontiguousarray(values[..., *index]), matrix, boxes.shape_of(box))
        boxes.copy_across(grid.to_ras(output[..., *index])[box], one)
    return output


def probabilities_on_grid(values: Float[np.ndarray, "x y z class"], scan: Scan) -> np.ndarray:
    return map_on_grid(values, scan, np.arange(values.shape[-1]) == 0)
