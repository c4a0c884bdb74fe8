from dataclasses import replace
from types import SimpleNamespace

import jax
import pytest

from jaxseg import config
from jaxseg.data.phantoms import TASK
from jaxseg.devices.parallel import Team
from jaxseg.planning import choices, sizing
from tests import support

BRATS, GB = [(140, 172, 136)], 1e9
UNET = config.load("unet", ["precision=bfloat16"])
ANATOMY = sizing.anatomy(UNET.network, TASK)


@pytest.mark.parametrize(
    ("brains", "devices", "memory", "expected"),
    [
        (BRATS * 1000, 1, 40 * GB, ((128, 128, 128), 4)),
        (BRATS * 14, 1, 40 * GB, ((128, 128, 128), 2)),
        (BRATS * 14, 4, 40 * GB, ((128, 128, 128), 4)),
        ([(300, 300, 24), (280, 310, 30), (310, 290, 90)], 1, 40 * GB, ((128, 128, 32), 2)),
    ],
)
def test_sizes_follow_the_data(brains, devices, memory, expected):
    assert sizing.fit(UNET, brains, ANATOMY, devices, memory) == expected


def test_the_batch_and_then_the_patch_shrink_until_a_step_fits():
    fixed, each_voxel = sizing.step_bytes(UNET, ANATOMY)
    voxels = []
    for memory in (40 * GB, 12 * GB, 6 * GB, 3 * GB):
        (x, y, z), batch = sizing.fit(UNET, BRATS * 1000, ANATOMY, 1, memory)
        voxels.append(batch * x * y * z)
        assert fixed + each_voxel * voxels[-1] <= memory and batch >= 2 and x % 32 == y % 32 == z % 32 == 0
    assert voxels == sorted(voxels, reverse=True) and voxels[-1] < voxels[0] / 4


def test_sizes_never_grow():
    assert sizing.fit(
        config.load("unet", ["sampler.patch=64", "sampler.batch=1"]), BRATS * 99, ANATOMY, 1, 99 * GB
    ) == (
        (64,) * 3,
        1,
    )


@pytest.fixture
def cards(monkeypatch):
    monkeypatch.setattr(sizing, "anatomy", lambda *_: ANATOMY)

    class Card(SimpleNamespace):
        platform, process_index, local_hardware_id = "gpu", 0, 0

    def cards(count, gb):
        devices = [Card(memory_stats=lambda: {"bytes_limit": 0.75 * gb * GB})] * count
        monkeypatch.setattr(jax, "devices", lambda: devices)
        return Team(tuple(devices))

    return cards


@pytest.mark.parametrize(
    ("count", "given", "expected"), [(1, [], 4), (3, [], 6), (8, [], 8), (8, ["sampler.batch"], 4)]
)
def test_no_card_idles_unless_the_batch_was_set(cards, count, given, expected):
    cards(count, 80)
    assert choices.resolve(UNET, given, TASK, BRATS * 1000, {})[0].sampler.batch == expected


@pytest.mark.parametrize(
    ("gb", "setting", "again", "whole"),
    [(24, None, False, True), (11, None, True, True), (11, False, False, False)],
)
def test_a_small_card_rematerialises_before_the_patch_shrinks(cards, gb, setting, again, whole):
    team = cards(1, gb)
    fitted, _ = choices.resolve(replace(UNET, rematerialise=setting), [], TASK, BRATS * 1000, {})
    assert sizing.within_memory(fitted, TASK, (160, 192, 160), team).rematerialise == again
    assert (fitted.sampler.patch == (128, 128, 128)) == whole


def test_the_estimate_is_near_what_the_compiler_reserves():
    small = config.load(
        "unet",
        [
            "network.widths=16,32",
            "sampler.patch=32",
            "sampler.batch=2",
            "precision=float32",
            "form=plain",
            "augmentation=false",
        ],
    )
    trainer = support.trainer(small, train=support.subjects(1))
    compiled = trainer.mapped_advance.lower(*trainer.advance_arguments(1, 1)).compile()
    fixed, each_voxel = sizing.step_bytes(small, sizing.anatomy(small.network, TASK))
    assert 0.8 < (fixed + each_voxel * 2 * 32**3) / compiled.memory_analysis().temp_size_in_bytes < 3
