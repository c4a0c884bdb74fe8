"""basass with HighResNet, on a batch small enough for 16 GB.

No score is published: the thesis leaves this network to future work.
"""

from dataclasses import replace

from jaxseg.config import load
from jaxseg.models import HighResNet
from jaxseg.sampling import BaseASS

config = replace(load("basass"), network=HighResNet(), sampler=BaseASS(batch=4, steps_per_epoch=150), published=None)
