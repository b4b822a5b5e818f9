"""A batch's shuffle, split and matching as row numbers, for code that holds the rows itself.

Each function runs the batch's own code on NumPy, with the pooled rows' numbers in place of their values.
"""

from typing import NamedTuple

import numpy as np

from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.runners import running_on_numpy
from c2st_jax.numerics.permutations import contrasting

# These are pooled rows that count as x, and those that count as y.
Sides = tuple[np.ndarray, np.ndarray]


class Split(NamedTuple):
    """There is a pair of `classes` to train on for each of the design's contrasts."""

    classes: list[Sides]
    held_out: Sides


def shuffled_rows(shape: Shape, rng: np.random.Generator) -> Sides:
    """Return each sample's rows in random order. Groups stay whole, and pairs stay pairs."""
    with running_on_numpy():
        return _sides(_shuffled(shape, rng))


def matched_rows(shape: Shape, rng: np.random.Generator) -> Sides:
    """Return as many random pairs of units as the strata have, each from one stratum, in the order of x's rows."""
    with running_on_numpy():
        of_x, of_y = _sides(_shuffled(shape, rng).to_learn_from())
    order = np.argsort(of_x)
    order = order[of_y[order] >= shape.n]  # A batch with no pair to give makes one up from x.
    return of_x[order], of_y[order]


def split_rows(shape: Shape, fraction: float, rng: np.random.Generator) -> Split:
    """Split the samples as a classifier test does."""
    with running_on_numpy():
        training, held_out = _shuffled(shape, rng).split(fraction)
        classes = [_sides(contrasting(training, i).to_learn_from()) for i in range(shape.design.contrasts)]  # type: ignore[arg-type]
    if shape.design.stratified and classes[0][1][0] < shape.n:  # No stratum has training rows of both samples.
        classes = [_sides(training)]
    return Split(classes, _sides(held_out))


def _shuffled(shape: Shape, rng: np.random.Generator) -> Batch:
    numbers = np.arange(shape.n + shape.m, dtype=np.int32)[:, None]
    key = rng.integers(2**32, size=2, dtype=np.uint32)
    return Batch(numbers, (shape.n, shape.m), design=shape.design).shuffled(key)  # type: ignore[arg-type]


def _sides(batch: Batch) -> Sides:
    numbers = np.asarray(batch.rows[:, 0], np.intp)
    return numbers[: batch.n], numbers[batch.n : batch.total]
