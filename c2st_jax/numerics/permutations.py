"""Permutation and sign-flip nulls. Column 0 is always the observed data, and takes the same code path."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from c2st_jax.numerics import control
from c2st_jax.numerics.control import in_blocks, matmul
from c2st_jax.numerics.shuffles import shuffle_rounds, swap_or_not
from c2st_jax.numerics.words import as_uniform, random_words, scramble

EPS = float(np.finfo(np.float32).eps)
BLOCK_CELLS = 2**17


class PValue(NamedTuple):
    """A log p-value, and the number of resamples behind it (0 when it comes from a formula)."""

    log: Array
    resamples: Array

    @classmethod
    def from_formula(cls, log: Array) -> "PValue":
        return cls(jnp.asarray(log, jnp.float32), jnp.int32(0))


def resampled_pvalue(statistics: Array, tolerance: Array | float) -> PValue:
    """(1 + count) / (1 + B), where a resample within `tolerance` of the observed value counts."""
    reached = jnp.sum(statistics >= statistics[0] - tolerance, dtype=jnp.float32)
    log = jnp.where(jnp.isnan(statistics).any(), jnp.nan, jnp.log(reached / len(statistics)))
    return PValue(log, jnp.int32(len(statistics) - 1))


def _row_and_column_words(key: Array, rows: int, columns: int) -> tuple[Array, Array]:
    # Scrambling row + column gives each cell a random word for the price of one hash.
    words = random_words(key, rows + columns)
    return words[:rows], words[rows:]


Labeller = Callable[[Array, Array], tuple[Array, Array]]


def sequential_labeller(key: Array, total: int, count: int) -> Labeller:
    """Selection sampling: take a row when u * rows left < rows still needed. Suits a CPU."""
    row_words, column_words = _row_and_column_words(key, total, count)

    def label_row(needed: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        word, left = row
        uniform = as_uniform(scramble(word + column_words))
        taken = (uniform * left).astype(jnp.int32) < needed
        return needed - taken, taken

    def label(needed: Array, rows: Array) -> tuple[Array, Array]:
        return lax.scan(label_row, needed, (row_words[rows], (total - rows).astype(jnp.float32)))

    return label


def parallel_labeller(key: Array, total: int, count: int) -> Labeller:
    """Take the rows that a random permutation sends first. More work, but few sequential steps."""
    words = random_words(key, shuffle_rounds(total), 2, 1, count)
    return lambda needed, rows: (needed, swap_or_not(words, rows[:, None], total) < needed[None])


def _label_block(key: Array, needed: Array, rows: Array, n: int, total: int) -> tuple[Array, Array]:
    needed, taken = control.by_platform(
        cpu=lambda: sequential_labeller(key, total, len(needed))(needed, rows),
        accelerator=lambda: parallel_labeller(key, total, len(needed))(needed, rows),
    )
    return needed, jnp.where(jnp.arange(len(needed))[None] == 0, (rows < n)[:, None], taken)


def relabellings(key: Array, n: int, m: int, permutations: int) -> Array:
    """(n + m, 1 + permutations) booleans with n true in each column: the rows that count as x."""
    needed = jnp.full(permutations + 1, n, jnp.int32)
    return _label_block(key, needed, jnp.arange(n + m, dtype=jnp.int32), n, n + m)[1]


def permuted_sums(key: Array, values: Array, n: int, permutations: int) -> Array:
    """(k, 1 + permutations): the sums of (rows, k) values over n relabelled rows, in bounded memory."""
    total, columns = len(values), permutations + 1
    size = max(BLOCK_CELLS // columns, 64)
    if total <= 2 * size:
        return matmul(values.T, relabellings(key, n, total - n, permutations).astype(jnp.float32))
    on_cpu, elsewhere = sequential_labeller(key, total, columns), parallel_labeller(key, total, columns)

    def add_block(state: tuple[Array, Array], block: tuple[Array, Array]) -> tuple[tuple[Array, Array], None]:
        (needed, sums), (rows, part) = state, block
        needed, taken = control.by_platform(needed, rows, cpu=on_cpu, accelerator=elsewhere)
        taken = jnp.where(jnp.arange(columns)[None] == 0, (rows < n)[:, None], taken)
        return (needed, sums + matmul(part.T, taken.astype(jnp.float32))), None

    start = jnp.full(columns, n, jnp.int32), jnp.zeros((values.shape[1], columns), jnp.float32)
    blocks = in_blocks(jnp.arange(total, dtype=jnp.int32), size), in_blocks(values, size)
    return lax.scan(add_block, start, blocks)[0][1]


def flipped_sums(key: Array, values: Array, flips: int) -> Array:
    """(k, 1 + flips): the sums of (rows, k) values under random signs, in bounded memory."""
    row_words, column_words = _row_and_column_words(key, len(values), flips + 1)
    resampled = (jnp.arange(flips + 1) > 0)[None]

    def add_block(sums: Array, block: tuple[Array, Array]) -> tuple[Array, None]:
        words, part = block
        negative = (scramble(words[:, None] + column_words[None]) >> 31 == 1) & resampled
        return sums + matmul(part.T, jnp.where(negative, jnp.float32(-1), jnp.float32(1))), None

    size = max(BLOCK_CELLS // (flips + 1), 64)
    start = jnp.zeros((values.shape[1], flips + 1), jnp.float32)
    return lax.scan(add_block, start, (in_blocks(row_words, size), in_blocks(values, size)))[0]


def sum_tolerance(values: Array) -> Array:
    """How far rounding can move a sum of some of these (rows, k) values, as a Euclidean length."""
    return 8 * EPS * jnp.linalg.norm(jnp.abs(values).sum(0))


def mean_difference_pvalue(key: Array, x_values: Array, y_values: Array, permutations: int) -> PValue:
    """One-sided permutation p-value for mean(y_values) > mean(x_values)."""
    values = jnp.concatenate([x_values, y_values])[:, None]
    sums = permuted_sums(key, values - values.mean(), len(x_values), permutations)[0]
    return resampled_pvalue(-sums, sum_tolerance(values))


def past_the_floor(pvalue: PValue, log_bound: Array) -> PValue:
    """Report a proven bound on the tail when no resample reached the statistic and the bound is decisive.

    This stays valid: at levels above the floor the decision is the resampled one, and below it only
    the bound can reject.
    """
    floor = -jnp.log(pvalue.resamples.astype(jnp.float32) + 1)
    decisive = (pvalue.log < floor + 0.1) & (log_bound < jnp.minimum(floor, float(np.log(1e-6))))
    return PValue(jnp.where(decisive, log_bound, pvalue.log), jnp.where(decisive, 0, pvalue.resamples))
