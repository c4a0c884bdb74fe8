"""What a network's outputs mean: a logit for each class, or one for each of several overlapping regions."""

from dataclasses import dataclass
from functools import reduce
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Integer

from jaxseg.data.task import IGNORED, Coding
from jaxseg.ops import softmax
from jaxseg.ops.classes import FEW, group_sums, membership

Outputs = Literal["classes", "regions"]
Regions = tuple[tuple[int, ...], ...]


def members(labels: Integer[Array, "*voxel"], regions: Regions) -> Bool[Array, "region *voxel"]:
    if sum(map(len, regions)) > FEW:
        return jnp.asarray(membership(regions, IGNORED + 1))[:, labels]
    return jnp.stack([reduce(jnp.logical_or, (labels == k for k in region)) for region in regions])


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
        regions_of = [np.flatnonzero(column).tolist() for column in membership(self.regions, self.classes).T]
        return group_sums(logits.astype(jnp.float32), regions_of)

    def error(self, logits: Float[Array, "output *voxel"], labels: Integer[Array, "*voxel"]) -> Float[Array, "*voxel"]:
        """1 − the probability of the true class, or the largest |p − y| over the regions."""
        logits = logits.astype(jnp.float32)
        if len(self.regions) > FEW:
            error = jax.nn.sigmoid(jnp.where(members(labels, self.regions), -logits, logits).max(0))
        elif self.regions:
            pairs = zip(jnp.unstack(logits), (members(labels, (region,))[0] for region in self.regions), strict=True)
            error = jax.nn.sigmoid(reduce(jnp.maximum, (jnp.where(inside, -row, row) for row, inside in pairs)))
        elif self.classes > FEW:
            error = 1 - jnp.take_along_axis(softmax(logits), labels[None].astype(jnp.int32), 0, mode="clip")[0]
        else:
            error = 1 - reduce(jnp.add, (jnp.where(labels == k, p, 0) for k, p in enumerate(softmax(logits))))
        return jnp.where(labels == IGNORED, 0, error)
