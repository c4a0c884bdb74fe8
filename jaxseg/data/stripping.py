"""Finding the brain in an MRI of a head, from all of its channels at once.

Bone and fluid are dark in at least one channel and fat is bright in T1, which leaves the brain joined to the face and
the scalp by narrow bridges only. A watershed cuts each bridge where it is thinnest. Lesions that reach the surface are
then added, whatever they look like. Lengths are in the millimetres of an adult's head, whose axes run as RAS.
"""

from collections.abc import Mapping

import numpy as np
import scipy
from jaxtyping import Bool, Float

from jaxseg.data import background
from jaxseg.errors import require

VOXEL_MM = 2.0
ADULT_ML = 1400

Volume = Float[np.ndarray, "x y z"]
Mask = Bool[np.ndarray, "x y z"]

# As shares of the brain's median intensity:
_AIR = 0.25
_BONE = 0.46
_BRIGHT = 1.3
_FAT = 1.6

_CRANIUM_MM = 130
"""From the top of the head. What lies lower is mostly face and neck."""
_PLAUSIBLE_ML = 600, 2300


def brain(channels: Mapping[str, Volume]) -> Mask:
    """With the fluid in its folds. Channels are 0 where they have no data. A plain failure is a `UserError`."""
    head = _filled(np.any([values > _AIR * background.typical(values) for values in channels.values()], 0))
    found = middle = _ellipsoid(head.shape, _centre_of_cranium(head), (40, 50, 35)) & head
    require(middle.any(), "it has no head's shape")
    channels = {name: values for name, values in channels.items() if values[middle].any()}
    depth = scipy.ndimage.distance_transform_edt(head, VOXEL_MM)
    for _ in range(3):  # Each brain gives a better centre, and the coil's shading.
        even = {name: _evened(values, found, flat=found is middle) for name, values in channels.items()}
        likeness, centre = _likeness(even), np.mean(np.nonzero(found), 1)
        tissue, scalp = likeness > 0.35, _scalp(depth, likeness, centre)
        inside, outside = _certain(depth, centre)
        found = _flooded(_smooth(likeness, 2.5), inside & _eroded(tissue, 4), outside | scalp) & tissue
        found = _largest(_opened(scipy.ndimage.binary_fill_holes(found), 4))
        require(found.any(), "nothing in it looks like a brain")
    found = _with_rim(found, even, scalp)
    found = _with_dents(_with_lesions(_filled(_eroded(_dilated(found, 8), 8)), even), found) & ~scalp
    found = _largest(_smooth(found, 3) > 0.47)
    _check(found, tissue)
    return found


def _centre_of_cranium(head: Mask) -> np.ndarray:
    areas = head.sum((0, 1))
    top = np.flatnonzero(areas >= 0.1 * areas.max())[-1]
    upper = head & (np.arange(head.shape[2]) > top - _CRANIUM_MM / VOXEL_MM)
    return np.mean(np.nonzero(upper), 1) if upper.any() else np.zeros(3)


def _evened(values: Volume, within: Mask, flat: bool) -> Volume:
    """Over the median `within`, and unless `flat`, over a quadratic that is fitted to it there."""
    within = within & (values > 0)
    values = values / np.median(values[within]) if within.any() else values
    points = np.argwhere(within & (values > _BONE) & (values < _FAT))[::7]
    if flat or len(points) < 100:
        return values

    def terms(*axes: np.ndarray) -> list[np.ndarray]:
        x, y, z = (((at - own.mean()) / 50).astype(np.float32) for at, own in zip(axes, points.T, strict=True))
        return [np.ones_like(x), x, y, z, x * y, x * z, y * z, x * x, y * y, z * z]

    weights = np.linalg.lstsq(np.transpose(terms(*points.T)), np.log(values[*points.T]))[0]
    field = sum(map(np.multiply, weights, terms(*np.indices(values.shape, sparse=True))))
    return values / np.exp(np.clip(field, -0.6, 0.5))


