"""The base of every test that can resample, and of those that permute one statistic, with their shared checks."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import ClassVar, NoReturn, Self

import jax
from jax import Array

from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.designs import ALL_SCHEMES
from c2st_jax.core.errors import Field, Message
from c2st_jax.core.fields import NONE, at_least, pytree, static
from c2st_jax.core.limits import MOST_PERMUTATIONS
from c2st_jax.core.loops import DRAWN_CELLS, map_draws
from c2st_jax.core.method import AbstractMethod, Details, Outcome
from c2st_jax.core.padded import Padded, Share
from c2st_jax.core.random import choose, subkeys
from c2st_jax.core.rescaling import Invariance, Rescaling
from c2st_jax.core.runners import lax, on_numpy, xp
from c2st_jax.core.sizes import Count, indices, rows_of_units, train_rows
from c2st_jax.numerics.permutations import EPS, PValue, between_samples, relabellings, resampled_pvalue

MAX_QUADRATIC_ROWS = 200_000
MAX_ROWS = at_least(1) | NONE
PERMUTATIONS = at_least(1, MOST_PERMUTATIONS)
# A block of relabellings has at least 64 rows.
BYTES_A_PERMUTATION = 1024
# The usual numbers of permutations and of features waste nothing. Up to four features have kernels of their own.
_PERMUTATION_ROOMS = (1, 199, 499, 999, 1999, 4999, 9999)
_FEATURE_ROOMS = (1, 2, 3, 4, 10, 20, 32, 50, 64, 100)


@pytree
class ResamplingMethod(AbstractMethod):
    """A test that has the field `permutations`. It budgets their memory for every design.

    Attributes:
        permutations: how many times the labels are redrawn for a resampled p-value.
    """

    revision: ClassVar[int] = 1

    permutations: int = static(default=999, rule=PERMUTATIONS, kw_only=True)

    @property
    def invariance(self) -> Invariance:
        return "affine"

    def memory(self, shape: Shape) -> int:
        of_design = shape.design.memory(shape.n + shape.m, shape.d, self.permutations)
        return super().memory(shape) + (BYTES_A_PERMUTATION + 8 * shape.d) * self.permutations + of_design

    def numpy_seconds(self, shape: Shape) -> float:
        a_unit = (2e-5 if shape.design.large_strata else 1.5e-6) + 4e-9 * self.permutations
        a_row = 1e-6 + 4e-8 * shape.d + a_unit / shape.group
        return 1e-3 + (shape.n + shape.m) * a_row * int(shape.design.contrasts)

    def for_witness(self, shape: Shape) -> Self:
        return dataclasses.replace(self, permutations=1)

    def padded_fields(self, shape: Shape, capacity: int) -> dict[str, object]:
        return {"permutations": Padded.within(self.permutations, _PERMUTATION_ROOMS)}


@pytree
class PermutationMethod(ResamplingMethod):
    """An exact test of one statistic, for every design. Implement `statistic`.

    One program serves many sizes, since the statistic sees the padded rows, and weights that are zero in the padding.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> @cj.pytree
        ... class SquaredGap(cj.kit.PermutationMethod):
        ...     def statistic(self, rows, contrast):
        ...         return ((contrast @ rows) ** 2).sum()
        >>> a, b, c = np.random.default_rng(0).normal([0, 0, 1], size=(100, 3)).T
        >>> cj.two_sample_test(a, c, SquaredGap(), paired=True, rng=0).pvalue
        0.001
        >>> cj.k_sample_test([a, b, c], SquaredGap(), rng=0).pvalue
        0.001
    """

    schemes = ALL_SCHEMES
    invariance = None

    @abc.abstractmethod
    def statistic(self, rows: Array, contrast: Array) -> Array:
        """Measure the difference under one labelling. Larger must mean more different.

        Of several samples, each is set against the rest, and the values are averaged as squared distances would be.

        Args:
            rows: (capacity, d). The real rows come first, with their units in random order.
            contrast: a weight for each row, which is positive in x and negative in y. `contrast @ values` is the mean
                of x less that of y, taken within any pairs or strata.

        Returns:
            One number.
        """

    def memory(self, shape: Shape) -> int:
        return super().memory(shape) + 2 * (shape.n + shape.m) * (self.permutations + 1) + 16 * DRAWN_CELLS

    def test(self, key: Array, batch: Batch) -> Outcome:
        order_key, null_key = subkeys(key, 2)
        units = batch.units()
        # In random order, the test is exact even if the statistic, or its rounding, depends on the rows' positions.
        order = choose(order_key, units.total, units.capacity)
        rows = batch.take(rows_of_units(order, batch.group), batch.counts).rows

        def statistics(chosen: Batch) -> Array:
            strata = chosen.strata().at(order, indices(units.capacity) < units.total)

            def of_labelling(is_x: Array) -> Array:
                contrast = strata.contrast(is_x[:, None])[:, 0] / (strata.information * batch.group)
                return xp.float32(self.statistic(rows, xp.repeat(contrast, batch.group))).reshape(())

            return map_draws(
                of_labelling, relabellings(null_key, chosen, self.permutations, units.capacity, order)[0].T
            )

        return outcome_of(between_samples(batch, statistics))


def outcome_of(statistics: Array) -> Outcome:
    """Rank a user's statistic among its resampled values. Only its size can hint at its rounding."""
    rounding = 16 * EPS * xp.abs(xp.nan_to_num(statistics[0], posinf=0, neginf=0))
    return report(statistics[0], resampled_pvalue(statistics, rounding), {})


