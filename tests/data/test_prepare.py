import itertools
import tracemalloc
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

from jaxseg.data import codings, layouts, nifti, prepare, resampling, restore
from jaxseg.data.cases import Case
from jaxseg.data.codings import CODINGS
from jaxseg.data.subjects import load_subject
from jaxseg.data.task import Task
from jaxseg.errors import UserError
from tests.data import scans

ORIENTATIONS = [
    list(zip(axes, flips, strict=True))
    for axes in itertools.permutations(range(3))
    for flips in itertools.product((1, -1), repeat=3)
]
ONE_CHANNEL = Task(("t1",), CODINGS["binary"], (1.0, 1.0, 1.0), "t1")


def write_labels(path, labels, scan, coding):
    classes = restore.labels_on_grid(labels, scan)
    nifti.write(path, codings.encode(classes, coding), scan.frame.grid.affine, coding)
    return classes


def scan_of(path, task=ONE_CHANNEL):
    return prepare.load_scan(Case("x", "x", {"t1": path}), task)


def world(grid_affine, shape):
    return nib.affines.apply_affine(grid_affine, np.moveaxis(np.indices(shape), 0, -1))


@pytest.mark.parametrize("spacing", [(1.0, 1.5, 3.0), (0.8, 1.0, 2.0)], ids=["as stored", "resampled"])
def test_all_48_axis_orders_give_one_array_and_one_answer(tmp_path, spacing):
    channels, classes = scans.head()
    task = replace(ONE_CHANNEL, coding=CODINGS["brats2023"], spacing=spacing)
    results = []
    for orientation in ORIENTATIONS:
        for name, volume in (("t1.nii", channels["t1"]), ("seg.nii", classes)):
            scans.reorient(scans.save(tmp_path / name, volume, scans.oblique((1, 1.5, 3))), orientation)
        case = Case("x", "x", {"t1": tmp_path / "t1.nii"}, tmp_path / "seg.nii")
        scan, subject = prepare.load_scan(case, task), load_subject(case, task, task.coding)
        returned = write_labels(tmp_path / "out.nii.gz", subject.label, scan, task.coding)
        source, output = nib.load(case.label), nib.load(tmp_path / "out.nii.gz")
        np.testing.assert_array_equal(output.dataobj, returned)
        assert (output.shape, output.get_data_dtype(), output.dataobj.slope) == (source.shape, np.uint8, 1)
        for form, code in (output.get_sform(coded=True), output.get_qform(coded=True)):
            assert code > 0
            np.testing.assert_allclose(form, source.affine, atol=1e-4)
        assert scan.frame.grid.voxel_ml == pytest.approx(0.0045)
        results.append((scan.image, subject.label, nib.as_closest_canonical(output).get_fdata()))
    for result in results:
        np.testing.assert_equal(result, results[0])
    assert np.sum(results[0][2] != classes) <= (0 if spacing == (1, 1.5, 3) else 0.02 * np.count_nonzero(classes))


def test_channels_are_matched_by_name(tmp_path):
    scans.decathlon(tmp_path / "stacked")
    scans.brats(tmp_path / "apart")
    channels, _ = scans.head()
    for folder in ("stacked", "apart"):
        case, task = scans.first_case(tmp_path / folder)
        image = prepare.load_scan(case, replace(task, channels=("t2", "flair"))).image
        np.testing.assert_allclose(image, scans.expected_image(channels)[..., [3, 0]], atol=1e-3)


def test_rounding_noise_and_flips_within_a_case_change_nothing(tmp_path):
    paths = scans.brats(tmp_path, affine=scans.oblique(origin=(0, 0, 0)))
    before = scans.subject(tmp_path)
    scans.save(paths["t1"], scans.voxels(paths["t1"]).astype(np.float64), scans.oblique(origin=(0.0003, 0, 0)))
    scans.reorient(paths["t2"], ORIENTATIONS[21])
    scans.reorient(paths["seg"], ORIENTATIONS[38])
    after = scans.subject(tmp_path)
    np.testing.assert_equal((after.image, after.label), (before.image, before.label))


