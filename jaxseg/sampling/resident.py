"""The scans on a device, and cutting patches from them.

Slots are dealt to the devices in turn: slot s is row s // devices of device s % devices. Every device makes the
same draws, and the one that holds a slot supplies what is read from it.
"""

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
from jaxseg.sampling import reading
from jaxseg.sampling.fusion import settle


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
    mass: Float[Array, "row set"]
    """Acceptance summed over each set's voxels."""
    planes: Float[Array, "row set x"]
    """The same, in each plane."""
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
    only_flips: tuple[int, ...] | None = field(default=None, metadata={"static": True})
    """If the matrices do no more than reverse axes: those that they may."""


class Draws(NamedTuple):
    slot: Int[Array, " batch"]
    centre: Int[Array, "batch 3"]
    warp: Warp | None = None


def locate(slot: Array) -> tuple[Array, Array | np.ndarray]:
    """A slot's row, and whether this device holds it."""
    if parallel.size() == 1:
        return slot, np.full(slot.shape, True)
    return slot // parallel.size(), slot % parallel.size() == parallel.rank()


def _if_held(values: Array, slot: Array) -> Array:
    return jnp.where(jnp.expand_dims(locate(slot)[1], range(1, values.ndim)), values, jnp.zeros_like(values))


def from_holder(values: Array, slot: Array) -> Array:
    """Each draw's values as computed by the device that holds its slot."""
    return parallel.total(_if_held(values, slot))


def corner(centre: Array, side: Array | int) -> Array:
    return centre - (side - 1) // 2


def patch_sums(values: Array, patch: Shape) -> Array:
    """For each voxel, the sum over the patch centred on it."""
    for axis, side in enumerate(patch):
        at = jnp.arange(values.shape[axis])
        offset = at - corner(at, side)[:, None]
        band = ((offset >= 0) & (offset < side)).astype(jnp.float32)
        values = jnp.moveaxis(jnp.tensordot(band, values, (1, axis), precision="highest"), 0, axis)
    return values


def cut(rows: Array, draws: Draws, patch: Shape) -> Array:
    """The patches that this device holds; zero where they overhang, and for other devices' slots."""
    flips = draws.warp.only_flips if draws.warp else ()

    def one(slot: Array, centre: Array, warp: Any) -> Array:
        row, start = locate(slot)[0], corner(centre, jnp.array(patch))
        if flips is None:
            read = reading.linear if warp.linear and jnp.issubdtype(rows.dtype, jnp.floating) else reading.nearest
            return read(rows, row, reading.places(start, warp.matrix, patch))
        values = reading.block(rows, row, start, patch)
        for axis in flips:
            values = jnp.where(warp.matrix[axis, axis] < 0, jnp.flip(values, axis), values)
        return values

    def one_if_held(draw: Draws) -> Array:
        nothing = jnp.zeros((*patch, *rows.shape[4:]), rows.dtype)
        return lax.cond(locate(draw.slot)[1], lambda: settle(one(*settle(draw))), lambda: nothing)

    def all_at_once() -> Array:
        # Other devices' patches all read one corner of a scan, which stays in the cache.
        own = jax.tree.map(lambda values: _if_held(values, draws.slot), draws)
        return _if_held(jax.vmap(one)(*own), draws.slot)

    if flips is None and parallel.size() == 1:
        return all_at_once()
    # A CPU skips others' patches, and slices fastest one at a time. A card would stall at each branch.
    return lax.platform_dependent(cpu=lambda: lax.map(one_if_held, draws), default=all_at_once)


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
