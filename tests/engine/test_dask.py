"""A real Dask cluster on this machine gives the p-values of a local run."""

import dataclasses
import importlib
import itertools
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from support import count_trials, study

import c2st_jax as cj
from c2st_jax.cli import main
from c2st_jax.engine import dask as cluster
from c2st_jax.studies.storage import journal

distributed = pytest.importorskip("distributed")

PROBLEM = cj.problems.MeanShift(2, 0.5)
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}


@pytest.fixture(scope="module")
def client():
    environment = {"C2ST_CACHE": os.environ["C2ST_CACHE"], "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, env=environment, **LOOPBACK) as workers,
        distributed.Client(workers, set_as_default=False) as client,
    ):
        yield client


def shipments(client):
    on_workers = client.run(lambda dask_worker: list(dask_worker.plugins)).values()
    names = [*client.cluster.scheduler.worker_plugins, *(name for names in on_workers for name in names)]
    return [name for name in names if name.startswith("c2st")]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def same_on(client, problem, methods, **options):
    found = study(problem, methods, **{"n": 30, "chunk_size": 32, "executor": client} | options)
    expected = study(problem, methods, **{"n": 30, "chunk_size": 32} | options | {"checkpoint": None})
    np.testing.assert_array_equal([found.pvalues, found.statistics], [expected.pvalues, expected.statistics])
    np.testing.assert_equal(found.details, expected.details)
    return found


def test_python_methods_and_their_errors_cross_the_cluster(client):
    def picky(x, y, rng, scale):
        if x[0, 0] > 1:
            raise ArithmeticError("too high")
        return scale * x.sum(), rng.random()

    methods = {"picky": cj.methods.NumpyMethod(picky, {"scale": 1})}
    with pytest.warns(RuntimeWarning, match="first error was ArithmeticError: too high"):
        found = same_on(client, {"a": PROBLEM}, methods, trials=64, sweep={"scale": [1, 2]})
    assert (found.timing.seconds_per_trial > 0).all()


def test_workers_do_not_repeat_a_scripts_noise_and_a_counter_is_refused(client):
    generator = np.random.default_rng(0)
    counter = itertools.count()
    options = {"n": 4, "trials": 128, "executor": client}
    noisy = cj.methods.NumpyMethod(lambda x, y: generator.random())
    assert len(np.unique([study(cj.problems.OneFeature(), noisy, **options).pvalues for _ in range(2)])) == 256
    with pytest.raises(ValueError, match="keeps a counter or a key"):
        study(cj.problems.OneFeature(), cj.methods.NumpyMethod(lambda x, y: (next(counter), 1)), **options)


def after_saving(monkeypatch, count, action):
    saved, append = [], journal.Journal.append

    def counted(*given):
        saved.append(append(*given))
        if len(saved) == count:
            action()

    monkeypatch.setattr(journal.Journal, "append", counted)


def test_the_pvalues_are_those_of_a_local_run_and_nothing_is_left(client):
    same_on(client, PROBLEM, "hotelling", sweep={"shift": [0, 0.5, 1]}, trials=700)
    assert not shipments(client)
    wait_until(lambda: not client.cluster.scheduler.tasks)


@pytest.mark.slow
def test_trained_methods_give_the_local_pvalues_and_details(client):
    sweep = {"learning_rate": [0.004, 0.02], "shift": [0, 1]}
    assert same_on(client, PROBLEM, ["c2st_nn", "me"], sweep=sweep, trials=150, keep="locations").details[-1]


def test_lambdas_and_classes_that_no_worker_can_import(client):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Shifted:
        shift: float
        d: int = dataclasses.field(default=2, metadata={"static": True})

        def sample(self, key, n, m):
            x, y = jax.random.normal(key, (2, n, self.d))
            return x, y + self.shift

    def gap(key, x, y):
        return cj.Outcome(statistic=y.mean() - x.mean(), log_pvalue=-1.0, details={"first": x[0]})

    found = same_on(client, Shifted(0.0), gap, sweep={"shift": [0, 5]}, trials=40, keep="first")
    np.testing.assert_allclose(found.statistics[1] - found.statistics[0], 5, atol=1e-4)
    sampler = cj.problems.NumpySampler(lambda rng, n, m: (rng.normal(size=(n, 2)), rng.normal(size=(m, 2))))
    same_on(client, sampler, "hotelling", trials=40)


