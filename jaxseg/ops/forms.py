"""The forms that call `lax`'s convolution."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxseg.ops.seam import ONES, TWOS, Factors, Features, Form, Kernel, Rectified, Stencil

Padding = Sequence[tuple[int, int]]

_PHASES_PAY = 16**3
"""On fewer coarse voxels than this, the phases' larger kernel and border cost more than they save."""
_JOINING_PAYS = 2**22
"""Up to this many features stay in a card's cache, and joining them costs less than launching more convolutions."""


def _same(kernel: Kernel, dilation: int = 1) -> Padding:
    return [(dilation * ((side - 1) // 2),) * 2 for side in kernel.shape[:3]]


def _lax_conv(x: Array, kernel: Kernel, padding: Padding, dilation: int = 1, strides: Factors = ONES) -> Array:
    return lax.conv_general_dilated(
        x,
        kernel.astype(x.dtype),
        strides,
        padding,
        rhs_dilation=(dilation,) * 3,
        dimension_numbers=("NXYZC", "XYZIO", "NXYZC"),
        # Otherwise accelerators round float32 operands to ten bits or fewer.
        precision=lax.Precision.HIGHEST if x.dtype == jnp.float32 else None,
    )


def _concatenated(
    form: Form, parts: Sequence[Features], kernel: Kernel, stencil: Stencil, bias: Array | None, plus: Array | None
) -> Array:
    first, *others = map(form.realise, parts)
    joined = jnp.concatenate([form.repeat(first, stencil.up), *others], -1)
    return form.conv(joined, kernel, replace(stencil, up=ONES), bias, plus)


@dataclass(frozen=True)
class Plain(Form):
    """Each operation as its definition states it: the reference for the other forms."""

    def linear(self, x: Array, kernel: Kernel, stencil: Stencil) -> Array:
        padding = _same(kernel, stencil.dilation)
        return _lax_conv(self.repeat(x, stencil.up), kernel, padding, stencil.dilation, stencil.down)

    def conv_joined(
        self, parts: Sequence[Features], kernel: Kernel, stencil: Stencil, bias: Array | None, plus: Array | None
    ) -> Array:
        return _concatenated(self, parts, kernel, stencil, bias, plus)

    def max_pool(self, x: Array, factors: Factors = TWOS) -> Array:
        return lax.reduce_window(x, -np.inf, lax.max, (1, *factors, 1), (1, *factors, 1), "VALID")

    def mean_pool(self, x: Array, factors: Factors = TWOS) -> Array:
        return lax.reduce_window(x, 0.0, lax.add, (1, *factors, 1), (1, *factors, 1), "VALID") / math.prod(factors)

    def repeat(self, x: Array, factors: Factors = TWOS) -> Array:
        return x.repeat(factors[0], 1).repeat(factors[1], 2).repeat(factors[2], 3)


@dataclass(frozen=True)
class Direct(Form):
    """`lax`'s convolution, with those exact savings that need no extra sweep over the features."""

    def conv(
        self, x: Features, kernel: Kernel, stencil: Stencil, bias: Array | None = None, plus: Array | None = None
    ) -> Array:
        x = self.realise(x)
        three_taps = all(side == 3 for side, factor in zip(kernel.shape[:3], stencil.up, strict=True) if factor > 1)
        if stencil.up == ONES:
            y = self._correlate(x, kernel, stencil, bias)
        elif kernel.shape[:3] == ONES:
            y = self.repeat(self._correlate(x, kernel, Stencil(), bias), stencil.up)
        elif three_taps and stencil.dilation == 1 and math.prod(x.shape[1:4]) >= _PHASES_PAY:
            y = _biased(self._by_phases(x, kernel, stencil.up), bias)
        else:
            y = self._correlate(self.repeat(x, stencil.up), kernel, replace(stencil, up=ONES), bias)
        return self.with_residual(y, plus)

    def conv_joined(
        self, parts: Sequence[Features], kernel: Kernel, stencil: Stencil, bias: Array | None, plus: Array | None
    ) -> Array:
        size = math.prod(parts[-1].shape[:4]) * kernel.shape[3]
        if len(parts) > 1 and size <= _JOINING_PAYS:
            return _concatenated(self, parts, kernel, stencil, bias, plus)
        return super().conv_joined(parts, kernel, stencil, bias, plus)

    def conv_relu(self, parts: Sequence[Features], kernel: Kernel, stencil: Stencil, bias: Array) -> Array:
        return jax.nn.relu(self.conv_joined(parts, kernel, stencil, bias, None))

    def defer(self, x: Rectified) -> Array:
        return self.realise(x)

    def sums(self, a: Array, b: Array) -> Float[Array, "2 batch channel"]:
        return _sums(a, b, None, 1)

    def batch_sums(self, a: Array, b: Array, weights: Array | None = None) -> Float[Array, "2 channel"]:
        return _sums(a, b, weights, 0)

    def _by_phases(self, x: Array, kernel: Kernel, factors: Factors) -> Array:
        """Three taps over repeated voxels are two on the coarse grid, for each phase. The outermost are surplus."""
        padding = _same(kernel)
        for axis in np.flatnonzero(np.array(factors) > 1):
            ahead, behind = ([ends if other == axis else (0, 0) for other in range(5)] for ends in ((1, 0), (0, 1)))
            kernel = jnp.pad(kernel, ahead) + jnp.pad(kernel, behind)
        # These four sums of neighbouring taps belong to the second phase and the first in turn.
        split = [size for axis, factor in enumerate(factors) for size in (kernel.shape[axis] // factor, factor)]
        phases = jnp.flip(kernel.reshape(*split, *kernel.shape[3:]), (1, 3, 5)).transpose(0, 2, 4, 6, 1, 3, 5, 7)
        y = self.to_space(_lax_conv(x, lax.collapse(phases, 4, 8), padding), factors)
        return y[:, *(slice(1, -1) if factor > 1 else slice(None) for factor in factors)]

    def _correlate(self, x: Array, kernel: Kernel, stencil: Stencil, bias: Array | None) -> Array:
        return _biased(_lax_conv(x, kernel, _same(kernel, stencil.dilation), stencil.dilation, stencil.down), bias)


def _biased(y: Array, bias: Array | None) -> Array:
    """Added in the features' own type, cuDNN takes it into the convolution, with any residual and ReLU after it."""
    return y if bias is None else y + jnp.broadcast_to(bias, y.shape).astype(y.dtype)


def _sums(a: Array, b: Array, weights: Array | None, first_axis: int) -> Array:
    """Σa and Σab as one reduction, of which XLA makes two kernels rather than three."""
    terms = [a.astype(jnp.float32), a.astype(jnp.float32) * b]
    if a is b:
        # But only plain sums fuse into whatever computes the features, so they take the first of the two rounds.
        run = math.gcd(math.prod(a.shape[1:4]), 1 << math.isqrt(a.size // a.shape[-1]).bit_length())
        terms = [term.reshape(len(a), -1, run, a.shape[-1]).sum(2) for term in terms]
    if weights is not None:
        terms = [jax.vmap(jnp.multiply)(term, weights) for term in terms]
    axes, zeros = range(first_axis, terms[0].ndim - 1), [np.float32(0)] * 2
    return jnp.stack(lax.reduce(terms, zeros, lambda p, q: [p[0] + q[0], p[1] + q[1]], axes))


@dataclass(frozen=True)
class Folded(Direct):
    """Narrow layers treat neighbours as extra channels, to fill a matrix unit.

    With channels last, folding z into them moves nothing in memory.
    """

    lanes: int = 32

    def _correlate(self, x: Array, kernel: Kernel, stencil: Stencil, bias: Array | None) -> Array:
        taps, inputs, outputs = kernel.shape[2:]
        if stencil.down[2] > 1:
            x, kernel = x.reshape(*x.shape[:3], -1, taps * inputs), lax.collapse(kernel, 2, 4)[:, :, None]
            return super()._correlate(x, kernel, replace(stencil, down=(*stencil.down[:2], 1)), bias)
        fold = int(np.gcd(x.shape[3], 1 << max(self.lanes // max(inputs, outputs), 1).bit_length() - 1))
        if fold == 1 or stencil.dilation != 1 or taps not in (1, 3):
            return super()._correlate(x, kernel, stencil, bias)
        block, source, target, tap = np.ogrid[:taps, :fold, :fold, :taps]
        band = (block - taps // 2) * fold + source - target == tap - taps // 2
        # A matrix product would be three kernels more. The axes are x, y, block, source, in, target, tap, out.
        wide = jnp.where(band[:, :, None, :, :, None], kernel.swapaxes(2, 3)[:, :, None, None, :, None], 0).sum(6)
        wide = wide.reshape(*kernel.shape[:3], fold * inputs, fold * outputs)
        bias = None if bias is None else jnp.tile(bias, fold)
        y = super()._correlate(x.reshape(*x.shape[:3], -1, fold * inputs), wide, stencil, bias)
        return y.reshape(*y.shape[:3], -1, outputs)
