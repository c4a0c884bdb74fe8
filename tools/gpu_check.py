"""Check and time jaxseg on one GPU, beside PyTorch, with no scans; print the table for docs/performance.md.

python -m tools.gpu_check [--rehearse] [--torch-python PATH] [--json FILE]

Besides JAX, Flax and Optax it needs only jaxtyping, psutil, SciPy, pytest and PyTorch.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from jaxseg.commands import benchmark, cli
from jaxseg.errors import require
from tools import compare

LIMIT_SECONDS = 8 * 60
LEAST_DICE = 0.8
_REHEARSAL = ["--volume", "32", "32", "32", "--repeats", "1"]
_REHEARSAL += ["--set", "sampler.patch=16", "sampler.batch=4", "sampler.steps_per_epoch=30", "network.widths=8,8"]
# After the default form, and as long as there is time. Each is a form and flags for XLA.
_ALTERNATIVES = (("direct", ""), ("plain", ""), ("folded", "--xla_gpu_force_conv_nhwc"))


def attempt(stage: Callable[..., Any], *arguments: Any) -> Any:
    """One failed stage must not cost the figures of the others."""
    try:
        return stage(*arguments)
    except Exception:
        traceback.print_exc()
        return None


def platform() -> str:
    import jax

    return jax.default_backend()


def phantom_dice(args: argparse.Namespace, epochs: int) -> float:
    """Held-out WT Dice. The shapes are the benchmark's, so the two share their compiled programs."""
    from jaxseg import config
    from jaxseg.data import phantoms
    from jaxseg.devices import runtime
    from jaxseg.devices.parallel import Team
    from jaxseg.inference.segmenter import Segmenter
    from jaxseg.training import validation
    from jaxseg.training.trainer import Trainer

    runtime.start(1)
    subjects = [phantoms.subject(seed, tuple(args.volume)) for seed in range(args.subjects + 2)]
    team = Team(Team.on_this_host().devices[:1])
    trainer = Trainer(config.load(args.config, [*args.set, "form=folded"]), phantoms.TASK, subjects[2:], team)
    for _ in range(epochs):
        trainer.begin_epoch()
        trainer.advance(trainer.epoch_steps, epochs * trainer.epoch_steps)
    scores = validation.score(Segmenter([trainer.model()], team, form="folded"), subjects[:2])
    return validation.mean_dice(scores, phantoms.TASK)["WT"]


def time_form(args: argparse.Namespace, form: str, flags: str, jobs: tuple[str, ...]) -> dict[str, Any]:
    with mock.patch.dict(os.environ, XLA_FLAGS=f"{os.environ.get('XLA_FLAGS', '')} {flags}"):
        (result,) = benchmark.sweep(argparse.Namespace(**vars(args) | {"form": [form], "jobs": jobs}))
    return result | {"form": f"{form} {flags}".strip()}


def main() -> int:
    deadline = time.monotonic() + LIMIT_SECONDS
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--rehearse", action="store_true", help="tiny sizes, so that a CPU can run every line; times mean nothing"
    )
    own, rest = parser.parse_known_args()
    sizes = [*_REHEARSAL, "optimizer.rate=0.005"] if own.rehearse else []
    args = compare.options().parse_args(["--devices", "1", *sizes, *rest])
    found = benchmark.in_own_process(platform)
    require(found == "gpu" or own.rehearse, f"JAX finds only a {found}; --rehearse runs without a GPU")

    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("JAXSEG_CACHE", cache)
        tests = [sys.executable, "-m", "pytest", "-q", "tests/ops", "-k", "direct or folded"]
        exact = subprocess.call(tests, cwd=compare.ROOT, env=os.environ | {"JAX_PLATFORMS": ""}) == 0
        results = [time_form(args, "folded", "", benchmark.JOBS)]
        benchmark.publish(results, args.json)
        dice = attempt(benchmark.in_own_process, phantom_dice, args, 4 if own.rehearse else 15) or 0.0
        print(f"Held-out WT Dice on phantoms: {dice:.3f}", flush=True)
        peer = attempt(compare.time_torch, results[0], args) or {}
        longest = sum(job["compile_seconds"] for job in results[0]["jobs"].values()) + 15
        for form, flags in _ALTERNATIVES:
            if time.monotonic() + longest > deadline:
                print(f"Out of time: {form} {flags} is not measured")
                continue
            if result := attempt(time_form, args, form, flags, ("step", "pass")):
                results.append(result)

    benchmark.publish(results, args.json)
    print(f"\n{compare.table({compare.label(result): compare.seconds(result) for result in results} | peer)}\n")
    print(f"Forms equal float32 lax: {exact}. Phantom WT Dice {dice:.3f}, which must reach {LEAST_DICE}.")
    return 0 if exact and peer and dice >= LEAST_DICE else 1


if __name__ == "__main__":
    cli.run(main)
