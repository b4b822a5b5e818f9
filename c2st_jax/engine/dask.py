"""Runs a study's chunks on the workers of a Dask client.

The recipes and their data go to each worker once, as a `Shipment`. Each task then names only a job and some of its
cells. Dask places the tasks, and reruns those of a worker that dies.

Dask is optional and this module is imported with the package, so `distributed` is imported only inside functions.
"""

import contextlib
import dataclasses
import importlib
import itertools
import math
import pickle
import secrets
import sys
import threading
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from types import ModuleType
from typing import TYPE_CHECKING

import cloudpickle
import jax
import numpy as np

from c2st_jax.core.fields import made_by_pytree, register_fields
from c2st_jax.core.method import HostMethod
from c2st_jax.core.platform import local_devices
from c2st_jax.core.problem import HostProblem
from c2st_jax.engine import stacking
from c2st_jax.engine.adapters import as_given
from c2st_jax.engine.devices import Machine, applying, jax_settings, versions
from c2st_jax.engine.execution import Recipe, Round
from c2st_jax.engine.jobs import Job, chunks_by_lane
from c2st_jax.engine.python_code import Reading, reseed
from c2st_jax.engine.reports import Results, join_trials
from c2st_jax.engine.sources import ArrayCache, Cells

if TYPE_CHECKING:
    from distributed import Client, Future, Scheduler

_PREFIX = "c2st-jax/"
# Dask spends longer on a task than a cheap test does on a chunk, so a task takes several chunks. Its length grows
# with the threads, which keeps the client to about this many tasks a second.
_TASKS_A_SECOND = 40
_TASK_SECONDS_RANGE = 0.5, 10
_MOST_CHUNKS_A_TASK = 4096
# A short queue keeps the memory of the client and the scheduler flat.
_TASKS_A_THREAD = 3
_SHIPPING_ATTEMPTS = 3


def import_distributed() -> ModuleType:
    try:
        import distributed
    except ImportError as error:
        raise ImportError("Running on a cluster needs Dask: pip install 'c2st-jax[dask]'.") from error
    return distributed


def checked_client(executor: object) -> "Client":
    distributed = sys.modules.get("distributed")  # Whoever has a client has imported it already.
    if distributed is None or not isinstance(executor, distributed.Client):
        raise TypeError(
            f"executor must be a dask.distributed.Client; got {type(executor).__name__}. Pass Client(cluster) or "
            "Client(address), after pip install 'c2st-jax[dask]'. This machine's cores are used without an executor."
        )
    if executor.asynchronous:
        raise ValueError("executor is an asynchronous Client. Make one with asynchronous=False.")
    if executor.status in ("closing", "closed"):
        raise ValueError("executor is a closed Client. Connect a new one.")
    return executor


def machine_of(client: "Client", progress: bool) -> Machine:
    """Ask a worker, since a laptop may drive GPUs. A task, unlike `client.run`, makes an empty cluster scale up."""
    if progress and not client.nthreads():
        print("Waiting for the cluster's first worker.", file=sys.stderr)
    # Lambdas travel by value. A task that names a function of a missing package could bring its worker down.
    try:
        client.run_on_scheduler(lambda: bool(importlib.import_module("c2st_jax")))
        with _explaining_losses():
            asked = client.submit(lambda: importlib.import_module("c2st_jax.engine.devices").this_machine(), pure=False)
            return asked.result()
    except ImportError as error:
        raise ValueError(
            f"The cluster cannot import c2st_jax ({error}). Install the same packages on the scheduler and the "
            "workers as here."
        ) from error


def run_on_cluster(
    client: "Client", recipes: Sequence[Recipe], rounds: Iterable[Round]
) -> Generator[tuple[int, Cells, Results]]:
    """Yield the number of a recipe, some of its cells and their results, as tasks finish.

    The next round is asked for once all the results of the last have been yielded.
    """
    if not recipes:
        return
    seconds_a_chunk = [math.inf] * len(recipes)  # A task has one chunk until its job has been timed.
    threads, counted_at = 1, -math.inf

    def sized_tasks(todos: Round) -> Iterator[tuple[int, Cells]]:
        """Each task is sized when it is taken, by the latest count of threads and the latest time of its job."""
        for i, todo in todos.items():
            recipe = recipes[i]
            chunks = chunks_by_lane(todo, recipe.first_lanes, recipe.chunking)
            left = int(todo.sum()) // recipe.chunking.size
            while taken := list(itertools.islice(chunks, _chunks_a_task(seconds_a_chunk[i], left, threads))):
                left -= len(taken)
                yield i, join_trials(taken)

    later_tasks = map(sized_tasks, rounds)
    tasks = next(later_tasks, None)
    pending: dict[Future, tuple[int, Cells]] = {}
    completed = import_distributed().as_completed(loop=client.loop)
    with _shipped(client, recipes) as shipment, _explaining_losses():
        try:
            while tasks is not None:
                if time.monotonic() - counted_at > 1:  # Workers come and go.
                    threads, counted_at = max(sum(client.nthreads().values()), 1), time.monotonic()
                for index, cells in itertools.islice(tasks, max(_TASKS_A_THREAD * threads - len(pending), 0)):
                    future = client.submit(run_chunks, shipment, index, cells, pure=False)
                    pending[future] = index, cells
                    completed.add(future)
                if not pending:
                    tasks = next(later_tasks, None)
                    continue
                for future, (results, seconds) in _gathered(client, completed.next_batch()):
                    index, cells = pending.pop(future)
                    seconds_a_chunk[index] = seconds / math.ceil(len(cells.trials) / recipes[index].chunking.size)
                    yield index, cells, results
        finally:
            if pending and client.status == "running":
                with contextlib.suppress(OSError):
                    client.cancel(list(pending))


