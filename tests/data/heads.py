"""Brains and heads as arrays, what tools do to them, and their preparation without files."""

from dataclasses import replace

import nibabel as nib
import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from jaxseg.data import nifti, phantoms, prepare
from jaxseg.data.preprocessing import Preprocessing

SHAPE = (44, 48, 40)


def ball(radii, centre=(0, 0, 0), shape=SHAPE):
    axes = np.ogrid[tuple(map(slice, shape))]
    sides = zip(axes, shape, centre, np.broadcast_to(radii, 3), strict=True)
    return sum(((x - (n - 1) / 2 - c) / r) ** 2 for x, n, c, r in sides) <= 1


BRAIN = ball((15, 17, 13))


def noisy(array, deviation, seed=0):
    return (array + np.random.default_rng(seed).normal(0, deviation, array.shape)).astype(np.float32)


def brain(seed=0):
    """Two skull-stripped channels with dark fluid and a bright lesion."""
    tissue = 400 + 400 * ball(5, (6, 4, 0)) - 300 * ball(5, (-3, -3, 0))
    return {name: (noisy(tissue, 20, seed + k) * BRAIN).astype(np.int16) for k, name in enumerate(("t1", "t2"))}


def with_skull(channel, bone=60, air=0):
    depth = ndimage.distance_transform_edt(~BRAIN)
    head = channel + bone * ((depth > 0) & (depth <= 2)) + 650.0 * ((depth > 2) & (depth <= 5))
    return np.hypot(noisy(head, air), noisy(0 * head, air, 1))


def ct(seed=0):
    """A head with a cyst of about 2 HU, and the cyst."""
    cyst = ball(5, (3, -2, 1))
    values = np.select([cyst, BRAIN, ball((17, 19, 15))], [2, 35, 900], -1000)
    return np.rint(noisy(values, 4, seed)).astype(np.int16), cyst


def task(channels, preprocessing=None, spacing=(1.0, 1.0, 1.0)):
    fields = {"channels": tuple(channels), "grid_channel": next(iter(channels)), "spacing": spacing}
    return replace(phantoms.TASK, preprocessing=preprocessing or Preprocessing(), **fields)


def scan(channels, preprocessing=None, spacing=(1.0, 1.0, 1.0), others=()):
    own = task(channels, preprocessing, spacing)
    headers = {name: nifti.header_in_memory(array, np.diag([*spacing, 1]), name) for name, array in channels.items()}
    return prepare.scan_of("x", prepare.Frame.of(headers, own), own, others=others)


def skulled(channels, bone, scalp, seed=0):
    """Stripped channels by name, inside that many voxels of bone and of scalp, in noisy air. Also their brain."""
    inside = ndimage.binary_fill_holes(np.any([channel != 0 for channel in channels.values()], 0))
    depth = ndimage.distance_transform_edt(~inside)
    shells = np.select([depth <= bone, depth <= bone + scalp], [0.1, 1.5], 0)
    return {
        name: np.where(inside, channel, abs(noisy(shells, 0.02, seed + k)) * np.median(channel[inside]))
        for k, (name, channel) in enumerate(channels.items())
    }, inside


def moved(array, shift, degrees):
    """Turned about its middle, and shifted by voxels."""
    turn, middle = Rotation.from_rotvec(degrees, degrees=True).as_matrix(), np.array(array.shape) / 2
    return ndimage.affine_transform(array.astype(np.float32), turn, middle - turn @ middle + shift, order=1)


def phantom(folder, margin):
    """The channels of the phantom in `folder` with a blank margin, its labels, and their affine."""
    images = {path.name[12:-7]: nib.load(path) for path in sorted(folder.iterdir())}
    arrays = {name: np.pad(image.dataobj, margin) for name, image in images.items()}
    return arrays, arrays.pop("seg"), images["seg"].affine
