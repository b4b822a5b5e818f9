"""Independence tests on the correlations between features of x and features of y."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
from jax import Array

from c2st_jax.core.batch import Shape
from c2st_jax.core.fields import pytree
from c2st_jax.core.loops import block_rows, fold_blocks, in_blocks, map_blocks, pad_rows
from c2st_jax.core.method import Outcome
from c2st_jax.core.padded import mean_along
from c2st_jax.core.platform import on_cpu
from c2st_jax.core.primitives import at, map_in_batches, matmul
from c2st_jax.core.random import subkeys
from c2st_jax.core.runners import lax, special, xp
from c2st_jax.core.sizes import Count, as_float, indices, least, mean_of, zero_padding
from c2st_jax.kit.base import BYTES_A_PERMUTATION, report
from c2st_jax.methods.fused.method import EVIDENCE_TOLERANCE, REFERENCE_ROWS, Fused
from c2st_jax.methods.hotelling import Hotelling
from c2st_jax.methods.independence.base import Independence
from c2st_jax.numerics.distances import distance_quantiles, squared_distances
from c2st_jax.numerics.linear import principal_axes, whitener
from c2st_jax.numerics.permutations import EPS, Pairings, draw_pairings, draw_rows, group_means, resampled_pvalue
from c2st_jax.numerics.ranks import midranks_among, normal_scores, rank_cosines, sorted_columns
from c2st_jax.numerics.scaling import whiten
from c2st_jax.numerics.tails import evidence_of_deviate, evidence_of_squares

T = TypeVar("T")

# As many pairings are taken at once as fit in this many floats.
_CPU_CELLS = 2**17
_ACCELERATOR_CELLS = 2**22
# The smooth statistics add up the correlations among this many leading components of each variable.
_ORDERS = np.array([1, 2, 4, 8, 14, 24])
_ORDER_SHARES = np.array([0.15, 0.25, 0.25, 0.17, 0.11, 0.07], np.float32)
# These weights and those shares are heuristics, which change the power and never the level.
_WEIGHTS = {"linear": 3.0, "one pair": 2.0, "all linear": 1.5, "all pairs": 0.5, "spreads": 0.5, "smooth": 5.0}
_MOST_FEATURES = 100  # A variable has at most this many single features.
_MATRIX = (-2, -1)  # These are the axes of one pairing's sums.


@pytree
class CanonicalCorrelations(Independence[Hotelling]):
    """Pillai's (1955) trace is the sum of the squared canonical correlations. It sees linear dependence only."""

    title = "Pillai's trace"

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        if shape.d >= shape.n:
            raise ValueError(
                f"{self.title} needs more rows than the {shape.d} features of x and y together; got "
                f"{shape.n}. Use fewer features, or 'auto'."
            )

    def numpy_seconds(self, shape: Shape) -> float:
        of_pairings = _seconds_of_pairings(shape.n, self.x_width, shape.d - self.x_width, self.method.permutations)
        return of_pairings + 3e-10 * shape.d**2 * (shape.d + shape.n)

    def test_pairs(self, key: Array, x: Array, y: Array, count: Count) -> Outcome:
        of_x, of_y = (whiten(rows, count).rows for rows in (x, y))
        pairings = draw_pairings(key, count, len(x), self.method.permutations, self.group)
        traces = _over_pairings(pairings, of_x, of_y, lambda sums: (sums**2).sum(_MATRIX))
        tolerance = 64 * EPS * (1 + xp.sqrt(traces[0]))
        return report(traces[0], resampled_pvalue(xp.sqrt(traces), tolerance, pairings.permutations), {})


