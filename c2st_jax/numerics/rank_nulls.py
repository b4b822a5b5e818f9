"""Null distributions of the Kolmogorov-Smirnov, Kuiper and Mann-Whitney statistics.

A labelling of the sorted rows is a lattice path that rises m/g at a row of x and falls n/g at a row of y,
with g = gcd(n, m). Its height is the difference of the distribution functions times lcm(n, m).
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import gammaln

from c2st_jax.core.loops import at_width, repeat, repeat_small_steps
from c2st_jax.core.platform import on_cpu
from c2st_jax.core.sizes import Count, as_float, ceil_div, indices

# Tables count labellings in float32, so there must be fewer than this, and so the smaller sample is small.
_MOST_LABELLINGS, _MOST_COUNTED_ROWS = 1e37, 69
_KUIPER_BLOCK_CELLS = 2048
_TERMS = np.arange(1, 65, dtype=np.int32)
_SQUARES = _TERMS.astype(np.float32) ** 2
_SIGNS = np.where(_TERMS % 2, 1, -1).astype(np.float32)


class Lattice(NamedTuple):
    """The paths of n rows of x and m rows of y, in a batch of some capacity."""

    n: Array
    m: Array
    rise: Array
    fall: Array
    capacity: int

    @classmethod
    def of(cls, n: Count, m: Count, capacity: int) -> "Lattice":
        n, m = jnp.int32(n), jnp.int32(m)
        # jnp.gcd compiles to three times the kernels.
        common = lax.while_loop(lambda pair: pair[1] > 0, lambda pair: (pair[1], lax.rem(*pair)), (n, m))[0]
        return cls(n, m, m // common, n // common, capacity)

    @property
    def span(self) -> Array:
        """lcm(n, m): the height at which the distribution functions differ by one."""
        return as_float(self.n) * as_float(self.rise)

    @property
    def size(self) -> Array:
        """n m / (n + m)."""
        return as_float(self.n) * as_float(self.m) / as_float(self.n + self.m)

    def height(self, x_rows: Array, rows: Array) -> Array:
        """After `rows` rows, of which `x_rows` are x. An exact integer, unless the capacity lets that overflow."""
        exact = x_rows * self.rise - (rows - x_rows) * self.fall
        if self.capacity <= 2**16:
            return exact
        rough = as_float(x_rows) * as_float(self.rise) - as_float(rows - x_rows) * as_float(self.fall)
        return jnp.where(self.span < 2**30, as_float(exact), rough)

    def emptied_unless(self, wanted: Array | bool) -> "Lattice":
        """Trials under one vmap loop to the largest, so one that needs no table must not ask for a large one."""
        n, m, rise, fall = (jnp.where(wanted, value, 1) for value in self[:4])
        return Lattice(n, m, rise, fall, self.capacity)


def _log_reflections(lattice: Lattice, heights: Array) -> Array:
    """log C(2n, n - t) / C(2n, n) for t at the multiples of each height."""
    n, i = as_float(lattice.n), jnp.arange(lattice.capacity // 2 + 1, dtype=jnp.float32)
    share = (2 * i + 1) / (n + i + 1)
    steps = jnp.where(share < 0.5, jnp.log1p(-share), jnp.log(jnp.maximum(n - i, 0) / (n + i + 1)))
    multiples = _TERMS[None] * jnp.minimum(heights, lattice.n + 1).astype(jnp.int32)[:, None]
    return jnp.pad(jnp.cumsum(steps), (1, 0))[jnp.minimum(multiples, lattice.n + 1)]


def log_ks_equal_sizes(height: Array, lattice: Lattice) -> Array:
    """Exact without ties, by the reflection principle (Gnedenko and Korolyuk)."""
    (terms,) = _log_reflections(lattice, height[None])
    log = terms[0] + jnp.log(2 * jnp.sum(_SIGNS * jnp.exp(terms - terms[0])))
    return jnp.where(height <= jnp.maximum(1, 0.2 * jnp.sqrt(as_float(lattice.n))), 0, log)


def log_kuiper_equal_sizes(height: Array, lattice: Lattice) -> Array:
    """Exact without ties, by repeated reflection between two barriers."""
    (near, far), k = _log_reflections(lattice, jnp.stack([height, height + 1])), as_float(height)
    differences = jnp.exp(near - near[0]) * -jnp.expm1(far - near + jnp.log1p(1 / k))
    log = near[0] + jnp.log(2 * k * jnp.sum(jnp.where(near > -jnp.inf, differences, 0)))
    return jnp.where(height <= jnp.maximum(1, 0.5 * jnp.sqrt(as_float(lattice.n))), 0, log)


def log_ks_asymptotic(distance: Array, size: Array) -> Array:
    """Kolmogorov's limit, with Vrbik's (2018) correction for the effective size."""
    z = distance * jnp.sqrt(size)
    z = z + 1 / (6 * jnp.sqrt(size)) + (z - 1) / (4 * size)
    log = -2 * z**2 + jnp.log(2 * jnp.sum(_SIGNS * jnp.exp(-2 * (_SQUARES - 1) * z**2)))
    return jnp.where((z < 0.15) | (distance == 0), 0, log)


def log_kuiper_asymptotic(distance: Array, size: Array) -> Array:
    """Kuiper's limit. His first-order term is applied as a shift, which keeps the tail monotone."""
    z = distance * jnp.sqrt(size) + 1 / (3 * jnp.sqrt(size))
    log = -2 * z**2 + jnp.log(2 * jnp.sum((4 * _SQUARES * z**2 - 1) * jnp.exp(-2 * (_SQUARES - 1) * z**2)))
    return jnp.where((z < 0.35) | (distance == 0), 0, log)


