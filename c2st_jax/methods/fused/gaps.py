"""The difference between the samples' mean features under each relabelling, and its scale."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from c2st_jax.core.loops import matmul
from c2st_jax.core.words import subkeys
from c2st_jax.methods.fused.features import Basis, coordinates, featurise
from c2st_jax.methods.fused.neighbours import neighbour_forms, spatial_order
from c2st_jax.numerics.permutations import fold_relabellings
from c2st_jax.numerics.shuffles import choose

BLOCK_ROWS = 1024


class Standardised(NamedTuple):
    """Roughly standard normal under the null: each feature's gap, and each kernel's whitened ones, leading first.

    `neighbours` is passed on as it is.
    """

    z: Array
    spectra: Array
    neighbours: Array


class Gaps(NamedTuple):
    """`gaps` is (features, relabellings): y's mean less x's, scaled to have the variance of one row under the null."""

    gaps: Array
    means: Array
    variances: Array
    skews: Array
    whiteners: Array
    neighbours: Array  # quadratic forms, with no rows when the data come in groups

    def standardised(self) -> Standardised:
        z = self.gaps * lax.rsqrt(self.variances)
        # Bernstein's bound. With unequal sizes a rare value gives a long tail, which would drown other features.
        z *= lax.rsqrt(1 + jnp.maximum(self.skews * z, 0) / 3)
        spectra = matmul(self.whiteners, _of_kernels(self.gaps, self.whiteners.shape[:2]))
        return Standardised(lax.optimization_barrier(z), spectra, self.neighbours)


def _of_kernels(values: Array, shape: tuple[int, ...]) -> Array:
    """The last rows, as (bandwidths, landmarks, ...)."""
    return values[-math.prod(shape) :].reshape(*shape, -1)


def measure_gaps(key: Array, basis: Basis, groups: Array, n: int, permutations: int) -> Gaps:
    """`groups` is (groups, rows in each, d), of which the first n are x's."""
    (total, group, d), (order_key, null_key) = groups.shape, subkeys(key, 2)
    # In random order, neither rounding nor a tie can tell a row's sample.
    order = choose(order_key, total, total)
    if group == 1:
        order = order[spatial_order(basis, groups[order, 0])]

    def of_block(members: Array, real: Array, labels: Array) -> tuple[Array, list[Array], Array, Array]:
        labels = jnp.where(jnp.arange(labels.shape[1])[None] == 0, (members < n)[:, None], labels) * real[:, None]
        rows = groups[members].reshape(-1, d)
        features = featurise(basis, rows).reshape(-1, len(members), group).mean(-1) * real[None]
        kernels = _of_kernels(features, basis.kernel_means.shape)
        powers = [(features**power).sum(1, keepdims=True) for power in (1, 2, 3)]
        forms = labels[:0]
        if group == 1:
            forms = neighbour_forms(coordinates(basis, rows), labels - n / total * real[:, None], real)
        return matmul(features, labels), powers, matmul(kernels, kernels.swapaxes(1, 2)), forms

    size = max(BLOCK_ROWS // group, 1)
    in_x, powers, products, forms = fold_relabellings(null_key, of_block, order, n, permutations, size)
    means, squares, cubes = (power / total for power in powers)
    variances = jnp.maximum(squares - means**2, 0) + 1e-5
    imbalance = (2 * n - total) / math.sqrt(n * (total - n) * total)
    skews = imbalance * (cubes - 3 * means * variances - means**3) * variances**-1.5
    kernel_means = _of_kernels(means, basis.kernel_means.shape)
    covariances = products / total - kernel_means * kernel_means.swapaxes(1, 2)
    # One matrix at a time: see numerics.linear.
    eigenvalues, vectors = lax.map(lambda matrix: tuple(jnp.linalg.eigh(matrix)), covariances)
    floor = 1e-6 * eigenvalues[:, -1:] + 1e-8
    whiteners = (vectors * lax.rsqrt(jnp.maximum(eigenvalues, 0) + floor)[:, None]).swapaxes(1, 2)[:, ::-1]
    return Gaps(
        gap_scale(n, total) * (n * means - in_x),
        means,
        variances,
        skews,
        whiteners,
        forms * (total / (n * (total - n))),
    )


def gap_scale(n: int, total: int) -> float:
    return math.sqrt((total - 1) / (n * (total - n)))
