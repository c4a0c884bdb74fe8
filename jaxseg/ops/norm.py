"""The two halves of a normalisation with ReLU. Their gradients keep the input as it is, not a float32 copy."""

from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

if TYPE_CHECKING:
    from jaxseg.ops.seam import Form


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def power_sums(form: "Form", x: Array) -> Float[Array, "2 batch channel"]:
    """Σx and Σx² over space."""
    return form.sums(x, x)


def _power_sums_backward(form: "Form", x: Array, cotangent: Array) -> tuple[Array]:
    first, second = map(form.along, cotangent)
    return ((first + 2 * second * x).astype(x.dtype),)


power_sums.defvjp(lambda form, x: (power_sums(form, x), x), _power_sums_backward)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def affine_relu(
    form: "Form", x: Array, scale: Float[Array, "*batch channel"], shift: Float[Array, "*batch channel"]
) -> Array:
    return jnp.maximum(x * form.along(scale) + form.along(shift), 0).astype(x.dtype)


def _affine_relu_backward(form: "Form", saved: Any, cotangent: Array) -> tuple[Array, Array, Array]:
    x, scale, shift = saved
    passed = jnp.where(x * form.along(scale) + form.along(shift) > 0, cotangent, 0)
    sums = form.sums(passed, x)
    of_shift, of_scale = sums if scale.ndim == 2 else sums.sum(1)
    return (passed * form.along(scale)).astype(x.dtype), of_scale, of_shift


affine_relu.defvjp(lambda form, *inputs: (affine_relu(form, *inputs), inputs), _affine_relu_backward)
