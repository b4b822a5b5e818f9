"""Runs every method on every suite, and publishes their power, level and time."""

import functools
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import c2st_jax as cj
from bench.runner import EVIDENCE, Row, Run, Script, significant, write_atomically
from bench.support.timing import in_turns, seconds_of
from bench.support.work import UNIVARIATE
from c2st_jax.studies.summaries import with_levels
from c2st_jax.suites import catalogue

script = Script(__file__, __doc__)

POWER_SUITES = tuple(name for name in catalogue.NAMES if name != "nulls")
# A suite is sampled: it keeps its settings of up to so many rows a side, and at most so many of those.
MOST_ROWS = 1000
MOST_SETTINGS = 24
# These methods get this share of the trials.
COSTLY = {"mmd_fuse": 0.25, "mmd_agg": 0.25, "sliced_wasserstein": 0.25, "mmd_deep": 0.1}
NULL_TRIALS_FACTOR = 5
# Each time is at these rows a side and features.
TIMED = (500, 1), (500, 10), (100, 100)


@script.part("leaderboard-power", "leaderboard-level", peers=("mlxtend",))
def rates(run: Run, reuse: Path | None = None, methods: tuple[str, ...] = cj.methods.NAMES, trials: int = 1200) -> None:
    """Share so many trials among each suite's settings. An earlier leaderboard.csv spares the unrevised methods."""
    earlier = pd.read_csv(reuse) if reuse else None
    counts = pd.concat([counts_of(run, name, trials, earlier) for name in methods])
    folder = EVIDENCE if run.publishing else run.out
    write_atomically(folder / "leaderboard.csv", counts.to_csv(index=False).encode())
    run.table("leaderboard-power", power_rows(counts))
    run.table("leaderboard-level", [level_row(own) for _, own in counts.query("suite == 'nulls'").groupby("method")])


@script.part("leaderboard-time")
def times(run: Run, methods: tuple[str, ...] = cj.methods.NAMES) -> None:
    """Time one test in a warm batch."""
    rows: list[Row] = [
        {"Method": f"`{name}`"} | {f"{n} rows, d = {d}": milliseconds(name, n, d) for n, d in TIMED}
        for name in sorted(methods)
    ]
    run.table("leaderboard-time", rows)


@functools.cache
def sampled(suite: str) -> list[catalogue.Case]:
    cases = catalogue.by_name(suite).cases
    cases = [case for case in cases if case.n <= MOST_ROWS and case.is_null == (suite == "nulls")]
    return [cases[i] for i in np.sort(np.random.default_rng(0).permutation(len(cases))[:MOST_SETTINGS])]


def counts_of(run: Run, name: str, trials: int, earlier: pd.DataFrame | None) -> pd.DataFrame:
    """Return a row for each setting that the method accepts."""
    revision = cj.methods.by_name(name).revision
    if earlier is not None and len(kept := earlier[(earlier.method == name) & (earlier.revision == revision)]):
        return kept
    rows = []
    for suite in catalogue.NAMES:
        total = trials * COSTLY.get(name, 1) * (NULL_TRIALS_FACTOR if suite == "nulls" else 1)
        count = int(np.ceil(total / len(sampled(suite))))
        for number, case in enumerate(sampled(suite)):
            if found := run.cell(rejections, name, suite, number, count, key=(name, suite, number)):
                rows.append({"method": name, "revision": revision, "suite": suite} | case.described | found)
    print(f"Finished {name}.", flush=True)
    return pd.DataFrame(rows)


def rejections(name: str, suite: str, number: int, trials: int) -> Row | None:
    """Return the counts at one setting, or None if the method refuses it. Every method gets the same samples."""
    case, seed = sampled(suite)[number], [catalogue.NAMES.index(suite), number]
    try:
        study = cj.power(case.problem, name, n=case.n, m=case.m, trials=trials, rng=seed, progress=False)
    except ValueError as refusal:
        print(f"{name} skips a setting of {suite}: {refusal}", flush=True)
        return None
    return study.table.loc[0, ["trials", "rejections", "failed"]].astype(int).to_dict()


def power_rows(counts: pd.DataFrame) -> list[Row]:
    """Give a suite's mean power only where a method ran on all of it. A failed trial counts as no rejection."""
    by_suite = counts.assign(power=counts.rejections / counts.trials).groupby(["method", "suite"]).power
    means, settings = by_suite.mean().unstack(), by_suite.size().unstack()
    means = means.where(settings == [len(sampled(suite)) for suite in settings]).reindex(columns=POWER_SUITES)
    means["Mean"] = means.mean(axis=1, skipna=False)
    means = means.sort_values(["Mean", "one_feature"], ascending=False)

    def entry(name: str, suite: str) -> str:
        text = f"{means.loc[name, suite]:.2f}".replace("nan", "")
        bold = f"**{text}**" if text == f"{means[suite].max():.2f}" else text
        return bold + "†" * bool(text and suite in catalogue.INFORMED.get(name, ()))

    titles = {suite: f"`{suite}`" for suite in POWER_SUITES} | {"Mean": "Mean"}
    return [
        {"Method": f"`{name}`"} | {title: entry(name, suite) for suite, title in titles.items()} for name in means.index
    ]


def level_row(nulls: pd.DataFrame) -> Row:
    counted = nulls.trials - nulls.failed
    judged = with_levels(nulls.assign(power=nulls.rejections / counted), np.ones(len(nulls), bool), catalogue.ALPHA, [])
    return {
        "Method": f"`{nulls.method.iloc[0]}`",
        "Nulls": len(nulls),
        "Trials each": nulls.trials.iloc[0],
        "Mean rate": f"{nulls.rejections.sum() / counted.sum():.3f}",
        "Highest rate": f"{judged.power.max():.3f}",
        "Too high": "yes" if judged._breaks_level.any() else "no",
    }


def milliseconds(name: str, n: int, d: int) -> str:
    """Enlarge the batch until it takes a quarter of a second. A test of one feature is timed on no more."""
    if name in UNIVARIATE and d > 1:
        return ""
    for pairs in 4 * 4 ** np.arange(6):
        xs, ys = np.random.default_rng(0).standard_normal((2, pairs, n, d), np.float32)
        call = functools.partial(cj.batch_test, xs, ys, name, rng=0)
        call()
        if seconds_of(call) > 0.25:
            break
    return significant(1e3 * in_turns(call, rounds=3)[0] / pairs, 2)


if __name__ == "__main__":
    sys.exit(script.main())
