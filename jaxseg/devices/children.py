"""Child processes that stop when their parent does, however it stops."""

import signal
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

from jaxseg.devices import signals

# SIGKILL cannot be caught, but it closes the parent's pipes. Only a third process can turn that into a signal on every
# system, and whatever the child's program is.
_WATCH = "import os, signal, sys; sys.stdin.read(); os.kill(int(sys.argv[1]), signal.SIGTERM)"
_CTRL_C_SECONDS = 2


def run(command: list[str], **popen_options: Any) -> int:
    """Run `command` to its end, and return its status: 128 plus the signal, if one stopped either process.

    The child gets SIGTERM, its cue to checkpoint, when this process is stopped or killed. Nothing reads its pipes.
    """
    with signals.deferred() as received, subprocess.Popen(command, **popen_options) as child:
        watch = [sys.executable, "-I", "-S", "-c", _WATCH, str(child.pid)]
        with subprocess.Popen(watch, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, process_group=0) as watcher:
            while child.poll() is None and not received():
                time.sleep(0.05)
            if received() == signal.SIGINT:
                # From a terminal it has reached the child too, and a second one would cost it its checkpoint.
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_CTRL_C_SECONDS)
            child.terminate()
            child.wait()
            watcher.kill()
        stopped_by = received() or max(-child.returncode, 0)
    return 128 + stopped_by if stopped_by else child.returncode
