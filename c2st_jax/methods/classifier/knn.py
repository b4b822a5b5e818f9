"""C2ST-KNN."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from c2st_jax.core import Shape, pytree, static
from c2st_jax.core.rules import NONE, at_least
from c2st_jax.core.words import coin
from c2st_jax.methods.base import MAX_QUADRATIC_ROWS, MAX_ROWS, check_quadratic_size
from c2st_jax.methods.classifier.base import ClassifierTest
from c2st_jax.numerics.neighbours import ACCELERATOR_CELLS, neighbour_votes
from c2st_jax.numerics.shuffles import train_rows


@pytree
class KnnC2ST(ClassifierTest):
    """The classifier two-sample test with k nearest neighbours (Lopez-Paz and Oquab, 2017).

    The search is exact. `k=None` is the paper's floor(sqrt(training rows)). Votes are weighted so that
    the classes count equally, and rows tied at the k-th distance share the votes that are left.

    >>> KnnC2ST(k=15).k
    15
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
        cells = rows if shape.d == 1 else min(rows**2, max(ACCELERATOR_CELLS, 64 * rows))
        return super().memory(shape) + 16 * cells

    def _fit(self, key: Array, x: Array, y: Array) -> tuple[Any, bool]:
        # One coin settles every tied vote, so that equal rows get equal answers.
        return (x, y, jnp.where(coin(key), jnp.float32(1e-9), jnp.float32(-1e-9))), True

    def _log_odds(self, classifier: Any, rows: Array) -> Array:
        x, y, tie_break = classifier
        k = self.k or math.isqrt(len(x) + len(y))
        y_votes = neighbour_votes(x, y, rows, k)
        for_y, for_x = y_votes * (len(x) / len(y)), k - y_votes
        smoothing = 0.25 * (1 + len(x) / len(y))  # keeps a unanimous vote finite
        tied = jnp.abs(for_y - for_x) <= 1e-6 * (for_y + for_x)
        return jnp.where(tied, tie_break, jnp.log((for_y + smoothing) / (for_x + smoothing)))
