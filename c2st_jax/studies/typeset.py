"""A table that prints well in a paper, as LaTeX or as Markdown, whatever characters its labels hold."""

from collections.abc import Callable, Hashable, Iterable

import pandas as pd

from c2st_jax.core.text import as_latex, as_markdown, as_text, without_mathjax


class Typeset(pd.DataFrame):
    """A DataFrame whose `to_latex` and `to_markdown` need no options.

    They round to three digits, and print a dash for a missing value. An option gives pandas' own layout. Either way the
    labels are escaped, while what an option itself holds, such as a caption, is taken as markup.
    """

    @property
    def _constructor(self) -> type["Typeset"]:
        return Typeset

    @property
    def _label_columns(self) -> list[str]:
        """The index's names head columns of their own, unless it only numbers the lines."""
        numbers_lines = self.index.names == [None] and pd.api.types.is_integer_dtype(self.index)
        return [] if numbers_lines else [str(name or "") for name in self.index.names]

    def _in_words(self) -> pd.DataFrame:
        frame = pd.DataFrame(self)
        names = [_heading(label, frame.columns.names) for label in frame.columns]
        words = frame.set_axis(range(len(names)), axis=1).apply(_column_in_words).set_axis(names, axis=1)
        if self._label_columns:
            labels = frame.index.to_frame(index=False).map(as_text).set_axis(self._label_columns, axis=1)
            return pd.concat([labels, words.reset_index(drop=True)], axis=1)
        return words

    def _alignments(self) -> list[str]:
        sides = ["right" if pd.api.types.is_numeric_dtype(dtype) else "left" for dtype in self.dtypes]
        return ["left"] * len(self._label_columns) + sides

    def escaped_words(self) -> pd.DataFrame:
        """Return the labels and the cells as columns of LaTeX."""
        return _escaped(self._in_words(), as_latex)

    def column_format(self) -> str:
        return "".join(side[0] for side in self._alignments())

    def to_latex(self, buf: object = None, **options: object) -> str | None:  # type: ignore[override]
        """Write a `tabular` for the booktabs package. With `escape=False` the labels are taken as LaTeX."""
        frame = pd.DataFrame(self)
        if options.keys() <= {"caption", "label", "position"}:
            frame = self._in_words()
            options |= {"index": False, "column_format": self.column_format()}
        if options.pop("escape", True):
            escaped = _escaped(frame, as_latex)
            names = dict(zip(frame.columns, escaped.columns, strict=True))  # Two options refer to the columns.
            if isinstance(columns := options.get("columns"), Iterable):
                options["columns"] = [names.get(name, name) for name in columns]
            if isinstance(formatters := options.get("formatters"), dict):
                options["formatters"] = {names.get(name, name): formatter for name, formatter in formatters.items()}
            frame = escaped
        # pandas' \multirow would need a second package.
        return frame.to_latex(buf, escape=False, **{"multirow": False} | options)  # type: ignore[call-overload]

    def to_markdown(self, buf: object = None, **options: object) -> str | None:  # type: ignore[override]
        """Write a pipe table. A `tablefmt` that is not Markdown is left to tabulate."""
        if not options:
            words = _escaped(self._in_words(), as_markdown)
            return words.to_markdown(buf, index=False, disable_numparse=True, colalign=self._alignments())  # type: ignore[call-overload]
        frame = pd.DataFrame(self)
        if options.get("tablefmt", "pipe") in ("pipe", "github"):
            frame = _escaped(frame.set_axis(_flat(frame.index)).set_axis(_flat(frame.columns), axis=1), as_markdown)
        # tabulate would print labels such as "1e-3" and "007" as numbers.
        columns = [column for _, column in frame.items()]
        shown = [frame.index, *columns] if options.get("index", True) else columns
        texts = [place for place, values in enumerate(shown) if any(isinstance(value, str) for value in values)]
        return frame.to_markdown(buf, **{"disable_numparse": texts} | options)  # type: ignore[call-overload]

    def _repr_html_(self) -> str | None:
        table = super()._repr_html_()  # type: ignore[misc]
        return table and without_mathjax(table)


def _joined(label: Hashable) -> str:
    """Put a label of one level or of several in words."""
    levels = label if isinstance(label, tuple) else [label]
    return ", ".join(text for text in map(as_text, levels) if text)


def _heading(label: Hashable, names: Iterable[Hashable]) -> str:
    """Put a column's label in words. A number is given with the name of its level, as in "n = 50"."""
    parts = zip(label if isinstance(label, tuple) else [label], names, strict=False)
    named = (part if name is None or isinstance(part, str) else f"{name} = {as_text(part)}" for part, name in parts)
    return _joined(tuple(named) if any(names) else label)


def _flat(labels: pd.Index) -> pd.Index:
    """Join the levels, since tabulate would print several as a Python tuple, whose quoting undoes the escapes."""
    if labels.nlevels == 1:
        return labels
    return pd.Index(map(_joined, labels), name=_joined(tuple(name or "" for name in labels.names)))


def _escaped(frame: pd.DataFrame, escape: Callable[[str], str]) -> pd.DataFrame:
    """Escape the cells, labels and axis names. Numbers and missing values are left to be formatted."""

    def shown(value: object) -> object:
        is_text = isinstance(value, str) or not pd.api.types.is_scalar(value)
        return escape(str(value)) if is_text else value

    cells = frame.apply(lambda column: column if pd.api.types.is_numeric_dtype(column) else column.map(shown))
    return cells.rename(index=shown, columns=shown).rename_axis(index=shown, columns=shown)


def _column_in_words(column: pd.Series) -> pd.Series:
    # Rates line up at three decimals. Times would round to zero there.
    style = ".3f" if pd.api.types.is_float_dtype(column) and not column.between(1e-300, 5e-4).any() else ".3g"
    words = [format(value, style) if isinstance(value, float) else str(value) for value in column]
    return pd.Series(words, column.index, object).mask(column.isna().to_numpy(), "-")
