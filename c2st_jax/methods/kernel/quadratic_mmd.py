"""The quadratic-time maximum mean discrepancy test."""

import jax.numpy as jnp
from jax import Array, lax

from c2st_jax.core import Batch, Outcome, Shape, pytree, static
from c2st_jax.core.loops import at, fold_blocks, in_blocks, matmul
from c2st_jax.core.rules import one_of
from c2st_jax.core.shuffles import choose
from c2st_jax.core.sizes import as_float, indices, least, mean_of, zero_padding
from c2st_jax.core.words import subkeys
from c2st_jax.methods.base import MAX_QUADRATIC_ROWS, MAX_ROWS, check_quadratic_size, check_split, report, row_counts
from c2st_jax.methods.kernel.base import MEDIAN_ROWS, MMD, MeanKernels, bandwidth_grid, rough_median_distance
from c2st_jax.numerics.distances import squared_distances
from c2st_jax.numerics.kernels import Kernel, gram, radial
from c2st_jax.numerics.permutations import EPS, relabellings, resampled_pvalue
from c2st_jax.numerics.tiles import fold_upper_tiles, tile_rows, tiled_memory

_TUNING_ROWS, _PROBE_ROWS = 2000, 32


@pytree
class QuadraticMMD(MMD):
    """The unbiased estimate of the squared MMD, calibrated by permutation (Gretton et al., 2012).

    `bandwidth="power"` maximises the estimate over its standard deviation on up to 1,000 training rows of
    each sample; any other needs no split. The kernel matrix is visited in tiles and never stored.

    >>> QuadraticMMD(bandwidth=2.0, permutations=199).kernel
    'gaussian'
    """

    title = "quadratic MMD"

    null: str = static(default="permutation", rule=one_of("permutation", "auto"), kw_only=True)
    max_rows: int | None = static(default=MAX_QUADRATIC_ROWS, rule=MAX_ROWS, kw_only=True)

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        check_quadratic_size(self.title, shape, self.max_rows)
        if self._tunes_bandwidth:
            check_split(shape, self.train_fraction, train=2, test=2)

    def memory(self, shape: Shape) -> int:
        return super().memory(shape) + tiled_memory(shape, self.permutations)

    def test(self, key: Array, batch: Batch) -> Outcome:
        shuffle_key, median_key, null_key, probe_key = subkeys(key, 4)
        batch = batch.shuffled(shuffle_key)
        training, tested = batch.split(self.train_fraction) if self._tunes_bandwidth else (batch, batch)
        coordinates = self.coordinates(probe_key, training)
        tested = coordinates(tested)
        if self._tunes_bandwidth:
            bandwidth = self._most_powerful(coordinates(training.leading(_TUNING_ROWS)))
        else:
            # These rows are tested too, so they are chosen without regard to their labels.
            chosen = choose(median_key, tested.total, min(MEDIAN_ROWS, tested.capacity), tested.capacity)
            bandwidth = self.untuned_bandwidth(at(tested.rows, chosen), least(tested.total, MEDIAN_ROWS), coordinates)
        units = max(tile_rows(tested) // batch.group, 1)
        labels = relabellings(null_key, tested, self.permutations, units)
        estimates, tolerance = unbiased_mmd(self.kernel, bandwidth, tested, labels)
        details = self._bandwidth_details(bandwidth, coordinates) | {
            "model": MeanKernels.of(batch, coordinates.scaler, bandwidth),
            "rows_used": row_counts(*batch.counts),
            "rows_tested": row_counts(*tested.counts),
        }
        return report(estimates[0], resampled_pvalue(estimates, tolerance), details)

    def _most_powerful(self, batch: Batch) -> Array:
        n, m, total, group, size = *map(as_float, batch.counts), as_float(batch.total), batch.group, tile_rows(batch)
        index, sides = indices(batch.capacity), as_float(jnp.stack([batch.is_x, batch.is_y], axis=1))
        unit = jnp.where(batch.is_x, index // group, batch.n + (index - batch.n) // group)
        rows, weights = in_blocks(batch.rows, size), in_blocks(sides, size)
        units = in_blocks(jnp.where(index < batch.total, unit, -1), size, -1)
        grid = rough_median_distance(batch) * bandwidth_grid(1 / 45, 4, 16)
        ends = batch.rows[:1], at(batch.rows, batch.total - 1)[None]
        offsets = lax.map(lambda bandwidth: gram(self.kernel, *ends, bandwidth)[0, 0], grid)  # these spare digits

        def add_tile(i: Array, j: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            squared = squared_distances(rows[i], rows[j])
            apart = (units[i][:, None] >= 0) & (units[i][:, None] < units[j][None])

            def of_bandwidth(choice: tuple[Array, Array]) -> tuple[Array, Array, Array]:
                if isinstance(self.kernel, str):
                    k = radial(self.kernel, squared * choice[0] ** -2)
                else:
                    k = gram(self.kernel, rows[i], rows[j], choice[0])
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
        return grid[jnp.argmax((centres[0] - centres[1]) * lax.rsqrt(variance + 1e-14))]


def unbiased_mmd(kernel: Kernel, bandwidth: Array, batch: Batch, labels: Array) -> tuple[Array, Array]:
    """The estimate under each of the `relabellings`, and how far rounding can move it.

    The estimate is a multiple of c'Kc, with c the centred labels and K the kernel matrix centred so that its
    diagonal and its row sums are zero. A tile is a block of the labels.
    """
    (tiles, size, draws), group = labels.shape, batch.group
    count, capacity = batch.total // group, batch.capacity // group
    n, m, total = (as_float(rows // group) for rows in (*batch.counts, batch.total))
    rows = in_blocks(batch.rows, size * group)
    probe = at(batch.rows, indices(_PROBE_ROWS) * jnp.maximum(batch.total // _PROBE_ROWS, 1) % batch.total)
    offset = gram(kernel, probe[::2], probe[1::2], bandwidth).mean()  # changes nothing, and spares digits

    def centred(i: Array) -> Array:
        return jnp.where(labels[i], m / total, -n / total)

    def add_tile(i: Array, j: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        forms, row_sums, squares = state
        k = gram(kernel, rows[i], rows[j], bandwidth) - offset
        if group > 1:
            k = k.reshape(size, group, size, group).mean((1, 3))
        row, column = (i * size + indices(size))[:, None], (j * size + indices(size))[None]
        k = jnp.where((row < column) & (column < count), k, 0)
        forms += (centred(i) * matmul(k, centred(j))).sum(0)
        return forms, row_sums.at[i].add(k.sum(1)).at[j].add(k.sum(0)), squares + (k**2).sum()

    start = jnp.zeros(draws, jnp.float32), jnp.zeros((tiles, size), jnp.float32), jnp.float32(0)
    forms, row_sums, squares = fold_upper_tiles(add_tile, start, count, size, capacity)
    effects = (row_sums - row_sums.sum() / (2 * (total - 1))) / (total - 2)
    effects = zero_padding(effects.ravel(), count).reshape(tiles, size)
    forms += fold_blocks(lambda i, sums: sums + matmul(effects[i], centred(i) ** 2), start[0], count, size, capacity)
    factor = 2 * (1 / (n * (n - 1)) + 1 / (m * (m - 1)) + 2 / (n * m))
    rounding = 16 * EPS * n * m / total**2 * (jnp.sqrt(squares * total) + total * jnp.abs(offset))
    return factor * forms, factor * rounding
