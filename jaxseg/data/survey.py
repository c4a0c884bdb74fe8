"""Reading a whole data set as training would, to collect what it holds and everything that is wrong with it."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from jaxseg.data import cache, codings, layouts, nifti, prepare
from jaxseg.data.cases import Case, Dataset
from jaxseg.data.subjects import load_subject
from jaxseg.data.task import Task
from jaxseg.errors import UserError


@dataclass
class Survey:
    dataset: Dataset
    """Its coding is None if there are no labels, or if it cannot be decided."""
    task: Task | None = None
    grids: dict[str, Counter[str]] = field(default_factory=dict)
    """For each channel, how many cases have each grid."""
    class_counts: list[tuple[int, ...]] = field(default_factory=list)
    """One entry for each sound, labelled case."""
    problems: list[str] = field(default_factory=list)


@contextmanager
def _noting(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if str(error) not in problems:
            problems.append(str(error))


def survey(path: Path, coding: str | None = None, on_done: Callable[[int], None] = lambda total: None) -> Survey:
    """`on_done` is given the number of cases each time that one has been read."""
    dataset = layouts.discover(path, labelled=True)
    if not dataset.channels:
        raise layouts.no_scans(path)
    result = Survey(replace(dataset, coding=None), grids={name: Counter() for name in dataset.channels})
    labelled = coding is not None or any(case.label for case in dataset.cases)
    if labelled:
        with _noting(result.problems):
            result.dataset = layouts.with_coding(dataset, path, coding)

    sound = []
    for case in dataset.cases:
        with _noting([]):  # reported with the case's other problems below
            for name, header in prepare.read_headers(case, dataset.channels).items():
                result.grids[name][header.grid.summary()] += 1
            if case.label:
                nifti.read_header(case.label)
            sound.append(case)
    if sound:
        # The scans can be checked without a coding, so any will do in place of one.
        result.task = prepare.plan_task(
            sound, replace(result.dataset, coding=result.dataset.coding or codings.CODINGS["binary"])
        )
    loadable = []
    for case in sound:
        with _noting(result.problems):
            assert result.task is not None
            prepare.frame_of(case, result.task)
            loadable.append(case)

    if result.task and result.dataset.coding and len(loadable) == len(dataset.cases):
        with _noting([]):  # It stops at the first problem. They are all found below.
            done = partial(on_done, len(loadable))
            # Prepared anew, so that each notice is given again; the planner and training then find them ready.
            subjects = cache.prepare(loadable, result.task, result.dataset.coding, done, reuse=False)
            result.class_counts = [subject.class_counts for subject in subjects]
            return result

    ids = {case.id for case in loadable}
    pool = ThreadPoolExecutor(cache.worker_count(loadable, result.task) if result.task else 1)
    try:
        jobs = [
            pool.submit(_examine, case, result.dataset, result.task if case.id in ids else None)
            for case in dataset.cases
        ]
        for case, job in zip(dataset.cases, jobs, strict=True):
            counts, problems = job.result()
            result.problems += case.problems(dataset.channels, labelled=labelled) + problems
            result.class_counts += [counts] if counts else []
            on_done(len(jobs))
    finally:
        pool.shutdown(cancel_futures=True)
    result.problems = list(dict.fromkeys(result.problems))
    return result


def _examine(case: Case, dataset: Dataset, task: Task | None) -> tuple[tuple[int, ...], list[str]]:
    problems: list[str] = []
    with _noting(problems):
        if task and case.label and dataset.coding:
            return load_subject(case, task, dataset.coding).class_counts, []
        if task:
            prepare.load_scan(case, task)
    # Loading stops at a case's first fault, so its files are now read one by one.
    if problems or not task:
        for path in dict.fromkeys(case.channels.values()):
            with _noting(problems):
                deque(nifti.read_volumes(nifti.read_header(path, case.volumes_per_file)), maxlen=0)
    if case.label:
        with _noting(problems):
            values = nifti.read_labels(case.label).values
            if dataset.coding:
                codings.decode(values, dataset.coding, case.label)
    return (), problems
