"""Stopping a run in every way, and getting the same weights."""

import errno
import json
import os
import shutil
import signal
import socket
import threading
import time
from contextlib import closing, nullcontext
from types import SimpleNamespace

import filelock
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxseg.devices import runtime, signals
from jaxseg.errors import UserError
from jaxseg.storage import models
from jaxseg.storage.checkpoints import Checkpoints
from jaxseg.storage.run_folder import RunFolder
from jaxseg.storage.runs import Run
from jaxseg.training import curve, loop, pool
from jaxseg.training import run as running
from jaxseg.training.trainer import Trainer
from tests import support
from tests.support import LIGHT, assert_same, jaxseg, train_here, weights


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    """Drawing them takes longer than these runs train."""
    monkeypatch.setattr("jaxseg.reporting.page._render", lambda *_, **__: {})


def records(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if "second" not in key and key != "waiting"} for line in lines]


def stop_at(monkeypatch, step, number=signal.SIGINT):
    advance = Trainer.advance

    def interrupted(trainer, count, total):
        advance(trainer, 1, total)
        if trainer.step == step:
            signal.raise_signal(number)

    monkeypatch.setattr(Trainer, "advance", interrupted)


def stopped(monkeypatch, step, train):
    with monkeypatch.context() as patch, pytest.raises(signals.Stopped, match=f"step {step}"):
        stop_at(patch, step)
        train()


@pytest.mark.parametrize(("name", "steps", "stop", "epoch"), [("basass", 4, 2, 1), ("unet", 8, 5, 3)])
def test_stopping_and_resuming_is_exact(phantom_folder, tmp_path, monkeypatch, capsys, name, steps, stop, epoch):
    """At an epoch's end and inside one, with error maps, and a pool too small for the subjects."""
    settings = "sampler=BaseASS", f"sampler.steps_per_epoch={epoch}", "sampler.batch=2", "pool_gb=0.001"

    def train(out):
        train_here(phantom_folder, tmp_path / out, name, *settings, steps=steps)

    train("whole")
    stopped(monkeypatch, stop, lambda: train("halves"))
    assert Checkpoints(tmp_path / "halves" / "checkpoints").steps() == [stop]
    # On a device with less memory, fitted sizes stay as they were.
    monkeypatch.setattr(runtime, "memory_bytes", lambda devices: 1000)
    train("halves")
    assert "cases are held at a time" in capsys.readouterr().out
    assert_same(weights(tmp_path / "halves"), weights(tmp_path / "whole"))
    assert records(tmp_path / "halves") == records(tmp_path / "whole")


def test_whole_scans_give_a_curve_that_a_resume_repeats(phantom_folder, tmp_path, monkeypatch):
    def train(out):
        train_here(phantom_folder, tmp_path / out, *LIGHT, "validation_patches=0", steps=12)

    monkeypatch.setattr(loop, "_LEAST_VALIDATED_STEPS", 0)
    monkeypatch.setattr(curve, "_steps_for", lambda trainer, cases: 2.5 * len(cases))
    train("whole")
    stopped(monkeypatch, 4, lambda: train("halves"))
    train("halves")
    points = [line for line in records(tmp_path / "whole") if line["kind"] == "held_out"]
    assert [(point["step"], len(point["cases"]), len(point["dice"])) for point in points] == [(3, 2, 3), (9, 2, 3)]
    assert records(tmp_path / "halves") == records(tmp_path / "whole")


def test_a_run_in_progress_lends_its_last_checkpoints_model(phantom_folder, tmp_path, monkeypatch, caplog):
    stopped(monkeypatch, 2, lambda: train_here(phantom_folder, tmp_path, *LIGHT, steps=4))
    early = models.load(tmp_path)
    assert "has not finished" in caplog.text and early.roster and not (tmp_path / "model").exists()
    (tmp_path / "report.html").write_text("in progress")
    train_here(phantom_folder, tmp_path, *LIGHT, steps=4)
    assert models.load(tmp_path).digest != early.digest and not (tmp_path / "interim").exists()
    assert "Scores on held-out" in (tmp_path / "report.html").read_text()


