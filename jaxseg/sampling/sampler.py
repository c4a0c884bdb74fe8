"""The law that all patch samplers share, drawn from directly.

A sampler names voxel sets X_k, their shares π_k and optionally an acceptance a. With n_k the number of subjects
whose X_k is not empty, the centre of a patch has the law

    P(subject s, voxel v) ∝ Σ_k π_k · [v in X_k,s] / (n_k |X_k,s|) · a(s, v)

which is what proposing a set, a subject and a voxel, and rejecting with probability 1 − a, would give.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxseg.data.task import IGNORED, Shape, Subject
from jaxseg.devices import parallel
from jaxseg.errors import require
from jaxseg.models.heads import Head
from jaxseg.ops import likeliest
from jaxseg.sampling.fusion import settle
from jaxseg.sampling.resident import Draws, Resident, Scans, Shelf, Survey, Warp, deal_patches

MIN_ACCEPTANCE = 1e-4
"""Stands for giving up after 10,000 rejections: where nothing is acceptable, the law is the proposal's."""
_BITS = 32


@dataclass(frozen=True)
class Volume:
    """One training subject, as a sampler sees it between epochs."""

    label: Int[Array, "x y z"]
    brain: Bool[Array, "x y z"]
    error: Float[Array, "x y z"]
    """1 − the probability of the true class, or with region outputs the largest |p − y| over them.

    It is all ones until the first refresh, and if the sampler is not adaptive.
    """
    predicted: Int[Array, "x y z"]
    """The likeliest class; all background until then."""
    classes: int

    @classmethod
    def of(cls, scan: Scans, head: Head, logits: Float[Array, "output x y z"] | None = None) -> "Volume":
        if logits is None:
            return cls(scan.label, scan.brain, jnp.ones(scan.label.shape), jnp.zeros_like(scan.label), head.classes)
        predicted = likeliest(head.class_logits(logits))
        return cls(scan.label, scan.brain, head.error(logits, scan.label), predicted, head.classes)

    @property
    def lesion(self) -> Bool[Array, "x y z"]:
        return (self.label > 0) & (self.label != IGNORED)

    @property
    def false_positive(self) -> Bool[Array, "x y z"]:
        return (self.label == 0) & (self.predicted > 0)

    @cached_property
    def by_class(self) -> list[Bool[Array, "x y z"]]:
        return [self.label == k for k in range(self.classes)]


class Clock(NamedTuple):
    key: PRNGKeyArray
    """The run's own, the same at every step."""
    step: Int[Array, ""]
    progress: Float[Array, ""]
    """Steps taken over steps in the run."""


class Batch(NamedTuple):
    """One device's share of a step."""

    image: Float[Array, "batch x y z channel"]
    label: Int[Array, "batch x y z"]
    mask: Bool[Array, "batch x y z"]
    """The voxels that count in the loss."""
    real: Float[Array, " batch"]
    """0 for the fillers that even out the devices' shares."""


def _choose(weights: Array, gumbel: Array) -> Array:
    """An index in proportion to `weights`, given at least as much Gumbel noise."""
    return jnp.argmax(gumbel[: len(weights)] + jnp.log(weights))


def _bit(bits: Array, k: Array) -> Array:
    return bits >> k.astype(bits.dtype) & 1


def _set(source: Array, bits: Array, label: Array, brain: Array) -> Array:
    """The voxels that one of `Survey.sources` stands for."""
    return jnp.where(source < 0, _bit(bits, ~source) > 0, (label == source) & brain)


