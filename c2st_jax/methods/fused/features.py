"""The features that the fused test compares. None of them looks at which sample a row came from."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from c2st_jax.core.loops import at, matmul
from c2st_jax.core.sizes import Count, as_float, indices, least, mean_of, remainder, zero_padding
from c2st_jax.numerics.distances import distance_quantiles, squared_distances
from c2st_jax.numerics.linear import principal_axes, whitener
from c2st_jax.numerics.ranks import from_sort_keys, midranks_among, normal_scores, sorted_columns
from c2st_jax.numerics.scaling import PROBE_ROWS, Scaler, fit_resistant_scaler, fit_scaler
from c2st_jax.numerics.waves import rank_cosines

# Each kernel's bandwidth is set by the distance within which this share of the pairs of rows lie.
PAIR_SHARES = np.array([0.006, 0.025, 0.1, 0.4], np.float32)
# With more features than these, only the leading axes are whitened, each feature is paired only with the one
# most correlated with it, and then none is paired.
_MOST_WHITENED, _MOST_FULLY_PAIRED, _MOST_PAIRED = 512, 64, 2048
LEADING_AXES = 64
# Beyond this many standard deviations, a value counts by its logarithm.
_SOFT_LIMIT = 3.0


class Basis(NamedTuple):
    """What the features need to know of the pooled data."""

    sorted_keys: Array  # (d, reference rows)
    reference_count: Count
    scaler: Scaler
    rescaler: Scaler
    axes: Array  # (d, axes): principal axes, scaled to unit variance
    pairs: Array  # (2, pairs of features)
    landmarks: Array  # (landmarks, d), in coordinates. Copies of the first pad them
    landmark_count: Count
    bandwidths: Array
    kernel_means: Array  # (bandwidths, landmarks)
    remoteness_scaler: Scaler


class Features(NamedTuple):
    """The blocks of the feature matrix, in order: their values, or their row numbers in it."""

    scores: Any  # (4, d, ...): the `_profile` of each feature's normal score
    values: Any  # (1 or 2, d, ...): each feature, and what the others do not predict of it
    waves: Any  # (d, waves, ...): cosines of the rank
    products: Any  # (pairs, ...) of normal scores
    interactions: Any  # (pairs, order, order, ...): products of waves
    axes: Any  # (axes, ...): position along each principal axis
    axis_spreads: Any  # (leading axes, ...): its square
    remoteness: Any  # (4, 3, ...): the `_profile` of the radius, whitened radius and gap to the nearest landmark
    kernels: Any  # (bandwidths, landmarks, ...)


def _wave_count(d: int) -> int:
    return 16 if d <= 4 else 8 if d <= 32 else 4


def _interaction_order(d: int) -> int:
    return 8 if d <= 6 else 4 if d <= 12 else 2 if d <= 24 else 0


def feature_count(d: int, landmarks: int) -> int:
    """An upper bound."""
    pairs = d * (d - 1) // 2 if d <= _MOST_FULLY_PAIRED else d
    return d * (8 + _wave_count(d)) + pairs * (1 + _interaction_order(d) ** 2) + len(PAIR_SHARES) * landmarks + 12


def _softened(values: Array) -> Array:
    size = jnp.abs(values) / _SOFT_LIMIT
    return jnp.where(size > 1, jnp.sign(values) * _SOFT_LIMIT * (1 + jnp.log(size)), values)


def _profile(values: Array) -> Array:
    """The location, the spread and the two tails of roughly standard normal values."""
    return jnp.stack([values, values**2 - 1, *(jnp.maximum(side * values - 1.5, 0) * 7 - 0.2 for side in (1, -1))])


def _kernels(squared: Array, bandwidths: Array) -> Array:
    return jnp.exp(-0.5 * squared[None] / bandwidths[:, None, None] ** 2)


def _whitening_axes(points: Array, count: Count) -> Array:
    span = None if points.shape[1] <= _MOST_WHITENED else _leading_span(points)
    variances, axes = principal_axes((points if span is None else matmul(points, span)) * lax.rsqrt(as_float(count)))
    scaled = (axes * jnp.where(variances > 1e-5 * variances[-1], lax.rsqrt(variances), 0)[None])[:, ::-1]
    return scaled if span is None else matmul(span, scaled)


def _leading_span(points: Array) -> Array:
    """Nearly orthonormal columns close to the leading principal axes, by one power iteration."""
    span = matmul(points.T, matmul(points, points[:LEADING_AXES].T))
    span /= jnp.linalg.norm(span, axis=0, keepdims=True) + 1e-30
    return matmul(span, whitener(matmul(span.T, span) + 1e-4 * jnp.eye(span.shape[1], dtype=jnp.float32)).T)


def _pairs(points: Array) -> Array:
    d = points.shape[1]
    if not _MOST_FULLY_PAIRED < d <= _MOST_PAIRED:
        return jnp.asarray(np.stack(np.triu_indices(d if d <= _MOST_FULLY_PAIRED else 0, 1)), jnp.int32)
    # A correlation that only one sample has still shows, at half its size, in the pooled rows.
    strength = jnp.where(jnp.eye(d, dtype=bool), -1, jnp.abs(matmul(points.T, points)))
    return jnp.stack([jnp.arange(d), strength.argmax(1)]).astype(jnp.int32)


def _remoteness(points: Array, along: Array, squared: Array) -> Array:
    """(rows, 3). The cube root makes a squared length nearly normal."""
    nearest = jnp.where(squared > 0, squared, squared.max(0, keepdims=True)).min(0)  # a landmark is not its own
    lengths = jnp.stack([(points**2).sum(1), (along**2).sum(0), nearest], axis=1)
    return jnp.exp(jnp.log(lengths + 1e-6) / 3)


def fit_basis(reference: Array, count: Count, landmarks: int) -> Basis:
    """`reference` holds `count` pooled rows in random order. The first become the landmarks."""
    keys = sorted_columns(reference, count)
    # Scale by the central 98% of each feature, so that a few far rows do not squeeze the rest.
    low, high = (from_sort_keys(keys[:, i])[None] for i in (count // 100, count - 1 - count // 100))
    central = jnp.where(high > low, jnp.clip(reference, low, high), reference)
    few = at(central, remainder(indices(PROBE_ROWS), jnp.int32(count)))
    scaler = fit_resistant_scaler(central, count, few, per_feature=True)
    rescaler = fit_scaler(_softened(scaler(reference)), count)
    points = zero_padding(rescaler(_softened(scaler(reference))), count)
    axes, chosen, probe = _whitening_axes(points, count), points[:landmarks], points[: 2 * landmarks]
    landmark_count, probed = least(count, len(chosen)), least(count, len(probe))
    chosen = jnp.where((indices(len(chosen)) < landmark_count)[:, None], chosen, chosen[:1])
    bandwidths = 0.7 * distance_quantiles(chosen, landmark_count, PAIR_SHARES)
    squared = squared_distances(chosen, probe)
    means = jnp.where((indices(len(probe)) < probed)[None, None], _kernels(squared, bandwidths), 0).sum(2)
    remoteness = _remoteness(probe, _softened(matmul(probe, axes).T), squared)
    usual = mean_of(remoteness, probed)
    spread = jnp.sqrt(mean_of((remoteness - usual[None]) ** 2, probed))
    return Basis(
        sorted_keys=keys,
        reference_count=count,
        scaler=scaler,
        rescaler=rescaler,
        axes=axes,
        pairs=_pairs(points),
        landmarks=chosen,
        landmark_count=landmark_count,
        bandwidths=bandwidths,
        kernel_means=means / as_float(probed),
        # The floor keeps a length that is constant but for rounding from being magnified.
        remoteness_scaler=Scaler(usual, 1 / (spread + 0.01 * usual + 1e-3)),
    )


def coordinates(basis: Basis, rows: Array) -> Array:
    """Standardised rows with far values drawn in: where the kernels and principal axes work."""
    return basis.rescaler(_softened(basis.scaler(rows)))


def featurise(basis: Basis, rows: Array) -> Array:
    """(features, rows). Each is roughly centred, and of order one unless the data make it constant."""
    # The barriers stop XLA from fusing the blocks into one loop that branches on every element.
    blocks = lax.optimization_barrier([block.reshape(-1, len(rows)) for block in _blocks(basis, rows)])
    return lax.optimization_barrier(jnp.concatenate(blocks))


def feature_rows(basis: Basis) -> Features:
    """Where each feature is in the matrix."""
    shapes = [block.shape[:-1] for block in jax.eval_shape(_blocks, basis, basis.landmarks)]
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    rows = np.split(np.arange(ends[-1]), ends[:-1])
    return Features(*(block.reshape(shape) for block, shape in zip(rows, shapes, strict=True)))


def _blocks(basis: Basis, rows: Array) -> Features:
    d, (first, second) = rows.shape[1], basis.pairs
    ranks = midranks_among(basis.sorted_keys, basis.reference_count, rows)
    normal, waves = normal_scores(ranks), rank_cosines(ranks, _wave_count(d))
    slow_waves = waves[:, : _interaction_order(d)]
    points = coordinates(basis, rows)
    along = _softened(matmul(points, basis.axes).T)
    values = [points.T]
    if 1 < d <= _MOST_WHITENED:
        values.append(matmul(basis.axes * lax.rsqrt((basis.axes**2).sum(1, keepdims=True) + 1e-12), along))
    squared = squared_distances(basis.landmarks, points)
    real = (indices(len(squared)) < basis.landmark_count)[None, :, None]
    return Features(
        scores=_profile(normal),
        values=jnp.stack(values),
        waves=waves,
        products=normal[first] * normal[second],
        interactions=2 * slow_waves[first][:, :, None] * slow_waves[second][:, None],
        axes=along,
        axis_spreads=along[:LEADING_AXES] ** 2 - 1,
        remoteness=_profile(_softened(basis.remoteness_scaler(_remoteness(points, along, squared)).T)),
        kernels=jnp.where(real, _kernels(squared, basis.bandwidths) - basis.kernel_means[..., None], 0),
    )
