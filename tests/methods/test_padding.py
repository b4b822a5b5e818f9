"""Neither what fills the padding nor how much there is can change a result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import CLASSIC, DISTINCT, features_for, quick_only, short

import c2st_jax as cj
from c2st_jax.core.designs import INDEPENDENT, PAIRED, Stratified, design_of_samples
from c2st_jax.core.fields import with_fields
from c2st_jax.core.platform import on_cpu
from c2st_jax.core.problem import HostProblem
from c2st_jax.core.random import trial_keys
from c2st_jax.data.samples import Samples
from c2st_jax.engine.chunks import ChunkFunction, to_capacity
from c2st_jax.engine.reports import Outcomes
from c2st_jax.engine.stacking import flatten, stack
from c2st_jax.inference.run import run_quietly
from c2st_jax.methods.independence import for_independence
from c2st_jax.problems.joint import JointProblem

# Unequal either way, few rows, and a full capacity. With fewer, rounding would decide what a kernel learns.
SIZES, SIZES_FOR_RANKS = [(60, 50), (33, 120), (41, 41), (128, 128)], [(60, 50), (9, 120), (21, 45), (128, 128)]
VARIANTS = {
    "median": cj.methods.QuadraticMMD(bandwidth="median"),
    "fixed linear": cj.methods.LinearMMD(bandwidth=1.0, null="asymptotic"),
    "score": cj.methods.NeuralC2ST(epochs=2, statistic="score", hidden=(8, 8), batch_size=16),
    "selected": cj.methods.SelectedC2ST([cj.methods.KnnC2ST(k=3), cj.methods.NeuralC2ST(epochs=2)]),
    "exact ranks": cj.methods.MannWhitney(null="exact"),
}


def in_a_larger_batch(task, pairs, group=1, mixed=False, design=INDEPENDENT):
    """The outcomes in a batch of more than twice the usual capacity, with NaN for padding."""
    capacity = cj.Shape(128, 128, pairs[0][0].shape[1]).capacity(on_cpu()) * 5 // 2
    rows = np.stack([to_capacity(np.concatenate(pair), capacity) for pair in pairs])
    counts = np.array([[len(x), len(y)] for x, y in pairs], np.int32)
    rows[np.arange(capacity) >= counts.sum(1, keepdims=True)] = np.nan
    designs = jax.tree.map(lambda leaf: np.stack([leaf] * len(pairs)), design.in_groups(group).padded(capacity))
    arguments = (
        stack([task] * len(pairs)),
        trial_keys(0, np.zeros(len(pairs)))[1],
        cj.Batch(rows, tuple(counts.T), design=designs),
    )
    run = jax.jit(ChunkFunction(flatten(task)[1], len(pairs) if mixed else 1, Outcomes(), None, mixed))
    if mixed:
        return run(*arguments, len(pairs))
    each = (run(*jax.tree.map(lambda a, i=i: a[i : i + 1], arguments), 1) for i in range(len(pairs)))
    return jax.tree.map(lambda *parts: np.concatenate(parts), *each)


def assert_unchanged(task, pairs, group=1, mixed=False, design=INDEPENDENT):
    found = Outcomes().on_host(in_a_larger_batch(task, pairs, group, mixed, design), [task], None)
    usual = [run_quietly(task, Samples(x, y, design.in_groups(group)), 0) for x, y in pairs]
    assert np.isfinite(found.pvalue).all()
    # A network's kinks start on rows, so one rounding error decides a gradient, and can move its score by over 1%.
    rtol = 0.03 if isinstance(task, cj.methods.NeuralC2ST) and task.statistic == "score" else 0.01
    np.testing.assert_allclose(found.statistic, [each.statistic for each in usual], rtol=rtol, atol=1e-5)
    np.testing.assert_allclose(found.pvalue, [each.pvalue for each in usual], rtol=0.02, atol=0.0021)


def draws(rng, d, sizes=None):
    sizes = sizes or (SIZES_FOR_RANKS if d == 1 else SIZES)
    pairs = [(rng.normal(size=(n, d)), rng.normal(0.3, size=(m, d))) for n, m in sizes]
    return [
        tuple(np.float32(rows.round(1) if d == 1 and i % 3 == 0 else rows) for rows in p) for i, p in enumerate(pairs)
    ]


@pytest.mark.parametrize("name", quick_only(DISTINCT, ["c2st_nn", "mmd_quadratic", "ks"], set(CLASSIC) - {"scf"}))
def test_every_method(name, rng):
    assert_unchanged(short(name), draws(rng, features_for(name)))


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_other_fields(name, rng):
    assert_unchanged(VARIANTS[name], draws(rng, 1 if name == "exact ranks" else 6, [(40, 45), (14, 120), (20, 50)]))


@pytest.mark.parametrize("name", quick_only(DISTINCT, ["hotelling"]))
def test_groups(name, rng):
    # Rounding may flip one of a network's answers, and with groups that moves an accuracy's p-value by many steps.
    method = short("c2st_score" if name == "c2st_nn" else name)
    assert_unchanged(method, draws(rng, features_for(name), [(60, 50), (66, 120), (128, 128)]), group=2)


@pytest.mark.parametrize("name", quick_only(DISTINCT, ["c2st_nn"]))
def test_several_sizes_in_one_chunk_as_on_an_accelerator(name, rng):
    assert_unchanged(short(name), draws(rng, features_for(name)), mixed=True)


@pytest.mark.parametrize(
    "name", quick_only(["auto", "mmd_quadratic", "energy", "hotelling", "c2st_knn", "me", "mmd_linear"], ["hotelling"])
)
def test_independence(name, rng):
    tables = [
        np.float32(rng.normal(size=(rows, 3)) @ np.triu(np.full((3, 3), 0.2) + np.eye(3))) for rows in (70, 111, 256)
    ]
    assert_unchanged(for_independence(short(name), 1), [(rows, rows[:0]) for rows in tables])


DESIGNS = {
    "pairs": PAIRED,
    "strata": Stratified.of((30, 2, 18, 10), (8, 20, 6, 26)),
    "several": design_of_samples([60, 14, 46]),
}


@pytest.mark.parametrize("group", quick_only([1, 2], [1]))
@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize(
    "name",
    quick_only(
        ["auto", "mmd_quadratic", "energy", "hotelling", "c2st_score", "c2st_knn", "c2st_trees"], [], ["hotelling"]
    ),
)
def test_pairs_strata_and_several_samples(name, design, group, rng):
    assert_unchanged(short(name), draws(rng, 2, [(60, 60)] * 2), group, mixed=group == 2, design=DESIGNS[design])


PROBLEMS = [
    *(
        kind()
        for kind in (getattr(cj.problems, name) for name in cj.problems.__all__)
        if kind not in (cj.problems.JaxSampler, cj.problems.Resample)
        and not issubclass(kind, HostProblem | JointProblem)
    ),
    cj.problems.StudentT(iid=True),
    cj.problems.Sinusoid(iid=True),
    cj.problems.MeanShift(3).null(),
    cj.problems.Resample(np.arange(400.0), -np.arange(300.0)),
    cj.problems.Resample(np.arange(400.0)),
]


@pytest.mark.parametrize("problem", quick_only(PROBLEMS, PROBLEMS[-4:-2]), ids=repr)
def test_a_problem_draws_the_same_rows_at_any_capacity(problem):
    sizes = (40, 40) if getattr(problem, "paired", False) else (40, 73)

    def both(key, n, m):
        exact = jnp.concatenate(problem.sample(key, *sizes))
        return exact, problem.deal(key, n, m, 256)[: len(exact)]

    np.testing.assert_allclose(*jax.jit(both)(jax.random.key(1), *sizes), atol=1e-5)


def test_three_capacities_serve_100_to_2000_rows_and_wide_data_is_padded_little():
    for d, capacities in {1: {512, 4096}, 4: {512, 4096}, 5: {256, 1024, 4096}, 100: {256, 1024, 4096}}.items():
        assert {cj.Shape(n, n, d).capacity() for n in range(100, 2001)} == capacities
    for n, d in ((20, 10**6), (10**6 + 1, 50), (70_000, 300)):
        assert 2 * n <= cj.Shape(n, n, d).capacity() <= 2.5 * n
    assert cj.Shape(300, 300, 2, group=3).capacity() % 3 == 0


def test_numpy_integers_are_fields_like_any_other(rng):
    method = with_fields(cj.methods.Hotelling(), {"permutations": np.int64(999)})
    x, y = rng.normal(size=(2, 30, 2))
    assert cj.two_sample_test(x, y, method, rng=0).pvalue == cj.two_sample_test(x, y, "hotelling", rng=0).pvalue
