"""Where the network, the labels or the devices overrule a config's defaults. Each choice comes with its reason."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import jax

from jaxseg.config import Config
from jaxseg.data.task import Task
from jaxseg.devices import runtime
from jaxseg.devices.parallel import Team, on_leader
from jaxseg.errors import require
from jaxseg.planning import sizing

_OVERLAP = 0.5


def resolve(
    config: Config, given: Collection[str], task: Task, brains: Sequence[Sequence[int]], sided: Mapping[int, str]
) -> tuple[Config, list[str]]:
    """`given` are the keys that the user set, which stand. `sided` are the axes that labels tell apart, and why."""
    reasons: list[str] = []
    cards, batch = jax.devices(), config.sampler.batch
    if config.fit_sizes and "sampler.batch" not in given and cards[0].platform != "cpu" and batch % len(cards):
        reasons.append("The batch's limit is rounded up, to give every card the same work (fit_sizes).")
        config = replace(config, sampler=replace(config.sampler, batch=batch + -batch % len(cards)))
    team = Team.for_batch(config.sampler.batch)
    if config.locator:
        own = [key.removeprefix("locator.config.") for key in given if key.startswith("locator.config.")]
        first, why = resolve(config.locator.config, own, task, brains, sided)
        reasons += why
        config = replace(config, locator=replace(config.locator, config=first))

    anatomy = sizing.anatomy(config.network, task)
    memory = on_leader(lambda: runtime.memory_bytes(team.local.devices))
    needed, _ = sizing.step_bytes(config, anatomy)
    require(
        needed < memory,
        f"this network's weights take about {needed / 1e9:,.0f} GB to train, and a device has {memory / 1e9:.0f}; "
        "lower network.widths",
    )
    if config.fit_sizes:
        patch, batch = sizing.fit(config, brains, anatomy, len(team), sizing.STEP_SHARE * memory)
        if (patch, batch) != (config.sampler.patch, config.sampler.batch):
            reasons.append("The patch and batch are lowered to fit the scans and the devices (fit_sizes).")
        config = replace(config, sampler=replace(config.sampler, patch=patch, batch=batch))

    if config.window_overlap is None and "window_overlap" not in given and anatomy.normalises_each:
        reasons.append(
            "Scans are predicted in windows of the patch's size, as the network normalises each input by itself."
        )
        config = replace(config, window_overlap=_OVERLAP)

    if config.augmentation and "augmentation.flips" not in given:
        flips = config.augmentation.flips
        reasons += [f"Axis {axis} is not flipped: {sided[axis]}" for axis in flips if axis in sided]
        kept = tuple(axis for axis in flips if axis not in sided)
        config = replace(config, augmentation=replace(config.augmentation, flips=kept))
    if config.mirror and 0 in sided and "mirror" not in given:
        reasons.append(f"Scans are not mirrored: {sided[0]}")
        config = replace(config, mirror=False)
    return config, list(dict.fromkeys(reasons))
