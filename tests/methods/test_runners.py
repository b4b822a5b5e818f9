"""One source has two runners. They give the same test, and the shapes alone choose between them."""

import ast
import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from support import (
    DISTINCT,
    FOR_EVERY_DESIGN,
    MODERN,
    MULTIVARIATE,
    RANK_TESTS,
    UNIVARIATE,
    compiling,
    features_for,
    quick_only,
    short,
)

import c2st_jax as cj
from c2st_jax.core import runners
from c2st_jax.core.designs import PAIRED, Independent, Stratified, design_of_samples
from c2st_jax.core.fields import with_fields
from c2st_jax.core.primitives import as_key
from c2st_jax.engine import numpy_runner
from c2st_jax.kit import xp
from c2st_jax.numerics import permutations

pytestmark = [pytest.mark.cpu, pytest.mark.chooses_runner, pytest.mark.filterwarnings("ignore::UserWarning")]


def samples(name, seed, n=60, m=50):
    """Three kinds of data in one shape: normal, skewed, and with ties. The p-values are far from the floor."""
    rng, d = np.random.default_rng(seed), features_for(name)
    x, y = rng.normal(size=(n, d)), rng.normal(0.1, 1.05, size=(m, d))
    # On a grid many neighbours are equally far, and rounding would choose among them.
    decimals = 9 if name in ("c2st_knn", "edge_count", "neighbours") else 1
    return [(x, y), (np.exp(x), np.exp(y)), (x.round(decimals), y.round(decimals))][seed % 3]


def thirds(rows):
    return np.arange(len(rows)) // 2 % 3


def twos(x, y):
    return np.arange(len(x)) // 2, len(x) + np.arange(len(y)) // 2


CALLS = {
    "independent": lambda x, y, method: cj.two_sample_test(x, y, method, rng=3),
    "groups": lambda x, y, method: cj.two_sample_test(x, y, method, groups=twos(x, y), rng=3),
    "pairs": lambda x, y, method: cj.two_sample_test(x[: len(y)], y, method, paired=True, rng=3),
    "strata": lambda x, y, method: cj.two_sample_test(x, y, method, strata=(thirds(x), thirds(y)), rng=3),
    "several": lambda x, y, method: cj.k_sample_test([x, y[:20], y[20:]], method, rng=3),
    "joint": lambda x, y, method: cj.independence_test(x[: len(y)], y, method, rng=3),
}
TAKERS = {"independent": cj.methods.NAMES, "groups": DISTINCT, "joint": MULTIVARIATE}
CASES = [(design, name) for design in CALLS for name in TAKERS.get(design, FOR_EVERY_DESIGN)]
COSTLY = [("groups", "ks"), ("groups", "me"), ("joint", "auto"), ("joint", "energy"), ("joint", "c2st_knn")]
COSTLY += [(design, name) for design in ("pairs", "strata", "several") for name in ("auto", "energy", "c2st_knn")]


def assert_runners_agree(call, name):
    for seed in range(3):
        on_numpy = call(*samples(name, seed))
        with compiling():
            compiled = call(*samples(name, seed))
        # A network's kinks start on rows, so one rounding error decides a gradient. Its scores run from -1 to 1.
        statistic_error, pvalue_error = (3e-4, 0.04) if name == "c2st_score" else (1e-5, 0.0031)
        assert on_numpy.statistic == pytest.approx(compiled.statistic, rel=2e-3, abs=statistic_error)
        # Other permutations would move the p-value by about 0.02. Rounding moves it by a permutation or two.
        assert on_numpy.pvalue == pytest.approx(compiled.pvalue, abs=pvalue_error)
        assert on_numpy.permutations == compiled.permutations
        assert list(on_numpy.details) == list(compiled.details)
        for detail, value in compiled.details.items():
            np.testing.assert_allclose(on_numpy.details[detail], value, rtol=5e-3, atol=1e-3, err_msg=detail)


@pytest.mark.parametrize("case", quick_only(CASES, CASES[: len(cj.methods.NAMES)], COSTLY), ids=" ".join)
def test_both_runners_give_the_same_test(case):
    design, name = case
    assert_runners_agree(lambda x, y: CALLS[design](x, y, short(name)), name)


VARIANTS = {
    **{f"{name} {null}": (name, {"null": null}) for name in RANK_TESTS for null in ("asymptotic", "permutation")},
    "ks exact": ("ks", {"null": "exact"}),
    "hotelling asymptotic": ("hotelling", {"null": "asymptotic"}),
    "median": ("mmd_quadratic", {"bandwidth": "median", "kernel": "laplace"}),
    "full matrix": ("me", {"full_matrix": True, "null": "asymptotic"}),
    "per feature": ("scf", {"per_feature": True, "n_locations": 2, "ridge": 0.01}),
    "given locations": ("me", {"init_locations": [[0, 0], [1, 1]], "bandwidth": 2, "learning_rate": 0.2}),
    "deep": ("c2st_score", {"hidden": (12, 8), "weight_decay": 2.0, "learning_rate": 0.01, "batch_size": 16}),
    "stumps": ("c2st_trees", {"depth": 1, "trees": 7, "statistic": "score", "train_fraction": 0.7}),
}


