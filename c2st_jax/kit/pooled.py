"""The base of tests on the distances between the pooled rows, and the sums that they take under every relabelling."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

import numpy as np
from jax import Array

from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.designs import Strata
from c2st_jax.core.fields import BOOLEAN, NONE, pytree, static
from c2st_jax.core.loops import in_blocks, on_real_rows
from c2st_jax.core.method import Details, Outcome
from c2st_jax.core.padded import Size, room_of
from c2st_jax.core.primitives import at, matmul, shapes_of, smallest_with_rank
from c2st_jax.core.random import choose, subkeys
from c2st_jax.core.rescaling import Invariance, Rescaling
from c2st_jax.core.runners import lax, xp
from c2st_jax.core.sizes import Count, as_float, indices, least, rows_of_units, zero_padding
from c2st_jax.kit.base import (
    MAX_QUADRATIC_ROWS,
    MAX_ROWS,
    ResamplingMethod,
    check_size,
    feature_room,
    report,
    row_counts,
)
from c2st_jax.numerics.distances import MeanKernels, gram, median_distance, squared_distances, tile_rows, tiled_memory
from c2st_jax.numerics.pair_sums import Matrices
from c2st_jax.numerics.permutations import (
    PValue,
    Relabelled,
    between_samples,
    fold_relabellings,
    group_means,
    relabellings,
    resampled_pvalue,
    resampling_rows,
)
from c2st_jax.numerics.scaling import Scaler, aligned, probed_scaler

T = TypeVar("T")
Between = Callable[[Array, Array], Array]
# Features cost little beside the permutations, so their rooms are coarse.
TILED_FEATURE_ROOMS = (1, 2, 3, 4, 16, 64, 128)
_WITNESS_MEDIAN_ROWS = 96


class MMDs(NamedTuple):
    """The unbiased estimates of the squared MMD, for several kernels and under every relabelling.

    Attributes:
        values: (kernels, 1 + permutations), with the observed ones in column 0.
        rounding: how far rounding can move each kernel's.
        products: (kernels, kernels) inner products of the centred matrices, to which the null covariance is
            proportional.
        squares: the sum of the squares off each matrix's diagonal.
        effects: (kernels, units). An entry of a matrix is centred by subtracting those of its two units.
    """

    values: Array
    rounding: Array
    products: Array
    squares: Array
    effects: Array


@dataclasses.dataclass(frozen=True)
class PooledRows:
    """The scaled rows of all the samples in random order, as `DistanceMethod.pool` gives them.

    Whatever is fitted to `rows` ignores the labels, and so leaves the test exact. Even rounding and the breaking of
    ties, which follow a row's position, cannot tell its sample. Draw 0 is always the observed labelling.

    Attributes:
        rows: (capacity, d), with zeros in the padding. Groups stay whole.
        batch: the samples as they came.
        order: the position in the batch of each unit of `rows`.
        scaler: what scaled the rows. Its `gain` multiplies a length.
        key: the random key of the relabellings.
        permutations: their number.
    """

    rows: Array
    batch: Batch
    order: Array
    scaler: Scaler
    key: Array
    permutations: Size

    @property
    def total(self) -> Count:
        """The number of real rows."""
        return self.batch.total

    @property
    def strata(self) -> Strata:
        """What the relabellings hold fixed, for the units in their order here."""
        return self.batch.strata().at(self.order, indices(len(self.order)) < self.total // self.batch.group)

    @property
    def sizes(self) -> tuple[Array, Array]:
        """The units that count as x, and those that count as y, as floats."""
        units = self.batch.units()
        n = units.design.x_count(units.counts)
        return as_float(n), as_float(units.total - n)

    def with_rows(self, rows: Array) -> Self:
        """Return the same samples with other (capacity, features) values."""
        return dataclasses.replace(self, rows=zero_padding(rows, self.total))

    def observed_only(self) -> Self:
        """Return the same samples with a single relabelling, for a null that needs only the observed statistic."""
        return dataclasses.replace(self, permutations=1)

    def between_samples(self, statistics: Callable[[Self], T]) -> T:
        """Do as `kit.between_samples`, which extends the statistics of two samples to several."""
        return between_samples(self.batch, lambda batch: statistics(dataclasses.replace(self, batch=batch)))

    def ordered_distances(
        self, places: Callable[[Array, Array], Array], distance: Between | None = None, most_rows: int = 1024
    ) -> Array:
        """Return some order statistics of the distances, or ones if all of those are zero.

        Args:
            places: maps the number of rows, and of zeros among the distances, to a vector of places from 0 in the
                sorted matrix. That has each pair twice, and the diagonal.
            distance: maps two blocks of rows to their distances. By default they are Euclidean.
            most_rows: only so many rows are used.
        """
        count = least(self.total, most_rows)

        def of_width(width: int) -> Array:
            rows, real = self.rows[:width], indices(width) < count
            is_pair = real[:, None] & real[None] & (indices(width)[:, None] != indices(width)[None])
            pairs = _each_pair_once(xp.where(is_pair, (distance or squared_distances)(rows, rows), 0))
            # Positive floats are ordered as their bits are.
            bits = lax.optimization_barrier(lax.bitcast_convert_type(pairs, xp.int32))
            padding = 2 * bits.size - count * count
            zeros = 2 * (bits == 0).sum(dtype=xp.int32) - padding
            ranks = (places(xp.int32(count), zeros).astype(xp.int32) + padding) // 2 + 1
            found = lax.bitcast_convert_type(lax.map(lambda rank: smallest_with_rank(bits, rank), ranks), xp.float32)
            return xp.where(found.max() > 0, found if distance else xp.sqrt(found), 1)

        return on_real_rows(of_width, count, min(len(self.rows), most_rows))

    def median_distance(self) -> Array:
        """Return the median of the non-zero Euclidean distances among up to 512 rows."""
        return self.ordered_distances(lambda rows, zeros: ((rows * rows + zeros - 1) // 2)[None], most_rows=512)[0]

    def labels(self) -> Array:
        """Return (capacity, 1 + permutations) booleans, which are true for the rows that count as x."""
        size = resampling_rows(len(self.order), self.permutations)
        labels = relabellings(self.key, self.batch, self.permutations, size, self.order)
        labels = labels.reshape(-1, labels.shape[2])[: len(self.order)]
        return labels if self.batch.group == 1 else xp.repeat(labels, self.batch.group, axis=0)

    def mean_gaps(self, values: Array) -> Array:
        """Return the mean of x less that of y, within any pairs or strata, as (k, 1 + permutations).

        Args:
            values: (capacity, k), for the rows in their order here. Groups are averaged first.
        """
        size, strata = resampling_rows(len(self.order), self.permutations), self.strata
        blocks = in_blocks(group_means(zero_padding(values, self.total), self.batch.group), size)

        def add(block: Relabelled, sums: Array) -> Array:
            weights = _of_block(strata, block.number, size).contrast(block.is_x)
            return sums + matmul(blocks[block.number].T, weights)

        start = xp.zeros((values.shape[1], room_of(self.permutations) + 1), xp.float32)
        return (
            fold_relabellings(self.key, self.batch, add, start, self.permutations, size, self.order)
            / strata.information
        )

    def mmds(self, kernels: Between) -> MMDs:
        """Estimate the squared MMD for any design, visiting the kernel matrices a tile at a time.

        Args:
            kernels: maps (a, d) and (b, d) rows to (kernels, a, b) values. Groups get the mean over their rows.
        """
        group, design = self.batch.group, self.batch.design
        size = max(tile_rows(self.batch) // group, 1)
        blocks, number = in_blocks(self.rows, size * group), shapes_of(kernels, self.rows[:1], self.rows[:1]).shape[0]

        def tile(i: Array, j: Array) -> Array:
            k = kernels(blocks[i], blocks[j])
            return k if group == 1 else k.reshape(number, size, group, size, group).mean((2, 4))

        matrices = Matrices.of(tile, number, self.total // group, len(blocks), size)

        def of_two(pooled: PooledRows) -> tuple[Array, Array, Array]:
            strata, (n, m) = pooled.strata, pooled.sizes
            labels = relabellings(pooled.key, pooled.batch, pooled.permutations, size, pooled.order)
            forms, rounding, products = matrices.forms(labels, lambda i: _of_block(strata, i, size), design.stratified)
            factor = 1 / (n * (n - 1)) + 1 / (m * (m - 1)) + 2 / (n * m)
            factor = factor if design.exchangeable else 1 / strata.information**2
            return factor * forms, factor * strata.information / (n + m) * rounding, products

        effects = matrices.effects.swapaxes(0, 1).reshape(number, -1)[:, : len(self.order)]
        return MMDs(*self.between_samples(of_two), matrices.squares, effects)

    def pvalue(self, statistics: Array, tolerance: Array | float) -> PValue:
        """Return the `resampled_pvalue` of (1 + permutations,) statistics."""
        return resampled_pvalue(statistics, tolerance, self.permutations)

    def report(
        self, statistic: Array, pvalue: PValue, details: Details | None = None, bandwidth: Array | None = None
    ) -> Outcome:
        """Return the `Outcome`, with the witness of a Gaussian MMD at this bandwidth, or by default at the median."""
        if bandwidth is None:
            bandwidth = median_distance(self.rows[:_WITNESS_MEDIAN_ROWS], least(self.total, _WITNESS_MEDIAN_ROWS))
        model = MeanKernels.of(self.batch.shuffled(self.key), self.scaler, bandwidth)
        return report(
            statistic, pvalue, {"rows_used": row_counts(*self.batch.counts), "model": model} | (details or {})
        )


def _each_pair_once(matrix: Array) -> Array:
    """Fold a symmetric matrix with a zero diagonal into half of its entries, after padding it to an even size."""
    matrix = xp.pad(matrix, (0, len(matrix) % 2))
    half, place = len(matrix) // 2, indices(len(matrix))
    lower_right = xp.pad(matrix[half:, half:], [(0, 0), (0, half)])
    return xp.where(place[:half, None] < place[None], matrix[:half], lower_right)


def _of_block(strata: Strata, number: Array, size: int) -> Strata:
    places = number * size + indices(size)
    return strata.at(xp.minimum(places, len(strata.numbers) - 1), places < len(strata.numbers))


@pytree
class DistanceMethod(ResamplingMethod):
    """A permutation test on the distances between rows. Implement `test`, starting from `pool`.

    Attributes:
        standardize: whether to scale each feature to unit variance first. None does so for a frame that needed
            encoding, and in `independence_test`.
        max_rows: the most pooled rows to accept. None lifts the limit.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> @cj.pytree
        ... class CauchyMMD(cj.kit.DistanceMethod):
        ...     schemes = cj.kit.ALL_SCHEMES
        ...     def test(self, key, batch):
        ...         pooled = self.pool(key, batch)
        ...         mmds = pooled.mmds(lambda a, b: 1 / (1 + cj.kit.squared_distances(a, b))[None])
        ...         return pooled.report(mmds.values[0, 0], pooled.pvalue(mmds.values[0], mmds.rounding[0]))
        >>> x, y = np.random.default_rng(0).normal([0, 1], size=(100, 2)).T
        >>> cj.two_sample_test(x, y, CauchyMMD(), rng=0).pvalue
        0.001
    """

    # The budgets of time and memory allow for so many kernel matrices.
    kernel_count = 1

    standardize: bool | None = static(default=None, rule=BOOLEAN | NONE, kw_only=True)
    max_rows: int | None = static(default=MAX_QUADRATIC_ROWS, rule=MAX_ROWS, kw_only=True)

    @property
    def invariance(self) -> Invariance:
        return "affine" if self.standardize else "similarity"

    def for_mixed_units(self) -> Self:
        return dataclasses.replace(self, standardize=True) if self.standardize is None else self

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        check_size(self.title, shape, self.max_rows)

    def memory(self, shape: Shape) -> int:
        if not self.kernel_count:
            return super().memory(shape) + 2**25
        tiles = 16 * self.kernel_count * min(shape.n + shape.m, max(1024, shape.group)) ** 2
        return super().memory(shape) + tiled_memory(shape, self.permutations) + tiles

    def numpy_seconds(self, shape: Shape) -> float:
        a_pair = 2e-11 * shape.d + self.kernel_count * (5e-9 + 1.6e-11 * self.permutations / shape.group**2)
        pairs = (shape.n + shape.m) ** 2 * int(shape.design.contrasts) if self.kernel_count else 0
        return super().numpy_seconds(shape) + pairs * a_pair

    def feature_room(self, d: int) -> int:
        return feature_room(d, TILED_FEATURE_ROOMS)

    def restore(self, details: Details, units: Rescaling) -> Details:
        lengths = () if self.standardize else details.keys() & {"bandwidth", "bandwidths"}
        return details | {name: np.float64(details[name]) * units.scale[0] for name in lengths}

    def pool(self, key: Array, batch: Batch, scaler: Scaler | None = None) -> PooledRows:
        """Scale the rows to about unit size, and put them in random order.

        Args:
            key: a JAX random key.
            batch: the samples.
            scaler: that of other rows. By default one is fitted, which draws in wild values only if it standardises.

        Returns:
            The `PooledRows`.
        """
        order_key, null_key, probe_key = subkeys(key, 3)
        batch = aligned(batch)
        if scaler is None:
            scaler = probed_scaler(probe_key, batch.rows, batch.total, per_feature=bool(self.standardize))
            scaler = scaler if self.standardize else scaler._replace(limit=None)
        order = choose(order_key, batch.total // batch.group, batch.capacity // batch.group)
        rows = zero_padding(scaler(at(batch.rows, rows_of_units(order, batch.group))), batch.total)
        return PooledRows(rows, batch, order, scaler, null_key, self.permutations)

    def gain(self, pooled: PooledRows) -> Array:
        """Return the length among the pooled rows of one unit of the data, or with `standardize` of one deviation."""
        return xp.float32(1) if self.standardize else xp.asarray(pooled.scaler.gain)[0]

    def score(self, model: MeanKernels, rows: Array, count: Count | None = None) -> Array:
        """Return the mean Gaussian kernel between each row and y, less that with x."""
        return model.score(lambda a, b: gram("gaussian", a, b, model.bandwidth), rows, count)
