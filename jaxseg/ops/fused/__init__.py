"""The CPU's form: each convolution is one Numba kernel, with the norm and ReLU before it and the residual after.

Features are channels first, so vectors run along z whatever the number of channels. XLA's CPU backend would fuse
nothing into a matrix product. Numba is imported with `calls`, when the form is first used.
"""

from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, ClassVar

import jax
from jax.custom_derivatives import custom_vjp_primal_tree_values
from jaxtyping import Array

from jaxseg.data.files import cores
from jaxseg.ops.seam import Features, Form, Kernel, Rectified, Stencil


def _calls() -> Any:
    return import_module("jaxseg.ops.fused.calls")


@dataclass(frozen=True)
class Fused(Form):
    threads: int | None = None
    """For each call. By default the CPU's devices share the cores."""

    axes: ClassVar[str] = "cnxyz"

    @property
    def _threads(self) -> int:
        return self.threads or max(cores() // len(jax.local_devices(backend="cpu")), 1)

    def conv(
        self, x: Features, kernel: Kernel, stencil: Stencil, bias: Array | None = None, plus: Array | None = None
    ) -> Array:
        x, affine = (x.x, (x.scale, x.shift)) if isinstance(x, Rectified) else (x, None)
        return _conv(stencil, self._threads, x, affine, kernel, bias, plus)

    def sums(self, a: Array, b: Array) -> Array:
        return _calls().sums(self._threads, a, b)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _conv(stencil: Stencil, threads: int, x: Array, affine: Any, kernel: Kernel, bias: Any, plus: Any) -> Array:
    return _calls().forward(stencil, threads, x, affine, kernel, bias, plus)


def _conv_forward(stencil: Stencil, threads: int, *primals: Any) -> tuple[Array, Any]:
    x, affine, kernel, bias, plus = values = custom_vjp_primal_tree_values(primals)
    wanted = any(primal.perturbed for primal in jax.tree.leaves(primals[:2]))
    # Flags go as the structure of the residuals, since their values would be traced.
    flags = [() if flag else None for flag in (wanted, bias is not None, plus is not None)]
    return _conv(stencil, threads, *values), (x, affine, kernel, flags)


def _conv_backward(stencil: Stencil, threads: int, saved: Any, cotangent: Array) -> tuple[Any, ...]:
    wanted, biased, residual = (flag is not None for flag in saved[3])
    gradients = _calls().backward(stencil, threads, wanted, *saved[:3], cotangent)
    of_bias = _calls().sums(threads, cotangent, cotangent)[0].sum(0) if biased else None
    return *gradients, of_bias, cotangent if residual else None


_conv.defvjp(_conv_forward, _conv_backward, symbolic_zeros=True)
