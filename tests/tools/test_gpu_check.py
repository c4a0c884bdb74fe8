"""The GPU check, with a stand-in for each program that it runs; and its read-back, for real."""

import json
import os
import signal
import sys
from unittest import mock

import pytest

from jaxseg.benchmarking.jobs import Setup
from jaxseg.errors import UserError
from jaxseg.training import pool
from tools import gpu_check, gpu_parts

STAND_IN = """#!/bin/sh
case "$*" in *default_backend*) echo "${PLATFORM:-gpu}"; exit;; *find_spec*) exit ${NO_TORCH:-0};; esac
ours='"device": "card", "devices": 1, "precision": "bfloat16", "form": "folded", "network": "VNet", "dense": false,
"volume": [8], "patch": [8], "batch": 1, "subjects": 1, "epoch_steps": 1'
case "$*" in
  *torch_peer*) echo '{"device": "'${PEER:-card}'", "torch": "2.0", "step": {"seconds": 2.0}}';;
  *times*) echo {$ours, '"jobs": {}}'
    case "$XLA_FLAGS" in *command_buffer*) ;; *) [ "$GRAPHS_CRASH" ] && exit 1;; esac
    echo 'a warning'; echo {$ours, '"jobs": {"step": {"seconds": 1.0}}}';;
esac
case "$*" in *"${HANG:-nothing}"*) sleep 60;; *"${FAIL:-nothing}"*) exit 1;; esac
"""


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    (program := tmp_path / "python").write_text(STAND_IN)
    program.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(program))
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def check(options, **variables):
        with mock.patch.dict(os.environ, variables):
            status = gpu_check.main([*options.split(), "--json", str(tmp_path / "found.json")])
        return status, capsys.readouterr().out, json.loads((tmp_path / "found.json").read_text())

    return check


def test_the_comparisons_come_first_and_a_failure_costs_only_its_own_part(check):
    status, shown, found = check("", FAIL="read-back")
    assert list(found)[:4] == ["vnet", "vnet, PyTorch", "unet", "unet, PyTorch"]
    assert status == 1 and "Failed: read-back." in shown and found["float32, PyTorch"]["status"] == "passed"
    assert shown.count("| PyTorch 2.0 | 2 (2.00×) |") == 3


def test_a_part_that_hangs_is_ended_and_keeps_what_it_had_found(check, monkeypatch):
    monkeypatch.setitem(gpu_check.PARTS, "vnet", gpu_check.PARTS["vnet"]._replace(seconds=0.7))
    status, shown, found = check("--parts vnet", HANG="gpu_parts")
    assert (status, found["vnet"]["status"]) == (1, "failed") and "| PyTorch 2.0 | 2 (2.00×) |" in shown


def test_what_there_is_no_time_for_is_left_for_another_command(check):
    status, shown, found = check("--minutes 0.6 --parts vnet direct exact")
    assert status == 0 and found["direct"]["status"] == "passed" and shown.endswith("--parts vnet exact\n")


def test_if_jaxsegs_options_crash_the_card_the_rest_does_without(check):
    status, _, found = check("--parts vnet unet", GRAPHS_CRASH="yes")
    assert status == 1 and found["vnet"]["jobs"] == found["unet"]["jobs"] == {"step": {"seconds": 1.0}}


def test_a_peer_on_the_cpu_gives_no_ratio(check):
    status, shown, _ = check("--parts vnet", PEER="cpu")
    assert status == 1 and "2.00×" not in shown


def test_what_is_missing_is_named_at_once(check):
    with pytest.raises(UserError, match="--rehearse"):
        check("", PLATFORM="cpu")
    with pytest.raises(UserError, match="--torch-python"):
        check("", NO_TORCH="1")
    assert check("--rehearse", PLATFORM="cpu", PEER="cpu")[0] == 0


@pytest.mark.usefixtures("unoptimised")
def test_the_read_back_notices_a_scan_that_is_read_in_anothers_place(monkeypatch):
    monkeypatch.setattr(gpu_parts.runtime, "start", lambda: None)
    settings = ("sampler.patch=4", "sampler.batch=8", "network.widths=4,")
    setup = Setup("", settings, 1, (), (32, 32, 32), 3, 1)
    assert gpu_parts.read_back(setup)
    monkeypatch.setattr(pool, "residents", lambda *_: [[0, 1, 0]])
    assert not gpu_parts.read_back(setup)
