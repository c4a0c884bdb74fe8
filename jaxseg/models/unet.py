"""A U-Net with a residual encoder and deep supervision, after nnU-Net (Isensee et al.)."""

import math
from functools import partial
from typing import Any, ClassVar

import flax.linen as nn
import numpy as np
from jaxtyping import Array

from jaxseg.data.task import Shape
from jaxseg.errors import require
from jaxseg.models.layers import SIDE_LOGITS, Conv, LazyAct, Mode, Network, Norm
from jaxseg.ops.seam import ONES, Factors


class Stage(nn.Module):
    """Residual blocks with the norm and ReLU ahead of each convolution, and one more pair to end."""

    blocks: int
    norm: Norm
    sides: Shape

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Any:
        conv = partial(Conv, x.shape[mode.form.channel_axis], self.sides, bias=False, norm=self.norm, lazy=True)
        for _ in range(self.blocks):
            main = conv(act=True)(LazyAct(norm=self.norm)(x, mode), mode)
            x = conv()(main, mode, plus=x)
        return LazyAct(norm=self.norm)(x, mode)


class UNet(Network):
    widths: tuple[int, ...] = (32, 64, 128, 256, 320, 320)
    """Channels at each scale, finest first."""
    blocks: tuple[int, ...] = (1, 1, 1, 2, 1)
    """Residual blocks at each scale of the encoder. The last number holds for any further scales."""
    norm: Norm = "instance"
    deep_supervision: int = 3
    """How many of the decoder's coarser scales also give logits in training."""
    strided_stem: bool = False
    """Start at half resolution, for an eighth of the work. The head still answers for every voxel."""
    thickness: Shape = (0, 0, 0)
    """For each axis, how many of the first halvings leave it out. Kernels do not span it until only one is left."""
    halvings: Shape | None = None
    """The most times that each axis is halved. With 0, and no thickness, no kernel spans it: a single slice."""

    max_voxels: ClassVar[int] = 8_000_000

    @property
    def multiple(self) -> int:  # type: ignore[override]
        return max(self.multiples)

    @property
    def multiples(self) -> Shape:
        x, y, z = np.prod([ONES, *map(self.factors, range(1, len(self.widths) + self.strided_stem))], 0).tolist()
        return x, y, z

    def factors(self, scale: int) -> Factors:
        """By which each axis is divided on the way to a scale. The image's is 0."""
        limits = zip(self.thickness, self.halvings or (scale,) * 3, strict=True)
        x, y, z = (2 if 0 < scale - wait <= most else 1 for wait, most in limits)
        return x, y, z

    def sides(self, scale: int) -> Shape:
        limits = zip(self.thickness, self.halvings or ONES, strict=True)
        x, y, z = (3 if (wait or most) and scale >= wait - 1 else 1 for wait, most in limits)
        return x, y, z

    @nn.compact
    def __call__(self, image: Array, classes: int, mode: Mode) -> Array:
        require(min(self.blocks, default=-1) >= 0, "network.blocks needs numbers of at least 0")
        form, conv = mode.form, partial(Conv, bias=False, norm=self.norm, lazy=True)
        x, skips, first = mode.enter(image), [], int(self.strided_stem)
        if self.strided_stem:
            x = blocks = form.to_channels(x, self.factors(1))
        for level, width in enumerate(self.widths):
            sides, factors = self.sides(first + level), self.factors(first + level)
            entry = conv(width, 2, "down", factors=factors) if level else conv(width, 1 if first else sides)
            x = Stage(self.blocks[min(level, len(self.blocks) - 1)], self.norm, sides)(entry(x, mode), mode)
            skips.append(x)
        for level, width in reversed(list(enumerate(self.widths[:-1]))):
            join = conv(width, self.sides(first + level), "up", act=True, factors=self.factors(first + level + 1))
            x = join([conv(width, 1)(x, mode), skips[level]], mode)
            if 0 < level <= self.deep_supervision:
                logits = form.leave(Conv(classes, 1, name=f"side_{level}")(x, mode))
                if mode.train and not self.is_initializing():
                    self.sow(SIDE_LOGITS, f"level_{level}", logits)
        if not self.strided_stem:
            return form.leave(Conv(classes, 1, name="classifier")(x, mode))
        # The image comes in again, since the features alone would blur a thin rim.
        width, factors = 2 * self.widths[0], self.factors(1)
        x = LazyAct(norm="none")(conv(width, 1)(x, mode, plus=conv(width, 1)(blocks, mode)), mode)
        return form.leave(form.to_space(Conv(math.prod(factors) * classes, 1, name="classifier")(x, mode), factors))
