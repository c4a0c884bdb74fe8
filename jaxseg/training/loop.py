"""The one training loop: dispatches, epochs, logs and checkpoints, from wherever the run folder left off."""

import time
from collections.abc import Callable
from contextlib import closing
from datetime import timedelta
from typing import Any

import jax
import numpy as np

from jaxseg.devices import parallel, progress, signals
from jaxseg.errors import UserError, require
from jaxseg.inference.segmenter import Segmenter
from jaxseg.storage.checkpoints import Checkpoints
from jaxseg.storage.run_folder import RunFolder
from jaxseg.training import curve, held_out
from jaxseg.training.pace import Pace
from jaxseg.training.step import Tally
from jaxseg.training.trainer import Trainer
from jaxseg.training.validation import present_dice

_CLOSING_SECONDS = 5.0
"""Roughly what the last checkpoint, the model and the report take."""
_FULL_VALIDATION_STEPS = 4500
"""A run this long may validate on as many batches as it trains on; a shorter one on proportionally fewer."""
_LEAST_VALIDATED_STEPS = 100
_LEAST_TRAINING, _LEAST_TIMED_STEPS = 0.25, 10
"""The share of its minutes that a timed run trains for whatever else takes, and the steps that it must get done."""
_DIVERGED = 1e6
"""No weight of a network that is learning is this large."""


class TooShort(UserError):
    """The time ran out before there was anything worth delivering."""


