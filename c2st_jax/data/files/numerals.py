"""Parse numbers with decimal commas, thousands separators, accountants' signs and units."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from c2st_jax.data.files.cells import CURRENCY, INTEGER, PLAIN_NUMBER, UNIT, digits_pattern


def matching(cells: pd.Series, pattern: str) -> np.ndarray:
    return np.asarray(cells.str.fullmatch(f"(?:{pattern})"), dtype=bool)


@dataclass(frozen=True)
class Numerals:
    """Cells that look like numbers, before their decimal mark is known."""

    cells: pd.Series
    digits: pd.Series  # without sign and unit
    negative: np.ndarray
    units: frozenset[str]
    fits: dict[str, np.ndarray]  # for each decimal mark, the cells that are valid with it

    @property
    def proven_mark(self) -> str | None:
        """The mark that the cells themselves show."""
        point, comma = self.fits["."].sum(), self.fits[","].sum()
        if point == comma == len(self.cells):
            return None
        return "." if point >= comma else ","

    def first_with(self, characters: str) -> str | None:
        found = self.cells[np.asarray(self.digits.str.contains(f"[{characters}]"), dtype=bool)]
        return found.iloc[0] if len(found) else None

    def parse(self, mark: str) -> np.ndarray:
        """Integers stay exact: int64, uint64, or Python's own beyond those."""
        digits = self.digits.str.replace("[ ',]" if mark == "." else "[ '.]", "", regex=True)
        digits = digits.str.replace(",", ".", regex=False).str.replace("[dD]", "e", regex=True)
        signs = np.where(self.negative, -1, 1)
        if matching(digits, "[0-9]{1,18}").all():
            return digits.astype("int64").to_numpy() * signs
        if matching(digits, "[0-9]{1,40}").all():
            exact = [int(cell) * sign for cell, sign in zip(digits, signs.tolist(), strict=True)]
            for dtype in (np.int64, np.uint64):
                if np.iinfo(dtype).min <= min(exact) and max(exact) <= np.iinfo(dtype).max:
                    return np.array(exact, dtype)
            return np.array(exact, object)
        return digits.to_numpy(dtype=object).astype(np.float64) * signs


def split_numerals(cells: pd.Series) -> Numerals:
    """Take apart cells that all match the NUMBER pattern."""
    negative = matching(cells, r"[^0-9]*[-(].*|.*-")
    digits, units = cells.str.strip("+-()"), set()
    if not (matching(cells, PLAIN_NUMBER) | matching(cells, f"{INTEGER}[0-9., ']*")).all():
        prefix, suffix = f"^{CURRENCY} ?[+-]?", f"{UNIT}$"
        shapes = digits.str.replace("[0-9]+", "0", regex=True).unique()
        for shape in shapes:
            if found := re.search(prefix, shape) or re.search(suffix, shape):
                units.add(found[0].strip(" +-"))
        digits = digits.str.replace(prefix, "", regex=True).str.replace(suffix, "", regex=True)
    fits = {mark: matching(digits, digits_pattern(mark)) for mark in ".,"}
    return Numerals(cells, digits, negative, frozenset(units), fits)