def test_a_finished_run_is_trained_longer_and_keeps_what_it_had(
    phantom_folder, light_run, tmp_path, monkeypatch, caplog
):
    def train(steps, longer=True):
        return train_here(phantom_folder, run, *LIGHT, steps=steps, longer=longer)

    run = shutil.copytree(light_run, tmp_path / "run")
    with pytest.raises(UserError, match=r"differing in steps; .* add --longer"):
        train(15, longer=False)
    with pytest.raises(UserError, match="has had 9 steps"):
        train(6)
    stopped(monkeypatch, 11, lambda: train(15))
    assert_same(weights(run), weights(light_run))
    assert models.load(run).digest == models.load(light_run).digest and "is being trained longer" in caplog.text
    train(15, longer=False)
    assert records(run)[:3] == records(light_run)[:3] and [line["step"] for line in records(run)[3:]] == [12, 15, 15]
    assert models.load(run).digest != models.load(run / "finished_at_9").digest == models.load(light_run).digest
    assert Run.load(run / "finished_at_9").dice == Run.load(light_run).dice
    assert Run.load(run).recipe["lengthened"] == "after 9 steps"


def test_minutes_that_make_a_run_longer_are_those_of_the_whole_run(phantom_folder, light_run, tmp_path, monkeypatch):
    run = shutil.copytree(light_run, tmp_path / "run")
    slow_steps(monkeypatch, 10)
    train_here(phantom_folder, run, *LIGHT, minutes=10, longer=True, started=0.0)
    assert 580 < Run.load(run).seconds <= 600


def test_the_use_of_the_machine_may_change_on_resume(phantom_folder, tmp_path, monkeypatch, capsys):
    stopped(monkeypatch, 2, lambda: train_here(phantom_folder, tmp_path, *LIGHT, steps=4))
    train_here(phantom_folder, tmp_path, *LIGHT, "pool_gb=0.0001", "form=plain", "checkpoint_seconds=9", steps=4)
    assert "1 of 3 cases are held at a time" in capsys.readouterr().out and records(tmp_path)[-1]["step"] == 4


@pytest.fixture(scope="module")
def light_run(phantom_folder, tmp_path_factory):
    return train_here(phantom_folder, tmp_path_factory.mktemp("light"), *LIGHT, "checkpoint_seconds=0", steps=9).folder


@pytest.mark.parametrize(
    "patterns",
    [
        ["metrics.jsonl", "config.json"],
        ["model/weights.npz"],
        ["model/model.json", "validation.json", "slices/*"],
        ["model/weights.npz", "checkpoints/9/**/*"],
        ["model/weights.npz", "checkpoints/9/**/d/*"],
        ["model/weights.npz", "checkpoints/**/*"],
    ],
    ids=" ".join,
)
def test_truncated_files_are_made_again_from_what_is_left(phantom_folder, light_run, tmp_path, capsys, patterns):
    run = shutil.copytree(light_run, tmp_path / "run")
    assert len(Checkpoints(run / "checkpoints").steps()) == 2
    for path in [path for pattern in patterns for path in run.glob(pattern) if path.is_file()]:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    train_here(phantom_folder, run, *LIGHT, steps=9)
    assert "\nFinished" in capsys.readouterr().out and (run / "report.html").exists()
    assert_same(weights(run), weights(light_run))
    assert records(run)[-1] == records(light_run)[-1]


