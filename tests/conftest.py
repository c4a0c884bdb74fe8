import os
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest
from filelock import FileLock

from jaxseg.devices import plugins

# Set before JAX starts. One cache for the whole session lets the commands under test share compiled programs.
plugins.skip_idle()
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="jaxseg-tests-")
    os.environ["JAXSEG_CACHE"] = _cache.name
    # Most of the suite's time is compilation, and lighter optimisation by LLVM saves a fifth of it.
    _flags = "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true"
    # XLA's older emitters halve the rest. A version that no longer has them would abort on the flag.
    _flags += " --xla_cpu_use_fusion_emitters=false" * version("jaxlib").startswith("0.10.")
    os.environ.setdefault("XLA_FLAGS", _flags)


@pytest.fixture(scope="session", autouse=True)
def compile_cache():
    import jax

    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(Path(os.environ["JAXSEG_CACHE"], "compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("JAXSEG_TEST_DATA"):
        pytest.skip("set JAXSEG_TEST_DATA to the folder of real scans")
    return Path(os.environ["JAXSEG_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def phantom_folder(tmp_path_factory):
    from jaxseg.data import phantoms
    from tests.support import SHAPE

    folder = tmp_path_factory.mktemp("phantoms")
    phantoms.write(folder, 5, SHAPE)
    return folder


@pytest.fixture(scope="session")
def tiny_command(phantom_folder):
    from tests.support import TINY

    return ["train", "--config", "basass.py", "--data", phantom_folder, "--set", *TINY, "optimizer.rate=0.01"]


@pytest.fixture(scope="session")
def tiny_run(tiny_command):
    from tests.support import jaxseg

    # One for all of xdist's workers, which share the cache.
    run = Path(os.environ["JAXSEG_CACHE"], "tiny", "run")
    with FileLock(run.parents[1] / "tiny.lock"):
        if not (run / "report.html").exists():
            jaxseg(*tiny_command, "--steps", 90, "--out", run)
    return run


@pytest.fixture(scope="module")
def unoptimised():
    """For modules that compile much and compute little, LLVM's optimiser costs more than it saves."""
    import jax

    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
