"""The manual's commands and examples, as written but for their length and the network's size."""

import argparse
import importlib
import os
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from nibabel import Nifti1Image

from jaxseg import __main__ as commands
from jaxseg import config
from jaxseg.data import phantoms
from tests.data import dicoms, heads
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SMALL = ["network.widths=8,8", "sampler.patch=16", "optimizer.rate=0.02"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def shell(script, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT), "JAX_NUM_CPU_DEVICES": "2"}
    done = subprocess.run(["sh", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done.stdout


def test_the_tutorial_and_the_notebook(tmp_path):
    script = "".join(blocks(ROOT / "docs" / "tutorial.md", "sh"))
    lengths = {
        "--folds 5 --minutes 5": "--folds 2 --steps 20",
        "--minutes 5": "--steps 100",
        "--minutes 10": "--steps 110",
    }
    for written, short in lengths.items():
        script = script.replace(written, f"{short} --set {' '.join(SMALL)}")
    phantoms.write(tmp_path / "source", 1, seed=20)
    channels, _, affine = heads.phantom(tmp_path / "source/phantom_020", 8)
    dicoms.study(tmp_path / "export", {k: Nifti1Image(v, affine) for k, v in heads.skulled(channels, 2, 2)[0].items()})
    said = shell(script, tmp_path)
    assert 't1ce: series 4 "T1post"' in said and len(list(tmp_path.glob("result/*.seg.dcm"))) == 1
    assert "predictions minus quick, paired by case" in said and (tmp_path / "runs/fold0/finished_at_100").exists()
    assert len(list(tmp_path.glob("study/quick/held_out/*.nii.gz"))) == 10
    assert zipfile.ZipFile(tmp_path / "submission.zip").namelist() == [f"phantom_{n:03d}.nii.gz" for n in (10, 11, 12)]
    assert len((tmp_path / "scores.csv").read_text().splitlines()) == 31 and (tmp_path / "report.html").exists()
    assert all((tmp_path / "predictions" / name).exists() for name in ("review.html", "volumes.csv", "lesions.csv"))

    notebook = blocks(ROOT / "docs" / "python.md", "python")[0].replace("minutes=5", f"steps=100, settings={SMALL}")
    (tmp_path / "notebook.py").write_text(
        f"{notebook}assert run.dice['WT'] > 0.6 and labels.any() and found.volumes['WT']"
    )
    shell("python notebook.py", tmp_path)


def test_the_parts_learn_in_a_loop_of_ones_own():
    names = {}
    exec(blocks(ROOT / "docs" / "python.md", "python")[1], names)
    assert sum(names["history"][-5:]) < 0.6 * sum(names["history"][:5])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page, monkeypatch):
    def check(parser, arguments):
        args = parse(parser, arguments)
        for name in [args.config] if isinstance(getattr(args, "config", []), str) else getattr(args, "config", []):
            config.load(name, getattr(args, "set", []))
        raise StopIteration

    parse = argparse.ArgumentParser.parse_args
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", check)
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        program, name, *arguments = shlex.split(line, comments=True)
        if program == "jaxseg":
            assert name in commands.COMMANDS
            with pytest.raises(StopIteration):
                importlib.import_module(f"jaxseg.commands.{name}").main(arguments)

    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / (target or page.name)).read_text()
        headings = {
            re.sub(r"[^\w\- ]", "", line).lower().replace(" ", "-")
            for line in re.findall(r"^#+ (.*)", text, re.MULTILINE)
        }
        assert not anchor or anchor in headings, (target, anchor)
