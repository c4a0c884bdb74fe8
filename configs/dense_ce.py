"""The masked V-Net on one whole subject a step, with cross-entropy inside the brain.

Published mean Dice on BraTS 2017 (WT / TC / ET): 0.670 / 0.413 / 0.503.
"""

from jaxseg.config import Config
from jaxseg.sampling import Dense

config = Config(sampler=Dense(), epochs=100, published=(0.67032, 0.41302, 0.50329))
