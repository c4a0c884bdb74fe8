"""The scans on a device, and cutting patches from them.

Scans of about one size share a shelf. Slots are numbered shelf after shelf, and dealt to the devices in turn: a shelf's
slot s is row s // devices of device s % devices. Every device makes the same draws, and the one that holds a slot
supplies what is read from it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial, reduce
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
    """Scans centred in one box, or patches of them."""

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


class Shelf(NamedTuple):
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
    """In the box of the slot's shelf."""
    warp: Warp | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Resident:
    shelves: tuple[Shelf, ...]
    slots: tuple[int, ...] = field(metadata={"static": True})
    """Of each shelf, over all devices."""
    window: Shape = field(metadata={"static": True})
    """Holds any shelf's box. A voxel's random numbers go by its place in this, so its box does not change a draw."""

    def table(self, pick: Callable[[Survey], Array]) -> Array:
        """Some small part of the survey, slot by slot, on every device."""
        tables = (parallel.interleave(pick(shelf.survey)) for shelf in self.shelves)
        return jnp.concatenate([table[:count] for table, count in zip(tables, self.slots, strict=True)])

    def locate(self, slot: Array) -> Iterator[tuple[Shelf, Array, Any]]:
        """Each shelf, the slot's row there or else 0, and whether this device has the slot there."""
        devices = parallel.size()
        for shelf, count in zip(self.shelves, self.slots, strict=True):
            held = (slot >= 0) & (slot < count) if len(self.shelves) > 1 else np.full(slot.shape, True)
            held = held & (slot % devices == parallel.rank()) if devices > 1 else held
            yield shelf, _only(held, slot // devices if devices > 1 else slot), held
            slot = slot - count

    def look_up(self, slot: Array, read: Callable[[Shelf, Array], Array]) -> Array:
        """On every device, what `read(shelf, rows)` gives for each draw where its slot is held."""
        return parallel.total(_summed(_only(held, read(shelf, row)) for shelf, row, held in self.locate(slot)))

    def cut(self, pick: Callable[[Shelf], Array], draws: Draws, patch: Shape) -> Array:
        """The patches that this device holds; zero where they overhang, and for other devices' slots."""
        like = pick(self.shelves[0])

        def in_turn(draw: Draws) -> Array:
            def own(shelf: Shelf, row: Array) -> Array:
                return settle(_patch(pick(shelf), patch, *settle((row, draw.centre, draw.warp))))

            shelves, rows, held = zip(*self.locate(draw.slot), strict=True)
            nothing = partial(jnp.zeros, (*patch, *like.shape[4:]), like.dtype)
            number = sum(k * jnp.int32(here) for k, here in enumerate(held, 1))
            return lax.switch(number, [nothing, *(partial(own, *place) for place in zip(shelves, rows, strict=True))])

        def from_shelf(shelf: Shelf, row: Array, held: Array) -> Array:
            # Patches that lie elsewhere all read one corner of a scan, which stays in the cache.
            own = jax.tree.map(partial(_only, held), (draws.centre, draws.warp))
            return _only(held, jax.vmap(partial(_patch, pick(shelf), patch))(row, *own))

        def all_at_once() -> Array:
            return _summed(from_shelf(*place) for place in self.locate(draws.slot))

        if draws.warp and draws.warp.only_flips is None and parallel.size() == len(self.shelves) == 1:
            return all_at_once()
        # A CPU skips what it does not hold, and slices fastest one at a time. A card would stall at each branch.
        return lax.platform_dependent(cpu=lambda: lax.map(in_turn, draws), default=all_at_once)


def _only(held: Any, values: Array) -> Array:
    return jnp.where(jnp.expand_dims(held, range(held.ndim, values.ndim)), values, jnp.zeros_like(values))


_summed = partial(reduce, jnp.add)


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


def _patch(rows: Array, patch: Shape, row: Array, centre: Array, warp: Any) -> Array:
    start, flips = corner(centre, jnp.array(patch)), warp.only_flips if warp else ()
    if flips is None:
        read = reading.linear if warp.linear and jnp.issubdtype(rows.dtype, jnp.floating) else reading.nearest
        return read(rows, row, reading.places(start, warp.matrix, patch))
    values = reading.block(rows, row, start, patch)
    for axis in flips:
        values = jnp.where(warp.matrix[axis, axis] < 0, jnp.flip(values, axis), values)
    return values


def _deal(held: Array) -> Array:
    """This device's share of a batch. One that does not divide is topped up with all-zero fillers."""
    if parallel.size() == 1:
        return held
    padded = jnp.pad(held, [(0, -len(held) % parallel.size())] + [(0, 0)] * (held.ndim - 1))
    received = parallel.exchange(padded.reshape(parallel.size(), -1, *held.shape[1:]))
    return _summed(jnp.unstack(received))


def deal_patches(resident: Resident, name: str, draws: Draws, patch: Shape) -> Array:
    """Of one of the fields of `Scans`."""
    return _deal(resident.cut(lambda shelf: getattr(shelf.scans, name), draws, patch))


def deal_rows(resident: Resident, name: str, slot: Array) -> Array:
    """Whole scans, which must all lie on one shelf."""
    ((shelf, row, held),) = resident.locate(slot)
    return _deal(_only(held, getattr(shelf.scans, name)[row]))
