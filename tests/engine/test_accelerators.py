"""What a GPU or a TPU needs of the engine, shown on any device."""

import functools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import study

import c2st_jax as cj
from c2st_jax.apps.sbibm import SbibmFold
from c2st_jax.core import limits as host
from c2st_jax.core.platform import tracing_for
from c2st_jax.engine import devices as resources
from c2st_jax.engine import jobs, local, programs, sources
from c2st_jax.engine.chunks import chunk_function
from c2st_jax.engine.devices import Chunking, Machine, choose_chunking, jax_settings
from c2st_jax.engine.execution import Recipe
from c2st_jax.engine.reports import Report
from c2st_jax.numerics.linear import principal_axes
from c2st_jax.studies.grid import expand, job_groups

PROBLEM = cj.problems.MeanShift(2, 0.5)
SHORTAGES = [
    jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes."),
    ValueError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes."),
    jax.errors.JaxRuntimeError("INTERNAL: Autotuning failed for HLO"),
    jax.errors.JaxRuntimeError("NOT_FOUND: All configs failed.\ncudaErrorMemoryAllocation : out of memory"),
    jax.errors.JaxRuntimeError("INTERNAL: Recorded commands are not empty (size 33)."),
]


def first_values(key, x, y):
    return cj.Outcome(statistic=x[3, 0] + y[-1, 1] + jax.random.uniform(key), log_pvalue=jnp.log(0.5))


def draws():
    return study(PROBLEM, first_values, n=30, trials=100, chunk_size=64).statistics


def gpu(memory):
    return Machine("gpu", memory, {})


def test_chunks_follow_the_memory_and_have_few_widths():
    method, shape = cj.methods.NeuralC2ST(), cj.Shape(2000, 2000, 2)
    small, large = (choose_chunking(method, shape, 10**6, gpu(memory), None) for memory in (4e9, 32e9))
    assert 128 <= small.size == small.width == large.size / 8
    assert {choose_chunking(method, shape, n, gpu(64e9), None) for n in (100, 200, 1000)} == {Chunking(512, 512)}


def test_all_sizes_and_effects_of_a_method_share_a_job():
    settings = expand(PROBLEM, {"me": cj.methods.MeanEmbedding()}, [(50, 50), (2000, 900)], {"shift": [0, 1]})
    assert (job_groups(settings, cpu=False), job_groups(settings, cpu=True)) == ([[0, 1, 2, 3]], [[0, 1], [2, 3]])


@pytest.mark.parametrize("error", SHORTAGES, ids=lambda error: f"{type(error).__name__} {str(error)[:8]}")
@pytest.mark.parametrize("step", ["build", "__call__"])
def test_running_out_of_memory_halves_the_chunk_and_loses_nothing(step, error, compiled, monkeypatch):
    expected, real, sizes = draws(), getattr(programs.Program, step), set()

    def cramped(program, *arguments):
        if (size := program.arguments[1].shape[0]) > 16:
            raise error
        sizes.add(size)
        return real(program, *arguments)

    programs._live.clear()
    monkeypatch.setattr(sources, "cpu_chunk_size", lambda _: 1)  # As on an accelerator, the sampler shrinks too.
    monkeypatch.setattr(programs.Program, step, cramped)
    np.testing.assert_array_equal(draws(), expected)
    assert sizes == {16}


def test_a_program_that_xla_cannot_build_with_our_options_is_built_without(monkeypatch):
    expected, real, refused = draws(), jax.stages.Lowered.compile, []

    def fussy(lowered, options=None):
        if options:
            refused.append(options)
            raise jax.errors.JaxRuntimeError("INTERNAL: Failed to translate module to LLVM IR")
        return real(lowered)

    programs._live.clear()
    monkeypatch.setattr(jax.stages.Lowered, "compile", fussy)
    np.testing.assert_allclose(draws(), expected, atol=1e-5)
    assert refused


def test_no_room_for_one_trial_is_named_and_other_errors_pass(monkeypatch):
    for error, kind, message in (
        (SHORTAGES[1], MemoryError, "even one trial"),
        (ValueError("mine"), ValueError, "mine"),
    ):

        def fail(*arguments, error=error):
            raise error

        monkeypatch.setattr(jobs.Job, "_run", fail)
        with pytest.raises(kind, match=message):
            study(PROBLEM, first_values, n=30, trials=4, chunk_size=2)


