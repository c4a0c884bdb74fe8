"""The CPU's convolution: matrix products over runs of voxels short enough to stay in cache.

Features are channels first, so each channel is one long row of voxels and a tap is an offset into it. For a run,
the taps along x and y are gathered into the contraction; the taps along z go into the product's rows, which are
then shifted and added. The backward pass gathers the cotangent once and uses it for both gradients.

Three habits of XLA's CPU backend shape the code. It widens a whole bfloat16 buffer to float32 to slice or update
it, so buffers hold bit patterns. It does not vectorise `pad`, so borders come from updating zeros in place. And it
stores a reduction's operand in full, so large sums go run by run too.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxseg.errors import require
from jaxseg.ops.forms import Form, Kernel, Padding

RUN = 8192
"""Voxels in one matrix product."""
_NARROW = 8
_LARGE = 2**19


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")


def _rounded_bits(x: Array, dtype: Any) -> Array:
    """Rounds ties away from zero, which takes a third of the instructions of a conversion."""
    return ((_bits(x) + 0x8000) >> 16).astype(jnp.uint16) if dtype == jnp.bfloat16 else _bits(x)


def _write(x: Array, update: Array, start: Sequence[Any]) -> Array:
    return lax.dynamic_update_slice(x, update, start, allow_negative_indices=False)


def _blank(shape: Sequence[int], dtype: Any) -> Array:
    # The barrier stops XLA from turning the updates that follow into a pad.
    return lax.optimization_barrier(jnp.zeros(shape, dtype))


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

    @property
    def length(self) -> int:
        rows, z = math.prod(self.shape[:3]), self.shape[3]
        return z * math.ceil(rows / math.ceil(rows * z / RUN))

    @property
    def count(self) -> int:
        return math.ceil(math.prod(self.shape) / self.length)

    @property
    def margin(self) -> int:
        """Whole planes ahead of the first voxel and after the last run, for the taps that reach outside."""
        (_, _, y, z), reach = self.shape, [max(map(abs, taps)) for taps in self.taps]
        return reach[0] + (reach[1] * z + reach[2]) // (y * z) + 1

    def reversed(self) -> "_Runs":
        return replace(self, taps=tuple(tuple(-tap for tap in taps[::-1]) for taps in self.taps))

    def store(self, parts: Sequence[Array]) -> Array:
        """One row of bit patterns a channel, with room for every tap of every run."""
        _, _, y, z = self.shape
        planes = [lax.collapse(_input_bits(part), 1, 3) for part in parts]
        count = math.ceil(self.count * self.length / (y * z)) + 2 * self.margin
        buffer = _blank((sum(map(len, parts)), count, y, z), planes[0].dtype)
        # Written as planes, since whatever computes a part is fused in here and would not vectorise over flat rows.
        for index, part in enumerate(planes):
            buffer = _write(buffer, part, (sum(map(len, parts[:index])), self.margin, 0, 0))
        return lax.collapse(buffer, 1)

    def unstore(self, rows: Array) -> Array:
        return lax.bitcast_convert_type(rows[:, : math.prod(self.shape)], self.dtype).reshape(-1, *self.shape)

    def edges(self) -> Array:
        """For each voxel, a bit for each x tap and each y tap that falls outside its volume."""
        (_, x, y, z), (along_x, along_y, _) = self.shape, self.taps

        def outside(side: int, taps: tuple[int, ...]) -> Any:
            return sum(~np.isin(np.arange(side) + tap, range(side)) << bit for bit, tap in enumerate(taps))

        plane = (outside(x, along_x)[:, None] | outside(y, along_y) << len(along_x)).astype(np.uint16)
        rows = np.resize(plane, self.count * self.length // z)
        return lax.optimization_barrier(jnp.asarray(rows)).repeat(z)

    def _take(self, buffer: Array, index: Array, offsets: np.ndarray, inside: Any) -> Array:
        starts = self.margin * math.prod(self.shape[2:]) + index * self.length + offsets
        taken = jax.vmap(lambda start: self._read(buffer, start))(starts)
        return lax.bitcast_convert_type(jnp.where(inside[:, None], taken, 0), self.dtype).reshape(-1, self.length)

    def _read(self, rows: Array, start: Array) -> Array:
        return lax.dynamic_slice_in_dim(rows, start, self.length, rows.ndim - 1, allow_negative_indices=False)

    def gather_xy(self, buffer: Array, edges: Array, index: Array) -> Array:
        """`[x tap × y tap × channel, voxel]`."""
        (_, _, y, z), (along_x, along_y, _) = self.shape, self.taps
        bits = np.array([1 << i | 1 << len(along_x) + j for i, j in np.ndindex(len(along_x), len(along_y))], np.uint16)
        inside = self._read(edges, index * self.length) & bits[:, None] == 0
        return self._take(buffer, index, np.add.outer(np.array(along_x) * y * z, np.array(along_y) * z).ravel(), inside)

    def gather_z(self, buffer: Array, index: Array) -> Array:
        """`[z tap × channel, voxel]`."""
        return self._take(buffer, index, np.array(self.taps[2]), np.stack([self._inside_z(t) for t in self.taps[2]]))

    def _inside_z(self, tap: int) -> np.ndarray:
        at = np.arange(self.length) % self.shape[3] + tap
        return (at >= 0) & (at < self.shape[3])

    def matrix(self, kernel: Kernel) -> Array:
        """`[z tap × out, x tap × y tap × in]`. The z taps descend, so that `convolve` never reads past either end."""
        return lax.collapse(lax.collapse(kernel[:, :, ::-1].transpose(2, 4, 0, 1, 3), 2), 0, 2).astype(self.dtype)

    def convolve(self, matrix: Array, columns: Array, rows: Array, index: Array) -> Array:
        """Multiply, shift each z tap's share of the product into place, and write their sum into `rows`."""
        product = jnp.matmul(matrix, columns, preferred_element_type=jnp.float32).ravel()
        size, total = len(rows) * self.length, jnp.float32(0)
        for place, tap in enumerate(self.taps[2][::-1]):
            if abs(tap) < self.shape[3]:
                share = product[place * size + tap :][:size].reshape(-1, self.length)
                total += jnp.where(self._inside_z(tap), share, 0) if tap else share
        return _write(rows, _rounded_bits(total, self.dtype), (0, index * self.length))