@pytree
class FusedIndependence(Independence[Fused]):
    """`auto` fuses, as `Fused` does, the correlations of single features and of smooth functions of each variable."""

    compile_seconds = 2.5

    def memory(self, shape: Shape) -> int:
        of_rows = 4 * (shape.n + shape.m) * (12 * shape.d + 8 * int(_ORDERS[-1]))
        return of_rows + 2**26 + (BYTES_A_PERMUTATION + 4 * self.group) * self.method.permutations

    def numpy_seconds(self, shape: Shape) -> float:
        p, q = (min(6 * d, _MOST_FEATURES) + _ORDERS[-1] for d in (self.x_width, shape.d - self.x_width))
        of_features = 2e-7 * shape.n * shape.d + 1e-9 * min(self.method.landmarks, shape.n) ** 3
        return of_features + _seconds_of_pairings(shape.n, p, q, self.method.permutations)

    def test_pairs(self, key: Array, x: Array, y: Array, count: Count) -> Outcome:
        x_key, y_key, null_key = subkeys(key, 3)
        of_x, of_y = _expand(x_key, x, count, self.method.landmarks), _expand(y_key, y, count, self.method.landmarks)
        pairings = draw_pairings(null_key, count, len(x), self.method.permutations, self.group)
        families = _single_evidence(pairings, of_x, of_y)
        families["smooth"] = _smooth_evidence(pairings, of_x.smooth, of_y.smooth)
        total = sum(_WEIGHTS[kind] for kind in families)
        fused = special.logsumexp(xp.stack([families[kind] + math.log(_WEIGHTS[kind] / total) for kind in families]), 0)
        return report(fused[0], resampled_pvalue(fused, EVIDENCE_TOLERANCE, pairings.permutations), {})


class _Expansion(NamedTuple):
    single: Array  # `d` normal scores, then other functions of single columns
    smooth: Array  # uncorrelated, the smoothest first
    d: int
    has_squares: bool


def _expand(key: Array, rows: Array, count: Count, landmarks: int) -> _Expansion:
    """Expand one variable into features with mean 0, and variance 1 or 0."""
    # Rows that define features stand out in them. If x and y chose the same rows, that would pass for dependence.
    chosen, references = draw_rows(key, count, len(rows), REFERENCE_ROWS)
    ranks = midranks_among(sorted_columns(at(rows, chosen), references), references, rows)
    scores = _standardised(normal_scores(ranks).T, count)
    if len(ranks) == 1:
        waves = _standardised(rank_cosines(ranks, _ORDERS[-1])[0].T, count)
        # Ties make the cosines collinear. The ridge then silences the later ones.
        ridge = 1e-3 * xp.eye(waves.shape[1], dtype=xp.float32)
        smooth = matmul(waves, whitener(matmul(waves.T, waves) / as_float(count) + ridge).T)
    else:
        smooth = _kernel_components(scores, count, chosen, landmarks)
    if len(ranks) > _MOST_FEATURES:
        # Projections onto single rows keep what the features share, at a bounded cost.
        onto = pad_rows(zero_padding(at(scores, chosen[:_MOST_FEATURES]), count), _MOST_FEATURES)
        scores = _standardised(matmul(scores, onto.T), count)
    d = scores.shape[1]
    single = [scores, scores**2] if 2 * d <= _MOST_FEATURES else [scores]
    if 1 < len(ranks) <= 8:  # The scores and their squares already stand for the first two cosines.
        single.append(rank_cosines(ranks, 6)[:, 2:].reshape(-1, len(rows)).T)
    return _Expansion(_standardised(xp.concatenate(single, axis=1), count), smooth, d, len(single) > 1)


def _standardised(columns: Array, count: Count) -> Array:
    centred = zero_padding(columns - mean_of(columns, count)[None], count)
    return centred * lax.rsqrt(mean_of(centred**2, count)[None] + 1e-5)


def _kernel_components(points: Array, count: Count, chosen: Array, landmarks: int) -> Array:
    """Return the leading principal components of Gaussian kernels around the first of the `chosen` rows."""
    centres, references = at(points, chosen[:landmarks]), least(count, len(chosen))
    bandwidth = 0.7 * distance_quantiles(centres, count, 0.25)  # This is a heuristic.

    def kernels(rows: Array) -> Array:
        values = xp.exp(-0.5 * squared_distances(rows, centres) / bandwidth**2)
        return xp.where((indices(len(centres)) < count)[None], values, 0)

    reference = kernels(at(points, chosen))
    means = mean_of(reference, references)[None]
    axes = principal_axes(zero_padding(reference - means, references))[1][:, ::-1][:, : _ORDERS[-1]]
    components = map_blocks(lambda rows: matmul(kernels(rows) - means, axes), points, 1024, count, axes.shape[1:])
    return _standardised(components, count)


