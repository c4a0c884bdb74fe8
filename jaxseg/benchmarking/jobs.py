"""The jobs, for one choice of precision, form and device count."""

import math
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxseg import config as configs
from jaxseg.benchmarking.timing import ceilings, timed
from jaxseg.config import Config
from jaxseg.data import phantoms
from jaxseg.data.records import describe
from jaxseg.data.task import Shape
from jaxseg.devices import runtime
from jaxseg.devices.parallel import Team
from jaxseg.errors import require
from jaxseg.inference import window
from jaxseg.models import Mode
from jaxseg.ops import FORMS, likeliest
from jaxseg.ops.forms import Plain
from jaxseg.sampling import Clock, Dense
from jaxseg.training.trainer import Trainer


@dataclass(frozen=True)
class Setup:
    config: str
    assignments: tuple[str, ...]
    devices: int | None
    jobs: tuple[str, ...]
    volume: Shape
    subjects: int
    repeats: int
    trace: Path | None = None

    def configured(self) -> Config:
        """With its sizes as they stand, since there is no data for a recipe to fit."""
        return configs.load(self.config, (*self.assignments, "recipe=none"))


def forward_flops(config: Config, shape: Shape) -> int:
    """Of the convolutions over one input of `shape`, as the plain form does them: no form's savings are deducted."""
    counted = []

    class Counting(Plain):
        def linear(self, x: Any, kernel: Any, stencil: Any) -> Any:
            y = super().linear(x, kernel, stencil)
            counted.append(2 * kernel.size * math.prod(y.shape[:-1]))
            return y

    image = jax.ShapeDtypeStruct((1, *shape, len(phantoms.TASK.channels)), jnp.float32)
    jax.eval_shape(
        lambda x: config.network.init(jax.random.key(0), x, len(phantoms.TASK.coding.classes), Mode(Counting())), image
    )
    return sum(counted)


