"""dense_ce with the Dice loss.

Published mean Dice on BraTS 2017 (WT / TC / ET): 0.805 / 0.701 / 0.653.
"""

from dataclasses import replace

from jaxseg import losses
from jaxseg.config import load

config = replace(load("dense_ce"), loss=losses.dice, published=(0.80534, 0.70092, 0.65296))
