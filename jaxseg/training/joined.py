"""Many small arrays as one vector, so that arithmetic on them all is one kernel and a dispatch has few arguments."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Joined:
    vector: Array | np.ndarray
    structure: Any = field(metadata={"static": True})
    leaves: tuple[jax.ShapeDtypeStruct, ...] = field(metadata={"static": True})

    def tree(self) -> Any:
        ends = np.cumsum([math.prod(leaf.shape) for leaf in self.leaves])
        pieces = zip(_library(self.vector).split(self.vector, ends[:-1]), self.leaves, strict=True)
        return self.structure.unflatten(piece.reshape(leaf.shape).astype(leaf.dtype) for piece, leaf in pieces)


def _library(array: Any) -> Any:
    """Arrays on the host stay there."""
    return np if isinstance(array, np.ndarray) else jnp


def join(tree: Any) -> Joined:
    leaves, structure = jax.tree.flatten(tree)
    vector = _library(leaves[0]).concatenate([leaf.ravel() for leaf in leaves])
    return Joined(vector, structure, tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves))


def join_variables(variables: Any) -> Any:
    """Flax's variables with the weights as one vector, and the running statistics as another."""
    return variables and variables | {name: join(variables[name]) for name in {"params", "batch_stats"} & {*variables}}


def apart(tree: Any) -> Any:
    """With all that was joined in it as it was before. Call it in a compiled function, or on the host's arrays."""

    def is_joined(node: Any) -> bool:
        return isinstance(node, Joined)

    return jax.tree.map(lambda node: node.tree() if is_joined(node) else node, tree, is_leaf=is_joined)


def for_layers(tree: Any) -> Any:
    """`apart`, with biases and the like gathered in one kernel first. XLA would fetch many with a kernel each."""
    leaves, structure = jax.tree.flatten(apart(tree))
    short = [leaf for leaf in leaves if leaf.ndim < 2]
    gathered = iter(jax.lax.optimization_barrier(join(short)).tree() if short else ())
    return jax.tree.unflatten(structure, [next(gathered) if leaf.ndim < 2 else leaf for leaf in leaves])
