"""The features whose means the fused test compares."""

import functools
import math
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from c2st_jax.core.loops import at, matmul
from c2st_jax.core.sizes import as_float, indices, least
from c2st_jax.methods.fused.basis import (
    LEADING_AXES,
    MOST_WHITENED,
    PAIR_SHARES,
    Basis,
    kernels,
    remoteness,
    softened,
)
from c2st_jax.methods.fused.oddities import marks
from c2st_jax.methods.fused.partners import pair_count, triple_count
from c2st_jax.numerics.distances import squared_distances
from c2st_jax.numerics.ranks import midranks_of, normal_scores, places_among, sort_keys
from c2st_jax.numerics.waves import rank_cosines

Block = TypeVar("Block", Array, np.ndarray)
_RANK_BLUR = 0.1


class Features(NamedTuple, Generic[Block]):
    """The blocks of the feature matrix, in order: their values, or their row numbers in it."""

    marks: Block  # (marks, d, ...): see `oddities.marks`
    squares: Block  # (2, d, ...): of each feature's normal score, and of its value
    axis_spreads: Block  # (leading axes, ...): the squared position along each principal axis
    scores: Block  # (5, d, ...): the `_profile` of the normal score
    values: Block  # (1 or 2, d, ...): each feature, and what the others do not predict of it
    ties: Block  # (d, ...): the log of how many pooled rows share the value
    waves: Block  # (d, waves, ...): cosines of the rank
    products: Block  # (pairs, ...) of normal scores
    interactions: Block  # (pairs, order, order, ...): products of waves
    triples: Block  # (triples, ...): products of first waves
    axes: Block  # (axes, ...): position along each principal axis
    remoteness: Block  # (4, lengths, ...): each length, its two tails and its square
    radius_rank: Block  # (1, ...): a cosine of the partly whitened radius's rank
    kernels: Block  # (bandwidths, landmarks, ...)


def _wave_count(d: int) -> int:
    return 16 if d <= 4 else 8 if d <= 32 else 4


def _interaction_order(d: int) -> int:
    return 8 if d <= 6 else 4 if d <= 12 else 2 if d <= 24 else 0


def feature_count(d: int, landmarks: int) -> int:
    """An upper bound."""
    joint = pair_count(d) * (1 + _interaction_order(d) ** 2) + triple_count(d)
    return d * (18 + _wave_count(d)) + joint + len(PAIR_SHARES) * landmarks + 13


def _tails(values: Array) -> list[Array]:
    return [jnp.maximum(side * values - 1.5, 0) * 7 - 0.2 for side in (1, -1)]


def _profile(values: Array) -> Array:
    """The location, two tails, skewness and kurtosis of roughly standard normal values."""
    squares = values**2
    return jnp.stack([values, *_tails(values), 0.4 * values * (squares - 3), 0.2 * ((squares - 3) ** 2 - 6)])


def featurise(basis: Basis, rows: Array) -> Array:
    """(features, rows). Each is of order one, unless the data make it constant."""
    # The barriers stop XLA from fusing the blocks into one loop that branches on every element.
    blocks = lax.optimization_barrier([block.reshape(-1, len(rows)) for block in _blocks(basis, rows)])
    return lax.optimization_barrier(jnp.concatenate(blocks))


def feature_rows(basis: Basis) -> Features[np.ndarray]:
    """Where each feature is in the matrix."""
    shapes = [block.shape[:-1] for block in jax.eval_shape(_blocks, basis, basis.landmarks)]
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    rows = np.split(np.arange(ends[-1], dtype=np.int32), ends[:-1])
    return Features(*(block.reshape(shape) for block, shape in zip(rows, shapes, strict=True)))


def _blurred_ranks(basis: Basis, lengths: Array) -> Array:
    """Exact ranks would let rounding order the many lengths that are equal in discrete data."""
    below = jnp.clip((lengths[:, None] - basis.usual_radii[None, :, None]) / _RANK_BLUR + 0.5, 0, 1)
    return below.sum(1) / as_float(least(basis.reference_count, below.shape[1]))


def _blocks(basis: Basis, rows: Array) -> Features[Array]:
    d, (first, second), keys = rows.shape[1], basis.pairs, sort_keys(rows.T)
    start, end = places_among(basis.sorted_keys, keys)
    ranks = midranks_of(start, end, basis.reference_count)
    normal, waves = normal_scores(ranks), rank_cosines(ranks, _wave_count(d))
    slow_waves, central = waves[:, : _interaction_order(d)], softened(basis.scaler(rows))
    points = basis.rescaler(central)
    along = softened(matmul(points, basis.axes).T)
    values = [points.T]
    if 1 < d <= MOST_WHITENED:
        values.append(matmul(basis.axes * lax.rsqrt((basis.axes**2).sum(1, keepdims=True) + 1e-12), along))
    squared = squared_distances(basis.landmarks, points)
    real = (indices(len(squared)) < basis.landmark_count)[None, :, None]
    lengths = basis.remoteness_scaler(remoteness(basis.axes, along, squared, basis.reference_count)).T
    lengths = lengths[: len(lengths) * (d > 1)]
    soft = softened(lengths)
    return Features(
        marks=marks(basis.oddities, keys, end - start, central.T),
        squares=jnp.stack([normal, points.T]) ** 2,
        axis_spreads=along[:LEADING_AXES] ** 2,
        scores=_profile(normal),
        values=jnp.stack(values),
        ties=jnp.log(as_float(jnp.maximum(end - start, 2)) / 2),
        waves=waves,
        products=normal[first] * normal[second],
        interactions=2 * slow_waves[first][:, :, None] * slow_waves[second][:, None],
        triples=8**0.5 * functools.reduce(jnp.multiply, (at(waves[:, 0], each) for each in basis.triples)),
        axes=along,
        remoteness=jnp.stack([soft, *_tails(soft), soft**2 - 1]),
        radius_rank=rank_cosines(_blurred_ranks(basis, lengths[:1]) if d > 1 else lengths, 1)[:, 0],
        kernels=jnp.where(real, kernels(squared, basis.bandwidths) - basis.kernel_means[..., None], 0),
    )
