import os
import signal
import subprocess
import sys

import pytest

from jaxseg.devices import children

CHILD = """
import time
from jaxseg.devices import signals
with signals.deferred() as received:
    print("training", flush=True)
    for _ in range(3000):
        if received():
            print("checkpoint after", received())
            break
        time.sleep(0.01)
"""
PARENT = """
import signal, sys
from jaxseg.devices import children
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may be under nohup.
children._CTRL_C_SECONDS = 0.2
sys.exit(children.run([sys.executable, "-c", sys.argv[1]]))
"""


@pytest.mark.parametrize(
    ("send", "number", "status", "received"),
    [
        (os.kill, signal.SIGKILL, -9, signal.SIGTERM),
        (os.kill, signal.SIGTERM, 143, signal.SIGTERM),
        (os.kill, signal.SIGINT, 130, signal.SIGTERM),
        (os.killpg, signal.SIGINT, 130, signal.SIGINT),
        (os.killpg, signal.SIGHUP, 129, signal.SIGHUP),
    ],
)
def test_a_child_checkpoints_and_ends_however_its_parent_is_stopped(pytestconfig, send, number, status, received):
    command = [sys.executable, "-c", PARENT, CHILD]
    parent = subprocess.Popen(command, cwd=pytestconfig.rootpath, stdout=subprocess.PIPE, text=True, process_group=0)
    assert parent.stdout.readline() == "training\n"
    send(parent.pid, number)
    # The pipe stays open until every process that shares it has ended.
    assert parent.communicate()[0] == f"checkpoint after {received:d}\n"
    assert parent.returncode == status


@pytest.mark.parametrize(("script", "status"), [("exit $CODE", 3), ("kill -9 $$", 137)])
def test_the_childs_status_is_returned(script, status):
    assert children.run(["/bin/sh", "-c", script], env={"CODE": "3"}) == status
