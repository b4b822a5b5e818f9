"""Checks the modern tests' power against published figures, and their level when only the spreads differ."""

import functools
import json
import sys
from collections.abc import Sequence

import numpy as np

import c2st_jax as cj
from bench.runner import Row, Run, Script
from bench.support.work import correlated_pair
from c2st_jax.suites import catalogue

script = Script(__file__, __doc__)

# Each has a suite, a published test, our method with its fields, the trials at each setting, and the most rows of x.
REPEATS = (
    ("blob", "MMD-FUSE", "mmd_fuse", {"permutations": 499}, 150, 360),
    ("blob", "MMDAgg", "mmd_agg", {"permutations": 499}, 150, 360),
    ("mmdfuse", "MMD-FUSE", "mmd_fuse", {"permutations": 499}, 20, 500),
    ("mmdfuse", "MMDAgg", "mmd_agg", {"permutations": 499}, 20, 500),
    ("mmdfuse", "MMD-D", "mmd_deep", {}, 10, 500),
    ("mnist", "MMD-FUSE", "mmd_fuse", {"permutations": 499}, 100, 200),
    ("mnist", "MMDAgg", "mmd_agg", {"permutations": 499}, 100, 200),
    ("kdca, revised", "MMD-FUSE", "mmd_fuse", {"permutations": 499}, 200, 100),
    ("kdca, revised", "MMD-FUSE", "mmd_fuse", {"permutations": 499, "lambda_multiplier": 0.01}, 200, 100),
    ("kdca, revised", "MMDAgg", "mmd_agg", {"permutations": 499}, 200, 100),
    ("kdca, revised", "Cross-MMD", "mmd_cross", {}, 1000, 100),
    ("correlations", "Nyström", "mmd_nystrom", {"landmarks": 70}, 400, 2500),
    ("mmmd", "MMMD Gaussian", "mmd_mahalanobis", {}, 50, 200),
    ("mmmd", "MMMD Gaussian", "mmd_mahalanobis", {"null": "bootstrap"}, 50, 200),
    ("mmmd", "MMMD Laplace", "mmd_mahalanobis", {"kernel": "laplace"}, 50, 200),
    ("mmmd", "MMMD mixed", "mmd_mahalanobis", {"kernel": "mixed"}, 50, 200),
    ("mmmd", "MMMD mixed", "mmd_mahalanobis", {"kernel": "mixed", "null": "bootstrap"}, 50, 200),
    ("mmmd", "Friedman-Rafsky", "edge_count", {"statistic": "original"}, 50, 200),
    ("one_feature", "AD", "anderson_darling", {}, 200, 500),
    ("one_feature", "CvM", "cramer_von_mises", {}, 200, 500),
    ("one_feature", "ZA", "zhang", {}, 200, 500),
    ("one_feature", "ZC", "zhang", {"statistic": "zc"}, 200, 500),
    ("one_feature", "Wassp1", "sliced_wasserstein", {"p": 1}, 200, 500),
)


# These are from results/balanced at commit 9f8ab2d of github.com/yuhaoli-academic/TwoSample_KDCA, over 1,000 trials.
KDCA_TESTS = "MMDAgg", "MMD-FUSE", "Cross-MMD"
KDCA_REVISED = {
    "location-scale, mu=0.1, sd=1.3": (0.547, 0.377, 0.107),
    "location-scale, mu=-0.05, sd=0.6": (0.917, 0.774, 0.081),
    "tails, df=3": (0.888, 0.652, 0.227),
    "tails, df=5": (0.266, 0.126, 0.062),
    "mixed, mu=-0.05, b=0.85": (0.496, 0.341, 0.165),
    "mixed, mu=0.05, b=1.05": (0.735, 0.454, 0.182),
    "scale, sd=0.8": (0.167, 0.126, 0.060),
}
# These are from the result files of github.com/mletizia/nystrom-mmd. Their digits suggest 400 trials.
NYSTROM_BY_CORRELATION = {0.57: 0.168, 0.6: 0.413, 0.63: 0.885, 0.66: 0.998}