def test_a_shifted_channel_is_resampled_and_a_shifted_label_refused(tmp_path, caplog):
    paths = scans.brats(tmp_path)
    before = scans.subject(tmp_path)
    shifted = nib.affines.from_matvec(np.eye(3), (0, 0, 2))
    scans.save(paths["flair"], np.roll(scans.voxels(paths["flair"]), -2, axis=2), shifted)
    np.testing.assert_array_equal(scans.subject(tmp_path).image, before.image)
    assert "flair.nii.gz: resampled" in caplog.text

    scans.save(paths["flair"], scans.voxels(paths["flair"]), nib.affines.from_matvec(np.eye(3), (0, 0, 500)))
    with pytest.raises(UserError, match=r"flair\.nii\.gz: none of its tissue"):
        scans.subject(tmp_path)
    scans.brats(tmp_path)
    scans.save(paths["seg"], scans.voxels(paths["seg"]), shifted)
    with pytest.raises(UserError, match=r"seg\.nii\.gz.*\n.*0 0 1 2\]\n.*0 0 1 0\]"):
        scans.subject(tmp_path)


def test_channels_on_different_grids_meet_in_world_space(tmp_path):
    # Linear interpolation is exact for a ramp, so both channels must come out the same. Neither is skull-stripped.
    grids = {
        "dwi": (np.diag([-2.0, 2, 2, 1]), (9, 10, 8)),
        "flair": (scans.oblique((1, 1, 4), (-30, -30, -30)), (70, 70, 20)),
    }
    for name, (affine, shape) in grids.items():
        scans.save(tmp_path / f"a/a_{name}.nii", 500 + world(affine, shape) @ [1, 2, -3], affine)
    scans.save(tmp_path / "a/a_seg.nii", np.ones(grids["dwi"][1], np.uint8), grids["dwi"][0])
    case, task = scans.first_case(tmp_path)
    assert (task.grid_channel, task.spacing) == ("dwi", (2, 2, 2))
    scan = prepare.load_scan(case, task)
    assert scan.brain.shape == (9, 10, 8) and scan.brain.all()
    np.testing.assert_allclose(scan.image[..., 0], scan.image[..., 1], atol=4e-3)


def test_spacing_is_the_median_along_world_axes(tmp_path):
    for number, thickness in enumerate((2, 5, 6)):
        for path in scans.brats(tmp_path, f"Brats18_X_{number}_1", affine=np.diag([1, 1, thickness, 1])).values():
            scans.reorient(path, ORIENTATIONS[16 * number + 3])
    case, task = scans.first_case(tmp_path)
    assert task.spacing == (1, 1, 5)
    assert prepare.frame_of(case, task).shape == (14, 17, 4)


@pytest.mark.parametrize("shape", [(20, 9, 11), (5, 30, 23)])
def test_resampling_agrees_with_scipy_and_invents_no_labels(shape):
    channels, classes = scans.head()
    matrix = resampling.zoom(scans.SHAPE, shape)
    volume = channels["t1"].astype(float)
    expected = ndimage.zoom(volume, np.divide(shape, scans.SHAPE), order=1, mode="nearest", grid_mode=True)
    np.testing.assert_allclose(resampling.linear(channels["t1"], matrix, shape), expected, atol=1e-3)
    assert set(np.unique(resampling.labels(np.where(classes, 3, 0).astype(np.uint8), matrix, shape))) == {0, 3}