def ks_lattice_cells(n: int, m: int) -> int:
    return (n + m) * min(n, m)


def log_ks_lattice(height: Array, ends_tie: Array, lattice: Lattice, most: int) -> Array:
    """Exact given the ties: for each lattice point, the log chance that a path to it has reached `height`.

    x is the smaller sample, of at most `most` rows.
    """
    total = lattice.n + lattice.m

    def of_width(width: int) -> Array:
        x_rows = indices(width)

        def advance(row: Array, log_reached: Array) -> Array:
            rows = row + 1
            via_x = jnp.minimum(as_float(x_rows) / as_float(rows), 1)
            after_x = jnp.pad(log_reached[:-1], (1, 0), constant_values=-1e30)
            after_y = jnp.where(x_rows < rows, log_reached, -1e30)
            top = jnp.maximum(after_x, after_y)
            mixed = top + jnp.log(via_x * jnp.exp(after_x - top) + (1 - via_x) * jnp.exp(after_y - top))
            reaches = ends_tie[row] & (jnp.abs(lattice.height(x_rows, rows)) >= height)
            return jnp.where(row < total, jnp.where(reaches, 0, mixed), log_reached)

        return repeat_small_steps(total, advance, jnp.full(width, -1e30, jnp.float32))[lattice.n]

    narrower = [width for width in (128, 512, 2048, 8192, 32768) if 2 * width <= most and on_cpu()]
    return at_width(lattice.n + 1, [*narrower, most + 1], of_width)


def _countable(n: int, m: int) -> bool:
    return min(n, m) <= _MOST_COUNTED_ROWS and math.comb(n + m, n) < _MOST_LABELLINGS


def kuiper_lattice_cells(n: int, m: int) -> float:
    return math.lcm(n, m) * ks_lattice_cells(n, m) if _countable(n, m) else math.inf


def kuiper_lattice_fits(lattice: Lattice, cells: float) -> Array:
    """`kuiper_lattice_cells` on the device, where x is the smaller sample."""
    n, m = as_float(lattice.n), as_float(lattice.m)
    log_factorials = gammaln(jnp.stack([n + m, n, m]) + 1)
    countable = log_factorials[0] - log_factorials[1:].sum() < math.log(_MOST_LABELLINGS)
    return countable & (lattice.span * (n + m) * n <= cells)


def log_kuiper_lattice(height: Array, ends_tie: Array, lattice: Lattice) -> Array:
    """Exact given the ties: for each depth, count the paths whose minimum it is and that rise far enough.

    x is the smaller sample. A block holds as many depths as fit, each with a cell for every number of rows of x.
    """
    total, depths = lattice.n + lattice.m, _KUIPER_BLOCK_CELLS // (lattice.n + 1)
    depth, x_rows = jnp.divmod(indices(_KUIPER_BLOCK_CELLS), lattice.n + 1)

    def add_depths(block: Array, counts: Array) -> Array:
        floor = -(block * depths + depth)

        # paths[touched the floor, rose far enough, cell]
        def advance(row: Array, before: Array) -> Array:
            visible, level = ends_tie[row], lattice.height(x_rows, row + 1)
            paths = before + jnp.where((x_rows > 0)[None, None], jnp.pad(before[..., :-1], [(0, 0), (0, 0), (1, 0)]), 0)
            paths = jnp.where((visible & (level < floor))[None, None], 0, paths)
            for axis, event in enumerate([level == floor, level >= floor + height]):
                marked = jnp.stack([jnp.zeros_like(paths[0]), paths.sum(axis)], axis)
                paths = jnp.where((visible & event)[None, None], marked, paths)
            return jnp.where(row < total, paths, before)

        # Every path ends at height 0, which stands in for its start.
        start = jnp.zeros((2, 2, _KUIPER_BLOCK_CELLS), jnp.float32).at[0, 0].set((x_rows == 0) & (depth < depths))
        touched = repeat_small_steps(total, advance, start)[1]
        return counts + jnp.where((x_rows == lattice.n)[None], touched, 0).sum(1)

    near, far = repeat(ceil_div(lattice.n * lattice.rise + 1, depths), add_depths, jnp.zeros(2, jnp.float32))
    return jnp.log(far / (near + far))


def rank_sum_cells(n: int, m: int) -> float:
    return 2 * ks_lattice_cells(n, m) ** 2 if _countable(n, m) else math.inf


def log_rank_sum_exact(observed: Array, centred_ranks: Array, n: Array, m: Array, reaches: tuple[int, ...]) -> Array:
    """Exact given the ties: the share of subsets of n rows whose sum of centred ranks is as far from zero.

    n is at most m. No sum passes n m, which is at most the last of the `reaches`.
    """

    def within(reach: int) -> Array:
        def advance(row: Array, subsets: Array) -> Array:
            grown = jnp.pad(jnp.roll(subsets[:-1], centred_ranks[row], axis=1), [(1, 0), (0, 0)])
            return jnp.where(row < n + m, subsets + grown, subsets)

        start = jnp.zeros((min(math.isqrt(reach), _MOST_COUNTED_ROWS) + 1, 2 * reach + 1), jnp.float32)
        subsets = repeat_small_steps(n + m, advance, start.at[0, reach].set(1))[n]
        as_far = jnp.abs(jnp.arange(-reach, reach + 1, dtype=jnp.float32)) >= jnp.abs(observed)
        return jnp.log(jnp.where(as_far, subsets, 0).sum() / subsets.sum())

    return at_width(n * m, reaches, within)
