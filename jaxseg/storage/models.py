"""The folder that stores a model: `model.json` and `weights.npz`, with no pickle and no code."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxseg.data import records
from jaxseg.data.files import atomic
from jaxseg.errors import require
from jaxseg.inference.model import Model
from jaxseg.storage import migrations


def save(model: Model, folder: Path) -> None:
    weights: dict[str, Any] = {}
    for stage in model.stages:
        weights = dict(stage.variables) | ({"locator": weights} if weights else {})
    with atomic(folder / "weights.npz") as path:
        np.savez(path, **flatten_dict(jax.device_get(weights), sep="/"))
    bare = replace(model, stages=tuple(replace(stage, variables=None) for stage in model.stages))
    with atomic(folder / "model.json") as path:
        path.write_text(json.dumps({"format": migrations.FORMAT} | records.describe(bare), indent=1), encoding="utf-8")


def load(path: Path, configs: Sequence[Any] = ()) -> Model:
    """Open a run folder or its `model` folder. A user's own network is looked for in `configs`."""
    folder = path / "model" if (path / "model").is_dir() else path
    require((folder / "model.json").is_file(), f"{path}: no model.json here; is it the folder of a finished run?")
    known = [part for config in configs for part in records.parts(config)]
    with migrations.reading(folder / "model.json") as file:
        model = records.restore(Model, migrations.model(json.loads(file.read_bytes())), known)
    with migrations.reading(folder / "weights.npz") as file, np.load(file, allow_pickle=False) as stored:
        weights, stages = unflatten_dict(dict(stored), sep="/"), []
        for stage in reversed(model.stages):
            earlier = weights.pop("locator", None)
            stages.append(replace(stage, variables=weights))
            weights = earlier
    return replace(model, stages=tuple(reversed(stages)))
