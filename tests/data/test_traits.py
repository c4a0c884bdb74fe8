import json

import numpy as np
import pytest
from scipy import ndimage

from jaxseg.data import layouts, phantoms, prepare, records
from jaxseg.data.preprocessing import BEFORE_FORMAT_3, Preprocessing, Window
from jaxseg.data.traits import Profile, Traits, doubts_without_profile
from tests.data import heads
from tests.data.heads import BRAIN

CLEAN = heads.brain()
CT = Preprocessing(windows=(Window("t1"),))


def traits(channels, *arguments, **options):
    return heads.scan(channels, *arguments, **options).traits


def each(change, channels=CLEAN):
    return {name: change(array) for name, array in channels.items()}


def profile(change=lambda a: a, **options):
    return Profile.of([traits(each(change, heads.brain(seed)), **options) for seed in (2, 4, 6)])


@pytest.fixture(scope="module")
def stripped():
    return profile()


@pytest.mark.parametrize(
    "change",
    [
        heads.with_skull,
        lambda a: heads.with_skull(a, air=8),
        lambda a: np.pad(heads.with_skull(a, air=8), 10),
        lambda a: heads.with_skull(a, air=8) / 250 - 0.7,
        lambda a: heads.with_skull(a, bone=0),
        lambda a: heads.with_skull(a, bone=650),
        lambda a: heads.with_skull(a)[:, :36, 14:],
    ],
    ids=["blank air", "noise", "padded", "standardised", "black bone", "no bone", "defaced and cropped"],
)
def test_a_head_is_refused_by_a_model_of_brains(stripped, change):
    assert "not skull-stripped" in stripped.objection(traits(each(change)))


@pytest.mark.parametrize(
    "change",
    [
        lambda a: a * 1e-3,
        lambda a: (a - 400) / 90 * BRAIN,
        lambda a: ndimage.shift((a - 450) / 90 * BRAIN, 0.5),
        lambda a: a + 100 * (ndimage.binary_dilation(BRAIN, iterations=2) & ~BRAIN),
        lambda a: a * ndimage.binary_erosion(BRAIN, iterations=2),
        lambda a: a[:, :, 20:],
        lambda a: a[14:30, 14:34, 13:27],
        lambda a: a[:, :, 20:21],
    ],
    ids=["scaled", "standardised", "and resampled", "loose", "tight", "half", "block", "one slice"],
)
def test_other_brains_are_not_refused(stripped, change):
    assert stripped.objection(traits(each(change))) is None


def test_more_tissue_than_any_brain_is_refused_only_by_a_model_of_real_size(stripped):
    large = traits(CLEAN, spacing=(6.0, 6.0, 6.0))
    assert "more than any brain" in profile(spacing=(4.5, 4.5, 4.5)).objection(large)
    assert stripped.objection(large) is None and "spans 180×204×156 mm" in stripped.doubts(large)[0]


def test_a_model_of_heads_refuses_what_lacks_their_air():
    in_air = profile(lambda a: heads.with_skull(a, air=8))
    assert not in_air.stripped and in_air.objection(traits(each(lambda a: heads.with_skull(a, air=15)))) is None
    assert "is skull-stripped" in in_air.objection(traits(CLEAN))
    assert "blanked" in in_air.objection(traits(each(heads.with_skull)))


def test_ct_and_mri_are_told_apart(stripped):
    values, _ = heads.ct()
    of_ct = Profile.of([traits({"t1": heads.ct(seed)[0]}, CT) for seed in (1, 2)])
    assert "is CT" in stripped.objection(traits({"t1": values}))
    for mri in (CLEAN["t1"], CLEAN["t1"] // 8, heads.with_skull(CLEAN["t1"], air=8)):
        assert "not in Hounsfield units" in of_ct.objection(traits({"t1": mri}, CT))
    assert of_ct.doubts(traits({"t1": ndimage.rotate(values, 10, reshape=False, cval=-1000)[:, 6:]}, CT)) == []
    for part in (values, values[14:30, 14:34, 13:27]):
        assert of_ct.objection(traits({"t1": part}, CT)) is None


def test_doubts_name_thick_slices_and_swapped_channels():
    training = [phantoms.subject(seed).traits for seed in range(8)]
    known, channels = (
        Profile.of(training),
        dict(zip(phantoms.TASK.channels, phantoms._generate(9, (48,) * 3)[0], strict=True)),
    )
    assert known.stripped and known.doubts(traits(channels)) == []
    (doubt,) = known.doubts(traits(each(lambda a: a[..., ::4], channels), spacing=(1.0, 1.0, 4.0)))
    assert "4 mm thick" in doubt
    (doubt,) = known.doubts(traits(channels | {"t1": channels["t2"], "t2": channels["t1"]}))
    assert "t1 and t2" in doubt
    for kind, value in ((Profile, known), (Traits, training[0])):
        assert records.restore(kind, json.loads(json.dumps(records.describe(value)))) == value


def test_a_model_without_a_profile_doubts_a_head_larger_than_its_window():
    head, brain = (traits(channels, BEFORE_FORMAT_3) for channels in (each(heads.with_skull), CLEAN))
    assert "whole head" in doubts_without_profile(head, (32, 36, 32), (1, 1, 1))[0]
    assert not doubts_without_profile(head, (48, 48, 48), (1, 1, 1))
    assert not doubts_without_profile(brain, (16, 16, 16), (1, 1, 1))


def test_real_crops_are_familiar_to_a_model_of_the_others(real_data):
    dataset = layouts.find_dataset(real_data / "hippocampus")
    task = prepare.plan_task(dataset.cases[::5], dataset)
    found = [prepare.load_scan(case, task).traits for case in dataset.cases[::5]]
    for index, one in enumerate(found):
        others = Profile.of(found[:index] + found[index + 1 :])
        assert others.objection(one) is None and not others.doubts(one)
    assert "crop it" in others.objection(traits({task.channels[0]: CLEAN["t1"]}, spacing=(4.5, 4.5, 4.5)))
