"""Every entry point, and a study, runs the same test and gives the same warnings."""

import pickle
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from support import study

import c2st_jax as cj
from c2st_jax.core.random import trial_keys
from c2st_jax.data.samples import Samples
from c2st_jax.inference.fitted import Fitted, Fold, cross_fit
from c2st_jax.inference.run import MOST_ADDED_PERMUTATIONS, permutations_for, run_quietly, set_up


def copies(rng):
    x = rng.normal(size=(100, 2))
    return x, rng.permutation(x)


def in_step(rng):
    x = rng.normal(size=(100, 2))
    return x, x + 0.7 * rng.normal(size=x.shape)


def repeats(rng):
    return rng.permutation(rng.normal(size=(30, 2)).repeat(4, 0)), rng.normal(size=(120, 2))


def a_setting(rng):
    return np.c_[rng.normal(size=60), np.zeros(60)], np.c_[rng.normal(size=60), np.ones(60)]


def said(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        messages = [*getattr(call(), "notes", ()), *(str(warning.message) for warning in caught)]
    return sorted({message.replace("sample 'x'", "x").replace("sample 'y'", "y") for message in messages})


@pytest.mark.parametrize(
    ("draw", "method", "words"),
    [
        (copies, "hotelling", "are those of x"),
        (in_step, "hotelling", "look paired"),
        (repeats, "hotelling", "copies of others"),
        (a_setting, "hotelling", "a constant of each run"),
        (lambda rng: rng.normal(size=(2, 20, 2)), cj.methods.Hotelling(permutations=10), "never reject"),
        (lambda rng: rng.normal(size=(2, 4, 1)), "c2st_knn", "too few to reject"),
    ],
)
def test_the_same_data_get_the_same_notes_and_warnings(draw, method, words, rng):
    x, y = draw(rng)
    single = said(lambda: cj.two_sample_test(x, y, method, rng=0))
    assert any(words in message for message in single)
    assert said(lambda: cj.k_sample_test({"x": x, "y": y}, method, rng=0)) == single
    assert said(lambda: cj.batch_test(x[None], y[None], method, rng=0)) == single
    assert said(lambda: cj.batch_test([pd.DataFrame(x)], [pd.DataFrame(y)], method, rng=0)) == single


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("name", ["hotelling", "ks", pytest.param("c2st_knn", marks=pytest.mark.costly)])
def test_a_trial_of_a_study_is_the_test_that_a_user_calls(name, paired):
    if paired and name == "ks":
        name = cj.methods.PermutationTest(lambda x, y: (y - x).mean())

    def tied(rng, n, m):
        return rng.poisson(2, n).astype(float), rng.poisson(2 + 3 * rng.random(), m).astype(float)

    found = study(cj.problems.NumpySampler(tied, paired=paired), name, n=120, trials=8, rng=5).pvalues[0]
    xs, ys = zip(*(tied(np.random.default_rng(key), 120, 120) for key in trial_keys(5, np.arange(8))[0]), strict=True)
    np.testing.assert_allclose(cj.batch_test(list(xs), list(ys), name, paired=paired, rng=5).pvalue, found, rtol=1e-4)
    assert cj.two_sample_test(xs[0], ys[0], name, paired=paired, rng=5).pvalue == pytest.approx(found[0], rel=1e-4)
    assert name != "ks" or found.min() < 1e-6


def test_permutations_are_added_only_where_the_level_needs_them():
    assert [permutations_for(level, 999) for level in (0.05, 0.002, 0.001, 1e-4)] == [999, 999, 4999, 49_999]
    assert permutations_for(1e-9, 999) == MOST_ADDED_PERMUTATIONS
    assert permutations_for(1e-4, 99_999) == 99_999


@pytest.mark.costly
def test_features_and_pairs_get_permutations_by_one_policy(rng):
    # Both make 28 tests, so a level of 0.05 / 28 needs 2,999 permutations for a p-value at the floor.
    x, y = rng.normal(size=(2, 20, 28))
    y[:, 0] += 9
    by_feature = cj.feature_tests(x, y, "hotelling", rng=0).pvalue
    by_pair = cj.k_sample_test([y[:, i] for i in range(8)], "hotelling", rng=0).pairwise.pvalue
    for pvalues in (by_feature, by_pair):
        assert pvalues.iloc[0] == 1 / 3000
        assert pvalues.iloc[-1] == round(pvalues.iloc[-1], 3)
    with pytest.warns(UserWarning, match="never reject"):
        assert cj.feature_tests(x, y, cj.methods.Hotelling(permutations=199), rng=0).pvalue.iloc[0] == 1 / 200


@pytest.mark.parametrize("classifier", ["knn", make_pipeline(LogisticRegression())], ids=["jax", "sklearn"])
def test_a_fitted_model_is_plain_data_in_the_users_units(classifier, rng):
    samples = Samples(*(1e9 + 1e3 * rng.normal([[[0]], [[5]]], size=(2, 60, 1))))
    test = set_up(cj.inference.choice.as_classifier_test(classifier), samples.shape)
    fitted, ends = Fitted.of(test, run_quietly(test, samples, 0), samples.shape), np.array([[1e9], [1e9 + 5e3]])
    like_x, like_y = fitted.score(ends)
    assert like_x < 0 < like_y
    assert not any(
        np.shares_memory(leaf, samples.x) for leaf in jax.tree.leaves(fitted.model) if isinstance(leaf, np.ndarray)
    )
    assert pickle.loads(pickle.dumps(fitted)).score(ends).tolist() == [like_x, like_y]


def test_cross_fitting_scores_each_row_by_the_fit_that_held_it_out():
    class Sum:
        def __init__(self, training):
            self.score = lambda rows: rows[:, 0] + 10 * training.sum()

    folds = [
        Fold(np.array([2, 3]), np.array([0, 1])),
        Fold(np.array([0, 1]), np.array([2])),
        Fold(np.array([0]), np.array([3])),
    ]
    scores, _ = cross_fit(lambda training: Sum(training) if len(training) > 1 else None, np.arange(4)[:, None], folds)
    np.testing.assert_array_equal(scores, [50, 51, 12, np.nan])
