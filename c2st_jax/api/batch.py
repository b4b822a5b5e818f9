"""One test on many pairs of samples."""

from typing import Any

from c2st_jax.api.choice import DEFAULT_METHOD, as_method
from c2st_jax.api.notices import warn_of_few_rows, warn_of_results
from c2st_jax.api.results import BatchResult
from c2st_jax.api.runners import run_pairs
from c2st_jax.core.seeds import as_seed
from c2st_jax.data.batches import as_batches
from c2st_jax.engine.adapters import adapted_method
from c2st_jax.engine.execution import Execution
from c2st_jax.methods.names import name_of


def batch_test(
    xs: Any,
    ys: Any,
    method: Any = DEFAULT_METHOD,
    *,
    rng: Any = None,
    nan_policy: str = "raise",
    progress: bool = False,
    workers: int | None = None,
    chunk_size: int | None = None,
    memory_limit: float | None = None,
    **fields: Any,
) -> BatchResult:
    """Test xs[i] against ys[i] for every i, on every core or device.

    `xs` is (pairs, n, d) and `ys` is (pairs, m, d); 2-D arrays have one feature. A pair's result does not
    depend on the other pairs. With `nan_policy="propagate"`, a pair with NaN or infinity is not `ok`.
    The other arguments are those of `two_sample_test` and `power`.

    >>> import numpy as np
    >>> xs, ys = np.random.default_rng(0).normal(size=(2, 50, 30))
    >>> batch_test(xs, ys, "ks").pvalue.shape
    (50,)
    """
    chosen, seed = as_method(method, fields), as_seed(rng)
    xs, ys = as_batches(xs, ys, nan_policy)
    label, test = name_of(chosen), adapted_method(chosen)
    results = run_pairs(Execution(workers, chunk_size, memory_limit, progress), test, xs, ys, seed)
    warn_of_results(label, results, xs, ys, "pairs")
    warn_of_few_rows(label, results, test.smallest_pvalue, xs.shape[1], ys.shape[1])
    return BatchResult(
        method=label,
        statistic=results.statistic,
        pvalue=results.pvalue,
        log_pvalue=results.log_pvalue,
        seed=seed,
        details=results.details,
    )
