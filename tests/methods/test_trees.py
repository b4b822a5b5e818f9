"""What is particular to the boosted trees. The shared suites cover their level and their contract."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtr
from support import study

import c2st_jax as cj
from c2st_jax.methods import trees
from c2st_jax.numerics.ranks import sorted_columns


def test_a_tree_is_the_greedy_one(rng):
    rows, penalty = np.float32(rng.normal(size=(300, 3))), 2.0
    rows[::5, 1] = 0.25
    slopes = np.round((np.sin(3 * rows[:, 0]) * (rows[:, 2] > 0) + (rows[:, 1] == 0.25)) * 64) / 128
    curvatures = rng.integers(8, 32, 300) / 128

    @jax.jit
    def grown(rows, derivatives):
        codes, candidates = trees.encode(sorted_columns(rows, 300), rows), trees.candidate_splits(jnp.arange(3), 300, 0)
        tree = trees.grow(codes, candidates, derivatives, 3, jnp.float32(penalty))[0]
        return codes, candidates, trees.predict(tree, codes)

    codes, candidates, found = jax.tree.map(np.asarray, grown(rows, np.float32([slopes, curvatures])))
    splits = [codes[column] & mask > cut for column, mask, cut in zip(*map(np.ravel, candidates), strict=True)]
    np.testing.assert_array_equal(splits[15], rows[:, 1] == 0.25)

    def worth(inside):
        return slopes[inside].sum() ** 2 / (curvatures[inside].sum() + penalty)

    def values(inside, depth):
        if not depth:
            return inside * -slopes[inside].sum() / (curvatures[inside].sum() + penalty)
        best = max(splits, key=lambda right: worth(inside & right) + worth(inside & ~right))
        return values(inside & best, depth - 1) + values(inside & ~best, depth - 1)

    np.testing.assert_allclose(found, values(np.ones(300, bool), 3), rtol=1e-3, atol=1e-6)


@pytest.fixture
def pair(rng):
    return rng.normal(size=(2, 500, 6))


def test_only_the_order_of_the_values_matters(pair):
    x, y = pair
    y[:, 1] += 0.7
    highest = max(x.max(), y.max())
    bent = (np.where(rows == highest, 1e30, np.sinh(2 * rows)) for rows in (x, y))
    assert cj.c2st(*bent, "trees", rng=0).statistic == cj.c2st(x, y, "trees", rng=0).statistic > 0.55


@pytest.mark.parametrize(
    ("change", "least"),
    [
        pytest.param(lambda y: np.round(y[:, 2], 1), 0.9, id="rounded"),
        pytest.param(lambda y: np.abs(y[:, 2]) * np.sign(y[:, 0]), 0.68, id="a shared sign"),
        pytest.param(lambda y: y[:, 2] + 100, 0.99, id="apart"),
    ],
)
def test_blatant_changes_are_found_and_placed(change, least, pair):
    x, y = pair
    y[:, 2] = change(y)
    result = cj.two_sample_test(x, y, "c2st_trees", rng=0)
    assert result.statistic > least
    assert 2 in np.argsort(result.details["split_gain"])[-2:]


@pytest.mark.costly
def test_a_messy_table_is_explained(rng):
    def frame(west):
        income = np.where(rng.random(500) < 0.1, np.nan, rng.lognormal(10, 2, 500))
        region = rng.choice(["east", "north", "west"], 500, p=[0.7 - west, 0.3, west])
        return pd.DataFrame({"income": income, "region": region, "visits": rng.poisson(2, 500)})

    result = cj.two_sample_test(frame(0.1), frame(0.5), cj.methods.TreeC2ST(statistic="score"), rng=0)
    assert result.pvalue == 0.001
    assert result.explain().features.feature[0].startswith("region")


@pytest.mark.costly
def test_a_few_rows_against_thousands_are_told_apart(rng):
    x, y = rng.normal(size=(30_000, 2)), rng.normal(50, size=(6, 2))
    assert cj.c2st(x, y, "trees", rng=0).pvalue < 1e-3


def test_a_sweep_of_the_rate_and_the_penalty_is_one_program(compiled):
    sweep = {"learning_rate": [1e-3, 0.15], "regularization": [0.0, 5.0]}
    found = study(cj.problems.MeanShift(2, 1.0), "c2st_trees", n=20, sweep=sweep, trials=32)
    assert len({statistics.tobytes() for statistics in found.statistics}) == 4
    assert len(compiled) <= 4  # These are the problem, and the method's three stages.


@pytest.mark.costly
@pytest.mark.parametrize(
    ("n", "m", "d"), [(30_000, 3000, 2), pytest.param(1500, 1500, 300, marks=pytest.mark.slow)], ids=["long", "wide"]
)
def test_rows_and_features_taken_in_turns_come_near_the_best_accuracy(n, m, d, rng):
    x, y = rng.normal(size=(n, d)), rng.normal(size=(m, d)) + 2 * np.eye(d)[-1]
    result, best = cj.c2st(x, y, "trees", rng=0), ndtr(1)
    error = (best * (1 - best) * (1 / n + 1 / m) / 2) ** 0.5
    assert result.statistic == pytest.approx(best, abs=0.01 + 3.3 * error)
