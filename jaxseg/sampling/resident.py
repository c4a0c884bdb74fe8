"""The scans on a device, and cutting patches from them.

Slots are dealt to the devices in turn: slot s is row s // devices of device s % devices. Every device makes the
same draws, and the one that holds a slot supplies what is read from it.
"""

from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float16, Int, UInt8, UInt32

from jaxseg import parallel

Shape = tuple[int, int, int]


class Scans(NamedTuple):
    """Scans centred in one window, or patches of them."""

    image: Float16[Array, "row x y z channel"]
    label: UInt8[Array, "row x y z"]
    brain: Bool[Array, "row x y z"]


class Survey(NamedTuple):
    """What a sampler has noted about each scan, so that a draw need read only one plane of it."""

    sets: UInt8[Array, "row x y z"] | UInt32[Array, "row x y z"]
    """Bit k marks the voxels of set k."""
    acceptance: Float16[Array, "row x y z"] | None
    sizes: Float[Array, "row set"]
    planes: Float[Array, "row set x"]
    """Acceptance summed over each set's voxels in each plane."""
    notes: Any = None
    """Anything else that the sampler wants at hand when it draws."""


class Resident(NamedTuple):
    scans: Scans
    survey: Survey


class Draws(NamedTuple):
    slot: Int[Array, " batch"]
    centre: Int[Array, "batch 3"]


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


def cut(rows: Array, draws: Draws, patch: Shape) -> Array:
    """The patches that this device holds; zero where they overhang, and for other devices' slots."""
    window, rest = rows.shape[1:4], rows.shape[4:]

    def one(slot: Array, centre: Array) -> Array:
        row, held = locate(slot)
        start = corner(centre, jnp.array(patch))
        x, y, z = (start[axis] + jnp.arange(side) for axis, side in enumerate(patch))
        inside = [(at >= 0) & (at < side) for at, side in zip((x, y, z), window, strict=True)]
        at = (row, x[:, None, None], y[:, None], z)
        values = rows.at[at].get(mode="clip", wrap_negative_indices=False)
        keep = held & inside[0][:, None, None] & inside[1][:, None] & inside[2]
        return lax.select(
            jnp.broadcast_to(keep.reshape(patch + (1,) * len(rest)), values.shape), values, jnp.zeros_like(values)
        )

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