def witness_fraction(shape: Shape) -> float:
    """Return the share of a fold that trains. With much data, that is as many rows as the test itself trains on."""
    return 0.9 if (shape.n + shape.m) * shape.d < 50_000 else 0.6


def padded_share(fraction: float, usual: float, shape: Shape, capacity: int) -> Share:
    """Return the share of the rows that train as data. Its parts have the `usual` share's room, if they fit there."""
    rows, margin = shape.n + shape.m, 4 * shape.group  # Each sample is cut at a whole group.
    parts = (fraction, usual), (1 - fraction, 1 - usual)
    fits = fraction == usual or all(share * rows + margin <= room * capacity for share, room in parts)
    return Share.of(fraction, usual if fits else None)


def feature_room(d: int, rooms: Sequence[int] = _FEATURE_ROOMS) -> int:
    """Choose the number of features that a built-in method's rows are padded to, so that a sweep of d compiles less.

    Args:
        d: the real features.
        rooms: the rising choices.

    Returns:
        The least room that holds d. Wider data are seldom swept in small steps, and are not padded.
    """
    return next((room for room in rooms if room >= d), d)


def check_split(shape: Shape, fraction: float, *, train: int, test: int) -> None:
    """Raise ValueError unless each sample has so many units to train on and to test."""
    for name, rows in (("x", shape.n), ("y", shape.m)):
        units = rows // shape.group
        kept = train_rows(units, fraction)
        if kept < train or units - kept < test:
            raise ValueError(
                f"train_fraction={fraction} splits the {units} {'rows' if shape.group == 1 else 'groups'} of {name} "
                f"into {kept} to train and {units - kept} to test; at least {train} and {test} are needed. Give more "
                "data, or change train_fraction."
            )


def check_quadratic_size(title: str, shape: Shape, max_rows: int | None) -> None:
    rows = shape.n + shape.m
    if max_rows is not None and rows > max_rows:
        cause = f"{title} takes time quadratic in the rows, and {rows:,} is past its limit of {max_rows:,}."
        advice = " Use a linear-time method such as 'me' or 'c2st_nn', or set "
        raise ValueError(Message(cause, advice, Field("max_rows", None), "."))


def check_size(title: str, shape: Shape, max_rows: int | None) -> None:
    """Raise ValueError if the pooled rows pass a test's field `max_rows`."""
    rows = shape.n + shape.m
    if max_rows is not None and rows > max_rows:
        cause = f"{title} takes at most {max_rows:,} rows in all, to bound its time and memory, and these are {rows:,}."
        raise ValueError(Message(cause, " Use 'auto' or 'mmd_nystrom', or raise ", Field("max_rows", rows), "."))


def check_one_feature(title: str, shape: Shape, other: str) -> None:
    """Raise ValueError if there are several features, and name an `other` method that takes them."""
    if shape.d != 1:
        raise ValueError(
            f"{title} compares one feature, and x and y have {shape.d}. Choose one column, or use a multivariate "
            f"method such as {other!r}."
        )


def length_in(units: Rescaling, length: float) -> float:
    """Return a length as the device sees it, for `in_units`. It is kept within the range of float32."""
    return min(max(length / float(units.scale[0]), 1e-30), 1e30)


def report(statistic: Array, pvalue: PValue, details: Details, ok: Array | bool = True) -> Outcome:
    """Return the `Outcome` of a statistic and its `PValue`."""
    log = xp.minimum(pvalue.log, 0)
    return Outcome(statistic=statistic, log_pvalue=log, resamples=pvalue.resamples, ok=ok, details=details)


def held_fixed(training: Batch) -> Batch:
    """Return the batch as a constant to `jax.grad`. A derivative through many steps of training is huge, or NaN."""
    return dataclasses.replace(training, rows=lax.stop_gradient(training.rows))


def without_gradient(batch: Batch, title: str) -> Batch:
    """Return the same batch, but so that differentiating with respect to its rows raises TypeError."""
    if on_numpy():
        return batch

    @jax.custom_jvp
    def same(rows: Array) -> Array:
        return rows

    @same.defjvp
    def refuse(*_: object) -> NoReturn:
        raise TypeError(
            f"The statistic of {title} has no gradient. For a loss, use Energy, Hotelling, or QuadraticMMD with a "
            "number for its bandwidth."
        )

    return dataclasses.replace(batch, rows=same(batch.rows))


def row_counts(*counts: Count) -> Array:
    """Return the counts as one array, for the details "rows_used" and "rows_tested"."""
    return xp.stack([xp.asarray(count, xp.int32) for count in counts])
