"""From case files to segmentation files, with reading and writing overlapping the network."""

import logging
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import scipy

from jaxseg.data import codings, nifti, prepare, restore
from jaxseg.data.cases import Case, nifti_stem
from jaxseg.data.dicom import seg
from jaxseg.data.files import cores
from jaxseg.data.intake import Intake
from jaxseg.data.layouts import inputs
from jaxseg.data.layouts.listing import is_segmentation, niftis_in
from jaxseg.data.task import Coding, Task
from jaxseg.devices import runtime
from jaxseg.errors import UserError, require
from jaxseg.inference import findings, remarks
from jaxseg.inference.folder import Corrected, Folder
from jaxseg.inference.segmenter import Segmentation, Segmenter
from jaxseg.inference.stamps import File, State

_LEAST_VOXELS_AHEAD, _BYTES_FOR_A_VOXEL = 2**26, 512
"""Scans that are being read, or written, may hold this many voxels, or one for so many bytes of the host's memory."""

_log = logging.getLogger("jaxseg")


@dataclass(frozen=True)
class Job:
    case: Case
    coding: Coding


def find_jobs(paths: Sequence[Path], task: Task, labels: str | None, **options: Any) -> dict[str, Job]:
    """The cases by id, and the coding to write for each. `options` are those of `inputs.Options`."""
    datasets = inputs.find(paths, task, inputs.Options(labels, **options))
    jobs = [Job(case, dataset.coding or task.coding) for dataset in datasets for case in dataset.cases]
    twice = [name for name, count in Counter(job.case.id.casefold() for job in jobs).items() if count > 1]
    require(
        not twice, f"more than one input holds a case named {', '.join(twice[:3])}; predict them into separate folders"
    )
    return {job.case.id: job for job in jobs}


