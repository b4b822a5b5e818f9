"""The difference between the samples' mean features under each relabelling, and its scale."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from c2st_jax.methods.fused.features import Basis, featurise
from c2st_jax.numerics.control import matmul
from c2st_jax.numerics.permutations import fold_relabellings

BLOCK_ROWS = 1024


class Standardised(NamedTuple):
    """Roughly standard normal under the null: each feature's gap, and each kernel's whitened ones, leading first."""

    z: Array
    spectra: Array


class Gaps(NamedTuple):
    """`gaps` is (features, relabellings): y's mean less x's, scaled to have the variance of one row under the null."""

    gaps: Array
    means: Array
    variances: Array
    skews: Array
    whiteners: Array

    def standardised(self) -> Standardised:
        z = self.gaps * lax.rsqrt(self.variances)
        # Bernstein's bound. With unequal sizes a rare value gives a long tail, which would drown other features.
        z *= lax.rsqrt(1 + jnp.maximum(self.skews * z, 0) / 3)
        spectra = matmul(self.whiteners, _of_kernels(self.gaps, self.whiteners.shape[:2]))
        return Standardised(lax.optimization_barrier(z), spectra)


def _of_kernels(values: Array, shape: tuple[int, ...]) -> Array:
    """The last rows, as (bandwidths, landmarks, ...)."""
    return values[-math.prod(shape) :].reshape(*shape, -1)


def measure_gaps(key: Array, basis: Basis, groups: Array, n: int, permutations: int) -> Gaps:
    """`groups` is (groups, rows in each, d), of which the first n are x's."""
    total, group, d = groups.shape

    def of_block(block: Array, real: Array, labels: Array) -> tuple[Array, list[Array], Array]:
        features = featurise(basis, block.reshape(-1, d)).reshape(-1, len(block), group).mean(-1) * real[None]
        kernels = _of_kernels(features, basis.kernel_means.shape)
        powers = [(features**power).sum(1, keepdims=True) for power in (1, 2, 3)]
        return matmul(features, labels), powers, matmul(kernels, kernels.swapaxes(1, 2))

    in_x, powers, products = fold_relabellings(key, of_block, groups, n, permutations, max(BLOCK_ROWS // group, 1))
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
    return Gaps(gap_scale(n, total) * (n * means - in_x), means, variances, skews, whiteners)


def gap_scale(n: int, total: int) -> float:
    return math.sqrt((total - 1) / (n * (total - n)))
