"""Make harder data sets from public scans, in nnU-Net's layout. Their labels are generated, not drawn.

python -m tools.hard_sets thinned DATA OUT --mm 5
python -m tools.hard_sets painted GLIOMAS OUT --masks MS_MASKS
python -m tools.hard_sets score OUT/val RUN/held_out
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import nibabel
import numpy as np
import scipy

from jaxseg.commands import cli
from jaxseg.data import codings, resampling
from jaxseg.data.cases import Case
from jaxseg.data.layouts import find_dataset
from jaxseg.data.task import Coding
from jaxseg.metrics.masks import components

_CONTRASTS = {"flair": (0.25, 0.7), "t2": (0.25, 0.7), "t1": (-0.08, -0.25)}
"""Of the faintest and the plainest painted lesion, over the tissue that it covers."""
_LEAST_MM3 = 10
_LESIONS = (10, 60)
"""The fewest and the most in half a brain."""


def _load(path: Path) -> tuple[np.ndarray, np.ndarray]:
    image = nibabel.as_closest_canonical(nibabel.load(path))
    return image.get_fdata(dtype=np.float32), image.affine


def _write(out: Path, case: str, images: Sequence[np.ndarray], label: np.ndarray, affine: np.ndarray) -> None:
    files = {f"imagesTr/{case}_{number:04}": np.float32(image) for number, image in enumerate(images)}
    for name, values in (files | {f"labelsTr/{case}": np.uint8(label)}).items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        nibabel.save(nibabel.Nifti1Image(values, affine), out / f"{name}.nii.gz")


def _describe(out: Path, channels: Sequence[str], coding: Coding) -> None:
    labels = {"background": 0} | {name: own[0] if len(own) == 1 else own for name, own in coding.regions}
    description: dict[str, object] = {"channel_names": dict(enumerate(channels)), "labels": labels}
    if any(len(own) > 1 for _, own in coding.regions):
        inner = [
            {k for _, other in coding.regions if len(other) < len(own) for k in other} for _, own in coding.regions
        ]
        description["regions_class_order"] = [
            min({*own} - rest) for (_, own), rest in zip(coding.regions, inner, strict=True)
        ]
    count = len(list(out.glob("labelsTr/*")))
    (out / "dataset.json").write_text(json.dumps(description | {"numTraining": count, "file_ending": ".nii.gz"}))


def thinned(data: Path, out: Path, millimetres: float) -> None:
    """Each axial slab becomes one slice: the mean of its intensities, and its commonest class."""
    dataset = find_dataset(data)
    assert dataset.coding
    for case in dataset.cases:
        assert case.label
        values, affine = _load(case.label)
        step = max(round(millimetres / np.linalg.norm(affine[:3, 2])), 1)

        def slabs(volume: np.ndarray, step: int = step) -> np.ndarray:
            return volume[:, :, : volume.shape[2] // step * step].reshape(*volume.shape[:2], -1, step).mean(3)

        classes = codings.decode(values.astype(int), dataset.coding, case.label)
        label = np.argmax([slabs(classes == k) for k in range(len(dataset.coding.classes))], 0)
        images = [slabs(_load(case.channels[name])[0]) for name in dataset.channels]
        _write(out, case.id, images, label, affine @ resampling.zoom((1, 1, step), (1, 1, 1)))
    _describe(out, dataset.channels, dataset.coding)


def _shapes(path: Path) -> Iterator[np.ndarray]:
    """Each lesion of a mask, at 1 mm and with room for a soft edge."""
    mask, affine = _load(path)
    shape = np.round(mask.shape * nibabel.affines.voxel_sizes(affine)).astype(int)
    numbers, _ = components(resampling.linear(mask, resampling.zoom(mask.shape, shape), shape) >= 0.5)
    for number, box in enumerate(scipy.ndimage.find_objects(numbers), 1):
        yield np.pad(numbers[box] == number, 2)


def _paint(case: Case, title: str, shapes: Sequence[np.ndarray], out: Path, rng: np.random.Generator) -> None:
    assert case.label
    (tumour, affine), images = _load(case.label), {name: _load(case.channels[name])[0] for name in _CONTRASTS}
    left = np.arange(len(tumour))[:, None, None] < scipy.ndimage.center_of_mass(images["t1"] > 0)[0]
    side = min(left, ~left, key=lambda side: np.count_nonzero(tumour * side))
    brain = side & (images["t1"] > 0) & ~scipy.ndimage.maximum_filter(tumour > 0, 7)
    deep = scipy.ndimage.minimum_filter(brain, 9)
    white = deep & (scipy.ndimage.gaussian_filter(images["t1"], 1) > np.median(images["t1"][brain]))
    places, label = np.argwhere(white), np.zeros(brain.shape, bool)
    weights = {name: np.zeros(brain.shape, np.float32) for name in images}
    for index in rng.integers(len(shapes), size=rng.integers(*_LESIONS)):
        shape, plainness = shapes[index], rng.uniform()
        for corner in places[rng.integers(len(places), size=50)] - np.array(shape.shape) // 2:
            box = tuple(map(slice, corner, corner + shape.shape))
            if white[box].shape == shape.shape and white[box][shape].mean() > 0.7 and not label[box].any():
                label[box] = shape & brain[box]
                for name, (faint, plain) in _CONTRASTS.items():
                    weights[name][box] += (faint + plainness * (plain - faint)) * scipy.ndimage.gaussian_filter(
                        1.0 * shape, 0.7
                    )
                break
    _write(out, title, [images[name] * (1 + weights[name]) * brain for name in images], label, affine)


def painted(data: Path, out: Path, masks: Path) -> None:
    """The healthy half of each brain, with lesions' shapes painted in. train/ and val/ share no brain and no shape."""
    cases, patients, rng = find_dataset(data).cases, sorted(masks.glob("*.nii*")), np.random.default_rng(0)
    for side, held_out in (("train", False), ("val", True)):
        shapes = [shape for k, path in enumerate(patients) if (k % 3 == 2) == held_out for shape in _shapes(path)]
        for k in (k for k in range(len(cases)) if (k % 3 == 2) == held_out):
            _paint(cases[k], f"painted{k:03}", shapes, out / side, rng)
        _describe(out / side, list(_CONTRASTS), codings.CODINGS["binary"])


