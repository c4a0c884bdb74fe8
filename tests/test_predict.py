import csv
import itertools
import json
import shutil
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest

from jaxseg.commands import predict
from tests.support import ROOT, TINY, jaxseg

CASE, CHANNELS = "phantom_000", ("flair", "t1", "t1ce", "t2")


def read(path):
    return np.asarray(nib.load(path).dataobj)


@pytest.fixture(scope="module")
def predicted(tiny_run, phantom_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("predicted")
    jaxseg(
        "predict", phantom_folder, "--model", tiny_run, "--out", out, "--probabilities", "--uncertainty", "--volumes"
    )
    return out


def test_predictions_have_the_inputs_grid_and_coding(predicted, phantom_folder):
    got, truth = nib.load(predicted / f"{CASE}.nii.gz"), nib.load(phantom_folder / CASE / f"{CASE}_seg.nii.gz")
    assert got.shape == truth.shape and got.get_data_dtype() == np.uint8 and set(np.unique(got.dataobj)) <= {0, 1, 2, 4}
    np.testing.assert_array_equal([got.get_qform(), got.get_sform()], [truth.affine] * 2)


def test_maps_and_volumes_agree_with_the_labels(predicted):
    labels, p, entropy = (read(predicted / kind / f"{CASE}.nii.gz") for kind in ("", "probabilities", "uncertainty"))
    np.testing.assert_allclose(p.sum(-1), 1, atol=1e-5)
    np.testing.assert_array_equal(np.array([0, 1, 2, 4])[p.argmax(-1)], labels)
    np.testing.assert_allclose(entropy, -(p * np.log2(p + 1e-30)).sum(-1) / 2, atol=1e-5)
    row = next(csv.DictReader((predicted / "volumes.csv").read_text().splitlines()))
    assert (row["case"], float(row["WT_ml"]), float(row["ET_ml"])) == (
        CASE,
        (labels > 0).sum() / 1000,
        (labels == 4).sum() / 1000,
    )


def test_confidence_and_doubt_agree_with_the_probabilities(predicted):
    labels, p = (read(predicted / kind / f"{CASE}.nii.gz") for kind in ("", "probabilities"))
    volumes, lesions = (
        [row for row in csv.DictReader((predicted / name).read_text().splitlines()) if row["case"] == CASE]
        for name in ("volumes.csv", "lesions.csv")
    )
    dice = []
    for region, values, classes in (("WT", (1, 2, 4), [1, 2, 3]), ("TC", (1, 4), [1, 3]), ("ET", (4,), [3])):
        mask, own = np.isin(labels, values), p[..., classes].sum(-1)
        truths = own > np.arange(0.0025, 1, 0.005).reshape(-1, 1, 1, 1)
        dice += [2 * (truth & mask).sum() / total if (total := truth.sum() + mask.sum()) else 1 for truth in truths]
        listed = sum(float(row["ml"]) * float(row["confidence"]) for row in lesions if row["region"] == region)
        assert 1000 * listed == pytest.approx(own[mask].sum(), rel=2e-3)
    assert float(volumes[0]["doubt"]) == pytest.approx(1 - np.mean(dice), abs=0.01)


@pytest.mark.parametrize(
    ("line", "models"),
    [("x y --model A B", "AB"), ("x y --model A --model B C", "ABC"), ("--model A --model B x y", "AB")],
)
def test_models_are_listed_or_repeated_and_inputs_may_follow_one(line, models):
    args = predict._arguments([*line.split(), "--out", "out"])
    assert ("".join(map(str, args.inputs)), "".join(map(str, args.model))) == ("xy", models)


def test_evaluate_agrees_with_the_final_validation(predicted, tiny_run, phantom_folder, tmp_path):
    jaxseg("evaluate", predicted, phantom_folder, "--out", tmp_path / "scores.csv")
    held_out = json.loads((tiny_run / "config.json").read_text())["split"]["val"]
    rows = [
        row for row in csv.DictReader((tmp_path / "scores.csv").read_text().splitlines()) if row["case"] in held_out
    ]
    for region, dice in json.loads((tiny_run / "metrics.jsonl").read_text().splitlines()[-1])["dice"].items():
        assert np.mean([float(row["dice"]) for row in rows if row["region"] == region]) == pytest.approx(dice, abs=1e-5)


def test_every_way_of_storing_a_scan_gives_the_same_segmentation(predicted, tiny_run, phantom_folder, tmp_path):
    images = {name: nib.load(phantom_folder / CASE / f"{CASE}_{name}.nii.gz") for name in CHANNELS}
    affine = images["t1"].affine

    def save(image, path):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        nib.save(image, tmp_path / path)

    orders = itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3))
    for (number, order), (name, image) in itertools.product(enumerate(orders), images.items()):
        save(image.as_reoriented(np.transpose(order)), f"orders/o{number}/o{number}_{name}.nii.gz")
    for index, ((name, image), recent) in enumerate(zip(images.items(), ("t2f", "t1n", "t1c", "t2w"), strict=True)):
        save(nib.Nifti1Image(image.get_fdata(), affine), f"orders/floats/floats_{name}.nii")
        save(image, f"recent/BraTS-GLI-00001-000/BraTS-GLI-00001-000-{recent}.nii.gz")
        save(image, f"nnunet/imagesTr/raw_{3 - index:04d}.nii.gz")
        save(image, f"bids/sub-1/anat/sub-1_{('FLAIR', 'T1w', 't1ce', 'T2w')[index]}.nii.gz")
    save(
        nib.Nifti1Image(np.stack([image.dataobj for image in images.values()], -1), affine),
        "decathlon/imagesTr/stacked.nii.gz",
    )
    labels = {"background": 0, "edema": 1, "non-enhancing tumor": 2, "enhancing tumour": 3}
    nnunet = {"channel_names": dict(enumerate(CHANNELS[::-1])), "labels": labels, "file_ending": ".nii.gz"}
    decathlon = {
        "modality": dict(enumerate(["FLAIR", "T1w", "t1gd", "T2w"])),
        "labels": {v: k for k, v in labels.items()},
    }
    for folder, description in (("nnunet", nnunet), ("decathlon", decathlon)):
        (tmp_path / folder / "dataset.json").write_text(json.dumps(description))
    paths = ",".join(image.get_filename() for image in images.values())
    (tmp_path / "list.csv").write_text(f"case,{','.join(CHANNELS)}\nlisted,{paths}\n")
    codings = {"BraTS-GLI-00001-000": [0, 1, 2, 0, 3], "raw": [0, 2, 1, 0, 3], "stacked": [0, 2, 1, 0, 3]}

    inputs = ["orders", "recent", "nnunet", "decathlon", "bids", "list.csv"]
    assert "54 of 54" in jaxseg("predict", *inputs, "--model", tiny_run, "--out", "out", cwd=tmp_path)
    expected = nib.as_closest_canonical(nib.load(predicted / f"{CASE}.nii.gz"))
    for path in (tmp_path / "out").glob("*.gz"):
        got, values = nib.as_closest_canonical(nib.load(path)), np.array(codings.get(path.name[:-7], range(5)))
        np.testing.assert_array_equal(got.affine, expected.affine)
        np.testing.assert_array_equal(got.dataobj, values[np.asarray(expected.dataobj)], path.name)


