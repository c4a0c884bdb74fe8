"""What a network is, and the layers that the shipped ones share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxseg.data.task import Shape
from jaxseg.errors import require
from jaxseg.ops import FORMS, Form, choose_form
from jaxseg.ops.norm import power_sums
from jaxseg.ops.seam import ONES, TWOS, Factors, Features, Rectified, Stencil

Norm = Literal["batch", "instance", "none"]
SIDE_LOGITS = "side_logits"
"""The collection into which a network in training may sow logits at ½, ¼, … of the resolution, for deep supervision."""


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

    @property
    def multiples(self) -> Shape:
        """`multiple` for each axis, for a network that halves some less often than others."""
        return self.multiple, self.multiple, self.multiple

    def __call__(
        self, image: Float[Array, "batch x y z channel"], classes: int, mode: Mode
    ) -> Float[Array, "batch x y z class"]:
        """Logits."""
        raise NotImplementedError


def initialise(network: Network, key: PRNGKeyArray, channels: int, outputs: int, **options: Any) -> Any:
    """Fresh variables. `options` go to Flax's `init`."""
    image = jnp.zeros((1, *network.multiples, channels))
    return network.init(key, image, outputs, Mode(FORMS["plain"]), **options)


def variable_shapes(network: Network, channels: int, outputs: int, **options: Any) -> Any:
    return jax.eval_shape(lambda: initialise(network, jax.random.key(0), channels, outputs, **options))


class Act(nn.Module):
    """A normalisation with float32 statistics and a learnt scale and offset, then ReLU."""

    epsilon: float = 1e-3
    norm: Norm = "batch"
    """Statistics over batch and space, over each example's space, or none."""
    lazy: bool = False
    """Return `Rectified` rather than an array. Only `Conv` takes that, and on a CPU it is then never stored."""

    def measures(self, mode: Mode) -> bool:
        """Whether the scale and shift depend on the features at hand."""
        return self.norm == "instance" or (self.norm == "batch" and mode.train)

    def __call__(self, x: Array, mode: Mode, bias: Array | float = 0.0) -> Any:
        """Of `x + bias`, without forming that sum."""
        moments = None
        if self.measures(mode):
            mean, variance = _moments(x, mode, pooled=self.norm == "batch")
            moments = mean + bias, variance
        scale, shift = self.affine(x.shape[mode.form.channel_axis], moments, mode)
        y = Rectified(x, scale, shift + bias * scale)
        return mode.form.defer(y) if self.lazy else mode.form.realise(y)

    @nn.compact
    def affine(self, width: int, moments: tuple[Array, Array] | None, mode: Mode) -> tuple[Array, Array]:
        """The scale and shift for features with these moments or, given none, for the running ones."""
        if self.norm == "batch":
            running = [self.variable("batch_stats", *spec, width) for spec in (("mean", jnp.zeros), ("var", jnp.ones))]
            if moments is not None:
                for average, moment in zip(running, moments, strict=True):
                    average.value = mode.momentum * average.value + (1 - mode.momentum) * moment
            moments = moments or (running[0].value, running[1].value)
        mean, variance = moments or (0.0, 1.0)
        scale = self.param("scale", nn.initializers.ones, (width,)) * jax.lax.rsqrt(variance + self.epsilon)
        return scale, self.param("offset", nn.initializers.zeros, (width,)) - mean * scale


def _moments(x: Array, mode: Mode, *, pooled: bool) -> tuple[Array, Array]:
    form = mode.form
    if pooled:
        real = jnp.ones(x.shape[form.axes.index("n")]) if mode.real is None else mode.real
        sums, examples = mode.total((power_sums(form, x, real), real.sum()))
    else:
        sums, examples = power_sums(form, x, None), 1
    voxels = examples * math.prod(x.shape[axis] for axis in form.space_axes)
    mean, square = (total / voxels for total in jnp.unstack(sums))
    return mean, jnp.maximum(square - mean * mean, 0)


class Conv(nn.Module):
    """A convolution of one array of features, or of several joined along the channels."""

    width: int
    side: int | tuple[int, int, int] = 3
    resample: Literal["down", "up"] | None = None
    """"down" strides by `factors`, which are also its sides. "up" first repeats the voxels of the first array."""
    dilation: int = 1
    bias: bool = True
    act: bool = False
    """Follow it with `Act`, which is folded into the kernel at inference unless it measures the features."""
    norm: Norm = "batch"
    lazy: bool = False
    """As for `Act`."""
    factors: Factors = TWOS

    @nn.compact
    def __call__(self, x: Features | Sequence[Features], mode: Mode, plus: Array | None = None) -> Any:
        """`plus` is a residual, which is repeated if it is coarser, and added ahead of any `Act`."""
        form, parts = mode.form, [x] if isinstance(x, jax.Array | np.ndarray | Rectified) else x
        down, up = (self.factors if self.resample == way else ONES for way in ("down", "up"))
        stencil = Stencil(1 if self.resample else self.dilation, down, up)
        sides = down if self.resample == "down" else (self.side,) * 3 if isinstance(self.side, int) else self.side
        require(self.resample == "down" or all(side % 2 for side in sides), f"a Conv's sides must be odd, not {sides}")
        inputs = sum(part.shape[form.channel_axis] for part in parts)
        # Flax traces the initialiser of a stored kernel too, to check its shape, and a random one is slow to trace.
        initialiser = nn.initializers.zeros if self.has_variable("params", "kernel") else nn.initializers.he_normal()
        kernel = self.param("kernel", initialiser, (*sides, inputs, self.width))
        bias = self.param("bias", nn.initializers.zeros, (self.width,)) if self.bias else None
        if not self.act:
            return form.conv_joined(parts, kernel, stencil, bias, plus)
        act, offset = Act(norm=self.norm, lazy=self.lazy, name="act"), 0.0 if bias is None else bias
        if mode.train or act.measures(mode) or plus is not None:
            return act(form.conv_joined(parts, kernel, stencil, None, plus), mode, offset)
        scale, shift = act.affine(self.width, None, mode)
        y = form.conv_relu(parts, kernel * scale, stencil, offset * scale + shift)
        return y if self.lazy else form.realise(y)


ConvAct = partial(Conv, act=True, lazy=True)
LazyAct = partial(Act, lazy=True)
