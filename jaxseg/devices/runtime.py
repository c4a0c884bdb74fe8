"""Process-wide settings. Commands call `start` before JAX first touches a device."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import psutil

from jaxseg.devices import clusters, compile_cache, parallel, plugins
from jaxseg.errors import UserError, require


def start() -> None:
    plugins.skip_idle()
    compile_cache.enable()


def join_hosts(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Connect to the other processes, if the flags, Slurm or a TPU pod say that there are any."""
    options: dict[str, Any] = {}
    if (coordinator, processes, process_id) != (None, None, None):
        host, _, port = (coordinator or "").rpartition(":")
        require(
            host and port.isdecimal() and process_id in range(processes or 0),
            "several hosts need --coordinator HOST:PORT, --processes N and --process-id from 0 to N - 1",
        )
        options = {"cluster_detection_method": "deactivate"}
        if host in ("localhost", "127.0.0.1", "[::1]"):
            options["coordinator_bind_address"] = coordinator
    elif (tasks := int(os.environ.get("SLURM_STEP_NUM_TASKS", "1"))) > 1:
        options = {"local_device_ids": clusters.slurm_cards(tasks)}
    elif not clusters.on_tpu_pod():
        return
    flags = (f"--{name}={value}" for name, value in parallel.compiler_options("gpu").items())
    os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")])
    # The training loop handles SIGTERM itself.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(coordinator, processes, process_id, **options)
    if jax.default_backend() == "gpu":
        # The hosts share out a program's autotuning, and would wait a day for one that had found it in its cache.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", math.inf)


def host_memory(groups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The machine's memory, or less where a container or a job scheduler limits this process."""
    lines = membership.read_text().splitlines() if membership.exists() else []
    limits = [psutil.virtual_memory().total]
    for _, controller, group in (line.split(":", 2) for line in lines):
        for level in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
            files = (groups / controller / level / name for name in ("memory.max", "memory.limit_in_bytes"))
            limits += [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdecimal()]
    return min(limits)


def memory_bytes(devices: tuple[Any, ...]) -> int:
    """What each of these local devices may use. CPU devices share the host's memory."""
    if devices[0].platform == "gpu" and devices[0].local_hardware_id is None:  # Described, and not present.
        return int(float(os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION", 0.75)) * devices[0].device_memory_bytes_limit)
    stats = devices[0].memory_stats()
    return stats["bytes_limit"] if stats else host_memory() // len(devices)


@contextmanager
def memory_advice(advice: str) -> Iterator[None]:
    """Turn running out of memory into a message that says what to lower."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError, ValueError) as error:
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error):
            raise UserError(f"out of device memory: {advice}") from error
        raise
