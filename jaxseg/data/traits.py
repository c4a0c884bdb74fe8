"""What kind of scan this is, and what kinds a model was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Traits:
    """Of one scan, measured as it is prepared."""


@dataclass(frozen=True)
class Profile:
    """The traits of a model's training scans."""

    @classmethod
    def of(cls, training: Sequence[Traits]) -> "Profile":
        return cls()

    def summary(self) -> str:
        return ""

    def objection(self, traits: Traits) -> str | None:
        """Why a scan is plainly of another kind, so that its segmentation would be wrong."""
        return None

    def doubts(self, traits: Traits) -> list[str]:
        """How a scan differs from the training scans, where the result may still be right."""
        return []
