"""A test for each feature, on the rows that have a value for it, corrected for the number of features."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from c2st_jax.core.arguments import Data, Features, Labels, MethodLike
from c2st_jax.core.batch import Shape
from c2st_jax.core.column import FREE_TEXT
from c2st_jax.core.designs import INDEPENDENT, Design
from c2st_jax.core.errors import warn
from c2st_jax.core.fields import LEVEL, field_values, one_of
from c2st_jax.core.method import AbstractMethod, Method
from c2st_jax.core.notes import note, recalling, taking_notes, with_notes
from c2st_jax.core.protocols import TestsFlags
from c2st_jax.core.random import Seed, as_seed
from c2st_jax.core.text import as_html
from c2st_jax.data import dependence
from c2st_jax.data.blocks import as_blocks
from c2st_jax.data.encoder import commonest, pool_levels
from c2st_jax.data.prepared import KEEP_HOLES, Prepared
from c2st_jax.data.samples import Samples, from_origin, laid_out, sorted_levels
from c2st_jax.data.tables import Columns, listing
from c2st_jax.engine.execution import Execution
from c2st_jax.inference.choice import as_method
from c2st_jax.inference.run import adjust, run, set_up, stacked, warn_of_pairing
from c2st_jax.methods import Fused, Hotelling, name_of
from c2st_jax.numerics.contingency import ContingencyTable, log_fisher_tail, log_table_tail
from c2st_jax.numerics.ranks import signed_ranks

Pair = tuple[np.ndarray, np.ndarray]

_COLUMNS = ["feature", "column", "statistic", "pvalue", "adjusted_pvalue", "reject", "test", "n", "m"]


class _Feature(NamedTuple):
    """One feature of a `column`, with each sample's `values` at the rows marked `present`, or by default at all.

    A whole column of categories has its `indicators`, and its values are then the numbers of its levels. One of
    free text has its encoded features there.
    """

    name: Hashable
    column: Hashable
    values: Pair
    present: Pair | None = None
    indicators: Pair | None = None
    is_text: bool = False

    @classmethod
    def where(cls, present: Pair | None, name: Hashable, column: Hashable, values: Pair) -> Self:
        if present is None or (present[0].all() and present[1].all()):
            return cls(name, column, values)
        return cls(name, column, (values[0][present[0]], values[1][present[1]]), present)

    def only(self, wanted: Pair) -> Self:
        """Keep the rows that are marked among all of each sample's."""
        present = self.present or (np.ones(len(wanted[0]), bool), np.ones(len(wanted[1]), bool))
        of_x, of_y = wanted[0][present[0]], wanted[1][present[1]]
        return self._replace(
            values=(self.values[0][of_x], self.values[1][of_y]),
            present=(present[0] & wanted[0], present[1] & wanted[1]),
            indicators=self.indicators and (self.indicators[0][of_x], self.indicators[1][of_y]),
        )


class _Line(NamedTuple):
    """What the table says of one feature's test. The defaults are for a feature that could not be tested."""

    test: str = ""
    statistic: float = np.nan
    pvalue: float = np.nan
    log_pvalue: float = np.nan


