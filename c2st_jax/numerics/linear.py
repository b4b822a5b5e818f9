"""Linear algebra on small matrices.

jaxlib's batched LAPACK calls wait for XLA's thread pool from inside it, and deadlock when every core runs a chunk.
They also cost more to call than a 5 x 5 factorisation takes. A positive definite matrix needs no pivoting, so plain
elimination serves.
"""

import jax
import numpy as np
from jax import Array

from c2st_jax.core.platform import on_cpu, traced_platform
from c2st_jax.core.primitives import matmul, repeat
from c2st_jax.core.runners import lax, on_numpy, xp


def whitener(matrix: Array) -> Array:
    """Return the inverse W of a positive definite matrix's Cholesky factor L, so that W matrix W' = I."""
    size = len(matrix)

    # Gaussian elimination, with each pivot row divided by the root of its pivot, turns [matrix | I] into [L' | W].
    def eliminate(i: Array, table: Array) -> Array:
        row = _line(table, i)
        row = row * lax.rsqrt(_line(row, i, axis=1))
        row_numbers = lax.broadcasted_iota(xp.int32, table.shape, 0)
        return xp.where(row_numbers == i, row, table - xp.where(row_numbers > i, row[0, :size, None], 0) * row)

    return repeat(size, eliminate, xp.concatenate([matrix, np.eye(size, dtype=matrix.dtype)], axis=1))[:, size:]


def solve(matrix: Array, vector: Array) -> Array:
    """Return matrix^-1 vector for a positive definite matrix, by Gauss-Jordan elimination."""

    def eliminate(i: Array, table: Array) -> Array:
        row, column = _line(table, i), _line(table, i, axis=1)
        row = row / _line(row, i, axis=1)
        return xp.where(lax.broadcasted_iota(xp.int32, table.shape, 0) == i, row, table - column * row)

    return repeat(len(matrix), eliminate, xp.concatenate([matrix, vector[:, None]], axis=1))[:, -1]


def _line(table: Array, i: Array, axis: int = 0) -> Array:
    """Return row i, or column i, as a matrix."""
    return lax.dynamic_index_in_dim(table, i, axis, allow_negative_indices=False)


def diagonal_mask(size: int) -> np.ndarray:
    """Return the mask as a constant, since `jnp.eye` and `jnp.diagonal` each compile to kernels of their own."""
    return np.eye(size, dtype=bool)


def combine_rows(weights: Array, rows: Array) -> Array:
    """Return `weights @ rows`. With up to six rows it is written out, so that XLA fuses it with what follows."""
    return matmul(weights, rows) if on_numpy() else _combine_rows(weights, rows)


@jax.custom_jvp
def _combine_rows(weights: Array, rows: Array) -> Array:
    if len(rows) > 6 or not on_cpu():
        return matmul(weights, rows)
    weights = lax.optimization_barrier(weights)
    terms = [weights[:, i, None] * rows[None, i] for i in range(len(rows))]
    return sum(terms[1:], terms[0])


_combine_rows.defjvps(
    lambda change, _, weights, rows: matmul(change, rows), lambda change, _, weights, rows: matmul(weights, change)
)


def principal_axes(rows: Array) -> tuple[Array, Array]:
    """Return `eigh` of `rows.T @ rows`. This calls LAPACK, so a method that uses it must keep `cpu_width` at 1."""
    return eigh(matmul(rows.T, rows))


def eigh(matrices: Array) -> tuple[Array, Array]:
    """Return the rising eigenvalues and the eigenvectors of symmetric matrices.

    Above 256 columns a TPU's default algorithm takes one matrix at a time, and Jacobi's takes a whole batch.
    """
    if traced_platform() == "tpu":
        return lax.linalg.eigh(matrices, implementation=lax.linalg.EighImplementation.JACOBI)[::-1]
    values, vectors = xp.linalg.eigh(matrices)
    return values, vectors
