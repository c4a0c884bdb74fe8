"""How one convolution is cut into strips that stay in cache, and shared among threads.

A slab is one group of planes of one example. A strip is some rows of a slab, or several small slabs whole. It is packed
as one flat run for each term, channel and phase, with zeros between its rows and slabs, so that a tap is an offset.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from jaxseg.ops.fused.schemes import Axis, Scheme, links, schemes
from jaxseg.ops.fused.vectors import LANES, OUTS, VECTORS

RUN = VECTORS * LANES
"""Voxels in a tile."""
CHUNK = 2 * RUN
"""Voxels that are mixed at once. Every run has room for a whole number of them."""
_STRIP_BYTES = 10**6
_STRIP_VOXELS = {True: (500, 3000), False: (500, 1000)}
"""The least and the most, by whether a strip has a halo. That is packed twice, so long strips pay."""
_ROWS_TO_A_HALO = 8
_MOST_PLANES = {4: 6, 2: 4}
"""Of a Winograd scheme, by an item's bytes. More than four would multiply bfloat16's rounding errors."""
_WEIGHT_COST = 100
"""Mixing a weight for a term costs about as much as using it on this many voxels."""
THREAD_WORK = 2**22
"""The multiplications that repay waking a thread."""


class Side(NamedTuple):
    """The source or the target, and how it is packed."""

    channels: int
    x: int
    y: int
    z: int
    phases_y: int
    phases_z: int
    planes: int
    """In a group."""


class Strips(NamedTuple):
    examples: int
    groups: int
    terms: int
    links: int
    """That each phase of the target has to each channel of the source."""
    depth: int
    """Links to all channels, rounded up to whole tiles."""
    rows: int
    slabs: int
    """In a strip."""
    per_slab: int
    in_all: int
    """The strips to a slab, and to the whole convolution."""
    reach: int
    """The rows beyond a strip that its taps read."""
    wide: int
    """From one packed row to the next."""
    lead: int
    """Where the first row of a packed source starts."""
    used: int
    """Of a packed run, by any tap of any tile."""
    size: int
    """From one run to the next."""
    by_strips: int
    by_channels: int
    """The threads share the strips, or the target's channels where the strips are too few."""


class Layout(NamedTuple):
    source: Side
    target: Side
    strips: Strips
    scheme: Scheme
    offsets: np.ndarray
    """`[target phase, channel × link]`, into a term's packed source."""
    weights: np.ndarray
    """`[term, target phase, link, tap]`: the share of each of the kernel's taps."""


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@cache
def layout(
    axes: tuple[Axis, Axis, Axis], shape: tuple[int, ...], outputs: int, item_bytes: int, threads: int
) -> Layout:
    """For a source of `shape`, which is channels, examples, x, y and z."""
    inputs, examples, *sides = shape
    cells = [side // axis.phases[0] for side, axis in zip(sides, axes, strict=True)]
    ways, area = schemes(axes[0], cells[0], _MOST_PLANES[item_bytes]), examples * cells[1] * cells[2]
    unmixed = ways[0] if all(axis.up == 1 for axis in axes) else None
    scheme = min(ways, key=lambda way: len(way.taps) * (area * len(way.reads) + _WEIGHT_COST * (way is not unmixed)))
    source, target = (
        Side(
            channels,
            *(count * axis.phases[end] for count, axis in zip(cells, axes, strict=True)),  # type: ignore[call-arg]
            axes[1].phases[end],
            axes[2].phases[end],
            planes.shape[1],
        )
        for end, (channels, planes) in enumerate([(inputs, scheme.reads), (outputs, scheme.writes)])
    )
    y, z = links(axes[1], cells[1]), links(axes[2], cells[2])
    weights = np.einsum("ta,pib,qjc->tpqijabc", scheme.taps, y.taps, z.taps)
    weights = weights.reshape(len(weights), target.phases_y * target.phases_z, -1, math.prod(weights.shape[-3:]))
    reach = int(abs(y.cell).max()), int(abs(z.cell).max())
    strips = _cut(source, target, examples, len(scheme.reads), weights.shape, reach, threads)

    along_y = y.phase * source.phases_z * strips.size + y.cell * strips.wide
    within = (along_y[:, None, :, None] + (z.phase * strips.size + z.cell)[:, None]).reshape(-1, 1, strips.links)
    channels = np.arange(inputs)[:, None] * source.phases_y * source.phases_z * strips.size
    offsets = (strips.lead + channels + within).reshape(len(within), -1)
    offsets = np.pad(offsets, [(0, 0), (0, strips.depth - offsets.shape[1])], "edge")
    return Layout(source, target, strips, scheme, offsets, weights.astype(np.float32))


def _cut(
    source: Side,
    target: Side,
    examples: int,
    groups: int,
    weights: tuple[int, ...],
    reach: tuple[int, int],
    threads: int,
) -> Strips:
    (terms, phases, count, _), slabs = weights, examples * groups
    height, wide = source.y // source.phases_y, source.z // source.phases_z + reach[1]
    runs = terms * (source.channels * source.phases_y * source.phases_z + target.channels * phases)
    products = terms * phases * count * source.channels * target.channels
    threads = min(threads, max(slabs * height * wide * (products + 16 * runs) // THREAD_WORK, 1))
    # Threads that share the channels each pack the whole source, and those that share strips each sum all gradients.
    worthwhile = slabs * height * wide // (2 * count * target.channels)
    by_strips = max(n for n in range(1, threads + 1) if threads % n == 0 and n <= max(worthwhile, 1))
    voxels = int(np.clip(_STRIP_BYTES // (4 * runs), *_STRIP_VOXELS[reach[0] > 0]))
    most = max(voxels // wide, _ROWS_TO_A_HALO * reach[0], 1)
    if most >= height and slabs >= by_strips:
        pieces = round_up(math.ceil(slabs / ((most + reach[0]) // (height + reach[0]))), by_strips)
        rows, together = height, math.ceil(slabs / pieces)
    else:
        rows, together = math.ceil(height / max(math.ceil(height / most), math.ceil(by_strips / slabs))), 1
    margin = reach[0] * wide + reach[1]
    lead, length = round_up(margin, LANES), (together * (rows + reach[0]) - reach[0]) * wide
    used = round_up(lead + max(round_up(length, RUN), round_up(length, 2 * LANES)) + margin, CHUNK)
    # An odd number of cache lines, so that the runs fall into different sets of the cache.
    size = round_up(used, 32) + 16
    depth = round_up(source.channels * count, VECTORS)
    by_channels = min(threads // by_strips, math.ceil(target.channels / OUTS))
    per_slab = math.ceil(height / rows)
    strips = (rows, together, per_slab, per_slab * math.ceil(slabs / together))
    return Strips(
        examples, groups, terms, count, depth, *strips, reach[0], wide, lead, used, size, by_strips, by_channels
    )
