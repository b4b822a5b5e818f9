"""Times c2st_jax and its peers on the same data in the same run, and checks that they agree."""

import functools
import os
import sys
import tempfile
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import joblib
import numpy as np

import c2st_jax as cj
from bench.runner import Row, Run, Script, significant
from bench.support import peers as peer_tests
from bench.support.timing import in_turns, seconds_of, timed
from bench.support.work import WORK, Work, figure1_command, sweep_times
from c2st_jax.apps.figure1 import paper_points
from c2st_jax.suites.catalogue import figure1_problem

script = Script(__file__, __doc__)

CORES = joblib.cpu_count()
SCIPY_BLOCK = 64


class Contest(NamedTuple):
    """A row of the speed table. The peer takes the first `peer_pairs` of the work's pairs.

    `target` is the ratio that we aim for. `flops` counts the matrix products of one test by the textbook algorithm.
    """

    work: Work
    peer: str
    peer_test: Callable[[np.ndarray, np.ndarray], peer_tests.Answer]
    peer_pairs: int
    target: float
    agreement: Literal["mean", "statistic", "pvalue"]
    flops: float = np.nan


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


def compare(run: Run, contest: Contest, rounds: int, peak: float) -> Row:
    """Return a row of the speed table, and check that the two sides agree."""
    work = contest.work
    samples = work.draw()
    ours = functools.partial(work.run, samples)
    peer = functools.partial(run_peer, contest, *samples[:, : contest.peer_pairs])
    cold_seconds, result = timed(ours)
    theirs = peer("loky")

    # The peer runs in whichever way is fastest: a process or a thread for each core, or one with its own threads.
    backend = "loky"
    if contest.peer not in ("hyppo", "PyTorch"):
        backend = min(("loky", "threading", "sequential"), key=lambda name: seconds_of(peer, name))
    warm_seconds, their_seconds = in_turns(ours, lambda: peer(backend), rounds=1 if contest.peer == "hyppo" else rounds)
    our_ms = 1e3 * warm_seconds / work.pairs
    their_ms = 1e3 * their_seconds / contest.peer_pairs

    agreed, agreement = agree(contest, result, *theirs)
    run.check(agreed, f"{work.title} disagrees with {contest.peer}.")
    return {
        "Work": work.title,
        "Peer": contest.peer,
        "Ours, ms": significant(our_ms, 3),
        "Peer's, ms": significant(their_ms, 3),
        "Ratio": significant(their_ms / our_ms, 2),
        "Target": contest.target,
        # The row before hyppo's has already compiled its program.
        "Compile, s": "" if contest.peer == "hyppo" else f"{cold_seconds - warm_seconds:.1f}",
        "Share of peak": contest.flops * work.pairs / warm_seconds / peak,
        "Agreement (ours / peer's)": agreement if agreed else f"DISAGREE: {agreement}",
    }


def run_peer(contest: Contest, xs: np.ndarray, ys: np.ndarray, backend: str) -> np.ndarray:
    """Return the peer's statistics and p-values, as a (2, pairs) array. SciPy gets blocks of pairs, through `axis=`."""
    if contest.peer == "SciPy":
        picks = [slice(start, start + SCIPY_BLOCK) for start in range(0, len(xs), SCIPY_BLOCK)]
    else:
        picks = range(len(xs))
    tasks = (joblib.delayed(contest.peer_test)(xs[pick], ys[pick]) for pick in picks)
    results = joblib.Parallel(CORES, backend=backend, max_nbytes=None)(tasks)
    return np.hstack([np.reshape(result, (2, -1)) for result in results])


def agree(contest: Contest, ours: cj.BatchResult, statistics: np.ndarray, pvalues: np.ndarray) -> tuple[bool, str]:
    """Return whether the two sides agree on the pairs that both ran, and in what.

    Randomised tests agree when they are within four standard errors.
    """
    our_statistics = ours.statistic[: len(statistics)]
    our_pvalues = ours.pvalue[: len(pvalues)]
    if contest.agreement == "statistic":
        return bool(np.allclose(our_statistics, statistics, rtol=1e-4, atol=1e-6)), "The same statistics"
    if contest.agreement == "pvalue":
        error = np.sqrt((our_pvalues + pvalues) / peer_tests.MMD_PERMUTATIONS)
        return bool((np.abs(our_pvalues - pvalues) <= 4 * error).all()), "The same p-values"
    gaps = our_statistics - statistics
    close = abs(gaps.mean()) <= 4 * gaps.std(ddof=1) / len(gaps) ** 0.5
    kind = "accuracy" if contest.work.method.startswith("c2st") else "statistic"
    return bool(close), f"Mean {kind} {significant(our_statistics.mean(), 3)} / {significant(statistics.mean(), 3)}"


def peak_flops() -> float:
    """Return the best rate of ten products of a 2048 x 2048 float32 matrix with itself."""
    matrix = jnp.ones((2048, 2048))
    square = jax.jit(lambda a: jnp.matmul(a, a, precision="highest"))
    return 2 * 2048**3 / min(seconds_of(lambda: square(matrix).block_until_ready()) for _ in range(10))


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