class _Jobs:
    def __init__(self, setup: Setup, config: Config, team: Team) -> None:
        self._setup, self._config, self._subject = setup, config, phantoms.subject(0, setup.volume)
        self.trainer = Trainer(config, phantoms.TASK, [self._subject] * setup.subjects, team, slots=(setup.subjects, 0))
        self.trainer.begin_epoch()
        self.patch = config.sampler.extent(self.trainer.pool.shape)
        # As in training, an accelerator takes many steps to a dispatch.
        self._queued = 1 if team.platform == "cpu" else 10

    def advance(self, count: int) -> None:
        self.trainer.advance(count, 10**6)
        self.trainer.tally()

    def _per_step(self, timing: dict[str, float], count: int) -> dict[str, float]:
        seconds = timing["seconds"] / count
        return timing | {"seconds": seconds, "per_second": self._config.sampler.batch / seconds}

    def step(self) -> dict[str, float]:
        """Everything that training does for a step, sampling and the tally included."""
        timing = self._per_step(timed(lambda: self.advance(self._queued), self._setup.repeats), self._queued)
        return timing | {"flops": 3 * forward_flops(self._config, self.patch) * timing["per_second"]}

    def whole_pass(self) -> dict[str, float]:
        """Scans to labels, one on each device at once. Seconds are per scan."""
        trainer, scan = self.trainer, self._subject.image
        team, forward = trainer.team, trainer.forward
        images = team.pmap(lambda x: x)(window.stack([scan] * len(team), trainer.pool.shape, scan))
        variables = team.replicate(trainer.variables())
        labels = team.pmap(lambda logits: likeliest(trainer.stepper.head.class_logits(logits)))
        timing = timed(lambda: labels(forward(variables, images)), self._setup.repeats, self._queued)
        rate = len(team) / timing["seconds"]
        flops = rate * forward_flops(self._config, trainer.pool.shape)
        return timing | {"seconds": 1 / rate, "per_second": rate, "flops": flops}

    def sampling(self) -> dict[str, float]:
        """Drawing and cutting batches, with error maps from the network as it stands if the sampler uses any."""
        trainer, count = self.trainer, 10
        self._refresh()

        def draw(resident: Any) -> Any:
            def batch(step: Any) -> Any:
                clock = Clock(jax.random.key(0), step, jnp.float32(0.5))
                return trainer.stepper.sample(resident, trainer.slots[0], jax.random.key(step), clock)

            def keep(step: Any, last: Any) -> Any:
                return lax.optimization_barrier((last, batch(step)))[1]

            return lax.fori_loop(0, count, keep, jax.tree.map(jnp.zeros_like, jax.eval_shape(batch, 0)))

        mapped = trainer.team.pmap(draw)
        return self._per_step(timed(lambda: mapped(trainer.pool.resident), self._setup.repeats), count)

    def _refresh(self) -> None:
        trainer = self.trainer
        trainer.step = trainer.epoch_steps * (trainer.step // trainer.epoch_steps + 1)
        trainer.begin_epoch()

    def epoch(self) -> dict[str, float]:
        """An epoch's steps and then every subject's error map, timed once."""
        trainer, start = self.trainer, time.perf_counter()
        self.advance(1)
        trainer.end_epoch()
        self._refresh()
        warm = time.perf_counter()
        self.advance(trainer.epoch_steps)
        trainer.end_epoch()
        trainer.begin_epoch()
        seconds = time.perf_counter() - warm
        patches = trainer.epoch_steps * self._config.sampler.batch
        return {"seconds": seconds, "compile_seconds": warm - start, "per_second": patches / seconds}


def _peak_bytes(team: Team) -> int:
    """Of the first device, or of the whole process on a CPU."""
    if stats := team.devices[0].memory_stats():
        return stats["peak_bytes_in_use"]
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def described(trainer: Trainer, setup: Setup) -> dict[str, Any]:
    config = trainer.config
    return {
        "device": trainer.team.devices[0].device_kind,
        "devices": len(trainer.team),
        "jax": jax.__version__,
        "precision": trainer.stepper.dtype.name,
        "form": next(name for name, form in FORMS.items() if form is trainer.stepper.form),
        "network": type(config.network).__name__,
        "settings": describe(config.network),
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(trainer.state.variables["params"])),
        "dense": isinstance(config.sampler, Dense),
        "batch": config.sampler.batch,
        "patch": config.sampler.extent(trainer.pool.shape),
        "volume": trainer.pool.shape,
        "epoch_steps": trainer.epoch_steps,
        "subjects": setup.subjects,
    }


def measure(setup: Setup, so_far: Callable[[dict[str, Any]], None] = lambda result: None) -> dict[str, Any]:
    """Run in a fresh process, since the CPU's device count and the peak memory belong to the process."""
    config = setup.configured()
    if setup.devices:
        jax.config.update("jax_num_cpu_devices", setup.devices)
    runtime.start()
    available = jax.local_devices()
    require((setup.devices or 0) <= len(available), f"--devices {setup.devices}: there are only {len(available)}")
    team = Team(tuple(available[: setup.devices])) if setup.devices else Team.for_batch(config.sampler.batch)
    with runtime.memory_advice("lower --volume, --subjects or --set sampler.batch"):
        jobs = _Jobs(setup, config, team)
        by_name = {"step": jobs.step, "pass": jobs.whole_pass, "sampling": jobs.sampling, "epoch": jobs.epoch}
        result: dict[str, Any] = described(jobs.trainer, setup) | {"jobs": {}}
        for name in setup.jobs:
            so_far(result)
            result["jobs"][name] = by_name[name]()
        so_far(result)
        peak = _peak_bytes(team)
        if setup.trace:
            with jax.profiler.trace(setup.trace):
                jobs.advance(1)
    return result | {"peak_bytes": peak, "ceilings": ceilings(team, jobs.trainer.stepper.dtype.name)}
