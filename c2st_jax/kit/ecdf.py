"""The base of tests of one feature that add up a function of the two distribution functions."""

import abc
from typing import NamedTuple

from jax import Array

from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.fields import pytree, static
from c2st_jax.core.loops import fold_blocks, in_blocks
from c2st_jax.core.method import Outcome
from c2st_jax.core.primitives import at, matmul, running_counts
from c2st_jax.core.runners import xp
from c2st_jax.core.sizes import as_float, indices, least
from c2st_jax.kit.base import MAX_ROWS, ResamplingMethod, check_one_feature, check_size, report, row_counts
from c2st_jax.numerics.permutations import EPS, most_block_cells, relabellings, resampled_pvalue, resampling_rows
from c2st_jax.numerics.ranks import padded_keys, pool

# For each relabelling, a walk holds the rows of x before the latest tie and so far, and the sum less the observed one.
# Its last entry has the observed sum, and that of the sizes of its terms.
_Walk = tuple[Array, Array, Array, Array]


class Tie(NamedTuple):
    """Where one distinct value lies in one sample. The counts are floats, which broadcast over values and draws.

    Attributes:
        upto: the sample's rows that are at most this value.
        tied: those that equal it.
        size: all its rows.
    """

    upto: Array
    tied: Array
    size: Array

    @property
    def below(self) -> Array:
        """The rows below the value, and half of those that equal it."""
        return self.upto - self.tied / 2

    @property
    def above(self) -> Array:
        """The rows above the value, and the other half."""
        return self.size - self.below


@pytree
class EcdfSumMethod(ResamplingMethod):
    """An exact test of one feature whose statistic is a sum over the distinct pooled values. Implement `terms`.

    Attributes:
        max_rows: the most pooled rows to accept, as every permutation's labels are stored. None lifts the limit.

    Examples:
        >>> import c2st_jax as cj
        >>> @cj.pytree
        ... class Area(cj.kit.EcdfSumMethod):
        ...     def terms(self, x, y):
        ...         return abs(x.upto / x.size - y.upto / y.size)
        >>> cj.two_sample_test([1, 2, 3, 4], [5, 6, 7, 8], Area(), rng=0).statistic
        4.0
    """

    schemes = ("independent", "groups", "pairs")
    invariance = "monotone"

    max_rows: int | None = static(default=500_000, rule=MAX_ROWS, kw_only=True)

    @abc.abstractmethod
    def terms(self, x: Tie, y: Tie) -> Array:
        """Give what each distinct value adds to the statistic. Larger must mean more different.

        Args:
            x: the counts of x at some values, under each relabelling.
            y: those of y.

        Returns:
            An array of the shape of `x.upto`.
        """

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        check_one_feature(self.title, shape, "auto")
        check_size(self.title, shape, self.max_rows)

    def memory(self, shape: Shape) -> int:
        cells = (shape.n + shape.m) * (self.permutations + 1)
        return super().memory(shape) + 2 * cells + 32 * min(cells, most_block_cells(self.permutations))

    def numpy_seconds(self, shape: Shape) -> float:
        return super().numpy_seconds(shape) + 3e-8 * (shape.n + shape.m) * self.permutations

    def test(self, key: Array, batch: Batch) -> Outcome:
        keys = padded_keys(batch.rows[:, 0], batch.total)
        pooled, size = pool(keys, batch.total), resampling_rows(len(keys), self.permutations)
        labels = relabellings(key, batch, self.permutations, least(size, len(keys) // batch.group))
        labels = labels.reshape(-1, labels.shape[2])
        owners = in_blocks(xp.argsort(keys, stable=True).astype(xp.int32) // batch.group, size)
        starts, is_last = in_blocks(pooled.tie_start, size), in_blocks(pooled.ends_tie, size)
        n, m, ones = as_float(batch.n), as_float(batch.m), xp.ones(size, xp.float32)

        def advance(i: Array, walk: _Walk) -> _Walk:
            before_tie, so_far, gaps, observed = walk
            upto = so_far[None] + running_counts(at(labels, owners[i]))
            # A tie may have begun in an earlier block.
            earlier = xp.concatenate([before_tie[None], so_far[None], upto])
            before = at(earlier, xp.maximum(starts[i] - i * size + 1, 0))
            ranks = (i * size + indices(size) + 1)[:, None]
            x = Tie(as_float(upto), as_float(upto - before), n)
            y = Tie(as_float(ranks) - x.upto, as_float(ranks - starts[i][:, None]) - x.tied, m)
            terms = xp.where(is_last[i][:, None], self.terms(x, y), 0)
            own = terms[:, 0]  # Differences from it stay small, and so keep their digits.
            sums = xp.stack([own.sum(), xp.abs(own).sum()])
            return before[-1], upto[-1], gaps + matmul(ones, terms - own[:, None]), observed + sums

        none = xp.zeros(labels.shape[1], xp.int32)
        start = none, none, as_float(none), xp.zeros(2, xp.float32)
        *_, gaps, (statistic, scale) = fold_blocks(advance, start, batch.total, size, len(keys))
        pvalue = resampled_pvalue(gaps, 8 * EPS * scale, self.permutations)
        return report(statistic, pvalue, {"rows_used": row_counts(*batch.counts)})
