"""What a single cell looks like. The patterns suit both Python's and Arrow's regular expressions."""

import re
import unicodedata
from enum import Enum

import numpy as np
import pandas as pd

_MISSING = {"", "na", "n/a", "n.a.", "nan", "-nan", "nat", "null", "<na>", "\\n", "?", ".", "-", "--"}
_DASHES = {"\u2013", "\u2014"}
_SPREADSHEET_ERRORS = {"#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}
MISSING = _MISSING | _DASHES | _SPREADSHEET_ERRORS
MISSING_UNLESS_TEXT = {"none", "missing", "nil"}  # ordinary levels in a column of words

CURRENCY = "(?:[A-Z]{0,2}[$€£¥₹₩₽]|USD|EUR|GBP|CHF|JPY)"
UNIT = f"(?: ?(?:{CURRENCY}|%|°[CF]?|[kmμ]?g|[kcmμ]?m|m?s|min)| [A-Za-zμ][A-Za-z/]{{0,7}})"
PLAIN_NUMBER = r"[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?|(?i:inf|infinity))"
INTEGER = r"[+-]?[0-9]+"


def digits_pattern(decimal: str) -> str:
    """An unsigned number with this decimal mark, and perhaps thousands separators."""
    separators = (" ", "'", "," if decimal == "." else r"\.")
    grouped = "|".join(f"[1-9][0-9]{{0,2}}(?:{separator}[0-9]{{3}})+" for separator in separators)
    if decimal == ".":
        grouped += "|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}"  # lakhs and crores
    mark = re.escape(decimal)
    mantissa = f"(?:(?:{grouped}|[0-9]+)(?:{mark}[0-9]*)?|{mark}[0-9]+)"
    return f"(?:{mantissa}(?:[eE][+-]?[0-9]+|[dD][+-][0-9]+)?|(?i:inf|infinity))"  # Fortran writes 1D+03


def _dressed(digits: str) -> str:
    amount = f"(?:{CURRENCY} ?)?[+-]?{digits}{UNIT}?"
    return rf"(?:[+-]?{amount}|\({amount}\)|{digits}-)"


NUMBER = _dressed(f"(?:{digits_pattern('.')}|{digits_pattern(',')})")

_CLOCK = r"[0-9]{1,2}:[0-9]{2}(?::[0-9]{2}(?:[.,][0-9]+)?)?"
_TIME = f"(?:(?:T|,? ){_CLOCK}(?: ?[AaPp][Mm])?(?: ?(?:Z|UTC|GMT|[+-][0-9]{{2}}(?::?[0-9]{{2}})?))?)?"
_MONTH = (
    "(?i:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_DAY, _YEAR = "[0-9]{1,2}", "(?:[0-9]{4}|[0-9]{2})"
YEAR_FIRST_DATE = f"[12][0-9]{{3}}[-/.]{_DAY}[-/.]{_DAY}{_TIME}|9999-12-31{_TIME}"
_DOTTED = rf"{_DAY}\.{_DAY}\.[0-9]{{4}}|[0-9]{{2}}\.[0-9]{{2}}\.[0-9]{{2}}"  # 1.2.10 is a version
YEAR_LAST_DATE = f"(?:{_DAY}[-/]{_DAY}[-/]{_YEAR}|{_DOTTED}){_TIME}"
NAMED_MONTH_DATE = f"(?:{_DAY}[ -]?{_MONTH}[ -]?{_YEAR}|{_MONTH} {_DAY},? [0-9]{{4}}){_TIME}"
DATE = f"(?:{YEAR_FIRST_DATE}|{YEAR_LAST_DATE}|{NAMED_MONTH_DATE})"
DURATION = rf"(?:-?[0-9]+ days?,? \+?)?{_CLOCK}"

_VALUE = re.compile(f"{NUMBER}|{DATE}|{DURATION}|(?i:true|false)")
_LOOKALIKES = str.maketrans({"\u2212": "-", "\u2019": "'", "\u200b": None, "\ufeff": None})


class Cell(Enum):
    MISSING = "missing"
    VALUE = "a number, date, duration or boolean"
    WORD = "other text"


def matching(cells: pd.Series, pattern: str) -> np.ndarray:
    return np.asarray(cells.str.fullmatch(f"(?:{pattern})"), dtype=bool)


def tidy(cell: str) -> str:
    """One spelling for text that looks the same: accents, widths, minus signs and outer spaces."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).translate(_LOOKALIKES)
    return cell.strip()


def classify(cell: str, na_values: tuple[str, ...] | None = None) -> Cell:
    cell = tidy(cell)
    if cell.lower() in MISSING or cell.lower() in MISSING_UNLESS_TEXT or cell in (na_values or ()):
        return Cell.MISSING
    return Cell.VALUE if _VALUE.fullmatch(cell) else Cell.WORD
