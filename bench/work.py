"""The rows of the speed table, which several benchmarks time."""

import statistics
from typing import Any, NamedTuple

import numpy as np

import c2st_jax as cj
from bench.peers import MMD_BANDWIDTH, MMD_PERMUTATIONS
from bench.timing import timed

UNIVARIATE = ("ks", "kuiper", "mann_whitney")
MMD = {"bandwidth": MMD_BANDWIDTH, "permutations": MMD_PERMUTATIONS}
NN = {"batch_size": 64}


class Work(NamedTuple):
    """Pairs of Gaussians, `shift` apart in the first feature."""

    method: str
    n: int
    d: int
    shift: float
    pairs: int
    fields: dict[str, Any] | None = None

    @property
    def title(self) -> str:
        return f"{self.method}, n = {self.n}, d = {self.d}"

    def draw(self) -> np.ndarray:
        """(2, pairs, n, d)."""
        samples = np.random.default_rng(0).standard_normal((2, self.pairs, self.n, self.d), np.float32)
        samples[1, ..., 0] += self.shift
        return samples

    def run(self, samples: np.ndarray) -> cj.BatchResult:
        return cj.batch_test(*samples, self.method, rng=0, **(self.fields or {}))


WORK = {
    "nn": Work("c2st_nn", 2000, 2, 0.4, 512, NN),
    "wide nn": Work("c2st_nn", 400, 2000, 5, 16, NN),
    "knn 1": Work("c2st_knn", 2000, 1, 0.2, 1024),
    "knn 2": Work("c2st_knn", 2000, 2, 0.2, 256),
    "knn 50": Work("c2st_knn", 2000, 50, 0.4, 192),
    "me": Work("me", 2000, 2, 0.25, 384),
    "scf": Work("scf", 2000, 2, 0.25, 256),
    "mmd": Work("mmd_quadratic", 500, 10, 0.25, 512, MMD),
    "ks": Work("ks", 2000, 1, 0.07, 2048),
    "mann_whitney": Work("mann_whitney", 2000, 1, 0.07, 2048),
    "auto": Work("auto", 500, 10, 0.25, 64),
}


def sweep(trials: int = 3200) -> list[dict[str, Any]]:
    """100 learning rates against one rate, with equally many trials in all. A run at another rate compiles."""
    rows = []
    for name in ("c2st_nn", "me"):

        def study(rates: Any, name: str = name) -> None:
            options = {"trials": trials // len(rates), "rng": 0, "progress": False}
            cj.power(cj.problems.MeanShift(2, 0.3), name, n=200, sweep={"learning_rate": rates}, **options)

        study([0.003])
        times = [[timed(study, rates)[0] for rates in ([0.004], np.geomspace(1e-3, 0.03, 100))] for _ in range(3)]
        single, swept = (1e3 * statistics.median(column) / trials for column in zip(*times, strict=True))
        rows.append({"Method": name, "One setting, ms": single, "100 rates, ms": swept, "Ratio": swept / single})
    return rows
