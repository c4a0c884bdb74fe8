"""The kernels as JAX functions. Every size that a kernel reads is worked out here from its operands' own shapes."""

import math
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct, lax
from jaxtyping import Array

from jaxseg.ops.fused import ffi, kernels
from jaxseg.ops.fused.rows import Ending
from jaxseg.ops.fused.schemes import Axis
from jaxseg.ops.fused.strips import THREAD_WORK, Layout, Side, layout, round_up
from jaxseg.ops.fused.vectors import OUTS
from jaxseg.ops.seam import ONES, Kernel, Stencil, factors_between

Affine = tuple[Array, Array] | None


def _check(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def _check_features(x: Array, *alike: Array) -> None:
    _check(x.ndim == 5 and x.size > 0, f"features must have five axes, none of them empty, not {x.shape}")
    _check(x.dtype in (jnp.float32, jnp.bfloat16), f"features must be float32 or bfloat16, not {x.dtype}")
    _check(all((y.shape, y.dtype) == (x.shape, x.dtype) for y in alike), "features differ in shape or type")


def _layout(x: Array, kernel: Kernel, stencil: Stencil, threads: int, *, backward: bool) -> Layout:
    _check_features(x)
    _check(kernel.ndim == 5 and kernel.size > 0, f"a kernel must be [x, y, z, in, out], not {kernel.shape}")
    sides, (inputs, outputs) = kernel.shape[:3], kernel.shape[3:][:: -1 if backward else 1]
    _check(len(x) == inputs, f"a kernel of {kernel.shape} does not take {len(x)} channels")
    axes = tuple(
        Axis(*each, backward) for each in zip(sides, [stencil.dilation] * 3, stencil.down, stencil.up, strict=True)
    )
    for size, axis in zip(x.shape[2:], axes, strict=True):
        fits = axis.taps == 2 if axis.down == 2 else axis.taps % 2 == 1
        plain = axis.down * axis.up == 1 and axis.dilation >= 1
        resampled = {axis.down, axis.up} == {1, 2} and axis.dilation == 1
        _check(fits and (plain or resampled), f"a kernel of {kernel.shape} does not suit {stencil}")
        _check(size % axis.phases[0] == 0, f"sides of {x.shape[2:]} cannot be halved")
    return layout(axes, x.shape, outputs, x.dtype.itemsize, threads)


def _mixed(shares: np.ndarray, taps: Array) -> Array:
    """The direct scheme only takes the taps in order, or backward in reverse, and then a product would be a waste."""
    for step in (1, -1):
        if np.array_equal(shares, np.eye(len(taps))[::step]):
            return taps if step == 1 else jnp.flip(taps, 0)
    return jnp.tensordot(shares, taps, 1)


def _panels(plan: Layout, per_word: int, backward: bool, kernel: Kernel) -> Array:
    """`[term, phase, block of the target, source's word, link, target's channel, channel in the word]`."""
    inner = (OUTS, per_word) if backward else (per_word, OUTS)
    kernel = jnp.pad(kernel, [(0, 0)] * 3 + [(0, -size % n) for size, n in zip(kernel.shape[3:], inner, strict=True)])
    mixed = _mixed(plan.weights.reshape(-1, plan.weights.shape[-1]), lax.collapse(kernel, 0, 3))
    mixed = mixed.reshape(*plan.weights.shape[:3], -1, inner[0], kernel.shape[4] // inner[1], inner[1])
    return mixed.transpose((0, 1, 3, 5, 2, 4, 6) if backward else (0, 1, 5, 3, 2, 6, 4))


def _affine(side: Side, examples: int, scale: Any = 1, shift: Any = 0, floor: float = -np.inf) -> Array:
    columns = [jnp.broadcast_to(column, (examples, side.channels)).T for column in (scale, shift, floor)]
    return jnp.stack(columns, -1, dtype=jnp.float32)


def _shape(side: Side, examples: int) -> tuple[int, ...]:
    return side.channels, examples, side.x, side.y, side.z


def _convolve(
    plan: Layout, x: Array, panels: Any, affines: Any, beside: Any, ending: Ending, backward: bool, **how: bool
) -> Any:
    """The target, unless there are no panels, and each share of the strips' sums and gradients if it is `backward`."""
    (source, target, cut, scheme), per_word = plan[:4], 4 // x.dtype.itemsize
    near = _shape(target, cut.examples) // 2 ** np.array([0, 0, ending.coarse_x, ending.coarse_y, ending.coarse_z])
    fits = beside is None or (beside.shape, beside.dtype) == (tuple(near), x.dtype)
    _check(fits, f"expected {x.dtype} features of {_shape(target, cut.examples)}")
    phases, blocks = target.phases_y * target.phases_z, math.ceil(target.channels / OUTS)
    reads, writes = source.phases_y * source.phases_z * cut.size * 4, phases * cut.size * 4
    scratch = (
        max(source.planes * reads, target.planes * writes),
        round_up(cut.terms * source.channels * reads // per_word, 64),
        (per_word - 1) * math.ceil(source.channels / 2) * reads,
        cut.terms * blocks * OUTS * writes,
    )
    _check(sum(scratch) < 2**31, f"features of {source.z} voxels a row by {source.channels} channels are too large")
    task = kernels.Task(backward, panels is not None, *scratch)
    tables = source, target, cut, task, ending, scheme.reads, scheme.writes, plan.offsets
    nothing, parts, shares = jnp.zeros(1, x.dtype), cut.by_strips * cut.by_channels, cut.by_strips * backward
    buffers = kernels.Buffers._make(
        [
            *(np.array(table, np.int32) for table in tables),
            *(np.array(matrix, np.float32) for matrix in (scheme.before, scheme.after, scheme.after.T)),
            nothing if panels is None else panels.astype(x.dtype),
            x,
            _affine(source, cut.examples, *affines[0]),
            _affine(target, cut.examples, *affines[1]),
            nothing if beside is None else beside,
            ShapeDtypeStruct((0,) if panels is None else _shape(target, cut.examples), x.dtype),
            ShapeDtypeStruct((shares, target.channels, cut.examples, 2), jnp.float32),
            ShapeDtypeStruct((shares, cut.terms, phases, blocks, cut.depth, OUTS), jnp.float32),
            ShapeDtypeStruct(((parts * sum(scratch) + 64) // 4,), jnp.float32),
        ]
    )
    return ffi.call(kernels.ALL, kernels.convolve, x.dtype, parts, buffers, **how)[:3]


@partial(jax.jit, static_argnums=(0, 1, 2))
def forward(
    stencil: Stencil, threads: int, in_place: bool, x: Array, affine: Affine, kernel: Kernel, bias: Any, plus: Any
) -> Array:
    """`in_place` writes over `plus`, which XLA first copies if it is needed again."""
    plan = _layout(x, kernel, stencil, threads, backward=False)
    factors = ONES if plus is None else factors_between(plus.shape[2:], plan.target[1:4])
    panels = _panels(plan, 4 // x.dtype.itemsize, False, kernel)
    ending = Ending(0, plus is not None, *np.subtract(factors, 1))
    affines = (*affine, 0) if affine else (), (1, 0 if bias is None else bias)
    in_place = in_place and plus is not None and factors == ONES
    return _convolve(plan, x, panels, affines, plus, ending, backward=False, in_place=in_place)[0]


@partial(jax.jit, static_argnums=(0, 1, 2))
def backward(
    stencil: Stencil, threads: int, wanted: bool, x: Array, affine: Affine, kernel: Kernel, cotangent: Array
) -> tuple[Array | None, Affine, Kernel]:
    """The gradients of `x` and its `affine`, if those are `wanted`, and of the kernel."""
    plan = _layout(cotangent, kernel, stencil, threads, backward=True)
    panels = _panels(plan, 4 // x.dtype.itemsize, True, kernel) if wanted else None
    affines, ending = ((), (*affine, 0) if affine else ()), Ending(affine is not None, 0, 0, 0, 0)
    of_x, sums, shares = _convolve(plan, cotangent, panels, affines, x, ending, backward=True)
    of_panels = reduce(jnp.add, jnp.unstack(shares))[..., : len(cotangent) * plan.strips.links, :]
    of_panels = of_panels.reshape(*of_panels.shape[:3], len(cotangent), -1, OUTS, 1)
    (of_kernel,) = jax.linear_transpose(partial(_panels, plan, 1, True), kernel)(of_panels)
    if not (wanted and affine):
        return of_x if wanted else None, None, of_kernel
    of_shift, of_scale = (table if affine[0].ndim == 2 else table.sum(0) for table in sums.sum(0).T)
    return of_x, (of_scale, of_shift), of_kernel


@partial(jax.jit, static_argnums=0)
def sums(threads: int, a: Array, b: Array) -> Array:
    _check_features(a, b)
    parts = min(threads, max(16 * a.size // THREAD_WORK, 1))
    sizes = np.array([parts, math.prod(a.shape[:2]), a.shape[2], math.prod(a.shape[3:])], np.int32)
    buffers = kernels.Summands(sizes, a, b, ShapeDtypeStruct((parts, *a.shape[:2], 2), jnp.float32))
    return ffi.call(kernels.ALL, kernels.sum_up, a.dtype, parts, buffers)[0].sum(0).T
