"""Keeps BLAS to one thread while chunks run.

XLA calls LAPACK for eigenvalues. Its threads wait for each other by spinning, so when the cores are busy a small
matrix takes 30 times as long. Their number also changes the rounding, and Dask's workers have one.
"""

import functools
from typing import Any


@functools.cache
def _controller() -> Any:
    import scipy.linalg  # noqa: F401  (loads the BLAS that XLA uses, so that it is found)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def one_blas_thread() -> Any:
    """A context manager. The limit is the whole process's, and belongs to the first thread that sets it."""
    return _controller().limit(limits=1, user_api="blas")
