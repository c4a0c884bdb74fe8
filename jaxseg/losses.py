"""Losses as pure functions of `(logits, labels, mask, context)`.

Sums run over batch and space together, in float32, and count only voxels inside the mask. An empty mask gives 0.
Below, p is the softmax and y the one-hot label.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Integer

from jaxseg.models.heads import Regions, members
from jaxseg.ops import log_softmax
from jaxseg.ops.classes import group_sums

Logits = Float[Array, "*voxel class"]
Labels = Integer[Array, "*voxel"]
Mask = Bool[Array, "*voxel"]
Scalar = Float[Array, ""]

SMOOTHING = 1e-7


@dataclass(frozen=True)
class Context:
    """What a loss may need beyond the batch."""

    class_shares: tuple[float, ...] = ()
    """Each class's share of the training set's brain voxels."""
    regions: Regions = ()
    """The classes of each scored region, or of each region output if the network has those."""
    total: Callable[[Any], Any] = lambda sums: sums
    """Adds sums across the devices that share the batch. Every sum over voxels must go through it."""
    region_logits: Float[Array, "*voxel region"] | None = None
    """A network's region outputs. A loss's `logits` are by class even then, so that any loss can be used."""


Loss = Callable[[Logits, Labels, Mask, Context], Scalar]
ALONE = Context()


def _by_class(logits: Logits, labels: Labels, mask: Mask) -> tuple[Array, Array]:
    """log p and masked y with the classes first, which vectorises where a short last axis does not."""
    classes = jnp.arange(logits.shape[-1]).reshape(-1, *[1] * labels.ndim)
    return log_softmax(jnp.moveaxis(logits, -1, 0).astype(jnp.float32)), (labels == classes) & mask


def _sums(context: Context, *terms: Array) -> tuple[Array, ...]:
    return context.total(tuple(jnp.asarray(term, jnp.float32).sum(range(1, term.ndim)) for term in terms))


def _ratio(numerator: Array, denominator: Array) -> Array:
    return numerator / jnp.where(denominator > 0, denominator, 1)


def _weighted_nll(logits: Logits, labels: Labels, mask: Mask, context: Context, weights: Any) -> Scalar:
    log_p, y = _by_class(logits, labels, mask)
    nll, count = _sums(context, jnp.where(y, -log_p, 0), y)
    return _ratio((weights * nll).sum(), (weights * count).sum())


def _overlaps(logits: Logits, labels: Labels, mask: Mask, context: Context, groups: Any = None) -> tuple[Array, ...]:
    """Σpy, Σp and Σy for each class, or for each group of classes."""
    log_p, y = _by_class(logits, labels, mask)
    p, y = jnp.where(mask, jnp.exp(log_p), 0), y.astype(jnp.float32)
    if groups is not None:
        p, y = (group_sums(rows, groups) for rows in (p, y))
    return _sums(context, p * y, p, y)


def _dice_gap(both: Array, predicted: Array, true: Array) -> Array:
    """1 − (2Σpy + δ)/(Σp + Σy + δ), arranged so that empty sums give exactly 0."""
    return (predicted + true - 2 * both) / (predicted + true + SMOOTHING)


def cross_entropy(logits: Logits, labels: Labels, mask: Mask, context: Context = ALONE) -> Scalar:
    """−Σ log p_label / Σ 1."""
    return _weighted_nll(logits, labels, mask, context, 1.0)


def weighted_cross_entropy(logits: Logits, labels: Labels, mask: Mask, context: Context) -> Scalar:
    """−Σ w_label log p_label / Σ w_label, with w = 1/`context.class_shares`, and 0 for a class that never occurs."""
    weights = np.array([1 / share if share else 0 for share in context.class_shares], np.float32)
    return _weighted_nll(logits, labels, mask, context, weights)


def dice(logits: Logits, labels: Labels, mask: Mask, context: Context = ALONE) -> Scalar:
    """1 − the mean soft Dice of all classes, background and absent ones included."""
    return _dice_gap(*_overlaps(logits, labels, mask, context)).mean()


def generalised_dice(logits: Logits, labels: Labels, mask: Mask, context: Context = ALONE) -> Scalar:
    """1 − 2 Σ_k g_k Σpy / Σ_k g_k Σ(p + y), with g = 1/(Σy)²; an absent class takes the largest g (Sudre et al.)."""
    both, predicted, true = _overlaps(logits, labels, mask, context)
    weights = jnp.where(true > 0, 1 / jnp.maximum(true, 1) ** 2, 0)
    weights = jnp.where(true > 0, weights, weights.max())
    return _ratio((weights * (predicted + true - 2 * both)).sum(), (weights * (predicted + true)).sum())


def lesion_dice(logits: Logits, labels: Labels, mask: Mask, context: Context = ALONE) -> Scalar:
    """1 − the soft Dice of lesion against background: the cascade's first loss."""
    return _dice_gap(*_overlaps(logits, labels, mask, context, [range(1, logits.shape[-1])]))[0]


