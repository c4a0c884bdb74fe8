"""From a case's files to the arrays that a model takes."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float16

from jaxseg.data import boxes, intensities, nifti, resampling
from jaxseg.data.boxes import Box
from jaxseg.data.cases import Case, Dataset
from jaxseg.data.grids import Grid, check_size
from jaxseg.data.task import Subject, Task
from jaxseg.data.traits import Traits
from jaxseg.errors import UserError

SPACING_TOLERANCE = 0.01
"""An axis whose spacing is within this share of the task's is not worth the blur of resampling."""

_BLANK = np.zeros((0, 0, 0), np.float32), boxes.whole((0, 0, 0))
_log = logging.getLogger("jaxseg")


@dataclass(frozen=True)
class Frame:
    """A case's output grid, and the model's grid: the same field of view in RAS order at the task's spacing."""

    header: nifti.Header
    """Of the channel on whose grid the answer is written."""
    shape: tuple[int, ...]
    headers: dict[str, nifti.Header]

    @property
    def grid(self) -> Grid:
        return self.header.grid

    @classmethod
    def of(cls, headers: dict[str, nifti.Header], task: Task) -> "Frame":
        header = headers.get(task.grid_channel) or next(iter(headers.values()))
        ratios = np.divide(header.grid.ras.spacing, task.spacing)
        ratios[abs(ratios - 1) <= SPACING_TOLERANCE] = 1
        shape = tuple(max(1, int(length + 0.501)) for length in ratios * header.grid.ras.shape)
        spacing = "×".join(f"{length:g}" for length in task.spacing)
        check_size(shape, f"{header.path}: is {header.grid.summary()}, so at the model's {spacing} mm it would have")
        return cls(header, shape, headers)

    def matrix_to(self, source: Grid) -> np.ndarray:
        """From a voxel of the model's grid to its position on `source.ras`."""
        zoom = resampling.zoom(self.grid.ras.shape, self.shape)
        return zoom if source.matches(self.grid) else np.linalg.inv(source.ras.affine) @ self.grid.ras.affine @ zoom


@dataclass(frozen=True)
class Scan:
    """An unlabelled counterpart of `Subject` that knows the way back to its files' grid."""

    id: str
    image: Float16[np.ndarray, "x y z channel"]
    brain: Bool[np.ndarray, "x y z"]
    frame: Frame
    box: Box
    """Where the arrays lie on the model's grid."""
    traits: Traits = field(default_factory=Traits)

    def seen_by(self, task: Task) -> "Scan":
        """The same box of the same scan, as one of the tasks that it was loaded for preprocesses it."""
        return self

    @property
    def voxel_ml(self) -> float:
        """The volume of one voxel of the output grid."""
        return self.frame.grid.voxel_ml


