"""Checks the modern tests against their published power, and measures their level when only the spreads differ."""

import sys

import numpy as np

import c2st_jax as cj
from bench.runner import Row, Run, Script
from c2st_jax.suites import catalogue

script = Script(__file__, __doc__)

# Each has a suite, a published test, our method with its fields, the trials at each setting, and the most rows of x.
REPEATS = (
    ("blob", "MMD-FUSE", "mmd_fuse", {"permutations": 499}, 150, 360),
    ("blob", "MMDAgg", "mmd_agg", {"permutations": 499}, 150, 360),
    ("mmdfuse", "MMD-FUSE", "mmd_fuse", {"permutations": 499}, 20, 500),
    ("mmdfuse", "MMDAgg", "mmd_agg", {"permutations": 499}, 20, 500),
    ("mmdfuse", "MMD-D", "mmd_deep", {}, 10, 500),
    ("mmmd", "MMMD Gaussian", "mmd_mahalanobis", {}, 50, 200),
    ("mmmd", "MMMD Laplace", "mmd_mahalanobis", {"kernel": "laplace"}, 50, 200),
    ("mmmd", "MMMD mixed", "mmd_mahalanobis", {"kernel": "mixed"}, 50, 200),
    ("mmmd", "Friedman-Rafsky", "edge_count", {"statistic": "original"}, 50, 200),
    ("one_feature", "AD", "anderson_darling", {}, 200, 500),
    ("one_feature", "CvM", "cramer_von_mises", {}, 200, 500),
    ("one_feature", "ZA", "zhang", {}, 200, 500),
    ("one_feature", "ZC", "zhang", {"statistic": "zc"}, 200, 500),
    ("one_feature", "Wassp1", "sliced_wasserstein", {"p": 1}, 200, 500),
)


def repeated(suite: str, test: str, name: str, fields: dict[str, object], trials: int, most_rows: int) -> Row:
    cases = catalogue.by_name(suite).cases
    cases = [case for case in cases if test in case.published and not case.is_null and case.n <= most_rows]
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
    settings = ", ".join(f"{field}={value!r}" for field, value in fields.items())
    return {
        "Suite": f"`{suite}`",
        "Published test": test,
        "Ours": f"`{name}`" + (f", `{settings}`" if settings else ""),
        "Settings": len(cases),
        "Trials each": trials,
        "Their power": f"{theirs.mean():.3f}",
        "Our power": f"{ours.mean():.3f}",
        "Gap, in standard errors": f"{(ours.mean() - theirs.mean()) / error:+.1f}",
    }


@script.part("modern-published")
def published(run: Run, times: int = 1) -> None:
    """Run each test that a suite has published figures for, with so many times the usual trials."""
    cells = [(*repeat[:4], times * repeat[4], repeat[5]) for repeat in REPEATS]
    run.table("modern-published", [run.cell(repeated, *cell, key=cell[:2]) for cell in cells])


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
