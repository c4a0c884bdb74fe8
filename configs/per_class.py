"""The V-Net on patches centred on each class equally often.

Published mean Dice on BraTS 2017 (WT / TC / ET): 0.741 / 0.532 / 0.568.
"""

from jaxseg.config import Config
from jaxseg.sampling import PerClass

config = Config(sampler=PerClass(), published=(0.74112, 0.53220, 0.56771))
