"""The fused test, `auto`."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import logsumexp

from c2st_jax.core import Outcome, Shape, pytree, static
from c2st_jax.methods.base import BaseMethod, report, row_counts
from c2st_jax.methods.fused_evidence import KINDS, SINGLE_FEATURE_KINDS, fuse, largest_excess, weighted_evidence
from c2st_jax.methods.fused_features import (
    Basis,
    Features,
    coordinates,
    feature_count,
    feature_pairs,
    featurise,
    fit_basis,
)
from c2st_jax.numerics.control import map_blocks, matmul
from c2st_jax.numerics.distances import squared_distances
from c2st_jax.numerics.permutations import fold_relabellings, resampled_pvalue
from c2st_jax.numerics.rules import BOOLEAN, at_least, one_of
from c2st_jax.numerics.shuffles import choose
from c2st_jax.numerics.units import Units
from c2st_jax.numerics.words import subkeys

_REFERENCE_ROWS, _BLOCK_ROWS = 4095, 1024
# Explanations look at the difference shrunk to about this much evidence, where no one family drowns the rest.
_EXPLAINED_EVIDENCE = 20.0


class Moments(NamedTuple):
    """Over all the groups: the features' sums under each relabelling, in all, and of their squares."""

    relabelled: Features
    totals: Features
    squares: Features
    kernel_products: Array


