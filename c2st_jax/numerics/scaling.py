"""Centring, scaling and whitening of rows, none of which looks at their labels.

There is one `Scaler`, for a test's rows in float32 and for the host's rows in float64. On data without wild values, its
resistant fit is the ordinary mean and standard deviation. A fitted scaler is a constant to `jax.grad`, since the scale
of a constant feature has no derivative.
"""

from typing import NamedTuple, Self

import numpy as np
from jax import Array

from c2st_jax.core.batch import Batch
from c2st_jax.core.primitives import add_at, at, matmul
from c2st_jax.core.random import random_words
from c2st_jax.core.runners import lax, running_on_numpy, xp
from c2st_jax.core.sizes import Count, as_float, indices, mean_of, remainder, zero_padding
from c2st_jax.numerics.linear import principal_axes
from c2st_jax.numerics.permutations import EPS
from c2st_jax.numerics.ranks import from_sort_keys, sort_keys

PROBE_ROWS = 27
# A value is wild when it is this many typical deviations from the middle: 17 standard deviations for a Gaussian.
WILD = 32.0
# Wild values are few, or all the same, as a sentinel is. A larger share than this is data of another scale.
MOST_WILD = 0.2
# Tails are heavy if this share of the values is wild, and their logarithms pass that bound by so much on average.
# That mean is one over the tail index (Hill, 1975), and 1 for a Cauchy law.
_HEAVY_SHARE = 0.08
_HEAVY_EXCESS = 2.2
# Smaller strata lose most of their spread with their centre: the rows of a pair become mirror images.
_FEWEST_UNITS = 4


class Scaler(NamedTuple):
    """Maps rows to (rows - centre) * gain. A constant feature has gain 0. Past `limit`, only the logarithm grows."""

    centre: Array | np.ndarray
    gain: Array | np.ndarray
    limit: Array | np.ndarray | None = None

    @classmethod
    def identity(cls, d: int) -> Self:
        """Return the scaler that changes nothing. It has a limit, so that it shares the programs of a resistant one."""
        return cls(np.zeros(d, np.float32), np.ones(d, np.float32), np.full(d, 3e38, np.float32))

    def __call__(self, rows: Array) -> Array:
        # The clip keeps squares finite. It also stops XLA from fusing this product with a later
        # subtraction, whose unrounded result would put equal rows a little apart.
        farthest = 1e15 if self.limit is None else 1e38
        scaled = xp.clip((rows - self.centre[None]) * self.gain[None], -farthest, farthest)
        if self.limit is None:
            return scaled
        excess = xp.abs(scaled) - self.limit[None]
        pulled_in = self.limit[None] + self._slope * (xp.log(self._slope + xp.abs(excess)) - xp.log(self._slope))
        return xp.where(excess > 0, xp.copysign(pulled_in, scaled), scaled)

    @property
    def _slope(self) -> Array:
        """The factor on the logarithm. It is below 1 only for heavy tails, where most values are past the limit."""
        assert self.limit is not None
        return xp.where((self.limit > 0) & (self.limit < 0.5), self.limit, 1)[None]

    def on_host(self, rows: np.ndarray) -> np.ndarray:
        """Scale a NumPy array outside any test, in its own precision."""
        with running_on_numpy():
            return np.asarray(self(xp.asarray(rows)))

    def inverse(self, scaled: Array) -> Array:
        if self.limit is not None:
            excess = xp.abs(scaled) - self.limit[None]
            sizes = self.limit[None] + self._slope * xp.expm1(xp.minimum(excess / self._slope, 80))
            scaled = xp.where(excess > 0, xp.copysign(sizes, scaled), scaled)
        return self.centre[None] + scaled * xp.where(self.gain > 0, 1 / self.gain, 0)[None]


def fit_scaler(rows: Array, count: Count) -> Scaler:
    """Centre each feature of the first `count` rows, and scale it to unit variance."""
    rows = lax.stop_gradient(rows)
    offsets = zero_padding(rows - rows[:1], count)  # A constant feature becomes exactly zero.
    mean = offsets.sum(0) / as_float(count)
    # Dividing by the extent first keeps the squares within float32's range.
    extent = _or_one(xp.abs(offsets).max(0))
    variance = mean_of(((offsets - mean[None]) / extent[None]) ** 2, count)
    return Scaler(rows[0] + mean, xp.where(variance > 0, lax.rsqrt(variance) / extent, 0))


