"""What scanners do to intensities. Images are standardised and channels first, with settings for each channel."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Integer, PRNGKeyArray

from jaxseg.data.task import IGNORED
from jaxseg.sampling.fusion import settle

Image = Float[Array, "channel x y z"]
Setting = Float[Array, "channel 1 1 1"]
ByAxis = Float[Array, "axis channel"]

BLACK = -3.0
"""About where no signal lies in a standardised MR image of the brain. Gains and powers act from there."""


def tissue(image: Image) -> Bool[Array, "x y z"]:
    return reduce(jnp.logical_or, (channel != 0 for channel in jnp.unstack(image)))


def mean_within(image: Image, voxels: Bool[Array, "x y z"]) -> Setting:
    return jnp.where(voxels, image, 0).sum((1, 2, 3), keepdims=True) / jnp.maximum(voxels.sum(), 1)


def blur(
    image: Image,
    deviation: Setting | np.ndarray,
    most: float,
    stored: DTypeLike = jnp.float32,
    axes: Sequence[int] = (0, 1, 2),
) -> Image:
    """A Gaussian of a deviation up to `most`, weighted over the voxels that the image has.

    It takes a sweep for each axis, and is kept as `stored` between them.
    """
    reach = math.ceil(3 * most)
    weights = {step: math.e ** (-0.5 * step**2 / (deviation**2 + 1e-6)) for step in range(1, reach + 1)}

    def sweep(padded: Any, axis: int) -> Any:
        def moved(step: int) -> Any:
            return padded[*[slice(None)] * axis, reach + step : padded.shape[axis] - reach + step].astype(np.float32)

        return sum((weight * (moved(-step) + moved(step)) for step, weight in weights.items()), moved(0))

    # A CPU does not vectorise what it pads along the last axis, so that axis goes first, while there is nothing to do.
    image = lax.optimization_barrier(settle(image.astype(stored)))
    for axis in (1 + axis for axis in reversed(axes)):
        along = np.arange(4) == axis
        margins, line = np.outer(along, (reach, reach)), np.ones(np.where(along, image.shape, 1))
        padded = jnp.pad(image.astype(stored), margins)
        padded = settle(padded) if axis == 3 else lax.optimization_barrier(padded)  # Sweeps must not be fused.
        image = sweep(padded, axis) * (1 / sweep(np.pad(line, margins), axis))
    return settle(image.astype(stored)).astype(jnp.float32)


def coarsen(image: Image, widths: ByAxis, phases: ByAxis, deviations: ByAxis, stored: DTypeLike = jnp.float32) -> Image:
    """Along each axis: a Gaussian blur, then the means of slabs of `widths` voxels, interpolated linearly.

    Phases of 0 to 1 shift the slabs. All three are one matrix for each axis, and so one sweep.
    """
    matrices = []
    for axis, side in enumerate(image.shape[1:]):
        width, phase, deviation = (each[axis][:, None, None] for each in (widths, phases * (widths > 1), deviations))
        voxel = np.arange(side, dtype=np.float32)
        start = (np.arange(side + 1, dtype=np.float32)[:, None] - phase) * width
        inside = jnp.maximum(jnp.minimum(voxel + 1, start + width) - jnp.maximum(voxel, start), 0)
        size = inside.sum(2, keepdims=True)
        near = jnp.maximum(1 - abs(voxel + 0.5 - start - width / 2) / width, 0) * (size > 0)
        bell = jnp.exp(jnp.maximum(-0.5 * (voxel[:, None] - voxel) ** 2 / (deviation**2 + 1e-6), -20))
        parts = bell / bell.sum(1, keepdims=True), inside / jnp.maximum(size, 1e-9), near / near.sum(1, keepdims=True)
        matrices.append(jnp.einsum("cij,csj,cso->cio", *parts))

    def multiplied(kind: DTypeLike) -> Array:
        x = settle(image.astype(kind))
        for matrix in reversed(matrices):
            x = lax.dot_general(matrix.astype(kind), x, (([1], [3]), ([0], [0])))  # The last axis comes out first.
        return x.astype(jnp.float32)

    return lax.platform_dependent(cpu=partial(multiplied, jnp.float32), default=partial(multiplied, stored))


def bias_field(image: Image, terms: Float[Array, "6 channel 1 1 1"]) -> Image:
    """A smooth gain, exp Σ (a·t + b·(t² − ⅓)) over the axes, along each of which t runs from −1 to 1."""
    axes = np.ix_(*(np.linspace(-1, 1, side, dtype=np.float32) for side in image.shape[1:]))
    gains = (jnp.exp(a * t + b * (t * t - 1 / 3)) for a, b, t in zip(terms[:3], terms[3:], axes, strict=True))
    return reduce(jnp.multiply, gains, image - BLACK) + BLACK


def gamma(image: Image, power: Setting) -> Image:
    """A power curve that keeps the brain's mean intensity, and the slope there. Below black it is a straight line."""
    signal = 1 - image / BLACK
    bright = jnp.maximum(signal, 1e-3)
    return -BLACK * ((jnp.exp(power * jnp.log(bright)) - 1) * (1 / power) + signal - bright)


def lesion_gain(
    label: Integer[Array, "x y z"],
    whole: Setting,
    by_class: Setting,
    draws: Array,
    stored: DTypeLike,
    axes: Sequence[int] = (0, 1, 2),
) -> Image:
    """1 outside and 1 + `whole` ± `by_class` in lesions, with a soft edge. `draws` holds two uniform draws."""
    # The fractional parts of a·k + b are pairwise independent for random a and b, however many classes k there are.
    line = draws[0] * label + draws[1]
    change = whole + by_class * (2 * (line - jnp.floor(line)) - 1)
    return 1 + blur(
        jnp.where((label > 0) & (label != IGNORED), change, 0), np.ones((1, 1, 1, 1), np.float32), 1, stored, axes
    )


def white_noise(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    """Nearly Gaussian, with variance 1: the sum of the four bytes of a hash of each voxel's place.

    `jax.random.normal` would be a tenth of a small network's step on a CPU.
    """
    place = sum(
        lax.broadcasted_iota(np.uint32, shape, a) * np.uint32(np.prod(shape[a + 1 :])) for a in range(len(shape))
    )
    bits = place + jax.random.bits(key)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # MurmurHash3's mixing constants
        bits = (bits ^ bits >> shift) * np.uint32(factor)
    bits ^= bits >> 16
    total = reduce(jnp.add, (bits >> shift & 255 for shift in (0, 8, 16, 24))).astype(jnp.int32)
    return (total - 510) * np.float32((3 / (256**2 - 1)) ** 0.5)
