"""Times the modern tests against their peers, and the Nyström MMD at equal power and on many rows."""

import functools
import sys

import joblib
import numpy as np

import c2st_jax as cj
from bench.runner import Row, Run, Script, significant
from bench.support import modern_peers as peer
from bench.support.contests import CORES, Contest, compare, peak_flops
from bench.support.timing import in_turns, timed
from bench.support.work import UNIVARIATE, Work, correlated_pair

script = Script(__file__, __doc__)

TARGET = 3
# One matrix of the pooled rows meets a thousand labellings in so many operations.
A_PRODUCT = 2 * 1000**3


def work(method: str, pairs: int, **fields: str) -> Work:
    return Work(method, 500, 1 if method in UNIVARIATE else 10, 0.15, pairs, dict(fields))


FORMULA = {"null": "asymptotic"}
CONTESTS = [
    Contest(work("mmd_fuse", 16), "`kerneltests`", peer.mmd_fuse, 4, TARGET, "pvalue", 40 * A_PRODUCT),
    Contest(work("mmd_agg", 16), "`kerneltests`", peer.mmd_agg, 8, TARGET, "mean", 40 * A_PRODUCT),
    Contest(work("mmd_mahalanobis", 64), "NumPy", peer.mmd_mahalanobis, 24, TARGET, "mean", 5 * A_PRODUCT),
    Contest(work("mmd_deep", 4), "PyTorch", peer.mmd_deep, 4, TARGET, "mean"),
    Contest(work("mmd_cross", 1024, **FORMULA), "NumPy", peer.mmd_cross, 512, TARGET, "mean"),
    Contest(work("mmd_nystrom", 1024), "NumPy", peer.mmd_nystrom, 256, TARGET, "mean"),
    Contest(work("edge_count", 128), "`zidstats`", peer.edge_count, 8, TARGET, "statistic", tolerance=0.02),
    Contest(work("neighbours", 128), "A k-d tree", peer.neighbours, 64, TARGET, "statistic", tolerance=1e-3),
    Contest(work("sliced_wasserstein", 8), "POT", peer.sliced_wasserstein, 2, TARGET, "mean"),
    Contest(work("chen_qin", 256), "NumPy", peer.permuted_chen_qin, 32, TARGET, "statistic", tolerance=0.01),
    Contest(work("chen_qin", 1024, **FORMULA), "NumPy", peer.chen_qin, 1024, TARGET, "statistic", tolerance=0.01),
    Contest(work("welch", 1024), "SciPy's permutations", peer.permuted_welch, 32, TARGET, "pvalue"),
    Contest(work("welch", 8192, **FORMULA), "SciPy", peer.welch, 8192, TARGET, "statistic", tolerance=1e-3),
    Contest(work("anderson_darling", 512), "SciPy's permutations", peer.anderson_darling, 8, TARGET, "pvalue"),
    Contest(work("cramer_von_mises", 512), "SciPy's permutations", peer.permuted_cramer_von_mises, 8, TARGET, "pvalue"),
    Contest(work("cramer_von_mises", 512), "SciPy", peer.cramer_von_mises, 512, TARGET, "pvalue"),
    Contest(work("zhang", 512), "NumPy", peer.zhang, 64, TARGET, "pvalue"),
]


@script.part("modern-peers", peers=("kerneltests", "zidstats", "pot", "torch"))
def peers(run: Run, methods: tuple[str, ...] = cj.methods.MODERN, rounds: int = 3) -> None:
    """Time a warm batch of each modern test against its fastest peer."""
    peak, rows = peak_flops(), []
    for contest in (contest for contest in CONTESTS if contest.work.method in methods):
        null = (contest.work.fields or {}).get("null")
        title = f"`{contest.work.method}`" + (f', `null="{null}"`' if null else "")
        rows.append(compare(run, contest, rounds, peak) | {"Work": title})
    run.table("modern-peers", rows, unpublished=("Target", "Compile, s"))


@script.part("nystrom-power", peers=("goodpoints",))
def thinning(run: Run, trials: int = 400, n: int = 4096) -> None:
    """Measure the power and time of the Nyström MMD, and of Compress-Then-Test, on the same samples."""
    rng = np.random.default_rng(0)
    xs, ys = np.float32([correlated_pair(0.59, rng, n, n) for _ in range(trials)]).swapaxes(0, 1)

    def ours(landmarks: int, count: int) -> np.ndarray:
        return cj.batch_test(xs[:count], ys[:count], "mmd_nystrom", landmarks=landmarks, rng=0).pvalue

    def theirs(g: int, count: int) -> np.ndarray:
        tasks = (joblib.delayed(peer.compress_then_test)(x, y, g) for x, y in zip(xs[:count], ys[:count], strict=True))
        return np.array(joblib.Parallel(CORES)(tasks))[:, 1]

    tests = {f"`mmd_nystrom`, {k} landmarks": functools.partial(ours, k) for k in (5, 10, 20, 70)}
    tests |= {f"`goodpoints`, g = {g}": functools.partial(theirs, g) for g in (0, 1, 2, 3)}
    rows: list[Row] = []
    for title, test in tests.items():
        test(64)  # This compiles, or starts the workers.
        seconds, pvalues = timed(test, trials)
        rows.append({"Test": title, "Power": f"{np.mean(pvalues <= 0.05):.3f}", "A trial, ms": 1e3 * seconds / trials})
    run.table("nystrom-power", rows)


@script.part("nystrom-rows")
def growth(run: Run, sizes: tuple[int, ...] = (10_000, 100_000, 1_000_000)) -> None:
    """Time a warm call of the Nyström MMD at so many rows a side, with its checks of the input."""
    samples = [np.random.default_rng(0).standard_normal((2, n, 10), np.float32) for n in sizes]
    calls = [functools.partial(cj.two_sample_test, *pair, "mmd_nystrom", rng=0) for pair in samples]
    in_turns(*calls, rounds=1)
    rows: list[Row] = [
        {"Rows a side": f"{n:,}", "Seconds": seconds, "Microseconds a pooled row": significant(5e5 * seconds / n, 2)}
        for n, seconds in zip(sizes, in_turns(*calls, rounds=3), strict=True)
    ]
    run.table("nystrom-rows", rows)


if __name__ == "__main__":
    sys.exit(script.main())