def probed_scaler(key: Array, rows: Array, count: Count, *, per_feature: bool) -> Scaler:
    """Do as `fit_resistant_scaler`, with a probe that is drawn without regard to the rows' samples."""
    probe = at(rows, remainder((random_words(key, PROBE_ROWS) >> 1).astype(xp.int32), xp.int32(count)))
    return fit_resistant_scaler(rows, count, probe, per_feature=per_feature)


def fit_resistant_scaler(rows: Array, count: Count, probe: Array, *, per_feature: bool) -> Scaler:
    """Scale each feature, or all on average, to unit variance among the values that are not wild."""
    rows, middle = lax.stop_gradient((rows, _remedian(probe)))  # Wildness is measured from this middle.
    return _fit_around(middle, rows, indices(len(rows)) < count, as_float(count), per_feature)


def fit_on_host(rows: np.ndarray) -> Scaler:
    """Return the resistant scaler of each feature, in float64 and from the median of all the rows."""
    with running_on_numpy():
        values = xp.asarray(rows, np.float64)
        middle = xp.partition(values, len(rows) // 2, axis=0)[len(rows) // 2]
        return _fit_around(middle, values, xp.ones(len(rows), bool), len(rows), per_feature=True)


def has_heavy_tails(rows: np.ndarray) -> bool:
    """Return whether the resistant scaler would put some column of these rows on a logarithmic scale."""
    some = rows[:: len(rows) // 2048 + 1].astype(np.float64)
    with np.errstate(all="ignore"):
        quartiles = np.sort(some[:: len(some) // 32 + 1], axis=0)
        middle_half = quartiles[3 * len(quartiles) // 4] - quartiles[len(quartiles) // 4]
        suspects = some[:, (np.ptp(some, axis=0) > WILD**2 * middle_half) & (middle_half > 0)]
        limits = fit_on_host(suspects).limit if suspects.size else None
    return limits is not None and bool(((limits > 0) & (limits < 0.5)).any())


def _fit_around(middle: Array, rows: Array, real: Array, count: Count, per_feature: bool) -> Scaler:
    dtype = rows.dtype
    offsets = xp.where(real[:, None], rows - middle[None], 0)
    sizes = xp.abs(offsets)

    # The typical deviation is the geometric mean of those that are not zero, so flags and sparse counts have one.
    # The bits of a float, read as an integer, are nearly its logarithm.
    integer = np.dtype(f"int{8 * dtype.itemsize}")
    bits = sizes.view(integer).astype(dtype)
    mean_bits = bits.sum(0) / xp.maximum((sizes > 0).astype(dtype).sum(0), 1)
    typical = _or_one(mean_bits.astype(integer).view(dtype))
    largest = sizes.max(0)
    wild = (sizes > WILD * typical[None]) & (sizes < largest[None])
    wild_count = wild.astype(dtype).sum(0)
    wild_bits = xp.where(wild, bits, 0).sum(0) / xp.maximum(wild_count, 1)
    log_wild = xp.log(_or_one(wild_bits.astype(integer).view(dtype)))
    excess = xp.clip(log_wild - xp.log(WILD * typical), 0, 10)
    # Heavy tails go on far beyond their wild values' middle, as a second scale does not.
    is_heavy = (wild_count > _HEAVY_SHARE * count) & (excess > _HEAVY_EXCESS)
    is_heavy = is_heavy & (xp.log(_or_one(largest)) - log_wild > excess)
    core = typical * xp.exp(-excess)
    typical = xp.where(wild_count > MOST_WILD * count, largest, typical)

    tame = (sizes <= WILD * typical[None]) & real[:, None]
    deviations = xp.where(tame, offsets / typical[None], 0)
    tame_count = tame.astype(dtype).sum(0)
    mean = deviations.sum(0) / tame_count
    spread = xp.sqrt(xp.maximum((deviations**2).sum(0) / tame_count - mean**2, 0)) * typical
    extent = xp.abs(deviations).max(0) * typical
    if not per_feature:
        widest = _or_one(spread.max())
        varying = xp.maximum((spread > 0).astype(dtype).sum(), 1)
        spread = xp.broadcast_to(_or_one(xp.sqrt(((spread / widest) ** 2).sum() / varying) * widest), mean.shape)
        extent = xp.broadcast_to(_or_one(extent.max()), mean.shape)
    gain = xp.where(spread > 0, 1 / spread, 0)
    if not per_feature:
        return Scaler(middle + mean * typical, gain, 2 * extent * gain)
    # Heavy tails are put on a logarithmic scale from their core outward, at about unit variance.
    limit = 1 / (1 + excess)
    return Scaler(
        middle + xp.where(is_heavy, 0, mean * typical),
        xp.where(is_heavy, limit / core, gain),
        xp.where(is_heavy, limit, 2 * extent * gain),
    )


def _remedian(values: Array) -> Array:
    """Return the median of medians of three, of 3^k rows. It needs no sort (Rousseeuw and Bassett, 1990)."""
    while len(values) > 1:
        a, b, c = xp.split(values, 3)
        values = xp.maximum(xp.minimum(a, b), xp.minimum(xp.maximum(a, b), c))
    return values[0]


def _or_one(size: Array) -> Array:
    return xp.where(size > 0, size, 1)


class Whitening(NamedTuple):
    """`rows` are `scaler(given) @ matrix`, centred. Their columns are orthonormal where `kept`, and else zero."""

    rows: Array
    scaler: Scaler
    matrix: Array
    kept: Array


def whiten(rows: Array, count: Count) -> Whitening:
    """Whiten the first `count` rows by their total scatter, leaving out constant and collinear features."""
    scaler = fit_scaler(rows, count)
    rows = scaler(rows)
    rows = zero_padding(rows - mean_of(rows, count)[None], count)
    # T^2 is a maximum over directions, so its gradient is the same with the axes held fixed, where theirs may be NaN.
    fixed = lax.stop_gradient(rows)
    # The first pass magnifies narrow directions, which a float32 scatter matrix cannot tell from none.
    variances, axes = principal_axes(fixed)
    rough = axes * xp.maximum(variances, 16 * EPS * variances[-1] + 1e-30)[None] ** -0.5
    variances, axes = principal_axes(matmul(fixed, rough))
    kept = variances > 5e-4
    matrix = matmul(rough, axes * xp.where(kept, variances**-0.5, 0)[None])
    return Whitening(matmul(rows, matrix), scaler, matrix, kept)


def aligned(batch: Batch) -> Batch:
    """Move any strata to the centre of the largest, so that the gaps between them hide no change within them."""
    # That ignores the labels, so a permutation test stays exact.
    if not batch.design.large_strata:
        return batch
    strata = batch.strata()
    real, room = indices(batch.capacity) < batch.total, strata.room
    strata_of_rows = xp.repeat(strata.numbers, batch.group)
    numbers = xp.where(real, strata_of_rows, room)
    sizes = add_at(xp.zeros(room + 1, xp.int32), numbers, 1)[:room]
    centres = _centres(batch.rows, numbers, sizes)
    offsets = at(centres - at(centres, sizes.argmax())[None], strata_of_rows)
    values = xp.where(real[:, None], batch.rows, batch.rows[:1])
    # Columns of two values keep their meaning as indicators.
    measured = ((values > values.min(0, keepdims=True)) & (values < values.max(0, keepdims=True))).any(0)
    large = mean_of(strata.sizes, batch.total // batch.group) >= _FEWEST_UNITS
    return batch.with_rows(xp.where((measured & large)[None], batch.rows - offsets, batch.rows))


def _centres(rows: Array, numbers: Array, sizes: Array) -> Array:
    """Return (strata, d) centres: a mean of four quantiles, which wild rows do not move. Padding has the top number."""
    keys = sort_keys(rows.T)
    ordered = lax.sort((xp.broadcast_to(numbers[None], keys.shape), keys), num_keys=2, is_stable=False)[1].T
    starts = xp.cumsum(sizes, dtype=xp.int32) - sizes
    lower = xp.stack([sizes // 5, (sizes - 1) // 2])
    places = xp.clip(starts[None] + xp.concatenate([lower, sizes[None] - 1 - lower]), 0, len(rows) - 1)
    return (from_sort_keys(at(ordered, places)) / 4).sum(0)
