"""What a user asks of a run."""

from dataclasses import dataclass
from pathlib import Path

from jaxseg.config import Config
from jaxseg.errors import require


@dataclass(frozen=True)
class Request:
    """The options of `jaxseg train`. With neither steps nor minutes, a run lasts the config's epochs."""

    config: str | Path | Config
    data: Path
    val: Path | None = None
    labels: str | None = None
    fold: str | None = None
    folds: int | None = None
    splits: Path | None = None
    steps: int | None = None
    minutes: float | None = None
    seed: int = 0
    start_from: Path | None = None
    settings: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        lengths = [value for value in (self.steps, self.minutes) if value is not None]
        require(len(lengths) < 2 and all(0 < value < 2**30 for value in lengths), "give steps or minutes, above 0")
        require(0 <= self.seed < 2**32, "the seed must be at least 0 and below 2³²")
        require(self.fold or not self.folds, "--folds needs --fold, to say which one to hold out")
        require(
            not (self.val and (self.fold or self.splits)),
            "--val names the validation cases, so drop --fold and --splits",
        )
