"""Quadratic MMD between the joint law and the product of its margins, which is HSIC."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from c2st_jax.apps.independence.base import Independence
from c2st_jax.core import Outcome, Shape, pytree
from c2st_jax.core.loops import in_blocks, map_blocks
from c2st_jax.core.units import Units
from c2st_jax.core.words import subkeys
from c2st_jax.methods.base import check_quadratic_size, report
from c2st_jax.methods.kernel.base import MEDIAN_ROWS
from c2st_jax.numerics.kernels import gram, has_bandwidth, paired
from c2st_jax.numerics.pairings import draw_pairings
from c2st_jax.numerics.permutations import EPS, resampled_pvalue
from c2st_jax.numerics.shuffles import choose

_BLOCK_CELLS = 2**20

# Maps (diagonals, rows) indices i and j to the centred kernel matrix there.
Entries = Callable[[Array, Array], Array]


@pytree
class HSIC(Independence):
    """trace(K H L H) / n^2 (Gretton et al., 2008), with each variable's own median bandwidth unless one is given.

    Shifting y's rows cyclically slides each wrapped diagonal of L along that of K, so one Fourier transform
    a diagonal gives the statistic at all n shifts. Neither matrix is stored.
    """

    @property
    def title(self) -> str:
        return "HSIC"

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        check_quadratic_size(self.title, shape, self.method.max_rows)

    def memory(self, shape: Shape) -> int:
        return 12 * (max(_BLOCK_CELLS, (shape.n + shape.m) * shape.d) * 8 + self.method.permutations)

    def restore(self, details: dict[str, Any], units: Units) -> dict[str, Any]:
        return self.method.restore(details, units)

    def _centred_kernel(self, key: Array, rows: Array) -> tuple[Entries, Array]:
        """And its bandwidth, as the user would state it."""
        method, coordinates = self.method, self.method._coordinates(rows[:1], rows[1:])
        # x and y each choose their own rows, so that no tuning depends on the pairing.
        chosen, scaler = choose(key, len(rows), min(len(rows), MEDIAN_ROWS)), coordinates.scaler
        if self.invariance is not None:  # a far outlier in the mean would round all other rows together
            scaler = scaler._replace(centre=jnp.median(rows[chosen[:5]], axis=0))
        rows = scaler(rows)
        bandwidth = method._untuned_bandwidth(rows[chosen], coordinates)
        block = max(_BLOCK_CELLS // len(rows), 1)
        means = map_blocks(lambda part: gram(method.kernel, part, rows, bandwidth).mean(1), rows, block)
        offsets = means - means.mean() / 2

        def entries(i: Array, j: Array) -> Array:
            values = paired(method.kernel, rows[i.ravel()], rows[j.ravel()], bandwidth).reshape(i.shape)
            return values - offsets[i] - offsets[j]

        return entries, bandwidth / coordinates.gain

    def _test(self, key: Array, x: Array, y: Array) -> Outcome:
        n, (x_key, y_key, null_key) = len(x), subkeys(key, 3)
        pairings = draw_pairings(null_key, n, self.method.permutations)
        x_entries, x_bandwidth = self._centred_kernel(x_key, x)
        y_entries, y_bandwidth = self._centred_kernel(y_key, y)
        # The matrices are symmetric, so diagonal t stands for n - t too.
        lags = np.arange(n // 2 + 1, dtype=np.int32)
        copies = np.where((lags == 0) | (2 * lags == n), 1, 2).astype(np.float32)
        size = max(_BLOCK_CELLS // (n * max(x.shape[1], y.shape[1])), 1)

        def add_diagonals(sums: tuple[Array, Array], block: tuple[Array, Array]) -> tuple[tuple[Array, Array], None]:
            j = (jnp.arange(n)[None] + block[0][:, None]) % n
            i = jnp.broadcast_to(jnp.arange(n)[None], j.shape)
            of_x = block[1][:, None] * x_entries(i, j)
            spectrum = jnp.conj(jnp.fft.rfft(of_x))

            def against(order: Array) -> Array:
                return (spectrum * jnp.fft.rfft(y_entries(order[i], order[j]))).sum(0)

            return (sums[0] + lax.map(against, pairings.orders), sums[1] + jnp.abs(of_x).sum()), None

        start = jnp.zeros((len(pairings.orders), len(lags)), jnp.complex64), jnp.float32(0)
        blocks = in_blocks(jnp.asarray(lags), size), in_blocks(jnp.asarray(copies), size)
        spectra, x_size = lax.scan(add_diagonals, start, blocks)[0]
        statistics = jnp.fft.irfft(spectra, n)[pairings.order, pairings.shift] / float(n) ** 2
        y_size = jnp.abs(y_entries(jnp.arange(n), jnp.arange(n))).max()
        tolerance = 16 * EPS * (jnp.abs(statistics).max() + x_size * y_size / n**2.5) + EPS**1.5
        details = {"bandwidth": jnp.stack([x_bandwidth, y_bandwidth])} if has_bandwidth(self.method.kernel) else {}
        return report(statistics[0], resampled_pvalue(statistics, tolerance), details)
