"""A held-out curve that compiles nothing of its own: now and then, a few held-out scans are predicted whole.

Costs are reckoned in voxels and not timed, so that a resumed run logs what an unbroken one would.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxseg.data.task import Subject
from jaxseg.inference.segmenter import Segmenter
from jaxseg.inference.volume import Sliding
from jaxseg.training import validation
from jaxseg.training.trainer import Trainer

_SHARE = 0.015
"""Of the training's work."""
_STEP_PASSES = 3
"""A voxel that is trained on costs about as much as this many that are predicted."""
_POINTS, _FEWEST_CASES, _MOST_CASES = 8, 2, 20


def case_count(trainer: Trainer, total: int) -> int:
    """As many as leave a run of `total` steps enough points."""
    affordable = int(total / _POINTS / _steps_for(trainer, _chosen(trainer.val, 1)))
    return min(max(affordable, _FEWEST_CASES), _MOST_CASES, len(trainer.val))


def is_due(trainer: Trainer, count: int, total: int) -> bool:
    """After the first epoch, and then as often as is paid for. The final scores are the last point."""
    every = max(round(_steps_for(trainer, _chosen(trainer.val, count)) / trainer.epoch_steps), 1)
    return (trainer.step // trainer.epoch_steps - 1) % every == 0 and trainer.step + trainer.epoch_steps <= total


def point(trainer: Trainer, count: int) -> dict[str, Any]:
    cases, segmenter = (
        _chosen(trainer.val, count),
        Segmenter([trainer.model()], trainer.team.local, form=trainer.config.form),
    )
    return {
        "dice": validation.mean_dice(validation.score(segmenter, cases), trainer.task),
        "cases": [case.id for case in cases],
    }


def _chosen(subjects: Sequence[Subject], count: int) -> list[Subject]:
    """Spread over the sizes of their lesions."""
    ranked = sorted(subjects, key=lambda subject: sum(subject.class_counts[1:]))
    return [ranked[(2 * place + 1) * len(ranked) // (2 * count)] for place in range(count)]


def _steps_for(trainer: Trainer, cases: Sequence[Subject]) -> float:
    """The training steps that pay for predicting these once."""
    config = trainer.config
    patch = config.sampler.extent(trainer.pool.shape)

    def voxels(shape: tuple[int, ...]) -> int:
        if config.window_overlap is None:
            return math.prod(shape)
        tiles = Sliding(patch, config.window_overlap).tiles(np.maximum(shape, patch).tolist(), shape)
        return math.prod(axis.used for axis in tiles) * math.prod(patch)

    step = _STEP_PASSES * config.sampler.batch * math.prod(patch)
    return sum(voxels(case.brain.shape) for case in cases) / (_SHARE * step)
