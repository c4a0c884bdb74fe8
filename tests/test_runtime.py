import subprocess
import sys

import jax
import pytest

from jaxseg.devices import runtime
from jaxseg.errors import UserError
from tests.support import ROOT


@pytest.fixture
def joined(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: calls.append(options))
    return calls


@pytest.mark.parametrize(("tasks", "expected"), [(1, []), (2, [{"local_device_ids": [0, 1, 2, 3]}]), (8, [{}])])
def test_under_slurm_every_gpu_is_used(joined, monkeypatch, tasks, expected):
    for name, value in {"STEP_NUM_TASKS": tasks, "STEP_NUM_NODES": min(tasks, 2), "GPUS_ON_NODE": 4}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    runtime.join_hosts(None, None, None)
    assert joined == expected


@pytest.mark.parametrize(
    "flags", [("localhost", 2, 0), ("localhost:1", 2, 2), (None, 2, 0), ("localhost:1", None, None)]
)
def test_incomplete_host_flags_are_refused(joined, flags):
    with pytest.raises(UserError, match="HOST:PORT"):
        runtime.join_hosts(*flags)


@pytest.mark.parametrize(
    ("line", "file"), [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/memory.limit_in_bytes")]
)
def test_a_jobs_memory_limit_counts(tmp_path, line, file):
    for name, text in (("membership", line), (file, "12345\n"), ("job/step/memory.max", "max\n")):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert runtime.host_memory(tmp_path, tmp_path / "membership") == 12345


def test_cpu_devices_share_the_batch_evenly(monkeypatch):
    monkeypatch.setattr(runtime, "cores", lambda: 8)
    assert [runtime.cpu_devices_for(batch) for batch in (1, 4, 10, 16)] == [1, 4, 5, 8]


def test_preparing_a_study_leaves_the_devices_to_its_runs(phantom_folder):
    script = (
        "import sys, jax, pathlib; from jaxseg.planning import planner, request;"
        "planner.prepare_all(request.Request('quick', pathlib.Path(sys.argv[1])));"
        "jax.config.update('jax_num_cpu_devices', 3)"  # It raises once they have started.
    )
    subprocess.run([sys.executable, "-c", script, phantom_folder], cwd=ROOT, check=True)