def _likeness(channels: Mapping[str, Volume]) -> Volume:
    """To healthy brain, from 0 to 1, in the least like of the channels that show a voxel."""
    likeness = np.any([values != 0 for values in channels.values()], 0).astype(np.float32)
    for name, values in channels.items():
        own = np.interp(values, (0.4, 0.85, 1.25, 1.65), (0, 1, 1, name not in ("t1", "t1ce")))
        np.minimum(likeness, own, out=likeness, where=values != 0)
    return likeness


def _scalp(depth: Volume, likeness: Volume, centre: np.ndarray) -> Mask:
    """The air, and all that is nearer to it than the skull usually is."""
    upper = np.s_[..., int(centre[2]) :]
    shells = np.rint(depth[upper] / VOXEL_MM).astype(int).ravel()
    profile = (np.bincount(shells, likeness[upper].ravel(), 9) / np.bincount(shells, minlength=9).clip(1))[:9]
    skull = np.flatnonzero(profile < 0.5 * profile[1:].min() + 0.25).max(initial=0)
    return depth <= min((skull - 1) * VOXEL_MM, 10) * (profile[2:].min() < 0.6)


def _certain(depth: Volume, centre: np.ndarray) -> tuple[Mask, Mask]:
    """Where tissue can only be brain, and where it cannot be, in a head that may be tilted by 20°."""
    ahead, above = ((np.indices(depth.shape, sparse=True)[axis] - centre[axis]) * VOXEL_MM for axis in (1, 2))
    cerebellum = _ellipsoid(depth.shape, centre, (55, 75, 70)) & (ahead < -15)
    inside = (depth > 22) & (_ellipsoid(depth.shape, centre, (45, 55, 30)) | cerebellum | (above > 10))
    face = above < 0.4 * ahead.clip(0) - 85
    return inside, face | ~_ellipsoid(depth.shape, centre, (95, 115, 100))


def _flooded(height: Volume, inside: Mask, outside: Mask) -> Mask:
    """The voxels that have a higher path to `inside` than to `outside`."""
    owner, height = np.pad(np.where(inside, 1, 2 * outside).astype(np.uint8), 1), np.pad(height, 1)
    steps = np.array([*owner.strides, *np.negative(owner.strides)])
    owners, heights = owner.ravel(), height.ravel()
    for level in np.linspace(0.95, 0.15, 17):
        front = np.flatnonzero((owners > 0) & (scipy.ndimage.binary_dilation((owner == 0) & (height > level)).ravel()))
        while front.size:
            near = front[:, None] + steps
            free = (owners[near] == 0) & (heights[near] > level)
            owners[near[free]] = owners[front[free.nonzero()[0]]]
            front = np.unique(near[free])
    return owner[1:-1, 1:-1, 1:-1] == 1


def _with_rim(brain: Mask, channels: Mapping[str, Volume], scalp: Mask) -> Mask:
    """Out to the bone: the cortex, which the darkest channel has thinned, and the fluid that T2 shows on it."""
    fat = np.any([channels[name] > 1.15 for name in ("t1", "t1ce") if name in channels], 0)
    lit = np.max(list(channels.values()), 0) > _BONE
    brain = scipy.ndimage.binary_dilation(brain, mask=lit & ~fat & ~scalp)
    fluid = channels.get("t2", 0 * brain) > 0.8
    return scipy.ndimage.binary_dilation(brain, iterations=4, mask=fluid & ~fat & ~scalp)


def _with_dents(brain: Mask, healthy: Mask) -> Mask:
    """A brain is convex but for its underside, so a deep dent anywhere else is a lesion."""
    upper = np.arange(brain.shape[2]) > np.nonzero(brain)[2].mean()
    dents = _hull(_opened(brain, 8)) & ~healthy & (upper | np.logical_or.accumulate(brain, 2))
    dents &= _dilated(cores := _eroded(dents, 4), 8)
    return brain | dents | _dilated(_eroded(cores, 2), 10)  # The hull is flat over a wide dent, and the skull is not.


