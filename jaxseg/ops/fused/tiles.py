"""Arithmetic on packed runs of voxels. One tile of registers serves the convolution and both of its gradients."""

from typing import Any

from jaxseg.ops.fused import vectors as vec
from jaxseg.ops.fused.strips import CHUNK, RUN
from jaxseg.ops.fused.vectors import LANES, OUTS, VECTORS, Pointer, inlined, jitable, moved


@inlined
def _new_tile(sums: Pointer) -> None:
    for index in range(OUTS * VECTORS):
        sums[index] = vec.splat(0.0)


@inlined
def _add_products(like: Pointer, sums: Pointer, row: int, left: Any, right: Pointer) -> None:
    """To one row of the tile, which is the outer product of `OUTS` registers on the left and `VECTORS` on the right."""
    for v in range(VECTORS):
        sums[row * VECTORS + v] = vec.multiply_add_words(like, left, right[v], sums[row * VECTORS + v])


@jitable
def multiply(
    source: Pointer, offsets: Pointer, depth: int, panel: Pointer, out: Pointer, apart: int, length: int, soon: Any
) -> None:
    """`OUTS` channels of a run. A tile is those by `RUN` voxels, summed over the source's channels and links.

    Memory would be idle meanwhile, so it fetches the same voxels of two places that are needed `soon`.
    """
    sums, voxels, ((to_read, read_apart), (to_write, write_apart)) = vec.registers(), vec.registers(), soon
    for start in range(0, length, RUN):
        _new_tile(sums)
        for o in range(OUTS):
            for line in range(0, RUN, 16 * vec.per_word(to_read)):
                vec.prefetch(to_read, o * read_apart + start + line)
                vec.prefetch(to_write, o * write_apart + start + line)
        for k in range(depth):
            for v in range(VECTORS):
                voxels[v] = vec.words(moved(source, start), offsets[k] + v * LANES)
            for o in range(OUTS):
                _add_products(to_read, sums, o, vec.splat(panel[k * OUTS + o]), voxels)
        for o in range(OUTS):
            for v in range(VECTORS):
                vec.store(out, o * apart + start + v * LANES, LANES, sums[o * VECTORS + v])


@jitable
def correlate(
    source: Pointer, offsets: Pointer, depth: int, other: Pointer, apart: int, length: int, panel: Pointer
) -> None:
    """Add to the gradient of `OUTS` channels' weights. A tile is those by `VECTORS` links, summed over voxels."""
    sums, voxels = vec.registers(), vec.registers()
    for k in range(0, depth, VECTORS):
        _new_tile(sums)
        for start in range(0, length, LANES * vec.per_word(source)):
            for v in range(VECTORS):
                voxels[v] = vec.words(source, offsets[k + v] + start)
            for o in range(OUTS):
                _add_products(source, sums, o, vec.words(other, o * apart + start), voxels)
        vec.add_totals(moved(panel, k * OUTS), sums)


@jitable
def mix(
    matrix: Pointer, rows: int, columns: int, source: Pointer, apart: int, out: Pointer, out_apart: int, length: int
) -> None:
    """Each run of `out` as a sum of the source's runs, weighed by a row of the matrix."""
    sums = vec.registers()
    for start in range(0, length, CHUNK):
        for row in range(rows):
            for v in range(CHUNK // LANES):
                sums[v] = vec.splat(0.0)
            for column in range(columns):
                weight = matrix[row * columns + column]
                if weight != 0:
                    for v in range(CHUNK // LANES):
                        x = vec.words(source, column * apart + start + v * LANES)
                        sums[v] = vec.multiply_add(vec.splat(weight), x, sums[v])
            for v in range(CHUNK // LANES):
                vec.store(out, row * out_apart + start + v * LANES, LANES, sums[v])


@jitable
def as_words(runs: Pointer, channels: int, apart: int, spare: Pointer) -> Pointer:
    """bfloat16 is multiplied two channels to a word. An odd last one goes with itself, and a weight of zero."""
    if vec.per_word(runs) == 1:
        return vec.floats(runs)
    for channel in range(0, channels, 2):
        low, high = moved(runs, channel * apart), moved(runs, min(channel + 1, channels - 1) * apart)
        for at in range(0, apart, LANES):
            both = vec.pair(vec.load(low, at, LANES), vec.load(high, at, LANES))
            vec.store(spare, channel // 2 * apart + at, LANES, both)
    return spare


@jitable
def clear(floats: Pointer, count: int) -> None:
    for index in range(count):
        floats[index] = 0
