"""The Wilcoxon-Mann-Whitney test."""

import jax.numpy as jnp
from jax import Array

from c2st_jax.core import Outcome, pytree
from c2st_jax.core.loops import replace_if
from c2st_jax.methods.base import report, row_counts
from c2st_jax.methods.univariate.base import QUICK_CELLS, RankTest
from c2st_jax.numerics.permutations import PValue, permuted_sums, resampled_pvalue, sum_tolerance
from c2st_jax.numerics.rank_nulls import log_rank_sum_exact, rank_sum_cells
from c2st_jax.numerics.ranks import pool, sort_keys
from c2st_jax.numerics.shuffles import group_means
from c2st_jax.numerics.sorting import at
from c2st_jax.numerics.tails import log_normal_tail


@pytree
class MannWhitney(RankTest):
    """U counts the pairs in which the row of x is larger, and half of the tied pairs. Two-sided.

    `null="asymptotic"` is the normal approximation with tie and continuity corrections, as in SciPy.

    >>> MannWhitney().null
    'auto'
    """

    title = "the Mann-Whitney test"

    _exact_cells = staticmethod(rank_sum_cells)

    def _test(self, key: Array, x: Array, y: Array, group: int) -> Outcome:
        n, m = len(x), len(y)
        x_keys, y_keys = sort_keys(x[:, 0]), sort_keys(y[:, 0])
        pooled = pool(x_keys, y_keys)
        ranks = pooled.centred_ranks.astype(jnp.float32)
        x_ranks = at(pooled.centred_ranks, pooled.find(x_keys))
        excess = x_ranks.astype(jnp.float32).sum()  # 2 (U - n m / 2)

        def permuted() -> PValue:
            in_row_order = at(ranks, pooled.find(jnp.concatenate([x_keys, y_keys])))
            values = group_means(in_row_order, group)[:, None]
            sums = permuted_sums(key, values, n // group, self.permutations)[0]
            return resampled_pvalue(jnp.abs(sums), sum_tolerance(values))

        if self.null == "permutation" or group > 1:
            pvalue = permuted()
        elif self.null == "exact" or (self.null == "auto" and rank_sum_cells(n, m) <= QUICK_CELLS):
            pvalue = PValue.from_formula(log_rank_sum_exact(excess, pooled.centred_ranks, n, m))
        else:
            spread = jnp.sqrt(n * m / (n + m - 1) * (ranks**2).mean())
            log_pvalue = jnp.log(jnp.float32(2)) + log_normal_tail((jnp.abs(excess) - 1) / spread)
            pvalue = PValue.from_formula(jnp.where(spread > 0, log_pvalue, 0))
            if self.null == "auto":
                pvalue = replace_if(_far_from_normal(pooled.centred_ranks, spread), permuted, pvalue)
        # Floats cancel when U is small. Integers wrap around, but are exact once U is known to fit.
        rough, wrapped = float(n * m) + excess, x_ranks.sum(dtype=jnp.int32) + ((n * m + 2**31) % 2**32 - 2**31)
        statistic = jnp.where(rough < 2**30, wrapped.astype(jnp.float32), rough) / 2
        return report(
            statistic,
            pvalue,
            {"probability_x_larger": statistic / float(n * m), "rows_used": row_counts(x, y)},
        )


def _far_from_normal(ranks: Array, spread: Array) -> Array:
    """Whether ties make the rank sum move in coarse steps. Rare values, which skew it, do that too."""
    return jnp.diff(ranks).max() > jnp.maximum(0.04 * spread, 2)