def cross_entropy_and_region_dice(logits: Logits, labels: Labels, mask: Mask, context: Context) -> Scalar:
    """Cross-entropy + ½ Σ over `context.regions` of (1 − soft Dice): the cascade's second loss."""
    gaps = _dice_gap(*_overlaps(logits, labels, mask, context, context.regions))
    return cross_entropy(logits, labels, mask, context) + 0.5 * gaps.sum()


@jax.custom_jvp
def _sigmoid_and_softplus(z: Array) -> tuple[Array, Array]:
    """Written out, as JAX's `softplus` does not vectorise on every CPU."""
    odds = jnp.exp(-abs(z))
    return jnp.where(z > 0, 1, odds) / (1 + odds), jnp.log(1 + odds) + jnp.maximum(z, 0)


@_sigmoid_and_softplus.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    (p, softplus), (change,) = _sigmoid_and_softplus(*primals), tangents
    return (p, softplus), (p * (1 - p) * change, p * change)


def sigmoid_dice_and_cross_entropy(
    region_logits: Float[Array, "*voxel region"], labels: Labels, mask: Mask, context: Context
) -> Scalar:
    """The mean over `context.regions` of 1 − soft Dice + binary cross-entropy, with p the sigmoid."""

    @jax.checkpoint  # The gradient takes the exponential again, which is quicker than storing it.
    def sums(logits: Array) -> tuple[Array, ...]:
        z, y = logits.astype(jnp.float32), members(labels, context.regions)
        p, softplus = _sigmoid_and_softplus(z)
        terms = (p * y, p, y, softplus - y * z)
        return _sums(ALONE, *(jnp.where(mask, term, 0) for term in terms), mask[None])

    *overlaps, nll, count = context.total(sums(jnp.moveaxis(region_logits, -1, 0)))
    return (_dice_gap(*overlaps) + _ratio(nll, count)).mean()


def dice_and_cross_entropy(logits: Logits, labels: Labels, mask: Mask, context: Context = ALONE) -> Scalar:
    """nnU-Net's: the sigmoid form for region outputs, else cross-entropy + 1 − the lesion classes' mean soft Dice."""
    if context.region_logits is not None:
        return sigmoid_dice_and_cross_entropy(context.region_logits, labels, mask, context)
    gaps = _dice_gap(*_overlaps(logits, labels, mask, context))
    return cross_entropy(logits, labels, mask, context) + gaps[1:].mean()


SHIPPED: dict[str, Loss] = {
    loss.__name__: loss
    for loss in (
        cross_entropy,
        weighted_cross_entropy,
        dice,
        generalised_dice,
        lesion_dice,
        cross_entropy_and_region_dice,
        dice_and_cross_entropy,
    )
}


def kernel_penalty(params: Any, *, l1: float, l2: float) -> Scalar:
    """l1 Σ|W| + l2 ΣW² over the parameters named "kernel", outside the layer named "classifier"."""
    if not (l1 or l2):
        return jnp.float32(0)
    paths, leaves = zip(*jax.tree.leaves_with_path(params), strict=True)
    names = ([part.key for part in path] for path in paths)
    counted = np.repeat(
        [name[-1] == "kernel" and "classifier" not in name for name in names], list(map(np.size, leaves))
    )
    weights = ravel_pytree(leaves)[0]  # One sum, rather than one for every layer.
    return jnp.where(counted, l1 * jnp.abs(weights) + l2 * weights * weights, 0).sum()
