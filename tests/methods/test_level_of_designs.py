"""Pairs, strata and several samples hold their level, on nulls built to break the plain test."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from support import FOR_EVERY_DESIGN, fewest_rejections, holds_level, quick_only, study

import c2st_jax as cj
from c2st_jax.core.fields import pytree, traced
from c2st_jax.problems import PairedShift, SeveralSamples, StratifiedShift

SIZES = [(20, 20), (200, 200), (500, 30), (256, 256), (257, 256), (40, 473)]
LARGE = [2000, 5000, 10_000]
CHECKS = 3 * len(FOR_EVERY_DESIGN) * (3 * len(SIZES) + len(LARGE))


def under_three_laws(kind):
    """The problem with Gaussian (0), lognormal (1) or binary (2) values."""

    @pytree
    class WithLaw(kind):
        law: float = traced(default=0.0)

        def draw(self, key, n, m, capacity):
            z = super().draw(key, n, m, capacity)
            return jnp.select([self.law == 0, self.law == 1], [z, jnp.exp(z)], z > 1.645)

    return WithLaw


NULLS = {
    "pairs": under_three_laws(PairedShift)(d=2, shift=0.0, correlation=0.99),
    "opposed pairs": under_three_laws(PairedShift)(d=2, shift=0.0, correlation=-0.9),
    "strata": under_three_laws(StratifiedShift)(d=2, shift=0.0, imbalance=10.0),
    "several": under_three_laws(SeveralSamples)(samples=4, shift=0.0),
}


def default(name):
    return cj.methods.by_name(name, permutations=199)


def assert_level(scheme, name, n, m):
    trials = 2000 if n + m < 100 else 1000
    found = study(NULLS[scheme], default(name), n=n, m=m, sweep={"law": [0.0, 1.0, 2.0]}, trials=trials).pvalues
    for law, pvalues in zip(("gaussian", "lognormal", "binary"), found, strict=True):
        print(f"level {scheme} {name} {n, m} {law} {(pvalues <= 0.05).mean():.4f} {(pvalues <= 0.01).mean():.4f}")
        assert holds_level(pvalues, CHECKS), law
    if (n, m) == (200, 200):
        assert (found[:2] <= 0.05).sum() / 2 >= fewest_rejections(trials, 0.025, CHECKS), "too conservative"


@pytest.mark.parametrize("name", quick_only(FOR_EVERY_DESIGN, ["hotelling"], ["c2st_knn"]))
@pytest.mark.parametrize("scheme", ["opposed pairs", "strata", "several"])
def test_level_on_few_rows(scheme, name):
    assert_level(scheme, name, 20, 30 if scheme == "several" else 20)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "n", "m"),
    [
        *(("pairs", n, n) for n in (20, 200, 256, 257)),
        ("opposed pairs", 200, 200),
        *(("strata", n, m) for n, m in SIZES[1:]),
        # The first sample has n rows, and the other three m each.
        *(("several", n, m) for n, m in [(200, 200), (500, 10), (128, 128), (129, 128), (12, 167)]),
    ],
)
@pytest.mark.parametrize("name", FOR_EVERY_DESIGN)
def test_level(scheme, name, n, m):
    assert_level(scheme, name, n, m)


@pytest.mark.slow
@pytest.mark.parametrize("runner", ["numpy"], indirect=True)
@pytest.mark.parametrize("n", [20, 100])
@pytest.mark.parametrize("scheme", ["opposed pairs", "strata", "several"])
@pytest.mark.parametrize("name", FOR_EVERY_DESIGN)
def test_level_of_single_calls(name, scheme, n, runner):
    found = study(
        NULLS[scheme], default(name), n=n, sweep={"law": [0.0, 1.0, 2.0]}, trials=400, workers=1, rng=2
    ).pvalues
    print(f"level on NumPy {scheme} {name} {n}", *(f"{rate:.4f}" for rate in (found <= 0.05).mean(1)))
    assert all(holds_level(pvalues, CHECKS) for pvalues in [*found, found.ravel()])


@pytest.mark.slow
@pytest.mark.parametrize("rows", LARGE)
@pytest.mark.parametrize("scheme", ["pairs", "strata", "several"])
@pytest.mark.parametrize("name", FOR_EVERY_DESIGN)
def test_level_on_large_samples(scheme, name, rows):
    n, trials = rows // 2 if scheme == "several" else rows, 2000 if name == "hotelling" else 100
    pvalues = study(NULLS[scheme], default(name), n=n, trials=trials).pvalues[0]
    print(f"level {scheme} {name} {rows} gaussian {(pvalues <= 0.05).mean():.4f} {(pvalues <= 0.01).mean():.4f}")
    assert holds_level(pvalues, CHECKS)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["opposed pairs", "strata", "several"])
@pytest.mark.parametrize("kind", ["selected", "estimator"])
def test_level_of_the_classifier_tests_that_have_no_name(kind, scheme):
    if kind == "selected":
        method = cj.methods.SelectedC2ST(statistic="score", permutations=199)
    else:
        method = pytest.importorskip("sklearn.linear_model").LogisticRegression()
    assert holds_level(study(NULLS[scheme], method, n=40, trials=1000).pvalues[0], 6)


@pytest.mark.parametrize("name", quick_only(FOR_EVERY_DESIGN, [], ["hotelling"]))
def test_the_plain_test_fails_the_strata_check(name):
    plain = dataclasses.replace(NULLS["strata"], stratified=False)
    assert not holds_level(study(plain, default(name), n=20, trials=2000).pvalues[0], CHECKS)


@pytest.mark.parametrize("name", quick_only(["auto", "mmd_quadratic", "energy", "hotelling"], ["hotelling"]))
def test_the_plain_test_fails_on_opposed_pairs(name):
    plain = dataclasses.replace(NULLS["opposed pairs"], paired=False)
    assert not holds_level(study(plain, default(name), n=20, trials=2000).pvalues[0], CHECKS)


def clusters(rng, groups):
    """Runs of four rows that nearly repeat, and their labels."""
    labels = np.arange(groups).repeat(4)
    return rng.normal(size=(groups, 2))[labels] + 0.2 * rng.normal(size=(len(labels), 2)), labels


def in_groups(scheme, rng, name, labelled):
    (x, labels), (y, _), (z, _) = (clusters(rng, 24) for _ in range(3))
    options = {"rng": rng, "permutations": 199} | ({} if labelled else {"independent": True})
    if scheme == "pairs":
        return cj.two_sample_test(
            z + x, z + y, name, paired=True, groups=(labels, labels) if labelled else None, **options
        )
    if scheme == "several":
        return cj.k_sample_test(
            [x, y, z], name, groups=[labels, labels + 24, labels + 48] if labelled else None, **options
        )
    strata, groups = (labels < 6, labels < 18), (labels, labels + 24) if labelled else None
    return cj.two_sample_test(
        x + 3 * strata[0][:, None], y + 3 * strata[1][:, None], name, strata=strata, groups=groups, **options
    )


@pytest.mark.filterwarnings("ignore:.*serially correlated", "ignore:.*repeated")
@pytest.mark.parametrize("name", quick_only(FOR_EVERY_DESIGN, [], ["hotelling"]))
@pytest.mark.parametrize("scheme", quick_only(["pairs", "strata", "several"], ["pairs"]))
def test_level_with_groups_which_the_test_of_rows_fails(scheme, name, rng):
    labelled, ignored = ([in_groups(scheme, rng, name, each).pvalue for _ in range(400)] for each in (True, False))
    assert holds_level(labelled, CHECKS)
    assert not holds_level(ignored, CHECKS)
