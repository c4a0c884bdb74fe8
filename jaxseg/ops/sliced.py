"""The CPU's convolution: matrix products over runs of voxels short enough to stay in cache.

Features are channels first, so each channel is one long row of voxels and a tap is an offset into it. For a run,
the taps along x and y are gathered into the contraction; the taps along z go into the product's rows, which are
then shifted and added. Narrow layers do a run in two planes at once, from four gathered planes rather than six.
The backward pass gathers the cotangent once and uses it for both gradients.

Three habits of XLA's CPU backend shape the code. It widens a whole bfloat16 buffer to float32 to slice or update
it, so buffers hold bit patterns. It does not vectorise `pad`, so borders come from updating zeros in place. And it
stores a reduction's operand in full, so large sums go run by run too.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxseg.errors import require
from jaxseg.ops.forms import Padding, _same
from jaxseg.ops.seam import ONES, Form, Kernel, Stencil

RUN = 8192
"""Voxels in one matrix product. Wide layers take a quarter of that, for their gathered taps to stay in cache."""
_NARROW = 8
_WIDE = 32


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")


def _rounded_bits(x: Array, dtype: Any) -> Array:
    """Rounds ties away from zero, which takes a third of the instructions of a conversion."""
    return ((_bits(x) + 0x8000) >> 16).astype(jnp.uint16) if dtype == jnp.bfloat16 else _bits(x)


def _write(x: Array, update: Array, start: Sequence[Any]) -> Array:
    return lax.dynamic_update_slice(x, update, start, allow_negative_indices=False)


def _blank(shape: Sequence[int], zero: Array) -> Array:
    # The barrier stops XLA from turning the updates that follow into a pad.
    return lax.optimization_barrier(jnp.broadcast_to(zero, shape))


def _own_zero(weight: Array, dtype: Any) -> Array:
    """A zero that XLA cannot know for one, or it would keep one blank of each shape alive and copy it for each use."""
    return jnp.isnan(weight).astype(f"uint{8 * dtype.itemsize}")


def _input_bits(x: Array) -> Array:
    # Without the barrier, XLA's constant folder scrambles a transposed bfloat16 constant.
    return _bits(lax.optimization_barrier(x))


@dataclass(frozen=True)
class _Runs:
    """How a batch of volumes is cut into runs of whole z rows, and how a kernel's taps are read for them."""

    shape: tuple[int, ...]
    """Batch, x, y, z."""
    taps: tuple[tuple[int, ...], ...]
    """Offsets along x, y and z, ascending."""
    dtype: Any
    fold: int
    """The planes that a run is done in at once."""
    most: int
    """Voxels in a run."""

    @property
    def length(self) -> int:
        n, x, y, z = self.shape
        if self.fold > 1:
            return z * max(
                rows for rows in range(1, y + 1) if y % rows == 0 and self.fold * rows * z <= max(self.most, 2 * z)
            )
        return z * math.ceil(n * x * y / math.ceil(n * x * y * z / self.most))

    @property
    def count(self) -> int:
        return math.ceil(math.prod(self.shape) / (self.fold * self.length))

    @property
    def span(self) -> int:
        """The voxels that the runs cover, of which the last few may be beyond the batch."""
        return self.count * self.fold * self.length

    @property
    def _stride(self) -> int:
        """From a voxel of a run to its partner in the next plane; without folding, from one run to the next."""
        return math.prod(self.shape[2:]) if self.fold > 1 else self.length

    @property
    def _x_taps(self) -> tuple[int, ...]:
        return (*self.taps[0], *(self.taps[0][-1] + extra for extra in range(1, self.fold)))

    def _place(self, index: Array) -> tuple[Array, Array]:
        """Which group of planes a run is in, and where in the first of them it starts."""
        within = self._stride // self.length
        return lax.div(index, within), lax.rem(index, within) * self.length

    def _start(self, index: Array) -> Array:
        group, offset = self._place(index)
        return group * (self.fold * self._stride) + offset

    @property
    def margin(self) -> int:
        """Whole planes ahead of the first voxel and after the last run, for the taps that reach outside."""
        (_, _, y, z), reach = self.shape, [max(map(abs, taps)) for taps in self.taps]
        return reach[0] + (reach[1] * z + reach[2]) // (y * z) + 1

    def reversed(self) -> "_Runs":
        return replace(self, taps=tuple(tuple(-tap for tap in taps[::-1]) for taps in self.taps))

    def store(self, parts: Sequence[Array], zero: Array) -> Array:
        """One row of bit patterns a channel, with room for every tap of every run."""
        _, _, y, z = self.shape
        planes = [lax.collapse(_input_bits(part), 1, 3) for part in parts]
        count = math.ceil(self.span / (y * z)) + 2 * self.margin
        buffer = _blank((sum(map(len, parts)), count, y, z), zero)
        # Written as planes, since whatever computes a part is fused in here and would not vectorise over flat rows.
        for index, part in enumerate(planes):
            buffer = _write(buffer, part, (sum(map(len, parts[:index])), self.margin, 0, 0))
        return lax.collapse(buffer, 1)

    def blank_rows(self, channels: int, zero: Array) -> Array:
        return jnp.broadcast_to(zero, (channels, self.span // (self.fold * self._stride), self.fold, self._stride))

    def unstore(self, rows: Array) -> Array:
        rows = lax.collapse(rows, 1)
        return lax.bitcast_convert_type(rows[:, : math.prod(self.shape)], self.dtype).reshape(-1, *self.shape)

    def edges(self) -> Array:
        """For each voxel, a bit for each x tap and each y tap that falls outside its volume."""
        (_, x, y, z), along_x, along_y = self.shape, self._x_taps, self.taps[1]

        def outside(side: int, taps: tuple[int, ...]) -> Any:
            return sum(~np.isin(np.arange(side) + tap, range(side)) << bit for bit, tap in enumerate(taps))

        plane = (outside(x, along_x)[:, None] | outside(y, along_y) << len(along_x)).astype(np.uint16)
        rows = np.resize(plane, self.span // z)
        return lax.optimization_barrier(jnp.asarray(rows)).repeat(z)

    def _take(self, buffer: Array, index: Array, offsets: np.ndarray, inside: Any) -> Array:
        starts = self.margin * math.prod(self.shape[2:]) + self._start(index) + offsets
        taken = jax.vmap(lambda start: self._read(buffer, start))(starts)
        return lax.bitcast_convert_type(jnp.where(inside[:, None], taken, 0), self.dtype).reshape(-1, self.length)

    def _read(self, rows: Array, start: Array) -> Array:
        return lax.dynamic_slice_in_dim(rows, start, self.length, rows.ndim - 1, allow_negative_indices=False)

    def gather_xy(self, buffer: Array, edges: Array, index: Array) -> Array:
        """`[x tap × y tap × channel, voxel]`."""
        (_, _, y, z), along_x, along_y = self.shape, self._x_taps, self.taps[1]
        bits = np.array([1 << i | 1 << len(along_x) + j for i, j in np.ndindex(len(along_x), len(along_y))], np.uint16)
        inside = self._read(edges, self._start(index)) & bits[:, None] == 0
        return self._take(buffer, index, np.add.outer(np.array(along_x) * y * z, np.array(along_y) * z).ravel(), inside)

    def gather_z(self, buffer: Array, index: Array) -> Array:
        """`[z tap × plane × channel, voxel]`."""
        offsets = np.add.outer(self.taps[2], np.arange(self.fold) * self._stride).ravel()
        return self._take(buffer, index, offsets, np.repeat([self._inside_z(t) for t in self.taps[2]], self.fold, 0))

    def _inside_z(self, tap: int) -> np.ndarray:
        at = np.arange(self.length) % self.shape[3] + tap
        return (at >= 0) & (at < self.shape[3])

    def matrix(self, kernel: Kernel) -> Array:
        """`[z tap × out × plane, x tap × y tap × in]`; z descends, so that `convolve` never reads past either end."""
        shifts = ([(plane, self.fold - 1 - plane)] + [(0, 0)] * 4 for plane in range(self.fold))
        banded = jnp.stack([jnp.pad(kernel[:, :, ::-1], shift) for shift in shifts]).transpose(3, 5, 0, 1, 2, 4)
        return lax.collapse(lax.collapse(banded, 3), 0, 3).astype(self.dtype)

    def convolve(self, matrix: Array, columns: Array, rows: Array, index: Array) -> Array:
        """Multiply, shift each z tap's share of the product into place, and write their sum into `rows`."""
        product = jnp.matmul(matrix, columns, preferred_element_type=jnp.float32).ravel()
        size, total = len(rows) * self.fold * self.length, jnp.float32(0)
        for place, tap in enumerate(self.taps[2][::-1]):
            if abs(tap) < self.shape[3]:
                share = product[place * size + tap :][:size].reshape(-1, 1, self.fold, self.length)
                total += jnp.where(self._inside_z(tap), share, 0) if tap else share
        group, offset = self._place(index)
        return _write(rows, _rounded_bits(total, self.dtype), (0, group, 0, offset))


@partial(jax.jit, static_argnums=0)
def _forward(runs: _Runs, parts: Sequence[Array], kernel: Kernel) -> tuple[Array, Array]:
    zero = _own_zero(kernel[0, 0, 0, 0, 0], runs.dtype)
    buffer, matrix, edges = runs.store(parts, zero), runs.matrix(kernel), runs.edges()

    def convolve(index: Array, rows: Array) -> Array:
        return runs.convolve(matrix, runs.gather_xy(buffer, edges, index), rows, index)

    rows = runs.blank_rows(kernel.shape[-1], zero)
    return runs.unstore(lax.fori_loop(0, runs.count, convolve, rows)), buffer


@partial(jax.jit, static_argnums=0)
def _backward(runs: _Runs, buffer: Array, kernel: Kernel, cotangent: Array) -> tuple[Array, Kernel]:
    back = runs.reversed()
    edges, zero = back.edges(), _own_zero(kernel[-1, -1, -1, -1, -1], runs.dtype)
    x, y, z, inputs, outputs = kernel.shape
    stored, matrix = back.store([cotangent], zero), back.matrix(kernel[::-1, ::-1, ::-1].swapaxes(3, 4))

    def differentiate(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, taps = carry
        columns, shifted = back.gather_xy(stored, edges, index), runs.gather_z(buffer, index)
        taps += jnp.einsum("av,bv->ab", columns, shifted, preferred_element_type=jnp.float32)
        return back.convolve(matrix, columns, rows, index), taps

    taps = jnp.zeros(((x + runs.fold - 1) * y * outputs, z * runs.fold * inputs))
    rows, taps = lax.fori_loop(0, runs.count, differentiate, (runs.blank_rows(inputs, zero), taps))
    taps = taps.reshape(-1, y, outputs, z, runs.fold, inputs)
    taps = reduce(jnp.add, (taps[plane : plane + x, :, :, :, plane] for plane in range(runs.fold)))
    return runs.unstore(rows), taps[::-1, ::-1].transpose(0, 1, 3, 4, 2)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _correlate(runs: _Runs, widths: tuple[int, ...], parts: list[Array], kernel: Kernel) -> Array:
    if kernel.shape[:3] == (1, 1, 1) and kernel.shape[3] <= _NARROW:
        # With no gradient to prepare for, so few products are cheaper fused into their neighbours.
        weights = kernel[0, 0, 0].astype(runs.dtype).astype(jnp.float32)[:, :, None, None, None, None]
        channels = [channel for part in parts for channel in jnp.unstack(part)]
        return reduce(jnp.add, map(jnp.multiply, channels, weights)).astype(runs.dtype)
    return _forward(runs, parts, kernel)[0]


def _correlate_forward(runs: _Runs, widths: tuple[int, ...], parts: list[Array], kernel: Kernel) -> tuple[Array, Any]:
    y, buffer = _forward(runs, parts, kernel)
    return y, (buffer, kernel)


def _correlate_backward(
    runs: _Runs, widths: tuple[int, ...], saved: Any, cotangent: Array
) -> tuple[list[Array], Kernel]:
    of_input, of_kernel = _backward(runs, *saved, cotangent)
    return list(lax.split(of_input, widths)), of_kernel


_correlate.defvjp(_correlate_forward, _correlate_backward)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _grow(x: Array, growth: tuple[int, ...]) -> Array:
    bits = _input_bits(x)
    bits = _write(_blank((*x.shape[:2], *np.add(x.shape[2:], growth)), jnp.zeros((), bits.dtype)), bits, [0] * 5)
    return lax.bitcast_convert_type(bits, x.dtype)


_grow.defvjp(
    lambda x, growth: (_grow(x, growth), None),
    lambda growth, _, cotangent: (cotangent[:, :, *(slice(-extra or None) for extra in growth)],),
)


@dataclass(frozen=True)
class Sliced(Form):
    axes: ClassVar[str] = "cnxyz"

    def linear(self, x: Array, kernel: Kernel, stencil: Stencil) -> Array:
        if stencil.down != ONES:
            x, kernel = self.to_channels(x, stencil.down), kernel.reshape(1, 1, 1, -1, kernel.shape[-1])
        return self.correlate([self.repeat(x, stencil.up)], kernel, _same(kernel, stencil.dilation), stencil.dilation)

    def correlate(self, parts: Sequence[Array], kernel: Kernel, padding: Padding, dilation: int) -> Array:
        sides = list(zip(kernel.shape[:3], padding, strict=True))
        require(max(kernel.shape[:3]) <= 7, "the sliced form takes kernels of up to 7³; try --set form=direct")
        taps = tuple(tuple(dilation * tap - before for tap in range(side)) for side, (before, _) in sides)
        growth = tuple(sum(both) - dilation * (side - 1) for side, both in sides)
        parts = [_grow(part, growth) if any(growth) else part for part in parts]
        _, x, y, z = shape = parts[0].shape[1:]
        narrow = min(kernel.shape[3:]) <= _NARROW and taps[0] == (-1, 0, 1) and x % 2 == 0 and 4 * y * z >= RUN
        runs = _Runs(
            shape, taps, parts[0].dtype, 2 if narrow else 1, RUN // 4 if min(kernel.shape[3:]) >= _WIDE else RUN
        )
        return _correlate(runs, tuple(map(len, parts)), parts, kernel)
