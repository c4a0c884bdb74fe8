"""The comparison with PyTorch, against a stand-in for the peer."""

import json
import subprocess
from types import SimpleNamespace

import pytest

from jaxseg.errors import UserError
from tools import compare

RESULT = {
    "device": "cpu",
    "precision": "float32",
    "network": "VNet",
    "settings": {"widths": [4, 8], "strided_stem": False},
    "dense": False,
    "batch": 3,
    "patch": [16, 24, 32],
    "volume": [40, 48, 56],
    "epoch_steps": 7,
    "subjects": 2,
    "jobs": {"step": {"seconds": 1.0}, "sampling": {"seconds": 0.1}, "pass": {"seconds": 2.0}},
}


@pytest.fixture
def peer(monkeypatch):
    peer = SimpleNamespace(device="cpu", status=0, commands=[], allocators=[])

    def run(command, env, **_):
        peer.commands.append(" ".join(command))
        peer.allocators.append(env.get("GLIBC_TUNABLES"))
        answer = {"device": peer.device, "torch": "2.0", "step": {"seconds": 3.0}, "pass": {"seconds": 4.0}}
        return subprocess.CompletedProcess(command, peer.status, f"a warning\n{json.dumps(answer)}\n")

    monkeypatch.setattr(compare.subprocess, "run", run)
    return peer


def time_torch(*flags, **changes):
    return compare.time_torch(RESULT | changes, compare.options().parse_args(["--torch-python", "theirs", *flags]))


def test_the_peer_gets_the_same_work_with_both_allocators(peer):
    times = {"step": 3.0, "pass": 4.0}
    assert time_torch("--repeats", "9", "--torch-options=--no-compile") == {
        "PyTorch 2.0, float32": times,
        "PyTorch 2.0, float32, tuned allocator": times,
    }
    assert set(peer.commands) == {
        "theirs -m tools.torch_peer --jobs step pass --network vnet --volume 40 48 56 --subjects 2 --epoch-steps 7 "
        "--patch 16 24 32 --batch 3 --repeats 9 --no-compile --precision float32"
    }
    assert peer.allocators[0] == "" and "hugetlb=1" in peer.allocators[1]


@pytest.mark.parametrize(
    ("ours", "flags", "theirs"),
    [
        ("bfloat16", [], ["bfloat16"]),
        ("float32", [], ["float32"]),
        ("bfloat16", ["--torch-precision", "float32", "bfloat16"], ["float32", "bfloat16"]),
    ],
)
def test_the_peer_has_jaxsegs_precision_unless_told(peer, ours, flags, theirs):
    peer.device = "a card"
    time_torch(*flags, precision=ours, device="a card")
    assert [command.split()[-1] for command in peer.commands] == theirs


def test_the_u_net_meets_dynunet_on_the_step_alone(peer):
    assert time_torch(network="UNet")["DynUNet, PyTorch 2.0, float32"] == {"step": 3.0}
    assert "tools.torch_peer.dynunet --widths 4 8 --patch 16 24 32" in peer.commands[0]


def test_what_is_not_the_same_work_is_refused(peer):
    with pytest.raises(UserError, match="strided stem"):
        time_torch(network="UNet", settings={"strided_stem": True})
    with pytest.raises(UserError, match="PyTorch ran on cpu and jaxseg on a card"):
        time_torch(device="a card")
    peer.status = 1
    with pytest.raises(UserError, match="--torch-python"):
        time_torch()


def test_the_table_gives_each_time_over_the_first_rows():
    assert compare.table({"ours": {"step": 0.5, "pass": 2.0}, "theirs": {"pass": 1.5}}).splitlines() == [
        "| Seconds | step | pass |",
        "| --- | --- | --- |",
        "| ours | 0.5 (1.00×) | 2 (1.00×) |",
        "| theirs |  | 1.5 (0.75×) |",
    ]
