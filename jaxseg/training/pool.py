"""The scans held on the devices: all of them if they fit, else a window that moves on with each epoch."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxseg.config import Config
from jaxseg.data.files import cores
from jaxseg.data.task import Shape, Subject, Task
from jaxseg.devices import runtime
from jaxseg.devices.parallel import Team
from jaxseg.inference import volume, window
from jaxseg.models.heads import Head
from jaxseg.planning import sizing
from jaxseg.sampling import Sampler, Volume
from jaxseg.sampling.resident import Resident, Scans
from jaxseg.training import pictures
from jaxseg.training.error_maps import Row

_SHARE, _VALIDATION_SHARE = 0.4, 0.2
"""The pool's default share of the devices' memory, and the held-out cases' share of the pool."""
_LEAST_SHARE, _MOST_SHARE, _FREE_SHARE = 0.15, 0.7, 0.1
"""On a card the pool takes between the first two, so that the third stays free beside the network's needs."""
_AHEAD_SHARE = 0.05
"""Of a card's memory, for the subjects that the next epoch brings in. Any others wait on the host."""
TURNOVER = 32
"""The most subjects replaced after an epoch, which bounds the host memory that holds them ready."""

Predict = Callable[[Array, Sequence[Row]], Iterable[tuple[np.ndarray, Array]]]
"""As `error_maps.Passes`, given its weights."""


def residents(subjects: int, slots: int, seed: int, epoch: int) -> list[int]:
    """The subject in each slot. Subjects queue in a seeded order, round and round, and the longest resident leave."""
    if slots >= subjects:
        return list(range(subjects))
    first = epoch * min(slots, TURNOVER)
    places = first + (np.arange(slots) - first) % slots
    return np.random.default_rng(seed).permutation(subjects)[places % subjects].tolist()


def _one_slot(sampler: Sampler, shape: Shape, channels: int, classes: int) -> Resident:
    spec = jax.ShapeDtypeStruct
    scan: Any = spec((*shape, channels), jnp.float16), spec(shape, jnp.uint8), spec(shape, bool)
    return jax.eval_shape(lambda scan: Resident(scan, sampler.survey(Volume.of(scan, Head(classes)))), Scans(*scan))


def shape_for(config: Config, subjects: Sequence[Subject]) -> Shape:
    shapes = [subject.brain.shape for subject in subjects]
    if config.window_overlap is not None:
        shapes.append(config.sampler.patch)
    return config.sampler.window(window.fit(shapes, config.network.multiples))


def _bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _spare_share(config: Config, task: Task, team: Team, window: Shape) -> float:
    """What a card can give to training scans beyond the default, or must take. A CPU's memory is also others'."""
    if team.platform == "cpu" or config.pool_gb:
        return 0
    fixed, each_voxel = sizing.step_bytes(config, sizing.anatomy(config.network, task))

    def left(voxels: float) -> float:
        return 1 - _AHEAD_SHARE - _FREE_SHARE - (fixed + each_voxel * voxels) / runtime.memory_bytes(team.local.devices)

    beside_step = left(sizing.step_voxels(config, window, team))
    # A pass keeps nothing for gradients, and so takes at most a quarter as much for each voxel.
    beside_pass = max(left(volume.voxels_at_once(config.network, team) / 4), _SHARE)
    return max(min(beside_step, beside_pass, _MOST_SHARE), _LEAST_SHARE) - _SHARE


