import csv
import os
import subprocess
import sys

import nibabel
import numpy as np
import pytest
from scipy import ndimage

from jaxseg.commands import evaluate
from jaxseg.data import nifti
from jaxseg.data.codings import CODINGS
from jaxseg.errors import UserError


def tumour(necrosis=1, oedema=2, enhancing=4):
    """Slabs of 32, 64 and 96 voxels."""
    values = np.zeros((12, 10, 8), np.uint8)
    values[1:3, 1:5, 1:5], values[3:7, 1:5, 1:5], values[1:7, 5:9, 1:5] = necrosis, oedema, enhancing
    return values


def save(path, values, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(values, np.eye(4) if affine is None else affine), path)


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def column(rows, name):
    return [float(row[name]) for row in rows]


def printed(capsys):
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


@pytest.fixture
def add(tmp_path):
    def add(case, truth, prediction, affine=None):
        for folder, values in (("truth", truth), ("predictions", prediction)):
            if values is not None:
                save(tmp_path / folder / f"{case}.nii.gz", values, affine)

    return add


@pytest.fixture
def score(tmp_path):
    def score(*flags, truth="truth", out="scores.csv"):
        paths = [str(tmp_path / name) for name in ("predictions", truth, out)]
        assert evaluate.main([*paths[:2], "--out", paths[2], *flags]) == 0
        return read(tmp_path / out)

    return score


def test_real_predictions_score_as_with_medpy_and_the_official_scorer(real_data, tmp_path):
    arguments = [real_data / "scoring/predictions", real_data / "brats2018", "--out", tmp_path / "scores.csv"]
    with pytest.raises(UserError, match="--prediction-labels"):
        evaluate.main(list(map(str, arguments)))
    evaluate.main([*map(str, arguments), "--lesionwise", "--prediction-labels", "brats2023"])
    rows, expected = read(tmp_path / "scores.csv"), read(real_data / "scoring/expected.csv")
    assert list(rows[0]) == list(expected[0])
    assert [(row["case"], row["region"]) for row in rows] == [(row["case"], row["region"]) for row in expected]
    for name in list(expected[0])[2:]:
        assert column(rows, name) == pytest.approx(column(expected, name), abs=1e-4), name


def test_a_miss_counts_in_the_means_and_the_confusion_matrix(add, score, tmp_path, capsys, caplog):
    add("found", tumour(), tumour())
    add("missed", tumour(), tumour(0, 0, 0))
    add("no_truth", None, tumour())
    rows = score()
    assert column(rows, "hd95_area") == [0, 0, 0, 374, 374, 374]
    assert "lesion_dice" not in rows[0]
    lines = printed(capsys)
    means = "0.5000 ± 0.7071 0.5000 ± 0.7071 1.0000 ± 0.0000 187.0000 ± 264.4579 187.0000 ± 264.4579"
    assert f"TC {means}" in lines and f"overall {means}" in lines
    assert "oedema 0.5000 0.0000 0.5000 0.0000" in lines
    assert "no_truth.nii.gz" in caplog.text
    assert column(read(tmp_path / "scores_confusion.csv"), "background") == [2 * (960 - 192), 32, 64, 96]


def test_a_case_without_any_lesion_is_scored(add, score):
    add("healthy", tumour(0, 0, 0), tumour(0, 0, 0))
    add("ill", tumour(1, 0, 0), tumour(1, 0, 0))
    row, _ = score("--lesionwise", "gli")
    assert [float(value) for value in list(row.values())[2:]] == [1, 1, 1, 0, 0, 1, 0, 0, 0, 0]


def test_a_region_that_no_truth_has_gets_no_score_and_shows_its_false_positives(add, score, capsys):
    add("a", tumour(1, 2, 0), tumour(1, 0, 0))
    add("b", tumour(1, 2, 0), tumour(1, 2, 4))
    rows = [row for row in score("--labels", "brats2017", "--lesionwise") if row["region"] == "ET"]
    for name in ("dice", "sensitivity", "hd95_pooled", "hd95_area", "lesion_dice", "lesion_hd95"):
        assert np.isnan(column(rows, name)).all()
    assert column(rows, "lesion_fp") == [0, 1] and column(rows, "specificity") == [1, 0.9]
    lines = printed(capsys)
    assert "ET - - 0.9500 ± 0.0707 - -" in lines and "ET - - 0.0000 ± 0.0000 0.5000 ± 0.7071 0.0000 ± 0.0000" in lines
    assert any(line.startswith("ET is in none") and "96 false voxels in 1 of" in line for line in lines)
    whole, core = (2 * 32 / 128 + 2 * 96 / 288) / 2, (1 + 2 * 32 / 160) / 2
    assert any(line.startswith(f"overall {(whole + core) / 2:.4f}") for line in lines)


