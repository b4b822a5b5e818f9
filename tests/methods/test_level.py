"""Every default p-value holds its level. The full grid is slow; one corner of it always runs."""

import pytest
from support import DISTINCT, MODERN, MULTIVARIATE, features_for, fewest_rejections, holds_level, null_laws, study

import c2st_jax as cj
from c2st_jax.core.fields import pytree

NAMES = cj.methods.NAMES
# The last three are at the edges of capacities: just below, just above, and just above with unequal sizes.
SIZES = [(20, 20), (200, 200), (500, 30), (256, 256), (257, 256), (40, 473)]
LARGE = [2000, 5000, 10_000]
CHECKS = len(NAMES) * (3 * len(SIZES) + len(LARGE))
COSTLY = ("auto", "c2st_knn", "mmd_quadratic", "energy", "c2st_trees", *MODERN)
# A shift that each method finds only some of the time at 200 rows, and its power in 4,000 trials with seed 777.
POWERS = {
    "auto": (0.3, 0.644),
    "c2st_nn": (0.5, 0.462),
    "c2st_score": (0.4, 0.427),
    "c2st_knn": (0.5, 0.504),
    "c2st_trees": (0.5, 0.473),
    "mmd_linear": (1.2, 0.954),
    "mmd_quadratic": (0.4, 0.575),
    "me": (0.5, 0.514),
    "me_grid": (0.5, 0.685),
    "scf": (0.5, 0.451),
    "scf_grid": (0.6, 0.719),
    "ks": (0.25, 0.538),
    "kuiper": (0.3, 0.461),
    "mann_whitney": (0.25, 0.686),
    "hotelling": (0.25, 0.591),
    "energy": (0.3, 0.733),
}


def null_pvalues(method, d, n, m):
    return study(null_laws(d), method, n=n, m=m, sweep={"law": [0.0, 1.0, 2.0]}, trials=2000).pvalues


def default(name):
    return cj.methods.by_name(name, permutations=199, **{"steps": 3} if name == "mmd_deep" else {})


def marks_of(name, size):
    if size == (20, 20) and name in DISTINCT:
        return [pytest.mark.costly] if name in MODERN else []
    return [pytest.mark.slow, *[pytest.mark.sampled] * (size == (200, 200) and name not in MODERN)]


@pytest.mark.parametrize(
    ("name", "size"), [pytest.param(n, s, marks=marks_of(n, s)) for s in SIZES for n in NAMES], ids=str
)
def test_level(name, size):
    gaussian, lognormal, binary = null_pvalues(default(name), features_for(name), *size)
    for law, pvalues in {"gaussian": gaussian, "lognormal": lognormal, "binary": binary}.items():
        print(f"level {name} {size} {law} {(pvalues <= 0.05).mean():.4f} {(pvalues <= 0.01).mean():.4f}")
        assert holds_level(pvalues, CHECKS), law
    if size == (200, 200):
        for alpha in (0.05, 0.01):
            rejections = (gaussian <= alpha).sum() + (lognormal <= alpha).sum()
            assert rejections / 2 >= fewest_rejections(2000, alpha / 2, 2 * len(NAMES)), "too conservative"


@pytest.mark.slow
@pytest.mark.parametrize("runner", ["numpy"], indirect=True)
@pytest.mark.parametrize(
    ("name", "size"),
    [
        pytest.param(n, s, marks=[pytest.mark.sampled] * (s == SIZES[0] and n not in MODERN))
        for s in SIZES[:3]
        for n in NAMES
    ],
    ids=str,
)
def test_level_of_single_calls(name, size, runner):
    """NumPy pads nothing, so the edges of the capacities mean nothing to it."""
    laws = {"law": [0.0, 1.0, 2.0]}
    options = {"n": size[0], "m": size[1], "trials": 500, "workers": 1, "rng": 2}
    found = study(null_laws(features_for(name)), default(name), sweep=laws, **options).pvalues
    print(f"level on NumPy {name} {size}", *(f"{rate:.4f}" for rate in (found <= 0.05).mean(1)))
    assert all(holds_level(pvalues, CHECKS) for pvalues in [*found, found.ravel()])


@pytest.mark.slow
@pytest.mark.parametrize("size", SIZES[:3], ids=str)
@pytest.mark.parametrize("name", MULTIVARIATE)
def test_level_with_one_feature(name, size):
    for law, pvalues in enumerate(null_pvalues(default(name), 1, *size)):
        print(f"level {name} {size} one feature, law {law} {(pvalues <= 0.05).mean():.4f}")
        assert holds_level(pvalues, CHECKS), law


@pytest.mark.slow
@pytest.mark.parametrize("n", LARGE)
@pytest.mark.parametrize("name", NAMES)
def test_level_on_large_samples(name, n):
    if 2 * n > (getattr(default(name), "max_rows", None) or 2 * n):
        pytest.skip("These rows are past the method's limit.")
    problem = cj.problems.GaussianNull(features_for(name))
    pvalues = study(problem, default(name), n=n, trials=200 if name in COSTLY else 2000).pvalues[0]
    print(f"level {name} {n} gaussian {(pvalues <= 0.05).mean():.4f} {(pvalues <= 0.01).mean():.4f}")
    assert holds_level(pvalues, CHECKS)


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize("name", POWERS)
def test_power_floor(name):
    """A loss of 0.08 in power fails this nine times in ten."""
    shift, power = POWERS[name]
    floor = power - 3 * (power * (1 - power) / 4000) ** 0.5
    found = study(cj.problems.MeanShift(features_for(name), shift), default(name), n=200, trials=2000)
    assert found.table.rejections.item() >= fewest_rejections(2000, floor, len(NAMES))


@pytree
class ScoresItsTrainingRows(cj.methods.NeuralC2ST):
    def test(self, key, batch):
        log_odds = self.log_odds(self.train(key, batch).model, batch.rows, batch.total)
        return self._judge(key, batch.with_rows(log_odds[:, None]), {})


@pytest.mark.costly
def test_scoring_the_training_rows_fails_the_same_check():
    gaussian, lognormal, _ = null_pvalues(ScoresItsTrainingRows(), 2, 20, 20)
    assert not holds_level(gaussian, CHECKS)
    assert not holds_level(lognormal, CHECKS)
