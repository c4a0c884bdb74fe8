"""The CPU's kernels, which Numba compiles once for all shapes. They trust their tables: `calls.py` checks the shapes.

For each strip, `convolve` reads the source through its norm and ReLU, mixes its planes into terms, multiplies each term
by its weights, mixes the products back into planes and writes them with the bias and the residual. Backward it does the
same from the cotangent, and on the way multiplies each term by the forward's input for the weights' gradient.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxseg.ops.fused import rows, tiles
from jaxseg.ops.fused import vectors as vec
from jaxseg.ops.fused.rows import Ending, Strip, Volume
from jaxseg.ops.fused.strips import Side, Strips
from jaxseg.ops.fused.vectors import LANES, OUTS, Pointer, floats, jitable, moved, pointer, record


class Task(NamedTuple):
    backward: int
    writes: int
    """0 when only the weights need a gradient, as in the layer that reads the image."""
    stage: int
    packed: int
    paired: int
    products: int
    """The bytes of each part of a thread's scratch."""


class Buffers(NamedTuple):
    """`convolve`'s operands and then its results: arrays outside the kernel, and their addresses inside."""

    source_side: Any
    target_side: Any
    strips: Any
    task: Any
    ending: Any
    reads: Any
    writes: Any
    offsets: Any
    before: Any
    after: Any
    after_transposed: Any
    panels: Any
    source: Any
    source_affine: Any
    target_affine: Any
    beside: Any
    """Forward, the residual. Backward, the forward's input."""
    target: Any
    sums: Any
    of_panels: Any
    scratch: Any


@jitable
def _strip(source: Side, cut: Strips, index: int) -> Strip:
    height = source.y // source.phases_y
    slab, row = index // cut.per_slab * cut.slabs, index % cut.per_slab * cut.rows
    slabs, count = min(cut.slabs, cut.examples * cut.groups - slab), min(cut.rows, height - row)
    length = ((slabs - 1) * (cut.rows + cut.reach) + count - 1) * cut.wide + source.z // source.phases_z
    return Strip(slab, slabs, row, count, length)


