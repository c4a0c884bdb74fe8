"""The GPU check's verdict, with stand-ins for what it runs."""

import os
import sys
from types import SimpleNamespace

import pytest

from jaxseg.errors import UserError
from tools import gpu_check


@pytest.fixture
def stages(monkeypatch):
    stages = SimpleNamespace(platform="gpu", tests=0, dice=0.9, peer={"PyTorch": {"step": 2.0}}, broken_form=None)

    def sweep(args):
        if args.form == [stages.broken_form]:
            raise MemoryError
        step = {"seconds": 0.5 if "nhwc" in os.environ["XLA_FLAGS"] else 1.0, "compile_seconds": 1.0}
        return [{"precision": "bfloat16", "devices": 1, "device": "card", "jobs": {"step": step}}]

    monkeypatch.setattr(sys, "argv", ["gpu_check"])
    monkeypatch.setattr(gpu_check, "platform", lambda: stages.platform)
    monkeypatch.setattr(gpu_check, "phantom_dice", lambda *_: stages.dice)
    monkeypatch.setattr(gpu_check.subprocess, "call", lambda *_, **__: stages.tests)
    monkeypatch.setattr(gpu_check.compare, "time_torch", lambda *_: stages.peer)
    monkeypatch.setattr(gpu_check.benchmark, "in_own_process", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(gpu_check.benchmark, "sweep", sweep)
    monkeypatch.setattr(gpu_check.benchmark, "publish", lambda *_: None)
    return stages


def test_a_form_that_fails_costs_only_its_own_row(stages, capsys):
    stages.broken_form = "direct"
    assert gpu_check.main() == 0
    assert [line for line in capsys.readouterr().out.splitlines() if "×)" in line] == [
        "| jaxseg, bfloat16, folded, 1 × card | 1 (1.00×) |",
        "| jaxseg, bfloat16, plain, 1 × card | 1 (1.00×) |",
        "| jaxseg, bfloat16, folded --xla_gpu_force_conv_nhwc, 1 × card | 0.5 (0.50×) |",
        "| PyTorch | 2 (2.00×) |",
    ]


@pytest.mark.parametrize("fault", [{"tests": 1}, {"dice": 0.7}, {"peer": None}])
def test_any_failed_check_fails_the_whole(stages, fault):
    vars(stages).update(fault)
    assert gpu_check.main() == 1


def test_without_a_gpu_it_only_rehearses(stages):
    stages.platform = "cpu"
    with pytest.raises(UserError, match="--rehearse"):
        gpu_check.main()
    sys.argv.append("--rehearse")
    assert gpu_check.main() == 0
