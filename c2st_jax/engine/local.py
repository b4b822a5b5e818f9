"""Runs chunks on this machine's cores or devices.

JAX releases the GIL, so a pool of threads fills the cores with no global setting. The pool is given steps, each of
which runs a chunk or compiles the program of a coming job. BLAS is kept to one thread meanwhile.
"""

import collections
import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax
from threadpoolctl import LibController, OpenBLASController, ThreadpoolController

from c2st_jax.core.limits import core_count
from c2st_jax.core.platform import local_devices
from c2st_jax.core.sizes import ceil_div
from c2st_jax.engine.devices import CHUNKS_A_DEVICE, applying, jax_settings, trial_memory
from c2st_jax.engine.jobs import Job
from c2st_jax.engine.programs import MOST_LIVE_JOBS
from c2st_jax.engine.progress import current_notice, giving
from c2st_jax.engine.sources import Cells

# Earlier versions borrow SciPy's LAPACK.
XLA_HAS_OWN_LAPACK = jax.__version_info__ >= (0, 12, 2)
# On Windows, Ctrl-C cannot interrupt a wait that has no time limit.
_SECONDS_BETWEEN_SIGNALS = 0.2
# A short queue keeps memory flat, and lets Ctrl-C stop the run after the chunks in hand.
_STEPS_A_THREAD = 3

_blas_lock = threading.Lock()
_blas_holders = 0
_blas_threads_before: dict[LibController, int] = {}


class Finished(NamedTuple):
    """A chunk that has run. `results` is the job's report of these cells."""

    job: Job
    cells: Cells
    results: Any


_Step = Callable[[], Finished | None]


def run_locally(jobs: Sequence[Job], workers: int | None, memory: float) -> Generator[Finished]:
    """Yield the chunks of the jobs as they finish, using at most `memory` bytes on a CPU."""
    if not jobs:
        return
    threads, devices = _threads_and_devices(jobs, workers, memory)
    # Programs compiled too far ahead would be dropped before their turn.
    ahead = min(threads, MOST_LIVE_JOBS * (1 if jobs[0].cpu else len(devices)))
    settings, notice = jax_settings(with_device=True), current_notice.get()
    pool = ThreadPoolExecutor(threads, thread_name_prefix="c2st")
    pending: set[Future[Finished | None]] = set()

    def in_context(step: _Step) -> Finished | None:
        with applying(settings), giving(notice):
            return step()

    def newly_finished() -> Iterator[Finished]:
        done = wait(pending, timeout=_SECONDS_BETWEEN_SIGNALS, return_when=FIRST_COMPLETED).done
        pending.difference_update(done)
        # Errors come last, so that the chunks that finished beside them are not lost.
        for future in sorted(done, key=lambda future: future.exception() is not None):
            if (chunk := future.result()) is not None:
                yield chunk

    with one_blas_thread():
        try:
            for step in _steps(jobs, devices, ahead):
                pending.add(pool.submit(in_context, step))
                while len(pending) >= _STEPS_A_THREAD * threads:
                    yield from newly_finished()
            while pending:
                yield from newly_finished()
        except BaseException:
            for job in jobs:
                job.abandon()
            raise
        finally:
            pool.shutdown(cancel_futures=True)


def _threads_and_devices(jobs: Sequence[Job], workers: int | None, memory: float) -> tuple[int, list[jax.Device]]:
    devices = local_devices()[:workers]
    if not jobs[0].cpu:
        # Every core compiles, and each device's gate admits only its share of the chunks.
        return max(workers or core_count(), CHUNKS_A_DEVICE * len(devices)), devices
    largest = max(trial_memory(job.tasks[0], job.shapes[0], cpu=True) * job.chunking.width for job in jobs)
    wanted = workers or max(core_count(), len(devices))
    return int(min(wanted, max(memory / largest, 1))), devices


def _steps(jobs: Sequence[Job], devices: Sequence[jax.Device], ahead: int) -> Iterator[_Step]:
    """Deal the chunks to the devices in turn, and compile `ahead` programs early, each for the devices that use it."""

    def run(job: Job, cells: Cells, device: jax.Device) -> Finished:
        return Finished(job, cells, job.run(cells, device))

    turns = itertools.cycle(devices)
    devices_of_jobs = []
    # Only the first job with a program compiles it. The others' threads would stand waiting for that one.
    first_users: dict[tuple[Hashable, jax.Device], Job] = {}
    for job in jobs:
        chunk_count = ceil_div(int(job.todo.sum()), job.chunking.size)
        devices_of_jobs.append(list(itertools.islice(turns, min(chunk_count, len(devices)))))
        for device in devices_of_jobs[-1]:
            first_users.setdefault((job.kind, device), job)
    new_programs = collections.Counter(first_users.values())
    compilations = (functools.partial(job.compile_ahead, device) for (_, device), job in first_users.items())

    yield from itertools.islice(compilations, ahead)
    for job, devices_of_job in zip(jobs, devices_of_jobs, strict=True):
        yield from itertools.islice(compilations, new_programs[job])
        for cells, device in zip(job.chunks(), itertools.cycle(devices_of_job)):
            yield functools.partial(run, job, cells, device)


@contextlib.contextmanager
def one_blas_thread(for_xla: bool = True) -> Iterator[None]:
    """Keep BLAS to one thread while chunks run, or while a test runs on NumPy, which needs only NumPy's own.

    XLA calls LAPACK for eigenvalues, and NumPy samplers call BLAS. Its threads wait for each other by spinning, so when
    the cores are busy a small matrix takes 30 times as long. Their number also changes the rounding, and Dask's workers
    have one. The first thread to enter sets the limit, and the last to leave lifts it, unless someone has set another.
    """
    global _blas_holders
    with _blas_lock:
        if _blas_holders == 0:
            _blas_threads_before.clear()
        for library in _blas_libraries(for_xla):
            count = library.num_threads or 1
            if count > 1 and (_blas_holders == 0 or for_xla):
                _blas_threads_before.setdefault(library, count)
                _set_threads(library, 1)
        _blas_holders += 1
    try:
        yield
    finally:
        with _blas_lock:
            _blas_holders -= 1
            for library, count in _blas_threads_before.items():
                if _blas_holders == 0 and library.num_threads == 1:
                    _set_threads(library, count)


@functools.cache
def _blas_libraries(for_xla: bool) -> list[LibController]:
    """Return those with one limit for the whole process. That of MKL or OpenMP binds only the thread that sets it."""
    if for_xla:
        import scipy.linalg  # noqa: F401  (This loads the BLAS that XLA uses, so that it is found.)

    libraries = ThreadpoolController().select(user_api="blas").lib_controllers
    return [lib for lib in libraries if lib.internal_api != "mkl" and getattr(lib, "threading_layer", None) != "openmp"]


def _set_threads(library: LibController, count: int) -> None:
    """From 3.8, threadpoolctl obeys only the thread that first set OpenBLAS's limit, so that claim is cleared."""
    clear_claim = getattr(OpenBLASController, "clear_controlling_thread", lambda force: None)
    clear_claim(force=True)
    library.set_num_threads(count)
    clear_claim(force=False)
