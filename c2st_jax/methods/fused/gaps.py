"""The gaps between the samples' mean features, under every relabelling, from one pass over the rows.

`measure_gaps` makes that pass. On the way it sums whether near neighbours share a sample, and the gaps in each stratum.
`Gaps.deviates` then turns the gaps into normal deviates that stay right far out, where the z-score of a rare or skewed
feature does not. A deviate that is too large under the null drowns the other features, and one too small hides its own.
The floors and clips are heuristics, which change the power and never the level.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from jax import Array

from c2st_jax.core.batch import Batch
from c2st_jax.core.designs import Strata
from c2st_jax.core.loops import at_width, in_blocks, pad_rows
from c2st_jax.core.padded import Size, masked, room_of, value_of
from c2st_jax.core.platform import on_cpu
from c2st_jax.core.primitives import at, map_together, matmul
from c2st_jax.core.random import choose, subkeys
from c2st_jax.core.runners import lax, nn, on_numpy, special, xp
from c2st_jax.core.sizes import Count, as_float, ceil_div, indices, round_up
from c2st_jax.methods.fused.features import MOST_DETAILED, Basis, Features, coordinates, featurise
from c2st_jax.numerics.distances import squared_distances
from c2st_jax.numerics.linear import eigh
from c2st_jax.numerics.permutations import Relabelled, fold_relabellings
from c2st_jax.numerics.tails import evidence_of_deviate, evidence_of_squares

# A block has at most this many rows.
BLOCK_ROWS = 1024
_CPU_BLOCK_ROWS = 512
# Neighbours are compared within tiles of an order that keeps near rows together, so the cost is linear in the rows.
# That order takes this many bits from each of a few principal axes.
_TILE_ROWS = 128
_BITS = 10
_MOST_AXES = 3
# The kernel's squared width is in typical squared distances to the nearest row. The landmarks cover the wider scales.
_NEIGHBOUR_WIDTH = 0.5
# More strata than this share their sums, and so do more columns. That bounds the work.
BINS = 16
MOST_COLUMNS = 32
# Changes that differ from stratum to stratum get this share of the test's level.
_UNEVEN_SHARE = 0.1
# Features are of order one. One that varies less than this within strata shows only rounding.
_LEAST_VARIANCE = 1e-9


class Moments(NamedTuple):
    """These are the moments of each feature over the pooled units, as (features, 1) arrays."""

    mean: Array
    variance: Array
    skewness: Array


class Deviates(NamedTuple):
    """The first two fields are roughly standard normal under the null. The relabellings are on the last axis."""

    z: Array  # each feature's gap
    spectra: Array  # each kernel's whitened gaps, leading first
    neighbours: Array  # as in `Gaps`
    draws: Size  # the real relabellings


class Gaps(NamedTuple):
    """`gaps` is (features, relabellings): y's mean less x's, scaled to have the variance of one unit under the null."""

    gaps: Array
    pooled: Moments
    within: Array  # each feature's variance over the rows of x, averaged with that over y
    units: tuple[Array, Array]  # of x and of y
    freedom: Array  # the units, less one for each stratum
    whiteners: Array
    clarities: Array  # of each whitened axis: 1, falling to 0 where its variance is only rounding
    neighbours: Array  # one row of a quadratic form, or none for groups and for many columns
    stratified: bool  # whether the gaps are within strata, and so vary less than the units do
    by_stratum: Array | None  # `_sums_by_stratum` at unit variance, if there are strata
    draws: Size  # the real relabellings

    def deviates(self, layout: Features[np.ndarray]) -> Deviates:
        gaps, spectra = self.gaps, matmul(self.whiteners, _of_kernels(self.gaps, self.whiteners.shape[:2]))
        if self.stratified:
            gaps = _at_unit_variance(gaps, self.draws) * xp.sqrt(self.pooled.variance)
            spectra = _at_unit_variance(spectra, self.draws) * self.clarities[..., None]
        # The feature matrix holds the marks, then the squares, and then all the others.
        squares, others = layout.squares.min(), layout.scores.min()
        parts = np.s_[:squares], np.s_[squares:others], np.s_[others:]
        of_marks, of_squares, of_others = ((gaps[i], Moments(*(a[i] for a in self.pooled)), *self.units) for i in parts)
        z = [_mark_deviates(*of_marks), _square_deviates(*of_squares), _deviates(*of_others, self.freedom)]
        joined = xp.concatenate(lax.optimization_barrier(z))
        return Deviates(lax.optimization_barrier(joined), spectra, self.neighbours, self.draws)


class _Sums(NamedTuple):
    in_x: Array  # (features, relabellings): over the units that count as x, or of the contrast within strata
    powers: Array  # (3, features): the first three
    products: Array  # (bandwidths, landmarks, landmarks): of the kernels
    neighbours: Array  # (1 or 0, relabellings)
    squares: Array  # (features, 2): of the rows themselves, in x and in y
    by_stratum: Array | None


def measure_gaps(key: Array, basis: Basis, layout: Features[np.ndarray], batch: Batch, permutations: Size) -> Gaps:
    units, strata, stratified = batch.units(), batch.strata(), batch.design.stratified
    n, total = as_float(units.design.x_count(units.counts)), as_float(batch.total // batch.group)
    sums = _add_up(key, basis, layout, batch, strata, permutations)
    means, squares, cubes = sums.powers[..., None] / total
    variances = xp.maximum(squares - means**2, 0) + 1e-5
    pooled = Moments(means, variances, (cubes - 3 * means * variances - means**3) * variances**-1.5)
    kernel_means = _of_kernels(means, basis.kernel_means.shape)
    axes = _whiteners(sums.products / total - kernel_means * kernel_means.swapaxes(1, 2), basis.landmark_count)
    sizes = xp.stack([n, total - n])
    # Strata whose shares differ are worth fewer units, and their sums are of the contrast.
    x_units, y_units = sizes * (strata.information * total / sizes.prod() if stratified else 1)
    gaps = gap_scale(x_units, y_units) * (-sums.in_x if stratified else n * means - sums.in_x)
    in_x = sums.in_x[:, 0] + n * means[:, 0] * stratified
    sample_means = xp.stack([in_x, sums.powers[0] - in_x], axis=1) / sizes[None]
    within = xp.maximum(sums.squares / sizes[None] - sample_means**2, 0).mean(1) + 1e-5
    neighbours, by_stratum = sums.neighbours / strata.information, sums.by_stratum
    if by_stratum is not None:
        by_stratum = _at_unit_variance(by_stratum * lax.rsqrt(strata.information + 1), permutations + 1)
    counts = (x_units, y_units), xp.maximum(total - strata.number, 1)
    return Gaps(gaps, pooled, within, *counts, *axes, neighbours, stratified, by_stratum, permutations + 1)


def _add_up(
    key: Array, basis: Basis, layout: Features[np.ndarray], batch: Batch, strata: Strata, permutations: Size
) -> _Sums:
    order_key, null_key = subkeys(key, 2)
    group, kernel_shape = batch.group, basis.kernel_means.shape
    groups, count = batch.rows.reshape(-1, group, batch.d), batch.total // group
    # In random order, neither rounding nor a tie can tell a row's sample.
    order = choose(order_key, count, len(groups))
    has_neighbours = group == 1 and batch.d <= MOST_DETAILED
    if has_neighbours:
        order = at(order, _spatial_order(basis, at(batch.rows, order), count))

    def of_units(of_rows: Array, real: Array) -> Array:
        return (of_rows if group == 1 else of_rows.reshape(-1, len(real), group).mean(-1)) * real[None]

    def add(block: Relabelled, sums: _Sums) -> _Sums:
        labels, real = as_float(block.is_x), as_float(block.real)
        rows = at(groups, block.units).reshape(-1, batch.d)
        of_rows = featurise(basis, rows)
        features = of_units(of_rows, real)
        squared = features**2
        sides = xp.stack([labels[:, 0], 1 - labels[:, 0]], axis=1)
        kernels, block_strata = _of_kernels(features, kernel_shape), strata.at(block.units, block.real)
        contrast = block_strata.contrast(block.is_x)
        neighbours, by_stratum = sums.neighbours, sums.by_stratum
        if by_stratum is not None:
            by_stratum = by_stratum + _sums_by_stratum(features, layout, block_strata.numbers, contrast)
        if has_neighbours:
            neighbours = neighbours + _neighbour_form(coordinates(basis, rows), contrast, real)[None]
        return _Sums(
            in_x=sums.in_x + matmul(features, contrast if batch.design.stratified else labels),
            powers=sums.powers + xp.stack([power.sum(1) for power in (features, squared, squared * features)]),
            products=sums.products + matmul(kernels, kernels.swapaxes(1, 2)),
            neighbours=neighbours,
            squares=sums.squares + matmul(squared if group == 1 else of_units(of_rows**2, real), sides),
            by_stratum=by_stratum,
        )

    zeros = functools.partial(xp.zeros, dtype=xp.float32)
    features, draws = layout.kernels.max() + 1, room_of(permutations) + 1
    start = _Sums(
        in_x=zeros((features, draws)),
        powers=zeros((3, features)),
        products=zeros((*kernel_shape, kernel_shape[1])),
        neighbours=zeros((int(has_neighbours), draws)),
        squares=zeros((features, 2)),
        by_stratum=zeros((2, min(batch.d, MOST_COLUMNS), BINS, draws)) if batch.design.large_strata else None,
    )
    size = max(min(_rows_a_block(batch.capacity), batch.capacity) // group, 1)
    return fold_relabellings(null_key, batch, add, start, permutations, size, order)


def _rows_a_block(capacity: int) -> int:
    """Choose a number of whole tiles. A program's batch may be mostly padding, and NumPy's is full."""
    if on_numpy():
        return round_up(ceil_div(capacity, ceil_div(capacity, _CPU_BLOCK_ROWS)), _TILE_ROWS)
    return min(max(capacity // 2 // _TILE_ROWS, 1) * _TILE_ROWS, _CPU_BLOCK_ROWS if on_cpu() else BLOCK_ROWS)


def _of_kernels(values: Array, shape: tuple[int, ...]) -> Array:
    """Return the kernels' rows, which are the last of the feature matrix, as (bandwidths, landmarks, ...)."""
    return values[-math.prod(shape) :].reshape(*shape, -1)


