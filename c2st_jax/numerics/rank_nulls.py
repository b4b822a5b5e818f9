"""Null distributions of the Kolmogorov-Smirnov, Kuiper and Mann-Whitney statistics.

A labelling of the sorted rows is a lattice path that rises m/g at a row of x and falls n/g at a row of y,
with g = gcd(n, m). Its height is the difference of the distribution functions times lcm(n, m).
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_TERMS = np.arange(1, 65, dtype=np.int32)
_SQUARES = _TERMS.astype(np.float32) ** 2
_SIGNS = np.where(_TERMS % 2, 1, -1).astype(np.float32)


def path_height(x_rows: Array, rows: Array, n: int, m: int) -> Array:
    """The height after `rows` rows, of which `x_rows` are x. An exact integer unless that would overflow."""
    g = math.gcd(n, m)
    dtype = jnp.int32 if math.lcm(n, m) < 2**30 else jnp.float32
    return x_rows.astype(dtype) * (m // g) - (rows - x_rows).astype(dtype) * (n // g)


def _log_reflections(n: int) -> Array:
    """log C(2n, n - t) / C(2n, n) for t = 0 to n + 1."""
    i = jnp.arange(n, dtype=jnp.float32)
    share = (2 * i + 1) / (n + i + 1)
    steps = jnp.where(share < 0.5, jnp.log1p(-share), jnp.log((n - i) / (n + i + 1)))
    return jnp.concatenate([jnp.zeros(1, jnp.float32), jnp.cumsum(steps), jnp.full(1, -jnp.inf, jnp.float32)])


def log_ks_equal_sizes(height: Array, n: int) -> Array:
    """Exact without ties, by the reflection principle (Gnedenko and Korolyuk)."""
    terms = _log_reflections(n)[jnp.minimum(_TERMS * height, n + 1)]
    log = terms[0] + jnp.log(2 * jnp.sum(_SIGNS * jnp.exp(terms - terms[0])))
    return jnp.where(height <= max(1, 0.2 * math.sqrt(n)), 0, log)


def log_kuiper_equal_sizes(height: Array, n: int) -> Array:
    """Exact without ties, by repeated reflection between two barriers."""
    table, k = _log_reflections(n), height.astype(jnp.float32)
    near, far = (table[jnp.minimum(_TERMS * h, n + 1)] for h in (height, height + 1))
    differences = jnp.exp(near - near[0]) * -jnp.expm1(far - near + jnp.log1p(1 / k))
    log = near[0] + jnp.log(2 * k * jnp.sum(jnp.where(near > -jnp.inf, differences, 0)))
    return jnp.where(height <= max(1, 0.5 * math.sqrt(n)), 0, log)


def log_ks_asymptotic(distance: Array, n: int, m: int) -> Array:
    """Kolmogorov's limit, with Vrbik's (2018) correction for the effective size."""
    size = n * m / (n + m)
    z = distance * math.sqrt(size)
    z = z + 1 / (6 * math.sqrt(size)) + (z - 1) / (4 * size)
    log = -2 * z**2 + jnp.log(2 * jnp.sum(_SIGNS * jnp.exp(-2 * (_SQUARES - 1) * z**2)))
    return jnp.where((z < 0.15) | (distance == 0), 0, log)


def log_kuiper_asymptotic(distance: Array, n: int, m: int) -> Array:
    """Kuiper's limit. His first-order term is applied as a shift, which keeps the tail monotone."""
    size = n * m / (n + m)
    z = distance * math.sqrt(size) + 1 / (3 * math.sqrt(size))
    log = -2 * z**2 + jnp.log(2 * jnp.sum((4 * _SQUARES * z**2 - 1) * jnp.exp(-2 * (_SQUARES - 1) * z**2)))
    return jnp.where((z < 0.35) | (distance == 0), 0, log)


def ks_lattice_cells(n: int, m: int) -> int:
    return (n + m) * min(n, m)


