"""Permutation and sign-flip nulls. Column 0 is always the observed data, and takes the same code path."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from c2st_jax.core import loops as control
from c2st_jax.core.loops import in_blocks, matmul
from c2st_jax.core.words import as_uniform, random_words, scramble
from c2st_jax.numerics.shuffles import shuffle_rounds, swap_or_not

T = TypeVar("T")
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


def _labeller(key: Array, n: int, total: int, columns: int) -> Labeller:
    """The one that suits the device, with the observed labels in column 0."""
    on_cpu, elsewhere = sequential_labeller(key, total, columns), parallel_labeller(key, total, columns)

    def label(needed: Array, rows: Array) -> tuple[Array, Array]:
        needed, taken = control.by_platform(needed, rows, cpu=on_cpu, accelerator=elsewhere)
        return needed, jnp.where(jnp.arange(columns)[None] == 0, (rows < n)[:, None], taken)

    return label


def relabellings(key: Array, n: int, m: int, permutations: int) -> Array:
    """(n + m, 1 + permutations) booleans with n true in each column: the rows that count as x."""
    needed = jnp.full(permutations + 1, n, jnp.int32)
    return _labeller(key, n, n + m, permutations + 1)(needed, jnp.arange(n + m, dtype=jnp.int32))[1]


def fold_relabellings(
    key: Array, of_block: Callable[[Array, Array, Array], T], values: Array, n: int, permutations: int, size: int
) -> T:
    """The sum of `of_block(values, real, labels)` over blocks of at most `size` rows, in bounded memory.

    `labels` is that block of `relabellings` as floats. Padding has zero values and is 0 in `real`.
    """
    total = len(values)
    label = _labeller(key, n, total, permutations + 1)

    def add_block(state: tuple[Array, T], block: tuple[Array, Array, Array]) -> tuple[tuple[Array, T], None]:
        (needed, sums), (rows, part, real) = state, block
        needed, taken = label(needed, rows)
        return (needed, jax.tree.map(jnp.add, sums, compiled(part, real, taken.astype(jnp.float32)))), None

    rows, parts = in_blocks(jnp.arange(total, dtype=jnp.int32), size), in_blocks(values, size)
    real, compiled = in_blocks(jnp.ones(total, jnp.float32), size), jax.jit(of_block)
    shapes = compiled.eval_shape(parts[0], real[0], jnp.zeros((rows.shape[1], permutations + 1), jnp.float32))
    start = jnp.full(permutations + 1, n, jnp.int32), jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), shapes)
    return lax.scan(add_block, start, (rows, parts, real))[0][1]


def permuted_sums(key: Array, values: Array, n: int, permutations: int) -> Array:
    """(k, 1 + permutations): the sums of (rows, k) values over n relabelled rows."""
    size = max(BLOCK_CELLS // (permutations + 1), 64)
    return fold_relabellings(key, lambda part, real, labels: matmul(part.T, labels), values, n, permutations, size)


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
