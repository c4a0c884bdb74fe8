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
    """The form called `name`, or for "auto" the default on `platform`."""
    if name == "auto":
        name = "fused" if platform == "cpu" else "folded"
    return FORMS["fused" if name == "sliced" else name]  # Its name in stored runs and in scripts.


def choose_dtype(precision: str, platform: str, cpu_info: Path = Path("/proc/cpuinfo")) -> jnp.dtype:
    """For "auto", bfloat16 where the hardware multiplies it, and float32 where it would be emulated."""
    if precision == "auto":
        native = _cpu_has_bfloat16(cpu_info) if platform == "cpu" else platform == "tpu" or _gpus_have_bfloat16()
        precision = "bfloat16" if native else "float32"
    return jnp.dtype(precision)


def _cpu_has_bfloat16(cpu_info: Path) -> bool:
    """XLA has matrix products for x86's two extensions and for Arm's. Only Linux says whether they are there."""
    with suppress(OSError):
        return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(cpu_info.read_text().split())
    return False


def _gpus_have_bfloat16() -> bool:
    """NVIDIA's have it from compute capability 8 on, so a T4 or V100 has not. Others, or none, are taken to have it."""
    capabilities = (getattr(device, "compute_capability", "") for device in jax.devices())
    return not any(re.match(r"[1-7]\.", capability) for capability in capabilities)