def slots_for(
    config: Config, task: Task, train: Sequence[Subject], val: Sequence[Subject], team: Team
) -> tuple[int, int]:
    """How many training and validation subjects to hold on the devices at once."""
    memory, shape = runtime.memory_bytes(team.local.devices) * len(team), shape_for(config, train)
    budget = 1e9 * config.pool_gb if config.pool_gb else _SHARE * memory

    def fit(count: int, sampler: Sampler, shape: Shape, size: float) -> int:
        row = len(team) * _bytes(_one_slot(sampler, shape, len(task.channels), len(task.coding.classes)))
        return min(max(int(size // row), 1) * len(team), count)

    # A fixed share, so that the validation cases cannot change which training cases are resident.
    held_out = len(val) and fit(
        len(val), config.sampler.for_validation(), shape_for(config, val), _VALIDATION_SHARE * budget
    )
    size = (1 - _VALIDATION_SHARE) * budget + _spare_share(config, task, team, shape) * memory
    return fit(len(train), config.sampler, shape, size), held_out


def _put(rows: Any, row: Array, values: Any) -> Any:
    return jax.tree.map(lambda array, value: lax.dynamic_update_index_in_dim(array, value, row, 0), rows, values)


class Pool:
    def __init__(
        self,
        subjects: Sequence[Subject],
        sampler: Sampler,
        team: Team,
        *,
        shape: Shape,
        slots: int,
        head: Head,
        seed: int,
    ) -> None:
        self.subjects, self.slots, self.shape = subjects, slots, shape
        self.busy_seconds = 0.0
        """How long the devices have worked for the pool."""
        self._sampler, self._team, self._head, self._seed = sampler, team, head, seed
        self._held: list[Row | None] = [None] * -(-slots // len(team))
        self._coming: dict[Row, Future[Scans]] = {}
        self._readers = ThreadPoolExecutor(cores())

        local, one = team.local, _one_slot(sampler, shape, subjects[0].image.shape[-1], head.classes)
        self._scans = one.scans
        blank = local.pmap(lambda _: jax.tree.map(lambda x: jnp.zeros((len(self._held), *x.shape), x.dtype), one))
        self.resident: Resident = blank(np.zeros(len(local)))
        self._mapped_admit = local.pmap(self._admit, (0, None, 0), donate=[0])
        self._mapped_survey = local.pmap(self._survey, (0, 0, 0, 0, None), donate=[0])

    def rows(self, epoch: int) -> list[Row]:
        """The subjects on this host's devices, row by row."""
        order = dict(enumerate(residents(len(self.subjects), self.slots, self._seed, epoch)))
        ranks, devices = self._team.local_ranks, len(self._team)
        return [tuple(order.get(row * devices + rank) for rank in ranks) for row in range(len(self._held))]

    def _arrivals(self, epoch: int) -> list[tuple[int, Row]]:
        return [(row, wanted) for row, wanted in enumerate(self.rows(epoch)) if wanted != self._held[row]]

    def _read(self, indices: Row, upload: bool) -> Scans:
        def stack(name: str, like: Any) -> Any:
            arrays = [None if index is None else getattr(self.subjects[index], name) for index in indices]
            return window.stack(arrays, self.shape, like)

        scans = Scans(*map(stack, Scans._fields, self._scans))
        return jax.block_until_ready(self._team.spread(scans)) if upload else scans

    def _order(self, arrivals: Sequence[tuple[int, Row]]) -> None:
        """Have them read in the background, and uploaded as far as there is room."""
        on_cpu, memory = self._team.platform == "cpu", runtime.memory_bytes(self._team.local.devices)
        for place, (_, wanted) in enumerate(arrivals, 1):
            if wanted not in self._coming:
                upload = on_cpu or place * _bytes(self._scans) <= _AHEAD_SHARE * memory
                self._coming[wanted] = self._readers.submit(self._read, wanted, upload)

    def read_ahead(self, epoch: int) -> None:
        self._coming = {}
        self._order(self._arrivals(epoch))

    def _admit(self, resident: Resident, row: Array, scan: Scans) -> tuple[Resident, Array]:
        """Also gives a small array to wait for, as the next call takes the resident ones away."""
        survey = self._sampler.survey(Volume.of(scan, self._head))
        return _put(resident, row, Resident(scan, survey)), survey.sizes

    def _survey(self, survey: Any, scans: Scans, rows: Array, logits: Array, plane: Array) -> tuple[Any, Array]:
        def one(survey: Any, answer: tuple[Array, Array]) -> tuple[Any, Array]:
            row, logits = answer
            scan = Volume.of(jax.tree.map(lambda array: array[row], scans), self._head, logits)
            return _put(survey, row, self._sampler.survey(scan)), jnp.where(scan.brain, scan.error, 0)[..., plane]

        return lax.scan(one, survey, (rows, logits))

    @contextmanager
    def _busy(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.busy_seconds += time.monotonic() - start

    def begin_epoch(
        self, epoch: int, predict: Predict | None = None, stopping: Callable[[], bool] = lambda: False
    ) -> dict[str, np.ndarray] | None:
        """Bring in the epoch's subjects and survey them, all anew if given `predict`.

        Returns one slice of the first subject's error map, if any were made. Once `stopping`, it leaves the rest.
        """
        arrivals, done = self._arrivals(epoch), None
        ahead = max(min(2 * cores(), TURNOVER) // len(self._team.local), 2)
        for place, (row, wanted) in enumerate(arrivals):
            if stopping():
                return None
            self._order(arrivals[place : place + ahead])
            scans = jax.block_until_ready(self._team.spread(self._coming.pop(wanted).result()))
            # Staying one call ahead keeps the devices busy without filling their memory with what is queued.
            with self._busy():
                last, (self.resident, done) = done, self._mapped_admit(self.resident, np.int32(row), scans)
                jax.block_until_ready(last)
            self._held[row] = wanted
        with self._busy():
            jax.block_until_ready(done)
        return self._map_errors(self.rows(epoch), predict, stopping) if predict else None

    def _map_errors(
        self, held: Sequence[Row], predict: Predict, stopping: Callable[[], bool]
    ) -> dict[str, np.ndarray] | None:
        first = self.subjects[held[0][0] or 0]
        picture, box = pictures.lesion_slice(first), window.box(first.brain.shape, self.shape)
        scans, plane, errors = self.resident.scans, np.int32(box[2].start + picture.plane), None
        with self._busy():
            for rows, logits in predict(scans.image, held):
                last, (survey, errors) = errors, self._mapped_survey(self.resident.survey, scans, rows, logits, plane)
                self.resident = Resident(scans, survey)
                if rows[0, 0] == 0:
                    shown = errors
                jax.block_until_ready(last)
                if stopping():
                    return None
            jax.block_until_ready(errors)
        return picture.arrays(error=np.asarray(shown)[0, 0][box[:2]].astype(np.float16))

    def close(self) -> None:
        """Free the devices' memory now: JAX's caches keep this object alive."""
        self._coming = {}
        self._readers.shutdown(cancel_futures=True)
        for array in jax.tree.leaves(self.resident):
            if not array.is_deleted():
                array.delete()