def _voxel(window: Shape, shelf: Shelf, row: Array, k: Array, gumbel: Float[Array, "axis voxel"]) -> Int[Array, "3"]:
    """One of set k's, in proportion to its acceptance, given Gumbel noise along each side of the window."""
    scans, survey = shelf
    along = [gumbel[axis, (window[axis] - side) // 2 :] for axis, side in enumerate(survey.sets.shape[1:])]
    x = _choose(survey.planes[row, k], along[0])
    if survey.sources is None:
        plane = _bit(survey.sets[row, x], k).astype(jnp.float32)
    else:
        arrays = survey.sets, scans.label, scans.brain
        plane = _set(survey.sources[row, k], *(rows[row, x] for rows in arrays)).astype(jnp.float32)
    if survey.acceptance is not None:
        plane *= survey.acceptance[row, x]
    y = _choose(plane.sum(1), along[1])
    return jnp.stack([x, y, _choose(plane[y], along[2])])


@dataclass(frozen=True)
class Sampler:
    """Subclasses define `sets`, and may define `shares` and `acceptance`."""

    patch: Shape = (64, 64, 64)
    batch: int = 10
    steps_per_epoch: int = 60

    adaptive: ClassVar[bool] = False
    """Whether `Volume.error` and `Volume.predicted` are refreshed after each epoch."""

    def __post_init__(self) -> None:
        require(min(self.batch, self.steps_per_epoch) >= 1, "batch and steps_per_epoch must be at least 1")

    def sets(self, volume: Volume) -> Sequence[Bool[Array, "x y z"]]:
        """Up to 32 sets besides any of `volume.by_class`. They may overlap, and only brain voxels can be centres."""
        raise NotImplementedError

    def shares(self, present: Bool[Array, " set"], progress: Array) -> Float[Array, "*batch set"]:
        """A weight for each set, or a row of them for each patch. Sets that no subject has are then dropped."""
        return jnp.ones(len(present))

    def acceptance(self, volume: Volume) -> Float[Array, "x y z"] | None:
        """The probability of keeping a proposed centre."""
        return None

    def notes(self, volume: Volume) -> Any:
        """Arrays that an overridden `draw` finds in `Survey.notes`."""
        return None

    def schedule(self, progress: float) -> dict[str, float]:
        """Values to log."""
        return {}

    def usable(self, subject: Subject) -> bool:
        return True

    def epoch_steps(self, subjects: int) -> int:
        return self.steps_per_epoch

    def window(self, smallest: Shape) -> Shape:
        """The size that holds any scan, given the smallest that does."""
        return smallest

    def extent(self, window: Shape) -> Shape:
        """The size of what the network is trained on, when `window` holds any scan."""
        return self.patch

    def for_validation(self) -> "Sampler":
        return Uniform(self.patch, self.batch, self.steps_per_epoch)

    def survey(self, volume: Volume) -> Survey:
        """One row of `Shelf.survey`."""
        sets, acceptance = list(self.sets(volume)), self.acceptance(volume)
        # With too many sets for a bit each, those that are a class are read from the labels.
        class_of = {id(voxels): k for k, voxels in enumerate(volume.by_class)} if len(sets) > _BITS else {}
        marked = [voxels & volume.brain for voxels in sets if id(voxels) not in class_of]
        require(
            sets and len(marked) <= _BITS,
            f"{type(self).__name__} has {len(marked)} sets of its own; it needs one, and may have {_BITS}",
        )
        blank = jnp.zeros(volume.brain.shape, jnp.uint8 if len(marked) <= 8 else jnp.uint32)
        bits = sum((voxels.astype(blank.dtype) << k for k, voxels in enumerate(marked)), blank)
        if acceptance is not None:
            acceptance = jnp.clip(acceptance, MIN_ACCEPTANCE, 1).astype(jnp.float16)

        def by_plane(voxels: Array) -> tuple[Array, Array]:
            count = voxels.sum((1, 2), dtype=jnp.float32)
            if acceptance is None:
                return count, count
            return count, jnp.where(voxels, acceptance.astype(jnp.float32), 0).sum((1, 2))

        if class_of:
            free_bits = iter(range(_BITS))
            sources = jnp.array([class_of[id(each)] if id(each) in class_of else ~next(free_bits) for each in sets])
            counts, planes = lax.map(lambda source: by_plane(_set(source, bits, volume.label, volume.brain)), sources)
        else:
            sources, (counts, planes) = None, map(jnp.stack, zip(*map(by_plane, marked), strict=True))
        return Survey(bits, acceptance, counts.sum(1), planes.sum(1), planes, self.notes(volume), sources)

    def draw(self, resident: Resident, slots: int, key: PRNGKeyArray, clock: Clock) -> Draws:
        """A whole batch's centres from the pool's `slots` slots, the same on any number of devices."""
        sizes, mass = resident.table(lambda survey: survey.sizes), resident.table(lambda survey: survey.mass)
        holders = (sizes > 0).sum(0)
        shares = jnp.broadcast_to(jnp.asarray(self.shares(holders > 0, clock.progress)), (self.batch, len(holders)))
        shares = jnp.where(holders > 0, shares, 0)
        shares = jnp.where(shares.sum(1, keepdims=True) > 0, shares, 1)

        def one(key: PRNGKeyArray, shares: Array) -> tuple[Array, Array, Array]:
            keys = jax.random.split(key, 4)
            among_sets = jax.random.gumbel(keys[0], (mass.size,))
            along = jax.vmap(lambda key: jax.random.gumbel(key, (max(resident.window),)))(keys[1:])
            weights = shares * mass / jnp.maximum(sizes * holders, 1)
            return *jnp.divmod(_choose(weights.ravel(), among_sets), len(holders)), along

        slot, k, along = jax.vmap(one)(jax.random.split(key, self.batch), shares)
        voxels = jax.vmap(partial(_voxel, resident.window), (None, 0, 0, 0))
        return Draws(slot, resident.look_up(slot, lambda shelf, row: voxels(shelf, row, k, along)))

    def gather(self, resident: Resident, draws: Draws) -> tuple[Array, Array, Array]:
        """This device's images, labels, and voxels that may count in the loss."""
        image, label = (deal_patches(resident, name, draws, self.patch) for name in ("image", "label"))
        return image, label, jnp.bool_(True)

    def sample(
        self, resident: Resident, slots: int, key: PRNGKeyArray, clock: Clock, warp: Warp | None = None
    ) -> tuple[Batch, Array]:
        """This device's share of a batch, and the class at every centre of the whole batch."""
        draws = self.draw(resident, slots, key, clock)
        image, label, region = settle(self.gather(resident, draws._replace(warp=warp)))
        real = parallel.rank() * len(image) + jnp.arange(len(image)) < self.batch
        mask = settle(region & (label != IGNORED) & real[:, None, None, None])
        centres = resident.look_up(draws.slot, lambda shelf, row: jnp.int32(shelf.scans.label[row, *draws.centre.T]))
        return Batch(image, label, mask, real.astype(jnp.float32)), centres


@dataclass(frozen=True)
class Uniform(Sampler):
    """Any subject, then any of its brain voxels."""

    def sets(self, volume: Volume) -> Sequence[Array]:
        return [volume.brain]
