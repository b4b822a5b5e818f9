"""Lays the table of a study out as a paper's, and marks its rates for LaTeX."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from c2st_jax.core.fields import BOOLEAN, suggest
from c2st_jax.core.text import as_texts
from c2st_jax.studies.summaries import Keys, grouped, variants
from c2st_jax.studies.typeset import Typeset

Axis = str | Sequence[str] | None
_METHOD = "method"


class _Rate(NamedTuple):
    """What LaTeX shows of a rate besides its value."""

    value: float
    low: float
    high: float
    is_best: bool


class _Marks(NamedTuple):
    """The rates by their two labels, the decimals that their trials justify, and the names of published tests."""

    rates: Mapping[tuple[Hashable, Hashable], _Rate]
    digits: int
    published: frozenset[str]


class Pivot(Typeset):
    """A `Typeset` table whose LaTeX gives each rate its interval, and the best of the methods in bold.

    The marks follow the labels through slicing and transposing. A cell whose value or labels have changed has none.
    """

    _metadata = ["_marks"]  # noqa: RUF012
    _marks: _Marks | None = None

    @property
    def _constructor(self) -> type["Pivot"]:
        return Pivot

    def to_latex(self, buf: object = None, *, intervals: bool = True, **options: object) -> str | None:  # type: ignore[override]
        """Write a `tabular` for the booktabs package, with the 95% intervals unless `intervals=False`."""
        BOOLEAN.check("intervals", intervals)
        if self._marks is None or not options.keys() <= {"caption", "label", "position"}:
            return super().to_latex(buf, **options)
        rates, digits, published = self._marks
        words = self.escaped_words()
        labels = len(words.columns) - len(self.columns)
        for (i, line), (j, column) in ((a, b) for a in enumerate(self.index) for b in enumerate(self.columns)):
            rate = rates.get((line, column)) or rates.get((column, line))
            if rate is not None and rate.value == self.iat[i, j]:
                text = rf"\textbf{{{rate.value:.{digits}f}}}" if rate.is_best else f"{rate.value:.{digits}f}"
                interval = rf" {{\scriptsize [{rate.low:.{digits}f}, {rate.high:.{digits}f}]}}"
                words.iat[i, labels + j] = text + interval * intervals

        def dagger(label: Hashable, levels: Sequence[Hashable]) -> str:
            parts = zip(label if isinstance(label, tuple) else [label], levels, strict=False)
            return r"$^\dagger$" * any(level in (None, _METHOD) and part in published for part, level in parts)

        marks = [""] * labels + [dagger(column, self.columns.names) for column in self.columns]
        words = words.set_axis([name + mark for name, mark in zip(words.columns, marks, strict=True)], axis=1)
        down = [dagger(line, self.index.names) for line in self.index]
        if any(down):
            place = list(self.index.names).index(_METHOD) if _METHOD in self.index.names else 0
            words.iloc[:, place] = words.iloc[:, place] + np.array(down, object)
        text = words.to_latex(index=False, escape=False, column_format=self.column_format(), **options)  # type: ignore[call-overload]
        text = text.replace("\\begin{tabular}", "\\centering\n\\begin{tabular}", 1) if options else text
        if any(marks + down):
            footnote = rf"\multicolumn{{{len(words.columns)}}}{{l}}{{\footnotesize $^\dagger$ As published.}} \\"
            text = text.replace("\\bottomrule\n", f"\\bottomrule\n{footnote}\n")
        if buf is None:
            return text
        with pd.io.common.get_handle(buf, "w", encoding="utf-8") as handles:  # type: ignore[attr-defined,call-overload]
            handles.handle.write(text)
        return None


def pivot(
    table: pd.DataFrame, case_keys: Keys, method_keys: Keys, values: str, index: Axis = None, columns: Axis = None
) -> pd.DataFrame:
    """Lay out one column of a judged table. Its published rates, if it has any, are marked by `_published`."""
    keys = [_METHOD, *case_keys, *method_keys]
    measures = [column for column in table.columns if column not in keys and not column.startswith("_")]
    if values not in measures:
        raise ValueError(f"values must be a measured column; got {values!r}. {suggest(str(values), measures)}")
    down, across = _axes(table, case_keys, method_keys, index, columns)
    # A method's swept values are part of its name, unless they have an axis of their own.
    named = zip(table.method, variants(table, [key for key in method_keys if key not in down + across]), strict=True)
    table = table.assign(method=[f"{method} ({variant})" if variant else method for method, variant in named])
    (line_of, lines), (column_of, heads) = (_numbered(table, axis) for axis in (down, across))
    cells: list[dict[int, object]] = [{} for _ in lines]
    for line, column, value in zip(line_of, column_of, table[values], strict=True):
        cells[line][column] = value
    heads = heads.rename(None) if across == [_METHOD] else heads
    result = Pivot(cells, index=lines, columns=range(len(heads))).set_axis(heads, axis=1)
    if values == "power":
        labels = zip(lines[line_of], heads[column_of], strict=True)
        result._marks = _marks_of(table, case_keys, list(labels))
    return result


def _axes(
    table: pd.DataFrame, case_keys: Keys, method_keys: Keys, index: Axis, columns: Axis
) -> tuple[list[str], list[str]]:
    """Return the keys that go down and across. Those that were not named go to the axis that was left open."""
    down, across = ([axis] if isinstance(axis, str) else list(axis or ()) for axis in (index, columns))
    keys = [_METHOD, *case_keys, *method_keys]
    for key in down + across:
        if key not in keys:
            raise ValueError(f"index and columns must name settings; got {key!r}. {suggest(str(key), keys)}")
    if len({*down, *across}) < len(down + across):
        raise ValueError(f"index and columns name a setting twice: {down} and {across}. Give each one axis.")
    across = across or ([] if down else [_METHOD])
    shown = [key for key in (_METHOD, *case_keys) if key != "m" or (table.m != table.n).any()]
    rest = [key for key in shown if key not in down + across]
    if index or columns:  # What is the same in every row would only take up room.
        rest = [key for key in rest if len(grouped(table, [key])) > 1] or rest[: not (down and across)]
    down, across = (down + rest, across) if across else (down, rest)
    if not (down and across):
        raise ValueError("Every setting is on one axis, and none is left for the other. Name fewer.")
    return down, across


def _numbered(table: pd.DataFrame, keys: list[str]) -> tuple[np.ndarray, pd.Index]:
    """Return each row's place on an axis, and the labels of that axis."""
    groups, places = list(grouped(table, keys).values()), np.zeros(len(table), int)
    for place, rows in enumerate(groups):
        places[rows] = place
    labels = pd.DataFrame({key: _as_labels(table[key].iloc[[rows[0] for rows in groups]]) for key in keys})
    return places, labels.set_index(keys).index


