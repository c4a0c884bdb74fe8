"""What a network is, and the layers that the shipped ones share."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxseg.ops import Form, choose_form
from jaxseg.ops.norm import affine_relu, power_sums


@dataclass(frozen=True)
class Mode:
    """How a network is run. Weights do not depend on any of it."""

    form: Form = field(default_factory=lambda: choose_form("auto", jax.default_backend()))
    dtype: Any = jnp.bfloat16
    train: bool = False
    momentum: Array | float = 0.99
    """Of the running statistics."""
    real: Float[Array, " batch"] | None = None
    """1 for an example, 0 for a filler that must not count in the batch statistics."""
    total: Callable[[Any], Any] = lambda sums: sums
    """Adds sums across the devices that share the batch."""

    def enter(self, image: Float[Array, "batch x y z channel"]) -> Array:
        return self.form.enter(image).astype(self.dtype)


class Network(nn.Module):
    """A fully convolutional network. Subclasses declare their settings as fields and define `__call__`."""

    multiple: ClassVar[int] = 1
    """Every side of an input is a multiple of this."""
    max_voxels: ClassVar[int] = 6_000_000
    """Larger volumes are predicted in tiles."""
    margin: ClassVar[int] = 16
    """Voxels discarded from a tile's inner faces. Tiles equal one pass if the network sees no further than this."""

    def __call__(
        self, image: Float[Array, "batch x y z channel"], classes: int, mode: Mode
    ) -> Float[Array, "batch x y z class"]:
        """Logits."""
        raise NotImplementedError


class Act(nn.Module):
    """Batch norm over batch and space, with float32 statistics, then ReLU."""

    epsilon: float = 1e-3

    def __call__(self, x: Array, mode: Mode, bias: Array | float = 0.0) -> Array:
        """Of `x + bias`, without forming that sum."""
        moments = None
        if mode.train:
            mean, variance = _moments(x, mode)
            moments = mean + bias, variance
        scale, shift = self.affine(x.shape[mode.form.channel_axis], moments, mode)
        return affine_relu(mode.form, x, scale, shift + bias * scale)

    @nn.compact
    def affine(self, width: int, moments: tuple[Array, Array] | None, mode: Mode) -> tuple[Array, Array]:
        """The scale and shift for a batch with these moments or, given none, for the running ones."""
        running = [self.variable("batch_stats", *spec, width) for spec in (("mean", jnp.zeros), ("var", jnp.ones))]
        if moments is not None:
            for average, moment in zip(running, moments, strict=True):
                average.value = mode.momentum * average.value + (1 - mode.momentum) * moment
        mean, variance = moments or (average.value for average in running)
        scale = self.param("scale", nn.initializers.ones, (width,)) * jax.lax.rsqrt(variance + self.epsilon)
        return scale, self.param("offset", nn.initializers.zeros, (width,)) - mean * scale


def _moments(x: Array, mode: Mode) -> tuple[Array, Array]:
    form = mode.form
    real = jnp.ones(x.shape[form.axes.index("n")]) if mode.real is None else mode.real
    sums, examples = mode.total(((power_sums(form, x) * real[:, None]).sum(1), real.sum()))
    mean, square = sums / (examples * math.prod(x.shape[axis] for axis in form.space_axes))
    return mean, jnp.maximum(square - mean * mean, 0)


class Conv(nn.Module):
    """A convolution of one array of features, or of several joined along the channels."""

    width: int
    side: int = 3
    resample: Literal["down", "up"] | None = None
    """"down" is stride 2 and needs side 2; "up" repeats each voxel first and needs side 3."""
    dilation: int = 1
    bias: bool = True
    act: bool = False
    """Follow it with `Act`, which at inference is folded into the kernel."""

    @nn.compact
    def __call__(self, x: Array | list[Array], mode: Mode) -> Array:
        form, parts = mode.form, x if isinstance(x, list) else [x]
        inputs = sum(part.shape[form.channel_axis] for part in parts)
        kernel = self.param("kernel", nn.initializers.he_normal(), (*[self.side] * 3, inputs, self.width))
        bias = self.param("bias", nn.initializers.zeros, (self.width,)) if self.bias else jnp.zeros(self.width)
        act = Act(name="act") if self.act else None
        if act and not mode.train:
            scale, shift = act.affine(self.width, None, mode)
            kernel, bias = kernel * scale, bias * scale + shift
        if self.resample:
            (x,) = parts
            y = form.down_conv(x, kernel) if self.resample == "down" else form.up_conv(x, kernel)
        else:
            y = form.conv(parts, kernel, self.dilation)
        if act and mode.train:
            return act(y, mode, bias)
        y = (y + form.along(bias)).astype(y.dtype)
        return nn.relu(y) if act else y
