"""`power` and `sample_size` on problems of two variables."""

import dataclasses
import math
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import count_trials, fewest_rejections, holds_level, study

import c2st_jax as cj
from c2st_jax.core.primitives import as_key
from c2st_jax.core.random import trial_keys
from c2st_jax.problems import Dependence, JointJaxSampler, JointNumpySampler, JointResample

costly = pytest.mark.costly
PILLAI = cj.methods.Hotelling(permutations=199)


def on_host(rng, n, slope=0.3):
    x = rng.normal(size=(n, 2))
    return x + 1.7e9, slope * x[:, 1] + rng.normal(size=n)


def on_device(key, n, slope=0.3):
    rows = jax.random.normal(key, (n, 3))
    return rows[:, 0] + slope * rows[:, 2], rows[:, 1:]


def problems(slope):
    return {
        "built in": Dependence(d=2, strength=slope / math.hypot(1, slope)),
        "jax": JointJaxSampler(on_device, {"slope": slope}),
        "numpy": JointNumpySampler(on_host, {"slope": slope}),
        "pilot": JointResample(*on_host(np.random.default_rng(0), 400, slope)),
    }


def first_draw(problem, seed, n):
    (key,), _ = trial_keys(seed, np.arange(1))
    if isinstance(problem, JointNumpySampler):
        return problem.sample_on_host(np.random.default_rng(key), n, n)
    if isinstance(problem, JointResample):  # The rows are drawn by their numbers, since float32 would round them.
        numbers = np.arange(len(problem.x))
        rows = np.ravel(JointResample(numbers, numbers).sample(as_key(key), n)[0])
        return problem.x[rows], problem.y[rows]
    return problem.sample(as_key(key), n)


@costly
@pytest.mark.parametrize(
    ("name", "method"),
    [*((name, PILLAI) for name in problems(0)), ("built in", "auto"), ("numpy", "energy"), ("pilot", "c2st_knn")],
)
def test_a_trial_is_the_independence_test_of_its_draw(name, method):
    """A single test is trial 0 of its seed."""
    problem = problems(0.2)[name]
    for seed in range(4):
        found = study(problem, method, n=50, trials=1, rng=seed)
        expected = cj.independence_test(*first_draw(problem, seed, 50), method, rng=seed)
        assert found.pvalues.item() == expected.pvalue
        assert found.statistics.item() == pytest.approx(expected.statistic, rel=1e-3)


@costly
@pytest.mark.parametrize("name", problems(0))
def test_a_blatant_dependence_is_found_and_null_removes_it(name):
    problem = problems(2.0)[name]
    assert (problem.is_null, problem.null().is_null) == (False, True)
    assert study(problem, PILLAI, n=40, trials=50).table.power.item() == 1
    assert holds_level(study(problem.null(), PILLAI, n=40, trials=1000).pvalues[0], 4)


@costly
def test_the_default_test_holds_its_level_at_no_strength():
    sweep = {"strength": [0.0, 0.9], "permutations": [199]}
    found = study(Dependence("quadratic"), "auto", n=50, sweep=sweep, trials=400)
    assert holds_level(found.pvalues[0])
    assert found.table.power[1] == 1
    assert found.summary().worst_level.item() == found.table.power[0]


@costly
@pytest.mark.parametrize(
    ("kind", "signal"), [("linear", lambda x: x), ("quadratic", np.square), ("sinusoid", lambda x: np.sin(4 * x))]
)
def test_strength_is_a_correlation(kind, signal):
    x, y = map(np.float64, jax.jit(lambda key: Dependence(kind, 2, 0.6).sample(key, 40_000))(jax.random.key(0)))
    expected = np.eye(4)
    expected[0, 2] = expected[2, 0] = 0.6
    np.testing.assert_allclose(np.corrcoef([signal(x[:, 0]), x[:, 1], *y.T]), expected, atol=0.025)
    np.testing.assert_allclose([y.mean(0), y.std(0)], [[0, 0], [1, 1]], atol=0.025)


