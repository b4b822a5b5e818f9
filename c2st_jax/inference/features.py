"""A test for each feature, on the rows that have a value for it, corrected for the number of features."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from c2st_jax.core.arguments import Data, Labels, MethodLike
from c2st_jax.core.batch import Shape
from c2st_jax.core.designs import Independent
from c2st_jax.core.errors import warn
from c2st_jax.core.fields import LEVEL, field_values, one_of
from c2st_jax.core.method import Method
from c2st_jax.core.protocols import TestsFlags
from c2st_jax.core.random import Seed, as_seed
from c2st_jax.data.encoder import commonest, pool_levels
from c2st_jax.data.labels import Blocks, as_blocks, find_labels, separate_groups
from c2st_jax.data.samples import Prepared, Samples, prepare
from c2st_jax.data.tables import Columns, as_frames, infinite, is_table, listing, select_columns
from c2st_jax.engine.execution import Execution
from c2st_jax.inference.choice import as_method
from c2st_jax.inference.run import adjust, run, set_up, stacked, warn_of_dependence
from c2st_jax.methods import Fused, name_of
from c2st_jax.numerics.contingency import ContingencyTable, log_fisher_tail, log_table_tail

Pair = tuple[np.ndarray, np.ndarray]

_COLUMNS = ["feature", "column", "statistic", "pvalue", "adjusted_pvalue", "reject", "test", "n", "m"]


class _Feature(NamedTuple):
    """One feature of a `column`, with each sample's `values` at the rows marked `present`, or by default at all.

    A whole column of categories has its `indicators`, and its values are then the numbers of its levels.
    """

    name: Hashable
    column: Hashable
    values: Pair
    present: Pair | None = None
    indicators: Pair | None = None

    @classmethod
    def where(cls, present: Pair | None, name: Hashable, column: Hashable, values: Pair) -> Self:
        if present is None or (present[0].all() and present[1].all()):
            return cls(name, column, values)
        return cls(name, column, (values[0][present[0]], values[1][present[1]]), present)


class _Line(NamedTuple):
    """What the table says of one feature's test. The defaults are for a feature that could not be tested."""

    test: str = ""
    statistic: float = np.nan
    pvalue: float = np.nan
    log_pvalue: float = np.nan


