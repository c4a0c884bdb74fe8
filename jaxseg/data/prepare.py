"""From a case's files to the arrays that a model takes."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
from jaxtyping import Bool, Float16
from nibabel.affines import from_matvec

from jaxseg.data import boxes, files, hounsfield, lattice, nifti, resampling
from jaxseg.data.boxes import Box
from jaxseg.data.cases import CHANNELS, Case, Dataset
from jaxseg.data.channels import HOT, Channel, brain_of, clean, has_peaks, image_of, with_kind
from jaxseg.data.grids import Grid, check_size
from jaxseg.data.preprocessing import BEFORE_FORMAT_3, Preprocessing, Window
from jaxseg.data.task import IGNORED, Subject, Task
from jaxseg.data.traits import Traits
from jaxseg.errors import UserError

SPACING_TOLERANCE = 0.01
"""An axis whose spacing is within this share of the task's is not worth the blur of resampling."""
_VOXELS_AT_ONCE = 2**26
"""Of a scan's channels that are read side by side."""

Placed = dict[Preprocessing, dict[str, Channel]]
"""A scan's channels on the model's grid, under each preprocessing."""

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

    @property
    def channel(self) -> str:
        return next(name for name, header in self.headers.items() if header is self.header)

    @property
    def spacing(self) -> np.ndarray:
        """Of the model's grid."""
        return np.multiply(self.grid.ras.spacing, self.grid.ras.shape) / self.shape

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
    views: dict[Preprocessing, "Scan"] = field(default_factory=dict, repr=False)
    """The scan under each preprocessing that it was loaded for, if there are several."""

    def seen_by(self, task: Task) -> "Scan":
        """The same box of the same scan, as one of the tasks that it was loaded for preprocesses it."""
        return self.views[task.preprocessing] if self.views else self

    @property
    def affine(self) -> np.ndarray:
        """From the arrays' voxels to millimetres."""
        corner = from_matvec(np.eye(3), [side.start for side in self.box])
        return self.frame.grid.ras.affine @ self.frame.matrix_to(self.frame.grid) @ corner


