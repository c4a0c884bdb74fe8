import sys
import tomllib

import pytest

from tools import run


def test_it_installs_until_that_has_worked_and_again_when_the_project_changes(tmp_path, monkeypatch):
    statuses, started = [1, 0, 0], []
    monkeypatch.setattr(run, "ROOT", tmp_path)
    monkeypatch.setattr(run, "ENVIRONMENT", tmp_path / ".venv")
    monkeypatch.setattr(run.venv, "create", lambda folder, **_: folder.mkdir(exist_ok=True))
    monkeypatch.setattr(run.subprocess, "call", lambda command: statuses.pop(0))
    monkeypatch.setattr(run.os, "execv", lambda python, command: started.append((len(statuses), command)))
    monkeypatch.setattr(sys, "argv", ["run.py", "-m", "pytest"])
    (tmp_path / "pyproject.toml").write_text("one")
    with pytest.raises(SystemExit, match="installation failed"):
        run.main()
    run.main()
    run.main()
    (tmp_path / "pyproject.toml").write_text("two")
    run.main()
    assert started == [(left, [str(tmp_path / ".venv/bin/python"), "-m", "pytest"]) for left in (1, 1, 0)]


@pytest.mark.parametrize(("status", "extra"), [(0, "cuda"), (9, "compile"), (None, "compile")])
def test_jax_gets_cuda_beside_a_card_that_answers(tmp_path, monkeypatch, status, extra):
    if status is not None:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nexit {status}")
        (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    declared = tomllib.loads((run.ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {extra} < set(run.extras().split(",")) <= declared.keys()
