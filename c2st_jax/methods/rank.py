"""The rank tests of one feature: Kolmogorov-Smirnov, Kuiper and Mann-Whitney.

Each takes its null from a formula, from an exact count of the labellings, or from permutations, whichever is accurate
and quick for the sizes and ties at hand. The host may then refine a small p-value, as `ExactTails` describes.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Self

import numpy as np
from jax import Array

from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.designs import ROWS_OR_GROUPS
from c2st_jax.core.errors import Field, Message
from c2st_jax.core.fields import one_of, overridden, pytree, static
from c2st_jax.core.loops import fold_blocks, in_blocks
from c2st_jax.core.method import Outcome
from c2st_jax.core.padded import room_of, value_of
from c2st_jax.core.platform import on_cpu
from c2st_jax.core.primitives import add_at, at, replace_if
from c2st_jax.core.runners import lax, on_numpy, xp
from c2st_jax.core.sizes import as_float, indices, least, mean_of, most, zero_padding
from c2st_jax.kit import PValue, permuted_sums, relabellings, resampled_pvalue, sum_tolerance
from c2st_jax.kit.base import ResamplingMethod, check_one_feature, report, row_counts
from c2st_jax.numerics import rank_nulls
from c2st_jax.numerics.contingency import ContingencyTable, log_ks_tail, log_kuiper_bound, log_rank_sum_tail
from c2st_jax.numerics.permutations import EPS, fold_relabellings, most_block_cells, resampling_rows
from c2st_jax.numerics.rank_nulls import Lattice
from c2st_jax.numerics.ranks import LANES, MOST_NETWORK_ROWS, Pooled, padded_keys, pool, smaller_sample
from c2st_jax.numerics.tails import log_normal_tail

# A counting table may have this many cells under null="auto", and this many under null="exact".
_QUICK_CELLS = 2e6
_MOST_CELLS = 2e10
# For the rank sum, those tables hold up to this min(n, m) (n + m).
_QUICK_REACH = math.isqrt(int(_QUICK_CELLS) // 2)
_LONGEST_REACH = math.isqrt(int(_MOST_CELLS) // 2)
# The table of Kolmogorov-Smirnov costs as much as 1,000 permutations when it is this wide.
_WIDEST_QUICK_TABLE = 5000
# A null that assumes no ties is conservative with them, and negligibly so below this share of tied rows.
_LIGHT_TIES = 0.02
# Past this many rows, permuting is worth its time only if one value has more than the coarse share of them.
_MOST_PERMUTED_ROWS = 100_000
_COARSE_TIE = 1e-3
# From this n m / (n + m) on, the corrected limit is within 2% of the exact p-value at usual levels.
_ASYMPTOTIC_SIZE = 1000

# For each relabelling, a walk holds the rows of x so far, and the path's highest and lowest points.
Walk = tuple[Array, Array, Array]


@pytree
class RankTest(ResamplingMethod):
    """A test on one feature that sees only the order of the pooled values."""

    revision = 2
    invariance = "monotone"

    null: str = static(default="auto", rule=one_of("auto", "exact", "asymptotic", "permutation"))

    def numpy_seconds(self, shape: Shape) -> float:
        """The shape does not show the ties, so this allows for the slowest null that they could call for."""
        counted = self._exact_cells(shape.n, shape.m)
        if self.null != "exact" and counted > _QUICK_CELLS:
            counted = 0
        return super().numpy_seconds(shape) + (shape.n + shape.m) * (2e-5 + 4e-9 * self.permutations) + 2e-8 * counted

    def cpu_width(self, shape: Shape) -> int:
        return LANES if 256 <= shape.n + shape.m <= MOST_NETWORK_ROWS else 1

    @abc.abstractmethod
    def _exact_cells(self, n: int, m: int) -> float:
        """Return the work of counting the exact null, given the ties."""

    @abc.abstractmethod
    def _log_far_tail(self, table: ContingencyTable) -> float:
        """Return the log of the p-value given the ties, or of a bound on it that is close where it is small."""

    def chooses_its_null(self, group: int) -> bool:
        """Say whether the test is free to use the best null there is. A user's subclass may have another statistic."""
        return self.null == "auto" and group == 1 and not overridden(self)

    def flag_statistic(self, x: np.ndarray, y: np.ndarray, group: int) -> float | None:
        return self._flag_statistic(ContingencyTable.of(x, y), len(x), len(y)) if self.chooses_its_null(group) else None

    def _flag_statistic(self, table: ContingencyTable, n: int, m: int) -> float:
        """Return the gap between the shares of one value in x and in y."""
        return float(abs(table.in_x[0] / n - (table.pooled[0] - table.in_x[0]) / m))

    def before_exact_tails(self, shape: Shape) -> Self:
        return self

    def _may_ignore_ties(self, n: int, m: int) -> bool:
        """Say whether the device may take a formula that assumes no ties, however many there are."""
        return False

    def wants_exact_tail(self, shape: Shape, resamples: int) -> bool:
        return (resamples > 0 or self._may_ignore_ties(shape.n, shape.m)) and self.chooses_its_null(shape.group)

    def log_exact_tail(self, x: np.ndarray, y: np.ndarray, log_pvalue: float, resamples: int) -> float | None:
        table = ContingencyTable.of(x[:, 0], y[:, 0])
        formula_stands = not resamples and table.pooled.max() <= _COARSE_TIE * (len(x) + len(y))
        return None if formula_stands else self._log_tail_of(table, log_pvalue, resamples)

    def _log_tail_of(self, table: ContingencyTable, log_pvalue: float, resamples: int) -> float | None:
        if len(table.pooled) <= 2:  # With two values, the three rank tests are the same.
            return log_ks_tail(table)
        if math.exp(log_pvalue) * (resamples + 1) >= 1.5:  # Some permutation reached the statistic.
            return None
        # At levels above the floor the permutations still decide, so the level holds.
        log = self._log_far_tail(table)
        return log if log < log_pvalue else None

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        check_one_feature(self.title, shape, "auto")
        if shape.group > 1 and self.null in ("exact", "asymptotic"):
            cause = f"null={self.null!r} assumes independent rows."
            raise ValueError(Message(cause, " With groups, use ", Field("null", "permutation"), "."))
        if self.null == "exact" and self._exact_cells(shape.n, shape.m) > _MOST_CELLS:
            cause = f"The exact null of {self.title} is too large to count for {shape.n} and {shape.m} rows."
            raise ValueError(Message(cause, " Use ", Field("null", "auto"), " or 'permutation'."))


