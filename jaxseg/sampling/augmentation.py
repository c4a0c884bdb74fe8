"""Random changes to a batch, made on the device inside the step."""

from dataclasses import dataclass
from functools import partial, reduce
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer, PRNGKeyArray

from jaxseg.data.task import Spacing
from jaxseg.devices import parallel
from jaxseg.errors import require
from jaxseg.sampling import intensity
from jaxseg.sampling.fusion import settle
from jaxseg.sampling.resident import Resident, Warp
from jaxseg.sampling.sampler import Batch, Clock, Sampler

_SHADES = (
    "contrast",
    "brightness",
    "gamma",
    "noise",
    "blur",
    "bias_field",
    "lesion_contrast",
    "class_contrast",
    "channel_dropout",
    "thick_slices",
    "low_resolution",
)


@dataclass(frozen=True)
class Augmentation:
    """Each number is the strongest that its effect gets, and 0 turns the effect off."""

    chance: float = 0.5
    """That a patch is rotated and scaled; and, for each channel and effect, that its intensities are changed."""
    flips: tuple[int, ...] = (0, 1, 2)
    """The axes that are reversed in half of the patches. 0 runs from left to right."""
    rotation: float = 30.0
    """Degrees about each axis."""
    scaling: float = 0.3
    """Sizes are multiplied or divided by up to 1 + this; likewise for `contrast` and `gamma`."""
    interpolation: Literal["linear", "nearest"] = "linear"
    contrast: float = 0.3
    brightness: float = 0.2
    """In standard deviations of the brain, as `noise` is."""
    gamma: float = 0.5
    noise: float = 0.2
    blur: float = 1.0
    """A standard deviation in voxels."""
    bias_field: float = 0.1
    """The log of the gain at a patch's face, for each of a linear and a quadratic term along each axis."""
    lesion_contrast: float = 0.0
    """In half of the patches, lesions lose up to this share of their contrast in each channel, or gain half as much."""
    class_contrast: float = 0.0
    """In those patches each lesion class also gains or loses up to this share on its own."""
    channel_dropout: float = 0.1
    """The share of patches that have one channel blanked. Above 0, the model takes scans that lack one."""
    thick_slices: float = 0.0
    """In millimetres. A channel is given slices up to this thick, along any one axis."""
    low_resolution: float = 0.0
    """A channel's voxels are made up to 1 + this times as long on every side."""
    coarse_share: float = 0.2
    """The share of patches that get either of those two."""
    slice_axis: int | None = None
    """Patches are turned, scaled and blurred only within their slices, which lie across this axis."""

    def __post_init__(self) -> None:
        limits = {"chance": 1, "channel_dropout": 1, "coarse_share": 1, "rotation": 180, "thick_slices": 20}
        for name, value in vars(self).items():
            most = limits.get(name, 2)
            require(
                isinstance(value, tuple | list | str | None) or 0 <= value <= most, f"{name} must be from 0 to {most}"
            )
        require(set(self.flips) <= {0, 1, 2}, "flips may hold the axes 0, 1 and 2")

    @classmethod
    def nothing(cls) -> "Augmentation":
        return cls(flips=(), rotation=0, scaling=0, **dict.fromkeys(_SHADES, 0))  # type: ignore[arg-type]

    @property
    def _fine_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(3) if axis != self.slice_axis)

    def matrix(self, key: PRNGKeyArray, spacing: Spacing) -> Float[Array, "3 3"]:
        """From a step in a patch to a step in its scan. Rotations are rigid in millimetres, not in voxels."""
        coin, zoom, angles, sides = jnp.split(jax.random.uniform(key, (8,), minval=-1), [1, 2, 5])
        warped = abs(coin) < self.chance
        matrix = jnp.diag(jnp.where((sides < 0) & np.isin(range(3), self.flips), -1.0, 1.0))
        for axis, angle in enumerate(angles * warped * np.radians(self.rotation)):
            turn = np.cross(np.eye(3), np.eye(3)[axis]) * (self.slice_axis in (None, axis))
            rotation = jnp.eye(3) + jnp.sin(angle) * turn + (1 - jnp.cos(angle)) * (turn @ turn)
            matrix = reduce(jnp.add, (rotation[:, k, None] * matrix[k] for k in range(3)))  # `@`, but it fuses.
        zoom = zoom * warped * np.isin(range(3), self._fine_axes)
        return matrix * (1 + self.scaling) ** zoom * np.divide.outer(spacing, spacing).T

    def _slabs(self, key: PRNGKeyArray, channels: int, spacing: Spacing) -> Float[Array, "2 axis channel"]:
        """The widths of a worse scan's voxels, in those of `spacing`, and their phases."""
        draws = jax.random.uniform(key, (7, channels))
        (coin, way, direction, amount), phases = draws[:4], draws[4:]
        thick = way < (0.5 if self.thick_slices and self.low_resolution else bool(self.thick_slices))
        across = np.arange(3)[:, None] == (jnp.floor(3 * direction) if self.slice_axis is None else self.slice_axis)
        sides = jnp.where(thick, across * amount * self.thick_slices, min(spacing) * (1 + amount * self.low_resolution))
        return jnp.stack([jnp.maximum((coin[0] < self.coarse_share) * sides / np.array(spacing)[:, None], 1), phases])

    def shade(
        self,
        key: PRNGKeyArray,
        image: Float[Array, "x y z channel"],
        label: Integer[Array, "x y z"],
        stripped: bool = True,
        spacing: Spacing = (1.0, 1.0, 1.0),
    ) -> Float[Array, "x y z channel"]:
        """One patch with its intensities changed. What is outside the brain stays 0."""
        x = settle(jnp.moveaxis(image, -1, 0))
        channels, brain, stored = len(x), settle(intensity.tissue(x)), jnp.promote_types(x.dtype, jnp.float16)
        x = x.astype(jnp.float32)
        drawing, noising = jax.random.split(key)
        draws = settle(jax.random.uniform(drawing, (22, channels, 1, 1, 1), minval=-1))
        chosen = abs(draws[:6]) < self.chance
        blur, noise, gamma, contrast, brightness = chosen[:5] * draws[6:11]
        if self.lesion_contrast or self.class_contrast:
            faded = draws[18, 0] > 0
            whole = faded * self.lesion_contrast * (3 * draws[19] - 1) / 4
            gain = intensity.lesion_gain(label, whole, faded * self.class_contrast, draws[20:], stored, self._fine_axes)
            if stripped:
                x *= gain
            else:
                # The air drags the scan's mean, 0, far below the brain's: fading towards it would turn lesions dark.
                healthy = intensity.mean_within(x, brain & (label == 0))
                x = healthy + (x - healthy) * gain
        if self.thick_slices or self.low_resolution:
            widths, phases = self._slabs(jax.random.fold_in(key, 2), channels, spacing)
            deviations = self.blur * blur.ravel() * np.isin(range(3), self._fine_axes)[:, None]
            x = intensity.coarsen(x, widths, phases, deviations, stored)
        elif self.blur:
            x = intensity.blur(x, self.blur * blur, self.blur, stored, self._fine_axes)
        if self.bias_field:
            x = intensity.bias_field(x, self.bias_field * chosen[5] * draws[11:17])
        if self.gamma:
            x = intensity.gamma(x, (1 + self.gamma) ** gamma)
        x = x * (1 + self.contrast) ** contrast + self.brightness * brightness
        if self.noise:
            x += self.noise * noise * intensity.white_noise(noising, x.shape)
        if self.channel_dropout and channels > 1:
            blanked = jnp.floor(abs(draws[17, 0]) * channels / self.channel_dropout)
            brain &= jnp.arange(channels)[:, None, None, None] != blanked
        return jnp.moveaxis(settle(jnp.where(brain, x, 0)), 0, -1)

    def sample(
        self,
        sampler: Sampler,
        resident: Resident,
        slots: int,
        key: PRNGKeyArray,
        clock: Clock,
        spacing: Spacing,
        stripped: bool = True,
    ) -> tuple[Batch, Array]:
        """`sampler.sample`, augmented alike on any number of devices. `stripped` scans hold the brain alone."""
        drawing, warping, shading = jax.random.split(key, 3)
        matrices = jax.vmap(lambda key: self.matrix(key, spacing))(jax.random.split(warping, sampler.batch))
        turned = self.chance and (self.rotation or self.scaling)
        warp = Warp(matrices, self.interpolation == "linear", None if turned else tuple(sorted(set(self.flips))))
        batch, centres = sampler.sample(resident, slots, drawing, clock, warp)
        if not any(getattr(self, name) for name in _SHADES):
            return batch, centres
        places = parallel.rank() * len(batch.image) + jnp.arange(len(batch.image))
        keys = jax.vmap(jax.random.fold_in, (None, 0))(shading, places)
        image = jax.vmap(partial(self.shade, stripped=stripped, spacing=spacing))(keys, batch.image, batch.label)
        return batch._replace(image=image), centres
