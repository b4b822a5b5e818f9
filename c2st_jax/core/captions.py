"""The settings of a study, in words."""

import math
import numbers
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import pandas as pd


def applies(value: object) -> bool:
    """False for the mark of a field that a method or a problem lacks. None is a value like any other."""
    return value is not pd.NA and not (isinstance(value, float) and math.isnan(value))


def as_text(value: object) -> str:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return str(int(float(value))) if float(value).is_integer() and abs(float(value)) < 1e9 else format(value, "g")
    name = getattr(value, "__name__", "<")
    return str(value) if name.startswith("<") else name


def as_texts(values: Iterable[object]) -> list[str | float]:
    """NaN where a value does not apply. Different values of one name, such as two closures, are numbered."""
    reprs: dict[str, list[str]] = defaultdict(list)
    texts: list[str | float] = []
    for value in values:
        same_name = reprs[text := as_text(value)]
        same_name += [] if repr(value) in same_name else [repr(value)]
        number = same_name.index(repr(value)) + 1
        texts.append(math.nan if not applies(value) else text if number == 1 else f"{text} #{number}")
    return texts


def captions(row: Mapping[str, object] | pd.Series, columns: Sequence[str]) -> list[str]:
    """`field=value` for the columns that apply. A method or a problem is known by its label alone."""
    return [
        ("" if column in ("method", "problem") else f"{column.rpartition('.')[2]}=") + as_text(row[column])
        for column in columns
        if applies(row[column])
    ]
