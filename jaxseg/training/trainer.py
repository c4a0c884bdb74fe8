"""A network in training: its state, its scans and its compiled steps. It reads no clock and writes no file."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxseg.data.task import Subject
from jaxseg.devices.parallel import Team
from jaxseg.inference import volume
from jaxseg.inference.model import Model, Stage
from jaxseg.ops import choose_dtype, choose_form
from jaxseg.sampling import Sampler
from jaxseg.training.pool import Pool
from jaxseg.training.problem import Problem
from jaxseg.training.step import State, Stepper, Tally


class Trainer:
    def __init__(self, problem: Problem, team: Team, slots: Sequence[int] | None = None) -> None:
        self.problem, self.team = problem, team
        self.slots = slots or problem.slots(team)
        config, task = problem.config, problem.task
        counts = np.sum([subject.class_counts for subject in problem.train], 0)
        shares = tuple((counts / counts.sum()).tolist())
        form, dtype = choose_form(config.form, team.platform), choose_dtype(config.precision, team.platform)
        self.stepper = Stepper(config, form, dtype, task, shares, problem.stripped)
        self.epoch_steps = config.sampler.epoch_steps(self.slots[0])
        self.pool = self._pool(problem.train, config.sampler, self.slots[0], problem.seed)
        head, overlap = self.stepper.head, config.window_overlap
        self._sliding = None if overlap is None else volume.Sliding(config.sampler.extent(self.pool.shape), overlap)
        self.forward = volume.mapped(
            config.network, head.width, config.form, config.precision, team.local, self._sliding
        )
        self.mapped_advance = team.pmap(self._advance, (None, 0, None, None, None), None, donate=[0])
        self._mapped_validate = team.pmap(partial(self.stepper.validate, self.slots[1]), (None, 0, None), None)
        self._cleanup = config.cleanup and config.cleanup.fit(problem.train, task)
        self.step = 0
        state = jax.device_get(self.stepper.initial(problem.seed))
        if problem.origin:
            state = state._replace(variables=problem.origin.weights_for(state.variables, task, head))
        self.state: State = team.replicate(state)
        self._teacher = self.variables()

    def _pool(self, subjects: Sequence[Subject], sampler: Sampler, slots: int, seed: int) -> Pool:
        shape, head = self.problem.window(subjects), self.stepper.head
        return Pool(subjects, sampler, self.team, shape=shape, slots=slots, head=head, seed=seed)

    @cached_property
    def _validation_pool(self) -> Pool:
        pool = self._pool(self.problem.val, self.problem.config.sampler.for_validation(), self.slots[1], 0)
        pool.begin_epoch(0)
        return pool

    def _advance(self, state: State, resident: Any, seed: Array, count: Array, total: Array) -> State:
        return self.stepper.advance(self.slots[0], state, resident, jax.random.key(seed), count, total)

    def advance_arguments(self, count: int, total: int) -> tuple[Any, ...]:
        return self.state, self.pool.resident, np.uint32(self.problem.seed), np.int32(count), np.int32(total)

    def advance(self, count: int, total: int) -> None:
        """Take `count` steps in one dispatch, and wait for them: a long queue of collectives can deadlock a CPU."""
        self.state = jax.block_until_ready(self.mapped_advance(*self.advance_arguments(count, total)))
        self.step += count

    def begin_epoch(self, stopping: Callable[[], bool] = lambda: False) -> dict[str, np.ndarray] | None:
        """Set the pool up for the epoch that `step` is in, which after `restore` may be under way."""
        epoch, within = divmod(self.step, self.epoch_steps)
        if not within:
            self._teacher = self.variables()
        adaptive = self.problem.config.sampler.adaptive and epoch > 0
        predict = partial(self.forward, self.team.local.replicate(self._teacher)) if adaptive else None
        picture = self.pool.begin_epoch(epoch, predict, stopping)
        self.pool.read_ahead(epoch + 1)
        return picture

    def tally(self) -> Tally:
        return jax.device_get(self.state.tally)

    def end_epoch(self) -> Tally:
        tally = self.tally()
        self.state = self.state._replace(tally=self.team.replicate(Tally.empty(self.problem.classes)))
        return tally

    def validate(self, batches: int) -> Tally:
        return jax.device_get(
            self._mapped_validate(self.state.product, self._validation_pool.resident, np.int32(batches))
        )

    def variables(self) -> Any:
        return jax.tree.map(np.array, jax.device_get(self.state.variables))

    def model(self) -> Model:
        config, task = self.problem.config, self.problem.task
        dropout = config.augmentation and config.augmentation.channel_dropout and len(task.channels) > 1
        variables = jax.tree.map(np.array, jax.device_get(self.state.product))
        stage = Stage(config.network, variables, task.coding, config.precision, config.outputs, self._sliding)
        return Model(task, (stage,), self._cleanup, 1 if dropout else 0)

    def close(self) -> None:
        self.pool.close()
        if "_validation_pool" in vars(self):
            self._validation_pool.close()

    def snapshot(self) -> dict[str, Any]:
        """All that an exact resume needs. The weights that made the error maps stand in for the maps."""
        return {"state": jax.device_get(self.state), "teacher": self._teacher}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.state, self._teacher = self.team.replicate(snapshot["state"]), snapshot["teacher"]
        self.step = int(snapshot["state"].step)
