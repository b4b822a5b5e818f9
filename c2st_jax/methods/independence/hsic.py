"""HSIC and distance covariance, which are quadratic MMD and the energy test of a joint law against independence."""

import abc
import functools
from collections.abc import Callable
from typing import TypeVar

from jax import Array

from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.fields import pytree
from c2st_jax.core.limits import MOST_HSIC_PERMUTATIONS, check_limit
from c2st_jax.core.loops import at_width, half_and_full_width, map_blocks
from c2st_jax.core.method import Details, Outcome
from c2st_jax.core.padded import masked
from c2st_jax.core.primitives import at, repeat
from c2st_jax.core.random import subkeys
from c2st_jax.core.runners import xp
from c2st_jax.core.sizes import Count, as_float, ceil_div, indices, mean_of, zero_padding
from c2st_jax.kit.base import check_quadratic_size, report
from c2st_jax.methods.independence.base import Independence
from c2st_jax.methods.kernel.energy import Energy
from c2st_jax.methods.kernel.quadratic_mmd import QuadraticMMD
from c2st_jax.numerics.distances import gram, paired_kernel, squared_distances
from c2st_jax.numerics.permutations import EPS, Pairings, draw_pairings, resampled_pvalue

# A block of a kernel matrix has at most this many floats, and this many rows or diagonals.
_BLOCK_CELLS = 2**20
_MOST_BLOCK_ROWS = 32

# Such a function gives the centred kernel matrix at (diagonals, rows) arrays of indices i and j.
Entries = Callable[[Array, Array], Array]
K = TypeVar("K", QuadraticMMD, Energy)


@pytree
class KernelIndependence(Independence[K]):
    """The statistic is trace(K H L H) / n^2, for kernel matrices K of x and L of y, and the centring matrix H.

    Shifting y's rows cyclically slides each wrapped diagonal of L along that of K, so one Fourier transform
    a diagonal gives the statistic at all n shifts. Neither matrix is stored.
    """

    @abc.abstractmethod
    def _centred_kernel(self, key: Array, rows: Array, count: Count) -> tuple[Entries, Details]:
        """Return one variable's centred kernel, which must not depend on the pairing, and its details."""

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        check_quadratic_size(self.title, shape, self.method.max_rows)
        check_limit(self.title, self.method.permutations, "permutations", MOST_HSIC_PERMUTATIONS, "Use fewer.")

    def memory(self, shape: Shape) -> int:
        return 12 * (max(_BLOCK_CELLS, (shape.n + shape.m) * shape.d) * 8 + 4 * self.method.permutations * self.group)

    def numpy_seconds(self, shape: Shape) -> float:
        pairings = self.method.permutations * self.group
        an_order = 2e-4 + 4e-9 * self.method.permutations
        return 1e-3 + shape.n * max(shape.n, pairings) * (3e-8 + 1e-9 * shape.d) + an_order * pairings / shape.n

    def test_pairs(self, key: Array, x: Array, y: Array, count: Count) -> Outcome:
        x_key, y_key, null_key = subkeys(key, 3)
        pairings = draw_pairings(null_key, count, len(x), self.method.permutations, self.group)
        x_entries, x_details = self._centred_kernel(x_key, x, count)
        y_entries, y_details = self._centred_kernel(y_key, y, count)
        at_given_width = functools.partial(_traces, x_entries, y_entries, pairings, max(x.shape[1], y.shape[1]))
        traces, x_size = at_width(count, half_and_full_width(len(x)), at_given_width)
        n = as_float(count)
        statistics = traces / n**2
        y_size = zero_padding(xp.abs(y_entries(indices(len(x)), indices(len(x)))), count).max()
        tolerance = (
            16 * EPS * (masked(xp.abs(statistics), pairings.permutations + 1).max() + x_size * y_size / n**2.5)
            + EPS**1.5
        )
        details = {name: xp.stack([x_details[name], y_details[name]]) for name in x_details}
        return report(statistics[0], resampled_pvalue(statistics, tolerance, pairings.permutations), details)


