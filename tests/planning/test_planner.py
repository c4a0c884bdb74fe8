import json
import shutil
from dataclasses import fields, replace

import nibabel as nib
import numpy as np
import pytest

from jaxseg import config
from jaxseg.commands import check
from jaxseg.data import phantoms
from jaxseg.errors import UserError
from jaxseg.planning import choices, planner
from jaxseg.planning.request import Request
from jaxseg.storage import plans
from tests.data import scans
from tests.support import SHAPE, TINY


def plan_of(data, name="quick", *settings, origin=None, **options):
    return planner.make(Request(name, data, settings=(*TINY, *settings), **options), origin)[0]


def test_folds_share_a_plan_but_for_what_their_training_cases_decide(tmp_path):
    for number, thickness in enumerate((1, 2, 3, 4)):
        phantoms.write(tmp_path, 1, (20 + 30 * number, 20, 20), number)
        for path in tmp_path.glob(f"*{number}/*"):
            scans.save(path, scans.voxels(path), np.diag([1, 1, thickness, 1]))
    first, second = (plan_of(tmp_path, "unet", "sampler.patch=128", fold=fold, folds=2) for fold in "01")
    assert {f.name for f in fields(first) if getattr(first, f.name) != getattr(second, f.name)} == {
        "split",
        "data",
        "fitted",
    }
    assert first.folds == (first.split["val"], second.split["val"]) and first.task.spacing == (1, 1, 2.5)


@pytest.mark.parametrize("name", sorted(path.stem for path in config.SHIPPED.glob("*.py")))
def test_a_stored_plan_is_the_same_plan_whatever_the_config_has_become(phantom_plan, name):
    plan = replace(phantom_plan, config=config.load(name))
    stored = json.loads(json.dumps(plans.describe(plan)))
    assert plans.restore(stored, config.load("highresnet")) == plan
    assert not stored["config"].keys() & set(config.MACHINE)


@pytest.fixture(scope="module")
def phantom_plan(phantom_folder):
    return plan_of(phantom_folder)


def test_copies_of_a_scan_stay_on_one_side_and_are_named(tmp_path, capsys):
    phantoms.write(tmp_path, 4, SHAPE)
    for path in list(tmp_path.glob("*/*")):
        copy = tmp_path / str(path.relative_to(tmp_path)).replace("phantom", "copy")
        scans.save(copy, np.float32(scans.voxels(path)), nib.load(path).affine)
    plan = plan_of(tmp_path, fold="0", folds=4)
    assert [len({case[-3:] for case in fold}) for fold in plan.folds] == [1] * 4
    assert check.main([str(tmp_path)]) == 0
    assert any("copy_002" in line and "phantom_002" in line for line in capsys.readouterr().out.splitlines())

    (tmp_path.parent / "held").mkdir()
    shutil.move(tmp_path / "copy_001", tmp_path.parent / "held")
    with pytest.raises(UserError, match="copy_001"):
        plan_of(tmp_path, val=tmp_path.parent / "held")


def test_labels_that_tell_left_from_right_are_never_flipped(tmp_path):
    for seed in range(6):
        rng, labels = np.random.default_rng(seed), np.zeros((32, 24, 24), np.uint8)
        for value, x in ((1, 6), (2, 20)):
            x, y, z = rng.integers(-2, 3, 3) + np.array([x, 9, 9])
            labels[x : x + 6, y : y + 6, z : z + 6] = value
        scans.save(
            tmp_path / f"imagesTr/c{seed}_0000.nii.gz", 400 + 300 * (labels > 0) + rng.normal(0, 30, labels.shape)
        )
        scans.save(tmp_path / f"labelsTr/c{seed}.nii.gz", labels)
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": {"0": "T1"}, "labels": {"a": 1, "b": 2}}))
    plan = plan_of(tmp_path, "quick", "mirror=false")
    assert (plan.config.augmentation.flips, plan.fitted.sided_axes) == ((), (0,)) and "not flipped" in plan.summary()
    assert plan_of(tmp_path, "quick", "recipe=none").config.augmentation.flips == (1, 2)
    assert not any(stage.config.mirror for stage in plan_of(tmp_path, "cascade").stages)
    assert plan_of(tmp_path, "quick", "augmentation.flips=0").config.augmentation.flips == (0,)


@pytest.mark.parametrize(
    ("settings", "overlap"), [(["network=UNet"], 0.5), (["network=UNet", "network.norm=batch"], None), ([], None)]
)
def test_the_window_follows_from_the_norm(settings, overlap):
    resolved, _ = choices.resolve(config.load("basass", settings), (), phantoms.TASK, [SHAPE], {})
    assert resolved.window_overlap == overlap


def test_a_network_that_no_device_holds_is_refused():
    with pytest.raises(UserError, match=r"lower network\.widths"):
        choices.resolve(config.load("basass", ["network.widths=4096,4096,4096"]), (), phantoms.TASK, [SHAPE], {})


def test_check_prints_the_plan_of_the_config_that_it_is_given(phantom_folder, capsys):
    assert check.main([str(phantom_folder), "--config", "cascade.py", "--fold", "1", "--set", "sampler.batch=3"]) == 0
    said = capsys.readouterr().out
    assert "4 to train on, 1 held out" in said and "VNet then VNet" in said and "3 of 192 x 192 x 160" in said
