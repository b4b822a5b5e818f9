"""Which row of y goes with each row of x."""

import numpy as np
import pandas as pd

from c2st_jax.core.errors import Argument, Message, warn
from c2st_jax.data.row_labels import RowLabels, examples, numbered

_BY_ID = Message("If a column names the units, pair by it, as with ", Argument("paired", "id"), ".")


def is_by_id(paired: object) -> bool:
    return paired is not None and not isinstance(paired, bool | np.bool_)


def is_paired(paired: object) -> bool:
    return is_by_id(paired) or bool(paired)


def partners_in_order(x: object, y: object, n: int, m: int) -> list[np.ndarray]:
    """Row i with row i. Indexes that share no label, as two parts of one frame do, say nothing against that."""
    if n != m:
        raise ValueError(Message(f"Pairs need as many rows of y as of x; got {n:,} and {m:,}. ", _BY_ID))
    indexes = [each.index for each in (x, y) if isinstance(each, pd.Series | pd.DataFrame)]
    if len(indexes) == 2 and not indexes[0].equals(indexes[1]) and indexes[0].isin(indexes[1]).any():
        fault = "x and y have different indexes, so it is unclear which rows belong together. "
        fix = "Pair them by label with y.loc[x.index], or by position with y.set_axis(x.index). "
        raise ValueError(Message(fault, fix, _BY_ID))
    return [np.arange(n)] * 2


def partners_by_id(ids: RowLabels, n: int, m: int) -> list[np.ndarray]:
    """A row with no id has no partner."""
    labels = ids.checked([n, m])
    numbers = np.concatenate(numbered(labels))
    x_ids, y_ids = map(pd.Index, np.split(np.where(numbers < 0, -1 - np.arange(n + m), numbers), [n]))
    for name, own, index in zip("xy", labels, (x_ids, y_ids), strict=True):
        if index.has_duplicates:
            fault = (
                f"{name} has several rows for the units {examples(own[index.duplicated()])}, so they cannot be paired."
            )
            raise ValueError(Message(fault, " Keep one row for each, or give the column as ", Argument("strata"), "."))
    partners = y_ids.get_indexer(x_ids)
    if not len(found := np.flatnonzero(partners >= 0)):
        raise ValueError(
            f"No unit is in both samples: x has {examples(labels[0])}, and y has {examples(labels[1])}. Give the "
            "ids one type and spelling."
        )
    if 2 * len(found) < n + m:
        warn(f"{n - len(found):,} rows of x and {m - len(found):,} of y have no partner, and are left out.")
    return [found, partners[found]]
