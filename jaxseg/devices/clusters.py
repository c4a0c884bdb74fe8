"""What a process's surroundings say about the other processes of its job."""

import math
import os
import re
from contextlib import suppress

from jax._src.clusters import GceTpuCluster, GkeTpuCluster


def slurm_cards(tasks: int) -> list[int] | None:
    """This task's share of the cards that it sees. JAX would take the one numbered as the task, which may not exist."""
    get = os.environ.get
    listed = get("CUDA_VISIBLE_DEVICES") or get("ROCR_VISIBLE_DEVICES")
    seen = len(listed.split(",")) if listed else int(get("SLURM_GPUS_ON_NODE", "0"))
    if not seen or get("JAX_LOCAL_DEVICE_IDS"):
        return None
    asked = f"{get('SLURM_TRES_PER_TASK')},gpu:{get('SLURM_GPUS_PER_TASK')}"
    each = re.search(r"gpu(?::[^,=]+)?[:=](\d+)(?:,|$)", asked)
    neighbours = math.ceil(tasks / int(get("SLURM_STEP_NUM_NODES", "1")))
    share = min(int(each[1]), seen) if each else max(seen // neighbours, 1)
    first = share * int(get("SLURM_LOCALID", "0"))
    return [(first + offset) % seen for offset in range(share)]


def on_tpu_pod() -> bool:
    """Its hosts find each other's chips unasked, but checkpoints need them joined. Elsewhere this asks nobody."""
    with suppress(OSError):  # A notebook's TPU may have no metadata server.
        return any(kind.is_env_present() and kind.get_process_count() > 1 for kind in (GkeTpuCluster, GceTpuCluster))
    return False
