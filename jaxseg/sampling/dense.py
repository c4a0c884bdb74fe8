"""Dense training, as a sampler whose patch is the whole window."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxseg.data.task import IGNORED, Shape, Subject
from jaxseg.sampling.resident import Draws, Resident, Scans, deal_patches, deal_rows
from jaxseg.sampling.sampler import Clock, Sampler, Uniform


@dataclass(frozen=True)
class Dense(Uniform):
    """Each subject once an epoch, in a fresh order. `patch` grows where a brain does not fit in it."""

    patch: Shape = (192, 192, 160)
    batch: int = 1
    mask: Literal["brain", "lesion_box"] = "brain"
    """The voxels that count in the loss: the brain, or its part inside the tight box around the true lesion."""

    def usable(self, subject: Subject) -> bool:
        return self.mask == "brain" or any(subject.class_counts[1:])

    def epoch_steps(self, subjects: int) -> int:
        return -(-subjects // self.batch)

    def window(self, smallest: Shape) -> Shape:
        x, y, z = map(max, smallest, self.patch)
        return x, y, z

    def extent(self, window: Shape) -> Shape:
        return window

    def for_validation(self) -> Sampler:
        return self

    def draw(self, resident: Resident, slots: int, key: PRNGKeyArray, clock: Clock) -> Draws:
        epoch, turn = jnp.divmod(clock.step, self.epoch_steps(slots))
        order = jax.random.permutation(jax.random.fold_in(jax.random.split(clock.key)[1], epoch), slots)
        centre = (jnp.array(resident.window) - 1) // 2
        return Draws(order[(turn * self.batch + jnp.arange(self.batch)) % slots], jnp.tile(centre, (self.batch, 1)))

    def gather(self, resident: Resident, draws: Draws) -> tuple[Array, Array, Array]:
        image, label, region = (
            deal_patches(resident, name, draws, resident.window)
            if draws.warp
            else deal_rows(resident, name, draws.slot)
            for name in Scans._fields
        )
        if self.mask == "lesion_box":
            lesion = (label > 0) & (label != IGNORED)
            for axis in (1, 2, 3):
                hit = lesion.any([other for other in (1, 2, 3) if other != axis], keepdims=True)
                region &= (hit.cumsum(axis) > 0) & (jnp.flip(jnp.flip(hit, axis).cumsum(axis), axis) > 0)
        return image, label, region