def _with_lesions(brain: Mask, channels: Mapping[str, Volume]) -> Mask:
    """Bright masses are followed out of the surface. Bone and fat are peeled off it."""
    brightest = np.max(list(channels.values()), 0)
    fat = channels["t1"] > _BRIGHT if "t1" in channels else np.zeros_like(brain)
    brain = brain & (_eroded(brain, 4) | ((brightest > _BONE) & ~fat))
    cores = _eroded((brightest > _BRIGHT) & ~fat, 4)
    reached = scipy.ndimage.binary_dilation(cores & brain, iterations=10, mask=cores)
    return _filled(brain | _dilated(reached, 4))


def _hull(mask: Mask) -> Mask:
    """Column by column, between the facets of the convex hull."""
    surface = np.argwhere(mask & ~_eroded(mask, 2))
    require(len(surface) > 4, "what was found has not a brain's shape")
    facets = scipy.spatial.ConvexHull(surface, qhull_options="QJ").equations
    x, y = np.ogrid[: mask.shape[0], : mask.shape[1]]
    low, high = np.full(mask.shape[:2], -np.inf), np.full(mask.shape[:2], np.inf)
    for along_x, along_y, along_z, offset in facets:
        limit = (0.01 - offset - along_x * x - along_y * y) / (along_z or 1e-12)
        low, high = (low, np.minimum(high, limit)) if along_z >= 0 else (np.maximum(low, limit), high)
    z = np.arange(mask.shape[2])
    return (low[..., None] <= z) & (z <= high[..., None])


def _check(brain: Mask, tissue: Mask) -> None:
    size = brain.sum() * VOXEL_MM**3 / 1000
    low, high = _PLAUSIBLE_ML
    require(low <= size <= high, f"what was found is {size / ADULT_ML:.0%} of a brain's size")
    require(brain.sum() > 0.75 * _hull(brain).sum(), "what was found has not a brain's shape")
    shell = _dilated(brain, 4) & ~brain
    require(tissue[shell].mean() < 0.5, "no skull shows around what was found")


def _ellipsoid(shape: tuple[int, ...], centre: np.ndarray, radii: tuple[float, ...]) -> Mask:
    axes = zip(np.indices(shape, sparse=True), centre, radii, strict=True)
    return np.less_equal(sum(((at - middle) * VOXEL_MM / radius) ** 2 for at, middle, radius in axes), 1)


def _filled(mask: Mask) -> Mask:
    """Slice by slice, so that a hollow which the field of view cuts open is filled too."""
    for axis in range(3):
        plane = scipy.ndimage.generate_binary_structure(3, 1)
        np.moveaxis(plane, axis, 0)[::2] = False
        gaps, _ = scipy.ndimage.label(np.pad(~mask, 1, constant_values=True), plane)
        corners = np.moveaxis(gaps, axis, 0)[:, 0, 0]
        mask = ~np.isin(gaps, corners)[1:-1, 1:-1, 1:-1]
    return mask


def _largest(mask: Mask) -> Mask:
    pieces, _ = scipy.ndimage.label(mask)
    return mask & (pieces == np.bincount(pieces[mask], minlength=1).argmax())


def _smooth(mask: Mask, mm: float) -> Volume:
    return scipy.ndimage.gaussian_filter(mask.astype(np.float32), mm / VOXEL_MM, mode="nearest")


def _dilated(mask: Mask, mm: float) -> Mask:
    reach = int(mm / VOXEL_MM)
    return scipy.ndimage.binary_dilation(mask, _ellipsoid((2 * reach + 1,) * 3, np.full(3, reach), (mm,) * 3))


def _eroded(mask: Mask, mm: float) -> Mask:
    """Not from the edges of the field of view."""
    return ~_dilated(~mask, mm)


def _opened(mask: Mask, mm: float) -> Mask:
    return _dilated(_eroded(mask, mm), mm)
