import shutil

import nibabel as nib
import numpy as np
import pytest

from jaxseg.errors import UserError
from jaxseg.reporting import rivals
from jaxseg.reporting.comparison import OVERALL, compare
from jaxseg.reporting.runs import load_run

CLEAN = "fold,case,WT,TC,ET\n0,a,0.8,0.7,0.6\n0,b,0.7,0.6,0.5\n1,c,0.3,0.2,0.1\n1,never_held_out,0,0,0\n"
LONG = "case,region,dice\n" + "".join(
    f"{case},{region},{top - 0.1 * inner:.1f}\n"
    for case, top in {"a": 0.8, "b": 0.7, "c": 0.3}.items()
    for inner, region in enumerate(["WT", "TC", "ET"])
)


@pytest.fixture
def beside(make_run, tmp_path):
    def beside(text):
        (path := tmp_path / "other.csv").write_text(text, encoding="utf-8")
        return compare([run, rivals.load(path, [run], rivals.Options())])[1]

    run = load_run(make_run())
    return beside


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        LONG,
        "\ufeffResults;;\r\n\r\n" + CLEAN.replace(",", ";").replace(".", ",") + ";Mean;0,6;0,5;0,4\r\n",
        "Case\tDice_ET\ttc dice\tDice (WT)\nA.nii.gz\t60%\t70 %\t80%\nb\t.5\t.6\t.7\nc\t1e-1\t.2\t.3\n",
    ],
)
def test_scores_as_people_save_them_are_paired_on_the_held_out_cases(beside, text):
    other = beside(text)
    assert (other.dice["WT"].cases, other.dice["WT"].mean) == (3, pytest.approx(0.6))
    found = {region: each.mean for region, each in other.differences["dice"].items()}
    assert found == pytest.approx({"WT": -0.1, "TC": -0.2, "ET": -0.3, OVERALL: -0.2})


def test_what_a_table_lacks_is_left_out_and_counts_of_lesions_give_f1(beside, caplog):
    other = beside("case,region,dice,lesion_tp,lesion_fp,lesion_fn\na,WT,0.5,3,1,1\nb,WT,nan,0,0,0\n")
    assert other.scores == {"dice": {"WT": {"a": 0.5}}, "lesion_f1": {"WT": {"a": 0.75, "b": 1}}}
    assert "lacks a Dice for 3 of the 3 held-out cases, such as that of a in TC" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("0.8", "80"), "line 2: 80 is no dice"),
        (CLEAN.replace("0.8", "high"), "line 2: 'high' is not a number"),
        (CLEAN.replace(".", ","), "line 2: has more cells than the header"),
        (CLEAN + "2,a,0.1,0.1,0.1\n", "two different scores for a"),
        ("case,tumour\na,0.5\n", r"a column of Dice for each region \(WT, TC, ET\)"),
        ("case,WT\nz,0.5\n", "scores none of the held-out cases"),
    ],
)
def test_a_doubtful_table_is_refused(beside, text, message):
    with pytest.raises(UserError, match=message):
        beside(text)


def test_masks_are_scored_as_the_runs_own_were(tiny_run, phantom_folder, tmp_path):
    run = load_run(tiny_run)
    for path in (tiny_run / "held_out").glob("*.nii.gz"):
        mask = nib.load(path)
        nib.save(nib.Nifti1Image(np.minimum(mask.dataobj, 3), mask.affine), tmp_path / path.name)
    with pytest.raises(UserError, match="--prediction-labels"):
        rivals.load(tmp_path, [run], rivals.Options())
    own, other = compare([run, rivals.load(tmp_path, [run], rivals.Options(prediction_labels="brats2023"))])
    assert other.scores == own.scores and list(own.scores) == ["dice", "hd95_area", "lesion_f1"]

    run.held_out.truths.clear()
    with pytest.raises(UserError, match="give --truth"):
        rivals.load(tmp_path, [run], rivals.Options())
    for fold, path in enumerate((tiny_run / "held_out").glob("*.nii.gz")):
        (own_fold := tmp_path / f"nnunet/fold_{fold}/validation").mkdir(parents=True)
        shutil.copy(path, own_fold)
    assert rivals.is_rival(masks := tmp_path / "nnunet")
    assert compare([run, rivals.load(masks, [run], rivals.Options(phantom_folder))])[1].scores == own.scores
