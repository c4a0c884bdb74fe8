"""The forms that call `lax`'s convolution."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxseg.ops.seam import ONES, TWOS, Factors, Features, Form, Kernel, Stencil

Padding = Sequence[tuple[int, int]]

# Repeating a row and sliding three taps over it touches two coarse voxels: [coarse tap, output phase, fine tap].
_PHASE_TAPS = np.array([[[1, 1, 0], [1, 0, 0]], [[0, 0, 1], [0, 1, 1]]], np.float32)
_PHASES_PAY = 16**3
"""On fewer coarse voxels than this, the phases' larger kernel and border cost more than they save."""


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


@dataclass(frozen=True)
class Plain(Form):
    """Each operation as its definition states it: the reference for the other forms."""

    def linear(self, x: Array, kernel: Kernel, stencil: Stencil) -> Array:
        padding = _same(kernel, stencil.dilation)
        return _lax_conv(self.repeat(x, stencil.up), kernel, padding, stencil.dilation, stencil.down)

    def conv_joined(
        self, parts: Sequence[Features], kernel: Kernel, stencil: Stencil, bias: Array | None, plus: Array | None
    ) -> Array:
        first, *others = map(self.realise, parts)
        joined = jnp.concatenate([self.repeat(first, stencil.up), *others], -1)
        return self.conv(joined, kernel, replace(stencil, up=ONES), bias, plus)

    def max_pool(self, x: Array, factors: Factors = TWOS) -> Array:
        return lax.reduce_window(x, -np.inf, lax.max, (1, *factors, 1), (1, *factors, 1), "VALID")

    def mean_pool(self, x: Array, factors: Factors = TWOS) -> Array:
        return lax.reduce_window(x, 0.0, lax.add, (1, *factors, 1), (1, *factors, 1), "VALID") / math.prod(factors)

    def repeat(self, x: Array, factors: Factors = TWOS) -> Array:
        return x.repeat(factors[0], 1).repeat(factors[1], 2).repeat(factors[2], 3)


@dataclass(frozen=True)
class Direct(Form):
    """`lax`'s convolution, with the exact savings round it."""

    def linear(self, x: Array, kernel: Kernel, stencil: Stencil) -> Array:
        if stencil.down != ONES:
            x, kernel = self.to_channels(x, stencil.down), kernel.reshape(1, 1, 1, -1, kernel.shape[-1])
        elif stencil.up != ONES:
            if kernel.shape[:3] == ONES:
                return self.repeat(self.linear(x, kernel, Stencil()), stencil.up)
            three_taps = all(side == 3 for side, factor in zip(kernel.shape[:3], stencil.up, strict=True) if factor > 1)
            if three_taps and stencil.dilation == 1 and math.prod(x.shape[1:4]) >= _PHASES_PAY:
                return self._by_phases(x, kernel, stencil.up)
            x = self.repeat(x, stencil.up)
        return self._correlate(x, kernel, _same(kernel, stencil.dilation), stencil.dilation)

    def _by_phases(self, x: Array, kernel: Kernel, factors: Factors) -> Array:
        """Three taps over repeated voxels are two on the coarse grid, for each phase. The outermost are surplus."""
        sides = zip(kernel.shape[:3], factors, strict=True)
        taps = [_PHASE_TAPS if factor > 1 else np.eye(side, dtype=np.float32)[:, None] for side, factor in sides]
        phases = jnp.einsum("api,bqj,crk,ijkmo->abcmpqro", *taps, kernel, precision="highest")
        y = self._correlate(x, phases.reshape(*phases.shape[:4], -1), _same(kernel), 1)
        return self.to_space(y, factors)[:, *(slice(1, -1) if factor > 1 else slice(None) for factor in factors)]

    def _correlate(self, x: Array, kernel: Kernel, padding: Padding, dilation: int) -> Array:
        return _lax_conv(x, kernel, padding, dilation)


@dataclass(frozen=True)
class Folded(Direct):
    """Narrow layers treat neighbours along z as extra channels, to fill a matrix unit.

    The fold is a reshape that moves nothing in memory, so features in effect stay folded between layers.
    """

    lanes: int = 32

    def _correlate(self, x: Array, kernel: Kernel, padding: Padding, dilation: int) -> Array:
        taps, inputs, outputs = kernel.shape[2:]
        fold = int(np.gcd(x.shape[3], 1 << max(self.lanes // max(inputs, outputs), 1).bit_length() - 1))
        if fold == 1 or dilation != 1 or taps not in (1, 3):
            return _lax_conv(x, kernel, padding, dilation)
        block, source, target, tap = np.ogrid[:taps, :fold, :fold, :taps]
        band = ((block - taps // 2) * fold + source - target == tap - taps // 2).astype(np.float32)
        wide = jnp.einsum("bstk,xykio->xybsito", band, kernel, precision="highest")
        wide = wide.reshape(*kernel.shape[:3], fold * inputs, fold * outputs)
        y = _lax_conv(x.reshape(*x.shape[:3], -1, fold * inputs), wide, padding)
        return y.reshape(*y.shape[:3], -1, outputs)
