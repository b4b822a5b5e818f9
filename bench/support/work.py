"""The work that several scripts time: the rows of the speed table, a sweep, and the paper's Figure 1."""

import functools
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import c2st_jax as cj
from bench.runner import Row
from bench.support.peers import MMD_BANDWIDTH, MMD_PERMUTATIONS
from bench.support.timing import in_turns

UNIVARIATE = ("ks", "kuiper", "mann_whitney", "welch", "anderson_darling", "cramer_von_mises", "zhang")
TITLES = {
    "auto": "`auto`",
    "c2st_nn": "C2ST-NN",
    "c2st_knn": "C2ST-KNN",
    "me": "ME",
    "scf": "SCF",
    "mmd_linear": "Linear MMD",
    "mmd_quadratic": "Quadratic MMD",
    "ks": "KS",
    "kuiper": "Kuiper",
    "mann_whitney": "Mann-Whitney",
}


class Work(NamedTuple):
    """A batch of tests on pairs of Gaussian samples, which are `shift` apart in the first feature."""

    method: str
    n: int
    d: int
    shift: float
    pairs: int
    fields: dict[str, float | str] | None = None

    @property
    def title(self) -> str:
        return f"{TITLES.get(self.method, f'`{self.method}`')}, n = {self.n}, d = {self.d}"

    def draw(self) -> np.ndarray:
        """Return the xs and the ys, as one (2, pairs, n, d) array."""
        samples = np.random.default_rng(0).standard_normal((2, self.pairs, self.n, self.d), np.float32)
        samples[1, ..., 0] += self.shift
        return samples

    def run(self, samples: np.ndarray) -> cj.BatchResult:
        return cj.batch_test(*samples, self.method, rng=0, **(self.fields or {}))


WORK = {
    "nn": Work("c2st_nn", 2000, 2, 0.4, 512, {"batch_size": 64}),
    "wide nn": Work("c2st_nn", 400, 2000, 5, 16, {"batch_size": 64}),
    "knn 1": Work("c2st_knn", 2000, 1, 0.2, 1024),
    "knn 2": Work("c2st_knn", 2000, 2, 0.2, 256),
    "knn 50": Work("c2st_knn", 2000, 50, 0.4, 192),
    "me": Work("me", 2000, 2, 0.25, 384),
    "scf": Work("scf", 2000, 2, 0.25, 256),
    "mmd": Work("mmd_quadratic", 500, 10, 0.25, 512, {"bandwidth": MMD_BANDWIDTH, "permutations": MMD_PERMUTATIONS}),
    "ks": Work("ks", 2000, 1, 0.07, 2048),
    "mann_whitney": Work("mann_whitney", 2000, 1, 0.07, 2048),
    "auto": Work("auto", 500, 10, 0.25, 64),
}


NETWORK_SETTINGS = {"hidden": [8, 32, 64], "epochs": [25, 50, 100], "train_fraction": [0.3, 0.5, 0.7]}
DIMENSIONS = {"d": [5, 10, 15, 20, 30, 40, 50, 60]}
# Each design has a problem with a clear difference, whose `null()` has none.
DESIGNS = {
    "pairs": cj.problems.PairedShift(2, 0.06),
    "strata": cj.problems.StratifiedShift(2, 0.25),
    "several samples": cj.problems.SeveralSamples(shift=0.25),
    "independence": cj.problems.Dependence(strength=0.15),
}


def correlated_pair(of_y: float, rng: np.random.Generator, n: int, m: int) -> tuple[np.ndarray, np.ndarray]:
    """Return three standard normal features whose correlations are all 0.5 in x, and all `of_y` in y."""
    correlations = np.repeat([0.5, of_y], [n, m])[:, None]
    rows = correlations**0.5 * rng.normal(size=(n + m, 1)) + (1 - correlations) ** 0.5 * rng.normal(size=(n + m, 3))
    return rows[:n], rows[n:]


def gap_of_medians(x: jax.Array, y: jax.Array) -> jax.Array:
    return abs(jax.numpy.median(x, 0) - jax.numpy.median(y, 0)).sum()


def small_cnn(**fields: object) -> cj.methods.NeuralC2ST:
    """Return a test with dropout, batch statistics and early stopping, for rows of 16 features."""
    import flax.linen as nn

    layers = nn.Conv(8, (2, 2)), nn.BatchNorm(), nn.relu, lambda a: a.reshape(len(a), -1), nn.Dropout(0.1), nn.Dense(1)
    return cj.methods.NeuralC2ST(module=nn.Sequential(layers), row_shape=(4, 4, 1), epochs=10, patience=3, **fields)


def sweep_times(trials: int) -> list[Row]:
    """Time a trial in a sweep of 100 learning rates, and in a study of one rate with equally many trials in all."""

    def study(name: str, rates: Sequence[float]) -> None:
        problem = cj.problems.MeanShift(2, 0.3)
        sweep = {"learning_rate": rates}
        cj.power(problem, name, n=200, sweep=sweep, trials=trials // len(rates), rng=0, progress=False)

    rows: list[Row] = []
    for name in ("c2st_nn", "me"):
        study(name, [0.003])  # This compiles, at a rate that is not timed.
        one_rate = functools.partial(study, name, [0.004])
        many_rates = functools.partial(study, name, np.geomspace(1e-3, 0.03, 100))
        single, swept = in_turns(one_rate, many_rates, rounds=3)
        rows.append(
            {
                "Test": TITLES[name],
                "One setting, ms": 1e3 * single / trials,
                "100 rates, ms": 1e3 * swept / trials,
                "A trial in the sweep, times one in a single setting": f"{swept / single:.2f}",
            }
        )
    return rows


def figure1_command(trials: int, out: Path | str, store: str | None = None, checkout: Path | None = None) -> None:
    """Run `c2st figure1` in a new process, which keeps its programs in `store` if one is given, from any checkout."""
    command = [sys.executable, "-m", "c2st_jax", "figure1", "--trials", str(trials), "--out", str(out)]
    environment = os.environ | ({} if store is None else {"C2ST_CACHE": store})
    subprocess.run(command, env=environment, cwd=checkout, check=True, stdout=subprocess.DEVNULL)
