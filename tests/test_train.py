import json
import re
import shutil
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest

from jaxseg.__main__ import COMMANDS
from tests.support import ROOT, TINY, jaxseg


@pytest.mark.parametrize("command", COMMANDS)
def test_help_does_not_import_jax(command):
    shown = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", f"jaxseg.{command}", "--help"],
        capture_output=True,
        text=True,
        cwd=ROOT,
    )
    assert f"usage: jaxseg {command}" in shown.stdout and not re.search(r"\| +jax\n", shown.stderr)


def test_the_run_folder(tiny_run):
    assert {"config.json", "metrics.jsonl", "checkpoints", "model", "report.html"} <= {
        path.name for path in tiny_run.iterdir()
    }
    described = json.loads((tiny_run / "config.json").read_text())
    assert (
        described["config"]["sampler"]["batch"] == 4 and described["versions"]["jax"] and len(described["devices"]) == 2
    )
    assert (described["name"], described["seed"], described["steps"]) == ("basass", 0, 90)
    assert [len(described["split"][side]) for side in ("train", "val")] == [3, 2]
    *epochs, final = map(json.loads, (tiny_run / "metrics.jsonl").read_text().splitlines())
    assert [line["step"] for line in epochs] == list(range(3, 91, 3)) and final["seconds"] > epochs[0]["seconds"] > 0
    assert epochs[-1]["loss"] < epochs[0]["loss"] / 2 and final["dice"]["WT"] > 0.5
    assert list(tiny_run.glob("tensorboard/events*")) and (tiny_run / "slices" / "error_0001.npz").exists()


def test_a_finished_run_is_left_alone(tiny_command, tiny_run):
    def contents():
        return {path: path.read_bytes() for path in tiny_run.rglob("*") if path.is_file() and path.name != ".lock"}

    before = contents()
    assert "Already finished" in jaxseg(*tiny_command, "--steps", 90, "--out", tiny_run)
    refusal = jaxseg(*tiny_command, "l2=0", "--steps", 91, "--out", tiny_run, status=2)
    assert "differing in config.l2, steps" in refusal and contents() == before


def test_a_tidied_run_is_still_finished(tiny_command, tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints", "report.html"))
    assert "Already finished" in jaxseg(*tiny_command, "--steps", 90, "--out", run) and (run / "report.html").exists()


def test_a_folder_that_is_no_run_is_refused(tiny_command, phantom_folder):
    assert "is not a run" in jaxseg(*tiny_command, "--out", phantom_folder, status=2)


def test_validation_cases_may_not_be_training_cases(tiny_command, phantom_folder):
    assert "share 5 patients" in jaxseg(*tiny_command, "--val", phantom_folder, status=2)


def unknown_label(path):
    image = nib.load(path)
    nib.save(nib.Nifti1Image(np.where(image.get_fdata() == 2, 7, image.dataobj).astype(np.uint8), image.affine), path)


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        ("t2", lambda path: path.unlink(), "phantom_003.*no t2 channel"),
        ("t1", lambda path: path.write_bytes(path.read_bytes()[:5000]), "phantom_003_t1.nii.gz"),
        ("seg", unknown_label, "phantom_003_seg.nii.gz.*7"),
    ],
)
def test_bad_data_stops_before_training(phantom_folder, tmp_path, suffix, damage, message):
    data = shutil.copytree(phantom_folder, tmp_path / "data")
    damage(data / "phantom_003" / f"phantom_003_{suffix}.nii.gz")
    said = jaxseg("train", "--config", "basass.py", "--data", data, cwd=tmp_path, status=2)
    assert re.fullmatch(f"error: .*{message}.*\n", said) and not (tmp_path / "runs").exists()


def test_a_misspelt_key_stops_before_training(tmp_path):
    said = jaxseg("train", "--config", "basass.py", "--set", "epocs=3", cwd=tmp_path, status=2)
    assert said == "error: --set epocs=3: there is no setting 'epocs'; did you mean 'epochs'?\n"


def test_the_demo_says_what_it_is_and_a_timed_run_finishes(tmp_path):
    said = jaxseg("train", "--config", "fg_bg.py", "--minutes", 0.25, "--set", *TINY, cwd=tmp_path)
    assert "demo on generated phantoms" in said and (tmp_path / "runs" / "fg_bg-1" / "report.html").exists()


def test_the_examples_in_the_manual_train_and_predict(phantom_folder, tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "extending.md").read_text(), re.DOTALL)
    (tmp_path / "mine.py").write_text("\n".join(examples))
    train = ["train", "--config", "mine.py", "--data", phantom_folder, "--out", "run", "--steps", 4, "--set", *TINY[1:]]
    jaxseg(*train, cwd=tmp_path)
    described = json.loads((tmp_path / "run" / "config.json").read_text())["config"]
    assert all("user:" in str(described[part]) for part in ("sampler", "loss", "network"))
    log = tmp_path / "run" / "metrics.jsonl"
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:-1]))
    assert "Finished" in jaxseg(*train, cwd=tmp_path)
    predict = ["predict", phantom_folder, "--model", "run", "--out", "out"]
    assert "--config" in jaxseg(*predict, cwd=tmp_path, status=2)
    assert "5 of 5" in jaxseg(*predict, "--config", "mine.py", cwd=tmp_path)
    (tmp_path / "mine.py").write_text("\n".join(examples).replace("** 2", "** 3"))
    assert "differing in the code of focal" in jaxseg(*train, cwd=tmp_path, status=2)


@pytest.mark.thorough
def test_a_study_with_a_cascade(phantom_folder, tmp_path):
    (tmp_path / "small.py").write_text(
        "from jaxseg.config import load\n"
        "config = load('cascade', ['locator.config.network.widths=4,', 'locator.config.sampler.patch=32'])"
    )
    study = ["study", "--config", "dense_ce", "small.py", "--data", phantom_folder, "--out", "study", "--steps", 4]
    study += ["--set", "network.widths=4,", "sampler.patch=32"]
    jaxseg(*study, cwd=tmp_path)
    runs = [tmp_path / "study" / name / "fold0-seed0" for name in ("dense_ce", "small")]
    first, second = (json.loads((run / "config.json").read_text())["split"] for run in runs)
    assert first == second and len(json.loads((runs[1] / "model" / "model.json").read_text())["stages"]) == 2
    assert "small" in (tmp_path / "study" / "comparison.csv").read_text()
    assert jaxseg(*study, cwd=tmp_path).count("Already finished") == 2


def test_benchmark_reports_every_job(tmp_path):
    shown = jaxseg(
        "benchmark",
        "--volume",
        32,
        32,
        32,
        "--repeats",
        1,
        "--json",
        "b.json",
        "--trace",
        "t",
        "--set",
        *TINY,
        cwd=tmp_path,
    )
    (result,) = json.loads((tmp_path / "b.json").read_text())
    assert list(result["jobs"]) == ["step", "pass", "sampling", "epoch"] and all(job in shown for job in result["jobs"])
    # Products for a fine voxel: 27 × (4 × 4×4 + 2 × 8×4) + 2 × 4×4. For a coarse one: 27 × 2 × 8×8 + (8 + 2) × 4×8.
    scan = result["jobs"]["pass"]
    assert scan["flops"] / scan["per_second"] == pytest.approx(2 * (3488 * 32**3 + 3776 * 16**3))
    assert list(tmp_path.glob("t/**/*.xplane.pb"))
