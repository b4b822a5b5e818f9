"""Measures the power of `auto` against published tests, against rivals for tables, and against our other tests."""

import functools
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import c2st_jax as cj
from bench.runner import Row, Run, Script
from bench.support.contests import Contest, run_peer
from bench.support.differences import Difference, dense_differences, differences
from bench.support.frames import CHANGES, customers
from bench.support.modern_peers import zid
from bench.support.peers import lightgbm_answers
from bench.support.timing import in_turns
from bench.support.work import Work

script = Script(__file__, __doc__)

AUTO = cj.methods.Fused(permutations=199)
SUITES = "mmdfuse", "one_feature", "blob", "mnist", "mmmd", "kdca"
# These have so many settings that they get half of the trials.
LARGE_SUITES = "mmmd", "kdca"
# The best of several noisy powers overshoots, so the search for a power of 0.65 aims higher.
SOUGHT_POWER = 0.7
SEARCH_STEPS = 6
SEARCH_TRIALS = 24
FINALISTS = 4
MORE_ROWS = 1.5
RIVALS = ("c2st_score", "c2st_knn", "mmd_quadratic", "mmd_median", "me", "scf", "hotelling")
RIVALS += ("edge_count", "neighbours", "chen_qin")
# These take seconds a trial on more rows than this.
COSTLY_RIVALS = ("mmd_fuse", "mmd_mahalanobis")
MOST_ROWS_FOR_COSTLY = 1500
ONE_FEATURE_RIVALS = ("ks", "kuiper", "mann_whitney", "anderson_darling", "zhang")


@script.part("auto-suites", peers=("mlxtend",))
def suites(run: Run, names: tuple[str, ...] = SUITES, trials: int = 200, seed: int = 1) -> None:
    """Run `auto` on the published suites. Each suite's rates are saved as a CSV file."""
    rows: list[Row] = []
    for name in names:
        count = trials // 2 if name in LARGE_SUITES else trials
        checkpoint = run.folder / name
        result = cj.benchmark({"auto": AUTO}, name, trials=count, rng=seed, check_level=False, checkpoint=checkpoint)
        result.table.to_csv(run.out / f"auto-{name}.csv", index=False)
        print(result, end="\n\n", flush=True)
        board = result.summary().set_index("method")
        ours = board.loc["auto"]
        published = board.drop("auto").mean_power  # The board has the best of those that ran on every setting first.
        interval = f"{ours.ci_low:.3f} to {ours.ci_high:.3f}"
        rows.append(
            {
                "Suite": f"`{name}`",
                "Settings": ours.settings,
                "Mean power of `auto` (95% interval)": f"{ours.mean_power:.3f} ({interval})",
                "Best published test": f"{published.index[0]}, {published.iloc[0]:.3f}" if len(published) else "",
            }
        )
    run.table("auto-suites", rows)


@script.part("auto-frames", peers=("lightgbm",))
def frames(run: Run, trials: int = 100, seed: int = 1) -> None:
    """Set `auto` against LightGBM and against tests of each column, on changes to a mixed frame."""
    rows = [
        {"Change": title} | run.cell(frame_powers, change, trials, seed, key=change)
        for change, title in CHANGES.items()
    ]
    run.table("auto-frames", rows)


@script.part("auto-others")
def others(run: Run, data: Path, trials: int = 400, seed: int = 1) -> None:
    """Set `auto` against our other tests, on differences that the best of those finds about 65% of the time."""
    rows = [run.cell(against_rivals, case, trials, seed, key=index) for index, case in enumerate(differences(data))]
    run.table("auto-others", sorted(rows, key=lambda row: row["Gap"]))


@script.part("auto-dense")
def dense(run: Run, trials: int = 400, seed: int = 1) -> None:
    """Do the same on small changes of every feature's mean or scale."""
    rows = [run.cell(against_rivals, case, trials, seed, key=index) for index, case in enumerate(dense_differences())]
    run.table("auto-dense", rows)


@script.part("auto-time", peers=("zidstats",))
def time(run: Run, rounds: int = 3) -> None:
    """Time a warm batch against ZID, which also fuses tests of location and scale, at its own 499 permutations."""
    work = Work("auto", 50, 200, 0.05, 256, {"permutations": 499})
    samples, contest = work.draw(), Contest(work, "`zidstats`", zid, work.pairs, 0.5, "pvalue")
    calls = [functools.partial(work.run, samples)]
    calls += [functools.partial(run_peer, contest, *samples, way) for way in ("loky", "threading", "sequential")]
    in_turns(*calls, rounds=1)
    ours, *theirs = 1e3 * np.array(in_turns(*calls, rounds=rounds)) / work.pairs
    run.table("auto-time", [{"`auto`, ms": ours, "`zidstats`, ms": min(theirs), "Ratio": f"{ours / min(theirs):.1f}"}])