def plan_task(cases: Sequence[Case], dataset: Dataset) -> Task:
    """The task of training on `cases`: their median spacing, and the channel that their labels were drawn on."""
    assert dataset.coding is not None, "the data set must have been found with labelled=True"
    grids = [nifti.read_header(case.label).grid if case.label else _first_grid(case, dataset) for case in cases]
    step = max(1, len(cases) // 16)
    votes = Counter(
        name
        for case, grid in zip(cases[::step], grids[::step], strict=True)
        for name, header in read_headers(case, dataset.channels).items()
        if header.grid.matches(grid)
    )
    x, y, z = (round(float(length), 4) for length in np.median([grid.ras.spacing for grid in grids], axis=0))
    grid_channel = max(dataset.channels, key=lambda name: votes[name])
    return Task(
        dataset.channels,
        dataset.coding,
        (x, y, z),
        grid_channel,
        overruled=dataset.overruled,
        numbered=dataset.numbered,
    )


def fit_task(task: Task, training: Sequence[Subject]) -> Task:
    """`task` with whatever its preprocessing learns from the training cases, which were prepared for `task`."""
    return task


def _first_grid(case: Case, dataset: Dataset) -> Grid:
    first = dataset.channels[0]
    return read_headers(case, [first])[first].grid


def read_headers(case: Case, channels: Sequence[str]) -> dict[str, nifti.Header]:
    if problems := case.problems(channels, labelled=False):
        raise UserError("\n".join(problems))
    paths = dict.fromkeys(case.channels[name] for name in channels)
    headers = {path: nifti.read_header(path, case.volumes_per_file) for path in paths}
    return {name: headers[case.channels[name]] for name in channels}


def needed_channels(present: Collection[str], task: Task, spare: int) -> tuple[str, ...]:
    """The task's channels, less the absent ones if there are no more than `spare` of those."""
    found = tuple(name for name in task.channels if name in present)
    return found if len(task.channels) - len(found) <= spare else task.channels


def frame_of(case: Case, task: Task, spare: int = 0) -> Frame:
    """Reads headers only, so that an absurd size is refused before memory is taken."""
    return Frame.of(read_headers(case, needed_channels(case.channels, task, spare)), task)


def load_scan(case: Case, task: Task, spare: int = 0, others: Sequence[Task] = ()) -> Scan:
    return scan_of(case.id, frame_of(case, task, spare), task, tuple(case.channels) if case.stacked else (), others)


def scan_of(case_id: str, frame: Frame, task: Task, stacked: Sequence[str] = (), others: Sequence[Task] = ()) -> Scan:
    """`stacked` names the volumes of the one file, if there is one. A channel that `frame` lacks is blank."""
    first = next(iter(frame.headers.values()))
    if absent := [name for name in task.channels if name not in frame.headers]:
        _log.warning(f"case {case_id}: has no {' or '.join(absent)} channel, so its result is less reliable")
    with ThreadPoolExecutor(2) as pool:
        if stacked:
            volumes = zip(stacked, nifti.read_volumes(first), strict=True)
            jobs = {name: pool.submit(_place, frame, name, volume) for name, volume in volumes if name in task.channels}
        else:
            jobs = {name: pool.submit(_place, frame, name) for name in frame.headers}
    placed = [_BLANK if name in absent else jobs.pop(name).result() for name in task.channels]
    if not any(array.size for array, _ in placed):
        raise UserError(f"case {case_id} in {first.path.parent}: every channel is blank")
    box = boxes.union([own for array, own in placed if array.size])
    channels = [boxes.move(array, own, box) for array, own in (placed.pop(0) for _ in task.channels)]
    brain = np.zeros(boxes.shape_of(box), bool)
    for channel in channels:
        brain |= channel != 0
    return Scan(case_id, intensities.standardise(channels, brain), brain, frame, box)


def _place(frame: Frame, name: str, volume: np.ndarray | None = None) -> tuple[np.ndarray, Box]:
    """One channel on the model's grid with a background of 0, cropped to its tissue, and the box of that."""
    header = frame.headers[name]
    if volume is None:
        (volume,) = nifti.read_volumes(header)
    volume = header.grid.to_ras(volume)
    background = _clean(volume, header.path)
    box = boxes.bounding(volume != background)
    if box is None:
        _log.warning(f"{header.path}: the {name} channel is blank")
        return _BLANK
    volume = boxes.copy_across(np.empty(boxes.shape_of(box), np.float32 if background else volume.dtype), volume[box])
    if background:
        volume -= background
    matrix = frame.matrix_to(header.grid)
    if resampling.is_identity(matrix) and header.grid.ras.shape == frame.shape:
        return volume, box

    box, matrix = resampling.window(matrix, box, frame.shape)
    volume = resampling.tissue(volume, matrix, boxes.shape_of(box))
    grids = f"\n  {header.grid}\n  {frame.grid}"
    tight = boxes.bounding(volume != 0)
    if tight is None:
        raise UserError(f"{header.path}: none of its tissue lies on the grid of the case's other files:{grids}")
    if header.grid.ras.shape == frame.grid.ras.shape and not header.grid.matches(frame.grid):
        _log.warning(f"{header.path}: resampled, as it has the shape of the case's grid but lies elsewhere:{grids}")
    placed = tuple(slice(b.start + t.start, b.start + t.stop) for b, t in zip(box, tight, strict=True))
    return volume[tight], placed


def _clean(volume: np.ndarray, path: Path) -> float:
    """Find the background value, and give it to non-finite voxels.

    It is 0 unless all eight corners agree on another, as they do in a skull-stripped scan that was standardised.
    """
    corners = volume[np.ix_([0, -1], [0, -1], [0, -1])]
    values = np.unique(corners[np.isfinite(corners)])
    background = values.item() if values.size == 1 else 0
    if volume.dtype.kind == "f" and (count := np.count_nonzero(bad := ~np.isfinite(volume))):
        _log.warning(f"{path}: {count} voxels are NaN or infinite, and are taken as background")
        volume[bad] = background
    return background
