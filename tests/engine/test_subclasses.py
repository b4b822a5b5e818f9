"""A user's subclass of a built-in runs its own code."""

import jax.numpy as jnp
import pytest
from support import study

import c2st_jax as cj


class WithSquares(cj.problems.MeanShift):
    def sample(self, key, n, m):
        return tuple(jnp.hstack([rows, rows**2]) for rows in super().sample(key, n, m))


class Counting(cj.methods.Hotelling):
    def __call__(self, key, x, y, *, groups=None):
        return cj.Outcome(statistic=x.size + y.size, log_pvalue=0.0)


def test_its_own_sample_and_call_get_exact_shapes():
    assert study(WithSquares(), Counting(), n=[10, 11], m=20, trials=2).statistics.tolist() == [[60, 60], [62, 62]]


def test_overriding_what_is_no_longer_called_is_an_error():
    problem = type("Mine", (cj.problems.MeanShift,), {"_draw": None})()
    method = type("Mine", (cj.methods.Hotelling,), {"_test": None})()
    for given in ((problem, "hotelling"), (cj.problems.MeanShift(), method)):
        with pytest.raises(TypeError, match=r"Mine overrides _.*no longer called"):
            study(*given, n=20)
