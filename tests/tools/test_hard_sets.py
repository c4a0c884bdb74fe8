import nibabel as nib
import numpy as np

from jaxseg.data.codings import CODINGS
from jaxseg.data.layouts import find_dataset
from tests.data import scans
from tools import hard_sets


def test_thinned_scans_lie_where_they_did_and_keep_their_regions(phantom_folder, tmp_path):
    hard_sets.thinned(phantom_folder, tmp_path, 2)
    before, after = (find_dataset(folder) for folder in (phantom_folder, tmp_path))
    assert [name for name, _ in after.coding.regions] == [name for name, _ in before.coding.regions]
    thin, thick = (nib.as_closest_canonical(nib.load(each.cases[0].channels["flair"])) for each in (before, after))
    np.testing.assert_allclose(thick.dataobj[:, :, 5], thin.get_fdata()[:, :, 10:12].mean(2), rtol=1e-5)
    np.testing.assert_allclose(thick.affine @ [0, 0, 5, 1], thin.affine @ [0, 0, 10.5, 1])


def test_painted_lesions_have_the_masks_shapes_and_avoid_the_tumour(tmp_path):
    rng, tumour = np.random.default_rng(0), np.zeros((60, 30, 30), np.uint8)
    tumour[5:15, 5:15, 5:15] = 1
    for number in range(3):
        for name in ("flair", "t1", "t1ce", "t2"):
            scans.save(tmp_path / f"data/c{number}/c{number}_{name}.nii.gz", rng.normal(100, 1, tumour.shape))
        scans.save(tmp_path / f"data/c{number}/c{number}_seg.nii.gz", 4 * tumour)
        scans.save(tmp_path / f"masks/m{number}.nii.gz", np.pad(np.ones((1, 1, number + 1), np.uint8), 3))
    hard_sets.painted(tmp_path / "data", tmp_path / "out", tmp_path / "masks")
    (case,) = find_dataset(tmp_path / "out/val").cases
    label, flair = scans.voxels(case.label) > 0, scans.voxels(case.channels["flair"])
    assert label.sum() % 3 == 0 < label.sum() and not flair[:29].any() and flair[label].mean() > 105


def test_f1_counts_only_lesions_over_ten_cubic_millimetres(tmp_path):
    truth, guess = np.zeros((2, 30, 5, 5), np.uint8)
    truth[0:3, :2, :2] = truth[5:8, :2, :2] = truth[10, 0, 0] = 1
    guess[0, 0, 0] = guess[15:18, :2, :2] = guess[25, 0, 0] = 1
    hard_sets._write(tmp_path, "a", [1.0 + truth], truth, np.eye(4))
    hard_sets._describe(tmp_path, ["flair"], CODINGS["binary"])
    scans.save(tmp_path / "out/a.nii.gz", guess, np.eye(4))
    assert hard_sets.lesion_f1(tmp_path, tmp_path / "out") == 0.5
