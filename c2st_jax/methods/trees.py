"""The classifier test with gradient-boosted trees (Friedman, 2001), which are grown by matrix products.

Each value is first encoded as its rank among some reference rows. With A the 0/1 matrix of which rows pass which
candidate split, every candidate's sums in every node are A times the nodes' gradients. The gradients are rounded to
whole numbers, so those sums are exact in any order and on any device.
"""

import dataclasses
from typing import NamedTuple, Self

import jax
import numpy as np
from jax import Array

from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.fields import NON_NEGATIVE, POSITIVE, at_least, pytree, static, traced
from c2st_jax.core.limits import MOST_TREE_DEPTH, MOST_TREES
from c2st_jax.core.loops import at_width, block_rows, half_and_full_width, map_blocks, scan_up_to
from c2st_jax.core.method import Details, Fit
from c2st_jax.core.padded import Padded, value_of
from c2st_jax.core.primitives import add_at, at, matmul, repeat
from c2st_jax.core.runners import lax, nn, on_numpy, xp
from c2st_jax.core.sizes import Count, as_float, indices, least, remainder
from c2st_jax.kit.base import feature_room
from c2st_jax.kit.classifier import ClassifierTest, Scaling
from c2st_jax.numerics.ranks import FEWEST_TIED, places_among, sort_keys, sorted_columns

# A column offers each tree this many splits. The last asks whether the value is tied, and the others cut its ranks.
_SPLITS_A_COLUMN = 8
# A tree learns from at most this many rows and columns. Larger data are taken in turns.
_MOST_ROWS = 2**13
_MOST_COLUMNS = 128
# A gradient of 1 is rounded to this. Times `_MOST_ROWS` it is 2^24, up to which float32 adds whole numbers exactly.
_UNIT = 2.0**11
# Steps of this many 256ths, which is about the golden ratio, spread evenly over the unit interval.
_GOLDEN_STEP = 159
# Bisection finds a rank among this many rows in 11 steps.
_REFERENCE_ROWS = 2047
# Room for a tree costs only the memory of its nodes.
_TREE_ROOMS = (256, 4096)


class Splits(NamedTuple):
    """A row goes right if `code & mask > cut`, for its code in `column`."""

    column: Array
    mask: Array
    cut: Array

    def at(self, index: Array) -> "Splits":
        return Splits(at(self.column, index), at(self.mask, index), at(self.cut, index))

    def sends_right(self, codes: Array) -> Array:
        """Apply one split to each row of the (d, rows) codes."""
        return (at(codes, (self.column, indices(codes.shape[1]))) & self.mask) > self.cut


class Tree(NamedTuple):
    splits: Splits  # the inner nodes, level by level
    gains: Array  # how much each lowered the loss
    leaves: Array


class Forest(NamedTuple):
    reference: Array  # the sorted columns that rank a row
    trees: Tree  # stacked, with the learning rate in their leaves


