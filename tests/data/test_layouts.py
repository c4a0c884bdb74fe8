import json
import shutil

import numpy as np
import pytest

from jaxseg.data import prepare
from jaxseg.data.layouts import discover, find_dataset, find_inputs, find_truths
from jaxseg.data.subjects import load_subject
from jaxseg.data.task import IGNORED
from jaxseg.errors import UserError
from tests.data import scans


def kaggle(root):
    paths = scans.brats(root, "BraTS20_Training_355", ending=".nii")
    paths["seg"].rename(paths["seg"].with_name("W39_1998.09.19_Segm.nii"))
    (root / "name_mapping.csv").write_text("Grade\n")


def graded_with_strays(root):
    folder = scans.brats(root / "HGG")["seg"].parent
    for name in ("mask.nii.gz", "old_seg.nii.gz", "._Brats18_X_1_1_t1.nii.gz", ".DS_Store"):
        (folder / name).write_bytes(b"stray")
    (folder / "loop").symlink_to(root)


@pytest.mark.parametrize(
    ("write", "coding"),
    [
        (graded_with_strays, "brats2017"),
        (kaggle, "brats2017"),
        (lambda root: scans.brats(root, "BraTS2021_00000"), "brats2017"),
        (lambda root: scans.brats(root, "BraTS-MET-00001-000", values=(0, 1, 2, 3)), "brats2023"),
        (scans.decathlon, "decathlon"),
        (scans.nnunet, "decathlon"),
    ],
)
def test_every_glioma_layout_gives_the_same_arrays(tmp_path, write, coding):
    write(tmp_path)
    channels, classes = scans.head()
    for dataset in (find_dataset(tmp_path), find_inputs(tmp_path, scans.first_case(tmp_path)[1])):
        assert (len(dataset.cases), dataset.channels, dataset.coding.name) == (1, scans.CHANNELS, coding)
    subject = scans.subject(tmp_path)
    np.testing.assert_allclose(subject.image, scans.expected_image(channels), atol=1e-3)
    np.testing.assert_array_equal(subject.label, classes[scans.BOX])
    assert subject.class_counts == tuple(np.bincount(classes[scans.BOX].ravel()))
    assert find_truths(tmp_path) == ({subject.id: dataset.cases[0].label}, dataset.coding)


@pytest.mark.parametrize(
    ("case", "values", "coding"),
    [
        ("BraTS-GLI-00005-001", (0, 1, 2, 3), "brats2023"),
        ("BraTS-GLI-00005-100", (0, 1, 2, 3), "brats2024gli"),
        ("BraTS-PED-00005-000", (0, 1, 2, 4), "brats2024ped"),
        ("mine", (0, 1, 2, 4), "brats2017"),
        ("mine", (0, 1, 1, 1), "binary"),
    ],
)
def test_coding_follows_ids_and_values(tmp_path, case, values, coding):
    scans.brats(tmp_path, case, values=values)
    assert find_dataset(tmp_path).coding.name == coding


@pytest.mark.parametrize("cases", [["BraTS-PED-00005-000"], ["mine"], ["BraTS-GLI-00001-000", "BraTS-GLI-00002-100"]])
def test_a_doubtful_coding_asks_for_the_flag(tmp_path, cases):
    for case in cases:
        scans.brats(tmp_path, case, values=(0, 1, 2, 3))
    with pytest.raises(UserError, match="--labels"):
        find_dataset(tmp_path)
    assert find_dataset(tmp_path, coding="decathlon").coding.name == "decathlon"


def test_one_4_anywhere_decides_paediatric_data(tmp_path):
    for number in range(20):
        scans.save(tmp_path / f"BraTS-PED-{number:05d}-000-seg.nii", np.full((2, 2, 2), 3, np.uint8))
    assert find_truths(tmp_path)[1].name == "brats2023"
    scans.save(tmp_path / "BraTS-PED-00099-000-seg.nii", np.full((2, 2, 2), 4, np.uint8))
    assert find_truths(tmp_path)[1].name == "brats2024ped"


