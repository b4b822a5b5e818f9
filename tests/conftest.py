import os
from pathlib import Path

import jax
import matplotlib
import numpy as np
import pytest

matplotlib.use("Agg")


def pytest_configure(config):
    # Compiling dominates the suite, so a second run reads the programs from disk.
    jax.config.update("jax_compilation_cache_dir", str(config.rootpath / ".jax_cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@pytest.fixture
def rng():
    return np.random.default_rng(20170424)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")


@pytest.fixture
def data_folder():
    """The public data sets of docs/experiments.md."""
    folder = os.environ.get("C2ST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set C2ST_DATA to a folder with the data sets of docs/experiments.md")
    return Path(folder)
