"""Starting from a trained model's weights, with the same or other channels and labels."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxseg.config import Config
from jaxseg.data.task import Task
from jaxseg.errors import require
from jaxseg.inference.model import Model
from jaxseg.models.heads import Head
from jaxseg.models.layers import variable_shapes
from jaxseg.storage import migrations, models


@dataclass(frozen=True)
class Origin:
    model: Model
    patients: tuple[str, ...] = ()
    """Those that it, or a model that it started from, was trained on. A model folder alone does not tell."""

    @classmethod
    def load(cls, path: Path, config: Config) -> "Origin":
        model = models.load(path, (config,))
        if not (path / "config.json").is_file():
            return cls(model)
        run = migrations.read(path)
        earlier = run["origin"]["patients"] if run["origin"] else []
        return cls(
            model, tuple(sorted({*earlier, *(run["patients"].get(case, case) for case in run["split"]["train"])}))
        )

    @property
    def locator(self) -> "Origin | None":
        return (
            replace(self, model=replace(self.model, stages=self.model.stages[:-1])) if self.model.stages[1:] else None
        )

    def lend_network(self, config: Config) -> Config:
        """`config` with this model's network, a patch that it takes, and its sliding window if `config` has none."""
        if config.window_overlap is None and self.model.stages[-1].sliding:
            config = replace(config, window_overlap=self.model.stages[-1].sliding.overlap)
        locator = config.locator
        if locator and self.locator:
            locator = replace(locator, config=self.locator.lend_network(locator.config))
        network = self.model.stages[-1].network
        x, y, z = (-(-side // network.multiple) * network.multiple for side in config.sampler.patch)
        return replace(config, network=network, sampler=replace(config.sampler, patch=(x, y, z)), locator=locator)

    def identity(self) -> dict[str, Any]:
        weights = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(self.model.stages[-1].variables))
        return {"weights": hashlib.sha256(weights).hexdigest(), "patients": self.patients}

    def keeps_outputs(self, task: Task, head: Head) -> bool:
        return (self.model.stages[-1].head, self.model.task.coding.classes) == (head, task.coding.classes)

    def weights_for(self, fresh: Any, task: Task, head: Head) -> Any:
        """The model's variables in place of `fresh` ones, but for the output layers if the labels differ.

        Channels are matched by name, and one that the model never saw keeps its fresh weights.
        """
        model, new = self.model, flatten_dict(fresh)
        old, channels, outputs = (
            flatten_dict(model.stages[-1].variables),
            model.task.channels,
            model.stages[-1].head.width,
        )
        reading = self._changed_by(len(channels) + 1, outputs) if channels != task.channels else ()
        answering = () if self.keeps_outputs(task, head) else self._changed_by(len(channels), outputs + 1)
        for name, value in new.items():
            if name in reading:
                new[name] = _by_channel(old[name], channels, value, task.channels)
            elif name not in answering:
                new[name] = old[name]
        return unflatten_dict(new)

    def _changed_by(self, channels: int, outputs: int) -> set[tuple[str, ...]]:
        """The variables whose shapes would differ with that many channels and outputs."""
        old, shapes = (
            flatten_dict(self.model.stages[-1].variables),
            variable_shapes(self.model.stages[-1].network, channels, outputs),
        )
        return {name for name, leaf in flatten_dict(shapes).items() if leaf.shape != old[name].shape}


def _by_channel(old: np.ndarray, known: tuple[str, ...], fresh: np.ndarray, wanted: tuple[str, ...]) -> np.ndarray:
    require(
        old.ndim > 1 and old.size * len(wanted) == fresh.size * len(known),
        f"this network cannot start from a model with other channels: {', '.join(known)}",
    )
    source, target = old.reshape(-1, len(known), old.shape[-1]), np.array(fresh).reshape(-1, len(wanted), old.shape[-1])
    for name in set(known) & set(wanted):
        target[:, wanted.index(name)] = source[:, known.index(name)]
    return target.reshape(fresh.shape)
