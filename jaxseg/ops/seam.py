"""The operations that networks are built from. A form implements them for one kind of device.

A form owns the layout of the features: a network calls `enter` once, works through the form's methods and
elementwise arithmetic, and calls `leave` once. Kernels are always `[x, y, z, in, out]` in float32.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxseg.ops.norm import affine_relu

Kernel = Float[Array, "x y z in out"]
Factors = tuple[int, int, int]
"""1 or 2 for each axis."""
ONES, TWOS = (1, 1, 1), (2, 2, 2)


class Rectified(NamedTuple):
    """`relu(x × scale + shift)`, left for the convolution that reads it to work out."""

    x: Array
    scale: Float[Array, "*batch channel"]
    shift: Float[Array, "*batch channel"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape


Features = Array | Rectified


def factors_between(coarse: Sequence[int], fine: Any) -> Factors:
    x, y, z = (2 if 2 * few == many else 1 for few, many in zip(coarse, fine, strict=True))
    return x, y, z


@dataclass(frozen=True)
class Stencil:
    """How a kernel meets its input. By default its sides are odd, and zeros round the input preserve the size."""

    dilation: int = 1
    down: Factors = ONES
    """The stride, of a kernel with these same sides."""
    up: Factors = ONES
    """How often each voxel is repeated first."""


@dataclass(frozen=True)
class Form:
    """A subclass supplies the layout and `linear`, or the whole of `conv`."""

    axes: ClassVar[str] = "nxyzc"

    @property
    def channel_axis(self) -> int:
        return self.axes.index("c")

    @property
    def space_axes(self) -> tuple[int, ...]:
        return tuple(self.axes.index(axis) for axis in "xyz")

    def enter(self, x: Float[Array, "batch x y z channel"]) -> Array:
        return jnp.moveaxis(x, -1, self.channel_axis)

    def leave(self, x: Array) -> Float[Array, "batch x y z channel"]:
        return jnp.moveaxis(x, self.channel_axis, -1)

    def along(self, values: Float[Array, "*batch channel"]) -> Array:
        """Shape a value for each channel, or for each example and channel, to broadcast against features."""
        return self.enter(values.reshape(-1, 1, 1, 1, values.shape[-1]))

    def realise(self, x: Features) -> Array:
        return affine_relu(self, *x) if isinstance(x, Rectified) else x

    def defer(self, x: Rectified) -> Features:
        """What convolutions are handed. A form that would store it anyway does so now, once for all its readers."""
        return x

    def linear(self, x: Array, kernel: Kernel, stencil: Stencil) -> Array:
        """The bare cross-correlation."""
        raise NotImplementedError

    def conv(
        self, x: Features, kernel: Kernel, stencil: Stencil, bias: Array | None = None, plus: Array | None = None
    ) -> Array:
        """With a bias for each channel, and added to the features `plus`, which are repeated if they are coarser."""
        y = self.linear(self.realise(x), kernel, stencil)
        return self.with_residual(y if bias is None else (y + self.along(bias)).astype(y.dtype), plus)

    def with_residual(self, y: Array, plus: Array | None) -> Array:
        if plus is None:
            return y
        space = slice(self.space_axes[0], self.space_axes[-1] + 1)
        return y + self.repeat(plus, factors_between(plus.shape[space], y.shape[space]))

    def conv_joined(
        self, parts: Sequence[Features], kernel: Kernel, stencil: Stencil, bias: Array | None, plus: Array | None
    ) -> Array:
        """`conv` of `parts` joined along the channels, which are never stored so. Only the first is repeated."""
        first, *others = jnp.split(kernel, np.cumsum([part.shape[self.channel_axis] for part in parts[:-1]]), axis=3)
        y = self.conv(parts[0], first, stencil, bias, plus)
        for part, share in zip(parts[1:], others, strict=True):
            y = self.conv(part, share, replace(stencil, up=ONES), plus=y)
        return y

    def conv_relu(self, parts: Sequence[Features], kernel: Kernel, stencil: Stencil, bias: Array) -> Features:
        """The ReLU of `conv_joined`."""
        return Rectified(self.conv_joined(parts, kernel, stencil, None, None), jnp.ones_like(bias), bias)

    def sums(self, a: Array, b: Array) -> Float[Array, "2 batch channel"]:
        """Σa and Σab over space, in float32."""
        terms = a.astype(jnp.float32), a.astype(jnp.float32) * b
        return jnp.stack([self.leave(term.sum(self.space_axes, keepdims=True))[:, 0, 0, 0] for term in terms])

    def batch_sums(
        self, a: Array, b: Array, weights: Float[Array, " batch"] | None = None
    ) -> Float[Array, "2 channel"]:
        """`sums`, added up over the batch."""
        sums = self.sums(a, b)
        return (sums if weights is None else sums * weights[:, None]).sum(1)

    def max_pool(self, x: Array, factors: Factors = TWOS) -> Array:
        """Voxels that tie share the gradient."""
        return _max_pool(self, factors, x)

    def mean_pool(self, x: Array, factors: Factors = TWOS) -> Array:
        return _mean_pool(self, factors, x)

    def repeat(self, x: Array, factors: Factors = TWOS) -> Array:
        return x if factors == ONES else _repeat(self, factors, x)

    def to_channels(self, x: Array, factors: Factors = TWOS) -> Array:
        """Each block as one voxel, with a group of channels for each place in the block."""
        y = x.reshape(self._split_shape(x, factors, factors)).transpose(self._block_order)
        return lax.collapse(y, self.channel_axis, self.channel_axis + 4)

    def to_space(self, x: Array, factors: Factors = TWOS) -> Array:
        """The inverse of `to_channels`."""
        axis = self.channel_axis
        y = x.reshape(*x.shape[:axis], *factors, -1, *x.shape[axis + 1 :]).transpose(np.argsort(self._block_order))
        for axis in self.space_axes:
            y = lax.collapse(y, axis, axis + 2)
        return y

    def _corners(self, x: Array, factors: Factors) -> list[Array]:
        """The voxels at each place in a block. Combining these fuses into one pass, where a reduction may not."""
        ahead = [slice(None)] * self.space_axes[0]
        return [x[*ahead, *map(slice, corner, [None] * 3, factors)] for corner in np.ndindex(factors)]

    def _sum_pool(self, x: Array, factors: Factors) -> Array:
        return reduce(jnp.add, (corner.astype(jnp.float32) for corner in self._corners(x, factors))).astype(x.dtype)

    def _split_shape(self, x: Array, divisors: Factors, block: Factors) -> list[int]:
        first = self.space_axes[0]
        split = [size for axis in range(3) for size in (x.shape[first + axis] // divisors[axis], block[axis])]
        return [*x.shape[:first], *split, *x.shape[first + 3 :]]

    @property
    def _block_order(self) -> list[int]:
        """The permutation that moves the place within each block from beside its axis to ahead of the channels."""
        split = self.axes.replace("xyz", "xiyjzk")
        return [split.index(name) for name in self.axes.replace("c", "ijkc")]


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _repeat(form: Form, factors: Factors, x: Array) -> Array:
    y = jnp.broadcast_to(x.reshape(form._split_shape(x, ONES, ONES)), form._split_shape(x, ONES, factors))
    for axis in form.space_axes:
        y = lax.collapse(y, axis, axis + 2)
    return y


_repeat.defvjp(
    lambda form, factors, x: (_repeat(form, factors, x), None),
    lambda form, factors, _, cotangent: (form._sum_pool(cotangent, factors),),
)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _mean_pool(form: Form, factors: Factors, x: Array) -> Array:
    return form._sum_pool(x, factors) / math.prod(factors)


_mean_pool.defvjp(
    lambda form, factors, x: (_mean_pool(form, factors, x), None),
    lambda form, factors, _, cotangent: (_repeat(form, factors, cotangent / math.prod(factors)),),
)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _max_pool(form: Form, factors: Factors, x: Array) -> Array:
    return reduce(jnp.maximum, form._corners(x, factors))


def _max_pool_forward(form: Form, factors: Factors, x: Array) -> tuple[Array, tuple[Array, ...]]:
    # XLA may carry bfloat16 values unrounded in some places and not others, and then none would equal the largest.
    x = lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(x.dtype).nmant)
    largest = _max_pool(form, factors, x)
    ties = sum((corner == largest).astype(x.dtype) for corner in form._corners(x, factors))
    largest, ties = lax.optimization_barrier((largest, ties))  # Both from one sweep.
    return largest, (x, largest, ties)


def _max_pool_backward(form: Form, factors: Factors, saved: tuple[Array, ...], cotangent: Array) -> tuple[Array]:
    x, largest, ties = saved
    return (jnp.where(x == _repeat(form, factors, largest), _repeat(form, factors, cotangent / ties), 0),)


_max_pool.defvjp(_max_pool_forward, _max_pool_backward)
