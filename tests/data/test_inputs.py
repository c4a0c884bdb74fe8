"""What `predict` finds for a given model, and the coding that it writes."""

import json

import numpy as np
import pytest

from jaxseg.data import nifti, records
from jaxseg.data.codings import CODINGS
from jaxseg.data.layouts import find_inputs
from jaxseg.data.task import Task
from jaxseg.errors import UserError
from tests.data import scans

VOXELS = np.ones((3, 3, 3), np.uint8)


def model(*channels, **fields):
    return Task(channels, CODINGS["binary"], (1, 1, 1), channels[0], **fields)


def write(root, names):
    for name in names.split():
        scans.save(root / f"{name}.nii", VOXELS)


def found(path, task):
    return {
        case.id: " ".join(case.channels[name].stem for name in task.channels) for case in find_inputs(path, task).cases
    }


@pytest.mark.parametrize(
    ("channels", "names", "expected"),
    [
        (["mri"], "a_0000 b_0000", {"a": "a_0000", "b": "b_0000"}),
        (["mri"], "a_MRI template", {"a": "a_MRI"}),
        (["mri"], "a-T1 b-T1", {"a": "a-T1", "b": "b-T1"}),
        (["mri"], "a a_seg a_mask a_later out/a", {"a": "a", "a_later": "a_later"}),
        (["mri"], "case_0001 case_0002", {"case_0001": "case_0001", "case_0002": "case_0002"}),
        (["mri"], "case_0001_0000 b/b_0000", {"case_0001": "case_0001_0000", "b": "b_0000"}),
        (["flair"], "a_flair a_swi a_t1 a", {"a": "a_flair"}),
        (["ct"], "a_CT", {"a": "a_CT"}),
        (["swi", "t2_star"], "a_swi a_T2_star b/swi b/t2-star", {"a": "a_swi a_T2_star", "b": "swi t2-star"}),
        (["flair", "swi"], "sub-1/anat/sub-1_FLAIR sub-1/anat/sub-1_swi", {"sub-1": "sub-1_FLAIR sub-1_swi"}),
    ],
)
def test_folders_named_for_the_model(tmp_path, channels, names, expected):
    write(tmp_path, names)
    nifti.write(tmp_path / "earlier.nii.gz", VOXELS, scans.EYE, CODINGS["binary"])
    assert found(tmp_path, model(*channels)) == expected


@pytest.mark.parametrize(("name", "case"), [("a", "a"), ("a_0000", "a"), ("a_mri", "a"), ("a_T1w", "a_T1w")])
def test_one_file(tmp_path, name, case):
    write(tmp_path, f"{name} other")
    assert found(tmp_path / f"{name}.nii", model("mri")) == {case: name}


def test_numbers_follow_the_training_datas_order_and_not_the_models(tmp_path):
    scans.nnunet(tmp_path / "train")
    task = records.restore(Task, json.loads(json.dumps(records.describe(scans.first_case(tmp_path / "train")[1]))))
    write(tmp_path / "new", "x_0000 x_0001 x_0002 x_0003")
    assert task.channels == scans.CHANNELS and found(tmp_path / "new", task) == {"x": "x_0003 x_0000 x_0001 x_0002"}
    (tmp_path / "new/dataset.json").write_text(json.dumps({"channel_names": dict(enumerate(scans.CHANNELS))}))
    assert found(tmp_path / "new", model(*scans.CHANNELS)) == {"x": "x_0000 x_0001 x_0002 x_0003"}


def test_without_a_recorded_order_numbers_follow_the_models_and_it_is_said(tmp_path, caplog):
    write(tmp_path, "x_0000 x_0001")
    assert found(tmp_path, model("flair", "swi")) == {"x": "x_0000 x_0001"} and "as flair, swi" in caplog.text


@pytest.mark.parametrize(
    ("channels", "names", "given"),
    [
        (["flair", "swi"], "a_0000 a_0001 a_0002", ""),
        (["flair", "swi"], "a b", ""),
        (["flair", "swi"], "a_flair", "a_flair.nii"),
        (["swi"], "a_0000 a_0001", ""),
        (["swi"], "a_t1 a_t2", ""),
        (["swi"], "", ""),
        (["flair"], "a_t1", "a_t1.nii"),
        (["swi"], "a_seg", "a_seg.nii"),
    ],
)
def test_anything_else_names_the_models_channels(tmp_path, channels, names, given):
    write(tmp_path, names)
    with pytest.raises(UserError, match=f"the model takes {', '.join(channels)}, but"):
        find_inputs(tmp_path / given, model(*channels))


@pytest.mark.parametrize(
    ("trained", "labels", "predicted", "written"),
    [
        ("mine", "decathlon", "other", "decathlon"),
        ("mine", "brats2017", "my-own", "brats2017"),
        ("Brats18_X_1_1", "decathlon", "Brats18_X_2_1", "decathlon"),
        ("Brats18_X_1_1", "decathlon", "BraTS-GLI-00001-000", "brats2023"),
        ("BraTS-GLI-00001-000", None, "Brats18_X_2_1", "brats2017"),
    ],
)
def test_a_guess_never_beats_the_users_word(tmp_path, trained, labels, predicted, written):
    scans.brats(tmp_path / "train", trained, values=CODINGS[labels or "brats2023"].values)
    scans.brats(tmp_path / "new", predicted)
    task = scans.first_case(tmp_path / "train", labels)[1]
    assert find_inputs(tmp_path / "new", task).coding.name == written
    assert find_inputs(tmp_path / "new", task, "brats2023").coding.name == "brats2023"
