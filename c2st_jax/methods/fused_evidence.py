"""From the features' sums under each relabelling to the evidence of each family of statistics."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from c2st_jax.methods.fused_features import Features
from c2st_jax.numerics.control import matmul
from c2st_jax.numerics.evidence import of_single, of_squares, of_sum, of_total

# Prior weights of the families, with up to `_FEW_FEATURES` features and with more. With many, a kernel
# sees little that the sums over features miss.
_WEIGHTS = {
    "location": (5.0, 1.5),
    "spread": (0.7, 1.0),
    "tails": (0.2, 0.3),
    "shape": (1.0, 0.6),
    "all locations": (2.0, 2.5),
    "all spreads": (0.2, 0.7),
    "principal axes": (0.1, 0.4),
    "correlation": (0.2, 0.5),
    "all correlations": (0.1, 0.4),
    "density": (13.0, 4.0),
    "region": (0.4, 0.6),
}
_FEW_FEATURES = 4
_BANDWIDTH_SHARES = np.array([0.04, 0.1, 0.54, 0.32], np.float32)
KINDS = tuple(_WEIGHTS)
SINGLE_FEATURE_KINDS = ("location", "spread", "tails", "shape")
# How many of a kernel's leading components each of its statistics adds up, roughly.
_COMPONENTS = np.array([3, 8, 20, 50, 120], np.float32)


def _spectral_weights(components: int) -> Array:
    """(statistics, components). Each falls smoothly around its own number of components."""
    return 1 / (1 + (jnp.arange(0.5, components, dtype=jnp.float32)[None] / _COMPONENTS[:, None]) ** 4)


def _family_evidence(z: Features, spectra: Array) -> dict[str, Array]:
    """Each family's evidence, (members, relabellings). A family about single features has one member each.

    `z` holds the standardised differences of the features' means, and `spectra` those of each kernel's
    whitened components, leading first.
    """
    location, spread, waves = z.marginal[:, 0], z.marginal[:, 1], z.marginal[:, 4:] ** 2
    orders = [order for order in (4, 8, 16) if order <= waves.shape[1]]
    shape = jnp.stack([of_sum(waves[:, :order].sum(1), order) for order in orders])
    weights = _spectral_weights(spectra.shape[1])
    terms = ((weights**2).sum(1) ** 3 / (weights**3).sum(1) ** 2)[None, :, None]
    smooth = of_sum(matmul(weights, spectra**2), terms)
    families = {
        "location": of_single(location),
        "spread": of_single(spread),
        "tails": jnp.logaddexp(*(of_single(z.marginal[:, side]) for side in (2, 3))) - math.log(2),
        "shape": logsumexp(shape, axis=0) - math.log(len(orders)),
        "density": logsumexp(smooth, axis=1) - math.log(len(weights)),
        "region": of_single(z.kernels).reshape(-1, location.shape[1]),
    }
    if len(location) > 1:
        families["all locations"] = jnp.stack([of_total(location), of_squares(location), of_squares(z.axes[0])])
        families["all spreads"] = jnp.stack([of_total(spread), of_squares(spread), of_total(z.axes[1])])
        families["principal axes"] = of_single(z.axes).reshape(-1, location.shape[1])
    if len(z.products):
        families["correlation"] = of_single(z.products)
        families["all correlations"] = jnp.stack([of_total(z.products), of_squares(z.products)])
    return families


def weighted_evidence(z: Features, spectra: Array) -> dict[str, Array]:
    """Each member's evidence plus the logarithm of its prior weight. The weights add up to one."""
    families = _family_evidence(z, spectra)
    weights = {kind: _WEIGHTS[kind][len(z.marginal) > _FEW_FEATURES] for kind in families}

    def log_prior(kind: str, members: int) -> np.ndarray:
        shares = _BANDWIDTH_SHARES if kind == "density" else np.full(1, 1 / members, np.float32)
        return np.log(shares * weights[kind] / sum(weights.values()))[:, None]

    return {kind: members + log_prior(kind, len(members)) for kind, members in families.items()}


def fuse(families: dict[str, Array]) -> Array:
    """-log of the weighted harmonic mean of the p-values, for each relabelling."""
    return logsumexp(jnp.concatenate(list(families.values())), axis=0)


def largest_excess(z: Features, spectra: Array) -> Array:
    """The most by which a squared standardised distance exceeds its null mean plus two standard deviations."""
    singles = jnp.concatenate([z.marginal.reshape(-1, spectra.shape[-1]), z.products]) ** 2
    smooth = matmul(_spectral_weights(spectra.shape[1]), spectra**2).reshape(-1, spectra.shape[-1])
    squares = jnp.concatenate([singles.max(0, keepdims=True), (z.axes[0] ** 2).sum(0, keepdims=True), smooth])
    return jnp.maximum(squares[:, 0] - squares[:, 1:].mean(1) - 2 * squares[:, 1:].std(1), 0).max()
