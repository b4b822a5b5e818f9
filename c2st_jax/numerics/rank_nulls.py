"""Null distributions of the Kolmogorov-Smirnov, Kuiper and Mann-Whitney statistics, on the device.

A labelling of the sorted rows is a lattice path that rises m/g at a row of x and falls n/g at a row of y, with
g = gcd(n, m). Its height is the difference of the distribution functions times lcm(n, m). The functions named `log_`
return log p-values: from closed forms for equal sizes, from limits for large ones, or by counting in a table, which is
exact given the ties and takes x to be the smaller sample. Those named `_cells` say how much work counting would be.
"""

import math
from typing import NamedTuple

import numpy as np
from jax import Array

from c2st_jax.core.loops import at_width, repeat_small_steps
from c2st_jax.core.platform import on_cpu
from c2st_jax.core.primitives import repeat, set_at
from c2st_jax.core.runners import lax, special, xp
from c2st_jax.core.sizes import Count, as_float, ceil_div, indices

# Tables count labellings in float32, so there must be fewer than this.
_MOST_LABELLINGS = 1e37
# The smaller sample is then below this size, which is quicker to check.
_MOST_COUNTED_ROWS = 69
_KUIPER_BLOCK_CELLS = 2048
# This stands for log 0 where differences are taken, since those of infinities are NaN.
_LOG_ZERO = -1e30
# Every series is cut after 64 terms. Where that is too few, the statistic is so small that its p-value is taken as 1.
_TERMS = np.arange(1, 65, dtype=np.int32)
_SQUARES = _TERMS.astype(np.float32) ** 2
_SIGNS = np.where(_TERMS % 2, 1, -1).astype(np.float32)