def test_meningioma_radiotherapy(tmp_path):
    channels, classes = scans.head()
    for suffix, volume in (("t1c", channels["t1ce"]), ("gtv", classes.clip(0, 1))):
        scans.save(tmp_path / f"BraTS-MEN-RT-0002-1/BraTS-MEN-RT-0002-1_{suffix}.nii.gz", volume)
    dataset = find_dataset(tmp_path)
    assert (dataset.channels, dataset.coding.name) == (("t1ce",), "binary")
    assert dataset.cases[0].patient == "BraTS-MEN-RT-0002"


@pytest.mark.parametrize(
    ("raw", "names"),
    [("rawdata", ("{}_flair", "{}_dwi", "{}_adc")), ("", ("anat/{}_FLAIR", "dwi/{}_dwi", "dwi/{}_adc"))],
)
def test_bids(tmp_path, raw, names):
    channels, classes = scans.head()
    for session in ("ses-1", "ses-2"):
        for name in names:
            scans.save(tmp_path / raw / "sub-a" / session / f"{name.format(f'sub-a_{session}')}.nii.gz", channels["t1"])
        for suffix in ("msk", "desc-brain_mask", "desc-preproc_dwi"):
            scans.save(tmp_path / f"derivatives/sub-a/{session}/sub-a_{session}_{suffix}.nii.gz", classes.clip(0, 1))
    for path in (tmp_path, tmp_path / raw, tmp_path / raw / "sub-a"):
        dataset = find_dataset(path)
        assert [(case.id, case.patient) for case in dataset.cases] == [(f"sub-a_ses-{n}", "sub-a") for n in (1, 2)]
        assert (dataset.channels, dataset.coding.name) == (("flair", "dwi", "adc"), "binary")
        assert dataset.cases[1].label.name == "sub-a_ses-2_msk.nii.gz"


def test_wmh_ignores_other_pathology(tmp_path):
    channels, classes = scans.head()
    for name in ("pre/FLAIR", "pre/T1", "pre/3DT1", "orig/FLAIR", "orig/T1"):
        scans.save(tmp_path / f"Utrecht/0/{name}.nii.gz", channels["t1"])
    scans.save(tmp_path / "Utrecht/0/wmh.nii.gz", classes.clip(0, 2).astype(np.float32))
    for path in (tmp_path, tmp_path / "Utrecht/0"):
        case, task = scans.first_case(path)
        assert (case.id, task.channels, case.channels["t1"].parent.name) == ("Utrecht_0", ("flair", "t1"), "pre")
    subject = scans.subject(tmp_path)
    np.testing.assert_array_equal(subject.label == IGNORED, classes[scans.BOX] >= 2)
    assert sum(subject.class_counts) == np.sum(classes[scans.BOX] < 2)


def test_nnunet_test_images_are_predicted_but_not_trained_on(tmp_path):
    scans.nnunet(tmp_path)
    for index in range(4):
        scans.save(tmp_path / f"imagesTs/two_{index:04d}.nii.gz", scans.head()[0]["t1"])

    def ids(path, labelled):
        return [case.id for case in discover(path, labelled=labelled).cases]

    assert ids(tmp_path, True) == list(find_truths(tmp_path / "labelsTr")[0]) == ["one"]
    assert (ids(tmp_path, False), ids(tmp_path / "imagesTs", False)) == (["one", "two"], ["two"])


def test_a_missing_channel_stops_training_but_only_its_own_prediction(tmp_path):
    scans.brats(tmp_path, "Brats18_X_1_1")
    _, task = scans.first_case(tmp_path)
    scans.brats(tmp_path, "Brats18_X_2_1")["t1ce"].unlink()
    for path in (tmp_path, tmp_path / "Brats18_X_2_1"):
        with pytest.raises(UserError, match=r"Brats18_X_2_1.*no t1ce channel"):
            find_dataset(path)
    good, bad = find_inputs(tmp_path, task).cases
    prepare.load_scan(good, task)
    with pytest.raises(UserError, match=r"Brats18_X_2_1.*no t1ce channel"):
        prepare.load_scan(bad, task)


