"""The linear-time maximum mean discrepancy test."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from c2st_jax.core import Outcome, Shape, pytree, static
from c2st_jax.core.rules import FRACTION, one_of
from c2st_jax.core.words import subkeys
from c2st_jax.methods.base import check_split, report
from c2st_jax.methods.kernel.base import MEDIAN_ROWS, MMD, ROUGH_MEDIAN_ROWS, Coordinates, bandwidth_grid, leading_rows
from c2st_jax.numerics.distances import median_distance
from c2st_jax.numerics.kernels import paired, radial
from c2st_jax.numerics.permutations import (
    EPS,
    PValue,
    flipped_sums,
    past_the_floor,
    resampled_pvalue,
    sum_tolerance,
)
from c2st_jax.numerics.shuffles import group_means, shuffle_pair, split_pair, swap_at_random
from c2st_jax.numerics.tails import log_normal_tail

_TUNING_TERMS, _TUNING_CELLS = 8192, 2**19
# P(sum of randomly signed terms >= t) <= 3.18 P(Z >= t) (Bentkus and Dzindzalieva, 2015).
_LOG_TAIL_FACTOR = 1.16


@pytree
class LinearMMD(MMD):
    """The linear-time MMD test (Gretton et al., 2012).

    The statistic is the mean of h = k(xa, xb) + k(ya, yb) - k(xa, yb) - k(xb, ya) over disjoint pairs (a, b).
    `bandwidth="power"` maximises mean(h) / sd(h) on the training rows; any other needs no split.
    The larger sample is cut to the size of the smaller.

    >>> LinearMMD(bandwidth="median").null
    'auto'
    """

    title = "linear MMD"

    train_fraction: float = static(default=0.25, rule=FRACTION, kw_only=True)
    null: str = static(default="auto", rule=one_of("auto", "permutation", "asymptotic"), kw_only=True)

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        if self._tunes_bandwidth:
            check_split(shape, self.train_fraction, train=1, test=4 if self.null == "asymptotic" else 2)

    def smallest_pvalue(self, n: int, m: int) -> float:
        return 0.5 ** (n // 2)

    def fit_witness(self, key: Array, x: Array, y: Array) -> tuple[dict[str, Any], bool]:
        """The details behind the witness of these shuffled rows."""
        coordinates = self._coordinates(x, y)
        x, y = coordinates.scaler(x), coordinates.scaler(y)
        return self._details(coordinates, self._bandwidth(x, y, coordinates, 1), x, y), True

    def _bandwidth(self, x: Array, y: Array, coordinates: Coordinates, group: int) -> Array:
        if self._tunes_bandwidth:
            return self._most_powerful(x, y, group)
        return self._untuned_bandwidth(leading_rows(x, y, MEDIAN_ROWS), coordinates)

    def _test(self, key: Array, x: Array, y: Array, group: int) -> Outcome:
        shuffle_key, swap_key, null_key = subkeys(key, 3)
        size = min(len(x), len(y))
        x, y = (rows[:size] for rows in shuffle_pair(shuffle_key, x, y, group))
        fraction = self.train_fraction if self._tunes_bandwidth else 0
        x_train, y_train, x_test, y_test = split_pair(x, y, fraction, group)
        x_tuning, y_tuning = (x_train, y_train) if self._tunes_bandwidth else (x, y)
        coordinates = self._coordinates(x_tuning, y_tuning)
        scale = coordinates.scaler
        bandwidth = self._bandwidth(scale(x_tuning), scale(y_tuning), coordinates, group)
        half = len(x_test) // group // 2 * group
        (xa, xb), (ya, yb) = (scale(rows[: 2 * half]).reshape(2, half, -1) for rows in (x_test, y_test))
        xa, ya, signs = swap_at_random(swap_key, xa, ya, group)
        k = paired(self.kernel, jnp.concatenate([xa, ya, xa, xb]), jnp.concatenate([xb, yb, yb, ya]), bandwidth)
        h = group_means(signs * _h(k), group)
        details = self._details(coordinates, bandwidth, scale(x), scale(y)) | {
            "rows_used": jnp.full(2, len(x_train) + 2 * half, jnp.int32),
            "rows_tested": jnp.full(2, 2 * half, jnp.int32),
        }
        return report(h.mean(), self._pvalue(null_key, h), details)

    def _pvalue(self, key: Array, h: Array) -> PValue:
        if self.null == "asymptotic":
            spread = h.std(ddof=1)
            return PValue.from_formula(jnp.where(spread == 0, 0, log_normal_tail(h.mean() / spread * len(h) ** 0.5)))
        pvalue = resampled_pvalue(flipped_sums(key, h[:, None], self.permutations)[0], sum_tolerance(h[:, None]))
        if self.null == "permutation":
            return pvalue
        return past_the_floor(pvalue, _LOG_TAIL_FACTOR + log_normal_tail(h.sum() / jnp.linalg.norm(h)))

    def _most_powerful(self, x: Array, y: Array, group: int) -> Array:
        # Tuning needs no independent terms, so small samples pair each row with several others.
        shifts = max(min(_TUNING_TERMS // len(x), _TUNING_CELLS // x.size, (len(x) // group - 1) // 2, 16), 1)
        a = jnp.tile(jnp.arange(len(x)), shifts)
        b = (a + group * jnp.repeat(jnp.arange(1, shifts + 1), len(x))) % len(x)
        rows = jnp.concatenate([x, y])
        left = rows[jnp.concatenate([a, a + len(x), a, b])]
        right = rows[jnp.concatenate([b, b + len(x), b + len(x), a + len(x)])]
        squared = ((left - right) ** 2).sum(1)

        def signal_to_noise(bandwidth: Array) -> Array:
            if isinstance(self.kernel, str):
                h = _h(radial(self.kernel, squared * bandwidth**-2))
            else:
                h = _h(paired(self.kernel, left, right, bandwidth))
            return h.mean() * lax.rsqrt((h**2).mean() + 1e-8)

        grid = median_distance(leading_rows(x, y, ROUGH_MEDIAN_ROWS)) * bandwidth_grid(1 / 12, 4, 17)
        return grid[jnp.argmax(lax.map(signal_to_noise, grid))]


def _h(kernel_values: Array) -> Array:
    xx, yy, xy, yx = kernel_values.reshape(4, -1)
    within, between = xx + yy, xy + yx
    # Terms that cancel must give exactly zero, so that equal samples get p = 1.
    return jnp.where(jnp.abs(within - between) <= 4 * EPS * jnp.abs(within), 0, within - between)
