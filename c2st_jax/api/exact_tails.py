"""Rank tests on the host's own arrays: tails that the device only bounds or resamples are worked out here."""

import dataclasses

import numpy as np

from c2st_jax.core import AbstractMethod
from c2st_jax.engine.reports import Results
from c2st_jax.methods import KolmogorovSmirnov, Kuiper, MannWhitney
from c2st_jax.methods.univariate.ecdf import COARSE_TIE, MOST_PERMUTED_ROWS, has_quick_table
from c2st_jax.numerics.contingency import Table, log_ks_tail, log_kuiper_bound
from c2st_jax.numerics.score_sums import log_rank_sum_tail


def chooses_its_null(method: AbstractMethod, group: int) -> bool:
    """Whether this is a built-in rank test that is free to use the best null there is."""
    is_rank_test = type(method) in (KolmogorovSmirnov, Kuiper, MannWhitney)
    return is_rank_test and getattr(method, "null", None) == "auto" and group == 1


def _is_large_ks(method: AbstractMethod, n: int, m: int, group: int) -> bool:
    return chooses_its_null(method, group) and isinstance(method, KolmogorovSmirnov) and not has_quick_table(n, m)


def without_idle_permutations(method: AbstractMethod, n: int, m: int, group: int) -> AbstractMethod:
    """`with_exact_tails` would replace whatever they gave."""
    return dataclasses.replace(method, permutations=1) if _is_large_ks(method, n, m, group) else method  # type: ignore[call-arg]


def with_exact_tails(method: AbstractMethod, results: Results, xs: np.ndarray, ys: np.ndarray, group: int) -> Results:
    """The results are those of one pair, or of a stack of them."""
    if not chooses_its_null(method, group):
        return results
    (n, m), shape = (xs.shape[-2], ys.shape[-2]), np.shape(results.pvalue)
    pvalues, logs, resamples = (np.array(each).ravel() for each in results[1:4])
    large_ks = _is_large_ks(method, n, m, group)
    may_ignore_ties = large_ks or (isinstance(method, Kuiper) and n + m > MOST_PERMUTED_ROWS)
    resamples[np.isnan(pvalues)] = 0
    for i in np.flatnonzero(~np.isnan(pvalues) & ((resamples > 0) | may_ignore_ties)):
        table = Table.of(xs.reshape(-1, n)[i], ys.reshape(-1, m)[i])
        if not resamples[i] and table.pooled.max() <= COARSE_TIE * (n + m):
            continue
        if large_ks or len(table.pooled) <= 2:  # with two values, the three rank tests are the same
            log = log_ks_tail(table)
        elif pvalues[i] * (resamples[i] + 1) < 1.5:
            # At levels above the floor the permutations still decide, so the level holds.
            log = log_kuiper_bound(table) if isinstance(method, Kuiper) else log_rank_sum_tail(table)
            if log >= logs[i]:
                continue
        else:
            continue
        pvalues[i], logs[i], resamples[i] = np.exp(log), log, 0
    return results._replace(
        pvalue=pvalues.reshape(shape), log_pvalue=logs.reshape(shape), resamples=resamples.reshape(shape)
    )
