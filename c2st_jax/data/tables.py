"""Recognise tables, and give several of them the same columns."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping

import numpy as np
import pandas as pd

from c2st_jax.core.errors import Argument, Message
from c2st_jax.data.arrays import as_matrix

Columns = Hashable | Iterable[Hashable]  # a name, several, or None for no choice
_COLUMNS, _EXCLUDE = Argument("columns"), Argument("exclude")


def is_table(values: object) -> bool:
    """A numeric Series is an array with an index: NaN in it is an error, not a feature."""
    if isinstance(values, pd.Series):
        return values.dtype.kind not in "biufc" and not pd.api.types.is_numeric_dtype(values)
    if isinstance(values, np.ndarray):
        return values.dtype.names is not None
    if isinstance(values, Mapping):
        return all(map(pd.api.types.is_list_like, values.values()))
    return (
        isinstance(values, pd.Categorical | pd.CategoricalIndex) or hasattr(values, "to_pandas") or _has_columns(values)
    )


def _has_columns(values: object) -> bool:
    # On a lazy frame, reading the attribute may run the query.
    return hasattr(type(values), "columns") or hasattr(values, "columns")


def in_pandas(values: object) -> object:
    """A table of any library as pandas holds it. A lazy one is computed."""
    if isinstance(values, pd.DataFrame | pd.Series | pd.Index | pd.Categorical) or not is_table(values):
        return values
    if hasattr(values, "to_pandas"):
        return values.to_pandas()
    if isinstance(values, np.ndarray | Mapping):
        return pd.DataFrame(values if isinstance(values, np.ndarray) else dict(values))
    if hasattr(values, "compute"):  # Dask, which narwhals leaves to a plug-in
        return values.compute()
    import narwhals

    table = narwhals.from_native(values, pass_through=True)
    if not isinstance(table, narwhals.DataFrame | narwhals.LazyFrame):
        raise TypeError(f"A {type(values).__name__} has column names that cannot be read. Convert it to pandas.")
    return (table.collect() if isinstance(table, narwhals.LazyFrame) else table).to_pandas()


def as_table(values: object, name: str) -> pd.DataFrame | np.ndarray:
    return pd.DataFrame(in_pandas(values)) if is_table(values) else as_matrix(values, name)


def as_frames(given: Mapping[str, object]) -> dict[str, pd.DataFrame]:
    """Columns without names take those of the first frame, by position."""
    given = {name: in_pandas(values) for name, values in given.items()}
    named = [name for name, values in given.items() if isinstance(values, pd.DataFrame)]
    frames = {name: pd.DataFrame(v if _keeps_its_type(v) else as_table(v, name)) for name, v in given.items()}
    model = (named or list(given))[0]
    common_width({name: frame for name, frame in frames.items() if name == model or name not in named})
    return {name: f if name in named else f.set_axis(frames[model].columns, axis=1) for name, f in frames.items()}


def _keeps_its_type(values: object) -> bool:
    return isinstance(values, pd.Series) or (isinstance(values, np.ndarray) and values.dtype.kind in "mM")


def refuse_reordered_rows(samples: Iterable[object]) -> None:
    """A list of Series or named tuples is an array, and so is matched by position."""
    lists = (rows for rows in samples if isinstance(rows, list | tuple) and rows and _field_names(rows[0]))
    orders = {_field_names(row) for rows in lists for row in rows}
    if len(set(map(frozenset, orders))) < len(orders):
        raise ValueError("The rows name their values in different orders. Pass pandas.DataFrame(rows) to align them.")


def _field_names(row: object) -> tuple[Hashable, ...]:
    return tuple(row.index) if isinstance(row, pd.Series) else getattr(row, "_fields", ())


def common_width(tables: Mapping[str, pd.DataFrame | np.ndarray]) -> int:
    (first, width), *others = ((name, table.shape[1]) for name, table in tables.items())
    for name, other in others:
        if other != width:
            raise ValueError(
                f"{first} has {width} columns and {name} has {other}. Both need the same features, with one row an "
                "observation."
            )
    return width


def chosen_labels(known: Iterable[Hashable], columns: Columns, exclude: Columns) -> list[Hashable]:
    known = dict.fromkeys(known)
    chosen = list(known) if columns is None else _known_names(columns, _COLUMNS, known)
    dropped = set() if exclude is None else set(_known_names(exclude, _EXCLUDE, known))
    if twice := repeated(chosen):
        raise ValueError(Message(_COLUMNS, f" names {listing(twice)} more than once"))
    if not (kept := [name for name in chosen if name not in dropped]):
        raise ValueError(Message("no columns are left to compare; check the frames, ", _COLUMNS, " and ", _EXCLUDE))
    return kept


def select_columns(
    frames: Mapping[str, pd.DataFrame], columns: Columns = None, exclude: Columns = None
) -> dict[str, pd.DataFrame]:
    """Keep `columns` and drop `exclude`, in one order for all the frames."""
    places = {name: {label: place for place, label in enumerate(frame.columns)} for name, frame in frames.items()}
    kept, first = (
        chosen_labels((label for own in places.values() for label in own), columns, exclude),
        next(iter(frames)),
    )
    for name, frame in frames.items():
        if twice := [label for label in repeated(frame.columns) if label in kept]:
            raise ValueError(f"{name} has duplicate columns named {listing(twice)}; rename or drop them")
        lonely = [
            f"only {one} has {listing(labels)}"
            for one, other in ((first, name), (name, first))
            if (labels := [label for label in kept if label in places[one] and label not in places[other]])
        ]
        if lonely:
            raise ValueError(Message(f"the columns differ: {', and '.join(lonely)}; rename them or use ", _EXCLUDE))
    # By position, as frame[[True, False]] would pick rows.
    return {name: frame.iloc[:, [places[name][label] for label in kept]] for name, frame in frames.items()}


def also_excluding(exclude: Columns, more: list[Hashable], frames: Iterable[pd.DataFrame]) -> list[Hashable]:
    known = dict.fromkeys(label for frame in frames for label in frame.columns)
    return more if exclude is None else [*_known_names(exclude, _EXCLUDE, known), *more]


def _known_names(choice: Columns, argument: Argument, known: Collection[Hashable]) -> list[Hashable]:
    is_label = isinstance(choice, tuple) and choice in known
    is_list = pd.api.types.is_list_like(choice) and not is_label
    names: list[Hashable] = list(choice) if is_list else [choice]  # type: ignore[arg-type,list-item]
    if unknown := [name for name in names if name not in known]:
        fault = f" names {listing(unknown)}, which no frame has; the columns are {listing(known)}"
        raise ValueError(Message(argument, fault))
    return names


def repeated(names: Iterable[Hashable]) -> list[Hashable]:
    return [name for name, count in Counter(names).items() if count > 1]


def listing(names: Iterable[Hashable], limit: int = 20) -> str:
    shown = [repr(name) for name in names]
    return ", ".join(shown[:limit]) + (f" and {len(shown) - limit} more" if len(shown) > limit else "")
