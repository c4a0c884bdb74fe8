"""What `gpu_check` runs on the card, each in a process of its own: python -m tools.gpu_parts PART [benchmark's options]

Each prints what it has found so far as a line of JSON, and exits with 1 if a check fails.
"""

import json
import sys
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxseg import config
from jaxseg.benchmarking import jobs
from jaxseg.commands import benchmark
from jaxseg.data import phantoms
from jaxseg.devices import runtime
from jaxseg.devices.parallel import Team
from jaxseg.inference.segmenter import Segmenter
from jaxseg.sampling import Augmentation, Clock
from jaxseg.training import validation
from jaxseg.training.trainer import Trainer

LEAST_DICE = 0.8
_PATCHES_A_SUBJECT = 40
"""Enough that none of a thousand subjects is missed by chance."""


def _report(found: dict[str, Any]) -> None:
    print(json.dumps(found), flush=True)


def _first_device() -> Team:
    runtime.start()
    return Team(Team.on_this_host().devices[:1])


def times(setup: jobs.Setup) -> bool:
    _report(jobs.measure(setup, _report))
    return True


def read_back(setup: jobs.Setup) -> bool:
    """Fill each scan with its own number, and see that patches, plain and warped, come whole from every one."""
    team, phantom, numbers = _first_device(), phantoms.subject(0, setup.volume), range(1, setup.subjects + 1)
    subjects = [replace(phantom, image=np.broadcast_to(np.float16(n), phantom.image.shape)) for n in numbers]
    settings = config.load("per_class", setup.assignments)
    trainer = Trainer(settings, phantoms.TASK, subjects, team, slots=(len(subjects), 0))
    trainer.begin_epoch()
    shading = ("contrast", "brightness", "gamma", "noise", "blur", "bias_field", "channel_dropout")
    found: dict[str, Any] = {"elements": trainer.pool.resident.shelves[0].scans.image.size}
    for name, warps in (("plain", None), ("warped", Augmentation(1, **dict.fromkeys(shading, 0)))):  # type: ignore[arg-type]
        stepper = replace(trainer.stepper, config=replace(settings, augmentation=warps))

        def middles(resident: Any, step: Any, stepper: Any = stepper) -> Any:
            key = jax.random.key(step)
            batch, _ = stepper.sample(resident, len(subjects), key, Clock(key, step, jnp.float32(0)))
            x, y, z = (side // 2 for side in batch.image.shape[1:4])
            return batch.image[:, x, y, z, 0], batch.image.max((1, 2, 3, 4))

        draw, steps = team.pmap(middles, (0, None)), -(-_PATCHES_A_SUBJECT * len(subjects) // settings.sampler.batch)
        drawn = [draw(trainer.pool.resident, np.int32(step)) for step in range(steps)]
        middle, most = np.array(drawn, float).swapaxes(0, 1).reshape(2, -1).round()
        found[name] = set(most) == set(numbers) and bool((middle <= most).all() and (middle == most).mean() > 0.9)
        _report(found)
    return found["plain"] and found["warped"]


def dice(setup: jobs.Setup) -> bool:
    """Train on phantoms, and score two others."""
    team, subjects = _first_device(), [phantoms.subject(seed, setup.volume) for seed in range(setup.subjects + 2)]
    settings = config.load(setup.config, setup.assignments)
    trainer = Trainer(settings, phantoms.TASK, subjects[2:], team)
    for _ in range(settings.epochs):
        trainer.begin_epoch()
        trainer.advance(trainer.epoch_steps, settings.epochs * trainer.epoch_steps)
    scores = validation.score(Segmenter([trainer.model()], team, form=settings.form), subjects[:2])
    reached = validation.mean_dice(scores, phantoms.TASK)["WT"]
    _report({"held-out WT Dice": round(reached, 3), "must reach": LEAST_DICE})
    return reached >= LEAST_DICE


if __name__ == "__main__":
    part, *options = sys.argv[1:]
    (chosen,) = benchmark.setups(benchmark.options().parse_args(options))
    sys.exit(not {"times": times, "read-back": read_back, "dice": dice}[part](chosen))
