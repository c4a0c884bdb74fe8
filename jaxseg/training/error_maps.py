"""The network's answers for resident scans, from which an adaptive sampler's error maps are made."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxseg.devices.parallel import Team
from jaxseg.inference import volume
from jaxseg.models import Mode, Network
from jaxseg.models.heads import Head
from jaxseg.training.joined import apart

Row = tuple[int | None, ...]
"""A subject's number, or None, for each of this host's devices."""


class Passes:
    """Each brain goes through the network in its shelf's box, or in the sliding windows that cover it."""

    def __init__(
        self,
        network: Network,
        head: Head,
        mode: Mode,
        team: Team,
        brains: Sequence[Sequence[int]],
        sliding: volume.Sliding | None,
    ) -> None:
        self._network, self._head, self._mode, self._sliding = network, head, mode, sliding
        self._brains, self._voxels = brains, volume.voxels_at_once(network, team)
        self._mapped = team.pmap(self._logits, (None, 0))

    def __call__(
        self, variables: Any, images: Array, held: Sequence[Row]
    ) -> Iterator[tuple[Int[np.ndarray, "device scan"], Float[Array, "device scan output x y z"]]]:
        """Some of a shelf's rows and their logits, until all that hold a scan have been given. Some may come twice."""
        devices, room, *box, _ = images.shape
        alone = self._sliding or math.prod(box) > self._network.max_voxels
        together = 1 if alone else volume.batch_of(math.prod(box), min(self._voxels, room * math.prod(box)))
        filled = [row for row, subjects in enumerate(held) if set(subjects) != {None}]
        for start in range(0, len(filled), together):
            brains = [(1, 1, 1) if one is None else self._brains[one] for one in held[filled[start]]]
            rows = np.tile(np.resize(filled[start : start + together], together).astype(np.int32), (devices, 1))
            yield rows, self._mapped(variables, (images, rows, self._sliding and self._sliding.for_each(box, brains)))

    def _logits(self, variables: Any, batch: tuple[Array, Array, Any]) -> Array:
        images, rows, tiles = batch
        network = self._network, self._head.width, self._mode, apart(variables)
        scans = jnp.stack([images[row] for row in rows])
        if len(rows) > 1:
            return jnp.moveaxis(volume.one_pass(*network, scans), 0, 1).astype(jnp.float32)
        return volume.logits(*network, scans[0], self._sliding, tiles, self._voxels)[None].astype(jnp.float32)
