"""Where and how the networks run: device, precision and compiler."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

PRECISIONS = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    dtype: torch.dtype
    compile_mode: str | None  # None runs eagerly

    @classmethod
    def here(cls, precision: str, compile_mode: str | None) -> "Runtime":
        return cls(torch.device("cuda" if torch.cuda.is_available() else "cpu"), PRECISIONS[precision], compile_mode)

    def describe(self) -> dict[str, object]:
        return {"device": torch.cuda.get_device_name() if self.on_gpu else "cpu", "torch": torch.__version__}

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def autocast(self) -> torch.autocast:
        """The loss is not scaled in float16, which only spares the peer some time."""
        narrow = torch.float16 if self.dtype == torch.float16 else torch.bfloat16
        return torch.autocast(self.device.type, narrow, enabled=self.dtype == narrow)

    def without_gradients(self) -> torch.inference_mode | torch.no_grad:
        # Compiled code gains nothing from inference mode, and CUDA graph state created in it can break later training.
        return torch.inference_mode() if self.compile_mode is None else torch.no_grad()

    def compile(self, function: Callable[..., Tensor], *, mode: str | None = None) -> Callable[..., Tensor]:
        if self.compile_mode is None:
            return function
        return torch.compile(function, mode=mode or self.compile_mode, dynamic=False)

    def begin_iteration(self) -> None:
        """Let CUDA graphs reuse the memory of their previous outputs."""
        if self.compile_mode is not None:
            torch.compiler.cudagraph_mark_step_begin()

    def synchronise(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()


def enable_fast_kernels() -> None:
    torch.backends.cudnn.benchmark = True
    # jaxseg's float32 is exact, so it would be other work in TF32. Convolutions in bfloat16 are not affected.
    torch.backends.cudnn.allow_tf32 = False