@pytree
class EcdfTest(RankTest):
    """The difference of the distribution functions is a lattice path. The statistic combines its two extremes."""

    schemes = ROWS_OR_GROUPS

    @abc.abstractmethod
    def _combine(self, highest: Array, lowest: Array) -> Array: ...

    @abc.abstractmethod
    def _log_asymptotic(self, statistic: Array, size: Array, /) -> Array: ...

    @abc.abstractmethod
    def _log_equal_sizes(self, height: Array, lattice: Lattice, /) -> Array: ...

    @abc.abstractmethod
    def _log_lattice(self, height: Array, ends_tie: Array, lattice: Lattice) -> Array: ...

    @abc.abstractmethod
    def _counts_by_default(self, lattice: Lattice) -> Array | bool:
        """Say whether null="auto" counts the paths. A plain True says so of all the sizes within the capacity."""

    def memory(self, shape: Shape) -> int:
        stored_labels = (shape.n + shape.m) // shape.group * self.permutations if shape.group > 1 else 0
        block = min((shape.n + shape.m) * (self.permutations + 1), most_block_cells(self.permutations))
        return super().memory(shape) + 2 * stored_labels + 16 * block

    def test(self, key: Array, batch: Batch) -> Outcome:
        keys = padded_keys(batch.rows[:, 0], batch.total)
        pooled = pool(keys, batch.total)
        # Both statistics are the same with the samples swapped, so the smaller one plays x.
        few_keys, few = smaller_sample(keys, batch)
        lattice, ends_tie = Lattice.of(few, most(batch.n, batch.m), batch.capacity), pooled.ends_tie
        real = (indices(len(few_keys)) < few).astype(xp.int32)
        x_count = add_at(xp.zeros(len(keys), xp.int32), pooled.find(few_keys), real)
        path = xp.where(ends_tie, lattice.height(xp.cumsum(x_count, dtype=xp.int32), indices(len(keys)) + 1), 0)
        height = self._combine(path.max(), path.min())
        permuted = functools.partial(self._permuted, key, batch, keys, ends_tie)
        must_permute = self.null == "permutation" or batch.group > 1
        pvalue = permuted() if must_permute else self._pvalue(height, lattice, pooled, permuted)
        return report(as_float(height) / lattice.span, pvalue, {"rows_used": row_counts(*batch.counts)})

    def _pvalue(self, height: Array, lattice: Lattice, pooled: Pooled, permuted: Callable[[], PValue]) -> PValue:
        """Start from a formula that assumes no ties. Where that is rough, count the paths, or else permute."""
        limit = self._log_asymptotic(as_float(height) / lattice.span, lattice.size)
        if self.null == "asymptotic":
            return PValue.from_formula(limit)
        pvalue = PValue.from_formula(xp.where(lattice.n == lattice.m, self._log_equal_sizes(height, lattice), limit))
        counts = self.null == "exact" or self._counts_by_default(lattice)
        tied = pooled.tied_share > (0 if self.null == "exact" else _LIGHT_TIES)
        unequal, ends_tie = lattice.n != lattice.m, pooled.ends_tie

        def counted() -> PValue:
            log = self._log_lattice(height, ends_tie, lattice.emptied_unless(counts))
            return PValue.from_formula(xp.where(height == 0, 0, log))

        pvalue = replace_if(counts & (tied | unequal), counted, pvalue)
        if counts is True:
            return pvalue
        permutes = ~counts & (lattice.n + lattice.m <= _MOST_PERMUTED_ROWS)
        permutes = permutes & (tied | (unequal & (lattice.size < _ASYMPTOTIC_SIZE)))
        if lattice.capacity > _MOST_PERMUTED_ROWS:
            coarse = as_float((pooled.tie_end - pooled.tie_start).max()) > _COARSE_TIE * as_float(pooled.total)
            decisive = pvalue.log < -xp.log(as_float(value_of(self.permutations) + 1))
            permutes = permutes | (~counts & coarse & ~decisive & (pooled.total > _MOST_PERMUTED_ROWS))
        return replace_if(permutes, permuted, pvalue)

    def _permuted(self, key: Array, batch: Batch, keys: Array, ends_tie: Array) -> PValue:
        """Walk all the relabelled paths together, a block of the sorted rows at a time."""
        lattice, size = Lattice.of(batch.n, batch.m, batch.capacity), resampling_rows(len(keys), self.permutations)
        order, tie_ends = xp.argsort(keys, stable=True).astype(xp.int32), in_blocks(ends_tie, size)

        def one_row(walk: Walk, row: tuple[Array, Array, Array]) -> tuple[Walk, None]:
            x_rows, highest, lowest = walk
            is_x, rank, is_last = row
            x_rows = x_rows + is_x
            height = xp.where(is_last, lattice.height(x_rows, rank), 0)
            return (x_rows, xp.maximum(highest, height), xp.minimum(lowest, height)), None

        def advance(block: Array, is_x: Array, walk: Walk) -> Walk:
            ranks = block * size + indices(size) + 1
            if on_cpu() and not on_numpy():
                return lax.scan(one_row, walk, (is_x, ranks, tie_ends[block]))[0]
            x_rows, highest, lowest = walk
            x_rows = x_rows[None] + xp.cumsum(is_x, axis=0, dtype=xp.int32)
            heights = xp.where(tie_ends[block][:, None], lattice.height(x_rows, ranks[:, None]), 0)
            return x_rows[-1], xp.maximum(highest, heights.max(0)), xp.minimum(lowest, heights.min(0))

        zeros = xp.zeros(room_of(self.permutations) + 1, xp.int32)
        start = zeros, lattice.height(zeros, zeros), lattice.height(zeros, zeros)
        if batch.group == 1:
            _, highest, lowest = fold_relabellings(
                key, batch, lambda b, walk: advance(b.number, b.is_x, walk), start, self.permutations, size, order
            )
        else:  # A group's rows lie apart in the sorted order, so its labels are kept.
            labels = relabellings(key, batch, self.permutations, least(size, len(keys) // batch.group))
            labels, owners = labels.reshape(-1, len(zeros)), in_blocks(order // batch.group, size)
            _, highest, lowest = fold_blocks(
                lambda i, walk: advance(i, at(labels, owners[i]), walk), start, batch.total, size, len(keys)
            )
        heights = self._combine(highest, lowest)
        # A height that is a float is still exact while it fits in the 23 bits of the mantissa.
        tolerance = 0 if heights.dtype == xp.int32 else xp.where(lattice.span < 2**23, 0, 4 * EPS * lattice.span)
        return resampled_pvalue(heights, tolerance, self.permutations)


@pytree
class KolmogorovSmirnov(EcdfTest):
    """The Kolmogorov-Smirnov test of one feature, `ks`.

    With F and G the samples' distribution functions, the statistic is their largest distance, D = max |F - G|.

    Attributes:
        null: "exact" counts every labelling, given the ties. "asymptotic" is the large-sample law, and
            "permutation" resamples. "auto" takes the most accurate of them that is quick at these sizes.
        permutations: how many times the labels are redrawn for a resampled p-value.

    Examples:
        >>> import c2st_jax as cj
        >>> result = cj.two_sample_test([1, 2, 3, 4], [5, 6, 7, 8], cj.methods.KolmogorovSmirnov())
        >>> result.statistic, round(result.pvalue * 70, 3)  # 2 of the 70 labellings part the rows so well
        (1.0, 2.0)
    """

    title = "the Kolmogorov-Smirnov test"

    _log_asymptotic = staticmethod(rank_nulls.log_ks_asymptotic)
    _log_equal_sizes = staticmethod(rank_nulls.log_ks_equal_sizes)
    _exact_cells = staticmethod(rank_nulls.ks_lattice_cells)
    _log_far_tail = staticmethod(log_ks_tail)

    def _may_ignore_ties(self, n: int, m: int) -> bool:
        return min(n, m) > _WIDEST_QUICK_TABLE or n + m > _MOST_PERMUTED_ROWS

    def _log_tail_of(self, table: ContingencyTable, log_pvalue: float, resamples: int) -> float:
        """Smaller samples are counted on the device, so the host sees only those that it must count itself."""
        return self._log_far_tail(table)

    def before_exact_tails(self, shape: Shape) -> Self:
        is_counted_on_host = self._may_ignore_ties(shape.n, shape.m) and self.chooses_its_null(shape.group)
        return dataclasses.replace(self, permutations=1) if is_counted_on_host else self

    def _combine(self, highest: Array, lowest: Array) -> Array:
        return xp.maximum(highest, -lowest)

    def _log_lattice(self, height: Array, ends_tie: Array, lattice: Lattice) -> Array:
        widest = int(_MOST_CELLS**0.5) if self.null == "exact" else _WIDEST_QUICK_TABLE
        return rank_nulls.log_ks_lattice(height, ends_tie, lattice, min(lattice.capacity // 2, widest))

    def _counts_by_default(self, lattice: Lattice) -> Array | bool:
        if lattice.capacity <= 2 * _WIDEST_QUICK_TABLE:
            return True
        return (lattice.n <= _WIDEST_QUICK_TABLE) & (lattice.n + lattice.m <= _MOST_PERMUTED_ROWS)


@pytree
class Kuiper(EcdfTest):
    """Kuiper's test of one feature, `kuiper`. It sees a change of spread better than Kolmogorov-Smirnov does.

    With F and G the samples' distribution functions, the statistic is V = max (F - G) + max (G - F).

    Attributes:
        null: "exact" counts every labelling, given the ties. "asymptotic" is the large-sample law, and
            "permutation" resamples. "auto" takes the most accurate of them that is quick at these sizes.
        permutations: how many times the labels are redrawn for a resampled p-value.

    Examples:
        >>> import c2st_jax as cj
        >>> cj.two_sample_test([3, 4, 5, 6], [1, 2, 7, 8], cj.methods.Kuiper()).statistic
        1.0

    References:
        Kuiper, 1960.
    """

    title = "Kuiper's test"
    min_rows = 2

    _log_lattice = staticmethod(rank_nulls.log_kuiper_lattice)
    _log_asymptotic = staticmethod(rank_nulls.log_kuiper_asymptotic)
    _log_equal_sizes = staticmethod(rank_nulls.log_kuiper_equal_sizes)
    _exact_cells = staticmethod(rank_nulls.kuiper_lattice_cells)
    _log_far_tail = staticmethod(log_kuiper_bound)

    def _may_ignore_ties(self, n: int, m: int) -> bool:
        return n + m > _MOST_PERMUTED_ROWS

    def _combine(self, highest: Array, lowest: Array) -> Array:
        return highest - lowest

    def _counts_by_default(self, lattice: Lattice) -> Array:
        return rank_nulls.kuiper_lattice_fits(lattice, _QUICK_CELLS)


@pytree
class MannWhitney(RankTest):
    """The two-sided Mann-Whitney test of one feature, `mann_whitney`. It asks whether one sample tends to be larger.

    The statistic U counts the pairs (a row of x, a row of y) in which that of x is larger, and half of the tied pairs.
    Its large-sample law is the normal, with tie and continuity corrections as in SciPy.

    Attributes:
        null: "exact" counts every labelling, given the ties. "asymptotic" is the large-sample law, and
            "permutation" resamples. "auto" takes the most accurate of them that is quick at these sizes.
        permutations: how many times the labels are redrawn for a resampled p-value.

    Examples:
        >>> import c2st_jax as cj
        >>> cj.two_sample_test([1, 2, 3, 6], [4, 5, 7, 8], cj.methods.MannWhitney()).statistic
        2.0
    """

    schemes = ROWS_OR_GROUPS
    title = "the Mann-Whitney test"

    _exact_cells = staticmethod(rank_nulls.rank_sum_cells)
    _log_far_tail = staticmethod(log_rank_sum_tail)

    def _flag_statistic(self, table: ContingencyTable, n: int, m: int) -> float:
        return float(n * m - table.heights[0]) / 2

    def memory(self, shape: Shape) -> int:
        # The table has a line for each size of a subset, and 2 reach sums in each line.
        table = 70 * 2 * _LONGEST_REACH if self.null == "exact" else 32 * 2 * _QUICK_REACH
        return super().memory(shape) + 16 * (table + most_block_cells(self.permutations))

    def test(self, key: Array, batch: Batch) -> Outcome:
        n, m, total = xp.int32(batch.n), xp.int32(batch.m), xp.int32(batch.total)
        keys = padded_keys(batch.rows[:, 0], total)
        pooled = pool(keys, total)
        few_keys, few = smaller_sample(keys, batch)
        ranks, pairs = as_float(pooled.centred_ranks), as_float(n) * as_float(m)
        # The centred ranks add up to zero, so the smaller sample's give the sum of x's.
        x_ranks = xp.where(n <= m, 1, -1) * zero_padding(at(pooled.centred_ranks, pooled.find(few_keys)), few)
        excess = as_float(x_ranks).sum()  # This is 2 U - n m.

        def permuted() -> PValue:
            units = batch.with_rows(at(ranks, pooled.find(keys))[:, None]).units()
            sums = xp.abs(permuted_sums(key, units, self.permutations)[0])
            return resampled_pvalue(sums, sum_tolerance(units.rows), self.permutations)

        def counted(wanted: Array, reaches: tuple[int, ...]) -> PValue:
            sizes = xp.where(wanted, few, 1), xp.where(wanted, total - few, 1)  # A vmap loops to the largest.
            return PValue.from_formula(rank_nulls.log_rank_sum_exact(excess, pooled.centred_ranks, *sizes, reaches))

        if self.null == "permutation" or batch.group > 1:
            pvalue = permuted()
        elif self.null == "exact":
            pvalue = counted(xp.bool_(True), (_QUICK_REACH, 5000, 20_000, _LONGEST_REACH))
        else:
            spread = xp.sqrt(pairs / as_float(total - 1) * mean_of(ranks**2, total))
            log_pvalue = xp.log(xp.float32(2)) + log_normal_tail((xp.abs(excess) - 1) / spread)
            pvalue = PValue.from_formula(xp.where(spread > 0, log_pvalue, 0))
            if self.null == "auto":
                small = as_float(few) * as_float(total) <= _QUICK_REACH
                # The normal law is rough when ties or rare values move the sum in coarse steps. The 4% is a heuristic.
                coarse = xp.diff(pooled.centred_ranks).max() > xp.maximum(0.04 * spread, 2)
                pvalue = replace_if(~small & coarse, permuted, pvalue)
                # Only small batches pay for compiling a second table.
                reaches = (400, _QUICK_REACH) if batch.capacity <= 64 else (_QUICK_REACH,)
                pvalue = replace_if(small, lambda: counted(small, reaches), pvalue)
        statistic, residue = _exact_half(pairs + excess, x_ranks.sum(dtype=xp.int32) + n * m)
        details = {"probability_x_larger": statistic / pairs, "rows_used": row_counts(n, m)}
        return dataclasses.replace(report(statistic, pvalue, details), residue=residue)


def _exact_half(rough: Array, wrapped: Array) -> tuple[Array, Array]:
    """Return U and what float32 drops from it, given 2 U as a float and as an int32 that may have wrapped around."""
    doubled = xp.where(rough < 2**30, as_float(wrapped), rough)  # The float cancels when U is small.
    low_bits = (doubled - xp.floor(doubled * 2.0**-32) * 2.0**32).astype(xp.uint32).astype(xp.int32)
    return doubled / 2, as_float(wrapped - low_bits) / 2
