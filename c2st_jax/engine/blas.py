"""Keeps BLAS to one thread while chunks run.

XLA calls LAPACK for eigenvalues. Its threads wait for each other by spinning, so when the cores are busy a small
matrix takes 30 times as long. Their number also changes the rounding, and Dask's workers have one.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController

_lock, _limit, _holders = threading.Lock(), contextlib.ExitStack(), 0


@functools.cache
def _controller() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  (loads the BLAS that XLA uses, so that it is found)

    return ThreadpoolController()


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit is the whole process's, so the first thread to enter sets it and the last to leave lifts it."""
    global _holders
    with _lock:
        if not _holders:
            _limit.enter_context(_controller().limit(limits=1, user_api="blas"))
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _limit.close()
