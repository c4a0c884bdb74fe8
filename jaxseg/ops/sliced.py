"""The CPU's convolution: matrix products over runs of voxels short enough to stay in cache.

Features are channels first, so each channel is one long row of voxels and a tap is an offset into it. For a run,
the taps along x and y are gathered into the contraction; the taps along z go into the output rows, which are
then shifted and added. The backward pass gathers the cotangent once and uses it for both gradients.

Two habits of XLA's CPU backend shape the code. It widens a whole bfloat16 buffer to float32 to slice or update
it, so buffers hold bit patterns. And it does not vectorise `pad`, so borders are masks and in-place updates.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxseg.ops.forms import Form, Kernel, Padding

Taps = tuple[tuple[int, ...], ...]
"""The offsets of a kernel's taps along x, y and z."""

RUN = 2048
"""Voxels a matrix product."""


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")


def _rounded_bits(x: Array, dtype: Any) -> Array:
    return _bits(x.astype(dtype))


def _read(x: Array, start: Array, length: int) -> Array:
    return lax.dynamic_slice_in_dim(x, start, length, x.ndim - 1, allow_negative_indices=False)


def _write(x: Array, update: Array, start: Sequence[Array | int]) -> Array:
    return lax.dynamic_update_slice(x, update, start, allow_negative_indices=False)


def _blank(shape: Sequence[int], dtype: Any) -> Array:
    # The barrier stops XLA from turning the updates that follow into a pad.
    return lax.optimization_barrier(jnp.zeros(shape, dtype))


