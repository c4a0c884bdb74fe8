import errno
import gc
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
import pytest

from jaxseg.data import cache, eviction, identity
from jaxseg.data.codings import CODINGS
from jaxseg.data.prepare import plan_task
from jaxseg.data.survey import survey
from jaxseg.errors import UserError
from tests.data import scans


@pytest.fixture
def paths(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXSEG_CACHE", str(tmp_path / "cache"))
    return scans.brats(tmp_path / "data", ending=".nii", values=(0, 1, 2, 3))


def cached(tmp_path, coding="brats2023", **changes):
    case, task = scans.first_case(tmp_path / "data", coding)
    return cache.prepare([case], replace(task, **changes), task.coding)[0]


def assert_fresh(tmp_path, coding="brats2023"):
    ours, fresh = cached(tmp_path, coding), scans.subject(tmp_path / "data", coding)
    for name in ("id", "image", "brain", "label", "class_counts"):
        np.testing.assert_array_equal(getattr(ours, name), getattr(fresh, name))


def stamps(tmp_path):
    return {path: path.stat().st_ino for path in (tmp_path / "cache").glob("scans/*/*") if path.suffix != ".lease"}


def test_a_second_call_writes_nothing(tmp_path, paths):
    assert_fresh(tmp_path)
    before = stamps(tmp_path)
    assert_fresh(tmp_path)
    assert stamps(tmp_path) == before != {}


def test_an_edit_or_a_setting_is_never_stale(tmp_path, paths):
    shape, old = cached(tmp_path).brain.shape, paths["seg"].stat()
    assert_fresh(tmp_path, "decathlon")
    assert cached(tmp_path, spacing=(2, 2, 2)).brain.shape != shape
    assert cached(tmp_path, channels=("flair",)).image.shape[3] == 1
    scans.save(paths["seg"], np.ones(scans.SHAPE, np.uint8))
    os.utime(paths["seg"], ns=(old.st_atime_ns, old.st_mtime_ns))
    assert_fresh(tmp_path)


@pytest.mark.parametrize("damage", [lambda data: data[:-5], lambda data: b"", lambda data: bytes(len(data))])
def test_a_broken_entry_is_rebuilt(tmp_path, paths, damage):
    cached(tmp_path)
    for path in stamps(tmp_path):
        path.write_bytes(damage(path.read_bytes()))
        assert_fresh(tmp_path)


def test_builders_of_one_entry_do_not_disturb_each_other(tmp_path, paths):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(assert_fresh, [tmp_path] * 4))
    assert len(stamps(tmp_path)) == 4


def test_many_linked_cases_share_an_entry_and_hold_no_files_open(tmp_path, paths):
    case, task = scans.first_case(tmp_path / "data", "brats2023")
    (tmp_path / "link.nii").symlink_to(case.label)
    cases = [case, *(replace(case, id=str(number), label=tmp_path / "link.nii") for number in range(200))]
    done, before = [], len(psutil.Process().open_files())
    subjects = cache.prepare(cases, task, task.coding, lambda: done.append(1))
    assert all(subject.brain.any() for subject in subjects)
    assert len(psutil.Process().open_files()) <= before + 1
    assert [subject.id for subject in subjects] == [case.id for case in cases]
    assert (len(done), len(stamps(tmp_path))) == (201, 4)


def test_labels_of_another_task_are_refused(tmp_path, paths):
    case, task = scans.first_case(tmp_path / "data", "brats2023")
    with pytest.raises(UserError, match=r"brats2024ped.*brats2023"):
        cache.prepare([case], task, CODINGS["brats2024ped"])


def test_traits_and_the_signature_are_kept(tmp_path, paths):
    fresh = scans.subject(tmp_path / "data", "brats2023")
    for subject in (cached(tmp_path), cached(tmp_path)):
        assert subject.traits == fresh.traits
        assert subject.signature == identity.signature(fresh.image, fresh.brain) != ""


def test_a_cache_deleted_in_a_run_is_filled_again(tmp_path, paths):
    subject, fresh = cached(tmp_path), scans.subject(tmp_path / "data", "brats2023")
    shutil.rmtree(tmp_path / "cache")
    np.testing.assert_array_equal(subject.image, fresh.image)
    eviction.trim(tmp_path / "cache/scans", 0)
    assert len(stamps(tmp_path)) == 4

    shutil.rmtree(tmp_path / "cache")
    scans.save(paths["seg"], np.ones(scans.SHAPE, np.uint8))
    with pytest.raises(UserError, match="changed during the run"):
        subject.label.any()


def test_entries_go_oldest_first_unless_they_are_in_use(tmp_path, paths, monkeypatch):
    def entries():
        return {path.parent for path in stamps(tmp_path)}

    made, in_use = [], cached(tmp_path, channels=("flair",))
    for channel in ("flair", "t1", "t1ce", "t2"):
        cached(tmp_path, channels=(channel,))
        (entry,) = entries() - set(made)
        made.append(entry)
        os.utime(entry, (len(made), len(made)))
    cached(tmp_path, channels=("t1",))
    (own := tmp_path / "cache/scans/notes").mkdir()
    gc.collect()
    monkeypatch.setenv("JAXSEG_CACHE_GB", str(sum(path.stat().st_size for path in stamps(tmp_path)) * 0.8e-9))
    cached(tmp_path, channels=("t2",))
    assert entries() == set(made) - {made[2]}
    monkeypatch.setenv("JAXSEG_CACHE_GB", "0")
    gc.collect()
    cached(tmp_path, channels=("t2",))
    assert entries() == {made[0], made[3]} and in_use.brain.any() and own.exists()
    monkeypatch.setenv("JAXSEG_CACHE_GB", "lots")
    with pytest.raises(UserError, match="JAXSEG_CACHE_GB"):
        cached(tmp_path)


def test_another_process_protects_its_entries_until_it_is_killed(tmp_path):
    (entry := tmp_path / ("a" * 32)).mkdir()
    (entry / "image.npy").write_bytes(b"1234")
    code = "import sys, pathlib, jaxseg.data.eviction as e; l = e.Lease(pathlib.Path(sys.argv[1]), ['a' * 32])"
    command = [sys.executable, "-uc", f"{code}; print(); input()", tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        eviction.trim(tmp_path, 0)
        assert entry.exists()
        process.kill()
    eviction.trim(tmp_path, 0)
    assert not entry.exists() and not list(tmp_path.glob("leases/*"))


def test_without_locks_nothing_is_removed(tmp_path, paths, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "no locks")

    monkeypatch.setattr(eviction.fcntl, "flock", unsupported)
    monkeypatch.setenv("JAXSEG_CACHE_GB", "0")
    cached(tmp_path)
    assert len(stamps(tmp_path)) == 4


def test_a_survey_fills_the_cache_and_repeats_its_notices(tmp_path, caplog, monkeypatch):
    path = scans.brats(tmp_path / "data")["t1"]
    scans.save(path, np.where(scans.voxels(path), scans.voxels(path), np.nan))
    for _ in range(2):
        caplog.clear()
        found = survey(tmp_path / "data")
        assert "NaN" in caplog.text
    monkeypatch.setattr(cache, "load_subject", None)
    task = plan_task(found.dataset.cases, found.dataset)
    assert cache.prepare(found.dataset.cases, task, task.coding)[0].class_counts == found.class_counts[0]
