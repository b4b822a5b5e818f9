"""Times a batch of our tests against a peer on all cores, and checks that the two agree."""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import joblib
import numpy as np

import c2st_jax as cj
from bench.runner import Row, Run, significant
from bench.support import peers as peer_tests
from bench.support.timing import in_turns, seconds_of, timed
from bench.support.work import Work

CORES = joblib.cpu_count()
SCIPY_BLOCK = 64


class Contest(NamedTuple):
    """A row of the speed table. The peer takes the first `peer_pairs` of the work's pairs.

    `target` is the ratio that we aim for. `flops` counts the matrix products of one test by the textbook algorithm.
    Statistics agree when their relative gap is below `tolerance`.
    """

    work: Work
    peer: str
    peer_test: Callable[[np.ndarray, np.ndarray], peer_tests.Answer]
    peer_pairs: int
    target: float
    agreement: Literal["mean", "statistic", "pvalue"]
    flops: float = np.nan
    tolerance: float = 1e-4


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
        same = np.allclose(our_statistics, statistics, rtol=contest.tolerance, atol=contest.tolerance / 100)
        return bool(same), "The same statistics"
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
