"""What `predict` tells its reader: the doubt, the two tables and the page. A threshold stands in for the network."""

import base64
import gzip
import io
import os
import re
import shutil
import subprocess
from dataclasses import dataclass, replace

import nibabel as nib
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from scipy.spatial.transform import Rotation

from jaxseg.data import phantoms
from jaxseg.inference import doubt
from jaxseg.inference.batch import Batch, find_jobs
from jaxseg.inference.folder import Folder
from tests.inference.test_folder import MODEL, page, segmentation, table

TURNS = {
    "straight": np.eye(3),
    "left to right, top down": np.diag([-1, -1, -1]),
    "oblique": Rotation.from_euler("xyz", (20, -10, 15), degrees=True).as_matrix(),
    "oblique sagittal": Rotation.from_euler("zx", (-12, 9), degrees=True).as_matrix() @ np.eye(3)[:, [1, 2, 0]],
    "tilted gantry": np.array([[1, 0, 0], [0, 1, 0.3], [0, 0, 1]]),
}
RIGHT_FRONT_TOP, LEFT = (13, 11, 10), (-18, -4, -3)


@dataclass
class Threshold:
    """Whatever is bright in the first channel is class 3, with the probability that `sure` gives for the case."""

    sure: object = lambda case: 0.9
    models: tuple = (replace(MODEL, task=replace(phantoms.TASK, spacing=(2.0, 2.0, 2.0))),)
    team, spare_channels = (None,), 1

    def segment(self, scans, on_failure):
        for scan in scans:
            image = np.float32(scan.image[..., 0])
            found = image > (np.median(image[scan.brain]) + image.max()) / 2
            p = found * np.float32(self.sure(scan.id))
            yield scan, segmentation(np.uint8(3 * (p > 0.5)), np.stack([1 - p, 0 * p, 0 * p, p], -1))


def write_case(folder, turn="straight", balls=((RIGHT_FRONT_TOP, 11),), channels=phantoms.TASK.channels):
    """A round brain with bright balls, at their places in mm, in slices four times as thick as its pixels."""
    shape, matrix = (84, 84, 22), TURNS[turn] * [1, 1, 4]
    affine = nib.affines.from_matvec(matrix, -matrix @ (np.array(shape) - 1) / 2)
    world = nib.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))
    values = np.random.default_rng(0).uniform(95, 105, shape) * (np.linalg.norm(world, axis=-1) < 36)
    for centre, radius in balls:
        values[np.linalg.norm(world - centre, axis=-1) < radius] = 200
    image = nib.Nifti1Image(values.astype(np.int16), affine)
    for field in ("descrip", "db_name", "aux_file", "intent_name"):
        image.header[field] = b"Doe^Jane 1961"
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"Doe^Jane"))
    folder.mkdir(parents=True)
    for name in channels:
        image.to_filename(folder / f"scan_{name}.nii")
    return folder


def predict(out, cases, network=None):
    rows = [",".join([case.name, *map(str, files(case))]) for case in cases]
    (manifest := out.with_suffix(".csv")).write_text("\n".join([",".join(["case", *phantoms.TASK.channels]), *rows]))
    network = network or Threshold()
    batch = Batch(find_jobs([manifest], network.models[0].task, None), Folder(out))
    batch.run(batch.plan([manifest]), network, lambda _: None)
    assert not batch.errors


def files(case):
    return [path if (path := case / f"scan_{name}.nii").exists() else "" for name in phantoms.TASK.channels]


def planes(address):
    return np.hsplit(np.asarray(Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2])))), 3)


@pytest.mark.parametrize("seed", range(4))
def test_expected_dice_is_the_mean_over_truths_drawn_from_the_probabilities(seed):
    rng = np.random.default_rng(seed)
    probability = rng.beta(0.4, 0.6, 300)
    mask = (probability > 0.5) & (rng.random(300) < 0.9)
    truths = probability > rng.random((20_000, 1))
    drawn = 2 * (truths & mask).sum(1) / (truths.sum(1) + mask.sum())
    assert doubt.expected_dice(probability, mask) == pytest.approx(drawn.mean(), abs=0.01)


def test_an_empty_region_is_as_doubtful_as_its_likeliest_voxel():
    assert doubt.expected_dice(np.array([0.1, 0.4]), np.zeros(2, bool)) == pytest.approx(0.6)
    assert doubt.expected_dice(np.zeros(0), np.zeros(0, bool)) == 1


