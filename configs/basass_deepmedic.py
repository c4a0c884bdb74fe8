"""basass with two-path DeepMedic and RMSprop.

Published mean Dice on BraTS 2017 (WT / TC / ET): 0.654 / 0.550 / 0.482.
"""

from dataclasses import replace

from jaxseg.config import load
from jaxseg.models import DeepMedic
from jaxseg.optimizers import RMSprop

config = replace(load("basass"), network=DeepMedic(), optimizer=RMSprop(), published=(0.65379, 0.55027, 0.48243))