@costly
def test_spread_scales_the_noise():
    x, y = map(np.ravel, jax.jit(lambda key: Dependence("spread").sample(key, 40_000))(jax.random.key(0)))
    assert stats.kstest(y / np.exp(0.5 * x - 0.25), "norm").pvalue > 1e-3


@costly
@pytest.mark.parametrize("name", ["built in", "pilot"])
def test_the_same_rows_are_drawn_at_any_capacity(name):
    problem = problems(0.5)[name].null()

    def both(key, n):
        return jax.numpy.hstack(problem.sample(key, 40)), problem.deal(key, n, 0, 256)[:40]

    np.testing.assert_allclose(*jax.jit(both)(jax.random.key(1), 40), atol=1e-5)


@costly
def test_a_messy_table(rng):
    age = rng.uniform(20, 80, 300)
    x = pd.DataFrame({"age": np.where(rng.random(300) < 0.1, np.nan, age), "town": rng.choice([*"abc"], 300), "one": 1})
    y = pd.Series(np.where(age + rng.normal(0, 5, 300) > 60, "retired", "working"))
    problem = JointResample(x, y)
    found = study({"real": problem, "null": problem.null()}, PILLAI, n=60, trials=300)
    assert found.table.power[0] == 1
    assert holds_level(found.pvalues[1])


def fishers_n(correlation, power=0.8):
    return ((stats.norm.ppf(0.975) + stats.norm.ppf(power)) / math.atanh(correlation)) ** 2 + 3


@costly
def test_sample_size_agrees_with_fishers_z():
    plan = cj.sample_size(Dependence(strength=0.3), "hotelling", trials=2000, rng=0)
    # 2,000 trials give n to about 3%.
    assert plan.n == pytest.approx(fishers_n(0.3), rel=0.1)
    assert plan.m is None
    assert f"needs n = {plan.n} rows (95% interval" in str(plan)
    assert "m" not in plan.table
    plan.plot()


def exact_pilot(rng, correlation, rows=120):
    x, noise = np.linalg.qr(np.c_[np.ones(rows), rng.normal(size=(rows, 2))])[0].T[1:]
    return JointResample(x, correlation * x + math.sqrt(1 - correlation**2) * noise)


@costly
def test_sample_size_from_a_pilot(rng):
    """This pilot's p-value is about 0.01, so its effect is checked against re-paired pilots."""
    plan = cj.sample_size(exact_pilot(rng, 0.235), "hotelling", power=0.9, rng=0)
    assert (plan.from_pilot, plan.extrapolated) == (True, True)
    assert plan.n == pytest.approx(fishers_n(0.235, 0.9), rel=0.2)


@costly
def test_a_pilot_with_different_laws_but_no_dependence_is_out_of_reach(rng):
    pilots = [JointResample(rng.normal(size=(60, 2)), 5 + rng.exponential(size=60)) for _ in range(8)]
    plans = [cj.sample_size(pilot, PILLAI, rng=0) for pilot in pilots]
    assert sum("finds no dependence in the pilot" in str(plan) for plan in plans) >= fewest_rejections(8, 0.945)


@costly
def test_sweeps_kept_details_and_checkpoints(tmp_path, monkeypatch):
    options = {"n": [30, 40], "sweep": {"bandwidth": [0.5, 2.0]}, "keep": "bandwidth", "checkpoint": tmp_path / "run"}
    method, problem = cj.methods.QuadraticMMD(permutations=99), problems(1.0)["numpy"]
    counts = count_trials(monkeypatch)
    first = study(problem, method, trials=4, **options)
    assert first.settings.columns.tolist() == ["method", "n", "bandwidth"]
    np.testing.assert_allclose(first.details[1]["bandwidth"], np.full((4, 2), 2.0), rtol=1e-5)
    longer = study(problem, method, trials=6, **options)
    assert sum(counts) == 4 * 6
    np.testing.assert_array_equal(longer.pvalues[:, :4], first.pvalues)
    longer.save(tmp_path / "study.npz")
    for path in ("run", "study.npz"):
        assert cj.Study.load(tmp_path / path).table.equals(longer.table)
    assert longer.pivot().shape == (2, 2)
    assert len(longer.confirm(trials=2).table) == 2
    longer.plot()


