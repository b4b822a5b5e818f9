"""The features whose means the fused test compares.

`fit_basis` learns what the features need from the pooled rows: ranks and scales, spikes and gaps among each column's
values, principal axes, which columns to multiply, and landmarks for the kernels. `featurise` then maps any rows to one
matrix, and `feature_rows` says where each feature lies in it. Nothing here looks at which sample a row came from, so
the thresholds and counts, all of which are heuristics, change the power and never the level.
"""

import functools
import itertools
import math
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from jax import Array

from c2st_jax.core.batch import Batch
from c2st_jax.core.primitives import at, matmul, shapes_of
from c2st_jax.core.runners import lax, xp
from c2st_jax.core.sizes import Count, as_float, indices, least, mean_of, quotient, remainder, zero_padding
from c2st_jax.numerics import ranks
from c2st_jax.numerics.distances import distance_quantiles, squared_distances
from c2st_jax.numerics.linear import principal_axes, whitener
from c2st_jax.numerics.ranks import FEWEST_TIED
from c2st_jax.numerics.scaling import PROBE_ROWS, Scaler, fit_resistant_scaler, fit_scaler

Block = TypeVar("Block", Array, np.ndarray)

# A spike is a value far commoner than its neighbours. Each column has two, which are sought among its quantiles.
_SPIKES = 2
_SPIKE_CANDIDATES = 128
# A gap is sought among this many of the lowest values of a column, and of the highest.
_OUTER_ROWS = 32
# Beyond this many standard deviations a value is far, and counts by its logarithm.
_FAR = 3.0
# Past the first count, each column is joined only to the partner that it depends on most. Past the second, none are.
_MOST_FULLY_PAIRED = 64
_MOST_PAIRED = 2048
_MOST_FULLY_TRIPLED = 12
_MOST_TRIPLED = 64
_SCREENED_ROWS = 512  # This many rows choose the triples.
# With more columns than this, only the leading axes are whitened.
_MOST_WHITENED = 512
LEADING_AXES = 64
# Each kernel's bandwidth is a fixed part of the distance within which this share of the pairs of rows lie.
PAIR_SHARES = np.array([0.006, 0.1, 0.4], np.float32)
_BANDWIDTH_FACTOR = 0.7


class Basis(NamedTuple):
    """A basis holds what the features and the weights need to know of the pooled rows."""

    sorted_keys: Array  # (d, reference rows)
    reference_count: Count
    scaler: Scaler
    rescaler: Scaler
    moments: Array  # (2, d): the third and fourth, in coordinates
    spikes: Array  # (spikes, d): sort keys
    has_ties: Array  # (d,)
    gap_middles: Array  # (2, d): of the widest gap among the lowest values, and among the highest
    gap_sizes: Array  # (2, d)
    two_valued: Array  # (d,)
    category: Array  # (d,): a number that the indicators of one category share
    axes: Array  # (d, axes): principal axes, scaled to unit variance
    pairs: Array  # (2, pairs of columns)
    triples: Array  # (3, triples of columns)
    landmarks: Array  # (landmarks, d): in coordinates, padded with copies of the first
    landmark_count: Count
    bandwidths: Array
    kernel_means: Array  # (bandwidths, landmarks)
    remoteness_scaler: Scaler
    usual_radii: Array  # partly whitened, scaled, and padded with infinities


class Features(NamedTuple, Generic[Block]):
    """These are the blocks of the feature matrix, in order. They hold either values or row numbers in the matrix."""

    marks: Block  # (marks, d, ...): tied, at each spike, past the low and the high gap, and far out
    squares: Block  # (2, d, ...): of each column's normal score, and of its value
    axis_spreads: Block  # (leading axes, ...): the squared position along each principal axis
    scores: Block  # (5, d, ...): the `_profile` of the normal score
    values: Block  # (1 or 2, d, ...): each column, and what the others do not predict of it
    ties: Block  # (d, ...): the log of how many pooled rows share the value
    waves: Block  # (d, waves, ...): cosines of the rank
    products: Block  # (pairs, ...): products of normal scores
    interactions: Block  # (pairs, order, order, ...): products of waves
    triples: Block  # (triples, ...): products of first waves
    axes: Block  # (axes, ...): the position along each principal axis
    remoteness: Block  # (4, lengths, ...): each length, its two tails and its square
    radius_rank: Block  # (1, ...): a cosine of the partly whitened radius's rank
    kernels: Block  # (bandwidths, landmarks, ...)


