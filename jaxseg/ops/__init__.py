"""Convolutions and resampling in several forms, each equal to `lax` up to rounding."""

import re
from contextlib import suppress
from pathlib import Path

import jax
import jax.numpy as jnp

from jaxseg.ops.classes import likeliest, log_softmax, softmax
from jaxseg.ops.forms import Direct, Folded, Plain
from jaxseg.ops.fused import Fused
from jaxseg.ops.seam import Form

__all__ = ["FORMS", "Form", "choose_dtype", "choose_form", "likeliest", "log_softmax", "softmax"]

FORMS: dict[str, Form] = {"plain": Plain(), "direct": Direct(), "folded": Folded(), "fused": Fused()}


def choose_form(name: str, platform: str) -> Form:
    """The form called `name`, or the default on `platform`. The CPU's own runs nowhere else."""
    if name in ("auto", "fused", "sliced"):  # Stored runs and scripts call the CPU's form "sliced".
        name = "fused" if platform == "cpu" else "folded"
    return FORMS[name]


def choose_dtype(precision: str, platform: str, cpu_info: Path = Path("/proc/cpuinfo")) -> jnp.dtype:
    """For "auto", the 16-bit type that the hardware multiplies, or else float32. Only a GPU is given float16."""
    if platform == "gpu":
        return jnp.dtype(_gpus_precision() if precision == "auto" else precision)
    if precision in ("auto", "float16"):
        precision = "bfloat16" if platform != "cpu" or _cpu_has_bfloat16(cpu_info) else "float32"
    return jnp.dtype(precision)


def _cpu_has_bfloat16(cpu_info: Path) -> bool:
    """The kernels use x86's instruction for it, or Arm's. Only Linux says whether they are there."""
    with suppress(OSError):
        return not {"avx512_bf16", "bf16"}.isdisjoint(cpu_info.read_text().split())
    return False


def _gpus_precision() -> str:
    """NVIDIA's tensor cores have float16 from compute capability 7, and bfloat16 from 8. Other makers' have both."""
    capabilities = (re.match(r"(\d+)\.", getattr(device, "compute_capability", "")) for device in jax.devices())
    oldest = min(int(major[1]) if major else 8 for major in capabilities)
    return "bfloat16" if oldest >= 8 else "float16" if oldest == 7 else "float32"
