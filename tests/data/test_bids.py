import numpy as np
import pytest

from jaxseg.data.layouts import discover, find_dataset, find_truths
from jaxseg.errors import UserError
from tests.data import scans

VOXELS = np.ones((3, 3, 3), np.uint8)


def write(root, *names, voxels=VOXELS):
    """Masks go among the derivatives."""
    for name in names:
        raw = name.endswith(("T1w", "T2w", "FLAIR", "dwi"))
        scans.save(root / ("" if raw else "derivatives/manual") / name.split("_")[0] / f"anat/{name}.nii", voxels)


def found(root, labelled=True):
    dataset = find_dataset(root) if labelled else discover(root, labelled=False)
    return {case.id: [path.stem for path in case.files] for case in dataset.cases}


@pytest.mark.parametrize(
    "lesion",
    [
        *("label-L_mask", "T2w_lesion-manual", "T2w_label-lesion_seg", "label-tumor_mask", "desc-lesion_dseg"),
        *("lesion-msk", "T2w_lesionmask"),
    ],
)
def test_the_lesions_mask_is_taken_from_among_the_organs(tmp_path, caplog, lesion):
    others = ["T2w_label-SC_seg", "T2w_seg", "desc-brain_mask", "mask", "dseg", "hemi-L_mask", "label-L_probseg"]
    write(tmp_path, *(f"sub-stroke1_{name}" for name in ("T2w", lesion, f"space-MNI_{lesion}", *others)))
    for path in (tmp_path, tmp_path / "sub-stroke1/anat"):
        assert found(path) == {"sub-stroke1": ["sub-stroke1_T2w", f"sub-stroke1_{lesion}"]}
    assert f"taking masks like sub-stroke1_{lesion}" in caplog.text


@pytest.mark.parametrize(
    "organ", ["label-SC_seg", "T2w_brain_seg", "desc-brain_mask", "desc-brain_msk", "desc-aseg_dseg", "mask"]
)
def test_an_organs_mask_never_stands_in(tmp_path, organ):
    write(tmp_path, "sub-1_T2w", f"sub-1_{organ}")
    with pytest.raises(UserError, match=f"{organ}.nii is not named as a lesion's"):
        found(tmp_path)
    assert found(tmp_path, labelled=False) == {"sub-1": ["sub-1_T2w"]}


def test_a_plain_seg_is_no_lesion_where_others_are_named_so(tmp_path):
    write(tmp_path, "sub-1_T2w", "sub-1_seg", "sub-2_T2w", "sub-2_seg")
    assert len(found(tmp_path)) == 2
    write(tmp_path, "sub-1_label-lesion_seg")
    with pytest.raises(UserError, match=r"sub-2_seg\.nii is not named"):
        found(tmp_path)


def test_a_sidecar_says_what_a_mask_is_of(tmp_path):
    write(tmp_path, "sub-1_T2w", "sub-1_mask")
    (tmp_path / "derivatives/manual/sub-1/anat/sub-1_mask.json").write_text('{"Type": "Lesion"}')
    assert found(tmp_path) == {"sub-1": ["sub-1_T2w", "sub-1_mask"]}


def test_series_and_phase_images_are_no_channels(tmp_path, caplog):
    write(tmp_path, "sub-1_part-mag_T1w", "sub-1_part-phase_T1w", "sub-1_label-L_mask")
    write(tmp_path, "sub-1_dir-AP_dwi", "sub-1_dir-PA_dwi", voxels=np.stack([VOXELS] * 7, -1))
    assert found(tmp_path) == {"sub-1": ["sub-1_part-mag_T1w", "sub-1_label-L_mask"]}
    assert "skipping 2 4D series" in caplog.text


def test_each_run_is_a_case_of_one_patient_and_trains_if_it_has_a_mask(tmp_path):
    write(tmp_path, "sub-1_run-1_T1w", "sub-1_run-2_T1w", "sub-1_FLAIR", "sub-1_run-2_label-L_mask")
    assert found(tmp_path) == {"sub-1_run-2": ["sub-1_FLAIR", "sub-1_run-2_T1w", "sub-1_run-2_label-L_mask"]}
    assert list(found(tmp_path, labelled=False)) == ["sub-1_run-1", "sub-1_run-2"]
    write(tmp_path, "sub-1_run-1_label-L_mask")
    assert [case.patient for case in find_dataset(tmp_path).cases] == ["sub-1"] * 2


def test_a_mask_that_names_no_run_goes_by_its_source_or_its_grid(tmp_path):
    write(tmp_path, "sub-1_acq-ax_T2w", "sub-1_acq-sag_T2w", "sub-1_label-L_mask")
    with pytest.raises(UserError, match="could be of sub-1_acq-ax or sub-1_acq-sag"):
        found(tmp_path)
    write(tmp_path, "sub-1_acq-ax_T2w", voxels=np.ones((4, 4, 2), np.uint8))
    write(tmp_path, "sub-2_run-1_T2w", "sub-2_run-2_T2w", "sub-2_FLAIR", "sub-2_FLAIR_label-L_mask", "sub-1_FLAIR")
    scans.save(tmp_path / "sub-1/anat/sub-1_FLAIR.nii", VOXELS, scans.oblique())
    assert list(found(tmp_path)) == ["sub-1_acq-sag", "sub-2_run-1"]


def test_a_dseg_is_coded_by_the_table_that_it_inherits(tmp_path):
    write(tmp_path, "sub-1_T1w", "sub-1_dseg")
    (tmp_path / "derivatives/manual/dseg.tsv").write_text("index\tname\n1\tcore\n1002\tpenumbra\n")
    coding = find_truths(tmp_path)[1]
    assert (coding.classes, coding.values) == (("background", "core", "penumbra"), (0, 1, 1002))


def test_a_data_set_of_derivatives_alone(tmp_path):
    names = ["sub-r1_ses-1_space-MNI_T1w", "sub-r1_ses-1_space-MNI_label-L_desc-T1lesion_mask"]
    for name in names:
        scans.save(tmp_path / f"derivatives/ATLAS/sub-r1/ses-1/anat/{name}.nii", VOXELS)
    assert found(tmp_path) == {"sub-r1_ses-1": names}
