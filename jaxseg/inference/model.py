"""A trained model, and the folder that stores it: `model.json` and `weights.npz`, with no pickle and no code."""

import json
import zipfile
from dataclasses import dataclass, replace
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
from jaxseg.settings import describe, differences

FORMAT = 1
_SHIPPED = (models.VNet(), models.DeepMedic(), models.HighResNet())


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
    own = [stage.network for stage in stages]
    try:
        description = json.loads((folder / "model.json").read_bytes())
        require(description["format"] == FORMAT, f"it has format {description['format']}; this jaxseg reads {FORMAT}")
        with np.load(folder / "weights.npz", allow_pickle=False) as weights:
            return _pack(description, unflatten_dict(dict(weights), sep="/"), own)
    except UserError as error:
        raise UserError(f"{folder}: {error}") from error
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"{folder}: model.json or weights.npz is damaged ({type(error).__name__}: {error})") from error


def _pack(description: dict[str, Any], weights: dict[str, Any], own: list[models.Network]) -> Model:
    locator = None
    if inner := description.get("locator"):
        locator = BoxFinder(_pack(inner, weights.pop("locator"), own), inner["min_voxels"], inner["margin"])
    network, task = _network(description["network"], own), Task.from_json(description["task"])
    return Model(network, weights, task, _frozen(description["window"]), description["precision"], locator)


def _network(stored: dict[str, Any], own: list[models.Network]) -> models.Network:
    """Start from a config's network, which has the fields that JSON cannot hold, and apply what `--set` changed."""
    known = [network for network in (*own, *_SHIPPED) if describe(network)["type"] == stored["type"]]
    require(
        known, f"{stored['type'].removeprefix('user:')} is not a shipped network; give the --config that defines it"
    )
    base = min(known, key=lambda network: len(differences(describe(network), stored)))
    return replace(base, **{name: _frozen(value) for name, value in stored.items() if value != describe(base)[name]})


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
