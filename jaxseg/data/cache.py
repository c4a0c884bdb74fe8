"""Prepared subjects on disk, so that each scan is read and standardised once."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from jaxseg.data import codings, eviction, files, identity, records
from jaxseg.data.cases import Case
from jaxseg.data.prepare import frame_of
from jaxseg.data.subjects import load_subject
from jaxseg.data.task import Coding, Source, Subject, Task
from jaxseg.data.traits import Traits
from jaxseg.errors import UserError, require

VERSION = 3
"""Raise this whenever the same files would get other arrays, traits or signatures."""
_ARRAYS = ("image", "brain", "label")
_DAMAGE = (OSError, EOFError, ValueError, TypeError, KeyError)
_VOXELS_AT_ONCE = 2**27
_BUILDS_BETWEEN_TRIMS = 64


def prepare(
    cases: Sequence[Case], task: Task, coding: Coding, on_done: Callable[[], None] = lambda: None, *, reuse: bool = True
) -> list[Subject]:
    """The subjects of `cases`, whose label files are in `coding`. `on_done` is called once for each.

    Their entries are not evicted while any of them lives, which takes one open file for them all.
    """
    if coding.classes != task.coding.classes:
        raise UserError(
            f"labels coded as {codings.describe(coding)} do not have the classes of the training data's, "
            f"{codings.describe(task.coding)}"
        )
    folder, limit = files.cache_folder() / "scans", eviction.limit_bytes()
    keys = [_key(case, task, coding) for case in cases]
    lease = eviction.Lease(folder, keys)
    entries = {key: _Entry(folder / key, case, task, coding, lease) for key, case in zip(keys, cases, strict=True)}
    facts = {key: found for key, entry in entries.items() if reuse and (found := entry.open())}
    missing = {key: entry for key, entry in entries.items() if key not in facts}
    pool = ThreadPoolExecutor(worker_count([entry.case for entry in missing.values()], task))
    try:
        jobs = {key: pool.submit(entry.build) for key, entry in missing.items()}
        for key in keys:
            if key not in facts:
                facts[key] = jobs[key].result()
                if len(facts) % _BUILDS_BETWEEN_TRIMS == 0:
                    eviction.trim(folder, limit)
            on_done()
    finally:
        pool.shutdown(cancel_futures=True)
    eviction.trim(folder, limit)
    return [entries[key].subject(case.id, facts[key]) for key, case in zip(keys, cases, strict=True)]


def worker_count(cases: Sequence[Case], task: Task) -> int:
    """How many of `cases` to hold in memory at once: one for each core, or fewer if they are very large."""
    frames = (frame_of(case, task) for case in cases)
    largest = max((math.prod(shape) for frame in frames for shape in (frame.shape, frame.grid.shape)), default=1)
    return max(1, min(files.cores(), 8, _VOXELS_AT_ONCE // largest))


def _key(case: Case, task: Task, coding: Coding) -> str:
    if problems := case.problems(task.channels, labelled=True):
        raise UserError("\n".join(problems))
    try:
        # The change time catches an edit that keeps the size and restores the modification time.
        stats = [(os.path.realpath(path), path.stat()) for path in case.files]
    except FileNotFoundError as error:
        raise UserError(f"{error.filename}: no such file") from error
    sources = [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]
    roles = [(name, case.files.index(path)) for name, path in case.channels.items()]
    settings = VERSION, records.field_names(Traits), records.describe(replace(task, coding=coding, overruled=None))
    return hashlib.sha256(json.dumps([sources, roles, settings]).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class _Facts:
    """What is kept of a subject besides its arrays."""

    shape: tuple[int, ...]
    corner: tuple[int, ...]
    class_counts: tuple[int, ...]
    traits: Traits
    signature: str


@dataclass(frozen=True)
class _Entry:
    """A case's folder in the cache, and all that is needed to fill it again."""

    folder: Path
    case: Case
    task: Task
    coding: Coding
    lease: eviction.Lease

    def subject(self, case_id: str, facts: _Facts) -> Subject:
        image, brain, label = (partial(self._array, name, facts) for name in _ARRAYS)
        box = tuple(slice(start, start + side) for start, side in zip(facts.corner, facts.shape, strict=True))
        source = Source(replace(self.case, id=case_id), self.coding, box)
        return Subject(case_id, image, brain, label, facts.class_counts, facts.traits, facts.signature, source)

    def open(self) -> _Facts | None:
        """None unless the entry is whole."""
        try:
            facts = records.restore(_Facts, json.loads((self.folder / "facts.json").read_bytes()))
            whole = isinstance(facts, _Facts) and all(self._map(name).shape[:3] == facts.shape for name in _ARRAYS)
        except (*_DAMAGE, UserError):
            return None
        with suppress(OSError):
            os.utime(self.folder)  # Eviction goes by this.
        return facts if whole else None

    def build(self) -> _Facts:
        subject, facts = self._load()
        try:
            self._write(subject, facts)
        except FileNotFoundError:
            pass  # The cache is being deleted, and `_array` recovers from that.
        except OSError as error:
            raise UserError(f"{self.folder}: cannot write to the cache ({error}); JAXSEG_CACHE moves it") from error
        return facts

    def _map(self, name: str) -> np.ndarray:
        return np.load(self.folder / f"{name}.npy", mmap_mode="r")

    def _array(self, name: str, expected: _Facts) -> np.ndarray:
        with suppress(*_DAMAGE):
            return self._map(name)
        subject, facts = self._load()
        require(
            replace(facts, traits=expected.traits) == expected,
            f"case {self.case.id}: its files were changed during the run, and its copy in {self.folder} is gone",
        )
        with suppress(OSError):  # Reading the files each time is slow, but better than losing the run.
            self._write(subject, facts)
        return getattr(subject, name)

    def _load(self) -> tuple[Subject, _Facts]:
        subject = load_subject(self.case, self.task, self.coding)
        signature = identity.signature(subject.image, subject.brain)
        assert subject.source
        corner = tuple(int(side.start) for side in subject.source.box)
        return subject, _Facts(subject.brain.shape, corner, subject.class_counts, subject.traits, signature)

    def _write(self, subject: Subject, facts: _Facts) -> None:
        # Two processes that build one entry write the same bytes, so they need no lock.
        self.lease.renew()
        for name in _ARRAYS:
            with files.atomic(self.folder / f"{name}.npy") as path:
                np.save(path, getattr(subject, name))
        with files.atomic(self.folder / "facts.json") as path:
            path.write_text(json.dumps(records.describe(facts)))