def test_a_subclass_that_no_worker_can_import(client):
    @cj.pytree
    class Gap(cj.AbstractMethod):
        gain: float = cj.traced(default=1.0)

        def test(self, key, batch):
            return cj.Outcome(statistic=self.gain * batch.means(batch.rows[:, 0])[1], log_pvalue=-1.0)

    found = same_on(client, PROBLEM, Gap(), sweep={"gain": [1, 2]}, trials=40).statistics
    np.testing.assert_array_equal(2 * found[0], found[1])


def test_data_arrive_once_and_code_is_traced_once_on_a_worker(client, tmp_path, monkeypatch, rng):
    log, sizes = tmp_path / "log", []

    def note(event):
        with log.open("a") as file:
            print(event, os.getpid(), file=file)

    class Method:
        def __call__(self, key, x, y):
            note("traced")
            return cj.Outcome(statistic=y.mean() - x.mean(), log_pvalue=-1.0)

        def __reduce__(self):
            return (lambda cls: note("arrived") or cls()), (type(self),)

    monkeypatch.setattr(cluster, "_MOST_CHUNKS_A_TASK", 1)
    submit = client.submit

    def watched(function, *arguments, **options):
        sizes.append((len(distributed.protocol.pickle.dumps(arguments)), len(client.futures)))
        return submit(function, *arguments, **options)

    monkeypatch.setattr(client, "submit", watched)
    same_on(client, cj.problems.Resample(*rng.normal(size=(2, 5000, 2))), Method(), trials=32 * 40)
    events = [line for line in log.read_text().splitlines() if not line.endswith(f" {os.getpid()}")]
    assert len(events) == len(set(events)) >= 2
    assert len(sizes) == 41
    assert max(size for size, _ in sizes) < 2000  # the data are 160,000 bytes
    assert max(in_flight for _, in_flight in sizes) <= 14


def test_cheap_chunks_share_a_task(client, monkeypatch):
    tasks, submit = [], client.submit
    monkeypatch.setattr(client, "submit", lambda *given, **options: tasks.append(1) or submit(*given, **options))
    same_on(client, cj.problems.MeanShift(2, 0.5), "hotelling", trials=32 * 100)
    assert len(tasks) < 50


