"""The quadratic-time MMD test: its estimates under every relabelling at once, and its choice of bandwidth."""

import numpy as np
from jax import Array

from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.designs import ALL_SCHEMES, Strata
from c2st_jax.core.fields import pytree, static
from c2st_jax.core.loops import at_width, fold_blocks, in_blocks, widths_up_to
from c2st_jax.core.method import Details, Outcome
from c2st_jax.core.primitives import add_at, at, matmul
from c2st_jax.core.random import subkeys
from c2st_jax.core.runners import lax, xp
from c2st_jax.core.sizes import as_float, indices, mean_of, zero_padding
from c2st_jax.kit.base import MAX_QUADRATIC_ROWS, MAX_ROWS, check_split, held_fixed, report, row_counts
from c2st_jax.methods.kernel.base import MMD, Coordinates, TiledMethod, Tiles, leading_median, unit_tiles
from c2st_jax.numerics.distances import (
    Kernel,
    MeanKernels,
    fold_upper_tiles,
    gram,
    radial_kernel,
    squared_distances,
    tile_rows,
)
from c2st_jax.numerics.permutations import EPS, between_samples, contrasting, over_samples, resampled_pvalue
from c2st_jax.numerics.scaling import aligned

# This many rows give a typical value of the kernel.
_PROBE_ROWS = 32
# Tuning tries these multiples of the median distance, on at most this many rows or pairs. All three are heuristics.
_BANDWIDTHS = np.geomspace(1 / 45, 4, 16, dtype=np.float32)
_TUNING_ROWS = 2000
_TUNING_PAIRS = 512


@pytree
class QuadraticMMD(TiledMethod, MMD):
    """The maximum mean discrepancy test on all pairs of rows, `mmd_quadratic`, calibrated by permutation.

    The statistic is the unbiased estimate of the squared MMD, with each mean over pairs of distinct rows:

        mean k(x, x') + mean k(y, y') - 2 mean k(x, y).

    `bandwidth="power"` maximises it over its standard deviation on up to 1,000 training rows of each sample, and any
    other bandwidth needs no split. The kernel matrix is visited in tiles and never stored.

    Attributes:
        bandwidth: a length in the data's units, "median" for the median distance between rows, or "power" to
            tune it on the training rows. With `standardize`, a length is in standard deviations.
        kernel: "gaussian" is exp(-|a - b|^2 / (2 bandwidth^2)), and "laplace" is exp(-|a - b| / bandwidth).
            Or a JAX function `k(a, b)` or `k(a, b, bandwidth)`, of two rows or two matrices.
        train_fraction: the share of each sample that trains. The rest is tested.
        standardize: whether to scale each feature to unit variance first. None does so for a frame that
            needed encoding, and in `independence_test`, unless the bandwidth is a number.
        max_rows: the most pooled rows to accept, as the time is quadratic. None lifts the limit.
        permutations: how many times the labels are redrawn for a resampled p-value.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = np.random.default_rng(0).normal([0, 1], size=(100, 2)).T
        >>> cj.two_sample_test(x, y, cj.methods.QuadraticMMD(bandwidth=2.0), rng=0).pvalue
        0.001

    References:
        Gretton et al., A Kernel Two-Sample Test, 2012.
    """

    title = "quadratic MMD"
    schemes = ALL_SCHEMES

    max_rows: int | None = static(default=MAX_QUADRATIC_ROWS, rule=MAX_ROWS, kw_only=True)

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        if self._tunes_bandwidth:
            check_split(shape, self.train_fraction, train=2, test=2)

    def feature_room(self, d: int) -> int:
        return super().feature_room(d) if isinstance(self.kernel, str) else d

    def test(self, key: Array, batch: Batch) -> Outcome:
        shuffle_key, median_key, null_key, probe_key = subkeys(key, 4)
        batch = aligned(batch).shuffled(shuffle_key)
        training, tested = batch.split(self.train_fraction) if self._tunes_bandwidth else (batch, batch)
        coordinates = self.coordinates(probe_key, training)
        tested = coordinates(tested)
        if self._tunes_bandwidth:
            bandwidth = _most_powerful(self.kernel, coordinates, held_fixed(training))
        else:  # These rows are tested too, so their labels must not choose among them.
            bandwidth = self.untuned_bandwidth(tested, coordinates, median_key)

        def of_two(chosen: Batch) -> tuple[Array, Array]:
            estimate = unbiased_mmd if batch.design.exchangeable else _mmd_within_strata
            return estimate(self.kernel, bandwidth, chosen, self._relabellings(null_key, chosen))

        estimates, tolerance = between_samples(tested, of_two)
        details: Details = self.bandwidth_details(bandwidth, coordinates)
        details["model"] = MeanKernels.of(batch, coordinates.scaler, bandwidth)
        details |= {"rows_used": row_counts(*batch.counts), "rows_tested": row_counts(*tested.counts)}
        return report(estimates[0], resampled_pvalue(estimates, tolerance, self.permutations), details)