def fit_basis(batch: Batch, reference: Array, count: Count, landmarks: int) -> Basis:
    """`reference` holds `count` of the batch's rows in random order. The first become the landmarks."""
    keys = ranks.sorted_columns(reference, count)
    scaler = _central_scaler(reference, count, keys)
    outer = _outer_values(batch, keys, count)
    gap_middles, gap_sizes = _widest_gaps(_softened(scaler(outer.reshape(-1, batch.d))).reshape(outer.shape))
    two_valued, category = category_numbers(reference, count, *outer[:, 0])
    central = _softened(scaler(reference))
    rescaler = fit_scaler(central, count)
    points = zero_padding(rescaler(central), count)
    axes = _whitening_axes(points, count)

    # A probe of twice as many rows as the landmarks gives the usual values of the kernels and the remoteness.
    centres, probe = points[:landmarks], points[: 2 * landmarks]
    landmark_count, probed = least(count, len(centres)), least(count, len(probe))
    centres = xp.where((indices(len(centres)) < landmark_count)[:, None], centres, centres[:1])
    bandwidths = _BANDWIDTH_FACTOR * distance_quantiles(centres, landmark_count, PAIR_SHARES)
    squared = squared_distances(centres, probe)
    is_probed = indices(len(probe)) < probed
    lengths = _remoteness(axes, _softened(matmul(probe, axes).T), squared, count)
    usual = mean_of(lengths, probed)
    spread = xp.sqrt(mean_of((lengths - usual[None]) ** 2, probed))
    # The floor keeps a length that is constant but for rounding from being magnified.
    remoteness_scaler = Scaler(usual, 1 / (spread + 0.01 * usual + 1e-3))

    spikes, has_ties = _find_spikes(keys, count)
    return Basis(
        sorted_keys=keys,
        reference_count=count,
        scaler=scaler,
        rescaler=rescaler,
        moments=xp.stack([points**2 * points, (points**2) ** 2]).sum(1) / as_float(count),
        spikes=spikes,
        has_ties=has_ties,
        gap_middles=gap_middles,
        gap_sizes=gap_sizes,
        two_valued=two_valued,
        category=category,
        axes=axes,
        pairs=_choose_pairs(points, category),
        triples=_choose_triples(points, count, category),
        landmarks=centres,
        landmark_count=landmark_count,
        bandwidths=bandwidths,
        kernel_means=xp.where(is_probed[None, None], _kernels(squared, bandwidths), 0).sum(2) / as_float(probed),
        remoteness_scaler=remoteness_scaler,
        usual_radii=xp.where(is_probed, remoteness_scaler(lengths)[:, 0], xp.inf),
    )


