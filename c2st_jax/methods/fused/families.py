"""The statistics of the fused test, and their evidence.

Each feature's gap between the samples comes as a z-score. A family is one statistic of those z-scores, taken at each of
its places, such as columns or pairs of them. A member is a family at one place, and its evidence is about -log p.
Families take one of three forms: a single z-score, a sum of their squares, or a quadratic form of a kernel. The
thresholds and the shares here are heuristics.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from c2st_jax.core.primitives import at, matmul
from c2st_jax.core.runners import lax, xp
from c2st_jax.core.sizes import indices
from c2st_jax.methods.fused.features import Basis, Features
from c2st_jax.methods.fused.gaps import Deviates
from c2st_jax.methods.fused.weights import Shares
from c2st_jax.numerics.tails import evidence_of_deviate, evidence_of_squares

Name = tuple[str, str]  # These are the kind of difference, and the statistic.
Rows = Features[np.ndarray]

_KERNEL_WIDTHS = ("narrow", "wide")
# A density statistic has a member for each of these numbers of the kernel's leading components, with this share.
_COMPONENT_SHARES = {3: 0.1, 8: 0.15, 20: 0.25, 50: 0.35, 120: 0.15}
# The places of these fields of `Shares` are among the detailed columns.
_OF_DETAILED = ("detailed", "tied", "strays")
# This is the log share of a member that cannot apply to the data.
UNUSED = -1e9


class Members(NamedTuple):
    evidence: Array  # (members, relabellings), with the log shares added
    log_shares: Array
    names: list[Name]
    statistic: np.ndarray  # each member's place in the names
    place: Array  # a column, or the number of a pair, a triple, an axis or a bandwidth


class _Family(NamedTuple):
    rows: np.ndarray  # of the feature matrix, with the places on the first axis
    shares: str | None = None  # a field of `Shares`
    excess: Callable[[Array], Array] | None = None  # a function of z, whose positive part is squared in place of z
    terms: int | None = None  # the most degrees of freedom of a sum of squares, if not its number of rows


def gather_evidence(data: Deviates, basis: Basis, rows: Rows, shares: Shares) -> Members:
    """Return every member's evidence. Families of one form share an array, since each operation costs compile time."""
    singles, squares = (
        {name: family for name, family in form(rows).items() if family.rows.size}
        for form in (_singles, _sums_of_squares)
    )
    neighbours = {("neighbours", "nearest"): _Family(np.zeros(1))} if len(data.neighbours) else {}
    z_scores = at(data.z, np.concatenate([family.rows.ravel() for family in singles.values()]))
    sums = [_sum_of_squares(family, data.z) for family in squares.values()]
    densities, density_terms = _densities(data, basis)
    # Only in a plain sum of squares does the number of terms bound the degrees of freedom.
    counts = [np.full(len(f.rows), np.inf if f.excess else f.terms or f.rows.shape[1]) for f in squares.values()]
    counts.append(np.full(len(neighbours), np.inf))
    terms = xp.concatenate([np.concatenate(counts, dtype=np.float32), density_terms])[:, None]

    # The barriers stop XLA from fusing the parts into one loop that branches on every element.
    z_scores, summed = lax.optimization_barrier((z_scores, xp.concatenate([*sums, data.neighbours, densities])))
    parts = evidence_of_deviate(z_scores), evidence_of_squares(summed, terms, data.draws)
    evidence = xp.concatenate(lax.optimization_barrier(parts))

    places = {name: np.indices(family.rows.shape)[0].ravel() for name, family in singles.items()}
    places |= {name: np.arange(len(family.rows)) for name, family in (squares | neighbours).items()}
    families, widths = singles | squares | neighbours, _KERNEL_WIDTHS[-len(data.spectra) :]
    density_shares = np.log(list(_COMPONENT_SHARES.values()) * len(widths), dtype=np.float32)
    log_shares = xp.concatenate([_log_shares(families, places, shares), density_shares])
    places |= {("density", width): np.full(len(_COMPONENT_SHARES), i) for i, width in enumerate(widths)}
    numbers = np.arange(len(places), dtype=np.int32).repeat([len(place) for place in places.values()])
    place = np.concatenate(list(places.values()), dtype=np.int32)
    is_detailed = np.array([name in families and families[name].shares in _OF_DETAILED for name in places])
    columns = xp.where(is_detailed[numbers], at(basis.detailed, place % len(basis.detailed)), place)
    return Members(evidence + log_shares[:, None], log_shares, list(places), numbers, columns)


