import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxseg.inference import volume
from jaxseg.models import Mode, VNet
from jaxseg.models.heads import Head
from jaxseg.models.layers import variable_shapes
from jaxseg.ops import FORMS
from jaxseg.training.error_maps import Passes
from tests import support

NETWORK, MODE, WINDOW = VNet((2,)), Mode(FORMS["plain"], jnp.float32), (16, 16, 16)


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize(("voxels", "sliding"), [(0, None), (2 * 16**3, None), (2**10, volume.Sliding((8, 8, 8), 0.5))])
def test_each_brain_is_seen_whatever_its_neighbours_and_empty_rows_are_not(monkeypatch, voxels, sliding):
    monkeypatch.setattr(volume, "voxels_at_once", lambda *_: voxels)
    rng, held = np.random.default_rng(0), [(0, 1), (2, 3), (4, None), (None, None)]
    brains = [(8, 7, 8), (16, 9, 8), (5, 8, 8), (8, 8, 8), (8, 8, 3)]
    variables = jax.tree.map(lambda x: rng.random(x.shape, np.float32), variable_shapes(NETWORK, 1, 3))
    images = rng.normal(size=(2, 4, *WINDOW, 1)).astype(np.float32)
    passes, found = Passes(NETWORK, Head(3), MODE, support.team(2), brains, sliding), {}
    for rows, logits in passes(variables, images, held):
        assert rows.shape == (2, 2 if voxels and not sliding else 1) and rows.max() < 3
        found |= {(device, rows[device, n]): np.asarray(logits)[device, n] for device, n in np.ndindex(rows.shape)}

    alone = jax.jit(lambda image, tiles: volume.logits(NETWORK, 3, MODE, variables, image, sliding, tiles))
    for number, brain in enumerate(brains):
        row, device = divmod(number, 2)
        expected = alone(images[device, row], sliding and sliding.tiles(WINDOW, brain))
        np.testing.assert_allclose(found[device, row], expected, rtol=1e-4, atol=1e-4)
