"""Forms, units, and labels that are cropped or were saved by another program."""

import gzip
import struct
import tracemalloc

import nibabel as nib
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from jaxseg.data import lattice, nifti, prepare
from jaxseg.errors import UserError
from tests.data import heads, scans

CHANNELS, CLASSES = scans.head()
LABEL = CLASSES.clip(0, 1)
LESION = np.s_[3:9, 3:11, 4:9]
TO_MM = {"unknown": 1, "mm": 1, "micron": 1e-3, "meter": 1e3}


def save(path, voxels, sform=scans.EYE, qform=None, codes=(1, 1), unit="mm"):
    header = nib.Nifti1Header()
    header.set_data_dtype(voxels.dtype)
    header.set_data_shape(voxels.shape)
    header.set_qform(sform if qform is None else qform, codes[0])
    header.set_sform(sform, codes[1])
    header.set_xyzt_units(unit)
    path.parent.mkdir(exist_ok=True)
    nib.save(nib.Nifti1Image(voxels, None, header), path)
    return path


def random_affine(rng):
    sizes = rng.uniform(0.4, 5, 3) * rng.choice([-1, 1], 3)
    return nib.affines.from_matvec(Rotation.random(random_state=rng).as_matrix() * sizes, rng.uniform(-150, 150, 3))


def scaled(affine, factor):
    return np.diag([factor, factor, factor, 1]) @ affine


def shifted(affine, voxels):
    return affine @ nib.affines.from_matvec(np.eye(3), voxels)


def paired(truth, prediction):
    return nifti.on_one_grid(nifti.read_labels(truth), nifti.read_labels(prediction))


