"""Two-path DeepMedic (Kamnitsas et al.) as the thesis uses it: size-preserving, with a pooled coarse path."""

from typing import ClassVar

import flax.linen as nn
from jaxtyping import Array

from jaxseg.models.layers import Conv, ConvAct, Mode, Network


class DeepMedic(Network):
    widths: tuple[int, ...] = (30, 30, 40, 40, 40, 40, 50, 50)
    hidden: tuple[int, ...] = (150, 150)

    multiple: ClassVar[int] = 2
    max_voxels: ClassVar[int] = 3_000_000

    @property
    def margin(self) -> int:  # type: ignore[override]
        return 2 * len(self.widths)

    @nn.compact
    def __call__(self, image: Array, classes: int, mode: Mode) -> Array:
        fine = mode.enter(image)
        coarse = mode.form.mean_pool(fine)
        for width in self.widths:
            fine, coarse = (ConvAct(width, bias=False)(path, mode) for path in (fine, coarse))
        parts = [fine, mode.form.repeat(mode.form.realise(coarse))]
        for width in self.hidden:
            parts = [ConvAct(width, 1, bias=False)(parts, mode)]
        return mode.form.leave(Conv(classes, 1, name="classifier")(parts, mode))
