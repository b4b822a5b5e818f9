"""Whitening of small matrices in plain XLA.

jaxlib's batched LAPACK calls wait for XLA's thread pool from inside it, and deadlock when every core
runs a chunk. They also cost more to call than a 5 x 5 factorisation takes.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from c2st_jax.core.loops import matmul, repeat
from c2st_jax.core.platform import on_cpu

_MOST_COMBINED_ROWS = 6


def whitener(matrix: Array) -> Array:
    """The inverse W of the Cholesky factor of a positive definite matrix: W matrix W' = I."""
    size = len(matrix)

    def eliminate(i: Array, table: Array) -> Array:
        row = lax.dynamic_index_in_dim(table, i, allow_negative_indices=False)
        row *= lax.rsqrt(lax.dynamic_index_in_dim(row, i, 1, allow_negative_indices=False))
        numbers = lax.broadcasted_iota(jnp.int32, table.shape, 0)
        return jnp.where(numbers == i, row, table - jnp.where(numbers > i, row[0, :size, None], 0) * row)

    return repeat(size, eliminate, jnp.concatenate([matrix, np.eye(size, dtype=matrix.dtype)], axis=1))[:, size:]


def solve(matrix: Array, vector: Array) -> Array:
    """matrix^-1 vector for a positive definite matrix, by Gauss-Jordan elimination."""

    def eliminate(i: Array, table: Array) -> Array:
        row, column = (lax.dynamic_index_in_dim(table, i, axis, allow_negative_indices=False) for axis in (0, 1))
        row /= lax.dynamic_index_in_dim(row, i, 1, allow_negative_indices=False)
        return jnp.where(lax.broadcasted_iota(jnp.int32, table.shape, 0) == i, row, table - column * row)

    return repeat(len(matrix), eliminate, jnp.concatenate([matrix, vector[:, None]], axis=1))[:, -1]


def diagonal_mask(size: int) -> np.ndarray:
    """A constant, since `jnp.eye` and `jnp.diagonal` each compile to kernels of their own."""
    return np.eye(size, dtype=bool)


@jax.custom_jvp
def combine_rows(weights: Array, rows: Array) -> Array:
    """`weights @ rows`. With few rows it is written out, so that a CPU fuses it with what follows."""
    if len(rows) > _MOST_COMBINED_ROWS or not on_cpu():
        return matmul(weights, rows)
    weights = lax.optimization_barrier(weights)
    terms = [weights[:, i, None] * rows[None, i] for i in range(len(rows))]
    return sum(terms[1:], terms[0])


combine_rows.defjvps(
    lambda change, _, weights, rows: matmul(change, rows), lambda change, _, weights, rows: matmul(weights, change)
)


def principal_axes(rows: Array) -> tuple[Array, Array]:
    """The eigenvalues of rows' rows, smallest first, and their vectors. This calls LAPACK: keep `cpu_width` at 1."""
    return jnp.linalg.eigh(matmul(rows.T, rows))
