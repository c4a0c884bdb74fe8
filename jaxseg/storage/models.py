"""The folder that stores a model: `model.json` and `weights.npz`, with no pickle and no code."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.errors import FlaxError
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxseg.data import records
from jaxseg.data.files import atomic
from jaxseg.errors import UserError, require
from jaxseg.inference import window
from jaxseg.inference.model import Model, Stage
from jaxseg.models import Mode
from jaxseg.ops import FORMS
from jaxseg.storage import migrations
from jaxseg.storage.run_folder import RunFolder


def save(model: Model, folder: Path, *, probed: bool = True) -> None:
    """Probing a user's own network compiles it, which a model that is soon replaced does not repay."""
    weights: dict[str, Any] = {}
    for stage in model.stages:
        weights = dict(stage.variables) | ({"locator": weights} if weights else {})
    with atomic(folder / "weights.npz") as path:
        np.savez(path, **flatten_dict(jax.device_get(weights), sep="/"))
    stages = (replace(stage, variables=None, probe=_probe(stage, model) if probed else ()) for stage in model.stages)
    bare = replace(model, stages=tuple(stages))
    with atomic(folder / "model.json") as path:
        path.write_text(json.dumps({"format": migrations.FORMAT} | records.describe(bare), indent=1), encoding="utf-8")


def load(path: Path, configs: Sequence[Any] = (), *, verified: bool = True) -> Model:
    """Open a run folder or its `model` folder. A user's own network is looked for in `configs`."""
    folder = _find(path)
    known = list(records.parts(list(configs)))
    with migrations.reading(folder / "model.json") as file:
        model = records.restore(Model, migrations.model(json.loads(file.read_bytes())), known)
    mend = "; its run's train command makes it again, from the last checkpoint"
    with migrations.reading(folder / "weights.npz", mend) as file, np.load(file, allow_pickle=False) as stored:
        weights, stages = unflatten_dict(dict(stored), sep="/"), []
        for stage in reversed(model.stages):
            earlier = weights.pop("locator", None)
            stages.append(replace(stage, variables=weights))
            weights = earlier
    run = RunFolder(folder.resolve().parent)
    if model.roster is None and folder.resolve() == run.model:
        with suppress(UserError), run.reading_plan():  # The model works without it.
            model = replace(model, roster=migrations.roster(run.plan() or {}))
    model = replace(model, stages=tuple(reversed(stages)))
    return verify(model, path) if verified else model


def _find(path: Path) -> Path:
    run = RunFolder(path)
    folder = next((each for each in (run.model, path, run.interim) if (each / "model.json").is_file()), None)
    if not folder:
        begun = "its run has stored none yet, but does after its first epoch and at each checkpoint"
        why = begun if (path / "config.json").is_file() else "is it the folder of a run, or of a study?"
        raise UserError(f"{path}: no model.json here; {why}")
    if folder == run.interim:
        logging.getLogger("jaxseg").warning(
            f"{path} has not finished training, so this is the model that it stored last"
        )
    elif folder == run.model and run.interim.exists():
        logging.getLogger("jaxseg").warning(
            f"{path} is being trained longer, and this is its model from before; the one so far is {run.interim}"
        )
    return folder


def verify(model: Model, path: Path) -> Model:
    """A folder holds no code, so only answers show that a user's network is still the same. This starts the devices."""
    for stage in model.stages:
        answers = _probe(stage, model)
        # Before format 3 no answers were kept, but the weights must still fit.
        same = np.allclose(answers, stage.probe or answers, rtol=1e-3, atol=1e-3)
        require(
            same, f"{path}: {type(stage.network).__name__} is not the network that was trained; its code has changed"
        )
    return model


def _probe(stage: Stage, model: Model) -> tuple[float, ...]:
    """Some of the logits that a user's own network gives for a fixed image; nothing for a shipped one."""
    if records.USER not in json.dumps(records.describe(stage.network)):
        return ()
    shape = (1, *window.rounded_up((16, 16, 16), stage.network.multiples), len(model.task.channels))
    image = np.float32(2 * np.sin(np.arange(np.prod(shape)) ** 2.0)).reshape(shape)
    apply = jax.jit(
        lambda variables: stage.network.apply(variables, image, stage.head.width, Mode(FORMS["plain"], np.float32))
    )
    try:
        with jax.default_matmul_precision("highest"):
            logits = np.ravel(apply(stage.variables))
    except (FlaxError, TypeError, ValueError):
        return (np.nan,)
    return tuple(logits[np.linspace(0, len(logits) - 1, 32, dtype=int)].tolist())
