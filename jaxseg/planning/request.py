"""What a user asks of a run."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxseg import config as configs
from jaxseg.config import MACHINE, Config, fingerprints
from jaxseg.config.overrides import override
from jaxseg.data import records
from jaxseg.errors import require
from jaxseg.inference.model import Model, Stage
from jaxseg.planning.plan import Asked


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

    @classmethod
    def of(cls, options: dict[str, Any]) -> "Request":
        """From a command's options, which may lack some of these and have others."""
        return cls(
            **{name: options[name] for name in cls.__annotations__ if name in options}, settings=tuple(options["set"])
        )

    @cached_property
    def batch(self) -> int:
        """Known before any model is opened, since the devices are chosen by it."""
        config = self.loaded
        for setting in self.settings:
            config = override(config, setting) if setting.lstrip().startswith("sampler") else config
        return config.sampler.batch

    @cached_property
    def loaded(self) -> Config:
        return self.config if isinstance(self.config, Config) else configs.load(self.config)

    def configured(self, origin: Model | None = None) -> Config:
        """With the settings, and with the network of the model that is fine-tuned."""
        config = configs.adjust(_with_network(self.loaded, origin.stages) if origin else self.loaded, self.settings)
        require(
            not origin or config.network == origin.stages[-1].network,
            f"fine-tuning keeps the network of {self.start_from}, so its settings cannot be changed",
        )
        return config

    def asked(self, origin: Model | None) -> Asked:
        config, path = self.configured(origin), None if isinstance(self.config, Config) else configs.find(self.config)
        name = path.stem if path else f"custom-{zlib.crc32(json.dumps(_described(self.loaded)).encode()):08x}"
        return Asked(
            f"{name}-tuned" if origin else name,
            _described(config),
            tuple(setting.partition("=")[0].strip() for setting in self.settings),
            fingerprints.of_parts(config),
            fingerprints.of_file(path) if path and path.parent != configs.SHIPPED else None,
            fingerprints.of_release(configs.SHIPPED),
            self.seed,
            self.steps,
            self.minutes,
            origin.digest if origin else None,
        )

    def changes(self, stored: Asked, origin: Model | None) -> list[str]:
        """In what this asks for another run than `stored` did."""
        now, keys = self.asked(origin), ["seed", "steps", "minutes", "origin"]
        values = records.differences(stored.config, now.config)
        if stored.config_code is not None:
            keys.append("config_code")
        if not (given := isinstance(self.config, Config)):
            keys.append("name")
        if now.release != stored.release:
            # The shipped configs and defaults may have changed since, so compare only what the user wrote.
            written = (*stored.settings, *now.settings)
            if given:
                defaults = records.flatten(_described(Config()))
                written += tuple(
                    key for key, value in records.flatten(now.config).items() if value != defaults.get(key)
                )
            else:
                keys.append("config_file")
            values = [key for key in values if key.removesuffix(".type") in written or key in written]
        return [
            *(f"config.{key}" for key in values),
            *(key for key in keys if getattr(now, key) != getattr(stored, key)),
        ]


def _described(config: Config) -> dict[str, Any]:
    return {name: value for name, value in records.describe(config).items() if name not in MACHINE}


def _with_network(config: Config, stages: Sequence[Stage]) -> Config:
    """`config` with the last stage's network, a patch that it takes, and its sliding window if `config` has none."""
    *earlier, stage = stages
    if config.window_overlap is None and stage.sliding:
        config = replace(config, window_overlap=stage.sliding.overlap)
    if config.locator and earlier:
        config = replace(config, locator=replace(config.locator, config=_with_network(config.locator.config, earlier)))
    x, y, z = (-(-side // stage.network.multiple) * stage.network.multiple for side in config.sampler.patch)
    return replace(config, network=stage.network, sampler=replace(config.sampler, patch=(x, y, z)))
