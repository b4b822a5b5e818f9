"""How much of the level each statistic of the fused test gets. Weights change the power, and never the level.

Structure that only one sample has, such as a dependence or a few stray rows, shows in the pooled rows too. `describe`
reads the pooled rows for their `Traits`, and for the `Shares` of each statistic's places. `log_weights` then weighs the
statistics by a softmax of a linear function of the traits, whose coefficients are fitted to simulations and kept in
`weight_table`. The other constants are heuristics.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from c2st_jax.core.primitives import add_at, at, matmul
from c2st_jax.core.runners import lax, nn, special, xp
from c2st_jax.core.sizes import as_float, indices
from c2st_jax.methods.fused.features import PAIR_SHARES, Basis, Features
from c2st_jax.methods.fused.gaps import Moments
from c2st_jax.methods.fused.weight_table import TABLE

# A line of the table has a log weight for each of these numbers of features, and then a slope for each trait.
FEATURE_COUNTS = (1, 2, 5, 20, 100)
KINDS = tuple(dict.fromkeys(kind for kind, _ in TABLE))
# Every statistic gets this much more, for differences unlike any that the table was fitted on.
_LEAST_WEIGHT = 0.003
# `favouring_means` adds these weights.
_MEAN_WEIGHTS = {("location", "value"): 0.2, ("location", "score"): 0.1, ("all locations", "whitened"): 0.2}
# This share of a statistic's weight ignores the pooled rows, since opposite structures cancel in them.
_EVEN_SHARE = 0.2
# The series for a Gaussian copula is cut after this many powers of the correlation.
_COPULA_TERMS = 8


class Traits(NamedTuple):
    """Each trait runs from 0, for many independent normal rows, to 1."""

    few_rows: Array
    many_features: Array  # in proportion to the rows
    heavy_tails: Array
    light_tails: Array
    skewed: Array
    clustered: Array  # or near a surface of few dimensions
    strays: Array
    correlated: Array
    curved: Array  # two features depend in a way that their correlation does not explain
    three_way: Array


class Shares(NamedTuple):
    """Each field divides a statistic's weight among its places. It sums to 1, or is 0 where it cannot apply."""

    columns: Array
    tied_columns: Array
    strays: Array
    correlations: Array
    interactions: Array
    triples: Array
    landmarks: Array


def traits_and_shares(
    basis: Basis, rows: Features[np.ndarray], pooled: Moments, n: Array, m: Array
) -> tuple[Traits, Shares]:
    """Read the traits and the shares off the pooled rows, of which x has n units and y has m."""
    category = basis.category
    d = len(category)
    first, second = basis.pairs
    # A category counts once, however many indicators it has. Their products with each other count for nothing.
    columns = 1 / as_float(add_at(xp.zeros(d, xp.int32), category, 1)[category])
    correlations, curved, three_way = _dependence(basis, rows, pooled, n + m)
    exclusive = (at(category, first) == at(category, second)) & (correlations < 0)
    pairs = xp.where(exclusive, 0, at(columns, first) * at(columns, second))
    a, b, c = at(category, basis.triples)
    triples = xp.where((a == b) | (a == c) | (b == c), 0, at(columns, basis.triples).prod(0))
    measured = as_float(~basis.two_valued)
    skewness, kurtosis = basis.moments
    # Tails are fully heavy at twice the normal kurtosis, as the Laplace law's are, and fully light at the uniform's.
    tails = xp.log(kurtosis / 3 + 1e-6)
    shapes = (xp.clip(xp.stack([tails / 0.7, tails / -0.5, xp.abs(skewness)]), 0, 1) * _normalised(measured)).sum(1)
    strays = xp.minimum(basis.gap_sizes, 8) * measured[None]
    traits = Traits(
        few_rows=xp.log(250 * (n + m) / (n * m)) / math.log(25),  # This is 0 at 500 rows a sample, and 1 at 20.
        many_features=d / (n + m),
        heavy_tails=shapes[0],
        light_tails=shapes[1],
        skewed=shapes[2],
        clustered=_clustering(basis, d),
        strays=(strays.max() - 2.5) / 4,
        correlated=_standing_out(_salience(correlations), pairs, math.comb(d, 2)),
        curved=_standing_out(curved, pairs[: len(curved)], math.comb(d, 2)),
        three_way=_standing_out(three_way, triples, math.comb(d, 3)),
    )
    shares = Shares(
        columns=_normalised(columns),
        tied_columns=_normalised(measured * basis.has_ties),
        strays=_favouring(xp.tile(columns, 2), strays.ravel() - 3),
        correlations=_favouring(pairs, _salience(correlations)),
        interactions=_favouring(pairs[: len(curved)], curved),
        triples=_favouring(triples, three_way),
        landmarks=_normalised(as_float(indices(len(basis.landmarks)) < basis.landmark_count)),
    )
    return Traits(*xp.clip(xp.stack(traits), 0, 1)), shares


