"""Have a release write the tiny runs that the tests open, resume and predict with.

    git worktree add ../release COMMIT
    python -m tools.released_fixtures ../release FORMAT

writes tests/fixtures/formatFORMAT.tar.xz, which holds

    data/                   three phantoms, as that release's `phantoms.write` made them
    NAME/unfinished/        a run that SIGTERM stopped inside an epoch; a cascade, in its second stage
    NAME/finished/          the same run, after the release resumed it to its end
    NAME/masks/CASE.nii.gz  the release's prediction from the finished run, without clean-up

and formatFORMAT.json, which holds the commit, the environment, and for each NAME the step at which it was stopped and
the arguments of `train` and `predict`. Their paths are relative to the unpacked archive, and `train` needs an `--out`.
Reports and TensorBoard's files are left out. Every run is in float32 but format 2's basass, which has its default.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

from jaxseg.data import nifti

FIXTURES = Path(__file__).parents[1] / "tests" / "fixtures"

_STEPS, _STOP = 90, 71
_PATCHES = "network.widths=2,4 sampler.patch=16 optimizer.rate=0.02 sampler.batch=2 sampler.steps_per_epoch=20"
_DENSE = "network.widths=6, sampler.patch=16 optimizer.rate=0.03 norm_momentum=0.8 l2=0.0001"
_LOCATOR = " ".join(f"locator.config.{setting}" for setting in _DENSE.split())
_SETTINGS = {
    1: {
        "cascade": f"{_DENSE} {_LOCATOR} locator.min_voxels=20 precision=float32",
        "basass": f"{_PATCHES} precision=float32",
    },
    2: {"basass": _PATCHES, "quick": f"{_PATCHES} precision=float32"},
}
# As the tests have them, so that the same CPU rounds the same way.
_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "2",
    "XLA_FLAGS": "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true",
}
_LEFT_OUT = ("tensorboard", "report.html", ".lock")

_WRITE_PHANTOMS = "from jaxseg.data import phantoms; phantoms.write('data', 3, (20, 22, 18))"
# A signal from outside would land on another step each time.
_STOP_TRAINING = f"""
import runpy, signal, sys
from jaxseg.training.trainer import Trainer

def advance(trainer, count, total, advance=Trainer.advance):
    advance(trainer, 1, total)
    if trainer.step == {_STOP}:
        signal.raise_signal(signal.SIGTERM)

Trainer.advance = advance
runpy.run_module("jaxseg", run_name="__main__")
"""


def _record_runs(release: Path, run_format: int, folder: Path) -> dict[str, Any]:
    def python(*arguments: str, status: int = 0) -> None:
        # With GLIBC_TUNABLES set, a command does not restart itself.
        environment = os.environ | _ENVIRONMENT | {"PYTHONPATH": str(release), "GLIBC_TUNABLES": ""}
        if subprocess.run([sys.executable, *arguments], cwd=folder, env=environment).returncode != status:
            sys.exit(f"{arguments[2:]} did not end with status {status}")

    python("-c", _WRITE_PHANTOMS)
    runs = {}
    for name, settings in _SETTINGS[run_format].items():
        train = f"train --config {name}.py --data data --steps {_STEPS} --set {settings}".split()
        predict = f"predict data --model {name}/finished --out {name}/masks".split() + ["--raw"] * (run_format > 1)
        python("-c", _STOP_TRAINING, *train, "--out", f"{name}/unfinished", status=143)
        shutil.copytree(folder / name / "unfinished", folder / name / "finished")
        python("-m", "jaxseg", *train, "--out", f"{name}/finished")
        python("-m", "jaxseg", *predict)
        if json.loads((folder / name / "finished" / "config.json").read_text())["format"] != run_format:
            sys.exit(f"{release} does not write format {run_format}")
        masks = (folder / name / "masks").glob("*.nii.gz")
        if not all(nifti.read_labels(mask).values.any() for mask in masks):
            sys.exit(f"{name} predicts an empty mask, which a broken model would match")
        runs[name] = {"train": train, "stopped_at": _STOP, "predict": predict}
    return runs


def pack(folder: Path, archive: Path) -> None:
    def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return None if Path(member.name).name in _LEFT_OUT else member

    for marker in folder.rglob("commit_success.txt"):
        marker.write_text("")  # Orbax looks only for the file, and writes the absolute path into it.
    with tarfile.open(archive, "w:xz") as packed:
        for path in sorted(folder.iterdir()):
            packed.add(path, path.name, filter=anonymous)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("release", type=Path, help="a checkout of the release")
    parser.add_argument("format", type=int, choices=_SETTINGS, help="the format of its runs")
    args = parser.parse_args()
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=args.release, text=True).strip()
    FIXTURES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        runs = _record_runs(args.release.resolve(), args.format, Path(folder))
        pack(Path(folder), FIXTURES / f"format{args.format}.tar.xz")
    described = {"commit": commit, "environment": _ENVIRONMENT, "runs": runs}
    (FIXTURES / f"format{args.format}.json").write_text(json.dumps(described, indent=1) + "\n")


if __name__ == "__main__":
    main()
