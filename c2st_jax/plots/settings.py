"""The setting columns of a study's table, as axes, panels and captions."""

from collections.abc import Sequence

import pandas as pd

from c2st_jax.core import suggest


def is_numeric(values: pd.Series) -> bool:
    return pd.api.types.is_numeric_dtype(values) and not pd.api.types.is_bool_dtype(values)


def with_text_settings(table: pd.DataFrame, settings: Sequence[str]) -> pd.DataFrame:
    """Settings that are not numbers become text. NaN, for a method without the field, stays."""
    texts = {column: [_text(value) for value in table[column]] for column in settings if not is_numeric(table[column])}
    return table.assign(**texts)


def _text(value: object) -> object:
    if isinstance(value, float) and value != value:
        return value
    name = getattr(value, "__name__", "<")
    return str(value) if name.startswith("<") else name


def check_setting(argument: str, name: str, settings: Sequence[str]) -> None:
    if name not in settings:
        raise ValueError(f"{argument} must be a setting of the study; got {name!r}. {suggest(str(name), settings)}")


def varying(table: pd.DataFrame, settings: Sequence[str], besides: Sequence[str] = ()) -> list[str]:
    """The settings that have several values. A size that follows from the other is left out."""
    found = [column for column in settings if column not in besides and table[column].nunique() > 1]
    leader, follower = ("m", "n") if "m" in besides else ("n", "m")
    if follower in found and len(table[["n", "m"]].drop_duplicates()) == table[leader].nunique():
        found.remove(follower)
    return found


def as_text(value: object) -> str:
    return value if isinstance(value, str) else format(value, "g")


def captions(row: pd.Series, columns: Sequence[str]) -> list[str]:
    return [f"{column.rpartition('.')[2]}={as_text(row[column])}" for column in columns if pd.notna(row[column])]
