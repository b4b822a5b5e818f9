"""Runs chunks on this machine's cores or devices."""

import functools
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

from c2st_jax.engine.blas import one_blas_thread
from c2st_jax.engine.jobs import Job, Results
from c2st_jax.engine.resources import core_count, local_devices, trial_memory
from c2st_jax.engine.sources import Rows


class Finished(NamedTuple):
    job: Job
    rows: Rows
    results: Results


def _slots(jobs: Sequence[Job], workers: int | None, memory: float) -> list[Any]:
    """One device for each thread."""
    devices = local_devices()
    if devices[0].platform != "cpu":
        # A second thread prepares and compiles while the first one's chunk runs.
        return (devices[:workers]) * 2
    largest = max(trial_memory(job.methods[0], job.shape) * job.chunking.width for job in jobs)
    count = min(workers or max(core_count(), len(devices)), max(memory / largest, 1))
    return [devices[i % len(devices)] for i in range(int(count))]


def run_locally(jobs: Sequence[Job], workers: int | None, memory: float) -> Iterator[Finished]:
    """Yield chunks as they finish. JAX releases the GIL, so threads fill the cores with no global setting."""
    if not jobs:
        return
    slots = _slots(jobs, workers, memory)
    free: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for device in slots:
        free.put(device)

    def run(job: Job, rows: Rows) -> Finished:
        device = free.get()
        try:
            return Finished(job, rows, job.run(rows, device))
        finally:
            free.put(device)

    def tasks() -> Iterator[Callable[[], Finished | None]]:
        # Compile a few jobs ahead, so that no thread waits on another's compilation.
        ahead = len(slots)
        for index in range(-ahead, len(jobs)):
            if index + ahead < len(jobs):
                yield from (functools.partial(jobs[index + ahead].compile, device) for device in set(slots))
            if index >= 0:
                yield from (functools.partial(run, jobs[index], rows) for rows in jobs[index].chunks())

    pool = ThreadPoolExecutor(len(slots), thread_name_prefix="c2st")
    pending: set[Future[Finished | None]] = set()

    def finished() -> Iterator[Finished]:
        done = wait(pending, return_when=FIRST_COMPLETED).done
        pending.difference_update(done)
        return filter(None, (future.result() for future in done))

    with one_blas_thread():
        try:
            for task in tasks():
                pending.add(pool.submit(task))
                # A short queue keeps memory flat, and lets Ctrl-C stop the run after the chunks in hand.
                if len(pending) >= 3 * len(slots):
                    yield from finished()
            while pending:
                yield from finished()
        finally:
            pool.shutdown(cancel_futures=True)
