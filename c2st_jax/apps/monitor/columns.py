"""Turns each column into scores: its value, flags for holes and for round or common values, and features of text.

The tests' own encoder is fitted to both samples, and has no place for what it has not seen. A code here is fitted once,
is plain data, and gives every cell a score, so that a new level or a new hole is evidence.
"""

from collections.abc import Hashable
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from c2st_jax.core.column import FREE_TEXT, UNORDERED_KINDS
from c2st_jax.core.notes import note
from c2st_jax.data.cells import FEW_LEVELS, CellReader
from c2st_jax.data.encoder import kind_of, level_name, present, seconds_from
from c2st_jax.data.texts import TextCode, is_free_text

LEVELS = "levels"
_BOOLEANS = {"false": "0", "true": "1"}
_MOST_COMMON_NUMBERS = 8
# These are the shares of a column's level for its value and for its holes. Its other scores divide what is left.
_VALUE_SHARE = 0.6
_HOLE_SHARE = 0.15
# Scores that sum in another order must still tie, so they are rounded to this many decimals.
DECIMALS = 7


class Score(NamedTuple):
    """`words` has a place for those of the bet. A score that is not `fitted` may be ranked among all the reference."""

    words: str
    share: float
    is_flag: bool
    fitted: bool = True


class ColumnCode(NamedTuple):
    """How the column `label`, at this `place` in the reference, is scored.

    `kind` is "numbers", "dates", "durations", `LEVELS` or `FREE_TEXT`. The `common` values have a flag each, and the
    `rare` levels share one. If it is `narrow`, fractions are rounded to float32, so that they tie at either precision.
    """

    label: Hashable
    place: int
    kind: str
    reader: CellReader | None = None
    narrow: bool = False
    common: tuple[str, ...] | tuple[float, ...] = ()
    rare: tuple[str, ...] = ()
    text: TextCode | None = None

    @classmethod
    def fit(cls, label: Hashable, place: int, cells: pd.Series, reader: CellReader | None, fitting: np.ndarray) -> Self:
        """The whole column gives the kind, and the rows that are marked as `fitting` give all else."""
        read = cells if reader is None else reader(cells)
        whole, own = present(read), present(read[fitting])
        kind = kind_of(label, whole) if len(whole) else "text"
        if kind not in UNORDERED_KINDS:
            code = cls(label, place, kind, reader)
            values = code._numbers(own)
            values = values[np.abs(values) < 1e38]
            loses_nothing = len(np.unique(values.astype(np.float32))) == len(np.unique(values))
            code = code._replace(narrow=bool(loses_nothing or np.abs(values).max() <= 1e4 * values.std()))
            distinct, counts = np.unique(code._numbers(own), return_counts=True)
            commonest = np.argsort(-counts, kind="stable")[:_MOST_COMMON_NUMBERS]
            return code._replace(common=tuple(distinct[commonest[counts[commonest] >= 3 + len(own) / 50]].tolist()))
        if not len(own):
            return cls(label, place, LEVELS, reader)
        (all_names, all_counts), (names, counts) = map(_counted, (whole, own))
        if is_free_text(all_names, all_counts, kind == "categories"):
            note(f"Column {label!r} is free text, and is watched by its words and characters.")
            return cls(label, place, FREE_TEXT, reader, text=TextCode.fit(f"Column {label!r}", names, counts))
        names = names[np.argsort(-counts, kind="stable")]
        return cls(label, place, LEVELS, reader, common=tuple(names[:FEW_LEVELS]), rare=tuple(names[FEW_LEVELS:]))

    @property
    def scores(self) -> list[Score]:
        """These describe the columns that `transform` returns."""
        first = [Score("has {} missing values", _HOLE_SHARE, is_flag=True)]
        if self.text is not None:
            words = [
                f"the {name.removesuffix(' of text')} {{}}" if name.startswith("length") else "the wording changed"
                for name in self.text.features("text")
            ]
        elif self.kind == LEVELS:
            words = [f"has {{}} rows of {level!r}" for level in self.common]
            words += ["has {} rows of rare levels"] * bool(self.rare) + ["has {} rows of new or very rare levels"]
        else:
            first.append(Score("{}", _VALUE_SHARE, is_flag=False, fitted=False))
            shown = (f"{value:g}" if self.kind == "numbers" else "one value" for value in self.common)
            words = ["has {} round values", *(f"has {{}} rows of {value}" for value in shown)]
        left = 1 - sum(score.share for score in first)
        return first + [Score(own, left / len(words), is_flag=self.text is None) for own in words]

    def transform(self, cells: pd.Series) -> np.ndarray:
        """Return (rows, scores). A hole has only its flag, and its other scores are NaN."""
        cells = self._read(cells)
        is_hole = np.asarray(cells.isna(), bool)
        own = cells[~is_hole] if is_hole.any() else cells
        if not len(own):
            values = np.empty((0, len(self.scores) - 1))
        elif self.text is not None:
            values = self.text.values(own).round(DECIMALS)
        elif self.kind == LEVELS:
            codes, distinct = pd.factorize(own.to_numpy(dtype=object))
            new = len(self.common) + bool(self.rare)
            slots = dict.fromkeys(self.rare, new - 1) | {level: slot for slot, level in enumerate(self.common)}
            values = np.array([slots.get(_level(cell), new) for cell in distinct])[codes, None] == np.arange(new + 1)
        else:
            numbers = self._numbers(own)[:, None]
            # Rounding, and filling holes with a constant, hardly move a column's ranks. Float32 sets the tolerance.
            hundredths = 100 * numbers.clip(-1e30, 1e30)
            is_round = np.abs(hundredths - np.rint(hundredths)) <= 2e-7 * np.abs(hundredths)
            values = np.hstack([numbers, is_round, numbers == np.array(self.common)])
        scores = np.full((len(cells), 1 + values.shape[1]), np.nan)
        scores[:, 0], scores[~is_hole, 1:] = is_hole, values
        return scores

    def _read(self, cells: pd.Series) -> pd.Series:
        """Read text as the reference's was. Among numbers or dates, a cell that holds none is a hole."""
        if isinstance(cells.dtype, pd.CategoricalDtype):
            cells = cells.astype(object)
        kind = kind_of(self.label, present(cells))
        if self.kind in (LEVELS, FREE_TEXT):
            return cells if self.reader is None else self.reader(cells)
        if kind == self.kind or cells.isna().all():
            return cells
        if kind not in UNORDERED_KINDS:
            raise ValueError(
                f"Column {self.label!r} held {self.kind} in the reference, and now holds {kind}. Convert it back."
            )
        cells = cells.astype(object).map(lambda cell: _BOOLEANS.get(str(cell).strip().lower(), cell))
        return (self.reader or CellReader(self.kind))(cells)

    def _numbers(self, cells: pd.Series) -> np.ndarray:
        if not len(cells):
            return np.empty(0)
        if self.kind != "numbers":
            return seconds_from(self.label, self.kind, 0, cells)[:, 0]
        values = cells.to_numpy(dtype=np.float64).clip(-np.finfo(float).max, np.finfo(float).max)
        # Whole numbers are exact, and every value that is too large for float32 is one.
        is_rounded = self.narrow & (values % 1 != 0)
        return np.where(is_rounded, np.where(is_rounded, values, 0).astype(np.float32), values)


def _level(cell: object) -> str:
    """Give a level one name, whether it comes as text, as a boolean, or as a number of any precision."""
    if isinstance(cell, float | np.floating) and cell % 1:
        return str(np.float32(cell))
    name = level_name(cell, None)
    return _BOOLEANS.get(name.lower(), name)


def _counted(cells: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted names of the levels, and their counts."""
    codes, distinct = pd.factorize(cells.to_numpy(dtype=object))
    numbers, names = pd.factorize(np.array([_level(cell) for cell in distinct], object), sort=True)
    return names, np.bincount(numbers[codes])
