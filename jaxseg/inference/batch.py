"""From case files to segmentation files, with reading and writing overlapping the network."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.special import entr

from jaxseg.data import codings, nifti, prepare, restore
from jaxseg.data.cases import Case
from jaxseg.data.layouts import find_inputs
from jaxseg.data.task import Coding, Task
from jaxseg.errors import UserError, require
from jaxseg.inference.segmenter import Segmentation, Segmenter
from jaxseg.metrics.tables import write_csv

_VOXELS_AHEAD = 2**26
"""Scans are read ahead only while those waiting hold fewer voxels than this."""


@dataclass(frozen=True)
class Job:
    case: Case
    coding: Coding


@dataclass(frozen=True)
class Outputs:
    folder: Path
    probabilities: bool = False
    uncertainty: bool = False
    volumes: bool = False

    def path(self, case_id: str, kind: str = "") -> Path:
        return self.folder / kind / f"{case_id}.nii.gz"

    @property
    def table(self) -> Path:
        return self.folder / "volumes.csv"

    def all_paths(self, case_id: str) -> list[Path]:
        maps = [self.path(case_id, kind) for kind in ("probabilities", "uncertainty") if getattr(self, kind)]
        return [self.path(case_id), *maps, *([self.table] if self.volumes else [])]


def plan(inputs: Sequence[Path], task: Task, outputs: Outputs, labels: str | None) -> list[Job]:
    """The cases and the coding of each, once it is certain that writing them would destroy nothing."""
    jobs = []
    for path in inputs:
        dataset = find_inputs(path, task, labels)
        jobs += [Job(case, dataset.coding or task.coding) for case in dataset.cases]
    twice = [name for name, count in Counter(job.case.id.casefold() for job in jobs).items() if count > 1]
    require(
        not twice, f"more than one input holds a case named {', '.join(twice[:3])}; predict them into separate folders"
    )
    sources = {path.resolve() for path in (*inputs, *(path for job in jobs for path in job.case.files))}
    for job in jobs:
        for path in outputs.all_paths(job.case.id):
            require(path.resolve() not in sources, f"{path} is an input; choose another --out")
        path = outputs.path(job.case.id)
        require(
            not path.exists() or _is_ours(path), f"{path} exists and is not jaxseg's prediction; choose another --out"
        )
    if outputs.volumes and outputs.table.exists():
        header = outputs.table.read_bytes().partition(b"\n")[0].strip()
        require(header.endswith(b"_ml"), f"{outputs.table} exists and is not jaxseg's; choose another --out")
    outputs.folder.mkdir(parents=True, exist_ok=True)
    return jobs


def _is_ours(path: Path) -> bool:
    try:
        return nifti.read_labels(path).coding is not None
    except UserError:
        return False


def run(jobs: Sequence[Job], segmenter: Segmenter, outputs: Outputs, on_done: Callable[[int], None]) -> list[str]:
    """Segment every case that can be, and return what is wrong with each of the others."""
    task, coding_of = segmenter.models[0].task, {job.case.id: job.coding for job in jobs}
    failures: list[str] = []
    rows: list[list[str | float]] = []
    writing: deque[Future[list[str | float]]] = deque()

    def finish_writing(leave: int) -> None:
        while len(writing) > leave:
            try:
                rows.append(writing.popleft().result())
            except (UserError, OSError) as error:
                failures.append(str(error))
            on_done(len(rows) + len(failures))

    with ThreadPoolExecutor(min(len(segmenter.team), 8)) as readers, ThreadPoolExecutor(2) as writers:
        scans = _read([job.case for job in jobs], segmenter, readers, failures.append)
        for scan, segmentation in segmenter.segment(scans):
            writing.append(writers.submit(_write, scan, segmentation, coding_of[scan.id], outputs))
            finish_writing(len(segmenter.team) if scan.brain.size < _VOXELS_AHEAD // 2 else 0)
            del scan, segmentation
        finish_writing(0)
    for case_id in coding_of.keys() - {row[0] for row in rows}:
        # An earlier model's answer must not pass for this one's.
        if (stale := outputs.path(case_id)).exists():
            stale.replace(stale.with_name(f"{stale.name}.old"))
    if outputs.volumes:
        write_csv(outputs.table, [["case", *(f"{region}_ml" for region, _ in task.coding.regions)], *rows])
    return failures


def _read(
    cases: Sequence[Case], segmenter: Segmenter, readers: ThreadPoolExecutor, fail: Callable[[str], None]
) -> Iterator[prepare.Scan]:
    task, spare, ahead = segmenter.models[0].task, segmenter.spare_channels, 2 * len(segmenter.team)
    waiting: deque[tuple[Future[prepare.Scan], int]] = deque()

    def oldest() -> Iterator[prepare.Scan]:
        try:
            yield waiting.popleft()[0].result()
        except (UserError, OSError) as error:
            fail(str(error))

    for case in cases:
        try:
            voxels = math.prod(prepare.frame_of(case, task, spare).shape)
        except (UserError, OSError) as error:
            fail(str(error))
            continue
        while waiting and (len(waiting) > ahead or voxels + sum(size for _, size in waiting) > _VOXELS_AHEAD):
            yield from oldest()
        waiting.append((readers.submit(prepare.load_scan, case, task, spare), voxels))
    while waiting:
        yield from oldest()


def _write(scan: prepare.Scan, segmentation: Segmentation, coding: Coding, outputs: Outputs) -> list[str | float]:
    """Returns the case's row of the volume table."""
    classes, like = restore.labels_on_grid(segmentation.labels, scan), scan.frame.header
    nifti.write(outputs.path(scan.id), codings.encode(classes, coding), like, coding)
    if (probabilities := segmentation.probabilities) is not None:
        if outputs.probabilities:
            nifti.write(
                outputs.path(scan.id, "probabilities"), restore.probabilities_on_grid(probabilities, scan), like
            )
        if outputs.uncertainty:
            entropy = entr(probabilities).sum(-1) / np.float32(np.log(len(coding.classes)))
            nifti.write(outputs.path(scan.id, "uncertainty"), restore.map_on_grid(entropy, scan, 0), like)
    counts = np.bincount(classes[classes > 0], minlength=len(coding.classes))
    return [scan.id, *(round(float(counts[list(region)].sum() * scan.voxel_ml), 3) for _, region in coding.regions)]
