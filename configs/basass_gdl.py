"""basass with the generalised Dice loss.

Published mean Dice on BraTS 2017 (WT / TC / ET): 0.818 / 0.697 / 0.651.
"""

from dataclasses import replace

from jaxseg import losses
from jaxseg.config import load

config = replace(load("basass"), loss=losses.generalised_dice, published=(0.81759, 0.69727, 0.65100))
