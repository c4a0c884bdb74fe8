"""One run from start to finish: claim its folder, train, and leave a model, scores and a report."""

import dataclasses
import hashlib
import logging
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxseg.config import Config
from jaxseg.data.merged import lesion_subject, lesion_task
from jaxseg.data.records import describe
from jaxseg.devices import parallel, runtime
from jaxseg.devices.parallel import Team
from jaxseg.errors import require
from jaxseg.inference.model import Crop, Model
from jaxseg.inference.segmenter import Segmenter
from jaxseg.sampling import Dense
from jaxseg.storage import models
from jaxseg.storage.run_folder import RunFolder
from jaxseg.training import validation
from jaxseg.training.loop import Loop
from jaxseg.training.pace import Pace
from jaxseg.training.problem import Problem
from jaxseg.training.trainer import Trainer

_log = logging.getLogger("jaxseg")


@dataclass(frozen=True)
class Length:
    """Steps or minutes; with neither, the config's epochs."""

    steps: int | None = None
    minutes: float | None = None

    def __post_init__(self) -> None:
        given = [value for value in (self.steps, self.minutes) if value is not None]
        require(len(given) < 2 and all(0 < value < 2**30 for value in given), "give steps or minutes, above 0")

    def part(self, share: float) -> "Length":
        return Length(
            self.steps and max(round(self.steps * share), 1), self.minutes and self.minutes * share / (1 + share)
        )


@dataclass(frozen=True)
class Outcome:
    dice: dict[str, float]
    """Each region's mean over the held-out cases."""
    seconds: float
    already_finished: bool
    folder: Path


def run(problem: Problem, length: Length, out: Path, name: str, started: float, code: str | None = None) -> Outcome:
    """Train into `out`, or resume there.

    `started` is the `time.monotonic()` from which minutes count, and `code` a fingerprint of the user's config file.
    """
    require(
        any(any(subject.class_counts[1:]) for subject in problem.train),
        "no training case has any lesion inside its brain, so there is nothing to learn",
    )
    folder, limits = RunFolder(out), None
    if problem.config.fit_sizes:
        limits = {"patch": problem.config.sampler.patch, "batch": problem.config.sampler.batch}
        problem = _with_fitted_sizes(problem, folder)
    sampler = problem.config.sampler
    usable = dataclasses.replace(problem, train=[subject for subject in problem.train if sampler.usable(subject)])
    team = Team.for_batch(sampler.batch)
    identity = _identity(problem, length) | {"name": name, "config_code": code, "size_limits": limits}
    try:
        slots = parallel.on_leader(lambda: folder.claim(identity, usable.slots(team), dict(problem.patients)))
        if final := parallel.on_leader(folder.final_record):
            parallel.on_leader(lambda: _report(out))
            return Outcome(final["dice"], final["seconds"], True, out)
        if slots[0] < len(usable.train) and parallel.is_leader():
            _log.warning(
                f"{slots[0]} of {len(usable.train)} cases are held at a time (pool_gb); they take turns by epoch"
            )
        earlier_seconds = 0.0
        if problem.config.locator:
            earlier_seconds = _run_locator(problem, length, out / "locator", name, started).seconds
            started = time.monotonic()
        with runtime.memory_advice(_memory_advice(problem.config)):
            steps = length.steps or problem.config.epochs * sampler.epoch_steps(len(usable.train))
            with closing(Trainer(usable, team, slots)) as trainer:
                pace = Pace(trainer.epoch_steps, *((None, length.minutes * 60) if length.minutes else (steps, None)))
                loop = Loop(trainer, folder, pace, started)
                loop.run(earlier_seconds)
                model = trainer.model()
            dice = parallel.on_leader(lambda: _deliver(model, problem, team.local, folder))
        loop.log("final", dice=dice)
        parallel.on_leader(lambda: _report(out))
        return Outcome(dice, loop.seconds(), False, out)
    finally:
        folder.release()


def _with_fitted_sizes(problem: Problem, folder: RunFolder) -> Problem:
    """A run keeps the sizes that it began with, wherever it is resumed."""
    sampler = problem.config.sampler
    patch, batch = parallel.on_leader(lambda: folder.sizes() or problem.sizes(Team.for_batch(sampler.batch)))
    if (patch, batch) != (sampler.patch, sampler.batch) and parallel.is_leader():
        _log.warning(f"Fitted to the scans and devices (fit_sizes): {batch} patches of {' x '.join(map(str, patch))}")
    sampler = dataclasses.replace(sampler, patch=patch, batch=batch)
    return dataclasses.replace(problem, config=dataclasses.replace(problem.config, sampler=sampler))


def _identity(problem: Problem, length: Length) -> dict[str, Any]:
    """What must be the same for a command to resume a run."""
    digest = hashlib.sha256()
    for subject in (*problem.train, *problem.val):
        middle = len(subject.brain) // 2
        digest.update(repr(subject.class_counts).encode() + subject.image[middle].tobytes())
    return {
        "config": describe(problem.config),
        "seed": problem.seed,
        **dataclasses.asdict(length),
        "task": describe(problem.task),
        "split": {"train": [subject.id for subject in problem.train], "val": [subject.id for subject in problem.val]},
        "data": digest.hexdigest(),
        "origin": problem.origin and problem.origin.identity(),
    }


def _run_locator(problem: Problem, length: Length, out: Path, name: str, started: float) -> Outcome:
    assert problem.config.locator
    train, val = ([lesion_subject(subject) for subject in subjects] for subjects in (problem.train, problem.val))
    origin = problem.origin.locator if problem.origin else None
    first = Problem(problem.config.first_stage(), lesion_task(problem.task), train, val, problem.seed, origin)
    return run(first, length.part(problem.config.locator.length), out, f"{name} locator", started)


def _deliver(model: Model, problem: Problem, team: Team, folder: RunFolder) -> dict[str, float]:
    if locator := problem.config.locator:
        first = models.load(folder.path / "locator", (problem.config,))
        model = dataclasses.replace(
            model,
            stages=(dataclasses.replace(first.stages[0], crop=Crop(locator.min_voxels, locator.margin)), *model.stages),
        )
    models.save(model, folder.path / "model")
    results = validation.score(Segmenter([model], team, form=problem.config.form), problem.val)
    folder.write_json("validation.json", {"cases": {case: found.confusion.tolist() for case, found in results.items()}})
    for name, arrays in validation.examples(results).items():
        folder.write_slice(name, arrays)
    return validation.mean_dice(results)


def _report(out: Path) -> None:
    if not (out / "report.html").exists():
        from jaxseg.reporting.page import write_report  # Late, to reach the first step sooner.

        write_report([out], out / "report.html")


def _memory_advice(config: Config) -> str:
    sampler = config.sampler
    sizes = ["sampler.batch"] * (sampler.batch > 1) + ["sampler.patch"] * (not isinstance(sampler, Dense))
    return f"start a new run, with --set lowering {' or '.join([*sizes, 'pool_gb'])}"
