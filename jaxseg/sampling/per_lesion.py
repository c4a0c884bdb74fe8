"""A sampler that weighs lesions rather than their voxels, and spends little of a patch outside its scan."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from jaxseg.errors import require
from jaxseg.sampling.fixed import Balanced
from jaxseg.sampling.resident import Draws, Resident, patch_sums
from jaxseg.sampling.sampler import Clock, Volume

_MOST_CLASSES = 8
"""Each class costs a sweep of the scan. More than these are anatomy, and are drawn by the voxel."""
_OVERHANG = 8
"""A patch that is moved into its scan may still overhang by its side over this."""


@dataclass(frozen=True)
class PerLesion(Balanced):
    """As `Balanced`, but all patches that have any of a class in their middle are equally likely for that class.

    A speck is then drawn nearly as often as a lesion of the middle's size, and is not always at the patch's centre.
    """

    middle: float = 0.5
    """As a share of each side of the patch. With 0 it is the centre alone."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.middle <= 1, "middle must be between 0 and 1")

    def sets(self, volume: Volume) -> Sequence[Array]:
        healthy, *lesions = volume.by_class
        x, y, z = (int(self.middle * side / 2) * 2 + 1 for side in self.patch)
        if volume.classes > _MOST_CLASSES or x * y * z == 1:
            return volume.by_class
        return [healthy, *(patch_sums(lesion.astype(jnp.float32), (x, y, z)) > 0 for lesion in lesions)]

    def notes(self, volume: Volume) -> Int[Array, "2 axis"]:
        """The first and the last voxel of the brain along each axis."""
        lines = [volume.brain.any(others) for others in ((1, 2), (0, 2), (0, 1))]
        return jnp.array([(line.argmax(), len(line) - 1 - line[::-1].argmax()) for line in lines]).T

    def draw(self, resident: Resident, slots: int, key: PRNGKeyArray, clock: Clock) -> Draws:
        """Along an axis of under two patches, the voxel drawn lies as far through its patch as through its scan."""
        slot, voxel, _ = super().draw(resident, slots, key, clock)
        first, last = jnp.unstack(resident.look_up(slot, lambda shelf, row: shelf.survey.notes[row]), axis=1)
        patch, side = np.array(self.patch), last - first + 1
        slack = patch // _OVERHANG
        through = (voxel - first + 0.5) / side
        place = slack + jnp.floor(through * (patch - 2 * slack)).astype(jnp.int32)
        moved = jnp.clip(voxel - place + (patch - 1) // 2, first, last)
        return Draws(slot, jnp.where(side < 2 * patch, moved, voxel))