def _dependence(basis: Basis, rows: Features[np.ndarray], pooled: Moments, units: Array) -> tuple[Array, Array, Array]:
    """Return the z-scores of the pairs' correlations, the salience of their other dependence, and that of triples."""
    means = pooled.mean[:, 0]
    first, second = basis.pairs
    scale = xp.sqrt(units / (pooled.variance[:, 0] + 1e-3))
    scores = means[rows.scores[0]]
    # These variances are of rows, whereas the pooled ones are of groups.
    variances = xp.maximum(means[rows.squares[0]] - scores**2, 0) + 1e-5
    covariance = means[rows.products] - at(scores, first) * at(scores, second)
    curved = xp.zeros(0, xp.float32)
    if rows.interactions.size:
        # The waves' covariances are compared with those of a Gaussian copula of the same correlation.
        order = rows.interactions.shape[1]
        correlation = xp.clip(covariance * lax.rsqrt(at(variances, first) * at(variances, second)), -1, 1)
        powers = xp.stack([correlation ** (term + 1) for term in range(_COPULA_TERMS)], axis=1)
        waves = means[rows.waves[:, :order]]
        terms = rows.interactions.reshape(len(first), -1)
        if_independent = (2 * at(waves, first)[:, :, None] * at(waves, second)[:, None]).reshape(terms.shape)
        z = (means[terms] - if_independent - matmul(powers, _copula_series(order))) * scale[terms]
        curved = special.logsumexp(_salience(z), axis=1) - 2 * math.log(order)
    return covariance * scale[rows.products], curved, _salience(means[rows.triples] * scale[rows.triples])


def _copula_series(order: int) -> np.ndarray:
    """Return a Gaussian copula's covariances of rank cosines, as a (terms, order^2) power series in its correlation."""
    ranks = (np.arange(4096) + 0.5) / 4096
    terms = np.arange(1, _COPULA_TERMS + 1)
    scores = list(map(statistics.NormalDist().inv_cdf, ranks.tolist()))
    hermite = np.polynomial.hermite_e.hermevander(scores, _COPULA_TERMS).T[1:] / np.sqrt(np.cumprod(terms))[:, None]
    loadings = hermite @ (2**0.5 * np.cos(np.pi * np.outer(ranks, np.arange(1, order + 1)))) / len(ranks)
    # By Mehler's formula, term t is the product of the two cosines' coefficients of the t-th Hermite polynomial.
    return np.einsum("ta,tb->tab", loadings, loadings).reshape(len(terms), -1).astype(np.float32)


def _clustering(basis: Basis, d: int) -> Array:
    """Measure how much more the distances vary than those between normal rows, whose squares follow a gamma law."""
    near, far = log_gamma_quantiles(d / 2, PAIR_SHARES[[0, -1]]).tolist()
    return 2 * (xp.log(basis.bandwidths[-1] / basis.bandwidths[0]) - (far - near) / 2)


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


def log_weights(names: Sequence[tuple[str, str]], d: int, traits: Traits) -> Array:
    levels, slopes = np.split(np.array([TABLE[name] for name in names], np.float32), [len(FEATURE_COUNTS)], axis=1)
    return floored((levels @ mix_of_counts(d)).astype(np.float32) + matmul(slopes, xp.stack(traits)))


def favouring_means(weights: Array, names: Sequence[tuple[str, str]]) -> Array:
    """Pairs, strata and several samples mostly come from experiments, where a treatment moves a mean."""
    return xp.log(xp.exp(weights) + np.array([_MEAN_WEIGHTS.get(name, 0) for name in names], np.float32))
