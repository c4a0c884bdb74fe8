"""The scans held on the devices: all of them if they fit, else a window that moves on with each epoch."""

import bisect
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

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
from jaxseg.sampling import Dense, Sampler, Volume
from jaxseg.sampling.resident import Resident, Scans, Shelf
from jaxseg.training import pictures
from jaxseg.training.error_maps import Row
from jaxseg.training.shelves import TURNOVER, Shelves, by_size, residents, slots_of

_SHARE, _VALIDATION_SHARE = 0.4, 0.2
"""The pool's default share of the devices' memory, and the held-out cases' share of the pool."""
_LEAST_SHARE, _MOST_SHARE, _FREE_SHARE = 0.15, 0.7, 0.1
"""On a card the pool takes between the first two, so that the third stays free beside the network's needs."""
_AHEAD_SHARE = 0.05
"""Of a card's memory, for the subjects that the next epoch brings in. Any others wait on the host."""

Predict = Callable[[Array, Sequence[Row]], Iterable[tuple[np.ndarray, Array]]]
"""As `error_maps.Passes`, given its weights: for one shelf."""


class _Arrival(NamedTuple):
    shelf: int
    row: int
    subjects: Row


def _one_slot(sampler: Sampler, box: Shape, channels: int, classes: int) -> Shelf:
    spec = jax.ShapeDtypeStruct
    scan: Any = spec((*box, channels), jnp.float16), spec(box, jnp.uint8), spec(box, bool)
    return jax.eval_shape(lambda scan: Shelf(scan, sampler.survey(Volume.of(scan, Head(classes)))), Scans(*scan))


def shape_for(config: Config, subjects: Sequence[Subject]) -> Shape:
    shapes = [subject.brain.shape for subject in subjects]
    if config.window_overlap is not None:
        shapes.append(config.sampler.patch)
    return config.sampler.window(window.fit(shapes, config.network.multiples))


