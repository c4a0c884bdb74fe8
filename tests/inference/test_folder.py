"""What `predict` does to a folder that is not empty. A stand-in for the network keeps this quick."""

import csv
import gzip
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
from isal import igzip

from jaxseg.cleanup import Removed
from jaxseg.data import phantoms, prepare, restore
from jaxseg.data.traits import Traits
from jaxseg.errors import UserError
from jaxseg.inference import stamps
from jaxseg.inference.batch import Batch, find_jobs
from jaxseg.inference.doubt import Beliefs
from jaxseg.inference.folder import MAPS, Folder
from jaxseg.inference.model import Model, Stage
from jaxseg.inference.segmenter import Segmentation

A, B, C = CASES = [f"phantom_00{n}" for n in range(3)]
SUMMARIES = ["lesions.csv", "review.html", "volumes.csv"]
MODEL = Model(phantoms.TASK, (Stage(None, None, phantoms.TASK.coding),))


def segmentation(labels, probabilities, removed=()):
    beliefs = Beliefs.where(probabilities[..., 0] < 1, lambda voxels: probabilities[*voxels.T])
    return Segmentation(labels, probabilities, removed, beliefs)


@dataclass
class Network:
    """Labels the first `slices` of each brain as class 3. `before` hears of each scan first."""

    slices: int = 5
    before: object = lambda scan: None
    models: tuple = (MODEL,)
    removed: object = lambda scan: ()
    team, spare_channels = (None,), 0

    def segment(self, scans, on_failure):
        for scan in scans:
            if message := self.before(scan):
                on_failure(scan, message)
                continue
            labels = np.uint8(3 * scan.brain)
            labels[self.slices :] = 0
            yield scan, segmentation(labels, np.eye(4, dtype=np.float32)[labels], self.removed(scan))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def predict(phantom_folder, out):
    def call(cases=CASES, network=None, maps=(), labels=None, data=phantom_folder, **options):
        network, inputs = network or Network(), [data / case for case in cases]
        batch = Batch(find_jobs(inputs, network.models[0].task, labels), Folder(out), maps, **options)
        batch.run(batch.plan(inputs), network, lambda _: None)
        return batch

    return call


def voxels(path):
    return np.asarray(nib.load(path).dataobj)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.parent.name != ".review")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def note(path):
    return json.loads(nib.load(path).header.extensions[-1].get_content().partition(b"=")[2].rstrip(b"\0"))


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def page(out):
    text = (out / "review.html").read_text()
    return json.loads(text.partition('type="application/json">')[2].partition("</script>")[0])["cases"]


def assert_nothing_stale(out, cases):
    masks = {path.name.partition(".")[0]: path for path in (*out.glob("[!.]*.nii.gz"), *out.glob("*.nii"))}
    volumes = {
        case: np.count_nonzero(voxels(masks[case])) * np.prod(nib.load(masks[case]).header.get_zooms()) / 1000
        for case in cases
    }
    readers = {
        "volumes.csv": lambda path: {row["case"]: float(row["WT_ml"]) for row in table(path)},
        "lesions.csv": lambda path: {
            case: sum(
                float(r["ml"]) for r in table(path) if (r["case"], r["region"], r["dropped"]) == (case, "WT", "0")
            )
            for case in {row["case"] for row in table(path)}
        },
        "review.html": lambda _: {case["name"]: case["regions"][0][1] for case in page(out)},
    }
    for name, read in readers.items():
        assert not (out / name).exists() or read(out / name) == pytest.approx(volumes, abs=6e-4)
    for path in out.glob("probabilities/[!.]*.gz"):
        np.testing.assert_array_equal(voxels(path).argmax(-1) > 0, voxels(out / path.name) > 0)


def assert_consistent(out, cases):
    assert all((out / name).exists() for name in SUMMARIES)
    assert_nothing_stale(out, cases)
    assert sorted(path.stem for path in out.glob(".review/[!.]*.json")) == sorted(cases)


def painted(image):
    values = np.asarray(image.dataobj).copy()
    values[9:12, 9:12, 9:12] = 2
    return values


def with_nibabel(image):
    return nib.Nifti1Image(painted(image), image.affine, image.header)


def without_extensions(image):
    image = with_nibabel(image)
    image.header.extensions.clear()
    return image


