"""The Python interface against the commands, with a model that uses every part of the newer recipes."""

import csv
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest

from jaxseg import api
from jaxseg.data import phantoms
from jaxseg.data.traits import Profile
from jaxseg.errors import UserError
from jaxseg.inference.segmenter import Segmentation, Segmenter
from jaxseg.storage import models
from tests.support import ROOT, SHAPE, jaxseg

CASE, CHANNELS = "phantom_000", ("flair", "t1", "t1ce", "t2")
TABLES = "volumes.csv", "lesions.csv"
SMALL = ["network.widths=8,8", "sampler.patch=16", "sampler.batch=2", "sampler.steps_per_epoch=50"]
SMALL += ["optimizer.rate=0.02", "sampler=BaseASS", "validation_patches=2"]


@pytest.fixture(scope="module")
def run(phantom_folder, tmp_path_factory):
    return api.train("unet", phantom_folder, out=tmp_path_factory.mktemp("api") / "run", steps=150, settings=SMALL)


@pytest.fixture(scope="module")
def scan(phantom_folder):
    return {name: nib.load(phantom_folder / CASE / f"{CASE}_{name}.nii.gz") for name in CHANNELS}


def test_it_segments_and_scores_as_the_commands_do(run, scan, phantom_folder, tmp_path):
    assert run.dice["WT"] > 0.7
    jaxseg("predict", phantom_folder / CASE, "--model", run.folder, "--out", tmp_path, "--probabilities")
    found, written = run.model.segment(scan), nib.load(tmp_path / f"{CASE}.nii.gz")
    np.testing.assert_array_equal(found.dataobj, written.dataobj)
    np.testing.assert_array_equal(found.affine, written.affine)
    probabilities = nib.load(tmp_path / "probabilities" / f"{CASE}.nii.gz")
    np.testing.assert_allclose(run.model.probabilities(scan).dataobj, probabilities.dataobj, atol=1e-5)

    told = run.model.predict(scan)
    (volumes,), lesions = (list(csv.DictReader((tmp_path / name).read_text().splitlines())) for name in TABLES)
    np.testing.assert_array_equal(told.labels.dataobj, written.dataobj)
    assert told.volumes == {region: float(volumes[f"{region}_ml"]) for region in ("WT", "TC", "ET")}
    assert told.doubt == pytest.approx(float(volumes["doubt"]), abs=1e-3)
    assert [(one["ml"], one["dropped"]) for one in told.lesions] == [
        (float(r["ml"]), int(r["dropped"])) for r in lesions
    ]

    jaxseg("evaluate", tmp_path, phantom_folder / CASE, "--out", tmp_path / "scores.csv", "--lesionwise")
    scores = api.score(found, phantom_folder / CASE / f"{CASE}_seg.nii.gz", labels="brats2017", lesionwise="GLI")
    rows = list(csv.DictReader((tmp_path / "scores.csv").read_text().splitlines()))
    assert [row["region"] for row in rows] == list(scores)
    for row in rows:
        got = scores[row["region"]]
        assert "lesion_dice" in got and got == pytest.approx({name: float(row[name]) for name in got}, abs=1e-6)


def test_images_paths_and_arrays_agree_and_are_left_alone(run, scan):
    model, affine = api.load(run.folder), scan["t1"].affine
    expected = np.asarray(model.segment(scan).dataobj)
    arrays = {name.upper(): np.where(image.dataobj, image.get_fdata(), np.nan) for name, image in scan.items()}
    stacked = np.float32(np.stack(list(arrays.values()), -1))
    np.testing.assert_array_equal(model.segment(arrays, affine=affine), expected)
    np.testing.assert_array_equal(model.segment(stacked, affine=affine), expected)
    assert np.isnan(stacked).any()
    np.testing.assert_array_equal(
        model.segment({c: image.get_filename() for c, image in scan.items()}).dataobj, expected
    )
    turned = {name: nib.as_closest_canonical(image) for name, image in scan.items()}
    np.testing.assert_array_equal(model.segment(turned).dataobj, expected[::-1, ::-1])
    scores = api.score(expected > 0, expected > 0, labels="binary", affine=affine, lesionwise="components")["lesion"]
    assert scores["dice"] == scores["lesion_f1"] == 1


def test_the_overlay_shows_the_labels_of_the_slice_that_is_asked_for(run, scan):
    told = run.model.predict(scan)
    labels = nib.as_closest_canonical(told.labels)
    for voxel in ((14, 15, 10), (14, 15, 14)):
        axial = told.overlay("T1c", at=nib.affines.apply_affine(labels.affine, voxel)).axes[0]
        shown, wanted = axial.images[1].get_array()[..., 3] > 0, np.rot90(labels.dataobj[..., voxel[2]]) > 0
        np.testing.assert_array_equal(*(np.argwhere(each) - np.argwhere(each)[:1] for each in (shown, wanted)))
    assert told.overlay().axes[0].images[1].get_array()[..., 3].any() and told.overlay()._repr_png_()[1:4] == b"PNG"
    with pytest.raises(UserError, match="and not dwi"):
        told.overlay("dwi")


def test_a_model_of_one_channel_takes_a_bare_scan(tiny_run, scan, monkeypatch):
    def threshold(_, scans):
        yield from ((one, Segmentation(np.uint8(one.image[..., 0] > 1), None)) for one in scans)

    stored = models.load(tiny_run)
    task = replace(stored.task, channels=("flair",), grid_channel="flair")
    monkeypatch.setattr(models, "load", lambda *_: replace(stored, task=task, profile=None))
    monkeypatch.setattr(Segmenter, "segment", threshold)
    model, flair = api.load(tiny_run), scan["flair"]
    expected = np.asarray(model.segment({"flair": flair}).dataobj)
    assert expected.any()
    for bare in (flair, flair.get_filename()):
        np.testing.assert_array_equal(model.segment(bare).dataobj, expected)
    np.testing.assert_array_equal(model.segment(flair.get_fdata(), affine=flair.affine), expected)


