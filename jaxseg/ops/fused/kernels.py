"""The CPU's kernels, which Numba compiles once for all shapes. They trust their tables: `calls.py` checks the shapes.

For each strip, `convolve` packs the source through its norm and ReLU, mixes its planes into terms, multiplies each term
by its weights tile by tile, mixes the products back into planes and writes them with the bias and the residual.
Backward it does the same from the cotangent, and on the way multiplies the packed terms by the forward's input, tile by
tile again, for the weights' gradient.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxseg.ops.fused.ffi import jitable
from jaxseg.ops.fused.strips import CHUNK, RUN, Side, Strips
from jaxseg.ops.fused.vectors import (
    LANES,
    OUTS,
    VECTORS,
    add,
    add_totals,
    at_least,
    first,
    interleave,
    load,
    moved,
    multiply,
    multiply_add,
    multiply_add_words,
    pair,
    per_word,
    pointer,
    prefetch,
    record,
    registers,
    splat,
    store,
    total,
    unzip,
    where_positive,
    words,
)


class Wanted(NamedTuple):
    backward: int
    rectified: int
    """Whether the forward's input goes through a norm and ReLU."""
    residual: int
    target: int
    """Backward, the image needs no gradient."""
    stage: int
    packed: int
    paired: int
    products: int
    """The bytes of each part of a thread's scratch."""


class Strip(NamedTuple):
    slab: int
    slabs: int
    row: int
    rows: int
    length: int
    """Of its run."""


@jitable
def _add_products(like: Any, sums: Any, out: int, left: Any, right: Any) -> None:
    """One row of the tile, which is the outer product of `OUTS` registers and `VECTORS` others."""
    for v in range(VECTORS):
        sums[out * VECTORS + v] = multiply_add_words(like, left, right[v], sums[out * VECTORS + v])


@jitable
def _multiply(like: Any, source: Any, offsets: Any, depth: int, weights: Any, out: Any, size: int, length: int) -> None:
    """`OUTS` channels of a run: each tile is those by `RUN` voxels, summed over channels and links."""
    sums, voxels = registers(), registers()
    for start in range(0, length, RUN):
        for index in range(OUTS * VECTORS):
            sums[index] = splat(0.0)
        here = moved(source, start)
        for k in range(depth):
            for v in range(VECTORS):
                voxels[v] = words(here, offsets[k] + v * LANES)
            for o in range(OUTS):
                _add_products(like, sums, o, splat(weights[k * OUTS + o]), voxels)
        for o in range(OUTS):
            for v in range(VECTORS):
                store(out, o * size + start + v * LANES, LANES, sums[o * VECTORS + v])


@jitable
def _correlate(source: Any, offsets: Any, depth: int, other: Any, size: int, length: int, out: Any) -> None:
    """Add to the gradient of `OUTS` channels' weights: each tile is those by `VECTORS` links, summed over voxels."""
    sums, voxels = registers(), registers()
    for k in range(0, depth, VECTORS):
        for index in range(OUTS * VECTORS):
            sums[index] = splat(0.0)
        for start in range(0, length, LANES * per_word(source)):
            for v in range(VECTORS):
                voxels[v] = words(source, offsets[k + v] + start)
            for o in range(OUTS):
                _add_products(source, sums, o, words(other, o * size + start), voxels)
        add_totals(moved(out, k * OUTS), sums)


