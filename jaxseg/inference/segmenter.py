"""Segmenting a stream of scans with one model or an ensemble, a scan on each device at a time."""

import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt8

from jaxseg.cleanup import Removed, Rule
from jaxseg.data.files import cores
from jaxseg.data.task import Shape, Task
from jaxseg.devices.parallel import Team
from jaxseg.devices.runtime import memory_advice
from jaxseg.errors import UserError, require
from jaxseg.inference import volume, window
from jaxseg.inference.answers import Answer
from jaxseg.inference.cascade import lesion_box
from jaxseg.inference.doubt import Beliefs
from jaxseg.inference.model import Model, Stage
from jaxseg.ops import choose_form

_SPACING_TOLERANCE = 0.05
_WAITING = 3
"""Scans held for each device, in the hope of more that share their window."""
_SCORES_AT_ONCE = 2**27
"""The most that wait on a device for their clean-up, unless a single scan has more."""
_dispatching = threading.Lock()
"""So that weights are uploaded, and programs compiled, only once."""
_log = logging.getLogger("jaxseg")


class Prepared(Protocol):
    @property
    def image(self) -> np.ndarray: ...
    @property
    def brain(self) -> np.ndarray: ...
    def seen_by(self, task: Task) -> "Prepared": ...


S = TypeVar("S", bound=Prepared)


@dataclass(frozen=True)
class Segmentation:
    labels: UInt8[np.ndarray, "x y z"]
    probabilities: Float[np.ndarray, "x y z class"] | None
    removed: tuple[Removed, ...] = ()
    """What the clean-up took away."""
    beliefs: Beliefs | None = None


@dataclass
class _Job(Generic[S]):
    scan: S
    window: Shape
    running: Future[None] | None = None
    outcome: Segmentation | str | None = None
    """The result, or why there is none."""


@dataclass(frozen=True)
class _Input:
    """A scan for each device, centred in one window."""

    images: Float[Array, "scan x y z channel"]
    brains: Bool[np.ndarray, "scan x y z"]
    sizes: Sequence[Sequence[int]]
    team: Team

    @classmethod
    def of(cls, scans: Sequence[Prepared], shape: Shape, team: Team) -> "_Input":
        idle = len(team) - len(scans)
        images = window.stack([scan.image for scan in scans] + [None] * idle, shape, scans[0].image)
        brains = window.stack([scan.brain for scan in scans] + [None] * idle, shape, scans[0].brain)
        return cls(team.spread(images), brains, [scan.brain.shape for scan in scans] + [(1, 1, 1)] * idle, team)


