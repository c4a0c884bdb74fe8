"""Compiling for a card that is not there."""

import json
import os
import re
import subprocess
import sys
from importlib import metadata

import pytest

from jaxseg.benchmarking import compiled, hlo
from jaxseg.commands import benchmark
from jaxseg.errors import UserError
from tests.support import ROOT, start

needs_compiler = pytest.mark.skipif(
    not any(package.name.startswith("jax-cuda") for package in metadata.distributions()),
    reason="needs the extra `compile`",
)
PROGRAM = """
%wrapped (p: f32[8]) -> f32[8] {
  ROOT %rs = f32[8]{0} reduce-scatter(%p), to_apply=%add
}

%convolving (x: bf16[64], w: bf16[64]) -> bf16[64] {
  ROOT %y = bf16[64]{0} convolution(%x, %w), dim_labels=b012f_o012i->b012f
}

ENTRY %main (pool: f16[1000,64]) -> bf16[64] {
  %pool = f16[1000,64]{1,0} parameter(0)
  %cut = bf16[64]{0} fusion(%pool), kind=kLoop, calls=%cutting
  %input_transpose_fusion = bf16[64]{0} fusion(%cut), kind=kInput, calls=%turning
  %a = (bf16[64]{0}, u8[0]{0}) custom-call(%cut, %cut), dim_labels=bf012_oi012->bf012, custom_call_target="__cudnn$conv"
  %b = bf16[64]{0} fusion(%cut, %cut), kind=kCustom, calls=%convolving
  %sum = bf16[64]{0} all-reduce-start(%cut), backend_config={"collective_backend_config":{"is_sync":true}}
  %summed = bf16[64]{0} all-reduce-done(%sum)
  %scatter = ((f32[8]{0}), f32[8]{0}) async-start(%cut), calls=%wrapped
  ROOT %loop = bf16[64]{0} while(%summed), condition=%going, body=%turn
}
"""


def test_counts_follow_the_program():
    assert hlo.count(PROGRAM) == {
        "kernels": 4,
        "bytes": 9 * 128,
        "by_kind": {
            "convolutions": {"kernels": 2, "bytes": 6 * 128},
            "transpositions": {"kernels": 1, "bytes": 2 * 128},
            "other": {"kernels": 1, "bytes": 128},
        },
        "convolutions": 2,
        "channels_first": 1,
        "collectives": 2,
        "blocking": 1,
        "inner_loops": 1,
    }


@needs_compiler
def test_a_small_step_compiles_for_two_cards(tmp_path):
    settings = ["network.widths=16,", "network.blocks=1,", "sampler.patch=64", "sampler.batch=4", "augmentation=false"]
    options = ["--target", "h100", "--devices", 2, "--jobs", "step", "--hlo", "step.hlo", "--json", "step.json"]
    dump = {"XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_dump_to=dump --xla_dump_hlo_module_re=lambda"}
    process = start("benchmark", "--config", "unet.py", *options, "--set", *settings, cwd=tmp_path, env=dump)
    shown, noise = process.communicate(timeout=600)
    assert (process.returncode, noise) == (0, "") and "compiled, not run" in shown and "Fits" in shown
    (result,) = json.loads((tmp_path / "step.json").read_text())
    step = result["jobs"]["step"]
    assert hlo.count((tmp_path / "step.hlo").read_text()).items() <= step.items()
    assert step["channels_first"] == 0 and step["inner_loops"] == 0
    (launches,) = (tmp_path / "dump").glob("*thunk_sequence_after_thunk_passes.txt")
    assert re.findall(r"^\d+: (\w+)", launches.read_text(), re.M) == ["kCommandBuffer"]
    assert step["convolutions"] >= 8 and step["collectives"] > 0
    assert 1 < result["estimated_bytes"] / step["workspace_bytes"] < 2
    assert result["resident"] == 171 and result["pool_bytes"] > 86 * 160 * 192 * 160 * 10


@needs_compiler
def test_the_compiler_is_silent_where_it_is_not_wanted():
    script = "from jaxseg.commands import cli; cli.run(lambda: not __import__('jax').devices())"
    done = subprocess.run(["env", "-u", "JAX_PLATFORMS", sys.executable, "-c", script], cwd=ROOT, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_without_the_compiler_the_extra_is_named(monkeypatch):
    monkeypatch.setattr("jax._src.xla_bridge._topology_factories", {})
    with pytest.raises(UserError, match=r"\[compile\]"):
        compiled.absent_cards("t4", 1)


@pytest.mark.parametrize(
    "options", ["--hlo x", "--target t4 --hlo x --devices 1 2", "--target t4 --jobs epoch", "--target t4 --trace x"]
)
def test_options_that_do_not_go_together_are_refused(options):
    with pytest.raises(UserError, match="--target"):
        benchmark.main(options.split())
