import json
import shutil

import pytest

from jaxseg.commands import evaluate, study, train
from jaxseg.errors import UserError
from jaxseg.storage import studies
from tests.support import LIGHT, TINY


def test_a_study_follows_a_file_of_splits_and_joins_its_folds(phantom_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxseg.devices.runtime.start", lambda: None)
    monkeypatch.setattr(study, "_train", train.main)
    monkeypatch.setattr("jaxseg.reporting.page._render", lambda *_, **__: {})
    cases = sorted(path.name for path in phantom_folder.iterdir())
    folds = [{"train": cases[:3], "val": cases[3:]}, {"train": cases[2:], "val": cases[:2]}]
    (tmp_path / "splits.json").write_text(json.dumps(folds))
    flags = ["--data", phantom_folder, "--splits", tmp_path / "splits.json", "--out", tmp_path, "--steps", 2]
    assert study.main([*map(str, flags), "--config", LIGHT[0], "--set", *TINY, *LIGHT[1:]]) == 0

    joined = tmp_path / LIGHT[0] / "held_out"
    assert sorted(path.name for path in joined.glob("*.nii.gz")) == [f"{c}.nii.gz" for c in cases[:2] + cases[3:]]
    evaluate.main([str(joined), str(phantom_folder), "--subset", "--lesionwise", "--out", str(tmp_path / "again.csv")])
    assert (joined / "scores.csv").read_text() == (tmp_path / "again.csv").read_text()


def test_a_study_of_one_config_stands_for_its_finished_runs(tmp_path, caplog):
    runs = [studies.run_path(tmp_path, "quick", fold, 0) for fold in (0, 2, 10)]
    for run in runs:
        (run / "model").mkdir(parents=True)
        (run / "config.json").touch()
        (run / "model" / "model.json").touch()
    assert studies.members([tmp_path]) == studies.members([tmp_path / "quick"]) == studies.members(runs) == runs
    shutil.rmtree(runs[2] / "model")
    assert studies.members([tmp_path]) == runs[:2] and "the 2 of its runs that have finished" in caplog.text
    shutil.copytree(tmp_path / "quick", tmp_path / "unet")
    with pytest.raises(UserError, match=r"several configs; name one or more of .*quick, .*unet"):
        studies.members([tmp_path])
