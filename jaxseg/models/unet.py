"""A U-Net with a residual encoder and deep supervision, after nnU-Net (Isensee et al.)."""

from functools import partial
from typing import Any, ClassVar

import flax.linen as nn
from jaxtyping import Array

from jaxseg.errors import require
from jaxseg.models.layers import SIDE_LOGITS, Conv, LazyAct, Mode, Network, Norm


class Stage(nn.Module):
    """Residual blocks with the norm and ReLU ahead of each convolution, and one more pair to end."""

    blocks: int
    norm: Norm

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Any:
        conv = partial(Conv, x.shape[mode.form.channel_axis], bias=False, norm=self.norm, lazy=True)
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

    max_voxels: ClassVar[int] = 8_000_000

    @property
    def multiple(self) -> int:  # type: ignore[override]
        return 2 ** (len(self.widths) - 1 + self.strided_stem)

    @nn.compact
    def __call__(self, image: Array, classes: int, mode: Mode) -> Array:
        require(min(self.blocks, default=-1) >= 0, "network.blocks needs numbers of at least 0")
        form, conv = mode.form, partial(Conv, bias=False, norm=self.norm, lazy=True)
        x, skips = mode.enter(image), []
        if self.strided_stem:
            x = blocks = form.to_channels(x)
        for level, width in enumerate(self.widths):
            entry = conv(width, 2, "down") if level else conv(width, 1 if self.strided_stem else 3)
            x = Stage(self.blocks[min(level, len(self.blocks) - 1)], self.norm)(entry(x, mode), mode)
            skips.append(x)
        for level, width in reversed(list(enumerate(self.widths[:-1]))):
            x = conv(width, 3, "up", act=True)([conv(width, 1)(x, mode), skips[level]], mode)
            if 0 < level <= self.deep_supervision:
                logits = form.leave(Conv(classes, 1, name=f"side_{level}")(x, mode))
                if mode.train and not self.is_initializing():
                    self.sow(SIDE_LOGITS, f"level_{level}", logits)
        if not self.strided_stem:
            return form.leave(Conv(classes, 1, name="classifier")(x, mode))
        # The image comes in again, since the features alone would blur a thin rim.
        width = 2 * self.widths[0]
        x = LazyAct(norm="none")(conv(width, 1)(x, mode, plus=conv(width, 1)(blocks, mode)), mode)
        return form.leave(form.to_space(Conv(8 * classes, 1, name="classifier")(x, mode)))
