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
from jaxseg.inference.folder import MAPS, Folder
from jaxseg.inference.model import Model, Stage
from jaxseg.inference.segmenter import Segmentation

A, B, C = CASES = [f"phantom_00{n}" for n in range(3)]
MODEL = Model(phantoms.TASK, (Stage(None, None, phantoms.TASK.coding),))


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
            yield scan, Segmentation(labels, np.eye(4, dtype=np.float32)[labels], self.removed(scan))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def predict(phantom_folder, out):
    def call(cases=CASES, network=None, maps=(), volumes=False, labels=None, data=phantom_folder, **options):
        network, inputs = network or Network(), [data / case for case in cases]
        batch = Batch(find_jobs(inputs, network.models[0].task, labels), Folder(out), maps, volumes, **options)
        batch.run(batch.plan(inputs), network, lambda _: None)
        return batch

    return call


def voxels(path):
    return np.asarray(nib.load(path).dataobj)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def note(path):
    return json.loads(nib.load(path).header.extensions[-1].get_content().partition(b"=")[2].rstrip(b"\0"))


def assert_consistent(out, cases):
    masks = {path.name.partition(".")[0]: path for path in (*out.glob("*.nii.gz"), *out.glob("*.nii"))}
    rows = {row["case"]: float(row["WT_ml"]) for row in csv.DictReader((out / "volumes.csv").read_text().splitlines())}
    volumes = {
        case: np.count_nonzero(voxels(masks[case])) * np.prod(nib.load(masks[case]).header.get_zooms()) / 1000
        for case in cases
    }
    assert rows == pytest.approx(volumes, abs=6e-4)
    for path in out.glob("probabilities/*.gz"):
        np.testing.assert_array_equal(voxels(path).argmax(-1) > 0, voxels(out / path.name) > 0)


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
    predict([A, B], maps=MAPS, volumes=True)
    path, saved = correct(out, A, EDITORS[editor], suffix)
    first = voxels(out / f"{B}.nii.gz")
    batch = predict([A, B], Network(7), MAPS)
    assert path.read_bytes() == saved and f"{path}: kept" in caplog.text
    assert (batch.kept, batch.written, batch.errors) == ([A], [B], [])
    assert voxels(out / f"{B}.nii.gz").sum() > first.sum() and not list(out.glob(f"*/{A}*"))
    assert_consistent(out, [A, B])


@pytest.mark.parametrize("failure", [None, "out of memory"])
def test_a_correction_saved_during_the_call_is_kept(predict, out, failure):
    predict([A], maps=MAPS, volumes=True)
    saved = []
    predict([A], Network(7, lambda _: saved.extend(correct(out)) or failure), MAPS)
    assert contents(out).keys() == {f"{A}.nii.gz", "volumes.csv"} and saved[0].read_bytes() == saved[1]
    assert_consistent(out, [A])


def test_equal_inputs_give_equal_bytes_and_nothing_else(predict, out):
    predict()
    first = contents(out)
    nib.load(out / f"{A}.nii.gz").to_filename(out / f"{A}.nii")
    predict(network=Network(7))
    predict()
    assert contents(out) == first and sorted(first) == [f"{case}.nii.gz" for case in CASES]
    assert b"phantom" not in gzip.decompress(first[f"{A}.nii.gz"])


def test_files_of_release_0_2_are_moved_aside_unless_they_were_saved_again(predict, out):
    predict(maps=MAPS[:1], volumes=True)
    for path in out.rglob("*.gz"):
        image = nib.load(path)
        image = nib.Nifti1Image(np.asarray(image.dataobj), image.affine, image.header)
        image.header.extensions.clear()
        with path.open("wb") as file, igzip.IGzipFile("", "wb", 1, file, mtime=0) as stream:
            image.to_stream(stream)
    correct(out, C)
    (out / f"{A}.nii.gz.old").write_bytes(b"an earlier correction")
    before = contents(out)
    assert predict([B]).written == [B] and not (out / f"{B}.nii.gz.old").exists()
    assert (out / "probabilities" / f"{A}.nii.gz").exists()
    batch = predict(network=Network(7), maps=MAPS[:1])
    assert (batch.written, batch.kept, batch.errors) == ([A, B], [C], [])
    del before["volumes.csv"], before[f"{B}.nii.gz"]
    assert set(before.values()) <= set(contents(out).values())
    assert_consistent(out, CASES)


def test_calls_keep_each_others_rows_even_at_once(predict, out):
    predict([A], volumes=True)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda n: predict([f"phantom_00{n % 4 + 1}"], Network(n + 3), MAPS, True), range(8)))
    assert_consistent(out, [f"phantom_00{n}" for n in range(5)])


def test_nothing_outlives_its_mask(predict, out):
    predict(maps=MAPS, volumes=True)
    (out / f"{C}.nii.gz").unlink()
    predict([A, B], Network(7, lambda scan: scan.id == B and "out of memory"))
    assert contents(out).keys() == {f"{A}.nii.gz", f"{B}.nii.gz.old", "volumes.csv"}
    assert_consistent(out, [A])