def shelves_for(config: Config, sampler: Sampler, subjects: Sequence[Subject]) -> Shelves:
    shape, brains = shape_for(config, subjects), np.array([subject.brain.shape for subject in subjects])
    if isinstance(sampler, Dense):  # Its network sees the whole window anyway.
        return {shape: list(range(len(subjects)))}
    if not sampler.adaptive:
        return by_size(brains, 1, shape)
    # For error maps, a box goes through the network.
    least = 1 if config.window_overlap is None else sampler.patch
    return by_size(np.maximum(brains, least), config.network.multiples, shape)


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

    def fit(subjects: Sequence[Subject], sampler: Sampler, size: float) -> int:
        shelves = shelves_for(config, sampler, subjects)
        each = [_bytes(_one_slot(sampler, box, len(task.channels), len(task.coding.classes))) for box in shelves]

        def taken(slots: int) -> float:
            return len(team) * np.ceil(np.divide(slots_of(shelves, slots), len(team))) @ each

        return bisect.bisect(range(1, len(subjects) + 1), max(size, taken(len(team))), key=taken)

    # A fixed share, so that the validation cases cannot change which training cases are resident.
    held_out = len(val) and fit(val, config.sampler.for_validation(), _VALIDATION_SHARE * budget)
    size = (1 - _VALIDATION_SHARE) * budget + _spare_share(config, task, team, shape) * memory
    return fit(train, config.sampler, size), held_out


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
        shelves: Shelves,
        slots: int,
        head: Head,
        seed: int,
    ) -> None:
        self.subjects, self.slots, self.shape = subjects, slots, shape
        self.busy_seconds = 0.0
        """How long the devices have worked for the pool."""
        self._sampler, self._team, self._head, self._seed, self._members = sampler, team, head, seed, shelves
        local, rows = team.local, [-(-count // len(team)) for count in slots_of(shelves, slots)]
        self._held: list[list[Row]] = [[(None,) * len(local)] * count for count in rows]
        self._coming: dict[_Arrival, Future[Scans]] = {}
        self._readers = ThreadPoolExecutor(cores())

        def blank(one: Shelf, rows: int) -> Shelf:
            return jax.tree.map(lambda x: jnp.zeros((rows, *x.shape), x.dtype), one)

        self._slots = [_one_slot(sampler, box, subjects[0].image.shape[-1], head.classes) for box in shelves]
        self._shelves: list[Shelf] = local.pmap(lambda _: list(map(blank, self._slots, rows)))(np.zeros(len(local)))
        self._mapped_admit = local.pmap(self._admit, (0, None, 0), donate=[0])
        self._mapped_survey = local.pmap(self._survey, (0, 0, 0, 0, None), donate=[0])

    @property
    def resident(self) -> Resident:
        return Resident(tuple(self._shelves), tuple(slots_of(self._members, self.slots)), self.shape)

    def rows(self, epoch: int) -> list[list[Row]]:
        """The subjects on this host's devices, shelf by shelf and row by row."""
        ranks, devices = self._team.local_ranks, len(self._team)
        orders = (dict(enumerate(order)) for order in residents(self._members, self.slots, self._seed, epoch))
        return [
            [tuple(order.get(start + rank) for rank in ranks) for start in range(0, len(order), devices)]
            for order in orders
        ]

    def _arrivals(self, epoch: int) -> list[_Arrival]:
        wanted = (_Arrival(shelf, *row) for shelf, rows in enumerate(self.rows(epoch)) for row in enumerate(rows))
        return [one for one in wanted if one.subjects != self._held[one.shelf][one.row]]

    def _read(self, arrival: _Arrival, upload: bool) -> Scans:
        def stack(name: str, like: Any) -> Any:
            arrays = [None if index is None else getattr(self.subjects[index], name) for index in arrival.subjects]
            return window.stack(arrays, like.shape[:3], like)

        scans = Scans(*map(stack, Scans._fields, self._slots[arrival.shelf].scans))
        return jax.block_until_ready(self._team.spread(scans)) if upload else scans

    def _order(self, arrivals: Sequence[_Arrival]) -> None:
        """Have them read in the background, and uploaded as far as there is room."""
        on_cpu, room = self._team.platform == "cpu", _AHEAD_SHARE * runtime.memory_bytes(self._team.local.devices)
        for arrival in arrivals:
            room -= _bytes(self._slots[arrival.shelf].scans)
            if arrival not in self._coming:
                self._coming[arrival] = self._readers.submit(self._read, arrival, on_cpu or room >= 0)

    def read_ahead(self, epoch: int) -> None:
        self._coming = {}
        self._order(self._arrivals(epoch))

    def _admit(self, shelf: Shelf, row: Array, scan: Scans) -> tuple[Shelf, Array]:
        """Also gives a small array to wait for, as the next call takes the resident ones away."""
        survey = self._sampler.survey(Volume.of(scan, self._head))
        return _put(shelf, row, Shelf(scan, survey)), survey.sizes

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
        for place, arrival in enumerate(arrivals):
            shelf, row, wanted = arrival
            if stopping():
                return None
            self._order(arrivals[place : place + ahead])
            scans = jax.block_until_ready(self._team.spread(self._coming.pop(arrival).result()))
            # Staying one call ahead keeps the devices busy without filling their memory with what is queued.
            with self._busy():
                last, (self._shelves[shelf], done) = (
                    done,
                    self._mapped_admit(self._shelves[shelf], np.int32(row), scans),
                )
                jax.block_until_ready(last)
            self._held[shelf][row] = wanted
        with self._busy():
            jax.block_until_ready(done)
        return self._map_errors(predict, stopping) if predict else None

    def _map_errors(self, predict: Predict, stopping: Callable[[], bool]) -> dict[str, np.ndarray] | None:
        shown: Any = None
        errors: Any = None
        with self._busy():
            for shelf, (held, box) in enumerate(zip(self._held, self._members, strict=True)):
                present = [(device, one) for row in held for device, one in enumerate(row) if one is not None]
                if not present:
                    continue
                (device, first), (scans, survey) = present[0], self._shelves[shelf]
                picture = pictures.lesion_slice(self.subjects[first])
                *within, depth = window.box(picture.subject.brain.shape, box)
                plane = np.int32(depth.start + picture.plane)
                for rows, logits in predict(scans.image, held):
                    last, (survey, errors) = errors, self._mapped_survey(survey, scans, rows, logits, plane)
                    self._shelves[shelf] = Shelf(scans, survey)
                    shown = shown or (picture, errors, (device, 0, *within))
                    jax.block_until_ready(last)
                    if stopping():
                        return None
            jax.block_until_ready(errors)
        if shown is None:
            return None
        picture, errors, place = shown
        return picture.arrays(error=np.asarray(errors)[place].astype(np.float16))

    def close(self) -> None:
        """Free the devices' memory now: JAX's caches keep this object alive."""
        self._coming = {}
        self._readers.shutdown(cancel_futures=True)
        for array in jax.tree.leaves(self._shelves):
            if not array.is_deleted():
                array.delete()
