import json
from pathlib import Path

import numpy as np
import pytest

from jaxseg.data import codings, nifti, records
from jaxseg.data.codings import CODINGS
from jaxseg.data.task import IGNORED, Coding
from jaxseg.errors import UserError
from tests.data import scans

SOURCE = Path("truth.nii.gz")


@pytest.mark.parametrize(
    ("name", "regions"),
    [
        ("brats2017", {"WT": {1, 2, 4}, "TC": {1, 4}, "ET": {4}}),
        ("brats2023", {"WT": {1, 2, 3}, "TC": {1, 3}, "ET": {3}}),
        ("decathlon", {"WT": {1, 2, 3}, "TC": {2, 3}, "ET": {3}}),
        ("brats2024gli", {"WT": {1, 2, 3}, "TC": {1, 3}, "ET": {3}, "NETC": {1}, "SNFH": {2}, "RC": {4}}),
        ("brats2024ped", {"WT": {1, 2, 3, 4}, "TC": {1, 2, 3}, "ET": {1}, "NETC": {2}, "CC": {3}, "ED": {4}}),
        ("wmh", {"lesion": {1}}),
    ],
)
def test_regions_hold_the_challenges_values(name, regions):
    coding = CODINGS[name]
    assert {region: set(codings.encode(np.array(parts), coding)) for region, parts in coding.regions} == regions
    assert codings.decode(np.array(coding.values), coding, SOURCE).tolist() == list(range(len(coding.classes)))


@pytest.mark.parametrize(
    ("values", "name", "shown"),
    [
        ([1, 2, 4], "brats2023", "value 4"),
        ([0, 255], "binary", "value 255"),
        ([0, 257], "binary", "value 257"),
        ([0.0, -1.0], "binary", "value -1"),
        ([0, 0.5], "binary", "0.5"),
        ([0, np.nan], "binary", "nan"),
        ([0, np.inf], "binary", "inf"),
    ],
)
def test_undeclared_values_are_refused(values, name, shown):
    with pytest.raises(UserError, match=rf"truth\.nii\.gz.*{shown}"):
        codings.decode(np.array(values), CODINGS[name], SOURCE)


def test_scaled_labels_are_rounded_and_ignore_is_kept():
    assert codings.decode(np.array([0, 0.9882, 2.0235]), CODINGS["wmh"], SOURCE).tolist() == [0, 1, IGNORED]


def described(folder, labels):
    (folder / "dataset.json").write_text(json.dumps({"labels": labels}))
    return codings.named(str(folder / "dataset.json"))


def test_names_not_numbers_place_brats_classes(tmp_path):
    assert described(tmp_path, {"background": 0, "NCR": 1, "ED": 2, "ET": 3}) == CODINGS["brats2023"]
    assert described(tmp_path, {"WT": [1, 2, 4], "TC": [1, 4], "ET": 4}) == CODINGS["brats2017"]
    coding = described(tmp_path, {"enhancing": 1, "edema": 2, "non-enhancing tumour core": 3, "ignore": 4})
    assert (coding.classes, coding.values, coding.ignore) == (CODINGS["brats2017"].classes, (0, 3, 2, 1), 4)


def test_other_tasks_keep_their_own_regions_in_order(tmp_path):
    coding = described(tmp_path, {"background": 0, "stroke": [1, 2], "bleed": 2, "ignore": 3})
    assert (coding.regions, coding.ignore) == ((("stroke", (1, 2)), ("bleed", (2,))), 3)
    assert described(tmp_path, {"background": 0, "plaque": 255}).values == (0, 255)


@pytest.mark.parametrize(
    "labels", [None, {}, {"a": "b"}, {"background": 1, "a": 2}, {"a": 2**24}, {"a": 1, "ignore": 1}]
)
def test_bad_descriptions_are_named(tmp_path, labels):
    with pytest.raises(UserError, match=r"dataset\.json"):
        described(tmp_path, labels)


def test_any_table_of_values_survives_a_file(tmp_path):
    rng = np.random.default_rng(0)
    for count, highest, dtype in ((3, 255, np.uint8), (100, 14175, np.int16), (253, 2**24 - 1, np.int32)):
        values = [*(1 + rng.choice(highest - 1, count - 1, replace=False)).tolist(), highest]
        coding = described(tmp_path, {f"part {value}": value for value in values})
        classes = rng.integers(0, count + 1, (50, 40, 30), np.uint8).transpose(rng.permutation(3))[::-1]
        nifti.write(tmp_path / "a.nii", codings.encode(classes, coding), np.eye(4), coding)
        stored, file = scans.voxels(tmp_path / "a.nii"), nifti.read_labels(tmp_path / "a.nii")
        assert stored.dtype == dtype and np.array_equal(stored, np.array([0, *sorted(values)])[classes])
        np.testing.assert_array_equal(codings.decode(file.values, file.coding, SOURCE), classes)


@pytest.mark.parametrize(
    ("regions", "order"),
    [
        ({"whole": [1, 2, 3], "core": [2, 3], "enhancing": 3}, [1, 2, 3]),
        ({"whole": [1, 2, 3], "core": [2, 3], "enhancing": 3}, [2, 1, 4]),
        ({"kidney": [1, 2, 3], "masses": [2, 3], "tumor": 2}, [1, 3, 2]),
        ({"stroke": [1.0, 2.0, 3.0], "bleed": [3]}, [2.0, 3.0]),
    ],
)
def test_predictions_are_painted_as_nnunet_paints_them(tmp_path, regions, order):
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": regions, "regions_class_order": order}))
    stored = json.dumps(records.describe(codings.named(str(tmp_path / "dataset.json"))))
    coding, truth = records.restore(Coding, json.loads(stored)), np.arange(4).reshape(2, 2, 1)
    expected = np.zeros_like(truth)
    for members, value in zip(regions.values(), order, strict=True):
        expected[np.isin(truth, members)] = value
    classes = codings.decode(truth, coding, SOURCE)
    nifti.write(tmp_path / "a.nii", codings.encode(classes, coding), np.eye(4), coding)
    file = nifti.read_labels(tmp_path / "a.nii")
    np.testing.assert_array_equal(file.values, expected)
    for _, members in coding.regions:
        assert np.array_equal(
            np.isin(codings.decode(file.values, file.coding, SOURCE), members), np.isin(classes, members)
        )


def test_an_order_that_paints_over_a_region_is_not_followed(tmp_path, caplog):
    description = {"labels": {"bleed": 2, "stroke": [1, 2]}, "regions_class_order": [2, 1]}
    (tmp_path / "dataset.json").write_text(json.dumps(description))
    assert codings.encode(np.arange(3), codings.named(str(tmp_path / "dataset.json"))).tolist() == [0, 1, 2]
    assert "regions_class_order" in caplog.text
    (tmp_path / "dataset.json").write_text(json.dumps(description | {"regions_class_order": [1]}))
    with pytest.raises(UserError, match="each of the 2 regions"):
        codings.named(str(tmp_path / "dataset.json"))
