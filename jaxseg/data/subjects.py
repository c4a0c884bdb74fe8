"""A scan together with its labels."""

import logging

import numpy as np

from jaxseg.data import boxes, codings, intensities, lattice, nifti, resampling
from jaxseg.data.cases import Case
from jaxseg.data.prepare import load_scan
from jaxseg.data.task import Coding, Source, Subject, Task
from jaxseg.errors import UserError

_log = logging.getLogger("jaxseg")


def load_subject(case: Case, task: Task, coding: Coding) -> Subject:
    """A scan with its label file, which is in `coding`."""
    if case.label is None:
        raise UserError("\n".join(case.problems((), labelled=True)))
    scan = load_scan(case, task)
    file = nifti.read_labels(case.label)
    grids = {header.path: header.grid for header in (scan.frame.header, *scan.frame.headers.values())}
    placed = lattice.place(codings.decode(file.values, coding, case.label), file.grid, grids)
    shown = f"\n  label: {file.grid}\n  {task.grid_channel}: {scan.frame.grid}"
    if placed is None:
        raise UserError(f"{case.label}: is on the grid of none of its case's channels, whole or cropped:{shown}")
    grid = grids[placed[0]]
    classes = grid.to_ras(placed[1])
    matrix = scan.frame.matrix_to(grid)
    if resampling.is_identity(matrix) and grid.ras.shape == scan.frame.shape:
        label = boxes.copy_across(np.empty(scan.brain.shape, np.uint8), classes[scan.box])
    else:
        label = boxes.move(*resampling.lesions(classes, matrix, scan.frame.shape), scan.box)
    counts = intensities.count_classes(label, scan.brain, len(coding.classes))
    if classes.any() and not label[scan.brain].any():
        if file.values.size != classes.size:
            raise UserError(f"{case.label}: lies outside the brain; was it cropped without moving its origin?{shown}")
        _log.warning(f"{case.label}: none of its labelled voxels lies in the brain at the model's spacing")
    return Subject(case.id, scan.image, scan.brain, label, counts, scan.traits, source=Source(case, coding, scan.box))