def _singles(rows: Rows) -> dict[Name, _Family]:
    """List the families in which each z-score is a member of its own."""
    tied, low_strays, high_strays, far = rows.marks
    families = {
        ("location", "score"): _Family(rows.scores, "columns"),
        ("spread", "value"): _Family(rows.squares, "columns"),
        ("spread", "score"): _Family(rows.score_squares, "detailed"),
        ("tails", "far"): _Family(far, "detailed"),
        ("shape", "skewness"): _Family(rows.skews, "detailed"),
        ("outliers", "past a gap"): _Family(np.r_[low_strays, high_strays], "strays"),
        ("ties", "tied"): _Family(tied, "tied"),
    }
    if len(rows.scores) == 1:
        return families
    locations, spreads, kurtosis, tails = rows.totals[:, None]
    radius, nearest, spacing, radius_rank = rows.remoteness[:, None]
    return families | {
        ("location", "given the others"): _Family(rows.residuals, "detailed"),
        ("correlation", "score"): _Family(rows.products, "correlations"),
        ("three-way", "waves"): _Family(rows.triples, "triples"),
        ("principal axes", "spread"): _Family(rows.axis_squares),
        ("all locations", "one way"): _Family(locations),
        ("all spreads", "one way"): _Family(spreads),
        ("all spreads", "kurtosis"): _Family(kurtosis),
        ("all spreads", "tails"): _Family(tails),
        ("radius", "length"): _Family(radius),
        ("radius", "spread"): _Family(rows.radius_square),
        ("radius", "rank"): _Family(radius_rank),
        ("isolation", "nearest"): _Family(nearest),
        ("isolation", "spacing"): _Family(spacing),
    }


def _sums_of_squares(rows: Rows) -> dict[Name, _Family]:
    """List the families that add up the squared z-scores at each place. Those of waves are Neyman's smooth tests."""
    d, waves = len(rows.scores), rows.waves.shape[1]
    families = {("shape", f"{n} waves"): _Family(rows.waves[:, :n], "detailed") for n in (4, 8) if n <= waves}
    if d > 1:
        for n in (2, 4, 8):
            if n <= rows.interactions.shape[1]:
                products = rows.interactions[:, :n, :n].reshape(-1, n * n)
                families["interaction", f"{n} waves"] = _Family(products, "interactions")
        families["all locations", "scores"] = _Family(rows.scores[None])
        families["all locations", "whitened"] = _Family(rows.axes[None], terms=d)
        families["all correlations", "scores"] = _Family(rows.products[None])
    if d > 4:  # Thresholds suit a change in some of many columns.
        families["all spreads", "some wider"] = _Family(rows.squares[None], excess=lambda z: z - 0.5)
        families["all spreads", "some narrower"] = _Family(rows.squares[None], excess=lambda z: -z - 0.5)
    return families


def _sum_of_squares(family: _Family, z: Array) -> Array:
    terms = at(z, family.rows)
    if family.excess:
        terms = xp.maximum(family.excess(terms), 0)
    return (terms**2).sum(1)


def _densities(data: Deviates, basis: Basis) -> tuple[Array, Array]:
    """Return weighted sums of the squares of each kernel's whitened components, and their degrees of freedom."""
    cutoffs = np.array(list(_COMPONENT_SHARES), np.float32)
    components = len(basis.landmarks)
    # The weights fall smoothly around each member's number of components.
    falling = 1 / (1 + (np.arange(0.5, components, dtype=np.float32)[None] / cutoffs[:, None]) ** 4)
    weights = xp.where((indices(components) < basis.landmark_count)[None], falling, 0)
    sums = matmul(weights, data.spectra**2).reshape(-1, data.z.shape[1])
    # The degrees of freedom are those of the chi-square law with the same skewness (Pearson, 1959).
    return sums, xp.tile((weights**2).sum(1) ** 3 / (weights**3).sum(1) ** 2, len(data.spectra))


def _log_shares(families: dict[Name, _Family], places: dict[Name, np.ndarray], shares: Shares) -> Array:
    """Return each member's log share of its family's weight. The members at one place divide that place's evenly."""
    # One table holds a 1, which families without `shares` divide among all their members, and then every field.
    table = xp.concatenate([np.ones(1, np.float32), *shares])
    starts = dict(zip(Shares._fields, np.cumsum([1] + [len(field) for field in shares[:-1]]), strict=True))
    positions, divisors = [], []
    for name, family in families.items():
        members = len(places[name])
        positions.append(starts[family.shares] + places[name] if family.shares else np.zeros(members, int))
        divisors.append(np.full(members, members // len(family.rows) if family.shares else members, np.float32))
    share = at(table, np.concatenate(positions, dtype=np.int32)) / np.concatenate(divisors)
    return xp.where(share > 0, xp.log(share), UNUSED)
