"""Time the tuned PyTorch peer. The last line printed is one JSON object with the seconds of each job."""

import argparse
import json

import torch

from .jobs import JOBS
from .networks import NETWORKS, SIDE_MULTIPLES, build_network
from .prediction import Predictor
from .runtime import PRECISIONS, Runtime, enable_fast_kernels
from .training import Trainer

COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m tools.torch_peer", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--jobs", nargs="+", choices=JOBS, default=list(JOBS), help="what to time")
    add("--network", choices=NETWORKS, default="vnet", help="the architecture")
    add(
        "--precision",
        choices=PRECISIONS,
        default="bfloat16",
        help="of the convolutions; float32 is without TF32, as in jaxseg",
    )
    add("--batch", type=positive, default=10, help="patches in a step")
    add("--patch", type=positive, nargs=3, default=[64, 64, 64], help="sides of a patch")
    add("--volume", type=positive, nargs=3, default=[192, 192, 160], help="sides of a scan")
    add("--subjects", type=positive, default=4, help="scans that the epoch samples from and maps")
    add("--epoch-steps", type=positive, default=60, help="steps in the epoch")
    add("--repeats", type=positive, default=5, help="timings behind the medians of the step and the pass")
    add("--dense", action="store_true", help="the step job trains on one whole scan with masked soft Dice")
    add("--scans-at-once", type=positive, default=1, help="scans in one pass, also for the error maps")
    add(
        "--compile",
        action=argparse.BooleanOptionalAction,
        default=torch.cuda.is_available(),
        help="use torch.compile; on by default with a GPU",
    )
    add(
        "--compile-mode",
        choices=COMPILE_MODES,
        default="reduce-overhead",
        help="reduce-overhead uses CUDA graphs; max-autotune adds a long search for kernels",
    )
    options = parser.parse_args()
    multiple = SIDE_MULTIPLES[options.network]
    if any(side % multiple for side in options.patch + options.volume):
        parser.error(f"{options.network} needs the sides of --patch and --volume to be multiples of {multiple}")
    return options


def main() -> None:
    options = parse_options()
    torch.manual_seed(0)
    enable_fast_kernels()
    runtime = Runtime.here(options.precision, options.compile_mode if options.compile else None)
    # One network serves every job, so the epoch reuses what the step and the pass compiled.
    network = build_network(options.network, runtime.device)
    trainer, predictor = Trainer(network, runtime), Predictor(network, runtime)
    result = runtime.describe()
    for job in options.jobs:
        result[job] = JOBS[job](options, trainer, predictor)
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
