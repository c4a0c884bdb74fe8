"""A sampler for someone else's training loop: two pure functions, with no `pmap` around them."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer, PRNGKeyArray

from jaxseg.data.task import Spacing
from jaxseg.devices import parallel
from jaxseg.models.heads import Head, Regions
from jaxseg.sampling.augmentation import Augmentation
from jaxseg.sampling.resident import Resident, Scans, Shelf
from jaxseg.sampling.sampler import Batch, Clock, Sampler, Volume


def hold(
    sampler: Sampler,
    images: Float[Array, "scan x y z channel"],
    labels: Integer[Array, "scan x y z"],
    classes: int,
    logits: Float[Array, "scan x y z output"] | None = None,
    regions: Regions = (),
) -> Resident:
    """Scans that are 0 outside the brain, ready to draw from.

    An adaptive sampler follows the errors of `logits`, which are by class or, given `regions`, by region.
    """
    images = jnp.asarray(images)
    scans = Scans(images, jnp.asarray(labels, jnp.uint8), (images != 0).any(-1))
    head, rows = Head(classes, regions), None if logits is None else jnp.moveaxis(logits, -1, 1)
    survey = jax.vmap(lambda scan, own: sampler.survey(Volume.of(scan, head, own)))(scans, rows)
    count, x, y, z, _ = images.shape
    return Resident((Shelf(scans, survey),), (count,), (x, y, z))


def draw_batch(
    sampler: Sampler,
    held: Resident,
    key: PRNGKeyArray,
    *,
    progress: Array | float = 0.0,
    augmentation: Augmentation | None = None,
    spacing: Spacing = (1.0, 1.0, 1.0),
) -> Batch:
    """One batch. `progress`, from 0 to 1, moves a curriculum on."""
    arguments = held, sum(held.slots), key, Clock(key, jnp.int32(0), jnp.float32(progress))
    return parallel.alone(
        lambda: augmentation.sample(sampler, *arguments, spacing) if augmentation else sampler.sample(*arguments)
    )[0]
