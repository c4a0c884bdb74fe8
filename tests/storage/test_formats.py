"""Runs that the released commits wrote open, predict, report and resume. `tools/released_fixtures.py` made them."""

import json
import shutil
import tarfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from jaxseg.commands import predict, report, train
from jaxseg.errors import UserError
from jaxseg.storage import models
from jaxseg.storage.runs import Run
from tests.support import ROOT, relative_error, weights

pytestmark = pytest.mark.usefixtures("unoptimised")

FIXTURES = ROOT / "tests" / "fixtures"
RUNS = {
    (path.stem, name): run
    for path in sorted(FIXTURES.glob("format*.json"))
    for name, run in json.loads(path.read_text())["runs"].items()
}


@pytest.fixture(params=RUNS, ids="-".join)
def released(request, tmp_path, monkeypatch):
    archive, name = request.param
    with tarfile.open(FIXTURES / f"{archive}.tar.xz") as packed:
        packed.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jaxseg.devices.runtime.start", lambda: None)
    arguments = RUNS[request.param]["train"][1:]
    # Another CPU rounds bfloat16 otherwise.
    return Path(name), arguments, 1e-3 if "precision=float32" in arguments else 0.05


def test_it_predicts_the_same_and_is_reported(released):
    run, _, tolerance = released
    assert predict.main(["data", "--model", str(run / "finished"), "--out", "out", "--raw"]) == 0
    masks = sorted(run.glob("masks/*.nii.gz"))
    for path in masks:
        then, now = (np.asarray(nib.load(file).dataobj) for file in (path, Path("out", path.name)))
        assert then.any() and np.count_nonzero(then != now) <= tolerance * np.count_nonzero(then)
    assert len(masks) == 3 and report.main([str(run / "finished"), "--out", "report.html"]) == 0

    # A bias ahead of a batch norm has a gradient of 0, whose rounding Adam turns into steps of full size.
    tolerance = max(tolerance, 3e-3)
    if run.name == "cascade":
        settings = Run.load(run / "finished").settings
        assert (settings["locator.config.steps"], settings["locator.config.precision"]) == (45, "float32")

    split = json.loads((run / "finished" / "config.json").read_text())["split"]
    roster = models.load(run / "finished" / "model").roster
    assert [roster.knows(split[side][0], None) for side in ("train", "val")] == [True, False]
    assert models.load(Path(shutil.copytree(run / "finished" / "model", "alone"))).roster is None
    (run / "finished" / "config.json").write_text("{")
    assert models.load(run / "finished").roster is None


def test_it_resumes_under_its_own_plan_to_the_releases_weights(released, capsys):
    run, arguments, tolerance = released
    before = (run / "unfinished" / "config.json").read_bytes()
    with pytest.raises(UserError, match=r"differing in config\.l1"):
        train.main([*arguments, "l1=0.5", "--out", str(run / "unfinished")])
    for name, said in (("finished", "Already finished"), ("unfinished", "\nFinished")):
        assert train.main([*arguments, "--out", str(run / name)]) == 0 and said in capsys.readouterr().out
    # A bias ahead of a batch norm has a gradient of 0, whose rounding Adam turns into steps of full size.
    tolerance = max(tolerance, 3e-3)
    if run.name == "cascade":
        tolerance = 0.012  # Other scans are mirrored than the release would have. The checkpoint is 0.028 away.
    assert relative_error(weights(run / "unfinished"), weights(run / "finished")) < tolerance
    assert (run / "unfinished" / "config.json").read_bytes() == before
