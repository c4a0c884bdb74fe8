"""The scans held on the devices: all of them if they fit, else a window that moves on with each epoch."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxseg.config import Config
from jaxseg.data.task import Shape, Subject
from jaxseg.devices import runtime
from jaxseg.devices.parallel import Team
from jaxseg.inference import window
from jaxseg.models.heads import Head
from jaxseg.sampling import Sampler, Volume
from jaxseg.sampling.resident import Resident, Scans
from jaxseg.training import pictures

_SHARE, _VALIDATION_SHARE = 0.4, 0.2
"""The pool's default share of the devices' memory, and the held-out cases' share of the pool."""
TURNOVER = 32
"""The most subjects replaced after an epoch, which bounds the host memory that holds them ready."""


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
    return config.sampler.window(window.fit(shapes, config.network.multiple))


def slots_for(config: Config, train: Sequence[Subject], val: Sequence[Subject], team: Team) -> tuple[int, int]:
    """How many training and validation subjects to hold on the devices at once."""
    budget = 1e9 * config.pool_gb if config.pool_gb else _SHARE * runtime.memory_bytes(team.local.devices) * len(team)

    def fit(subjects: Sequence[Subject], sampler: Sampler, share: float) -> int:
        slot = _one_slot(
            sampler, shape_for(config, subjects), subjects[0].image.shape[-1], len(subjects[0].class_counts)
        )
        row = len(team) * sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(slot))
        return min(max(int(share * budget // row), 1) * len(team), len(subjects))

    # A fixed share, so that the validation cases cannot change which training cases are resident.
    held_out = fit(val, config.sampler.for_validation(), _VALIDATION_SHARE) if val else 0
    return fit(train, config.sampler, 1 - _VALIDATION_SHARE), held_out


def _put(rows: Any, row: Array, values: Any) -> Any:
    return jax.tree.map(lambda array, value: array.at[row].set(value), rows, values)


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
        self._sampler, self._team, self._head, self._seed = sampler, team, head, seed
        self._held: list[tuple[int | None, ...] | None] = [None] * -(-slots // len(team))
        self._ready: dict[tuple[int | None, ...], Future[Scans]] = {}
        self._reader = ThreadPoolExecutor(1)

        local, one = team.local, _one_slot(sampler, shape, subjects[0].image.shape[-1], head.classes)
        blank = local.pmap(lambda _: jax.tree.map(lambda x: jnp.zeros((len(self._held), *x.shape), x.dtype), one))
        self.resident: Resident = blank(np.zeros(len(local)))
        self._put = local.pmap(_put, (0, None, 0), donate=[0])
        self._image = local.pmap(lambda images, row: images[row], (0, None))
        self._survey = local.pmap(self._survey_row, (0, 0, None, 0, None), donate=[0])

    def _rows(self, epoch: int) -> list[tuple[int | None, ...]]:
        """The subjects on this host's devices, row by row."""
        order = dict(enumerate(residents(len(self.subjects), self.slots, self._seed, epoch)))
        ranks, devices = self._team.local_ranks, len(self._team)
        return [tuple(order.get(row * devices + rank) for rank in ranks) for row in range(len(self._held))]

    def _read(self, indices: tuple[int | None, ...]) -> Scans:
        def stack(name: str) -> Any:
            arrays = [None if index is None else getattr(self.subjects[index], name) for index in indices]
            return window.stack(arrays, self.shape, getattr(self.subjects[0], name))

        return Scans(*map(stack, Scans._fields))

    def _survey_row(self, survey: Any, scans: Scans, row: Array, logits: Array | None, plane: Array) -> Any:
        volume = Volume.of(jax.tree.map(lambda array: array[row], scans), self._head, logits)
        return _put(survey, row, self._sampler.survey(volume)), jnp.where(volume.brain, volume.error, 0)[:, :, plane]

    def begin_epoch(
        self, epoch: int, predict: Callable[[Array], Array] | None = None, stopping: Callable[[], bool] = lambda: False
    ) -> dict[str, np.ndarray] | None:
        """Bring in the epoch's subjects and survey them, all anew if given `predict`, which gives logits.

        Returns one slice of the first subject's error map, if any were made. Once `stopping`, it leaves the rest.
        """
        rows = self._rows(epoch)
        picture = pictures.lesion_slice(self.subjects[rows[0][0] or 0]) if predict else None
        box = window.box(self.subjects[rows[0][0] or 0].brain.shape, self.shape)
        plane = np.int32(box[2].start + (picture.plane if picture else 0))
        errors: list[Array] = []
        for row, wanted in enumerate(rows):
            if stopping():
                return None
            scans, survey = self.resident
            if wanted != self._held[row]:
                ready = self._ready.pop(wanted, None)
                scans = self._put(scans, np.int32(row), ready.result() if ready else self._read(wanted))
            elif not predict:
                continue
            logits = predict(self._image(scans.image, np.int32(row))) if predict else None
            survey, error = self._survey(survey, scans, np.int32(row), logits, plane)
            self.resident, self._held[row] = Resident(scans, survey), wanted
            # Staying one row ahead keeps the devices busy without queueing a volume of logits for every row.
            jax.block_until_ready(errors[-1:])
            errors.append(error)
        jax.block_until_ready(self.resident)
        return picture.arrays(error=np.asarray(errors[0])[0][box[:2]].astype(np.float16)) if picture else None

    def close(self) -> None:
        """Free the devices' memory now: JAX's caches keep this object alive."""
        self._ready = {}
        self._reader.shutdown(cancel_futures=True)
        for array in jax.tree.leaves(self.resident):
            if not array.is_deleted():
                array.delete()

    def read_ahead(self, epoch: int) -> None:
        """Start reading, in the background, the subjects that `epoch` brings in."""
        self._ready = {row: self._reader.submit(self._read, row) for row in self._rows(epoch) if row not in self._held}
