"""Logits for whole volumes: in one pass, in blended tiles past the network's limit, or by sliding window."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxseg.data.task import Shape
from jaxseg.devices.parallel import Team
from jaxseg.models import Mode, Network
from jaxseg.ops import choose_dtype, choose_form

_BLEND = 8
"""Voxels over which one tile fades into the next, beyond the margins that both discard."""


_DEVIATION = 1 / 8
"""Of a sliding window's Gaussian, over its side."""


@dataclass(frozen=True)
class Sliding:
    """Windows of the size trained on, which instance norm needs if it is to see the statistics that it learnt with."""

    patch: Shape
    overlap: float

    def covers(self, shape: tuple[int, ...]) -> list[tuple[int, np.ndarray]]:
        covers = []
        for side, length in zip(shape, map(min, shape, self.patch), strict=True):
            count = math.ceil((side - length) / (length * (1 - self.overlap))) + 1
            covers.append((length, np.linspace(0, side - length, count).round().astype(np.int32)))
        return covers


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


def logits(
    network: Network,
    outputs: int,
    mode: Mode,
    variables: Any,
    image: Float[Array, "x y z channel"],
    sliding: Sliding | None = None,
) -> Float[Array, "output x y z"]:
    def one_pass(image: Array) -> Array:
        scores: Any = network.apply(variables, image[None], outputs, mode)
        return jnp.moveaxis(scores, -1, 0)[:, 0]

    shape = image.shape[:3]
    covers, margin = (sliding.covers(shape), None) if sliding else (_tiling(shape, network), network.margin)
    lengths = tuple(length for length, _ in covers)
    if lengths == shape:
        return one_pass(image)
    weights = [jnp.asarray(_weights(side, *cover, margin)) for side, cover in zip(shape, covers, strict=True)]

    def add_tile(total: Array, index: Array) -> tuple[Array, None]:
        start = [jnp.asarray(starts)[index[axis]] for axis, (_, starts) in enumerate(covers)]
        x, y, z = (table[index[axis]] for axis, table in enumerate(weights))
        tile = one_pass(lax.dynamic_slice(image, (*start, 0), (*lengths, image.shape[3])))
        tile = tile * x[:, None, None] * y[:, None] * z + lax.dynamic_slice(total, (0, *start), tile.shape)
        return lax.dynamic_update_slice(total, tile, (0, *start)), None

    tiles = jnp.array(list(itertools.product(*(range(len(starts)) for _, starts in covers))))
    return lax.scan(add_tile, jnp.zeros((outputs, *shape)), tiles)[0]


@functools.cache
def mapped(
    network: Network, outputs: int, form: str, precision: str, team: Team, sliding: Sliding | None = None
) -> Callable[[Any, Any], Array]:
    """`logits` compiled for one scan on each device: `(variables, images) -> [device, output, x, y, z]`."""
    mode = Mode(choose_form(form, team.platform), choose_dtype(precision, team.platform))
    return team.pmap(functools.partial(logits, network, outputs, mode, sliding=sliding), (None, 0))
