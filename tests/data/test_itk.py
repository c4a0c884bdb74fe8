"""NRRD and MHA files, written here byte by byte, against the same scans as NIfTI."""

import json
import sys

import numpy as np
import pytest

from jaxseg.commands import check, evaluate
from jaxseg.data import layouts, nifti, prepare
from jaxseg.data.subjects import load_subject
from jaxseg.errors import UserError
from tests.data import scans

AFFINE = scans.oblique((0.8, 1.0, 2.5)) @ np.diag([1, -1, 1, 1])
VALUES = np.array([0, 1, 2, 4])


def save(path, array, affine=AFFINE, fields=""):
    """The components of a 4D `array` are its last axis."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".gz":
        return scans.save(path, array.astype(np.int16), affine)
    axes, origin = (affine[:3, :3].T * (-1, -1, 1)), affine[:3, 3] * (-1, -1, 1)
    stored, more = np.moveaxis(array, -1, 0) if array.ndim == 4 else array, array.ndim - 3

    def words(values, between=" "):
        return between.join(map(str, np.ravel(values)))

    if path.suffix == ".mha":
        spacing = np.linalg.norm(axes, axis=1)
        text = (
            f"ObjectType = Image\nNDims = 3\nBinaryData = True\nTransformMatrix = {words(axes / spacing[:, None])}\n"
            f"Offset = {words(origin)}\nElementSpacing = {words(spacing)}\nDimSize = {words(array.shape)}\n"
            "ElementType = MET_SHORT\nElementDataFile = LOCAL\n"
        )
    else:
        text = (
            f"NRRD0004\ntype: short\ndimension: {array.ndim}\nspace: left-posterior-superior\n"
            f"sizes: {words(stored.shape)}\nkinds: {'list ' * more}domain domain domain\n"
            f"space directions: {'none ' * more}{' '.join('(' + words(axis, ',') + ')' for axis in axes)}\n"
            f"endian: little\nencoding: raw\nspace origin: ({words(origin, ',')})\n{fields}\n"
        )
    path.write_bytes(text.encode() + stored.astype("<i2").tobytes("F"))
    return path


def case(root, ending, label=True):
    channels, classes = scans.head()
    for name, array in (channels | ({"seg": VALUES[classes]} if label else {})).items():
        save(root / "a" / f"a_{name}{ending}", array)
    return root


def loaded(path):
    dataset = layouts.find_dataset(path)
    return load_subject(dataset.cases[0], prepare.plan_task(dataset.cases, dataset), dataset.coding)


def assert_as_nifti(path, tmp_path):
    got, want = loaded(path), loaded(case(tmp_path / "reference", ".nii.gz"))
    np.testing.assert_array_equal(got.image, want.image)
    np.testing.assert_array_equal(got.label, want.label)


@pytest.mark.parametrize("ending", [".nrrd", ".mha"])
def test_folders_manifests_and_commands(tmp_path, ending, capsys):
    root = case(tmp_path / "data", ending)
    np.testing.assert_allclose(nifti.read_header(root / f"a/a_t1{ending}").grid.affine, AFFINE, atol=1e-5)
    assert_as_nifti(root, tmp_path)
    cells = ",".join(f"data/a/a_{name}{ending}" for name in ("seg", *scans.CHANNELS))
    (tmp_path / "cases.csv").write_text(f"case,label,{','.join(scans.CHANNELS)}\na,{cells}")
    assert_as_nifti(tmp_path / "cases.csv", tmp_path)
    save(tmp_path / f"predicted/a{ending}", VALUES[scans.head()[1]])
    assert evaluate.main([str(tmp_path / "predicted"), str(root), "--out", str(tmp_path / "scores.csv")]) == 0
    assert ",WT,1" in (tmp_path / "scores.csv").read_text()

    (path := root / f"a/a_t2{ending}").write_bytes(path.read_bytes()[:-500])
    assert check.main([str(root)]) == 2
    assert f"{path}: damaged" in "".join(capsys.readouterr())


@pytest.mark.parametrize("stacked", [False, True])
def test_nnunets_file_ending(tmp_path, stacked):
    (channels, classes), root = scans.head(), tmp_path / "data"
    images = {f"a_{index:04d}": array for index, array in enumerate(channels.values())}
    for name, array in ({"a": np.stack(list(images.values()), -1)} if stacked else images).items():
        save(root / f"imagesTr/{name}.nrrd", array)
    save(root / "labelsTr/a.seg.nrrd", classes)
    labels = {"background": 0, "x": 1, "y": 2, "z": 3}
    described = {"channel_names": dict(enumerate(channels)), "labels": labels, "file_ending": ".nrrd"}
    (root / "dataset.json").write_text(json.dumps(described))
    assert_as_nifti(root, tmp_path)


@pytest.mark.parametrize("name", ["Segmentation", "a", "a_flair"])
def test_slicers_cropped_and_layered_segmentation(tmp_path, name):
    root, classes = case(tmp_path / "data", ".nrrd", label=False), scans.head()[1][3:9, 3:11, 4:9]
    layers = np.stack([np.array([0, 1, 0, 4])[classes], 2 * (classes > 0)], -1)
    fields = "".join(
        f"Segment{index}_ID:=s{index}\nSegment{index}_Layer:={layer}\nSegment{index}_LabelValue:={value}\n"
        for index, (layer, value) in enumerate([(0, 1), (0, 4), (1, 2)])
    )
    corner = np.eye(4)
    corner[:3, 3] = 3, 3, 4
    save(root / f"a/{name}.seg.nrrd", layers, AFFINE @ corner, fields)
    assert_as_nifti(root, tmp_path)


def test_layers_that_repeat_a_value_are_numbered_in_order(tmp_path):
    classes = scans.head()[1]
    layers = np.stack([classes > 0, classes == 3], -1)
    path = save(tmp_path / "a.seg.nrrd", layers, fields="Segment0_ID:=a\nSegment1_ID:=b\n")
    np.testing.assert_array_equal(nifti.read_labels(path).values, np.array([0, 1, 1, 2])[classes])


def test_a_converters_sources_are_passed_over_and_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "SimpleITK", None)
    assert_as_nifti(case(case(tmp_path / "data", ".nrrd"), ".nii.gz"), tmp_path)
    with pytest.raises(UserError, match=r"a_t1.nrrd: reading it needs SimpleITK.*jaxseg\[clinical\]"):
        nifti.read_header(tmp_path / "data/a/a_t1.nrrd")


def test_segments_that_were_added_in_another_order_are_refused(tmp_path):
    for name, order in {"a": ("Tumour", "oedema"), "b": ("oedema", "tumour")}.items():
        fields = "".join(
            f"Segment{k}_ID:=s{k}\nSegment{k}_Name:={text}\nSegment{k}_LabelValue:={k + 1}\n"
            for k, text in enumerate(order)
        )
        save(tmp_path / f"{name}.seg.nrrd", scans.head()[1] % 3, fields=fields)
    with pytest.raises(UserError, match=r"b.seg.nrrd: its segment 'oedema' has the value 1, and in .*a.seg.nrrd 2"):
        layouts.find_truths(tmp_path, "brats2023")
