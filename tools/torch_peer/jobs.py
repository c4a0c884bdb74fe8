"""The three timed jobs: a training step, a whole-volume pass and a BaseASS epoch."""

import statistics
import time
from argparse import Namespace
from collections.abc import Callable

import torch

from .basass import BaseASS
from .networks import CHANNELS, CLASSES
from .prediction import Predictor
from .runtime import Runtime
from .subjects import Subjects, phantom
from .training import Trainer

# CUDA graphs run once eagerly and are then recorded; only the third call is a plain replay.
GPU_WARM_UP_CALLS = 3
# Calls are queued back to back, as in real use, so that launching one overlaps with running the last.
GPU_CALLS_PER_REPEAT = 10


def elapsed(work: Callable[[], object], runtime: Runtime, calls: int = 1) -> float:
    runtime.synchronise()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    runtime.synchronise()
    return time.perf_counter() - start


def warm_up(work: Callable[[], object], runtime: Runtime) -> float:
    return elapsed(work, runtime, GPU_WARM_UP_CALLS if runtime.on_gpu else 1)


def measure(work: Callable[[], object], runtime: Runtime, repeats: int, items: int = 1) -> dict[str, float]:
    """The median seconds for each of the `items` that one call handles, and the warm-up apart."""
    compile_seconds = warm_up(work, runtime)
    calls = GPU_CALLS_PER_REPEAT if runtime.on_gpu else 1
    median = statistics.median(elapsed(work, runtime, calls) for _ in range(repeats))
    return {"seconds": median / (calls * items), "compile_seconds": compile_seconds}


def time_step(options: Namespace, trainer: Trainer, predictor: Predictor) -> dict[str, float]:
    runtime = trainer.runtime
    if options.dense:
        batch = [array.unsqueeze(0) for array in phantom(options.volume, runtime)]
    else:
        shape = (options.batch, *options.patch)
        images = torch.randn(*shape, CHANNELS, dtype=runtime.dtype, device=runtime.device)
        batch = [images, torch.randint(CLASSES, shape, dtype=torch.uint8, device=runtime.device)]
    return measure(lambda: trainer.step(*batch), runtime, options.repeats)


def time_pass(options: Namespace, trainer: Trainer, predictor: Predictor) -> dict[str, float]:
    runtime = predictor.runtime
    images = torch.randn(options.scans_at_once, *options.volume, CHANNELS, dtype=runtime.dtype, device=runtime.device)
    predictor.adopt_weights()
    return measure(lambda: predictor.labels(images), runtime, options.repeats, items=options.scans_at_once)


def time_epoch(options: Namespace, trainer: Trainer, predictor: Predictor) -> dict[str, float]:
    runtime = trainer.runtime
    basass = BaseASS(Subjects(options.subjects, options.volume, options.patch, runtime), trainer, predictor)
    group = min(options.scans_at_once, options.subjects)

    def rehearsal() -> None:
        basass.train(2, options.batch)
        # A smaller last group is another shape, which must not be compiled inside the timed epoch.
        basass.refresh_errors(group + options.subjects % group, group)

    def epoch() -> None:
        basass.train(options.epoch_steps, options.batch)
        basass.refresh_errors(options.subjects, group)

    compile_seconds = warm_up(rehearsal, runtime)
    return {"seconds": elapsed(epoch, runtime), "compile_seconds": compile_seconds}


JOBS = {"step": time_step, "pass": time_pass, "epoch": time_epoch}
