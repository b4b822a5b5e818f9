"""Studies of several problems, their times, and the tables that sum them up."""

import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import fewest_rejections, study

import c2st_jax as cj
from c2st_jax.engine import programs
from c2st_jax.engine.host_jobs import HostJob
from c2st_jax.methods import NumpyMethod

PROBLEMS = {"shift_1": cj.problems.OneFeature("normal.shift", 0.6), "tails": cj.problems.SparseTails(d=1)}


def z_test(x, y, keep):
    """Of the first `keep` rows."""
    return stats.norm.sf(abs(x[:keep].mean() - y[:keep].mean()) * (len(x[:keep]) / 2) ** 0.5) * 2


def coin(x, y, rng):
    return rng.random()


METHODS = {"z_test": NumpyMethod(z_test, {"keep": 5}), "coin": NumpyMethod(coin)}
OPTIONS = {"n": [20, 40], "sweep": {"df": [1, 3], "keep": [2, 40]}, "trials": 60, "workers": 1}


@pytest.fixture(scope="module")
def both():
    return study(PROBLEMS, METHODS, **OPTIONS)


def made_of(pvalues, problem_keys=(), **settings):
    pvalues = np.array(pvalues, float)
    fields = {"pvalues": pvalues, "statistics": pvalues, "details": [{}] * len(pvalues), "alpha": 0.05, "seed": 0}
    return cj.Study(settings=pd.DataFrame(settings), _problem_keys=problem_keys, **fields)


def test_each_problem_has_the_trials_that_it_would_alone(both):
    assert both.settings.columns.tolist() == ["method", "problem", "n", "m", "df", "keep"]
    assert both.table.groupby(["method", "problem"], sort=False).size().tolist() == [4, 8, 2, 4]
    alone = study(PROBLEMS["tails"], METHODS, **OPTIONS)
    np.testing.assert_array_equal(both.select(both.table.problem == "tails").pvalues, alone.pvalues)
    listed = study(
        [cj.problems.Elliptical(1), cj.problems.SparseChange(1)],
        METHODS,
        **OPTIONS | {"sweep": {"Elliptical.shift": [1]}},
    )
    assert listed.table.groupby("problem")["Elliptical.shift"].count().to_dict() == {"Elliptical": 4, "SparseChange": 0}


@pytest.mark.parametrize(
    ("problems", "message"),
    [
        ({}, "problem is empty"),
        ([cj.problems.Blobs()] * 2, "same label"),
        ({"flat": cj.problems.Blobs()}, "On the problem 'flat': .*one feature"),
    ],
)
def test_mistakes_name_the_problem(problems, message):
    with pytest.raises(ValueError, match=message):
        study(problems, "ks", n=30)


def test_integers_stay_integers_and_everything_is_saved(both, tmp_path):
    both.save(tmp_path / "study.npz")
    loaded = cj.Study.load(tmp_path / "study.npz")
    pd.testing.assert_frame_equal(loaded.timing, both.timing)
    pd.testing.assert_frame_equal(loaded.summary(), both.summary())
    assert loaded.table.keep.dtype == "Int64"
    assert len(loaded.select(loaded.table.keep == 40).table) == 6
    with pytest.raises(ValueError, match="The best is z_test, keep=40"):
        loaded.best_method()


def test_a_checkpoint_grows_by_problems_and_refuses_a_changed_one(both, tmp_path, monkeypatch):
    first = study({"tails": PROBLEMS["tails"]}, METHODS, checkpoint=tmp_path, **OPTIONS)
    ran, run = [], HostJob._run
    monkeypatch.setattr(HostJob, "_run", lambda job, cells, *rest: ran.extend(cells.trials) or run(job, cells, *rest))
    grown = study(PROBLEMS, METHODS, checkpoint=tmp_path, **OPTIONS)
    assert ran.count(59) == 6
    np.testing.assert_array_equal(grown.pvalues, both.pvalues)
    pd.testing.assert_frame_equal(grown.select(grown.table.problem == "tails").timing, first.timing, check_dtype=False)
    pd.testing.assert_frame_equal(cj.Study.load(tmp_path).timing, grown.timing)
    with pytest.raises(ValueError, match=r"another problem labelled 'shift_1': its value was 0\.6"):
        study(PROBLEMS | {"shift_1": cj.problems.OneFeature(value=1)}, METHODS, checkpoint=tmp_path, **OPTIONS)


def test_two_samplers_of_the_users_keep_their_own_trials(tmp_path):
    low, high, other = (
        cj.problems.NumpySampler(lambda rng, n, m, by=by: (rng.random(n), by + rng.random(m))) for by in (0, 9, 5)
    )
    study({"low": low}, "ks", n=30, trials=20, checkpoint=tmp_path)
    assert study({"low": low, "high": high}, "ks", n=30, trials=20, checkpoint=tmp_path).statistics.min(1)[1] == 1
    with pytest.raises(ValueError, match="another problem labelled 'low'"):
        study({"low": other}, "ks", n=30, trials=20, checkpoint=tmp_path)


