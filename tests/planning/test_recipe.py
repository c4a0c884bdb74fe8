"""What quick.py and unet.py make of data of several kinds."""

import json
import math
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxseg import api, config
from jaxseg.data import phantoms
from jaxseg.data.codings import CODINGS
from jaxseg.data.task import Subject
from jaxseg.errors import UserError
from jaxseg.models.layers import variable_shapes
from jaxseg.planning import planner, recipe
from jaxseg.planning.fingerprint import Fingerprint
from jaxseg.planning.request import Request
from tests.data import scans

BINARY = CODINGS["binary"]
CONFIGS = {name: config.load(name) for name in ("quick", "unet")}


def data(spacing=(1, 1, 1), scan=(140, 170, 140), span=(65, 85, 70), anatomy=False, lesion_ml=80, thinnest=4, pose=5):
    return Fingerprint(spacing, np.array(scan), anatomy, np.array(span), lesion_ml, thinnest, pose)


def fitted(fingerprint, name="quick", effort=1, coding=BINARY):
    return recipe.fit(CONFIGS[name], (), fingerprint, coding, effort).config


HEART = data((1.5, 1.5, 10), (216, 256, 10), (110, 100, 90), True, 400, 9, 30)
ATRIUM = data((0.625,) * 3, (576, 576, 88), (70, 50, 45), True, 80, 13)


def test_thick_slices_get_flat_kernels_and_are_not_halved_or_tilted():
    for name in CONFIGS:
        plan = fitted(HEART, name)
        kernels = [
            leaf["kernel"].shape[:3]
            for leaf in variable_shapes(plan.network, 1, 4)["params"]["Stage_0"].values()
            if "kernel" in leaf
        ]
        assert plan.network.factors(1) == plan.network.factors(2) == (2, 2, 1)
        assert kernels == [(3, 3, 1 if name == "unet" else 3)] * 2
        assert plan.sampler.patch[2] == 10 and min(plan.sampler.patch[:2]) >= 128
        assert (plan.augmentation.slice_axis, plan.augmentation.lesion_contrast) == (2, 0)
        assert plan.augmentation.rotation > 45


def test_a_large_structure_in_small_voxels_is_taken_coarser_and_seen_whole():
    plan = fitted(ATRIUM)
    assert plan.spacing[0] > 0.9 and (np.multiply(plan.sampler.patch, plan.spacing) > ATRIUM.span).all()
    assert fitted(replace(ATRIUM, thinnest=2)).spacing is None and fitted(ATRIUM, "unet").spacing is None


def test_the_stem_is_strided_unless_lesions_are_small_or_the_anatomy_is():
    crop = data(scan=(35, 50, 35), span=(20, 38, 25), anatomy=True)
    assert [fitted(each).network.strided_stem for each in (data(), data(lesion_ml=0.03), crop)] == [True, False, False]
    assert fitted(crop).sampler.patch == (32, 48, 32) and fitted(crop).augmentation.flips == (0,)


def test_outputs_are_regions_where_those_overlap():
    assert [fitted(data(), coding=coding).outputs for coding in (BINARY, phantoms.TASK.coding)] == [
        "classes",
        "regions",
    ]


def test_more_effort_buys_a_larger_step_and_never_fewer_steps_than_five_minutes_have():
    def cost(effort):
        plan = fitted(data(), effort=effort)
        return plan.sampler.batch * sum(width**2 / 8**level for level, width in enumerate(plan.network.widths))

    efforts = [0.5, 1, 2, 3, 6, 12, 48, 50, 500]
    costs = np.array([cost(effort) for effort in efforts])
    assert costs[0] == costs[1] < costs[4] < costs[-1] and (np.diff(costs) >= 0).all()
    assert (efforts / costs >= efforts[0] / costs[0]).all()


sides = st.tuples(*[st.sampled_from([1, 2, 3, 9, 20, 50, 170, 600])] * 3)
lengths = st.tuples(*[st.sampled_from([0.1, 0.5, 0.9, 1.0, 2.0, 5.0, 10.0])] * 3)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.sampled_from(list(CONFIGS)), lengths, sides, st.floats(0.01, 1), st.booleans(), st.sampled_from([0.01, 50]))
def test_any_scans_get_a_sound_plan_of_bounded_size(name, spacing, scan, share, anatomy, lesion_ml):
    span = np.ceil(np.multiply(scan, share)) * spacing
    plan = fitted(data(spacing, scan, span, anatomy, lesion_ml, span.min()), name)
    plan.check()
    assert math.prod(plan.sampler.patch) <= (2**20 if name == "quick" else 2**22)
    for axis, side in enumerate(scan):
        assert plan.sampler.patch[axis] <= (1 if side == 1 else 2 * side + 2)
        assert side > 1 or plan.network.sides(9)[axis] == 1