@jitable
def _mix(matrix: Any, rows: int, columns: int, source: Any, apart: int, out: Any, out_apart: int, length: int) -> None:
    """Each run of `out` as a sum of the source's runs, weighed by a row of the matrix."""
    sums = registers()
    for start in range(0, length, CHUNK):
        for row in range(rows):
            for v in range(CHUNK // LANES):
                sums[v] = splat(0.0)
            for column in range(columns):
                weight = matrix[row * columns + column]
                if weight != 0:
                    for v in range(CHUNK // LANES):
                        x = words(source, column * apart + start + v * LANES)
                        sums[v] = multiply_add(splat(weight), x, sums[v])
            for v in range(CHUNK // LANES):
                store(out, row * out_apart + start + v * LANES, LANES, sums[v])


@jitable
def _stage(
    side: Side, cut: Strips, strip: Strip, planes: Any, x: Any, channel: int, affine: Any, reach: int, stage: Any
) -> None:
    """One channel's planes as runs, by plane and phase. What lies outside the volume is left as it was: zeros."""
    cells, volume = side.z // side.phases_z, side.x * side.y * side.z
    top, bottom = max(strip.row - reach, 0), min(strip.row + strip.rows + reach, side.y // side.phases_y)
    for slab in range(strip.slabs):
        example, group = divmod(strip.slab + slab, cut.groups)
        numbers = moved(affine, 3 * (channel * cut.examples + example))
        scale, shift, floor = splat(numbers[0]), splat(numbers[1]), splat(numbers[2])
        for index in range(side.planes):
            plane = planes[group * side.planes + index]
            if not 0 <= plane < side.x:
                continue
            for phase in range(side.phases_y):
                row = moved(x, (channel * cut.examples + example) * volume)
                row = moved(row, (plane * side.y + top * side.phases_y + phase) * side.z)
                out = moved(stage, (index * side.phases_y + phase) * side.phases_z * cut.size)
                out = moved(out, (slab * (cut.rows + cut.reach) + top - strip.row) * cut.wide)
                for _ in range(top, bottom):
                    # The last vector of a row runs on with zeros, over the gap and perhaps into the next row.
                    if side.phases_z == 1:
                        for z in range(0, cells, LANES):
                            prefetch(row, z + cut.examples * volume)
                            value = at_least(multiply_add(load(row, z, cells - z), scale, shift), floor)
                            store(out, z, LANES, value if cells - z >= LANES else first(value, cells - z))
                    else:
                        for z in range(0, cells, LANES):
                            prefetch(row, 2 * z + cut.examples * volume)
                            left = side.z - 2 * z
                            both = unzip(load(row, 2 * z, left), load(row, 2 * z + LANES, left - LANES))
                            for k in range(2):
                                value = at_least(multiply_add(both[k], scale, shift), floor)
                                store(out, k * cut.size + z, LANES, first(value, cells - z))
                    row, out = moved(row, side.phases_y * side.z), moved(out, cut.wide)


@jitable
def _write(
    side: Side,
    cut: Strips,
    strip: Strip,
    wanted: Wanted,
    planes: Any,
    stage: Any,
    channel: int,
    bias: float,
    beside: Any,
    affine: Any,
    target: Any,
    sums: Any,
) -> None:
    """One channel's planes, from runs. Backward they pass back through the ReLU and the norm, whose sums are kept."""
    volume, masked = side.x * side.y * side.z, wanted.backward and wanted.rectified
    for slab in range(strip.slabs):
        example, group = divmod(strip.slab + slab, cut.groups)
        which = channel * cut.examples + example
        scale, shift = (splat(affine[3 * which]), splat(affine[3 * which + 1])) if masked else (splat(1.0), splat(bias))
        of_shift, of_scale = splat(0.0), splat(0.0)
        for index in range(side.planes):
            plane = planes[group * side.planes + index]
            if plane >= side.x:
                continue
            for phase in range(side.phases_y):
                at = which * volume + (plane * side.y + strip.row * side.phases_y + phase) * side.z
                run = moved(stage, (index * side.phases_y + phase) * side.phases_z * cut.size)
                run = moved(run, slab * (cut.rows + cut.reach) * cut.wide)
                for _ in range(strip.rows):
                    for z in range(0, side.z, LANES):
                        prefetch(target, at + z + cut.examples * volume)
                        if side.phases_z == 1:
                            value = words(run, z)
                        else:
                            value = interleave(words(run, z // 2), words(run, cut.size + z // 2))
                        if masked:
                            x = load(beside, at + z, side.z - z)
                            value = where_positive(multiply_add(x, scale, shift), first(value, side.z - z))
                            of_shift, of_scale = add(value, of_shift), multiply_add(value, x, of_scale)
                            value = multiply(value, scale)
                        elif wanted.residual:
                            prefetch(beside, at + z + cut.examples * volume)
                            value = add(add(value, shift), load(beside, at + z, side.z - z))
                        else:
                            value = add(value, shift)
                        store(target, at + z, side.z - z, value)
                    at, run = at + side.phases_y * side.z, moved(run, cut.wide)
        if masked:
            sums[2 * which] += total(of_shift)
            sums[2 * which + 1] += total(of_scale)


@jitable
def _clear(floats: Any, count: int) -> None:
    for index in range(count):
        floats[index] = 0


@jitable
def _pair_up(packed: Any, channels: int, apart: int, paired: Any) -> None:
    """bfloat16 is multiplied two channels to a word. An odd last one goes with itself, and a weight of zero."""
    for channel in range(0, channels, 2):
        low, high = moved(packed, channel * apart), moved(packed, min(channel + 1, channels - 1) * apart)
        for at in range(0, apart, LANES):
            store(paired, channel // 2 * apart + at, LANES, pair(load(low, at, LANES), load(high, at, LANES)))


@jitable
def convolve(buffers: Any, part: int, item: Any) -> None:
    source, target = record(buffers[0], Side), record(buffers[1], Side)
    cut, wanted = record(buffers[2], Strips), record(buffers[3], Wanted)
    reads, writes, offsets = pointer(buffers[4], np.int32), pointer(buffers[5], np.int32), pointer(buffers[6], np.int32)
    before, after = pointer(buffers[7], np.float32), pointer(buffers[8], np.float32)
    after_transposed, weights = pointer(buffers[9], np.float32), pointer(buffers[10], np.float32)
    x, x_affine = pointer(buffers[11], item), pointer(buffers[12], np.float32)
    beside, beside_affine = pointer(buffers[13], item), pointer(buffers[14], np.float32)
    bias, y = pointer(buffers[15], np.float32), pointer(buffers[16], item)
    sums, gradient = pointer(buffers[17], np.float32), pointer(buffers[18], np.float32)
    scratch = buffers[19] + part * (wanted.stage + wanted.packed + wanted.paired + wanted.products) + 63 & -64
    stage, packed = pointer(scratch, np.float32), pointer(scratch + wanted.stage, item)
    paired = pointer(scratch + wanted.stage + wanted.packed, np.float32)
    products = scratch + wanted.stage + wanted.packed + wanted.paired

    share, channel_share = divmod(part, cut.by_channels)
    blocks, phases = (target.channels + OUTS - 1) // OUTS, target.phases_y * target.phases_z
    block_from, block_to = blocks * channel_share // cut.by_channels, blocks * (channel_share + 1) // cut.by_channels
    channel_from, channel_to = block_from * OUTS, min(block_to * OUTS, target.channels)
    source_apart, target_apart = source.phases_y * source.phases_z * cut.size, phases * cut.size
    source_term, target_term = source.channels * source_apart, blocks * OUTS * target_apart
    depth = (source.channels + per_word(x) - 1) // per_word(x) * cut.links
    sums = moved(sums, share * target.channels * cut.examples * 2)
    gradient = moved(gradient, share * cut.terms * phases * blocks * cut.depth * OUTS)
    if wanted.backward:
        _clear(moved(sums, channel_from * cut.examples * 2), (channel_to - channel_from) * cut.examples * 2)
        for matrix in range(cut.terms * phases):
            mine = moved(gradient, (matrix * blocks + block_from) * cut.depth * OUTS)
            _clear(mine, (block_to - block_from) * cut.depth * OUTS)

    height = source.y // source.phases_y
    per_slab, slabs = (height + cut.rows - 1) // cut.rows, cut.examples * cut.groups
    count = (slabs + cut.slabs - 1) // cut.slabs * per_slab
    for index in range(count * share // cut.by_strips, count * (share + 1) // cut.by_strips):
        slab, row = index // per_slab * cut.slabs, index % per_slab * cut.rows
        together, rows = min(cut.slabs, slabs - slab), min(cut.rows, height - row)
        length = ((together - 1) * (cut.rows + cut.reach) + rows - 1) * cut.wide + source.z // source.phases_z
        strip = Strip(slab, together, row, rows, length)

        _clear(stage, source.planes * source_apart)
        for channel in range(source.channels):
            _stage(source, cut, strip, reads, x, channel, x_affine, cut.reach, moved(stage, cut.lead))
            for at in range(0, source_apart, cut.size):
                out = moved(packed, channel * source_apart + at)
                _mix(before, cut.terms, source.planes, moved(stage, at), source_apart, out, source_term, cut.used)
        if wanted.backward:
            # Each term of the forward's input waits where that term's products will go.
            _clear(stage, target.planes * target_apart)
            for channel in range(channel_from, channel_to):
                _stage(target, cut, strip, writes, beside, channel, beside_affine, 0, stage)
                for at in range(0, target_apart, cut.size):
                    out = moved(pointer(products, item), channel * target_apart + at)
                    apart = target_term * per_word(x)
                    _mix(after_transposed, cut.terms, target.planes, moved(stage, at), target_apart, out, apart, length)

        for term in range(cut.terms):
            runs, place = moved(packed, term * source_term), products + 4 * term * target_term
            if wanted.backward:
                for block in range(block_from, block_to):
                    for phase in range(phases):
                        other = moved(pointer(place, item), block * OUTS * target_apart + phase * cut.size)
                        out = moved(gradient, ((term * phases + phase) * blocks + block) * cut.depth * OUTS)
                        _correlate(runs, moved(offsets, phase * cut.depth), cut.depth, other, target_apart, length, out)
            if not wanted.target:
                continue
            if per_word(x) == 2:
                _pair_up(runs, source.channels, source_apart, paired)
            run_words = (
                paired if per_word(x) == 2 else pointer(scratch + wanted.stage + 4 * term * source_term, np.float32)
            )
            for block in range(block_from, block_to):
                for phase in range(phases):
                    panel = moved(weights, ((term * phases + phase) * blocks + block) * depth * OUTS)
                    out = moved(pointer(place, np.float32), block * OUTS * target_apart + phase * cut.size)
                    _multiply(x, run_words, moved(offsets, phase * cut.depth), depth, panel, out, target_apart, length)

        for channel in range(channel_from, channel_to if wanted.target else 0):
            for at in range(0, target_apart, cut.size):
                runs = moved(pointer(products, np.float32), channel * target_apart + at)
                _mix(after, target.planes, cut.terms, runs, target_term, moved(stage, at), target_apart, length)
            _write(target, cut, strip, wanted, writes, stage, channel, bias[channel], beside, beside_affine, y, sums)


@jitable
def sum_up(buffers: Any, part: int, item: Any) -> None:
    """Σa and Σab over this part's planes of each row, in blocks so that float32 loses little."""
    sizes, a, b = pointer(buffers[0], np.int32), pointer(buffers[1], item), pointer(buffers[2], item)
    parts, rows, planes, area = sizes[0], sizes[1], sizes[2], sizes[3]
    out, sums, voxels = pointer(buffers[3], np.float32), registers(), planes * area
    for row in range(rows):
        plain, product, end = 0.0, 0.0, row * voxels + voxels * (part + 1) // parts
        for start in range(row * voxels + voxels * part // parts, end, 4096):
            for index in range(8):
                sums[index] = splat(0.0)
            for at in range(start, min(start + 4096, end), 4 * LANES):
                for v in range(4):
                    x = load(a, at + v * LANES, min(end - at, 4 * LANES) - v * LANES)
                    y = load(b, at + v * LANES, min(end - at, 4 * LANES) - v * LANES)
                    sums[v], sums[4 + v] = add(x, sums[v]), multiply_add(x, y, sums[4 + v])
            plain += total(add(add(sums[0], sums[1]), add(sums[2], sums[3])))
            product += total(add(add(sums[4], sums[5]), add(sums[6], sums[7])))
        out[2 * (part * rows + row)], out[2 * (part * rows + row) + 1] = plain, product


ALL = (convolve, sum_up)
