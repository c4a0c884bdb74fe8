import numpy as np
import pytest

from jaxseg.commands import check
from jaxseg.errors import UserError
from tests.data import scans


def test_a_sound_data_set_is_described(tmp_path, capsys):
    scans.decathlon(tmp_path)
    assert check.main([str(tmp_path)]) == 0
    output = capsys.readouterr().out
    share = np.mean(scans.head()[1][scans.BOX] == 1)
    for fact in ("Decathlon", "flair, t1, t1ce, t2", "2 necrosis", "14×17×11 at 1×1×1 mm", f"necrosis: {share:.2%}"):
        assert fact in output


def test_every_problem_is_listed_at_once(tmp_path, capsys):
    cases = [scans.brats(tmp_path, f"Brats18_X_{number}_1") for number in range(6)]
    cases[0]["t2"].unlink()
    damaged = [cases[0]["flair"], cases[1]["t1"], cases[1]["t1ce"]]
    for path in damaged:
        path.write_bytes(path.read_bytes()[:-20])
    scans.save(cases[1]["seg"], np.full(scans.SHAPE, 7, np.uint8))
    cases[2]["seg"].unlink()
    scans.save(cases[3]["seg"], scans.voxels(cases[3]["seg"]), scans.oblique())
    scans.save(cases[4]["t1"], np.where(scans.voxels(cases[4]["t1"]), 1, np.nan))

    assert check.main([str(tmp_path)]) == 2
    output = capsys.readouterr().out
    causes = ["no t2 channel", "value 7", "no label file", "on the grid of none", "NaN", "7 problems", "2 sound cases"]
    for cause in (*causes, *(f"{path}: damaged" for path in damaged)):
        assert cause in output


def test_an_undecided_coding_hides_no_other_problem(tmp_path, capsys):
    scans.brats(tmp_path, "a", values=(0, 1, 2, 3))
    assert check.main([str(tmp_path), "--labels", "brats2023"]) == 0
    scans.brats(tmp_path, "b", values=(0, 1, 2, 3))["t1"].write_bytes(b"")
    assert check.main([str(tmp_path)]) == 2
    output = capsys.readouterr().out
    assert "--labels" in output and "b_t1.nii.gz: damaged" in output


def test_scans_without_labels_are_no_problem(tmp_path, capsys):
    scans.brats(tmp_path)["seg"].unlink()
    assert check.main([str(tmp_path)]) == 0
    assert "0 labelled" in capsys.readouterr().out


def test_a_misspelt_setting_is_named_before_any_file_is_read(tmp_path):
    with pytest.raises(UserError, match="did you mean 'epochs'"):
        check.main([str(tmp_path), "--set", "epocs=3"])