def test_maps_return_to_their_place_in_the_world(tmp_path):
    path = scans.save(tmp_path / "t1.nii", scans.head()[0]["t1"], scans.oblique((1, 2, 3)))
    scans.reorient(path, ORIENTATIONS[29])
    scan = scan_of(path, replace(ONE_CHANNEL, spacing=(0.5, 0.5, 0.5)))
    centres = scans.oblique((1, 2, 3)) @ nib.affines.from_matvec(
        np.diag([1 / 2, 1 / 4, 1 / 6]), [-1 / 4, -3 / 8, -5 / 12]
    )
    nifti.write(
        tmp_path / "map.nii.gz",
        restore.map_on_grid(world(centres, (28, 68, 66))[scan.box], scan, -99),
        scan.frame.grid.affine,
    )
    source, inside = nib.load(path), scans.voxels(path) != 0
    expected = np.where(inside[..., None], world(source.affine, source.shape), -99)
    np.testing.assert_allclose(scans.voxels(tmp_path / "map.nii.gz"), expected, atol=1e-3)


def test_a_size_that_only_resampling_makes_absurd_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"t1\.nii.*1400×1700×1100 voxels, outside the limit"):
        scan_of(scans.save(tmp_path / "t1.nii", scans.head()[0]["t1"], np.diag([100, 100, 100, 1])))


def test_non_finite_voxels_are_counted_and_replaced(tmp_path, caplog):
    volume = scans.head()[0]["t1"].astype(np.float32)
    volume[5, 5, 4:7] = 0
    expected = scan_of(scans.save(tmp_path / "clean.nii", volume)).image
    volume[5, 5, 4:7] = np.nan, np.inf, -np.inf
    np.testing.assert_array_equal(scan_of(scans.save(tmp_path / "t1.nii", volume)).image, expected)
    assert "t1.nii: 3 voxels" in caplog.text


@pytest.mark.parametrize("everywhere", [False, True])
def test_an_already_standardised_scan_gives_the_same_array(tmp_path, everywhere):
    channels, _ = scans.head()
    scored = (channels["t1"] - 400.5) / 250
    scan = scan_of(scans.save(tmp_path / "t1.nii", scored if everywhere else scored * (channels["t1"] != 0)))
    np.testing.assert_allclose(scan.image[..., 0], scans.expected_image(channels)[..., 1], atol=1e-3)


def test_blank_and_constant_channels_become_zero(tmp_path):
    paths = scans.brats(tmp_path)
    scans.save(paths["t2"], (scans.voxels(paths["t2"]) != 0) * np.float32(0.1))
    blank = np.zeros(scans.SHAPE, np.int16)
    scans.save(paths["t1"], blank)
    image = scans.subject(tmp_path).image
    assert not image[..., [1, 3]].any() and np.isfinite(image).all() and image[..., 0].any()
    with pytest.raises(UserError, match="every channel is blank"):
        scan_of(paths["t1"])


def test_loading_takes_less_memory_than_a_float64_copy(tmp_path):
    volume = np.random.default_rng(0).random((160, 160, 160), np.float32) + 1
    path = scans.save(tmp_path / "x.nii", volume.astype(np.float64))
    task = replace(ONE_CHANNEL, channels=scans.CHANNELS)
    tracemalloc.start()
    prepare.load_scan(Case("x", "x", dict.fromkeys(scans.CHANNELS, path)), task)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * 4 * volume.nbytes


def test_real_orientations_agree(real_data):
    images = [scan_of(path).image for path in sorted((real_data / "nifti/orientations").glob("*.nii.gz"))]
    assert len(images) == 4
    np.testing.assert_equal(images, [images[0]] * 4)


def test_a_real_truth_survives_the_round_trip_fit_to_submit(real_data, tmp_path):
    dataset = layouts.find_dataset(real_data / "brats2023")
    case, task = dataset.cases[0], prepare.plan_task(dataset.cases, dataset)
    label = load_subject(case, task, task.coding).label
    write_labels(tmp_path / "out.nii.gz", label, prepare.load_scan(case, task), task.coding)
    output = nib.load(tmp_path / "out.nii.gz")
    np.testing.assert_array_equal(output.dataobj, scans.voxels(case.label))
    for form in (output.get_qform(), output.get_sform()):
        np.testing.assert_array_equal(form, nib.affines.from_matvec(np.diag([-1, -1, 1]), [0, 239, 0]))