def frame_powers(change: str, trials: int, seed: int) -> Row:
    rng = np.random.default_rng(seed)
    pvalues = []
    for _ in range(trials):
        x = customers(rng, 500)
        y = customers(rng, 500, change)
        ours = cj.two_sample_test(x, y, AUTO, rng=rng).pvalue
        pvalues.append({"`auto`": ours, "LightGBM": lightgbm_pvalue(x, y), "Each column": bonferroni_pvalue(x, y)})
    return (pd.DataFrame(pvalues) <= 0.05).mean().to_dict()


def lightgbm_pvalue(x: pd.DataFrame, y: pd.DataFrame) -> float:
    """Test whether LightGBM calls y's held-out rows y more often than it calls x's so."""
    counts = [[answers.sum(), (~answers).sum()] for answers in lightgbm_answers(x, y)]
    return stats.fisher_exact(counts, alternative="less").pvalue


def bonferroni_pvalue(x: pd.DataFrame, y: pd.DataFrame) -> float:
    """Test numbers by KS, and levels and missingness by chi-square, with Bonferroni's correction."""
    pvalues = []
    for name in x:
        a, b = x[name], y[name]
        if a.dtype.kind in "if":
            pvalues.append(stats.ks_2samp(a.dropna(), b.dropna(), method="asymp").pvalue)
            a, b = a.isna(), b.isna()
        counts = a.value_counts().to_frame("x").join(b.value_counts().rename("y"), how="outer").fillna(0)
        if len(counts) > 1:
            pvalues.append(stats.chi2_contingency(counts).pvalue)
    return len(pvalues) * min(pvalues)


def against_rivals(case: Difference, trials: int, seed: int) -> Row:
    size, finalists = calibrated(case, seed)
    found = powers(case, size, finalists | {"auto": AUTO}, trials, [seed, 0])
    auto, rival_powers = found["auto"], found.drop("auto")
    row: Row = {
        "Difference": case.name,
        "n": f"{case.n}, {case.m}" if case.m else case.n,
        "d": case.d,
        "auto": auto,
        "Best other": rival_powers.max(),
        "Which": rival_powers.idxmax(),
        "Gap": round(auto - rival_powers.max(), 3),
    }
    if auto >= rival_powers.max():
        return row
    # The probit of the power is taken to be linear in the log of the rows. Real data have no more rows to give.
    factor = 1 / MORE_ROWS if case.is_real else MORE_ROWS
    resized = case._replace(n=round(factor * case.n), m=case.m and round(factor * case.m))
    at_other_size = powers(resized, size, {"auto": AUTO}, trials, [seed, 2])["auto"]
    ours, theirs, further = stats.norm.ppf([auto, rival_powers.max(), at_other_size])
    return row | {"Ratio of rows": f"{factor ** ((theirs - ours) / (further - ours)):.2f}"}


def rivals(case: Difference) -> dict[str, object]:
    is_small = case.n + (case.m or case.n) <= MOST_ROWS_FOR_COSTLY
    names = case.rivals or ONE_FEATURE_RIVALS * (case.d == 1) + RIVALS + COSTLY_RIVALS * is_small
    names = [name for name in names if name != "hotelling" or case.d < case.n]
    median = cj.methods.QuadraticMMD(bandwidth="median", permutations=AUTO.permutations)
    return {
        name: median if name == "mmd_median" else cj.methods.by_name(name, permutations=AUTO.permutations)
        for name in names
    }


def calibrated(case: Difference, seed: int) -> tuple[float, dict[str, object]]:
    """Return the size at which the best rival has the power sought, and the best rivals there. `auto` has no part.

    This is a bisection of the size's logarithm. An end moves only four fifths of the way, which forgives a wrong turn.
    """
    low, high = case.sizes
    methods = rivals(case)
    for step in range(SEARCH_STEPS):
        size = (low * high) ** 0.5
        rates = powers(case, size, methods, SEARCH_TRIALS * (1 + step // 3), [seed, 1, step])
        if rates.max() > SOUGHT_POWER:
            high = size**0.8 * high**0.2
        else:
            low = size**0.8 * low**0.2
        # Rivals that are far behind leave the search.
        methods = {name: methods[name] for name in rates.index[rates >= rates.max() - (0.3 if step else 0.45)]}
    return (low * high) ** 0.5, {name: methods[name] for name in rates[list(methods)].nlargest(FINALISTS).index}


def powers(case: Difference, size: float, methods: dict[str, object], trials: int, seed: list[int]) -> pd.Series:
    problem = case.problem(size)
    study = cj.power(problem, methods, n=case.n, m=case.m, trials=trials, rng=seed, chunk_size=8, progress=False)
    return study.table.set_index("method").power


if __name__ == "__main__":
    sys.exit(script.main())
