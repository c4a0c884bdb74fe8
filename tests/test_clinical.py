"""From an archive's export to a mask and a DICOM-SEG, in one command."""

import gzip
import shutil

import nibabel as nib
import numpy as np
import pydicom
import pytest

from jaxseg import api
from jaxseg.commands import predict
from jaxseg.data import phantoms
from jaxseg.errors import UserError
from jaxseg.inference import batch
from jaxseg.inference.folder import Folder
from tests.data import dicoms, heads, scans


def run(tiny_run, out, *arguments, status=0):
    assert predict.main([*map(str, arguments), "--model", str(tiny_run), "--out", str(out)]) == status
    return [nib.as_closest_canonical(nib.load(path)) for path in sorted(out.glob("*.nii.gz"))]


def test_studies_in_any_orientation_give_the_niftis_mask_and_no_name(tiny_run, phantom_folder, tmp_path, capsys):
    source, root = phantom_folder / "phantom_000", tmp_path / f"Müller Zoë {dicoms.BORN}"
    images = {name: nib.load(source / f"phantom_000_{name}.nii.gz") for name in scans.CHANNELS}
    orders = [[(0, 1), (1, 1), (2, -1)], [(2, 1), (0, -1), (1, -1)], [(0, -1), (2, 1), (1, 1)]]
    for k in range(3):
        turned = {name: images[name].as_reoriented(np.array(orders[(k + i) % 3])) for i, name in enumerate(images)}
        dicoms.study(root / f"Müller {k}", turned, nested=k == 1, StudyInstanceUID=f"1.2.{k}")
    want, *masks = run(tiny_run, tmp_path / "out", source, root)
    assert len(masks) == 3 and np.any(want.dataobj)
    for mask in masks:
        np.testing.assert_array_equal(mask.dataobj, want.dataobj)
        np.testing.assert_allclose(mask.affine, want.affine)
    assert capsys.readouterr().out.count('t1ce: series 4 "T1post"') == 3
    segs = set((tmp_path / "out").glob("*.seg.dcm"))
    assert len(segs) == 3
    for path in {path for path in (tmp_path / "out").rglob("*") if path.is_file()} - segs:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        for secret in ("Müller", "M\\u00fcller", dicoms.BORN):
            assert secret.encode() not in content + str(path).encode()


def test_a_head_that_moved_with_and_without_the_users_mask(tiny_run, phantom_folder, tmp_path):
    channels, _, affine = heads.phantom(phantom_folder / "phantom_001", 7)
    head, brain = heads.skulled(channels, 1.5, 2)
    head["flair"] = heads.moved(head["flair"], (2, 0, -2), (0, 5, 0))
    for name, array in channels.items():
        scans.save(tmp_path / f"plain/{name}.nii.gz", array, affine)
    study = dicoms.study(tmp_path / "study", {name: nib.Nifti1Image(array, affine) for name, array in head.items()})
    want, found = run(tiny_run, tmp_path / "out", tmp_path / "plain", study)
    mask = scans.save(tmp_path / "masks/given.nii.gz", brain.astype(np.uint8), affine)
    given, *_ = run(
        tiny_run, tmp_path / "out", "--channel", "t2=5", study, "--name", "given", "--brain-mask", mask.parent
    )
    for got in (found, given):
        first, second = np.asarray(got.dataobj) > 0, np.asarray(want.dataobj) > 0
        assert 2 * np.sum(first & second) / (first.sum() + second.sum()) > 0.85
    sources = {(file := pydicom.dcmread(path)).SeriesInstanceUID: file.SeriesDescription for path in study.iterdir()}
    (referred,) = pydicom.dcmread(tmp_path / "out/given.seg.dcm").ReferencedSeriesSequence
    assert sources[referred.SeriesInstanceUID] == "T1post"

    run(tiny_run, tmp_path / "out", study, "--name", "given", "--brain-mask", tmp_path / "plain", status=2)
    assert not (tmp_path / "out/given.seg.dcm").exists()


def test_dicom_beside_a_converted_case_is_not_passed_over_in_silence(phantom_folder, tmp_path, caplog):
    shutil.copytree(phantom_folder / "phantom_000", tmp_path / "converted")
    dicoms.study(tmp_path / "raw", {"t1": nib.Nifti1Image(np.ones((2, 2, 1)), np.eye(4))})
    assert len(batch.find_jobs([tmp_path], phantoms.TASK, None)) == 1
    assert f"such as those in {tmp_path / 'raw'}, are left out" in caplog.text


def test_a_mask_may_not_hide_an_nrrd_file_of_its_name(phantom_folder, tmp_path):
    (tmp_path / "phantom_000.nrrd").touch()
    jobs = batch.find_jobs([phantom_folder / "phantom_000"], phantoms.TASK, None)
    with pytest.raises(UserError, match=r"phantom_000.nrrd would be hidden"):
        batch.Batch(jobs, Folder(tmp_path)).plan([])


def test_api_can_leave_channels_where_they_are(tiny_run, phantom_folder, caplog):
    channels, _, affine = heads.phantom(phantom_folder / "phantom_001", 7)
    channels["t2"] = heads.moved(channels["t2"], (2, 0, -2), (0, 5, 0))
    for align in (False, True):
        api.load(tiny_run, align=align).segment(channels, affine=affine)
        assert ("aligned t2" in caplog.text) == align
