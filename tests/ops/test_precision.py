from types import SimpleNamespace

import jax
import pytest

from jaxseg.ops import choose_dtype


@pytest.mark.parametrize(
    ("precision", "platform", "flags", "expected"),
    [
        ("auto", "cpu", "flags : avx2 f16c", "float32"),
        ("auto", "cpu", "flags : avx2 avx512_bf16", "bfloat16"),
        ("auto", "cpu", "Features : asimd bf16", "bfloat16"),
        ("auto", "cpu", "Features : asimd asimdhp\nSerial : 10000000bf16a2c4", "float32"),
        ("auto", "cpu", None, "float32"),
        ("auto", "gpu", None, "bfloat16"),
        ("bfloat16", "cpu", "flags : avx2", "bfloat16"),
        ("float16", "gpu", None, "float16"),
        ("float16", "cpu", "flags : avx2", "float32"),
        ("float16", "tpu", None, "bfloat16"),
        ("float32", "tpu", None, "float32"),
    ],
)
def test_auto_takes_bfloat16_only_where_the_hardware_has_it(tmp_path, precision, platform, flags, expected):
    if flags:
        (tmp_path / "cpuinfo").write_text(flags)
    assert choose_dtype(precision, platform, tmp_path / "cpuinfo") == expected


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [
        (["7.0"], "float16"),
        (["8.6", "7.5"], "float16"),
        (["8.0"], "bfloat16"),
        (["12.0"], "bfloat16"),
        (["gfx942"], "bfloat16"),
        (["9.0", "6.1"], "float32"),
    ],
)
def test_gpus_get_what_the_oldests_tensor_cores_have(monkeypatch, capabilities, expected):
    monkeypatch.setattr(jax, "devices", lambda: [SimpleNamespace(compute_capability=own) for own in capabilities])
    assert choose_dtype("auto", "gpu") == expected and choose_dtype("bfloat16", "gpu") == "bfloat16"
