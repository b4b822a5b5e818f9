"""Changes that differ from stratum to stratum, and would cancel in a sum over the strata."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from c2st_jax.core.loops import matmul, pad_rows
from c2st_jax.core.sizes import ceil_div, indices
from c2st_jax.methods.fused.features import Features
from c2st_jax.numerics.evidence import of_single, of_sum

# More strata than this share their sums, and so do more columns. That bounds the work.
BINS, MOST_COLUMNS = 16, 32
SHARE = 0.1  # a share of the test's level


def sums_by_stratum(features: Array, layout: Features[np.ndarray], strata: Array, contrast: Array) -> Array:
    """(2, columns, bins, draws): the contrast's sums of each normal score and of its square, over a block of units."""
    d = layout.scores.shape[1]
    columns, values = min(d, MOST_COLUMNS), features[np.stack([layout.scores[0], layout.squares[0]], axis=1)]
    values = pad_rows(values, ceil_div(d, columns) * columns).reshape(-1, columns, 2, len(strata)).sum(0)
    binned = jnp.where(indices(BINS)[:, None] == strata[None] % BINS, values.swapaxes(0, 1)[:, :, None], 0)
    return matmul(binned.reshape(-1, len(strata)), contrast).reshape(2, columns, BINS, -1)


def uneven_evidence(z: Array) -> Array:
    """(columns, draws), weighted, from those sums at unit variance: of many strata that changed a little, or of one."""
    of_many, of_one = of_sum((z**2).sum(2), BINS), logsumexp(of_single(z), axis=2) - math.log(BINS)
    return logsumexp(jnp.logaddexp(of_many, of_one), axis=0) + math.log(SHARE / (4 * z.shape[1]))
