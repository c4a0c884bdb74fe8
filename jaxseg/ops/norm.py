"""The two halves of a normalisation with ReLU. Their gradients keep the input as it is, not a float32 copy."""

from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

if TYPE_CHECKING:
    from jaxseg.ops.seam import Form


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def power_sums(
    form: "Form", x: Array, weights: Float[Array, " batch"] | None = None
) -> Float[Array, "2 *batch channel"]:
    """Σx and Σx² over space and, given a constant weight for each example, over the batch."""
    return form.sums(x, x) if weights is None else form.batch_sums(x, x, weights)


def _power_sums_backward(form: "Form", saved: Any, cotangent: Array) -> tuple[Array, None]:
    x, weights = saved
    first, second = map(form.along, cotangent)
    gradient = first + 2 * second * x
    return (gradient if weights is None else gradient * form.along(weights[:, None])).astype(x.dtype), None


power_sums.defvjp(lambda form, *inputs: (power_sums(form, *inputs), inputs), _power_sums_backward)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def affine_relu(
    form: "Form", x: Array, scale: Float[Array, "*batch channel"], shift: Float[Array, "*batch channel"]
) -> Array:
    return jnp.maximum(x * form.along(scale) + form.along(shift), 0).astype(x.dtype)


def _affine_relu_backward(form: "Form", saved: Any, cotangent: Array) -> tuple[Array, Array, Array]:
    x, scale, shift = saved

    def passed(shift: Array) -> Array:
        return jnp.where(x * form.along(scale) + form.along(shift) > 0, cotangent, 0)

    of_shift, of_scale = (form.sums if scale.ndim == 2 else form.batch_sums)(passed(shift), x)
    # Seeing the same expression twice, XLA would store it: a sweep more than working it out again.
    scale, shift = lax.optimization_barrier((scale, shift))
    return (passed(shift) * form.along(scale)).astype(x.dtype), of_scale, of_shift


affine_relu.defvjp(lambda form, *inputs: (affine_relu(form, *inputs), inputs), _affine_relu_backward)
