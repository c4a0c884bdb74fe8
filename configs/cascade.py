"""Two dense V-Nets: the first finds the tumour's box, and the second labels what is inside it.

Published mean Dice on BraTS 2017 (WT / TC / ET): 0.869 / 0.685 / 0.671.
"""

from jaxseg import losses
from jaxseg.config import Config, Locator
from jaxseg.models import VNet
from jaxseg.sampling import Dense

# Channel 0 is FLAIR in every BraTS layout.
first = Config(network=VNet(append_channel=0), sampler=Dense(), loss=losses.lesion_dice, mirror=True)

config = Config(
    sampler=Dense(mask="lesion_box"),
    loss=losses.cross_entropy_and_region_dice,
    epochs=100,
    mirror=True,
    locator=Locator(first, length=0.5),
    train_fraction=0.7,
    published=(0.869, 0.685, 0.671),
)
