"""The CPU's form: each convolution is one Numba kernel, with the norm and ReLU before it and the residual after.

Features are channels first, so vectors run along z whatever the number of channels. XLA's CPU backend would fuse
nothing into a matrix product. Numba is imported with `calls`, when the form is first used.
"""

from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, ClassVar

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array

from jaxseg.data.files import cores
from jaxseg.ops.seam import ONES, Factors, Features, Form, Kernel, Rectified, Stencil, factors_between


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
        if plus is not None and plus.dtype != (x.x if isinstance(x, Rectified) else x).dtype:
            return self.with_residual(self.conv(x, kernel, stencil, bias), plus)
        x, affine = (x.x, (x.scale, x.shift)) if isinstance(x, Rectified) else (x, None)
        affine, kernel, bias = jax.tree.map(lambda weights: weights.astype(np.float32), (affine, kernel, bias))
        if plus is None:
            return _conv(self, stencil, ONES, x, affine, kernel, bias, None)
        sides = np.multiply(x.shape[2:], stencil.up) // stencil.down
        return _conv(self, stencil, factors_between(plus.shape[2:], sides), x, affine, kernel, bias, plus)

    def sums(self, a: Array, b: Array) -> Array:
        return _calls().sums(self._threads, a, b)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _conv(form: Fused, stencil: Stencil, coarse: Factors, *operands: Any) -> Array:
    """Of the features, their scale and shift, the kernel, the bias, and a residual that is `coarse` times coarser."""
    # With no gradient to come, the residual is seldom needed again.
    return _calls().forward(stencil, form._threads, True, *operands)


def _conv_forward(form: Fused, stencil: Stencil, coarse: Factors, *primals: Any) -> tuple[Array, Any]:
    x, affine, kernel, bias, plus = operands = custom_vjp_primal_tree_values(primals)
    wanted = any(primal.perturbed for primal in jax.tree.leaves(primals[:2]))
    # Flags go as the structure of what is saved, since their values would be traced.
    flags = [() if flag else None for flag in (wanted, bias is not None, plus is not None)]
    return _calls().forward(stencil, form._threads, False, *operands), (x, affine, kernel, flags)


def _conv_backward(form: Fused, stencil: Stencil, coarse: Factors, saved: Any, cotangent: Array) -> tuple[Any, ...]:
    if isinstance(cotangent, SymbolicZero):
        return (None,) * 5
    wanted, biased, residual = (flag is not None for flag in saved[3])
    gradients = _calls().backward(stencil, form._threads, wanted, *saved[:3], cotangent)
    pooled = cotangent if coarse == ONES else form._sum_pool(cotangent, coarse)
    return *gradients, form.batch_sums(pooled, pooled)[0] if biased else None, pooled if residual else None


_conv.defvjp(_conv_forward, _conv_backward, symbolic_zeros=True)
