"""Logits for whole volumes: in one pass or, past the network's limit, in blended tiles."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxseg.models import Mode, Network
from jaxseg.ops import choose_form
from jaxseg.parallel import Team

_BLEND = 8
"""Voxels over which one tile fades into the next, beyond the margins that both discard."""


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


def _weights(side: int, length: int, starts: np.ndarray, margin: int) -> np.ndarray:
    """`[tile, voxel]` along one axis, summing to 1 over the tiles."""
    at = np.arange(side)
    from_start = np.where(starts[:, None] == 0, np.inf, at - starts[:, None] + 1)
    from_end = np.where(starts[:, None] + length == side, np.inf, starts[:, None] + length - at)
    weights = np.clip(np.minimum(from_start, from_end) - margin, 0, _BLEND)
    weights /= weights.sum(0)
    return np.stack([row[start : start + length] for row, start in zip(weights, starts, strict=True)], dtype=np.float32)


def logits(
    network: Network, classes: int, mode: Mode, variables: Any, image: Float[Array, "x y z channel"]
) -> Float[Array, "class x y z"]:
    def one_pass(image: Array) -> Array:
        scores: Any = network.apply(variables, image[None], classes, mode)
        return jnp.moveaxis(scores, -1, 0)[:, 0]

    shape = image.shape[:3]
    covers = _tiling(shape, network)
    lengths = tuple(length for length, _ in covers)
    if lengths == shape:
        return one_pass(image)
    weights = [jnp.asarray(_weights(side, *cover, network.margin)) for side, cover in zip(shape, covers, strict=True)]

    def add_tile(total: Array, index: Array) -> tuple[Array, None]:
        start = [jnp.asarray(starts)[index[axis]] for axis, (_, starts) in enumerate(covers)]
        x, y, z = (table[index[axis]] for axis, table in enumerate(weights))
        tile = one_pass(lax.dynamic_slice(image, (*start, 0), (*lengths, image.shape[3])))
        tile = tile * x[:, None, None] * y[:, None] * z + lax.dynamic_slice(total, (0, *start), tile.shape)
        return lax.dynamic_update_slice(total, tile, (0, *start)), None

    tiles = jnp.array(list(itertools.product(*(range(len(starts)) for _, starts in covers))))
    return lax.scan(add_tile, jnp.zeros((classes, *shape)), tiles)[0]


@functools.cache
def mapped(network: Network, classes: int, form: str, precision: str, team: Team) -> Callable[[Any, Any], Array]:
    """`logits` compiled for one scan on each device: `(variables, images) -> [device, class, x, y, z]`."""
    mode = Mode(choose_form(form, team.platform), jnp.dtype(precision))
    return team.pmap(functools.partial(logits, network, classes, mode), (None, 0))
