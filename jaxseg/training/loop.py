"""The one training loop: dispatches, epochs, logs and checkpoints, from wherever the run folder left off."""

import logging
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import jax
import numpy as np

from jaxseg.commands import progress
from jaxseg.devices import parallel, signals
from jaxseg.errors import UserError
from jaxseg.storage import checkpoints
from jaxseg.storage.run_folder import RunFolder
from jaxseg.training.pace import Pace
from jaxseg.training.step import Tally
from jaxseg.training.trainer import Trainer
from jaxseg.training.validation import region_dice

_CLOSING_SECONDS = 4.0
"""Roughly what the last checkpoint, the model and the report take."""
_FULL_VALIDATION_STEPS = 4500
"""A run this long may validate on as many batches as it trains on; a shorter one on proportionally fewer."""
_LEAST_VALIDATED_STEPS = 100


class Loop:
    def __init__(self, trainer: Trainer, folder: RunFolder, pace: Pace, started: float) -> None:
        """`started` is the `time.monotonic()` from which the run's seconds count."""
        self._trainer, self._folder, self._pace, self._started = trainer, folder, pace, started
        self._sampler = trainer.problem.config.sampler
        self._earlier_seconds = 0.0
        self._total = -1
        self._validation_batches = -1
        self._saved = 0.0
        self._steps_per_second = 0.0

    def seconds(self) -> float:
        return self._earlier_seconds + time.monotonic() - self._started

    def run(self, earlier_seconds: float = 0.0) -> None:
        """Train to the end, or raise `Stopped`. `earlier_seconds` went before, if the run is new."""
        self._earlier_seconds = earlier_seconds
        self._resume()
        if self._trainer.step == self._total:
            return
        with progress.bar("training", parallel.is_leader()) as show:
            show(0, "compiling")
            if self._pace.seconds is not None:
                self._foresee_costs()
                self._warn_if_little_is_left(self._pace.seconds)
            self._saved = self.seconds()
            with signals.deferred() as received:
                self._train(show, received)

    def _snapshot(self) -> dict[str, Any]:
        counts = np.array([self._total, self._validation_batches])
        return self._trainer.snapshot() | {"seconds": np.array(self.seconds()), "plan": counts}

    def _resume(self) -> None:
        like = self._snapshot()
        if snapshot := parallel.on_leader(lambda: checkpoints.restore(self._folder.checkpoints, like)):
            self._trainer.restore(snapshot)
            self._earlier_seconds = float(snapshot["seconds"])
            self._total, self._validation_batches = snapshot["plan"].tolist()
            self._pace.guess = self._total
        parallel.on_leader(lambda: self._folder.rewind(self._trainer.step))

    def _save(self) -> None:
        snapshot = self._snapshot()
        parallel.on_leader(lambda: checkpoints.save(self._folder.checkpoints, self._trainer.step, snapshot))
        self._saved = self.seconds()

    def _foresee_costs(self) -> None:
        """Compile and time the whole-volume pass now, so that the plan leaves room for error maps and validation."""
        trainer, problem = self._trainer, self._trainer.problem
        self._pace.closing_seconds = _CLOSING_SECONDS
        if not (problem.val or self._sampler.adaptive):
            return
        devices = len(trainer.team.local)
        images = np.zeros((devices, *trainer.pool.shape, len(problem.task.channels)), np.float16)
        variables = trainer.team.local.replicate(trainer.variables())
        jax.block_until_ready(trainer.forward(variables, images))
        start = time.monotonic()
        jax.block_until_ready(trainer.forward(variables, images))
        seconds = time.monotonic() - start
        stages = 2 if problem.config.locator else 1
        self._pace.closing_seconds += 1.3 * stages * seconds * -(-len(problem.val) // devices)
        self._pace.turn_seconds = self._sampler.adaptive * seconds * -(-trainer.pool.slots // len(trainer.team))

    def _warn_if_little_is_left(self, budget: float) -> None:
        left = max(budget - self._pace.closing_seconds - self.seconds(), 0)
        if left < budget / 2 and not self._trainer.step and parallel.is_leader():
            logging.getLogger("jaxseg").warning(
                f"Preparing, compiling and scoring leave only {left:.0f} of the {budget:.0f} s for training. The first "
                "two are now cached, so a new run would get further; or allow more minutes."
            )

    def _train(self, show: progress.Show, received: Callable[[], int]) -> None:
        trainer, pace = self._trainer, self._pace
        self._begin_epoch(received)
        while True:
            total = pace.total(trainer.step, self.seconds())
            overdue = self.seconds() - self._saved >= trainer.problem.config.checkpoint_seconds
            plans = parallel.from_all_hosts([total, pace.count(trainer.step, total), overdue, received()])
            (self._total, count, overdue), signal = plans[0, :3].tolist(), int(plans[:, 3].max())
            if not count:
                break
            if (overdue or signal) and trainer.step:
                self._save()
            if signal:
                raise signals.Stopped(signal, trainer.step, self._folder.path)
            start = time.monotonic()
            trainer.advance(count, self._total)
            seconds = time.monotonic() - start
            pace.record(count, seconds)
            self._steps_per_second = 1 / (pace.step_seconds or seconds / count)
            show(trainer.step / self._total, self._status(self._finite_tally()))
            if trainer.step % trainer.epoch_steps == 0 and trainer.step < self._total:
                self._turn_epoch(received)
        if trainer.tally().steps:
            self._end_epoch()
        self._save()
        if signal := int(parallel.from_all_hosts([received()]).max()):
            raise signals.Stopped(signal, trainer.step, self._folder.path)

    def _begin_epoch(self, received: Callable[[], int]) -> None:
        picture = self._trainer.begin_epoch(lambda: bool(received()))
        name = f"error_{self._trainer.step // self._trainer.epoch_steps:04d}"
        parallel.on_leader(lambda: self._folder.write_slice(name, picture) if picture else None)

    def _finite_tally(self) -> Tally:
        tally = self._trainer.tally()
        if not np.isfinite([tally.loss, tally.penalty, tally.gradient_norm]).all():
            raise UserError(
                f"the loss or its gradient is not finite by step {self._trainer.step}. Nothing since the last good "
                f"checkpoint was saved in {self._folder.path}; try a new run with a lower optimizer.rate"
            )
        return tally

    def _status(self, tally: Tally) -> str:
        step, pace = self._trainer.step, self._pace
        left = pace.seconds_left(step, self._total, self.seconds())
        return (
            f"step {step}{f'/{pace.steps}' if pace.steps else ''}  loss {tally.loss / tally.steps:.4f}  "
            f"{self._steps_per_second * self._sampler.batch:.1f} patches/s  "
            f"{'?' if left is None else timedelta(seconds=round(left))} left"
        )

    def _turn_epoch(self, received: Callable[[], int]) -> None:
        trainer, start = self._trainer, time.monotonic()
        self._end_epoch()
        if parallel.from_all_hosts([self._pace.turn_pays(self.seconds())])[0, 0]:
            self._begin_epoch(received)
            # The first turn compiles, so it says little about the later ones.
            if trainer.step > trainer.epoch_steps or self._pace.seconds is None:
                self._pace.turn_seconds = time.monotonic() - start

    def _end_epoch(self) -> None:
        trainer, problem = self._trainer, self._trainer.problem
        tally = trainer.end_epoch()
        voxels = tally.confusion.sum(1)
        self.log(
            "train",
            loss=float(tally.loss / tally.steps),
            penalty=float(tally.penalty / tally.steps),
            gradient_norm=float(tally.gradient_norm / tally.steps),
            dice=region_dice(np.asarray(tally.confusion), problem.task),
            patches_per_second=self._sampler.batch * self._steps_per_second,
            centres=tally.centres.astype(int).tolist(),
            voxels=(voxels / np.maximum(voxels.sum(), 1)).tolist(),
            schedule=self._sampler.schedule(trainer.step / self._total),
        )
        if self._validation_batches < 0:
            self._validation_batches = self._plan_validation()
        if self._validation_batches:
            tally = trainer.validate(self._validation_batches)
            dice = region_dice(np.asarray(tally.confusion), problem.task)
            self.log("validation", loss=float(tally.loss / tally.steps), dice=dice)

    def _plan_validation(self) -> int:
        """Batches to validate on after each epoch. A run of one epoch has its final validation and needs no other."""
        trainer, config = self._trainer, self._trainer.problem.config
        if not trainer.problem.val or self._total < max(_LEAST_VALIDATED_STEPS, 2 * trainer.epoch_steps):
            return 0
        return min(
            -(-config.validation_patches // self._sampler.batch),
            self._sampler.epoch_steps(trainer.slots[1]),
            -(-trainer.epoch_steps * self._total // _FULL_VALIDATION_STEPS),
        )

    def log(self, kind: str, **values: Any) -> None:
        step = self._trainer.step
        head = {"kind": kind, "step": step, "epoch": -(-step // self._trainer.epoch_steps), "seconds": self.seconds()}
        parallel.on_leader(lambda: self._folder.log(head | values))
