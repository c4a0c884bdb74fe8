"""A model's scores for a scan on each device. They stay there, and only what is asked for is fetched."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8

from jaxseg.data.boxes import Box
from jaxseg.devices.parallel import Team
from jaxseg.inference.doubt import FAINTEST
from jaxseg.models.heads import Head
from jaxseg.ops import likeliest, softmax

_FETCH = 2**14
"""Voxels are looked up this many at a time, as each other number would be compiled anew."""


@dataclass(frozen=True)
class Answer:
    scores: Float[Array, "scan output x y z"]
    mask: Bool[np.ndarray, "scan x y z"]
    """Everything outside it is exactly background."""
    head: Head | None
    """The scores are this head's logits or, without one, the classes' probabilities."""
    team: Team

    @classmethod
    def mean(cls, answers: Iterable["Answer"], count: int) -> "Answer":
        total = functools.reduce(cls._plus, answers)
        return total if count == 1 else replace(total, scores=total.scores / count)

    def _plus(self, other: "Answer") -> "Answer":
        return Answer(self.probabilities() + other.probabilities(), self.mask | other.mask, None, self.team)

    def with_mirrored(self, logits: Float[Array, "scan output x y z"]) -> "Answer":
        return replace(self, scores=self._map(_both_hands, logits, self.mask), head=None)

    def labels(self) -> UInt8[Array, "scan x y z"]:
        return self._map(_labels, self.mask)

    def suspects(self) -> Bool[Array, "scan x y z"]:
        """Where some class is more than faintly possible."""
        return self._map(_suspects, self.mask)

    def probabilities(self) -> Float[Array, "scan class x y z"]:
        return self._map(_probabilities, self.mask) if self.head else self.scores

    def at(self, scan: int, box: Box, voxels: Int[np.ndarray, "voxel 3"]) -> Float[np.ndarray, "voxel class"]:
        """The probabilities at some of the mask's voxels, counted from the start of `box`."""
        spare = -len(voxels) % _FETCH if len(voxels) else _FETCH
        padded = np.pad(voxels + np.array([side.start for side in box]), ((0, spare), (0, 0)))
        batches = (np.stack([batch] * len(self.team)) for batch in padded.astype(np.int32).reshape(-1, _FETCH, 3))
        asked = [self._map(_at, batch) for batch in batches]
        return np.concatenate([rows[scan] for rows in jax.device_get(asked)], 1).T[: len(voxels)]

    def _map(self, function: Callable[..., Array], *arguments: Any) -> Array:
        return _mapped(function, self.head, self.team)(self.scores, *arguments)


@functools.cache
def _mapped(function: Callable[..., Array], head: Head | None, team: Team) -> Callable[..., Array]:
    return team.pmap(functools.partial(function, head))


def _labels(head: Head | None, scores: Array, mask: Array) -> Array:
    return jnp.where(mask, likeliest(head.class_logits(scores) if head else scores), 0)


def _suspects(head: Head | None, scores: Array, mask: Array) -> Array:
    scores = head.class_logits(scores) if head else scores
    handicapped = scores[:1] + np.log(FAINTEST) if head else scores[:1] * FAINTEST
    return mask & (likeliest(jnp.concatenate([handicapped, scores[1:]])) > 0)


def _probabilities(head: Head, logits: Array, mask: Array) -> Array:
    return jnp.where(mask, softmax(head.class_logits(logits)), jnp.arange(head.classes)[:, None, None, None] == 0)


def _both_hands(head: Head, logits: Array, mirrored: Array, mask: Array) -> Array:
    return (_probabilities(head, logits, mask) + _probabilities(head, jnp.flip(mirrored, 1), mask)) / 2


def _at(head: Head | None, scores: Array, voxels: Array) -> Array:
    rows = scores[:, *voxels.T]
    return softmax(head.class_logits(rows)) if head else rows