@pytree
class Fused(BaseMethod):
    """Many families of statistics, fused into one and calibrated on one set of permutations.

    The families look at each feature's location, spread, tails and shape, at correlations, at principal
    axes, and at the density through kernels of four widths around `landmarks` pooled rows. None is tuned
    on the labels, so no row is spent on training and the p-value is exact. Time and memory are linear in
    the rows. The statistic is about -log of a weighted harmonic mean of the families' p-values.
    `explains=True` also fits the witness, which `explain()` does for itself.

    >>> Fused(permutations=9999).landmarks
    192
    """

    title = "the fused test"

    landmarks: int = static(default=192, rule=at_least(8))
    explains: bool = static(default=False, rule=BOOLEAN)
    null: str = static(default="permutation", rule=one_of("permutation", "auto"))

    def memory(self, shape: Shape) -> int:
        cells = feature_count(shape.d, self.landmarks) * (self.permutations + max(_BLOCK_ROWS, shape.group))
        return super().memory(shape) + 20 * cells

    def for_witness(self, shape: Shape) -> Self:
        return dataclasses.replace(self, explains=True, permutations=199)  # these also scale the families

    def restore(self, details: dict[str, Any], units: Units) -> dict[str, Any]:
        return details | {"region": units.to_user(details["region"])} if "region" in details else details

    def witness(self, details: dict[str, Any], z: Array) -> Array:
        """The mix of features along which the evidence grows fastest, plus a smooth log density ratio.

        Positive is like y. The second term singles out rows where the other sample has none.
        """
        if "model" not in details:
            raise ValueError("The witness is fitted only on request. Run Fused(explains=True).")
        basis, slopes, means, (anchors, is_y) = details["model"]

        def of_block(rows: Array) -> Array:
            terms = jax.tree.map(lambda f, slope, mean: slope * (f - mean), featurise(basis, rows), slopes, means)
            near = -0.25 * squared_distances(anchors, coordinates(basis, rows)) / basis.bandwidths[-1] ** 2
            in_y, in_x = (logsumexp(near, 0, b=(side / side.sum())[:, None]) for side in (is_y, ~is_y))
            ratio = jnp.where(is_y.any() & ~is_y.all(), in_y - in_x, 0)
            return sum(term.sum(range(term.ndim - 1)) for term in terms) + jnp.arcsinh(ratio / 4) * 4

        return map_blocks(of_block, z, _BLOCK_ROWS)

    def findings(self, details: dict[str, Any], features: list[Any]) -> list[tuple[str, float, str]]:
        """(kind of difference, its share of the evidence, where it is strongest) for each family in use."""
        first, second = feature_pairs(len(features))

        def place(kind: str, member: int) -> str:
            if kind in SINGLE_FEATURE_KINDS:
                return str(features[member])
            if kind == "correlation":
                return f"{features[first[member]]} with {features[second[member]]}"
            if kind == "density":
                return f"at a scale of {details['bandwidths'][member]:.2g} standard deviations"
            if kind == "region":
                centre = ", ".join(
                    f"{name} = {value:.4g}" for name, value in zip(features[:6], details["region"], strict=False)
                )
                return f"near {centre}{', ...' if len(features) > 6 else ''}"
            return ""

        rows = zip(KINDS, details["evidence_share"], details["strongest_member"], strict=True)
        return [(kind, float(share), place(kind, member)) for kind, share, member in rows if member >= 0]

    def _test(self, key: Array, x: Array, y: Array, group: int) -> Outcome:
        reference_key, null_key = subkeys(key, 2)
        rows = jnp.concatenate([x, y])
        chosen = choose(reference_key, len(rows), min(len(rows), _REFERENCE_ROWS))
        reference = rows[chosen]
        basis = fit_basis(reference, self.landmarks)
        n, total = len(x) // group, len(rows) // group
        moments = self._moments(null_key, basis, rows.reshape(total, group, -1), n)
        means = jax.tree.map(lambda totals: totals / total, moments.totals)
        variances = jax.tree.map(lambda squares, mean: squares / total - mean**2, moments.squares, means)
        scale = math.sqrt((total - 1) / (n * (total - n)))
        gaps = jax.tree.map(lambda sums, mean: scale * (n * mean - sums), moments.relabelled, means)
        covariances = moments.kernel_products / total - means.kernels * means.kernels.swapaxes(1, 2)
        # One matrix at a time: see numerics.linear.
        eigenvalues, vectors = lax.map(lambda matrix: tuple(jnp.linalg.eigh(matrix)), covariances)
        floor = 1e-6 * eigenvalues[:, -1:] + 1e-8
        whiteners = (vectors * lax.rsqrt(jnp.maximum(eigenvalues, 0) + floor)[:, None]).swapaxes(1, 2)[:, ::-1]

        def standardised(gaps: Features) -> tuple[Features, Array]:
            z = jax.tree.map(lambda gap, variance: gap * lax.rsqrt(jnp.maximum(variance, 0) + 1e-5), gaps, variances)
            return z, matmul(whiteners, gaps.kernels)

        fused = fuse(weighted_evidence(*standardised(gaps)))
        effect_size = jnp.sqrt(largest_excess(*standardised(gaps)) * total / (n * (total - n)))
        details: dict[str, Any] = {"effect_size": effect_size, "rows_used": row_counts(x, y)}
        if self.explains:
            slopes, members = _steepest_ascent(gaps, fused[0], standardised)
            # A log density ratio's means in the two samples differ by about the squared effect size.
            rise = sum(jax.tree.leaves(jax.tree.map(lambda slope, gap: (slope * gap[..., :1]).sum(), slopes, gaps)))
            gain = jnp.maximum(effect_size**2, 0.1) / (scale * rise + 1e-12)
            anchors = coordinates(basis, reference[:_BLOCK_ROWS]), chosen[:_BLOCK_ROWS] >= len(x)
            totals = [logsumexp(members[kind]) if kind in members else -jnp.inf for kind in KINDS]
            details |= {
                "model": (basis, jax.tree.map(lambda slope: gain * slope, slopes), means, anchors),
                "evidence_share": jax.nn.softmax(jnp.array(totals)),
                "strongest_member": jnp.array([members[kind].argmax() if kind in members else -1 for kind in KINDS]),
                "bandwidths": basis.bandwidths,
                "region": reference[members["region"].argmax() % len(basis.landmarks)],
            }
        return report(fused[0], resampled_pvalue(fused, 1e-3), details)

    def _moments(self, key: Array, basis: Basis, groups: Array, n: int) -> Moments:
        def of_block(block: Array, real: Array, labels: Array) -> Moments:
            size, group, d = block.shape
            features = featurise(basis, block.reshape(-1, d))
            features = jax.tree.map(lambda f: f.reshape(*f.shape[:-1], size, group).mean(-1) * real, features)
            return Moments(
                jax.tree.map(lambda f: matmul(f, labels), features),
                jax.tree.map(lambda f: f.sum(-1, keepdims=True), features),
                jax.tree.map(lambda f: (f**2).sum(-1, keepdims=True), features),
                matmul(features.kernels, features.kernels.swapaxes(1, 2)),
            )

        return fold_relabellings(key, of_block, groups, n, self.permutations, max(_BLOCK_ROWS // groups.shape[1], 1))


def _steepest_ascent(
    gaps: Features, evidence: Array, standardised: Callable[[Features], tuple[Features, Array]]
) -> tuple[Features, dict[str, Array]]:
    """The gradient of the evidence in the observed gaps, and each member's weighted evidence there."""

    def observed_evidence(observed: Features) -> tuple[Array, dict[str, Array]]:
        columns = jax.tree.map(lambda first, gap: jnp.concatenate([first, gap[..., 1:]], -1), observed, gaps)
        families = weighted_evidence(*standardised(columns))
        return fuse(families)[0], {kind: members[:, 0] for kind, members in families.items()}

    shrink = jnp.sqrt(_EXPLAINED_EVIDENCE / jnp.maximum(evidence, _EXPLAINED_EVIDENCE))
    return jax.grad(observed_evidence, has_aux=True)(jax.tree.map(lambda gap: shrink * gap[..., :1], gaps))
