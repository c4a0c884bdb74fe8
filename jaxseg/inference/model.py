"""A trained model: a list of networks, and all that is needed to use them."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxseg.cleanup import Rule
from jaxseg.data.identity import Roster
from jaxseg.data.task import Coding, Shape, Task
from jaxseg.data.traits import Profile
from jaxseg.inference.volume import Sliding
from jaxseg.models import Network
from jaxseg.models.heads import Head, Outputs


@dataclass(frozen=True)
class Crop:
    """How a stage's detections become the box within which the next one answers."""

    min_voxels: int
    margin: int


@dataclass(frozen=True)
class Stage:
    network: Network
    variables: Any
    coding: Coding
    precision: str = "auto"
    outputs: Outputs = "classes"
    sliding: Sliding | None = None
    crop: Crop | None = None
    """Every stage but the last has one."""
    least_window: Shape | None = None
    """Scans are centred in this, grown where they do not fit. Without it, the window follows each scan's own size."""
    probe: tuple[float, ...] = ()
    """What a user's own network answered to a fixed image when it was stored."""

    @property
    def head(self) -> Head:
        return Head.of(self.outputs, self.coding)


@dataclass(frozen=True)
class Model:
    task: Task
    stages: tuple[Stage, ...]
    """One, or a cascade in the order in which it runs."""
    cleanup: Rule | None = None
    spare_channels: int = 0
    """How many channels a scan may lack, as the model was trained to do without them."""
    sided: bool = False
    """Whether its labels tell left from right, so that it cannot be asked about a mirrored scan."""
    profile: Profile | None = None
    """What its training scans were like. Models stored before format 3 do not know."""
    roster: Roster | None = None
    """Whom it, or a model that it started from, was trained on, if that is known."""

    @property
    def classes(self) -> int:
        return len(self.task.coding.classes)

    @cached_property
    def digest(self) -> str:
        """Of the weights."""
        leaves = jax.tree.leaves(self.stages[-1].variables)
        return hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in leaves)).hexdigest()
