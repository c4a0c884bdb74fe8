"""Run folders as training leaves them, with made-up numbers."""

import json

import numpy as np
import pytest

from jaxseg.data import records
from jaxseg.data.task import Coding, Task

TUMOUR = Task(
    ("t1", "t1ce", "t2", "flair"),
    Coding(
        "brats2017",
        ("background", "necrosis", "oedema", "enhancing"),
        (0, 1, 2, 4),
        (("WT", (1, 2, 3)), ("TC", (1, 3)), ("ET", (3,))),
    ),
    (1.0, 1.0, 1.0),
    "t1",
)


def counts_with_dice(dice, classes):
    """Each lesion class loses as many voxels to background as it gains, so every region has this Dice."""
    counts = np.diag([10**6] + [round(1000 * dice)] * (classes - 1))
    counts[0, 1:] = counts[1:, 0] = 1000 - round(1000 * dice)
    return counts.tolist()


def axial_slice(task, rng, shift=0):
    """An oval head whose lesion lies to the patient's right and front."""
    x, y = np.mgrid[:56, :68]
    label = np.zeros(x.shape, np.uint8)
    for index in range(1, len(task.coding.classes)):
        label[np.hypot(x - 36 - shift, y - 44) < 12 / index] = index
    brain = np.hypot((x - 28) / 26, (y - 34) / 32) < 1
    image = (rng.normal(0, 0.3, (*x.shape, len(task.channels))) + label[..., None]) * brain[..., None]
    return {"image": image.astype(np.float16), "label": label}


def log_lines(task, rng, epochs, validated, schedule, seconds):
    classes = len(task.coding.classes)
    for epoch in range(1, epochs + 1):
        common = {"step": 60 * epoch, "epoch": epoch, "seconds": seconds * epoch / epochs}
        for kind in ("train", "validation") if validated else ("train",):
            dice = {name: rng.uniform(0.8, 0.9) * epoch / (epoch + 3) for name, _ in task.coding.regions}
            line = {"kind": kind, **common, "loss": rng.uniform(0.9, 1.1) / epoch**0.5, "dice": dice}
            if kind == "train":
                line["penalty"] = 0.01
                line["patches_per_second"] = 1.0 if epoch == 1 else 4.0
                line["centres"] = rng.multinomial(600, [1 / classes] * classes).tolist()
                line["voxels"] = rng.dirichlet([900] + [20] * (classes - 1)).tolist()
                line["schedule"] = {"p": 0.9**epoch} if schedule else {}
            yield line
    yield {"kind": "final", **common, "dice": {}}


def write_run(
    folder,
    *,
    name="basass",
    dice=None,
    task=TUMOUR,
    epochs=3,
    error_epochs=(),
    schedule=False,
    seconds=90,
    steps=None,
    **config,
):
    """`dice` gives each held-out case's score."""
    dice = {"a": 0.9, "b": 0.8, "c": 0.4} if dice is None else dice
    rng = np.random.default_rng(list(folder.name.encode()))
    (folder / "slices").mkdir(parents=True)
    description = {
        "format": 1,
        "name": name,
        "config": {"sampler": {"type": "jaxseg.sampling.samplers.BaseASS", "patch": 64}, "published": None} | config,
        "seed": 0,
        "steps": steps,
        "minutes": None,
        "config_code": None,
        "task": records.describe(task),
        "split": {"train": sorted({*"abcde"} - dice.keys()), "val": list(dice)},
        "versions": {"jax": "0.10.0"},
        "devices": ["cpu", "cpu"],
    }
    (folder / "config.json").write_text(json.dumps(description))
    lines = log_lines(task, rng, epochs, bool(dice), schedule, seconds)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    cases = {case: counts_with_dice(score, len(task.coding.classes)) for case, score in dice.items()}
    (folder / "validation.json").write_text(json.dumps({"cases": cases}))
    for epoch in error_epochs:
        arrays = axial_slice(task, rng)
        error = (arrays["label"] > 0) * rng.uniform(size=arrays["label"].shape) ** (epoch / 5)
        np.savez(folder / "slices" / f"error_{epoch:04}.npz", **arrays, error=error.astype(np.float16))
    ranked = sorted(dice, key=dice.get, reverse=True)
    for shift, (rank, index) in enumerate({"best": 0, "median": len(ranked) // 2, "worst": -1}.items() if dice else ()):
        prediction = axial_slice(task, rng, 3 * shift)["label"]
        np.savez(folder / "slices" / f"{rank}.npz", **axial_slice(task, rng), case=ranked[index], prediction=prediction)
    return folder


@pytest.fixture
def make_run(tmp_path):
    return lambda folder="run", **options: write_run(tmp_path / folder, **options)


@pytest.fixture
def stroke():
    coding = Coding("isles", ("background", "infarct"), (0, 1), (("infarct", (1,)),))
    return Task(("dwi", "adc"), coding, (2.0, 1.0, 5.0), "dwi")
