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
        answer = {"device": peer.device, "torch": "2.0", "pass": {"seconds": 4.0}, "epoch": {"seconds": 9.0}}
        answer["step"] = {"seconds": 2.5 if "--compile" in command else 3.0}
        return subprocess.CompletedProcess(command, peer.status, f"a warning\n{json.dumps(answer)}\n")

    monkeypatch.setattr(compare.subprocess, "run", run)
    return peer


def time_torch(*flags, **changes):
    return compare.time_torch(RESULT | changes, compare.options().parse_args(["--torch-python", "theirs", *flags]))


def test_the_peer_gets_the_same_work_eager_and_compiled_with_its_allocator_tuned(peer):
    assert time_torch("--repeats", "9", "--torch-options=--dense", jobs=RESULT["jobs"] | {"epoch": {"seconds": 5}}) == {
        "PyTorch 2.0, float32, eager": {"step": 3.0, "pass": 4.0},
        "PyTorch 2.0, float32, compiled": {"step": 2.5, "pass": 4.0, "epoch": 9.0},
    }
    assert peer.commands == [
        f"theirs -m tools.torch_peer --jobs {jobs} --network vnet --volume 40 48 56 --subjects 2 --epoch-steps 7 "
        f"--patch 16 24 32 --batch 3 --repeats 9 --dense {way} --precision float32"
        for jobs, way in (("step pass", "--no-compile"), ("step pass", "--compile"), ("epoch", "--compile"))
    ]
    assert all("hugetlb=1" in allocator and "trim_threshold" in allocator for allocator in peer.allocators)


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
    assert time_torch(network="UNet")["DynUNet, PyTorch 2.0, float32, eager"] == {"step": 3.0}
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
