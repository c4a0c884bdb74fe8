"""The CPU's kernels against `lax` over odd shapes, their guards, and the instruction sets that this machine lacks."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numba
import numpy as np
import pytest

from jaxseg.errors import UserError
from jaxseg.ops import FORMS
from jaxseg.ops.fused import Fused, ffi, vectors
from jaxseg.ops.seam import ONES, TWOS, Rectified, Stencil
from tests.support import ROOT, relative_error

pytestmark = pytest.mark.usefixtures("unoptimised")


def random_case(seed):
    """Odd sizes of every kind, and in every third case enough of them for several strips and threads."""
    rng = np.random.default_rng(seed)
    kind = ("same", "dilated", "down", "up")[seed % 4]
    factors = tuple(map(int, rng.permutation([2, *rng.choice([1, 2], 2)])))
    sides = factors if kind == "down" else tuple(rng.choice([1, 3, 3, 3, 5], 3))
    stencil = Stencil(
        int(rng.integers(2, 5)) if kind == "dilated" else 1,
        *(factors if kind == way else ONES for way in ("down", "up")),
    )
    cells = rng.integers(1, (14, 45, 40) if seed % 3 == 0 else 8, 3)
    examples, inputs, outputs = rng.integers(1, (4, 12, 12))
    if seed % 5 == 4:
        cells, inputs, outputs = rng.integers(1, 4, 3), *rng.integers(90, 140, 2)
    return rng, (examples, *cells * stencil.down, inputs), (*sides, inputs, outputs), stencil


def errors(seed, dtype):
    rng, shape, kernel_shape, stencil = random_case(seed)
    out_shape = (shape[0], *np.multiply(shape[1:4], stencil.up) // stencil.down, kernel_shape[-1])

    def normal(*shape):
        return rng.standard_normal(shape, np.float32).astype(dtype).astype(np.float32)

    affine = [None, normal(2, shape[-1]), normal(2, shape[0], shape[-1])][rng.integers(3)]
    coarse = [side // 2 if side % 2 == 0 and rng.integers(2) else side for side in out_shape[1:4]]
    sizes = out_shape[-1:], (shape[0], *coarse, out_shape[-1])
    bias, plus = (normal(*size) if rng.integers(2) else None for size in sizes)
    operands, cotangent = (normal(*shape), affine, normal(*kernel_shape), bias, plus), normal(*out_shape)

    def results(form, dtype, *operands):
        def conv(x, affine, kernel, bias, plus):
            x, plus = jax.tree.map(lambda array: form.enter(array).astype(dtype), (x, plus))
            y = form.conv(x if affine is None else Rectified(x, *affine), kernel, stencil, bias, plus)
            return form.leave(y).astype(jnp.float32)

        y, pull_back = jax.vjp(conv, *operands)
        return jax.tree.leaves((y, conv(*operands), pull_back(cotangent)))

    form = Fused(threads=int(rng.integers(1, 6)))
    got, want = jax.jit(lambda *all: (results(form, dtype, *all), results(FORMS["plain"], "float32", *all)))(*operands)
    return [np.linalg.norm(a - b) / (np.linalg.norm(b) + 1) for a, b in zip(got, want, strict=True)]


TOLERANCES = {"float32": 2e-5, "bfloat16": 2e-2}


@pytest.mark.parametrize("seed", range(int(os.environ.get("JAXSEG_TEST_SHAPES", 16))))
def test_values_and_gradients_match_lax_on_odd_shapes(seed):
    dtype = "bfloat16" if seed % 7 < 2 else "float32"
    assert max(errors(seed, dtype)) < TOLERANCES[dtype]


def test_the_kernels_gradient_needs_none_for_the_image():
    x, kernel = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((2, 9, 8, 7, 3), [3] * 5))

    def gradient(form):
        return jax.grad(lambda kernel: jnp.sin(form.conv(form.enter(x), kernel, Stencil())).sum())(kernel)

    assert relative_error(gradient(Fused(2)), gradient(FORMS["plain"])) < 1e-4


def test_float64_weights_and_a_residual_of_another_type_are_taken():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 4, 3, 5, 3), np.float32)
    weights = [rng.standard_normal(shape) for shape in (3, 3, [3] * 5, 3)]

    def loss(form, scale, shift, kernel, bias):
        features = Rectified(form.enter(x), scale, shift)
        return jnp.sin(form.conv(features, kernel, Stencil(), bias, form.enter(x).astype(jnp.bfloat16))).sum()

    with jax.enable_x64():
        got = jax.jit(jax.grad(lambda weights: loss(Fused(), *weights)))(weights)
    want = jax.jit(jax.grad(lambda weights: loss(FORMS["plain"], *weights)))(weights)
    assert max(map(relative_error, got, want)) < 1e-4


def test_a_convolution_whose_gradient_is_cut_off_adds_none():
    cut = jax.custom_vjp(lambda y: y)
    cut.defvjp(lambda y: (y, None), lambda *_: (None,))
    ones = np.ones((1,) * 5, np.float32)
    assert jax.jit(jax.grad(lambda kernel: (cut(Fused().conv(ones, kernel, Stencil())) + kernel).sum()))(ones) == 1


def test_a_residual_that_is_also_the_input_is_not_written_over_while_it_is_read():
    x, kernel = (np.random.default_rng(0).random(shape, np.float32) for shape in ((1, 14, 50, 50, 1), (3, 3, 3, 1, 1)))

    def block(form, x):
        x = jnp.sin(form.enter(x))
        return form.leave(form.conv(x, kernel, Stencil(), plus=x))

    assert relative_error(*jax.jit(lambda x: (block(Fused(), x), block(FORMS["plain"], x)))(x)) < 1e-5


def test_threads_give_the_same_bits_every_time():
    rng, form = np.random.default_rng(0), Fused(threads=5)
    x, kernel = rng.standard_normal((8, 2, 20, 30, 30), np.float32), rng.standard_normal((3, 3, 3, 8, 8), np.float32)
    run = jax.jit(jax.grad(lambda x, kernel: jnp.sin(form.conv(x, kernel, Stencil())).sum(), (0, 1)))
    assert len({b"".join(np.asarray(part).tobytes() for part in run(x, kernel)) for _ in range(20)}) == 1


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_a_nan_is_not_rectified_away(dtype):
    x = jnp.ones((1, 1, 2, 2, 2), dtype).at[0, 0, 0, 0, 0].set(np.nan)
    assert np.isnan(Fused().conv(Rectified(x, jnp.ones(1), jnp.ones(1)), jnp.ones((1,) * 5), Stencil())).sum() == 1


@pytest.mark.parametrize(
    ("shape", "kernel", "stencil", "others"),
    [
        ((2, 1, 4, 4, 4), (3, 3, 3, 3, 2), Stencil(), {}),
        ((2, 4, 4, 4), (3, 3, 3, 2, 2), Stencil(), {}),
        ((2, 0, 4, 4, 4), (3, 3, 3, 2, 2), Stencil(), {}),
        ((2, 1, 4, 4, 4), (3, 3, 2, 2), Stencil(), {}),
        ((2, 1, 4, 4, 4), (3, 2, 3, 2, 2), Stencil(), {}),
        ((2, 1, 4, 4, 4), (3, 3, 3, 2, 2), Stencil(0), {}),
        ((2, 1, 4, 5, 4), (2, 2, 2, 2, 2), Stencil(down=TWOS), {}),
        ((2, 1, 4, 4, 4), (3, 3, 3, 2, 2), Stencil(down=TWOS), {}),
        ((2, 1, 4, 4, 4), (3, 3, 3, 2, 2), Stencil(up=(2, 3, 2)), {}),
        ((2, 1, 4, 4, 4), (3, 3, 3, 2, 2), Stencil(2, up=TWOS), {}),
        ((2, 1, 4, 4, 4), (3, 3, 3, 2, 2), Stencil(), {"bias": np.ones(3, np.float32)}),
        ((2, 1, 4, 4, 4), (3, 3, 3, 2, 2), Stencil(), {"plus": np.ones((2, 1, 4, 4, 3), np.float32)}),
    ],
)
def test_operands_that_do_not_fit_never_reach_a_kernel(shape, kernel, stencil, others):
    with pytest.raises(ValueError, match=r"features|kernel|halved|broadcast"):
        Fused().conv(jnp.ones(shape), jnp.ones(kernel), stencil, **others)


def test_sums_refuse_unlike_operands_and_other_types():
    x = jnp.ones((2, 1, 4, 4, 4))
    for a, b in ((x, x[:1]), (x, x.astype(jnp.bfloat16)), [x.astype(jnp.float16)] * 2):
        with pytest.raises(ValueError, match="features"):
            Fused().sums(a, b)


def test_the_interfaces_version_is_checked_against_jaxlibs_header():
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    ffi.check_version(header)
    for part, number in (("MAJOR", 1), ("MINOR", 2)):
        with pytest.raises(UserError, match="foreign function interface"):
            ffi.check_version(re.sub(rf"(#define XLA_FFI_API_{part}) \d+", rf"\1 {number}", header))


@vectors.jitable
def doubled(x):
    return 2 * x


def test_kernels_compile_whatever_the_state_of_numbas_cache_and_settings(tmp_path, monkeypatch):
    def hits():
        compiled = ffi._compiled(lambda x: doubled(x), "doubled", 1)
        assert compiled.ctypes(21) == 42
        return compiled.cache_hits

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    assert [hits(), hits(), numba.config.DISABLE_JIT] == [0, 1, 1]
    for suffix in ("nbi", "nbc"):
        next(tmp_path.rglob(f"*.{suffix}")).write_bytes(b"")
        assert [hits(), hits(), hits()] == [0, 0, 1]
    monkeypatch.setattr(numba.config, "OPT", type(numba.config.OPT)(0))
    assert hits() == 0
    monkeypatch.setattr(numba.core.caching.CacheImpl, "_locator_classes", [])  # No folder can be written.
    assert hits() == 0


def elsewhere(*arguments):
    command = [sys.executable, "-m", "tests.ops.elsewhere", *map(str, arguments)]
    return subprocess.check_output(command, cwd=ROOT, text=True)


@pytest.mark.parametrize(
    ("features", "dtype"), [("+avx512f", "bfloat16"), pytest.param("+neon", "float32", marks=pytest.mark.thorough)]
)
def test_other_registers_give_the_same_and_no_kernel_leaves_its_buffers(features, dtype):
    assert elsewhere("run", features, dtype, 8).split()[-2:] == ["8", "agree"]


@pytest.mark.parametrize(
    ("features", "triple", "cpu", "single", "paired", "sums"),
    [
        ("+avx,+avx2,+fma", "x86_64-linux-gnu", "haswell", r"vfmadd.*ymm", None, 12),
        ("+avx512f,+avx512bf16", "x86_64-linux-gnu", "sapphirerapids", r"vfmadd.*zmm", r"vdpbf16ps.*zmm", 24),
        ("+neon,+bf16", "aarch64-linux-gnu", "neoverse-v1", r"fmla.*4s", r"bfdot", 12),
    ],
)
def test_each_instruction_set_keeps_the_tile_in_registers(features, triple, cpu, single, paired, sums):
    loops = elsewhere("compile", features, triple, cpu).split("\f")
    for assembly, instruction in zip(loops[: 4 if paired else 2], (single, single, paired, paired), strict=False):
        inner = max(re.split(r"\n\.LBB", assembly), key=lambda block: len(re.findall(instruction, block)))
        assert len(re.findall(instruction, inner)) >= sums
        assert not re.search(r"[yz]mm.*\(%rsp\)|\(%rsp\).*[yz]mm|q\d+, \[sp", inner)
