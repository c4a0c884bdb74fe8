"""Process-wide settings. Commands call `start` before JAX first touches a device."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import jax
import psutil

from jaxseg.errors import UserError
from jaxseg.files import cache_folder

_CPU_FLAGS = "--xla_cpu_prefer_vector_width=512 --xla_cpu_scheduler_type=CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
_ONE_THREAD_A_DEVICE = "--xla_disable_hlo_passes=cpu-parallel-task-assigner"
_PASS_BYTES = 4 * 2**30


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_devices_for(batch: int) -> int:
    """A CPU is fastest as one device a core, so take as many as share the batch evenly."""
    return max(count for count in range(1, cores() + 1) if batch % count == 0)


def cpu_devices_for_scans() -> int:
    """One a core, as far as memory allows each a whole-volume pass."""
    return max(min(cores(), psutil.virtual_memory().available // _PASS_BYTES), 1)


def start(cpu_devices: int) -> None:
    """Whatever the user has set through JAX's or XLA's own variables stands."""
    flags = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = " ".join(
        [_CPU_FLAGS, *([_ONE_THREAD_A_DEVICE] if 2 * cpu_devices > cores() > 1 else []), flags]
    )
    if "JAX_NUM_CPU_DEVICES" not in os.environ and "xla_force_host_platform_device_count" not in flags:
        jax.config.update("jax_num_cpu_devices", cpu_devices)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def join_hosts(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Connect to the other processes, if the flags or Slurm say that there are any."""
    given = [flag is not None for flag in (coordinator, processes, process_id)]
    if any(given) and not all(given):
        raise UserError("--coordinator, --processes and --process-id go together")
    if all(given) or int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        # The training loop handles SIGTERM itself.
        jax.config.update("jax_enable_preemption_service", False)
        jax.distributed.initialize(coordinator, processes, process_id, coordinator_bind_address=coordinator)


def memory_bytes(devices: tuple[jax.Device, ...]) -> int:  # type: ignore[name-defined]
    """What each of these local devices may use. CPU devices share the host's memory."""
    stats = devices[0].memory_stats()
    return stats["bytes_limit"] if stats else psutil.virtual_memory().total // len(devices)


@contextmanager
def memory_advice(advice: str) -> Iterator[None]:
    """Turn running out of memory into a message that says what to lower."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError, ValueError) as error:
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error):
            raise UserError(f"out of device memory: {advice}") from error
        raise
