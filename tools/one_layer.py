"""A config whose network costs next to nothing, so that a CPU shows whether the host would keep up with a card."""

import flax.linen as nn
from jaxtyping import Array

from jaxseg.cleanup import Cleanup
from jaxseg.config import Config
from jaxseg.models import Conv, Mode, Network
from jaxseg.optimizers import Adam
from jaxseg.sampling import Balanced


class OneLayer(Network):
    @nn.compact
    def __call__(self, image: Array, classes: int, mode: Mode) -> Array:
        return mode.form.leave(Conv(classes, 1, name="classifier")(mode.enter(image), mode))


# quick.py's patches and clean-up. Its augmentation and its longer epochs would only give the host more time.
config = Config(
    network=OneLayer(),
    sampler=Balanced(patch=(48, 48, 48), batch=4, steps_per_epoch=60),
    optimizer=Adam(rate=0.03),
    cleanup=Cleanup(),
)
