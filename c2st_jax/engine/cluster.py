"""Runs chunks on the workers of a Dask client. Dask places the tasks, and reruns those of a worker that dies."""

import contextlib
import importlib
import itertools
import math
import secrets
import sys
import time
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

import numpy as np

from c2st_jax.engine import lanes
from c2st_jax.engine.recipes import Recipe
from c2st_jax.engine.reports import Results
from c2st_jax.engine.resources import Machine
from c2st_jax.engine.shipping import pack
from c2st_jax.engine.sources import Cells

_PREFIX = "c2st-jax"
# Dask spends longer on a task than a cheap test does on a chunk, so a task takes several chunks. Its length grows
# with the threads, which keeps the client to about this many tasks a second.
_TASKS_A_SECOND, _TASK_SECONDS, _MOST_CHUNKS_A_TASK = 40, (0.5, 10), 4096
_TASKS_A_THREAD = 3
_SHIPPING_ATTEMPTS = 3


def import_distributed() -> Any:
    try:
        import distributed
    except ImportError as error:
        raise ImportError("Running on a cluster needs Dask: pip install 'c2st-jax[dask]'.") from error
    return distributed


def check_client(executor: Any) -> None:
    client_class = getattr(sys.modules.get("distributed"), "Client", ())  # a client has imported it already
    if not isinstance(executor, client_class):
        raise TypeError(
            f"executor must be a dask.distributed.Client; got {type(executor).__name__}. Pass Client(cluster) or "
            "Client(address), after pip install 'c2st-jax[dask]'. This machine's cores are used without an executor."
        )
    if executor.asynchronous:
        raise ValueError("executor is an asynchronous Client. Make one with asynchronous=False.")
    if executor.status in ("closing", "closed"):
        raise ValueError("executor is a closed Client. Connect a new one.")


def machine_of(client: Any, progress: bool) -> Machine:
    """Ask a worker, since a laptop may drive GPUs. A task, unlike `client.run`, makes an empty cluster scale up."""
    if progress and not client.nthreads():
        print("Waiting for the cluster's first worker.", file=sys.stderr)
    # Lambdas travel by value. A task that names a function of a missing package could bring its worker down.
    try:
        client.run_on_scheduler(lambda: bool(importlib.import_module("c2st_jax")))
        with _explaining_losses():
            asked = client.submit(
                lambda: importlib.import_module("c2st_jax.engine.resources").this_machine(), pure=False
            )
            return asked.result()
    except ImportError as error:
        raise ValueError(
            f"The cluster cannot import c2st_jax ({error}). Install the same packages on the scheduler and the "
            "workers as here."
        ) from error


def run_on_cluster(
    client: Any, recipes: Sequence[Recipe], todos: Sequence[np.ndarray]
) -> Generator[tuple[int, Cells, Results]]:
    """Yield (job, cells, results) as tasks finish."""
    if not recipes:
        return
    from distributed import as_completed

    from c2st_jax.engine.cluster_worker import run_chunks

    load = _Load(client)
    tasks = (
        (index, cells) for index, recipe in enumerate(recipes) for cells in load.batches(index, recipe, todos[index])
    )
    pending: dict[Any, tuple[int, Cells]] = {}
    completed = as_completed(loop=client.loop)
    with _shipped(client, recipes) as shipment, _explaining_losses():
        try:
            while True:
                # A short queue keeps the memory of the client and the scheduler flat.
                for index, cells in itertools.islice(tasks, max(_TASKS_A_THREAD * load.threads - len(pending), 0)):
                    future = client.submit(run_chunks, shipment, index, cells, pure=False)
                    pending[future] = index, cells
                    completed.add(future)
                if not pending:
                    return
                for future, (results, seconds) in _gathered(client, completed.next_batch()):
                    index, cells = pending.pop(future)
                    load.seconds_a_chunk[index] = seconds / math.ceil(len(cells.trials) / recipes[index].chunking.size)
                    yield index, cells, results
        finally:
            if pending and client.status == "running":
                with contextlib.suppress(OSError):
                    client.cancel(list(pending))


def _gathered(client: Any, done: Sequence[Any]) -> Iterator[tuple[Any, tuple[Results, float]]]:
    """Errors come last, so that the tasks that finished beside them are not lost."""
    finished = [future for future in done if future.status == "finished"]
    for futures in filter(None, (finished, [future for future in done if future not in finished])):
        yield from zip(futures, client.gather(futures), strict=True)


class _Load:
    """How many threads the cluster has, and how many chunks make a task."""

    def __init__(self, client: Any) -> None:
        self._client, self._threads, self._counted = client, 1, -math.inf
        self.seconds_a_chunk: dict[int, float] = {}

    @property
    def threads(self) -> int:
        if time.monotonic() - self._counted > 1:
            self._threads, self._counted = max(sum(self._client.nthreads().values()), 1), time.monotonic()
        return self._threads

    def batches(self, index: int, recipe: Recipe, todo: np.ndarray) -> Iterator[Cells]:
        chunks = lanes.chunks(todo, recipe.first_lanes, recipe.chunking)
        left = int(todo.sum()) // recipe.chunking.size
        while True:
            seconds = np.clip(self.threads / _TASKS_A_SECOND, *_TASK_SECONDS)
            fitting = seconds / max(self.seconds_a_chunk.get(index, math.inf), 1e-9)
            count = max(int(min(fitting, left / self.threads, _MOST_CHUNKS_A_TASK)), 1)
            batch, left = list(itertools.islice(chunks, count)), left - count
            if not batch:
                return
            yield Cells(*map(np.concatenate, zip(*batch, strict=True)))


@contextlib.contextmanager
def _shipped(client: Any, recipes: Sequence[Recipe]) -> Iterator[str]:
    from c2st_jax.engine.cluster_worker import Shipment

    shipment, name = Shipment(pack(recipes)), f"{_PREFIX}/{client.id}/{secrets.token_hex(4)}"
    for abandoned in client.run_on_scheduler(_abandoned_shipments):
        _unship(client, abandoned)
    try:
        for attempt in range(1, _SHIPPING_ATTEMPTS + 1):
            try:
                client.register_plugin(shipment, name=name)
                break
            except OSError:  # a worker died meanwhile
                if attempt == _SHIPPING_ATTEMPTS:
                    raise
        yield name
    finally:
        _unship(client, name)


def _unship(client: Any, name: str) -> None:
    # A worker that died or never got the data must not cost the study its results.
    if client.status == "running":
        with contextlib.suppress(OSError, ValueError, KeyError):
            client.unregister_worker_plugin(name)


def _abandoned_shipments(dask_scheduler: Any) -> list[str]:
    """Those of clients that were killed before they could clean up."""
    ours = [name for name in dask_scheduler.worker_plugins if name.startswith(f"{_PREFIX}/")]
    return [name for name in ours if name.removeprefix(f"{_PREFIX}/").rpartition("/")[0] not in dask_scheduler.clients]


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
