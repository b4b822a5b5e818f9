"""`cause_effect` with its default generator. The GANs are in test_cause_gan.py."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.interpolate import BSpline
from support import fewest_rejections, most_rejections, quick_only

import c2st_jax as cj
from c2st_jax.apps.causal.location_scale import Spline
from c2st_jax.cli import main

ROWS = 500
CURVES = [lambda x: x**3, lambda x: x**3 + x, lambda x: 4 * np.tanh(2 * x), np.square]
SHAPES = [np.positive, np.exp, lambda z: np.exp(2 * z), lambda z: z.clip(0.3), lambda z: z + 9 * np.sign(z)]


def decide(x, y, **options):
    return cj.cause_effect(x, y, **{"rng": 0, "progress": False} | options)


def decide_each(xs, ys, **options):
    return decide(list(xs), list(ys), **options)


def nonlinear(rng, count, rows=ROWS):
    xs, noises = rng.normal(size=(2, count, rows))
    return xs, np.array([CURVES[i % len(CURVES)](x) for i, x in enumerate(xs)]) + 0.5 * noises


def linear_gaussian(rng, count, rows=ROWS):
    xs, noises = rng.normal(size=(2, count, rows))
    slopes = rng.uniform(0.3, 3, (count, 1))
    return xs, (slopes * xs + noises) / np.hypot(slopes, 1)


def independent(rng, count, rows=ROWS):
    return [[SHAPES[rng.integers(len(SHAPES))](z) for z in rng.normal(size=(count, rows))] for _ in range(2)]


def test_nonlinear_pairs_get_their_direction_and_a_swap_negates_the_score(rng):
    xs, ys = nonlinear(rng, 40)
    forward, backward = decide(xs, ys), decide(ys, xs)
    assert (forward.direction == "x->y").sum() >= fewest_rejections(40, 0.98)
    assert not (forward.direction == "y->x").any()
    assert np.array_equal(backward.score, -forward.score)
    assert np.array_equal(backward.direction == "y->x", forward.direction == "x->y")
    assert np.array_equal(backward.table.fit_pvalue_yx, forward.table.fit_pvalue_xy)


@pytest.mark.parametrize("noise", ["growing", "uniform"])
def test_the_noise_alone_shows_the_direction_of_a_straight_line(noise, rng):
    xs = rng.normal(size=(30, ROWS)) if noise == "growing" else rng.uniform(-1, 1, (30, ROWS))
    noises = np.exp(xs) * rng.normal(size=xs.shape) if noise == "growing" else rng.uniform(-1, 1, xs.shape)
    assert (decide(xs, xs + noises).score > 0).sum() >= fewest_rejections(30, 0.98, 2)


@pytest.mark.parametrize(
    ("rows", "pairs"), [(ROWS, 100), *(pytest.param(n, 1000, marks=pytest.mark.slow) for n in (25, 300, 2000))]
)
@pytest.mark.parametrize("draw", [linear_gaussian, independent])
def test_pairs_with_no_direction_to_find_are_undecided(draw, rows, pairs, rng):
    results = decide_each(*draw(rng, pairs, rows))
    assert (
        (results.direction != "undecided").sum()
        <= most_rejections(pairs, 0.02 if rows > 25 else 0.06, 8)
        <= 0.1 * pairs
    )


@pytest.mark.parametrize("step", quick_only([0.1, 0.5, 1.0], [0.5]))
def test_rounding_does_not_decide_the_direction(step, rng):
    def rounded(values):
        unit = step * np.subtract(*np.quantile(values, [0.84, 0.16], axis=1))[:, None] / 2
        return np.round(values / unit) * unit

    xs, ys = linear_gaussian(rng, 50)
    assert (decide(rounded(xs), ys).direction != "undecided").sum() <= most_rejections(50, 0.01, 9)
    xs, ys = nonlinear(rng, 20)
    for results in (decide(rounded(xs), ys), decide(xs, rounded(ys))):
        assert (results.direction == "y->x").sum() <= most_rejections(20, 0.01, 9)


LUMPS = {
    "ceiling": lambda y: y.clip(max=0.3),
    "high ceiling": lambda y: y.clip(max=1.7),
    "imputed": lambda y: np.where(np.arange(ROWS) % 5, y, 0),
    "two significant figures": lambda y: np.where(y < 0, y.round(1), y.round()),
    "two precisions": lambda y: np.where(np.arange(ROWS) % 2, (2 * y).round(2), (2 * y).round()),
}


@pytest.mark.parametrize("lumps", LUMPS)
def test_a_lumpy_variable_is_not_taken_for_the_cause(lumps, rng):
    xs, ys = linear_gaussian(rng, 10)
    results = decide(xs, LUMPS[lumps](ys))
    assert (results.direction == "y->x").sum() <= most_rejections(10, 0.005, len(LUMPS))
    assert any("y has many rows at one value" in repr(result) for result in results)


def test_a_small_lump_does_not_hide_a_blatant_cause(rng):
    x, noise = rng.normal(size=(2, ROWS))
    x[:15] = 0
    assert decide(x, x**2 + 0.1 * noise).direction == "x->y"


@pytest.mark.parametrize(
    "blur", [lambda y: np.diff(np.cumsum(y), prepend=0), lambda y: [*np.float32(y[:250]), *y[250:]]]
)
def test_float_error_in_rounded_values_changes_nothing(blur, rng):
    x, noise = rng.normal(size=(2, ROWS))
    y = ((x**3 + noise) / 6 + 5).round(1)
    clean, blurred = decide(x, y), decide(x, np.float64(blur(y)))
    assert len(np.unique(blur(y))) > 1.2 * len(np.unique(y))
    assert (blurred.direction, blurred.score) == ("x->y", pytest.approx(clean.score, abs=0.005))


@pytest.mark.filterwarnings("error")
def test_copied_rows_count_once_and_rounded_ones_all(rng):
    x, y = rng.normal(size=(2, ROWS))
    assert decide(x.round(), y.round()).rows_used == ROWS
    assert decide(x[:50].repeat(10), y[:50].repeat(10)).rows_used == 50


def test_codes_for_missing_values_do_not_hide_the_direction(rng):
    xs, ys = nonlinear(rng, 20)
    xs[:, :2], ys[:, 2:4] = -9999, 1e12
    results = decide(xs, ys)
    assert (results.direction == "x->y").sum() >= fewest_rejections(20, 0.98)
    assert all(f"left out: {ROWS - result.rows_used})" in repr(result) for result in results)
    assert (results.table.rows_used <= ROWS - 4).all()


def test_the_check_of_fit_passes_a_true_model_and_fails_its_reverse(rng):
    xs, noises = rng.normal(size=(2, 50, ROWS))
    table = decide(xs, xs**2 + 0.3 * noises).table
    assert (table.fit_pvalue_xy <= 0.01).sum() <= most_rejections(50, 0.01, 2)
    assert (table.fit_pvalue_yx <= 0.01).sum() >= fewest_rejections(50, 0.98, 2)


def test_a_user_learns_when_neither_model_fits(rng):
    """Three clusters in an L: in either direction the effect has one mode here and two there."""
    blobs, noise = rng.integers(3, size=(20, ROWS)), 0.05 * rng.normal(size=(2, 20, ROWS))
    results = decide(np.float64([0, 0, 1])[blobs] + noise[0], np.float64([0, 1, 0])[blobs] + noise[1])
    assert (~results.table.fits).sum() >= fewest_rejections(20, 0.98)
    assert all(("Neither model fits" in repr(result)) != result.fits for result in results)


def test_a_score_is_the_entropy_of_the_true_model(rng):
    """In units where each variable's middle 80% is as wide as a standard normal's."""
    xs, noises = rng.normal(size=(2, 30, ROWS))
    ys = np.sin(xs) + 0.2 * np.exp(xs / 4) * noises
    units = np.subtract(*np.quantile([xs, ys], [0.9, 0.1], axis=2)) / (2 * stats.norm.ppf(0.9))
    true = -(stats.norm.logpdf(xs) + stats.norm.logpdf(noises) - np.log(0.2) - xs / 4).mean(1) - np.log(units).sum(0)
    assert np.abs(decide(xs, ys).table.score_xy - true).mean() < 0.08


def test_a_spline_holds_out_each_row_as_a_refit_would(rng):
    spline, places, weights = Spline(8, 2, np.array([0.01, 3.0, 1e3])), rng.uniform(size=40), rng.uniform(0.5, 1.5, 40)
    targets = np.sin(6 * places) + 0.5 * rng.normal(size=40)
    basis = BSpline.design_matrix(places, np.arange(-3, 9) / 5, 3).toarray()
    differences = np.diff(np.eye(8), 2, axis=0)

    def refitted(penalty, row):
        weighted = basis.T * weights * (np.arange(40) != row)
        return basis[row] @ np.linalg.solve(
            weighted @ basis + penalty * differences.T @ differences, weighted @ targets
        )

    curves = np.array([[refitted(penalty, row) for row in range(40)] for penalty in spline.penalties])
    fit = jax.jit(lambda p, t, w: spline.fit(spline.basis(p), t, w, lambda curve: ((curve - t) ** 2).sum()))
    held_out = fit(*np.float32([places, targets, weights])).held_out
    np.testing.assert_allclose(held_out, curves[((curves - targets) ** 2).sum(1).argmin()], atol=1e-3)


@pytest.mark.parametrize("judge", quick_only(["knn", "mmd", "nn"], [], ["knn", "mmd"]))
def test_the_two_sample_judges_find_a_blatant_direction(judge, rng):
    xs, noises = rng.normal(size=(2, 20, ROWS))
    results = decide(xs, xs**2 + 0.3 * noises, judge=judge, ensemble=10)
    assert (results.direction == "x->y").sum() >= fewest_rejections(20, 0.98, 3)
    assert (results[0].judge, results[0].ensemble) == (judge, 10)
    undecided = decide(*linear_gaussian(rng, 60), judge=judge, ensemble=10).direction == "undecided"
    assert (~undecided).sum() <= most_rejections(60, 0.05, 3)


def test_a_pair_is_the_same_alone_in_a_batch_and_in_other_units(rng):
    xs, ys = nonlinear(rng, 2)
    batch, alone = decide([xs[0][:400], xs[1]], [ys[0][:400], ys[1]]), decide(xs[1], ys[1][:, None])
    assert (len(batch), batch[1].interval, batch.table.score[1]) == (2, alone.interval, alone.score)
    assert decide(2.0**200 * xs[1], 2.0**-200 * ys[1]).interval == alone.interval
    assert decide(1e9 - 3 * xs[1], ys[1]).score == pytest.approx(alone.score, abs=0.002)


def test_the_result_names_the_cause(rng):
    dose = pd.Series(rng.normal(size=ROWS), name="dose")
    result = decide((dose**2 + 0.3 * rng.normal(size=ROWS)).rename("<b>"), dose)
    assert (result.direction, result.cause) == ("y->x", "dose")
    assert (result.generator, result.judge, result.ensemble) == ("location_scale", "likelihood", None)
    assert result.interval[0] < result.score == result.score_yx - result.score_xy < result.interval[1] < 0
    assert "dose causes &lt;b&gt;" in result._repr_html_()
    assert result.plot().axes[1].get_title().startswith("dose → <b>")


@pytest.mark.slow
def test_the_nine_benchmarks(data_folder):
    accuracies = {}
    for path in (data_folder / "causal_benchmarks").glob("*.npz"):
        stored = np.load(path)
        accuracies[path.stem] = (np.sign(decide(*stored["pairs"].transpose(2, 0, 1)).score) == stored["label"]).mean()
    assert len(accuracies) == 9
    assert min(accuracies.values()) >= 0.78, accuracies
    assert np.mean([*accuracies.values()]) >= 0.9, accuracies


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (np.arange(10), np.arange(10), {}, "at least 20"),
        (np.arange(30), np.ones(30), {}, "y is constant"),
        (np.arange(30), np.arange(31), {}, "30 rows and y has 31"),
        (np.ones((30, 2)), np.arange(30), {}, "x has 2 columns"),
        (np.ones((500, 30)), np.ones((500, 30)), {}, "x has 30 columns"),
        (np.arange(30), list("abc") * 10, {}, "one numeric variable"),
        (np.arange(30), np.char.add("v", np.arange(30).astype(str)), {}, "one numeric variable"),
        (np.arange(30), np.r_[np.nan, 1:30], {}, "nan_policy='omit'"),
        ([np.arange(30), np.ones(30)], [np.arange(30)] * 2, {}, "Pair 1: x is constant"),
        ([np.arange(30)] * 30, np.arange(30), {}, "both list one variable"),
        (np.arange(30), np.arange(30), {"judge": "svm"}, "judge must be"),
        (np.arange(30), np.arange(30), {"ensemble": 0}, "ensemble must be"),
        (np.arange(30), np.arange(30), {"ensemble": 100}, "needs no ensemble=. Drop it, or pass judge='knn'"),
        (np.arange(30), np.arange(30), {"judge": "c2st_knn"}, "judge must be .*'knn'"),
        (np.arange(30), np.arange(30), {"judge": "mmd_quadratic"}, "judge must be .*'mmd'"),
        (np.arange(30), np.arange(30), {"generator": "additive"}, "generator must be"),
        (np.arange(30), np.arange(30), {"generator": "cgan", "judge": "likelihood"}, "A GAN has no likelihood"),
        (np.arange(30), np.arange(30), {"checkpoint": "folder"}, "pass generator='cgan'"),
    ],
)
def test_bad_input(x, y, options, message):
    with pytest.raises(ValueError, match=message):
        cj.cause_effect(x, y, **options)


def test_the_command(tmp_path, capsys, rng):
    height = rng.normal(size=ROWS)
    frame = pd.DataFrame({"id": range(ROWS), "heat": height**2 + 0.3 * rng.normal(size=ROWS), "height": height})
    frame.to_csv(tmp_path / "pair.csv", index=False, sep=";", decimal=",")
    np.savetxt(tmp_path / "pair.txt", frame[["height", "heat"]])
    assert main(["cause", str(tmp_path / "pair.csv"), "--no-cache"]) == 2
    assert "--columns X,Y from: id, heat, height" in capsys.readouterr().err
    assert main(["cause", str(tmp_path / "pair.csv"), "--columns", "Heat,height", "--json", "--no-cache"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["direction"], report["cause"], report["score"] < 0) == ("y->x", "height", True)
    assert (report["judge"], report["fit_pvalue_xy"] < report["fit_pvalue_yx"]) == ("likelihood", True)
    assert main(["cause", str(tmp_path / "pair.txt"), "--out", str(tmp_path / "plots"), "--no-cache"]) == 0
    assert capsys.readouterr().out.startswith("column 0 causes column 1")
    assert (tmp_path / "plots" / "cause.png").stat().st_size > 10_000
