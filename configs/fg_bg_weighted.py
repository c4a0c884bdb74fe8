"""fg_bg with cross-entropy weighted by inverse class frequency.

Published mean Dice on BraTS 2017 (WT / TC / ET): 0.728 / 0.491 / 0.588.
"""

from dataclasses import replace

from jaxseg import losses
from jaxseg.config import load

config = replace(load("fg_bg"), loss=losses.weighted_cross_entropy, published=(0.72799, 0.49146, 0.58795))
