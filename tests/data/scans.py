"""Small scans written and read by nibabel alone, as a reference for jaxseg's own reading and writing."""

import json

import nibabel as nib
import numpy as np
from scipy.spatial.transform import Rotation

from jaxseg.data import layouts, prepare
from jaxseg.data.subjects import load_subject

SHAPE = (14, 17, 11)
CHANNELS = ("flair", "t1", "t1ce", "t2")
NAMES_2023 = {"flair": "t2f", "t1": "t1n", "t1ce": "t1c", "t2": "t2w"}
EYE = np.eye(4)
BOX = (slice(2, 13), slice(1, 14), slice(3, 10))


def head(seed=0):
    """Four noisy channels that fill BOX, and three off-centre classes."""
    rng = np.random.default_rng(seed)
    channels = {name: np.zeros(SHAPE, np.int16) for name in CHANNELS}
    for channel in channels.values():
        channel[BOX] = rng.integers(50, 900, channel[BOX].shape)
    classes = np.zeros(SHAPE, np.uint8)
    classes[3:9, 3:11, 4:9], classes[3:6, 3:7, 4:9], classes[3:6, 7:11, 4:7] = 2, 1, 3
    return channels, classes


def oblique(spacing=(1.0, 1.0, 1.0), origin=(-31.5, 12.25, 7.0)):
    rotation = Rotation.from_euler("xyz", [12, -7, 20], degrees=True).as_matrix()
    return nib.affines.from_matvec(rotation * spacing, origin)


def save(path, array, affine=EYE):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(array, affine, dtype=array.dtype), path)
    return path


def voxels(path):
    return np.asanyarray(nib.load(path).dataobj)


def reorient(path, orientation):
    nib.save(nib.load(path, mmap=False).as_reoriented(np.array(orientation)), path)


def brats(root, case="Brats18_X_1_1", *, values=(0, 1, 2, 4), affine=EYE, ending=".nii.gz", seed=0):
    """Write a case folder, with the file names of 2023 if the id has that style. Returns the paths by role."""
    channels, classes = head(seed)
    volumes = {**channels, "seg": np.array(values, np.uint8)[classes]}
    suffixes = {role: f"-{NAMES_2023.get(role, role)}" if "-" in case else f"_{role}" for role in volumes}
    return {role: save(root / case / f"{case}{suffixes[role]}{ending}", volumes[role], affine) for role in volumes}


def decathlon(root):
    channels, classes = head()
    save(root / "imagesTr/BRATS_001.nii.gz", np.stack(list(channels.values()), -1).astype(np.float32))
    save(root / "labelsTr/BRATS_001.nii.gz", np.array([0, 2, 1, 3], np.uint8)[classes])
    (root / "imagesTr/._BRATS_001.nii.gz").write_bytes(b"resource fork")
    description = {
        "modality": {"0": "FLAIR", "1": "T1w", "2": "t1gd", "3": "T2w"},
        "labels": {"0": "background", "1": "edema", "2": "non-enhancing tumor", "3": "enhancing tumour"},
    }
    (root / "dataset.json").write_text(json.dumps(description))


def nnunet(root, labels=None):
    channels, classes = head()
    names = ["T1", "T1ce", "T2", "Flair"]
    for index, name in enumerate(names):
        save(root / f"imagesTr/one_{index:04d}.nii.gz", channels[name.lower()])
    save(root / "labelsTr/one.nii.gz", np.array([0, 2, 1, 3], np.uint8)[classes])
    labels = labels or {"background": 0, "whole_tumor": [1, 2, 3], "tumor_core": [2, 3], "enhancing_tumor": [3]}
    description = {"channel_names": dict(enumerate(names)), "labels": labels, "file_ending": ".nii.gz"}
    (root / "dataset.json").write_text(json.dumps(description))


def first_case(path, coding=None):
    dataset = layouts.find_dataset(path, coding=coding)
    return dataset.cases[0], prepare.plan_task(dataset.cases, dataset)


def subject(path, coding=None):
    case, task = first_case(path, coding)
    return load_subject(case, task, task.coding)


def expected_image(channels):
    inside = np.stack([channel[BOX] for channel in channels.values()], -1).astype(np.float64)
    return (inside - inside.mean((0, 1, 2))) / inside.std((0, 1, 2))
