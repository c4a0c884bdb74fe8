"""The kernels as JAX functions. Every size that a kernel reads is worked out here from its operands' own shapes."""

import math
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct
from jaxtyping import Array

from jaxseg.ops.fused import ffi, kernels
from jaxseg.ops.fused.schemes import Axis
from jaxseg.ops.fused.strips import THREAD_WORK, Layout, layout, round_up
from jaxseg.ops.fused.vectors import OUTS
from jaxseg.ops.seam import Kernel, Stencil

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
    *sides, inputs, outputs = kernel.swapaxes(3, 4).shape if backward else kernel.shape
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


def _panels(plan: Layout, per_word: int, kernel: Kernel) -> Array:
    """`[term, phase, block, channel, link, out, channel in the word]`, as the tiles read them."""
    kernel = jnp.pad(kernel, [(0, 0)] * 3 + [(0, -kernel.shape[3] % per_word), (0, -kernel.shape[4] % OUTS)])
    mixed = jnp.matmul(plan.weights.reshape(-1, plan.weights.shape[-1]), kernel.reshape(plan.weights.shape[-1], -1))
    mixed = mixed.reshape(*plan.weights.shape[:3], -1, per_word, kernel.shape[4] // OUTS, OUTS)
    return mixed.transpose(0, 1, 5, 3, 2, 6, 4)


def _numbers(affine: Affine, channels: int, examples: int) -> Any:
    """`[channel, example]` of scale, shift and floor."""
    if affine is None:
        return np.tile(np.array([1, 0, -np.inf], np.float32), (channels, examples, 1))
    columns = [jnp.broadcast_to(column, (examples, channels)).T for column in (*affine, 0)]
    return jnp.stack(columns, -1, dtype=jnp.float32)


def _convolve(
    plan: Layout,
    x: Array,
    kernel: Kernel,
    affine: Affine,
    bias: Any,
    beside: Array | None,
    backward: bool,
    wanted: bool,
) -> Any:
    source, target, cut, scheme = plan[:4]
    shape, per_word = (target.channels, cut.examples, target.x, target.y, target.z), 4 // x.dtype.itemsize
    _check(
        beside is None or (beside.shape, beside.dtype) == (shape, x.dtype), f"expected {x.dtype} features of {shape}"
    )
    phases, outs = target.phases_y * target.phases_z, round_up(target.channels, OUTS)
    reads, writes = source.phases_y * source.phases_z * cut.size * 4, phases * cut.size * 4
    scratch = (
        max(source.planes * reads, target.planes * writes),
        round_up(cut.terms * source.channels * reads // per_word, 64),
        (per_word - 1) * math.ceil(source.channels / 2) * reads,
        cut.terms * outs * writes,
    )
    _check(sum(scratch) < 2**31, f"rows of {source.z} voxels by {source.channels} channels are too long")
    flags = kernels.Wanted(backward, affine is not None, beside is not None and not backward, wanted, *scratch)
    nothing, parts = jnp.zeros(1, x.dtype), cut.by_strips * cut.by_channels
    operands = [
        *(
            np.array(table, np.int32)
            for table in (source, target, cut, flags, scheme.reads, scheme.writes, plan.offsets)
        ),
        *(np.float32(matrix) for matrix in (scheme.before, scheme.after, scheme.after.T)),
        _panels(plan, per_word, kernel).astype(x.dtype) if wanted else nothing,
        x,
        _numbers(None if backward else affine, source.channels, cut.examples),
        nothing if beside is None else beside,
        _numbers(affine if backward else None, target.channels, cut.examples),
        jnp.broadcast_to(0 if bias is None else bias, target.channels).astype(jnp.float32),
    ]
    results = [
        ShapeDtypeStruct(shape if wanted else (0,), x.dtype),
        ShapeDtypeStruct((cut.by_strips * backward, target.channels, cut.examples, 2), jnp.float32),
        ShapeDtypeStruct((cut.by_strips * backward, cut.terms, phases, outs // OUTS, cut.depth, OUTS), jnp.float32),
        ShapeDtypeStruct(((parts * sum(scratch) + 64) // 4,), jnp.float32),
    ]
    return ffi.call(kernels.ALL, kernels.convolve, x.dtype, parts, operands, results)[:3]


@partial(jax.jit, static_argnums=(0, 1))
def forward(
    stencil: Stencil, threads: int, x: Array, affine: Affine, kernel: Kernel, bias: Array | None, plus: Array | None
) -> Array:
    plan = _layout(x, kernel, stencil, threads, backward=False)
    return _convolve(plan, x, kernel, affine, bias, plus, backward=False, wanted=True)[0]


@partial(jax.jit, static_argnums=(0, 1, 2))
def backward(
    stencil: Stencil, threads: int, wanted: bool, x: Array, affine: Affine, kernel: Kernel, cotangent: Array
) -> tuple[Array | None, Affine, Kernel]:
    """The gradients of `x` and its `affine`, if those are `wanted`, and of the kernel."""
    plan, turned = _layout(cotangent, kernel, stencil, threads, backward=True), kernel.swapaxes(3, 4)
    of_x, sums, partial_sums = _convolve(plan, cotangent, turned, affine, None, x, backward=True, wanted=wanted)
    of_panels = reduce(jnp.add, jnp.unstack(partial_sums))[..., : len(cotangent) * plan.strips.links, :]
    of_panels = of_panels.reshape(*of_panels.shape[:3], len(cotangent), -1, OUTS, 1)
    (of_turned,) = jax.linear_transpose(partial(_panels, plan, 1), turned)(of_panels)
    if not wanted:
        return None, None, of_turned.swapaxes(3, 4)
    of_shift, of_scale = sums.sum(0).T
    of_affine = affine and tuple(
        table if like.ndim == 2 else table.sum(0) for table, like in zip((of_scale, of_shift), affine, strict=True)
    )
    return of_x, of_affine, of_turned.swapaxes(3, 4)


@partial(jax.jit, static_argnums=0)
def sums(threads: int, a: Array, b: Array) -> Array:
    _check_features(a, b)
    parts = min(threads, max(16 * a.size // THREAD_WORK, 1))
    sizes = np.array([parts, math.prod(a.shape[:2]), a.shape[2], math.prod(a.shape[3:])], np.int32)
    results = [ShapeDtypeStruct((parts, *a.shape[:2], 2), jnp.float32)]
    return ffi.call(kernels.ALL, kernels.sum_up, a.dtype, parts, [sizes, a, b], results)[0].sum(0).T
