"""Segmenting a stream of scans with one model or an ensemble, a scan on each device at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from jaxseg.cleanup import Cleanup, Removed
from jaxseg.data.task import Shape
from jaxseg.devices.parallel import Team
from jaxseg.errors import require
from jaxseg.inference import volume, window
from jaxseg.inference.cascade import lesion_box
from jaxseg.inference.model import Model, Stage
from jaxseg.models.heads import Head
from jaxseg.ops import likeliest, softmax

_SPACING_TOLERANCE = 0.05


class Prepared(Protocol):
    @property
    def image(self) -> np.ndarray: ...
    @property
    def brain(self) -> np.ndarray: ...


S = TypeVar("S", bound=Prepared)


@dataclass(frozen=True)
class Segmentation:
    labels: UInt8[np.ndarray, "x y z"]
    probabilities: Float[np.ndarray, "x y z class"] | None
    removed: tuple[Removed, ...] = ()
    """What the clean-up took away."""


@partial(jax.jit, static_argnums=0)
def _class_logits(head: Head, logits: Float[Array, "scan output x y z"]) -> Float[Array, "scan class x y z"]:
    return jax.vmap(head.class_logits)(logits)


@jax.jit
@jax.vmap
def _probabilities(logits: Float[Array, "class x y z"], mask: Array) -> Array:
    """Exactly background outside the mask."""
    return jnp.where(mask, softmax(logits), jnp.arange(len(logits))[:, None, None, None] == 0)


@jax.jit
@jax.vmap
def labels_of(scores: Float[Array, "class x y z"], mask: Array) -> UInt8[Array, "x y z"]:
    return jnp.where(mask, likeliest(scores), 0)


@dataclass(frozen=True)
class Segmenter:
    models: Sequence[Model]
    team: Team
    mirror: bool = False
    """Average with the prediction for the scan mirrored left to right."""
    keep_probabilities: bool = False
    form: str = "auto"
    raw: bool = False
    """Leave out the models' clean-up."""

    def __post_init__(self) -> None:
        first = self.models[0].task
        for task in (model.task for model in self.models):
            require(
                task.channels == first.channels and task.coding.classes == first.coding.classes,
                f"an ensemble's models must share channels and classes, but one has {first.channels} and "
                f"{first.coding.classes} and another {task.channels} and {task.coding.classes}",
            )
            require(
                np.allclose(task.spacing, first.spacing, rtol=_SPACING_TOLERANCE),
                f"an ensemble's models must share a spacing, but they have {first.spacing} and {task.spacing} mm",
            )

    @property
    def spare_channels(self) -> int:
        return min(model.spare_channels for model in self.models)

    @property
    def _stages(self) -> list[Stage]:
        return [stage for model in self.models for stage in model.stages]

    def segment(
        self, scans: Iterable[S], on_failure: Callable[[S, str], None] | None = None
    ) -> Iterator[tuple[S, Segmentation]]:
        """Results in order. A scan's result does not depend on the others."""
        group: list[S] = []
        for scan in scans:
            if group and self._window(scan) != self._window(group[0]):
                yield from self._segment_group(group)
                group = []
            group.append(scan)
            if len(group) == len(self._team(self._window(scan))):
                yield from self._segment_group(group)
                group = []
        if group:
            yield from self._segment_group(group)

    def _window(self, scan: Prepared) -> Shape:
        stages = self._stages
        multiple = math.lcm(*(stage.network.multiple for stage in stages))
        x, y, z = (
            -(-max(sides) // multiple) * multiple
            for sides in zip(*(s.least_window or (1, 1, 1) for s in stages), strict=True)
        )
        return window.fit([scan.brain.shape], multiple, (x, y, z))

    def _team(self, shape: Shape) -> Team:
        """CPU devices share one memory, which a scan large enough for tiles needs to itself."""
        huge = math.prod(shape) > 2 * max(stage.network.max_voxels for stage in self._stages)
        return Team(self.team.devices[:1]) if huge and self.team.platform == "cpu" else self.team

    def _segment_group(self, scans: list[S]) -> Iterator[tuple[S, Segmentation]]:
        shape = self._window(scans[0])
        team = self._team(shape)
        empty = [None] * (len(team) - len(scans))
        images = window.stack([*(scan.image for scan in scans), *empty], shape, scans[0].image)
        brains = window.stack([*(scan.brain for scan in scans), *empty], shape, scans[0].brain)
        scores, mask = self._scores(
            [model.stages for model in self.models], team, images, brains, self.keep_probabilities
        )
        labels = np.asarray(labels_of(scores, mask))
        for index, scan in enumerate(scans):
            box = window.box(scan.brain.shape, shape)
            kept = np.moveaxis(np.asarray(scores)[index], 0, -1)[box] if self.keep_probabilities else None
            yield scan, Segmentation(self._clean(labels[index][box]), kept)

    def _clean(self, labels: np.ndarray) -> np.ndarray:
        rules = [model.cleanup for model in self.models if model.cleanup and not self.raw]
        return Cleanup.mildest(rules).apply(labels, self.models[0].task) if rules else labels

    def _logits(self, model: Stage, team: Team, images: np.ndarray) -> Array:
        head = model.head
        logits = volume.mapped(model.network, head.width, self.form, model.precision, team, model.sliding)(
            model.variables, images
        )
        return _class_logits(head, logits) if head.regions else logits

    def _scores(
        self,
        models: Sequence[Sequence[Stage]],
        team: Team,
        images: np.ndarray,
        brains: np.ndarray,
        normalised: bool = False,
    ) -> tuple[Array, np.ndarray]:
        """Mean probabilities and where they count; or a lone model's logits, which rank the classes alike."""
        total: Any = None
        for *earlier, model in models:
            logits, mask = self._logits(model, team, images), brains
            if earlier and (locator := earlier[-1].crop):
                found = np.asarray(labels_of(*self._scores([earlier], team, images, brains))) > 0
                mask = brains & np.stack([lesion_box(one, locator.min_voxels, locator.margin) for one in found])
            if len(models) == 1 and not (normalised or self.mirror):
                return logits, mask
            share = _probabilities(logits, mask)
            if self.mirror:
                share = (share + _probabilities(jnp.flip(self._logits(model, team, images[:, ::-1]), 2), mask)) / 2
            total = share if total is None else total + share
        return total / len(models), brains
