"""Worker processes for Python code that holds the GIL. They outlive a run, since starting them takes seconds."""

import atexit
import contextlib
import functools
import hashlib
import multiprocessing
import os
import signal
import sys
import sysconfig
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from typing import TypeVar

from c2st_jax.core.host import core_count

T = TypeVar("T")

_IDLE_SECONDS = 120
# A worker has one core to itself, and no claim on an accelerator.
_ENVIRONMENT = {"JAX_PLATFORMS": "cpu"} | {
    f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "NUMBA", "NUMEXPR")
}


def _importable_code() -> str:
    """Changes when a worker that is already running would hold an old copy of one of the user's modules."""
    folders = [*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), os.path.dirname(os.path.dirname(__file__))]
    installed = tuple(folder + os.sep for folder in folders)
    paths = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
    changed = []
    for path in paths:
        if isinstance(path, str) and not path.startswith(installed):
            with contextlib.suppress(OSError):
                changed.append((path, os.stat(path).st_mtime_ns))
    return hashlib.sha256(repr((os.getcwd(), sys.path, sorted(changed))).encode()).hexdigest()


def _start_worker() -> None:
    """Finding this function imports the package, so that all workers do it at once."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches them through `abandon`


@functools.lru_cache(maxsize=1)
def _workers(count: int, importable_code: str) -> Executor:
    """Those that the cache drops end when the last run lets go of them."""
    import loky

    return loky.ProcessPoolExecutor(count, timeout=_IDLE_SECONDS, env=_ENVIRONMENT, initializer=_start_worker)


atexit.register(_workers.cache_clear)  # later, loky could no longer clean up


class Processes:
    """One run's use of the workers. What cannot be sent to them runs here, under `turn`."""

    def __init__(self, workers: int | None) -> None:
        self.count = 1 if multiprocessing.current_process().daemon else workers or core_count()
        self.turn = threading.Lock()
        self._lock = threading.Lock()
        self._executor: Executor | None = None
        self._pending: list[Future] = []
        self._abandoned = False

    def map(self, function: Callable[..., T], calls: Sequence[tuple[object, ...]]) -> list[T]:
        try:
            with self._lock:
                self.check_wanted()
                self._executor = self._executor or _workers(self.count, _importable_code())
                futures = [self._executor.submit(function, *arguments) for arguments in calls]
                self._pending = [future for future in self._pending if not future.done()] + futures
            return [future.result() for future in futures]
        except BrokenExecutor as error:
            _workers.cache_clear()
            raise OSError(
                "A worker process died while it ran your method, which has crashed or run out of memory. With "
                "workers=1 it runs in this process, one trial at a time."
            ) from error

    def check_wanted(self) -> None:
        if self._abandoned:
            raise CancelledError

    def abandon(self) -> None:
        """Stop the calls in hand, which may never end."""
        with self._lock:
            self._abandoned = True
            if self._executor is not None and not all(future.done() for future in self._pending):
                _workers.cache_clear()
                self._executor.shutdown(kill_workers=True)  # type: ignore[call-arg]
                self._executor = None
