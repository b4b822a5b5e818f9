"""Times c2st_jax and its peers on the same data in the same run, and checks that they agree."""

import os
import sys
import tempfile

import jax
import joblib
import numpy as np

from bench.runner import Row, Run, Script, significant
from bench.support import peers as peer_tests
from bench.support.contests import CORES, Contest, compare, peak_flops
from bench.support.timing import seconds_of
from bench.support.work import WORK, figure1_command, sweep_times
from c2st_jax.apps.figure1 import paper_points
from c2st_jax.suites.catalogue import figure1_problem

script = Script(__file__, __doc__)

CONTESTS = [
    Contest(WORK["nn"], "MLPClassifier", peer_tests.c2st_nn, 12, 60, "mean", 100 * 2000 * 280),
    Contest(WORK["wide nn"], "MLPClassifier", peer_tests.c2st_nn, 8, 2, "mean", 100 * 400 * 4 * 2000 * 20),
    Contest(WORK["knn 1"], "KNeighborsClassifier", peer_tests.c2st_knn, 200, 5, "mean"),
    Contest(WORK["knn 2"], "KNeighborsClassifier", peer_tests.c2st_knn, 128, 2, "mean"),
    Contest(WORK["knn 50"], "KNeighborsClassifier", peer_tests.c2st_knn, 96, 2, "mean", 2 * 2000**2 * 50),
    Contest(WORK["me"], "PyTorch", peer_tests.me, 24, 20, "mean"),
    Contest(WORK["scf"], "PyTorch", peer_tests.scf, 24, 20, "mean"),
    Contest(WORK["mmd"], "NumPy", peer_tests.mmd_quadratic, 256, 2, "statistic", 2e6 * 210),
    Contest(WORK["mmd"], "hyppo", peer_tests.hyppo_mmd, 2, 500, "pvalue"),
    Contest(WORK["ks"], "SciPy", peer_tests.ks, 2048, 1.5, "statistic"),
    Contest(WORK["mann_whitney"], "SciPy", peer_tests.mann_whitney, 2048, 1.5, "statistic"),
]
METHODS = tuple(dict.fromkeys(contest.work.method for contest in CONTESTS))


@script.part("peers", peers=("scikit-learn", "torch", "hyppo"))
def peers(run: Run, methods: tuple[str, ...] = METHODS, rounds: int = 3) -> None:
    """Time batches of tests against scikit-learn, PyTorch, NumPy, hyppo and SciPy."""
    os.environ["C2ST_CACHE"] = "off"  # The first call must compile.
    peak = peak_flops()
    run.table("peak", [{"A 2048 x 2048 float32 product, GFLOP/s": peak / 1e9}])
    rows = [compare(run, contest, rounds, peak) for contest in CONTESTS if contest.work.method in methods]
    run.table("peers", rows, unpublished=("Target", "Share of peak"))


@script.part("sweep")
def sweep(run: Run, trials: int = 3200) -> None:
    """Time a sweep of 100 learning rates against a single setting."""
    run.table("sweep", sweep_times(trials), unpublished=("One setting, ms", "100 rates, ms"))


@script.part("figure1-time", peers=("scikit-learn", "torch", "astropy"))
def figure1(run: Run, trials: int = 100) -> None:
    """Time the whole command `c2st figure1` against the peers.

    The peers' time is projected from one trial of each cell before the command, and one after it.
    """
    draw = jax.jit(lambda problem, n: problem.sample(jax.random.key(0), n, n), static_argnums=1)
    cells = []
    for _, point in paper_points().iterrows():
        x, y = draw(figure1_problem(point), point.n)
        cells.append((point.test, np.array(x), np.array(y)))

    def projected() -> float:
        return trials * sum(joblib.Parallel(CORES)(joblib.delayed(peer_seconds)(*cell) for cell in cells)) / CORES

    rows: list[Row] = []
    before = projected()
    with tempfile.TemporaryDirectory() as folder:
        for store, target in (("Empty store", 18), ("Filled store", 40)):
            ours = seconds_of(figure1_command, trials, folder, store=folder)
            after = projected()
            theirs = (before + after) / 2
            before = after
            rows.append(
                {
                    "All of Figure 1, whole process": store,
                    "Ours, s": significant(ours, 2),
                    "Peers, projected from one timed trial of each cell": theirs,
                    "Ratio": significant(theirs / ours, 2),
                    "Target": target,
                }
            )
    run.table("figure1-time", rows, unpublished=("Target",))


def peer_seconds(name: str, x: np.ndarray, y: np.ndarray) -> float:
    """Return the seconds that the peer of a test takes for one trial."""
    test = getattr(peer_tests, name)
    test(x[:50], y[:50])  # Imports are not timed, even in a worker that joblib has restarted.
    if name in ("ks", "mann_whitney"):  # A loop over trials would use SciPy's `axis=`.
        return seconds_of(test, np.tile(x, (20, 1, 1)), np.tile(y, (20, 1, 1))) / 20
    return seconds_of(test, x, y)


if __name__ == "__main__":
    # `c2st figure1` is a second process, and must find room on the same GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    sys.exit(script.main())
