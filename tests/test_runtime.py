import os
import subprocess
import sys

import jax
import pytest
from jax._src import compilation_cache
from jax._src.clusters import cloud_tpu_cluster

from jaxseg.devices import parallel, runtime
from jaxseg.errors import UserError
from tests.support import ROOT

LEAST_STORED = "jax_persistent_cache_min_compile_time_secs"


@pytest.fixture
def joined(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: calls.append(options))
    monkeypatch.setattr(os, "environ", dict(os.environ))
    before = jax.config.values[LEAST_STORED]
    yield calls
    jax.config.update(LEAST_STORED, before)


@pytest.mark.parametrize(
    ("tasks", "variables", "expected"),
    [
        pytest.param(1, {"SLURM_GPUS_ON_NODE": "4"}, [[0, 1, 2, 3]], id="a node each"),
        pytest.param(4, {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, [[0], [1], [2], [3]], id="gpus-per-node"),
        pytest.param(2, {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, [[0, 1], [2, 3]], id="two each"),
        pytest.param(4, {"CUDA_VISIBLE_DEVICES": "0", "SLURM_GPUS_ON_NODE": "4"}, [[0]] * 4, id="gpu-bind"),
        pytest.param(2, {"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_PER_TASK": "a100:2"}, [[0, 1]] * 2, id="per task"),
        pytest.param(2, {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_TRES_PER_TASK": "gres/gpu=2,cpu=8"}, [[0, 1]] * 2),
        pytest.param(2, {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_GPUS_PER_TASK": "1"}, [[0], [1]], id="unbound"),
        pytest.param(2, {"CUDA_VISIBLE_DEVICES": "0,1", "JAX_LOCAL_DEVICE_IDS": "1"}, [None] * 2, id="the user's"),
        pytest.param(2, {}, [None] * 2, id="no cards"),
    ],
)
def test_under_slurm_a_nodes_tasks_share_the_cards_that_they_see(joined, monkeypatch, tasks, variables, expected):
    for task in range(tasks):
        job = {"SLURM_STEP_NUM_TASKS": str(2 * tasks), "SLURM_STEP_NUM_NODES": "2", "SLURM_LOCALID": str(task)}
        monkeypatch.setattr(os, "environ", job | variables)
        runtime.join_hosts(None, None, None)
    assert [options["local_device_ids"] for options in joined] == expected


@pytest.mark.parametrize(
    ("tpu", "workers", "joins"), [(True, "a,b", True), (True, "a", False), (True, None, False), (False, "a,b", False)]
)
def test_only_a_tpu_pod_is_joined_unasked(joined, monkeypatch, tpu, workers, joins):
    def metadata(key):
        assert tpu
        if not workers:
            raise ConnectionError
        return {"worker-network-endpoints": workers}.get(key, "0"), 200

    monkeypatch.setattr(cloud_tpu_cluster, "get_metadata", metadata)
    monkeypatch.setattr(cloud_tpu_cluster, "running_in_cloud_tpu_vm", tpu)
    monkeypatch.setattr(os, "environ", {"SLURM_STEP_NUM_TASKS": "1"})
    runtime.join_hosts(None, None, None)
    assert joined == [{}] * joins


def test_hosts_that_were_not_joined_are_told_so(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(UserError, match="initialize"):
        parallel.on_leader(list)


@pytest.mark.parametrize(("platform", "stored"), [("tpu", 1), ("gpu", 0)])
def test_no_host_of_several_with_cards_stores_a_program(joined, monkeypatch, platform, stored):
    written = []
    monkeypatch.setattr(compilation_cache, "put_executable_and_time", lambda *entry: written.append(entry))
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    jax.config.update(LEAST_STORED, 0)
    runtime.join_hosts("localhost:1", 2, 0)
    jax.jit(lambda x: x * 1.2345 + stored)(1.0)
    assert len(written) == stored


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


def test_preparing_a_study_leaves_the_devices_to_its_runs(phantom_folder):
    script = (
        "import sys, jax, pathlib; from jaxseg.planning import planner, request;"
        "planner.prepare_all(request.Request('quick', pathlib.Path(sys.argv[1])));"
        "jax.config.update('jax_num_cpu_devices', 3)"  # It raises once they have started.
    )
    subprocess.run([sys.executable, "-c", script, phantom_folder], cwd=ROOT, check=True)
