"""Prepared subjects on disk, so that each scan is read and standardised once."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from jaxseg.data import codings, files, records
from jaxseg.data.cases import Case
from jaxseg.data.prepare import frame_of
from jaxseg.data.subjects import load_subject
from jaxseg.data.task import Coding, Subject, Task
from jaxseg.errors import UserError

VERSION = 1
"""Raise this whenever the same files would be prepared differently."""
_ARRAYS = ("image", "brain", "label")
_VOXELS_AT_ONCE = 2**27


def prepare(
    cases: Sequence[Case], task: Task, coding: Coding, on_done: Callable[[], None] = lambda: None
) -> list[Subject]:
    """The subjects of `cases`, whose label files are in `coding`. `on_done` is called once for each."""
    if coding.classes != task.coding.classes:
        raise UserError(
            f"labels coded as {codings.describe(coding)} do not have the classes of the training data's, "
            f"{codings.describe(task.coding)}"
        )
    entries = [_entry(case, task, coding) for case in cases]
    subjects = [_open(entry, case.id) for entry, case in zip(entries, cases, strict=True)]
    missing = {entry: case for entry, case, subject in zip(entries, cases, subjects, strict=True) if subject is None}
    pool = ThreadPoolExecutor(worker_count(list(missing.values()), task))
    try:
        jobs = {entry: pool.submit(_build, entry, case, task, coding) for entry, case in missing.items()}
        prepared = []
        for entry, case, subject in zip(entries, cases, subjects, strict=True):
            prepared.append(subject or _subject(entry, case.id, jobs[entry].result()))
            on_done()
    finally:
        pool.shutdown(cancel_futures=True)
    return prepared


def worker_count(cases: Sequence[Case], task: Task) -> int:
    """How many of `cases` to hold in memory at once: one for each core, or fewer if they are very large."""
    frames = (frame_of(case, task) for case in cases)
    largest = max((math.prod(shape) for frame in frames for shape in (frame.shape, frame.grid.shape)), default=1)
    return max(1, min(os.cpu_count() or 1, 8, _VOXELS_AT_ONCE // largest))


def _entry(case: Case, task: Task, coding: Coding) -> Path:
    if problems := case.problems(task.channels, labelled=True):
        raise UserError("\n".join(problems))
    try:
        # The change time catches an edit that keeps the size and restores the modification time.
        stats = [(os.path.realpath(path), path.stat()) for path in case.files]
    except FileNotFoundError as error:
        raise UserError(f"{error.filename}: no such file") from error
    sources = [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]
    roles = [(name, case.files.index(path)) for name, path in case.channels.items()]
    settings = (
        VERSION,
        task.channels,
        task.spacing,
        task.grid_channel,
        records.describe(task.preprocessing),
        coding.values,
        coding.ignore,
    )
    key = hashlib.sha256(json.dumps([sources, roles, settings]).encode()).hexdigest()
    return files.cache_folder() / "scans" / key[:32]


def _subject(entry: Path, case_id: str, class_counts: Sequence[int]) -> Subject:
    image, brain, label = (entry / f"{name}.npy" for name in _ARRAYS)
    return Subject(case_id, image, brain, label, tuple(class_counts))


def _open(entry: Path, case_id: str) -> Subject | None:
    try:
        subject = _subject(entry, case_id, json.loads((entry / "class_counts.json").read_bytes()))
        whole = subject.image.shape[:3] == subject.brain.shape == subject.label.shape
    except (OSError, EOFError, ValueError, TypeError):
        return None
    return subject if whole else None


def _build(entry: Path, case: Case, task: Task, coding: Coding) -> tuple[int, ...]:
    # Two processes that build one entry write the same bytes, so they need no lock.
    subject = load_subject(case, task, coding)
    try:
        for name in _ARRAYS:
            with files.atomic(entry / f"{name}.npy") as partial:
                np.save(partial, getattr(subject, name))
        with files.atomic(entry / "class_counts.json") as partial:
            partial.write_text(json.dumps(subject.class_counts))
    except OSError as error:
        raise UserError(f"{entry}: cannot write to the cache ({error}); JAXSEG_CACHE moves it") from error
    return subject.class_counts
