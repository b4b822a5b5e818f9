import dataclasses
import os
import subprocess
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from support import study

import c2st_jax as cj

PROBLEM = cj.problems.MeanShift(2, 0.5)


def fingerprint(key, x, y):
    """A user's method whose statistic shows the draws and the key."""
    return cj.Outcome(statistic=x[3, 0] + y[-1, 1] + jax.random.uniform(key), log_pvalue=jnp.log(0.5))


def draws(**options):
    return study(PROBLEM, fingerprint, **{"n": 30, "trials": 100} | options).statistics


def test_draws_depend_on_the_seed_and_the_trial_alone():
    first = draws()
    assert len(np.unique(first)) == 100
    for options in ({}, {"chunk_size": 7}, {"chunk_size": 64}, {"workers": 1}):
        np.testing.assert_array_equal(draws(**options), first)
    np.testing.assert_array_equal(draws(trials=200)[:, :100], first)
    np.testing.assert_array_equal(draws(sweep={"shift": [0, 0.5, 9]}), np.tile(first, (3, 1)))
    assert not np.isin(draws(rng=2), first).any()


@pytest.mark.cpu
def test_at_one_width_trained_pvalues_are_the_same():
    first = study(PROBLEM, "c2st_nn", n=30, trials=100).pvalues[0]
    np.testing.assert_array_equal(study(PROBLEM, "c2st_nn", n=30, trials=200, workers=1).pvalues[0, :100], first)
    swept = study(PROBLEM, "c2st_nn", n=30, trials=100, sweep={"learning_rate": [0.1, 0.004, 0.02]})
    np.testing.assert_array_equal(swept.pvalues[1], first)


def test_an_unseeded_run_records_its_seed():
    first = study(PROBLEM, fingerprint, n=30, trials=100, rng=None)
    np.testing.assert_array_equal(draws(rng=first.seed), first.statistics)
    np.testing.assert_array_equal(draws(rng=np.random.default_rng(4)), draws(rng=np.random.default_rng(4)))


@dataclasses.dataclass
class ZTest:
    spread: float = 1.0

    def __call__(self, key, x, y, *, groups=None):
        z = (y[:, 0].mean() - x[:, 0].mean()) / (self.spread * (2 / len(x)) ** 0.5)
        return cj.Outcome(statistic=z, log_pvalue=norm.logsf(z), ok=True, details=None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shifted:
    shift: float

    def sample(self, key, n, m):
        z = jax.random.normal(key, (n + m, 1))
        return z[:n], z[n:] + self.shift


def test_a_users_method_and_problem_give_the_textbook_power():
    table = study(Shifted(0.0), {"z": ZTest()}, n=50, sweep={"shift": [0, 0.5], "z.spread": [1, 2]}, trials=4000).table
    expected = norm.sf(1.6449 * table["z.spread"].to_numpy() - 5 * table["shift"].to_numpy())
    np.testing.assert_allclose(table.power, expected, atol=4 * (0.25 / 4000) ** 0.5)


def test_a_method_changed_between_calls_is_compiled_again(rng):
    method, (x, y) = ZTest(), rng.normal(size=(2, 50))
    before = cj.two_sample_test(x, y, method).statistic
    method.spread = 2.0
    assert cj.two_sample_test(x, y, method).statistic == pytest.approx(before / 2)


def test_a_sampler_that_reads_a_changed_variable_is_compiled_again():
    shift = [0.0]
    problem = cj.problems.JaxSampler(lambda key, n, m: Shifted(shift[0]).sample(key, n, m))
    before = study(problem, ZTest(), n=50, trials=20).statistics
    shift[0] = 1.0
    np.testing.assert_allclose(study(problem, ZTest(), n=50, trials=20).statistics, before + 5, atol=1e-4)


@pytest.mark.slow
def test_a_wide_batch_of_factorisations_finishes_on_every_core(monkeypatch):
    """Batched LAPACK calls deadlock there."""
    monkeypatch.setattr(cj.methods.MeanEmbedding, "cpu_width", lambda self, shape: 16)
    assert study(PROBLEM, "me_grid", n=2000, trials=128).table.power.item() == 1


def test_work_that_cannot_fit_is_refused_at_once():
    with pytest.raises(ValueError, match=r"needs about .* GB.*'me'.*memory_limit"):
        study(cj.problems.GaussianNull(10**6), "c2st_nn", n=10**6)
    for name in ("c2st_knn", "mmd_quadratic"):
        with pytest.raises(ValueError, match="linear-time method such as 'me' or 'c2st_nn', or set max_rows=None"):
            study(PROBLEM, name, n=100_001)


def test_host_memory_grows_only_by_the_results():
    draws()
    peaks = []
    for trials in (2000, 22_000):
        tracemalloc.start()
        draws(trials=trials)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (peaks[1] - peaks[0]) / 20_000 < 60  # bytes a trial; its data are 480


def run_python(code, **environment):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.costly
@pytest.mark.cpu
def test_several_devices_share_the_work_and_give_the_same_pvalues():
    code = """
import c2st_jax as cj
from c2st_jax.engine.jobs import Job
used, run = set(), Job.run
Job.run = lambda job, cells, device: used.add(device.id) or run(job, cells, device)
study = cj.power(cj.problems.MeanShift(2, 0.5), "hotelling", n=30, trials=640, rng=1, progress=False)
print(sorted(used), study.pvalues.tolist())
"""
    expected = study(PROBLEM, "hotelling", n=30, trials=640).pvalues.tolist()
    assert run_python(code, JAX_NUM_CPU_DEVICES="3", JAX_PLATFORMS="cpu") == f"[0, 1, 2] {expected}"


def test_import_is_light_and_configures_nothing():
    code = """
import sys, jax
before = dict(jax.config.values)
import c2st_jax
heavy = {"matplotlib", "flax", "optax", "sklearn", "torch", "openpyxl", "scipy.stats"} & set(sys.modules)
unchanged = dict(jax.config.values) == before
jax.config.update("jax_num_cpu_devices", 2)  # refused once a backend has started
print(heavy, unchanged, len(jax.devices("cpu")))
"""
    assert run_python(code) == "set() True 2"


def test_a_kernel_that_reads_a_changed_variable_is_compiled_again(rng):
    (x, y), gain = rng.normal(size=(2, 20)), [1.0]

    def kernel(a, b):
        return gain[0] * a @ b.T

    before = cj.two_sample_test(x, y + 3, "mmd_quadratic", kernel=kernel).statistic
    gain[0] = 2.0
    assert cj.two_sample_test(x, y + 3, "mmd_quadratic", kernel=kernel).statistic == pytest.approx(2 * before, 1e-4)


def test_a_users_own_validate_is_left_alone_and_their_method_gets_group_labels(rng):
    class Counts:
        memory = 3

        def validate(self):
            raise AssertionError

        def __call__(self, key, x, y, *, groups=None):
            return cj.Outcome(statistic=len(np.union1d(*groups)), log_pvalue=0.0)

    groups = np.arange(20) % 5, np.arange(24) % 6 + 9
    assert cj.two_sample_test(rng.normal(size=20), rng.normal(size=24), Counts(), groups=groups).statistic == 11


def test_integer_draws_and_integer_parameters_survive():
    def seconds(key, n, m, d):
        times = 1_700_000_000 + jax.random.randint(key, (n + m, d), 0, 30)
        return times[:n], times[n:] + 30

    assert study(cj.problems.JaxSampler(seconds, {"d": 1}), "hotelling", n=40, trials=9).table.power.item() == 1
