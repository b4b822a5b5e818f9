"""The quadratic-time maximum mean discrepancy test."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from c2st_jax.core import Outcome, Shape, pytree, static
from c2st_jax.core import loops as control
from c2st_jax.core.loops import in_blocks, matmul
from c2st_jax.core.rules import one_of
from c2st_jax.core.words import subkeys
from c2st_jax.methods.base import (
    MAX_QUADRATIC_ROWS,
    MAX_ROWS,
    check_quadratic_size,
    check_split,
    report,
    row_counts,
)
from c2st_jax.methods.kernel.base import MEDIAN_ROWS, MMD, ROUGH_MEDIAN_ROWS, bandwidth_grid, leading_rows
from c2st_jax.numerics.distances import median_distance, squared_distances
from c2st_jax.numerics.kernels import Kernel, gram, radial
from c2st_jax.numerics.permutations import EPS, relabellings, resampled_pvalue
from c2st_jax.numerics.shuffles import choose, shuffle_pair, split_pair

CPU_TILE, ACCELERATOR_TILE = 256, 4096
_TUNING_ROWS = 1000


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
        rows = shape.n + shape.m
        return super().memory(shape) + 6 * rows * self.permutations + 12 * min(rows, ACCELERATOR_TILE) ** 2

    def _test(self, key: Array, x: Array, y: Array, group: int) -> Outcome:
        shuffle_key, median_key, null_key = subkeys(key, 3)
        x, y = shuffle_pair(shuffle_key, x, y, group)
        fraction = self.train_fraction if self._tunes_bandwidth else 0
        x_train, y_train, x_test, y_test = split_pair(x, y, fraction, group)
        coordinates = self._coordinates(x_train, y_train) if self._tunes_bandwidth else self._coordinates(x, y)
        scale = coordinates.scaler
        rows = scale(jnp.concatenate([x_test, y_test]))
        if self._tunes_bandwidth:
            bandwidth = self._most_powerful(scale(x_train[:_TUNING_ROWS]), scale(y_train[:_TUNING_ROWS]), group)
        else:
            # These rows are tested too, so they are chosen without regard to their labels.
            chosen = rows if len(rows) <= MEDIAN_ROWS else rows[choose(median_key, len(rows), MEDIAN_ROWS)]
            bandwidth = self._untuned_bandwidth(chosen, coordinates)
        n, m = len(x_test) // group, len(y_test) // group
        labels = relabellings(null_key, n, m, self.permutations)
        estimates, tolerance = control.by_platform(
            cpu=lambda: unbiased_mmd(self.kernel, bandwidth, rows, labels, n, CPU_TILE),
            accelerator=lambda: unbiased_mmd(self.kernel, bandwidth, rows, labels, n, ACCELERATOR_TILE),
        )
        details = self._details(coordinates, bandwidth, scale(x), scale(y))
        details |= {"rows_used": row_counts(x, y), "rows_tested": row_counts(x_test, y_test)}
        return report(estimates[0], resampled_pvalue(estimates, tolerance), details)

    def _most_powerful(self, x: Array, y: Array, group: int) -> Array:
        n, m, rows = len(x), len(y), jnp.concatenate([x, y])
        index = jnp.arange(n + m)
        is_x = (index < n).astype(jnp.float32)
        unit = jnp.where(index < n, index // group, n + (index - n) // group)
        apart = unit[:, None] != unit[None]
        squared = squared_distances(rows, rows)
        averages = jnp.stack([is_x, 1 - is_x], axis=1)

        def signal_to_noise(bandwidth: Array) -> Array:
            if isinstance(self.kernel, str):
                k = radial(self.kernel, squared * bandwidth**-2)
            else:
                k = gram(self.kernel, rows, rows, bandwidth)
            k = jnp.where(apart, k - k[0, -1], 0)  # an offset changes nothing, and spares digits
            to_x, to_y = matmul(k, averages).T
            witness = to_x / jnp.maximum(n - group * is_x, 1) - to_y / jnp.maximum(m - group * (1 - is_x), 1)
            means = (to_x + to_y) / (n + m - group)
            pair_variance = (k**2).sum() / ((n + m) * (n + m - group)) - 2 * means.var() - means.mean() ** 2
            # The second term is the variance under the null, which the first misses.
            variance = 4 * (witness[:n].var() / n + witness[n:].var() / m)
            variance += 2 * jnp.maximum(pair_variance, 0) * (1 / n + 1 / m) ** 2
            return (witness[:n].mean() - witness[n:].mean()) * lax.rsqrt(variance + 1e-14)

        grid = median_distance(leading_rows(x, y, ROUGH_MEDIAN_ROWS)) * bandwidth_grid(1 / 45, 4, 16)
        return grid[jnp.argmax(lax.map(signal_to_noise, grid))]


def unbiased_mmd(
    kernel: Kernel, bandwidth: Array, rows: Array, labels: Array, n: int, tile: int
) -> tuple[Array, Array]:
    """The estimate under each column of `labels`, and how far rounding can move it.

    `labels` has one row for each group of `rows`. The estimate is a multiple of c'Kc, with c the centred
    labels and K the kernel matrix centred so that its diagonal and its row sums are zero. Only the tiles
    on and above the diagonal are computed.
    """
    total, m = len(labels), len(labels) - n
    group = len(rows) // total
    per_tile = max(tile // group, 1)
    row_tiles = in_blocks(rows.reshape(total, group, -1), per_tile)
    label_tiles = in_blocks(labels, per_tile)
    index_tiles = in_blocks(jnp.arange(total, dtype=jnp.int32), per_tile, fill=-1)
    count, size = index_tiles.shape
    probe = rows[:: max(len(rows) // 32, 1)]
    offset = gram(kernel, probe[::2], probe[1::2], bandwidth).mean()  # changes nothing, and spares digits

    def centred(i: Array) -> Array:
        return jnp.where(label_tiles[i], jnp.float32(m / total), jnp.float32(-n / total))

    def add_tile(state: tuple[Array, Array, Array], pair: Array) -> tuple[tuple[Array, Array, Array], None]:
        (forms, row_sums, squares), (i, j) = state, pair
        a, b = (row_tiles[t].reshape(size * group, -1) for t in (i, j))
        k = gram(kernel, a, b, bandwidth) - offset
        if group > 1:
            k = k.reshape(size, group, size, group).mean((1, 3))
        above_diagonal = (index_tiles[i][:, None] >= 0) & (index_tiles[i][:, None] < index_tiles[j][None])
        k = jnp.where(above_diagonal, k, 0)
        forms += (centred(i) * matmul(k, centred(j))).sum(0)
        return (forms, row_sums.at[i].add(k.sum(1)).at[j].add(k.sum(0)), squares + (k**2).sum()), None

    start = jnp.zeros(labels.shape[1], jnp.float32), jnp.zeros((count, size), jnp.float32), jnp.float32(0)
    pairs = jnp.asarray(np.stack(np.triu_indices(count), axis=1), jnp.int32)
    (forms, row_sums, squares), _ = lax.scan(add_tile, start, pairs)
    row_effects = (row_sums - row_sums.sum() / (2 * (total - 1))) / (total - 2)
    row_effects = jnp.where(index_tiles >= 0, row_effects, 0)
    forms += lax.map(lambda i: matmul(row_effects[i], centred(i) ** 2), jnp.arange(count)).sum(0)
    factor = 2 * (1 / (n * (n - 1)) + 1 / (m * (m - 1)) + 2 / (n * m))
    rounding = 16 * EPS * n * m / total**2 * (jnp.sqrt(squares * total) + total * jnp.abs(offset))
    return factor * forms, factor * rounding
