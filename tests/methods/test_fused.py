"""What `auto` reports beyond its p-value. The shared suites cover its level and its contract."""

import numpy as np
import pandas as pd
import pytest

import c2st_jax as cj


def changed(rng, **columns):
    x, y = (pd.DataFrame(rng.normal(size=(600, 6)), columns=list("abcdef")) for _ in "xy")
    return x, y.assign(**columns)


@pytest.mark.parametrize(
    ("change", "kind", "where"),
    [
        ({"c": lambda y: y.c + 0.5}, "location", "c"),
        ({"e": lambda y: 1.5 * y.e}, "spread", "e"),
        ({"d": lambda y: 0.6 * y.b + 0.8 * y.d}, "correlation", "b with d"),
    ],
)
def test_the_default_test_names_the_kind_of_difference_and_its_place(change, kind, where, rng):
    result = cj.two_sample_test(*changed(rng, **change), rng=0)
    assert (result.method, result.pvalue) == ("auto", 0.001)
    assert "the smallest that 999 permutations can give" in str(result)
    differences = result.explain().differences
    assert differences.share.sum() == pytest.approx(1, abs=1e-4)
    assert differences.set_index("kind")["where"].head(2)[kind] == where


def test_the_effect_size_is_the_shift_in_pooled_standard_deviations(rng):
    """Two blocks of rows are summed here, and more rows than the features are fitted to."""
    x, y = rng.normal(size=(2, 10_000))
    for shift in (0, 0.5):
        expected = shift / (1 + shift**2 / 4) ** 0.5
        assert cj.two_sample_test(x, y + shift, rng=0).effect_size == pytest.approx(expected, abs=5 * (2 / 1e4) ** 0.5)


def test_more_features_than_rows(rng):
    x, y = rng.normal(size=(2, 30, 200))
    y[:, 7] += 3
    assert cj.two_sample_test(x, y, rng=0).pvalue <= 0.005
    assert np.isfinite(cj.two_sample_test(x * 0, y * 0, rng=0).statistic)
