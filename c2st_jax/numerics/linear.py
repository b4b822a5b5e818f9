"""Whitening of small matrices in plain XLA.

jaxlib's batched LAPACK calls wait for XLA's thread pool from inside it, and deadlock when every core
runs a chunk. They also cost more to call than a 5 x 5 factorisation takes.
"""

import jax.numpy as jnp
from jax import Array, lax

from c2st_jax.core.loops import matmul


def whitener(matrix: Array) -> Array:
    """The inverse W of the Cholesky factor of a positive definite matrix: W matrix W' = I."""
    size = len(matrix)
    row_numbers = jnp.arange(size)[:, None]

    def eliminate(i: Array, table: Array) -> Array:
        row = table[i] * lax.rsqrt(table[i, i])
        below = jnp.where(row_numbers > i, row[:size, None], 0)
        return jnp.where(row_numbers == i, row[None], table - below * row[None])

    table = jnp.concatenate([matrix, jnp.eye(size, dtype=matrix.dtype)], axis=1)
    return lax.fori_loop(0, size, eliminate, table)[:, size:]


def principal_axes(rows: Array) -> tuple[Array, Array]:
    """The eigenvalues of rows' rows, smallest first, and their vectors. This calls LAPACK: keep `cpu_width` at 1."""
    return jnp.linalg.eigh(matmul(rows.T, rows))
