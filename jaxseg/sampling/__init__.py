"""Where training patches come from. Everything here runs on the device, inside the step."""

from jaxseg.sampling.adaptive import CASED, BaseASS, BaseASSMedian, HardNegatives
from jaxseg.sampling.alone import draw_batch, hold
from jaxseg.sampling.augmentation import Augmentation
from jaxseg.sampling.dense import Dense
from jaxseg.sampling.fixed import Balanced, ForegroundBackground, PerClass
from jaxseg.sampling.per_lesion import PerLesion
from jaxseg.sampling.sampler import Clock, Sampler, Uniform, Volume

__all__ = [
    "CASED",
    "Augmentation",
    "Balanced",
    "BaseASS",
    "BaseASSMedian",
    "Clock",
    "Dense",
    "ForegroundBackground",
    "HardNegatives",
    "PerClass",
    "PerLesion",
    "Sampler",
    "Uniform",
    "Volume",
    "draw_batch",
    "hold",
]