@pytree
class HSIC(KernelIndependence[QuadraticMMD]):
    """The test of Gretton et al. (2008) takes each variable's own median bandwidth, unless one is given."""

    title = "HSIC"

    def _centred_kernel(self, key: Array, rows: Array, count: Count) -> tuple[Entries, Details]:
        method, batch = self.method, Batch(rows, (count,))
        coordinates = method.coordinates(subkeys(key, 1)[0], batch)
        batch = coordinates(batch)
        rows, bandwidth = batch.rows, method.untuned_bandwidth(batch, coordinates, key)
        means = _row_means(lambda a, b: gram(method.kernel, a, b, bandwidth), rows, count)
        entries = _double_centred(lambda a, b: paired_kernel(method.kernel, a, b, bandwidth), rows, means, count)
        return entries, method.bandwidth_details(bandwidth, coordinates)


@pytree
class DistanceCovariance(KernelIndependence[Energy]):
    """The test of Székely, Rizzo and Bakirov (2007) has no unit here, since distances are divided by their mean."""

    title = "distance covariance"

    def _centred_kernel(self, key: Array, rows: Array, count: Count) -> tuple[Entries, Details]:
        rows = zero_padding(self.method.scaler(key, rows, count)(rows), count)
        means = _row_means(lambda a, b: xp.sqrt(squared_distances(a, b)), rows, count)
        scale = xp.maximum(mean_of(means, count), 1e-30)
        return _double_centred(lambda a, b: -xp.linalg.norm(a - b, axis=1) / scale, rows, -means / scale, count), {}


def _row_means(between_all: Callable[[Array, Array], Array], rows: Array, count: Count) -> Array:
    block = max(min(_BLOCK_CELLS // len(rows), _MOST_BLOCK_ROWS), 1)
    return map_blocks(lambda part: mean_of(between_all(rows, part), count), rows, block, count)


def _double_centred(row_by_row: Callable[[Array, Array], Array], rows: Array, means: Array, count: Count) -> Entries:
    offsets = means - mean_of(means, count) / 2

    def entries(i: Array, j: Array) -> Array:
        values = row_by_row(at(rows, i.ravel()), at(rows, j.ravel())).reshape(i.shape)
        return values - at(offsets, i) - at(offsets, j)

    return entries


def _traces(of_x: Entries, of_y: Entries, pairings: Pairings, features: int, width: int) -> tuple[Array, Array]:
    """Return the sum of the entries' products under each pairing, and that of the absolute entries of x."""
    n, size = pairings.rows, max(min(_BLOCK_CELLS // (width * features), _MOST_BLOCK_ROWS), 1)
    i = xp.broadcast_to(xp.minimum(indices(width), n - 1)[None], (size, width))

    def of_order(order: Array, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
        def add_diagonals(block: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            lags = (block * size + indices(size))[:, None]
            j, real = (i + lags) % n, (indices(width) < n)[None] & (2 * lags <= n)
            # The matrices are symmetric, so diagonal t stands for n - t too.
            x_part = xp.where(real, of_x(i, j) * xp.where((lags == 0) | (2 * lags == n), 1.0, 2.0), 0)
            y_part = xp.where(real, of_y(pairings.partners(order, 0, i), pairings.partners(order, 0, j)), 0)
            spectra = xp.conj(xp.fft.rfft(x_part, 2 * width)) * xp.fft.rfft(y_part, 2 * width)
            return sums[0] + spectra.sum(0), sums[1] + xp.abs(x_part).sum()

        start = xp.zeros(width + 1, xp.complex64), xp.float32(0)
        spectrum, x_size = repeat(ceil_div(n // 2 + 1, size), add_diagonals, start)
        # The transform is padded, so a cyclic shift by s is the plain ones by s and by s - n.
        plain = xp.fft.irfft(spectrum, 2 * width)
        cyclic = at(plain, pairings.shift) + at(plain, pairings.shift - n + 2 * width)
        return xp.where(pairings.order == order, cyclic, so_far[0]), x_size

    return repeat(pairings.order_count, of_order, (xp.zeros(len(pairings.order), xp.float32), xp.float32(0)))