@pytest.mark.parametrize("variant", quick_only(VARIANTS, [], ["deep", "given locations", "kuiper permutation"]))
def test_both_runners_read_the_same_fields(variant):
    name, fields = VARIANTS[variant]
    assert_runners_agree(lambda x, y: cj.two_sample_test(x, y, with_fields(short(name), fields), rng=3), name)


@pytest.mark.parametrize("name", quick_only(["auto", "hotelling", "me", "c2st_trees"], ["hotelling"], ["auto"]))
def test_both_runners_give_the_same_explanation(name):
    """The witness of `auto` is a gradient, which NumPy takes by its own means."""
    x, y = samples(name, 0)

    def explained():
        return cj.two_sample_test(x, y * [1, 2], short(name), rng=3).explain(2, progress=False)

    on_numpy = explained()
    with compiling():
        compiled = explained()
    scores = (found.rows.rename_axis("place").sort_values(["sample", "place"]).score for found in (on_numpy, compiled))
    gaps = np.abs(np.subtract(*map(np.asarray, scores)))
    # Some features of `auto` are steps, and rounding may put a row or two on either side of one.
    assert (gaps > 0.02).sum() <= (3 if name == "auto" else 0)
    assert gaps.max() <= 0.1
    if name == "auto":
        np.testing.assert_allclose(on_numpy.differences.share, compiled.differences.share, atol=0.005)


DESIGNS = {
    "independent": Independent(),
    "groups": Independent(4),
    "pairs": PAIRED,
    "strata": Stratified.of((80, 40, 80), (40, 120, 40)),
    "several": design_of_samples([200, 50, 150]).contrasting(1),
}


@pytest.mark.parametrize("kind", DESIGNS)
def test_both_runners_draw_the_very_same_permutations(kind):
    """NumPy's batch has no padding, and its blocks are of another size."""

    def draws(key, batch, size):
        key, units = as_key(key), 400 // batch.group
        labels = permutations.relabellings(key, batch, 99, size).reshape(-1, 100)[:units]
        signs = permutations.flipped_sums(key, xp.eye(batch.capacity, 400, dtype=xp.float32), 400, 99)
        pairings = permutations.draw_pairings(key, batch.total, batch.capacity, 999)
        partners = pairings.partners(pairings.order[None], pairings.shift[None], xp.arange(400)[:, None])
        return labels, batch.shuffled(key).rows[:400], signs, partners

    key, rows, design = np.uint32([7, 9]), np.arange(1024, dtype=np.float32)[:, None], DESIGNS[kind]
    compiled = jax.jit(draws, static_argnums=2)(key, cj.Batch(rows, (200, 200), design=design.padded(1024)), 64)
    with runners.running_on_numpy():
        on_numpy = draws(key, cj.Batch(rows[:400], (200, 200), design=design), 100)
    for ours, theirs in zip(on_numpy, compiled, strict=True):
        assert isinstance(ours, np.ndarray)
        np.testing.assert_array_equal(ours, theirs)


def every_small_call(x, y):
    """None of these trains."""
    for design, name in CASES:
        if not cj.methods.by_name(name).trains:
            columns = slice(1 if name in UNIVARIATE else None)
            result = CALLS[design](x[:, columns], y[:, columns], name)
            yield result
            if design in ("independent", "strata", "several") and name not in UNIVARIATE:
                yield result.explain(2, progress=False)
    yield cj.k_sample_test([x, y[:20], y[20:]]).pairwise
    yield cj.feature_tests(x, y)
    yield cj.c2st(x, y, LogisticRegression()).explain(2, progress=False)


NO_BACKEND = """
import sys, numpy as np, jax._src.xla_bridge as bridge, c2st_jax as cj
x, y = np.random.default_rng(0).normal(size=(2, 500, 3))
[cj.two_sample_test(x, y, name, rng=0) for name in ("auto", "hotelling", "energy", "c2st_knn")]
cj.two_sample_test(x[:, 0], y[:, 0], "ks")
print(sorted({"scipy.special", "scipy.stats", "scipy.sparse", "optax", "matplotlib"} & set(sys.modules)))
from test_runners import every_small_call
print(len(list(every_small_call(x[:60], y[:50]))), len(bridge._backends))
cj.c2st(x[:60], y[:50], epochs=1)
print(len(bridge._backends) > 0)
"""


def test_a_small_call_starts_no_backend_unless_it_trains():
    """A GPU's memory is taken only once its backend has started. The quickest tests import nothing slow either."""
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    command = [sys.executable, "-W", "ignore", "-c", NO_BACKEND]
    imported, small, trained = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}).splitlines()
    calls, backends = map(int, small.split())
    assert (imported, calls > 70, backends, trained) == (b"[]", True, 0, b"True")


