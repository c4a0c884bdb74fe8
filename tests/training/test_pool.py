import jax
import numpy as np
import pytest

from jaxseg.data import phantoms
from jaxseg.devices import runtime
from jaxseg.devices.parallel import Team
from jaxseg.inference import window
from jaxseg.models import VNet
from jaxseg.training import pool
from jaxseg.training.pool import TURNOVER, residents
from tests import support


@pytest.mark.parametrize(("subjects", "slots"), [(180, 14), (7, 6), (1251, 100), (5, 1), (5, 5)])
def test_residents_are_distinct_and_everyone_gets_a_turn(subjects, slots):
    epochs = [residents(subjects, slots, 0, epoch) for epoch in range(-(-subjects // min(slots, TURNOVER)))]
    assert all(len(set(held)) == slots for held in epochs)
    assert set().union(*epochs) == set(range(subjects))
    assert (np.diff(epochs, axis=0) != 0).sum(1).max(initial=0) <= TURNOVER


def test_the_order_follows_the_seed():
    assert residents(50, 5, 1, 3) == residents(50, 5, 1, 3) != residents(50, 5, 2, 3)


def test_the_devices_hold_each_epochs_residents_whatever_came_before():
    train = support.subjects(7)
    walked, jumped = (support.trainer(support.tiny("per_class"), 2, (3, 0), train).pool for _ in range(2))
    for epoch in (1, 2, 3):
        walked.read_ahead(epoch)
        walked.begin_epoch(epoch)
    jumped.begin_epoch(3)
    support.assert_same(walked.resident, jumped.resident)
    images = np.asarray(walked.resident.scans.image)
    for slot, index in enumerate(residents(7, 3, 0, 3)):
        image = train[index].image
        np.testing.assert_array_equal(images[slot % 2, slot // 2][window.box(image.shape, walked.shape)], image)


def test_the_pool_keeps_within_its_limit():
    held = support.trainer(support.tiny("basass", "pool_gb=0.003"), 2, train=support.subjects(12)).pool
    assert 1.5e6 < sum(leaf.nbytes for leaf in jax.tree.leaves(held.resident)) <= 3e6 and held.slots < 12


def test_a_card_gives_the_pool_what_its_network_leaves(monkeypatch):
    monkeypatch.setattr(Team, "platform", "gpu")
    train, config = support.subjects(1) * 2000, support.tiny("per_class", "precision=float32")

    def share(memory, max_voxels):
        monkeypatch.setattr(runtime, "memory_bytes", lambda _: memory)
        monkeypatch.setattr(VNet, "max_voxels", max_voxels)
        return pool.slots_for(config, phantoms.TASK, train, (), support.team(1))[0] * 11 * 32**3 / memory

    assert share(5e8, 10**4) == pytest.approx(0.62, abs=0.01)
    assert share(5e8, 10**7) == pytest.approx(0.32, abs=0.01)
    monkeypatch.setattr(pool.sizing, "step_bytes", lambda *_: (3e8, 0))
    assert share(5e8, 10**4) == pytest.approx(0.17, abs=0.01), "a large step takes from the pool"


def test_scans_that_a_card_has_no_room_for_wait_on_the_host(monkeypatch):
    train = support.subjects(6)
    tight, roomy = (support.trainer(support.tiny("per_class"), 1, (3, 0), train).pool for _ in range(2))
    with monkeypatch.context() as patch:
        patch.setattr(Team, "platform", "gpu")
        patch.setattr(runtime, "memory_bytes", lambda _: 30 * 10 * 32**3)
        tight.read_ahead(1)
    assert [isinstance(read.result().image, jax.Array) for read in tight._coming.values()] == [True, False, False]
    for each in (tight, roomy):
        each.begin_epoch(1)
    support.assert_same(tight.resident, roomy.resident)
