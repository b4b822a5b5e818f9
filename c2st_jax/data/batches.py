"""Many pairs of samples of one size, as two arrays."""

import itertools

import numpy as np
import pandas as pd

from c2st_jax.core.alignment import coarsest_float, in_order_of, rounded_to
from c2st_jax.core.errors import Argument, Message
from c2st_jax.data.arrays import as_numeric
from c2st_jax.data.missing import require_finite
from c2st_jax.data.tables import in_pandas, is_table

_ONE_BY_ONE = "Call two_sample_test on each pair instead; sizes share their compiled programs, so that is quick."


def as_batches(xs: object, ys: object, nan_policy: str) -> tuple[np.ndarray, np.ndarray]:
    """(pairs, n, d) and (pairs, m, d). A 2-D array has one feature."""
    if nan_policy not in ("raise", "propagate"):
        raise ValueError(
            f"nan_policy must be 'raise' or 'propagate' in a batch, whose pairs have one size; got {nan_policy!r}."
        )
    given = _aligned({"xs": xs, "ys": ys})
    x, y = (_stacked(values, name, nan_policy) for name, values in given.items())
    if (len(x), x.shape[2]) != (len(y), y.shape[2]):
        raise ValueError(
            f"xs and ys must have the same pairs and features; got shapes {x.shape} and {y.shape}. For one pair of "
            "samples use two_sample_test, and for one test a column, feature_tests."
        )
    if not any(isinstance(values, list) for values in given.values()):
        precision = coarsest_float(getattr(values, "dtype", rows.dtype) for values, rows in ((xs, x), (ys, y)))
        return rounded_to(x, precision), rounded_to(y, precision)
    # Stacking has widened whichever samples and columns were narrower than the rest.
    dtypes = (_dtypes(values, rows) for values, rows in zip(given.values(), (x, y), strict=True))
    mixed = [(pair, samples) for pair, samples in enumerate(zip(*dtypes, strict=True)) if samples[0] != samples[1]]
    if any(coarsest_float(kinds) for _, samples in mixed for kinds in zip(*samples, strict=True)):
        x, y = (rows.astype(np.result_type(rows, np.float32)) for rows in (x, y))
        for (pair, samples), rows in itertools.product(mixed, (x, y)):
            for column, kinds in enumerate(zip(*samples, strict=True)):
                rows[pair, :, column] = rounded_to(rows[pair, :, column], coarsest_float(kinds))
    return x, y


def _dtypes(values: object, stacked: np.ndarray) -> list[list[object]]:
    """Of each column of each sample."""
    items = values if isinstance(values, list) else [values] * len(stacked)
    return [
        list(item.dtypes)
        if isinstance(item, pd.DataFrame) and item is not values
        else [getattr(item, "dtype", stacked.dtype)] * stacked.shape[2]
        for item in items
    ]


def _aligned(given: dict[str, object]) -> dict[str, object]:
    """Every table in a list takes the column order of the first."""
    lists = {name: list(map(in_pandas, v)) for name, v in given.items() if isinstance(v, list | tuple)}
    model = next((item for items in lists.values() for item in items if is_table(item)), None)
    for name, items in lists.items():
        lists[name] = [in_order_of(model, item, f"{name}[{i}]") for i, item in enumerate(items)]
        if len(shapes := {np.shape(item) for item in items}) > 1:  # type: ignore[call-overload]
            raise ValueError(f"The samples of {name} differ in shape, as {sorted(shapes)[:2]} do. {_ONE_BY_ONE}")
    return given | lists


def _stacked(values: object, name: str, nan_policy: str) -> np.ndarray:
    try:
        array = as_numeric(values, name)
    except TypeError as error:
        raise TypeError(f"batch_test takes real numbers only, and {name} holds more. {_ONE_BY_ONE}") from error
    if array.ndim not in (2, 3) or array.size == 0:
        raise ValueError(
            f"{name} must be (pairs, rows, features) or (pairs, rows), and not empty; got {array.shape}. For one "
            "pair of samples use two_sample_test."
        )
    array = array.reshape(*array.shape[:2], -1)
    if nan_policy == "raise":
        advice = Message("With ", Argument("nan_policy", "propagate"), ", such pairs get a NaN p-value.")
        require_finite(array, name, range(array.shape[2]), advice)
    return array