def _gathered(client: "Client", done: Sequence["Future"]) -> Iterator[tuple["Future", tuple[Results, float]]]:
    """Errors come last, so that the tasks that finished beside them are not lost."""
    succeeded = [future for future in done if future.status == "finished"]
    failed = [future for future in done if future not in succeeded]
    for futures in (succeeded, failed):
        if futures:
            yield from zip(futures, client.gather(futures), strict=True)


def _chunks_a_task(seconds_a_chunk: float, chunks_left: int, threads: int) -> int:
    seconds = np.clip(threads / _TASKS_A_SECOND, *_TASK_SECONDS_RANGE)
    return max(int(min(seconds / max(seconds_a_chunk, 1e-9), chunks_left / threads, _MOST_CHUNKS_A_TASK)), 1)


@contextlib.contextmanager
def _explaining_losses() -> Iterator[None]:
    from distributed import KilledWorker

    advice = "With a checkpoint, a rerun goes on from the finished trials."
    try:
        yield
    except KilledWorker as error:
        raise OSError(
            "One task was on several workers when they died, which usually means that they lack memory. Give them "
            f"more, or fewer threads each. {advice}"
        ) from error
    except CancelledError as error:
        raise ConnectionError(f"The scheduler was lost, or the study's tasks were cancelled. {advice}") from error


@contextlib.contextmanager
def _shipped(client: "Client", recipes: Sequence[Recipe]) -> Iterator[str]:
    """Keep the recipes on the workers while the block runs, and yield the name that they have there."""
    # Dask gives a plugin to every worker once, also to those that join later.
    plugin = import_distributed().WorkerPlugin()
    plugin.shipment = Shipment(_pack(recipes), versions()["c2st-jax"], jax_settings(with_device=False))
    name = f"{_PREFIX}{client.id}/{secrets.token_hex(4)}"
    for abandoned in client.run_on_scheduler(_abandoned_shipments):
        _unship(client, abandoned)
    try:
        for attempt in range(1, _SHIPPING_ATTEMPTS + 1):
            try:
                client.register_plugin(plugin, name=name)
                break
            except OSError:  # A worker died meanwhile.
                if attempt == _SHIPPING_ATTEMPTS:
                    raise
        yield name
    finally:
        _unship(client, name)


def _unship(client: "Client", name: str) -> None:
    # A worker that died or never got the data must not cost the study its results.
    if client.status == "running":
        with contextlib.suppress(OSError, ValueError, KeyError):
            client.unregister_worker_plugin(name)


def _abandoned_shipments(dask_scheduler: "Scheduler") -> list[str]:
    """Return the names of the shipments whose clients were killed before they could clean up."""
    ours = [name for name in dask_scheduler.worker_plugins if name.startswith(_PREFIX)]
    return [name for name in ours if name.removeprefix(_PREFIX).rpartition("/")[0] not in dask_scheduler.clients]


def run_chunks(shipment: str, index: int, cells: Cells) -> tuple[Results, float]:
    """Run some cells of a job on this worker. Return their results, and the seconds that they took once compiled."""
    return import_distributed().get_worker().plugins[shipment].shipment.run(index, cells)


