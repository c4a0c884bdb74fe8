"""cased_subregion with the curriculum at half speed: the variant that the thesis ranks best.

No score of its own is available; see cased.
"""

from dataclasses import replace

from jaxseg.config import load
from jaxseg.sampling import CASED

config = replace(load("cased"), sampler=CASED(class_mix=(0.4, 0.3, 0.3), slowness=2.0), published=None)