class NotedTable(pd.DataFrame):
    """A DataFrame that prints its `notes` below it. Whatever is made from it is a plain DataFrame."""

    @property
    def notes(self) -> tuple[str, ...]:
        return self.attrs.get("notes", ())

    def __repr__(self) -> str:
        return with_notes(super().__repr__(), self.notes)

    def _repr_html_(self) -> str | None:
        table = super()._repr_html_()
        return table and table + as_html(*(f"Note: {line}" for line in self.notes)) * bool(self.notes)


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
    paired: Hashable = False,
    independent: bool = False,
    features: Features = None,
    workers: int | None = None,
    **fields: object,
) -> pd.DataFrame:
    """Test each feature on its own, and correct the p-values for their number.

    Each feature is tested on the rows that have a value for it. With a rank test, a feature of two values gets Fisher's
    exact test. Such features include each level of a category and, unless `nan_policy` is "omit", each column's
    missingness. A column of unordered levels is also tested as a whole, and one of free text only so.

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
        paired: as in `two_sample_test`. A rank test then becomes Wilcoxon's signed-rank test.
        independent: as in `two_sample_test`.
        features: as in `two_sample_test`.
        workers: how many chunks of trials run at once; by default one for each core or device.
        **fields: fields of the method, such as `permutations=9999`.

    Returns:
        A DataFrame with a line for each feature, smallest p-value first: `feature`, its `column`, `statistic`,
        `pvalue`, `adjusted_pvalue`, `reject`, the `test` used, and the rows `n` and `m` that it had. Its
        `notes` say what was done to the data.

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
    one_of("raise", "omit", "propagate").check("nan_policy", nan_policy)
    omits = nan_policy == "omit"
    with taking_notes() as notes:
        # No row is omitted, since each feature drops only those in which it is missing.
        samples, arrangement = laid_out(
            {"x": x, "y": y},
            nan_policy=KEEP_HOLES if omits else nan_policy,
            columns=columns,
            exclude=exclude,
            groups=groups,
            paired=paired,
            independent=independent,
            features=features,
            thins=False,
            seed=seed,
        )
        design = arrangement.design
        each = list(_features(samples[0], samples[1], omits))
        if not independent and not arrangement.grouped:
            masks = _thinned_columns(samples, design, seed)
            each = [feature.only(masks[feature.column]) if feature.column in masks else feature for feature in each]
    with recalling(notes):
        tests = _tests(each, chosen, design, [len(sample.rows) for sample in samples], seed)
    if omits and len(tests) < len(each):
        untested = dict.fromkeys(feature.column for i, feature in enumerate(each) if i not in tests)
        warn(f"The columns {listing(untested)} have too few values in a sample to test, and their p-values are NaN.")

    counted = {i: _from_counts(each[i], *test) for i, test in tests.items()}
    lines = {i: line for i, line in counted.items() if line is not None}
    others = {i: test for i, test in tests.items() if i not in lines}
    if others:
        level = alpha / len(each)
        adds = "permutations" not in fields
        results = run(stacked(others), seed, execution, level=level, adds_permutations=adds, units="features")
        for i, *numbers in zip(others, results.statistic, results.pvalue, results.log_pvalue, strict=True):
            lines[i] = _Line(
                "wilcoxon" if isinstance(others[i][0], Hotelling) and _is_rank_test(chosen) else name_of(others[i][0]),
                *numbers,
            )
    x_rows, y_rows = (sample.rows[np.isfinite(sample.rows).all(1)] for sample in samples)
    warn_of_pairing({0: Samples(x_rows, y_rows, design, grouped=arrangement.grouped)})

    table = pd.DataFrame([lines.get(i, _Line()) for i in range(len(each))])
    adjusted = adjust(table.pvalue.to_numpy(), correction)
    used = [tests[i][1].each() if i in tests else feature.values for i, feature in enumerate(each)]
    table = table.assign(
        feature=[feature.name for feature in each],
        column=[feature.column for feature in each],
        adjusted_pvalue=adjusted,
        reject=adjusted <= alpha,
        n=[len(sides[0]) for sides in used],
        m=[len(sides[1]) for sides in used],
    )
    table = NotedTable(table.sort_values("log_pvalue", kind="stable", ignore_index=True)[_COLUMNS])
    table.attrs |= {"seed": seed, "notes": tuple(notes)}
    return table


def _thinned_columns(samples: list[Prepared], design: Design, seed: int) -> dict[Hashable, Pair]:
    """Mark the rows to keep of each column that is serially dependent. One that has too few keeps none."""
    rows, sources = [sample.rows for sample in samples], samples[0].sources

    def thin(columns: list[int]) -> dependence.Chosen:
        sides = [side[:, columns] for side in rows]
        if design.matched:
            return dependence.of_pairs(sides, seed, None, drops_copies=False)
        return dependence.of_samples(sides, "xy", seed, None, sorted_levels(samples), drops_copies=False)

    # The whole table is judged first, since among many columns some would look dependent by chance.
    with taking_notes(fresh=True), contextlib.suppress(dependence.TooFewEffectiveRows):
        if not thin(list(range(len(sources)))).thinned:
            return {}
    masks, refusals = {}, []
    for label in dict.fromkeys(sources):
        chosen = dependence.Chosen([np.arange(0)] * 2, thinned=True)
        with taking_notes(fresh=True):
            try:
                chosen = thin([i for i, source in enumerate(sources) if source == label])
            except dependence.TooFewEffectiveRows as error:
                refusals.append((label, error))
        if chosen.thinned:
            of_x, of_y = (np.isin(np.arange(len(side)), own) for side, own in zip(rows, chosen.places, strict=True))
            masks[label] = of_x, of_y
    if len(refusals) == len(set(sources)):
        raise refusals[0][1]
    if masks:
        note(f"The columns {listing(masks, 8)} are serially dependent, and were thinned to the rows `n` and `m`.")
    if refusals:
        note(f"Too few rows are left of {listing(dict(refusals), 8)}, whose p-values are NaN.")
    return masks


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
        if code.kind == FREE_TEXT:
            whole = _Feature.where(present, str(label), label, encoded)
            yield whole._replace(
                values=(whole.values[0][:, 0], whole.values[1][:, 0]), indicators=whole.values, is_text=True
            )
        else:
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


def _is_rank_test(method: Method) -> bool:
    return isinstance(method, AbstractMethod) and method.invariance == "monotone"


def _tests(
    features: list[_Feature], method: Method, design: Design, sizes: list[int], seed: int
) -> dict[int, tuple[Method, Samples]]:
    """Return by number the method and the samples of each feature that has enough values."""
    permutations = field_values(method).get("permutations", Fused.permutations)
    # The paired t test of the signed ranks, under swaps, is Wilcoxon's (1945) test. On a flag it is McNemar's.
    by_ranks = design.matched and _is_rank_test(method)
    method = Hotelling(permutations=permutations) if by_ranks else method
    set_up(method, Shape(sizes[0], sizes[1], 1, design=design))  # This raises if all the rows are too few.
    # Levels in pairs or groups have no table of counts, so their indicators are tested together, as text is.
    of_several = Fused(permutations=permutations)

    def test_of(feature: _Feature) -> tuple[Method, Samples]:
        is_whole = feature.indicators is not None and (feature.is_text or design != INDEPENDENT)
        x, y = feature.indicators if feature.indicators and is_whole else (side[:, None] for side in feature.values)
        own = design
        if feature.present is not None and design != INDEPENDENT:
            (of_x, of_y), own = _rearranged(feature.present, design, seed)
            x, y = x[of_x], y[of_y]
        if by_ranks and not is_whole:
            x, y = from_origin(np.concatenate([x, y])).reshape(2, -1)
            ranks = signed_ranks(y / 2 - x / 2)[:, None]
            x, y = -ranks, ranks
        return of_several if is_whole else method, Samples(x, y, own)

    tests = {}
    for number, feature in enumerate(features):
        with contextlib.suppress(ValueError):  # The feature has too few values.
            test, samples = test_of(feature)
            if feature.present is not None:
                set_up(test, samples.shape)
            if len(samples.x) and len(samples.y):
                tests[number] = test, samples
    return tests


def _rearranged(present: Pair, design: Design, seed: int) -> tuple[list[np.ndarray], Design]:
    """Return positions among the rows that are `present`, which make whole pairs and blocks again, and their design."""
    rows = [np.flatnonzero(present[0] & present[1])] if design.matched else [np.flatnonzero(side) for side in present]
    if design.group > 1:
        with taking_notes(fresh=True):
            blocks = as_blocks({name: own // design.group for name, own in zip("xy", rows, strict=False)}, seed)
        rows = [own[chosen] for own, chosen in zip(rows, blocks.rows, strict=True)]
        design = design.in_groups(blocks.size)
    return [side.cumsum()[own] - 1 for side, own in zip(present, (rows[0], rows[-1]), strict=True)], design


def _from_counts(feature: _Feature, method: Method, samples: Samples) -> _Line | None:
    """Test a flag or unordered levels, which need only their counts. Return None for any other feature."""
    if isinstance(method, Fused) and feature.indicators is not None and (feature.is_text or samples.x.shape[1] > 1):
        return None
    x, y = samples.x[:, 0], samples.y[:, 0]
    if feature.indicators is not None and samples.design == INDEPENDENT:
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
