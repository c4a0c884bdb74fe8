"""Logits for whole volumes: in one pass, in blended tiles past the network's limit, or by sliding window."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxseg.data.files import cores
from jaxseg.data.task import Shape
from jaxseg.devices import runtime
from jaxseg.devices.parallel import Team
from jaxseg.models import Mode, Network
from jaxseg.ops import choose_dtype, choose_form

_BLEND = 8
"""Voxels over which one tile fades into the next, beyond the margins that both discard."""
_DEVIATION = 1 / 8
"""Of a sliding window's Gaussian, over its side."""
_CARD_BYTES = 2**34
"""A card takes a network's `max_voxels` at once for each time that it has this much memory."""
_CORE_VOXELS = 2**18
_LARGEST_BATCH = 16


class Tiles(NamedTuple):
    """Where tiles lie along one axis. Rows past `used` are padding, so that scans of any size share a program."""

    starts: Int[np.ndarray | Array, " tile"]
    weights: Float[np.ndarray | Array, "tile voxel"]
    used: Any


@dataclass(frozen=True)
class Sliding:
    """Windows of the size trained on, which instance norm needs if it is to see the statistics that it learnt with."""

    patch: Shape
    overlap: float

    def tiles(self, window: Sequence[int], scan: Sequence[int]) -> list[Tiles]:
        """For each axis, as few as cover a scan that is centred in the window, and its mirror image."""
        return [
            self._along(side, need, min(side, patch))
            for side, need, patch in zip(window, scan, self.patch, strict=True)
        ]

    def for_each(self, window: Sequence[int], scans: Sequence[Sequence[int]]) -> list[Tiles]:
        """`tiles`, stacked for a scan on each device."""
        return jax.tree.map(lambda *rows: np.stack(rows), *(self.tiles(window, scan) for scan in scans))

    def _along(self, side: int, need: int, length: int) -> Tiles:
        skipped = (side - max(need, length)) // 2
        covered = side - 2 * skipped
        used, most = (math.ceil((span - length) / (length * (1 - self.overlap))) + 1 for span in (covered, side))
        starts = np.linspace(0, covered - length, used).round().astype(np.int32)
        weights = _weights(covered, length, starts, None)
        return Tiles(np.pad(starts + skipped, (0, most - used)), np.pad(weights, ((0, most - used), (0, 0))), used)