class Shipment:
    """A worker's copy of a study's recipes and data, and the jobs that it has made from them.

    It arrives on the worker's event loop, which must not be held up, so the first task unpacks it.
    """

    def __init__(self, packed: bytes, release: str, settings: dict[str, object]) -> None:
        self._packed = packed
        self._release = release
        self._settings = settings
        self._lock = threading.Lock()
        self._recipes: list[Recipe] = []
        self._jobs: dict[int, Job] = {}
        self._stocks: ArrayCache = {}
        self._thread_numbers: dict[int, int] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Shipment, (self._packed, self._release, self._settings)

    def run(self, index: int, cells: Cells) -> tuple[Results, float]:
        if versions()["c2st-jax"] != self._release:
            raise ValueError(
                f"A worker has c2st-jax {versions()['c2st-jax']}, and this process has {self._release}. "
                "Install one release everywhere."
            )
        with applying(self._settings):
            with self._lock:
                if not self._recipes:
                    self._recipes = _unpack(self._packed)
                    self._packed = b""
                if index not in self._jobs:
                    self._jobs[index] = self._recipes[index].job(self._stocks)
                number = self._thread_numbers.setdefault(threading.get_ident(), len(self._thread_numbers))
            # The worker's threads are dealt out among its devices, and each keeps its own.
            job, device = self._jobs[index], local_devices()[number % len(local_devices())]
            job.compile_ahead(device)
            start = time.perf_counter()
            return job.run(cells, device), time.perf_counter() - start


def _pack(recipes: Sequence[Recipe]) -> bytes:
    """Pickle the recipes, with a user's lambdas and the classes of their script. A shared array is packed once."""
    nodes = _methods_and_problems(recipes)
    for node in _with_state(nodes):
        if Reading(node).counts_calls:
            raise ValueError(
                f"The {type(node).__name__} keeps a counter or a key from one call to the next, which each worker "
                "would repeat. Take its randomness from an argument named rng."
            )
    try:
        return cloudpickle.dumps((recipes, _pytree_classes(nodes), [_leaf_count(node) for node in nodes]))
    except (TypeError, AttributeError, pickle.PicklingError) as error:
        raise TypeError(
            f"The problem or a method cannot be sent to the workers: {error}. Open files, locks and connections "
            "must be made inside the function that uses them."
        ) from error


def _unpack(packed: bytes) -> list[Recipe]:
    try:
        recipes, classes, leaf_counts = pickle.loads(packed)
    except (ImportError, AttributeError) as error:
        raise ValueError(
            f"A worker cannot import the code of the problem or a method: {error}. Install that module on the "
            "workers, or send it with client.upload_file."
        ) from error
    # A class from a script arrives as a copy, which JAX has not been told is a pytree.
    for cls, data_fields in classes.items():
        with contextlib.suppress(ValueError):  # The class was imported, and is registered already.
            if made_by_pytree(cls):
                register_fields(cls)
            elif data_fields is None:
                jax.tree_util.register_pytree_node_class(cls)
            else:
                names = [field.name for field in dataclasses.fields(cls) if field.init]
                jax.tree_util.register_dataclass(cls, data_fields, [name for name in names if name not in data_fields])
    nodes = _methods_and_problems(recipes)
    for node, leaf_count in zip(nodes, leaf_counts, strict=True):
        if _leaf_count(node) != leaf_count:
            raise ValueError(
                f"{type(node).__name__} is not the same pytree on a worker. Register it with "
                "jax.tree_util.register_dataclass, or define it in a module that the workers can import."
            )
    for node in _with_state(nodes):
        reseed(Reading(node).generators)
    return recipes


def _methods_and_problems(recipes: Sequence[Recipe]) -> list[object]:
    """The settings of a recipe differ only in their numbers, so its first stands for them all."""
    return [node for recipe in recipes for node in (as_given(recipe.methods[0]), as_given(recipe.problems[0]))]


def _with_state(nodes: Sequence[object]) -> list[object]:
    """Return the plain Python among these, once each. Every worker gets its own copy of what that code holds."""
    methods = [node for node in nodes if isinstance(node, HostMethod) and node.keeps_state]
    problems = [node for node in nodes if isinstance(node, HostProblem)]
    return list({id(node): node for node in [*methods, *problems]}.values())


def _leaf_count(node: object) -> int:
    return len(stacking.flatten(node)[0])


def _pytree_classes(nodes: Sequence[object]) -> dict[type, list[str] | None]:
    """Map each registered dataclass to its data fields, and each class that flattens itself to None."""
    classes: dict[type, list[str] | None] = {}

    def visit(node: object) -> bool:
        if type(node) not in classes and not jax.tree_util.all_leaves([node]):
            if made_by_pytree(type(node)) or (hasattr(node, "tree_flatten") and hasattr(node, "tree_unflatten")):
                classes[type(node)] = None
            elif dataclasses.is_dataclass(node):
                children = jax.tree_util.tree_leaves_with_path(node, is_leaf=lambda child: child is not node)
                if all(isinstance(path[0], jax.tree_util.GetAttrKey) for path, _ in children):
                    classes[type(node)] = [path[0].name for path, _ in children]
        return False

    jax.tree.flatten(nodes, is_leaf=visit)  # JAX asks `is_leaf` of every node, at every depth.
    return classes
