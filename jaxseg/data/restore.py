"""From a model's answer back to the grid of the files that it was asked about."""

import numpy as np
from jaxtyping import Float, UInt8
from numpy.typing import ArrayLike

from jaxseg.data import boxes, lattice, nifti, resampling
from jaxseg.data.boxes import Box
from jaxseg.data.grids import Grid
from jaxseg.data.prepare import Frame, Scan, frame_of
from jaxseg.data.task import Source, Task


def labels_on_grid(classes: UInt8[np.ndarray, "x y z"], scan: Scan) -> np.ndarray:
    """From `scan.image`'s voxels to the input's."""
    return _labels_on(scan.frame.grid, classes, scan.frame, scan.box)


def labels_beside_truth(
    classes: UInt8[np.ndarray, "x y z"], source: Source, task: Task
) -> tuple[np.ndarray, nifti.Header]:
    """From a subject's voxels to those of the channel that its label was drawn on, with that channel's header."""
    frame = frame_of(source.case, task)
    headers = [frame.header, *frame.headers.values()]
    hosts = lattice.hosts_of(nifti.read_header(source.label).grid, dict(enumerate(each.grid for each in headers)))
    header = headers[min(hosts, default=0)]
    return _labels_on(header.grid, classes, frame, source.box), header


def _labels_on(grid: Grid, classes: UInt8[np.ndarray, "x y z"], frame: Frame, box: Box) -> np.ndarray:
    classes, own = np.asarray(classes, np.uint8), grid.matches(frame.grid)
    assert classes.shape == boxes.shape_of(box), (classes.shape, box)
    if grid.ras.shape != frame.shape or not own:
        matrix = resampling.zoom(frame.shape, grid.ras.shape) if own else np.linalg.inv(frame.matrix_to(grid))
        classes, box = resampling.lesions(boxes.move(classes, box, boxes.whole(frame.shape)), matrix, grid.ras.shape)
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