def test_labels_matter_only_where_they_are_needed(tmp_path):
    paths = scans.brats(tmp_path)
    _, task = scans.first_case(tmp_path)
    paths["seg"].with_suffix("").write_bytes(b"a second truth")
    with pytest.raises(UserError, match="could be its label"):
        find_dataset(tmp_path)
    prepare.load_scan(find_inputs(tmp_path, task).cases[0], task)
    paths["seg"].with_suffix("").unlink()
    paths["seg"].unlink()
    with pytest.raises(UserError, match="no label file"):
        find_truths(tmp_path)


def test_two_cases_cannot_share_an_id(tmp_path):
    scans.brats(tmp_path / "HGG")
    shutil.copytree(tmp_path / "HGG", tmp_path / "LGG")
    with pytest.raises(UserError, match=r"HGG.*LGG.*same id"):
        find_dataset(tmp_path)


def test_truths_in_a_flat_folder(tmp_path):
    values = np.array([0, 1, 2, 4], np.uint8)[scans.head()[1]]
    paths = {"a": scans.save(tmp_path / "a.nii.gz", values), "b": scans.save(tmp_path / "b_seg.nii.gz", values)}
    truths, coding = find_truths(tmp_path)
    assert (truths, coding.name) == (paths, "brats2017")


def test_nothing_to_find(tmp_path):
    with pytest.raises(UserError, match="manifest"):
        find_dataset(tmp_path)
    with pytest.raises(UserError, match="no such file"):
        find_dataset(tmp_path / "absent")


def test_real_layouts(real_data):
    assert len(find_truths(real_data / "brats2018")[0]) == 18
    for folder, coding, grid_channel, spacing in [
        ("brats2018/val/Brats18_2013_3_1", "brats2017", "flair", 1),
        ("brats2023", "brats2023", "flair", 1),
        ("isles2022", "binary", "dwi", 2),
    ]:
        case, task = scans.first_case(real_data / folder)
        assert (task.coding.name, task.grid_channel, task.spacing) == (coding, grid_channel, (spacing,) * 3)
        truth = scans.voxels(case.label)
        counts = np.bincount(load_subject(case, task, task.coding).label.ravel())
        assert list(counts[1:]) == [np.sum(truth == value) for value in task.coding.values[1:]]


def test_nnunet_cases_that_all_lack_the_first_channel_keep_the_others(tmp_path):
    scans.nnunet(tmp_path)
    _, task = scans.first_case(tmp_path)
    for path in tmp_path.rglob("*_0000.nii*"):
        path.unlink()
    for path in tmp_path.rglob("labelsTr/*"):
        path.unlink()
    image = prepare.load_scan(find_inputs(tmp_path, task).cases[0], task, spare=1).image
    assert image.any((0, 1, 2)).sum() == len(task.channels) - 1


@pytest.mark.parametrize(
    ("case", "values", "cause"),
    [
        ("Brats18_X_1_1", (0, 1, 1, 1), "only 0 and 1"),
        ("BraTS-GLI-00001-100", (0, 1, 1, 1), "only 0 and 1"),
        ("BraTS-MET-00001-000", (0, 1, 2, 4), "enhancing tumour, 3"),
        ("mine", (0, 1, 2, 2), "enhancing tumour, 4"),
    ],
)
def test_values_that_fit_a_coding_but_are_plainly_not_in_it(tmp_path, case, values, cause):
    scans.brats(tmp_path, case, values=values)
    with pytest.raises(UserError, match=f"{cause}.*--labels"):
        find_truths(tmp_path)