def test_a_call_killed_at_any_step_leaves_nothing_stale(predict, out, tmp_path, monkeypatch):
    predict([A, B], maps=MAPS, volumes=True)
    moments, move = [], Path.replace

    def copy_and_move(path, target):
        moments.append(shutil.copytree(out, tmp_path / str(len(moments)), ignore=shutil.ignore_patterns(".*")))
        return move(path, target)

    monkeypatch.setattr(Path, "replace", copy_and_move)
    predict([A], Network(7), MAPS)
    assert len(moments) > 3
    for moment in moments:
        assert_consistent(moment, [case for case in (A, B) if case in (moment / "volumes.csv").read_text()])


def test_masks_of_other_tasks_share_the_table(predict, out):
    coding = replace(phantoms.TASK.coding, name="own", values=(0, 10, 20, 30), regions=(("spot", (3,)),))
    coding = replace(coding, classes=("background", "a", "b", "c"))
    predict([A], volumes=True)
    predict([B], Network(models=(replace(MODEL, task=replace(phantoms.TASK, coding=coding)),)))
    first, second = csv.DictReader((out / "volumes.csv").read_text().splitlines())
    assert first["spot_ml"] == second["WT_ml"] == ""
    assert float(second["spot_ml"]) == (voxels(out / f"{B}.nii.gz") == 30).sum() / 1000


def test_a_correction_whose_coding_is_in_doubt_gets_no_volumes(predict, out, caplog):
    predict([A, B], Network(0), labels="decathlon", volumes=True)
    correct(out, A, EDITORS["new header"])
    predict([C], labels="brats2023")
    assert f"{A},,," in (out / "volumes.csv").read_text() and "left empty" in caplog.text


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("\n", ",notes\n"),
        lambda text: text.replace("ET_ml", "ET_ml,manual_ml").replace("000\n", "000,1.5\n"),
        lambda text: text + "checked on Monday\n",
        lambda text: "case,lesion_ml\nsomeone,12.5\n",
    ],
)
def test_a_table_that_the_user_worked_on_stays(predict, out, caplog, edit):
    predict([A], volumes=True)
    table = out / "volumes.csv"
    table.write_text(text := edit(table.read_text()))
    with pytest.raises(UserError, match=r"volumes\.csv"):
        predict([A], Network(7), volumes=True)
    assert predict([A], Network(7)).written and table.read_text() == text and "may not describe" in caplog.text


def test_a_figure_changed_in_the_table_is_not_lost(predict, out):
    predict([A], volumes=True)
    (out / "volumes.csv").write_text(text := f"case,WT_ml,TC_ml,ET_ml\n{A},9.000000,1.000000,1.000000\n")
    predict([A])
    assert (out / "volumes.csv.old").read_text() == text
    assert_consistent(out, [A])


def test_other_peoples_maps_and_damaged_masks_stay(predict, out):
    predict(maps=MAPS)
    correct(out / "uncertainty", A)
    correct(out / "uncertainty", B, EDITORS["new header"])
    (out / f"{C}.nii.gz").write_bytes((out / f"{C}.nii.gz").read_bytes()[:-30])
    names = f"uncertainty/{A}.nii.gz", f"uncertainty/{B}.nii.gz", f"{C}.nii.gz"
    theirs = {name: contents(out)[name] for name in names}
    assert len(predict(network=Network(7), maps=MAPS).errors) == 3 and predict().written == [A, B]
    assert theirs.items() <= contents(out).items()


@pytest.mark.parametrize(("module", "step"), [(prepare, "load_scan"), (restore, "probabilities_on_grid")])
def test_a_case_that_runs_out_of_memory_fails_alone(predict, out, monkeypatch, module, step):
    real = getattr(module, step)

    def hungry(*arguments, **options):
        if any(getattr(argument, "id", None) == A for argument in arguments):
            raise MemoryError
        return real(*arguments, **options)

    monkeypatch.setattr(module, step, hungry)
    batch = predict(maps=MAPS, volumes=True)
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
    profile = SimpleNamespace(objection=lambda _: "it has a skull", doubts=lambda _: ["its slices are thick"])
    network = Network(models=(MODEL, replace(MODEL, profile=profile)))
    (error,) = predict([A], network).errors
    assert A in error and "a skull" in error and not contents(out)
    assert predict([A], network, allow_unfamiliar=True).written and "slices are thick" in caplog.text


def test_a_model_without_a_profile_remarks_on_a_whole_head(predict, monkeypatch, caplog):
    load = prepare.load_scan
    head = Traits(kind="head", extent=(180.0, 230.0, 210.0))
    monkeypatch.setattr(prepare, "load_scan", lambda *given, **named: replace(load(*given, **named), traits=head))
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
