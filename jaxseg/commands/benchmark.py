"""Measure throughput on this machine's devices, or compile for a card that is not there. It needs no data."""

import argparse
import itertools
import json
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxseg.benchmarking.cards import CARDS
from jaxseg.commands import cli
from jaxseg.data.files import atomic
from jaxseg.devices import plugins
from jaxseg.errors import require

if TYPE_CHECKING:
    from jaxseg.benchmarking.jobs import Setup

JOBS = ("step", "pass", "sampling", "epoch")


def options() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxseg benchmark", description=__doc__)
    add, count = parser.add_argument, cli.positive(int)
    add("--config", default="basass.py")
    cli.add_settings(parser)
    add("--jobs", nargs="+", choices=JOBS, default=JOBS)
    add("--precision", nargs="+", choices=("bfloat16", "float16", "float32"), default=[None], help="several are swept")
    add(
        "--form",
        nargs="+",
        choices=("plain", "direct", "folded", "fused", "sliced"),
        default=[None],
        help="several are swept",
    )
    add("--devices", nargs="+", type=count, default=[None], metavar="N", help="device counts; several are swept")
    add("--volume", nargs=3, type=count, metavar="N", help="a scan's sides (192 192 160; --target: 160 192 160)")
    add("--subjects", type=count, metavar="N", help="scans to sample from and to map (4; --target: 171)")
    add("--repeats", type=count, default=5, metavar="N", help="timings behind each median")
    add("--json", type=Path, metavar="FILE", help="also write the results there")
    add("--trace", type=Path, metavar="DIR", help="write a profiler trace of one step there")
    add("--target", choices=CARDS, help="compile the step and the pass for this card, and count what they do")
    add("--hlo", type=Path, metavar="FILE", help="with --target, write the step's optimised HLO there")
    return parser


def in_own_process(function: Callable[..., Any], *arguments: Any, compiler: bool = False) -> Any:
    """It starts with no devices claimed, and gives back all their memory."""
    first = plugins.load_compiler if compiler else plugins.skip_idle
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), first) as process:
        return process.submit(function, *arguments).result()


def setups(args: argparse.Namespace) -> list["Setup"]:
    choices = list(itertools.product(args.precision, args.form, args.devices))
    require(not args.target or {"step", "pass"} & set(args.jobs), "--target compiles only the jobs step and pass")
    require(not (args.target and args.trace), "--trace needs a real device, and --target runs nothing")
    require(
        not args.hlo or (args.target and "step" in args.jobs and len(choices) == 1),
        "--hlo needs --target, the job step, and one precision, form and device count",
    )

    from jaxseg.benchmarking.jobs import Setup

    volume, subjects = ((160, 192, 160), 171) if args.target else ((192, 192, 160), 4)
    alike: Any = tuple(args.jobs), tuple(args.volume or volume), args.subjects or subjects, args.repeats, args.trace
    each = []
    for precision, form, devices in choices:
        chosen = [f"{key}={value}" for key, value in (("precision", precision), ("form", form)) if value]
        each.append(Setup(args.config, (*args.set, *chosen), devices, *alike))
    return each


def sweep(args: argparse.Namespace) -> list[dict[str, Any]]:
    from jaxseg.benchmarking import compiled, jobs

    measure = partial(compiled.measure, target=args.target, hlo_path=args.hlo) if args.target else jobs.measure
    return [in_own_process(measure, setup, compiler=bool(args.target)) for setup in setups(args)]


def _timed_lines(result: dict[str, Any]) -> list[str]:
    matmul, copy = result["ceilings"]["matmul_flops"], result["ceilings"]["copy_bytes"]
    lines = [
        f"peak memory {result['peak_bytes'] / 1e9:.1f} GB; "
        f"ceilings {matmul / 1e9:,.0f} GFLOP/s and {copy / 1e9:,.0f} GB/s",
        f"  {'job':<9}{'seconds':>9}{'rate':>21}{'GFLOP/s':>10}{'of matmul':>11}{'compile s':>11}",
    ]
    for name, job in result["jobs"].items():
        rate = f"{job['per_second']:,.2f} {'scans' if name == 'pass' else 'patches'}/s"
        flops = f"{job['flops'] / 1e9:>10,.0f}{job['flops'] / matmul:>11.0%}" if "flops" in job else " " * 21
        lines.append(f"  {name:<9}{job['seconds']:>9.4f}{rate:>21}{flops}{job['compile_seconds']:>11.1f}")
    return lines


def _compiled_lines(result: dict[str, Any]) -> list[str]:
    patch, volume = ("x".join(map(str, result[name])) for name in ("patch", "volume"))
    again = ", rematerialised" if result["rematerialised"] else ""
    lines = [
        f"compiled, not run. A batch of {result['batch']} x {patch}{again}; scans of {volume}",
        "  job   kernels  GB moved  channels-first  collectives (blocking)  inner loops  workspace GB",
    ]
    for name, job in result["jobs"].items():
        first, shared = f"{job['channels_first']} of {job['convolutions']}", f"{job['collectives']} ({job['blocking']})"
        kinds = (f"{kind} {its['kernels']}, {its['bytes'] / 1e9:.2f} GB" for kind, its in job["by_kind"].items())
        lines += [
            f"  {name:<5}{job['kernels']:>8}{job['bytes'] / 1e9:>10.2f}{first:>16}{shared:>24}{job['inner_loops']:>13}"
            f"{job['workspace_bytes'] / 1e9:>14.2f}",
            f"        {'; '.join(kinds)}",
        ]
    peak, limit, pool = (result[f"{name}_bytes"] / 1e9 for name in ("peak", "limit", "pool"))
    return [
        *lines,
        f"  {'Fits' if peak <= limit else 'Does not fit'}: each card needs {peak:.1f} GB of the {limit:.1f} GB that "
        f"JAX takes, with {pool:.1f} GB for a pool of {result['resident']} of the {result['subjects']} subjects",
    ]


def table(results: list[dict[str, Any]]) -> str:
    return "\n".join(
        f"{result['devices']} x {result['device']}, {result['precision']}, {result['form']} form: "
        + "\n".join((_timed_lines if "ceilings" in result else _compiled_lines)(result))
        for result in results
    )


def publish(results: list[dict[str, Any]], json_path: Path | None) -> None:
    print(table(results), flush=True)
    if json_path:
        with atomic(json_path) as path:
            path.write_text(json.dumps(results, indent=1), encoding="utf-8")


def main(argv: list[str] | None = None) -> int:
    args = options().parse_args(argv)
    publish(sweep(args), args.json)
    return 0
