"""Many pairs of samples: two arrays with the pairs first, or two lists of anything that a single test takes."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from c2st_jax.core.alignment import coarsest_float, rounded_to
from c2st_jax.core.errors import Argument, Message, message_of
from c2st_jax.data.arrays import as_numeric
from c2st_jax.data.missing import require_finite
from c2st_jax.data.samples import Samples, as_samples
from c2st_jax.data.tables import Columns

_FOR_ONE = "For one pair of samples use two_sample_test"


def is_uniform(samples: object) -> bool:
    """Whether the samples can be stacked with no change to any of them."""
    if not isinstance(samples, list | tuple):
        return True
    are_arrays = all(type(item) is np.ndarray and item.dtype.kind in "fiub" for item in samples)
    return are_arrays and len({(item.shape, item.dtype) for item in samples}) <= 1


def as_stacks(xs: object, ys: object, nan_policy: str) -> tuple[np.ndarray, np.ndarray]:
    """(pairs, n, d) and (pairs, m, d). A 2-D array has one feature."""
    x, y = _stacked(xs, "xs", nan_policy), _stacked(ys, "ys", nan_policy)
    if (len(x), x.shape[2]) != (len(y), y.shape[2]):
        raise ValueError(
            f"xs and ys must have the same pairs and features; got shapes {x.shape} and {y.shape}. {_FOR_ONE}, and "
            "for one test a column, feature_tests."
        )
    precision = coarsest_float(getattr(values, "dtype", rows.dtype) for values, rows in ((xs, x), (ys, y)))
    return rounded_to(x, precision), rounded_to(y, precision)


def each_pair(
    xs: object, ys: object, nan_policy: str, columns: Columns, exclude: Columns, paired: object = False
) -> Iterator[Samples]:
    """Each pair is prepared and encoded on its own, so that none can change the result of another."""
    sides = _listed(xs, "xs"), _listed(ys, "ys")
    if len(sides[0]) != len(sides[1]):
        raise ValueError(f"xs has {len(sides[0])} samples and ys has {len(sides[1])}. Give one y for each x.")
    for number, (x, y) in enumerate(zip(*sides, strict=True)):
        try:
            samples = as_samples(x, y, nan_policy=nan_policy, columns=columns, exclude=exclude, paired=paired)
        except (ValueError, TypeError) as error:
            raise in_pair(number, error) from error
        if nan_policy == "propagate" and samples.encoder is not None:
            codes = samples.encoder.codes.values()
            if any(code.fill is not None and not code.has_levels for code in codes):
                holes = (np.full((len(rows), len(codes)), np.nan) for rows in (samples.x, samples.y))
                samples = dataclasses.replace(samples, x=next(holes), y=next(holes), mixed=False)
        yield samples


def in_pair(number: int, error: Exception) -> Exception:
    kind = TypeError if isinstance(error, TypeError) else ValueError
    return kind(Message(f"In pair {number}: ", message_of(error)))


def _listed(values: object, name: str) -> Sequence[object]:
    if isinstance(values, list | tuple) and values and not np.isscalar(values[0]):
        return values
    return list(_stacked(values, name, "propagate"))


def _stacked(values: object, name: str, nan_policy: str) -> np.ndarray:
    try:
        array = as_numeric(values, name)
    except TypeError as error:
        raise TypeError(f"{name} must be an array of real numbers, or a list of samples. {_FOR_ONE}.") from error
    if array.ndim not in (2, 3) or array.size == 0:
        raise ValueError(
            f"{name} must be (pairs, rows, features) or (pairs, rows), and not empty; got {array.shape}. {_FOR_ONE}."
        )
    array = array.reshape(*array.shape[:2], -1)
    if nan_policy == "raise":
        advice = Message("With ", Argument("nan_policy", "propagate"), ", such pairs get a NaN p-value.")
        require_finite(array, name, range(array.shape[2]), advice)
    return array
