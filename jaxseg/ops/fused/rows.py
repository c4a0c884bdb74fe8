"""Between the features in memory and a strip's runs, one channel at a time. All that is fused happens on the way."""

from typing import NamedTuple

from jaxseg.ops.fused import vectors as vec
from jaxseg.ops.fused.strips import Side, Strips
from jaxseg.ops.fused.vectors import LANES, Pointer, jitable, moved


class Strip(NamedTuple):
    slab: int
    slabs: int
    row: int
    rows: int
    length: int
    """Of its run."""


class Volume(NamedTuple):
    """Features, as a kernel finds them."""

    side: Side
    data: Pointer
    planes: Pointer
    """`[group, plane]`: which are meant."""
    affine: Pointer
    """`[channel, example]` of a scale, a shift and a floor."""


class Ending(NamedTuple):
    """What is done to the products as they are written, besides the target's own scale and shift."""

    masked: int
    """They go back through the ReLU of the features beside them, and the norm's two sums are kept."""
    added: int
    """The features beside them are added. Along each axis, each voxel of those stands for 2 ** `coarse` voxels."""
    coarse_x: int
    coarse_y: int
    coarse_z: int


@jitable
def place(volume: Volume, cut: Strips, strip: Strip, channel: int, index: int) -> tuple[Pointer, int]:
    """For prefetching: where a strip begins in one of its planes, or in the last, and the step to the next channel."""
    side, (example, group) = volume.side, divmod(strip.slab, cut.groups)
    plane = volume.planes[group * side.planes + min(index, side.planes - 1)]
    planes_before = (min(channel, side.channels - 1) * cut.examples + example) * side.x + plane
    start = moved(volume.data, (planes_before * side.y + strip.row * side.phases_y) * side.z)
    return start, cut.examples * side.x * side.y * side.z


@jitable
def read(volume: Volume, cut: Strips, strip: Strip, channel: int, reach: int, runs: Pointer) -> None:
    """Through the norm and ReLU, into runs by plane and phase. What lies outside the volume is left as it was."""
    side = volume.side
    cells, size = side.z // side.phases_z, side.x * side.y * side.z
    top, bottom = max(strip.row - reach, 0), min(strip.row + strip.rows + reach, side.y // side.phases_y)
    for slab in range(strip.slabs):
        example, group = divmod(strip.slab + slab, cut.groups)
        which = channel * cut.examples + example
        numbers = moved(volume.affine, 3 * which)
        scale, shift, floor = vec.splat(numbers[0]), vec.splat(numbers[1]), vec.splat(numbers[2])
        for index in range(side.planes):
            plane = volume.planes[group * side.planes + index]
            for phase in range(side.phases_y if 0 <= plane < side.x else 0):
                row = moved(volume.data, which * size + (plane * side.y + top * side.phases_y + phase) * side.z)
                run = moved(runs, (index * side.phases_y + phase) * side.phases_z * cut.size)
                run = moved(run, (slab * (cut.rows + cut.reach) + top - strip.row) * cut.wide)
                for _ in range(top, bottom):
                    # A row's last vector runs on with zeros, over the gap and perhaps into the next row.
                    for z in range(0, cells, LANES):
                        vec.prefetch(row, side.phases_z * z + cut.examples * size)
                        if side.phases_z == 1:
                            x = vec.at_least(vec.multiply_add(vec.load(row, z, cells - z), scale, shift), floor)
                            vec.store(run, z, LANES, x if cells - z >= LANES else vec.first(x, cells - z))
                            continue
                        left = side.z - 2 * z
                        both = vec.unzip(vec.load(row, 2 * z, left), vec.load(row, 2 * z + LANES, left - LANES))
                        for k in range(2):
                            x = vec.at_least(vec.multiply_add(both[k], scale, shift), floor)
                            vec.store(run, k * cut.size + z, LANES, vec.first(x, cells - z))
                    row, run = moved(row, side.phases_y * side.z), moved(run, cut.wide)


@jitable
def write(
    volume: Volume,
    cut: Strips,
    strip: Strip,
    channel: int,
    runs: Pointer,
    ending: Ending,
    beside: Pointer,
    sums: Pointer,
) -> None:
    """From runs by plane and phase."""
    side = volume.side
    size = side.x * side.y * side.z
    near_x, near_y, near_z = side.x >> ending.coarse_x, side.y >> ending.coarse_y, side.z >> ending.coarse_z
    next_channel = cut.examples * near_x * near_y * near_z
    for slab in range(strip.slabs):
        example, group = divmod(strip.slab + slab, cut.groups)
        which = channel * cut.examples + example
        scale, shift = vec.splat(volume.affine[3 * which]), vec.splat(volume.affine[3 * which + 1])
        of_shift, of_scale = vec.splat(0.0), vec.splat(0.0)
        for index in range(side.planes):
            plane = volume.planes[group * side.planes + index]
            for phase in range(side.phases_y if plane < side.x else 0):
                run = moved(runs, (index * side.phases_y + phase) * side.phases_z * cut.size)
                run = moved(run, slab * (cut.rows + cut.reach) * cut.wide)
                for cell in range(strip.row, strip.row + strip.rows):
                    y = cell * side.phases_y + phase
                    row = moved(volume.data, which * size + (plane * side.y + y) * side.z)
                    near_row = (which * near_x + (plane >> ending.coarse_x)) * near_y + (y >> ending.coarse_y)
                    near = moved(beside, near_row * near_z)
                    for z in range(0, side.z, LANES):
                        vec.prefetch(row, z + cut.examples * size)
                        if side.phases_z == 1:
                            value = vec.words(run, z)
                        else:
                            value = vec.interleave(vec.words(run, z >> 1), vec.words(run, cut.size + (z >> 1)))
                        if ending.masked:
                            x = vec.load(near, z, side.z - z)
                            value = vec.where_positive(vec.multiply_add(x, scale, shift), vec.first(value, side.z - z))
                            of_shift, of_scale = vec.add(value, of_shift), vec.multiply_add(value, x, of_scale)
                            value = vec.multiply(value, scale)
                        elif ending.added:
                            at = z >> ending.coarse_z
                            vec.prefetch(near, at + next_channel)
                            x = vec.load(near, at, near_z - at)
                            value = vec.add(vec.add(value, shift), vec.interleave(x, x) if ending.coarse_z else x)
                        else:
                            value = vec.add(value, shift)
                        vec.store(row, z, side.z - z, value)
                    run = moved(run, cut.wide)
        if ending.masked:
            sums[2 * which] += vec.total(of_shift)
            sums[2 * which + 1] += vec.total(of_scale)
