"""Reductions over a leading axis of classes. A few are written out class by class, so that they vectorise on a CPU."""

from collections.abc import Sequence
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

Scores = Float[Array, "class *voxel"]

FEW = 32
"""Writing out more rows than this would take too long to compile."""


def membership(groups: Sequence[Sequence[int]], count: int) -> np.ndarray:
    """Whether each group, by row, holds each of `count` indices."""
    return np.array([np.isin(range(count), group) for group in groups])


def group_sums(rows: Scores, groups: Sequence[Sequence[int]]) -> Float[Array, "group *voxel"]:
    if max(len(rows), len(groups)) > FEW:
        return jnp.tensordot(membership(groups, len(rows)).astype(rows.dtype), rows, 1, precision="highest")
    each, zero = jnp.unstack(rows), jnp.zeros(rows.shape[1:], rows.dtype)
    return jnp.stack([sum((each[k] for k in group), zero) for group in groups])


def likeliest(scores: Scores) -> UInt8[Array, "*voxel"]:
    """The first class with the highest score."""
    if len(scores) > FEW:
        return jnp.argmax(scores, 0).astype(jnp.uint8)
    best, index = scores[0], jnp.zeros(scores.shape[1:], jnp.uint8)
    for k in range(1, len(scores)):
        best, index = jnp.maximum(best, scores[k]), jnp.where(scores[k] > best, k, index)
    return index


def _total(rows: Array) -> Array:
    return rows.sum(0) if len(rows) > FEW else reduce(jnp.add, jnp.unstack(rows))


def _shifted(logits: Scores) -> Array:
    return logits - (logits.max(0) if len(logits) > FEW else reduce(jnp.maximum, jnp.unstack(logits)))


def softmax(logits: Scores) -> Scores:
    odds = jnp.exp(_shifted(logits.astype(jnp.float32)))
    return odds / _total(odds)


@jax.custom_vjp
def log_softmax(logits: Scores) -> Scores:
    if len(logits) > FEW:
        return jax.nn.log_softmax(logits, 0)
    # Row by row, the largest is used only once for a voxel, and so is not stored.
    rows = jnp.unstack(logits)
    largest = reduce(jnp.maximum, rows)
    return logits - (largest + jnp.log(reduce(jnp.add, (jnp.exp(row - largest) for row in rows))))


log_softmax.defvjp(
    lambda logits: (log_softmax(logits),) * 2,
    lambda log_p, cotangent: (cotangent - jnp.exp(log_p) * _total(cotangent),),
)
