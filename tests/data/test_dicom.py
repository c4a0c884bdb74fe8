"""DICOM studies against the arrays that they were written from, and against dcm2niix."""

import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import dcm2niix
import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid
from pydicom.data import get_testdata_file

from jaxseg.data import nifti, phantoms, prepare
from jaxseg.data.dicom import seg, sequences, sorting
from jaxseg.data.layouts import inputs
from jaxseg.errors import UserError
from tests.data import dicoms, scans

AFFINE = scans.oblique((0.4, 0.5, 6.5))
CHANNELS, CLASSES = scans.head()
VOLUME = CHANNELS["t1"]
ORDERS = [[(0, 1), (1, 1), (2, 1)], [(0, -1), (1, -1), (2, -1)], [(2, 1), (0, -1), (1, -1)], [(0, 1), (2, -1), (1, 1)]]


def series_in(folder):
    (study,) = sorting.studies(sorted(path for path in folder.rglob("*") if sorting.is_dicom(path)))
    return study.series


def read(folder):
    header = series_in(folder)[0].header(folder)
    return nib.Nifti1Image(next(nifti.read_volumes(header)), header.grid.affine)


def assert_same(got, want):
    got, want = map(nib.as_closest_canonical, (got, want))
    np.testing.assert_allclose(got.affine, want.affine, atol=1e-3)
    np.testing.assert_array_equal(got.get_fdata(), want.get_fdata())


def cases(*paths, channels=scans.CHANNELS, **options):
    (dataset,) = inputs.find(paths, replace(phantoms.TASK, channels=channels), inputs.Options(**options))
    return dataset.cases


def write(folder, *series, **shared):
    """Each is a description, or that and its tags, with "depth" for the number of slices and "affine"."""
    for number, each in enumerate(series, 1):
        description, tags = (each, {}) if isinstance(each, str) else (each[0], dict(each[1]))
        volume, affine = np.ones((2, 2, tags.pop("depth", 6))), tags.pop("affine", AFFINE)
        dicoms.save(folder, dicoms.slices(volume, affine, description, number, **shared | tags))
    return folder


def numbers(case):
    return [series.number for series in case.series.values()]


@pytest.mark.parametrize("multiframe", [False, True])
@pytest.mark.parametrize("order", ORDERS)
def test_geometry_and_values(tmp_path, order, multiframe):
    image = nib.Nifti1Image(VOLUME, AFFINE).as_reoriented(np.array(order))
    files = dicoms.slices(np.asarray(image.dataobj), image.affine, "T1", 1, 1 if multiframe else 0.5, -100)
    dicoms.save(tmp_path / "in", dicoms.enhanced(files) if multiframe else files)
    assert_same(read(tmp_path / "in"), image)
    subprocess.run([dcm2niix.bin, "-o", tmp_path, "-f", "theirs", tmp_path / "in"], check=True, capture_output=True)
    assert_same(read(tmp_path / "in"), nib.load(tmp_path / "theirs.nii"))


def test_a_tilted_gantry_and_frames_in_any_order_with_their_own_slopes(tmp_path):
    sheared = np.diag([0.5, 0.5, 5, 1])
    sheared[1, 2] = 1.5
    files = dicoms.slices(VOLUME, sheared, "head", 1, 0.25)
    dicoms.save(tmp_path, dicoms.enhanced(files[::2] + files[1::2]))
    assert_same(read(tmp_path), nib.Nifti1Image(VOLUME, sheared))


