"""per_class with cross-entropy weighted by inverse class frequency.

Published mean Dice on BraTS 2017 (WT / TC / ET): 0.302 / 0.198 / 0.478.
"""

from dataclasses import replace

from jaxseg import losses
from jaxseg.config import load

config = replace(load("per_class"), loss=losses.weighted_cross_entropy, published=(0.30150, 0.19794, 0.47847))
