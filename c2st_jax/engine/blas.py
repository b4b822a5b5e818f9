"""Keeps BLAS to one thread while chunks run.

XLA calls LAPACK for eigenvalues. Its threads wait for each other by spinning, so when the cores are busy a small
matrix takes 30 times as long. Their number also changes the rounding, and Dask's workers have one.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

_lock = threading.Lock()
_limits: list[Any] = []


@functools.cache
def _controller() -> Any:
    import scipy.linalg  # noqa: F401  (loads the BLAS that XLA uses, so that it is found)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit is the whole process's, so the first thread in sets it and the last one out lifts it."""
    with _lock:
        _limits.append(_limits[0] if _limits else _controller().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _lock:
            limit = _limits.pop()
            if not _limits:
                limit.restore_original_limits()
