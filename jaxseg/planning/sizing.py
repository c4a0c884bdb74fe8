"""Lowering the patch and the batch to what the scans call for and the devices hold."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np

from jaxseg.config import Config
from jaxseg.data.task import Shape, Task
from jaxseg.devices import runtime
from jaxseg.devices.parallel import Team, on_leader
from jaxseg.inference import window
from jaxseg.models import Act, Conv, Network
from jaxseg.models.layers import variable_shapes
from jaxseg.ops import choose_dtype
from jaxseg.sampling import Dense

_DATA_SHARE = 0.05
"""The most of the training voxels that a batch grows to cover, as in nnU-Net."""
STEP_SHARE = 0.5
"""Of a device's memory."""
_COPIES, _GPU_COPIES, _REMATERIALISED_COPIES = 5, 2.2, 1.6
"""A step's workspace over its convolutions' outputs. A GPU's are the compiler's figures; the rest leaves cuDNN room."""
_FLOAT_COPIES = 2
"""Of the image and the logits, in float32, for the augmentation and the loss."""
_STATE_COPIES = 8
"""Of the weights, in float32: moments, the average, gradients and the update's temporaries."""


class Anatomy(NamedTuple):
    weights: int
    features: float
    """The image's channels and the convolutions' outputs, for each voxel of the input."""
    ends: int
    """The image's channels and the classes."""
    normalises_each: bool
    """Whether statistics are taken over each input, so that its size matters."""


def anatomy(network: Network, task: Task) -> Anatomy:
    channels, classes, measuring = len(task.channels), len(task.coding.classes), []

    def capture(layer: nn.Module, _: str) -> bool:
        measuring.append(
            isinstance(layer, nn.InstanceNorm | nn.GroupNorm) or (isinstance(layer, Act) and layer.norm == "instance")
        )
        return isinstance(layer, Conv)

    shapes = variable_shapes(network, channels, classes, capture_intermediates=capture, mutable=True)
    weights, features = (
        sum(leaf.size for leaf in jax.tree.leaves(shapes.get(kind))) for kind in ("params", "intermediates")
    )
    return Anatomy(weights, features / math.prod(network.multiples) + channels, channels + classes, any(measuring))


def step_bytes(config: Config, network: Anatomy) -> tuple[float, float]:
    """An estimate of a device's memory for a step: what is fixed, and what each voxel of its patches adds."""
    platform = jax.devices()[0].platform
    copies = _COPIES if platform != "gpu" else _REMATERIALISED_COPIES if config.rematerialise else _GPU_COPIES
    features = network.features * choose_dtype(config.precision, platform).itemsize
    return _STATE_COPIES * 4 * network.weights, copies * features + _FLOAT_COPIES * 4 * network.ends


def step_voxels(config: Config, window: Shape, team: Team) -> int:
    """On each device, for scans in this window."""
    return -(-config.sampler.batch // len(team)) * math.prod(config.sampler.extent(window))


def within_memory(config: Config, task: Task, window: Shape, team: Team) -> Config:
    """With rematerialisation if that was left open, and a step would take more than its share of a card."""
    if config.rematerialise is not None or team.platform != "gpu":
        return config
    fixed, each_voxel = step_bytes(config, anatomy(config.network, task))
    memory = on_leader(lambda: runtime.memory_bytes(team.local.devices))
    return replace(config, rematerialise=fixed + each_voxel * step_voxels(config, window, team) > STEP_SHARE * memory)


def fit(
    config: Config, brains: Sequence[Sequence[int]], network: Anatomy, devices: int, memory: float
) -> tuple[Shape, int]:
    """The patch and batch, given the shapes of the brains and the `memory` that each device has for a step.

    The patch shrinks to the median brain, and then along its longest side until two fit, or one on each device.
    Rematerialisation is tried first. The batch takes what memory is left without it. Dense training keeps its window.
    """
    sampler, multiple = config.sampler, config.network.multiples
    fixed, each_voxel = step_bytes(config, network)
    _, leanest = step_bytes(replace(config, rematerialise=config.rematerialise is not False), network)
    voxels, most = (memory - fixed) / each_voxel, (memory - fixed) / leanest
    patch = np.minimum(sampler.patch, np.ceil(np.median(brains, 0) / multiple).astype(int) * multiple).tolist()
    least = -(-min(sampler.batch, 2) // devices)
    if whole := isinstance(sampler, Dense):
        brains = [sampler.window(window.fit(brains, multiple))] * len(brains)
        patch, least = list(brains[0]), 1
    while not whole and least * math.prod(patch) > most and max(cells := np.divide(patch, multiple)) > 2:
        longest = np.argmax(np.multiply(patch, cells > 2))
        patch[longest] -= multiple[longest]
    wanted = _DATA_SHARE * sum(map(math.prod, brains)) / devices
    x, y, z = patch
    return (x, y, z), min(devices * max(int(min(voxels, wanted) // math.prod(patch)), least), sampler.batch)
