import gzip
import tracemalloc
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest

from jaxseg.data import nifti
from jaxseg.data.codings import CODINGS
from jaxseg.errors import UserError
from tests.data import scans

VALUES = scans.head()[1]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: data[:-4],
        lambda data: data[:-8] + bytes(4) + data[-4:],
        lambda data: data[:-2000] + bytes([data[-2000] ^ 1]) + data[-1999:],
        lambda data: gzip.compress(gzip.decompress(data)[:-10]),
        gzip.decompress,
        lambda data: b"",
    ],
    ids=["half", "no length", "checksum", "one bit", "short inside", "not gzip", "empty"],
)
def test_a_damaged_file_is_named_in_one_line(tmp_path, damage):
    path = scans.save(tmp_path / "x.nii.gz", np.random.default_rng(0).integers(0, 999, (30, 30, 30), np.int16))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=r"\A\S*x\.nii\.gz: damaged.*\Z"):
        nifti.read_labels(path)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dim": [3, 30000, 30000, 30000, 1, 1, 1, 1]}, "outside the limit"),
        ({"dim": [3, 1024, 1024, 1024, 1, 1, 1, 1]}, "outside the limit"),
        ({"dim": [3, 4, -4, 4, 1, 1, 1, 1]}, "outside the limit"),
        ({"dim": [4, 4, 4, 4, 30000, 1, 1, 1]}, "one 3D volume"),
        ({"dim": [2, 4, 4, 1, 1, 1, 1, 1]}, "one 3D volume"),
        ({"srow_x": [0, 0, 0, 0]}, "no volume"),
        ({"srow_x": [np.nan, 0, 0, 0]}, "no volume"),
        ({"srow_x": [1e6, 0, 0, 0]}, "outside the limit"),
        ({"datatype": 32, "bitpix": 64}, "not real numbers"),
    ],
)
def test_an_absurd_header_is_refused_before_memory_is_taken(tmp_path, fields, cause):
    path = scans.save(tmp_path / "x.nii", VALUES)
    header = nib.Nifti1Header(path.read_bytes()[:348])
    for name, value in fields.items():
        header[name] = value
    path.write_bytes(header.binaryblock + path.read_bytes()[348:])
    tracemalloc.start()
    with pytest.raises(UserError, match=cause):
        list(nifti.read_volumes(nifti.read_header(path)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22


def test_only_axes_past_the_third_are_squeezed(tmp_path):
    assert nifti.read_labels(scans.save(tmp_path / "a.nii", VALUES[:1, :, :, None])).values.shape == (1, 17, 11)
    stack = np.stack([VALUES, VALUES + 1], -1)[..., None, :]
    volumes = nifti.read_volumes(nifti.read_header(scans.save(tmp_path / "b.nii.gz", stack), volumes=2))
    np.testing.assert_array_equal(list(volumes), [VALUES, VALUES + 1])


def test_header_scaling_is_applied_then_rounded(tmp_path):
    nib.save(nib.Nifti1Image(VALUES.astype(np.float32) * 0.999, np.eye(4), dtype=np.int16), tmp_path / "x.nii")
    assert nib.load(tmp_path / "x.nii").dataobj.slope != 1
    np.testing.assert_array_equal(nifti.read_labels(tmp_path / "x.nii").values, VALUES)


@pytest.mark.parametrize(
    "coding", [None, CODINGS["decathlon"], replace(CODINGS["wmh"], name="dataset.json", classes=("none", "lésion"))]
)
def test_written_files_record_their_coding_and_are_reproducible(tmp_path, coding):
    for name in ("a.nii.gz", "b.nii.gz"):
        nifti.write(tmp_path / name, VALUES, scans.oblique(), coding)
    assert nifti.read_labels(tmp_path / "a.nii.gz").coding == coding
    np.testing.assert_array_equal(scans.voxels(tmp_path / "a.nii.gz"), VALUES)
    assert (tmp_path / "a.nii.gz").read_bytes() == (tmp_path / "b.nii.gz").read_bytes()
    assert (tmp_path / "a.nii.gz").read_bytes()[4:8] == bytes(4)  # gzip's time stamp


def test_scoring_accepts_noise_and_reorientation_but_no_shift(tmp_path):
    def stored(name, shift):
        return scans.save(tmp_path / name, VALUES, scans.oblique((1, 2, 5), (shift, 0, 0)))

    truth, other = stored("truth.nii", 0), stored("other.nii", 0.0003)
    scans.reorient(truth, [[1, 1], [2, -1], [0, 1]])
    scans.reorient(other, [[2, -1], [0, -1], [1, 1]])
    onto = nifti.read_labels(truth)
    assert onto.grid.spacing == (5, 1, 2)
    np.testing.assert_array_equal(nifti.on_one_grid(onto, nifti.read_labels(other))[1].values, scans.voxels(truth))
    with pytest.raises(UserError, match=r"different grids:\n.*14×17×11.*\n.*11×14×17"):
        nifti.on_one_grid(onto, nifti.read_labels(stored("far.nii", 5)))


def test_real_files_read_as_nibabel_reads_them_or_are_refused(real_data):
    refused = {
        "5D_small.nii": "one 3D volume",
        "example_nifti2.nii.gz": "one 3D volume",
        "not-nifti.nii": "not a NIfTI",
    }
    for path in filter(lambda path: path.is_file(), (real_data / "nifti").rglob("*")):
        if path.name in refused:
            with pytest.raises(UserError, match=refused[path.name]):
                nifti.read_header(path)
        else:
            (volume,) = nifti.read_volumes(nifti.read_header(path))
            np.testing.assert_allclose(volume, scans.voxels(path).reshape(volume.shape), rtol=1e-6)
