"""Copied and shared rows count once, and ties in discrete data are no copies."""

import numpy as np
import pandas as pd
import pytest

import c2st_jax as cj
from c2st_jax.data.copies import are_the_same_rows, copied_units, find_copies
from c2st_jax.data.pairing import pairing_warning
from c2st_jax.data.samples import Samples

IID = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "cauchy": lambda rng, shape: rng.standard_cauchy(shape),
    "rounded": lambda rng, shape: rng.normal(size=shape).round(1),
    "finely rounded": lambda rng, shape: rng.normal(size=shape).round(2),
    "binary": lambda rng, shape: rng.integers(2, size=shape),
    "rare binary": lambda rng, shape: rng.random(shape) < 0.01,
    "counts": lambda rng, shape: rng.poisson(3, shape),
    "log counts": lambda rng, shape: np.log1p(rng.geometric(0.05, shape)),
    "one-hot": lambda rng, shape: np.eye(shape[1])[rng.integers(shape[1], size=shape[0])],
    "zero-inflated": lambda rng, shape: rng.exponential(size=shape) * (rng.random(shape) < 0.1),
    "constant": lambda rng, shape: np.full(shape, 0.1),
    "float32": lambda rng, shape: rng.normal(1e4, 0.1, shape).astype(np.float32),
    "lookup": lambda rng, shape: np.sin(rng.integers(60, size=(shape[0], 1)) * np.arange(1, shape[1] + 1)),
    "huge": lambda rng, shape: rng.uniform(-1, 1, shape) * 1.7e308,
}


def copies_in(x, y):
    """The rows of x and of y that are repeats, and then those that are shared."""
    found = find_copies([x, y], np.random.default_rng(0))
    return [0] * 4 if found is None else [int(marks.sum()) for kind in found for marks in kind]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("law", IID)
def test_independent_rows_are_no_copies(rng, law):
    for n, m, d in [(1, 3, 1), (2, 2, 2), (6, 9, 1), (30, 30, 2), (200, 200, 1), (200, 50, 5), (60, 60, 50)] * 6:
        x, y = (IID[law](rng, (rows, d)).astype(float) for rows in (n, m))
        assert copies_in(x, y) == [0] * 4
        assert not are_the_same_rows(x, y)
        assert pairing_warning(Samples(x, y)) is None
        assert n != m or not copied_units([x, y]).any()


@pytest.mark.parametrize("law", ["rounded", "finely rounded", "binary", "counts", "log counts", "zero-inflated"])
@pytest.mark.parametrize("d", [1, 2, 5])
@pytest.mark.parametrize("n", [60, 500])
def test_ties_in_one_sample_alone_are_a_difference(rng, law, d, n):
    x = IID[law](rng, (n, d)).astype(float)
    assert copies_in(x, rng.normal(size=(n, d))) == copies_in(x, x + 1000) == [0] * 4


def test_partly_rounded_values_and_designed_grids_are_no_copies(rng):
    x, y = rng.normal(size=(2, 600, 1))
    x[:300] = x[:300].round(1)
    assert copies_in(rng.permutation(x), y) == [0] * 4
    grid = np.tile(np.indices((6, 5)).reshape(2, -1).T, (4, 1)).astype(float)
    assert copies_in(grid, grid + 0.5) == [0] * 4


@pytest.mark.parametrize("d", [1, 4])
@pytest.mark.parametrize("order", [lambda rng, rows: rows, lambda rng, rows: rng.permutation(rows)])
def test_rows_that_are_copied_ten_times(rng, d, order):
    x = order(rng, np.repeat(rng.normal(size=(50, d)), 10, axis=0))
    assert copies_in(x, rng.normal(size=(500, d))) == [450, 0, 0, 0]


@pytest.mark.parametrize("d", [1, 3])
def test_a_bootstrap_of_each_sample(rng, d):
    x, y = (rng.choice(rows, 300) for rows in rng.normal(size=(2, 300, d)))
    assert copies_in(x, y) == [300 - len(np.unique(x, axis=0)), 300 - len(np.unique(y, axis=0)), 0, 0]


def test_the_larger_sample_gives_up_shared_rows_unless_it_has_no_others(rng):
    pool = rng.normal(size=(560, 4))
    assert copies_in(pool[:250], pool[210:]) == [0, 0, 0, 40]
    *_, from_x, from_y = copies_in(pool, pool[:550])
    assert from_x + from_y == 550
    assert min(from_x, from_y) > 200


@pytest.mark.parametrize("name", ["me", "c2st_knn", "ks"])
def test_a_sample_does_not_differ_from_itself(name, rng):
    x = rng.normal(size=200)
    for y in (x, rng.permutation(x)):
        result = cj.two_sample_test(x, y, name, rng=0)
        assert (result.pvalue, result.log_pvalue) == (1, 0)
        assert "are those of x" in result.notes[0]


def test_copies_do_not_raise_the_bound_on_total_variation(rng):
    x, y = rng.normal(size=(2, 100, 3))
    once = cj.total_variation(x, y, rng=0)
    copied = cj.total_variation(np.tile(x, (5, 1)), np.tile(y, (5, 1)), rng=0)
    assert (copied.n, copied.estimate, copied.lower_bound) == (100, once.estimate, once.lower_bound)


def test_a_batch_is_taken_out_of_a_reference_that_holds_it(rng):
    rows = pd.DataFrame(rng.normal(size=(480, 3))).assign(month=np.arange(480) // 120)
    rows.loc[360:, 0] += 2
    whole, rest = (cj.drift_report(part, rows[360:].groupby("month"), rng=0) for part in (rows, rows[:360]))
    pd.testing.assert_frame_equal(whole.table, rest.table)
    assert "120 rows of the reference are also in another sample" in whole.notes[0]


@pytest.mark.parametrize("noise", [1e-9, 1e-3])
@pytest.mark.parametrize("shape", [(30, 3), (200, 1), (100, 300), (40_000, 3)])
def test_near_copies_get_a_warning(rng, shape, noise):
    x = rng.normal(size=shape)
    assert "near copies" in pairing_warning(Samples(x, rng.permutation(x + noise * rng.normal(size=shape))))


def test_any_memory_layout_is_left_untouched(rng):
    x = np.asfortranarray(rng.normal(size=(50, 6)))[:, ::2]
    x.flags.writeable = False
    assert are_the_same_rows(x, np.ascontiguousarray(x))


def test_copies_are_found_in_a_table_of_rounded_columns(rng):
    x, y = rng.normal(50, 10, (2, 100, 6)).round()
    assert copies_in(rng.permutation(np.tile(x, (4, 1))), y) == [300, 0, 0, 0]