@pytest.mark.parametrize("syntax", ["RLELossless", "JPEGLSLossless", "JPEGLosslessSV1", "JPEG2000Lossless", "bare"])
def test_transfer_syntaxes(tmp_path, syntax):
    import gdcm

    for path in dicoms.save(tmp_path, dicoms.slices(np.tile(VOLUME[..., 3:5], (4, 4, 1)), AFFINE, "T1", 1)):
        if syntax == "bare":
            pydicom.dcmwrite(path, pydicom.Dataset(pydicom.dcmread(path)), implicit_vr=True)
            continue
        reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
        reader.SetFileName(str(path)), reader.Read(), change.SetInput(reader.GetImage())
        change.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.GetTSType(str(getattr(uid, syntax)))))
        change.Change(), writer.SetFileName(str(path)), writer.SetFile(reader.GetFile())
        writer.SetImage(change.GetOutput()), writer.Write()
        assert pydicom.dcmread(path).file_meta.TransferSyntaxUID == getattr(uid, syntax)
    assert_same(read(tmp_path), nib.Nifti1Image(np.tile(VOLUME[..., 3:5], (4, 4, 1)), AFFINE))


def test_a_real_enhanced_header_lies_where_dcm2niix_puts_it(tmp_path):
    import gzip

    source = Path(nib.__file__).parent / "nicom/tests/data/philips_mprage.dcm.gz"
    (tmp_path / "file").write_bytes(gzip.decompress(source.read_bytes()))
    (series,) = series_in(tmp_path)
    subprocess.run([dcm2niix.bin, "-f", "theirs", tmp_path], check=True, capture_output=True)
    assert series.header(tmp_path).grid.matches(nifti.read_header(tmp_path / "theirs.nii").grid)
    assert sequences.sequence(series) == "t1"


def test_strays_copies_and_a_localiser_within_the_series(tmp_path):
    files = dicoms.slices(VOLUME, AFFINE, "T1", 1)
    for index, file in enumerate(files):
        file.EchoTime = 12 + 0.2 * (index % 2)
    scout = dicoms.slices(
        VOLUME[..., :1], AFFINE[:, [2, 1, 0, 3]], "T1", 1, SeriesInstanceUID=files[0].SeriesInstanceUID
    )
    dicoms.save(tmp_path / "a/b", files + scout)
    files[0].SOPInstanceUID = uid.generate_uid()
    dicoms.save(tmp_path / "copy", files[:3])
    for name in ("DICOMDIR", "SC_rgb_small_odd.dcm", "test-SR.dcm"):
        shutil.copy(get_testdata_file(name, download=False), tmp_path)
    (tmp_path / "README").write_text("A viewer is on this disc.")
    (tmp_path / "broken").write_bytes(bytes(128) + b"DICM" + bytes(range(200)))
    (case,) = cases(tmp_path / "DICOMDIR", channels=("t1",))
    assert numbers(case) == ["1.1"]
    assert_same(read(tmp_path), nib.Nifti1Image(VOLUME, AFFINE))


def test_missing_uneven_and_damaged_slices(tmp_path, caplog):
    ramp = np.ones((3, 4, 1)) * np.arange(14)
    thin, thick = (dicoms.slices(ramp, affine, "T1", 1) for affine in (scans.oblique(), AFFINE))
    paths = dicoms.save(tmp_path / "thin", thin[:4] + thin[5:])
    assert_same(read(tmp_path / "thin"), nib.Nifti1Image(ramp, scans.oblique()))
    assert "1 of its slices are missing" in caplog.text
    paths[2].write_bytes(paths[2].read_bytes()[:-5])
    with pytest.raises(UserError, match=f"{paths[2].name} cannot be read"):
        read(tmp_path / "thin")
    dicoms.save(tmp_path / "thick", thick[:4] + thick[5:])
    with pytest.raises(UserError, match="missing, leaving a gap of 13 mm"):
        read(tmp_path / "thick")
    thick[4].ImagePositionPatient[2] += 2
    dicoms.save(tmp_path / "thick", thick[4:5])
    with pytest.raises(UserError, match="not evenly spaced"):
        read(tmp_path / "thick")


