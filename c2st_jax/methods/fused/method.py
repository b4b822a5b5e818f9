"""The fused test as a method: its p-value, its witness, its findings and its effect size.

`features` makes features of the pooled rows, and `gaps` compares their means under every relabelling. `families` turns
the gaps into statistics, and `weights` divides the level among those.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Self

import numpy as np
from jax import Array

from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.designs import ALL_SCHEMES
from c2st_jax.core.fields import BOOLEAN, at_least, pytree, static
from c2st_jax.core.limits import MOST_LANDMARKS
from c2st_jax.core.loops import map_blocks
from c2st_jax.core.method import Details, Outcome
from c2st_jax.core.padded import Size, mean_along
from c2st_jax.core.primitives import at, gradient, matmul
from c2st_jax.core.protocols import Finding
from c2st_jax.core.random import subkeys
from c2st_jax.core.runners import special, xp
from c2st_jax.core.sizes import Count, as_float, indices
from c2st_jax.kit.base import ResamplingMethod, report, row_counts, without_gradient
from c2st_jax.methods.fused.families import UNUSED, Members, Rows, gather_evidence
from c2st_jax.methods.fused.features import Basis, coordinates, feature_count, feature_rows, featurise, fit_basis
from c2st_jax.methods.fused.gaps import (
    BINS,
    BLOCK_ROWS,
    MOST_COLUMNS,
    Deviates,
    Gaps,
    gap_scale,
    measure_gaps,
    uneven_evidence,
)
from c2st_jax.methods.fused.weights import KINDS, Shares, Traits, log_weights, traits_and_shares
from c2st_jax.numerics.distances import squared_distances
from c2st_jax.numerics.permutations import contrasting, draw_rows, over_samples, resampled_pvalue
from c2st_jax.numerics.scaling import aligned
from c2st_jax.numerics.tails import evidence_of_squares

# The features are fitted to at most this many pooled rows.
REFERENCE_ROWS = 4095
_SCORING_ROWS = 256
# Rounding moves the evidence, which is a logarithm, by less than this.
EVIDENCE_TOLERANCE = 1e-3
# Beyond this effect size the samples hardly overlap, and only a column's own mean can say how far apart they are.
_MOST_INFERRED = 4.0
# Explanations look at the difference shrunk to about this much evidence, where no one family drowns the rest.
_EXPLAINED_EVIDENCE = 20.0


class FusedWitness(NamedTuple):
    """The witness holds the slope of the evidence in each feature, and anchor rows for a density ratio."""

    basis: Basis
    slopes: Array
    means: Array
    anchors: Array
    sides: Array  # (2, anchors): whether each is a row of y, and of x


class Survey(NamedTuple):
    """A survey is all that is measured of a batch before any statistic is formed."""

    chosen: Array  # the reference rows' places in the batch
    basis: Basis
    layout: Rows
    gaps: Gaps
    deviates: Deviates
    traits: Traits
    shares: Shares

    def with_observed(self, observed: Array) -> Self:
        """Return the survey that these gaps would give, beside the same relabellings."""
        gaps = self.gaps._replace(gaps=xp.concatenate([observed[:, None], self.gaps.gaps[:, 1:]], axis=1))
        return self._replace(gaps=gaps, deviates=gaps.deviates(self.layout))

    def unweighted(self) -> Members:
        return gather_evidence(self.deviates, self.basis, self.layout, self.shares)

    def weighted(self) -> Members:
        members = self.unweighted()
        d, (n, m) = len(self.layout.scores), self.gaps.units
        weights = at(log_weights(members.names, d, n + m, self.traits), members.statistic)
        return members._replace(evidence=members.evidence + weights[:, None], log_shares=members.log_shares + weights)


@pytree
class Fused(ResamplingMethod):
    """The default test, `auto`: many families of statistics, fused into one and calibrated by permutation.

    The families look at each feature's location, spread, tails, shape, ties and stray rows, at pairs and triples
    of features, at all the features together, at how far out and how isolated the rows are, at near neighbours, and
    at the density. Each gives a rough p-value p_k, and with fitted weights w_k the statistic is about

        log sum_k (w_k / p_k),

    which is minus the logarithm of their weighted harmonic mean. Neither the families nor their weights depend on the
    labels. So no row is spent on training, and the p-value is exact. Time and memory are linear in the rows.

    Attributes:
        landmarks: the pooled rows around which kernels measure the density.
        explains: whether to fit the witness too. `explain()` sets this for itself.
        permutations: how many times the labels are redrawn for a resampled p-value.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = np.random.default_rng(0).normal([0, 1], size=(100, 2)).T
        >>> cj.two_sample_test(x, y, cj.methods.Fused(), rng=0).pvalue
        0.001

    References:
        It builds on MMD-FUSE (Biggs, Schrab and Gretton, 2023), which fuses kernels without a split.
    """

    title = "the fused test"
    revision = 5
    compile_seconds = 5.0
    schemes = ALL_SCHEMES

    landmarks: int = static(default=192, rule=at_least(8, MOST_LANDMARKS))
    explains: bool = static(default=False, rule=BOOLEAN)

    def memory(self, shape: Shape) -> int:
        by_stratum = 2 * BINS * min(shape.d, MOST_COLUMNS) if shape.design.large_strata else 0
        features = feature_count(shape.d, self.landmarks) + by_stratum
        cells = features * (self.permutations + max(BLOCK_ROWS, shape.group))
        # A GPU's eigensolver takes a workspace that the compiler does not see. The 96 allows 8 times each matrix.
        of_kernels = (80 + 96) * min(self.landmarks, REFERENCE_ROWS, shape.n + shape.m) ** 2
        return super().memory(shape) + 20 * cells + of_kernels

    def numpy_seconds(self, shape: Shape) -> float:
        rows, landmarks = shape.n + shape.m, min(self.landmarks, shape.n + shape.m)
        a_feature = rows * (5e-9 + 2e-11 * (self.permutations / shape.group + shape.d / 20)) + 3e-8 * self.permutations
        a_survey = feature_count(shape.d, landmarks) * a_feature + 1e-9 * landmarks**2 * (landmarks + rows / 20)
        return super().numpy_seconds(shape) + a_survey * int(shape.design.contrasts)

    def for_witness(self, shape: Shape) -> Self:
        return dataclasses.replace(self, explains=True, permutations=199)  # The draws also scale the families.

    def score(self, model: FusedWitness, rows: Array, count: Count | None = None) -> Array:
        """Return the mix of features along which the evidence grows fastest, plus a smooth log density ratio.

        The second term singles out rows where the other sample has none.
        """
        basis = model.basis

        def of_block(rows: Array) -> Array:
            near = -0.25 * squared_distances(model.anchors, coordinates(basis, rows)) / basis.bandwidths[-1] ** 2
            in_y, in_x = (special.logsumexp(near, 0, b=(side / side.sum())[:, None]) for side in as_float(model.sides))
            ratio = xp.where(model.sides.any(1).all(), in_y - in_x, 0)
            return matmul(model.slopes, featurise(basis, rows) - model.means) + xp.arcsinh(ratio / 4) * 4

        return map_blocks(of_block, rows, _SCORING_ROWS, count)

    def findings(self, details: Details, features: Sequence[Hashable]) -> list[Finding]:
        def where(kind: str, place: int) -> str:
            if kind in ("location", "spread", "tails", "shape", "ties", "outliers"):
                return str(features[place])
            if kind in ("correlation", "interaction", "three-way"):
                partners = details["feature_triples" if kind == "three-way" else "feature_pairs"][:, place]
                return " with ".join(str(features[i]) for i in sorted(partners))
            if kind == "principal axes":
                loadings = details["model"].basis.axes[:, place]
                return "mostly " + ", ".join(str(features[i]) for i in _largest(loadings))
            if kind == "density":
                return f"at a scale of {details['bandwidths'][place]:.2g} standard deviations"
            return "across the columns" if len(features) > 1 else str(features[0])

        uneven = np.asarray(details.get("uneven_shares", ()))
        kinds = zip(KINDS, details["evidence_share"] * (1 - uneven.sum()), details["strongest_place"], strict=True)
        findings = [Finding(kind, float(share), where(kind, place)) for kind, share, place in kinds if place >= 0]
        if len(uneven):
            column = str(features[int(uneven.argmax())]) if len(uneven) == len(features) else "across the columns"
            findings.append(Finding("stratum by stratum", float(uneven.sum()), column))
        return findings

    def _surveyor(self, key: Array, batch: Batch) -> Callable[[Batch], Survey]:
        """Learn from the pooled rows once, and return a function that surveys this batch with any sample chosen."""
        reference_key, null_key = subkeys(key, 2)
        chosen, count = draw_rows(reference_key, batch.total, batch.capacity, REFERENCE_ROWS)
        basis = fit_basis(batch, at(batch.rows, chosen), count, self.landmarks)
        layout = feature_rows(basis)

        def survey(labelled: Batch) -> Survey:
            gaps = measure_gaps(null_key, basis, layout, labelled, self.permutations)
            traits, shares = traits_and_shares(basis, layout, gaps.pooled, *gaps.units)
            return Survey(chosen, basis, layout, gaps, gaps.deviates(layout), traits, shares)

        return survey

    def test(self, key: Array, batch: Batch) -> Outcome:
        batch = without_gradient(batch, self.title)
        details: Details = {"rows_used": row_counts(*batch.counts)}
        if not batch.design.one_contrast:
            fused = _among_several(self._surveyor(key, batch), batch, self.permutations + 1)
            return report(fused[0], resampled_pvalue(fused, EVIDENCE_TOLERANCE, self.permutations), details)
        batch = aligned(batch)
        survey = self._surveyor(key, batch)(batch)
        # This is minus the logarithm of the weighted harmonic mean of the p-values (Wilson, 2019).
        fused = special.logsumexp(survey.weighted().evidence, axis=0)
        details["effect_size"] = _effect_size(batch, survey)
        if self.explains:
            details |= _explanation(batch, survey, fused[0], details["effect_size"])
        if survey.gaps.by_stratum is not None:
            uneven = uneven_evidence(survey.gaps.by_stratum, survey.gaps.draws)
            fused = xp.logaddexp(fused, special.logsumexp(uneven, axis=0))
            if self.explains:
                details["uneven_shares"] = xp.exp(uneven[:, 0] - fused[0])
        return report(fused[0], resampled_pvalue(fused, EVIDENCE_TOLERANCE, self.permutations), details)


def _among_several(survey: Callable[[Batch], Survey], batch: Batch, draws: Size) -> Array:
    """Give half of the level to one sample that stands out from the rest, and half to many that differ a little."""
    samples = as_float(batch.design.contrasts)

    def of_sample(sample: Array) -> tuple[Array, Array, Array]:
        members = survey(contrasting(batch, sample)).weighted()
        log_shares = members.log_shares
        unweighted = xp.where(log_shares[:, None] > UNUSED / 2, members.evidence - log_shares[:, None], 0)
        return special.logsumexp(members.evidence, axis=0), unweighted, log_shares

    def combine(a: tuple[Array, Array, Array], b: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        return xp.logaddexp(a[0], b[0]), a[1] + b[1], a[2] + b[2]

    of_one, summed, log_shares = over_samples(batch, of_sample, combine)
    # A sum of -log p is Fisher's combination, which has two degrees of freedom for each sample.
    combined = evidence_of_squares(summed, 2 * samples, draws)
    of_many = special.logsumexp(combined + log_shares[:, None] / samples, axis=0)
    return xp.logaddexp(of_one - xp.log(samples), of_many) - np.float32(np.log(2))


def _explanation(batch: Batch, survey: Survey, evidence: Array, effect: Array) -> Details:
    """Return the witness, whose slopes are the gradient of the evidence in the gaps, and what `findings` reads."""
    basis, gaps, anchors = survey.basis, survey.gaps, survey.chosen[:BLOCK_ROWS]

    kept = _EXPLAINED_EVIDENCE / xp.maximum(evidence, _EXPLAINED_EVIDENCE)
    shrunk = xp.sqrt(kept) * gaps.gaps[:, 0]
    # The neighbours' statistic is a square that no gap holds, so it is shrunk apart, toward its null mean.
    usual = mean_along(gaps.neighbours, gaps.draws)
    near = xp.concatenate([usual + kept * (gaps.neighbours[:, :1] - usual), gaps.neighbours[:, 1:]], axis=1)
    survey = survey._replace(gaps=gaps._replace(neighbours=near))
    slopes = gradient(
        lambda observed: special.logsumexp(survey.with_observed(observed).weighted().evidence[:, 0]), shrunk
    )
    shares, places = _by_kind(survey.with_observed(shrunk).weighted())
    # A log density ratio's means in the two samples differ by about the squared effect size.
    gain = xp.clip(effect**2, 0.1, 4) / (gap_scale(*gaps.units) * matmul(slopes, gaps.gaps[:, 0]) + 1e-12)
    is_y = anchors >= batch.n
    sides = xp.stack([is_y, ~is_y]) & (indices(len(is_y)) < batch.total)[None]
    points = coordinates(basis, at(batch.rows, anchors))
    return {
        "model": FusedWitness(basis, gain * slopes, gaps.pooled.mean, points, sides),
        "evidence_share": shares,
        "strongest_place": places,
        "bandwidths": basis.bandwidths,
        "feature_pairs": basis.pairs,
        "feature_triples": basis.triples,
    }


def _largest(values: np.ndarray) -> list[int]:
    """Return the places of up to three values that are near the largest in size."""
    sizes = np.abs(values)
    return sorted(i for i in np.argsort(-sizes)[:3] if not sizes[i] < sizes.max() / 3)


def _by_kind(members: Members) -> tuple[Array, Array]:
    """Return each kind's share of the observed evidence, and its strongest place, or -1 where it is not in use."""
    kinds = np.array([KINDS.index(kind) for kind, _ in members.names])[members.statistic]
    evidence = xp.where(np.arange(len(KINDS))[:, None] == kinds[None], members.evidence[None, :, 0], -xp.inf)
    places = xp.where(evidence.max(1) > UNUSED / 2, members.place[evidence.argmax(1)], -1)
    return xp.exp(evidence - special.logsumexp(evidence)).sum(1), places


