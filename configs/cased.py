"""The V-Net on a curriculum from tumour patches to uniform ones, favouring false positives (CASED).

Published mean Dice on BraTS 2017 (WT / TC / ET): 0.841 / 0.734 / 0.654.
The thesis's summary does not say which CASED variant scored this.
"""

from jaxseg.config import Config
from jaxseg.sampling import CASED

config = Config(sampler=CASED(), published=(0.84130, 0.73418, 0.65403))
