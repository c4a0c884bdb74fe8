"""Reading a whole data set as training would, to collect what it holds and everything that is wrong with it."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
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
    grids: dict[str, Counter[str]]
    """For each channel, how many cases have each grid."""
    class_counts: list[tuple[int, ...]]
    """One entry for each sound, labelled case."""
    problems: list[str]


@contextmanager
def _noting(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        problems.append(str(error))


def survey(path: Path, coding: str | None = None, on_done: Callable[[int], None] = lambda total: None) -> Survey:
    """`on_done` is given the number of cases each time that one has been read."""
    dataset = layouts.discover(path, labelled=True)
    if not dataset.channels:
        raise layouts.no_scans(path)
    problems: list[str] = []
    grids: dict[str, Counter[str]] = {name: Counter() for name in dataset.channels}
    labelled = coding is not None or any(case.label for case in dataset.cases)
    declared, dataset = dataset, replace(dataset, coding=None)
    if labelled:
        with _noting(problems):
            dataset = layouts.with_coding(declared, path, coding)

    sound = []
    for case in dataset.cases:
        with suppress(UserError):  # reported with the case's other problems below
            for name, header in prepare.read_headers(case, dataset.channels).items():
                grids[name][header.grid.summary()] += 1
            if case.label:
                nifti.read_header(case.label)
            sound.append(case)
    # The scans can be checked without a coding, so any will do in place of one.
    coded = replace(dataset, coding=dataset.coding or codings.CODINGS["binary"])
    task, loadable = prepare.plan_task(sound, coded) if sound else None, {}
    for case in sound:
        with _noting(problems):
            assert task is not None
            prepare.frame_of(case, task)
            loadable[case.id] = case

    if task and dataset.coding and len(loadable) == len(dataset.cases):
        with suppress(UserError):  # It stops at the first problem. They are all found below.
            # Prepared anew, so that each notice is given again; the planner and training then find them ready.
            subjects = cache.prepare(sound, task, dataset.coding, partial(on_done, len(sound)), reuse=False)
            return Survey(dataset, grids, [subject.class_counts for subject in subjects], problems)

    class_counts = []
    with ThreadPoolExecutor(cache.worker_count(list(loadable.values()), task) if task else 1) as pool:
        examined = pool.map(lambda case: _examine(case, dataset, task if case.id in loadable else None), dataset.cases)
        for case, (counts, found) in zip(dataset.cases, examined, strict=True):
            problems += case.problems(dataset.channels, labelled=labelled) + found
            class_counts += [counts] if counts else []
            on_done(len(dataset.cases))
    return Survey(dataset, grids, class_counts, list(dict.fromkeys(problems)))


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