DESCRIBED = {
    "t1ce": "T1post; AX T1 +C; T1+C; t1_mprage_sag_p2_iso_KM; Ax T1 FSPGR POST; T1 AX POST GAD; sT1W_3D_TFE Gd; T1ce; "
    "T1 C+; +C Ax T1 FLAIR; T1W_SE_CE; MP RAGE AXIAL POST; AX T1 W/ CONTRAST; T1GD; PostContrast T1; T1 post op +C; "
    "AX 3D T1 STEALTH POST; T1 POST W/O FS; BRAIN W/WO T1 POST; T1 +C pre-SRS; T1 mdc; CET1; T1 +K",
    "t1": "T1pre_reg; AX T1; Sag T1 FLAIR; t1_tirm_tra_dark-fluid; MPRAGE; T1 PRE GAD; T1 pre-contrast; "
    "T1 W/O CONTRAST; T1 non-contrast; AX T1 -C; T1 post-op; t1_fl2d_tra; 3D BRAVO; T1 C-; t1_se_cor; "
    "T1 posterior fossa; T1 precontrast; 3D T1 TFE; 3DT1; T1 non-enhanced; T1 vor KM; T1 -Gd; T1 no IV contrast; "
    "T1 post-biopsy; MPRAGE_iPAT2; T1 + FS; T1 FOV 24 cm",
    "flair": "FLAIR_reg; Ax T2 FLAIR; t2_tirm_tra_dark-fluid; t2_spc_da-fl_sag; AX FLAIR +C; 3D_Brain_VIEW_FLAIR_SHC",
    "t2": "T2_reg; AX T2 PROPELLER; t2_tse_tra_512; T2W_TSE; AX FRFSE T2 POST",
    "dwi": "Ax DWI; ep2d_diff_3scan_trace_TRACEW",
    "adc": "ADC_reg; ep2d_diff_ADC; Apparent Diffusion Coefficient (mm2/s)",
    "other": "dT1; Mask_Tumor; MaskTumor; nRCBV_reg; nCBF_reg; 3-Plane Loc; AAHead_Scout; T1 +C SUB; Ax T2* GRE; SWI; "
    "t2_fl2d_tra_hemo; T2W_FFE; T1 DCE; ep2d_perf; TOF_3D; T1 map; COR T2 STIR; SAG T1 C-SPINE; PD; "
    "AX T2 GRAD; SAG T2 CERVICAL",
    "unknown": "; Series 4; AX POST; T1post-T1pre; COR T1 ORBITS +C",
}


def test_descriptions_and_tags(tmp_path):
    (series,) = series_in(write(tmp_path, ""))
    wanted = {text: name for name, texts in DESCRIBED.items() for text in texts.split("; ")}
    assert {text: sequences.sequence(replace(series, description=text)) for text in wanted} == wanted

    def timed(repetition, echo, inversion=0, **more):
        acquisition = replace(series.acquisition, echo=echo)
        return replace(series, repetition=repetition, inversion=inversion, acquisition=acquisition, **more)

    for name, one in [
        ("flair", timed(9000, 120, 2500)),
        ("t2", timed(4000, 100)),
        ("t1", timed(2300, 3, 900)),
        ("t1ce", timed(500, 12, technique="SE", contrast=True)),
        ("t1", timed(500, 12, description="T1pre_reg", contrast=True)),
        ("t1", timed(500, 12, description="T1prereg", contrast=True)),
        ("other", timed(800, 20, description="AX T2 GE", technique="GR")),
        ("flair", timed(2300, 3, 900, description="FLAIR_reg")),
        ("other", timed(4000, 100, technique="EP")),
        ("other", timed(3000, 15, description="pd+t2_tse_tra")),
    ]:
        assert sequences.sequence(one) == name, one


def test_the_choice_among_many_series(tmp_path):
    (case,) = cases(
        write(
            tmp_path,
            ("T1", {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}),
            ("SAG T1", {"affine": AFFINE[[2, 1, 0, 3]]}),
            "AX T1",
            "AX FLAIR",
            ("T2 thin", {"affine": scans.oblique()}),
            ("PD/T2", {"SeriesInstanceUID": "1.2", "SeriesNumber": 6, "RepetitionTime": 3000, "EchoTime": 15}),
            ("PD/T2", {"SeriesInstanceUID": "1.2", "SeriesNumber": 6, "RepetitionTime": 3000, "EchoTime": 90}),
            ("AX T1 +C", {"ImageType": ["DERIVED", "SECONDARY"]}),
            ("COR T1 +C", {"affine": AFFINE[[0, 2, 1, 3]]}),
            "dT1",
        )
    )
    assert numbers(case) == ["4", "3", "9", "6.2"]
    assert numbers(cases(tmp_path, channels=("dt1", "t2"))[0]) == ["10", "6.2"]