def _single_evidence(pairings: Pairings, of_x: _Expansion, of_y: _Expansion) -> dict[str, Array]:
    """Return, for each family of statistics of the single features, its evidence under each pairing."""
    scale = _deviate_scale(pairings, of_x.single, of_y.single)
    p, q = of_x.d, of_y.d

    def summarise(sums: Array) -> dict[str, Array]:
        z = scale * sums
        linear = z[..., :p, :q]
        families = {"linear": _mean_evidence(linear), "one pair": _mean_evidence(z)}
        if p * q > 1:
            families |= {"all linear": (linear**2).sum(_MATRIX), "all pairs": (z**2).sum(_MATRIX)}
            if of_x.has_squares and of_y.has_squares:
                families["spreads"] = z[..., p : 2 * p, q : 2 * q].sum(_MATRIX)
        return families

    families = _over_pairings(pairings, of_x.single, of_y.single, summarise)
    if "all linear" in families:
        for kind, terms in ("all linear", p * q), ("all pairs", of_x.single.shape[1] * of_y.single.shape[1]):
            families[kind] = evidence_of_squares(families[kind], terms, pairings.permutations + 1)
    if "spreads" in families:  # Its terms are correlated, so the pairings standardise it.
        spreads = families["spreads"]
        families["spreads"] = evidence_of_deviate(
            spreads * lax.rsqrt(mean_along(spreads**2, pairings.permutations + 1) + 1e-3)
        )
    return families


def _mean_evidence(z: Array) -> Array:
    return special.logsumexp(evidence_of_deviate(z), _MATRIX) - math.log(math.prod(z.shape[-2:]))


def _smooth_evidence(pairings: Pairings, of_x: Array, of_y: Array) -> Array:
    """Fuse the smooth tests of each pair of orders. For two columns they resemble Kallenberg and Ledwina's (1999)."""
    scale = _deviate_scale(pairings, of_x, of_y)
    in_x, in_y = ((np.arange(features.shape[1]) < _ORDERS[:, None]).astype(np.float32) for features in (of_x, of_y))
    squares = _over_pairings(pairings, of_x, of_y, lambda sums: matmul(matmul(in_x, (scale * sums) ** 2), in_y.T))
    terms = np.outer(_ORDERS, _ORDERS).astype(np.float32)[..., None]
    evidence = evidence_of_squares(xp.moveaxis(squares, 0, -1), terms, pairings.permutations + 1)
    return special.logsumexp(evidence + np.log(np.outer(_ORDER_SHARES, _ORDER_SHARES))[..., None], (0, 1))


def _deviate_scale(pairings: Pairings, of_x: Array, of_y: Array) -> Array:
    """Return the factors that give the sums of products a variance of 1."""
    count, group = pairings.rows, pairings.group
    scale = xp.sqrt(as_float(count - 1)) / as_float(count)
    if group == 1:
        return scale

    def intraclass_correlations(features: Array) -> Array:
        between = mean_of(group_means(features, group) ** 2, count // group)
        return xp.clip((group * between - 1) / (group - 1), 0, 1)

    # Groups inflate the variance by this design effect (Moulton, 1986).
    return scale * lax.rsqrt(1 + (group - 1) * xp.outer(intraclass_correlations(of_x), intraclass_correlations(of_y)))


def _over_pairings(pairings: Pairings, of_x: Array, of_y: Array, summarise: Callable[[Array], T]) -> T:
    """Summarise the (p, q) sums of products of (rows, p) and (rows, q) features, and stack that over the pairings."""
    size = block_rows(len(of_x), cpu=512, accelerator=2**14)
    blocks = in_blocks(zero_padding(of_x, pairings.rows), size)

    def of_pairing(pairing: tuple[Array, Array]) -> T:
        def add(block: Array, sums: Array) -> Array:
            partners = pairings.partners(pairing[0][..., None], pairing[1][..., None], block * size + indices(size))
            return sums + matmul(blocks[block].T, at(of_y, partners))

        start = xp.zeros((of_x.shape[1], of_y.shape[1]), xp.float32)
        return summarise(fold_blocks(add, start, pairings.rows, size, len(of_x)))

    batch = (_CPU_CELLS if on_cpu() else _ACCELERATOR_CELLS) // (max(size, of_x.shape[1]) * of_y.shape[1])
    return map_in_batches(of_pairing, (pairings.order, pairings.shift), batch)


def _seconds_of_pairings(rows: int, p: int, q: int, permutations: int) -> float:
    """Estimate the time of `_over_pairings` on NumPy."""
    return permutations * (rows * (1e-8 + 2e-10 * q + 2e-11 * p * q) + 3e-9 * p * q)