def unbiased_mmd(kernel: Kernel, bandwidth: Array, batch: Batch, labels: Array) -> tuple[Array, Array]:
    """Return the estimate under each of the relabellings, and how far rounding can move it."""
    # It is a multiple of c'Kc, with c the centred labels and K the U-centred kernel matrix, whose diagonal and row sums
    # are zero (Székely and Rizzo, 2014). The centring is applied afterwards, so that one pass over the tiles is enough.
    tiles, size, draws = labels.shape
    count, capacity = batch.total // batch.group, batch.capacity // batch.group
    n, m, total = (as_float(rows // batch.group) for rows in (batch.n, batch.m, batch.total))
    tile, offset = _upper_tiles(kernel, bandwidth, batch, size)

    def centred(i: Array) -> Array:
        return xp.where(labels[i], m / total, -n / total)

    def add_tile(i: Array, j: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        forms, row_sums, squares = sums
        k = tile(i, j)
        forms = forms + (centred(i) * matmul(k, centred(j))).sum(0)
        return forms, add_at(add_at(row_sums, i, k.sum(1)), j, k.sum(0)), squares + (k**2).sum()

    zeros = xp.zeros(draws, xp.float32)
    start = zeros, xp.zeros((tiles, size), xp.float32), xp.float32(0)
    forms, row_sums, squares = fold_upper_tiles(add_tile, start, count, size, capacity)
    effects = (row_sums - row_sums.sum() / (2 * (total - 1))) / (total - 2)
    effects = zero_padding(effects.ravel(), count).reshape(tiles, size)
    forms = forms + fold_blocks(
        lambda i, sums: sums + matmul(effects[i], centred(i) ** 2), zeros, count, size, capacity
    )
    factor = 2 * (1 / (n * (n - 1)) + 1 / (m * (m - 1)) + 2 / (n * m))
    rounding = 16 * EPS * n * m / total**2 * (xp.sqrt(squares * total) + total * xp.abs(offset))
    return factor * forms, factor * rounding


def _mmd_within_strata(kernel: Kernel, bandwidth: Array, batch: Batch, labels: Array) -> tuple[Array, Array]:
    """Do as `unbiased_mmd`, for c'Kc less its null mean, with c centred in each stratum. Pairs give a U-statistic."""
    _, size, draws = labels.shape
    strata, emphasises = batch.strata(), batch.design.large_strata
    count, capacity = batch.total // batch.group, batch.capacity // batch.group
    tile, offset = _upper_tiles(kernel, bandwidth, batch, size)

    def of_block(i: Array) -> Strata:
        places = i * size + indices(size)
        return strata.at(xp.minimum(places, capacity - 1), places < count)

    def covariances(units: Strata) -> Array:
        """Return the null covariance of each unit's label with another's in its stratum."""
        return -units.x_shares * units.y_shares / xp.maximum(units.sizes - 1, 1)

    def add_tile(i: Array, j: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        k, rows, columns = tile(i, j), of_block(i), of_block(j)
        k = k * rows.emphasis(columns) if emphasises else k
        null_mean = xp.where(rows.numbers[:, None] == columns.numbers[None], k * covariances(rows)[:, None], 0).sum()
        forms = (rows.contrast(labels[i]) * matmul(k, columns.contrast(labels[j]))).sum(0)
        return sums[0] + (forms - null_mean), sums[1] + (k**2).sum()

    forms, squares = fold_upper_tiles(add_tile, (xp.zeros(draws, xp.float32), xp.float32(0)), count, size, capacity)
    information, total = strata.information, as_float(count)
    diagonal = (covariances(strata) * strata.x_shares * strata.y_shares * strata.sizes).sum()
    total_weight = information**2 + diagonal + (strata.emphasised + diagonal if emphasises else 0)
    factor = 2 / xp.maximum(total_weight, 0.1)
    rounding = 16 * EPS * information / total * (xp.sqrt(squares * total) + total * xp.abs(offset))
    return factor * forms, factor * rounding


def _upper_tiles(kernel: Kernel, bandwidth: Array, batch: Batch, size: int) -> tuple[Tiles, Array]:
    """Return the `unit_tiles` above the diagonal, less a typical value, and that offset. It only spares digits."""
    probe = at(batch.rows, indices(_PROBE_ROWS) * xp.maximum(batch.total // _PROBE_ROWS, 1) % batch.total)
    offset = gram(kernel, probe[::2], probe[1::2], bandwidth).mean()
    whole_tile = unit_tiles(lambda a, b: gram(kernel, a, b, bandwidth) - offset, batch, size)

    def tile(i: Array, j: Array) -> Array:
        row, column = (i * size + indices(size))[:, None], (j * size + indices(size))[None]
        return xp.where((row < column) & (column < batch.total // batch.group), whole_tile(i, j), 0)

    return tile, offset


def _most_powerful(kernel: Kernel, coordinates: Coordinates, training: Batch) -> Array:
    """Return the bandwidth at which the estimate over its standard deviation is largest (Sutherland et al., 2017)."""
    in_pairs = training.design.stratified  # `to_learn_from` turns strata into pairs.

    def tuning_rows(batch: Batch) -> Batch:
        return coordinates(batch.to_learn_from().leading(2 * _TUNING_PAIRS if in_pairs else _TUNING_ROWS))

    def ratios(batch: Batch) -> Array:
        rows = tuning_rows(batch)
        if not in_pairs:
            return _independent_ratios(kernel, grid, rows)
        widths = widths_up_to(rows.capacity // 2, 128, 256)
        return at_width(rows.n, widths, lambda width: _paired_ratios(kernel, grid, rows, width))

    grid = leading_median(tuning_rows(training)) * _BANDWIDTHS
    if not training.design.one_contrast:
        return grid[over_samples(training, lambda i: xp.nan_to_num(ratios(contrasting(training, i)))).argmax()]
    return grid[ratios(training).argmax()]


def _paired_ratios(kernel: Kernel, grid: Array, batch: Batch, width: int) -> Array:
    """Return that ratio at each bandwidth. A term compares two pairs, so what a pair's members share drops out."""
    x, y = (side[:width] for side in batch.side_by_side())
    n, place = as_float(batch.n), indices(width)
    unit, real = place // batch.group, place < batch.n
    apart = real[:, None] & real[None] & (unit[:, None] != unit[None])
    others = xp.maximum(n - batch.group, 1)

    def ratio(bandwidth: Array) -> Array:
        across = gram(kernel, x, y, bandwidth)
        terms = xp.where(apart, gram(kernel, x, x, bandwidth) + gram(kernel, y, y, bandwidth) - across - across.T, 0)
        means = terms.sum(1) / others
        estimate = mean_of(means, batch.n)
        # These are the two orders of the variance of a U-statistic (Hoeffding, 1948). The null has only the second.
        variance = 4 * mean_of((means - estimate) ** 2, batch.n) / n + 2 * (terms**2).sum() / (n * others) ** 2
        return estimate * lax.rsqrt(variance + 1e-14)

    return lax.map(ratio, grid)


def _independent_ratios(kernel: Kernel, grid: Array, batch: Batch) -> Array:
    """Do the same for independent samples, from each row's kernel sums with the other units of x and of y."""
    n, m, total = as_float(batch.n), as_float(batch.m), as_float(batch.total)
    group, size = batch.group, tile_rows(batch)
    place, sides = indices(batch.capacity), as_float(xp.stack([batch.is_x, batch.is_y], axis=1))
    unit = xp.where(batch.is_x, place // group, batch.n + (place - batch.n) // group)
    rows, weights = in_blocks(batch.rows, size), in_blocks(sides, size)
    units = in_blocks(xp.where(place < batch.total, unit, -1), size, -1)
    ends = batch.rows[:1], at(batch.rows, batch.total - 1)[None]
    offsets = lax.map(lambda bandwidth: gram(kernel, *ends, bandwidth)[0, 0], grid)  # These spare digits.

    def add_tile(i: Array, j: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        squared = squared_distances(rows[i], rows[j])
        apart = (units[i][:, None] >= 0) & (units[i][:, None] < units[j][None])

        def of_bandwidth(candidate: tuple[Array, Array]) -> tuple[Array, Array, Array]:
            bandwidth, offset = candidate
            if isinstance(kernel, str):
                k = radial_kernel(kernel, squared * bandwidth**-2)
            else:
                k = gram(kernel, rows[i], rows[j], bandwidth)
            k = xp.where(apart, k - offset, 0)
            return matmul(k, weights[j]), matmul(weights[i].T, k).T, (k**2).sum(0).sum()

        of_i, of_j, squares = lax.map(of_bandwidth, (grid, offsets))
        return add_at(add_at(sums[0], i, of_i), j, of_j), sums[1] + 2 * squares

    start = xp.zeros((len(rows), len(grid), size, 2), xp.float32), xp.zeros(len(grid), xp.float32)
    sums, squares = fold_upper_tiles(add_tile, start, batch.total, size, batch.capacity)
    to_x, to_y = sums.transpose(3, 0, 2, 1).reshape(2, -1, len(grid))[:, : batch.capacity]
    witness = to_x / xp.maximum(n - group * sides[:, :1], 1) - to_y / xp.maximum(m - group * sides[:, 1:], 1)
    row_means = (to_x + to_y) / (total - group)
    grand = mean_of(row_means, batch.total)
    pair_variance = squares / (total * (total - group)) - 2 * mean_of((row_means - grand[None]) ** 2, batch.total)
    centres = batch.means(witness)
    spreads = batch.means((witness - matmul(sides, centres)) ** 2)
    variance = 4 * (spreads[0] / n + spreads[1] / m)
    variance = variance + 2 * xp.maximum(pair_variance - grand**2, 0) * (1 / n + 1 / m) ** 2
    return (centres[0] - centres[1]) * lax.rsqrt(variance + 1e-14)
