import contextlib
import os
from pathlib import Path

import jax
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from support import compiling, run_chunk_on_numpy

from c2st_jax.core.notes import taking_notes
from c2st_jax.core.platform import tracing_for
from c2st_jax.engine import programs
from c2st_jax.engine.jobs import Job

matplotlib.use("Agg")

QUICK_SUITES = "not (slow or costly)", "costly and not slow"
QUICK_TO_COMPILE = "--xla_cpu_use_fusion_emitters=false", "--xla_backend_optimization_level=1"


def pytest_addoption(parser):
    parser.addoption("--compiled", action="store_true", help="compile every single call, as if it were large")


def pytest_configure(config):
    # The tests' processes share a store, and leave the user's own alone.
    os.environ["C2ST_CACHE"] = str(config.rootpath / ".program_cache")
    # On a GPU they also share the card, of which each would otherwise count on three quarters.
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0))
    if workers:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", f"{0.75 / workers:.3f}")
    if config.option.markexpr in QUICK_SUITES and jax.__version_info__ < (0, 11):
        # Compiling is most of the quick suite, and XLA's older code generator, while it lasts, takes half as long.
        os.environ["XLA_FLAGS"] = " ".join(dict.fromkeys([*os.environ.get("XLA_FLAGS", "").split(), *QUICK_TO_COMPILE]))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # The examples in docstrings really run, and most compile a program of their own.
    for item in items:
        if isinstance(item, pytest.DoctestItem):
            item.add_marker(pytest.mark.costly)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu") and jax.default_backend() != "cpu":
        pytest.skip("this is about the CPU")


@pytest.fixture(autouse=True)
def _choose_runner(request):
    asked = request.config.option.compiled and not request.node.get_closest_marker("chooses_runner")
    with compiling() if asked or request.node.get_closest_marker("compiles") else contextlib.nullcontext():
        yield


@pytest.fixture
def runner(request, monkeypatch):
    """With the parameter "numpy", a study gives each of its trials to the runner of single calls."""
    if request.param == "numpy":
        monkeypatch.setattr(Job, "_compile", lambda *_: None)
        monkeypatch.setattr(Job, "_run", run_chunk_on_numpy)
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(20170424)


@pytest.fixture
def compiled(monkeypatch):
    """The programs compiled from here on, as if none had been before."""
    made, build = [], programs.Program.build
    monkeypatch.setenv("C2ST_CACHE", "off")
    monkeypatch.setattr(programs, "_live", type(programs._live)())
    monkeypatch.setattr(programs.Program, "build", lambda *given: made.append(given[0]) or build(*given))
    return made


@pytest.fixture(params=["cpu", "gpu"])
def kernels(request):
    """Code traced in the test takes the kernels of each platform in turn, whatever it runs on."""
    with tracing_for(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture
def data_folder():
    """The public data sets of docs/evidence/README.md."""
    folder = os.environ.get("C2ST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set C2ST_DATA to a folder with the data sets of docs/evidence/README.md")
    return Path(folder)


@pytest.fixture
def notes():
    """The notes of whatever the test prepares without an entry point."""
    with taking_notes() as taken:
        yield taken
