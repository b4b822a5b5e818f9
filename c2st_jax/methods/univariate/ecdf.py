"""The Kolmogorov-Smirnov and Kuiper tests, which compare empirical distribution functions."""

import math

import jax.numpy as jnp
from jax import Array, lax

from c2st_jax.core import Outcome, Shape, pytree
from c2st_jax.core.loops import replace_if
from c2st_jax.methods.base import report, row_counts
from c2st_jax.methods.univariate.base import QUICK_CELLS, RankTest
from c2st_jax.numerics import rank_nulls
from c2st_jax.numerics.permutations import EPS, PValue, relabellings, resampled_pvalue
from c2st_jax.numerics.rank_nulls import path_height
from c2st_jax.numerics.ranks import pool, sort_keys

Triple = tuple[Array, Array, Array]

# A null that assumes no ties is conservative with them, and negligibly so below this share of tied rows.
_LIGHT_TIES = 0.02
_MOST_PERMUTED_ROWS = 100_000
# From this n m / (n + m) on, the corrected limit is within 2% of the exact p-value at usual levels.
_ASYMPTOTIC_SIZE = 1000


@pytree
class EcdfTest(RankTest):
    """The statistic combines the highest and the lowest difference of the distribution functions."""

    def _combine(self, highest: Array, lowest: Array) -> Array:
        raise NotImplementedError

    def _log_equal_sizes(self, height: Array, n: int) -> Array:
        raise NotImplementedError

    def _log_asymptotic(self, distance: Array, n: int, m: int) -> Array:
        raise NotImplementedError

    def _log_lattice(self, height: Array, ends_tie: Array, n: int, m: int) -> Array:
        raise NotImplementedError

    def _counts_by_default(self, n: int, m: int) -> bool:
        return self._exact_cells(n, m) <= QUICK_CELLS

    def memory(self, shape: Shape) -> int:
        rows = shape.n + shape.m
        permutes = self.null == "permutation" or shape.group > 1 or rows <= _MOST_PERMUTED_ROWS
        return super().memory(shape) + 2 * permutes * rows // shape.group * self.permutations

    def _test(self, key: Array, x: Array, y: Array, group: int) -> Outcome:
        n, m = len(x), len(y)
        x_keys, y_keys = sort_keys(x[:, 0]), sort_keys(y[:, 0])
        pooled = pool(x_keys, y_keys)
        ends_tie = pooled.ends_tie
        x_count = jnp.zeros(n + m, jnp.int32).at[pooled.find(x_keys)].add(1, mode="promise_in_bounds")
        path = path_height(jnp.cumsum(x_count, dtype=jnp.int32), jnp.arange(1, n + m + 1, dtype=jnp.int32), n, m)
        path = jnp.where(ends_tie, path, 0)
        height = self._combine(path.max(), path.min())
        distance = height.astype(jnp.float32) / float(math.lcm(n, m))

        def counted() -> PValue:
            return PValue.from_formula(jnp.where(height == 0, 0, self._log_lattice(height, ends_tie, n, m)))

        def permuted() -> PValue:
            return self._permuted(key, jnp.argsort(jnp.concatenate([x_keys, y_keys])) // group, ends_tie, n, group)

        counts = self.null == "exact" or self._counts_by_default(n, m)
        given_ties, affordable = counted if counts else permuted, counts or n + m <= _MOST_PERMUTED_ROWS
        if self.null == "permutation" or group > 1:
            pvalue = permuted()
        elif self.null == "asymptotic":
            pvalue = PValue.from_formula(self._log_asymptotic(distance, n, m))
        elif n != m and affordable and (counts or n * m / (n + m) < _ASYMPTOTIC_SIZE):
            pvalue = given_ties()
        else:
            without_ties = self._log_equal_sizes(height, n) if n == m else self._log_asymptotic(distance, n, m)
            pvalue = PValue.from_formula(without_ties)
            if affordable:
                pvalue = replace_if(
                    pooled.tied_share > (0 if self.null == "exact" else _LIGHT_TIES), given_ties, pvalue
                )
        return report(distance, pvalue, {"rows_used": row_counts(x, y)})

    def _permuted(self, key: Array, owners: Array, ends_tie: Array, n: int, group: int) -> PValue:
        """Walk all the relabelled paths together. `owners` is the group of each sorted row."""
        m = len(owners) - n
        labels = relabellings(key, n // group, m // group, self.permutations)

        def advance(state: Triple, row: Triple) -> tuple[Triple, None]:
            (x_rows, highest, lowest), (rows, owner, visible) = state, row
            x_rows += labels[owner]
            height = jnp.where(visible, path_height(x_rows, rows, n, m), 0)
            return (x_rows, jnp.maximum(highest, height), jnp.minimum(lowest, height)), None

        none = jnp.zeros(labels.shape[1], jnp.int32)
        level = path_height(none, none, n, m)
        rows = jnp.arange(1, n + m + 1, dtype=jnp.int32)
        _, highest, lowest = lax.scan(advance, (none, level, level), (rows, owners, ends_tie))[0]
        exact = jnp.issubdtype(level.dtype, jnp.integer)
        return resampled_pvalue(self._combine(highest, lowest), 0 if exact else 4 * EPS * math.lcm(n, m))


@pytree
class KolmogorovSmirnov(EcdfTest):
    """D = max |F - G|, the largest distance between the two distribution functions.

    >>> KolmogorovSmirnov(null="exact").title
    'the Kolmogorov-Smirnov test'
    """

    title = "the Kolmogorov-Smirnov test"

    _log_equal_sizes = staticmethod(rank_nulls.log_ks_equal_sizes)
    _log_asymptotic = staticmethod(rank_nulls.log_ks_asymptotic)
    _log_lattice = staticmethod(rank_nulls.log_ks_lattice)
    _exact_cells = staticmethod(rank_nulls.ks_lattice_cells)

    def _combine(self, highest: Array, lowest: Array) -> Array:
        return jnp.maximum(highest, -lowest)

    def _counts_by_default(self, n: int, m: int) -> bool:
        # The alternative, 1,000 permutations, costs as much as a table 5,000 cells wide.
        return min(n, m) <= 5000 and n + m <= _MOST_PERMUTED_ROWS


@pytree
class Kuiper(EcdfTest):
    """V = max (F - G) + max (G - F), which sees a change of spread better than D does (Kuiper, 1962).

    >>> Kuiper().null
    'auto'
    """

    title = "Kuiper's test"
    min_rows = 2

    _log_equal_sizes = staticmethod(rank_nulls.log_kuiper_equal_sizes)
    _log_asymptotic = staticmethod(rank_nulls.log_kuiper_asymptotic)
    _log_lattice = staticmethod(rank_nulls.log_kuiper_lattice)
    _exact_cells = staticmethod(rank_nulls.kuiper_lattice_cells)

    def _combine(self, highest: Array, lowest: Array) -> Array:
        return highest - lowest