def test_a_bad_case_does_not_cost_the_others(predicted, tiny_run, phantom_folder, tmp_path):
    data = shutil.copytree(phantom_folder, tmp_path / "data")
    (data / "phantom_001" / "phantom_001_t2.nii.gz").unlink()
    cut = data / "phantom_002" / "phantom_002_t1.nii.gz"
    cut.write_bytes(cut.read_bytes()[:5000])
    (tmp_path / "out").mkdir()
    shutil.copy(predicted / "phantom_001.nii.gz", tmp_path / "out")
    said = jaxseg("predict", data, "--model", tiny_run, "--out", tmp_path / "out", status=2)
    assert "no t2 channel" in said and cut.name in said and (tmp_path / "out" / "phantom_001.nii.gz.old").exists()
    assert sorted(path.name for path in (tmp_path / "out").glob("*.gz")) == [f"phantom_00{n}.nii.gz" for n in (0, 3, 4)]


def test_other_peoples_files_are_not_overwritten(tiny_run, phantom_folder, tmp_path):
    truth = shutil.copy(phantom_folder / CASE / f"{CASE}_seg.nii.gz", tmp_path / f"{CASE}.nii.gz")
    before = truth.read_bytes()
    assert "another --out" in jaxseg("predict", phantom_folder, "--model", tiny_run, "--out", tmp_path, status=2)
    assert truth.read_bytes() == before


def test_stroke_from_its_bids_folder(real_data, tmp_path):
    data, settings = real_data / "isles2022", [*TINY[:3], "optimizer.rate=0.01"]
    jaxseg(
        "train",
        "--config",
        "basass.py",
        "--data",
        data,
        "--steps",
        300,
        "--out",
        "run",
        "--set",
        *settings,
        cwd=tmp_path,
    )
    jaxseg("predict", data, "--model", "run", "--out", "out", cwd=tmp_path)
    (path,), (dwi,), (mask,) = (tmp_path / "out").glob("*.gz"), data.rglob("*dwi.nii.gz"), data.rglob("*msk.nii.gz")
    np.testing.assert_allclose(nib.load(path).affine, nib.load(dwi).affine, atol=1e-4)
    found, true = read(path) > 0, read(mask) > 0
    assert 2 * (found & true).sum() / (found.sum() + true.sum()) > 0.6


def test_opening_a_model_imports_nothing_that_most_scans_do_not_need():
    script = "import sys, jaxseg.inference.batch, jaxseg.storage.models; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    slow = {"scipy.ndimage", "scipy.spatial", "scipy.special", "orbax", "optax", "matplotlib", "numba"}
    assert not slow & set(imported.stdout.split())


def test_inputs_may_follow_several_models(tiny_run, phantom_folder):
    args = predict._arguments([*map(str, ["--model", tiny_run, tiny_run / "model", phantom_folder]), "--out", "x"])
    assert (args.model, args.inputs) == ([tiny_run, tiny_run / "model"], [phantom_folder])
