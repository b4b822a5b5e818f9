"""The features whose means the fused test compares.

`fit_basis` learns what the features need from the pooled rows: ranks and scales, gaps among each column's values,
principal axes, which columns to look at closely or to multiply, and landmarks for the kernels. `featurise` then maps
any rows to one matrix, and `feature_rows` says where each feature lies in it. Nothing here looks at which sample a row
came from, so the thresholds and counts, all of which are heuristics, change the power and never the level.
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

# Every column's location and spread are compared, and all the rest for at most this many.
MOST_DETAILED = 32
# A gap is sought among this many of the lowest values of a column, and of the highest.
_OUTER_ROWS = 32
# Beyond this many standard deviations a value is far, and counts by its logarithm.
_FAR = 3.0
# Past the first count, each column is joined only to the partner that it depends on most. Past the second, none are.
_MOST_FULLY_PAIRED = 64
_MOST_PAIRED = 2048
_MOST_FULLY_TRIPLED = 12
_SCREENED_ROWS = 512  # This many rows choose the triples.
# With more columns than the first count, only the second count of leading axes are whitened.
_MOST_WHITENED = 512
_APPROXIMATE_AXES = 64
_SPREAD_AXES = 8
# The kernels' bandwidths are fixed parts of the distances within which the last two shares of the pairs of rows lie.
PAIR_SHARES = np.array([0.006, 0.1, 0.4], np.float32)
_BANDWIDTH_FACTOR = 0.7


class Basis(NamedTuple):
    """A basis holds what the features and the weights need to know of the pooled rows."""

    sorted_keys: Array  # (d, reference rows)
    reference_count: Count
    scaler: Scaler
    rescaler: Scaler
    kurtosis: Array  # (d,): in coordinates
    has_ties: Array  # (d,)
    gap_middles: Array  # (2, d): of the widest gap among the lowest values, and among the highest
    gap_sizes: Array  # (2, d)
    detailed: Array  # the columns that get every statistic
    two_valued: Array  # (d,)
    category: Array  # (d,): a number that the indicators of one category share
    axes: Array  # (d, axes): principal axes, scaled to unit variance
    pairs: Array  # (2, pairs of columns)
    triples: Array  # (3, triples of columns)
    landmarks: Array  # (landmarks, d): in coordinates, padded with copies of the first
    landmark_count: Count
    landmark_spacings: Array
    distances: Array  # at the `PAIR_SHARES`
    bandwidths: Array
    kernel_means: Array  # (bandwidths, landmarks)
    remoteness_scaler: Scaler
    usual_radii: Array  # scaled, and padded with infinities


class Features(NamedTuple, Generic[Block]):
    """These are the blocks of the feature matrix, in order. They hold either values or row numbers in the matrix."""

    marks: Block  # (4, detailed, ...): tied, past the low and the high gap, and far out
    squares: Block  # (d, ...): of each column's value
    score_squares: Block  # (detailed, ...)
    axis_squares: Block  # (leading axes, ...)
    radius_square: Block  # (1, ...): of the standardised radius
    scores: Block  # (d, ...): normal scores
    residuals: Block  # (detailed, ...): what the other columns do not predict
    skews: Block  # (detailed, ...): the third Hermite polynomial of the normal score
    waves: Block  # (detailed, waves, ...): cosines of the rank
    products: Block  # (pairs, ...): products of normal scores
    interactions: Block  # (pairs, order, order, ...): products of waves
    triples: Block  # (triples, ...): products of first waves
    axes: Block  # (axes, ...): the position along each principal axis
    totals: Block  # (4, ...): see `_totals`
    remoteness: Block  # (4, ...): the three lengths of `_remoteness`, and a cosine of the rank of the first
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
    distances = distance_quantiles(centres, landmark_count, PAIR_SHARES)
    bandwidths = _BANDWIDTH_FACTOR * distances[1 if batch.d <= MOST_DETAILED else 2 :]
    squared = squared_distances(centres, probe)
    is_probed = indices(len(probe)) < probed
    spacings = _neighbourhoods(squared[:, : len(centres)], landmark_count).spacings
    lengths = _remoteness(axes, _softened(matmul(probe, axes).T), count, squared, landmark_count, spacings)
    usual = mean_of(lengths, probed)
    spread = xp.sqrt(mean_of((lengths - usual[None]) ** 2, probed))
    # The floor keeps a length that is constant but for rounding from being magnified.
    remoteness_scaler = Scaler(usual, 1 / (spread + 0.01 * xp.abs(usual) + 1e-3))

    moments = xp.stack([points**2 * points, (points**2) ** 2]).sum(1) / as_float(count)
    lag = FEWEST_TIED - 1
    has_ties = ((keys[:, lag:] == keys[:, :-lag]) & (indices(keys.shape[1])[None, lag:] < count)).any(1)
    return Basis(
        sorted_keys=keys,
        reference_count=count,
        scaler=scaler,
        rescaler=rescaler,
        kurtosis=moments[1],
        has_ties=has_ties,
        gap_middles=gap_middles,
        gap_sizes=gap_sizes,
        detailed=_least_normal(moments, has_ties, gap_sizes, two_valued),
        two_valued=two_valued,
        category=category,
        axes=axes,
        pairs=_choose_pairs(points, category),
        triples=_choose_triples(points, count, category),
        landmarks=centres,
        landmark_count=landmark_count,
        landmark_spacings=spacings,
        distances=distances,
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
    outer = lax.optimization_barrier(outer)  # Otherwise XLA works out the values again for each use.
    sizes = xp.abs(outer[:, 1:] - outer[:, :-1]) * beyond
    widest = indices(_OUTER_ROWS)[None, :, None] == sizes.argmax(1, keepdims=True)
    return xp.where(widest, outer[:, 1:] + outer[:, :-1], 0).sum(1) / 2, sizes.max(1)


def _least_normal(moments: Array, has_ties: Array, gap_sizes: Array, two_valued: Array) -> Array:
    """Choose the detailed columns. A change of shape, ties or strays in one sample shows in the pooled rows too."""
    if len(has_ties) <= MOST_DETAILED:
        return indices(len(has_ties))
    skewness, kurtosis = moments
    oddness = xp.abs(skewness) + xp.abs(xp.log(kurtosis / 3 + 1e-6)) + as_float(has_ties) + gap_sizes.max(0) / 4
    # The mean says all that there is to say of a column with two values.
    return xp.argsort(xp.where(two_valued, 0, -oddness), stable=True)[:MOST_DETAILED].astype(xp.int32)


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
        span = matmul(points.T, matmul(points, points[:_APPROXIMATE_AXES].T))
        span = span / (xp.linalg.norm(span, axis=0, keepdims=True) + 1e-30)
        span = matmul(span, whitener(matmul(span.T, span) + 1e-4 * xp.eye(span.shape[1], dtype=xp.float32)).T)
        return matmul(span, _whitening_axes(matmul(points, span), count))
    points = points * lax.rsqrt(as_float(count))
    # With fewer rows than columns, the rows' own principal axes give the same result for less work.
    is_wide = _APPROXIMATE_AXES <= len(points) < points.shape[1]
    variances, axes = principal_axes(points.T if is_wide else points)
    gains = xp.where(variances > 1e-5 * variances[-1], lax.rsqrt(variances), 0)[None]
    return (matmul(points.T, axes * gains**2) if is_wide else axes * gains)[:, ::-1]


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
    if not _MOST_FULLY_TRIPLED < d <= MOST_DETAILED:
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
    """Bound the number of features. A column has 3 with its axis, a detailed one 7 more and its waves, and a row 17."""
    joint = 0
    if d <= _MOST_PAIRED:
        joint += (math.comb(d, 2) if d <= _MOST_FULLY_PAIRED else d) * (1 + _interaction_order(d) ** 2)
    if d <= MOST_DETAILED:
        joint += math.comb(d, 3) if d <= _MOST_FULLY_TRIPLED else d
    return 3 * d + min(d, MOST_DETAILED) * (7 + _wave_count(d)) + joint + 2 * landmarks + 17


def _wave_count(d: int) -> int:
    return max(_interaction_order(d), 4)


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

    def detailed(of_columns: Array) -> Array:
        return of_columns if d <= MOST_DETAILED else at(of_columns, basis.detailed)

    start, end = ranks.places_among(basis.sorted_keys, ranks.sort_keys(rows.T))
    midranks = ranks.midranks_of(start, end, basis.reference_count)
    normal = ranks.normal_scores(midranks)
    waves = ranks.rank_cosines(detailed(midranks), _wave_count(d))
    order = _interaction_order(d)
    left, right = (at(waves[:, :order], columns if order else columns[:0]) for columns in basis.pairs)
    central = _softened(basis.scaler(rows))
    points = basis.rescaler(central)
    squares, central, scores = points.T**2, detailed(central.T), detailed(normal)
    low_gaps, high_gaps = detailed(basis.gap_middles.T).T[..., None]
    marks = [detailed(end - start) >= FEWEST_TIED, central < low_gaps, central > high_gaps, xp.abs(central) > _FAR]
    along = _softened(matmul(points, basis.axes).T)
    # A row of the inverse covariance gives a column's residual on the others, here at unit variance.
    inverse = detailed(basis.axes)
    residuals = matmul(inverse * lax.rsqrt((inverse**2).sum(1, keepdims=True) + 1e-12), along)
    squared = squared_distances(basis.landmarks, points)
    is_landmark = (indices(len(squared)) < basis.landmark_count)[None, :, None]
    lengths = basis.remoteness_scaler(
        _remoteness(basis.axes, along, basis.reference_count, squared, basis.landmark_count, basis.landmark_spacings)
    ).T
    # The constants give normal values a variance near 1. A wave's is 1/2, so k of them are multiplied by 2^(k/2).
    return Features(
        marks=as_float(xp.stack(marks)),
        squares=squares,
        score_squares=scores**2,
        axis_squares=along[:_SPREAD_AXES] ** 2,
        radius_square=_softened(lengths[:1]) ** 2,
        scores=normal,
        residuals=residuals,
        skews=0.4 * scores * (scores**2 - 3),
        waves=waves,
        products=normal[first] * normal[second],
        interactions=2 * left[:, :, None] * right[:, None],
        triples=8**0.5 * functools.reduce(xp.multiply, (at(waves[:, 0], columns) for columns in basis.triples)),
        axes=along,
        totals=_totals(normal, squares),
        remoteness=xp.concatenate([_softened(lengths), ranks.rank_cosines(_blurred_ranks(basis, lengths[:1]), 1)[0]]),
        kernels=xp.where(is_landmark, _kernels(squared, basis.bandwidths) - basis.kernel_means[..., None], 0),
    )


def _softened(values: Array) -> Array:
    size = xp.abs(values) / _FAR
    return xp.where(size > 1, xp.sign(values) * _FAR * (1 + xp.log(xp.maximum(size, 1))), values)


def _totals(scores: Array, squares: Array) -> Array:
    """Return a row's location, spread and kurtosis over all the columns, and the log of its mean fourth power."""
    means = [terms.mean(0) for terms in (scores, scores**2 - 1, 0.2 * ((squares - 3) ** 2 - 6))]
    return xp.stack([*means, 0.4 * xp.log((1 + (squares**2).mean(0)) / 4)]) * len(scores) ** 0.5


