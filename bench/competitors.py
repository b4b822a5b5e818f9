"""What the engine adds to a test in plain Python, against a joblib loop; and two tests against pted."""

import statistics
from collections.abc import Callable

import joblib
import numpy as np
import pted
from scipy import stats

import c2st_jax as cj
from bench.timing import hardware, print_table, timed

ROWS, TRIALS, ROUNDS = 500, 1000, 5


def holds_the_gil(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    count = sum(a < b for a in x[:150].tolist() for b in y.tolist())
    return count, 1.0


def permutes(x: np.ndarray, y: np.ndarray, rng: np.random.Generator | None = None) -> object:
    return stats.ttest_ind(x, y, method=stats.PermutationMethod(n_resamples=199, rng=rng))


def in_turns(*runs: Callable[[], object]) -> list[list[float]]:
    """The seconds of each: at first, and then the median of some rounds."""
    first = [timed(run)[0] for run in runs]
    rounds = [[timed(run)[0] for run in runs] for _ in range(ROUNDS)]
    return [first, [statistics.median(column) for column in zip(*rounds, strict=True)]]


def overhead(function: Callable[..., object]) -> dict[str, object]:
    def trial(seed: int) -> object:
        rng = np.random.default_rng(seed)
        return function(rng.normal(size=ROWS), rng.normal(0.1, size=ROWS))

    method, problem = cj.methods.NumpyMethod(function), cj.problems.MeanShift(shift=0.1)
    first, (ours, loop) = in_turns(
        lambda: cj.power(problem, method, n=ROWS, trials=TRIALS, rng=0, progress=False),
        lambda: joblib.Parallel(-1)(joblib.delayed(trial)(seed) for seed in range(TRIALS)),
    )
    alone = statistics.median(timed(trial, seed)[0] for seed in range(51))
    times = {"ms a call": 1e3 * alone, "power, s": ours, "joblib, s": loop, "Ratio": ours / loop}
    return {"Function": function.__name__} | times | {"First runs, s": f"{first[0]:.1f} / {first[1]:.1f}"}


def energy() -> dict[str, object]:
    pairs = np.random.default_rng(0).normal(size=(20, 2, ROWS, 10))
    pairs[:, 1, :, 0] += 0.2
    runs = (
        lambda: [cj.two_sample_test(x, y, "energy", rng=0).pvalue for x, y in pairs],
        lambda: [pted.pted(x, y, permutations=999, two_tailed=False) for x, y in pairs],
    )
    (ours, theirs), (p, q) = in_turns(*runs)[1], (np.array(run()) for run in runs)
    if (np.abs(p - q) > 4 * np.sqrt((p + q) / 999)).any():
        raise SystemExit(f"The p-values disagree: {p} and {q}.")
    return {"energy, ms": 1e3 * ours / len(pairs), "pted, ms": 1e3 * theirs / len(pairs), "Ratio": theirs / ours}


def auto() -> dict[str, object]:
    xs, ys = np.random.default_rng(0).normal(size=(2, 32, ROWS, 10))
    ours, theirs = in_turns(
        lambda: cj.batch_test(xs, ys, rng=0),
        lambda: [pted.pted(x, y, permutations=999, two_tailed=False) for x, y in zip(xs, ys, strict=True)],
    )[1]
    return {"auto in a batch, ms": 1e3 * ours / len(xs), "pted, ms": 1e3 * theirs / len(xs), "Ratio": theirs / ours}


if __name__ == "__main__":
    print(hardware(), end="\n\n")
    print_table([overhead(holds_the_gil), overhead(permutes)])
    print_table([energy()])
    print_table([auto()])
