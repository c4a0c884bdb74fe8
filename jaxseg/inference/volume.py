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

from jaxseg.data.task import Shape
from jaxseg.devices.parallel import Team
from jaxseg.models import Mode, Network
from jaxseg.ops import choose_dtype, choose_form

_BLEND = 8
"""Voxels over which one tile fades into the next, beyond the margins that both discard."""


_DEVIATION = 1 / 8
"""Of a sliding window's Gaussian, over its side."""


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

    def _along(self, side: int, need: int, length: int) -> Tiles:
        skipped = (side - max(need, length)) // 2
        covered = side - 2 * skipped
        used, most = (math.ceil((span - length) / (length * (1 - self.overlap))) + 1 for span in (covered, side))
        starts = np.linspace(0, covered - length, used).round().astype(np.int32)
        weights = _weights(covered, length, starts, None)
        return Tiles(np.pad(starts + skipped, (0, most - used)), np.pad(weights, ((0, most - used), (0, 0))), used)


def _cover(side: int, count: int, network: Network) -> tuple[int, np.ndarray]:
    """The length and starts of `count` equal tiles along a side, on the network's stride."""
    step = network.multiple
    overlap = 2 * network.margin + _BLEND + step
    length = min(side, math.ceil((side + (count - 1) * overlap) / count / step) * step)
    return length, np.linspace(0, (side - length) // step, count).astype(np.int32) * step


def _tiling(shape: tuple[int, ...], network: Network) -> list[tuple[int, np.ndarray]]:
    """The cover of each axis, cutting the longest until a tile is small enough or cutting gains nothing."""
    counts = [1, 1, 1]
    while True:
        covers = [_cover(side, count, network) for side, count in zip(shape, counts, strict=True)]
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


def logits(
    network: Network,
    outputs: int,
    mode: Mode,
    variables: Any,
    image: Float[Array, "x y z channel"],
    sliding: Sliding | None = None,
    tiles: Sequence[Tiles] | None = None,
) -> Float[Array, "output x y z"]:
    """Of the whole image, or only where there are `tiles`."""

    def one_pass(image: Array) -> Array:
        scores: Any = network.apply(variables, image[None], outputs, mode)
        return jnp.moveaxis(scores, -1, 0)[:, 0]

    shape = image.shape[:3]
    starts, weights, used = zip(*(tiles or _whole(shape, network, sliding)), strict=True)
    lengths = tuple(table.shape[1] for table in weights)
    if lengths == shape:
        return one_pass(image)

    def add_tile(number: Array, total: Array) -> Array:
        index = jnp.unravel_index(number, used)
        start, (x, y, z) = (
            [jnp.asarray(tables[axis])[index[axis]] for axis in range(3)] for tables in (starts, weights)
        )
        tile = one_pass(lax.dynamic_slice(image, (*start, 0), (*lengths, image.shape[3])))
        tile = tile * x[:, None, None] * y[:, None] * z + lax.dynamic_slice(total, (0, *start), tile.shape)
        return lax.dynamic_update_slice(total, tile, (0, *start))

    return lax.fori_loop(0, math.prod(used), add_tile, jnp.zeros((outputs, *shape)))


@functools.cache
def mapped(
    network: Network, outputs: int, form: str, precision: str, team: Team, sliding: Sliding | None = None
) -> Callable[..., Array]:
    """`logits` compiled for one scan on each device: `(variables, images, scans=None) -> [device, output, x, y, z]`.

    Given the shapes of the `scans` that are centred in the images, a sliding window leaves out the padding.
    """
    mode = Mode(choose_form(form, team.platform), choose_dtype(precision, team.platform))

    def one_scan(variables: Any, image: Array, tiles: Sequence[Tiles] | None) -> Array:
        return logits(network, outputs, mode, variables, image, sliding, tiles)

    compiled = team.pmap(one_scan, (None, 0, 0))

    def run(variables: Any, images: Any, scans: Sequence[Sequence[int]] | None = None) -> Array:
        if not (sliding and scans):
            return compiled(variables, images, None)
        tiles = (sliding.tiles(images.shape[1:4], scan) for scan in scans)
        return compiled(variables, images, jax.tree.map(lambda *rows: np.stack(rows), *tiles))

    return run
