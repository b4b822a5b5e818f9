"""Checks an approximate posterior against a simulator, over the whole prior or near one observation.

Given x, the true parameter and a draw from the right posterior have one law, so swapping them changes nothing. That is
the null of a paired test. It still holds among simulations that were chosen by their x alone, which makes the local
check exact too.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np
import pandas as pd

from c2st_jax.core.arguments import Data, MethodLike
from c2st_jax.core.fields import NONE, at_least
from c2st_jax.core.notes import note, taking_notes
from c2st_jax.core.random import Seed
from c2st_jax.data.labels import aligned
from c2st_jax.data.prepared import prepare
from c2st_jax.data.tables import as_numeric, in_pandas, is_table, listing, unusable
from c2st_jax.inference.choice import DEFAULT_METHOD
from c2st_jax.inference.results import Result
from c2st_jax.inference.two_sample import two_sample_test

# By default a local check takes a tenth of the simulations, within these bounds.
_FEWEST_NEAREST = 50
_MOST_NEAREST = 1000
# A window that reaches this share of the median distance is hardly local.
_WIDE = 0.5


def posterior_test(
    theta: Data,
    x: Data,
    draws: Data | Callable[..., Data],
    *,
    at: Data | None = None,
    nearest: int | None = None,
    method: MethodLike = DEFAULT_METHOD,
    rng: Seed = None,
    **fields: object,
) -> Result:
    """Test whether an approximate posterior q(theta | x) is the simulator's true one.

    A small p-value says that it is not. In the result and its explanation, the sample "x" holds the true parameters,
    and "y" the draws.

    Args:
        theta: (simulations, parameters) drawn from the prior. Use fresh ones, on which q was not trained.
        x: the data that were simulated from each theta, or their summaries.
        draws: for each x, one draw from q, in the shape of `theta`. It may be a function that makes them. That gets
            the rows of x that are tested, as a NumPy array or a pandas frame.
        at: an observation, like one row of x. The null is then that q is right for the simulations nearest to it.
        nearest: how many of those to test. By default it is a tenth of all, from 50 to 1,000.
        method: any method that takes pairs.
        rng: anything that `numpy.random.default_rng` takes. The seed used is kept on the result.
        **fields: fields of the method, such as `permutations=9999`.

    Returns:
        A `Result`. With `at`, its `details` also have the positions of the `simulations` that were tested, and their
        `reach`: the distance from `at` to the farthest of them, over that to the median simulation.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> theta, noise, spread = np.random.default_rng(0).normal(size=(3, 5000))
        >>> x = theta + noise  # The posterior is N(x / 2, 1 / 2).
        >>> draws = x / 2 + 0.5**0.5 * spread + (x > 3)
        >>> [cj.posterior_test(theta, x, draws, at=place, nearest=80, rng=0).pvalue < 0.01 for place in (0, 4)]
        [False, True]
    """
    (at_least(4) | NONE).check("nearest", nearest)
    if nearest is not None and at is None:
        raise ValueError("nearest is for a local check. Give the observation as at, or leave nearest out.")
    details: dict[str, object] = {}
    with taking_notes():
        x = aligned(x, theta, "x", "theta")  # type: ignore[assignment]
        truths, data = _as_frame(theta, "theta"), _as_frame(x, "x")
        if len(truths) != len(data):
            raise ValueError(f"theta has {len(truths):,} rows and x has {len(data):,}. Give one of each a simulation.")
        chosen = np.arange(len(data))
        if at is not None:
            chosen, reach = _nearest(data, _as_row(at, data), nearest)
            details = {"simulations": chosen, "reach": reach}
        if callable(draws):
            rows = data.iloc[chosen] if is_table(x) else as_numeric(x, "x")[chosen]
            drawn = _like(truths.iloc[chosen], draws(rows))
        else:
            drawn = _like(truths, aligned(draws, theta, "draws", "theta")).iloc[chosen]
        data = data.iloc[chosen].rename(columns=lambda label: f"x[{label}]" if label in truths else label)
        pair = [pd.concat([own, data], axis=1).set_axis(chosen) for own in (truths.iloc[chosen], drawn)]
        result = two_sample_test(pair[0], pair[1], method, rng=rng, paired=True, columns=list(pair[0]), **fields)  # type: ignore[arg-type]
    where = "" if at is None else f" that are nearest to the observation, of {len(truths):,}"
    heading = f"true parameters (x) against posterior draws (y) in {len(chosen):,} simulations{where}"
    return dataclasses.replace(result, details=result.details | details, _heading=heading)


def _as_frame(values: object, name: str) -> pd.DataFrame:
    """Return a frame that is indexed by position. The columns of an array are named after the argument."""
    if is_table(values):
        return pd.DataFrame(in_pandas(values)).reset_index(drop=True)
    array = as_numeric(values, name)
    if not array.ndim or not array.size:
        raise ValueError(f"{name} needs a row for each simulation; got shape {array.shape}.")
    return pd.DataFrame(array.reshape(len(array), -1)).rename(columns=lambda number: f"{name}[{number}]")


def _like(truths: pd.DataFrame, draws: object) -> pd.DataFrame:
    """Return the draws under the names and the index of the true parameters."""
    frame = _as_frame(draws, "draws")
    if frame.shape != truths.shape:
        raise ValueError(
            f"draws needs one draw of the {truths.shape[1]} parameters for each of {len(truths):,} simulations; got "
            f"shape {np.shape(draws)}. Of several draws for each, pass one."  # type: ignore[call-overload]
        )
    if (bad := unusable(frame).any(1)).any():
        raise ValueError(
            f"draws is missing or infinite in {bad.sum():,} rows, as no parameter can be. Mend the sampler."
        )
    return _in_columns_of(truths, frame, "draws", "theta").set_axis(truths.index)


def _in_columns_of(model: pd.DataFrame, frame: pd.DataFrame, name: str, model_name: str) -> pd.DataFrame:
    """Match columns by name, or by position if the two share no name."""
    if set(frame) == set(model):
        return frame[list(model)]
    if set(frame) & set(model):
        raise ValueError(
            f"{name} has the columns {listing(frame)}, and {model_name} has {listing(model)}. Name them alike."
        )
    return frame.set_axis(model.columns, axis=1)


def _as_row(at: object, data: pd.DataFrame) -> pd.DataFrame:
    """Return the observation as a frame with the columns of the data. Names are matched if it has them."""
    if isinstance(at, pd.Series | dict) and not is_table(dict(at)):
        row = pd.DataFrame([dict(at)])
    elif isinstance(at, list | tuple) and is_table(at):  # Some of the values are text.
        row = pd.DataFrame([at]).add_prefix("at ")
    else:
        row = _as_frame(at if is_table(at) else as_numeric(at, "at").reshape(1, -1), "at")
    if row.shape != (1, data.shape[1]):
        raise ValueError(f"at must be one observation, with the {data.shape[1]} values of a row of x; got {row.size}.")
    row = _in_columns_of(data, row, "at", "x")
    if (is_bad := unusable(row).any(0) & ~unusable(data).any(0)).any():
        raise ValueError(f"at is missing or infinite in {listing(data.columns[is_bad])}, as no simulation is. Mend it.")
    return row


def _nearest(data: pd.DataFrame, observation: pd.DataFrame, count: int | None) -> tuple[np.ndarray, float]:
    """Return the positions of the simulations that are nearest, in their order, and their reach."""
    if count is not None and count > len(data):
        raise ValueError(f"nearest is {count:,}, and there are only {len(data):,} simulations. Lower it.")
    count = count or min(int(np.clip(len(data) // 10, _FEWEST_NEAREST, _MOST_NEAREST)), len(data))
    with taking_notes(fresh=True):  # The test says again how the columns were read.
        rows, (point,) = (sample.rows for sample in prepare({"x": data, "at": observation}, keeps_all=True))
    # The interquartile range is the unit, since a simulator's rare huge values would set a standard deviation.
    spreads = np.subtract(*np.quantile(rows, [0.75, 0.25], axis=0))
    spreads = np.where(spreads > 0, spreads, rows.std(0))
    offsets = (rows - point) / np.where(spreads > 0, spreads, np.inf)
    distances = np.linalg.norm(offsets, axis=1)
    chosen = np.sort(np.argsort(distances, kind="stable")[:count])
    reach = float(distances[chosen].max() / (np.median(distances) or 1))
    if reach > _WIDE:
        note(
            f"The simulations that were tested reach {reach:.0%} as far from the observation as the median one, so the "
            "check is hardly local. Give more simulations, or a few summaries as x, and see that the simulator can "
            "produce the observation."
        )
    return chosen, reach