def _whiteners(covariances: Array, count: Count) -> tuple[Array, Array]:
    """Return each covariance's whitened principal axes, as rows with the leading first, and their clarities."""
    size = covariances.shape[1]

    def of_width(width: int) -> tuple[Array, Array]:
        matrices = covariances[:, :width, :width]
        # A CPU takes one matrix at a time, for the reason that numerics.linear gives.
        eigenvalues, vectors = lax.map(eigh, matrices) if on_cpu() else eigh(matrices)
        floor = 1e-6 * eigenvalues[:, -1:] + 1e-8
        axes = (vectors * lax.rsqrt(xp.maximum(eigenvalues, 0) + floor)[:, None]).swapaxes(1, 2)[:, ::-1]
        clarities = (xp.maximum(eigenvalues - floor, 0) / (xp.abs(eigenvalues) + floor))[:, ::-1]
        rest = 0, size - width
        return xp.pad(axes, [(0, 0), rest, rest]), xp.pad(clarities, [(0, 0), rest])

    # The work is cubic in the width, so an accelerator too gains from the narrower ones.
    return at_width(count, [*(width for width in (64, 128) if width < size), size], of_width)


def _spatial_order(basis: Basis, rows: Array, count: Count) -> Array:
    """Return Morton's (1966) order along the leading axes. Rows in one cell keep their order, so shuffle them first."""
    axes = basis.axes[:, :_MOST_AXES]
    # Rounding decides an eigenvector's sign, and must not decide the order.
    signs = xp.sign(matmul(np.cos(np.arange(len(axes), dtype=np.float32))[None], axes))
    along = matmul(coordinates(basis, rows), axes * signs)
    # sigmoid(1.7 z) is close to the normal distribution function, so the cells are about equally full.
    cells = xp.minimum(nn.sigmoid(1.7 * along) * 2**_BITS, 2**_BITS - 1).astype(xp.int32)
    bits, axes_used = np.arange(_BITS, dtype=np.int32), along.shape[1]
    places = bits[None] * axes_used + np.arange(axes_used, dtype=np.int32)[::-1, None]
    codes = (((cells[..., None] >> bits[None, None]) & 1) << places[None]).sum((1, 2), dtype=xp.int32)
    return xp.argsort(xp.where(indices(len(rows)) < count, codes, 2**30), stable=True)


