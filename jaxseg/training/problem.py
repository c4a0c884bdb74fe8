"""What is to be trained, and the sizes that follow from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from jaxseg.config import Config
from jaxseg.data.task import Shape, Subject, Task
from jaxseg.devices import runtime
from jaxseg.devices.parallel import Team
from jaxseg.inference import window
from jaxseg.planning import sizing
from jaxseg.sampling import Dense, Sampler
from jaxseg.training.pool import slot_bytes
from jaxseg.training.transfer import Origin

_POOL_SHARE = 0.4
_VALIDATION_SHARE = 0.2
_STEP_SHARE = 0.5


@dataclass(frozen=True)
class Problem:
    """All that decides a run's weights, but for its length."""

    config: Config
    task: Task
    train: Sequence[Subject]
    val: Sequence[Subject] = ()
    seed: int = 0
    origin: Origin | None = None
    """The model to fine-tune."""
    patients: Mapping[str, str] = field(default_factory=dict)
    """By case id."""

    @property
    def classes(self) -> int:
        return len(self.task.coding.classes)

    @property
    def stripped(self) -> bool:
        """Whether the scans hold the brain alone. It fills about half of its box; a head and its air fill all."""
        return bool(np.median([sum(subject.class_counts) / subject.brain.size for subject in self.train]) < 0.8)

    def window(self, subjects: Sequence[Subject]) -> Shape:
        shapes = [subject.brain.shape for subject in subjects]
        if self.config.window_overlap is not None:
            shapes.append(self.config.sampler.patch)
        return self.config.sampler.window(window.fit(shapes, self.config.network.multiple))

    def sizes(self, team: Team) -> tuple[Shape, int]:
        """The patch and the batch that suit the scans and the devices."""
        brains, memory = [subject.brain.shape for subject in self.train], runtime.memory_bytes(team.local.devices)
        if isinstance(self.config.sampler, Dense):
            brains = [self.window(self.train)] * len(brains)
        return sizing.fit(self.config, brains, len(self.task.channels), len(team), _STEP_SHARE * memory)

    def slots(self, team: Team) -> tuple[int, int]:
        """How many training and validation subjects to hold on the devices at once."""
        config = self.config
        available = runtime.memory_bytes(team.local.devices) * len(team)
        budget = config.pool_gb * 1e9 if config.pool_gb else _POOL_SHARE * available

        def fit(subjects: Sequence[Subject], sampler: Sampler, share: float) -> int:
            row = len(team) * slot_bytes(sampler, self.window(subjects), len(self.task.channels), self.classes)
            return min(max(int(share * budget // row), 1) * len(team), len(subjects))

        # A fixed share, so that the validation cases cannot change which training cases are resident.
        train = fit(self.train, config.sampler, 1 - _VALIDATION_SHARE)
        return train, fit(self.val, config.sampler.for_validation(), _VALIDATION_SHARE) if self.val else 0
