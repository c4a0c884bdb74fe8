"""Stopping a run in every way, and getting the same weights."""

import json
import os
import signal
import socket
import time

import filelock
import jax.numpy as jnp
import numpy as np
import pytest

from jaxseg.devices import runtime, signals
from jaxseg.errors import UserError
from jaxseg.storage import checkpoints
from jaxseg.training import experiment
from jaxseg.training.trainer import Trainer
from tests import support
from tests.support import assert_same, jaxseg, weights


def records(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if "second" not in key} for line in lines]


def run_here(problem, steps, out):
    return experiment.run(problem, experiment.Length(steps), out, "test", time.monotonic())


@pytest.mark.parametrize(("name", "steps", "stop", "epoch"), [("basass", 4, 2, 1), ("unet", 8, 5, 3)])
def test_stopping_and_resuming_is_exact(tmp_path, monkeypatch, name, steps, stop, epoch):
    """At an epoch's end and inside one, with error maps, and a pool too small for the subjects."""
    problem = support.problem(
        name, "sampler=BaseASS", f"sampler.steps_per_epoch={epoch}", "sampler.batch=2", "pool_gb=0.001"
    )
    run_here(problem, steps, tmp_path / "whole")
    advance = Trainer.advance

    def interrupted(trainer, count, total):
        advance(trainer, 1, total)
        if trainer.step == stop:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(signals.Stopped, match=f"step {stop}"):
        patch.setattr(Trainer, "advance", interrupted)
        run_here(problem, steps, tmp_path / "halves")
    assert [path.name for path in (tmp_path / "halves" / "checkpoints").iterdir()] == [str(stop)]
    # On a device with less memory, fitted sizes stay as they were.
    monkeypatch.setattr(runtime, "memory_bytes", lambda devices: 1000)
    run_here(problem, steps, tmp_path / "halves")
    assert json.loads((tmp_path / "halves" / "config.json").read_text())["slots"][0] < len(problem.train)
    assert_same(weights(tmp_path / "halves"), weights(tmp_path / "whole"))
    assert records(tmp_path / "halves") == records(tmp_path / "whole")


def test_a_budget_that_is_spent_before_training_is_reported(tmp_path, caplog):
    problem = support.problem("fg_bg", "sampler.batch=1", "network.widths=4,")
    experiment.run(problem, experiment.Length(minutes=1), tmp_path, "test", time.monotonic() - 100)
    assert "only 0 of the 60 s" in caplog.text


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


def test_a_loss_that_is_not_finite_leaves_the_last_good_checkpoint(tmp_path):
    problem = support.problem("per_class", "optimizer.rate=1e30", "checkpoint_seconds=0", "sampler.batch=1")
    with pytest.raises(UserError, match="not finite"):
        run_here(problem, 20, tmp_path)
    like = Trainer(problem, support.team(1)).snapshot()
    saved = checkpoints.restore(tmp_path / "checkpoints", like)["state"]
    assert saved.step >= 1 and np.isfinite(saved.tally.loss) and not (tmp_path / "model").exists()


def test_a_signal_in_the_last_step_stops_the_run_and_a_finished_run_frees_its_pool(tmp_path, monkeypatch):
    problem, advance, close = (
        support.problem("per_class", "sampler.batch=1", "network.widths=2,"),
        Trainer.advance,
        Trainer.close,
    )
    closed = []
    monkeypatch.setattr(
        Trainer, "advance", lambda *arguments: (advance(*arguments), signal.raise_signal(signal.SIGTERM))
    )
    monkeypatch.setattr(Trainer, "close", lambda trainer: (close(trainer), closed.append(trainer.pool)))
    with pytest.raises(signals.Stopped):
        run_here(problem, 1, tmp_path)
    run_here(problem, 1, tmp_path)
    assert closed[0].resident.scans.image.is_deleted() and (tmp_path / "model").exists()


def test_a_run_folder_has_one_owner(tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(UserError, match="in use by another process"):
        run_here(support.problem(), 1, tmp_path)


def test_running_out_of_memory_names_a_setting(tmp_path):
    with pytest.raises(UserError, match="lower it"), runtime.memory_advice("lower it"):
        jnp.zeros(2**50, jnp.uint8).block_until_ready()


def test_two_hosts_train_as_two_devices_do(tiny_command, tiny_run, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = [*tiny_command, "--steps", 90, "--coordinator", address, "--processes", 2]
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
    assert_same(weights(tmp_path / "0"), weights(tiny_run))
