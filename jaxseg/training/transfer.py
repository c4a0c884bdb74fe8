"""Starting from a trained model's weights, with the same or other channels and labels."""

from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxseg.data.task import Task
from jaxseg.devices.parallel import say
from jaxseg.errors import require
from jaxseg.inference.model import Model, Stage
from jaxseg.models.heads import Head
from jaxseg.models.layers import variable_shapes


def weights_for(origin: Model, fresh: Any, task: Task, head: Head) -> Any:
    """The last stage's variables in place of `fresh` ones, but for the output layers if the labels differ.

    Channels are matched by name, and one that the model never saw keeps its fresh weights.
    """
    stage, channels = origin.stages[-1], origin.task.channels
    old, new, answering = flatten_dict(stage.variables), flatten_dict(fresh), set()
    reading = _changed_by(stage, len(channels) + 1, stage.head.width) if channels != task.channels else ()
    if (stage.head, stage.coding.classes) != (head, task.coding.classes):
        say("The output layers start afresh, as the labels or the `outputs` setting differ from the model's.")
        answering = _changed_by(stage, len(channels), stage.head.width + 1)
    for name, value in new.items():
        if name in reading:
            new[name] = _by_channel(old[name], channels, value, task.channels)
        elif name not in answering:
            new[name] = old[name]
    return unflatten_dict(new)


def _changed_by(stage: Stage, channels: int, outputs: int) -> set[tuple[str, ...]]:
    """The variables whose shapes would differ with that many channels and outputs."""
    old, shapes = flatten_dict(stage.variables), variable_shapes(stage.network, channels, outputs)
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