EDITORS = {
    "nibabel": with_nibabel,
    "without extensions": without_extensions,
    "new header": lambda image: nib.Nifti1Image(painted(image).astype(np.int16), image.affine),
    "floats": lambda image: nib.Nifti1Image(painted(image), image.affine, image.header, dtype=np.float32),
    "other axes": lambda image: with_nibabel(image).as_reoriented([[1, 1], [2, -1], [0, 1]]),
    "affine alone": lambda image: nib.Nifti1Image(np.asarray(image.dataobj), image.affine * [2, 1, 1, 1], image.header),
}


def correct(out, case=A, editor=with_nibabel, suffix=".nii.gz"):
    path = out / f"{case}{suffix}"
    editor(nib.load(out / f"{case}.nii.gz")).to_filename(path)
    return path, path.read_bytes()


@pytest.mark.parametrize(("editor", "suffix"), [*((name, ".nii.gz") for name in EDITORS), ("new header", ".nii")])
def test_a_correction_is_kept_and_the_rest_is_replaced(predict, out, caplog, editor, suffix):
    predict([A, B], maps=MAPS)
    path, saved = correct(out, A, EDITORS[editor], suffix)
    first = voxels(out / f"{B}.nii.gz")
    batch = predict([A, B], Network(7), MAPS)
    assert path.read_bytes() == saved and f"{path}: kept" in caplog.text
    assert (batch.kept, batch.written, batch.errors) == ([A], [B], [])
    assert voxels(out / f"{B}.nii.gz").sum() > first.sum() and not list(out.glob(f"*/{A}.nii*"))
    assert_consistent(out, [A, B])


@pytest.mark.parametrize("failure", [None, "out of memory"])
def test_a_correction_saved_during_the_call_is_kept(predict, out, failure):
    predict([A], maps=MAPS)
    saved = []
    predict([A], Network(7, lambda _: saved.extend(correct(out)) or failure), MAPS)
    assert contents(out).keys() == {f"{A}.nii.gz", *SUMMARIES} and saved[0].read_bytes() == saved[1]
    assert_consistent(out, [A])


def test_equal_inputs_give_equal_bytes_and_nothing_else(predict, out):
    predict()
    first = contents(out)
    nib.load(out / f"{A}.nii.gz").to_filename(out / f"{A}.nii")
    predict(network=Network(7))
    predict()
    assert contents(out) == first and first.keys() == {*SUMMARIES, *(f"{case}.nii.gz" for case in CASES)}
    assert b"phantom" not in gzip.decompress(first[f"{A}.nii.gz"])


def test_files_of_release_0_2_are_moved_aside_unless_they_were_saved_again(predict, out):
    predict(maps=MAPS[:1])
    for path in out.rglob("*.gz"):
        image = nib.load(path)
        image = nib.Nifti1Image(np.asarray(image.dataobj), image.affine, image.header)
        image.header.extensions.clear()
        with path.open("wb") as file, igzip.IGzipFile("", "wb", 1, file, mtime=0) as stream:
            image.to_stream(stream)
    correct(out, C)
    shutil.rmtree(out / ".review")
    (out / f"{A}.nii.gz.old").write_bytes(b"an earlier correction")
    before = contents(out)
    assert predict([B]).written == [B] and not (out / f"{B}.nii.gz.old").exists()
    assert (out / "probabilities" / f"{A}.nii.gz").exists()
    batch = predict(network=Network(7), maps=MAPS[:1])
    assert (sorted(batch.written), batch.kept, batch.errors) == ([A, B], [C], [])
    del before[f"{B}.nii.gz"]
    assert set(before.values()) <= set(contents(out).values())
    assert_consistent(out, CASES)


def test_calls_keep_each_others_rows_even_at_once(predict, out):
    predict([A])
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda n: predict([f"phantom_00{n % 4 + 1}"], Network(n + 3), MAPS), range(8)))
    assert_consistent(out, [f"phantom_00{n}" for n in range(5)])


def test_nothing_outlives_its_mask(predict, out):
    predict(maps=MAPS)
    (out / f"{C}.nii.gz").unlink()
    predict([A, B], Network(7, lambda scan: scan.id == B and "out of memory"))
    assert contents(out).keys() == {f"{A}.nii.gz", f"{B}.nii.gz.old", *SUMMARIES}
    assert_consistent(out, [A])


