"""Everything that is decided about a run, decided once. What belongs to the machine is not part of it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from jaxseg.cleanup import Rule
from jaxseg.config import Config
from jaxseg.data import codings, merged
from jaxseg.data.identity import Roster
from jaxseg.data.task import Subject, Task
from jaxseg.data.traits import Profile
from jaxseg.inference.model import Crop

Subjects = Mapping[str, Subject]
"""By case."""


@dataclass(frozen=True)
class Asked:
    """What a command must repeat in order to resume the run."""

    name: str
    config: dict[str, Any]
    """Described as it was asked for, before the data had a say."""
    settings: tuple[str, ...]
    """The keys that `--set` gave."""
    config_code: dict[str, str] | None
    """A digest of each function and class of the user's own. Earlier formats have none."""
    config_file: str | None
    """A digest of the user's config file."""
    release: str | None
    """A digest of jaxseg itself, with its configs."""
    seed: int
    steps: int | None
    minutes: float | None
    origin: str | None
    """The digest of the model that is fine-tuned."""


@dataclass(frozen=True)
class Fitted:
    """What must come from the training cases alone, and so differs between folds."""

    cleanup: Rule | None
    sided_axes: tuple[int, ...]
    profile: Profile
    roster: Roster


@dataclass(frozen=True)
class Plan:
    asked: Asked
    config: Config
    task: Task
    patients: dict[str, str]
    """By case."""
    dataset: str
    """A digest of all the cases, which is the same for every fold."""
    folds: tuple[tuple[str, ...], ...]
    """The cases that each fold holds out."""
    split: dict[str, tuple[str, ...]]
    """This run's "train" and "val" cases."""
    data: str
    """A digest of those, as they are prepared."""
    fitted: Fitted | None
    """A run of an earlier format has none until it is resumed."""
    reasons: tuple[str, ...] = ()
    """Why the plan departs from what was asked."""
    crop: Crop | None = None
    """Of a cascade's first stage: how it hands over to the second."""

    @property
    def stages(self) -> list["Plan"]:
        """A plan for each network, in the order of training. This one is the last."""
        if not (locator := self.config.locator):
            return [self]
        asked, share = self.asked, locator.length
        steps = asked.steps and max(round(asked.steps * share), 1)
        minutes = asked.minutes and asked.minutes * share / (1 + share)
        first = replace(
            self,
            asked=replace(asked, name=f"{asked.name} locator", steps=steps, minutes=minutes),
            config=self.config.first_stage(),
            task=merged.lesion_task(self.task),
            fitted=self.fitted and replace(self.fitted, cleanup=None),
            crop=Crop(locator.min_voxels, locator.margin),
        )
        return [first, self]

    def cases(self, side: str, subjects: Subjects) -> list[Subject]:
        """Those of a side of the split, with the labels that this stage learns."""
        chosen = [subjects[case] for case in self.split[side]]
        return [merged.lesion_subject(subject) for subject in chosen] if self.crop else chosen

    def summary(self) -> str:
        task, sampler, fitted = self.task, self.config.sampler, self.fitted
        spacing = " x ".join(f"{mm:g}" for mm in task.spacing)
        lines = {
            "Cases": f"{len(self.split['train'])} to train on, {len(self.split['val'])} held out",
            "Channels": f"{', '.join(task.channels)} at {spacing} mm, on the grid of {task.grid_channel}",
            "Labels": codings.describe(task.coding),
            "Intensities": task.preprocessing.summary(task.channels),
            "Scans": fitted and fitted.profile.summary(),
            "Network": " then ".join(type(stage.config.network).__name__ for stage in self.stages),
            "Batch": f"{sampler.batch} of {' x '.join(map(str, sampler.patch))} from {type(sampler).__name__}",
            "Clean-up": fitted.cleanup.summary() if fitted and fitted.cleanup else "none",
        }
        return "\n".join([*(f"{heading}: {text}" for heading, text in lines.items()), *self.reasons])
