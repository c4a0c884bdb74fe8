"""What a network's outputs mean: a logit for each class, or one for each of several overlapping regions."""

from dataclasses import dataclass
from functools import reduce
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer

from jaxseg.data.task import IGNORED, Coding
from jaxseg.ops import softmax

Outputs = Literal["classes", "regions"]
Regions = tuple[tuple[int, ...], ...]


def members(labels: Integer[Array, "*voxel"], regions: Regions) -> list[Bool[Array, "*voxel"]]:
    return [reduce(jnp.logical_or, (labels == k for k in region)) for region in regions]


@dataclass(frozen=True)
class Head:
    classes: int
    regions: Regions = ()
    """The classes that each sigmoid output stands for. Without any, the outputs are the logits of a softmax."""

    @classmethod
    def of(cls, outputs: Outputs, coding: Coding) -> "Head":
        """A class that the scored regions cannot tell from an earlier one becomes a region of its own."""
        classes = len(coding.classes)
        if outputs == "classes":
            return cls(classes)
        regions = tuple(dict.fromkeys(region for _, region in coding.regions))
        codes = [[k in region for region in regions] for k in range(classes)]
        return cls(classes, regions + tuple((k,) for k in range(classes) if codes[k] in codes[:k]))

    @property
    def width(self) -> int:
        return len(self.regions) or self.classes

    def class_logits(self, logits: Float[Array, "output *voxel"]) -> Float[Array, "class *voxel"]:
        """For regions, the log-odds of each class's pattern of them against the background's.

        The likeliest class is then the one that thresholding each region at ½ gives, whenever that gives any.
        """
        if not self.regions:
            return logits
        pairs = list(zip(jnp.unstack(logits.astype(jnp.float32)), self.regions, strict=True))
        zero = jnp.zeros(logits.shape[1:])
        return jnp.stack([sum((row for row, region in pairs if k in region), zero) for k in range(self.classes)])

    def error(self, logits: Float[Array, "output *voxel"], labels: Integer[Array, "*voxel"]) -> Float[Array, "*voxel"]:
        """1 − the probability of the true class, or the largest |p − y| over the regions."""
        if self.regions:
            pairs = zip(jnp.unstack(logits.astype(jnp.float32)), members(labels, self.regions), strict=True)
            error = jax.nn.sigmoid(reduce(jnp.maximum, (jnp.where(inside, -row, row) for row, inside in pairs)))
        else:
            error = 1 - reduce(jnp.add, (jnp.where(labels == k, p, 0) for k, p in enumerate(softmax(logits))))
        return jnp.where(labels == IGNORED, 0, error)