def feature_tests(
    x: Data,
    y: Data,
    method: MethodLike = "ks",
    *,
    correction: str = "holm",
    alpha: float = 0.05,
    rng: Seed = None,
    nan_policy: str = "raise",
    columns: Columns = None,
    exclude: Columns = None,
    groups: Labels = None,
    workers: int | None = None,
    **fields: object,
) -> pd.DataFrame:
    """Test each feature on its own, and correct the p-values for their number.

    Each feature is tested on the rows that have a value for it. With a rank test, a feature of two values gets Fisher's
    exact test. Such features include each level of a category and, unless `nan_policy` is "omit", each column's
    missingness. A column of unordered levels is also tested as a whole.

    Args:
        x: the first sample: an (n, d) array or a DataFrame.
        y: the second sample, with the same features.
        method: the test of numbers, dates and ordered levels.
        correction: "holm" bounds the chance of any false rejection, and "bh" (Benjamini-Hochberg) their
            expected share.
        alpha: the level at which `reject` is set.
        rng: anything that `numpy.random.default_rng` takes. The seed used is in the table's `attrs["seed"]`.
        nan_policy: as in `two_sample_test`.
        columns: the columns to use: a name or a list of names, or positions for an array.
        exclude: the columns to leave out, in the same form.
        groups: as in `two_sample_test`.
        workers: how many chunks of trials run at once; by default one for each core or device.
        **fields: fields of the method, such as `permutations=9999`.

    Returns:
        A DataFrame with a line for each feature, smallest p-value first: `feature`, its `column`, `statistic`,
        `pvalue`, `adjusted_pvalue`, `reject`, the `test` used, and the rows `n` and `m` that it had.

    Examples:
        >>> import numpy as np, pandas as pd, c2st_jax as cj
        >>> x, y = (pd.DataFrame({"fault": np.arange(60_000) % step == 0}) for step in (2000, 150))
        >>> line = cj.feature_tests(x, y).iloc[0]
        >>> print(line.feature, line.test, f"{line.pvalue:.0e}")
        fault fisher 6e-84
    """
    one_of("holm", "bh").check("correction", correction)
    LEVEL.check("alpha", alpha)
    chosen = as_method(method, fields)
    seed = as_seed(rng)
    execution = Execution(workers, single_call=True)
    given, exclude, labels = find_labels({"x": x, "y": y}, exclude, groups=groups)
    samples = _with_all_rows(given, nan_policy, columns, exclude)
    features = list(_features(samples[0], samples[1], omits=nan_policy == "omit"))
    sizes = [len(sample.rows) for sample in samples]
    tests = _tests(features, chosen, sizes, None if groups is None else separate_groups(labels["groups"], sizes), seed)
    if nan_policy == "omit" and len(tests) < len(features):
        untested = dict.fromkeys(feature.column for i, feature in enumerate(features) if i not in tests)
        warn(f"The columns {listing(untested)} have too few values in a sample to test, and their p-values are NaN.")

    counted = {i: _from_counts(features[i], *test) for i, test in tests.items()}
    lines = {i: line for i, line in counted.items() if line is not None}
    others = {i: test for i, test in tests.items() if i not in lines}
    if others:
        level = alpha / len(features)
        adds = "permutations" not in fields
        results = run(stacked(others), seed, execution, level=level, adds_permutations=adds, units="features")
        for i, *numbers in zip(others, results.statistic, results.pvalue, results.log_pvalue, strict=True):
            lines[i] = _Line(name_of(others[i][0]), *numbers)
    x_rows, y_rows = (sample.rows[np.isfinite(sample.rows).all(1)] for sample in samples)
    warn_of_dependence({0: Samples(x_rows, y_rows, grouped=groups is not None)})

    table = pd.DataFrame([lines.get(i, _Line()) for i in range(len(features))])
    adjusted = adjust(table.pvalue.to_numpy(), correction)
    used = [tests[i][1].each() if i in tests else feature.values for i, feature in enumerate(features)]
    table = table.assign(
        feature=[feature.name for feature in features],
        column=[feature.column for feature in features],
        adjusted_pvalue=adjusted,
        reject=adjusted <= alpha,
        n=[len(sides[0]) for sides in used],
        m=[len(sides[1]) for sides in used],
    )
    table = table.sort_values("log_pvalue", kind="stable", ignore_index=True)[_COLUMNS]
    table.attrs["seed"] = seed
    return table


def _with_all_rows(given: Mapping[str, object], nan_policy: str, columns: Columns, exclude: Columns) -> list[Prepared]:
    """Prepare both samples and omit no row, since each feature drops only those in which it is missing or infinite."""
    if nan_policy == "omit" and any(map(is_table, given.values())):
        frames = select_columns(as_frames(given), columns, exclude)
        given = {name: _without_infinity(frame) for name, frame in frames.items()}
        columns = exclude = None
    return prepare(given, "propagate" if nan_policy == "omit" else nan_policy, columns, exclude)


def _without_infinity(frame: pd.DataFrame) -> pd.DataFrame:
    cells = infinite(frame)
    return frame.mask(cells) if cells.any() else frame