def subject(label):
    return Subject("", np.ones((*label.shape, 1), np.float16), label >= 0, label, tuple(np.bincount(label.ravel())))


def test_the_fingerprint_measures_boxes():
    task, rng = replace(phantoms.TASK, coding=BINARY, spacing=(1.0, 2.0, 1.0)), np.random.default_rng(0)
    organs, lesions = np.zeros((2, 8, 40, 20, 40), np.uint8)
    for organ, lesion in zip(organs, lesions, strict=True):
        x, y, z = rng.integers(3, 6, 3)
        organ[x : x + 30, y : y + 5, z : z + 10] = 1
        (x, y, z), side = rng.integers(0, (30, 14, 30)), rng.integers(2, 10)
        lesion[x : x + side, y : y + side, z : z + side] = 1
    found = Fingerprint.of(list(map(subject, organs)), task)
    assert (found.anatomy, found.scan.tolist(), found.span.tolist()) == (True, [40, 20, 40], [30, 10, 10])
    assert (found.lesion_ml, found.thinnest, found.pose) == pytest.approx((3, 3 * 3000 / 1400, 0), abs=1e-3)
    assert not Fingerprint.of(list(map(subject, lesions)), task).anatomy


def test_what_a_user_sets_or_writes_stands_and_the_rest_fits_it(phantom_folder):
    def plan(given="quick", *assignments):
        return planner.make(Request(given, phantom_folder, settings=assignments))[0]

    free, quick = plan(), CONFIGS["quick"]
    lines = [reason.partition(": ")[0].split() for reason in free.reasons if "=" in reason.partition(": ")[0]]
    assert plan("quick", *(setting for line in lines for setting in line), "recipe=none").config == free.config
    chosen = plan("quick", "network.widths=8,8", "sampler.batch=3", "network.strided_stem=false", "spacing=2")
    assert (chosen.config.network.widths, chosen.config.sampler.batch, chosen.task.spacing) == ((8, 8), 3, (2, 2, 2))
    assert "network.widths" not in chosen.summary() and max(chosen.config.sampler.patch) <= 16
    written = plan(replace(quick, sampler=replace(quick.sampler, patch=(64, 64, 16))))
    assert written.config.sampler.patch == (64, 64, 16)
    assert plan("quick", "network=VNet", "augmentation=false", "cleanup=false").config.augmentation is None
    with pytest.raises(UserError, match="multiples of"):
        plan("quick", "sampler.patch=50")


@pytest.mark.parametrize(("name", "slices"), [pytest.param("quick", 1, marks=pytest.mark.thorough), ("unet", 6)])
def test_single_and_thick_slices_are_learnt(tmp_path, name, slices):
    rng = np.random.default_rng(0)
    for case in range(6):
        label = np.zeros((24, 24, slices), np.uint8)
        x, y = rng.integers(5, 9, 2)
        label[x : x + 10, y : y + 8, slices // 3 :] = 1
        affine = np.diag([1.5, 1.5, rng.choice([8, 10]) if slices == 1 else 10, 1])
        scans.save(tmp_path / f"imagesTr/c{case}_0000.nii.gz", rng.normal(400 + 200.0 * label, 20), affine)
        scans.save(tmp_path / f"labelsTr/c{case}.nii.gz", label, affine)
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": {"0": "T1"}, "labels": {"lesion": 1}}))
    light = ["sampler.batch=1", "network.widths=8,8,8", "network.blocks=0", "optimizer.rate=0.02", "augmentation=false"]
    run = api.train(name, tmp_path, out=tmp_path / "run", steps=60, settings=light)
    assert run.dice["lesion"] > 0.9
    assert nib.load(next(run.folder.glob("held_out/*.nii.gz"))).shape == (24, 24, slices)


@pytest.mark.parametrize(("name", "anatomy"), [("hippocampus", True), ("brats2018/val", False)])
def test_real_hippocampi_are_anatomy_and_gliomas_are_not(real_data, tmp_path, name, anatomy):
    from jaxseg.data import cache, prepare
    from jaxseg.data.layouts import find_dataset

    found = find_dataset(real_data / name)
    task = prepare.plan_task(found.cases[:8], found)
    assert Fingerprint.of(cache.prepare(found.cases[:8], task, found.coding), task).anatomy == anatomy
