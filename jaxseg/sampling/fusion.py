"""Ending one of XLA's fused loops on a CPU."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

T = TypeVar("T")


@jax.jit
def settle(values: T) -> T:
    """Have a CPU compute these now. XLA would compute them again in every loop that reads them, and not vectorise it.

    Its CPU backend fuses across `optimization_barrier`, but not across a loop, though that takes no turns.
    """

    def through_a_loop(values: T) -> T:
        return lax.fori_loop(0, lax.optimization_barrier(0), lambda _, each: jax.tree.map(jnp.zeros_like, each), values)

    return lax.platform_dependent(values, cpu=through_a_loop, default=lambda values: values)
