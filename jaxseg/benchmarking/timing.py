"""Timing device work, and the device's own ceilings."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxseg.devices.parallel import Team


def timed(work: Callable[[], Any], repeats: int, queued: int = 1) -> dict[str, float]:
    """The median seconds of `work`, and what its first call took beyond that. `queued` calls share one wait."""

    def once(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = work()
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / calls

    first = once(1)
    seconds = statistics.median(once(queued) for _ in range(repeats))
    return {"seconds": seconds, "compile_seconds": max(first - seconds, 0)}


def ceilings(team: Team, precision: str) -> dict[str, float]:
    """FLOP/s of a large matrix product and bytes a second of a large copy (read plus written), over all devices."""
    side, queued = (2048, 1) if team.platform == "cpu" else (8192, 10)
    keys = np.arange(len(team))

    def noise(shape: tuple[int, ...], dtype: str) -> Any:
        return team.pmap(lambda seed: jax.random.uniform(jax.random.key(seed), shape, dtype))(keys)

    matrices, vectors = noise((side, side), precision), noise((8 * side * side,), "float32")
    exact = "highest" if precision == "float32" else None
    multiply = team.pmap(lambda a: jnp.matmul(a, a, precision=exact, preferred_element_type=jnp.float32))
    copy = team.pmap(jnp.negative)
    return {
        "matmul_flops": len(team) * 2 * side**3 / timed(lambda: multiply(matrices), 5, queued)["seconds"],
        "copy_bytes": 2 * vectors.nbytes / timed(lambda: copy(vectors), 5, queued)["seconds"],
    }
