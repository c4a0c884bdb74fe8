import csv
from dataclasses import replace
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest

from jaxseg.commands import evaluate, predict
from jaxseg.data import cache, phantoms
from jaxseg.data.layouts import find_dataset
from jaxseg.storage.run_folder import RunFolder
from jaxseg.storage.runs import Run
from jaxseg.training import held_out
from tests.support import SHAPE


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_runs_masks_are_predicts_and_its_scores_are_evaluates(tiny_run, phantom_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxseg.devices.runtime.start", lambda: None)
    run, own = Run.load(tiny_run), tiny_run / "held_out"
    case = run.split["val"][0]
    predict.main([str(phantom_folder / case), "--model", str(tiny_run), "--out", str(tmp_path / "masks")])
    kept, fresh = (nib.load(folder / f"{case}.nii.gz") for folder in (own, tmp_path / "masks"))
    assert np.array_equal(kept.affine, fresh.affine) and np.array_equal(kept.dataobj, fresh.dataobj)

    evaluate.main([str(own), str(phantom_folder), "--subset", "--lesionwise", "--out", str(tmp_path / "scores.csv")])
    assert (scores := rows(own / "scores.csv")) == rows(tmp_path / "scores.csv") and len(scores) == 6
    assert run.dice["WT"] == pytest.approx(np.mean([float(row["dice"]) for row in scores[::3]]), abs=1e-6)


@pytest.mark.parametrize(("spacing", "grid_channel"), [(1.5, "flair"), (1.0, "t2")])
def test_a_mask_returns_to_its_truths_voxels(tmp_path, spacing, grid_channel):
    """From a coarser spacing, and from a model whose grid is another channel's, with its axes in another order."""
    phantoms.write(tmp_path / "data", 1, SHAPE)
    (t2,) = tmp_path.glob("data/*/*_t2.nii.gz")
    nib.save(nib.load(t2).slicer[1::2].as_reoriented([[1, 1], [2, -1], [0, 1]]), t2)
    data = find_dataset(tmp_path / "data")
    task = replace(phantoms.TASK, spacing=(spacing,) * 3, grid_channel=grid_channel)
    (subject,) = cache.prepare(data.cases, task, data.coding)
    perfect = SimpleNamespace(
        models=[SimpleNamespace(task=task)], segment=lambda _: [(subject, SimpleNamespace(labels=subject.label))]
    )
    found = held_out.score(perfect, [subject], {subject.id: "GLI"}, RunFolder(tmp_path / "run"))
    truth, mask = nib.load(data.cases[0].label), nib.load(tmp_path / "run" / "held_out" / f"{subject.id}.nii.gz")
    true, predicted = truth.get_fdata() > 0, mask.get_fdata() > 0
    dice = 2 * (true & predicted).sum() / (true.sum() + predicted.sum())
    assert np.array_equal(truth.affine, mask.affine) and dice > 0.85
    assert found.scores[subject.id].regions["WT"]["dice"] == pytest.approx(dice)
