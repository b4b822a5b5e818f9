"""Distances between rows, and the kernels that are built on them.

Quantiles of the distances choose a kernel's bandwidth. A kernel is Gaussian, Laplace or a user's function. A matrix
over all the pairs of a batch's rows is too large to store, so `fold_upper_tiles` visits it a tile at a time.
"""

import inspect
from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

import jax
from jax import Array
from jax.typing import ArrayLike

from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.fields import CALLABLE, one_of
from c2st_jax.core.loops import block_rows, in_blocks, map_blocks
from c2st_jax.core.primitives import matmul, repeat, replace_if, smallest_with_rank
from c2st_jax.core.runners import lax, xp
from c2st_jax.core.sizes import Count, as_float, ceil_div, indices, mean_of
from c2st_jax.numerics.scaling import Scaler

T = TypeVar("T")
Kernel = str | Callable[..., Array]
KERNEL = one_of("gaussian", "laplace") | CALLABLE

# Up to this many features, subtracting is as fast as a matrix product and has no cancellation.
_DIRECT_FEATURES = 4
# A tile has at most this many rows and columns.
_ACCELERATOR_TILE = 1024
# A witness keeps this many rows, so that it takes time linear in the rows that it scores.
_WITNESS_ROWS = 8192
_SCORING_ROWS = 256


def squared_distances(a: Array, b: Array, a_norms: Array | None = None) -> Array:
    """Return the (len(a), len(b)) squared distances between roughly centred rows. a's squared norms may be at hand."""
    if a.shape[1] <= _DIRECT_FEATURES:
        terms = [(a[:, j, None] - b[None, :, j]) ** 2 for j in range(a.shape[1])]
        return sum(terms[1:], terms[0])
    norms = ((a**2).sum(1) if a_norms is None else a_norms)[:, None] + (b**2).sum(1)[None]
    squared = norms - 2 * matmul(a, b.T)
    # Equal rows must be at distance zero, not at the product's rounding error, which is a few parts in 1e7.
    return xp.where(squared <= 1e-6 * norms, 0, squared)


def manhattan_distances(a: Array, b: Array) -> Array:
    """Return the (len(a), len(b)) sums over the features of the absolute differences."""

    def add(total: Array, columns: tuple[Array, ...]) -> tuple[Array, None]:
        return sum((xp.abs(u[:, None] - v[None]) for u, v in zip(*columns, strict=True)), total), None

    blocks = tuple(in_blocks(rows.T, min(a.shape[1], 8)) for rows in (a, b))
    return lax.scan(add, xp.zeros((len(a), len(b)), xp.float32), blocks)[0]


def laplace_and_gaussian(of_l1: Array, of_l2: Array) -> Callable[[Array, Array], Array]:
    """Return a function from two blocks of rows to exp(-L1 / h) and then exp(-L2^2 / h^2), at each bandwidth."""

    def kernels(a: Array, b: Array) -> Array:
        parts = (manhattan_distances(a, b), -1 / of_l1), (squared_distances(a, b), -1 / of_l2**2)
        # Values below exp(-40) add nothing, and their squares would be subnormal, which is slow.
        return xp.concatenate([xp.exp(xp.maximum(own[None] * rates[:, None, None], -40)) for own, rates in parts])

    return kernels


def _accurate_squared_distances(a: Array, b: Array, length: Array) -> Array:
    """Return squared distances that are accurate at the scale of `length`, however far the rows are from the centre."""
    squared = squared_distances(a, b)
    if a.shape[1] <= _DIRECT_FEATURES:
        return squared

    def by_subtraction() -> Array:
        def add(total: Array, columns: tuple[Array, Array]) -> tuple[Array, None]:
            return total + (columns[0][:, None] - columns[1][None]) ** 2, None

        return lax.scan(add, xp.zeros_like(squared), (a.T, b.T))[0]

    # Rounding matters only between near rows, which are about equally far from the centre. Within this
    # reach, it is about 1e-4 of the squared length.
    reach = xp.minimum((a**2).sum(1).max(), (b**2).sum(1).max())
    return replace_if(reach > 1e3 * length**2, by_subtraction, squared)


def distance_quantiles(rows: Array, count: Count, shares: ArrayLike) -> Array:
    """Return quantiles of the non-zero distances between the first `count` rows, or 1 if the rows are all equal."""
    real = indices(len(rows)) < count
    # Positive floats are ordered as their bits are.
    bits = lax.bitcast_convert_type(xp.where(real[:, None] & real[None], squared_distances(rows, rows), 0), xp.int32)
    zeros = xp.sum(bits == 0, dtype=xp.int32)

    def quantile(share: Array) -> Array:
        rank = zeros + xp.ceil(share * as_float(bits.size - zeros)).astype(xp.int32)
        squared = smallest_with_rank(bits, rank)
        return xp.where(zeros < bits.size, xp.sqrt(lax.bitcast_convert_type(squared, xp.float32)), 1)

    return lax.map(quantile, xp.asarray(shares, xp.float32)) if xp.ndim(shares) else quantile(xp.float32(shares))


def median_distance(rows: Array, count: Count) -> Array:
    return distance_quantiles(rows, count, 0.5)


