"""Check and time jaxseg on one GPU, beside PyTorch, the most valuable figures first. It needs no scans.

python -m tools.gpu_check [--parts NAME ...] [--minutes M] [--json FILE] [--torch-python PATH] [--rehearse]

Besides JAX, Flax and Optax it needs only jaxtyping, psutil, SciPy, pytest, filelock and PyTorch.
"""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from jaxseg.commands import cli
from jaxseg.data.files import atomic
from jaxseg.errors import require
from tools import compare


class Part(NamedTuple):
    seconds: int
    """The most that it may take. A peer gets as long again."""
    command: str
    """For `tools.gpu_parts`, or for pytest."""
    table: str = ""
    """Where its times go."""
    peer: bool = False
    xla_flags: str = ""


_NO_GRAPHS, _CHANNELS_FIRST = "--xla_gpu_enable_command_buffer=", "--xla_gpu_force_conv_nhwc=false"
_BRIEF = "times --jobs step pass --subjects 4"
PARTS = {
    "vnet": Part(180, "times --jobs step pass epoch", "V-Net", peer=True),
    "unet": Part(180, "times --jobs step --config unet.py --set sampler.batch=2", "U-Net", peer=True),
    "read-back": Part(90, "read-back"),
    "dice": Part(120, "dice --subjects 4 --set epochs=15"),
    "exact": Part(180, "pytest -q tests/ops/test_forms.py -k 'direct or folded'"),
    "direct": Part(90, f"{_BRIEF} --form direct", "V-Net"),
    "plain": Part(90, f"{_BRIEF} --form plain", "V-Net"),
    "no-graphs": Part(90, _BRIEF, "V-Net", xla_flags=_NO_GRAPHS),
    "channels-first": Part(90, _BRIEF, "V-Net", xla_flags=_CHANNELS_FIRST),
    "quick": Part(90, "times --jobs step --config quick.py", "quick.py"),
    "float32": Part(120, f"{_BRIEF} --precision float32", "V-Net in float32", peer=True),
}
_REHEARSAL = (
    "--volume 32 32 32 --subjects 3 --repeats 1 "
    "--set sampler.patch=16 sampler.batch=4 sampler.steps_per_epoch=6 network.widths=8,8 optimizer.rate=0.005"
)
_LEAST_SHARE = 1 / 3
"""Of its limit, without which a part is not begun."""