def _as_labels(values: pd.Series) -> pd.Series:
    """A field that a problem lacks is blank, and a scalar stays itself unless an index would merge it with another."""
    pairs = list(zip(values, as_texts(values), strict=True))
    scalars = {(value, text) for value, text in pairs if np.isscalar(value)}
    are_distinct = len({value for value, _ in scalars}) == len(scalars)  # 1 and 1.0 are not

    def label(value: object, text: str | float) -> object:
        if pd.isna(text):
            return ""
        return value if np.isscalar(value) and are_distinct else text

    labels = [label(value, text) for value, text in pairs]
    return pd.Series(labels, dtype=object if "" in labels else None)


def _marks_of(table: pd.DataFrame, case_keys: Keys, labels: list[tuple[Hashable, Hashable]]) -> _Marks:
    """No rate is best on a null, where there is no rival, or if its method breaks its level."""
    published = table.get("_published", pd.Series(False, table.index)).to_numpy(bool)
    # The last decimal is about a standard error, which is at most 0.5 / sqrt(trials).
    digits = int(np.clip(1 + np.log10(2 * max(table.trials[~published].max(), 1) ** 0.5), 2, 4))
    scores = table.power.round(digits).mask(table._null | table._breaks_level).to_numpy()
    is_best = np.zeros(len(table), bool)
    for rows in grouped(table, case_keys).values():
        is_best[rows] = (len(rows) > 1) & (scores[rows] == np.fmax.reduce(scores[rows]))
    rates = map(_Rate, table.power, table.ci_low, table.ci_high, is_best)
    return _Marks(dict(zip(labels, rates, strict=True)), digits, frozenset(table.method[published]))