@pytest.mark.parametrize(
    ("series", "doubt", "flag", "chosen"),
    [
        (["T1", "T1 +C", "T1 post"], "series 4 and 5 could each be t1ce", "t1ce=t1 POST", "1352"),
        (["T1", "Series 4"], "no series is plainly t1ce", "T1c=4", "1342"),
        (["T1", "Series 4"], "no series is plainly t1ce", "t1ce=none", "132"),
        (["T1", "T1"], "could each be t1; no series is plainly t1ce", "t1ce=4", "1342"),
        ([("T1", {"SeriesTime": "103000"}), ("T1 +C", {"SeriesTime": "102000"})], "after contrast", "t1=3", "1342"),
        ([(text, {"ContrastBolusAgent": "Gd"}) for text in ("T1 pre", "T1")], "only its tags", "t1ce=4", "1342"),
        ([("T1", {"affine": scans.oblique()}), "T1 +C"], "covers only 6 mm", "t1=3", "1342"),
    ],
)
def test_a_doubtful_choice_is_the_users(tmp_path, series, doubt, flag, chosen):
    write(tmp_path, "FLAIR", "T2", *series)
    with pytest.raises(UserError, match=f'(?s){doubt}.*--channel t1(ce)?=SERIES.*series 1 "FLAIR".*series 4'):
        cases(tmp_path)
    assert numbers(cases(tmp_path, assigned=[flag])[0]) == list(chosen)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"assigned": ["t1=9"]}, "fits no series"),
        ({"assigned": ["t1=reg"]}, "fits series 1 and 2 and 4"),
        ({"assigned": ["swi=1"]}, "one of flair, t1"),
        ({"assigned": ["t1=2", "t1ce=2"]}, "one series for two"),
        ({"name": "../x"}, "cannot name a file"),
    ],
)
def test_wrong_options(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        cases(write(tmp_path, *dicoms.DESCRIPTIONS.values()), **options)


def test_several_studies_and_the_folders_of_one(tmp_path):
    names = list(dicoms.DESCRIPTIONS.values())
    write(tmp_path / "both", *names)
    write(tmp_path / "both", *names, StudyInstanceUID="1.2.3")
    write(tmp_path / "doubtful", *names, "T2", StudyInstanceUID="1.2.4")
    for number, name in enumerate(names):
        write(tmp_path / "split" / name, name, PatientID="P2", StudyInstanceUID=f"1.3.{number}")
    found = cases(tmp_path)
    assert [len(case.series) for case in found] == [4, 4, 0, 4] and len({case.id for case in found}) == 4
    with pytest.raises(UserError, match="could each be t2"):
        prepare.frame_of(found[2], phantoms.TASK)
    assert [case.id for case in cases(*(tmp_path / "split").iterdir())] == [found[3].id]
    with pytest.raises(UserError, match="for one case"):
        cases(tmp_path, name="x")


def test_anonymous_studies_of_one_series_stay_apart_and_a_missing_channel_is_told(tmp_path, caplog):
    for number in range(2):
        write(tmp_path, "T1", StudyInstanceUID=f"1.{number}")
    assert [numbers(case) for case in cases(tmp_path, channels=("t1", "t2"))] == [["1"], ["1"]]
    assert "no series is t2; --channel t2=SERIES" in caplog.text
    with pytest.raises(UserError, match="--channel flair=SERIES --channel t1ce=SERIES --channel t2=SERIES"):
        cases(tmp_path)


def test_the_extra_is_named(tmp_path, monkeypatch):
    write(tmp_path, "T1")
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(UserError, match=re.escape("jaxseg[clinical]")):
        cases(tmp_path)


def segments(path, like):
    """The classes on the voxels of the image `like`: GDCM unpacks the frames, and their own positions place them."""
    file, frames = pydicom.dcmread(path), sitk.GetArrayFromImage(sitk.ReadImage(path))
    shared, classes = file.SharedFunctionalGroupsSequence[0], np.zeros(like.shape, np.uint8)
    axes = np.reshape(shared.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3)).astype(float)[::-1]
    steps = axes * np.array(shared.PixelMeasuresSequence[0].PixelSpacing, float)[:, None]
    for frame, group in zip(frames, file.PerFrameFunctionalGroupsSequence, strict=True):
        mm = (np.argwhere(frame) @ steps + group.PlanePositionSequence[0].ImagePositionPatient) * (-1, -1, 1)
        voxels = np.rint(nib.affines.apply_affine(np.linalg.inv(like.affine), mm.astype(float))).astype(int)
        classes[*voxels.T] = group.SegmentIdentificationSequence[0].ReferencedSegmentNumber
    return classes


