"""Decision trees on the ranks of the features, grown by matrix products.

With A the 0/1 matrix of which rows pass which candidate split, every candidate's sums in every node are A times
the nodes' gradients. The gradients are whole numbers, so those sums are exact in any order and on any device.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from c2st_jax.core.loops import at, matmul
from c2st_jax.core.sizes import Count, as_float, indices
from c2st_jax.numerics.ranks import FEWEST_TIED, places_among, sort_keys

# A column offers each tree this many splits: cuts of its ranks, and whether the value is tied.
SPLITS_A_COLUMN = 8
# Float32 adds whole numbers exactly up to the product of these.
MOST_ROWS, _UNIT = 2**13, 2.0**11


class Splits(NamedTuple):
    """A row goes right if `code & mask > cut`, for its code in `column`."""

    column: Array
    mask: Array
    cut: Array

    def at(self, index: Array) -> "Splits":
        return Splits(*(at(each, index) for each in self))


class Tree(NamedTuple):
    """`splits` has the inner nodes level by level, and `gains` says how much each lowered the loss."""

    splits: Splits
    gains: Array
    leaves: Array


def encode(reference: Array, rows: Array) -> Array:
    """(d, rows) of codes: four times each value's midrank among the `sorted_columns`, plus 1 if it is tied there."""
    start, end = places_among(reference, sort_keys(rows.T))
    return 2 * (start + end) + (end - start >= FEWEST_TIED)


def candidate_splits(columns: Array, reference_count: Count, number: Array) -> Splits:
    """(columns, SPLITS_A_COLUMN). Each tree `number` shifts the cuts, so a few of them soon cover every rank."""
    cuts, shift = SPLITS_A_COLUMN - 1, (128 + 159 * number) & 255  # steps of the golden ratio
    ranks = lax.div((256 * indices(SPLITS_A_COLUMN) + shift) * 2 * reference_count, jnp.int32(256 * cuts))
    is_cut = np.arange(SPLITS_A_COLUMN) < cuts
    parts = columns[:, None], np.where(is_cut, -1, 1).astype(np.int32)[None], jnp.where(is_cut, 2 * ranks + 1, 0)[None]
    return Splits(*jnp.broadcast_arrays(*parts))


def _descend(splits: Splits, node: Array, codes: Array) -> Array:
    column, mask, cut = splits.at(node)
    return 2 * node + (at(codes, (column, indices(len(node)))) & mask > cut)


def predict(tree: Tree, codes: Array) -> Array:
    node = jnp.zeros(codes.shape[1], jnp.int32)
    for level in range(len(tree.leaves).bit_length() - 1):
        node = _descend(Splits(*(each[2**level - 1 :] for each in tree.splits)), node, codes)
    return at(tree.leaves, node)


def grow(codes: Array, candidates: Splits, derivatives: Array, depth: int, penalty: Array) -> tuple[Tree, Array]:
    """One Newton step, and each row's leaf. `derivatives` is (2, rows): the loss's first two, neither above 1."""
    # Plain rounding would lose all of a sample whose many rows each weigh very little.
    dither = as_float((159 * indices(codes.shape[1])) & 255) / 256 + 2.0**-9
    derivatives, penalty = jnp.floor(derivatives * _UNIT + dither[None]), penalty * _UNIT + 1
    passes = at(codes, candidates.column[:, 0])[:, None] & candidates.mask[..., None] > candidates.cut[..., None]
    passes, candidates = as_float(passes).reshape(-1, codes.shape[1]), Splits(*(each.ravel() for each in candidates))

    def worth(sums: Array) -> Array:
        return sums[:, 0] ** 2 / (sums[:, 1] + penalty)

    # `totals` is (nodes, 2, 1), and `right` (nodes, 2, candidates).
    totals, right = derivatives.sum(1)[None, :, None], matmul(derivatives, passes.T)[None]
    node, chosen, gains = jnp.zeros(codes.shape[1], jnp.int32), [], []
    for level in range(depth):
        if level:
            # A left child's sums are its parent's less its sibling's.
            inside = (node[None] == 2 * indices(len(right))[:, None] + 1)[:, None]
            own = matmul(jnp.where(inside, derivatives[None], 0).reshape(-1, len(node)), passes.T).reshape(right.shape)
            right = _interleave(right - own, own)
        gain = worth(right) + worth(totals - right) - worth(totals)
        best = gain.argmax(1).astype(jnp.int32)
        taken = jnp.take_along_axis(right, best[:, None, None], 2, mode="promise_in_bounds")
        totals, node = _interleave(totals - taken, taken), _descend(candidates.at(best), node, codes)
        chosen.append(best)
        gains.append(gain.max(1) / _UNIT)
    leaves = -totals[:, 0, 0] / (totals[:, 1, 0] + penalty)
    return Tree(candidates.at(jnp.concatenate(chosen)), jnp.concatenate(gains), leaves), node


def _interleave(left: Array, right: Array) -> Array:
    return jnp.stack([left, right], axis=1).reshape(-1, *left.shape[1:])
