"""The V-Net of Casamitjana et al., with residual sums ahead of batch norm."""

from typing import ClassVar

import flax.linen as nn
from jaxtyping import Array

from jaxseg.errors import require
from jaxseg.models.layers import Conv, ConvAct, LazyAct, Mode, Network


class Down(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        main = ConvAct(self.width, 2, "down")(LazyAct()(x, mode), mode)
        main = ConvAct(self.width)(main, mode)
        return Conv(self.width)(main, mode, plus=Conv(self.width, 1)(mode.form.max_pool(x), mode))


class Up(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: Array, skip: Array, mode: Mode) -> Array:
        main = ConvAct(self.width, 3, "up")(LazyAct()(x, mode), mode)
        main = ConvAct(self.width)([main, LazyAct()(skip, mode)], mode)
        # A 1³ convolution commutes with repeating, and is eight times cheaper before it.
        return Conv(self.width)(main, mode, plus=Conv(self.width, 1)(x, mode))


class VNet(Network):
    widths: tuple[int, ...] = (8, 16, 32, 64, 128)
    """Channels at each scale, finest first."""
    append_channel: int | None = None
    """An input channel to append to the last decoder features, as the cascade's first network does with FLAIR."""

    max_voxels: ClassVar[int] = 8_000_000

    @property
    def multiple(self) -> int:  # type: ignore[override]
        return 2 ** (len(self.widths) - 1)

    @nn.compact
    def __call__(self, image: Array, classes: int, mode: Mode) -> Array:
        require(
            self.append_channel in (None, *range(image.shape[-1])), "network.append_channel is not an input channel"
        )
        first, x = self.widths[0], mode.enter(image)
        x = Conv(first)(ConvAct(first)(x, mode), mode, plus=Conv(first, 1)(x, mode))
        skips = []
        for width in self.widths[1:]:
            skips.append(x)
            x = Down(width)(x, mode)
        for width in self.widths[-2::-1]:
            x = Up(width)(x, skips.pop(), mode)
        parts = [x] if self.append_channel is None else [x, mode.enter(image[..., self.append_channel, None])]
        x = ConvAct(first)([LazyAct()(part, mode) for part in parts], mode)
        return mode.form.leave(Conv(classes, 1, name="classifier")(x, mode))
