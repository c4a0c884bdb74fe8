"""Dynamic loss scaling (Micikevicius et al.), without which float16 would round small gradients to zero.

Its state is one number: the loss is multiplied by 2 to the power of its whole part.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

FIRST = 16.0
_MOST = 24
_DOUBLING_STEPS = 1024


def factor(power: Float[Array, ""]) -> Float[Array, ""]:
    return jnp.ldexp(1.0, power.astype(jnp.int32))


def judge(power: Float[Array, ""], gradient_norm: Float[Array, ""]) -> tuple[Bool[Array, ""], Float[Array, ""]]:
    """Whether to take this step, and the next power.

    Gradients that overflow unscaled have diverged. They are taken, so that the run stops and says so.
    """
    taken = jnp.isfinite(gradient_norm) | (power < 1)
    return taken, jnp.where(taken, jnp.minimum(power + 1 / _DOUBLING_STEPS, _MOST), jnp.floor(power) - 1)
