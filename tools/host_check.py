"""Measure whether the host would keep up with a fast card, for which a network of one layer stands in.

python -m tools.host_check --data brats2018/ [--model QUICK_RUN]

The subjects are links to the cases in `--data`, so they are read from the system's file cache and not from its disk.
Every time is that of a whole process, with warm caches and the commands' settings. The one layer finds about a hundred
times as many specks as a trained network does, so its clean-up is timed apart, on fewer scans.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import mean

import numpy as np

from jaxseg.commands import cli
from jaxseg.data import nifti, prepare, restore
from jaxseg.data.cases import Case
from jaxseg.data.files import cores
from jaxseg.data.layouts import find_dataset
from jaxseg.data.task import Task

CONFIG = Path(__file__).with_name("one_layer.py")
SAMPLERS = {"Balanced": 8, "BaseASS": 4}
"""How many epochs each is given."""
_EPOCH_STEPS = 60
_WARMING_EPOCHS = 2
"""The first compiles the step, and the second the error maps."""


def link(data: Path, folder: Path, count: int) -> Path:
    for number, case in zip(range(count), itertools.cycle(find_dataset(data).cases)):
        (own := folder / f"case_{number:04d}").mkdir(parents=True)
        for name, path in (*case.channels.items(), ("seg", case.label)):
            assert path
            (own / f"{own.name}_{name}.nii{'.gz' * (path.suffix == '.gz')}").symlink_to(path.resolve())
    return folder


def copy_files(data: Path, out: Path, prepared: bool) -> None:
    """Read each case and write a mask for it, on every core and without JAX; `prepared` as a network needs, or not."""
    cli.tune_for_scans()
    dataset = find_dataset(data)
    assert dataset.coding
    spacing = nifti.read_header(dataset.cases[0].channels[dataset.channels[0]]).grid.ras.spacing
    task = Task(dataset.channels, dataset.coding, (spacing[0], spacing[1], spacing[2]), dataset.channels[0])

    def copy(case: Case) -> None:
        if prepared:
            scan = prepare.load_scan(case, task)
            mask, like = restore.labels_on_grid(scan.brain.view(np.uint8), scan), scan.frame.header
        else:
            for like in prepare.read_headers(case, task.channels).values():
                (volume,) = nifti.read_volumes(like)
            mask = (volume != 0).view(np.uint8)
        nifti.write(out / f"{case.id}.nii.gz", mask, like)

    with ThreadPoolExecutor(cores()) as threads:
        list(threads.map(copy, dataset.cases))


def _seconds(module: str, *arguments: object) -> float:
    start, command = time.monotonic(), [sys.executable, "-m", module, *map(str, arguments)]
    environment = os.environ | ({} if module == "jaxseg" else {"OPENBLAS_NUM_THREADS": "1"})  # NumPy is imported first.
    ended = subprocess.run(command, capture_output=True, text=True, env=environment)
    if ended.returncode:
        sys.exit(ended.stderr)
    return time.monotonic() - start


def _training(data: Path, work: Path, subjects: int, pool_gb: float) -> None:
    from jaxseg.storage.run_folder import RunFolder

    cases, coding = link(data, work / "subjects", subjects), find_dataset(data).coding
    assert coding
    for name, epochs in SAMPLERS.items():
        options = "--config", CONFIG, "--data", cases, "--labels", coding.name, "--fold", "all", "--out", work / name
        settings = [f"sampler={name}", f"sampler.steps_per_epoch={_EPOCH_STEPS}", f"pool_gb={pool_gb}"]
        _seconds("jaxseg", "train", *options, "--steps", epochs * _EPOCH_STEPS, "--set", *settings)
        log = [line for line in RunFolder(work / name).records() if line["kind"] == "train"]
        shares = [line["waiting"] for line in log[_WARMING_EPOCHS:]]
        length = mean(np.diff([line["seconds"] for line in log[_WARMING_EPOCHS - 1 :]]))
        print(f"{name}: the devices wait {mean(shares):.1%} of an epoch of {length:.1f} s, at most {max(shares):.1%}")


def _prediction(data: Path, work: Path, count: int) -> None:
    cases = link(data, work / "scans", count)
    predict = partial(_seconds, "jaxseg", "predict", "--model", work / "Balanced", "--config", CONFIG, "--out")
    predict(work / "warm", *sorted(cases.iterdir())[: cores()])
    seconds = predict(work / "raw", cases, "--raw")
    print(f"predict --raw: {seconds:.1f} s for {count} scans")
    for how, name in (("prepared", "Reading, preparing and writing"), ("unpacked", "Only unpacking and packing")):
        alone = _seconds(__spec__.name, "--data", cases, "--copy", how, "--out", work / how)
        print(f"{name} them: {alone:.1f} s; predict takes {seconds / alone:.2f} times that")
    few = sorted(cases.iterdir())[: count // 8]
    extra = predict(work / "cleaned", *few) - predict(work / "few", *few, "--raw")
    print(f"Cleaning up the one layer's specks adds {extra / len(few):.2f} s a scan")


def _start(data: Path, work: Path, model: Path) -> None:
    case = link(data, work / "scan", 1)
    _, *times = (_seconds("jaxseg", "predict", case, "--model", model, "--out", work / f"start {n}") for n in range(4))
    print(f"One scan with {model}: {min(times):.2f} s, at most {max(times):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="a few labelled BraTS cases")
    add("--model", type=Path, help="also time one scan with this model, from the process's start")
    add("--subjects", type=int, default=1250)
    add("--pool-gb", type=float, default=4.0)
    add("--scans", type=int, default=160)
    add("--copy", choices=("prepared", "unpacked"), help=argparse.SUPPRESS)
    add("--out", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.copy:
        return copy_files(args.data, args.out, args.copy == "prepared")
    with tempfile.TemporaryDirectory() as work:
        _training(args.data, Path(work), args.subjects, args.pool_gb)
        _prediction(args.data, Path(work), args.scans)
        if args.model:
            _start(args.data, Path(work), args.model)


if __name__ == "__main__":
    cli.run(main)