def test_ctrl_c_cleans_up_and_the_study_goes_on_anywhere(client, tmp_path, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    after_saving(monkeypatch, 3, interrupt)
    with pytest.raises(KeyboardInterrupt):
        study(PROBLEM, "hotelling", n=30, trials=2000, chunk_size=32, executor=client, checkpoint=tmp_path)
    assert not shipments(client)
    wait_until(lambda: not client.cluster.scheduler.tasks)
    saved, ran = cj.Study.load(tmp_path).finished.sum(), count_trials(monkeypatch)
    study(PROBLEM, "hotelling", n=30, trials=2000, chunk_size=32, checkpoint=tmp_path)
    assert sum(ran) == 2000 - saved <= 2000 - 96
    same_on(client, PROBLEM, "hotelling", trials=2100, checkpoint=tmp_path)


def test_an_error_loses_no_task_that_finished_beside_it(client):
    done = [client.submit(divmod, 7, 0), client.submit(divmod, 7, 2)]
    wait_until(lambda: all(future.done() for future in done))
    gathered = cluster._gathered(client, done)
    assert next(gathered) == (done[1], (3, 1))
    with pytest.raises(ZeroDivisionError):
        next(gathered)


def test_errors_name_their_cause(client, monkeypatch):
    lock, here = threading.Lock(), os.getpid()

    def failing(rng, n, m):
        if os.getpid() != here:
            raise ZeroDivisionError("mine")
        return rng.normal(size=(n, 2)), rng.normal(size=(m, 2))

    options = {"methods": "hotelling", "n": 30, "executor": client}
    with pytest.raises(ZeroDivisionError, match="mine"):
        study(cj.problems.NumpySampler(failing), **options)
    with pytest.raises(TypeError, match=r"cannot be sent to the workers.*lock"):
        study(cj.problems.NumpySampler(lambda *given: lock and failing(*given)), **options)
    with pytest.raises(ValueError, match="Leave workers out"):
        study(PROBLEM, workers=2, **options)
    monkeypatch.setattr("c2st_jax.engine.dask.versions", lambda: {"c2st-jax": "0.0"})
    with pytest.raises(ValueError, match=r"this process has 0\.0"):
        study(PROBLEM, **options)
    assert not shipments(client)
    for wrong in (ThreadPoolExecutor(), client.cluster, client.scheduler.address):
        with pytest.raises(TypeError, match=r"must be a dask.distributed.Client.*c2st-jax\[dask\]"):
            study(PROBLEM, **options | {"executor": wrong})


def test_workers_without_the_package_are_named_and_survive(client):
    def hide():
        sys.modules["hidden"] = importlib.import_module("c2st_jax.engine.devices")
        sys.modules["c2st_jax.engine.devices"] = None

    before = client.run(os.getpid)
    client.run(hide)
    try:
        with pytest.raises(ValueError, match="Install the same packages"):
            study(PROBLEM, "hotelling", n=30, executor=client)
    finally:
        client.run(lambda: sys.modules.update({"c2st_jax.engine.devices": sys.modules.pop("hidden")}))
    assert client.run(os.getpid) == before


def test_what_a_killed_client_left_is_cleared_by_the_next_study(client):
    alive = f"c2st-jax/{client.id}/0"
    for name in ("c2st-jax/Client-gone/0", alive):
        client.register_plugin(distributed.WorkerPlugin(), name=name)
    study(PROBLEM, "hotelling", n=30, trials=1, executor=client)
    assert set(shipments(client)) == {alive}
    client.unregister_worker_plugin(alive)


def test_the_command_uses_the_scheduler(client, tmp_path, capsys, monkeypatch):
    expected, ran = study(PROBLEM, "hotelling", n=30, trials=64), count_trials(monkeypatch)
    flags = "power --problem mean_shift --set d=2 --set shift=0.5 --methods hotelling --n 30 --trials 64 --seed 1"
    where = ["--scheduler", client.scheduler.address, "--out", str(tmp_path)]
    assert main([*flags.split(), *where, "--json", "--no-cache"]) == 0
    np.testing.assert_array_equal(
        cj.Study.load(json.loads(capsys.readouterr().out)["files"]["study"]).pvalues, expected.pvalues
    )
    assert not ran


SCRIPT = """
import sys, jax, numpy as np, distributed, c2st_jax as cj
import flax.linen as nn

class Net(nn.Module):
    @nn.compact
    def __call__(self, rows):
        return nn.Dense(1)(rows)

@jax.tree_util.register_pytree_node_class
class Problem:
    def __init__(self, shift): self.shift = shift
    def tree_flatten(self): return (self.shift,), None
    @classmethod
    def tree_unflatten(cls, _, leaves): return cls(*leaves)
    def sample(self, key, n, m): return tuple(jax.random.normal(key, (2, n, 2)) * self.shift)

arguments = Problem(2.0), cj.methods.NeuralC2ST(module=Net(), epochs=2)
options = dict(n=30, trials=40, rng=1, progress=False)
with distributed.Client(sys.argv[1]) as client:
    found = cj.power(*arguments, **options, executor=client, checkpoint=sys.argv[2])
assert np.array_equal(found.pvalues, cj.power(*arguments, **options).pvalues)
"""


@pytest.mark.slow
def test_a_script_runs_its_own_classes_and_finds_its_checkpoint_again(client, tmp_path):
    for _ in range(2):
        subprocess.run([sys.executable, "-c", SCRIPT, client.scheduler.address, tmp_path], check=True)
    assert len(list(tmp_path.glob("*.log"))) == 1


@pytest.mark.parametrize("killed", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_killed_workers_change_no_pvalue(killed, client, tmp_path, monkeypatch):
    """When both die, only their replacements can finish the study, so those must have been given the data."""
    client.wait_for_workers(2)
    before = set(client.run(os.getpid).values())
    victims = [nanny.process.process for nanny in client.cluster.workers.values()][:killed]
    monkeypatch.setattr(cluster, "_MOST_CHUNKS_A_TASK", 1)
    after_saving(monkeypatch, 20, lambda: [os.kill(victim.pid, 9) for victim in victims])
    same_on(client, PROBLEM, "hotelling", trials=32 * 60, checkpoint=tmp_path)
    client.wait_for_workers(2)
    assert len(before - set(client.run(os.getpid).values())) == killed


def test_a_precision_stops_each_setting_as_it_does_here(client, tmp_path):
    found = same_on(client, PROBLEM, "hotelling", sweep={"shift": [0, 0.5, 3]}, precision=0.05, checkpoint=tmp_path)
    assert found.table.trials.nunique() == 3
    assert not shipments(client)