def test_oedema_inside_necrosis_is_another_coding(tmp_path):
    def tumour(*outwards):
        volume = np.zeros((0, 0, 0), np.uint8)
        for value in (*outwards, 0):
            volume = np.pad(volume, 2, constant_values=value)
        scans.save(tmp_path / "BraTS-GLI-00001-000-seg.nii", volume)

    for outwards in ((1, 3, 2), (1, 2), (3,)):
        tumour(*outwards)
        assert find_truths(tmp_path)[1].name == "brats2023"
    tumour(2, 3, 1)
    with pytest.raises(UserError, match=r"necrosis surrounds.*--labels"):
        find_truths(tmp_path)


def test_one_cavity_gives_metastases_their_coding(tmp_path):
    for number, value in enumerate((3, 3, 4)):
        scans.save(tmp_path / f"BraTS-MET-0000{number}-000-seg.nii", np.full((2, 2, 2), value, np.uint8))
    coding = find_truths(tmp_path)[1]
    regions = {name: {coding.values[index] for index in classes} for name, classes in coding.regions}
    assert regions == {"WT": {1, 2, 3}, "TC": {1, 3}, "ET": {3}, "RC": {4}}


def test_a_patient_has_one_name_under_several_years(tmp_path):
    for case in ("Brats17_TCIA_201_1", "Brats18_TCIA01_201_1"):
        scans.brats(tmp_path, case)
    assert len({case.patient for case in find_dataset(tmp_path).cases}) == 1


def test_nnunets_list_of_files_and_normalisations(tmp_path, monkeypatch):
    monkeypatch.setenv("SCANS", str(tmp_path / "elsewhere"))
    paths = scans.brats(tmp_path / "elsewhere", "a", values=(0, 1, 1, 1))
    images = [str(paths["t1"]), "../elsewhere/a/a_t2.nii.gz", "$SCANS/a/a_flair.nii.gz", str(paths["t1ce"])]
    description = {
        "channel_names": dict(enumerate(["noNorm", "CT", "CT", "T2"])),
        "labels": {"background": 0, "bleed": 1},
        "dataset": {"one": {"images": images, "label": str(paths["seg"])}},
    }
    (file := tmp_path / "raw/dataset.json").parent.mkdir()
    file.write_text(json.dumps(description))
    dataset = find_dataset(file.parent)
    assert dataset.normalisations == {"nonorm": "none", "ct1": "ct", "ct2": "ct"}
    got = {name: path.resolve() for name, path in dataset.cases[0].channels.items()}
    assert got == {"nonorm": paths["t1"], "ct1": paths["t2"], "ct2": paths["flair"], "t2": paths["t1ce"]}
    images.pop()
    file.write_text(json.dumps(description))
    with pytest.raises(UserError, match='one in "dataset" needs'):
        find_dataset(file)


def test_ct_by_its_files_name(tmp_path):
    for name in ("a_CT", "b_ct"):
        scans.save(tmp_path / f"{name}.nii", scans.head()[1])
    assert discover(tmp_path, labelled=False).normalisations == {"ct": "ct"}
    for name in ("a_t1", "b_t1", "c_t1"):
        scans.save(tmp_path / f"{name}.nii", scans.head()[1])
    assert discover(tmp_path, labelled=False).channels == ("t1",)


def test_folders_that_link_to_one_another_are_read_once(tmp_path):
    names = [f"case{number}" for number in range(10)]
    for name in names:
        scans.save(tmp_path / name / "flair.nii", scans.head()[1])
        for other in (*names, ".."):
            (tmp_path / name / f"a{other}").symlink_to(tmp_path / other)
        (tmp_path / name / "itself").symlink_to("itself")
    assert [(case.id, case.faults) for case in discover(tmp_path, labelled=False).cases] == [(n, ()) for n in names]


def test_folders_deeper_than_pythons_stack(tmp_path):
    folders = [tmp_path]
    for _ in range(1100):
        folders.append(folders[-1] / "d")
        folders[-1].mkdir()
    file = scans.save(folders[-1] / "a_flair.nii", scans.head()[1])
    try:
        assert discover(tmp_path, labelled=False).cases[0].files == (file,)
    finally:
        file.unlink()
        for folder in folders[:0:-1]:  # pytest's own removal is recursive
            folder.rmdir()
