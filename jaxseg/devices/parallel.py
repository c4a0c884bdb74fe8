"""Everything that knows there is more than one device or host."""

import os
import pickle
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxseg.errors import UserError, require

T = TypeVar("T")
_AXIS = "device"
_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512, "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
_GPU_OPTIONS = {
    # XLA would turn every 3D convolution channels-first, and cuDNN's tensor-core kernels would turn it back.
    "xla_gpu_force_conv_nhwc": True,
    # With convolutions and collectives among them, a whole step is launched as one CUDA graph.
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,CONVOLUTION,COLLECTIVES",
}


def compiler_options(platform: str, several: bool = True) -> dict[str, Any]:
    """For XLA, less any that the user has set in `XLA_FLAGS`."""
    options = {"gpu": _GPU_OPTIONS, "cpu": _CPU_OPTIONS}.get(platform, {})
    if platform == "gpu" and several:
        # Each batch norm exchanges its sums both ways. This has other work go on meanwhile, at a cost in memory.
        options = options | {"xla_gpu_enable_latency_hiding_scheduler": True}
    return {name: value for name, value in options.items() if name not in os.environ.get("XLA_FLAGS", "")}


@dataclass(frozen=True)
class Team:
    """The devices, on all hosts, that share a batch."""

    devices: tuple[Any, ...]

    @classmethod
    def for_batch(cls, batch: int) -> "Team":
        """Every device, but on a single host no more than there are examples."""
        return cls(tuple(jax.devices() if jax.process_count() > 1 else jax.devices()[:batch]))

    @classmethod
    def on_this_host(cls) -> "Team":
        return cls(tuple(jax.local_devices()))

    def __len__(self) -> int:
        return len(self.devices)

    @property
    def platform(self) -> str:
        return self.devices[0].platform

    @property
    def loops_unaided(self) -> bool:
        """Whether a loop's count may be traced. A GPU would wait for the host after each turn, to ask if it is done."""
        return self.platform != "gpu"

    @cached_property
    def local(self) -> "Team":
        return Team(tuple(device for device in self.devices if device.process_index == jax.process_index()))

    @cached_property
    def local_ranks(self) -> list[int]:
        """What `rank()` gives on each of this host's devices."""
        return np.asarray(self.pmap(lambda _: rank())(np.zeros(len(self.local)))).tolist()

    def pmap(
        self, function: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0, donate: Sequence[int] = ()
    ) -> Any:
        """Compile `function` for every device. An axis of None marks a value that all devices hold alike.

        Keep an argument that may be None in a tuple with another: `pmap` mixes up the axes if it then counts as many
        arrays as arguments.
        """
        mapped = jax.pmap(
            function, _AXIS, in_axes=in_axes, out_axes=out_axes, donate_argnums=tuple(donate), devices=self.devices
        )
        # `pmap` takes no options, and only on a single host may `jit` go round it. `join_hosts` sees to the others.
        if self.platform == "tpu" or jax.process_count() > 1:
            return mapped
        mesh = Mesh(np.array(self.devices), (_AXIS,))
        ins, outs = jax.tree.map(
            lambda axis: NamedSharding(mesh, PartitionSpec() if axis is None else PartitionSpec(_AXIS)),
            (in_axes, out_axes),
            is_leaf=lambda axis: axis is None,
        )
        return jax.jit(
            lambda *arguments: mapped(*arguments),  # Or `jit` would take over `pmap`'s own `lower`.
            in_shardings=ins,
            out_shardings=outs,
            donate_argnums=tuple(donate),
            compiler_options=compiler_options(self.platform, several=len(self) > 1),
        )

    def replicate(self, tree: T) -> T:
        """Copies, placed as a mapped function places its outputs, so that one compiled program takes both."""
        return jax.device_put(tree, self._placing(), may_alias=False)

    def spread(self, tree: Any) -> Any:
        """Start to upload a row of each array to each of this host's devices. Any thread may do so."""
        return jax.device_put(tree, self._placing(_AXIS))

    def _placing(self, *axes: str) -> NamedSharding:
        return NamedSharding(Mesh(np.array(self.local.devices), (_AXIS,)), PartitionSpec(*axes))


def alone(function: Callable[[], T]) -> T:
    """Call a function that is written for a team, as its only member and without `pmap`."""
    return jax.tree.map(lambda array: array[0], jax.vmap(lambda _: function(), axis_name=_AXIS)(np.zeros(1)))


# Inside a mapped function.


def rank() -> Array:
    return lax.axis_index(_AXIS)


def size() -> int:
    return lax.axis_size(_AXIS)


def total(tree: T) -> T:
    return lax.psum(tree, _AXIS)


def mean(tree: T) -> T:
    return lax.pmean(tree, _AXIS)


def interleave(rows: Array) -> Array:
    """Every device's rows on every device: row r of device d lands at r × devices + d."""
    return lax.collapse(lax.all_gather(rows, _AXIS, axis=1), 0, 2)


def exchange(rows: Array) -> Array:
    """Send row d to device d, and receive a row from each device."""
    return lax.all_to_all(rows, _AXIS, 0, 0)


# Between hosts. Every process must make the same calls in the same order.


def is_leader() -> bool:
    # Asking for the index starts the devices, which a study must leave to its children.
    return not jax.distributed.is_initialized() or jax.process_index() == 0


def say(text: str) -> None:
    if is_leader():
        print(text, flush=True)


def from_all_hosts(numbers: Sequence[int]) -> np.ndarray:
    """`[process, number]`."""
    mine = np.array(numbers, np.int32)
    return multihost_utils.process_allgather(mine) if jax.process_count() > 1 else mine[None]


def on_leader(action: Callable[[], T]) -> T:
    """Run `action` in the first process alone; every process gets its result, or its error."""
    if jax.process_count() == 1:
        return action()
    require(jax.distributed.is_initialized(), "on several hosts, call jax.distributed.initialize() first")
    outcome: Any = None
    if is_leader():
        try:
            outcome = action()
        except (UserError, OSError) as error:
            outcome = error
        except Exception as error:  # Or the others would wait for ever.
            traceback.print_exc()
            outcome = RuntimeError(f"in process 0: {error}")
    message = pickle.dumps(outcome)
    # Few distinct lengths, since each is compiled.
    length = max(1024, 1 << int(from_all_hosts([len(message)])[0, 0]).bit_length())
    words = multihost_utils.broadcast_one_to_all(np.frombuffer(message.ljust(length), np.int32))
    outcome = pickle.loads(np.asarray(words).tobytes())
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
