"""Samplers that follow the network's mistakes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from jaxseg.devices import parallel
from jaxseg.errors import require
from jaxseg.sampling.fixed import Balanced, PerClass
from jaxseg.sampling.resident import Draws, Resident, patch_sums
from jaxseg.sampling.sampler import MIN_ACCEPTANCE, Clock, Sampler, Volume


@dataclass(frozen=True)
class BaseASS(PerClass):
    """Per-class proposals, accepted with probability min(1, error at the centre + ε)."""

    epsilon: float = 0.01

    adaptive: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.epsilon <= 1, "epsilon must be between 0 and 1")

    def acceptance(self, volume: Volume) -> Array:
        return volume.error + self.epsilon


@dataclass(frozen=True)
class HardNegatives(Balanced):
    """Balanced patches, with half of the healthy ones drawn from the network's false positives while it has any."""

    adaptive: ClassVar[bool] = True

    def sets(self, volume: Volume) -> Sequence[Array]:
        return [volume.false_positive, *volume.by_class]

    def shares(self, present: Array, progress: Array) -> Array:
        balanced = super().shares(present[1:], progress)
        hard = balanced[0] / 2 * present[0]
        return jnp.hstack([hard, balanced[0] - hard, balanced[1:]])


@dataclass(frozen=True)
class BaseASSMedian(BaseASS):
    """BaseASS with the lower median of the error over the patch's brain voxels in place of the centre's.

    The median around every voxel would cost too much, so centres are proposed under an upper bound of it, and the
    rest of the rejection is done on the patches proposed. The law is exact.
    """

    _BOUNDS: ClassVar[tuple[float, ...]] = (1 / 4, 1 / 16, 1 / 64, 1 / 256)
    _MAX_ROUNDS: ClassVar[int] = 1000

    def notes(self, volume: Volume) -> Array:
        """Each voxel's own acceptance. 0, which is also what overhang reads as, means not brain."""
        return jnp.where(volume.brain, jnp.clip(volume.error + self.epsilon, MIN_ACCEPTANCE, 1), 0).astype(jnp.float16)

    def acceptance(self, volume: Volume) -> Array:
        own, bound = self.notes(volume), jnp.ones(volume.error.shape)
        for error in self._BOUNDS:
            level = jnp.float16(min(error + self.epsilon, 1))
            bound = jnp.where(patch_sums(_votes(own, level), self.patch) > 0, bound, level)
        return bound

    def draw(self, resident: Resident, slots: int, key: PRNGKeyArray, clock: Clock) -> Draws:
        def attempt(carry: tuple[Array, Array, Draws]) -> tuple[Array, Array, Draws]:
            rounds, filled, kept = carry
            proposing, accepting = jax.random.split(jax.random.fold_in(key, rounds))
            draws = Sampler.draw(self, resident, slots, proposing, clock)

            def bounds(shelf: Any, row: Array) -> Array:
                return shelf.survey.acceptance[row, *draws.centre.T]

            level = jax.random.uniform(accepting, (self.batch,)) * resident.look_up(draws.slot, bounds)
            votes = _votes(
                resident.cut(lambda shelf: shelf.survey.notes, draws, self.patch), level[:, None, None, None]
            )
            accepted = (parallel.total(votes.sum((1, 2, 3))) > 0) | (rounds >= self._MAX_ROUNDS)
            place = jnp.where(accepted, filled + accepted.cumsum() - 1, self.batch)
            kept = jax.tree.map(lambda old, new: old.at[place].set(new, mode="drop"), kept, draws)
            return rounds + 1, filled + accepted.sum(), kept

        nothing = Draws(jnp.zeros(self.batch, jnp.int32), jnp.zeros((self.batch, 3), jnp.int32))
        return lax.while_loop(lambda carry: carry[1] < self.batch, attempt, (jnp.int32(0), jnp.int32(0), nothing))[2]


def _votes(acceptance: Array, level: Array) -> Array:
    """+1 for a brain voxel above `level` and −1 for any other: the lower median is above it if the sum is positive."""
    return jnp.where(acceptance > level, 1.0, jnp.where(acceptance > 0, -1.0, 0.0))


@dataclass(frozen=True)
class CASED(Sampler):
    """A curriculum from lesion patches to uniform ones, with some drawn from false positives (Jesson et al.).

    With p = decay^(−progress/slowness) and h = false_positive_share × (1 − progress), the law is
    p·Lesion + (1 − p)·(h·FalsePositive + (1 − h)·Brain).
    """

    decay: float = 600.0
    slowness: float = 1.0
    false_positive_share: float = 0.5
    class_mix: tuple[float, ...] | None = None
    """The share of each lesion class among lesion patches; by default any lesion voxel is as likely."""

    adaptive: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.decay >= 1 and self.slowness > 0, "decay must be at least 1 and slowness above 0")
        require(0 <= self.false_positive_share <= 1, "false_positive_share must be between 0 and 1")
        require(self.class_mix is None or min(self.class_mix, default=0) > 0, "class_mix must hold shares above 0")

    def lesion_probability(self, progress: Any) -> Any:
        return self.decay ** (-progress / self.slowness)

    def schedule(self, progress: float) -> dict[str, float]:
        return {"p": self.lesion_probability(progress)}

    def sets(self, volume: Volume) -> Sequence[Array]:
        lesions = volume.by_class[1:] if self.class_mix else [volume.lesion]
        require(
            len(lesions) == len(self.class_mix or lesions),
            f"sampler.class_mix is {self.class_mix}, but the data has {len(lesions)} lesion classes",
        )
        return [volume.brain, volume.false_positive, *lesions]

    def shares(self, present: Array, progress: Array) -> Array:
        p = self.lesion_probability(progress)
        h = self.false_positive_share * (1 - progress) * present[1]
        mix = jnp.array(self.class_mix or (1.0,)) * present[2:]
        return jnp.hstack([(1 - p) * (1 - h), (1 - p) * h, p * mix / jnp.where(mix.any(), mix.sum(), 1)])
