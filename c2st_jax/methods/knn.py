"""The classifier test with k nearest neighbours."""

import math

from jax import Array

from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.fields import NONE, at_least, pytree, static
from c2st_jax.core.method import Fit
from c2st_jax.core.padded import Padded, room_of, value_of
from c2st_jax.core.random import coin
from c2st_jax.core.runners import xp
from c2st_jax.core.sizes import Count, as_float, train_rows
from c2st_jax.kit.base import MAX_QUADRATIC_ROWS, MAX_ROWS, check_quadratic_size, feature_room
from c2st_jax.kit.classifier import ClassifierTest
from c2st_jax.numerics.neighbours import ACCELERATOR_CELLS, CPU_QUERIES, neighbour_votes

# The model is the training rows themselves, and the log odds that a tied vote gives.
Voters = tuple[Batch, Array]
# The room for k only guides the first guess of a search.
_K_ROOMS = (64, 512, 2**30)


@pytree
class KnnC2ST(ClassifierTest[Voters]):
    """The classifier two-sample test with k nearest neighbours, `c2st_knn`.

    Each held-out row is called x or y by the vote of its k nearest training rows, and the statistic is the balanced
    accuracy of those calls. The search is exact. Votes are weighted so that the samples count equally, and rows tied at
    the k-th distance share the votes that are left.

    Attributes:
        k: the number of neighbours. None is the paper's floor(sqrt(training rows)).
        max_rows: the most pooled rows to accept, as the time is quadratic. None lifts the limit.
        statistic: "accuracy" is the balanced accuracy on the held-out rows. "score" is their mean P(y) in y less
            that in x, and is more powerful. "logit" is the same gap in the log odds.
        null: "exact" is the hypergeometric law for an accuracy, or McNemar's test for pairs. It permutes for a score,
            and for groups, strata and several samples. The others are "permutation", the paper's "gaussian" and, for an
            accuracy, "binomial". The last two need equal sizes.
        train_fraction: the share of each sample that trains. The rest is tested.
        standardize: whether each feature is scaled on its own. False keeps their relative scales.
        permutations: how many times the labels are redrawn for a resampled p-value.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = np.random.default_rng(0).normal([0, 1], size=(100, 2)).T
        >>> cj.two_sample_test(x, y + 2, cj.methods.KnnC2ST(k=15), rng=0).accuracy > 0.85
        True

    References:
        Lopez-Paz and Oquab, Revisiting Classifier Two-Sample Tests, 2017.
    """

    title = "C2ST-KNN"

    k: int | None = static(default=None, rule=at_least(1) | NONE)
    max_rows: int | None = static(default=MAX_QUADRATIC_ROWS, rule=MAX_ROWS)

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        training = sum(train_rows(rows, self.train_fraction, shape.group) for rows in (shape.n, shape.m))
        if self.k is not None and self.k > training:
            raise ValueError(f"k={self.k} is above the {training} training rows. Lower k, or give more rows.")
        if shape.d > 1:
            check_quadratic_size(self.title, shape, self.max_rows)

    def memory(self, shape: Shape) -> int:
        rows = shape.n + shape.m
        cells = rows if shape.d == 1 else min(rows**2 // 2, max(ACCELERATOR_CELLS, CPU_QUERIES * rows))
        return super().memory(shape) + 16 * cells

    def numpy_seconds(self, shape: Shape) -> float:
        pairs = 0 if shape.d == 1 else (shape.n + shape.m) ** 2 / 4 * int(shape.design.contrasts)
        return super().numpy_seconds(shape) + pairs * (6e-9 + 2e-11 * shape.d)

    def padded_fields(self, shape: Shape, capacity: int) -> dict[str, object]:
        return super().padded_fields(shape, capacity) | ({"k": Padded.within(self.k, _K_ROOMS)} if self.k else {})

    def feature_room(self, d: int) -> int:
        return feature_room(d)

    def train(self, key: Array, batch: Batch) -> Fit[Voters]:
        # One coin settles every tied vote, so that equal rows get equal answers.
        return Fit((batch, xp.where(coin(key), xp.float32(1e-9), xp.float32(-1e-9))), True, {})

    def log_odds(self, classifier: Voters, rows: Array, count: Count) -> Array:
        training, tie_break = classifier
        k = value_of(self.k) if self.k else _isqrt(training.total)
        y_votes = neighbour_votes(training, rows, count, k, room_of(self.k or math.isqrt(training.capacity)))
        ratio = as_float(training.n) / as_float(training.m)
        for_y, for_x = y_votes * ratio, as_float(k) - y_votes
        smoothing = 0.25 * (1 + ratio)  # Half of an average vote for each side keeps a unanimous vote finite.
        tied = xp.abs(for_y - for_x) <= 1e-6 * (for_y + for_x)
        return xp.where(tied, tie_break, xp.log((for_y + smoothing) / (for_x + smoothing)))


def _isqrt(count: Count) -> Array:
    nearest = xp.rint(xp.sqrt(as_float(count))).astype(xp.int32)
    return nearest - (nearest * nearest > count)
