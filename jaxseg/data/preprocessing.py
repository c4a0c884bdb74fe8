"""How a model's scans are turned into its input. It is stored with the model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Preprocessing:
    pass


BEFORE_FORMAT_3 = Preprocessing()