@partial(jax.jit, static_argnums=0)
def _forward(runs: _Runs, parts: Sequence[Array], kernel: Kernel) -> tuple[Array, Array]:
    buffer, matrix, edges = runs.store(parts), runs.matrix(kernel), runs.edges()

    def convolve(index: Array, rows: Array) -> Array:
        return runs.convolve(matrix, runs.gather_xy(buffer, edges, index), rows, index)

    rows = jnp.zeros((kernel.shape[-1], runs.count * runs.length), buffer.dtype)
    return runs.unstore(lax.fori_loop(0, runs.count, convolve, rows)), buffer


@partial(jax.jit, static_argnums=0)
def _backward(runs: _Runs, buffer: Array, kernel: Kernel, cotangent: Array) -> tuple[Array, Kernel]:
    back = runs.reversed()
    edges = back.edges()
    x, y, z, inputs, outputs = kernel.shape
    stored, matrix = back.store([cotangent]), back.matrix(kernel[::-1, ::-1, ::-1].swapaxes(3, 4))

    def differentiate(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, taps = carry
        columns, shifted = back.gather_xy(stored, edges, index), runs.gather_z(buffer, index)
        taps += jnp.einsum("av,bv->ab", columns, shifted, preferred_element_type=jnp.float32)
        return back.convolve(matrix, columns, rows, index), taps

    start = jnp.zeros((inputs, runs.count * runs.length), buffer.dtype), jnp.zeros((x * y * outputs, z * inputs))
    rows, taps = lax.fori_loop(0, runs.count, differentiate, start)
    return runs.unstore(rows), taps.reshape(x, y, outputs, z, inputs)[::-1, ::-1].transpose(0, 1, 3, 4, 2)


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
    bits = _write(_blank((*x.shape[:2], *np.add(x.shape[2:], growth)), bits.dtype), bits, [0] * 5)
    return lax.bitcast_convert_type(bits, x.dtype)


_grow.defvjp(
    lambda x, growth: (_grow(x, growth), None),
    lambda growth, _, cotangent: (cotangent[:, :, *(slice(-extra or None) for extra in growth)],),
)


@jax.custom_vjp
def _interleave(phases: Array) -> Array:
    return Form.interleave(Sliced(), phases)


def _separate(_: None, fine: Array) -> tuple[Array]:
    """A loop over the phases, so that each is one strided copy that nothing else is fused into."""
    channels, examples, x, y, z = (*fine.shape[:2], *(side // 2 for side in fine.shape[2:]))
    bits = _input_bits(fine)

    def place(phase: Array, phases: Array) -> Array:
        i, j, k = phase >> 2, phase >> 1 & 1, phase & 1
        blocks = bits.reshape(channels, examples, x, 2, y, 2, z, 2)
        one = lax.dynamic_slice(blocks, (0, 0, 0, i, 0, j, 0, k), (channels, examples, x, 1, y, 1, z, 1))
        return _write(phases, one.reshape(channels, examples, x, y, z), ((7 - phase) * channels, 0, i, j, k))

    phases = lax.fori_loop(0, 8, place, jnp.zeros((8 * channels, examples, x + 1, y + 1, z + 1), bits.dtype))
    return (lax.bitcast_convert_type(phases, fine.dtype),)


_interleave.defvjp(lambda phases: (_interleave(phases), None), _separate)


@dataclass(frozen=True)
class Sliced(Form):
    axes: ClassVar[str] = "cnxyz"

    def correlate(self, parts: Sequence[Array], kernel: Kernel, padding: Padding, dilation: int) -> Array:
        sides = list(zip(kernel.shape[:3], padding, strict=True))
        require(max(kernel.shape[:3]) <= 7, "the sliced form takes kernels of up to 7³; try --set form=direct")
        taps = tuple(tuple(dilation * tap - before for tap in range(side)) for side, (before, _) in sides)
        growth = tuple(sum(both) - dilation * (side - 1) for side, both in sides)
        parts = [_grow(part, growth) if any(growth) else part for part in parts]
        return _correlate(_Runs(parts[0].shape[1:], taps, parts[0].dtype), tuple(map(len, parts)), parts, kernel)

    def interleave(self, phases: Array) -> Array:
        return _interleave(phases)

    def sums(self, terms: Callable[..., Sequence[Array]], *features: Array) -> list[Array]:
        channels, examples, x, y, z = features[0].shape
        if features[0].size < _LARGE:
            return super().sums(terms, *features)
        planes = max(count for count in range(1, x + 1) if x % count == 0 and (count == 1 or 2 * count * y * z <= RUN))
        runs, bits = x // planes, [_input_bits(array) for array in features]

        def of_run(example: Array, index: Array) -> Sequence[Array]:
            start, sizes = (0, example, index * planes, 0, 0), (channels, 1, planes, y, z)
            taken = (lax.dynamic_slice(array, start, sizes, allow_negative_indices=False) for array in bits)
            return terms(*(lax.bitcast_convert_type(array, features[0].dtype) for array in taken))

        def of_example(example: Array) -> list[Array]:
            zeros = [jnp.zeros(term.shape) for term in jax.eval_shape(of_run, example, example)]
            totals = lax.fori_loop(0, runs, lambda index, old: list(map(jnp.add, old, of_run(example, index))), zeros)
            return [total.sum((1, 2, 3, 4)) for total in totals]

        return lax.map(of_example, jnp.arange(examples))