def test_masks_and_maps_copy_their_scans_geometry(tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(30):
        unit, codes = rng.choice(list(TO_MM)), rng.integers(0, 4, 2)
        sform, qform = (scaled(random_affine(rng), 1 / TO_MM[unit]) for _ in range(2))
        scan = nib.load(save(tmp_path / "scan.nii", CHANNELS["t1"], sform, qform, codes, unit))
        in_memory = nifti.header_in_memory(CHANNELS["t1"], scan.affine, "scan", scan.header)
        for header in (nifti.read_header(tmp_path / "scan.nii"), in_memory):
            np.testing.assert_allclose(header.grid.affine, scaled(scan.affine, TO_MM[unit]))
            for array in (LABEL, np.zeros((*LABEL.shape, 2), np.float32)):
                nifti.write(tmp_path / "out.nii", array, header)
                written, given = (tmp_path / "out.nii").read_bytes(), (tmp_path / "scan.nii").read_bytes()
                for field in (np.s_[76:108], 123, np.s_[252:328]):  # pixdim, units, and both forms with their codes
                    assert written[field] == given[field]


def test_real_masks_have_what_the_challenges_validator_compares(real_data):
    for path in (*real_data.glob("brats2023/*/*-t2f.nii.gz"), *real_data.glob("brats2018/*/*/*_flair.nii.gz")):
        header = nifti.read_header(path)
        fields = nifti.image_of(np.zeros(header.grid.shape, np.uint8), header).header
        for affine, code in (fields.get_qform(coded=True), fields.get_sform(coded=True)):
            assert code and affine[:3].tolist() == [[-1, 0, 0, 0], [0, -1, 0, 239], [0, 0, 1, 0]]


@pytest.mark.parametrize(
    ("size", "options", "mm", "notice"),
    [
        (100, {"unit": "micron"}, 0.1, ""),
        (0.002, {"unit": "meter"}, 2, ""),
        (1, {"unit": "micron"}, 1, "cannot be in microns"),
        (1, {"unit": "meter"}, 1, "cannot be in metres"),
        (0.002, {"unit": "unknown"}, 2, "names no unit"),
        (2, {"codes": (0, 0)}, 2, "neither its qform nor its sform"),
    ],
)
def test_units_are_honoured_and_assumptions_are_said(tmp_path, caplog, size, options, mm, notice):
    header = nifti.read_header(save(tmp_path / "a.nii", LABEL, scaled(scans.EYE, size), **options))
    task = heads.task(["t1", "t2"], spacing=(mm,) * 3)
    prepare.scan_of("a", prepare.Frame.of({"t1": header, "t2": header}, task), task)
    assert header.grid.spacing == (mm,) * 3 and header.grid.voxel_ml == pytest.approx(mm**3 / 1000)
    assert len(caplog.messages) == bool(notice) and notice in caplog.text


@pytest.mark.parametrize(("size", "unit"), [(100, "micron"), (1000, "micron"), (0.002, "meter")])
@pytest.mark.parametrize("lost", ["unknown", "mm"])
def test_a_label_that_lost_its_unit_takes_the_others(tmp_path, size, unit, lost):
    affine = scaled(scans.oblique(), size)
    files = save(tmp_path / "a.nii", LABEL, affine, unit=unit), save(tmp_path / "b.nii", LABEL, affine, unit=lost)
    for pair in (files, files[::-1]):
        for file in paired(*pair):
            assert file.grid.spacing == pytest.approx((size * TO_MM[unit],) * 3)
            np.testing.assert_array_equal(file.values, LABEL)


def test_small_voxels_a_few_microns_apart_are_not_one_grid(tmp_path):
    affine = scaled(scans.EYE, 0.01)
    one, other = (nifti.read_header(save(tmp_path / "a.nii", LABEL, shifted(affine, [x, 0, 0]))) for x in (0, 0.9))
    assert not one.grid.matches(other.grid)


SHEARED = np.array([[2, 0, 0, 5], [0, 3, 0.9, 6], [0, 0, 4, 7], [0, 0, 0, 1]])
PLAIN = np.diag([2.0, 3, 4, 1])


@pytest.mark.parametrize("box", [np.s_[0:14, 0:17, 0:11], LESION], ids=["whole", "cropped"])
@pytest.mark.parametrize(
    ("scan", "by_itk"),
    [
        ({"sform": scans.oblique((2, 3, 4)), "qform": PLAIN, "codes": (1, 2)}, PLAIN),
        ({"sform": SHEARED}, nib.Nifti1Image(LABEL, SHEARED).get_qform()),
        ({"sform": PLAIN, "codes": (0, 0)}, np.diag([-2.0, -3, 4, 1])),
        ({"sform": scans.oblique((2.2, 3.3, 4.4)), "qform": PLAIN, "codes": (0, 2)}, scans.oblique((2, 3, 4))),
    ],
    ids=["registered", "sheared", "unset", "scaled"],
)
def test_a_label_saved_through_itk_lies_on_its_scan(tmp_path, scan, by_itk, box):
    """`by_itk` is what SimpleITK 2.6 writes after reading such a scan."""
    save(tmp_path / "a_flair.nii", CHANNELS["flair"], **scan)
    truth = save(tmp_path / "a_seg.nii", LABEL, nib.load(tmp_path / "a_flair.nii").affine)
    expected = scans.subject(tmp_path).label
    save(truth, LABEL[box], shifted(by_itk, [side.start for side in box]))
    np.testing.assert_array_equal(scans.subject(tmp_path).label, expected)
    one, other = paired(truth, save(tmp_path / "prediction.nii", LABEL, **scan))
    np.testing.assert_array_equal(one.values, other.values)


def test_a_label_cropped_padded_and_turned_in_any_way_returns_to_its_voxels(tmp_path):
    rng = np.random.default_rng(1)
    for _ in range(40):
        scan = nib.Nifti1Image(CLASSES, random_affine(rng))
        nib.save(scan, tmp_path / "whole.nii")
        box = tuple(slice(rng.integers(0, s.start + 7), rng.integers(s.stop + 6, 25)) for s in LESION)
        label = nib.Nifti1Image(np.pad(CLASSES, 6), shifted(scan.affine, [-6] * 3)).slicer[box]
        label = label.as_reoriented(np.stack([rng.permutation(3), rng.choice([-1, 1], 3)], 1))
        nib.save(label, tmp_path / "part.nii")
        file, host = nifti.read_labels(tmp_path / "part.nii"), nifti.read_header(tmp_path / "whole.nii").grid
        np.testing.assert_array_equal(lattice.place(file.values, file.grid, {"": host})[1], CLASSES)
        for names in (("part.nii", "whole.nii"), ("whole.nii", "part.nii")):
            truth, prediction = paired(*(tmp_path / name for name in names))
            np.testing.assert_array_equal(truth.values, prediction.values)
            assert truth.values.size == max(CLASSES.size, file.values.size) and truth.values.sum() == CLASSES.sum()


def test_a_cropped_label_without_its_unit_chooses_its_channels_grid(tmp_path):
    fine = scaled(scans.EYE, 100)
    save(tmp_path / "a_flair.nii", CHANNELS["flair"][::2, ::2, ::2], scaled(scans.EYE, 200), unit="micron")
    save(tmp_path / "a_t2.nii", CHANNELS["t2"], fine, unit="micron")
    save(tmp_path / "a_seg.nii", LABEL[LESION], shifted(fine, [3, 3, 4]), unit="unknown")
    task = scans.first_case(tmp_path)[1]
    assert (task.grid_channel, task.spacing) == ("t2", (0.1, 0.1, 0.1))
    assert scans.subject(tmp_path).class_counts[1] == LABEL.sum()


def test_false_positives_beyond_a_cropped_truth_count(tmp_path):
    voxel = save(tmp_path / "t.nii", np.ones((1, 1, 1), np.uint8), shifted(scaled(scans.EYE, 0.5), [3, 3, 4]))
    truth, prediction = paired(voxel, save(tmp_path / "p.nii", LABEL, scaled(scans.EYE, 0.5)))
    assert np.argwhere(truth.values).tolist() == [[3, 3, 4]] and prediction.values.sum() == LABEL.sum()


@pytest.mark.parametrize(
    ("values", "affine"),
    [
        (LABEL, shifted(scans.EYE, [2, 0, 0])),
        (LABEL, scaled(scans.EYE, 2)),
        (LABEL[LESION], shifted(scans.EYE, [3.5, 3, 4])),
        (LABEL[LESION], shifted(scans.EYE, [11, 3, 4])),
        (LABEL[LESION], shifted(scans.EYE, [300, 3, 4])),
        (LABEL[3:5, 3:5, 4:6], scans.EYE),
    ],
    ids=["shifted", "coarser", "between voxels", "over the edge", "far away", "origin not moved"],
)
def test_a_label_that_lies_elsewhere_is_refused(tmp_path, values, affine):
    save(tmp_path / "a_flair.nii", CHANNELS["flair"])
    truth = save(tmp_path / "a_seg.nii", values, affine)
    with pytest.raises(UserError, match=r"a_seg\.nii"):
        scans.subject(tmp_path)
    with pytest.raises(UserError, match=r"a_seg\.nii"):
        paired(truth, save(tmp_path / "prediction.nii", LABEL))


def test_a_crop_that_fits_two_readings_of_the_scan_is_refused(tmp_path):
    scan = save(tmp_path / "p.nii", LABEL, shifted(scans.EYE, [2, 0, 0]), scans.EYE, (1, 2))
    with pytest.raises(UserError, match="different grids"):
        paired(save(tmp_path / "t.nii", LABEL[LESION], shifted(scans.EYE, [3, 3, 4])), scan)


@pytest.mark.parametrize(
    ("name", "offset", "extensions"),
    [
        ("x.nii.gz", 352 + 2**30, struct.pack("<ii", 2**30, 0)),
        ("x.nii.gz", 368, struct.pack("<ii", 2**30, 0)),
        ("x.nii.gz", 352 + 2**20, struct.pack("<iiq", 16, 0, 0) * 2**16),
        ("x.hdr", 0, struct.pack("<ii", 2**30, 0)),
    ],
    ids=["large", "beyond the offset", "many", "pair"],
)
def test_extensions_over_the_limit_are_not_read(tmp_path, name, offset, extensions):
    header = (nib.Nifti1Pair if name == "x.hdr" else nib.Nifti1Image)(LABEL, scans.EYE).header
    header["vox_offset"] = offset
    content = header.binaryblock + b"\1\0\0\0" + extensions + bytes(2**12)
    (tmp_path / name).write_bytes(content if name == "x.hdr" else gzip.compress(content, 1))
    tracemalloc.start()
    with pytest.raises(UserError, match="extensions are over the limit"):
        nifti.read_header(tmp_path / name.replace("hdr", "img"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22