def _cover(side: int, count: int, step: int, network: Network) -> tuple[int, np.ndarray]:
    """The length and starts of `count` equal tiles along a side, on the network's stride, `step`."""
    overlap = 2 * network.margin + _BLEND + step
    length = min(side, math.ceil((side + (count - 1) * overlap) / count / step) * step)
    return length, np.linspace(0, (side - length) // step, count).astype(np.int32) * step


def _tiling(shape: tuple[int, ...], network: Network) -> list[tuple[int, np.ndarray]]:
    """The cover of each axis, cutting the longest until a tile is small enough or cutting gains nothing."""
    counts = [1, 1, 1]
    while True:
        covers = [_cover(*axis, network) for axis in zip(shape, counts, network.multiples, strict=True)]
        lengths = [length for length, _ in covers]
        if (
            math.prod(lengths) <= network.max_voxels
            or max(lengths) <= 3 * network.margin + _BLEND + 2 * network.multiple
        ):
            return covers
        counts[int(np.argmax(lengths))] += 1


def _weights(side: int, length: int, starts: np.ndarray, margin: int | None) -> np.ndarray:
    """`[tile, voxel]` along one axis, summing to 1 over the tiles: ramps inside a margin or, without one, Gaussian."""
    at = np.arange(side) - starts[:, None]
    if margin is None:
        weights = np.exp(-0.5 * ((at - (length - 1) / 2) / (_DEVIATION * length)) ** 2) * ((at >= 0) & (at < length))
    else:
        from_start = np.where(starts[:, None] == 0, np.inf, at + 1)
        from_end = np.where(starts[:, None] + length == side, np.inf, length - at)
        weights = np.clip(np.minimum(from_start, from_end) - margin, 0, _BLEND)
    weights /= weights.sum(0)
    return np.stack([row[start : start + length] for row, start in zip(weights, starts, strict=True)], dtype=np.float32)


def _whole(shape: tuple[int, ...], network: Network, sliding: Sliding | None) -> list[Tiles]:
    if sliding:
        return sliding.tiles(shape, shape)
    covers = zip(shape, _tiling(shape, network), strict=True)
    return [
        Tiles(starts, _weights(side, length, starts, network.margin), len(starts)) for side, (length, starts) in covers
    ]


def voxels_at_once(network: Network, team: Team) -> int:
    """How many to gather into a batch. A card needs many to be kept busy, and a CPU no more than its caches hold."""
    if team.platform == "cpu":
        return min(_CORE_VOXELS * cores(), network.max_voxels)
    return network.max_voxels * max(runtime.memory_bytes(team.local.devices) // _CARD_BYTES, 1)


def batch_of(each: int, voxels: int) -> int:
    """A power of two, since those most often divide the count of a scan's windows."""
    return 2 ** int(math.log2(np.clip(voxels // each, 1, _LARGEST_BATCH)))


def one_pass(
    network: Network, outputs: int, mode: Mode, variables: Any, images: Float[Array, "batch x y z channel"]
) -> Float[Array, "output batch x y z"]:
    scores: Any = network.apply(variables, images, outputs, mode)
    return jnp.moveaxis(scores, -1, 0)


def logits(
    network: Network,
    outputs: int,
    mode: Mode,
    variables: Any,
    image: Float[Array, "x y z channel"],
    sliding: Sliding | None = None,
    tiles: Sequence[Tiles] | None = None,
    voxels: int = 0,
) -> Float[Array, "output x y z"]:
    """Of the whole image, or only where there are `tiles`, which go through the network in batches of `voxels`."""
    shape = image.shape[:3]
    starts, weights, used = zip(*(tiles or _whole(shape, network, sliding)), strict=True)
    lengths, count = tuple(table.shape[1] for table in weights), math.prod(used)
    if lengths == shape:
        return one_pass(network, outputs, mode, variables, image[None])[:, 0]
    batch = batch_of(math.prod(lengths), min(voxels, math.prod(table.size for table in weights)))

    def add_batch(turn: Array, total: Array) -> Array:
        numbers = turn * batch + jnp.arange(batch)
        index = jnp.unravel_index(numbers, used)
        corner, (x, y, z) = (
            [jnp.asarray(tables[axis])[index[axis]] for axis in range(3)] for tables in (starts, weights)
        )
        corners = list(zip(*map(jnp.unstack, corner), strict=True))
        images = jnp.stack([lax.dynamic_slice(image, (*at, 0), (*lengths, image.shape[3])) for at in corners])
        scores = one_pass(network, outputs, mode, variables, images)
        x *= numbers[:, None] < count  # The last batch is filled with repeats.
        scores = scores * x[:, :, None, None] * y[:, None, :, None] * z[:, None, None]
        for at, tile in zip(corners, jnp.unstack(scores, axis=1), strict=True):
            total = lax.dynamic_update_slice(total, tile + lax.dynamic_slice(total, (0, *at), tile.shape), (0, *at))
        return total

    return lax.fori_loop(0, -(-count // batch), add_batch, jnp.zeros((outputs, *shape)))


@functools.cache
def mapped(
    network: Network, outputs: int, form: str, precision: str, team: Team, sliding: Sliding | None = None
) -> Callable[..., Array]:
    """`logits` compiled for one scan on each device: `(variables, images, scans=None) -> [device, output, x, y, z]`.

    Given the shapes of the `scans` that are centred in the images, a sliding window leaves out the padding.
    """
    mode = Mode(choose_form(form, team.platform), choose_dtype(precision, team.platform))

    def one_scan(variables: Any, scan: tuple[Array, Sequence[Tiles] | None]) -> Array:
        image, tiles = scan
        return logits(network, outputs, mode, variables, image, sliding, tiles, voxels_at_once(network, team))

    compiled = team.pmap(one_scan, (None, 0))

    def run(variables: Any, images: Any, scans: Sequence[Sequence[int]] | None = None) -> Array:
        tiles = sliding.for_each(images.shape[1:4], scans) if sliding and scans else None
        return compiled(variables, (images, tiles))

    return run
