import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxseg.inference import volume, window
from jaxseg.models import Mode, VNet
from jaxseg.models.heads import Head
from jaxseg.models.layers import variable_shapes
from jaxseg.ops import FORMS
from jaxseg.training.error_maps import Passes, boxes_for
from tests import support

NETWORK, MODE, WINDOW = VNet((2,)), Mode(FORMS["plain"], jnp.float32), (16, 16, 16)


def test_a_few_boxes_hold_all_brains_with_less_padding():
    brains = np.random.default_rng(0).integers((125, 150, 125), (152, 185, 150), (300, 3))
    boxes = np.array(boxes_for(brains, 16, 171))
    fits = (brains[:, None] <= boxes).all(-1)
    assert len(boxes) == 3 and fits[:, -1].all() and not (boxes % 16).any()
    assert boxes[fits.argmax(1)].prod(1).mean() < 0.9 * boxes[-1].prod()
    assert boxes_for(brains, 16, 14) == [(160, 192, 160)]


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize(("voxels", "sliding"), [(0, None), (2 * 16**3, None), (2**10, volume.Sliding((8, 8, 8), 0.5))])
def test_each_brain_is_seen_in_its_own_box_whatever_its_neighbours(monkeypatch, voxels, sliding):
    monkeypatch.setattr(volume, "voxels_at_once", lambda *_: voxels)
    rng, held = np.random.default_rng(0), [(0, 1), (2, 3), (4, None)]
    brains, boxes = (
        [(8, 7, 8), (16, 9, 8), (5, 8, 8), (8, 8, 8), (8, 8, 3)],
        [WINDOW] if sliding else [(8,) * 3, WINDOW],
    )
    variables = jax.tree.map(lambda x: rng.random(x.shape, np.float32), variable_shapes(NETWORK, 1, 3))
    images = rng.normal(size=(2, 3, *WINDOW, 1)).astype(np.float32)
    passes, found = Passes(NETWORK, Head(3), MODE, support.team(2), brains, boxes, sliding), {}
    for rows, logits in passes(variables, images, held):
        assert rows.shape == (2, 2 if voxels and not sliding else 1)
        found |= {(device, rows[device, n]): np.asarray(logits)[device, n] for device, n in np.ndindex(rows.shape)}

    alone = jax.jit(lambda image, tiles: volume.logits(NETWORK, 3, MODE, variables, image, sliding, tiles))
    for number, brain in enumerate(brains):
        row, device = divmod(number, 2)
        box = window.box(boxes[-1 if number == 1 else 0], WINDOW)
        expected = alone(images[device, row][box], sliding and sliding.tiles(WINDOW, brain))
        np.testing.assert_allclose(found[device, row][:, *box], expected, rtol=1e-4, atol=1e-4)
        assert sliding or number == 1 or jax.nn.softmax(found[device, row][:, 0, 0, 0])[0] == 1
