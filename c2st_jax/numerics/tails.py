"""Logarithms of the upper tails of the usual laws, on the device.

The functions named `log_..._tail` are accurate in float32 however far out. The usual routes fail there, since tails
underflow at 1e-38 and differences of `gammaln` lose every digit.

`evidence_of_deviate` and `evidence_of_squares` give evidence, which is a quick and smooth approximation of -log p. It
only puts statistics on one scale, so that they can be fused. The fused statistic's p-value comes from resamples, and is
exact however rough the approximation is.
"""

from collections.abc import Callable

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from c2st_jax.core.padded import Size, mean_along
from c2st_jax.core.runners import lax, special, xp
from c2st_jax.core.sizes import Count, as_float

# This is the Gauss-Legendre rule on (-1, 1).
_NODES, _WEIGHTS = (part.astype(np.float32) for part in np.polynomial.legendre.leggauss(96))


def log_normal_tail(z: Array) -> Array:
    """Return log P(Z > z). Past 8 it uses the asymptotic series of Mills's ratio (Abramowitz and Stegun, 26.2.12)."""
    far = xp.maximum(z, 8.0)
    series = -(far**2) / 2 - xp.log(far * float(np.sqrt(2 * np.pi))) + xp.log1p(-(far**-2) + 3 * far**-4)
    return xp.where(z > 8, series, xp.log(special.erfc(z * float(np.sqrt(0.5))) / 2))


def log_hypergeometric_tail(k: Array, total: Count, marked: Count, drawn: Count, capacity: int) -> Array:
    """Return log P(at least k of the rows drawn are marked). There are at most `capacity` rows."""
    i = xp.arange(capacity, dtype=xp.float32)
    hits, draws = as_float(marked), as_float(drawn)
    down = (i + 1) * (as_float(total - drawn - marked) + i + 1)
    return _log_discrete_tail((hits - i) * (draws - i), down, k, xp.minimum(marked, drawn))


def log_fair_binomial_tail(k: Array, tosses: Count, capacity: int) -> Array:
    """Return log P(at least k heads). There are at most `capacity` tosses."""
    i = xp.arange(capacity, dtype=xp.float32)
    return _log_discrete_tail(as_float(tosses) - i, i + 1, k, xp.asarray(tosses))


def _log_discrete_tail(up: Array, down: Array, k: Array, last: Array) -> Array:
    """Return log P(K >= k) for a unimodal law on 0 to `last` with pmf(i + 1) / pmf(i) = up[i] / down[i]."""
    log_ratio = xp.where(xp.arange(len(up)) < last, xp.log(up / xp.maximum(down, 0)), -xp.inf)
    # Summing outward from the mode keeps the terms that matter small.
    falling, rising = xp.cumsum(xp.stack([xp.minimum(log_ratio, 0), xp.maximum(log_ratio, 0)[::-1]]), axis=1)
    log_pmf = xp.pad(falling, (1, 0)) - xp.pad(rising[::-1], (0, 1))
    tail = xp.where(xp.arange(len(log_pmf)) >= k, log_pmf, -xp.inf)
    log_tail, log_total = special.logsumexp(xp.stack([tail, log_pmf]), axis=1)
    return log_tail - log_total


def log_chi2_tail(statistic: Array, dof: int | Array) -> Array:
    """Half of the statistic follows a gamma law, whose density is integrated."""
    shape = xp.float32(dof / 2)

    def log_density(u: Array) -> Array:
        return (shape - 1) * xp.log(u / shape) - (u - shape)

    # The reach is eight standard deviations, and 20 more for the exponential tail of a small shape.
    return _log_gamma_like_tail(log_density, statistic / 2, shape, reach=20 + 8 * xp.sqrt(shape))


def log_f_tail(ratio: Array, dof: Array, residual_dof: Array) -> Array:
    """Return the log tail of F, where `ratio` is the explained sum of squares over the residual one."""
    a, b = dof / 2, residual_dof / 2
    centre = xp.log1p(a / b)

    # 1 / (1 + ratio) follows a beta law, so u = log(1 + ratio) has a density like a gamma law's of rate b.
    def log_density(u: Array) -> Array:
        return (a - 1) * xp.log(xp.expm1(-u) / xp.expm1(-centre)) - b * (u - centre)

    return _log_gamma_like_tail(log_density, xp.log1p(ratio), centre, reach=(20 + 8 * xp.sqrt(xp.minimum(a, b))) / b)


def _log_gamma_like_tail(log_density: Callable[[Array], Array], start: Array, centre: Array, reach: Array) -> Array:
    """Return log P(U >= start) by quadrature. The density is unnormalised, and negligible past `reach` of `centre`."""
    starts = xp.stack([start, xp.zeros_like(start)])[:, None]
    low = xp.maximum(starts, centre - reach)
    high = xp.maximum(starts, centre) + reach
    # Integrating over the square root removes the pole at zero of one degree of freedom.
    half_width = xp.maximum((high - low) / (xp.sqrt(high) + xp.sqrt(low)) / 2, 1e-30)
    root = xp.sqrt(low) + half_width * (_NODES[None] + 1)
    log_tail, log_total = special.logsumexp(log_density(root**2) + xp.log(root * half_width * _WEIGHTS[None]), axis=1)
    return xp.minimum(log_tail - log_total, 0)


def evidence_of_deviate(z: Array) -> Array:
    """Return about -log P(|Z| > |z|). The heuristic fit to Mills's ratio has about the right slope at 0 and far out."""
    return 0.5 * z**2 + xp.log1p(0.8 * xp.abs(z) + 0.3 * z**2 / (1 + 0.65 * xp.abs(z)))


def evidence_of_squares(total: Array, terms: ArrayLike, draws: Size) -> Array:
    """Return the evidence in sums of at most about `terms` squares, with so many `draws` along the last axis.

    A chi-square law is matched to the resamples' mean and variance (Satterthwaite, 1946), and its cube root is taken
    to be normal (Wilson and Hilferty, 1931).
    """
    mean = mean_along(lax.stop_gradient(total), draws)
    variance = mean_along((lax.stop_gradient(total) - mean) ** 2, draws)
    dof = xp.clip(xp.minimum(2 * mean**2 / (variance + 1e-6), terms), 1, None)
    chi2_over_dof = xp.maximum(1 + (total - mean) * lax.rsqrt(variance + 1e-6) * xp.sqrt(2 / dof), 1e-6)
    z = (xp.exp(xp.log(chi2_over_dof) / 3) - 1 + 2 / (9 * dof)) * xp.sqrt(4.5 * dof)
    # This is a heuristic fit to -log P(Z > z), which is 0 below z = -0.8.
    t = xp.maximum(z + 0.8, 0)
    return 0.5 * xp.maximum(t - 0.8, 0) ** 2 + xp.log1p(1.25 * t + 0.35 * t**2 / (1 + 0.3 * t))
