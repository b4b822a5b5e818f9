"""A user's subclass of a built-in runs its own code."""

import jax.numpy as jnp
import pytest
from support import study

import c2st_jax as cj
from c2st_jax.methods import Hotelling


class WithSquares(cj.problems.MeanShift):
    def sample(self, key, n, m):
        return tuple(jnp.hstack([rows, rows**2]) for rows in super().sample(key, n, m))


class Counting(Hotelling):
    def __call__(self, key, x, y, *, groups=None):
        return cj.Outcome(statistic=x.size + y.size, log_pvalue=0.0)


def test_its_own_sample_and_call_get_exact_shapes():
    assert study(WithSquares(), Counting(), n=[10, 11], m=20, trials=2).statistics.tolist() == [[60, 60], [62, 62]]


@pytest.mark.parametrize("name", ["test", "run", "__call__"])
def test_its_own_code_is_not_trusted_with_pairs_even_from_a_mixin(name):
    own = {name: getattr(Counting, name)}
    for mine in (type("Mine", (Hotelling,), own), type("Mine", (type("Mixin", (), own), Hotelling), {})):
        with pytest.raises(ValueError, match="cannot test pairs"):
            study(cj.problems.PairedShift(), mine(), n=20)


def test_its_own_call_cannot_claim_strata_that_it_never_sees():
    with pytest.raises(TypeError, match=r"Mine.*__call__.*Override test"):
        type("Mine", (Counting,), {"schemes": ("independent", "strata")})


def test_overriding_what_is_no_longer_called_is_an_error():
    problem = type("Mine", (cj.problems.MeanShift,), {"_draw": None})()
    method = type("Mine", (Hotelling,), {"_test": None})()
    for given in ((problem, "hotelling"), (cj.problems.MeanShift(), method)):
        with pytest.raises(TypeError, match=r"Mine overrides _.*no longer called"):
            study(*given, n=20)