class Loop:
    def __init__(self, trainer: Trainer, folder: RunFolder, pace: Pace, started: float, seconds: float = 0.0) -> None:
        """`started` is the `time.monotonic()` from which the run's time counts, and `seconds` went before it."""
        self._trainer, self._folder, self._pace, self._zero = trainer, folder, pace, started - seconds
        self._sampler, self._checkpoints = trainer.config.sampler, Checkpoints(folder.checkpoints)
        self._total = self._validation_batches = -1  # Not yet known.
        self._saved = 0.0
        self._steps_per_second = self._busy_seconds = 0.0
        self._logged = 0.0, 0.0
        """The run's seconds at its last line of log, and how many of them the devices had worked."""

    def seconds(self) -> float:
        return time.monotonic() - self._zero

    def run(self, stages: int, cohorts: dict[str, str], keep: Callable[[], object]) -> None:
        """Train to the end, or raise `Stopped`.

        Each held-out case will be passed through `stages` networks, and scored by its rules in `cohorts`.
        `keep` stores the model so far.
        """
        resumed_at = self._resume()
        with progress.bar("training") as show, closing(self._checkpoints):
            if self._pace.seconds is not None and self._trainer.step != self._total:
                show(0, "compiling")
                self._foresee_costs(stages, cohorts)
            if resumed_at is not None:
                # Preparing again must not eat the time that the schedule still needs.
                self._zero = time.monotonic() - resumed_at
            self._saved = self.seconds()
            with signals.deferred() as received:
                if self._trainer.step != self._total:
                    self._train(show, received, keep)

    def _snapshot(self) -> dict[str, Any]:
        counts = np.array([self._total, self._validation_batches])
        return self._trainer.snapshot() | {"seconds": np.array(self.seconds()), "plan": counts}

    def _resume(self) -> float | None:
        """The run's seconds at the checkpoint that it goes on from, if there is one."""
        checkpoints = self._checkpoints
        if snapshot := parallel.on_leader(lambda: checkpoints.steps() and checkpoints.restore(self._snapshot())):
            self._trainer.restore(snapshot)
            self._total, self._validation_batches = snapshot["plan"].tolist()
            if self._trainer.step == parallel.on_leader(self._folder.lengthened_at):
                stretch = (self._pace.seconds or 0) / float(snapshot["seconds"])
                self._total = self._pace.steps or int(self._trainer.step * max(stretch, 1)) + 1
                self._validation_batches = self._validation_batches or -1
            self._pace.guess = self._total
        parallel.on_leader(lambda: self._folder.rewind(self._trainer.step))
        return float(snapshot["seconds"]) if snapshot else None

    def _save(self) -> None:
        snapshot = self._snapshot()
        # The loss is that of the weights before the last update, so it does not vouch for these.
        weights = jax.tree.leaves(snapshot["state"].variables["params"])
        finite = all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(snapshot))
        self._require_sound(finite and all(np.abs(leaf).max() < _DIVERGED for leaf in weights))
        parallel.on_leader(lambda: self._checkpoints.save(self._trainer.step, snapshot))
        self._saved = self.seconds()

    def _foresee_costs(self, stages: int, cohorts: dict[str, str]) -> None:
        """Compile and time the whole-volume passes now, so that the run leaves room for error maps and scoring."""
        trainer, team = self._trainer, self._trainer.team.local
        self._pace.closing_seconds = _CLOSING_SECONDS
        if trainer.val:
            segmenter = Segmenter([trainer.model()], team, form=trainer.config.form)
            list(segmenter.segment(first := trainer.val[: len(team)]))
            seconds = _seconds(lambda: list(segmenter.segment(first)))
            self._pace.closing_seconds += 1.2 * stages * seconds * -(-len(trainer.val) // len(team))
        if trainer.val and cohorts:
            self._pace.closing_seconds += held_out.foresee_seconds(trainer.val, trainer.task, cohorts)
        if self._sampler.adaptive:
            self._pace.turn_seconds = trainer.rehearse_error_maps() * _seconds(trainer.rehearse_error_maps)

    def _train(self, show: progress.Show, received: Callable[[], int], keep: Callable[[], object]) -> None:
        trainer, pace, budget = self._trainer, self._pace, self._pace.seconds
        first, owed = trainer.step, _LEAST_TRAINING * (budget or 0) * (1 - trainer.step / self._total)
        self._begin_epoch(received)
        self._waiting()
        while True:
            # This process's first step and first turn of an epoch compile.
            if budget and owed > 0 and trainer.step <= first + trainer.epoch_steps:
                self._reserve_time(budget, owed)
            total = pace.total(trainer.step, self.seconds())
            overdue = self.seconds() - self._saved >= trainer.config.checkpoint_seconds
            # The first host's clock decides for all, and a signal to any of them stops them all.
            wishes = parallel.from_all_hosts([total, pace.count(trainer.step, total), overdue, received()])
            (self._total, count, overdue), signal = wishes[0, :3].tolist(), int(wishes[:, 3].max())
            if not count:
                break
            if (overdue or signal) and trainer.step:
                self._save()
                parallel.on_leader(keep)
            if signal:
                raise signals.Stopped(signal, trainer.step, self._folder.path)
            start = time.monotonic()
            trainer.advance(count, self._total)
            seconds = time.monotonic() - start
            pace.record(count, seconds)
            self._busy_seconds += seconds
            owed -= seconds if pace.step_seconds else 0
            self._steps_per_second = 1 / (pace.step_seconds or seconds / count)
            tally = trainer.tally()
            self._require_sound(bool(np.isfinite([tally.loss, tally.penalty, tally.gradient_norm]).all()))
            show(trainer.step / self._total, self._status(tally))
            if trainer.step % trainer.epoch_steps == 0 and trainer.step < self._total:
                if trainer.step == trainer.epoch_steps:  # The first checkpoint may be minutes away.
                    parallel.on_leader(keep)
                self._turn_epoch(received)
        if budget and trainer.step < _LEAST_TIMED_STEPS:
            raise TooShort(
                f"--minutes left time for only {trainer.step} steps, which make no model; allow more minutes"
            )
        if trainer.tally().steps:
            self._end_epoch()
        self._save()
        if signal := int(parallel.from_all_hosts([received()]).max()):
            raise signals.Stopped(signal, trainer.step, self._folder.path)

    def _reserve_time(self, budget: float, least: float) -> None:
        left = max(budget - self._pace.closing_seconds - self.seconds(), 0)
        self._pace.reserve(self.seconds(), least)
        if self._trainer.step == 1 and left < least:
            parallel.say(
                f"Preparing, compiling and scoring leave only {left:.0f} of the {budget:.0f} s, so the run takes "
                f"longer, to train for {least:.0f} s. The first two are now cached for a new run."
            )

    def _begin_epoch(self, received: Callable[[], int]) -> None:
        picture = self._trainer.begin_epoch(lambda: bool(received()))
        epoch = self._trainer.step // self._trainer.epoch_steps
        parallel.on_leader(lambda: self._folder.write_slice(epoch, picture) if picture else None)

    def _require_sound(self, sound: bool) -> None:
        require(
            sound,
            f"the loss or the weights are not finite, or have diverged, by step {self._trainer.step}. Nothing since "
            f"the last good checkpoint was saved in {self._folder.path}; try a new run with a lower optimizer.rate",
        )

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
        if self._validation_batches and not trainer.config.validation_patches:
            self._extend_curve()

    def _extend_curve(self) -> None:
        trainer, count, start = self._trainer, self._validation_batches, time.monotonic()
        if curve.is_due(trainer, count, self._total):
            self.log("held_out", **parallel.on_leader(lambda: curve.point(trainer, count)))
            self._busy_seconds += time.monotonic() - start

    def _end_epoch(self) -> None:
        trainer = self._trainer
        tally = trainer.end_epoch()
        voxels = tally.confusion.sum(1)
        self.log(
            "train",
            loss=float(tally.loss / tally.steps),
            penalty=float(tally.penalty / tally.steps),
            gradient_norm=float(tally.gradient_norm / tally.steps),
            dice=present_dice(np.asarray(tally.confusion), trainer.task),
            patches_per_second=self._sampler.batch * self._steps_per_second,
            waiting=self._waiting(),
            centres=tally.centres.astype(int).tolist(),
            voxels=(voxels / np.maximum(voxels.sum(), 1)).tolist(),
            schedule=self._sampler.schedule(trainer.step / self._total),
        )
        if self._validation_batches < 0:
            self._validation_batches = self._plan_validation()
        if self._validation_batches and trainer.config.validation_patches:
            start = time.monotonic()
            tally = trainer.validate(self._validation_batches)
            self._busy_seconds += time.monotonic() - start
            dice = present_dice(np.asarray(tally.confusion), trainer.task)
            self.log("validation", loss=float(tally.loss / tally.steps), dice=dice)

    def _waiting(self) -> float:
        """The share of the time since the last call in which the devices had nothing to do."""
        before, self._logged = self._logged, (self.seconds(), self._busy_seconds + self._trainer.pool.busy_seconds)
        passed, busy = np.subtract(self._logged, before).tolist()
        return 1 - busy / passed if passed > busy else 0.0

    def _plan_validation(self) -> int:
        """Batches of patches to validate on, or else whole cases. A run of one epoch has its final scores alone."""
        trainer, config = self._trainer, self._trainer.config
        if not trainer.val or self._total < max(_LEAST_VALIDATED_STEPS, 2 * trainer.epoch_steps):
            return 0
        if not config.validation_patches:
            return 0 if config.locator else curve.case_count(trainer, self._total)  # It answers only within a box.
        return min(
            -(-config.validation_patches // self._sampler.batch),
            self._sampler.epoch_steps(trainer.slots[1]),
            -(-trainer.epoch_steps * self._total // _FULL_VALIDATION_STEPS),
        )

    def log(self, kind: str, **values: Any) -> None:
        step = self._trainer.step
        head = {"kind": kind, "step": step, "epoch": -(-step // self._trainer.epoch_steps), "seconds": self.seconds()}
        parallel.on_leader(lambda: self._folder.log(head | values))


def _seconds(work: Callable[[], Any]) -> float:
    start = time.monotonic()
    work()
    return time.monotonic() - start
