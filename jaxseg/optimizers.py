"""Optimisers' settings. The rate is a function of progress, since a timed run does not know its length at first."""

from dataclasses import dataclass

import optax
from jaxtyping import Array

from jaxseg.errors import require


@dataclass(frozen=True)
class Optimizer:
    rate: float
    clip_norm: float | None = None
    """The largest global norm of the gradient, penalty included."""

    def __post_init__(self) -> None:
        require(self.rate > 0, "the optimizer's rate must be above 0")
        require(self.clip_norm is None or self.clip_norm > 0, "clip_norm must be above 0, or none")

    def direction(self) -> optax.GradientTransformation:
        """Turns gradients into the step that the rate then scales."""
        raise NotImplementedError

    def rate_at(self, progress: Array) -> Array:
        return self.rate * (1 - progress)

    def build(self) -> optax.GradientTransformation:
        clip = optax.clip_by_global_norm(self.clip_norm) if self.clip_norm else optax.identity()
        # As one vector, the update is a few kernels rather than a few for every layer.
        return optax.flatten(optax.chain(clip, self.direction()))


@dataclass(frozen=True)
class Adam(Optimizer):
    rate: float = 5e-4
    clip_norm: float | None = 1.0
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8

    def direction(self) -> optax.GradientTransformation:
        require(0 <= min(self.betas) <= max(self.betas) < 1, "optimizer.betas must be at least 0 and below 1")
        return optax.scale_by_adam(*self.betas, self.epsilon)


@dataclass(frozen=True)
class RMSprop(Optimizer):
    rate: float = 1e-4
    decay: float = 0.9
    epsilon: float = 1e-8

    def direction(self) -> optax.GradientTransformation:
        require(0 <= self.decay < 1, "optimizer.decay must be at least 0 and below 1")
        return optax.scale_by_rms(self.decay, self.epsilon, eps_in_sqrt=False)