@pytest.mark.parametrize("multiframe", [False, True])
@pytest.mark.parametrize("order", ORDERS[1:3])
def test_a_segmentation_lies_on_its_series_and_refers_to_it(tmp_path, order, multiframe):
    image = nib.Nifti1Image(np.pad(CLASSES, ((0, 2), (0, 7), (0, 5))), AFFINE).as_reoriented(np.array(order))
    files = dicoms.slices(np.asarray(image.dataobj), image.affine, "T1", 1)
    files[2].ImageOrientationPatient[0] += 1e-6
    dicoms.save(tmp_path / "in", files := dicoms.enhanced(files) if multiframe else files)
    (series,), path = series_in(tmp_path / "in"), tmp_path / "seg.dcm"
    seg.write(path, np.asarray(read(tmp_path / "in").dataobj, np.uint8), phantoms.TASK.coding, series)
    np.testing.assert_array_equal(segments(path, image), image.dataobj)
    written = pydicom.dcmread(path)
    (referred,) = written.ReferencedSeriesSequence
    assert (referred.SeriesInstanceUID, written.PatientName) == (files[0].SeriesInstanceUID, dicoms.NAME)
    instances = {each.ReferencedSOPInstanceUID for each in referred.ReferencedInstanceSequence}
    assert instances == {file.SOPInstanceUID for file in files}
    assert [segment.SegmentLabel for segment in written.SegmentSequence] == ["necrosis", "oedema", "enhancing"]

    seg.discard(path)
    seg.write(path, np.zeros(series.header(path).grid.shape, np.uint8), phantoms.TASK.coding, series)
    written = pydicom.dcmread(path)
    assert not written.pixel_array.any()
    written.Manufacturer = "An editor"
    written.save_as(path)
    seg.discard(path)
    with pytest.raises(UserError, match="not replaced"):
        seg.write(path, CLASSES, phantoms.TASK.coding, series)


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_a_segmentation_does_without_the_dates_that_an_anonymiser_spoilt(tmp_path):
    tags = {"PatientBirthDate": "00000000", "StudyTime": "999999", "PatientSex": "U"}
    dicoms.save(tmp_path / "in", dicoms.slices(CLASSES, AFFINE, "T1", 1, **tags))
    seg.write(path := tmp_path / "seg.dcm", CLASSES, phantoms.TASK.coding, *series_in(tmp_path / "in"))
    written = pydicom.dcmread(path)
    assert (written.PatientBirthDate, written.StudyDate) == ("", "20240102")


def test_derived_series_that_kept_their_sources_identifier_are_not_copies_of_it(tmp_path):
    (case,) = cases(write(tmp_path, "FLAIR_reg", "T1pre_reg", "T1post", "T2_reg", SeriesInstanceUID="1.2"))
    assert numbers(case) == ["1", "2", "3", "4"]