@pytest.mark.filterwarnings("error")
def test_truths_without_any_lesion_give_no_overall_score(add, score, capsys):
    add("healthy", tumour(0, 0, 0), tumour(0, 0, 0))
    score()
    assert "overall - - - - -" in printed(capsys)


def test_cases_that_were_trained_on_share_no_mean_with_held_out_ones(add, score, tmp_path, capsys):
    predictions = {"a": (True, tumour()), "b": (False, tumour(0, 0, 0)), "c": (None, tumour(0, 0, 4))}
    for case, (trained_on, values) in predictions.items():
        add(case, tumour(), None)
        path = tmp_path / f"predictions/{case}.nii.gz"
        nifti.write(path, values, np.eye(4), CODINGS["brats2017"], note={"trained_on": trained_on})
    assert [(row["case"], row["trained_on"]) for row in score()[::3]] == [("a", "true"), ("b", "false"), ("c", "")]
    assert [line.split(";")[0] for line in printed(capsys) if line.startswith("Means")] == [
        "Means over held-out cases (1)",
        "Means over cases not known to be held out (1)",
        "Means over cases that the model trained on (1)",
    ]
    score()
    assert [line.split()[1] for line in printed(capsys) if line.startswith("WT")] == ["0.0000", "0.6667", "1.0000"]
    assert column(read(tmp_path / "scores_confusion.csv"), "enhancing") == [0, 0, 0, 0]


def test_erased_lesions_of_multiple_sclerosis_are_missed(real_data, add, score):
    image = nibabel.load(min((real_data / "ms_masks").rglob("*.nii.gz")))
    truth = np.asarray(image.dataobj).astype(np.uint8)
    lesions, count = ndimage.label(truth, np.ones((3, 3, 3)))
    add("patient", truth, truth * (lesions <= 5), image.affine)
    (row,) = score("--lesionwise")
    expected = {"tp": 5, "fp": 0, "fn": count - 5, "f1": 10 / (count + 5), "recall": 5 / count, "dice": 5 / count}
    assert {name: float(row[f"lesion_{name}"]) for name in expected} == pytest.approx(expected, abs=1e-6)
    assert score("--lesionwise", "Components") == [row]


def test_a_missing_or_ambiguous_prediction_is_an_error(add, score, tmp_path):
    add("a", tumour(), tumour())
    add("b", tumour(), None)
    with pytest.raises(UserError, match=r"no prediction for 1 of the 2 cases; expected b\.nii\.gz"):
        score()
    assert not (tmp_path / "scores.csv").exists()
    add("b-seg", None, tumour())
    assert len(score()) == 6
    add("b", None, tumour())
    with pytest.raises(UserError, match="could be the prediction for b"):
        score()


def test_a_subset_is_scored_only_when_asked_for(add, score, capsys):
    add("done", tumour(), tumour())
    add("undone", tumour(), None)
    with pytest.raises(UserError, match="With --subset"):
        score()
    assert {row["case"] for row in score("--subset")} == {"done"}
    assert printed(capsys)[0].startswith("Subset: 1 of the 2 cases")


def test_the_flag_beats_the_recorded_coding_which_beats_the_truths(add, score, tmp_path):
    add("a", tumour(), tumour(2, 1, 3))
    with pytest.raises(UserError, match=r"a\.nii\.gz: holds the values 0, 1, 2, 3.*--prediction-labels"):
        score()
    nifti.write(tmp_path / "predictions/a.nii.gz", tumour(2, 1, 3), np.eye(4), CODINGS["decathlon"])
    assert column(score(), "dice") == [1, 1, 1]
    swapped_core = 2 * 96 / (32 + 96 + 64 + 96)
    assert column(score("--prediction-labels", "brats2023"), "dice") == pytest.approx([1, swapped_core, 1], abs=1e-6)
    with pytest.raises(UserError, match="other classes"):
        score("--prediction-labels", "brats2024ped")


