"""cased, with tumour patches centred on necrosis, oedema and enhancing tumour in set shares.

No score of its own is available; see cased.
"""

from dataclasses import replace

from jaxseg.config import load
from jaxseg.sampling import CASED

config = replace(load("cased"), sampler=CASED(class_mix=(0.4, 0.3, 0.3)), published=None)
