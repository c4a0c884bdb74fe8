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


class Terms(NamedTuple):
    """A strip's runs in a thread's scratch, and the steps from one term, channel and phase to the next."""

    start: Pointer
    term: int
    channel: int
    phase: int


@jitable
def _strip(source: Side, cut: Strips, index: int) -> Strip:
    height = source.y // source.phases_y
    slab, row = index // cut.per_slab * cut.slabs, index % cut.per_slab * cut.rows
    slabs, count = min(cut.slabs, cut.examples * cut.groups - slab), min(cut.rows, height - row)
    length = ((slabs - 1) * (cut.rows + cut.reach) + count - 1) * cut.wide + source.z // source.phases_z
    return Strip(slab, slabs, row, count, length)


@jitable
def _run(terms: Terms, term: int, channel: int, phase: int) -> Pointer:
    return moved(terms.start, term * terms.term + channel * terms.channel + phase * terms.phase)


@jitable
def _pack(
    volume: Volume, cut: Strips, strip: Strip, channels: Any, halo: int, stage: Pointer, mix: Pointer, out: Terms
) -> None:
    """A strip of these channels, with or without the rows round it, as terms."""
    planes, length = volume.side.planes, cut.used if halo else strip.length
    tiles.clear(stage, planes * out.channel)
    for channel in channels:
        rows.read(volume, cut, strip, channel, halo * cut.reach, moved(stage, halo * cut.lead))
        for phase in range(out.channel // out.phase):
            runs = moved(stage, phase * out.phase)
            tiles.mix(mix, cut.terms, planes, runs, out.channel, _run(out, 0, channel, phase), out.term, length)


@jitable
def convolve(addresses: int, part: int, item: Any) -> None:
    at = record(addresses, Buffers, np.int64)
    cut, task = record(at.strips, Strips, np.int32), record(at.task, Task, np.int32)
    ins, outs = record(at.source_side, Side, np.int32), record(at.target_side, Side, np.int32)
    source = Volume(ins, pointer(at.source, item), pointer(at.reads, np.int32), floats(at.source_affine))
    target = Volume(outs, pointer(at.target, item), pointer(at.writes, np.int32), floats(at.target_affine))
    beside = Volume(outs, pointer(at.beside, item), target.planes, target.affine)
    phases, blocks = outs.phases_y * outs.phases_z, (outs.channels + OUTS - 1) // OUTS
    per_word, ending = vec.per_word(source.data), record(at.ending, Ending, np.int32)
    word_links = (ins.channels + per_word - 1) // per_word * cut.links

    scratch = (at.scratch + part * (task.stage + task.packed + task.paired + task.products) + 63) & -64
    stage, paired = floats(scratch), floats(scratch + task.stage + task.packed)
    apart = ins.phases_y * ins.phases_z * cut.size
    packed = Terms(pointer(scratch + task.stage, item), ins.channels * apart, apart, cut.size)
    apart = phases * cut.size
    products = Terms(moved(paired, task.paired // 4), blocks * OUTS * apart, apart, cut.size)
    # Backward, each term of the forward's input waits where that term's products will go.
    inputs = Terms(pointer(products.start, item), products.term * per_word, apart, cut.size)

    # This part's share: some of the strips, and some blocks of the target's channels.
    share, column = divmod(part, cut.by_channels)
    first, last = blocks * column // cut.by_channels, blocks * (column + 1) // cut.by_channels
    channels = range(first * OUTS, min(last * OUTS, outs.channels))
    sums = moved(floats(at.sums), share * outs.channels * cut.examples * 2)
    of_panels, panel_size = floats(at.of_panels), cut.depth * OUTS
    of_panels = moved(of_panels, share * cut.terms * phases * blocks * panel_size)
    if task.backward:
        tiles.clear(moved(sums, channels.start * cut.examples * 2), len(channels) * cut.examples * 2)
        for matrix in range(cut.terms * phases):
            tiles.clear(moved(of_panels, (matrix * blocks + first) * panel_size), (last - first) * panel_size)

    for index in range(cut.in_all * share // cut.by_strips, cut.in_all * (share + 1) // cut.by_strips):
        strip, following = _strip(ins, cut, index), _strip(ins, cut, min(index + 1, cut.in_all - 1))
        _pack(source, cut, strip, range(ins.channels), 1, stage, floats(at.before), packed)
        if task.backward:
            _pack(beside, cut, strip, channels, 0, stage, floats(at.after_transposed), inputs)

        for term in range(cut.terms):
            runs = _run(packed, term, 0, 0)
            words = tiles.as_words(runs, ins.channels, packed.channel, paired)
            # The inputs are used up before any product takes their place.
            for multiplying in range(1 - task.backward, 1 + task.writes):
                for block in range(first, last):
                    for phase in range(phases):
                        offsets = moved(pointer(at.offsets, np.int32), phase * cut.depth)
                        panel, channel = (term * phases + phase) * blocks + block, block * OUTS
                        if multiplying:
                            weights = moved(floats(at.panels), panel * word_links * OUTS)
                            out = _run(products, term, channel, phase)
                            soon = (
                                rows.place(source, cut, following, channel, term),
                                rows.place(target, cut, strip, channel, term),
                            )
                            tiles.multiply(words, offsets, word_links, weights, out, apart, strip.length, soon)
                        else:
                            other, total = _run(inputs, term, channel, phase), moved(of_panels, panel * panel_size)
                            tiles.correlate(runs, offsets, cut.depth, other, apart, strip.length, total)

        for channel in channels if task.writes else range(0):
            for phase in range(phases):
                terms, planes = _run(products, 0, channel, phase), moved(stage, phase * cut.size)
                tiles.mix(floats(at.after), outs.planes, cut.terms, terms, products.term, planes, apart, strip.length)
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
