"""Generated brains with tumours, for the demo, the benchmark and the tests."""

from pathlib import Path

import numpy as np

from jaxseg.data import boxes, codings, intensities
from jaxseg.data.cases import BRATS_CHANNELS
from jaxseg.data.channels import Channel
from jaxseg.data.task import Subject, Task
from jaxseg.data.traits import Traits

TASK = Task(BRATS_CHANNELS, codings.CODINGS["brats2017"], (1.0, 1.0, 1.0), "flair")

# Each healthy mimic looks like the tumour in some channels, so that only their combination finds it.
# The first four are in the order of the task's classes.
_TISSUES = {  # flair, t1, t1ce, t2
    "white matter": (1.0, 1.0, 1.0, 1.0),
    "necrosis": (1.5, 0.45, 0.45, 2.2),
    "oedema": (1.9, 0.8, 0.8, 1.8),
    "enhancing": (1.7, 0.75, 1.9, 1.6),
    "grey matter": (1.15, 0.8, 0.85, 1.2),
    "fluid": (0.4, 0.4, 0.4, 2.2),
    "bright spot": (1.9, 1.25, 1.25, 0.85),
    "vessel": (0.8, 0.9, 1.9, 0.7),
}
_NOISE = 0.08


def subject(seed: int, shape: tuple[int, int, int] = (48, 48, 48)) -> Subject:
    """A phantom of exactly `shape`, whose brain nearly fills it."""
    channels, brain, label = _generate(seed, shape)
    counts = intensities.count_classes(label, brain, len(TASK.coding.classes))
    image = intensities.standardise(channels, brain)
    named = {name: Channel(values, kind="brain") for name, values in zip(TASK.channels, channels, strict=True)}
    traits = Traits.of(named, image, brain, TASK.spacing, dict.fromkeys(named, TASK.spacing))
    return Subject(_name(seed), image, brain, label, counts, traits)


def write(folder: Path, count: int, shape: tuple[int, int, int] = (48, 48, 48), seed: int = 0) -> None:
    """Write the phantoms of `count` seeds from `seed` on, as BraTS 2018 stores its cases."""
    from jaxseg.data import nifti  # phantoms in memory need no nibabel

    lps = np.array([[-1.0, 0, 0, 0], [0, -1, 0, shape[1] - 1], [0, 0, 1, 0], [0, 0, 0, 1]])
    for own_seed in range(seed, seed + count):
        channels, _, label = _generate(own_seed, shape)
        volumes = {**dict(zip(TASK.channels, channels, strict=True)), "seg": codings.encode(label, TASK.coding)}
        name = _name(own_seed)
        for suffix, volume in volumes.items():
            nifti.write(Path(folder) / name / f"{name}_{suffix}.nii.gz", volume[::-1, ::-1], lps)


def _name(seed: int) -> str:
    return f"phantom_{seed:03d}"


def _generate(seed: int, shape: tuple[int, int, int]) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    depth = _distance(shape, np.zeros(3), rng.uniform(0.88, 0.98, 3))
    brain = depth < 1

    direction = rng.normal(size=3)
    centre = direction / np.linalg.norm(direction) * rng.uniform(0.25, 0.5)
    tumour = _distance(shape, centre, rng.uniform(0.8, 1.25, 3)) + 0.07 * _smooth(rng, shape, 8)
    share, core = rng.uniform(0.05, 0.09), rng.uniform(0.35, 0.5)
    label = np.zeros(shape, np.uint8)
    for name, part in (("oedema", 1), ("enhancing", core), ("necrosis", core * rng.uniform(0.3, 0.45))):
        label[_lowest(tumour, share * part, brain)] = TASK.coding.classes.index(name)

    names, tissue = list(_TISSUES), label.copy()
    spots = _smooth(rng, shape, 10)
    ventricles = _distance(shape, rng.uniform(-0.05, 0.05, 3), np.array([0.6, 1.0, 0.6]))
    for name, field, part in (
        ("fluid", ventricles + 0.08 * _smooth(rng, shape, 8), 0.08),
        ("bright spot", spots, 0.1),
        ("vessel", -spots, 0.025),
        ("grey matter", 0.12 * _smooth(rng, shape, 12) - depth, 0.5),
    ):
        tissue[_lowest(field, part, brain & (tissue == 0))] = names.index(name)

    channels = []
    for means in np.array(list(_TISSUES.values()), np.float32).T:
        means = means * rng.uniform(0.95, 1.05, means.shape).astype(np.float32)
        bias, gain = 1 + 0.06 * _smooth(rng, shape, 3), rng.uniform(300, 900)
        channel = np.zeros(shape, np.int16)
        for slab in boxes.slabs(shape):
            inside = brain[slab]
            values = means[tissue[slab][inside]] * bias[slab][inside]
            values += _NOISE * rng.standard_normal(values.size, np.float32)
            channel[slab][inside] = np.maximum(gain * values, 1)
        channels.append(channel)
    return channels, brain, label


def _lowest(field: np.ndarray, share: float, among: np.ndarray) -> np.ndarray:
    """The `share` of the voxels in `among` where `field` is lowest."""
    inside = field[among]
    return among & (field <= np.quantile(inside[:: 1 + inside.size // 50_000], share))


def _distance(shape: tuple[int, int, int], centre: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """The distance from `centre` in units of `radii`, with the volume spanning -1 to 1."""
    axes = zip(shape, centre, radii, strict=True)
    x, y, z = np.ix_(*(np.square((np.linspace(-1, 1, n) - c) / r).astype(np.float32) for n, c, r in axes))
    return np.sqrt(x + y + z)


def _smooth(rng: np.random.Generator, shape: tuple[int, int, int], knots: int) -> np.ndarray:
    """A random field of unit variance with about `knots` bumps along each axis."""
    field = rng.standard_normal((knots,) * 3, np.float32)
    for length in shape:
        weights = np.exp(-np.square(np.arange(knots)[:, None] - np.linspace(0, knots - 1, length)))
        field = np.tensordot(field, (weights / np.linalg.norm(weights, axis=0)).astype(np.float32), (0, 0))
    return field
