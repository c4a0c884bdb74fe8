"""The V-Net on patches, half centred on tumour and half on healthy brain.

Published mean Dice on BraTS 2017 (WT / TC / ET): 0.802 / 0.593 / 0.599.
"""

from jaxseg.config import Config
from jaxseg.sampling import ForegroundBackground

config = Config(sampler=ForegroundBackground(), published=(0.80156, 0.59277, 0.59949))
