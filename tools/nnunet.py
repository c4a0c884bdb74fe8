"""Train nnU-Net's 3d_fullres on a CPU for a given time, and predict one fold. Run it in a Python that has nnunetv2.

python -m tools.nnunet DATA OUT --fold 0 --minutes 60

DATA is in the Decathlon's layout or nnU-Net's, with a splits_final.json. The predictions go to OUT/held_out.
"""

import argparse
import json
import os
import shutil
import time
from pathlib import Path
from typing import Any

_DATASET, _CONFIGURATION = "Dataset001_Peer", "3d_fullres"
_PASSES_IN_A_STEP = 3
"""A patch takes about this many times as long to train on as to predict."""


def _prepare(data: Path, out: Path) -> None:
    """By nnU-Net's own conversion, planning and preprocessing."""
    from nnunetv2.dataset_conversion.convert_MSD_dataset import convert_msd_dataset
    from nnunetv2.experiment_planning import plan_and_preprocess_api as planning

    cores = len(os.sched_getaffinity(0))
    if "modality" in json.loads((data / "dataset.json").read_bytes()):
        source = shutil.copytree(data, out / "Task001_Peer", copy_function=shutil.copyfile)
        (source / "imagesTs").mkdir(exist_ok=True)
        convert_msd_dataset(str(source), 1, cores)
    else:
        shutil.copytree(data, out / "raw" / _DATASET)
    planning.extract_fingerprints([1], num_processes=cores)
    planning.plan_experiments([1])
    planning.preprocess([1], configurations=[_CONFIGURATION], num_processes=[cores])
    shutil.copyfile(data / "splits_final.json", out / "preprocessed" / _DATASET / "splits_final.json")


def _train(trainer: Any, end: float) -> int:
    """nnU-Net's steps, with its schedule's progress read from the clock. Leaves time to predict by `end`."""
    import torch

    trainer.on_train_start()
    trainer.network.to(memory_format=torch.channels_last_3d).train()
    passes = 2 ** len(trainer.inference_allowed_mirroring_axes) * len(trainer.do_split()[1])
    start, steps, progress = time.monotonic(), 0, 0.0
    while progress < 1:
        for group in trainer.optimizer.param_groups:
            group["lr"] = trainer.initial_lr * (1 - progress) ** 0.9
        # nnU-Net itself uses 16 bits only on a GPU.
        with torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported()):
            trainer.train_step(next(trainer.dataloader_train))
        steps, spent = steps + 1, time.monotonic() - start
        predicting = passes * spent / steps / trainer.batch_size / _PASSES_IN_A_STEP
        progress = spent / max(end - start - predicting, (end - start) / 2, 1e-9)
    trainer.on_train_end()
    return steps


def main() -> None:
    started = time.monotonic()
    parser = argparse.ArgumentParser(prog="python -m tools.nnunet", description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--fold", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=60)
    args = parser.parse_args()
    args.out.mkdir(parents=True)
    os.environ.update({f"nnUNet_{name}": str(args.out.resolve() / name) for name in ("raw", "preprocessed", "results")})

    import torch
    from nnunetv2.run.run_training import get_trainer_from_args

    _prepare(args.data, args.out)
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    trainer = get_trainer_from_args("1", _CONFIGURATION, args.fold, device=torch.device("cpu"))
    steps = _train(trainer, started + 60 * args.minutes)
    trainer.perform_actual_validation()
    shutil.move(Path(trainer.output_folder, "validation"), args.out / "held_out")
    dice = json.loads((args.out / "held_out" / "summary.json").read_bytes())["foreground_mean"]["Dice"]
    print(f"{steps} steps in {(time.monotonic() - started) / 60:.1f} minutes; mean Dice {dice:.4f}")


if __name__ == "__main__":
    main()