def test_ignored_voxels_count_in_no_score(score, tmp_path):
    save(tmp_path / "truth/Utrecht/0/wmh.nii.gz", tumour(1, 0, 2))
    save(tmp_path / "predictions/Utrecht_0.nii.gz", tumour(1, 2, 1))
    (row,) = score("--lesionwise", "met")
    assert [float(value) for value in list(row.values())[2:]] == [1, 1, 1, 0, 0, 1, 0, 1, 0, 0]
    assert column(read(tmp_path / "scores_confusion.csv"), "background") == [960 - 32 - 96, 0]


def test_distances_are_in_mm_whatever_the_predictions_axis_order(add, score, tmp_path):
    truth, prediction = np.zeros((2, 6, 5, 4), np.uint8)
    truth[1, 1, 1] = prediction[1, 1, 2] = 1
    affine = np.diag([1.0, 2.0, 5.0, 1.0])
    add("a", truth, None, affine)
    turned = nibabel.Nifti1Image(prediction, affine).as_reoriented([[2, -1], [0, 1], [1, -1]])
    save(tmp_path / "predictions/a.nii", np.asarray(turned.dataobj), turned.affine)
    (row,) = score()
    assert (float(row["hd95_pooled"]), float(row["hd95_area"])) == (5, 5)
    save(tmp_path / "predictions/a.nii", prediction)
    with pytest.raises(UserError, match="different grids"):
        score()


def test_each_case_gets_its_cohorts_settings_unless_one_is_named(add, score):
    for case in ("BraTS-GLI-00001-000", "BraTS-MET-00001-000"):
        add(case, tumour(1, 0, 0), tumour(0, 0, 0))
    assert column(score("--labels", "brats2023", "--lesionwise"), "lesion_fn")[::3] == [0, 1]
    assert column(score("--labels", "brats2023", "--lesionwise", "MET"), "lesion_fn")[::3] == [1, 1]


@pytest.mark.parametrize(("case", "labels"), [("a", "brats2024ped"), ("BraTS-MEN-RT-0002-1", "binary")])
def test_2024_data_is_scored_lesion_wise_only_when_a_cohort_is_named(add, score, case, labels):
    add(case, tumour(1, 1, 1), tumour(1, 1, 1))
    with pytest.raises(UserError, match="BraTS 2024"):
        score("--labels", labels, "--lesionwise")
    assert score("--labels", labels, "--lesionwise", "GLI")[0]["lesion_tp"] == "1"


@pytest.mark.parametrize(
    "out", ["cases_confusion.csv", "cases.csv", "truth/a.nii.gz", "predictions/a.nii.gz", "scan.nii"]
)
def test_no_input_is_overwritten(add, score, tmp_path, out):
    add("a", tumour(), tumour())
    save(tmp_path / "scan.nii", tumour())
    (tmp_path / "cases_confusion.csv").write_text("case,label,t1\na,truth/a.nii.gz,scan.nii\n")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(UserError, match="--out"):
        score(truth="cases_confusion.csv", out=out)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_case_ids_stay_text_in_a_spreadsheet(add, score):
    for case in ("=1+1", "@sum", "a,b"):
        add(case, tumour(1, 0, 0), tumour(1, 0, 0))
    assert [row["case"] for row in score()] == ["'=1+1", "'@sum", "a,b"]


def test_a_mistake_gives_one_message_and_status_2(tmp_path):
    command = [sys.executable, "-m", "jaxseg.evaluate", tmp_path, tmp_path / "absent", "--out", tmp_path / "scores.csv"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr.count("\n") == 1
    assert "absent" in result.stderr


@pytest.mark.parametrize("redirection", ["", "2>&1", ">&- 2>&-"])
def test_a_reader_that_has_left_costs_nothing(add, tmp_path, redirection):
    add("a", tumour(), tumour())
    add("warned_of", None, tumour())
    reader, writer = os.pipe()
    os.close(reader)
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, "-m", "jaxseg.evaluate"]
    arguments = [tmp_path / "predictions", tmp_path / "truth", "--out", tmp_path / "scores.csv"]
    result = subprocess.run([*command, *arguments], stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert result.returncode == 0 and "pipe" not in result.stderr.replace(str(tmp_path), "")
    assert len(read(tmp_path / "scores.csv")) == 3
