"""How much of the level each statistic of the fused test gets. Weights change the power, and never the level.

Structure that only one sample has, such as a dependence or a few stray rows, shows in the pooled rows too.
`traits_and_shares` reads them for their `Traits`, and for the `Shares` of each statistic's places. `log_weights` then
weighs the statistics by a softmax of a linear function of the traits, whose coefficients are fitted to simulations and
kept in `weight_table`. The other constants are heuristics.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from c2st_jax.core.primitives import add_at, at, matmul
from c2st_jax.core.runners import nn, special, xp
from c2st_jax.core.sizes import as_float
from c2st_jax.methods.fused.features import PAIR_SHARES, Basis, Features
from c2st_jax.methods.fused.gaps import Moments
from c2st_jax.methods.fused.weight_table import TABLE

# A line of the table has a log weight for each of these numbers of features, and then a slope for each trait.
FEATURE_COUNTS = (1, 2, 10, 300)
KINDS = tuple(dict.fromkeys(kind for kind, _ in TABLE))
# Every statistic gets this much more, for differences unlike any that the table was fitted on.
_LEAST_WEIGHT = 0.002
# Many rows in few columns can show detail finer than the landmarks, and the table is fitted on at most 1,000 rows. So
# from there to four times as many, the weight of the neighbours rises by this much.
_NEIGHBOURS_WEIGHT = 0.1
_MOST_FITTED_ROWS = 1000
_FEW_COLUMNS = 3
# This share of a statistic's weight ignores the pooled rows, since opposite structures cancel in them.
_EVEN_SHARE = 0.2


class Traits(NamedTuple):
    """Each trait runs from 0, for many independent normal rows, to 1."""

    many_features: Array  # in proportion to the rows
    heavy_tails: Array
    light_tails: Array
    clustered: Array  # or near a surface of few dimensions
    correlated: Array
    discrete: Array  # the share of the columns that have ties
    strays: Array
    outlying: Array  # the tails are surely heavy, if only in a few columns


class Shares(NamedTuple):
    """Each field divides a statistic's weight among its places. It sums to 1, or is 0 where it cannot apply."""

    columns: Array
    detailed: Array
    tied: Array
    strays: Array
    correlations: Array
    interactions: Array
    triples: Array


def traits_and_shares(
    basis: Basis, rows: Features[np.ndarray], pooled: Moments, n: Array, m: Array
) -> tuple[Traits, Shares]:
    """Read the traits and the shares off the pooled rows, of which x has n units and y has m."""
    category = basis.category
    d = len(category)
    first, second = basis.pairs
    # A category counts once, however many indicators it has. Their products with each other count for nothing.
    columns = 1 / as_float(add_at(xp.zeros(d, xp.int32), category, 1)[category])
    correlations, interactions, three_way = _dependence(basis, rows, pooled, n + m)
    exclusive = (at(category, first) == at(category, second)) & (correlations < 0)
    pairs = xp.where(exclusive, 0, at(columns, first) * at(columns, second))
    a, b, c = at(category, basis.triples)
    triples = xp.where((a == b) | (a == c) | (b == c), 0, at(columns, basis.triples).prod(0))
    measured = as_float(~basis.two_valued)
    # Tails are fully heavy at twice the normal kurtosis, as the Laplace law's are, and fully light at the uniform's.
    tails = xp.log(basis.kurtosis / 3 + 1e-6)
    heavy, light = (xp.clip(xp.stack([tails / 0.7, tails / -0.5]), 0, 1) * _normalised(measured)).sum(1)
    strays = xp.minimum(basis.gap_sizes, 8) * measured[None]
    # This is the z-score of the total excess kurtosis. That of one normal column has a variance of 24 over the rows.
    excess = ((basis.kurtosis - 3) * measured).sum() * xp.sqrt(as_float(basis.reference_count) / (24 * d))
    traits = Traits(
        many_features=d / (n + m),
        heavy_tails=heavy,
        light_tails=light,
        clustered=_clustering(basis, d),
        correlated=_standing_out(_salience(correlations), pairs, math.comb(d, 2)),
        discrete=(_normalised(columns) * basis.has_ties).sum(),
        strays=(strays.max() - 2.5) / 4,
        outlying=excess / 8,
    )
    detailed = at(columns, basis.detailed)
    shares = Shares(
        columns=_normalised(columns),
        detailed=_normalised(detailed),
        tied=_normalised(at(measured * basis.has_ties, basis.detailed)),
        strays=_favouring(xp.tile(detailed, 2), at(strays.T, basis.detailed).T.ravel() - 3),
        correlations=_favouring(pairs, _salience(correlations)),
        interactions=_favouring(pairs[: len(interactions)], interactions),
        triples=_favouring(triples, three_way),
    )
    return Traits(*xp.clip(xp.stack(traits), 0, 1)), shares