def cases_of(suite: str) -> Sequence[catalogue.Case]:
    """Return the cases of a suite, or of one of the two tables that are kept above."""
    if suite == "kdca, revised":
        cases = {case.name: case for case in catalogue.by_name("kdca").cases if case.d == case.m == 100}
        return [
            cases[name]._replace(published={test: (rate, 1000) for test, rate in zip(KDCA_TESTS, rates, strict=True)})
            for name, rates in KDCA_REVISED.items()
        ]
    if suite == "correlations":
        samplers = {rate: functools.partial(correlated_pair, of_y) for of_y, rate in NYSTROM_BY_CORRELATION.items()}
        return [
            catalogue.Case(suite, cj.problems.NumpySampler(sampler), 2500, 2500, published={"Nyström": (rate, 400)})
            for rate, sampler in samplers.items()
        ]
    return catalogue.by_name(suite).cases


def repeated(suite: str, test: str, name: str, fields: dict[str, object], trials: int, most_rows: int) -> Row:
    cases = [case for case in cases_of(suite) if test in case.published and not case.is_null and case.n <= most_rows]
    method = cj.methods.by_name(name, **fields)
    ours = np.array(
        [
            cj.power(case.problem, method, n=case.n, m=case.m, trials=trials, rng=seed, progress=False).table.power[0]
            for seed, case in enumerate(cases)
        ]
    )
    theirs, their_trials = np.array([case.published[test] for case in cases]).T
    rates = (ours + theirs) / 2
    error = np.sqrt((rates * (1 - rates) * (1 / trials + 1 / their_trials)).sum()) / len(cases)
    settings = ", ".join(f"{field}={json.dumps(value)}" for field, value in fields.items())
    return {
        "Suite": f"`{suite}`" if suite in catalogue.NAMES else suite,
        "Published test": test,
        "Ours": f"`{name}`" + (f", `{settings}`" if settings else ""),
        "Settings": len(cases),
        "Trials each": trials,
        "Their power": f"{theirs.mean():.3f}",
        "Our power": f"{ours.mean():.3f}",
        "Gap, in standard errors": f"{(ours.mean() - theirs.mean()) / error:+.1f}",
    }


@script.part("modern-published", peers=("mlxtend",))
def published(run: Run, times: int = 1) -> None:
    """Run each test that a suite has published figures for, with so many times the usual trials."""
    cells = [(*repeat[:4], times * repeat[4], repeat[5]) for repeat in REPEATS]
    run.table("modern-published", [run.cell(repeated, *cell, key=cell) for cell in cells])


def under_unequal_spreads(name: str, null: str, d: int, trials: int) -> Row:
    sizes, method = {"n": [50, 100, 50], "m": [10, 25, 50]}, cj.methods.by_name(name, null=null, permutations=199)
    table = cj.power(cj.problems.Elliptical(d, ratio=16.0), method, **sizes, trials=trials, rng=7, progress=False).table
    rates = {f"{row.n} and {row.m} rows": f"{row.power:.3f}" for row in table.itertuples()}
    return {"Method": f"`{name}`", "`null`": f'`"{null}"`', "d": d} | rates


@script.part("unequal-spreads")
def spreads(run: Run, trials: int = 4000) -> None:
    """Count the rejections of normal samples with equal means, where y has four times the deviation of x."""
    cells = [("hotelling", "permutation", 1), ("welch", "permutation", 1), ("welch", "auto", 1)]
    cells += [("chen_qin", null, d) for d in (3, 100) for null in ("asymptotic", "permutation", "auto")]
    run.table("unequal-spreads", [run.cell(under_unequal_spreads, *cell, trials, key=cell) for cell in cells])


if __name__ == "__main__":
    sys.exit(script.main())
