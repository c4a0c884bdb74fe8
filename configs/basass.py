"""The masked V-Net on patches drawn where it errs (BaseASS): the thesis's best scheme.

Published mean Dice on BraTS 2017 (WT / TC / ET): 0.863 / 0.744 / 0.675.
"""

from jaxseg.config import Config
from jaxseg.sampling import BaseASS

config = Config(sampler=BaseASS(), published=(0.86286, 0.74418, 0.67466))