HOST = """
import logging, os, signal, sys
import jax

def settings():
    loggers = [(each.level, each.propagate, each.handlers[:]) for each in (logging.root, logging.getLogger("jaxseg"))]
    return dict(os.environ), dict(jax.config.values), loggers, list(map(signal.getsignal, signal.valid_signals()))

folder, data, *small = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 3)
before = settings()
from jaxseg import api
model = api.load(folder)
assert api.train("unet", data, out=folder, steps=150, settings=small).dice
assert settings() == before
files = data + "/phantom_000/phantom_000_{}.nii.gz"
api.score(model.segment({c: files.format(c) for c in model.channels}), files.format("seg"), labels=model.coding)
assert settings() == before and jax.device_count() == 3
"""


def test_a_script_keeps_its_settings_and_the_choice_of_its_devices(run, phantom_folder, tmp_path):
    (tmp_path / "script.py").write_text(HOST)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    command = [sys.executable, tmp_path / "script.py", run.folder, phantom_folder, *SMALL]
    subprocess.run(command, env=environment | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}, check=True)


def test_an_unfamiliar_scan_is_refused_unless_allowed(run, scan, monkeypatch):
    monkeypatch.setattr(Profile, "objection", lambda *_: "it has a skull")
    stored = replace(models.load(run.folder), profile=Profile())
    monkeypatch.setattr(models, "load", lambda *_: stored)
    model = api.load(run.folder)
    for call in (model.segment, model.probabilities):
        with pytest.raises(UserError, match=r"a skull.*allow_unfamiliar"):
            call(scan)
    assert np.any(model.segment(scan, allow_unfamiliar=True).dataobj)


def test_mistakes_are_named(run, scan, phantom_folder):
    arrays = {name: image.get_fdata() for name, image in scan.items()}
    for call, message in [
        (lambda: run.model.segment(arrays), "4×4 affine"),
        (lambda: run.model.segment(np.zeros((4, 9, 9, 9)), affine=np.eye(4)), "flair, t1, t1ce, t2"),
        (lambda: run.model.segment({"t1": scan["t1"]}), "but got t1"),
        (lambda: run.model.segment(scan | {"t1n": scan["t2"]}), "same channel"),
        (lambda: run.model.segment(scan["t1"]), "dictionary"),
        (lambda: run.model.segment(dict.fromkeys(CHANNELS, np.ones((9, 9))), affine=np.eye(4)), "one 3D volume"),
        (
            lambda: api.score(np.ones((9, 9, 8)), np.ones((8, 9, 9)), labels="binary", affine=np.eye(4)),
            "different grids",
        ),
        (lambda: api.train("quick", phantom_folder, folds=3), "which one"),
        (lambda: api.train("quick", phantom_folder, steps=0), "above 0"),
        (lambda: api.train("quick", phantom_folder, steps=1, minutes=1), "steps or minutes"),
        (lambda: api.train("quick", phantom_folder, start_from=run.folder, settings=["network.widths=4,4"]), "keeps"),
    ]:
        with pytest.raises(UserError, match=message):
            call()


def test_only_a_model_trained_for_it_does_without_a_channel(run, tiny_run, scan, phantom_folder, tmp_path):
    case = shutil.copytree(phantom_folder / CASE, tmp_path / CASE, ignore=shutil.ignore_patterns("*flair*"))
    predict = ["predict", case, "--out", tmp_path / "out", "--model", run.folder]
    assert "has no flair channel" in jaxseg(*predict)
    blank = nib.Nifti1Image(np.zeros(SHAPE, np.int16), scan["t1"].affine)
    expected = run.model.segment(scan | {"flair": blank}).dataobj
    np.testing.assert_array_equal(nib.load(tmp_path / "out" / f"{CASE}.nii.gz").dataobj, expected)
    assert "no flair channel (needed" in jaxseg(*predict, "--model", tiny_run, status=2)


def test_regions_and_classes_make_an_ensemble(run, tiny_run, scan):
    alone = [np.asarray(api.load(folder).probabilities(scan).dataobj) for folder in (run.folder, tiny_run)]
    both = api.load([run.folder, tiny_run])
    mean = np.asarray(both.probabilities(scan).dataobj)
    np.testing.assert_allclose(mean, np.mean(alone, 0), atol=1e-5)
    np.testing.assert_array_equal(both.segment(scan, raw=True).dataobj, np.array([0, 1, 2, 4])[mean.argmax(-1)])


def test_fine_tuning_to_other_labels_scores_no_patient_that_was_trained_on(run, tmp_path):
    phantoms.write(tmp_path / "data", 8, SHAPE)
    for path in tmp_path.glob("data/*/*_seg.nii.gz"):
        image = nib.load(path)
        nib.save(nib.Nifti1Image(np.uint8(np.asarray(image.dataobj) > 0), image.affine), path)
    train = ["train", "--config", "unet", "--data", "data", "--from", run.folder, "--out", "tuned", "--steps", 40]
    said = jaxseg(*train, "--set", *SMALL[1:5], "train_fraction=0.25", cwd=tmp_path)
    first, tuned = (json.loads((folder / "config.json").read_text()) for folder in (run.folder, tmp_path / "tuned"))
    assert (
        "are not scored" in said and tuned["split"]["val"] and not {*tuned["split"]["val"]} & {*first["split"]["train"]}
    )
    assert tuned["config"]["network"] == first["config"]["network"]
    assert json.loads((tmp_path / "tuned" / "metrics.jsonl").read_text().splitlines()[-1])["dice"]["lesion"] > 0.7
