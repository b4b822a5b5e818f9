"""The bandwidth at which quadratic MMD's estimate is largest, over its standard deviation, on training rows."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from c2st_jax.core import Batch
from c2st_jax.core.labels import AmongSeveral
from c2st_jax.core.loops import at, at_width, in_blocks, matmul, widths_up_to
from c2st_jax.core.sizes import as_float, indices, mean_of
from c2st_jax.methods.kernel.base import Coordinates, bandwidth_grid, rough_median_distance
from c2st_jax.numerics.distances import squared_distances
from c2st_jax.numerics.kernels import Kernel, gram, radial
from c2st_jax.numerics.several import choosing, over_samples
from c2st_jax.numerics.tiles import fold_upper_tiles, tile_rows

_TUNING_ROWS, _TUNING_PAIRS = 2000, 512


def most_powerful(kernel: Kernel, coordinates: Coordinates, training: Batch) -> Array:
    is_paired = training.rule.stratified

    def few(batch: Batch) -> Batch:
        return coordinates(batch.to_learn_from().leading(2 * _TUNING_PAIRS if is_paired else _TUNING_ROWS))

    def ratios(batch: Batch) -> Array:
        return (_of_pairs if is_paired else _of_independent_rows)(kernel, grid, few(batch))

    grid = rough_median_distance(few(training)) * bandwidth_grid(1 / 45, 4, 16)
    if isinstance(training.rule, AmongSeveral):
        return grid[over_samples(training, lambda i: jnp.nan_to_num(ratios(choosing(training, i)))).argmax()]
    return grid[ratios(training).argmax()]


def _of_pairs(kernel: Kernel, grid: Array, batch: Batch) -> Array:
    widths = widths_up_to(batch.capacity // 2, 128, 256)
    return at_width(batch.n, widths, functools.partial(_of_pairs_at_width, kernel, grid, batch))


def _of_pairs_at_width(kernel: Kernel, grid: Array, batch: Batch, width: int) -> Array:
    """A term compares two pairs, so what the members of one pair share drops out."""
    (x, y), n, place = (side[:width] for side in batch.side_by_side()), as_float(batch.n), indices(width)
    unit, real = place // batch.group, place < batch.n
    apart = real[:, None] & real[None] & (unit[:, None] != unit[None])
    others = jnp.maximum(n - batch.group, 1)

    def ratio(bandwidth: Array) -> Array:
        across = gram(kernel, x, y, bandwidth)
        terms = jnp.where(apart, gram(kernel, x, x, bandwidth) + gram(kernel, y, y, bandwidth) - across - across.T, 0)
        means = terms.sum(1) / others
        estimate = mean_of(means, batch.n)
        variance = 4 * mean_of((means - estimate) ** 2, batch.n) / n + 2 * (terms**2).sum() / (n * others) ** 2
        return estimate * lax.rsqrt(variance + 1e-14)

    return lax.map(ratio, grid)


def _of_independent_rows(kernel: Kernel, grid: Array, batch: Batch) -> Array:
    n, m, total, group, size = *map(as_float, batch.counts), as_float(batch.total), batch.group, tile_rows(batch)
    index, sides = indices(batch.capacity), as_float(jnp.stack([batch.is_x, batch.is_y], axis=1))
    unit = jnp.where(batch.is_x, index // group, batch.n + (index - batch.n) // group)
    rows, weights = in_blocks(batch.rows, size), in_blocks(sides, size)
    units = in_blocks(jnp.where(index < batch.total, unit, -1), size, -1)
    ends = batch.rows[:1], at(batch.rows, batch.total - 1)[None]
    offsets = lax.map(lambda bandwidth: gram(kernel, *ends, bandwidth)[0, 0], grid)  # this keeps more digits

    def add_tile(i: Array, j: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        squared = squared_distances(rows[i], rows[j])
        apart = (units[i][:, None] >= 0) & (units[i][:, None] < units[j][None])

        def of_bandwidth(choice: tuple[Array, Array]) -> tuple[Array, Array, Array]:
            if isinstance(kernel, str):
                k = radial(kernel, squared * choice[0] ** -2)
            else:
                k = gram(kernel, rows[i], rows[j], choice[0])
            k = jnp.where(apart, k - choice[1], 0)
            return matmul(k, weights[j]), matmul(weights[i].T, k).T, (k**2).sum(0).sum()

        of_i, of_j, squares = lax.map(of_bandwidth, (grid, offsets))
        return sums[0].at[i].add(of_i).at[j].add(of_j), sums[1] + 2 * squares

    start = jnp.zeros((len(rows), len(grid), size, 2), jnp.float32), jnp.zeros(len(grid), jnp.float32)
    sums, squares = fold_upper_tiles(add_tile, start, batch.total, size, batch.capacity)
    to_x, to_y = sums.transpose(3, 0, 2, 1).reshape(2, -1, len(grid))[:, : batch.capacity]
    witness = to_x / jnp.maximum(n - group * sides[:, :1], 1) - to_y / jnp.maximum(m - group * sides[:, 1:], 1)
    means = (to_x + to_y) / (total - group)
    grand = mean_of(means, batch.total)
    pair_variance = squares / (total * (total - group)) - 2 * mean_of((means - grand[None]) ** 2, batch.total)
    centres = batch.means(witness)
    spreads = batch.means((witness - matmul(sides, centres)) ** 2)
    # The second term is the variance under the null, which the first misses.
    variance = 4 * (spreads[0] / n + spreads[1] / m)
    variance += 2 * jnp.maximum(pair_variance - grand**2, 0) * (1 / n + 1 / m) ** 2
    return (centres[0] - centres[1]) * lax.rsqrt(variance + 1e-14)
