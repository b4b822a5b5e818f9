"""Time c2st_jax and its peers on the same data in the same run, and check that they agree."""

import argparse
import dataclasses
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import joblib
import numpy as np

import c2st_jax as cj
from bench import peers
from bench.timing import hardware, print_table, timed
from bench.work import WORK, Work, sweep
from c2st_jax.apps.figure1 import paper_points
from c2st_jax.suites.catalogue import figure1_problem

CORES = joblib.cpu_count()


@dataclasses.dataclass
class Contest:
    """The peer takes the first `peer_pairs` of the work's pairs."""

    work: Work
    peer: str
    peer_test: Callable[..., Any]
    peer_pairs: int
    target: float
    agreement: str
    product_flops: float = 0  # in the matrix products of the textbook algorithm, a trial


CONTESTS = [
    Contest(WORK["nn"], "MLPClassifier", peers.c2st_nn, 12, 60, "mean", 100 * 2000 * 280),
    Contest(WORK["wide nn"], "MLPClassifier", peers.c2st_nn, 8, 2, "mean", 100 * 400 * 4 * 2000 * 20),
    Contest(WORK["knn 1"], "KNeighborsClassifier", peers.c2st_knn, 200, 5, "mean"),
    Contest(WORK["knn 2"], "KNeighborsClassifier", peers.c2st_knn, 128, 2, "mean"),
    Contest(WORK["knn 50"], "KNeighborsClassifier", peers.c2st_knn, 96, 2, "mean", 2 * 2000**2 * 50),
    Contest(WORK["me"], "PyTorch", peers.me, 24, 20, "mean"),
    Contest(WORK["scf"], "PyTorch", peers.scf, 24, 20, "mean"),
    Contest(WORK["mmd"], "NumPy", peers.mmd_quadratic, 256, 2, "statistic", 2e6 * 210),
    Contest(WORK["mmd"], "hyppo", peers.hyppo_mmd, 2, 500, "pvalue"),
    Contest(WORK["ks"], "SciPy", peers.ks, 2048, 1.5, "statistic"),
    Contest(WORK["mann_whitney"], "SciPy", peers.mann_whitney, 2048, 1.5, "statistic"),
]


def run_peer(contest: Contest, xs: np.ndarray, ys: np.ndarray, backend: str) -> np.ndarray:
    """(2, pairs) statistics and p-values. SciPy gets blocks of pairs, through `axis=`."""
    step = 64 if contest.peer == "SciPy" else 1
    picks = [slice(i, i + step) if step > 1 else i for i in range(0, len(xs), step)]
    tasks = (joblib.delayed(contest.peer_test)(xs[pick], ys[pick]) for pick in picks)
    results = joblib.Parallel(CORES, backend=backend, max_nbytes=None)(tasks)
    return np.hstack([np.reshape(result, (2, -1)) for result in results])


def agrees(contest: Contest, ours: Any, theirs: np.ndarray) -> tuple[bool, str]:
    """Randomised tests agree when they are within four standard errors on the pairs that both ran."""
    statistic, pvalue = ours.statistic[: theirs.shape[1]], ours.pvalue[: theirs.shape[1]]
    if contest.agreement == "statistic":
        return bool(np.allclose(statistic, theirs[0], rtol=1e-4, atol=1e-6)), "same statistics"
    if contest.agreement == "pvalue":
        error = 4 * np.sqrt((pvalue + theirs[1]) / peers.MMD_PERMUTATIONS)
        return bool((np.abs(pvalue - theirs[1]) <= error).all()), "same p-values"
    gaps = statistic - theirs[0]
    close = abs(gaps.mean()) <= 4 * gaps.std(ddof=1) / len(gaps) ** 0.5
    return bool(close), f"mean statistic {statistic.mean():.3g} / {theirs[0].mean():.3g}"


def compare(contest: Contest, rounds: int, peak: float) -> dict[str, Any]:
    work = contest.work
    xs, ys = samples = work.draw()

    def ours() -> Any:
        return work.run(samples)

    def peer(backend: str) -> np.ndarray:
        return run_peer(contest, xs[: contest.peer_pairs], ys[: contest.peer_pairs], backend)

    cold, result = timed(ours)
    # The peer runs in whichever way is fastest: a process or a thread for each core, or one with its own threads.
    backends = ["loky"] if contest.peer in ("hyppo", "PyTorch") else ["loky", "threading", "sequential"]
    theirs = peer("loky")
    backend = min(backends, key=lambda name: timed(peer, name)[0]) if backends[1:] else "loky"
    times = [(timed(ours)[0], timed(peer, backend)[0]) for _ in range(1 if contest.peer == "hyppo" else rounds)]
    warm, peer_time = map(statistics.median, zip(*times, strict=True))
    agreed, how = agrees(contest, result, theirs)
    return {
        "Work": work.title,
        "Peer": contest.peer,
        "Ours, ms": 1e3 * warm / work.pairs,
        "Peer, ms": 1e3 * peer_time / contest.peer_pairs,
        "Ratio": peer_time / contest.peer_pairs / (warm / work.pairs),
        "Target": float(contest.target),
        "Compile, s": cold - warm if contest.peer != "hyppo" else np.nan,
        "Share of peak": contest.product_flops * work.pairs / warm / peak or np.nan,
        "Check (ours / peer)": how if agreed else f"DISAGREE: {how}",
    }