def neighbour_distance(rows: Array, count: Count, cap: Array) -> Array:
    """Average the distance from each of the first `count` rows to its nearest. None counts for more than `cap`."""
    place = indices(len(rows))
    is_other = (place[:, None] != place[None]) & (place < count)[None]
    nearest = xp.sqrt(xp.where(is_other, squared_distances(rows, rows), xp.inf).min(1))
    return mean_of(xp.minimum(nearest, cap), count)


def has_bandwidth(kernel: Kernel) -> bool:
    """Say whether the kernel has a bandwidth. A user's kernel has one when it needs a third argument."""
    if isinstance(kernel, str):
        return True
    parameters = inspect.signature(kernel).parameters.values()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) > 2


def radial_kernel(kernel: str, squared: Array) -> Array:
    """Evaluate a named kernel at a squared distance, which is measured in bandwidths."""
    if kernel == "gaussian":
        return xp.exp(-0.5 * squared)
    return xp.exp(-xp.sqrt(squared + 1e-30))  # The offset keeps the gradient finite at zero.


def gram(kernel: Kernel, a: Array, b: Array, bandwidth: Array) -> Array:
    """Return the (len(a), len(b)) kernel matrix."""
    if isinstance(kernel, str):
        return radial_kernel(kernel, _accurate_squared_distances(a, b, bandwidth) * bandwidth**-2)
    extra = (bandwidth,) if has_bandwidth(kernel) else ()
    if _takes_matrices(kernel, a.shape[1], extra):
        return kernel(a, b, *extra).astype(xp.float32)
    return jax.vmap(lambda u: jax.vmap(lambda v: kernel(u, v, *extra))(b))(a).astype(xp.float32)


def paired_kernel(kernel: Kernel, a: Array, b: Array, bandwidth: Array) -> Array:
    """Return k(a[i], b[i]) for each i."""
    if isinstance(kernel, str):
        return radial_kernel(kernel, ((a - b) ** 2).sum(1) * bandwidth**-2)
    return jax.vmap(lambda u, v: gram(kernel, u[None], v[None], bandwidth)[0, 0])(a, b)


def _takes_matrices(kernel: Callable[..., Array], d: int, extra: tuple[Array, ...]) -> bool:
    """Say whether a user's kernel maps two matrices to their Gram matrix, rather than two rows to a number."""
    failure = None
    # The matrices get d + 1 and d + 2 rows, so that no axis can be mistaken for another.
    for a_rows, b_rows in ((d + 1,), (d + 2,)), ((), ()):
        a, b = (jax.ShapeDtypeStruct((*rows, d), xp.float32) for rows in (a_rows, b_rows))
        try:
            if jax.eval_shape(kernel, a, b, *extra).shape == a_rows + b_rows:
                return bool(a_rows)
        except (TypeError, ValueError, IndexError) as error:
            failure = error
    raise TypeError(
        "kernel must be written with jax.numpy, and map two rows to a number or two matrices to their "
        "Gram matrix: kernel(a, b), or kernel(a, b, bandwidth)."
    ) from failure


class MeanKernels(NamedTuple):
    """The witness of an MMD is a weighted sum of the kernel at some scaled rows. Those of x weigh negatively."""

    scaler: Scaler
    bandwidth: Array
    rows: Array
    weights: Array

    @classmethod
    def of(cls, shuffled: Batch, scaler: Scaler, bandwidth: Array) -> Self:
        kept = shuffled.leading(_WITNESS_ROWS)
        weights = as_float(kept.is_y) / as_float(kept.m) - as_float(kept.is_x) / as_float(kept.n)
        return cls(scaler, bandwidth, kept.with_rows(scaler(kept.rows)).rows, weights)

    def score(self, between: Callable[[Array, Array], Array], rows: Array, count: Count | None) -> Array:
        def difference(block: Array) -> Array:
            values = between(block, self.rows)
            return matmul(xp.where(self.weights[None] == 0, 0, values), self.weights)

        return map_blocks(difference, self.scaler(rows), _SCORING_ROWS, count)


def tile_rows(batch: Batch) -> int:
    """Choose the side of a tile, as a multiple of eight where the batch allows."""
    # An accelerator's small batches are mostly padding, and run enough at a time for smaller tiles to fill it.
    wide = _ACCELERATOR_TILE if batch.capacity > 4 * _ACCELERATOR_TILE else _ACCELERATOR_TILE // 2
    size = block_rows(2 * batch.capacity, cpu=256, accelerator=wide)
    return min(size - size % 8 if size >= 8 else size, batch.capacity)


def tiled_memory(shape: Shape, permutations: int) -> int:
    """Estimate the bytes of the relabellings, and of a tile's work on them."""
    rows = shape.n + shape.m
    tile = min(rows, max(_ACCELERATOR_TILE, shape.group))
    return (2 * rows + 16 * tile) * (permutations + 1) + 16 * tile**2


def fold_upper_tiles(add: Callable[[Array, Array, T], T], state: T, count: Count, size: int, capacity: int) -> T:
    """Run `state = add(i, j, state)` for the tiles on and above the diagonal that hold real rows."""
    if capacity <= size:
        return add(xp.int32(0), xp.int32(0), state)

    def advance(_: Array, carried: tuple[Array, Array, T]) -> tuple[Array, Array, T]:
        i, j, state = carried
        return xp.where(i == j, 0, i + 1), j + (i == j), add(i, j, state)

    tiles = ceil_div(count, size)
    return repeat(tiles * (tiles + 1) // 2, advance, (xp.int32(0), xp.int32(0), state))[2]
