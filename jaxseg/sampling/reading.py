"""Reading one patch from `rows[row]`, which is `[x, y, z]` with or without channels. Outside the scan it is 0.

A row's number is never multiplied into an index, so `rows` may hold more elements than 32 bits can count.
"""

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxseg.data.task import Shape

Places = Sequence[Float[Array, "x y z"]]
"""Where each voxel of a patch lies in its scan, along each of the three axes."""


def block(rows: Array, row: Array, start: Int[Array, "3"], patch: Shape) -> Array:
    """A patch whose middle is in the scan: the nearest slice that does not overhang, shifted by what the patch does."""
    window, channels = np.array(rows.shape[1:4]), rows.shape[4:]
    size, margin, zeros = np.minimum(patch, window), np.array(patch) // 2, (0,) * len(channels)
    within = jnp.clip(start, 0, window - size)
    values = lax.dynamic_slice(rows, (row, *within, *zeros), (1, *size, *channels), allow_negative_indices=False)[0]
    values = jnp.pad(values, [*zip(margin, margin + patch - size, strict=True), *[(0, 0)] * len(channels)])
    shift = start - within + margin
    return lax.dynamic_slice(values, (*shift, *zeros), (*patch, *channels), allow_negative_indices=False)


def places(start: Int[Array, "3"], matrix: Float[Array, "3 3"], patch: Shape) -> Places:
    """Of the patch that would begin at `start`, once `matrix` has warped it about its middle."""
    middle = (np.array(patch, np.float32) - 1) / 2
    steps = np.ix_(*(np.arange(side, dtype=np.float32) - half for side, half in zip(patch, middle, strict=True)))
    return [sum((matrix[a, b] * steps[b] for b in range(3)), start[a] + middle[a]) for a in range(3)]


def _cubes(rows: Array, row: Array, corners: Sequence[Array], size: Sequence[int]) -> Array:
    """`[x, y, z, *size, *channels]`: a small block from each corner. One that would overhang is moved inside."""
    # Unlike `stack`, this is fused into the gather, and a card then stores no indices.
    index = reduce(lambda index, a: jnp.where(np.arange(4) == a + 1, corners[a][..., None], index), range(3), row)
    axes = lax.GatherDimensionNumbers(tuple(range(3, rows.ndim + 2)), (0,), (0, 1, 2, 3))
    return lax.gather(rows, index, axes, (1, *size, *rows.shape[4:]), mode="promise_in_bounds")


def _by_cube(rows: Array, row: Array, voxels: Sequence[Array]) -> Array:
    return _cubes(rows, row, voxels, (1, 1, 1))[:, :, :, 0, 0, 0]


def _by_number(rows: Array, row: Array, voxels: Sequence[Array]) -> Array:
    """The same in a third of a CPU's time. A TPU would copy all its scans to reshape them."""
    (x, y, z), (_, _, height, depth, *channels) = voxels, rows.shape
    listed = rows.reshape(len(rows), -1, *channels)
    return listed.at[row, (x * height + y) * depth + z].get(mode="promise_in_bounds", wrap_negative_indices=False)


def nearest(rows: Array, row: Array, at: Places) -> Array:
    voxels = [jnp.floor(along + 0.5).astype(jnp.int32) for along in at]
    inside = reduce(jnp.logical_and, ((v >= 0) & (v < side) for v, side in zip(voxels, rows.shape[1:4], strict=True)))
    values = lax.platform_dependent(rows, row, voxels, cpu=_by_number, default=_by_cube)
    return jnp.where(jnp.expand_dims(inside, range(3, values.ndim)), values, jnp.zeros_like(values))


def linear(rows: Float[Array, "row x y z channel"], row: Array, at: Places) -> Array:
    """A voxel weighs nothing from a distance of 1, so a cube that was moved inside the scan needs no mask."""
    window = rows.shape[1:4]
    size = [min(side, 2) for side in window]
    corners = [jnp.clip(jnp.floor(along), 0, side - n) for along, side, n in zip(at, window, size, strict=True)]
    cubes, total = _cubes(rows, row, [corner.astype(jnp.int32) for corner in corners], size), jnp.float32(0)
    for step in itertools.product(*map(range, size)):
        weight: Any = math.prod(jnp.maximum(1 - abs(at[a] - corners[a] - step[a]), 0) for a in range(3))
        total += weight[..., None] * cubes[:, :, :, *step]
    return total.astype(rows.dtype)
