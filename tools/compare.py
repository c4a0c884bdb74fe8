"""Time jaxseg and tuned PyTorch on the same work, one after the other, and print the ratios.

python -m tools.compare --torch-python PATH [any option of jaxseg.benchmark]
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from jaxseg.commands import benchmark, cli
from jaxseg.errors import require

ROOT = Path(__file__).resolve().parents[1]
JOBS = ("step", "pass", "epoch")
# Few users know to have glibc keep freed memory, but on a CPU it makes PyTorch much faster.
_KEEP_MEMORY = "glibc.malloc.arena_max=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=0xffffffffff"
# Freezing lets the compiler pack the pass's weights once and fuse what follows each convolution into it.
_TUNED = {"GLIBC_TUNABLES": f"glibc.malloc.hugetlb=1:{_KEEP_MEMORY}", "TORCHINDUCTOR_FREEZING": "1"}
_ON_A_CPU = {", eager": ["--no-compile"], ", compiled": ["--compile"]}
Timings = dict[str, dict[str, float]]
"""Seconds by contender and job."""


def options() -> argparse.ArgumentParser:
    parser = benchmark.options()
    parser.prog, parser.description = "python -m tools.compare", __doc__
    parser.add_argument("--torch-python", default=sys.executable, metavar="PATH", help="a Python that has PyTorch")
    parser.add_argument(
        "--torch-precision", nargs="+", choices=("bfloat16", "float16", "float32"), help="default: jaxseg's"
    )
    parser.add_argument("--torch-options", default="", metavar="TEXT", help="passed on to tools.torch_peer")
    return parser


def seconds(result: dict[str, Any]) -> dict[str, float]:
    return {job: timing["seconds"] for job, timing in result["jobs"].items() if job in JOBS}


def peer_for(like: dict[str, Any], jobs: list[str], args: argparse.Namespace) -> tuple[str, list[str], list[str]]:
    """The peer's name, jobs and command, for the network and sizes of one of the benchmark's results."""
    peer = "PyTorch"
    if like["network"] == "UNet":
        require(not like["settings"]["strided_stem"], "DynUNet has no strided stem, so its step is other work")
        jobs, peer = ["step"], "DynUNet, PyTorch"
        command = [args.torch_python, "-m", "tools.torch_peer.dynunet", "--widths", *like["settings"]["widths"]]
    else:
        command = [args.torch_python, "-m", "tools.torch_peer", "--jobs", *jobs, "--network", like["network"].lower()]
        command += ["--volume", *like["volume"], "--subjects", like["subjects"], "--epoch-steps", like["epoch_steps"]]
        command += ["--dense"] * like["dense"]
    command += ["--patch", *like["patch"], "--batch", like["batch"], "--repeats", args.repeats]
    return peer, jobs, [*map(str, command), *shlex.split(args.torch_options)]


def time_torch(like: dict[str, Any], args: argparse.Namespace) -> Timings:
    """On a CPU eager and compiled, unless the options name one; the long epoch only as the faster step had it."""
    on_cpu, wanted = like["device"] == "cpu", list(seconds(like))
    later = ["epoch"] if on_cpu and {"step", "epoch"} <= set(wanted) and like["network"] != "UNet" else []
    timings: Timings = {}
    ways = {}

    def run(jobs: list[str], precision: str, way: str) -> None:
        peer, jobs, command = peer_for(like, jobs, args)
        command += [*_ON_A_CPU.get(way, []), "--precision", precision]
        variables = os.environ | (_TUNED if on_cpu else {})
        done = subprocess.run(command, cwd=ROOT, env=variables, stdout=subprocess.PIPE, text=True)
        require(done.returncode == 0, f"the PyTorch peer failed under {args.torch_python}; see --torch-python")
        result = json.loads(done.stdout.splitlines()[-1])
        require(
            (result["device"] == "cpu") == on_cpu, f"PyTorch ran on {result['device']} and jaxseg on {like['device']}"
        )
        if theirs := result.get("step", {}).get("parameters"):
            print(f"Parameters: {like['parameters']:,} against the peer's {theirs:,}")
        name = f"{peer} {result['torch']}, {precision}{way}"
        timings.setdefault(name, {}).update({job: result[job]["seconds"] for job in jobs})
        ways[name] = precision, way

    asked = [way for way, flags in _ON_A_CPU.items() if flags[0] in shlex.split(args.torch_options)]
    for precision in args.torch_precision or [like["precision"]]:
        for way in asked or _ON_A_CPU if on_cpu else [""]:
            run([job for job in wanted if job not in later], precision, way)
    if later:
        run(later, *ways[min(timings, key=lambda name: timings[name]["step"])])
    return timings


def label(result: dict[str, Any]) -> str:
    return f"jaxseg, {result['precision']}, {result['form']}, {result['devices']} × {result['device']}"


def table(timings: Timings) -> str:
    """Markdown. In brackets is each time over the first row's: how many times faster that row is."""
    first = next(iter(timings.values()))
    rows = [["Seconds", *first], ["---"] * (len(first) + 1)]
    for name, times in timings.items():
        rows.append(
            [name, *(f"{times[job]:.3g} ({times[job] / first[job]:.2f}×)" if job in times else "" for job in first)]
        )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> int:
    args = options().parse_args()
    results = benchmark.sweep(args)
    benchmark.publish(results, args.json)
    print(f"\n{table({label(result): seconds(result) for result in results} | time_torch(results[0], args))}")
    return 0


if __name__ == "__main__":
    cli.run(main)