def test_running_and_compiling_are_timed_apart(monkeypatch):
    """Each pause moves the clocks by an hour."""
    pauses, load = [], programs.Program._from_store
    for name in ("perf_counter", "thread_time"):
        monkeypatch.setattr(time, name, lambda clock=getattr(time, name): clock() + 3600 * len(pauses))  # noqa: B008
    monkeypatch.setattr(programs, "_live", {})
    monkeypatch.setattr(programs.Program, "_from_store", lambda program: pauses.append(1) or load(program))
    methods = {"ks": "ks", "slow": NumpyMethod(lambda x, y: pauses.append(1) or 1)}
    timing = study(PROBLEMS["shift_1"], methods, n=[20, 30], trials=40, workers=1).timing
    assert (timing.seconds_per_trial // 60).tolist() == [0, 0, 60, 60]
    assert (timing.seconds_per_trial > 0).all()
    assert (timing.compile_seconds // 3600).tolist() == [1, 0, 0, 0]


def test_a_study_stored_without_times_has_none():
    old = cj.Study.load(Path(__file__).parents[1] / "fixtures/format-1/study.npz")
    assert old.timing[["seconds_per_trial", "compile_seconds"]].isna().all(axis=None)
    assert old.summary().mean_power.notna().all()
    with pytest.raises(ValueError, match="no timed trials"):
        old.plot_time()


def test_the_summary_by_hand():
    hit, miss, fail = 0.01, 0.5, np.nan
    pvalues = [[hit, miss, miss, miss], [hit] * 4, [hit, hit, hit, miss], [hit, hit, hit, miss]]
    pvalues += [[hit, fail, fail, fail]] * 2 + [[hit] * 4]
    summary = made_of(pvalues, method=[*"aabbccd"], n=[10, 20] * 3 + [20], m=5).summary()
    assert summary.method.tolist() == ["b", "a", "c", "d"]
    assert summary.mean_power.tolist() == [0.75, 0.625, 0.25, 1]
    assert summary.mean_rank.tolist() == [2, 2, 3.25, 1.5]
    assert summary.worst_gap.tolist() == [0.25, 0.5, 0.75, 0]
    assert summary.failed.tolist() == [0, 0, 6, 0]
    # The two rows of b are the same four trials, which are no more evidence than one row's.
    assert (summary.ci_low[0], summary.ci_high[0]) == pytest.approx(stats.binomtest(3, 4).proportion_ci())


def test_a_summary_of_the_best_rows_keeps_every_size():
    swept = made_of([[0, 1], [1, 1], [1, 0], [0, 0]], method="a", n=[10, 10, 20, 20], m=5, k=[1, 2, 1, 2])
    assert swept.best().summary()[["fields", "mean_power"]].to_numpy().tolist() == [["k=1; k=2", 0.75]]


def test_the_interval_of_a_mean_power_covers(rng):
    rates, covered = np.array([0.2, 0.5, 0.8]), 0
    for _ in range(150):
        pvalues = np.where(rng.random(60) < rates[:, None], 0, 1)
        line = made_of(pvalues, method="a", n=[1, 2, 3], m=1).summary().iloc[0]
        covered += line.ci_low <= 0.5 <= line.ci_high
    assert covered >= fewest_rejections(150, 0.95)


def test_the_best_method_is_an_object_with_the_winning_fields(both):
    assert both.summary()[["method", "fields"]].to_numpy().tolist() == [["z_test", "keep=40"], ["coin", ""]]
    assert both.best_method() == both.best_method("z_test") == NumpyMethod(z_test, {"keep": 40})
    assert both.best_method("coin") == METHODS["coin"]
    plan = cj.sample_size(cj.problems.OneFeature(value=1.0), both.best_method(), trials=100, rng=0, workers=1)
    assert 10 <= plan.n <= 24  # 15.7 by the formula


def test_best_against_best(both):
    table = both.compare("z_test", "coin", best=True)
    assert len(both.compare("z_test", "coin")) == 2 * len(table) == 12
    np.testing.assert_array_equal(table.power_a, both.best("z_test").table.power)
    twins = study(
        PROBLEMS["shift_1"], {"a": METHODS["z_test"], "b": METHODS["z_test"]}, **OPTIONS | {"sweep": {"keep": [2, 40]}}
    )
    crossed = twins.select((twins.table.method == "a") | (twins.table.keep == 2)).compare("a", "b", best=True)
    assert crossed[["keep_a", "keep_b"]].to_numpy().tolist() == [[40, 2]] * 2


def test_the_pivot_is_ready_for_a_paper(both):
    table = both.pivot()
    assert table.columns.tolist() == ["z_test (keep=2)", "z_test (keep=40)", "coin"]
    assert table.index.names == ["problem", "n", "df"]
    assert table.loc[("tails", 40, 3), "coin"] == both.table.power.iloc[-1]
    assert table.notna().all(axis=None)
    latex, markdown = table.to_latex(), table.to_markdown()
    assert rf"shift\_1 & 20 &  & {table.iloc[0, 0]:.2f} {{\scriptsize [" in latex
    assert "_" not in latex.replace(r"\_", "")
    assert [cell.strip() for cell in markdown.splitlines()[-1].split("|")[1:4]] == ["tails", "40", "3"]
    assert not any(word in text.lower() for word in ("nan", "<na>", "multirow") for text in (latex, markdown))
    assert r"z\_test (keep=2) & " in table.T.to_latex()
    assert "tails, n = 40, df = 3" in table.T.to_markdown()
    assert (both.pivot("seconds_per_trial") > 0).all(axis=None)
    with pytest.raises(ValueError, match="Did you mean 'power'"):
        both.pivot("powers")
