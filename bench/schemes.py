"""Power on pairs, strata, several samples and posteriors, beside SciPy's paired t test and hyppo's k-sample test."""

import argparse
import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from hyppo.ksample import KSample
from scipy import stats

import c2st_jax as cj
from bench.timing import hardware, print_table
from c2st_jax.problems import NumpySampler, PairedShift, SeveralSamples, StratifiedShift

METHODS = ["auto", "hotelling", "energy", "mmd_quadratic", "c2st_score", "c2st_nn"]
Line = dict[str, object]


def powers(problem: object, n: int, trials: int, seed: int, methods: Sequence[str] = METHODS) -> Line:
    table = cj.power(problem, methods, n=n, trials=trials, rng=seed, progress=False).table
    return dict(zip(table.method, table.power, strict=True))


def peer_power(
    pvalue: Callable[[np.ndarray, np.ndarray], float], problem: object, n: int, trials: int, seed: int
) -> float:
    """On the draws that our tests get."""
    return float(
        cj.power(
            problem, cj.methods.NumpyMethod(pvalue), n=n, trials=trials, rng=seed, progress=False
        ).table.power.item()
    )


def paired_t_test(x: np.ndarray, y: np.ndarray) -> float:
    return float(stats.ttest_rel(x, y).pvalue)


def pairs(trials: int, seed: int) -> list[Line]:
    lines: list[Line] = []
    for n, shift, correlation in [(40, 0, 0.9), (20, 0.2, 0.9), (40, 0.2, 0.9), (50, 0.3, 0.5), (200, 0.02, 0.99)]:
        problem = PairedShift(shift=shift, correlation=correlation)
        plain = dataclasses.replace(problem, paired=False)
        line: Line = {"Pairs": n, "Shift": shift, "Correlation": correlation}
        line["Paired t"] = peer_power(paired_t_test, plain, n, trials, seed)
        unpaired = powers(plain, n, trials, seed, ["auto"])["auto"]
        lines.append(line | powers(problem, n, trials, seed) | {"auto, unpaired": unpaired})
    return lines


def strata(trials: int, seed: int) -> list[Line]:
    lines: list[Line] = []
    for shift in (0, 0.3, 0.5, -0.5):
        problem = StratifiedShift(shift=shift)
        plain = powers(dataclasses.replace(problem, stratified=False), 100, trials, seed, ["auto"])["auto"]
        lines.append({"Shift": shift} | powers(problem, 100, trials, seed) | {"auto, no strata": plain})
    return lines


def several(trials: int, seed: int) -> list[Line]:
    """hyppo gets draws of its own, and its default p-value, a chi-square approximation."""
    changes: list[dict[str, float]] = [{"shift": shift} for shift in (0, 0.2, 0.3, 0.4, 0.5)]
    rng, lines = np.random.default_rng(seed), []
    for change in [*changes, {"ratio": 2.0}, {"correlation": 0.5}]:
        problem = dataclasses.replace(SeveralSamples(shift=0), **change)
        covariance = problem.correlation * problem.ratio**0.5
        odd = rng.multivariate_normal([problem.shift, 0], [[problem.ratio, covariance], [covariance, 1]], (trials, 100))
        pvalues = [KSample("Dcorr").test(first, *rng.normal(size=(2, 100, 2))).pvalue for first in odd]
        line: Line = {"Change": ", ".join(f"{name} {value:g}" for name, value in change.items())}
        lines.append(line | {"hyppo": np.mean(np.less_equal(pvalues, 0.05))} | powers(problem, 100, trials, seed))
    return lines


def posterior_pairs(
    rng: np.random.Generator, n: int, m: int, shift: float = 0, width: float = 1, learned: float = 1
) -> tuple[np.ndarray, np.ndarray]:
    """The model of docs/posteriors.md. With `learned=0` the draws come from the prior."""
    theta, noise, draws = rng.normal(size=(3, n, 2))
    x, deviation = theta + 0.5 * noise, np.sqrt(1 - 0.8 * learned)
    return np.c_[theta, x], np.c_[0.8 * learned * x + deviation * (shift + width * draws), x]


def posteriors(trials: int, seed: int) -> list[Line]:
    faults: Mapping[str, dict[str, float]] = {
        "Exact": {},
        "Shifted by 0.25 of its deviation": {"shift": 0.25},
        "0.8 times as wide": {"width": 0.8},
        "0.5 times as wide": {"width": 0.5},
        "The prior": {"learned": 0},
    }
    lines: list[Line] = []
    for name, fault in faults.items():
        count = trials if fault else 5 * trials  # a level must be known more closely than a power
        found = powers(NumpySampler(posterior_pairs, fault, paired=True), 500, count, seed, METHODS[:5])
        lines.append({"Posterior": name, "Trials": f"{count:,}"} | found)
    return lines


if __name__ == "__main__":
    tables = {each.__name__: each for each in (pairs, strata, several, posteriors)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=f"some of {', '.join(tables)} (default: all)")
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=7)
    arguments = parser.parse_args()
    print(hardware(), end="\n\n")
    for name in arguments.only or tables:
        print_table(tables[name](arguments.trials, arguments.seed))
