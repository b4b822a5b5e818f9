"""The statistics of the fused test, their evidence, and its fusion."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from c2st_jax.core.loops import matmul
from c2st_jax.core.sizes import as_float, indices
from c2st_jax.methods.fused.features import LEADING_AXES, Features
from c2st_jax.methods.fused.gaps import Standardised
from c2st_jax.methods.fused.neighbours import NEIGHBOUR_WIDTHS
from c2st_jax.methods.fused.weights import COMPONENT_SHARES, KERNEL_WIDTHS, KINDS, prior_weight
from c2st_jax.numerics.evidence import of_single, of_sum

# {(kind of difference, statistic): rows of the feature matrix}. The first axis of the rows runs over places:
# features, pairs, axes or landmarks.
Statistics = dict[tuple[str, str], np.ndarray]


class Members(NamedTuple):
    """Every statistic at every place. `evidence` is (members, relabellings), and includes the log prior weight."""

    evidence: Array
    kind: np.ndarray
    place: np.ndarray


def _single_features(rows: Features) -> Statistics:
    """Statistics that are one standardised gap."""
    found = {
        ("location", "score"): rows.scores[0],
        ("location", "value"): rows.values[0],
        ("location", "rank"): rows.waves[:, 0],
        ("spread", "score"): rows.scores[1],
        ("spread", "rank"): rows.waves[:, 1],
        ("tails", "score"): rows.scores[2:].T,
    }
    found |= {("region", width): rows.kernels[i] for i, width in enumerate(KERNEL_WIDTHS)}
    if len(rows.waves) > 1:
        found |= {
            ("location", "given the others"): rows.values[1:].T,
            ("principal axes", "location"): rows.axes[:LEADING_AXES],
            ("principal axes", "spread"): rows.axis_spreads,
            ("correlation", "score"): rows.products,
        }
        for kind, profile in (("radius", rows.remoteness[:, :2]), ("isolation", rows.remoteness[:, 2:])):
            found |= {(kind, "location"): profile[0], (kind, "spread"): profile[1], (kind, "tails"): profile[2:].T}
    return {name: members for name, members in found.items() if members.size}


def _totals(rows: Features) -> Statistics:
    """Statistics that add up gaps, for a change of one sign in many features."""
    found = {"all locations": rows.scores[0], "all spreads": rows.scores[1], "all correlations": rows.products}
    return {(kind, "one way"): terms[None] for kind, terms in found.items() if len(rows.waves) > 1 and terms.size}


def _sums_of_squares(rows: Features) -> Statistics:
    """Statistics that add up the squared gaps at each place."""
    found = {("shape", f"{n} waves"): rows.waves[:, :n] for n in (4, 8, 16) if n <= rows.waves.shape[1]}
    if len(rows.waves) > 1:
        orders = [n for n in (2, 4, 6, 8) if n <= rows.interactions.shape[1]]
        found |= {("interaction", f"{n} waves"): rows.interactions[:, :n, :n].reshape(-1, n * n) for n in orders}
        found |= {
            ("all locations", "scores"): rows.scores[0][None],
            ("all locations", "values"): rows.values[0][None],
            ("all locations", "whitened"): rows.axes[None],
            ("all spreads", "scores"): rows.scores[1][None],
            ("all correlations", "scores"): rows.products[None],
        }
    return {name: terms for name, terms in found.items() if terms.size}


def _spectral_weights(data: Standardised) -> Array:
    """(sums, components). Each falls smoothly around its own number of components."""
    counts, components = np.array(list(COMPONENT_SHARES), np.float32), data.spectra.shape[1]
    weights = 1 / (1 + (np.arange(0.5, components, dtype=np.float32)[None] / counts[:, None]) ** 4)
    return jnp.where((indices(components) < data.landmark_count)[None], weights, 0)


def _take(values: Array, rows: np.ndarray) -> Array:
    return values.at[rows.astype(np.int32)].get(mode="promise_in_bounds")


def weigh(data: Standardised, rows: Features) -> Members:
    """Statistics of one form share one array, since compile time grows with the number of operations."""
    singles, totals, squares = _single_features(rows), _totals(rows), _sums_of_squares(rows)
    deviates = [_take(data.z, np.concatenate([members.ravel() for members in singles.values()]))]
    if totals:
        added = jnp.concatenate([_take(data.z, terms).sum(1) for terms in totals.values()])
        deviates.append(added * lax.rsqrt(lax.stop_gradient((added**2).mean(1, keepdims=True)) + 1e-3))
    weights = _spectral_weights(data)
    smooth = matmul(weights, data.spectra**2).reshape(-1, data.z.shape[1])
    sums = jnp.concatenate(
        [*((_take(data.z, terms) ** 2).sum(1) for terms in squares.values()), data.neighbours, smooth]
    )
    counts = [np.full(len(terms), terms.shape[1]) for terms in squares.values()]
    counts.append(np.full(len(data.neighbours), np.inf))
    components = jnp.tile((weights**2).sum(1) ** 3 / (weights**3).sum(1) ** 2, len(KERNEL_WIDTHS))
    terms = jnp.concatenate([np.concatenate(counts, dtype=np.float32), components])[:, None]
    # The barriers stop XLA from fusing the parts into one loop that branches on every element.
    deviates, sums = lax.optimization_barrier((deviates, sums))
    evidence = jnp.concatenate(lax.optimization_barrier([*map(of_single, deviates), of_sum(sums, terms)]))

    places = {name: np.arange(members.size) // (members.size // len(members)) for name, members in singles.items()}
    places |= {name: np.arange(len(members)) for name, members in (totals | squares).items()}
    places |= {("neighbours", width): np.zeros(1, int) for width in list(NEIGHBOUR_WIDTHS)[: len(data.neighbours)]}
    places |= {("density", width): np.full(len(weights), i) for i, width in enumerate(KERNEL_WIDTHS)}
    sizes = np.array([len(members) for members in places.values()])
    priors = np.array([prior_weight(name, len(rows.waves)) for name in places])
    shares = (1 / sizes).repeat(sizes)
    shares[-len(smooth) :] = np.tile(list(COMPONENT_SHARES.values()), len(KERNEL_WIDTHS))
    log_priors = np.log(shares * (priors / priors.sum()).repeat(sizes)).astype(np.float32)
    kinds = np.array([KINDS.index(kind) for kind, _ in places]).repeat(sizes)
    place = np.concatenate(list(places.values())).astype(np.int32)
    # The real landmarks share the weight of those that pad them.
    of_landmark = jnp.where(
        place < data.landmark_count, jnp.log(data.spectra.shape[1] / as_float(data.landmark_count)), -1e4
    )
    return Members(
        evidence + (log_priors + jnp.where(kinds == KINDS.index("region"), of_landmark, 0))[:, None], kinds, place
    )


def largest_excess(data: Standardised, rows: Features) -> Array:
    """The most by which a squared standardised distance exceeds its null mean plus two standard deviations."""
    singles = _take(data.z, np.concatenate([each.ravel() for each in (rows.scores, rows.waves, rows.products)])) ** 2
    smooth = matmul(_spectral_weights(data), data.spectra**2).reshape(-1, data.z.shape[1])
    whitened = (_take(data.z, rows.axes) ** 2).sum(0, keepdims=True)
    squares = jnp.concatenate([singles.max(0, keepdims=True), whitened, smooth])
    return jnp.maximum(squares[:, 0] - squares[:, 1:].mean(1) - 2 * squares[:, 1:].std(1), 0).max()