def _central_scaler(reference: Array, count: Count, keys: Array) -> Scaler:
    """Scale by the central 98% of each column, so that a few far rows do not squeeze the rest."""
    low, high = (ranks.from_sort_keys(keys[:, i])[None] for i in (count // 100, count - 1 - count // 100))
    central = xp.where(high > low, xp.clip(reference, low, high), reference)
    probe = at(central, remainder(indices(PROBE_ROWS), xp.int32(count)))
    return fit_resistant_scaler(central, count, probe, per_feature=True)


def _outer_values(batch: Batch, keys: Array, count: Count) -> Array:
    """Return each column's lowest and highest values from the outside in, as (2, 1 + _OUTER_ROWS, d)."""
    rows = xp.where((indices(batch.capacity) < batch.total)[:, None], batch.rows, batch.rows[:1])
    inward = xp.minimum(indices(_OUTER_ROWS), quotient(count, 4))
    outer = ranks.from_sort_keys(at(keys.T, xp.stack([inward, count - 1 - inward])))
    # The first is the extreme of the whole batch, whose few stray rows may all be missing from the reference.
    return xp.concatenate([xp.stack([rows.min(0), rows.max(0)])[:, None], outer], axis=1)


def _widest_gaps(outer: Array) -> tuple[Array, Array]:
    """Return the middle and the size of the largest gap among the `_outer_values` on each side."""
    # A gap's size is its width times the rows beyond it. In an exponential tail these have one law (Renyi, 1953).
    beyond = np.maximum(np.arange(_OUTER_ROWS, dtype=np.float32), 1)[None, :, None]
    sizes = xp.abs(outer[:, 1:] - outer[:, :-1]) * beyond
    widest = indices(_OUTER_ROWS)[None, :, None] == sizes.argmax(1, keepdims=True)
    return xp.where(widest, outer[:, 1:] + outer[:, :-1], 0).sum(1) / 2, sizes.max(1)


def _find_spikes(keys: Array, count: Count) -> tuple[Array, Array]:
    """Return the sorted (d, rows) keys whose ties most exceed their neighbours', and which columns have ties."""
    candidates = keys[:, quotient((2 * indices(_SPIKE_CANDIDATES) + 1) * count, xp.int32(2 * _SPIKE_CANDIDATES))]
    start, end = ranks.places_among(keys, candidates)
    beside = xp.concatenate([xp.maximum(start - 1, 0), xp.minimum(end, count - 1)], axis=1)
    first, last = ranks.places_among(keys, xp.take_along_axis(keys, beside, 1, mode="promise_in_bounds"))
    size_below, size_above = xp.split(last - first, 2, axis=1)
    size = as_float(end - start)
    usual = as_float(xp.maximum(size_below * (start > 0), size_above * (end < count))) + 1
    # This is the z-score of a difference of Poisson counts. Untied values come after all others, and taken ones last.
    surprise = xp.where(size >= FEWEST_TIED, (size - usual) / xp.sqrt(size + usual), -1e3)
    spikes = []
    for _ in range(_SPIKES):
        spikes.append(xp.take_along_axis(candidates, surprise.argmax(1)[:, None], 1, mode="promise_in_bounds"))
        surprise = xp.where(candidates == spikes[-1], -1e4, surprise)
    return xp.stack(spikes)[..., 0], (size >= FEWEST_TIED).any(1)


def category_numbers(reference: Array, count: Count, low: Array, high: Array) -> tuple[Array, Array]:
    """Return which columns have at most two values, and a number that the indicators of one category share."""
    is_set = zero_padding((reference == high[None]) & (high > low)[None], count)
    two_valued = ~zero_padding((reference != low[None]) & ~is_set, count).any(0)
    is_flag = two_valued & (high > low)
    # The indicators of one category are neighbours that are never set together.
    joined = is_flag[1:] & is_flag[:-1] & ~(is_set[:, 1:] & is_set[:, :-1]).any(0)
    return two_valued, xp.cumsum(xp.pad(~joined, (1, 0)), dtype=xp.int32)


def _whitening_axes(points: Array, count: Count) -> Array:
    """Return the principal axes, leading first, over their standard deviations. Those of mere rounding are zero."""
    if points.shape[1] > _MOST_WHITENED:
        # One power iteration, from the first rows, gives a nearly orthonormal span close to the leading axes.
        span = matmul(points.T, matmul(points, points[:LEADING_AXES].T))
        span = span / (xp.linalg.norm(span, axis=0, keepdims=True) + 1e-30)
        span = matmul(span, whitener(matmul(span.T, span) + 1e-4 * xp.eye(span.shape[1], dtype=xp.float32)).T)
        return matmul(span, _whitening_axes(matmul(points, span), count))
    variances, axes = principal_axes(points * lax.rsqrt(as_float(count)))
    return (axes * xp.where(variances > 1e-5 * variances[-1], lax.rsqrt(variances), 0)[None])[:, ::-1]


def _combinations(d: int, size: int) -> np.ndarray:
    return np.array(list(itertools.combinations(range(d), size)), np.int32).reshape(-1, size).T


def _choose_pairs(points: Array, category: Array) -> Array:
    """Return (2, pairs) columns. A correlation that only one sample has still shows, halved, in the pooled rows."""
    d = points.shape[1]
    if not _MOST_FULLY_PAIRED < d <= _MOST_PAIRED:
        return xp.asarray(_combinations(d if d <= _MOST_FULLY_PAIRED else 0, 2))
    products = matmul(points.T, points)
    # Two levels of one category always exclude each other, so they make a useless pair.
    strength = xp.where(category[:, None] == category[None], products, xp.abs(products))
    return xp.stack([indices(d), xp.where(np.eye(d, dtype=bool), -xp.inf, strength).argmax(1).astype(xp.int32)])


def _choose_triples(points: Array, count: Count, category: Array) -> Array:
    """Return (3, triples) columns. Each column is joined to the pair whose product of signs best predicts its own."""
    d = points.shape[1]
    if not _MOST_FULLY_TRIPLED < d <= _MOST_TRIPLED:
        return xp.asarray(_combinations(d if d <= _MOST_FULLY_TRIPLED else 0, 3))
    signs = xp.clip(2 * points[:_SCREENED_ROWS], -1, 1)
    count = least(count, _SCREENED_ROWS)
    signs = zero_padding(signs - mean_of(signs, count)[None], count).T
    signs = signs / xp.sqrt((signs**2).sum(1, keepdims=True) / as_float(count) + 1e-2)
    pairs = _combinations(d, 2)
    a, b, c = category[:, None], category[pairs[0]][None], category[pairs[1]][None]
    strength = xp.abs(matmul(signs, (signs[pairs[0]] * signs[pairs[1]]).T))
    best = xp.where((a == b) | (a == c) | (b == c), -1, strength).argmax(1)
    return xp.concatenate([indices(d)[None], xp.asarray(pairs)[:, best]])


def featurise(basis: Basis, rows: Array) -> Array:
    """Return the (features, rows) matrix. Each feature is of order one, unless the data make it constant."""
    # The barriers stop XLA from fusing the blocks into one loop that branches on every element.
    blocks = lax.optimization_barrier([block.reshape(-1, len(rows)) for block in _blocks(basis, rows)])
    return lax.optimization_barrier(xp.concatenate(blocks))


def feature_rows(basis: Basis) -> Features[np.ndarray]:
    """Return where each feature is in the matrix."""
    shapes = [block.shape[:-1] for block in shapes_of(_blocks, basis, basis.landmarks[:1])]
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    rows = np.split(np.arange(ends[-1], dtype=np.int32), ends[:-1])
    return Features(*(block.reshape(shape) for block, shape in zip(rows, shapes, strict=True)))


def feature_count(d: int, landmarks: int) -> int:
    """Bound the number of features. Besides its waves each column has at most 18, and the remoteness has 13."""
    joint = 0
    if d <= _MOST_PAIRED:
        joint += (math.comb(d, 2) if d <= _MOST_FULLY_PAIRED else d) * (1 + _interaction_order(d) ** 2)
    if d <= _MOST_TRIPLED:
        joint += math.comb(d, 3) if d <= _MOST_FULLY_TRIPLED else d
    return d * (18 + _wave_count(d)) + joint + len(PAIR_SHARES) * landmarks + 13


def _wave_count(d: int) -> int:
    if d <= 4:
        return 16
    return 8 if d <= 32 else 4


def _interaction_order(d: int) -> int:
    """Return how many of each column's waves are multiplied with those of its partners."""
    for most_columns, order in (6, 8), (12, 4), (24, 2):
        if d <= most_columns:
            return order
    return 0


def coordinates(basis: Basis, rows: Array) -> Array:
    """Standardise the rows and draw in their far values. The kernels and the principal axes work in this space."""
    return basis.rescaler(_softened(basis.scaler(rows)))


def _blocks(basis: Basis, rows: Array) -> Features[Array]:
    d = rows.shape[1]
    first, second = basis.pairs
    keys = ranks.sort_keys(rows.T)
    start, end = ranks.places_among(basis.sorted_keys, keys)
    midranks = ranks.midranks_of(start, end, basis.reference_count)
    normal = ranks.normal_scores(midranks)
    waves = ranks.rank_cosines(midranks, _wave_count(d))
    slow_waves = waves[:, : _interaction_order(d)]
    central = _softened(basis.scaler(rows))
    points = basis.rescaler(central)
    along = _softened(matmul(points, basis.axes).T)
    values = [points.T]
    if 1 < d <= _MOST_WHITENED:
        # A row of the inverse covariance gives a column's residual on the others, here at unit variance.
        values.append(matmul(basis.axes * lax.rsqrt((basis.axes**2).sum(1, keepdims=True) + 1e-12), along))
    squared = squared_distances(basis.landmarks, points)
    is_landmark = (indices(len(squared)) < basis.landmark_count)[None, :, None]
    lengths = basis.remoteness_scaler(_remoteness(basis.axes, along, squared, basis.reference_count)).T
    if d == 1:  # The column's own features say all that its remoteness would.
        lengths = lengths[:0]
    soft = _softened(lengths)
    # A wave has variance 1/2, so a product of k waves is multiplied by 2^(k/2).
    return Features(
        marks=_marks(basis, keys, end - start, central.T),
        squares=xp.stack([normal, points.T]) ** 2,
        axis_spreads=along[:LEADING_AXES] ** 2,
        scores=_profile(normal),
        values=xp.stack(values),
        ties=xp.log(as_float(xp.maximum(end - start, 2)) / 2),
        waves=waves,
        products=normal[first] * normal[second],
        interactions=2 * slow_waves[first][:, :, None] * slow_waves[second][:, None],
        triples=8**0.5 * functools.reduce(xp.multiply, (at(waves[:, 0], columns) for columns in basis.triples)),
        axes=along,
        remoteness=xp.stack([soft, *_tails(soft), soft**2 - 1]),
        radius_rank=ranks.rank_cosines(_blurred_ranks(basis, lengths[:1]) if d > 1 else lengths, 1)[:, 0],
        kernels=xp.where(is_landmark, _kernels(squared, basis.bandwidths) - basis.kernel_means[..., None], 0),
    )


def _softened(values: Array) -> Array:
    size = xp.abs(values) / _FAR
    return xp.where(size > 1, xp.sign(values) * _FAR * (1 + xp.log(xp.maximum(size, 1))), values)


def _marks(basis: Basis, keys: Array, ties: Array, values: Array) -> Array:
    marks = [ties >= FEWEST_TIED]
    marks += [(keys == spike[:, None]) & (ties >= FEWEST_TIED) for spike in basis.spikes]
    marks += [values < basis.gap_middles[0, :, None], values > basis.gap_middles[1, :, None], xp.abs(values) > _FAR]
    return as_float(xp.stack(marks))


def _tails(values: Array) -> list[Array]:
    """Return the excesses over 1.5 and under -1.5. The constants roughly standardise those of normal values."""
    return [xp.maximum(side * values - 1.5, 0) * 7 - 0.2 for side in (1, -1)]


def _profile(values: Array) -> Array:
    """Return the location, two tails, skewness and kurtosis of roughly standard normal values."""
    squares = values**2
    # The last two are the third and fourth Hermite polynomials, over about the roots of 3! and 4!.
    return xp.stack([values, *_tails(values), 0.4 * values * (squares - 3), 0.2 * ((squares - 3) ** 2 - 6)])


def _kernels(squared: Array, bandwidths: Array) -> Array:
    return xp.exp(-0.5 * squared[None] / bandwidths[:, None, None] ** 2)


def _remoteness(axes: Array, along: Array, squared: Array, count: Count) -> Array:
    """Return (rows, 3) lengths: the radius, partly and wholly whitened, and the distance to the nearest landmark."""
    nearest = xp.where(squared > 0, squared, squared.max(0, keepdims=True)).min(0)  # No landmark is its own nearest.
    # With few rows for the columns, the small variances are mostly noise, so partial whitening adds 2 d / count.
    shrinkage = 1 / (1 + 2 * len(axes) / as_float(count) * (axes**2).sum(0))
    lengths = [(shrinkage[:, None] * along**2).sum(0), (along**2).sum(0), nearest]
    # The cube root makes a squared length nearly normal (Wilson and Hilferty, 1931).
    return xp.exp(xp.log(xp.stack(lengths, axis=1) + 1e-6) / 3)


def _blurred_ranks(basis: Basis, lengths: Array) -> Array:
    """Rank with a blur of 0.1 standard deviations, or rounding would order the many equal lengths of discrete data."""
    below = xp.clip((lengths[:, None] - basis.usual_radii[None, :, None]) / 0.1 + 0.5, 0, 1)
    return below.sum(1) / as_float(least(basis.reference_count, below.shape[1]))
