"""Stripping and aligning, against the brains that the heads were made from."""

from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

from jaxseg.data import nifti, phantoms, prepare, restore, stripping
from jaxseg.data.intake import Intake
from jaxseg.data.traits import Profile
from jaxseg.errors import UserError
from tests.data import heads, scans

TWO_MM = np.diag([2.0, 2, 2, 1])


def dice(first, second):
    return 2 * np.sum(first & second) / (first.sum() + second.sum())


def taken(channels, training=None, affine=TWO_MM, mask=None, **options):
    """By a model of 2 mm that was trained on the scan `training`."""
    task = heads.task(channels, spacing=(2.0, 2.0, 2.0))
    profile = training and Profile.of([heads.scan(training, spacing=task.spacing).traits])
    headers = {name: nifti.header_in_memory(array, affine, name) for name, array in channels.items()}
    intake = Intake([SimpleNamespace(task=task, profile=profile)], **options)
    return intake.scan("x", prepare.Frame.of(headers, task), mask=mask and nifti.header_in_memory(*mask, "mask"))


def brain_of(scan):
    return restore.labels_on_grid(scan.brain, scan) > 0


@pytest.fixture(scope="module")
def stripped(tmp_path_factory):
    phantoms.write(folder := tmp_path_factory.mktemp("one"), 1, (36, 42, 34))
    return heads.phantom(folder / "phantom_000", 7)[0]


@pytest.fixture(scope="module")
def glioma(real_data):
    """At 2 mm. Its tumour is large, and reaches the surface."""
    folder = real_data / "brats2018/train/Brats18_TCIA01_201_1"
    images = {name: nib.load(folder / f"{folder.name}_{name}.nii.gz") for name in (*scans.CHANNELS, "seg")}
    arrays = {name: np.asarray(image.dataobj)[-20:20:-2, ::-2, ::2] for name, image in images.items()}
    return arrays, arrays.pop("seg") > 0


def test_a_scan_that_needs_nothing_is_as_in_training(stripped, caplog):
    head, _ = heads.skulled(stripped, 1.5, 2)
    for channels in (stripped, head):
        got, want = taken(channels, channels), heads.scan(channels, spacing=(2.0, 2.0, 2.0))
        np.testing.assert_array_equal(got.image, want.image)
    assert not caplog.text


@pytest.mark.parametrize(("name", "grid"), [("t2", "flair"), ("flair", "t1ce")])
def test_a_moved_channel_goes_back_to_the_others(stripped, name, grid, caplog):
    channels = stripped | {name: heads.moved(stripped[name], (1.5, -2, 0), (3, 0, -4))}
    scan, inner = taken(channels), ndimage.binary_erosion(stripped["t1"] != 0, iterations=2)
    values = restore.map_on_grid(scan.image[..., scans.CHANNELS.index(name)].astype(np.float32), scan, 0)
    before, after = (np.corrcoef(each[inner], stripped[name][inner])[0, 1] for each in (channels[name], values))
    assert before < 0.8 and after > 0.9 and scan.frame.channel == grid
    assert caplog.text.count("aligned") == 1 and f"aligned {name} to {grid}" in caplog.text
    assert taken(channels, align=False).brain.sum() > scan.brain.sum()


def test_a_glioma_keeps_its_brain_and_its_tumour(glioma, caplog):
    channels, tumour = glioma
    head, brain = heads.skulled(channels, 2, 3)
    head["t1ce"] = heads.moved(head["t1ce"], (0, 1.5, 2), (4, 3, 0))
    scan = taken(head, channels)
    assert dice(brain_of(scan), brain) > 0.96 and brain_of(scan)[tumour].mean() > 0.99 and scan.traits.kind == "brain"
    assert "aligned t1ce" in caplog.text and "stripped its skull" in caplog.text


def test_one_shaded_channel_in_thick_slices_with_a_neck_and_a_dark_cyst(glioma):
    head, brain = heads.skulled({"t1": np.pad(glioma[0]["t1"], ((0, 0), (0, 0), (30, 0)))}, 2.5, 3)
    centre, level = np.argwhere(brain).mean(0) - np.array(brain.shape) / 2, np.median(head["t1"][brain])
    neck = heads.ball((25, 30, 35), np.add(centre, (0, 0, -50)), brain.shape) & ~ndimage.binary_dilation(
        brain, iterations=1
    )
    cyst = heads.ball(9, np.add(centre, (27, -5, 6)), brain.shape) & brain
    values = np.select([neck, cyst], [0.9 * level, 0.3 * level], head["t1"]) * np.linspace(0.75, 1.25, 120)[:, None]
    found = stripping.brain({"t1": ndimage.uniform_filter1d(values, 3, 2)})
    assert dice(found, brain) > 0.93 and found[cyst].mean() > 0.85 and found[neck].mean() < 0.05


def test_a_template_loses_the_letters_that_stick_out_of_it_and_little_else(real_data, glioma):
    image = nib.load(real_data / "nifti/orientations/AIL.nii.gz")
    values = np.asarray(image.dataobj)
    brain = brain_of(taken({"t1": values}, {"t1": glioma[0]["t1"]}, image.affine))
    letters = ndimage.binary_opening(values == values.max(), np.ones((2, 2, 2)))
    assert brain[(values > 0.5 * np.median(values[brain])) & ~ndimage.binary_dilation(letters)].mean() > 0.98
    assert 0.4 < brain[letters].mean() < 0.8


def test_a_failed_strip_is_refused_unless_allowed(stripped, caplog):
    head, _ = heads.skulled({"t1": np.pad(stripped["t1"][::2, ::2, ::2], 2)}, 2, 2)
    with pytest.raises(UserError, match=r"could not be stripped, as .*give it a brain mask"):
        taken(head, stripped)
    assert taken(head, stripped, allow_unfamiliar=True).traits.kind.startswith("head")
    assert "could not be stripped" in caplog.text


def test_the_users_mask_on_any_grid(stripped):
    head, brain = heads.skulled(stripped, 1.5, 2)
    turned = nib.Nifti1Image(brain.astype(np.uint8), TWO_MM).as_reoriented(np.array([(2, -1), (0, 1), (1, -1)]))
    scan = taken(head, mask=(np.asarray(turned.dataobj), turned.affine))
    np.testing.assert_array_equal(scan.image, taken(stripped).image)
    with pytest.raises(UserError, match=r"mask: only .* ml of it lies on flair"):
        taken(head, stripped, mask=(heads.ball(5, shape=brain.shape), TWO_MM))


def test_a_map_of_lesions_is_not_taken_for_a_channel_that_moved(real_data, caplog):
    folder = real_data / "brats2018/train/Brats18_2013_11_1"
    scan, labels = (
        np.asarray(nib.load(folder / f"{folder.name}_{name}.nii.gz").dataobj)[::2, ::2, ::2] for name in ("t1ce", "seg")
    )
    taken({"t1ce": scan, "prior": np.float32(labels > 0)})
    assert "aligned" not in caplog.text


def test_what_has_no_solid_middle_is_refused():
    layers = heads.ball(28, shape=(60, 60, 60)) * np.where(np.arange(60) // 7 % 2, 1, 0.3)
    with pytest.raises(UserError, match="brain's shape"):
        stripping.brain({"t1": layers})
