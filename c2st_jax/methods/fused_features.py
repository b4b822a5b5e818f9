"""The features that the fused test compares. None of them looks at which sample a row came from."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from c2st_jax.numerics.control import matmul
from c2st_jax.numerics.distances import Scaler, distance_quantiles, fit_scaler, squared_distances
from c2st_jax.numerics.linear import whitener
from c2st_jax.numerics.ranks import from_sort_keys, midranks_among, normal_scores, sorted_columns
from c2st_jax.numerics.waves import rank_cosines

# Each kernel's bandwidth is set by the distance within which this share of the pairs of rows lie.
PAIR_SHARES = np.array([0.006, 0.025, 0.1, 0.4], np.float32)
_MOST_AXES, _MOST_PAIRED_FEATURES = 64, 64
# Beyond this many standard deviations, a value counts by its logarithm.
_SOFT_LIMIT = 3.0


class Basis(NamedTuple):
    """What the features need to know of the pooled data."""

    sorted_keys: Array  # (d, reference rows)
    scaler: Scaler
    rescaler: Scaler
    axes: Array  # (d, axes): principal axes, scaled to unit variance
    landmarks: Array  # (landmarks, d), in coordinates
    bandwidths: Array
    kernel_means: Array  # (bandwidths, landmarks)


class Features(NamedTuple):
    """With the rows, or the relabellings, on the last axis."""

    marginal: Array  # (d, 4 + waves, ...): location, spread, two tails, then cosines of the rank
    products: Array  # (pairs of features, ...)
    axes: Array  # (2, axes, ...): position along each principal axis, and its square
    kernels: Array  # (bandwidths, landmarks, ...)


def wave_count(d: int) -> int:
    return 16 if d <= 4 else 8 if d <= 32 else 4


def feature_pairs(d: int) -> tuple[np.ndarray, ...]:
    return np.triu_indices(d if d <= _MOST_PAIRED_FEATURES else 0, 1)


def feature_count(d: int, landmarks: int) -> int:
    return d * (4 + wave_count(d)) + len(feature_pairs(d)[0]) + 2 * min(d, _MOST_AXES) + len(PAIR_SHARES) * landmarks


def _softened(values: Array) -> Array:
    size = jnp.abs(values) / _SOFT_LIMIT
    return jnp.where(size > 1, jnp.sign(values) * _SOFT_LIMIT * (1 + jnp.log(size)), values)


def _kernels(landmarks: Array, bandwidths: Array, points: Array) -> Array:
    return jnp.exp(-0.5 * squared_distances(landmarks, points)[None] / bandwidths[:, None, None] ** 2)


def _principal_axes(points: Array) -> Array:
    rows, d = points.shape
    span = jnp.eye(d, dtype=jnp.float32) if d <= _MOST_AXES else _leading_span(points)
    projected = matmul(points, span)
    variances, axes = jnp.linalg.eigh(matmul(projected.T, projected) / rows)
    scales = jnp.where(variances > 1e-5 * variances[-1], lax.rsqrt(variances), 0)
    return matmul(span, (axes * scales[None])[:, ::-1])


def _leading_span(points: Array) -> Array:
    """Nearly orthonormal columns close to the leading principal axes, by one power iteration."""
    span = matmul(points.T, matmul(points, points[:_MOST_AXES].T))
    span /= jnp.linalg.norm(span, axis=0, keepdims=True) + 1e-30
    return matmul(span, whitener(matmul(span.T, span) + 1e-4 * jnp.eye(span.shape[1], dtype=jnp.float32)).T)


def fit_basis(reference: Array, landmarks: int) -> Basis:
    """`reference` holds pooled rows in random order. The first become the landmarks."""
    keys = sorted_columns(reference)
    # Scale by the central 98% of each feature, so that a few far rows do not squeeze the rest.
    cut = len(reference) // 100
    low, high = (from_sort_keys(keys[:, i])[None] for i in (cut, -1 - cut))
    scaler = fit_scaler(jnp.where(high > low, jnp.clip(reference, low, high), reference), per_feature=True)
    rescaler = fit_scaler(_softened(scaler(reference)), per_feature=True)
    points = rescaler(_softened(scaler(reference)))
    chosen = points[:landmarks]
    bandwidths = 0.7 * distance_quantiles(chosen, PAIR_SHARES)
    means = _kernels(chosen, bandwidths, chosen).mean(2)
    return Basis(keys, scaler, rescaler, _principal_axes(points), chosen, bandwidths, means)


def coordinates(basis: Basis, rows: Array) -> Array:
    """Standardised rows with far values drawn in: where the kernels and principal axes work."""
    return basis.rescaler(_softened(basis.scaler(rows)))


def featurise(basis: Basis, rows: Array) -> Features:
    """Each feature is roughly centred, and of order one unless the data make it constant."""
    d = rows.shape[1]
    ranks = midranks_among(basis.sorted_keys, rows)
    normal = normal_scores(ranks)
    tails = [jnp.maximum(side * normal - 1.5, 0) * 7 - 0.2 for side in (1, -1)]
    marginal = jnp.concatenate(
        [jnp.stack([normal, normal**2 - 1, *tails], 1), rank_cosines(ranks, wave_count(d))], axis=1
    )
    first, second = feature_pairs(d)
    points = coordinates(basis, rows)
    along = _softened(matmul(points, basis.axes).T)
    kernels = _kernels(basis.landmarks, basis.bandwidths, points) - basis.kernel_means[..., None]
    return Features(marginal, normal[first] * normal[second], jnp.stack([along, along**2 - 1]), kernels)
