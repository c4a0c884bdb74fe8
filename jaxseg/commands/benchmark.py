"""Measure throughput on this machine's devices. It needs no data."""

import argparse
import itertools
import json
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from jaxseg.commands import cli
from jaxseg.data.files import atomic

JOBS = ("step", "pass", "sampling", "epoch")


def options() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxseg benchmark", description=__doc__)
    add, count = parser.add_argument, cli.positive(int)
    add("--config", default="basass.py")
    cli.add_settings(parser)
    add("--jobs", nargs="+", choices=JOBS, default=JOBS)
    add("--precision", nargs="+", choices=("bfloat16", "float32"), default=[None], help="several are swept")
    add("--form", nargs="+", choices=("plain", "direct", "folded", "sliced"), default=[None], help="several are swept")
    add("--devices", nargs="+", type=count, default=[None], metavar="N", help="device counts; several are swept")
    add("--volume", nargs=3, type=count, default=(192, 192, 160), metavar="N", help="a scan's sides")
    add("--subjects", type=count, default=4, metavar="N", help="scans to sample from and to map in an epoch")
    add("--repeats", type=count, default=5, metavar="N", help="timings behind each median")
    add("--json", type=Path, metavar="FILE", help="also write the results there")
    add("--trace", type=Path, metavar="DIR", help="write a profiler trace of one step there")
    return parser


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """It starts with no devices claimed, and gives back all their memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def sweep(args: argparse.Namespace) -> list[dict[str, Any]]:
    from jaxseg.benchmarking.jobs import Setup, measure

    results = []
    for precision, form, devices in itertools.product(args.precision, args.form, args.devices):
        chosen = [f"{key}={value}" for key, value in (("precision", precision), ("form", form)) if value]
        settings, volume = (*args.set, *chosen), tuple(args.volume)
        setup = Setup(args.config, settings, devices, tuple(args.jobs), volume, args.subjects, args.repeats, args.trace)
        results.append(in_own_process(measure, setup))
    return results


def table(results: list[dict[str, Any]]) -> str:
    lines = []
    for result in results:
        matmul, copy = result["ceilings"]["matmul_flops"], result["ceilings"]["copy_bytes"]
        lines += [
            f"{result['devices']} x {result['device']}, {result['precision']}, {result['form']} form: peak memory "
            f"{result['peak_bytes'] / 1e9:.1f} GB; ceilings {matmul / 1e9:,.0f} GFLOP/s and {copy / 1e9:,.0f} GB/s",
            f"  {'job':<9}{'seconds':>9}{'rate':>21}{'GFLOP/s':>10}{'of matmul':>11}{'compile s':>11}",
        ]
        for name, job in result["jobs"].items():
            rate = f"{job['per_second']:,.2f} {'scans' if name == 'pass' else 'patches'}/s"
            flops = f"{job['flops'] / 1e9:>10,.0f}{job['flops'] / matmul:>11.0%}" if "flops" in job else " " * 21
            lines.append(f"  {name:<9}{job['seconds']:>9.4f}{rate:>21}{flops}{job['compile_seconds']:>11.1f}")
    return "\n".join(lines)


def publish(results: list[dict[str, Any]], json_path: Path | None) -> None:
    print(table(results), flush=True)
    if json_path:
        with atomic(json_path) as path:
            path.write_text(json.dumps(results, indent=1), encoding="utf-8")


def main(argv: list[str] | None = None) -> int:
    args = options().parse_args(argv)
    publish(sweep(args), args.json)
    return 0
