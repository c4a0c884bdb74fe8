"""The scans on a device, and cutting patches from them.

Slots are dealt to the devices in turn: slot s is row s // devices of device s % devices. Every device makes the
same draws, and the one that holds a slot supplies what is read from it.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Float16, Int, UInt8, UInt32

from jaxseg.data.task import Shape
from jaxseg.devices import parallel


class Scans(NamedTuple):
    """Scans centred in one window, or patches of them."""

    image: Float16[Array, "row x y z channel"]
    label: UInt8[Array, "row x y z"]
    brain: Bool[Array, "row x y z"]


class Survey(NamedTuple):
    """What a sampler has noted about each scan, so that a draw need read only one plane of it."""

    sets: UInt8[Array, "row x y z"] | UInt32[Array, "row x y z"]
    """Bit k marks the voxels of set k, unless there are `sources`."""
    acceptance: Float16[Array, "row x y z"] | None
    sizes: Float[Array, "row set"]
    planes: Float[Array, "row set x"]
    """Acceptance summed over each set's voxels in each plane."""
    notes: Any = None
    """Anything else that the sampler wants at hand when it draws."""
    sources: Int[Array, "row set"] | None = None
    """With more sets than bits: for each, the class that it is, or ~k if bit k marks it."""


class Resident(NamedTuple):
    scans: Scans
    survey: Survey


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Warp:
    matrix: Float[Array, "batch 3 3"]
    """From a step away from a patch's middle to a step in its scan."""
    linear: bool = field(metadata={"static": True})
    """Interpolate images. Otherwise, and for labels always, the nearest voxel is read."""


class Draws(NamedTuple):
    slot: Int[Array, " batch"]
    centre: Int[Array, "batch 3"]
    warp: Warp | None = None


def locate(slot: Array) -> tuple[Array, Array]:
    """A slot's row, and whether this device holds it."""
    return slot // parallel.size(), slot % parallel.size() == parallel.rank()


def _if_held(values: Array, slot: Array) -> Array:
    return jnp.where(jnp.expand_dims(locate(slot)[1], range(1, values.ndim)), values, jnp.zeros_like(values))


def from_holder(values: Array, slot: Array) -> Array:
    """Each draw's values as computed by the device that holds its slot."""
    return parallel.total(_if_held(values, slot))


def corner(centre: Array, side: Array | int) -> Array:
    return centre - (side - 1) // 2


def _read(rows: Array, slot: Array, at: Sequence[Array]) -> Array:
    """The voxels at these places along x, y and z; zero outside the window, and for another device's slot."""
    row, keep = locate(slot)
    for places, side in zip(at, rows.shape[1:4], strict=True):
        keep &= (places >= 0) & (places < side)
    values = rows.at[(row, *at)].get(mode="clip", wrap_negative_indices=False)
    keep = jnp.broadcast_to(jnp.expand_dims(keep, range(3, values.ndim)), values.shape)
    return lax.select(keep, values, jnp.zeros_like(values))


def _interpolate(rows: Array, slot: Array, at: Sequence[Array]) -> Array:
    below, total = [jnp.floor(places) for places in at], jnp.float32(0)
    for step in itertools.product((0, 1), repeat=3):
        near = [low + up for low, up in zip(below, step, strict=True)]
        weight: Any = math.prod(1 - abs(places - whole) for places, whole in zip(at, near, strict=True))
        total += weight[..., None] * _read(rows, slot, [whole.astype(jnp.int32) for whole in near])
    return total.astype(rows.dtype)


def cut(rows: Array, draws: Draws, patch: Shape) -> Array:
    """The patches that this device holds; zero where they overhang, and for other devices' slots."""
    steps, middle = np.ix_(*(np.arange(side, dtype=np.int32) for side in patch)), (np.array(patch, np.float32) - 1) / 2

    def one(slot: Array, centre: Array, warp: Warp | None) -> Array:
        start = corner(centre, jnp.array(patch))
        if warp is None:
            return _read(rows, slot, [start[axis] + steps[axis] for axis in range(3)])
        at: list[Any] = [
            sum((warp.matrix[a, b] * (steps[b] - middle[b]) for b in range(3)), start[a] + middle[a]) for a in range(3)
        ]
        if warp.linear and jnp.issubdtype(rows.dtype, jnp.floating):
            return _interpolate(rows, slot, at)
        return _read(rows, slot, [jnp.floor(places + 0.5).astype(jnp.int32) for places in at])

    return jax.vmap(one)(*draws)


def _deal(held: Array) -> Array:
    """This device's share of a batch. One that does not divide is topped up with all-zero fillers."""
    if parallel.size() == 1:
        return held
    padded = jnp.pad(held, [(0, -len(held) % parallel.size())] + [(0, 0)] * (held.ndim - 1))
    received = parallel.exchange(padded.reshape(parallel.size(), -1, *held.shape[1:]))
    return reduce(jnp.add, jnp.unstack(received))


def deal_patches(rows: Array, draws: Draws, patch: Shape) -> Array:
    return _deal(cut(rows, draws, patch))


def deal_rows(rows: Array, slot: Array) -> Array:
    return _deal(_if_held(rows[locate(slot)[0]], slot))
