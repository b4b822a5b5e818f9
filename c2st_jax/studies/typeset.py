"""A table that prints well in a paper."""

import pandas as pd

from c2st_jax.core.captions import as_text


class Typeset(pd.DataFrame):
    """A DataFrame whose `to_latex` and `to_markdown` need no options.

    They escape the labels, round to three digits, and print a dash for a missing value. Any option gives pandas' own.
    """

    @property
    def _constructor(self) -> type["Typeset"]:
        return Typeset

    @property
    def _label_columns(self) -> list[str]:
        """The index's names, unless it only numbers the lines."""
        numbers_lines = self.index.names == [None] and pd.api.types.is_integer_dtype(self.index)
        return [] if numbers_lines else [str(name or "") for name in self.index.names]

    def _in_words(self) -> pd.DataFrame:
        frame = pd.DataFrame(self)
        names = [", ".join(filter(None, map(as_text, name if isinstance(name, tuple) else [name]))) for name in frame]
        words = frame.set_axis(range(len(names)), axis=1).apply(_column_in_words).set_axis(names, axis=1)
        if self._label_columns:
            labels = frame.index.to_frame(index=False).map(as_text).set_axis(self._label_columns, axis=1)
            return pd.concat([labels, words.reset_index(drop=True)], axis=1)
        return words

    def _alignments(self) -> list[str]:
        return ["left"] * len(self._label_columns) + [
            "right" if pd.api.types.is_numeric_dtype(kind) else "left" for kind in self.dtypes
        ]

    def to_latex(self, buf: object = None, **options: object) -> str | None:  # type: ignore[override]
        """A `tabular` for the booktabs package."""
        if options.keys() - {"caption", "label", "position"}:
            return pd.DataFrame(self).to_latex(buf, **{"escape": True} | options)  # type: ignore[call-overload]
        columns = "".join(side[0] for side in self._alignments())
        return self._in_words().to_latex(buf, index=False, escape=True, column_format=columns, **options)  # type: ignore[call-overload]

    def to_markdown(self, buf: object = None, **options: object) -> str | None:  # type: ignore[override]
        """A pipe table."""
        if options:
            return pd.DataFrame(self).to_markdown(buf, **options)  # type: ignore[call-overload]
        words = self._in_words().replace(r"\|", r"\|", regex=True)
        return words.to_markdown(buf, index=False, disable_numparse=True, colalign=self._alignments())  # type: ignore[call-overload]


def _column_in_words(column: pd.Series) -> pd.Series:
    # Rates line up at three decimals. Times would round to zero there.
    style = ".3f" if pd.api.types.is_float_dtype(column) and not column.between(1e-300, 5e-4).any() else ".3g"
    words = ["-" if pd.isna(v) else format(v, style) if isinstance(v, float) else str(v) for v in column]
    return pd.Series(words, column.index, object)
