"""A statistic made into a test, the energy test, and an outcome from a plain p-value."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.spatial.distance import cdist
from support import fewest_rejections, holds_level, null_laws, study

import c2st_jax as cj
from c2st_jax.methods import PermutationTest


def gap(x, y, p=1.0):
    return (jnp.abs(x.mean(0) - y.mean(0)) ** p).sum()


def gap_of_means(x, y):
    return abs(x.mean() - y.mean())


def energy(x, y):
    return 2 * cdist(x, y).mean() - cdist(x, x).mean() - cdist(y, y).mean()


@pytest.mark.parametrize(
    ("method", "statistic"),
    [(PermutationTest(gap), gap_of_means), (cj.methods.Energy(), stats.energy_distance)],
    ids=["gap", "energy"],
)
def test_the_pvalue_is_that_of_all_labellings_with_ties_counted(method, statistic):
    x, y = np.array([0.1, 0.1, 0.2, 0.3, 0.3, 0.7]), np.array([0.3, 0.3, 0.7, 0.7, 0.1])
    exact = stats.permutation_test((x, y), statistic, alternative="greater", n_resamples=np.inf).pvalue
    assert cj.two_sample_test(x, y, method, permutations=19_999, rng=0).pvalue == pytest.approx(exact, abs=4 * 0.0036)


def test_the_level_holds_and_params_share_a_program(compiled):
    method = PermutationTest(gap, {"p": 1.0}, permutations=99)
    result = study(null_laws(2), method, n=30, m=8, sweep={"law": [0.0, 1.0, 2.0], "p": [0.5, 2.0]}, trials=1000)
    assert len(compiled) == 2
    assert all(holds_level(pvalues, 6) for pvalues in result.pvalues)
    assert result.table.rejections[0] >= fewest_rejections(1000, 0.05)
    assert (result.statistics[0] != result.statistics[1]).all()


def test_a_statistic_that_depends_on_the_order_holds_its_level_on_sorted_rows(rng):
    xs, ys = np.sort(rng.normal(size=(2, 1000, 20)))
    paired = PermutationTest(lambda x, y: (x * y).mean(), permutations=99)
    assert holds_level(cj.batch_test(xs, ys, paired, rng=0).pvalue)


def test_the_pvalue_of_pairs_is_that_of_all_swaps(rng):
    x = 100 * rng.normal(size=10)
    y = x + rng.normal(0.5, size=10)
    exact = stats.permutation_test((x, y), gap_of_means, permutation_type="samples", alternative="greater").pvalue
    found = cj.two_sample_test(x, y, PermutationTest(gap, permutations=19_999), paired=True, rng=0)
    assert (found.statistic, found.pvalue) == pytest.approx((gap_of_means(x, y), exact), abs=4 * 0.0036)


def test_a_statistic_of_pairs_gets_them_row_by_row(rng):
    x = 100 * rng.normal(size=40)
    signs = PermutationTest(lambda x, y: jnp.sign(y - x).sum() / jnp.abs(y - x).max(), permutations=19_999)
    found = cj.two_sample_test(x, x + np.where(np.arange(40) < 26, 1, -1), signs, paired=True, rng=0)
    assert found.statistic == pytest.approx(12, rel=1e-3)
    assert found.pvalue == pytest.approx(stats.binom.sf(25, 40, 0.5), abs=4 * 0.0014)


def test_the_pvalue_of_strata_is_that_of_all_labellings_within_them(rng):
    x_strata, y_strata = np.repeat([0, 1], [5, 2]), np.repeat([0, 1], [2, 4])
    x, y = rng.normal(10 * x_strata), rng.normal(10 * y_strata + 0.5)
    rows, strata = np.r_[x, y], np.r_[x_strata, y_strata]
    choices = (itertools.combinations(np.flatnonzero(strata == each), (x_strata == each).sum()) for each in (0, 1))
    gaps = [gap_of_means(rows[[*a, *b]], np.delete(rows, [*a, *b])) for a, b in itertools.product(*choices)]
    exact = np.mean(np.array(gaps) >= gap_of_means(x, y) - 1e-9)
    found = cj.two_sample_test(x, y, PermutationTest(gap, permutations=19_999), strata=(x_strata, y_strata), rng=0)
    assert found.pvalue == pytest.approx(exact, abs=4 * 0.0036)


@pytest.mark.costly
@pytest.mark.parametrize(
    "problem", [cj.problems.PairedShift(correlation=-0.9), cj.problems.StratifiedShift()], ids=["pairs", "strata"]
)
def test_a_study_of_pairs_or_strata_holds_the_level_and_finds_a_shift(problem):
    found = study(problem, PermutationTest(gap, permutations=99), n=40, sweep={"shift": [0.0, 3.0]}, trials=2000)
    assert holds_level(found.pvalues[0])
    assert found.table.rejections[0] >= fewest_rejections(2000, 0.05)
    assert found.table.power[1] == 1


@pytest.mark.costly
def test_groups_of_pairs_and_groups_in_strata_move_whole():
    labels, method = np.arange(24) // 4, PermutationTest(gap, permutations=19_999)
    x = 100.0 * labels + np.arange(24) % 4
    paired = cj.two_sample_test(x, x + 1, method, paired=True, groups=(labels, labels), rng=0)
    assert paired.pvalue == pytest.approx(2 / 2**6, abs=4 * 0.0012)
    x, strata = 100.0 * (labels // 3) + np.arange(24) / 24, (labels // 3,) * 2
    within = cj.two_sample_test(x, x + 5, method, strata=strata, groups=(labels, labels + 6), rng=0)
    assert within.pvalue == pytest.approx(2 / 20**2, abs=4 * 0.0005)


def test_groups_move_whole():
    x, labels = np.repeat(np.arange(5) / 2, 6), np.arange(30) // 6
    result = cj.two_sample_test(x, x + 5, PermutationTest(gap, permutations=19_999), groups=(labels, labels + 5), rng=0)
    assert result.statistic == pytest.approx(5)
    assert result.pvalue == pytest.approx(2 / 252, abs=4 * 0.00063)


def test_memory_does_not_grow_with_the_permutations():
    method = PermutationTest(lambda x, y: jnp.sort(x @ y.T, axis=None)[0], permutations=99_999)
    rows = jax.ShapeDtypeStruct((300, 3), np.float32)
    needed = jax.jit(method).lower(jax.random.key(0), rows, rows).compile().memory_analysis().temp_size_in_bytes
    assert needed < 10 * 4 * 300**2


@pytest.mark.parametrize(
    ("statistic", "message"),
    [(lambda x, y: stats.ks_2samp(x, y)[0], "jax.numpy.*NumpyMethod"), (lambda x, y: x - y, "must return one number")],
)
def test_a_bad_statistic_is_named(statistic, message, rng):
    with pytest.raises(TypeError, match=message):
        cj.two_sample_test(*rng.normal(size=(2, 20, 2)), PermutationTest(statistic))


def test_the_energy_distance_is_in_the_datas_units(rng):
    x, y = rng.normal(size=(400, 6)), rng.normal(0.3, size=(250, 6))
    for scale in (1, 1e-50, 1e50):
        result = cj.two_sample_test(scale * (x + 1e6), scale * (y + 1e6), "energy", rng=0)
        assert (result.statistic / scale, result.pvalue) == pytest.approx((energy(x, y), 0.001), rel=1e-3)
    x[0, 0] = 1e5
    assert cj.two_sample_test(x, np.r_[y, y[:150] + 0.01], "energy", rng=0).pvalue == 0.001


def test_the_energy_test_weighs_a_category_against_a_salary(rng):
    x, y = (
        pd.DataFrame({"salary": rng.normal(5e4, 1e4, 60), "plan": rng.choice(["a", "b"], 60, p=[share, 1 - share])})
        for share in (0.1, 0.9)
    )
    assert cj.two_sample_test(x, y, "energy", rng=0).pvalue == 0.001


def test_an_outcome_takes_a_plain_pvalue():
    levels = np.r_[np.arange(101) / 100, 0.001, 1e-20]
    xs = np.float32(np.tile(levels[:, None], 4))
    found = cj.batch_test(xs, xs, lambda key, x, y: cj.Outcome(statistic=0.0, pvalue=x[0, 0])).pvalue
    assert found == pytest.approx(levels, rel=1e-4)
    assert (found <= levels)[levels < 0.6].all()
    for given in ({}, {"pvalue": 1.0, "log_pvalue": 0.0}):
        with pytest.raises(TypeError, match="either pvalue or log_pvalue"):
            cj.Outcome(statistic=0.0, **given)
