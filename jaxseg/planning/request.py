"""What a user asks of a run."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxseg import config as configs
from jaxseg.config import MACHINE, Config, fingerprints, loading
from jaxseg.data import records
from jaxseg.errors import require
from jaxseg.inference import window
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

    def own_settings(self, origin: Model | None) -> set[str]:
        """The keys that a recipe must leave alone: those that were set, or differ from the shipped config's."""
        config = self.configured(origin)
        shipped = records.describe(configs.load(configs.SHIPPED / f"{config.recipe}.py"))
        keys = {*self._set_keys, *records.differences(shipped, records.describe(self.loaded))}
        return keys | {f"network.{name}" for name in records.field_names(config.network) if origin}

    @property
    def _set_keys(self) -> tuple[str, ...]:
        return tuple(setting.partition("=")[0].strip() for setting in self.settings)

    def asked(self, origin: Model | None) -> Asked:
        config, path = self.configured(origin), None if isinstance(self.config, Config) else configs.find(self.config)
        name = path.stem if path else f"custom-{fingerprints.digest(json.dumps(_described(self.loaded)))}"
        return Asked(
            f"{name}-tuned" if origin else name,
            _described(config),
            self._set_keys,
            fingerprints.of_parts(config),
            fingerprints.of_file(path) if path and path.parent != configs.SHIPPED else None,
            loading.release(),
            self.seed,
            self.steps,
            self.minutes,
            origin.digest if origin else None,
        )

    def changes(self, stored: Asked, origin: Model | None) -> list[str]:
        """In what this asks for another run than `stored` did."""
        now, is_file = self.asked(origin), not isinstance(self.config, Config)
        options = ["seed", "steps", "minutes", "origin", *(["name"] if is_file else [])]
        settings = records.differences(stored.config, now.config)
        if now.release != stored.release:
            # The shipped configs and defaults may have changed since, so compare only what the user wrote.
            written = {*stored.settings, *now.settings}
            if is_file:
                options.append("config_file")
            else:
                written.update(records.differences(_described(Config()), now.config))
            settings = [key for key in settings if written & {key, key.removesuffix(".type")}]
        code = [] if stored.config_code is None else records.differences(stored.config_code, now.config_code)
        return [
            *(f"config.{key}" for key in settings),
            *(f"the code of {name}" for name in code),
            *(key for key in options if getattr(now, key) != getattr(stored, key)),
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
    patch = window.rounded_up(config.sampler.patch, stage.network.multiples)
    return replace(config, network=stage.network, sampler=replace(config.sampler, patch=patch))