@dataclass
class Batch:
    """One call's cases, and what has become of them."""

    jobs: dict[str, Job]
    folder: Folder
    maps: Sequence[str] = ()
    allow_unfamiliar: bool = False
    align: bool = True
    written: list[str] = field(default_factory=list, init=False)
    kept: list[str] = field(default_factory=list, init=False)
    errors: list[str] = field(default_factory=list, init=False)
    trained_on: dict[str, bool | None] = field(default_factory=dict, init=False)
    notices: dict[str, list[str]] = field(default_factory=dict, init=False)

    def plan(self, inputs: Sequence[Path]) -> list[Case]:
        """The cases to segment, once it is certain that writing them would destroy nothing."""
        folder = self.folder
        sources = {path.resolve() for path in (*inputs, *(p for job in self.jobs.values() for p in job.case.files))}
        for path in (folder.path(case_id, kind) for case_id in self.jobs for kind in ("", *self.maps)):
            for each in (path, path.with_suffix("")):
                require(each.resolve() not in sources, f"{each} is an input; choose another --out")
        for path, stem in niftis_in(folder.root).items():  # A NIfTI file would be read in place of its namesake.
            spared = stem not in self.jobs or nifti_stem(path.name) or is_segmentation(path)
            require(spared, f"{path} would be hidden by a mask of the same name; choose another --out")
        for path in folder.summary_paths:
            require(path.resolve() not in sources, f"{path} is an input; choose another --out")
            require(
                not folder.is_theirs(path) or folder.holds_predictions(),
                f"{path} is not as jaxseg wrote it, so it is not replaced; rename it, or choose another --out",
            )
        folder.root.mkdir(parents=True, exist_ok=True)
        theirs = {case: masks[0] for case in self.jobs if (masks := folder.masks(case)) and not masks[0].is_ours}
        # Among predictions, a mask without our marks is one that an editor has saved.
        foreign = theirs and not folder.holds_predictions()
        for case_id, mask in theirs.items():
            if foreign:
                self.errors.append(f"{mask.path} is not as jaxseg wrote it, and is kept; choose another --out")
            else:
                self._keep(case_id, mask)
        return [job.case for case_id, job in self.jobs.items() if case_id not in theirs]

    def run(self, cases: Sequence[Case], segmenter: Segmenter, on_done: Callable[[int], None]) -> None:
        """Segment every case that can be."""
        try:
            self._segment(cases, segmenter, on_done)
        finally:
            self.folder.settle({case_id: self.jobs[case_id].coding for case_id in self.kept})

    def _keep(self, case_id: str, mask: File) -> None:
        try:
            nifti.read_labels(mask.path)
        except UserError as error:
            self.errors.append(f"{error}; it is kept, so move it away to predict its case")
        else:
            self.kept.append(case_id)
            why = (
                "was changed after it was predicted" if mask.state == State.CHANGED else "was saved by another program"
            )
            _log.warning(f"{mask.path}: kept, as it {why}; move it away to predict its case again")

    def _fail(self, case_id: str, message: str) -> None:
        self.errors.append(message)
        try:
            self.folder.withdraw(case_id)
        except OSError as error:
            self.errors.append(str(error))

    @contextmanager
    def _attempt(self, case_id: str) -> Iterator[None]:
        try:
            yield
        except Corrected as corrected:
            self._keep(case_id, corrected.mask)
        except (UserError, OSError) as error:
            self._fail(case_id, str(error))
        except MemoryError:
            self._fail(case_id, f"case {case_id}: out of memory; predict it alone, or on a machine with more")

    def _segment(self, cases: Sequence[Case], segmenter: Segmenter, on_done: Callable[[int], None]) -> None:
        writing: deque[tuple[str, Future[None]]] = deque()
        room = max(_LEAST_VOXELS_AHEAD, runtime.host_memory() // _BYTES_FOR_A_VOXEL)
        position = {case.id: index for index, case in enumerate(cases, 1)}

        def finish_writing(leave: int) -> None:
            while len(writing) > leave or (writing and writing[0][1].done()):
                case_id, written = writing.popleft()
                with self._attempt(case_id):
                    written.result()
                on_done(position[case_id])

        def failed(scan: prepare.Scan, message: str) -> None:
            self._fail(scan.id, f"case {scan.id}: {message}")

        with ThreadPoolExecutor(cores()) as readers, ThreadPoolExecutor(cores()) as writers:
            for scan, segmentation in segmenter.segment(self._read(cases, segmenter, readers, room), on_failure=failed):
                writing.append((scan.id, writers.submit(self._write, scan, segmentation, segmenter.models[0].task)))
                maps = 1 if segmentation.probabilities is None else segmentation.probabilities.shape[-1]
                finish_writing(min(cores(), room // (2 * maps * scan.brain.size)))
                del scan, segmentation
            finish_writing(0)

    def _read(
        self, cases: Sequence[Case], segmenter: Segmenter, readers: ThreadPoolExecutor, room: int
    ) -> Iterator[prepare.Scan]:
        intake = Intake(segmenter.models, self.align, self.allow_unfamiliar)
        spare, ahead = segmenter.spare_channels, cores() + len(segmenter.team)
        waiting: deque[tuple[str, Future[prepare.Scan], int]] = deque()

        def load(case: Case, frame: prepare.Frame) -> prepare.Scan:
            mask = nifti.read_header(case.brain_mask) if case.brain_mask else None
            scan = intake.scan(case.id, frame, tuple(case.channels) * case.stacked, mask)
            self.notices[case.id] = remarks.vet(scan, segmenter.models, self.allow_unfamiliar, "--allow-unfamiliar")
            self.trained_on[case.id] = remarks.trained_on(scan, case.patient, segmenter.models)
            return scan

        def oldest() -> Iterator[prepare.Scan]:
            with self._attempt(waiting[0][0]):
                yield waiting.popleft()[1].result()

        for case in cases:
            with self._attempt(case.id):
                voxels = math.prod((frame := prepare.frame_of(case, intake.task, spare)).shape)
                while waiting and (len(waiting) > ahead or voxels + sum(size for *_, size in waiting) > room):
                    yield from oldest()
                waiting.append((case.id, readers.submit(load, case, frame), voxels))
        while waiting:
            yield from oldest()

    def _write(self, scan: prepare.Scan, segmentation: Segmentation, task: Task) -> None:
        coding, like = self.jobs[scan.id].coding, scan.frame.header
        classes = restore.labels_on_grid(segmentation.labels, scan)
        found = findings.of_prediction(scan, segmentation, classes, coding, self.notices[scan.id])
        found["views"] = findings.views(scan, segmentation, found, classes, task)
        note = {"trained_on": self.trained_on[scan.id]} | findings.note(found)
        checksum = self.folder.put_mask(scan.id, codings.encode(classes, coding), like, coding, note, found)
        if series := self.jobs[scan.id].case.series.get(scan.frame.channel):
            try:
                seg.write(self.folder.seg_path(scan.id), classes, coding, series)
            except UserError as error:
                self.errors.append(str(error))
        for kind in self.maps:
            assert segmentation.probabilities is not None
            try:
                self.folder.put_map(scan.id, kind, _map(kind, segmentation.probabilities, scan), like, checksum)
            except UserError as error:
                self.errors.append(str(error))
        self.written.append(scan.id)


def _map(kind: str, probabilities: np.ndarray, scan: prepare.Scan) -> np.ndarray:
    if kind == "probabilities":
        return restore.probabilities_on_grid(probabilities, scan)
    entropy = scipy.special.entr(probabilities).sum(-1) / np.float32(np.log(probabilities.shape[-1]))
    return restore.map_on_grid(entropy, scan, 0)