def _features(x: Prepared, y: Prepared, omits: bool) -> Iterator[_Feature]:
    """Yield the columns of arrays. A table's column gives its encoded features, its levels and its missingness."""
    if x.encoder is None:
        for name, of_x, of_y in zip(x.features, x.rows.T, y.rows.T, strict=True):
            present = (np.isfinite(of_x), np.isfinite(of_y)) if omits else None
            yield _Feature.where(present, name, name, (of_x, of_y))
        return
    first = 0
    for (label, x_column), (_, y_column) in zip(x.frame.items(), y.frame.items(), strict=True):
        present = x_column.notna().to_numpy(bool), y_column.notna().to_numpy(bool)
        code = x.encoder.codes.get(label)
        if code is None:  # The encoder has left the column out.
            yield _Feature.where(present, str(label), label, (np.zeros(len(x_column)), np.zeros(len(y_column))))
            continue
        last = first + len(code.features)
        encoded = x.rows[:, first:last], y.rows[:, first:last]
        first = last if code.fill is None else last + 1  # A column with holes also has an indicator of them.
        for name, of_x, of_y in zip(code.features, encoded[0].T, encoded[1].T, strict=True):
            yield _Feature.where(present, name, label, (of_x, of_y))
        if code.has_levels or code.kind == "ordered levels":
            names, numbers, _ = pool_levels([x_column[present[0]], y_column[present[1]]])
            x_levels, y_levels = np.split(numbers, [present[0].sum()])
            whole = _Feature.where(present, str(label), label, encoded)
            if not code.has_levels:  # Ordered levels are encoded as one number, so they have no indicators yet.
                for level in commonest(np.bincount(numbers)):
                    yield whole._replace(name=f"{label}={names[level]}", values=(x_levels == level, y_levels == level))
            elif len(names) > 2:
                yield whole._replace(values=(x_levels, y_levels), indicators=whole.values)
        if code.fill is not None and not omits:
            yield _Feature(f"{label} is missing", label, (~present[0], ~present[1]))


def _tests(
    features: list[_Feature], method: Method, sizes: list[int], groups: list[np.ndarray] | None, seed: int
) -> dict[int, tuple[Method, Samples]]:
    """Return by number the method and the samples of each feature that has enough values."""

    def blocks_of(present: Pair | None) -> Blocks | None:
        if groups is None:
            return None
        of_x, of_y = groups if present is None else (groups[0][present[0]], groups[1][present[1]])
        return as_blocks({"x": of_x, "y": of_y}, seed)

    complete = blocks_of(None)
    n, m = sizes if complete is None else map(len, complete.rows)
    set_up(method, Shape(n, m, 1, 1 if complete is None else complete.size))  # This raises if all the rows are too few.
    # Levels in groups of rows have no table of counts, so their indicators are tested together.
    of_levels = Fused(permutations=field_values(method).get("permutations", Fused.permutations))

    def test_of(feature: _Feature) -> tuple[Method, Samples]:
        x, y = (values[:, None] for values in feature.values)
        blocks = complete if feature.present is None else blocks_of(feature.present)
        if blocks is None:
            return method, Samples(x, y)
        test = method
        if feature.indicators is not None and blocks.size > 1:
            test = of_levels
            x, y = feature.indicators
        return test, Samples(x[blocks.rows[0]], y[blocks.rows[1]], Independent(blocks.size))

    tests = {}
    for number, feature in enumerate(features):
        with contextlib.suppress(ValueError):  # The feature has too few values.
            test, samples = test_of(feature)
            if feature.present is not None:
                set_up(test, samples.shape)
            if len(samples.x) and len(samples.y):
                tests[number] = test, samples
    return tests


def _from_counts(feature: _Feature, method: Method, samples: Samples) -> _Line | None:
    """Test a flag or unordered levels, which need only their counts. Return None for any other feature."""
    x, y = samples.x[:, 0], samples.y[:, 0]
    if feature.indicators is not None and samples.design.group == 1:
        table = ContingencyTable.of(x, y)
        log_pvalue = log_table_tail(table)
        total_variation = np.abs(table.in_x / len(x) - (table.pooled - table.in_x) / len(y)).sum() / 2
        return _Line("freeman_halton", total_variation, np.exp(log_pvalue), log_pvalue)
    if _is_flag(x, y) and isinstance(method, TestsFlags):
        statistic = method.flag_statistic(x, y, samples.design.group)
        if statistic is not None:
            log_pvalue = log_fisher_tail(ContingencyTable.of(x, y))
            return _Line("fisher", statistic, np.exp(log_pvalue), log_pvalue)
    return None


def _is_flag(x: np.ndarray, y: np.ndarray) -> bool:
    if len(set(x[:8].tolist())) > 2:  # Most features are settled by their first values.
        return False
    pooled = np.concatenate([x, y])
    return bool(np.isfinite(pooled).all() and ((pooled == pooled.min()) | (pooled == pooled.max())).all())
