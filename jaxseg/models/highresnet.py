"""HighResNet (Li et al.): dilated residual blocks at full resolution."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from jaxseg.models.layers import Conv, ConvAct, LazyAct, Mode, Network


class HighResNet(Network):
    widths: tuple[int, ...] = (16, 32, 64)
    """Channels at dilations 1, 2, 4 and so on."""
    blocks: int = 3
    hidden: int = 80

    @property
    def margin(self) -> int:  # type: ignore[override]
        return 1 + 2 * self.blocks * (2 ** len(self.widths) - 1)

    @nn.compact
    def __call__(self, image: Array, classes: int, mode: Mode) -> Array:
        x = Conv(self.widths[0], bias=False, act=True)(mode.enter(image), mode)
        for level, width in enumerate(self.widths):
            for _ in range(self.blocks):
                main = ConvAct(width, dilation=2**level, bias=False)(LazyAct()(x, mode), mode)
                extra = width - x.shape[mode.form.channel_axis]
                x = jnp.pad(x, [(extra // 2, extra - extra // 2) if a == "c" else (0, 0) for a in mode.form.axes])
                x = Conv(width, dilation=2**level, bias=False)(main, mode, plus=x)
        x = ConvAct(self.hidden, 1, bias=False)(x, mode)
        return mode.form.leave(Conv(classes, 1, name="classifier")(x, mode))
