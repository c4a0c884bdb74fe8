"""Optimisers' settings. The rate is a function of progress, since a timed run does not know its length at first."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxseg.errors import require

# With fewer bits, rounding gives XᵀX negative eigenvalues, on which Muon's iteration diverges.
_product = partial(jnp.matmul, precision="highest")
_TILE_ROWS = 27 * 16
"""A 3³ kernel with a multiple of 16 inputs fills its tiles."""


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
        # As one vector, the update is a few kernels rather than a few for every layer.
        return optax.flatten(optax.chain(self._clip(), self.direction()))

    def _clip(self) -> optax.GradientTransformation:
        return optax.clip_by_global_norm(self.clip_norm) if self.clip_norm else optax.identity()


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
class AdamW(Adam):
    """With decoupled weight decay, and a rate that warms up and then falls along a cosine."""

    rate: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.99)
    weight_decay: float = 0.05
    warmup: float = 0.03
    """The share of the run over which the rate rises."""

    def direction(self) -> optax.GradientTransformation:
        return optax.chain(super().direction(), self._decay())

    def _decay(self) -> optax.GradientTransformation:
        require(self.weight_decay >= 0, "optimizer.weight_decay cannot be negative")
        require(0 <= self.warmup < 1, "optimizer.warmup must be at least 0 and below 1")
        return optax.add_decayed_weights(self.weight_decay)

    def rate_at(self, progress: Array) -> Array:
        rise = jnp.clip(progress / self.warmup, 0.01, 1) if self.warmup else 1
        return self.rate * rise * (1 + jnp.cos(jnp.pi * progress)) / 2


@dataclass(frozen=True)
class Muon(AdamW):
    """Orthogonalised momentum (Jordan et al.) for the wide kernels, in steps of AdamW's size; AdamW for the rest."""

    def build(self) -> optax.GradientTransformation:
        def kinds(params: Any) -> Any:
            return jax.tree.map(lambda leaf: "wide" if leaf.ndim == 5 and max(leaf.shape[:3]) > 1 else "rest", params)

        # The nesting of the chains names the arrays of stored runs.
        muon = optax.chain(optax.chain(_nesterov(self.betas[0]), optax.stateless(_orthogonalise)))
        adam = optax.flatten(optax.chain(Adam.direction(self)))
        parts = optax.partition({"wide": muon, "rest": adam}, kinds)
        return optax.chain(optax.flatten(self._clip()), parts, optax.flatten(self._decay()))


def _nesterov(beta: float) -> optax.GradientTransformation:
    """The momentum of Optax's Muon, whose orthogonalisation is a loop for each kernel."""

    def start(params: Any) -> Any:
        return {"count": jnp.int32(0), "mu": optax.tree.zeros_like(params)}

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        count, mu = state["count"] + 1, optax.tree.update_moment(updates, state["mu"], beta, 1)
        past, present = beta / (1 - beta ** (count + 1)), (1 - beta) / (1 - beta**count)
        return jax.tree.map(lambda old, new: past * old + present * new, mu, updates), {"count": count, "mu": mu}

    return optax.GradientTransformation(start, update)


def _orthogonalise(momenta: Any, params: Any = None) -> Any:
    """Each kernel, as a matrix X with a column for each output, with its singular values made about equal.

    The matrices are cut into tiles of one size, so that each product is one batch for them all.
    """
    kernels, structure = jax.tree.flatten(momenta)
    if not kernels:
        return momenta
    columns = np.array([kernel.shape[-1] for kernel in kernels])
    rows = np.array([kernel.size for kernel in kernels]) // columns
    owner = np.repeat(np.arange(len(kernels)), -(-rows // _TILE_ROWS))

    def tile(kernels: list[Array]) -> Float[Array, "tile row output"]:
        padded = [
            jnp.pad(kernel.reshape(m, n), [(0, -m % _TILE_ROWS), (0, columns.max() - n)])
            for kernel, m, n in zip(kernels, rows, columns, strict=True)
        ]
        return jnp.concatenate(padded).reshape(len(owner), _TILE_ROWS, -1)

    tiles, untile = jax.vjp(tile, kernels)
    owned = np.eye(len(kernels), dtype=np.float32)[owner]
    grams = jnp.einsum("tk,tab->kab", owned, _product(tiles.mT, tiles), precision="highest")
    as_large_as_adamw = 0.2 * np.sqrt(np.maximum(rows, columns))
    factors = _newton_schulz(grams) * as_large_as_adamw[:, None, None]
    return jax.tree.unflatten(structure, *untile(_product(tiles, factors[owner])))


def _newton_schulz(gram: Float[Array, "kernel output output"]) -> Float[Array, "kernel output output"]:
    """Given XᵀX, the Q for which XQ is what five rounds of X ← X(a + bXᵀX + c(XᵀX)²) make of X / ‖X‖."""
    identity = np.eye(gram.shape[-1], dtype=np.float32)
    norm = jnp.sqrt(jnp.trace(gram, axis1=1, axis2=2))[:, None, None] + 1e-8
    gram, factor = gram / norm**2, jnp.asarray(identity)
    for turn in range(5):
        polynomial = 3.4445 * identity - 4.775 * gram + 2.0315 * _product(gram, gram)
        gram = _product(_product(gram, polynomial), polynomial)
        factor = _product(polynomial, factor) if turn else polynomial
    return factor / norm


@dataclass(frozen=True)
class RMSprop(Optimizer):
    rate: float = 1e-4
    decay: float = 0.9
    epsilon: float = 1e-8

    def direction(self) -> optax.GradientTransformation:
        require(0 <= self.decay < 1, "optimizer.decay must be at least 0 and below 1")
        return optax.scale_by_rms(self.decay, self.epsilon, eps_in_sqrt=False)