@pytree
class TreeC2ST(ClassifierTest[Forest]):
    """The classifier two-sample test with gradient-boosted trees, `c2st_trees`: the usual choice for tables.

    The statistic is the trees' balanced accuracy on the held-out rows. They see only each value's rank in its column
    and whether it is tied, so units and wild values do not matter. Each tree learns from up to 4,096 rows of each
    sample and 128 features, taken in turn, so the time is linear in the data.

    Attributes:
        trees: how many are added, each a Newton step on the logistic loss.
        depth: the splits from a tree's root to a leaf.
        learning_rate: the share of each step that is taken.
        regularization: the L2 penalty on a leaf.
        statistic: "accuracy" is the balanced accuracy on the held-out rows. "score" is their mean P(y) in y less
            that in x, and is more powerful. "logit" is the same gap in the log odds.
        null: "exact" is the hypergeometric law for an accuracy, or McNemar's test for pairs. It permutes for a score,
            and for groups, strata and several samples. The others are "permutation", the paper's "gaussian" and, for an
            accuracy, "binomial". The last two need equal sizes.
        train_fraction: the share of each sample that trains. The rest is tested.
        standardize: has no effect on trees.
        permutations: how many times the labels are redrawn for a resampled p-value.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = np.random.default_rng(0).normal([0, 1], size=(100, 2)).T
        >>> cj.two_sample_test(x, y + 2, cj.methods.TreeC2ST(learning_rate=0.05), rng=0).accuracy > 0.85
        True

    References:
        The test is that of Lopez-Paz and Oquab, Revisiting Classifier Two-Sample Tests, 2017.
    """

    title = "C2ST with boosted trees"

    trees: int = static(default=60, rule=at_least(1, MOST_TREES))
    depth: int = static(default=4, rule=at_least(1, MOST_TREE_DEPTH))
    learning_rate: float = traced(default=0.15, rule=POSITIVE)
    regularization: float = traced(default=5.0, rule=NON_NEGATIVE)

    def memory(self, shape: Shape) -> int:
        candidates = _SPLITS_A_COLUMN * min(shape.d, _MOST_COLUMNS)
        rows = min(shape.n + shape.m, _MOST_ROWS)
        return 2 * super().memory(shape) + 8 * candidates * rows + 32 * 2**self.depth * (rows + candidates + self.trees)

    def numpy_seconds(self, shape: Shape) -> float:
        rows = shape.n + shape.m
        cells = _SPLITS_A_COLUMN * min(shape.d, _MOST_COLUMNS) * min(rows * self.train_fraction, _MOST_ROWS)
        a_tree = self.depth * (7e-5 + 1e-8 * rows) + (cells + 20 * rows) * (4e-10 + 2e-11 * 2**self.depth)
        return super().numpy_seconds(shape) + 1e-7 * rows * shape.d + self.trees * a_tree * int(shape.design.contrasts)

    def for_witness(self, shape: Shape) -> Self:
        """The witness gets a heavier penalty, which shrinks the leaves that hold few rows."""
        return dataclasses.replace(super().for_witness(shape), regularization=self.regularization + 20)

    def padded_fields(self, shape: Shape, capacity: int) -> dict[str, object]:
        return super().padded_fields(shape, capacity) | {"trees": Padded.within(self.trees, _TREE_ROOMS)}

    def feature_room(self, d: int) -> int:
        return feature_room(d)

    def trimmed(self, details: Details, d: int) -> Details:
        return {name: values[:, :d] if name == "split_gain" else values for name, values in details.items()}

    @property
    def _scaling(self) -> Scaling:
        return "none"  # Trees need no scaling, and its rounding could merge distinct values.

    def train(self, key: Array, batch: Batch) -> Fit[Forest]:
        leading = batch.leading(_REFERENCE_ROWS)
        reference = sorted_columns(leading.rows, leading.total)

        def of_width(width: int) -> Tree:
            return self._boost(encode(reference, batch.rows[:width]), batch, leading.total)

        grown = at_width(batch.total, half_and_full_width(batch.capacity), of_width)
        gains = add_at(xp.zeros(batch.d, xp.float32), grown.splits.column, xp.maximum(grown.gains, 0))
        details = {"split_gain": gains / (gains.sum() + 1e-30)}
        return Fit(Forest(reference, grown), xp.isfinite(grown.leaves).all(), details)

    def _boost(self, codes: Array, batch: Batch, reference_count: Count) -> Tree:
        """Grow the trees one after another on the logistic loss, in which both samples weigh the same."""
        (d, width), (n, m) = codes.shape, batch.counts
        in_turns = width > _MOST_ROWS
        all_used = n + m <= _MOST_ROWS
        x_rows, y_rows = (xp.where(all_used, rows, least(rows, _MOST_ROWS // 2)) for rows in (n, m))
        place = indices(min(width, _MOST_ROWS))
        is_y = place >= x_rows
        weights = as_float(least(x_rows, y_rows)) / as_float(xp.where(is_y, y_rows, x_rows))
        weights = xp.where(place < x_rows + y_rows, weights, 0)
        rate, penalty = xp.float32(self.learning_rate), xp.float32(self.regularization)

        def add_tree(log_odds: Array, number: Array) -> tuple[Array, Tree]:
            # Padding repeats the last real column, and so never offers a better split.
            columns = xp.minimum(indices(min(d, _MOST_COLUMNS)), value_of(batch.features) - 1)
            if d > _MOST_COLUMNS:
                columns = (number * _MOST_COLUMNS + columns) % d
            used_codes, used_log_odds = codes, log_odds
            if in_turns:
                in_x = number * x_rows + place
                in_y = number * y_rows + xp.abs(place - x_rows)
                rows = xp.where(is_y, n + remainder(in_y, m), remainder(in_x, n))
                used_codes, used_log_odds = at(codes.T, rows).T, at(log_odds, rows)
            chance = nn.sigmoid(used_log_odds)
            derivatives = xp.stack([chance - as_float(is_y), chance * (1 - chance)]) * weights[None]
            candidates = candidate_splits(columns, reference_count, number)
            tree, leaf = grow(used_codes, candidates, derivatives, self.depth, penalty)
            # Without a penalty, a leaf of confident mistakes would take an endless step.
            tree = tree._replace(leaves=rate * xp.clip(tree.leaves, -4, 4))
            return log_odds + (predict(tree, codes) if in_turns else at(tree.leaves, leaf)), tree

        return scan_up_to(self.trees, add_tree, xp.zeros(width, xp.float32))

    def log_odds(self, classifier: Forest, rows: Array, count: Count) -> Array:
        def of_block(rows: Array) -> Array:
            codes = encode(classifier.reference, rows)
            if on_numpy():
                return predict(classifier.trees, codes).sum(0)

            def add(number: Array, total: Array) -> Array:
                return total + predict(jax.tree.map(lambda field: at(field, number), classifier.trees), codes)

            return repeat(value_of(self.trees), add, xp.zeros(len(rows), xp.float32))

        return map_blocks(of_block, rows, block_rows(len(rows), cpu=4096, accelerator=2**16), count)


def encode(reference: Array, rows: Array) -> Array:
    """Return (d, rows) codes: four times each midrank among the `sorted_columns`, plus 1 if the value is tied."""
    start, end = places_among(reference, sort_keys(rows.T))
    return 2 * (start + end) + (end - start >= FEWEST_TIED)


def candidate_splits(columns: Array, reference_count: Count, number: Array) -> Splits:
    """Return (columns, splits) candidates. Each tree `number` shifts the even cuts, so they soon cover every rank."""
    cuts = _SPLITS_A_COLUMN - 1
    shift = (128 + _GOLDEN_STEP * number) & 255
    doubled_ranks = lax.div((256 * indices(_SPLITS_A_COLUMN) + shift) * 2 * reference_count, xp.int32(256 * cuts))
    is_cut = np.arange(_SPLITS_A_COLUMN) < cuts
    masks = np.where(is_cut, -1, 1).astype(np.int32)  # A cut reads every bit of a code, and the tie only the last.
    thresholds = xp.where(is_cut, 2 * doubled_ranks + 1, 0)
    blank = xp.zeros((len(columns), _SPLITS_A_COLUMN), xp.int32)
    return Splits(blank + columns[:, None], blank + masks[None], blank + thresholds[None])


def predict(tree: Tree, codes: Array) -> Array:
    """Return the value of each row's leaf. Stacked trees give (trees, rows) values."""
    *stacked, leaves = tree.leaves.shape
    # The trees' nodes are laid end to end.
    number = indices(*stacked)[:, None] if stacked else 0
    splits = Splits(*(field.ravel() for field in tree.splits))
    node = xp.zeros(codes.shape[1], xp.int32)
    for level in range(leaves.bit_length() - 1):
        node = 2 * node + splits.at(number * (leaves - 1) + 2**level - 1 + node).sends_right(codes)
    return at(tree.leaves.ravel(), number * leaves + node)


def grow(codes: Array, candidates: Splits, derivatives: Array, depth: int, penalty: Array) -> tuple[Tree, Array]:
    """Return the greedy tree for one Newton step, and each row's leaf.

    `derivatives` is (2, rows), and holds the loss's first two, neither above 1. With G and H their sums in a node,
    the node's value is -G / (H + penalty), and its worth is G^2 / (H + penalty) (Chen and Guestrin, 2016).
    """
    rows = codes.shape[1]
    # Plain rounding would lose all of a sample whose many rows each weigh very little.
    dither = as_float((_GOLDEN_STEP * indices(rows)) & 255) / 256 + 2.0**-9
    derivatives = xp.floor(derivatives * _UNIT + dither[None])
    penalty = penalty * _UNIT + 1  # The 1 keeps an empty node from dividing by zero.
    passes = (at(codes, candidates.column[:, 0])[:, None] & candidates.mask[..., None]) > candidates.cut[..., None]
    passes = as_float(passes).reshape(-1, rows)
    candidates = Splits(*(field.ravel() for field in candidates))

    def worth(sums: Array) -> Array:
        return sums[:, 0] ** 2 / (sums[:, 1] + penalty)

    # `totals` has each node's sums as (nodes, 2, 1). `passing` has those that go right, as (nodes, 2, candidates).
    totals = derivatives.sum(1)[None, :, None]
    passing = matmul(derivatives, passes.T)[None]
    node = xp.zeros(rows, xp.int32)
    chosen, gains = [], []
    for level in range(depth):
        if level:
            # Only right children are summed. A left child's sums are its parent's less its sibling's.
            inside = (node[None] == 2 * indices(len(passing))[:, None] + 1)[:, None]
            in_right = (as_float(inside) * derivatives[None]).reshape(-1, rows)
            of_right = matmul(in_right, passes.T).reshape(passing.shape)
            passing = _interleave(passing - of_right, of_right)
        gain = worth(passing) + worth(totals - passing) - worth(totals)
        best = gain.argmax(1).astype(xp.int32)
        right = at(passing.swapaxes(1, 2), (indices(len(best)), best))[..., None]
        totals = _interleave(totals - right, right)
        node = 2 * node + candidates.at(best).at(node).sends_right(codes)
        chosen.append(best)
        gains.append(gain.max(1) / _UNIT)
    leaves = -totals[:, 0, 0] / (totals[:, 1, 0] + penalty)
    return Tree(candidates.at(xp.concatenate(chosen)), xp.concatenate(gains), leaves), node


def _interleave(left: Array, right: Array) -> Array:
    return xp.stack([left, right], axis=1).reshape(-1, *left.shape[1:])
