"""A trained model, and the folder that stores it: `model.json` and `weights.npz`, with no pickle and no code."""

import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxseg import models
from jaxseg.config import Config
from jaxseg.data.task import Task
from jaxseg.errors import UserError, require
from jaxseg.files import atomic
from jaxseg.inference.window import Shape
from jaxseg.settings import describe

FORMAT = 1
_SHIPPED = {network.__name__: network for network in (models.VNet, models.DeepMedic, models.HighResNet)}


@dataclass(frozen=True)
class BoxFinder:
    """A cascade's first stage."""

    model: "Model"
    min_voxels: int
    margin: int


@dataclass(frozen=True)
class Model:
    network: models.Network
    variables: Any
    task: Task
    window: Shape
    """Scans are centred in this, grown where they do not fit."""
    precision: str = "bfloat16"
    locator: BoxFinder | None = None

    @property
    def classes(self) -> int:
        return len(self.task.coding.classes)


def save(model: Model, folder: Path) -> None:
    description, weights = _unpack(model)
    with atomic(folder / "weights.npz") as path:
        np.savez(path, **flatten_dict(jax.device_get(weights), sep="/"))
    with atomic(folder / "model.json") as path:
        path.write_text(json.dumps({"format": FORMAT} | description, indent=1), encoding="utf-8")


def _unpack(model: Model) -> tuple[dict[str, Any], dict[str, Any]]:
    description = {
        "network": describe(model.network),
        "task": model.task.to_json(),
        "window": model.window,
        "precision": model.precision,
    }
    weights = dict(model.variables)
    if model.locator:
        inner, weights["locator"] = _unpack(model.locator.model)
        description["locator"] = inner | {"min_voxels": model.locator.min_voxels, "margin": model.locator.margin}
    return description, weights


def load(path: Path, configs: tuple[Config, ...] = ()) -> Model:
    """Open a run folder or its `model` folder. A user's own network is looked for in `configs`."""
    folder = path / "model" if (path / "model").is_dir() else path
    require((folder / "model.json").is_file(), f"{path}: no model.json here; is it the folder of a finished run?")
    stages = [stage for config in configs for stage in (config, config.locator and config.locator.config) if stage]
    kinds = _SHIPPED | {describe(stage.network)["type"]: type(stage.network) for stage in stages}
    try:
        description = json.loads((folder / "model.json").read_bytes())
        require(description["format"] == FORMAT, f"it has format {description['format']}; this jaxseg reads {FORMAT}")
        with np.load(folder / "weights.npz", allow_pickle=False) as weights:
            return _pack(description, unflatten_dict(dict(weights), sep="/"), kinds)
    except UserError as error:
        raise UserError(f"{folder}: {error}") from error
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"{folder}: model.json or weights.npz is damaged ({type(error).__name__}: {error})") from error


def _pack(description: dict[str, Any], weights: dict[str, Any], kinds: dict[str, Any]) -> Model:
    locator = None
    if inner := description.get("locator"):
        locator = BoxFinder(_pack(inner, weights.pop("locator"), kinds), inner["min_voxels"], inner["margin"])
    settings = {name: _frozen(value) for name, value in description["network"].items()}
    kind = settings.pop("type")
    require(kind in kinds, f"{kind.removeprefix('user:')} is not a shipped network; give the --config that defines it")
    task = Task.from_json(description["task"])
    return Model(
        kinds[kind](**settings), weights, task, _frozen(description["window"]), description["precision"], locator
    )


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