def _kernels(squared: Array, bandwidths: Array) -> Array:
    return xp.exp(-0.5 * squared[None] / bandwidths[:, None, None] ** 2)


class _Neighbourhoods(NamedTuple):
    nearest: Array  # each row's squared distance to its nearest landmark
    weights: Array  # (landmarks, rows): these sum to 1, and favour the landmarks that are about as near as that one
    spacings: Array  # the log of the weighted mean of the squared distances


def _neighbourhoods(squared: Array, landmark_count: Count) -> _Neighbourhoods:
    """Summarise the (landmarks, rows) squared distances. No landmark is its own neighbour."""
    is_other = (squared > 0) & (indices(len(squared)) < landmark_count)[:, None]
    nearest = xp.where(is_other, squared, squared.max(0, keepdims=True)).min(0) + 1e-6
    # The eighth power spreads the weight over a whole cluster in many dimensions, and over a few rows in a plane.
    ratios = xp.where(is_other, xp.maximum(nearest[None] / (squared + 1e-6), 1e-2), 0)
    weights = ((ratios**2) ** 2) ** 2
    weights = weights / (weights.sum(0, keepdims=True) + 1e-30)
    return _Neighbourhoods(nearest, weights, xp.log((weights * squared).sum(0) + 1e-6))


def _remoteness(
    axes: Array, along: Array, count: Count, squared: Array, landmark_count: Count, landmark_spacings: Array
) -> Array:
    """Return (rows, 3) lengths: the radius, the distance to the nearest landmark, and the relative spacing.

    The last is a row's spacing less that of its neighbours, as in the local outlier factor (Breunig et al., 2000). It
    sees a change of scale within clusters, whatever their places and their spreads.
    """
    near = _neighbourhoods(squared, landmark_count)
    # With few rows for the columns, the small variances are mostly noise, so the whitening adds 2 d / count to them.
    shrinkage = 1 / (1 + 2 * len(axes) / as_float(count) * (axes**2).sum(0))
    squares = (shrinkage[:, None] * along**2).sum(0) + 1e-6, near.nearest
    # The cube root makes a squared length nearly normal (Wilson and Hilferty, 1931).
    roots = [xp.exp(xp.log(square) / 3) for square in squares]
    return xp.stack([*roots, near.spacings - matmul(landmark_spacings, near.weights)], axis=1)


def _blurred_ranks(basis: Basis, lengths: Array) -> Array:
    """Rank with a blur of 0.1 standard deviations, or rounding would order the many equal lengths of discrete data."""
    below = xp.clip((lengths[:, None] - basis.usual_radii[None, :, None]) / 0.1 + 0.5, 0, 1)
    return below.sum(1) / as_float(least(basis.reference_count, below.shape[1]))
