from dataclasses import replace

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from jaxseg.config import Config
from jaxseg.data.codings import CODINGS
from jaxseg.data.phantoms import TASK
from jaxseg.inference.model import Model, Stage
from jaxseg.inference.volume import Sliding
from jaxseg.models import DeepMedic, Mode, UNet
from jaxseg.models.heads import Head
from jaxseg.ops import FORMS
from jaxseg.planning.request import Request
from jaxseg.sampling import Uniform
from jaxseg.training.transfer import weights_for

MODE = Mode(FORMS["plain"], np.float32)
NETWORKS = [UNet((4, 4, 4), (1,)), UNet((4, 4), (1,), "batch", strided_stem=True), DeepMedic((4,), (4,))]
IMAGE = np.random.default_rng(0).normal(size=(1, 8, 8, 8, 4)).astype(np.float32)
pytestmark = pytest.mark.parametrize("network", NETWORKS, ids=["unet", "strided", "deepmedic"])


def variables(network, seed, channels=4, outputs=3):
    rng, image = np.random.default_rng(seed), np.zeros((1, 8, 8, 8, channels), np.float32)
    shapes = jax.eval_shape(lambda: network.init(jax.random.key(0), image, outputs, MODE))
    return jax.tree.map(lambda leaf: np.float32(rng.uniform(0.01, 0.2, leaf.shape)), shapes)


def origin(network):
    return Model(TASK, (Stage(network, variables(network, 0), TASK.coding, outputs="regions"),))


def test_only_other_labels_renew_the_output_layers(network):
    start = origin(network)

    def renewed(coding):
        head = Head.of("regions", coding)
        new = weights_for(start, variables(network, 1, outputs=head.width), replace(TASK, coding=coding), head)
        old = flatten_dict(start.stages[0].variables)
        return {name[1] for name, value in flatten_dict(new).items() if not np.array_equal(value, old[name])}

    heads = {name for name in start.stages[0].variables["params"] if name.startswith(("classifier", "side"))}
    as_many_others = replace(TASK.coding, classes=("background", "a", "b", "c"))
    assert not renewed(CODINGS["brats2023"]) and renewed(CODINGS["binary"]) == renewed(as_many_others) == heads


@pytest.mark.parametrize("channels", [("t2", "flair"), ("t1", "swi", "t2", "flair")])
def test_channels_are_matched_by_name(network, channels):
    start = origin(network)
    new = weights_for(
        start, variables(network, 1, len(channels)), replace(TASK, channels=channels), start.stages[0].head
    )
    given = np.stack([IMAGE[..., TASK.channels.index(c)] if c != "swi" else 0 * IMAGE[..., 0] for c in channels], -1)
    blanked = IMAGE * np.isin(TASK.channels, channels)
    answer = jax.jit(lambda variables, image: network.apply(variables, image, 3, MODE))
    np.testing.assert_allclose(answer(new, given), answer(start.stages[0].variables, blanked), rtol=1e-3, atol=1e-4)


def test_a_config_gets_the_network_its_window_and_a_patch_that_fits(network):
    model = Model(TASK, (replace(origin(network).stages[0], sliding=Sliding((8, 8, 8), 0.25)),))
    odd = Config(sampler=Uniform(patch=(7, 8, 15)))
    lent = Request(odd, None).configured(model)
    assert (lent.network, lent.window_overlap, lent.sampler.patch) == (network, 0.25, (8, 8, 16))
