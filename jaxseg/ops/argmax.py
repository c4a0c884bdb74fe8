"""An argmax over a short leading axis that vectorises, which `jnp.argmax` does not on a CPU."""

import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8


def likeliest(scores: Float[Array, "class *voxel"]) -> UInt8[Array, "*voxel"]:
    """The first class with the highest score."""
    best, index = scores[0], jnp.zeros(scores.shape[1:], jnp.uint8)
    for k in range(1, len(scores)):
        best, index = jnp.maximum(best, scores[k]), jnp.where(scores[k] > best, k, index)
    return index
