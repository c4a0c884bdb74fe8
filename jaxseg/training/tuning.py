"""Which form is fastest on a card is found by timing them, once for each card and shape."""

import hashlib
import json
import math
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

import jaxseg
from jaxseg.config import Config
from jaxseg.data import records
from jaxseg.data.files import atomic, cache_folder
from jaxseg.data.task import Shape
from jaxseg.devices import runtime
from jaxseg.devices.parallel import Team, on_leader, say
from jaxseg.errors import UserError
from jaxseg.ops import FORMS, choose_form
from jaxseg.storage.run_folder import RunFolder
from jaxseg.training.trainer import Trainer

_TRIAL_SHARE = 0.05
"""The most of a run that trying the other forms may take."""
_LEAST_TRIAL_SECONDS = 30
"""What a form is taken to cost at least, since the default's program may have come from the cache."""
_SLOWEST_STEP_SECONDS = 2
_TIMINGS, _TIMED_STEPS = 3, 10
_NOISE = 0.02
"""Another form must beat the default by this share."""


def candidates(platform: str) -> list[Any]:
    """The default first. A CPU has a form of its own."""
    forms = [] if platform == "cpu" else ["folded", "direct", "plain"]
    return sorted(forms, key=lambda name: FORMS[name] is not choose_form("auto", platform))


def fastest(
    build: Callable[[Config], Trainer],
    config: Config,
    team: Team,
    window: Shape,
    folder: RunFolder,
    length: Callable[[float], float],
    clock: Callable[[], float] = time.perf_counter,
) -> Trainer:
    """An untrained trainer in the best form known. `length` gives the run's seconds from those of a step.

    The run's folder keeps the choice, since a resume in another form would round otherwise.
    """
    forms, card = candidates(team.platform), team.devices[0].device_kind
    if config.form != "auto" or not forms:
        return build(config)

    def repays(step: float, trial: float) -> bool:
        return (len(forms) - 1) * max(trial, _LEAST_TRIAL_SECONDS) <= _TRIAL_SHARE * length(step)

    note = _note(config, team, window)
    known: Any = on_leader(
        lambda: next((form for form in (folder.forms().get(card), _read(note)) if form in forms), None)
    )
    trainer = build(replace(config, form=known or forms[0]))
    if not known and repays(_SLOWEST_STEP_SECONDS, 0):
        step, trial = _trial(trainer, clock)
        if repays(step, trial):
            trainer.close()
            steps = {forms[0]: step} | {form: _attempt(build, replace(config, form=form), clock) for form in forms[1:]}
            best = min(steps, key=lambda form: steps[form] * (1 - _NOISE * (form == forms[0])))
            say(f"Form: {best}. A step takes {', '.join(f'{1e3 * steps[form]:.1f} ms {form}' for form in forms)}")
            on_leader(lambda: _write(note, best))
            trainer = build(replace(config, form=best))
    on_leader(lambda: folder.keep_form(card, trainer.config.form))
    return trainer


def _trial(trainer: Trainer, clock: Callable[[], float]) -> tuple[float, float]:
    """The seconds of a step with its share of the error maps, and of this trial, by the first host's clock."""
    began, untrained = clock(), trainer.snapshot()
    trainer.begin_epoch()

    def once() -> float:
        start = clock()
        trainer.advance(_TIMED_STEPS, 10**6)
        stepped = clock()
        batches = trainer.rehearse_error_maps() if trainer.config.sampler.adaptive else 0
        return (stepped - start) / _TIMED_STEPS + (clock() - stepped) * batches / trainer.epoch_steps

    step = min(once() for _ in range(1 + _TIMINGS))  # The first compiles.
    trainer.restore(untrained)
    return on_leader(lambda: (step, clock() - began))


def _attempt(build: Callable[[Config], Trainer], config: Config, clock: Callable[[], float]) -> float:
    """A form that does not fit the card takes for ever."""
    with suppress(UserError), runtime.memory_advice(""), closing(build(config)) as trainer:
        return _trial(trainer, clock)[0]
    return math.inf


def _note(config: Config, team: Team, window: Shape) -> Path:
    """Where the winner is remembered."""
    sampler = config.sampler
    machine = jaxseg.__version__, jax.__version__, team.devices[0].device_kind, len(team)
    shapes = records.describe(config.network), sampler.batch, sampler.extent(window), sampler.adaptive and window
    facts = json.dumps([machine, shapes, config.precision, config.rematerialise])
    return cache_folder() / "forms" / hashlib.sha256(facts.encode()).hexdigest()[:32]


def _read(note: Path) -> str | None:
    with suppress(OSError, ValueError):
        return note.read_text(encoding="utf-8")
    return None


def _write(note: Path, form: str) -> None:
    with suppress(OSError), atomic(note) as path:
        path.write_text(form, encoding="utf-8")