def _neighbour_form(points: Array, contrast: Array, real: Array) -> Array:
    """Return c'Kc within tiles of consecutive points, for each relabelling. The contrast c is 0 in the padding."""

    def of_tile(points: Array, contrast: Array, real: Array) -> Array:
        squared = squared_distances(points, points)
        nearest = xp.where((squared > 0) & (real[None] > 0), squared, 1e6).min(1)
        typical = xp.exp((xp.log(nearest) * real).sum() / xp.maximum(real.sum(), 1))
        return (matmul(xp.exp(-squared / (_NEIGHBOUR_WIDTH * typical)), contrast) * contrast).sum(0)

    return map_together(of_tile, *(in_blocks(values, _TILE_ROWS) for values in (points, contrast, real))).sum(0)


def _sums_by_stratum(features: Array, layout: Features[np.ndarray], strata: Array, contrast: Array) -> Array:
    """Return a block's (2, columns, bins, relabellings) sums of the contrast times each score and squared value."""
    d = len(layout.scores)
    columns, values = min(d, MOST_COLUMNS), features[np.c_[layout.scores, layout.squares]]
    values = pad_rows(values, round_up(d, columns)).reshape(-1, columns, 2, len(strata)).sum(0)
    in_bin = indices(BINS)[:, None] == strata[None] % BINS
    binned = xp.where(in_bin, values.swapaxes(0, 1)[:, :, None], 0)
    return matmul(binned.reshape(-1, len(strata)), contrast).reshape(2, columns, BINS, -1)


