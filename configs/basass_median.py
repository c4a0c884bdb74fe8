"""basass, accepting a patch by its median error instead of its centre's.

Published mean Dice on BraTS 2017 (WT / TC / ET): 0.851 / 0.751 / 0.657.
"""

from dataclasses import replace

from jaxseg.config import load
from jaxseg.sampling import BaseASSMedian

config = replace(load("basass"), sampler=BaseASSMedian(), published=(0.85087, 0.75052, 0.65720))