def _effect_size(batch: Batch, survey: Survey) -> Array:
    """Return how far apart the samples are, in standard deviations within a sample. Both samples count equally."""
    # It is the largest of three distances, each less what chance gives: one column's shift, the Mahalanobis distance,
    # and the shift of a normal law for which the label would explain as much of some feature's variance.
    gaps, layout = survey.gaps, survey.layout
    squares, squared_gaps = survey.deviates.z**2, (gaps.gaps[:, 0] * gap_scale(*gaps.units)) ** 2
    beyond_chance = _share_beyond_chance(squares[:, 0], squares.max(0), gaps.draws)
    of_columns = (_squared_column_shifts(batch) * at(beyond_chance, layout.scores)).max()
    explained = beyond_chance * squared_gaps / (squared_gaps + 4 * gaps.within)
    of_axes = at(squares, layout.axes).sum(0)
    jointly = at(squared_gaps / gaps.within, layout.axes).sum() * _share_beyond_chance(of_axes[0], of_axes, gaps.draws)
    of_means = xp.sqrt(xp.maximum(of_columns, xp.minimum(jointly, _MOST_INFERRED**2)))
    return xp.maximum(of_means, xp.interp(explained.max(), *_normal_shifts()))


def _share_beyond_chance(observed: Array, relabelled: Array, draws: Size) -> Array:
    others, count = relabelled[1:], draws - 1
    mean = mean_along(others, count)
    spread = xp.sqrt(mean_along((others - mean) ** 2, count))
    return xp.maximum(1 - (mean + 2 * spread)[0] / (observed + 1e-12), 0)


def _squared_column_shifts(batch: Batch) -> Array:
    """Return Cohen's d, squared. It is 0 for a column with no spread to measure by."""
    x_mean, y_mean = batch.means(batch.rows)
    within = batch.means((batch.rows - xp.where(batch.is_x[:, None], x_mean[None], y_mean[None])) ** 2).mean(0)
    gaps = y_mean - x_mean
    if batch.design.stratified:
        units, strata = batch.units(), batch.strata()
        gaps = matmul(strata.contrast(units.is_x[:, None])[:, 0], strata.centred(units.rows)) / strata.information
    shifts = gaps**2 / within
    return xp.where(shifts < 1e10, shifts, 0)  # Past this, the spread is only rounding.


def _normal_shifts() -> tuple[np.ndarray, np.ndarray]:
    """Return the most of any feature's variance that the label explains when a normal law shifts, and the shifts."""
    shifts = _MOST_INFERRED * np.linspace(0, 1, 48) ** 2
    points, weights = np.polynomial.hermite_e.hermegauss(64)
    log_odds = shifts[:, None] * (points + shifts[:, None] / 2)
    return (np.tanh(log_odds / 2) ** 2 @ weights / weights.sum()).astype(np.float32), shifts.astype(np.float32)
