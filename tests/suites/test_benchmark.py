"""Benchmarks, from Python and from the command line."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import most_rejections

import c2st_jax as cj
from c2st_jax.cli import main
from c2st_jax.methods import NumpyMethod
from c2st_jax.suites.catalogue import by_name, level_checks

QUIETLY = {"rng": 0, "progress": False, "workers": 1}


def coin(x, y, rng):
    return rng.random()


def cheat(x, y):
    return 0.0


@pytest.fixture(scope="module")
def blob():
    methods = {"coin": NumpyMethod(coin), "cheat": NumpyMethod(cheat), "MMDAgg": NumpyMethod(coin)}
    return cj.benchmark(methods, "blob", trials=60, **QUIETLY)


def test_published_tests_stand_beside_ours_with_intervals_and_credit(blob):
    summary = blob.summary().set_index("method")
    assert summary.index[:3].tolist() == ["Reflected JS", "MMD-FUSE", "MMDAgg (published)"]
    assert summary.mean_power["Reflected JS"] == pytest.approx((0.141 + 0.526 + 0.934 + 0.999) / 4)
    assert (summary.ci_low < summary.mean_power).all()
    assert summary.source["MMD-FUSE"] in blob.credit in repr(blob)
    assert summary.mean_power["coin"] == blob.study.table.power[:4].mean()
    assert blob.pivot().loc[("blob", 180, 2), "C2ST-RF"] == 0.181
    assert "nan" not in (blob.pivot().to_latex() + blob.summary().to_markdown()).lower()


def test_a_test_that_breaks_its_level_is_flagged_and_not_crowned(blob):
    summary = blob.summary()
    assert summary.mean_power.idxmax() == len(summary) - 1
    assert summary.method[summary.breaks_level].tolist() == ["cheat"]
    assert summary.worst_gap[0] == pytest.approx(0.008)
    for figure in (blob.plot(), blob.plot_time()):
        assert "cheat (breaks its level)" in [text.get_text() for text in figure.legends[0].texts]


def test_a_valid_test_is_seldom_flagged():
    methods = {f"coin {i}": NumpyMethod(lambda x, y, rng, i=i: rng.random(30)[i]) for i in range(30)}
    assert cj.benchmark(methods, "blob", trials=20, **QUIETLY).summary().breaks_level.sum() <= most_rejections(
        30, 0.005
    )


def test_the_awkward_nulls_catch_welchs_test_on_skewed_and_unbalanced_samples():
    def welch(x, y):
        x, y = (rows.reshape(len(rows), -1)[:, 0] for rows in (x, y))
        z = (x.mean() - y.mean()) / np.sqrt(x.var(ddof=1) / len(x) + y.var(ddof=1) / len(y) + 1e-12)
        return np.exp(-(z**2) / 2)  # above the normal tail

    result = cj.benchmark({"welch": NumpyMethod(welch), "coin": NumpyMethod(coin)}, "nulls", trials=100, **QUIETLY)
    assert result.summary()[["method", "breaks_level"]].to_numpy().tolist() == [["coin", False], ["welch", True]]
    assert (result.table.d > result.table.n + result.table.m).any()
    assert result.plot().axes


@pytest.mark.parametrize(
    ("name", "cases", "best"),
    [
        ("figure1", 28, 0.672),
        ("mmdfuse", 38, 0.596),
        ("one_feature", 20, 0.644),
        ("mmmd", 63, 0.643),
        ("kdca", 96, 0.6995),
    ],
)
def test_each_suite_has_its_published_table_and_valid_problems(name, cases, best):
    suite = by_name(name)
    powered = [case for case in suite.cases if not case.is_null]
    rates = pd.DataFrame([{test: rate for test, (rate, _) in case.published.items()} for case in powered])
    assert (len(powered), rates.dropna(axis=1).mean().max()) == pytest.approx((cases, best), abs=0.001)
    described = [str(case.described) for case in (*suite.cases, *level_checks(suite))]
    assert len(set(described)) == len(described)
    for case in suite.cases:
        case.problem.validate(case.n, case.m)


def test_a_method_skips_the_problems_that_it_refuses():
    with pytest.warns(UserWarning, match="ks skips 15 of the 23 settings"):
        result = cj.benchmark({"ks": "ks", "coin": NumpyMethod(coin)}, "nulls", trials=5, **QUIETLY)
    assert result.summary().set_index("method").settings.to_dict() == {"ks": 8, "coin": 23}
    with pytest.raises(ValueError, match=r"ks can run on none.*one feature"):
        cj.benchmark("ks", "blob", **QUIETLY)


def test_mnist_takes_the_users_digits(rng, tmp_path):
    labels = np.arange(1000) % 10
    images = 255 * np.eye(10, 784)[labels][:, np.arange(784) // 4 % 7 + 3] + rng.random((1000, 784))
    np.savez(tmp_path / "digits.npz", images=images.reshape(-1, 28, 28), labels=labels)
    for data in ((images, labels), tmp_path / "digits.npz"):
        problems = [case.problem for case in by_name("mnist", data).cases]
        assert [problem.y.shape for problem in problems] == [(rows, 49) for rows in (450, 400, 350, 300, 250)]
        assert not set(problems[0].x[:, 0]) & set(problems[0].y[:, 0])
    for suite, data, message in (
        ("mnist", (labels, labels), "28 x 28"),
        ("blob", "a", "own data"),
        ("blobs", None, "'blob'"),
    ):
        with pytest.raises(ValueError, match=message):
            cj.benchmark("energy", suite, data=data)


def test_the_command_takes_a_function_from_a_file_in_the_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("my_tests.py").write_text("def coin(x, y, rng):\n    return rng.random()\n")
    flags = "blob --methods my_tests:coin,twin=my_tests.py:coin --trials 60 --workers 1 --json --checkpoint run"
    assert main(["bench", *flags.split()]) == 0
    printed = json.loads(capsys.readouterr().out)
    summary = pd.DataFrame(printed["summary"]).set_index("method")
    expected = cj.benchmark(NumpyMethod(coin), "blob", trials=60, **QUIETLY).summary().set_index("method")
    assert summary.mean_power["twin"] == summary.mean_power["coin"] == expected.mean_power["coin"]
    assert all(Path(name).stat().st_size for name in printed["files"].values())
    assert str(tmp_path) not in sys.path
    for wrong, message in (("my_tests:gone", "Cannot import"), ("ks,ks", "Give one a label"), ("enrgy", "'energy'")):
        assert main(["bench", "blob", "--methods", wrong]) == 2
        assert message in capsys.readouterr().err


def test_latex_has_intervals_the_best_in_bold_and_marks_on_published_tests(blob):
    latex = blob.pivot().to_latex()
    header, first = latex.splitlines()[2], latex.splitlines()[4]
    assert r"MMD-FUSE$^\dagger$" in header
    assert "coin & cheat & MMDAgg & " in header
    assert "As published" in latex
    assert blob.plot().legends[0].texts[-1].get_text() == "dashed: as published"
    # The cheat has the highest rate, but breaks its level.
    assert r"& 1.00 {\scriptsize [0.94, 1.00]} &" in first
    assert (first.count("textbf"), r"\textbf{0.15} {\scriptsize [0.13, 0.17]}" in first) == (1, True)
    assert "scriptsize" not in blob.pivot().to_latex(intervals=False)
    assert "textbf" not in blob.pivot(nulls=True).to_latex().splitlines()[8]
    assert "scriptsize" not in (blob.pivot() + 1).to_latex()


def test_a_pivot_takes_any_axes_and_keeps_its_marks_when_it_is_cut(blob, tmp_path):
    table = blob.pivot(index="method")
    assert (table.columns.tolist(), table.loc["C2ST-RF", 180]) == ([90, 180, 270, 360], 0.181)
    pd.testing.assert_frame_equal(table, blob.pivot(columns="n"))
    assert "method & n = 90 & n = 180" in table.to_latex()
    assert r"MMD-FUSE$^\dagger$ & \textbf{0.15}" in table.loc[["MMD-FUSE"], [90]].to_latex()
    assert r"\textbf{0.15}" in table.T.to_latex()
    table.to_latex(tmp_path / "table.tex")
    assert (tmp_path / "table.tex").read_text("utf-8") == table.to_latex()
    for axes, message in (({"index": "methods"}, "Did you mean 'method'"), ({"index": "n", "columns": "n"}, "twice")):
        with pytest.raises(ValueError, match=message):
            blob.pivot(**axes)


def shrunk(x, y, factor=1.0):
    return stats.ttest_ind(x[:, 0], y[:, 0]).pvalue / factor


def test_own_problems_and_a_sweep_get_the_level_check(rng):
    frames = (pd.DataFrame({"v": rng.normal(shift, size=400), "c": rng.choice(["a", "b"], 400)}) for shift in (0, 1))
    problems = {"mine": cj.problems.Resample(*frames), "shift": cj.problems.MeanShift(2)}
    sweep = {"shift": [0.0, 3.0], "factor": [1.0, 20.0]}
    methods = {"t": NumpyMethod(shrunk, {"factor": 1.0}), "coin": NumpyMethod(coin)}
    result = cj.benchmark(methods, problems, n=[30, 60], sweep=sweep, trials=60, **QUIETLY)
    table = result.table
    assert table.null.tolist() == (table.problem.str.startswith("null") | (table["shift"] == 0)).tolist()
    assert set(table.problem) >= {"mine", "shift", "null: shift, pooled", "null: mine, pooled", "null: ties"}
    best = result.summary().iloc[0]
    assert (best.method, best.fields, best.breaks_level) == ("t", "factor=1", False)
    assert result.pivot().columns.tolist() == ["t (factor=1)", "t (factor=20)", "coin"]
    assert result.pivot(columns=["method", "factor"]).shape == (4, 3)
    assert repr(result).startswith("Your problems")
    assert result.plot().axes
    assert result.plot_time().axes


@pytest.mark.parametrize(
    ("suite", "options", "message"),
    [
        ("blob", {"n": 50}, "has its own sizes"),
        ("blob", {"sweep": {"shift": [1]}}, "is no field"),
        (cj.problems.MeanShift(), {}, "need their sizes"),
    ],
)
def test_sizes_go_with_own_problems(suite, options, message):
    with pytest.raises(ValueError, match=message):
        cj.benchmark("energy", suite, **options)


@pytest.mark.costly
def test_the_output_says_which_methods_a_suite_informed():
    result = cj.benchmark({"ours": "auto", "other": "hotelling"}, "blob", trials=2, check_level=False, **QUIETLY)
    assert "informed the design of ours, so" in repr(result)