@dataclass(frozen=True)
class _Runs:
    """How a batch of volumes is cut into runs of whole z rows, and how a kernel's taps are read from them."""

    shape: tuple[int, ...]
    taps: Taps
    dtype: Any

    @property
    def voxels(self) -> int:
        return math.prod(self.shape)

    @property
    def count(self) -> int:
        return -(-self.voxels // self.length)

    @property
    def length(self) -> int:
        rows, depth = math.prod(self.shape[:3]), self.shape[3]
        return depth * -(-rows // -(-self.voxels // max(RUN, depth)))

    @property
    def margin(self) -> int:
        _, _, y, z = self.shape
        reach = [max(map(abs, taps)) for taps in self.taps]
        return 32 * -(-(reach[0] * y * z + reach[1] * z + reach[2]) // 32)

    def reversed(self) -> "_Runs":
        return _Runs(self.shape, tuple(tuple(-tap for tap in taps[::-1]) for taps in self.taps), self.dtype)

    def store(self, parts: Sequence[Array]) -> Array:
        """One row of bit patterns a channel, with room for every tap of every run."""
        rows = [_bits(part).reshape(len(part), -1) for part in parts]
        buffer = _blank((sum(map(len, rows)), self.count * self.length + 2 * self.margin), rows[0].dtype)
        for index, part in enumerate(rows):
            buffer = _write(buffer, part, (sum(map(len, rows[:index])), self.margin))
        return buffer

    def unstore(self, rows: Array) -> Array:
        return lax.bitcast_convert_type(rows[:, : self.voxels], self.dtype).reshape(-1, *self.shape)

    def _take(self, buffer: Array, run: Array, offsets: np.ndarray, inside: Array) -> Array:
        starts = self.margin + run * self.length + offsets.astype(np.int32)
        taken = jax.vmap(lambda start: _read(buffer, start, self.length))(starts)
        return lax.bitcast_convert_type(jnp.where(inside[:, None], taken, 0), self.dtype).reshape(-1, self.length)

    def gather_xy(self, buffer: Array, run: Array) -> Array:
        """`[x tap × y tap × channel, voxel]`, zero where a tap falls outside its volume."""
        _, x, y, z = self.shape
        dx, dy = (grid.reshape(-1, 1) for grid in np.meshgrid(*self.taps[:2], indexing="ij"))
        rows = run * (self.length // z) + jnp.arange(self.length // z)
        at_x, at_y = lax.rem(lax.div(rows, y), x) + dx, lax.rem(rows, y) + dy
        inside = (at_x >= 0) & (at_x < x) & (at_y >= 0) & (at_y < y)
        return self._take(buffer, run, (dx * y * z + dy * z).ravel(), inside.repeat(z, 1))

    def gather_z(self, buffer: Array, run: Array) -> Array:
        """`[z tap × channel, voxel]`, taps ascending."""
        return self._take(buffer, run, np.array(self.taps[2]), jnp.stack([self._inside_z(t) for t in self.taps[2]]))

    def _inside_z(self, tap: int) -> Array:
        at = np.arange(self.length) % self.shape[3] + tap
        return jnp.asarray((at >= 0) & (at < self.shape[3]))

    def matrix(self, kernel: Kernel) -> Array:
        """`[z tap × out, x tap × y tap × in]`. The z taps descend, so that `add_z` never reads past either end."""
        return (
            kernel[:, :, ::-1]
            .transpose(2, 4, 0, 1, 3)
            .reshape(kernel.shape[2] * kernel.shape[4], -1)
            .astype(self.dtype)
        )

    def add_z(self, product: Array) -> Array:
        """Shift each z tap's share of `matrix @ gather_xy` into place and sum them."""
        flat = product.ravel()
        size = len(flat) // len(self.taps[2])
        total = jnp.float32(0)
        for index, tap in enumerate(self.taps[2][::-1]):
            if abs(tap) < self.shape[3]:
                share = flat[index * size + tap :][:size].reshape(-1, self.length)
                total += jnp.where(self._inside_z(tap), share, 0) if tap else share
        return _rounded_bits(total, self.dtype)


_dot = partial(jnp.matmul, preferred_element_type=jnp.float32)


@partial(jax.jit, static_argnums=0)
def _forward(runs: _Runs, parts: Sequence[Array], kernel: Kernel) -> tuple[Array, Array]:
    buffer, matrix = runs.store(parts), runs.matrix(kernel)

    def convolve(run: Array, rows: Array) -> Array:
        return _write(rows, runs.add_z(_dot(matrix, runs.gather_xy(buffer, run))), (0, run * runs.length))

    rows = jnp.zeros((kernel.shape[-1], runs.count * runs.length), buffer.dtype)
    return runs.unstore(lax.fori_loop(0, runs.count, convolve, rows)), buffer


@partial(jax.jit, static_argnums=0)
def _backward(runs: _Runs, buffer: Array, kernel: Kernel, cotangent: Array) -> tuple[Array, Kernel]:
    back = runs.reversed()
    x, y, z, inputs, outputs = kernel.shape
    stored, matrix = back.store([cotangent]), back.matrix(kernel[::-1, ::-1, ::-1].swapaxes(3, 4))

    def differentiate(run: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, taps = carry
        columns = back.gather_xy(stored, run)
        rows = _write(rows, back.add_z(_dot(matrix, columns)), (0, run * runs.length))
        return rows, taps + jnp.einsum(
            "av,bv->ab", columns, runs.gather_z(buffer, run), preferred_element_type=jnp.float32
        )

    start = jnp.zeros((inputs, runs.count * runs.length), buffer.dtype), jnp.zeros((x * y * outputs, z * inputs))
    rows, taps = lax.fori_loop(0, runs.count, differentiate, start)
    return runs.unstore(rows), taps.reshape(x, y, outputs, z, inputs)[::-1, ::-1].transpose(0, 1, 3, 4, 2)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _correlate(runs: _Runs, widths: tuple[int, ...], parts: list[Array], kernel: Kernel) -> Array:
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


@dataclass(frozen=True)
class Sliced(Form):
    axes: ClassVar[str] = "cnxyz"

    def correlate(self, parts: Sequence[Array], kernel: Kernel, padding: Padding, dilation: int) -> Array:
        sides = list(zip(kernel.shape[:3], padding, strict=True))
        taps = tuple(tuple(dilation * tap - before for tap in range(side)) for side, (before, _) in sides)
        growth = [sum(both) - dilation * (side - 1) for side, both in sides]
        if any(growth):
            parts = [jnp.pad(part, [(0, 0), (0, 0), *((0, extra) for extra in growth)]) for part in parts]
        runs = _Runs(parts[0].shape[1:], taps, parts[0].dtype)
        return _correlate(runs, tuple(map(len, parts)), list(parts), kernel)
