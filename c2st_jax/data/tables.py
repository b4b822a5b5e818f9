"""Reads the arrays and tables that users pass, from any library, and gives several of them the same columns.

An array becomes a numeric NumPy array, and a table a pandas DataFrame, which `encoder` later turns into numbers.
Throughout, `name` is what an error message calls the input.
"""

import contextlib
import math
import sys
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence

import jax
import numpy as np
import pandas as pd
import scipy

from c2st_jax.core.errors import Argument, Message, import_extra
from c2st_jax.core.limits import MOST_DENSE_CELLS, MOST_FEATURES, MOST_ROWS, check_limit, check_room

Columns = Hashable | Iterable[Hashable]  # one name, several, or None for no choice

OMIT_THEM = Message("Use ", Argument("nan_policy", "omit"), " to drop such rows.")
_COLUMNS = Argument("columns")
_EXCLUDE = Argument("exclude")


def as_matrix(values: object, name: str) -> np.ndarray:
    """Returns numbers of shape (rows, features). A 1-D array is one feature."""
    array = as_numeric(values, name)
    if array.ndim not in (1, 2):
        ways = f"{name}.reshape(len({name}), -1), give a Flax module that takes such rows, or use batch_test"
        advice = f" Flatten each row with {ways}." if array.ndim else ""
        raise ValueError(f"{name} must be 1-D or 2-D (rows, features); got shape {array.shape}.{advice}")
    if array.size == 0:
        raise ValueError(f"{name} is empty (shape {array.shape}). It needs at least 4 rows and 1 feature.")
    check_limit(name, len(array), "rows", MOST_ROWS, "Give a random part of them.")
    check_limit(name, array.size // len(array), "features", MOST_FEATURES, "Give fewer.")
    check_room(f"A copy of {name}", 4 * array.size, "Give fewer rows or features.")
    return array.reshape(len(array), -1)


def flatten_rows(samples: Sequence[object], axes: int = 1) -> tuple[list[object], tuple[int, ...] | None]:
    """Returns the samples with each row as a vector, and the shape that the rows had, or None if they were vectors."""
    shapes = [() if is_table(sample) else np.shape(sample)[axes:] for sample in samples]  # type: ignore[call-overload]
    if max(map(len, shapes), default=0) < 2:
        return list(samples), None
    if len(set(shapes)) > 1:
        raise ValueError(f"The rows of all the samples must have one shape; got {listing(dict.fromkeys(shapes))}.")
    arrays = map(np.asanyarray, samples)
    return [array.reshape(*array.shape[:axes], math.prod(shapes[0])) for array in arrays], shapes[0]


def as_numeric(values: object, name: str) -> np.ndarray:
    """Converts a list, a NumPy, JAX or torch array, or a sparse matrix. Its dtype is kept, and holes become NaN."""
    # Whoever has a sparse matrix has imported its package, which is slow to import.
    if "scipy.sparse" in sys.modules and isinstance(values, scipy.sparse.sparray | scipy.sparse.spmatrix):
        subject = f"{name} is sparse with shape {values.shape}, and made dense it"
        cells = math.prod(values.shape)
        advice = "Keep fewer rows or columns, or project them, as with sklearn's TruncatedSVD."
        check_limit(subject, cells, "values", MOST_DENSE_CELLS, advice)
        check_room(subject, 3 * max(values.dtype.itemsize, 4) * cells, advice)
        values = values.toarray()
    elif isinstance(getattr(values, "dtype", None), pd.api.extensions.ExtensionDtype) and values.dtype.kind in "biuf":  # type: ignore[attr-defined]
        column = pd.Series(values)
        values = column.to_numpy(float, na_value=np.nan) if column.hasnans else column.to_numpy()
    elif isinstance(values, range):
        check_limit(name, len(values), "rows", MOST_ROWS, "Give fewer.")
    elif hasattr(values, "detach"):  # torch
        tensor = values.detach().cpu().to_dense()
        values = (tensor.float() if "bfloat16" in str(tensor.dtype) else tensor).numpy()
    elif isinstance(values, np.ma.MaskedArray) and values.mask.any():
        values = np.ma.filled(values.astype(np.float64), np.nan)
    try:
        array = np.asarray(values)
    except jax.errors.TracerArrayConversionError:
        raise TypeError(
            f"{name} is being traced by jit, vmap or grad, and this function runs on the host. Call a method object "
            "there, as in cj.methods.Energy()(key, x, y).statistic."
        ) from None
    except ValueError as error:
        raise ValueError(f"{name} has rows of different lengths. Give every row the same features.") from error
    kind = array.dtype.kind
    if kind in "fiub":
        return array
    if kind in "mM":
        return _nanoseconds(array)
    is_bfloat16 = kind == "V" and not array.dtype.names  # or another dtype that JAX adds to NumPy
    if is_bfloat16 or (kind == "O" and array.ndim and not any(isinstance(cell, str | bytes) for cell in array.flat)):
        with contextlib.suppress(TypeError, ValueError):
            return (array if is_bfloat16 else np.where(pd.isna(array), np.nan, array)).astype(np.float64)
    fix = "the real and imaginary parts as columns" if kind == "c" else "text and categories in a DataFrame"
    raise TypeError(f"{name} must hold real numbers; got {type(values).__name__} of dtype {array.dtype}. Pass {fix}.")


def _nanoseconds(times: np.ndarray) -> np.ndarray:
    """Returns integers if no time is missing and all fit, as dates from 1678 to 2261 do, and otherwise floats."""
    kind = times.dtype.kind
    missing = np.isnat(times)
    seconds = times.astype(f"{kind}8[s]")
    whole = np.where(missing, 0, seconds.view(np.int64))
    if not missing.any() and (np.abs(whole) < 2**63 // 10**9).all():
        return times.astype(f"{kind}8[ns]").view(np.int64)
    return np.where(missing, np.nan, whole * 1e9 + (times - seconds).astype("m8[ns]").view(np.int64))


def is_table(values: object) -> bool:
    """Says whether the input needs encoding. A numeric Series counts as an array, so NaN in it is an error."""
    if isinstance(values, pd.Series):
        return values.dtype.kind not in "biufc" and not pd.api.types.is_numeric_dtype(values)
    if _holds_strings(values):
        return True
    if isinstance(values, np.ndarray):
        return values.dtype.names is not None
    if isinstance(values, Mapping):
        return all(map(pd.api.types.is_list_like, values.values()))
    if isinstance(values, pd.Categorical | pd.CategoricalIndex) or hasattr(values, "to_pandas"):
        return True
    # The class is asked first, because reading the columns of a lazy frame may run its query.
    return hasattr(type(values), "columns") or hasattr(values, "columns")


def _holds_strings(values: object) -> bool:
    if isinstance(values, np.ndarray):
        values = values[:100].ravel()[:100].tolist() if values.dtype.kind in "USOT" and values.ndim in (1, 2) else ()
    sequences = list, tuple, pd.Index, pd.api.extensions.ExtensionArray
    return isinstance(values, sequences) and any(isinstance(cell, str | bytes) for cell in values[:100])


def in_pandas(values: object) -> object:
    """Converts a table of any library to pandas, computing it if it is lazy. Anything else is returned as it is."""
    if isinstance(values, pd.DataFrame | pd.Series | pd.CategoricalIndex | pd.Categorical) or not is_table(values):
        return values
    if _holds_strings(values):
        is_matrix = isinstance(values, np.ndarray) and values.ndim == 2
        return pd.DataFrame(values) if is_matrix else pd.Series(list(values), dtype=object, name="text")  # type: ignore[call-overload]
    if hasattr(values, "to_pandas"):
        if type(values).__module__.startswith("polars"):
            import_extra("pyarrow", "Reading a Polars table", "files")
        converted = values.to_pandas()
        return converted.rename("text") if isinstance(converted, pd.Series) and not converted.name else converted
    if isinstance(values, np.ndarray | Mapping):
        return pd.DataFrame(values if isinstance(values, np.ndarray) else dict(values))
    if hasattr(values, "compute"):  # Dask, which narwhals leaves to a plug-in
        return values.compute()
    import narwhals

    table = narwhals.from_native(values, pass_through=True)
    if not isinstance(table, narwhals.DataFrame | narwhals.LazyFrame):
        raise TypeError(f"A {type(values).__name__} has column names that cannot be read. Convert it to pandas.")
    if table.implementation.is_polars():
        import_extra("pyarrow", "Reading a Polars table", "files")
    return (table.collect() if isinstance(table, narwhals.LazyFrame) else table).to_pandas()


def as_table(values: object, name: str) -> pd.DataFrame | np.ndarray:
    return pd.DataFrame(in_pandas(values)) if is_table(values) else as_matrix(values, name)


def as_frames(given: Mapping[str, object]) -> dict[str, pd.DataFrame]:
    """Makes a frame of every sample. Columns without names take those of the first frame, by position."""
    given = {name: in_pandas(values) for name, values in given.items()}
    frames = {}
    for name, values in given.items():
        holds_times = isinstance(values, np.ndarray) and values.dtype.kind in "mM"
        frames[name] = pd.DataFrame(values if holds_times or isinstance(values, pd.Series) else as_table(values, name))
    named = [name for name, values in given.items() if isinstance(values, pd.DataFrame)]
    first = named[0] if named else next(iter(given))
    common_width({name: frame for name, frame in frames.items() if name == first or name not in named})
    return frames | {name: frames[name].set_axis(frames[first].columns, axis=1) for name in given if name not in named}


def refuse_reordered_rows(samples: Iterable[object]) -> None:
    """Refuses lists of Series or named tuples whose fields differ in order, since lists are matched by position."""
    lists = (rows for rows in samples if isinstance(rows, list | tuple) and rows and _field_names(rows[0]))
    orders = {_field_names(row) for rows in lists for row in rows}
    if len({frozenset(order) for order in orders}) < len(orders):
        raise ValueError("The rows name their values in different orders. Pass pandas.DataFrame(rows) to align them.")


def _field_names(row: object) -> tuple[Hashable, ...]:
    return tuple(row.index) if isinstance(row, pd.Series) else getattr(row, "_fields", ())


def common_width(tables: Mapping[str, pd.DataFrame | np.ndarray]) -> int:
    first, *others = tables
    width = tables[first].shape[1]
    for name in others:
        if tables[name].shape[1] != width:
            fault = f"{first} has {width} columns and {name} has {tables[name].shape[1]}"
            raise ValueError(f"{fault}. Both need the same features, with one row an observation.")
    return width


def select_columns(
    frames: Mapping[str, pd.DataFrame], columns: Columns = None, exclude: Columns = None
) -> dict[str, pd.DataFrame]:
    """Keeps `columns` and drops `exclude`, in one order for all the frames."""
    places = {name: {label: place for place, label in enumerate(frame.columns)} for name, frame in frames.items()}
    kept = chosen_labels((label for labels in places.values() for label in labels), columns, exclude)
    first = next(iter(frames))
    for name, frame in frames.items():
        if twice := [label for label in repeated(frame.columns) if label in kept]:
            raise ValueError(f"{name} has duplicate columns named {listing(twice)}; rename or drop them")
        faults = []
        for one, other in ((first, name), (name, first)):
            if unmatched := [label for label in kept if label in places[one] and label not in places[other]]:
                faults.append(f"only {one} has {listing(unmatched)}")
        if faults:
            raise ValueError(Message(f"the columns differ: {', and '.join(faults)}; rename them or use ", _EXCLUDE))
    # Columns are taken by position, because frame[[True, False]] would pick rows.
    return {name: frame.iloc[:, [places[name][label] for label in kept]] for name, frame in frames.items()}


def chosen_labels(known: Iterable[Hashable], columns: Columns, exclude: Columns) -> list[Hashable]:
    known = dict.fromkeys(known)
    chosen = list(known) if columns is None else _known_names(columns, _COLUMNS, known)
    dropped = set() if exclude is None else set(_known_names(exclude, _EXCLUDE, known))
    if twice := repeated(chosen):
        raise ValueError(Message(_COLUMNS, f" names {listing(twice)} more than once"))
    kept = [name for name in chosen if name not in dropped]
    if not kept:
        raise ValueError(Message("no columns are left to compare; check the frames, ", _COLUMNS, " and ", _EXCLUDE))
    return kept


def also_excluding(exclude: Columns, more: list[Hashable], frames: Iterable[pd.DataFrame]) -> list[Hashable]:
    known = dict.fromkeys(label for frame in frames for label in frame.columns)
    return more if exclude is None else [*_known_names(exclude, _EXCLUDE, known), *more]


def _known_names(choice: Columns, argument: Argument, known: Collection[Hashable]) -> list[Hashable]:
    """Returns the choice as a list of names. A tuple is one name if a column has it, as in a MultiIndex."""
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


def unusable(table: np.ndarray | pd.DataFrame) -> np.ndarray:
    """Marks the cells that are missing or infinite."""
    if isinstance(table, np.ndarray):
        return ~np.isfinite(table)
    return table.isna().to_numpy(bool) | infinite(table)


def infinite(frame: pd.DataFrame) -> np.ndarray:
    marks = np.zeros(frame.shape, bool)
    searched = [_can_be_infinite(dtype) for dtype in frame.dtypes]
    marks[:, searched] = frame.iloc[:, searched].isin([np.inf, -np.inf]).to_numpy(bool)
    return marks


def _can_be_infinite(dtype: np.dtype | pd.api.extensions.ExtensionDtype) -> bool:
    # Arrow casts infinity to the type of the column that it searches, which gives True or an error.
    if not isinstance(dtype, pd.ArrowDtype):
        return dtype.kind in "fO"
    if str(dtype).startswith("dictionary"):
        dtype = pd.ArrowDtype(dtype.pyarrow_dtype.value_type)
    return dtype.kind == "f"


def require_finite(
    values: np.ndarray,
    name: str,
    columns: Sequence[Hashable],
    advice: str = OMIT_THEM,
    *,
    allows_infinity: bool = False,
) -> None:
    """Raises an error that locates the first NaN or infinity in (rows, columns) or (pairs, rows, columns) values."""
    bad = np.isnan(values) if allows_infinity else unusable(values)
    if bad.any():
        *pair, row, column = np.argwhere(bad)[0]
        kind = "NaN" if np.isnan(values[*pair, row, column]) else "infinity"
        place = f"pair {pair[0]}, row {row}" if pair else f"row {row}"
        raise ValueError(Message(f"{name} has {kind} in column {columns[column]!r} (first at {place}). ", advice))