def uneven_evidence(z: Array, draws: Size) -> Array:
    """Return each column's weighted evidence, from `Gaps.by_stratum`, that many strata moved a little or one a lot."""
    of_many = evidence_of_squares((z**2).sum(2), BINS, draws)
    of_one = special.logsumexp(evidence_of_deviate(z), axis=2) - math.log(BINS)
    return special.logsumexp(xp.logaddexp(of_many, of_one), axis=0) + math.log(_UNEVEN_SHARE / (4 * z.shape[1]))


def _at_unit_variance(gaps: Array, draws: Size) -> Array:
    """Scale each relabelling by all the others. That treats them alike, so the test stays exact."""
    squares = lax.stop_gradient(gaps) ** 2
    total = masked(squares, draws, -1).sum(-1, keepdims=True)
    others = xp.maximum(total - squares, 1e-6 * total) / as_float(value_of(draws) - 1)
    return gaps * lax.rsqrt(others + _LEAST_VARIANCE)


def gap_scale(n: Array, m: Array) -> Array:
    """Return the factor that gives a sample's sum of centred features the null variance of one unit."""
    return xp.sqrt((n + m - 1) / (n * m))


def _deviates(gaps: Array, moments: Moments, n: Array, m: Array, freedom: Array) -> Array:
    """Correct the z-score for skew and for few rows.

    The form of Bernstein's bound shortens the long tail that unequal sizes give to a skewed feature. And a z-score of
    the pooled variance cannot pass the root of the degrees of freedom, however far apart the samples are. So its square
    is drawn out to about -freedom log(1 - r^2), the likelihood ratio of the t test.
    """
    z = gaps * lax.rsqrt(moments.variance)
    within = xp.maximum(1 - z**2 / freedom / 2, 0.5)
    return z * lax.rsqrt(within + xp.maximum(_skewness_of_gap(moments, n, m) * z, 0) / 3)


def _mark_deviates(gaps: Array, moments: Moments, n: Array, m: Array) -> Array:
    """Use the likelihood ratio of the 2 x 2 table, for features that are 0 or 1."""
    excess, share = gaps / gap_scale(n, m), xp.clip(moments.mean, 1e-7, 1 - 1e-7)
    cells = (m * share, excess), (n * share, -excess), (m * (1 - share), -excess), (n * (1 - share), excess)
    deviance = sum((expected + more) * xp.log1p(xp.maximum(more / expected, -0.9999)) for expected, more in cells)
    # Means of groups vary less than single rows do.
    return _signed_root(gaps * lax.rsqrt(moments.variance), 2 * deviance * share * (1 - share) / moments.variance)


def _square_deviates(gaps: Array, moments: Moments, n: Array, m: Array) -> Array:
    """Use Bartlett's (1937) likelihood ratio, for a gamma law with the feature's skewness. A fall in spread gains."""
    spread = xp.sqrt(moments.variance)
    gamma_mean = xp.maximum(2 * spread / xp.maximum(moments.skewness, 0.5), 1.05 * moments.mean)
    excess = gaps / (gap_scale(n, m) * gamma_mean)
    deviance = -sum(size * xp.log1p(xp.maximum(more / size, -0.96)) for size, more in ((m, excess), (n, -excess)))
    bias = xp.clip(_skewness_of_gap(moments, n, m), -1.5, 1.5) / 6  # A signed root has a mean of about -skewness / 6.
    return _signed_root(gaps / spread, 2 * deviance * (gamma_mean / spread) ** 2) + bias


def _skewness_of_gap(moments: Moments, n: Array, m: Array) -> Array:
    return moments.skewness * (n - m) * lax.rsqrt(n * m * (n + m))


def _signed_root(z: Array, deviance: Array) -> Array:
    """Return the root of the deviance with the sign of z. Near zero it is z itself, whose gradient is finite."""
    return z * xp.sqrt((xp.maximum(deviance, 0) + 0.01) / (z**2 + 0.01))