def test_a_real_shortage_halves_the_chunk():
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        pytest.skip("a CPU lends memory that it lacks")
    cells = int(resources.device_memory(device) / 4 / 48)

    def hungry(key, x, y):
        table = jax.lax.optimization_barrier(jnp.full((cells // 1024, 1024), x[0, 0]))
        return cj.Outcome(statistic=table.max(), log_pvalue=0.0)

    found, expected = (study(PROBLEM, hungry, n=30, trials=64, chunk_size=size).statistics for size in (64, 2))
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:A column loses detail")
def test_settings_made_by_with_reach_every_thread():
    """In float32 these two samples would be the same few numbers."""

    def far_from_zero(key, n, m):
        x, y = 1e9 + jax.random.normal(key, (2, n), float)
        return x, y + 3

    def sees(key, x, y):
        return cj.Outcome(statistic=float(jax.config.jax_default_matmul_precision == "highest"), log_pvalue=0.0)

    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        found = study(cj.problems.JaxSampler(far_from_zero), ["ks", sees], n=30, trials=64)
    assert found.table.power[0] == 1
    assert found.statistics[1].all()


def test_a_cluster_gets_the_settings_but_not_the_device():
    with jax.default_device(jax.local_devices()[0]), jax.enable_x64(True):
        values = jax_settings(with_device=False)
    assert values["enable_x64"]
    assert "default_device" not in values


@pytest.mark.compiles
@pytest.mark.parametrize("name", ["hotelling"])
def test_disable_jit_changes_no_result(name, rng):
    x, y = rng.normal(size=(2, 30))
    calls = lambda: cj.two_sample_test(x, y, name, rng=0), lambda: study(cj.problems.MeanShift(), name, n=30, trials=9)
    expected = calls[0]().pvalue, calls[1]().pvalues
    with jax.disable_jit():
        np.testing.assert_equal((calls[0]().pvalue, calls[1]().pvalues), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kuiper", "hotelling", "c2st_knn"])
def test_a_method_runs_step_by_step_under_disable_jit(name, rng):
    method, (x, y) = cj.methods.by_name(name), rng.normal(size=(2, 30))
    with jax.disable_jit():
        found = method(jax.random.key(0), x, y).statistic
    assert found == pytest.approx(float(jax.jit(method)(jax.random.key(0), x, y).statistic), rel=1e-4)


class Device(SimpleNamespace):
    platform, __hash__ = "gpu", object.__hash__


class FakeJob:
    cpu, chunking = False, Chunking(512, 512)

    def __init__(self, chunks, kind=None):
        self.kind = kind or object()
        self.todo, self.compiled_for, self.ran_on = np.ones((512 * chunks, 1), bool), [], []
        self.compile_ahead = self.compiled_for.append

    def chunks(self):
        return range(len(self.todo) // 512)

    def run(self, cells, device):
        self.ran_on.append(device)


def test_jobs_spread_over_the_devices_and_compile_only_for_those_they_use(monkeypatch):
    devices, work = [Device(id=i) for i in range(8)], [FakeJob(1), FakeJob(2), FakeJob(5), FakeJob(20)]
    monkeypatch.setattr(local, "local_devices", lambda: devices)
    assert len(list(local.run_locally(work, None, 1e9))) == 28
    assert [len(job.compiled_for) for job in work] == [1, 2, 5, 8]
    assert all(set(job.compiled_for) == set(job.ran_on) for job in work)
    assert {device for job in work[:3] for device in job.ran_on} == set(devices)


def test_every_core_compiles_a_program_of_its_own(monkeypatch):
    """Five jobs share each program, as the sizes of a curve do."""
    monkeypatch.setattr(local, "local_devices", lambda: [Device(id=0)])
    monkeypatch.setattr(local, "core_count", lambda: 12)
    work, together = [FakeJob(1, 1 + i // 5) for i in range(60)], threading.Barrier(12, timeout=60)

    kinds = []

    def compile_ahead(kind, device):
        kinds.append(kind)
        together.wait()

    for job in work:
        job.compile_ahead = functools.partial(compile_ahead, job.kind)
    assert len(list(local.run_locally(work, None, 1e9))) == 60
    assert sorted(kinds) == list(range(1, 13))


def test_no_number_of_threads_overcommits_an_accelerator(monkeypatch):
    """Dask's worker threads call `Job.run` just so."""
    setting = expand(PROBLEM, {"hotelling": cj.methods.Hotelling()}, [(30, 30)], {})[0]
    job = Recipe([setting.method], [PROBLEM], [setting.shape], 0, Chunking(1, 1), (), False).job({})
    device, running, most = Device(id=0), [], []

    def on_device(*arguments):
        running.append(1)
        time.sleep(0.02)
        most.append(len(running))
        running.pop()

    monkeypatch.setattr(job, "programs", lambda *_: [])
    monkeypatch.setattr(job, "_run", on_device)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: job.run(jobs.Cells(np.zeros(1, int), np.zeros(1, int)), device), range(16)))
    assert max(most) <= resources.CHUNKS_A_DEVICE


@pytest.mark.parametrize(
    ("files", "cores", "memory"),
    [
        ({"cpu.max": "250000 100000\n", "memory.max": "1000000\n"}, 3, 10**6),
        (
            {
                "cpu/cpu.cfs_quota_us": "200000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "5000",
            },
            2,
            5000,
        ),
        ({"cpu.max": "max 100000\n", "memory.max": "max\n"}, 64, None),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64, None),
    ],
)
def test_a_containers_limits_count(files, cores, memory, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: range(64), raising=False)
    physical = resources.device_memory(jax.devices("cpu")[0])
    host._container_limit.cache_clear()
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (host.core_count(), resources.device_memory(jax.devices("cpu")[0])) == (cores, memory or physical)


@pytest.mark.parametrize("rows", [20, 999, 12_800, 12_801, 100_000, 10**6])
def test_the_default_network_trains_for_at_most_20000_steps(rows):
    method, counts = cj.methods.NeuralC2ST(), []
    for n in (rows // 2, rows // 7):
        data = jax.ShapeDtypeStruct((rows, 1), np.float32)
        jax.eval_shape(lambda data, n=n: counts.append(method._minibatches(cj.Batch(data, (n, rows - n)))[-1]), data)
    assert 0 < method.epochs * max(counts) <= 20_000


@pytest.mark.parametrize("trials", [200, 1000, 5000, 10**5])
def test_each_of_eight_devices_gets_a_chunk(trials):
    chunking = choose_chunking(
        cj.methods.NeuralC2ST(), cj.Shape(200, 200, 2), trials, gpu(64e9)._replace(devices=8), None
    )
    assert 8 <= trials / chunking.size < max(16, trials / 2000)


def loops_of(task, shape, platform="gpu"):
    """The lengths of the loops in a trace, with None for one whose length is unknown, and the trace."""

    def loops(part):
        if isinstance(part, tuple | list):
            return [length for item in part for length in loops(item)]
        operations = getattr(part, "eqns", ())
        own = [op.params.get("length") for op in operations if op.primitive.name in ("scan", "while")]
        return own + loops([list(op.params.values()) for op in operations])

    with tracing_for(platform):
        function, arguments = chunk_function(task, shape, Report())
        traced = jax.jit(lambda *given: function(*given)).trace(*arguments)
    return loops(traced.jaxpr), traced


def test_strata_are_relabelled_in_few_steps():
    shape = cj.Shape(3000, 3000, 2, design=cj.problems.StratifiedShift().drawn_as(3000, 3000))
    on_gpu, on_cpu = (max(filter(None, loops_of(cj.methods.Hotelling(), shape, kind)[0])) for kind in ("gpu", "cpu"))
    assert on_gpu < 64 < on_cpu


def test_an_epoch_of_sbibms_network_has_a_known_length():
    lengths = loops_of(SbibmFold(0, 5), cj.Shape(5000, 5000, 2))[0]
    assert 40 in lengths  # 8,000 rows in batches of 200
    assert lengths.count(None) == 1  # the epochs


def test_a_users_statistic_takes_many_permutations_at_once_if_they_fit(rng):
    def of_means(x, y):
        return abs(x.mean() - y.mean())

    def of_all_pairs(x, y):
        return abs(x - y.T).mean()

    small, large = (
        loops_of(cj.methods.PermutationTest(f), cj.Shape(1000, 1000, 1))[0] for f in (of_means, of_all_pairs)
    )
    assert max(filter(None, small)) < 50 <= max(filter(None, large))
    x, y = rng.normal(size=(2, 30))
    with tracing_for("gpu"):
        outcome = jax.jit(cj.methods.PermutationTest(of_means))(jax.random.key(0), x, y + 9)
    assert (outcome.statistic, np.exp(outcome.log_pvalue)) == pytest.approx((of_means(x, y + 9), 0.001), rel=1e-5)


def test_a_tpu_takes_wide_eigenproblems_in_one_batch():
    with tracing_for("tpu"):
        traced = jax.jit(jax.vmap(lambda rows: principal_axes(rows))).trace(np.zeros((4, 400, 300), np.float32))
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "@Eigh" in text
    assert "stablehlo.while" not in text
    assert [part.shape for part in traced.out_info] == [(4, 300), (4, 300, 300)]
