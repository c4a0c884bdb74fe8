"""The process in which `api.train` trains."""

import logging
import os
import signal
import sys
import threading
import time
import types

import jax
import pytest

from jaxseg.commands import apart
from jaxseg.data.files import cores
from jaxseg.devices import signals


def test_it_is_tuned_and_its_code_output_and_result_travel(monkeypatch, capsys, caplog):
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    monkeypatch.setitem(sys.modules, "in_no_file", module := types.ModuleType("in_no_file"))
    exec("def double(x): return 2 * x", vars(module))
    on_a_device = jax.numpy.ones(())

    def work():
        print("out")
        print("err", file=sys.stderr)
        logging.getLogger("jaxseg").warning("100% sure")
        return jax.device_count(), float(module.double(on_a_device)), "vector_width" in os.environ["XLA_FLAGS"]

    assert apart.call(work, cores() + 1) == (cores() + 1, 2, True)
    assert capsys.readouterr() == ("out\n", "err\n") and caplog.messages == ["100% sure"]


def test_an_interrupt_lets_it_save_its_work():
    def work():
        with signals.deferred() as received:
            os.kill(os.getppid(), signal.SIGTERM)
            while not received():
                time.sleep(0.01)
        raise KeyboardInterrupt("saved")

    with pytest.raises(KeyboardInterrupt, match="saved"):
        apart.call(work, 1)


def test_what_cannot_be_sent_runs_in_place(caplog):
    lock = threading.Lock()
    assert apart.call(lambda: lock and os.getpid(), 1) == os.getpid() and "cannot be sent" in caplog.text


def test_what_the_other_process_cannot_unpickle_is_called_here(caplog):
    steep = jax.custom_vjp(lambda x: x)
    assert apart.call(lambda: steep and os.getpid(), 1) == os.getpid() and "cannot be sent" in caplog.text