class Lattice(NamedTuple):
    n: Array
    m: Array
    rise: Array
    fall: Array
    capacity: int  # of the batch

    @classmethod
    def of(cls, n: Count, m: Count, capacity: int) -> "Lattice":
        n, m = xp.int32(n), xp.int32(m)
        # This is Euclid's algorithm. jnp.gcd compiles to three times the kernels.
        divisor = lax.while_loop(lambda pair: pair[1] > 0, lambda pair: (pair[1], lax.rem(*pair)), (n, m))[0]
        return cls(n, m, m // divisor, n // divisor, capacity)

    @property
    def span(self) -> Array:
        """Return lcm(n, m), the height at which the distribution functions differ by one."""
        return as_float(self.n) * as_float(self.rise)

    @property
    def size(self) -> Array:
        """Return the effective size, n m / (n + m)."""
        return as_float(self.n) * as_float(self.m) / as_float(self.n + self.m)

    def height(self, x_rows: Array, rows: Array) -> Array:
        """Return the height after `rows` rows, of which `x_rows` are x. It is a float if int32 might overflow."""
        exact = x_rows * self.rise - (rows - x_rows) * self.fall
        if self.capacity <= 2**16:
            return exact
        rough = as_float(x_rows) * as_float(self.rise) - as_float(rows - x_rows) * as_float(self.fall)
        return xp.where(self.span < 2**30, as_float(exact), rough)

    def emptied_unless(self, wanted: Array | bool) -> "Lattice":
        """Trials under one vmap loop to the largest, so one that needs no table must not ask for a large one."""
        n, m, rise, fall = (xp.where(wanted, value, 1) for value in (self.n, self.m, self.rise, self.fall))
        return Lattice(n, m, rise, fall, self.capacity)


def _log_reflections(lattice: Lattice, heights: Array) -> Array:
    """Return log R(j h) for each height h and term j, where R(t) is the chance that a path of equal sizes reaches t."""
    n = as_float(lattice.n)
    t = xp.arange(lattice.capacity // 2 + 1, dtype=xp.float32)
    drop = (2 * t + 1) / (n + t + 1)  # By reflection R(t) = C(2n, n - t) / C(2n, n), so R(t + 1) / R(t) is 1 - drop.
    steps = xp.where(drop < 0.5, xp.log1p(-drop), xp.log(xp.maximum(n - t, 0) / (n + t + 1)))
    multiples = _TERMS[None] * xp.minimum(heights, lattice.n + 1).astype(xp.int32)[:, None]
    return xp.pad(xp.cumsum(steps), (1, 0))[xp.minimum(multiples, lattice.n + 1)]


def log_ks_equal_sizes(height: Array, lattice: Lattice) -> Array:
    """Without ties, p = 2 sum_j (-1)^(j - 1) R(j h) exactly (Gnedenko and Korolyuk, 1951)."""
    (terms,) = _log_reflections(lattice, height[None])
    log_p = terms[0] + xp.log(2 * xp.sum(_SIGNS * xp.exp(terms - terms[0])))
    return xp.where(height <= xp.maximum(1, 0.2 * xp.sqrt(as_float(lattice.n))), 0, log_p)


def log_kuiper_equal_sizes(height: Array, lattice: Lattice) -> Array:
    """Without ties, p = 2 sum_j [h R(j h) - (h + 1) R(j (h + 1))] exactly, by reflection between two barriers."""
    near, far = _log_reflections(lattice, xp.stack([height, height + 1]))
    h = as_float(height)
    differences = xp.exp(near - near[0]) * -xp.expm1(far - near + xp.log1p(1 / h))
    log_p = near[0] + xp.log(2 * h * xp.sum(xp.where(near > -xp.inf, differences, 0)))
    return xp.where(height <= xp.maximum(1, 0.5 * xp.sqrt(as_float(lattice.n))), 0, log_p)


def log_ks_asymptotic(distance: Array, size: Array) -> Array:
    """Kolmogorov's (1933) limit is p = 2 sum_j (-1)^(j - 1) exp(-2 j^2 z^2). Vrbik (2018) corrects z for the size."""
    z = distance * xp.sqrt(size)
    z = z + 1 / (6 * xp.sqrt(size)) + (z - 1) / (4 * size)
    log_p = -2 * z**2 + xp.log(2 * xp.sum(_SIGNS * xp.exp(-2 * (_SQUARES - 1) * z**2)))
    return xp.where((z < 0.15) | (distance == 0), 0, log_p)


def log_kuiper_asymptotic(distance: Array, size: Array) -> Array:
    """Kuiper's (1960) limit is p = 2 sum_j (4 j^2 z^2 - 1) exp(-2 j^2 z^2)."""
    # His first-order term is applied as a shift of z, which keeps the tail monotone.
    z = distance * xp.sqrt(size) + 1 / (3 * xp.sqrt(size))
    log_p = -2 * z**2 + xp.log(2 * xp.sum((4 * _SQUARES * z**2 - 1) * xp.exp(-2 * (_SQUARES - 1) * z**2)))
    return xp.where((z < 0.35) | (distance == 0), 0, log_p)


def ks_lattice_cells(n: int, m: int) -> int:
    return (n + m) * min(n, m)


def log_ks_lattice(height: Array, ends_tie: Array, lattice: Lattice, most: int) -> Array:
    """Carry, for each lattice point, the log chance that a path to it has reached `height`. x has at most `most` rows.

    This is the recursion of Hodges (1958), on chances in place of counts, as in Viehmann (2021).
    """
    total = lattice.n + lattice.m

    def of_width(width: int) -> Array:
        x_rows = indices(width)

        def advance(row: Array, log_reached: Array) -> Array:
            rows = row + 1
            via_x = xp.minimum(as_float(x_rows) / as_float(rows), 1)  # This share of a point's paths end in x.
            after_x = xp.pad(log_reached[:-1], (1, 0), constant_values=_LOG_ZERO)
            after_y = xp.where(x_rows < rows, log_reached, _LOG_ZERO)
            top = xp.maximum(after_x, after_y)
            mixed = top + xp.log(via_x * xp.exp(after_x - top) + (1 - via_x) * xp.exp(after_y - top))
            reaches = ends_tie[row] & (xp.abs(lattice.height(x_rows, rows)) >= height)
            return xp.where(row < total, xp.where(reaches, 0, mixed), log_reached)

        return repeat_small_steps(total, advance, xp.full(width, _LOG_ZERO, xp.float32))[lattice.n]

    narrower = [width for width in (128, 512, 2048, 8192, 32768) if 2 * width <= most and on_cpu()]
    return at_width(lattice.n + 1, [*narrower, most + 1], of_width)


def _countable(n: int, m: int) -> bool:
    return min(n, m) <= _MOST_COUNTED_ROWS and math.comb(n + m, n) < _MOST_LABELLINGS


def kuiper_lattice_cells(n: int, m: int) -> float:
    return math.lcm(n, m) * ks_lattice_cells(n, m) if _countable(n, m) else math.inf


def kuiper_lattice_fits(lattice: Lattice, cells: float) -> Array:
    """Say on the device whether `kuiper_lattice_cells` is at most `cells`."""
    n, m = as_float(lattice.n), as_float(lattice.m)
    log_factorials = special.gammaln(xp.stack([n + m, n, m]) + 1)
    countable = log_factorials[0] - log_factorials[1:].sum() < math.log(_MOST_LABELLINGS)
    return countable & (lattice.span * (n + m) * n <= cells)


def log_kuiper_lattice(height: Array, ends_tie: Array, lattice: Lattice) -> Array:
    """For each depth, count the paths whose minimum it is, and those of them that rise `height` above it."""
    total = lattice.n + lattice.m
    # A block holds as many depths as fit, each with a cell for every number of rows of x.
    depths = _KUIPER_BLOCK_CELLS // (lattice.n + 1)
    depth, x_rows = xp.divmod(indices(_KUIPER_BLOCK_CELLS), lattice.n + 1)

    def add_depths(block: Array, counts: Array) -> Array:
        floor = -(block * depths + depth)

        def advance(row: Array, before: Array) -> Array:
            """The counts are indexed by whether a path has touched the floor, whether it has risen, and its cell."""
            visible = ends_tie[row]
            level = lattice.height(x_rows, row + 1)
            paths = before + xp.where((x_rows > 0)[None, None], xp.pad(before[..., :-1], [(0, 0), (0, 0), (1, 0)]), 0)
            paths = xp.where((visible & (level < floor))[None, None], 0, paths)
            for axis, event in enumerate([level == floor, level >= floor + height]):
                marked = xp.stack([xp.zeros_like(paths[0]), paths.sum(axis)], axis)
                paths = xp.where((visible & event)[None, None], marked, paths)
            return xp.where(row < total, paths, before)

        # Every path ends at height 0, which stands in for its start.
        start = set_at(xp.zeros((2, 2, _KUIPER_BLOCK_CELLS), xp.float32), (0, 0), (x_rows == 0) & (depth < depths))
        touched = repeat_small_steps(total, advance, start)[1]
        return counts + xp.where((x_rows == lattice.n)[None], touched, 0).sum(1)

    blocks = ceil_div(lattice.n * lattice.rise + 1, depths)
    narrow, wide = repeat(blocks, add_depths, xp.zeros(2, xp.float32))
    return xp.log(wide / (narrow + wide))


def rank_sum_cells(n: int, m: int) -> float:
    return 2 * ks_lattice_cells(n, m) ** 2 if _countable(n, m) else math.inf


def log_rank_sum_exact(observed: Array, centred_ranks: Array, n: Array, m: Array, reaches: tuple[int, ...]) -> Array:
    """Return the log share of the subsets of n rows whose sum of centred ranks is as far from zero as `observed`.

    The shift algorithm (Streitberg and Roehmel, 1986) counts subsets by size and sum. No sum passes n m, which is at
    most the last of the `reaches`.
    """

    def within(reach: int) -> Array:
        def advance(row: Array, subsets: Array) -> Array:
            grown = xp.pad(xp.roll(subsets[:-1], centred_ranks[row], axis=1), [(1, 0), (0, 0)])
            return xp.where(row < n + m, subsets + grown, subsets)

        start = xp.zeros((min(math.isqrt(reach), _MOST_COUNTED_ROWS) + 1, 2 * reach + 1), xp.float32)
        subsets = repeat_small_steps(n + m, advance, set_at(start, (0, reach), 1))[n]
        as_far = xp.abs(xp.arange(-reach, reach + 1, dtype=xp.float32)) >= xp.abs(observed)
        return xp.log(xp.where(as_far, subsets, 0).sum() / subsets.sum())

    return at_width(n * m, reaches, within)
