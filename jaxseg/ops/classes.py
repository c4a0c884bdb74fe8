"""Reductions over a short leading axis of classes, written out class by class so that they vectorise on a CPU."""

from functools import reduce

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

Scores = Float[Array, "class *voxel"]


def likeliest(scores: Scores) -> UInt8[Array, "*voxel"]:
    """The first class with the highest score."""
    best, index = scores[0], jnp.zeros(scores.shape[1:], jnp.uint8)
    for k in range(1, len(scores)):
        best, index = jnp.maximum(best, scores[k]), jnp.where(scores[k] > best, k, index)
    return index


def _total(rows: Array) -> Array:
    return reduce(jnp.add, jnp.unstack(rows))


def _shifted(logits: Scores) -> Array:
    return logits - reduce(jnp.maximum, jnp.unstack(logits))


def softmax(logits: Scores) -> Scores:
    odds = jnp.exp(_shifted(logits.astype(jnp.float32)))
    return odds / _total(odds)


@jax.custom_vjp
def log_softmax(logits: Scores) -> Scores:
    shifted = _shifted(logits)
    return shifted - jnp.log(_total(jnp.exp(shifted)))


log_softmax.defvjp(
    lambda logits: (log_softmax(logits),) * 2,
    lambda log_p, cotangent: (cotangent - jnp.exp(log_p) * _total(cotangent),),
)