class Check:
    """Runs the parts, and keeps all that they have said in a file."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._deadline = args, time.monotonic() + 60 * args.minutes
        self._flags = os.environ.get("XLA_FLAGS", "")
        self.results: dict[str, dict[str, Any]] = {}
        self.timings: dict[str, compare.Timings] = {}

    def _note(self, name: str, found: dict[str, Any]) -> None:
        before, self.results[name] = self.results.get(name, {}), found
        with atomic(self._args.json) as path:
            path.write_text(json.dumps(self.results, indent=1), encoding="utf-8")
        if _brief(found) != _brief(before):
            print(f"{name}: {_brief(found)}", flush=True)

    def _run(self, name: str, command: list[str], limit: float, flags: str = "") -> dict[str, Any]:
        """The last line of JSON that it printed, and its status. It and its children are killed at the limit."""
        found: dict[str, Any] = {}
        start, seconds = time.monotonic(), min(limit, self._deadline - time.monotonic())
        status = "left"
        if seconds >= _LEAST_SHARE * limit:
            variables = os.environ | {"XLA_FLAGS": f"{self._flags} {flags}".strip()}
            options: Any = {"cwd": compare.ROOT, "env": variables, "text": True, "errors": "replace"}
            with subprocess.Popen(command, stdout=subprocess.PIPE, process_group=0, **options) as child:
                timer = threading.Timer(seconds, _kill, [child])
                timer.start()
                try:
                    for line in child.stdout or ():
                        try:
                            self._note(name, found := dict(json.loads(line)))
                        except (ValueError, TypeError):
                            print(line, end="", flush=True)
                    child.wait()
                finally:
                    timer.cancel()
                    _kill(child)
            late = time.monotonic() - start >= seconds
            status = "passed" if not child.returncode else "failed" if not late or seconds == limit else "left"
        self._note(name, found | {"status": status, "took": round(time.monotonic() - start), "xla_flags": self._flags})
        return self.results[name]

    def part(self, name: str) -> None:
        args, part = self._args, PARTS[name]
        tool, *options = shlex.split(part.command)
        command = [sys.executable, "-m", tool, *options]
        if tool != "pytest":
            pool = ["--devices", "1", "--volume", "160", "192", "160", "--subjects", str(args.subjects)]
            command[2:] = ["tools.gpu_parts", tool, *pool, *options, *_REHEARSAL.split() * args.rehearse]
        ours = self._run(name, command, part.seconds, part.xla_flags)
        if name == "vnet" and ours["status"] == "failed" and not _seconds(ours):
            print("No step was taken. From here on, XLA's own defaults replace jaxseg's options.", flush=True)
            self.results["vnet, first try"], self._flags = ours, f"{self._flags} {_NO_GRAPHS} {_CHANNELS_FIRST}"
            ours = self._run(name, command, part.seconds)
        if part.table and "device" in ours:
            rows = self.timings.setdefault(part.table, {})
            rows[f"{compare.label(ours)} {ours['xla_flags']} {part.xla_flags}".strip()] = _seconds(ours)
            if part.peer:
                jobs = [job for job in compare.JOBS if job in options]
                peer, _, command = compare.peer_for(ours, jobs, args)
                theirs = self._run(f"{name}, PyTorch", [*command, "--precision", ours["precision"]], part.seconds)
                if theirs.get("device") == "cpu" and not args.rehearse:
                    self._note(f"{name}, PyTorch", {"status": "failed", "why": "PyTorch found no GPU"})
                elif "device" in theirs:
                    unfinished = "" if theirs["status"] == "passed" else ", unfinished"
                    rows[f"{peer} {theirs['torch']}{unfinished}"] = _seconds(theirs)


def _seconds(found: dict[str, Any]) -> dict[str, float]:
    """Of jaxseg's jobs, or of the peer's."""
    return compare.seconds({"jobs": found.get("jobs", found)})


def _brief(found: dict[str, Any]) -> str:
    if "status" in found:
        return f"{found['status']} {found.get('why', '')}".strip()
    facts = {job: f"{seconds:.4g} s" for job, seconds in _seconds(found).items()} if "device" in found else found
    return ", ".join(f"{name} {value}" for name, value in facts.items())


def _kill(child: subprocess.Popen) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)


def _require_tools(args: argparse.Namespace) -> None:
    """Find out in seconds, and not after minutes, that something is missing."""
    if not args.rehearse:
        probe = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
        found = subprocess.run(probe, stdout=subprocess.PIPE, text=True, timeout=120).stdout.strip()
        require(found == "gpu", f"JAX finds {found or 'nothing'}, and no GPU; --rehearse needs none")
    if any(PARTS[name].peer for name in args.parts):
        probe = [args.torch_python, "-c", "import importlib.util as u; exit(not u.find_spec('torch'))"]
        require(subprocess.call(probe) == 0, f"{args.torch_python} has no PyTorch; see --torch-python")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="by default all, in this order")
    add("--minutes", type=cli.positive(float), default=9.5, metavar="M", help="for the whole check (default: 9.5)")
    add("--json", type=Path, default=Path("runs/gpu_check.json"), metavar="FILE", help="rewritten after each result")
    add("--subjects", type=cli.positive(int), default=171, metavar="N", help="in the pool; over 109 pass 2³¹ elements")
    add("--torch-python", default=sys.executable, metavar="PATH", help="a Python that has PyTorch")
    add("--torch-options", default="", metavar="TEXT", help="passed on to tools.torch_peer")
    add("--rehearse", action="store_true", help="tiny sizes, so that a CPU can run every line; times mean nothing")
    args = parser.parse_args(argv)
    args.repeats = 1 if args.rehearse else 5
    check = Check(args)
    os.environ.setdefault("JAX_PLATFORMS", "")  # Or the tests would choose the CPU.
    _require_tools(args)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that no child is left holding the card.
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("JAXSEG_CACHE", cache)
        for name in args.parts:
            check.part(name)

    for title, rows in check.timings.items():
        print(f"\n{title}\n\n{compare.table(dict(sorted(rows.items(), key=lambda row: not row[1])))}")
    failed, left = ([name for name, r in check.results.items() if r["status"] == s] for s in ("failed", "left"))
    print(f"\nFailed: {'; '.join(failed) or 'nothing'}. All figures are in {args.json}")
    if left:
        print(f"Out of time. The rest is --parts {' '.join(dict.fromkeys(name.split(',')[0] for name in left))}")
    return int(bool(failed))


if __name__ == "__main__":
    cli.run(main)
