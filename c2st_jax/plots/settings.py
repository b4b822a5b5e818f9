"""The setting columns of a study's table, as axes, panels and captions."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from c2st_jax.core import suggest
from c2st_jax.core.captions import as_texts


def is_numeric(values: pd.Series) -> bool:
    return pd.api.types.is_numeric_dtype(values) and not pd.api.types.is_bool_dtype(values)


def with_text_settings(table: pd.DataFrame, settings: Sequence[str]) -> pd.DataFrame:
    """Settings become floats, or else text. NaN marks a method or a problem without the field."""
    return table.assign(
        **{
            column: table[column].to_numpy(float, na_value=np.nan)
            if is_numeric(table[column])
            else as_texts(table[column])
            for column in settings
        }
    )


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
