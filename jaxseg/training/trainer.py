"""A network in training: its state, its scans and its compiled steps. It reads no clock and writes no file."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxseg.config import Config
from jaxseg.data.task import Subject, Task
from jaxseg.data.traits import Profile
from jaxseg.devices.parallel import Team, on_leader
from jaxseg.inference import volume
from jaxseg.inference.model import Model, Stage
from jaxseg.models import Mode
from jaxseg.ops import choose_dtype, choose_form
from jaxseg.planning import sizing
from jaxseg.sampling import Sampler
from jaxseg.training import error_maps, pool, transfer
from jaxseg.training.joined import apart, join_variables
from jaxseg.training.pool import Pool
from jaxseg.training.step import State, Stepper, Tally


class Trainer:
    def __init__(
        self,
        config: Config,
        task: Task,
        train: Sequence[Subject],
        team: Team,
        *,
        val: Sequence[Subject] = (),
        seed: int = 0,
        origin: Model | None = None,
        slots: Sequence[int] | None = None,
    ) -> None:
        """`origin` is the model to fine-tune."""
        config = sizing.within_memory(config, task, pool.shape_for(config, train), team)
        self.config, self.task, self.val, self.team, self._seed = config, task, val, team, seed
        self.slots = slots or on_leader(lambda: pool.slots_for(config, task, train, val, team))
        counts = np.sum([subject.class_counts for subject in train], 0)
        shares = tuple((counts / counts.sum()).tolist())
        form, dtype = choose_form(config.form, team.platform), choose_dtype(config.precision, team.platform)
        stripped = Profile.of([subject.traits for subject in train]).stripped
        self.stepper = Stepper(config, form, dtype, task, shares, stripped)
        self.epoch_steps = config.sampler.epoch_steps(self.slots[0])
        with ThreadPoolExecutor(1) as thread:  # Clearing the pool's memory takes about as long as compiling this.
            initial = thread.submit(self.stepper.initial, seed)
            self.pool = self._pool(train, config.sampler, self.slots[0], seed)
        head, overlap = self.stepper.head, config.window_overlap
        self._sliding = None if overlap is None else volume.Sliding(config.sampler.extent(self.pool.shape), overlap)
        self.forward = volume.mapped(
            config.network, head.width, config.form, config.precision, team.local, self._sliding
        )
        self.mapped_advance = team.pmap(self._advance, (None, 0, None, None, None), None, donate=[0])
        self._mapped_validate = team.pmap(partial(self.stepper.validate, self.slots[1]), (None, 0, None), None)
        self.step = 0
        state = jax.device_get(initial.result())
        if origin:
            state = state._replace(variables=transfer.weights_for(origin, state.variables, task, head))
        self.state: State = team.replicate(state.joined())
        self._teacher = self._lesson()

    def _pool(self, subjects: Sequence[Subject], sampler: Sampler, slots: int, seed: int) -> Pool:
        shape, shelves = pool.shape_for(self.config, subjects), pool.shelves_for(self.config, sampler, subjects)
        return Pool(
            subjects, sampler, self.team, shape=shape, shelves=shelves, slots=slots, head=self.stepper.head, seed=seed
        )

    @cached_property
    def _validation_pool(self) -> Pool:
        held = self._pool(self.val, self.config.sampler.for_validation(), self.slots[1], 0)
        held.begin_epoch(0)
        return held

    @property
    def _sees_whole_windows(self) -> bool:
        """A network that is trained on those is asked about windows of that size."""
        return self.config.sampler.window((1, 1, 1)) != (1, 1, 1)

    @cached_property
    def _passes(self) -> error_maps.Passes:
        stepper, brains = self.stepper, [subject.brain.shape for subject in self.pool.subjects]
        mode = Mode(stepper.form, stepper.dtype)
        return error_maps.Passes(self.config.network, stepper.head, mode, self.team.local, brains, self._sliding)

    def _lesson(self) -> Any:
        """The weights for the next error maps, if any are made: a copy, as a step overwrites the state."""
        return self.team.replicate(self.state.variables) if self.config.sampler.adaptive else None

    def rehearse_error_maps(self) -> float:
        """Pass a batch from each shelf through the network. Returns how many times as many voxels an epoch has."""
        passed = whole = 0
        for shelf in self.pool.resident.shelves:
            first = [(0,) * len(self.team.local)]
            rows, _ = jax.block_until_ready(next(self._passes(self._teacher, shelf.scans.image, first)))
            whole += shelf.scans.label.size
            passed += rows.size * math.prod(shelf.scans.label.shape[2:])
        return whole / passed

    def _advance(self, state: State, resident: Any, seed: Array, count: Array | None, total: Array) -> State:
        return self.stepper.advance(self.slots[0], state, resident, jax.random.key(seed), count, total)

    def advance_arguments(self, count: int, total: int) -> tuple[Any, ...]:
        looped = np.int32(count) if self.team.loops_unaided else None
        return self.state, self.pool.resident, np.uint32(self._seed), looped, np.int32(total)

    def advance(self, count: int, total: int) -> None:
        """Take `count` steps, and wait for them: a long queue of collectives can deadlock a CPU."""
        _, resident, *numbers = self.advance_arguments(count, total)
        dispatches = 1 if self.team.loops_unaided else count
        numbers = numbers if self.team.loops_unaided else self.team.replicate(numbers)
        for _ in range(dispatches):
            self.state = self.mapped_advance(self.state, resident, *numbers)
        jax.block_until_ready(self.state)
        self.step += count

    def begin_epoch(self, stopping: Callable[[], bool] = lambda: False) -> dict[str, np.ndarray] | None:
        """Set the pool up for the epoch that `step` is in, which after `restore` may be under way."""
        epoch, within = divmod(self.step, self.epoch_steps)
        if not within:
            self._teacher = self._lesson()
        predict = partial(self._passes, self._teacher) if self.config.sampler.adaptive and epoch else None
        picture = self.pool.begin_epoch(epoch, predict, stopping)
        if not stopping():
            self.pool.read_ahead(epoch + 1)
        return picture

    def tally(self) -> Tally:
        return jax.device_get(self.state.tally)

    def end_epoch(self) -> Tally:
        tally = self.tally()
        self.state = self.state._replace(tally=self.team.replicate(Tally.empty(self.stepper.classes)))
        return tally

    def validate(self, batches: int) -> Tally:
        return jax.device_get(
            self._mapped_validate(self.state.product, self._validation_pool.resident, np.int32(batches))
        )

    def variables(self) -> Any:
        return jax.tree.map(np.array, apart(jax.device_get(self.state.variables)))

    def model(self) -> Model:
        config, task = self.config, self.task
        dropout = config.augmentation and config.augmentation.channel_dropout and len(task.channels) > 1
        variables = jax.tree.map(np.array, apart(jax.device_get(self.state.product)))
        least = self.pool.shape if self._sees_whole_windows else None
        stage = Stage(
            config.network, variables, task.coding, config.precision, config.outputs, self._sliding, None, least
        )
        return Model(task, (stage,), spare_channels=1 if dropout else 0)

    def close(self) -> None:
        self.pool.close()
        for name in ("state", "_teacher"):  # JAX's caches keep this object alive.
            vars(self).pop(name, None)
        if "_validation_pool" in vars(self):
            self._validation_pool.close()

    def snapshot(self) -> dict[str, Any]:
        """All that an exact resume needs. The weights that made the error maps stand in for the maps."""
        return apart(jax.device_get({"state": self.state, "teacher": self._teacher}))

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.state = self.team.replicate(snapshot["state"].joined())
        self._teacher = self.team.replicate(join_variables(snapshot["teacher"]))
        self.step = int(snapshot["state"].step)