def test_a_call_killed_at_any_step_leaves_nothing_stale_and_the_next_mends_the_rest(
    predict, out, tmp_path, monkeypatch
):
    predict([A, B], maps=MAPS)
    moments, move = [], Path.replace

    def copy_and_move(path, target):
        moments.append(shutil.copytree(out, tmp_path / str(len(moments))))
        return move(path, target)

    monkeypatch.setattr(Path, "replace", copy_and_move)
    predict([A], Network(7), MAPS)
    monkeypatch.undo()
    assert len(moments) > 3
    for moment in moments:
        assert_nothing_stale(moment, [A, B])
        Folder(moment).settle({})
        assert_consistent(moment, [A, B])
        assert not list(moment.glob("*.old"))


def test_an_interrupted_call_sums_up_what_it_wrote(predict, out):
    def interrupt(scan):
        if scan.id == C:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        predict(network=Network(before=interrupt))
    assert_consistent(out, [A, B])


def test_masks_of_other_tasks_share_the_table(predict, out):
    coding = replace(phantoms.TASK.coding, name="own", values=(0, 10, 20, 30), regions=(("spot", (3,)),))
    coding = replace(coding, classes=("background", "a", "b", "c"))
    predict([A])
    predict([B], Network(models=(replace(MODEL, task=replace(phantoms.TASK, coding=coding)),)))
    first, second = csv.DictReader((out / "volumes.csv").read_text().splitlines())
    assert first["spot_ml"] == second["WT_ml"] == ""
    assert float(second["spot_ml"]) == (voxels(out / f"{B}.nii.gz") == 30).sum() / 1000


def test_a_correction_is_read_in_the_coding_that_it_was_predicted_in(predict, out, caplog):
    predict([A, B], Network(0), labels="decathlon")
    correct(out, A, EDITORS["new header"])
    correct(out, B, lambda image: nib.Nifti1Image(painted(image) * 9, image.affine))
    predict([C], labels="brats2023")
    first, second, _ = table(out / "volumes.csv")
    assert (first["TC_ml"], first["ET_ml"]) == ("0.027000", "0.000000")  # In the other, 2 lies outside the core.
    assert set(second.values()) == {B, ""} and "left empty" in caplog.text


@pytest.mark.parametrize("name", SUMMARIES)
def test_a_summary_that_the_user_worked_on_is_set_aside(predict, out, caplog, name):
    predict([A])
    for count, cases in (("", [A]), (".2", [B])):
        (out / name).write_text(text := (out / name).read_text().replace("0", "1", 1))
        predict(cases, Network(7))
        assert (out / f"{name}.old{count}").read_text() == text and f"kept as {name}.old{count}" in caplog.text
    assert_consistent(out, [A, B])


@pytest.mark.parametrize("name", SUMMARIES)
def test_a_file_of_that_name_among_no_predictions_is_not_touched(predict, out, name):
    out.mkdir()
    (out / name).write_text("mine")
    with pytest.raises(UserError, match=name):
        predict([A])
    assert contents(out) == {name: b"mine"}


def test_masks_copied_alone_keep_their_figures(predict, out):
    predict([A, B], Network(removed=lambda _: [Removed("ET", 0.01, 0.5, (0, 0, 0))]))
    volumes = table(out / "volumes.csv")
    shutil.rmtree(out / ".review")
    predict([B])
    assert table(out / "volumes.csv")[0] == volumes[0]
    assert [(row["confidence"], row["dropped"]) for row in table(out / "lesions.csv")[2:4]] == [
        ("", "0"),
        ("0.500000", "1"),
    ]
    assert {case["name"]: len(case["views"]) for case in page(out)} == {A: 0, B: 1}


def test_another_prediction_put_in_a_masks_place_is_not_drawn_over_its_scan(predict, out):
    predict([A, B])
    shutil.copy(out / f"{B}.nii.gz", out / f"{A}.nii.gz")
    predict([C])
    assert_consistent(out, CASES)
    assert [case["name"] for case in page(out) if not case["views"]] == [A]