def _dependence(basis: Basis, rows: Features[np.ndarray], pooled: Moments, units: Array) -> tuple[Array, Array, Array]:
    """Return the z-scores of the pairs' correlations, the salience of their interactions, and that of the triples."""
    means = pooled.mean[:, 0]
    first, second = basis.pairs
    scale = xp.sqrt(units / (pooled.variance[:, 0] + 1e-3))
    scores = means[rows.scores]
    correlations = (means[rows.products] - at(scores, first) * at(scores, second)) * scale[rows.products]
    interactions = xp.zeros(0, xp.float32)
    if rows.interactions.size:
        order = rows.interactions.shape[1]
        waves = means[rows.waves[:, :order]]
        if_independent = 2 * at(waves, first)[:, :, None] * at(waves, second)[:, None]
        z = (means[rows.interactions] - if_independent) * scale[rows.interactions]
        interactions = special.logsumexp(_salience(z).reshape(len(first), -1), axis=1) - 2 * math.log(order)
    return correlations, interactions, _salience(means[rows.triples] * scale[rows.triples])


def _clustering(basis: Basis, d: int) -> Array:
    """Measure how much more the distances vary than those between normal rows, whose squares follow a gamma law."""
    near, far = log_gamma_quantiles(d / 2, PAIR_SHARES[[0, -1]]).tolist()
    return 2 * (xp.log(basis.distances[-1] / basis.distances[0]) - (far - near) / 2)


def log_gamma_quantiles(shape: float, shares: np.ndarray) -> np.ndarray:
    """Integrate the density of the logarithm. Importing SciPy's function would double the first call of `auto`."""
    offsets = np.linspace(-8 / shape**0.5 - 25 / shape, 7 / shape**0.5, 2**15)
    density = np.exp(shape * (offsets - np.expm1(offsets)))
    return math.log(shape) + np.interp(shares, (density.cumsum() - density / 2) / density.sum(), offsets)


def _salience(z: Array) -> Array:
    """Return the log Bayes factor of a z-score, for a mean drawn from N(0, 4) against a mean of zero."""
    return 0.4 * z**2 - 0.8


def _standing_out(salience: Array, prior: Array, candidates: int) -> Array:
    """Return the log of the mean Bayes factor over all the candidates, scaled so that a factor of e^5 gives 1."""
    if not salience.size:
        return xp.float32(0)
    return (special.logsumexp(xp.where(prior > 0, salience, -1e4)) - math.log(candidates)) / 5


def _favouring(prior: Array, salience: Array) -> Array:
    """Mix the prior shares with the posterior ones. The cap leaves something for other places when many stand out."""
    boost = xp.exp(xp.minimum(salience, 1 + math.log(max(len(prior), 1))))
    return _EVEN_SHARE * _normalised(prior) + (1 - _EVEN_SHARE) * _normalised(prior * boost)


def _normalised(weights: Array) -> Array:
    return weights / (weights.sum() + 1e-30)


def mix_of_counts(d: int) -> np.ndarray:
    """Return how much each of `FEATURE_COUNTS` counts for d features, by interpolation in log d."""
    return np.array([np.interp(np.log(d), np.log(FEATURE_COUNTS), one) for one in np.eye(len(FEATURE_COUNTS))])


def floored(logits: Array, present: Array | bool = True) -> Array:
    """Turn the logits of the statistics that are present into log weights, with a floor."""
    return xp.log(nn.softmax(xp.where(present, logits, -1e4)) + _LEAST_WEIGHT)


def log_weights(names: Sequence[tuple[str, str]], d: int, units: Array, traits: Traits) -> Array:
    levels, slopes = np.split(np.array([TABLE[name] for name in names], np.float32), [len(FEATURE_COUNTS)], axis=1)
    fitted = floored((levels @ mix_of_counts(d)).astype(np.float32) + matmul(slopes, xp.stack(traits)))
    rises = np.array([_NEIGHBOURS_WEIGHT * (kind == "neighbours" and d <= _FEW_COLUMNS) for kind, _ in names], "f")
    return xp.log(xp.exp(fitted) + rises * xp.clip(xp.log2(units / _MOST_FITTED_ROWS) / 2, 0, 1))