@jitable
def convolve(addresses: int, part: int, item: Any) -> None:
    at = record(addresses, Buffers, np.int64)
    cut, task = record(at.strips, Strips, np.int32), record(at.task, Task, np.int32)
    ins, outs = record(at.source_side, Side, np.int32), record(at.target_side, Side, np.int32)
    ending, offsets = record(at.ending, Ending, np.int32), pointer(at.offsets, np.int32)
    source = Volume(ins, pointer(at.source, item), pointer(at.reads, np.int32), floats(at.source_affine))
    target = Volume(outs, pointer(at.target, item), pointer(at.writes, np.int32), floats(at.target_affine))
    beside = Volume(outs, pointer(at.beside, item), target.planes, target.affine)

    scratch = (at.scratch + part * (task.stage + task.packed + task.paired + task.products) + 63) & -64
    stage, packed = floats(scratch), pointer(scratch + task.stage, item)
    paired = floats(scratch + task.stage + task.packed)
    products = floats(scratch + task.stage + task.packed + task.paired)
    # Runs lie by term, channel and phase.
    phases, blocks = outs.phases_y * outs.phases_z, (outs.channels + OUTS - 1) // OUTS
    in_apart, out_apart = ins.phases_y * ins.phases_z * cut.size, phases * cut.size
    in_term, out_term = ins.channels * in_apart, blocks * OUTS * out_apart
    depth = (ins.channels + vec.per_word(packed) - 1) // vec.per_word(packed) * cut.links

    # This part's share: some of the strips, and some blocks of the target's channels.
    share, column = divmod(part, cut.by_channels)
    strips = range(cut.in_all * share // cut.by_strips, cut.in_all * (share + 1) // cut.by_strips)
    first, last = blocks * column // cut.by_channels, blocks * (column + 1) // cut.by_channels
    channels = range(first * OUTS, min(last * OUTS, outs.channels))
    sums = moved(floats(at.sums), share * outs.channels * cut.examples * 2)
    of_panels = moved(floats(at.of_panels), share * cut.terms * phases * blocks * cut.depth * OUTS)
    if task.backward:
        tiles.clear(moved(sums, channels.start * cut.examples * 2), len(channels) * cut.examples * 2)
        for matrix in range(cut.terms * phases):
            tiles.clear(
                moved(of_panels, (matrix * blocks + first) * cut.depth * OUTS), (last - first) * cut.depth * OUTS
            )

    for index in strips:
        strip, following = _strip(ins, cut, index), _strip(ins, cut, min(index + 1, cut.in_all - 1))
        tiles.clear(stage, ins.planes * in_apart)
        for channel in range(ins.channels):
            rows.read(source, cut, strip, channel, cut.reach, moved(stage, cut.lead))
            for run in range(0, in_apart, cut.size):
                terms = moved(packed, channel * in_apart + run)
                tiles.mix(
                    floats(at.before), cut.terms, ins.planes, moved(stage, run), in_apart, terms, in_term, cut.used
                )

        if task.backward:
            # Each term of the forward's input waits where that term's products will go.
            tiles.clear(stage, outs.planes * out_apart)
            matrix_t, apart = floats(at.after_transposed), out_term * vec.per_word(packed)
            for channel in channels:
                rows.read(beside, cut, strip, channel, 0, stage)
                for run in range(0, out_apart, cut.size):
                    terms = moved(pointer(products, item), channel * out_apart + run)
                    tiles.mix(
                        matrix_t, cut.terms, outs.planes, moved(stage, run), out_apart, terms, apart, strip.length
                    )

        for term in range(cut.terms):
            runs, results = moved(packed, term * in_term), moved(products, term * out_term)
            for panel in range(first * phases, last * phases if task.backward else 0):
                block, phase = divmod(panel, phases)
                other = moved(pointer(results, item), block * OUTS * out_apart + phase * cut.size)
                total = moved(of_panels, ((term * phases + phase) * blocks + block) * cut.depth * OUTS)
                tiles.correlate(
                    runs, moved(offsets, phase * cut.depth), cut.depth, other, out_apart, strip.length, total
                )
            words = tiles.as_words(runs, ins.channels, in_apart, paired)
            for panel in range(first * phases, last * phases if task.writes else 0):
                block, phase = divmod(panel, phases)
                weights = moved(floats(at.panels), ((term * phases + phase) * blocks + block) * depth * OUTS)
                out = moved(results, block * OUTS * out_apart + phase * cut.size)
                to_read = rows.start(source, cut, following, block * OUTS, term)
                to_write = rows.start(target, cut, strip, block * OUTS, term)
                soon = to_read, cut.examples * ins.x * ins.y * ins.z, to_write, cut.examples * outs.x * outs.y * outs.z
                tiles.multiply(
                    words, moved(offsets, phase * cut.depth), depth, weights, out, out_apart, strip.length, soon
                )

        for channel in channels if task.writes else range(0):
            for run in range(0, out_apart, cut.size):
                results, planes = moved(products, channel * out_apart + run), moved(stage, run)
                tiles.mix(floats(at.after), outs.planes, cut.terms, results, out_term, planes, out_apart, strip.length)
            rows.write(target, cut, strip, channel, stage, ending, beside.data, sums)


class Summands(NamedTuple):
    sizes: Any
    """The parts, the rows, and a row's planes and their area."""
    a: Any
    b: Any
    sums: Any


_BLOCK = 4096
"""Voxels that are summed in float32. The blocks are summed in float64."""


@jitable
def sum_up(addresses: int, part: int, item: Any) -> None:
    """Σa and Σab over this part's stretch of each row."""
    at = record(addresses, Summands, np.int64)
    sizes, a, b = pointer(at.sizes, np.int32), pointer(at.a, item), pointer(at.b, item)
    parts, count, voxels = sizes[0], sizes[1], sizes[2] * sizes[3]
    out: Pointer = moved(floats(at.sums), 2 * part * count)
    for row in range(count):
        of_a, of_ab, end = 0.0, 0.0, row * voxels + voxels * (part + 1) // parts
        for start in range(row * voxels + voxels * part // parts, end, _BLOCK):
            plain, product = vec.splat(0.0), vec.splat(0.0)
            for index in range(start, min(start + _BLOCK, end), LANES):
                x = vec.load(a, index, min(end - index, LANES))
                product = vec.add(vec.multiply(x, vec.load(b, index, min(end - index, LANES))), product)
                plain = vec.add(x, plain)
            of_a, of_ab = of_a + vec.total(plain), of_ab + vec.total(product)
        out[2 * row], out[2 * row + 1] = of_a, of_ab


ALL = (convolve, sum_up)