@pytest.mark.parametrize("key", ["asked", "split", "task", "fitted"])
def test_a_plan_that_has_lost_a_part_is_named(phantom_folder, light_run, tmp_path, key):
    stored = json.loads((light_run / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({name: stored[name] for name in stored if name != key}))
    with pytest.raises(UserError, match=r"config\.json is damaged"):
        train_here(phantom_folder, tmp_path, *LIGHT, steps=9)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_checkpoints_that_cannot_be_used_are_never_deleted(light_run, tmp_path):
    checkpoints = Checkpoints(shutil.copytree(light_run / "checkpoints", tmp_path / "checkpoints"))
    steps = checkpoints.steps()
    with pytest.raises(UserError, match="of another network or optimiser: it has no other"):
        checkpoints.restore({"other": 0})
    assert checkpoints.steps() == steps
    for path in tmp_path.rglob("manifest.ocdbt"):
        path.write_bytes(b"")
    assert checkpoints.restore({"seconds": 0}) is None
    assert sorted(int(path.name) for path in tmp_path.glob("checkpoints/damaged/*")) == steps


def test_a_write_that_fails_in_the_background_is_reported_and_costs_no_checkpoint(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with closing(Checkpoints(tmp_path)) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, {"x": np.array([step])})
    with monkeypatch.context() as patch, pytest.raises(UserError, match="is the disk full"), closing(checkpoints):
        patch.setattr(os, "rename", fail)
        checkpoints.save(3, {"x": np.array([3])})
    assert checkpoints.steps() == [1, 2] and checkpoints.restore({"x": 0}) == {"x": 2}


def test_a_model_without_checkpoints_is_not_trained_anew(phantom_folder, light_run, tmp_path, monkeypatch):
    run = shutil.copytree(light_run, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints", "metrics.jsonl"))
    monkeypatch.delattr(Trainer, "advance")
    assert train_here(phantom_folder, run, *LIGHT, steps=9).dice == records(light_run)[-1]["dice"]
    assert (run / "report.html").exists()


def test_the_log_gives_the_share_of_an_epoch_in_which_the_devices_waited(phantom_folder, tmp_path, monkeypatch):
    slow_steps(monkeypatch, 10)
    monkeypatch.setattr(pool, "time", loop.time)
    train_here(phantom_folder, tmp_path, *LIGHT, steps=6, started=0.0)
    assert [line.get("waiting") for line in RunFolder(tmp_path).records()] == [pytest.approx(20 / 110), 0, None]


def test_saving_does_not_wait_for_the_disk(tmp_path, monkeypatch):
    may_write, write = threading.Event(), Checkpoints._write
    monkeypatch.setattr(Checkpoints, "_write", lambda *arguments: may_write.wait(60) and write(*arguments))
    with closing(Checkpoints(tmp_path)) as checkpoints:
        checkpoints.save(1, {"x": np.array([1])})
        assert not checkpoints.steps()
        may_write.set()
    assert checkpoints.steps() == [1]


def test_the_log_is_appended_to(tmp_path):
    folder, inodes = RunFolder(tmp_path), set()
    with closing(folder):
        for step in range(3):
            folder.log({"kind": "train", "step": step, "dice": {}})
            os.link(tmp_path / "metrics.jsonl", tmp_path / str(step))
            inodes.add((tmp_path / "metrics.jsonl").stat().st_ino)
    assert len(inodes) == 1 and len(folder.records()) == 3


def test_minutes_that_preparing_has_spent_give_no_run(phantom_folder, tmp_path):
    with pytest.raises(UserError, match=r"leaves none of --minutes 1 .* repeat the command"):
        train_here(phantom_folder, tmp_path / "run", *LIGHT, minutes=1, started=time.monotonic() - 100)
    assert not (tmp_path / "run").exists()


def slow_steps(monkeypatch, step_seconds):
    """Each trainer's first takes 70 s and its first turn of an epoch 20 s, on a clock that nothing else moves."""
    clock, advance = SimpleNamespace(now=0.0), Trainer.advance
    clock.monotonic = lambda: clock.now

    def slow(trainer, count, total):
        clock.now += count * step_seconds if hasattr(trainer, "compiled") else 70
        trainer.compiled = True
        advance(trainer, count, total)

    def slow_turn(trainer, end_epoch=Trainer.end_epoch):
        clock.now += 0 if hasattr(trainer, "turned") else 20
        trainer.turned = True
        return end_epoch(trainer)

    monkeypatch.setattr(Trainer, "advance", slow)
    monkeypatch.setattr(Trainer, "end_epoch", slow_turn)
    for module in (loop, running):
        monkeypatch.setattr(module, "time", clock)


@pytest.mark.parametrize(("step_seconds", "delivered"), [(0.5, True), (5, False)])
def test_a_budget_that_compiling_has_spent_gives_a_trained_model_or_none(
    phantom_folder, tmp_path, monkeypatch, step_seconds, delivered
):
    slow_steps(monkeypatch, step_seconds)
    with nullcontext() if delivered else pytest.raises(UserError, match="make no model"):
        train_here(phantom_folder, tmp_path, *LIGHT, minutes=1, started=0.0)
    assert records(tmp_path)[-1]["step"] >= 25 if delivered else RunFolder(tmp_path).plan() is None


def test_a_run_that_was_going_to_end_late_still_trains_when_resumed(phantom_folder, tmp_path, monkeypatch):
    slow_steps(monkeypatch, 0.5)
    stopped(monkeypatch, 4, lambda: train_here(phantom_folder, tmp_path, *LIGHT, minutes=1, started=0.0))
    train_here(phantom_folder, tmp_path, *LIGHT, minutes=1, started=0.0)
    assert records(tmp_path)[-1]["step"] >= 25


def wait_for_a_new_checkpoint(run, process):
    def steps():
        return {path.name for path in run.glob("checkpoints/*") if path.name.isdigit()}

    before = steps()
    while process.poll() is None and not steps() - before:
        time.sleep(0.005)


def test_sigterm_sigkill_and_a_full_disk(tiny_command, tiny_run, tmp_path):
    run, rng = tmp_path / "run", np.random.default_rng(0)
    command = [*tiny_command, "checkpoint_seconds=0", "--steps", 90, "--out", run]
    for number in (signal.SIGTERM, signal.SIGKILL, signal.SIGKILL):
        process = support.start(*command)
        wait_for_a_new_checkpoint(run, process)
        time.sleep(rng.uniform(0, 0.3))
        process.send_signal(number)
        _, err = process.communicate()
        assert process.returncode == (143 if number == signal.SIGTERM else -9), err
    # A limit on file size fails writes as a full disk does.
    assert "is the disk full" in jaxseg(*command, status=2, file_limit=100_000)
    jaxseg(*command)
    assert_same(weights(run), weights(tiny_run))
    assert records(run) == records(tiny_run)


@pytest.mark.parametrize("value", [np.nan, 1e20])
def test_diverged_weights_never_replace_a_good_checkpoint(phantom_folder, tmp_path, monkeypatch, value):
    advance, seen = Trainer.advance, {}

    def diverging(trainer, count, total):
        advance(trainer, 1, total)
        seen[trainer.step] = trainer.snapshot()
        if trainer.step == 3:
            trainer.state = trainer.state._replace(variables=jax.tree.map(lambda x: x + value, trainer.state.variables))

    monkeypatch.setattr(Trainer, "advance", diverging)
    with pytest.raises(UserError, match="have diverged, by step 3"):
        train_here(phantom_folder, tmp_path, *LIGHT, "checkpoint_seconds=0", steps=20)
    assert_same(Checkpoints(tmp_path / "checkpoints").restore(seen[2])["state"].variables, seen[2]["state"].variables)
    assert not (tmp_path / "model").exists()


def test_a_signal_in_the_last_step_stops_the_run_and_a_finished_run_frees_its_pool(
    phantom_folder, tmp_path, monkeypatch
):
    close, closed = Trainer.close, []
    monkeypatch.setattr(Trainer, "close", lambda trainer: (close(trainer), closed.append(trainer.pool)))
    stopped(monkeypatch, 1, lambda: train_here(phantom_folder, tmp_path, *LIGHT, steps=1))
    train_here(phantom_folder, tmp_path, *LIGHT, steps=1)
    assert closed[0].resident.shelves[0].scans.image.is_deleted() and (tmp_path / "model").exists()


def test_a_run_folder_has_one_owner(phantom_folder, tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(UserError, match="in use by another process"):
        train_here(phantom_folder, tmp_path, *LIGHT, steps=1)


def test_running_out_of_memory_names_a_setting(tmp_path):
    with pytest.raises(UserError, match="lower it"), runtime.memory_advice("lower it"):
        jnp.zeros(2**50, jnp.uint8).block_until_ready()


@pytest.mark.thorough
def test_two_hosts_train_as_two_devices_do(tiny_command, tmp_path, monkeypatch):
    # With the older emitters that conftest.py asks for, the two programs round differently.
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=1")
    together = tmp_path / "together"
    support.jaxseg(*tiny_command, "--steps", 9, "--out", together)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = [*tiny_command, "--steps", 9, "--coordinator", address, "--processes", 2]
    direct = {name: "" for name in os.environ if name.lower().endswith("_proxy")}
    hosts = [
        support.start(
            *flags, "--process-id", rank, "--out", tmp_path / str(rank), env=direct | {"JAX_NUM_CPU_DEVICES": "1"}
        )
        for rank in (0, 1)
    ]
    try:
        for host in hosts:
            _, err = host.communicate(timeout=300)
            assert host.returncode == 0, err
    finally:
        for host in hosts:
            host.kill()
    assert not (tmp_path / "1").exists()
    assert_same(weights(tmp_path / "0"), weights(together))
