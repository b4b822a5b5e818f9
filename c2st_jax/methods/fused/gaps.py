"""The difference between the samples' mean features under each relabelling, and its scale."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from c2st_jax.core import Batch, Count
from c2st_jax.core.labels import WithinStrata
from c2st_jax.core.loops import at, at_width, matmul, widths_up_to
from c2st_jax.core.platform import on_cpu
from c2st_jax.core.shuffles import choose
from c2st_jax.core.sizes import as_float
from c2st_jax.core.words import subkeys
from c2st_jax.methods.fused import deviates
from c2st_jax.methods.fused.basis import Basis, coordinates
from c2st_jax.methods.fused.deviates import Moments, gap_scale
from c2st_jax.methods.fused.features import Features, featurise
from c2st_jax.methods.fused.neighbours import NEIGHBOUR_WIDTHS, TILE_ROWS, neighbour_forms, spatial_order
from c2st_jax.methods.fused.uneven import BINS, MOST_COLUMNS, sums_by_stratum
from c2st_jax.numerics.permutations import Relabelled, fold_relabellings

BLOCK_ROWS, _CPU_BLOCK_ROWS = 1024, 512
# Features are of order one. One that varies less than this within strata shows only rounding.
_LEAST_VARIANCE = 1e-9


class Standardised(NamedTuple):
    """Roughly standard normal under the null: each feature's gap, and each kernel's whitened ones, leading first.

    `neighbours` are passed on as they are.
    """

    z: Array
    spectra: Array
    neighbours: Array


class Gaps(NamedTuple):
    """`gaps` is (features, relabellings): y's mean less x's, scaled to have the variance of one unit under the null."""

    gaps: Array
    pooled: Moments
    within: Array  # each feature's variance over the rows of x, averaged with that over y
    units: tuple[Array, Array]  # of x and of y
    whiteners: Array
    clarities: Array  # of each whitened axis: 1, falling to 0 where its variance is only rounding
    neighbours: Array  # quadratic forms, with no rows when the data come in groups
    stratified: bool  # then the gaps are within strata, and vary less than the units do
    by_stratum: Array | None  # `sums_by_stratum` at unit variance, if there are strata

    def standardised(self, rows: Features[np.ndarray]) -> Standardised:
        squares, others = rows.squares.min(), rows.scores.min()
        forms = (
            (deviates.of_marks, slice(squares)),
            (deviates.of_squares, slice(squares, others)),
            (deviates.of_any, slice(others, None)),
        )
        gaps, spectra = self.gaps, matmul(self.whiteners, _of_kernels(self.gaps, self.whiteners.shape[:2]))
        if self.stratified:
            gaps = _at_unit_variance(gaps) * jnp.sqrt(self.pooled.variance)
            spectra = _at_unit_variance(spectra) * self.clarities[..., None]
        z = lax.optimization_barrier([form(gaps[part], self.pooled.of(part), *self.units) for form, part in forms])
        return Standardised(lax.optimization_barrier(jnp.concatenate(z)), spectra, self.neighbours)


def _at_unit_variance(gaps: Array) -> Array:
    """Each relabelling is scaled by all the others. That treats them alike, so the test stays exact."""
    squares = lax.stop_gradient(gaps) ** 2
    total = squares.sum(-1, keepdims=True)
    others = jnp.maximum(total - squares, 1e-6 * total) / (gaps.shape[-1] - 1)
    return gaps * lax.rsqrt(others + _LEAST_VARIANCE)


def _of_kernels(values: Array, shape: tuple[int, ...]) -> Array:
    """The last rows, as (bandwidths, landmarks, ...)."""
    return values[-math.prod(shape) :].reshape(*shape, -1)


class _Sums(NamedTuple):
    """Over the units: the features of those that count as x, their first three powers, and the kernels' products.

    `squares` is (features, 2): of the rows themselves, in x and in y.
    """

    in_x: Array
    powers: Array
    products: Array
    forms: Array
    squares: Array
    by_stratum: Array | None


def measure_gaps(key: Array, basis: Basis, layout: Features[np.ndarray], batch: Batch, permutations: int) -> Gaps:
    group, (order_key, null_key) = batch.group, subkeys(key, 2)
    groups, count = batch.rows.reshape(-1, group, batch.d), batch.total // group
    units, strata, stratified = batch.units(), batch.strata(), batch.rule.stratified
    n, total, kernel_shape = as_float(units.rule.x_count(units.counts)), as_float(count), basis.kernel_means.shape
    # In random order, neither rounding nor a tie can tell a row's sample.
    order = choose(order_key, count, len(groups))
    if group == 1:
        order = at(order, spatial_order(basis, at(batch.rows, order), count))

    def add(block: Relabelled, sums: _Sums) -> _Sums:
        labels, real = as_float(block.is_x), as_float(block.real)
        rows = at(groups, block.units).reshape(-1, batch.d)
        of_rows = featurise(basis, rows).reshape(-1, len(real), group)
        features, sides = of_rows.mean(-1) * real[None], jnp.stack([labels[:, 0], 1 - labels[:, 0]], axis=1)
        kernels, forms = _of_kernels(features, kernel_shape), sums.forms
        own, by_stratum = strata.at(block.units, block.real), sums.by_stratum
        contrast = own.contrast(block.is_x)
        if by_stratum is not None:
            by_stratum += sums_by_stratum(features, layout, own.numbers, contrast)
        if group == 1:
            forms += neighbour_forms(coordinates(basis, rows), contrast, real)
        return _Sums(
            sums.in_x + matmul(features, contrast if stratified else labels),
            sums.powers + jnp.stack([(features**power).sum(1) for power in (1, 2, 3)]),
            sums.products + matmul(kernels, kernels.swapaxes(1, 2)),
            forms,
            sums.squares + matmul((of_rows**2).mean(-1) * real[None], sides),
            by_stratum,
        )

    rows = min(max(batch.capacity // 2 // TILE_ROWS, 1) * TILE_ROWS, _CPU_BLOCK_ROWS if on_cpu() else BLOCK_ROWS)
    size, features, draws = max(min(rows, batch.capacity) // group, 1), layout.kernels.max() + 1, permutations + 1
    shapes = (
        (features, draws),
        (3, features),
        (*kernel_shape, kernel_shape[1]),
        (len(NEIGHBOUR_WIDTHS) * (group == 1), draws),
        (features, 2),
    )
    binned = jnp.zeros((2, min(batch.d, MOST_COLUMNS), BINS, draws), jnp.float32)
    blank = [jnp.zeros(shape, jnp.float32) for shape in shapes]
    start = _Sums._make([*blank, binned if isinstance(batch.rule, WithinStrata) else None])
    in_x, powers, products, forms, own_squares, by_stratum = fold_relabellings(
        null_key, batch, add, start, permutations, size, order
    )
    means, squares, cubes = powers[..., None] / total
    variances = jnp.maximum(squares - means**2, 0) + 1e-5
    pooled = Moments(means, variances, (cubes - 3 * means * variances - means**3) * variances**-1.5)
    kernel_means = _of_kernels(means, kernel_shape)
    axes = _whiteners(products / total - kernel_means * kernel_means.swapaxes(1, 2), basis.landmark_count)
    sizes = jnp.stack([n, total - n])
    # Strata whose shares differ are worth fewer units, and their sums are of the contrast.
    x_units, y_units = sizes * (strata.information * total / sizes.prod() if stratified else 1)
    gaps = gap_scale(x_units, y_units) * (-in_x if stratified else n * means - in_x)
    in_observed_x = in_x[:, 0] + n * means[:, 0] * stratified
    own_sums = jnp.stack([in_observed_x, powers[0] - in_observed_x], axis=1)
    within = jnp.maximum(own_squares / sizes[None] - (own_sums / sizes[None]) ** 2, 0).mean(1) + 1e-5
    if by_stratum is not None:
        by_stratum = _at_unit_variance(by_stratum * lax.rsqrt(strata.information + 1))
    return Gaps(gaps, pooled, within, (x_units, y_units), *axes, forms / strata.information, stratified, by_stratum)


def _whiteners(covariances: Array, count: Count) -> tuple[Array, Array]:
    """For each covariance of `count` landmarks, its whitened principal axes (rows, leading first) and clarities."""
    size = covariances.shape[1]

    def of_width(width: int) -> tuple[Array, Array]:
        matrices = covariances[:, :width, :width]
        if on_cpu():  # one matrix at a time: see numerics.linear
            eigenvalues, vectors = lax.map(lambda matrix: tuple(jnp.linalg.eigh(matrix)), matrices)
        else:
            eigenvalues, vectors = jnp.linalg.eigh(matrices)
        floor = 1e-6 * eigenvalues[:, -1:] + 1e-8
        axes = (vectors * lax.rsqrt(jnp.maximum(eigenvalues, 0) + floor)[:, None]).swapaxes(1, 2)[:, ::-1]
        clarities = (jnp.maximum(eigenvalues - floor, 0) / (jnp.abs(eigenvalues) + floor))[:, ::-1]
        rest = 0, size - width
        return jnp.pad(axes, [(0, 0), rest, rest]), jnp.pad(clarities, [(0, 0), rest])

    return at_width(count, widths_up_to(size, 64, 128), of_width)