def peak_flops() -> float:
    matrix, square = jax.numpy.ones((2048, 2048)), jax.jit(lambda a: jax.numpy.matmul(a, a, precision="highest"))
    return 2 * 2048**3 / min(timed(lambda: square(matrix).block_until_ready())[0] for _ in range(10))


def call_overhead() -> list[dict[str, Any]]:
    """A warm `two_sample_test` on 100 and 100 rows, less the jitted method alone."""
    rows, (x, y) = [], np.random.default_rng(0).normal(size=(2, 100, 1))
    for name in ("c2st_nn", "me", "ks"):
        method, arguments = jax.jit(cj.methods.by_name(name)), (jax.random.key(0), np.float32(x), np.float32(y))
        calls = (lambda: cj.two_sample_test(x, y, name, rng=0), lambda: jax.block_until_ready(method(*arguments)))  # noqa: B023
        whole, inner = (1e3 * statistics.median(timed(call)[0] for _ in range(101)) for call in calls)
        rows.append({"Method": name, "Whole call, ms": whole, "Jitted test alone, ms": inner})
    return rows


def auto_call() -> list[dict[str, Any]]:
    x, y = np.random.default_rng(0).normal(size=(2, 500, 10))
    seconds = statistics.median(timed(cj.two_sample_test, x, y, "auto", rng=seed)[0] for seed in range(21))
    return [{"auto, n = 500, d = 10, ms": 1e3 * seconds, "Two 2048 x 2048 products, ms": 4e3 * 2048**3 / peak_flops()}]


def _time_cell(test: str, x: np.ndarray, y: np.ndarray) -> float:
    getattr(peers, test)(x[:50], y[:50])  # imports are not timed, even in a worker that joblib has restarted
    if test in ("ks", "mann_whitney"):  # a loop over trials would use axis=
        return timed(getattr(peers, test), np.tile(x, (20, 1, 1)), np.tile(y, (20, 1, 1)))[0] / 20
    return timed(getattr(peers, test), x, y)[0]


def figure1() -> list[dict[str, Any]]:
    """Ours is the whole command. The peers' time is projected from a trial of each cell before it, and one after."""
    draw = jax.jit(lambda problem, n: problem.sample(jax.random.key(0), n, n), static_argnums=1)
    tasks = [(c.test, *map(np.array, draw(figure1_problem(c), c.n))) for _, c in paper_points().iterrows()]

    def projected() -> float:
        return 100 * sum(joblib.Parallel(CORES)(joblib.delayed(_time_cell)(*task) for task in tasks)) / CORES

    rows, before = [], projected()
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "c2st_jax", "figure1", "--out", folder]
        for cache, target in (("empty", 18.0), ("filled", 40.0)):
            environment = os.environ | {"C2ST_CACHE": folder}
            seconds, _ = timed(subprocess.run, command, env=environment, check=True, capture_output=True)
            after = projected()
            theirs, before = (before + after) / 2, after
            ratio = {"Ratio": theirs / seconds, "Target": target}
            rows.append({"Store": cache, "Ours, s": seconds, "Peers (projected), s": theirs} | ratio)
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="method names, 'overhead', 'sweep' or 'figure1' (default: all)")
    parser.add_argument("--rounds", type=int, default=3, help="alternating rounds, of which the median is shown")
    arguments = parser.parse_args()
    # The command under test is a second process, and must find room on the same GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ["C2ST_CACHE"] = "off"  # the first call must compile
    peak = peak_flops()
    print(f"{hardware()}\nA 2048 x 2048 float32 product runs at {peak / 1e9:.0f} GFLOP/s.\n", flush=True)
    chosen = [each for each in CONTESTS if not arguments.only or each.work.method in arguments.only]
    rows = [compare(each, arguments.rounds, peak) for each in chosen]
    if rows:
        print_table(rows)
    for name, measure in (("overhead", call_overhead), ("auto", auto_call), ("sweep", sweep), ("figure1", figure1)):
        if not arguments.only or name in arguments.only:
            print_table(measure())
    return int(any("DISAGREE" in row["Check (ours / peer)"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