def plan_task(cases: Sequence[Case], dataset: Dataset) -> Task:
    """The task of training on `cases`: their median spacing, and the channel that their labels were drawn on."""
    assert dataset.coding is not None, "the data set must have been found with labelled=True"
    votes: Counter[str] = Counter()
    for case in cases[:: max(1, len(cases) // 16)]:
        hosts = {name: header.grid for name, header in read_headers(case, dataset.channels).items()}
        votes.update(lattice.hosts_of(nifti.read_header(case.label).grid, hosts) if case.label else ())
    grid_channel = max(dataset.channels, key=lambda name: votes[name])
    grids = [read_headers(case, [grid_channel])[grid_channel].grid for case in cases]
    spacings, single = [grid.ras.spacing for grid in grids], np.max([grid.ras.shape for grid in grids], 0) == 1
    # A single slice must not be stretched into several.
    x, y, z = (round(float(length), 4) for length in np.where(single, np.max(spacings, 0), np.median(spacings, 0)))
    preprocessing = _recognise(cases[:: max(1, len(cases) // 3)][:3], dataset)
    return Task(
        dataset.channels, dataset.coding, (x, y, z), grid_channel, preprocessing, dataset.overruled, dataset.numbered
    )


def _recognise(sample: Sequence[Case], dataset: Dataset) -> Preprocessing:
    """What the data set declares, and what most of a few cases show: Hounsfield units, or lesions as bright peaks."""

    def usual(name: str, test: Callable[[np.ndarray], bool], fewest: int) -> bool:
        votes = []
        for case in sample:
            with suppress(UserError):  # a damaged file is reported when its case is prepared
                volumes = nifti.read_volumes(read_headers(case, [name])[name])
                votes.append(test(next(islice(volumes, list(case.channels).index(name) * case.stacked, None))))
            if votes.count(False) == 2:
                break
        return sum(votes) >= fewest and 2 * sum(votes) > len(votes)

    scalings = dict(dataset.normalisations)
    for name in set(dataset.channels) - {*scalings, *CHANNELS}:
        if usual(name, lambda volume: hounsfield.likeness(boxes.sample(volume)) == "ct", 1):
            scalings[name] = "ct"
    with ThreadPoolExecutor(files.cores()) as pool:
        peaks = any(pool.map(lambda name: usual(name, has_peaks, 2), set(dataset.channels) - set(scalings)))
    return Preprocessing(
        peaks=peaks,
        windows=tuple(Window(name) for name in dataset.channels if scalings.get(name) == "ct"),
        unscaled=tuple(name for name in dataset.channels if scalings.get(name) == "none"),
    )


def fit_task(task: Task, training: Sequence[Subject]) -> Task:
    """`task` with whatever its preprocessing learns from the training cases, which were prepared for `task`."""

    def fitted(window: Window) -> Window:
        index = task.channels.index(window.channel)
        labelled = (one.image[..., index][(one.label != 0) & (one.label != IGNORED)] for one in training)
        return hounsfield.fit(window, labelled) if window.provisional else window

    windows = tuple(map(fitted, task.preprocessing.windows))
    # Where it is usual for only some channels to be stripped, the skull in the others is meant to be seen.
    usual = 2 * sum(subject.traits.partly_stripped for subject in training) > len(training)
    strip = task.preprocessing.strip and not usual
    # A lesion that fills its brain stands in faint tissue, which was taken for background.
    mend = task.preprocessing.mend and 10 * sum(map(_is_all_lesion, training)) <= len(training)
    return replace(task, preprocessing=replace(task.preprocessing, windows=windows, strip=strip, mend=mend))


def _is_all_lesion(subject: Subject) -> bool:
    healthy, *lesions = subject.class_counts
    return sum(lesions) > 9 * healthy and sum(lesions) > 0.9 * int(subject.brain.sum())


def read_headers(case: Case, channels: Sequence[str]) -> dict[str, nifti.Header]:
    if problems := case.problems(channels, labelled=False):
        raise UserError("\n".join(problems))
    if case.series:
        return {name: case.series[name].header(case.channels[name]) for name in channels}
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
    return scan_of(case.id, frame_of(case, task, spare), task, tuple(case.channels) * case.stacked, others)


def scan_of(case_id: str, frame: Frame, task: Task, stacked: Sequence[str] = (), others: Sequence[Task] = ()) -> Scan:
    """`stacked` names the volumes of the one file, if there is one. A channel that `frame` lacks is blank.

    `others` are further tasks for `Scan.seen_by`, with the same channels and spacing. The box holds all their brains.
    """
    return join(case_id, frame, place(case_id, frame, task, stacked, others), task)


def place(case_id: str, frame: Frame, task: Task, stacked: Sequence[str], others: Sequence[Task]) -> Placed:
    first = next(iter(frame.headers.values()))
    nifti.tell_doubts(frame.headers.values())
    if absent := [name for name in task.channels if name not in frame.headers]:
        _log.warning(f"case {case_id}: has no {' or '.join(absent)} channel, so its result is less reliable")
    ways = list(dict.fromkeys(each.preprocessing for each in (task, *others)))
    with ThreadPoolExecutor(max(min(files.cores(), _VOXELS_AT_ONCE // math.prod(frame.grid.shape)), 2)) as pool:
        volumes = (
            zip(stacked, nifti.read_volumes(first), strict=True) if stacked else dict.fromkeys(frame.headers).items()
        )
        jobs = {
            name: pool.submit(_load, frame, name, ways, volume) for name, volume in volumes if name in task.channels
        }
    return {
        way: {name: Channel() if name in absent else jobs[name].result()[way] for name in task.channels} for way in ways
    }


def join(case_id: str, frame: Frame, ways: Placed, task: Task) -> Scan:
    views = {}
    for way, placed in ways.items():
        if not any(channel.values.size for channel in placed.values()):
            raise UserError(f"case {case_id} in {frame.header.path.parent}: every channel is blank")
        brain, box, partly_stripped = brain_of(placed, way)
        if partly_stripped:
            _log.warning(f"case {case_id}: only some channels are skull-stripped, so their brain is used for all")
        image = image_of(placed, brain, box, way)
        spacings = {name: header.grid.ras.spacing for name, header in frame.headers.items()}
        traits = Traits.of(placed, image, brain, frame.spacing, spacings, partly_stripped)
        views[way] = Scan(case_id, image, brain, frame, box, traits)
    if len(views) == 1:
        return views[task.preprocessing]
    box = boxes.union([view.box for view in views.values()])
    views = {way: _in_box(view, box) for way, view in views.items()}
    return replace(views[task.preprocessing], views=views)


def _in_box(scan: Scan, box: Box) -> Scan:
    image, brain = (boxes.move(array, scan.box, box) for array in (scan.image, scan.brain))
    return replace(scan, image=image, brain=brain, box=box)


def _load(
    frame: Frame, name: str, ways: Sequence[Preprocessing], volume: np.ndarray | None
) -> dict[Preprocessing, Channel]:
    """One channel on the model's grid, under each preprocessing."""
    header = frame.headers[name]
    if volume is None:
        (volume,) = nifti.read_volumes(header)
    volume = header.grid.to_ras(volume)
    if volume.dtype.kind == "f" and (count := np.count_nonzero(~np.isfinite(volume))):
        _log.warning(f"{header.path}: {count} voxels are NaN or infinite, and are taken as background")
    placed = {}
    for way in ways:
        channel = clean(volume if way is ways[-1] else volume.copy("K"), name, way)
        if channel.damage and way == BEFORE_FORMAT_3:
            _log.warning(
                f"{header.path}: has {' and '.join(channel.damage)}, which this model's preprocessing does not remove, "
                "so the result may be wrong; a model that is trained or fine-tuned with this release removes it"
            )
        elif HOT in channel.damage and way.mend:
            _log.warning(f"{header.path}: has {HOT}, which are given their neighbours' values")
        if channel.values.size:
            channel = with_kind(_place(channel, frame, header), name, way)
        else:
            _log.warning(f"{header.path}: the {name} channel is blank")
        placed[way] = channel
    return placed


def _place(channel: Channel, frame: Frame, header: nifti.Header) -> Channel:
    matrix = frame.matrix_to(header.grid)
    if resampling.is_identity(matrix) and header.grid.ras.shape == frame.shape:
        return channel
    channel = resampled(channel, matrix, frame.shape)
    grids = f"\n  {header.grid}\n  {frame.grid}"
    if not channel.values.size:
        raise UserError(f"{header.path}: none of its tissue lies on the grid of the case's other files:{grids}")
    if header.grid.ras.shape == frame.grid.ras.shape and not header.grid.matches(frame.grid):
        _log.warning(f"{header.path}: resampled, as it has the shape of the case's grid but lies elsewhere:{grids}")
    return channel


def resampled(channel: Channel, matrix: np.ndarray, shape: tuple[int, ...]) -> Channel:
    box, matrix = resampling.window(matrix, channel.box, shape)
    values = resampling.tissue(channel.values, matrix, boxes.shape_of(box))
    values, box = boxes.crop(values, box, values != 0)
    return replace(channel, values=values, box=box)
