"""The plots of a study keep their colours, and their legends clear of the curves and the edges."""

import dataclasses
import itertools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.collections import LineCollection, PolyCollection

import c2st_jax as cj


def invented(null=False, **levels):
    levels = {"method": ["a", "b"], "n": [50, 100, 200]} | levels
    settings = pd.DataFrame(itertools.product(*levels.values()), columns=list(levels)).assign(m=lambda t: t.n)
    rng = np.random.default_rng(0)
    pvalues = rng.random((len(settings), 300)) ** (1 if null else rng.uniform(2, 30, (len(settings), 1)))
    fields = {"pvalues": pvalues, "statistics": pvalues, "details": [{}] * len(settings), "alpha": 0.05, "seed": 0}
    return cj.Study(settings=settings, _seconds_per_trial=settings.n.to_numpy() / 1e3, **fields)


def legend_of(figure):
    (legend,) = [*figure.legends, *filter(None, (ax.get_legend() for ax in figure.axes))]
    return legend


def colours(figure):
    legend = legend_of(figure)
    return {text.get_text(): line.get_color() for text, line in zip(legend.texts, legend.get_lines(), strict=False)}


PLOTS = {
    "curves": lambda study: study.plot(),
    "time": lambda study: study.plot_time(),
    "own axes": lambda study: study.plot(ax=plt.subplots()[1]),
    "own layout": lambda study: study.plot(ax=plt.subplots(layout="constrained")[1]),
    "calibration": lambda study: study.select(study.table.n == 50).plot_calibration(ax=plt.subplots()[1]),
}


@pytest.mark.parametrize("plot", PLOTS)
@pytest.mark.parametrize(("count", "name"), [(2, "ks"), (12, "a network, learning_rate=0.0001"), (2, "long " * 30)])
def test_the_legend_is_whole_and_covers_nothing(plot, count, name):
    figure = PLOTS[plot](invented(method=[f"_{name}{i}" for i in range(count)]))
    figure.draw_without_rendering()
    box = legend_of(figure).get_window_extent()
    assert (box.min >= 0).all()
    assert (box.max <= figure.bbox.max).all()
    assert not any(box.overlaps(ax.bbox) for ax in figure.axes)
    assert all(min(ax.bbox.size) > 2 * figure.dpi for ax in figure.axes)
    assert len(set(colours(figure).values())) == count


def test_a_method_keeps_its_colour():
    study = invented(method=["a", "b", "c"])
    last, usual = study.select(study.table.method == "c"), colours(study.plot())["c"]
    assert colours(last.plot()) == colours(last.plot_time()) == {"c": usual}
    assert last.plot_calibration().axes[0].lines[1].get_color() == usual
    swept = dataclasses.replace(study, settings=study.settings.assign(k=[1, 2, 3] + [np.nan] * 6))
    assert colours(swept.plot("n"))["c"] == usual


def test_panels_follow_the_design_or_the_request():
    study = invented(problem=["p", "q"], d=[1, 5])
    figure = study.plot()
    assert [ax.get_title() for ax in figure.axes] == ["p, d=1", "p, d=5", "q, d=1", "q, d=5"]
    assert figure.axes[0].get_subplotspec().get_geometry()[:2] == (2, 2)
    assert [ax.get_title() for ax in study.plot(panels="method").axes] == ["a", "b"]
    assert len(colours(study.plot(panels=[]))) == 8
    bare = study.plot(bands=False, legend=False)
    assert not bare.legends
    assert not any(ax.collections for ax in bare.axes)
    for options in ({"panels": "size"}, {"bands": "wide"}, {"x": "n", "panels": "n"}):
        with pytest.raises(ValueError, match=r"panels|bands"):
            study.plot(**options)


def test_each_problem_gets_its_own_axis():
    study = invented(n=[50], problem=["p", "q"], df=[1, 2, 3])
    table = study.settings
    settings = table.assign(df=table.df.where(table.problem == "p"), ratio=table.df.where(table.problem == "q"))
    assert [ax.get_xlabel() for ax in dataclasses.replace(study, settings=settings).plot().axes] == ["df", "ratio"]
    assert [ax.get_xlabel() for ax in invented(n=[50], problem=["p", "q"]).plot().axes] == ["problem"]


def test_the_type_i_errors_of_seven_tests_stand_side_by_side():
    study = invented(null=True, method=list("abcdefg"))
    (ax,) = study.plot().axes
    assert all(isinstance(each, LineCollection) for each in ax.collections)
    bars = np.concatenate([each.get_segments() for each in ax.collections])
    assert np.diff(np.sort(bars[:, 0, 0])).min() > 0.09
    np.testing.assert_array_equal(bars[..., 1], study.table[["ci_low", "ci_high"]])
    assert all(isinstance(each, PolyCollection) for each in study.plot(bands=True).axes[0].collections)


def test_equal_curves_are_set_apart_and_keep_their_data():
    study = invented(method=list("abcd"))
    same = dataclasses.replace(study, pvalues=np.tile(study.pvalues[:3], (4, 1)))
    curves = same.plot().axes[0].lines[:4]
    drawn = [curve.get_transform().transform(curve.get_xydata())[0, 0] for curve in curves]
    assert np.diff(drawn).min() > 3
    assert np.all(np.diff([curve.get_linewidth() for curve in curves]) < 0)
    assert {tuple(curve.get_xdata()) for curve in curves} == {(50, 100, 200)}


def test_a_sweep_of_24_settings_is_spread_over_panels_with_its_baseline_in_each():
    study = invented(method=["net", "base"], a=[1.0, 2.0], b=[1.0, 2.0, 3.0], c=[1.0, 2.0, 3.0, 4.0])
    study = study.select((study.table.method == "net") | (study.table[["a", "b", "c"]] == 1).all(axis=1))
    settings = study.settings
    settings.loc[settings.method == "base", ["a", "b", "c"]] = np.nan
    study = dataclasses.replace(study, settings=settings)
    figure = study.plot("n")
    assert [len(ax.lines) for ax in figure.axes] == [4 + 1 + 1] * 6  # The last is the level.
    assert len(legend_of(figure).texts) == 5
    at_one_size = study.select(study.table.n == 50)
    assert len(at_one_size.plot_calibration().axes) == 6 + 1
    ax = at_one_size.plot("c").axes[0]
    assert not ax.patches  # The baseline has no band.
    assert sum(line.get_linewidth() < 1 and line.get_marker() != "None" for line in ax.lines) == 1


def test_sixteen_methods_have_sixteen_colours():
    assert len(set(colours(invented(method=list("abcdefghijklmnop")).plot()).values())) == 16