def test_other_peoples_maps_and_damaged_masks_stay(predict, out):
    predict(maps=MAPS)
    correct(out / "uncertainty", A)
    correct(out / "uncertainty", B, EDITORS["new header"])
    (out / f"{C}.nii.gz").write_bytes((out / f"{C}.nii.gz").read_bytes()[:-30])
    names = f"uncertainty/{A}.nii.gz", f"uncertainty/{B}.nii.gz", f"{C}.nii.gz"
    theirs = {name: contents(out)[name] for name in names}
    assert len(predict(network=Network(7), maps=MAPS).errors) == 3 and sorted(predict().written) == [A, B]
    assert theirs.items() <= contents(out).items()


@pytest.mark.parametrize(("module", "step"), [(prepare, "place"), (restore, "probabilities_on_grid")])
def test_a_case_that_runs_out_of_memory_fails_alone(predict, out, monkeypatch, module, step):
    real = getattr(module, step)

    def hungry(*arguments, **options):
        if any(str(getattr(argument, "id", argument)) == A for argument in arguments):
            raise MemoryError
        return real(*arguments, **options)

    monkeypatch.setattr(module, step, hungry)
    batch = predict(maps=MAPS)
    assert sorted(batch.written) == [B, C] and f"{A}: out of memory" in batch.errors[0]
    assert_consistent(out, [B, C])


def test_the_note_says_whether_any_member_was_trained_on_the_case(predict, out):
    knows_a, knows_none = (
        replace(MODEL, roster=SimpleNamespace(knows=lambda patient, *_, name=name: patient == name)) for name in (A, "")
    )
    for models, expected in [((knows_none, knows_a), [True, False]), ((knows_a, MODEL), [True, None])]:
        predict([A, B], Network(models=models))
        assert [note(out / f"{case}.nii.gz")["trained_on"] for case in (A, B)] == expected


def test_a_scan_that_any_member_objects_to_is_refused_unless_allowed(predict, out, caplog):
    profile = SimpleNamespace(kinds=(), objection=lambda _: "it has a skull", doubts=lambda _: ["its slices are thick"])
    network = Network(models=(MODEL, replace(MODEL, profile=profile)))
    (error,) = predict([A], network).errors
    assert A in error and "a skull" in error and not contents(out)
    assert predict([A], network, allow_unfamiliar=True).written and "slices are thick" in caplog.text


def test_a_model_without_a_profile_remarks_on_a_whole_head(predict, monkeypatch, caplog):
    load = prepare.join
    head = Traits(kind="head", extent=(180.0, 230.0, 210.0))
    monkeypatch.setattr(prepare, "join", lambda *given, **named: replace(load(*given, **named), traits=head))
    assert predict([A]).written and "whole head" in caplog.text


def test_what_was_removed_is_placed_on_the_inputs_grid(predict, out, tmp_path, caplog):
    affine = np.array([[0, 0, -2, 30], [2, 0, 0, -5], [0, -2, 0, 9], [0, 0, 0, 1.0]])
    scan = np.pad(np.random.default_rng(0).uniform(90, 110, (12, 14, 10)), ((2, 5), (4, 1), (3, 6)))
    scan[5, 9, 6] = 200
    (tmp_path / "x").mkdir()
    for name in phantoms.TASK.channels:
        nib.Nifti1Image(np.float32(scan), affine).to_filename(tmp_path / "x" / f"x_{name}.nii.gz")

    def removed(scan):
        spot = np.argwhere(scan.image[..., 0] > 0.7 * scan.image[..., 0].max()).mean(0)
        return Removed("ET", 0.01, 0.5, (0, 0, 0)), Removed("TC", 0.08, 0.6, tuple(spot))

    predict(["x"], Network(removed=removed), data=tmp_path)
    largest, _ = note(out / "x.nii.gz")["removed"]
    assert largest["voxel"] == [5, 9, 6] and largest["mm"] == pytest.approx([18, 5, -9], abs=0.5)
    assert "case x: clean-up removed 1 ET, 1 TC; the largest, 0.08 ml of TC, at voxel (5, 9, 6)" in caplog.messages


def test_masks_are_compressed_side_by_side(predict, monkeypatch):
    pair, write = threading.Barrier(2, timeout=60), stamps.write
    monkeypatch.setattr("jaxseg.inference.batch.cores", lambda: 2)
    monkeypatch.setattr(stamps, "write", lambda *arguments: (pair.wait(), write(*arguments))[1])
    assert sorted(predict([A, B]).written) == [A, B]