@costly
def test_a_users_jax_method_and_sampler_resume(tmp_path, monkeypatch):
    method = cj.methods.PermutationTest(lambda x, y: abs((x[:, 0] * x[:, 2]).mean() - (y[:, 0] * y[:, 2]).mean()))
    first = study(problems(2.0)["jax"], method, n=40, trials=3, checkpoint=tmp_path)
    counts = count_trials(monkeypatch)
    again = study(problems(2.0)["jax"], method, n=40, trials=3, checkpoint=tmp_path)
    assert not counts
    np.testing.assert_array_equal(again.pvalues, first.pvalues)


@costly
def test_a_checkpoints_sweep_can_grow(tmp_path):
    for counts in ([99], [99, 199]):
        study(problems(1.0)["numpy"], "hotelling", n=40, sweep={"permutations": counts}, trials=2, checkpoint=tmp_path)


@costly
def test_the_best_method_is_the_users_own():
    assert study(problems(1.0)["numpy"], PILLAI, n=40, trials=2).best_method() == PILLAI


@costly
def test_power_is_drawn_against_time():
    study(problems(1.0)["numpy"], PILLAI, n=40, trials=2).plot_time()


@costly
def test_a_cluster_gives_the_same_pvalues():
    distributed = pytest.importorskip("distributed")
    several = pickle.loads(pickle.dumps(problems(0.3)))
    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, **loopback) as workers,
        distributed.Client(workers, set_as_default=False) as client,
    ):
        remote = study(several, PILLAI, n=40, trials=50, executor=client)
    np.testing.assert_array_equal(remote.pvalues, study(several, PILLAI, n=40, trials=50).pvalues)


ROWS = np.arange(30.0)


@pytest.mark.parametrize(
    ("problem", "options", "error", "message"),
    [
        (Dependence(), {"m": 30}, ValueError, "same n rows, so it takes no m"),
        (Dependence(), {"methods": "ks"}, ValueError, "compares one feature"),
        (Dependence(), {"methods": cj.methods.NumpyMethod(stats.ks_2samp)}, TypeError, "is plain Python"),
        (Dependence(), {"n": 3}, ValueError, "x and y have 3 rows"),
        (Dependence("cubic"), {}, ValueError, "kind must be one of 'linear'"),
        (JointResample(ROWS, ROWS), {"n": 31}, ValueError, "n = 31 is above the 30 rows"),
        (JointResample(ROWS, ROWS[1:]), {}, ValueError, "x has 30 rows and y has 29"),
        (JointResample(ROWS, ROWS + np.nan), {}, ValueError, "y has NaN or infinity"),
        (JointNumpySampler(lambda rng, n: (ROWS[:n], ROWS)), {}, ValueError, r"must return \(x, y\) with 20 and 20"),
        (JointNumpySampler(lambda rng, n: (np.ones((n, 2, 2)), ROWS[:n])), {}, ValueError, r"must draw \(20, p\)"),
    ],
)
def test_bad_studies_are_refused_before_anything_compiles(problem, options, error, message, compiled):
    with pytest.raises(error, match=message):
        study(problem, **{"methods": "auto", "n": 20} | options)
    assert not compiled


def test_a_plan_takes_no_ratio():
    with pytest.raises(ValueError, match="takes no ratio"):
        cj.sample_size(Dependence(), ratio=2)


def test_the_samplers_of_two_samples_have_the_fields_that_checkpoints_digested():
    """With another field, even at its default, their stored trials would count as those of edited code."""
    for sampler in (cj.problems.JaxSampler, cj.problems.NumpySampler):
        assert [field.name for field in dataclasses.fields(sampler)] == ["pooled", "paired", "function", "params"]