@pytest.mark.parametrize("turn", TURNS)
def test_lesions_and_pictures_lie_where_the_patient_has_them(tmp_path, turn):
    out = tmp_path / "out"
    predict(out, [write_case(tmp_path / "a", turn, ((RIGHT_FRONT_TOP, 11), (LEFT, 7)))])
    mask = nib.load(out / "a.nii.gz")
    numbers, count = ndimage.label(mask.get_fdata(), np.ones((3, 3, 3)))
    rows = [row for row in table(out / "lesions.csv") if row["region"] == "WT"]
    assert int(table(out / "volumes.csv")[0]["WT_lesions"]) == len(rows) == count == 2
    for row, centre in zip(rows, (RIGHT_FRONT_TOP, LEFT), strict=True):
        own = numbers == numbers[tuple(int(row[axis]) for axis in "ijk")]
        mm = [float(row[f"{axis}_mm"]) for axis in "xyz"]
        assert mm == pytest.approx(nib.affines.apply_affine(mask.affine, ndimage.center_of_mass(own)), abs=0.06)
        assert mm == pytest.approx(centre, abs=1) and row["dropped"] == "0"
        assert float(row["ml"]) == pytest.approx(own.sum() * 0.004) and 0.8 < float(row["confidence"]) <= 0.9

    largest, other = page(out)[0]["views"]
    for view, rightwards in ((largest, [1, 1, 1]), (other, [-1, -1, None])):
        overlays, greys = planes(view["overlay"]), planes(view["channels"]["t2"])
        for overlay, grey, (column, row), side in zip(overlays, greys, view["cut"]["point"], rightwards, strict=True):
            pieces, _ = ndimage.label(overlay)
            ball = np.argwhere(pieces == pieces[row, column])
            down, right = ball.mean(0) - (len(grey) - 1) / 2
            assert overlay[row, column] == 3 and grey[overlay > 0].mean() > 180
            assert side in (None, np.sign(right)) and (down < 0 or view is other)
            assert abs(np.ptp(ball[:, 0]) - np.ptp(ball[:, 1])) <= 2, "a ball is round, to within a slice"


def test_the_doubtful_come_first_and_the_corrected_last(tmp_path):
    sure = {"sure": 0.99, "unsure": 0.7, "empty": 0.0, "nearly": 0.4, "no_t1ce": 0.9, "corrected": 0.6}
    cases = [write_case(tmp_path / name) for name in sure]
    (tmp_path / "no_t1ce" / "scan_t1ce.nii").unlink()
    predict(out := tmp_path / "out", cases[1:], Threshold(sure.get))
    mask = nib.load(out / "corrected.nii.gz")
    nib.Nifti1Image(np.int16(mask.get_fdata() > 0) * 2, mask.affine).as_reoriented(
        [[2, -1], [0, 1], [1, -1]]
    ).to_filename(out / "corrected.nii.gz")
    before = {case["name"]: case for case in page(out)}["corrected"]["views"][0]
    predict(out, cases[:1], Threshold(sure.get))

    shown = {case["name"]: case for case in page(out)}
    assert list(shown) == ["nearly", "no_t1ce", "empty", "unsure", "sure", "corrected"]
    doubts = {row["case"]: row["doubt"] and float(row["doubt"]) for row in table(out / "volumes.csv")}
    assert doubts == {name: "" if case["doubt"] is None else case["doubt"] for name, case in shown.items()}
    assert (doubts["unsure"], doubts["empty"], doubts["nearly"]) == pytest.approx((0.3, 0.5, 0.7))
    assert shown["no_t1ce"]["notices"] == ["it has no t1ce channel"]
    assert list(shown["no_t1ce"]["views"][0]["channels"]) == ["flair", "t1", "t2"]
    assert planes(shown["nearly"]["views"][0]["channels"]["flair"])[0].max() > 200
    (after,) = shown["corrected"]["views"]
    assert after["channels"] == before["channels"]
    np.testing.assert_array_equal(planes(after["overlay"]), np.array(planes(before["overlay"])) // 3 * 2)


def test_names_stay_text_and_nothing_of_a_header_or_a_path_is_written(tmp_path):
    (model,), markup = Threshold.models, "</script><img src=x onerror=alert(1)>"
    coding = replace(model.task.coding, name="own", classes=("none", "a", "b", markup), regions=((markup, (3,)),))
    network = Threshold(models=(replace(model, task=replace(model.task, coding=coding)),))
    predict(out := tmp_path / "out", [write_case(tmp_path / "Doe Jane" / "=1+1")], network)
    assert [(case["name"], case["regions"][0][0]) for case in page(out)] == [("=1+1", markup)]
    assert "<img" not in (out / "review.html").read_text()
    assert [table(out / name)[0]["case"] for name in ("volumes.csv", "lesions.csv")] == ["'=1+1"] * 2
    for path in filter(lambda path: path.is_file(), out.rglob("*")):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        assert b"Doe^" not in content and b"Doe Jane" not in content


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_lists_the_cases_from_the_one_file(tmp_path):
    predict(tmp_path / "out", [write_case(tmp_path / name) for name in "ab"], Threshold({"a": 0.9, "b": 0.6}.get))
    alone = (tmp_path / "out" / "review.html").rename(tmp_path / "alone.html")
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    shown = subprocess.run(["chromium", *flags, "--dump-dom", alone.as_uri()], capture_output=True, text=True).stdout
    assert re.findall(r"<h2>(.*?)</h2><p>Doubt <b>(.*?)</b>", shown) == [("b", "0.40"), ("a", "0.10")]
    assert shown.count('type="radio"') == 4
