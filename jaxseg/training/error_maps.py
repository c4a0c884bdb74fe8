"""The network's answers for all resident scans, from which an adaptive sampler's error maps are made."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxseg.data.task import Shape
from jaxseg.devices.parallel import Team
from jaxseg.inference import volume, window
from jaxseg.models import Mode, Network
from jaxseg.models.heads import Head
from jaxseg.training.joined import apart

Row = tuple[int | None, ...]
"""A subject's number, or None, for each of this host's devices."""

_MOST_BOXES, _GRAIN = 3, 8
_WORTH_COMPILING = 2**24
"""The voxels that a further box must save in each epoch."""
_ABSENT = -20.0
"""The logit of any lesion outside a brain's box."""


def boxes_for(brains: Sequence[Sequence[int]], multiple: int | Shape, held: int) -> list[Shape]:
    """A few boxes, smallest first, that leave little padding around `brains`, of which an epoch sees `held`."""
    grain = np.lcm(multiple, _GRAIN)
    sizes = -(-np.array(brains) // grain) * grain
    candidates = np.unique(sizes, axis=0)
    voxels = np.where((sizes <= candidates[:, None]).all(-1), candidates.prod(1)[:, None], np.inf)
    boxes, paid = [sizes.max(0)], np.full(len(sizes), sizes.max(0).prod())
    while len(boxes) < _MOST_BOXES:
        savings = np.maximum(paid - voxels, 0).mean(1) * held
        if savings[best := savings.argmax()] < _WORTH_COMPILING:
            break
        boxes, paid = [*boxes, candidates[best]], np.minimum(paid, voxels[best])
    return sorted(((x, y, z) for x, y, z in np.array(boxes).tolist()), key=math.prod)


class Passes:
    """Each brain goes through the network in the smallest box that holds it, whatever else is resident."""

    def __init__(
        self,
        network: Network,
        head: Head,
        mode: Mode,
        team: Team,
        brains: Sequence[Sequence[int]],
        boxes: Sequence[Shape],
        sliding: volume.Sliding | None,
    ) -> None:
        self._network, self._head, self._mode, self._sliding = network, head, mode, sliding
        self._brains, self._boxes, self._voxels = brains, boxes, volume.voxels_at_once(network, team)
        self._box_of = np.less_equal(np.array(brains)[:, None], boxes).all(-1).argmax(1)
        largest = math.prod(boxes[-1])
        self.together = 1 if sliding or largest > network.max_voxels else volume.batch_of(largest, self._voxels)
        self._mapped = team.pmap(self._logits, (None, 0))

    def __call__(
        self, variables: Any, images: Array, held: Sequence[Row]
    ) -> Iterator[tuple[Int[np.ndarray, "device scan"], Float[Array, "device scan output x y z"]]]:
        """Some rows of each device and their logits, until all have been given. Some may be given twice."""
        queues = [self._batches(subjects) for subjects in zip(*held, strict=True)]
        for turn in range(max(map(len, queues))):
            rows, subjects = zip(*(queue[min(turn, len(queue) - 1)] for queue in queues), strict=True)
            tiles = self._sliding and self._sliding.for_each(self._boxes[0], [self._brains[one] for one in subjects])
            numbers, boxes = np.array(rows, np.int32), self._box_of[list(subjects)].astype(np.int32)
            yield numbers, self._mapped(variables, (images, numbers, boxes, tiles))

    def _batches(self, subjects: Sequence[int | None]) -> list[tuple[np.ndarray, int]]:
        """One device's rows in batches that share a box, each with its first subject."""
        batches: list[list[int]] = []
        for box in range(len(self._boxes)):
            rows = [row for row, one in enumerate(subjects) if one is not None and self._box_of[one] == box]
            batches += [rows[start : start + self.together] for start in range(0, len(rows), self.together)]
        return [(np.resize(rows, self.together), subjects[rows[0]] or 0) for rows in batches or [[0]]]

    def _logits(self, variables: Any, batch: tuple[Array, Array, Array, Any]) -> Array:
        images, rows, box, tiles = batch
        network = self._network, self._head.width, self._mode, apart(variables)
        _, x, y, z, _ = images.shape
        background = jnp.where((np.arange(self._head.width) > 0) | bool(self._head.regions), _ABSENT, 0.0)

        def within(shape: Shape, scans: Array) -> Array:
            place = (slice(None), *window.box(shape, (x, y, z)))
            if self.together > 1:
                logits = jnp.moveaxis(volume.one_pass(*network, scans[place]), 0, 1)
            else:
                logits = volume.logits(*network, scans[place][0], self._sliding, tiles, self._voxels)[None]
            outside = jnp.broadcast_to(background[:, None, None, None], (*logits.shape[:2], x, y, z))
            return outside.astype(logits.dtype).at[:, *place].set(logits).astype(jnp.float32)

        scans = jnp.stack([images[row] for row in rows])
        return lax.switch(box, [partial(within, shape) for shape in self._boxes], scans)
