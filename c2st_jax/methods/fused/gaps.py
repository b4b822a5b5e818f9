"""The difference between the samples' mean features under each relabelling, and its scale."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from c2st_jax.core import Batch, Count
from c2st_jax.core.loops import at, at_width, matmul
from c2st_jax.core.platform import on_cpu
from c2st_jax.core.shuffles import choose
from c2st_jax.core.sizes import as_float
from c2st_jax.core.words import subkeys
from c2st_jax.methods.fused.features import Basis, Features, coordinates, featurise
from c2st_jax.methods.fused.neighbours import NEIGHBOUR_WIDTHS, TILE_ROWS, neighbour_forms, spatial_order
from c2st_jax.numerics.permutations import Relabelled, fold_relabellings

BLOCK_ROWS, _CPU_BLOCK_ROWS = 1024, 512


class Standardised(NamedTuple):
    """Roughly standard normal under the null: each feature's gap, and each kernel's whitened ones, leading first.

    `neighbours` and `landmark_count` are passed on as they are.
    """

    z: Array
    spectra: Array
    neighbours: Array
    landmark_count: Count


class Gaps(NamedTuple):
    """`gaps` is (features, relabellings): y's mean less x's, scaled to have the variance of one row under the null."""

    gaps: Array
    means: Array
    variances: Array
    skews: Array
    whiteners: Array
    neighbours: Array  # quadratic forms, with no rows when the data come in groups
    landmark_count: Count

    def standardised(self) -> Standardised:
        z = self.gaps * lax.rsqrt(self.variances)
        # Bernstein's bound. With unequal sizes a rare value gives a long tail, which would drown other features.
        z *= lax.rsqrt(1 + jnp.maximum(self.skews * z, 0) / 3)
        spectra = matmul(self.whiteners, _of_kernels(self.gaps, self.whiteners.shape[:2]))
        return Standardised(lax.optimization_barrier(z), spectra, self.neighbours, self.landmark_count)


def _of_kernels(values: Array, shape: tuple[int, ...]) -> Array:
    """The last rows, as (bandwidths, landmarks, ...)."""
    return values[-math.prod(shape) :].reshape(*shape, -1)


class _Sums(NamedTuple):
    """Over the units: the features of those that count as x, their first three powers, and the kernels' products."""

    in_x: Array
    powers: Array
    products: Array
    forms: Array


def measure_gaps(key: Array, basis: Basis, layout: Features, batch: Batch, permutations: int) -> Gaps:
    group, (order_key, null_key) = batch.group, subkeys(key, 2)
    groups, count = batch.rows.reshape(-1, group, batch.d), batch.total // group
    n, total, kernel_shape = as_float(batch.n // group), as_float(count), basis.kernel_means.shape
    # In random order, neither rounding nor a tie can tell a row's sample.
    order = choose(order_key, count, len(groups))
    if group == 1:
        order = at(order, spatial_order(basis, at(batch.rows, order), count))

    def add(block: Relabelled, sums: _Sums) -> _Sums:
        labels, real = as_float(block.is_x), as_float(block.real)
        rows = at(groups, block.units).reshape(-1, batch.d)
        features = featurise(basis, rows).reshape(-1, len(real), group).mean(-1) * real[None]
        kernels, forms = _of_kernels(features, kernel_shape), sums.forms
        if group == 1:
            forms += neighbour_forms(coordinates(basis, rows), labels - n / total * real[:, None], real)
        return _Sums(
            sums.in_x + matmul(features, labels),
            sums.powers + jnp.stack([(features**power).sum(1) for power in (1, 2, 3)]),
            sums.products + matmul(kernels, kernels.swapaxes(1, 2)),
            forms,
        )

    rows = min(max(batch.capacity // 2 // TILE_ROWS, 1) * TILE_ROWS, _CPU_BLOCK_ROWS if on_cpu() else BLOCK_ROWS)
    size, features, draws = max(min(rows, batch.capacity) // group, 1), layout.kernels.max() + 1, permutations + 1
    shapes = (
        (features, draws),
        (3, features),
        (*kernel_shape, kernel_shape[1]),
        (len(NEIGHBOUR_WIDTHS) * (group == 1), draws),
    )
    start = _Sums(*(jnp.zeros(shape, jnp.float32) for shape in shapes))
    in_x, powers, products, forms = fold_relabellings(null_key, batch, add, start, permutations, size, order)
    means, squares, cubes = powers[..., None] / total
    variances = jnp.maximum(squares - means**2, 0) + 1e-5
    imbalance = (2 * n - total) * lax.rsqrt(n * (total - n) * total)
    skews = imbalance * (cubes - 3 * means * variances - means**3) * variances**-1.5
    kernel_means = _of_kernels(means, kernel_shape)
    whiteners = _whiteners(products / total - kernel_means * kernel_means.swapaxes(1, 2), basis.landmark_count)
    gaps, forms = gap_scale(n, total) * (n * means - in_x), forms * (total / (n * (total - n)))
    return Gaps(gaps, means, variances, skews, whiteners, forms, basis.landmark_count)


def _whiteners(covariances: Array, count: Count) -> Array:
    """For each covariance of `count` landmarks, its whitened principal axes as rows, leading first."""
    size = covariances.shape[1]

    def of_width(width: int) -> Array:
        matrices = covariances[:, :width, :width]
        if on_cpu():  # one matrix at a time: see numerics.linear
            eigenvalues, vectors = lax.map(lambda matrix: tuple(jnp.linalg.eigh(matrix)), matrices)
        else:
            eigenvalues, vectors = jnp.linalg.eigh(matrices)
        floor = 1e-6 * eigenvalues[:, -1:] + 1e-8
        axes = (vectors * lax.rsqrt(jnp.maximum(eigenvalues, 0) + floor)[:, None]).swapaxes(1, 2)[:, ::-1]
        return jnp.pad(axes, [(0, 0), (0, size - width), (0, size - width)])

    return at_width(count, [width for width in (64, 128) if width < size and on_cpu()] + [size], of_width)


def gap_scale(n: Array, total: Array) -> Array:
    return jnp.sqrt((total - 1) / (n * (total - n)))