def lesion_f1(data: Path, predictions: Path) -> float:
    """Over all cases together. Smaller lesions, true or predicted, count neither way."""
    found = missed = false = 0
    for case in find_dataset(data).cases:
        assert case.label
        (truth, affine), (guess, _) = _load(case.label), _load(predictions / f"{case.id}.nii.gz")
        least = _LEAST_MM3 / abs(np.linalg.det(affine))
        touched = []
        for one, other in ((truth, guess), (guess, truth)):
            numbers, sizes = components(one > 0)
            touched.append(np.isin(np.flatnonzero(sizes > least), numbers[other > 0]))
        found, missed, false = found + touched[0].sum(), missed + (~touched[0]).sum(), false + (~touched[1]).sum()
    return 2 * found / (2 * found + missed + false)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.hard_sets", description=__doc__)
    parser.add_argument("kind", choices=("thinned", "painted", "score"))
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path, help="a new folder; to score, the predictions")
    parser.add_argument("--mm", type=float, default=5, help="thinned: the slices' thickness")
    parser.add_argument("--masks", type=Path, default=Path("ms_masks"), help="painted: a folder of lesion masks")
    args = parser.parse_args()
    if args.kind == "thinned":
        thinned(args.data, args.out, args.mm)
    elif args.kind == "painted":
        painted(args.data, args.out, args.masks)
    else:
        print(f"F1 for lesions over {_LEAST_MM3} mm³: {lesion_f1(args.data, args.out):.3f}")
    return 0


if __name__ == "__main__":
    cli.run(main)
