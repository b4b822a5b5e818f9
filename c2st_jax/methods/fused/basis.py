"""What the fused test learns from the pooled rows. Nothing here looks at which sample a row came from."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from c2st_jax.core import Batch
from c2st_jax.core.loops import at, matmul
from c2st_jax.core.sizes import Count, as_float, indices, least, mean_of, remainder, zero_padding
from c2st_jax.methods.fused.oddities import Oddities, find_spikes, outer_places, widest_gaps
from c2st_jax.methods.fused.partners import category_numbers, choose_pairs, choose_triples
from c2st_jax.numerics.distances import distance_quantiles, squared_distances
from c2st_jax.numerics.linear import principal_axes, whitener
from c2st_jax.numerics.ranks import from_sort_keys, sorted_columns
from c2st_jax.numerics.scaling import PROBE_ROWS, Scaler, fit_resistant_scaler, fit_scaler

# Each kernel's bandwidth is set by the distance within which this share of the pairs of rows lie.
PAIR_SHARES = np.array([0.006, 0.1, 0.4], np.float32)
# With more features than this, only the leading axes are whitened.
MOST_WHITENED, LEADING_AXES = 512, 64
# Beyond this many standard deviations, a value counts by its logarithm.
_SOFT_LIMIT = 3.0


class Basis(NamedTuple):
    """What the features and the weights need to know of the pooled data."""

    sorted_keys: Array  # (d, reference rows)
    reference_count: Count
    scaler: Scaler
    rescaler: Scaler
    moments: Array  # (2, d): the third and fourth, in coordinates
    oddities: Oddities
    two_valued: Array  # (d,)
    category: Array  # (d,): a number that the indicators of one category share
    axes: Array  # (d, axes): principal axes, scaled to unit variance
    pairs: Array  # (2, pairs of features)
    triples: Array  # (3, triples of features)
    landmarks: Array  # (landmarks, d), in coordinates. Copies of the first pad them
    landmark_count: Count
    bandwidths: Array
    kernel_means: Array  # (bandwidths, landmarks)
    remoteness_scaler: Scaler
    usual_radii: Array  # partly whitened, and scaled. Infinities pad them


def softened(values: Array) -> Array:
    size = jnp.abs(values) / _SOFT_LIMIT
    return jnp.where(size > 1, jnp.sign(values) * _SOFT_LIMIT * (1 + jnp.log(jnp.maximum(size, 1))), values)


def coordinates(basis: Basis, rows: Array) -> Array:
    """Standardised rows with far values drawn in: where the kernels and principal axes work."""
    return basis.rescaler(softened(basis.scaler(rows)))


def kernels(squared: Array, bandwidths: Array) -> Array:
    return jnp.exp(-0.5 * squared[None] / bandwidths[:, None, None] ** 2)


def remoteness(axes: Array, along: Array, squared: Array, count: Count) -> Array:
    """(rows, 3): the radius, partly whitened and whitened, and the distance to the nearest landmark.

    With few rows for the features, the small variances are mostly noise, and whitening by them blurs the radius.
    The cube root makes a squared length nearly normal.
    """
    nearest = jnp.where(squared > 0, squared, squared.max(0, keepdims=True)).min(0)  # a landmark is not its own
    trust = 1 / (1 + 2 * len(axes) / as_float(count) * (axes**2).sum(0))
    lengths = [(trust[:, None] * along**2).sum(0), (along**2).sum(0), nearest]
    return jnp.exp(jnp.log(jnp.stack(lengths, axis=1) + 1e-6) / 3)


def _whitening_axes(points: Array, count: Count) -> Array:
    span = None if points.shape[1] <= MOST_WHITENED else _leading_span(points)
    variances, axes = principal_axes((points if span is None else matmul(points, span)) * lax.rsqrt(as_float(count)))
    scaled = (axes * jnp.where(variances > 1e-5 * variances[-1], lax.rsqrt(variances), 0)[None])[:, ::-1]
    return scaled if span is None else matmul(span, scaled)


def _leading_span(points: Array) -> Array:
    """Nearly orthonormal columns close to the leading principal axes, by one power iteration."""
    span = matmul(points.T, matmul(points, points[:LEADING_AXES].T))
    span /= jnp.linalg.norm(span, axis=0, keepdims=True) + 1e-30
    return matmul(span, whitener(matmul(span.T, span) + 1e-4 * jnp.eye(span.shape[1], dtype=jnp.float32)).T)


def _central_scaler(reference: Array, count: Count, keys: Array) -> Scaler:
    """By the central 98% of each feature, so that a few far rows do not squeeze the rest."""
    low, high = (from_sort_keys(keys[:, i])[None] for i in (count // 100, count - 1 - count // 100))
    central = jnp.where(high > low, jnp.clip(reference, low, high), reference)
    few = at(central, remainder(indices(PROBE_ROWS), jnp.int32(count)))
    return fit_resistant_scaler(central, count, few, per_feature=True)


def fit_basis(batch: Batch, reference: Array, count: Count, landmarks: int) -> Basis:
    """`reference` holds `count` of the batch's rows in random order. The first become the landmarks."""
    keys = sorted_columns(reference, count)
    scaler = _central_scaler(reference, count, keys)
    # A few stray rows of a large batch may all be missing from the reference.
    real = jnp.where((indices(batch.capacity) < batch.total)[:, None], batch.rows, batch.rows[:1])
    outer = from_sort_keys(at(keys.T, outer_places(count)))
    outer = jnp.concatenate([jnp.stack([real.min(0), real.max(0)])[:, None], outer], axis=1)
    gaps = widest_gaps(softened(scaler(outer.reshape(-1, batch.d))).reshape(outer.shape))
    two_valued, category = category_numbers(reference, count, *outer[:, 0])
    rescaler = fit_scaler(softened(scaler(reference)), count)
    points = zero_padding(rescaler(softened(scaler(reference))), count)
    axes, chosen, probe = _whitening_axes(points, count), points[:landmarks], points[: 2 * landmarks]
    landmark_count, probed = least(count, len(chosen)), least(count, len(probe))
    chosen = jnp.where((indices(len(chosen)) < landmark_count)[:, None], chosen, chosen[:1])
    bandwidths = 0.7 * distance_quantiles(chosen, landmark_count, PAIR_SHARES)
    squared, is_probed = squared_distances(chosen, probe), indices(len(probe)) < probed
    lengths = remoteness(axes, softened(matmul(probe, axes).T), squared, count)
    usual = mean_of(lengths, probed)
    spread = jnp.sqrt(mean_of((lengths - usual[None]) ** 2, probed))
    # The floor keeps a length that is constant but for rounding from being magnified.
    remoteness_scaler = Scaler(usual, 1 / (spread + 0.01 * usual + 1e-3))
    return Basis(
        sorted_keys=keys,
        reference_count=count,
        scaler=scaler,
        rescaler=rescaler,
        moments=jnp.stack([points**3, points**4]).sum(1) / as_float(count),
        oddities=Oddities(*find_spikes(keys, count), *gaps),
        two_valued=two_valued,
        category=category,
        axes=axes,
        pairs=choose_pairs(points, category),
        triples=choose_triples(points, count, category),
        landmarks=chosen,
        landmark_count=landmark_count,
        bandwidths=bandwidths,
        kernel_means=jnp.where(is_probed[None, None], kernels(squared, bandwidths), 0).sum(2) / as_float(probed),
        remoteness_scaler=remoteness_scaler,
        usual_radii=jnp.where(is_probed, remoteness_scaler(lengths)[:, 0], jnp.inf),
    )
