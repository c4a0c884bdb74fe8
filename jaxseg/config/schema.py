"""Every setting, and its limits. The defaults are the thesis's."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from jaxseg import losses
from jaxseg.cleanup import Cleanup
from jaxseg.data.task import Spacing
from jaxseg.errors import require
from jaxseg.models import Network, VNet
from jaxseg.models.heads import Outputs
from jaxseg.optimizers import Adam, Optimizer
from jaxseg.sampling import Augmentation, BaseASS, Sampler

MACHINE = ("form", "rematerialise", "pool_gb", "checkpoint_seconds")
"""Settings of how the machine is used. They are no part of a run's plan, and may change when it is resumed."""
_MOST_CHANNELS, _MOST_LAYERS, _MOST_PATCHES, _MOST_VOXELS = 4096, 64, 4096, 2**31


@dataclass(frozen=True)
class Config:
    network: Network = field(default_factory=VNet)
    sampler: Sampler = field(default_factory=BaseASS)
    loss: losses.Loss = losses.cross_entropy
    optimizer: Optimizer = field(default_factory=Adam)
    l1: float = 1e-5
    l2: float = 5e-3
    epochs: int = 50
    mirror: bool = False
    """Add axis 0 to the augmentation's flips, or have that flip alone if there is no augmentation."""
    locator: "Locator | None" = None
    """A first network that finds the lesion's box, making this the second of a cascade."""
    train_fraction: float = 0.6
    validation_patches: int = 400
    norm_momentum: float = 0.99
    precision: Literal["bfloat16", "float16", "float32", "auto"] = "auto"
    form: Literal["auto", "plain", "direct", "folded", "fused", "sliced"] = "auto"
    pool_gb: float | None = None
    """Memory for resident scans over all devices; by default 40% of what they have, and up to 70% of a card."""
    checkpoint_seconds: float = 120.0
    published: tuple[float, float, float] | None = None
    """The publication's mean Dice for WT, TC and ET, shown beside results."""
    augmentation: Augmentation | None = None
    outputs: Outputs = "classes"
    """A softmax over the classes, or a sigmoid for each scored region."""
    averaging: float | None = None
    """The model is a running average of the weights over about this last share of the steps."""
    window_overlap: float | None = None
    """Predict in patch-sized windows that overlap by this share, with Gaussian blending, instead of in one pass."""
    cleanup: Cleanup | None = None
    fit_sizes: bool = False
    """Take the sampler's patch and batch as upper limits, and lower them to suit the scans and the devices."""
    rematerialise: bool | None = None
    """Compute activations again for the gradients, rather than keep them. By default, if a card needs it."""
    spacing: Spacing | None = None
    """Millimetres along the right, anterior and superior axes. By default, the scans' median."""
    recipe: Literal["quick", "unet"] | None = None
    """Fit to the data whatever is still as that shipped config has it. docs/recipe.md has the rules."""

    def check(self) -> None:
        require(isinstance(self.network, Network), "network must be a jaxseg.models.Network")
        require(self.epochs >= 1, "epochs must be at least 1")
        require(0 < self.train_fraction <= 1, "train_fraction must be above 0 and at most 1")
        require(0 <= self.norm_momentum < 1, "norm_momentum must be at least 0 and below 1")
        require(self.averaging is None or 0 < self.averaging <= 1, "averaging must be above 0 and at most 1, or none")
        require(0 <= (self.window_overlap or 0) <= 0.9, "window_overlap must be from 0 to 0.9, or none")
        require(all(0 < mm < math.inf for mm in self.spacing or ()), "spacing must be above 0, or none")
        require(self.pool_gb is None or self.pool_gb > 0, "pool_gb must be above 0")
        sizes = ("widths", 1, _MOST_CHANNELS), ("hidden", 1, _MOST_CHANNELS), ("blocks", 0, _MOST_LAYERS)
        for name, least, most in sizes:
            values = np.ravel(getattr(self.network, name, least)).tolist()
            require(
                (values or name != "widths")
                and len(values) <= _MOST_LAYERS
                and all(least <= n <= most for n in values if isinstance(n, int)),
                f"network.{name} takes up to {_MOST_LAYERS} numbers, each from {least} to {most}",
            )
        require(
            self.sampler.batch <= _MOST_PATCHES and self.sampler.batch * math.prod(self.sampler.patch) <= _MOST_VOXELS,
            f"sampler.batch and .patch may give up to {_MOST_PATCHES} patches, of {_MOST_VOXELS:,} voxels in all",
        )
        require(min(self.l1, self.l2, self.validation_patches) >= 0, "l1, l2 and validation_patches cannot be negative")
        patch, multiples = self.sampler.patch, self.network.multiples
        nearest = tuple(max(round(side / step), 1) * step for side, step in zip(patch, multiples, strict=True))
        steps, hint = (
            ",".join(map(str, each)) for each in (multiples[: 1 if len(set(multiples)) == 1 else 3], nearest)
        )
        require(
            tuple(patch) == nearest or (self.recipe and min(patch) > 0),  # A recipe checks again, with its network.
            f"sampler.patch is {patch}, but sides must be multiples of {steps}: try {hint}",
        )
        self.optimizer.build()
        if self.locator:
            require(min(self.locator.min_voxels, self.locator.margin) >= 0, "the locator's sizes cannot be negative")
            require(self.locator.length > 0, "locator.length must be above 0")
            require(not self.locator.config.locator, "a cascade has two networks, so a locator cannot have a locator")
            self.first_stage().check()

    def augmentation_with_mirror(self) -> Augmentation | None:
        if not self.mirror:
            return self.augmentation
        others = self.augmentation or Augmentation.nothing()
        return replace(others, flips=tuple({0, *others.flips}))

    def first_stage(self) -> "Config":
        """The locator's config, with its length, its use of the machine and any augmentation taken from this one."""
        assert self.locator
        shared = {name: getattr(self, name) for name in ("precision", *MACHINE)}
        shared["augmentation"] = self.locator.config.augmentation or self.augmentation
        return replace(self.locator.config, epochs=max(round(self.epochs * self.locator.length), 1), **shared)


@dataclass(frozen=True)
class Locator:
    config: Config
    """Trained on lesion against background, as a run of its own."""
    length: float = 0.5
    """Its epochs, steps or minutes, over the second network's."""
    min_voxels: int = 3000
    """Smaller detections are dropped, except the largest."""
    margin: int = 0
    """Voxels added around the box."""