def log_ks_lattice(height: Array, ends_tie: Array, n: int, m: int) -> Array:
    """Exact given the ties: for each lattice point, the log chance that a path to it has reached `height`."""
    n, m = min(n, m), max(n, m)
    x_rows = jnp.arange(n + 1, dtype=jnp.int32)

    def advance(log_reached: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
        rows, visible = row
        via_x = jnp.minimum(x_rows.astype(jnp.float32) / rows.astype(jnp.float32), 1)
        after_x = jnp.pad(log_reached[:-1], (1, 0), constant_values=-1e30)
        after_y = jnp.where(x_rows < rows, log_reached, -1e30)
        top = jnp.maximum(after_x, after_y)
        mixed = top + jnp.log(via_x * jnp.exp(after_x - top) + (1 - via_x) * jnp.exp(after_y - top))
        return jnp.where(visible & (jnp.abs(path_height(x_rows, rows, n, m)) >= height), 0, mixed), None

    rows = jnp.arange(1, n + m + 1, dtype=jnp.int32)
    return lax.scan(advance, jnp.full(n + 1, -1e30, jnp.float32), (rows, ends_tie))[0][n]


def _countable(n: int, m: int) -> bool:
    """Whether the number of labellings fits in a float32."""
    return min(n, m) < 70 and math.comb(n + m, n) < 1e37


def kuiper_lattice_cells(n: int, m: int) -> float:
    return math.lcm(n, m) * ks_lattice_cells(n, m) if _countable(n, m) else math.inf


def log_kuiper_lattice(height: Array, ends_tie: Array, n: int, m: int) -> Array:
    """Exact given the ties: for each depth, count the paths whose minimum it is and that rise far enough."""
    n, m = min(n, m), max(n, m)
    x_rows = jnp.arange(n + 1, dtype=jnp.int32)[:, None]
    floor = -jnp.arange(math.lcm(n, m) + 1, dtype=jnp.int32)[None]

    # paths[touched the floor, rose far enough, rows of x, depth]
    def visit(paths: Array, level: Array, visible: Array) -> Array:
        paths = jnp.where((visible & (level < floor))[None, None], 0, paths)
        for axis, event in enumerate([level == floor, level >= floor + height]):
            marked = jnp.stack([jnp.zeros_like(paths[0]), paths.sum(axis)], axis)
            paths = jnp.where((visible & event)[None, None], marked, paths)
        return paths

    def advance(paths: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
        rows, visible = row
        paths = paths + jnp.pad(paths[:, :, :-1], [(0, 0), (0, 0), (1, 0), (0, 0)])
        return visit(paths, path_height(x_rows, rows, n, m), visible), None

    # Every path ends at height 0, which stands in for its start.
    start = jnp.zeros((2, 2, n + 1, floor.size), jnp.float32).at[0, 0, 0].set(1)
    paths = lax.scan(advance, start, (jnp.arange(1, n + m + 1, dtype=jnp.int32), ends_tie))[0]
    return jnp.log(paths[1, 1, n].sum() / float(math.comb(n + m, n)))


def rank_sum_cells(n: int, m: int) -> float:
    return 2 * ks_lattice_cells(n, m) ** 2 if _countable(n, m) else math.inf


def log_rank_sum_exact(observed: Array, centred_ranks: Array, n: int, m: int) -> Array:
    """Exact given the ties: the share of subsets whose sum of centred ranks is as far from zero."""
    n, total = min(n, m), n + m
    reach = n * total

    def advance(subsets: Array, rank: Array) -> tuple[Array, None]:
        return subsets + jnp.pad(jnp.roll(subsets[:-1], rank, axis=1), [(1, 0), (0, 0)]), None

    start = jnp.zeros((n + 1, 2 * reach + 1), jnp.float32).at[0, reach].set(1)
    subsets = lax.scan(advance, start, centred_ranks)[0][n]
    as_far = jnp.abs(jnp.arange(-reach, reach + 1, dtype=jnp.float32)) >= jnp.abs(observed)
    return jnp.log(jnp.where(as_far, subsets, 0).sum() / subsets.sum())
