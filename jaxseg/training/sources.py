"""From the folders that a user names to a problem that is ready to train."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxseg.commands import progress
from jaxseg.config import Config
from jaxseg.data import cache, phantoms
from jaxseg.data.cases import Case
from jaxseg.data.files import cache_folder
from jaxseg.data.layouts import find_dataset
from jaxseg.data.prepare import plan_task
from jaxseg.data.task import Coding, Subject, Task
from jaxseg.errors import require
from jaxseg.planning import splits
from jaxseg.training.problem import Problem

_PHANTOMS = 20


@dataclass(frozen=True)
class Sources:
    data: Path
    val: Path | None = None
    labels: str | None = None
    fold: str | None = None
    folds: int | None = None
    splits: Path | None = None

    def __post_init__(self) -> None:
        require(self.fold or not self.folds, "--folds needs --fold, to say which one to hold out")


def demo_folder() -> Path:
    folder = cache_folder() / "phantoms"
    if not (folder / ".complete").exists():
        phantoms.write(folder, _PHANTOMS)
        (folder / ".complete").touch()
    return folder


def gather(sources: Sources, config: Config, seed: int = 0, *, quiet: bool = False) -> Problem:
    """Find, split and prepare the cases. Every file is read before training starts."""
    dataset = held_out = find_dataset(sources.data, labelled=True, coding=sources.labels)
    if sources.val:
        require(not (sources.fold or sources.splits), "--val names the validation cases, so drop --fold and --splits")
        held_out = find_dataset(sources.val, labelled=True, coding=sources.labels)
        train, val = list(dataset.cases), list(held_out.cases)
        both = sorted({case.patient for case in train} & {case.patient for case in val})
        require(not both, f"{sources.val} and {sources.data} share {len(both)} patients, such as {', '.join(both[:3])}")
    else:
        train, val = splits.split(
            dataset.cases,
            fraction=config.train_fraction,
            fold=sources.fold,
            folds=sources.folds or 5,
            splits_file=sources.splits,
        )
    task = plan_task(train, dataset)
    assert held_out.coding
    subjects = _prepare(train, task, task.coding, quiet), _prepare(val, task, held_out.coding, quiet)
    return Problem(config, task, *subjects, seed, patients={case.id: case.patient for case in (*train, *val)})


def _prepare(cases: Sequence[Case], task: Task, coding: Coding, quiet: bool) -> list[Subject]:
    with progress.bar("preparing", not quiet) as show:
        numbers = iter(range(1, len(cases) + 1))
        return cache.prepare(cases, task, coding, lambda: show((n := next(numbers)) / len(cases), f"{n}/{len(cases)}"))