def test_no_array_widens_to_64_bits(rng):
    """A float64 array doubles the work, and its bits read as two integers."""
    wide = set()

    def watch(frame, event, returned):
        is_ours = event == "return" and "c2st_jax" in frame.f_code.co_filename and runners.on_numpy()
        if is_ours and getattr(returned, "dtype", None) == np.float64 and np.size(returned) > 8:
            wide.add(frame.f_code.co_qualname)

    x, y = rng.normal(size=(60, 6)), rng.normal(size=(50, 6))
    sys.setprofile(watch)
    try:
        for design, name in CASES:
            if not cj.methods.by_name(name).trains:
                method, columns = cj.methods.by_name(name, permutations=19), slice(1 if name in UNIVARIATE else None)
                CALLS[design](x[:, columns], y[:, columns], method)
    finally:
        sys.setprofile(None)
    assert wide == set()


def changes_in_place(source):
    """The names that code changes by `+=` and its kin."""
    return {ast.unparse(node.target) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.AugAssign)}


def test_the_source_changes_no_array_in_place():
    assert changes_in_place("sums += block") == {"sums"}
    paths = (path for path in Path(cj.__file__).parent.rglob("*.py") if path.name != "primitives.py")
    sources = {path.stem: path.read_text("utf-8") for path in paths}
    changed = {(stem, name) for stem, text in sources.items() if " xp." in text for name in changes_in_place(text)}
    # None of these is an array of a runner.
    counts_and_dicts = {"size", "room", "joint", "marks", "expected", "details", "places", "families"}
    assert {(stem, name) for stem, name in changed if name not in counts_and_dicts} == {("random", "state")}


def test_a_witness_scores_no_rows(rng):
    x, y = rng.normal(size=(2, 40, 2))
    for name in ("auto", "c2st_knn"):
        assert cj.two_sample_test(x, y, name, rng=0).explain(2).witness(x[:0]).shape == (0,)


def test_only_the_training_loop_compiles_and_the_judges_fields_share_it(compiled, rng):
    x, y = rng.normal(size=(2, 60, 2))
    for fields in ({}, {"statistic": "score", "permutations": 99}, {"epochs": 3, "learning_rate": 0.1}):
        assert cj.c2st(x, y + 9, **fields).accuracy > 0.9
    assert cj.c2st(x[:50], y[:55] + 9).accuracy > 0.9
    assert [program.key[1] for program in compiled] == ["_descend"]


def test_a_batch_and_a_large_call_compile(compiled, rng):
    x, y = rng.normal(size=(2, 20, 1))
    single = cj.two_sample_test(x, y, "hotelling", rng=0)
    assert not compiled
    assert cj.batch_test([x], [y], "hotelling", rng=0).pvalue[0] == single.pvalue
    assert len(compiled) == 1
    assert cj.two_sample_test(*rng.normal(size=(2, 100_000)), "hotelling", permutations=1999).ok
    assert len(compiled) == 2
    assert cj.two_sample_test(x, y, "hotelling", rng=0).statistic == single.statistic  # What is stored has no say.


@pytest.mark.parametrize("name", cj.methods.NAMES)
def test_ordinary_sizes_run_on_numpy_and_huge_ones_do_not(name):
    method, d = cj.methods.by_name(name), 1 if name in UNIVARIATE else 10
    rows = 1000 if name in MODERN else 2000
    assert numpy_runner.suits_numpy([(method, cj.Shape(rows, rows, d), 1)])
    assert not numpy_runner.suits_numpy([(method, cj.Shape(2000, 2000, d), 1000)])
    assert not numpy_runner.suits_numpy([(method, cj.Shape(10**6, 10**6, d), 1)])


@cj.pytree
class Gap(cj.kit.PermutationMethod):
    def statistic(self, rows, contrast):
        return xp.abs(contrast @ rows).max()


@cj.pytree
class QuickGap(Gap):
    def numpy_seconds(self, shape):
        return 1e-7 * (shape.n + shape.m) * self.permutations


def test_a_users_code_is_compiled_unless_it_says_that_it_need_not_be(compiled):
    x, y = samples("auto", 0)
    quick = cj.two_sample_test(x, y, QuickGap(), rng=0)
    assert not compiled
    plain = cj.two_sample_test(x, y, Gap(), rng=0)
    assert len(compiled) == 1
    assert (quick.statistic, quick.pvalue) == pytest.approx((plain.statistic, plain.pvalue), rel=1e-4)
    with_a_kernel = dataclasses.replace(cj.methods.QuadraticMMD(), kernel=lambda a, b: a @ b)
    assert not numpy_runner.suits_numpy([(with_a_kernel, cj.Shape(20, 20, 2), 1)])


AWKWARD = {
    "nan": lambda x: np.where(np.arange(len(x))[:, None] == 3, np.nan, x),
    "all nan": lambda x: x * np.nan,
    "infinite": lambda x: np.where(np.arange(len(x))[:, None] == 3, np.inf, x),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("fault", AWKWARD)
def test_data_that_are_not_finite_fail_quietly(fault):
    """NumPy raises or warns at much that JAX lets pass."""
    for design, name in CASES:
        x, y = samples(name, 0)
        method, options = short(name), {"nan_policy": "propagate"}
        if design == "independent":
            assert not cj.two_sample_test(AWKWARD[fault](x), y, method, **options).ok, name
        elif design == "joint" and not method.trains:
            assert not cj.independence_test(AWKWARD[fault](x)[:50], y, method, **options).ok, name