@dataclass(frozen=True)
class Segmenter:
    models: Sequence[Model]
    team: Team
    mirror: bool = False
    """Average with the prediction for the scan mirrored left to right, for each model that has no sides."""
    keep_probabilities: bool = False
    form: str = "auto"
    raw: bool = False
    """Leave out the models' clean-up."""
    keep_beliefs: bool = False
    _uploaded: dict[tuple[int, Team], tuple[Stage, Any]] = field(default_factory=dict, repr=False, compare=False)
    """Each stage's weights on the devices. A field, so that copies with other options share them."""

    def __post_init__(self) -> None:
        first = self.models[0].task
        for task in (model.task for model in self.models):
            require(
                task.channels == first.channels and task.coding.classes == first.coding.classes,
                f"an ensemble's models must share channels and classes, but one has {first.channels} and "
                f"{first.coding.classes} and another {task.channels} and {task.coding.classes}",
            )
            require(
                np.allclose(task.spacing, first.spacing, rtol=_SPACING_TOLERANCE),
                f"an ensemble's models must share a spacing, but they have {first.spacing} and {task.spacing} mm",
            )

    @property
    def spare_channels(self) -> int:
        return min(model.spare_channels for model in self.models)

    @property
    def _stages(self) -> list[Stage]:
        return [stage for model in self.models for stage in model.stages]

    def segment(
        self, scans: Iterable[S], on_failure: Callable[[S, str], None] | None = None
    ) -> Iterator[tuple[S, Segmentation]]:
        """Results in order. A scan's result does not depend on the others.

        Threads take turns at the devices, each uploading its scans before and cleaning them up after.
        With `on_failure`, a scan that runs out of memory even alone is reported to it, and skipped.
        """
        if self.mirror and (sided := sum(model.sided for model in self.models)):
            which = "the model" if len(self.models) == 1 else f"{sided} of the {len(self.models)} models"
            _log.warning(f"mirroring is left out for {which}, whose labels tell left from right")
        jobs: deque[_Job[S]] = deque()

        def alike(job: _Job[S]) -> list[_Job[S]]:
            return [other for other in jobs if not other.running and other.window == job.window]

        def start(first: _Job[S]) -> Future[None]:
            busy = {job.running for job in jobs if job.running and not job.running.done()}
            while len(busy) >= self._depth(first.window):
                _, busy = wait(busy, return_when=FIRST_COMPLETED)
            running = threads.submit(self._run, group := alike(first), self._team(first.window), bool(on_failure))
            for job in group:
                job.running = running
            return running

        def deliver(keep: int) -> Iterator[tuple[S, Segmentation]]:
            while jobs and (len(jobs) > keep or (jobs[0].running and jobs[0].running.done())):
                (jobs[0].running or start(jobs[0])).result()
                job = jobs.popleft()
                if isinstance(job.outcome, Segmentation):
                    yield job.scan, job.outcome
                elif on_failure:
                    on_failure(job.scan, str(job.outcome))

        with ThreadPoolExecutor(cores() + 1) as threads:
            threads.submit(self._load_form)
            for scan in scans:
                jobs.append(_Job(scan, shape := self._window(scan)))
                if len(alike(jobs[-1])) == len(self._team(shape)):
                    start(jobs[-1])
                # A scan that needs the memory to itself is not held either.
                yield from deliver(0 if self._is_huge(shape) else max(_WAITING, self._depth(shape)) * len(self.team))
            yield from deliver(0)

    def _load_form(self) -> None:
        """The CPU's takes as long to load as the first scan takes to read."""
        features = jax.ShapeDtypeStruct((1,) * 5, np.float32)
        with _dispatching:
            jax.eval_shape(choose_form(self.form, self.team.platform).sums, features, features)

    def _window(self, scan: Prepared) -> Shape:
        multiple, least, fitted = window.needs(self._stages)
        if fitted:
            return window.fit([scan.brain.shape], multiple, least)
        return window.standard(scan.brain.shape, self.models[0].task.spacing, multiple, least)

    def _is_huge(self, shape: Shape) -> bool:
        return math.prod(shape) > 2 * max(stage.network.max_voxels for stage in self._stages)

    def _team(self, shape: Shape) -> Team:
        """CPU devices share one memory, which a scan large enough for tiles needs to itself."""
        return Team(self.team.devices[:1]) if self._is_huge(shape) and self.team.platform == "cpu" else self.team

    def _depth(self, shape: Shape) -> int:
        """How many scans of this window each device may have under way."""
        room = 0 if self._is_huge(shape) else _SCORES_AT_ONCE // (math.prod(shape) * self.models[0].classes)
        return max(min(room, max(cores() // (2 * len(self.team)), 2)), 1)

    def _run(self, jobs: Sequence[_Job[S]], team: Team, forgiving: bool) -> None:
        """Give an outcome to each of `jobs`, which share a window."""
        size = "×".join(map(str, jobs[0].scan.brain.shape))
        try:
            with memory_advice(f"its {size} voxels need a device with more") if forgiving else nullcontext():
                outcomes: Sequence[Segmentation | str] = self._segment([job.scan for job in jobs], jobs[0].window, team)
        except UserError as error:
            if not forgiving:
                raise
            outcomes = [str(error)] * len(jobs)
        for job, outcome in zip(jobs, outcomes, strict=True):
            job.outcome = outcome
            if isinstance(outcome, str) and len(team) > 1:
                self._run([job], Team(team.devices[:1]), forgiving)

    def _segment(self, scans: Sequence[Prepared], shape: Shape, team: Team) -> list[Segmentation]:
        views = [[scan.seen_by(model.task) for scan in scans] for model in self.models]
        distinct = {id(seen[0]): seen for seen in views}  # Most of an ensemble's members see scans alike.
        inputs = {key: _Input.of(seen, shape, team) for key, seen in distinct.items()}
        with _dispatching:
            answers = (self._ask(model, inputs[id(seen[0])]) for model, seen in zip(self.models, views, strict=True))
            answer = Answer.mean(answers, len(self.models))
            maps = answer.probabilities() if self.keep_probabilities else None
            wanted = answer.labels(), maps, answer.suspects() if self.keep_beliefs else None
        (labels, maps, suspects), rule = jax.device_get(wanted), self._rule()
        results = []
        for index, scan in enumerate(scans):
            box = window.box(scan.brain.shape, shape)
            at = partial(answer.at, index, box)
            found, removed = rule.apply(labels[index][box], at, self.models[0].task)
            probabilities = None if maps is None else np.moveaxis(maps[index], 0, -1)[box]
            beliefs = None if suspects is None else Beliefs.where(suspects[index][box], at)
            results.append(Segmentation(found, probabilities, removed, beliefs))
        return results

    def _rule(self) -> Rule:
        return Rule() if self.raw else Rule.mildest([model.cleanup or Rule() for model in self.models])

    def _ask(self, model: Model, given: _Input) -> Answer:
        mask = given.brains
        for stage in model.stages:
            answer = Answer(self._logits(stage, given), mask, stage.head, given.team)
            if self.mirror and not model.sided:
                answer = answer.with_mirrored(self._logits(stage, replace(given, images=jnp.flip(given.images, 1))))
            if crop := stage.crop:
                found = np.asarray(answer.labels()) > 0
                mask = given.brains & np.stack([lesion_box(one, crop.min_voxels, crop.margin) for one in found])
        return answer

    def _logits(self, stage: Stage, given: _Input) -> Array:
        team = given.team
        if (id(stage), team) not in self._uploaded:
            self._uploaded[id(stage), team] = stage, team.replicate(stage.variables)  # holding the stage keeps its id
        forward = volume.mapped(stage.network, stage.head.width, self.form, stage.precision, team, stage.sliding)
        return forward(self._uploaded[id(stage), team][1], given.images, None if stage.least_window else given.sizes)
