"""The energy test, which is computed as an MMD, a tile of the kernel matrix at a time."""

import dataclasses
from typing import Self

import numpy as np
from jax import Array

from c2st_jax.core.batch import Batch
from c2st_jax.core.designs import ALL_SCHEMES, Strata
from c2st_jax.core.fields import BOOLEAN, NONE, pytree, static
from c2st_jax.core.loops import in_blocks
from c2st_jax.core.method import Outcome
from c2st_jax.core.primitives import at, matmul
from c2st_jax.core.random import choose, subkeys
from c2st_jax.core.rescaling import Invariance, Rescaling
from c2st_jax.core.runners import xp
from c2st_jax.core.sizes import Count, as_float, indices
from c2st_jax.kit.base import MAX_QUADRATIC_ROWS, MAX_ROWS, report
from c2st_jax.methods.kernel.base import TiledMethod, unit_tiles
from c2st_jax.numerics.distances import MeanKernels, fold_upper_tiles, squared_distances
from c2st_jax.numerics.permutations import EPS, between_samples, resampled_pvalue
from c2st_jax.numerics.scaling import Scaler, aligned, probed_scaler


@pytree
class Energy(TiledMethod):
    """The energy test, `energy`: a distance between distributions with nothing to tune, calibrated by permutation.

    With each mean over all pairs of rows, the statistic is

        2 mean |x - y| - mean |x - x'| - mean |y - y'|.

    It is a length in the data's units or, with `standardize=True`, in standard deviations.

    Attributes:
        standardize: whether to scale each feature to unit variance first. None does so for a frame that
            needed encoding, and in `independence_test`.
        max_rows: the most pooled rows to accept, as the time is quadratic. None lifts the limit.
        permutations: how many times the labels are redrawn for a resampled p-value.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> round(cj.two_sample_test(np.zeros(20), np.ones(20), cj.methods.Energy(), rng=0).statistic, 4)
        2.0

    References:
        Székely and Rizzo, 2004.
    """

    title = "the energy test"
    schemes = ALL_SCHEMES

    standardize: bool | None = static(default=None, rule=BOOLEAN | NONE, kw_only=True)
    max_rows: int | None = static(default=MAX_QUADRATIC_ROWS, rule=MAX_ROWS, kw_only=True)

    @property
    def invariance(self) -> Invariance:
        return "affine" if self.standardize else "similarity"

    def for_mixed_units(self) -> Self:
        return dataclasses.replace(self, standardize=True) if self.standardize is None else self

    def restore_statistics(self, statistics: np.ndarray, units: Rescaling) -> np.ndarray:
        return statistics if self.standardize else statistics * units.scale[:, 0]

    def scaler(self, key: Array, rows: Array, count: Count) -> Scaler:
        """Fit a scaler that brings the rows near unit size. It draws in wild values only if it standardises."""
        scaler = probed_scaler(key, rows, count, per_feature=bool(self.standardize))
        return scaler if self.standardize else scaler._replace(limit=None)

    def test(self, key: Array, batch: Batch) -> Outcome:
        order_key, null_key, probe_key, shuffle_key = subkeys(key, 4)
        batch = aligned(batch)
        scaler = self.scaler(probe_key, batch.rows, batch.total)
        # Rounding depends on a row's position in an array, so the position must not tell its sample.
        order = choose(order_key, batch.total // batch.group, batch.capacity // batch.group)
        mixed = at(scaler(batch.rows).reshape(len(order), -1), order).reshape(batch.rows.shape)

        def of_two(chosen: Batch) -> tuple[Array, Array]:
            labels = self._relabellings(null_key, chosen, order)
            return _energy_distances(batch.with_rows(mixed), labels, chosen.strata(), order)

        distances, tolerance = between_samples(batch, of_two)
        statistic = xp.maximum(distances[0], 0) / (1 if self.standardize else scaler.gain[0])
        model = MeanKernels.of(batch.shuffled(shuffle_key), scaler, xp.float32(1))
        return report(statistic, resampled_pvalue(distances, tolerance, self.permutations), {"model": model})

    def score(self, model: MeanKernels, rows: Array, count: Count | None = None) -> Array:
        """Return the mean distance from each row to x, less that to y."""
        return model.score(lambda a, b: -xp.sqrt(squared_distances(a, b)), rows, count)


def _root(squares: Array) -> Array:
    return xp.sqrt(squares + 1e-30)  # The offset keeps the gradient finite at zero.


def _kernel(a: Array, b: Array) -> Array:
    """Return |a| + |b| - |a - b|, whose squared MMD is the energy distance (Sejdinovic et al., 2013)."""
    # Unlike the distance itself, it stays small between a wild row and the rest.
    return _root((a**2).sum(1))[:, None] + _root((b**2).sum(1))[None] - _root(squared_distances(a, b))


def _energy_distances(batch: Batch, labels: Array, strata: Strata, order: Array) -> tuple[Array, Array]:
    """Return the distance under each of the relabellings of the units in `order`, and how far rounding can move it."""
    _, size, draws = labels.shape
    count = batch.total // batch.group
    tile, units = unit_tiles(_kernel, batch, size), in_blocks(order, size)
    information = strata.information
    mean_emphasis = 1 + strata.emphasised / information**2 if batch.design.large_strata else 1

    def is_real(i: Array) -> Array:
        return i * size + indices(size) < count

    def weights(i: Array) -> Array:
        return strata.at(units[i], is_real(i)).contrast(labels[i]) / information

    def add_tile(i: Array, j: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        distances, squares = sums
        k = tile(i, j)
        if batch.design.large_strata:
            k = k * (strata.at(units[i], is_real(i)).emphasis(strata.at(units[j], is_real(j))) / mean_emphasis)
        # A tile above the diagonal stands for its mirror image too.
        k = xp.where(is_real(i)[:, None] & is_real(j)[None], k * xp.where(i == j, xp.float32(1), 2), 0)
        return distances + (weights(i) * matmul(k, weights(j))).sum(0), squares + (k**2).sum()

    start = xp.zeros(draws, xp.float32), xp.float32(0)
    distances, squares = fold_upper_tiles(add_tile, start, count, size, batch.capacity // batch.group)
    return distances, 16 * EPS * xp.sqrt(squares / as_float(count)) / information
