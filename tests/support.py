"""Small problems, and the commands as a user runs them."""

import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np

from jaxseg import config
from jaxseg.data import phantoms
from jaxseg.devices.parallel import Team
from jaxseg.planning.request import Request
from jaxseg.training import run
from jaxseg.training.trainer import Trainer

ROOT = Path(__file__).parents[1]
TINY = ["network.widths=4,8", "sampler.patch=16", "sampler.batch=4", "sampler.steps_per_epoch=3"]
LIGHT = ("per_class", "sampler.batch=1", "network.widths=4,")
"""The config and settings of the run that is quickest to compile."""
SHAPE = (28, 30, 26)


def team(devices):
    return Team(tuple(jax.devices()[:devices]))


def tiny(name="basass", *assignments):
    return config.load(name, [*TINY, *assignments])


def subjects(count=3):
    return [phantoms.subject(seed, SHAPE) for seed in range(count)]


def trainer(config, devices=1, slots=None, train=None):
    trainer = Trainer(config, phantoms.TASK, train or subjects(), team(devices), slots=slots)
    trainer.begin_epoch()
    return trainer


def train_here(data, out, name="basass", *assignments, started=None, longer=False, **options):
    """A run in this process."""
    request = Request(name, data, settings=(*TINY, *assignments), **options)
    return run.train(request, out, time.monotonic() if started is None else started, longer=longer)


def start(*arguments, cwd=None, env=None, file_limit=None):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "PYTHONPATH": str(ROOT)} | (env or {})
    command = [sys.executable, "-m", "jaxseg", *map(str, arguments)]
    if file_limit:
        command = ["sh", "-c", f'ulimit -f {file_limit // 512} && exec "$@"', "sh", *command]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=cwd, env=environment, text=True, **pipes)


def jaxseg(*arguments, status=0, **options):
    """Run a command to its end and return what it printed."""
    process = start(*arguments, **options)
    out, err = process.communicate(timeout=600)
    assert process.returncode == status, out + err
    assert "Traceback" not in err, err
    return out + err


def weights(folder):
    with np.load(Path(folder) / "model" / "weights.npz") as stored:
        return dict(stored)


def assert_same(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


def relative_error(got, want):
    got, want = (
        np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]).astype(float) for tree in (got, want)
    )
    return np.linalg.norm(got - want) / np.linalg.norm(want)
