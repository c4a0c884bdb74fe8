"""Each network and each sampler learns the phantoms, at reduced size."""

import pytest

from jaxseg import config
from jaxseg.data import phantoms
from jaxseg.inference.segmenter import Segmenter
from jaxseg.training import validation
from tests import support

PATCHES = ["sampler.patch=16", "sampler.batch=4", "sampler.steps_per_epoch=40"]
VNET = "network.widths=8,8"


@pytest.mark.parametrize(
    "settings",
    [
        ["basass", *PATCHES, VNET],
        pytest.param(["basass_median", *PATCHES, "network.widths=8,"], marks=pytest.mark.thorough),
        pytest.param(["cased_slow", *PATCHES, "network.widths=8,"], marks=pytest.mark.thorough),
        pytest.param(["fg_bg", *PATCHES, "network.widths=8,"], marks=pytest.mark.thorough),
        pytest.param(["per_class", *PATCHES, "network.widths=8,"], marks=pytest.mark.thorough),
        ["dense_dice", "sampler.patch=32", "network.widths=8,"],
        ["basass_deepmedic", *PATCHES, "network.widths=8,8", "network.hidden=16"],
        ["highresnet", *PATCHES, "network.widths=8,12", "network.blocks=1", "network.hidden=16"],
        ["quick", *PATCHES, "network.widths=16,16"],
        ["unet", *PATCHES, "network.widths=8,8,8"],
    ],
    ids=lambda settings: settings[0],
)
def test_learns(settings):
    subjects = support.subjects(8)
    trainer = support.trainer(config.load(settings[0], [*settings[1:], "optimizer.rate=0.01"]), train=subjects[:6])
    while trainer.step < 120:
        trainer.advance(trainer.epoch_steps, 120)
        trainer.begin_epoch()
    scores = validation.score(Segmenter([trainer.model()], support.team(1)), subjects[6:])
    assert validation.mean_dice(scores, phantoms.TASK)["WT"] > 0.75
