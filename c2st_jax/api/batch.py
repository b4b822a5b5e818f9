"""One test on many pairs of samples."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from c2st_jax.api.choice import DEFAULT_METHOD, as_method, suited_to
from c2st_jax.api.notices import warn_of_few_rows, warn_of_results
from c2st_jax.api.results import BatchResult
from c2st_jax.api.runners import run_pairs
from c2st_jax.core import Method, Shape
from c2st_jax.core.rules import one_of
from c2st_jax.core.seeds import as_seed
from c2st_jax.data.batches import as_stacks, each_pair, in_pair, is_uniform
from c2st_jax.data.samples import Samples
from c2st_jax.data.tables import Columns
from c2st_jax.engine.adapters import adapted_method
from c2st_jax.engine.execution import Execution, Pairs
from c2st_jax.engine.reports import Results
from c2st_jax.methods.names import name_of


def batch_test(
    xs: Any,
    ys: Any,
    method: Any = DEFAULT_METHOD,
    *,
    rng: Any = None,
    nan_policy: str = "raise",
    columns: Columns = None,
    exclude: Columns = None,
    progress: bool = False,
    workers: int | None = None,
    chunk_size: int | None = None,
    memory_limit: float | None = None,
    **fields: Any,
) -> BatchResult:
    """Test xs[i] against ys[i] for every i, on every core or device.

    `xs` is (pairs, n, d) and `ys` is (pairs, m, d); 2-D arrays have one feature. Or they are two lists of arrays or
    frames, of any sizes. A pair's result does not depend on the other pairs. With `nan_policy="propagate"`, a pair
    with a missing number or infinity is not `ok`.
    The other arguments are those of `two_sample_test` and `power`.

    >>> import numpy as np
    >>> xs, ys = np.random.default_rng(0).normal(size=(2, 50, 30))
    >>> batch_test(xs, ys, "ks").pvalue.shape
    (50,)
    """
    chosen, seed = as_method(method, fields), as_seed(rng)
    one_of("raise", "omit", "propagate").check("nan_policy", nan_policy)
    if is_uniform(xs) and is_uniform(ys) and nan_policy != "omit" and columns is None and exclude is None:
        xs, ys = as_stacks(xs, ys, nan_policy)
        stacks = [Pairs(adapted_method(chosen), xs, ys, 1, np.arange(len(xs)))]
    else:
        stacks = _stacked_by_size(chosen, each_pair(xs, ys, nan_policy, columns, exclude))
    label, parts = name_of(chosen), run_pairs(Execution(workers, chunk_size, memory_limit, progress), stacks, seed)
    order = np.argsort(np.concatenate([stack.numbers for stack in stacks]))
    results, rows = _joined(parts, order), [pair for stack in stacks for pair in zip(stack.xs, stack.ys, strict=True)]
    xs, ys = zip(*(rows[i] for i in order), strict=True)
    warn_of_results(label, results, xs, ys, "pairs")
    for stack, part in zip(stacks, parts, strict=True):
        warn_of_few_rows(label, part, stack.method.smallest_pvalue, stack.xs.shape[1], stack.ys.shape[1])
    return BatchResult(
        method=label,
        statistic=results.statistic,
        pvalue=results.pvalue,
        log_pvalue=results.log_pvalue,
        seed=seed,
        details=results.details,
        n=np.array([*map(len, xs)]),
        m=np.array([*map(len, ys)]),
    )


def _stacked_by_size(method: Method, pairs: Iterable[Samples]) -> list[Pairs]:
    alike: dict[object, dict[int, Samples]] = defaultdict(dict)
    for number, pair in enumerate(pairs):
        alike[pair.x.shape, pair.y.shape, pair.x.dtype, pair.y.dtype, pair.mixed][number] = pair
    stacks = []
    for members in alike.values():
        number, first = next(iter(members.items()))
        try:
            test = adapted_method(suited_to(method, first))
            test.validate(Shape(len(first.x), *first.y.shape))
        except ValueError as error:
            raise in_pair(number, error) from error
        xs, ys = np.stack([pair.x for pair in members.values()]), np.stack([pair.y for pair in members.values()])
        stacks.append(Pairs(test, xs, ys, 1, np.array(list(members))))
    return stacks


def _joined(parts: Sequence[Results], order: np.ndarray) -> Results:
    """A detail whose shape depends on the pair is left out."""
    if len(parts) == 1:
        return parts[0]

    def join(arrays: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate(list(arrays))[order]

    shapes = [{(name, a.shape[1:]) for name, a in part.details.items() if isinstance(a, np.ndarray)} for part in parts]
    shared = {name for name, _ in set.intersection(*shapes)}
    details = {name: join(part.details[name] for part in parts) for name in parts[0].details if name in shared}
    errors = None if parts[0].errors is None else join(np.asarray(part.errors) for part in parts)
    statistic, pvalue, log_pvalue, resamples = (
        join(arrays) for arrays in zip(*(part[:4] for part in parts), strict=True)
    )
    return Results(statistic, pvalue, log_pvalue, resamples, details, errors=errors)
