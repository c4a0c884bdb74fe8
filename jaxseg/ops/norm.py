"""The two halves of a normalisation with ReLU. Their gradients keep the input as it is, not a float32 copy."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxseg.ops.forms import Form


def _wide(x: Array) -> Array:
    return x.astype(jnp.float32)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def power_sums(form: Form, x: Array) -> Float[Array, "2 batch channel"]:
    """Σx and Σx² over space."""
    return jnp.stack(form.sums(lambda x: (_wide(x), _wide(x) ** 2), x))


def _power_sums_backward(form: Form, x: Array, cotangent: Array) -> tuple[Array]:
    first, second = (form.enter(table[:, None, None, None]) for table in cotangent)
    return ((first + 2 * second * x).astype(x.dtype),)


power_sums.defvjp(lambda form, x: (power_sums(form, x), x), _power_sums_backward)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def affine_relu(form: Form, x: Array, scale: Float[Array, " channel"], shift: Float[Array, " channel"]) -> Array:
    return jnp.maximum(x * form.along(scale) + form.along(shift), 0).astype(x.dtype)


def _affine_relu_backward(form: Form, saved: Any, cotangent: Array) -> tuple[Array, Array, Array]:
    x, scale, shift = saved

    def passed(x: Array, cotangent: Array) -> Array:
        return jnp.where(x * form.along(scale) + form.along(shift) > 0, _wide(cotangent), 0)

    of_scale, of_shift = form.sums(lambda x, g: (passed(x, g) * x, passed(x, g)), x, cotangent)
    return (passed(x, cotangent) * form.along(scale)).astype(x.dtype), of_scale.sum(0), of_shift.sum(0)


affine_relu.defvjp(lambda form, *inputs: (affine_relu(form, *inputs), inputs), _affine_relu_backward)
