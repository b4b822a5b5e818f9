"""Saves a study as one zip archive, and reads the fields of a `Study` from such a file or from a checkpoint."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from c2st_jax.core.archives import Archive, reading_archive, write_archive
from c2st_jax.core.errors import warn
from c2st_jax.studies.stopping import Stopping
from c2st_jax.studies.storage import migrate
from c2st_jax.studies.storage.checkpoint import Trials, restore
from c2st_jax.studies.storage.encoding import Json, decode, encode
from c2st_jax.studies.storage.journal import Journal

# These fields of a `Study` are arrays with a line for each row. An archive and `Trials` drop their underscores.
ARRAY_FIELDS = ("pvalues", "statistics", "finished", "_resamples", "_seconds_per_trial", "_compile_seconds")
_FIELD_OF_ARRAY = {field.removeprefix("_"): field for field in ARRAY_FIELDS}


def save_study(fields: Mapping[str, Any], path: Path) -> None:
    arrays = {name: fields[field] for name, field in _FIELD_OF_ARRAY.items()}
    details = []
    for row, kept in enumerate(fields["details"]):
        details.append([{"name": name, "dtype": array.dtype.name} for name, array in kept.items()])
        for number, array in enumerate(kept.values()):
            is_foreign = array.dtype.isbuiltin == 2  # .npy has no name for bfloat16 and its kin
            arrays[f"details/{row}/{number}"] = array.view(f"u{array.itemsize}") if is_foreign else array
    header = {"version": migrate.FORMAT_VERSION, "seed": fields["seed"], "details": details}
    header |= describe_study(*(fields[name] for name in ("settings", "_problem_keys", "alpha", "_nulls", "precision")))
    write_archive(path, "study", header, arrays, zipfile.ZIP_DEFLATED)


def load_study(path: Path) -> dict[str, Any]:
    """Return the fields of the `Study` in a file, or of the latest one in a checkpoint."""
    if path.is_dir():
        return _from_checkpoint(path)
    if not path.exists():
        raise FileNotFoundError(f"There is no study or checkpoint at {path}. Check the path.")
    advice = "Give a file written by Study.save, or the folder of a checkpoint."
    with reading_archive(path, "study", advice) as archive:
        return _from_archive(archive, path)


def fields_of_trials(results: Trials) -> dict[str, Any]:
    return {field: getattr(results, name) for name, field in _FIELD_OF_ARRAY.items()} | {"details": results.details}


def describe_study(
    settings: pd.DataFrame, problem_keys: Sequence[str], alpha: float, nulls: np.ndarray, precision: float | None
) -> Json:
    """Encode what a saved study and a checkpoint both hold besides their trials."""
    columns = [
        {"name": name, "dtype": _dtype_name(column), "values": [encode(value) for value in column]}
        for name, column in settings.items()
    ]
    described = {"alpha": alpha, "settings": columns, "problem_keys": list(problem_keys), "nulls": nulls.tolist()}
    return described if precision is None else described | {"precision": precision}


def _dtype_name(column: pd.Series) -> str:
    """Text has a name of its own, because its dtype depends on the version of pandas."""
    if column.dtype == "Int64" or (isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf"):
        return column.dtype.name
    return "text" if column.dtype == pd.Series(["text"]).dtype and column.dtype != object else "object"


def _fields_of_description(described: Json) -> dict[str, Any]:
    columns = {}
    for column in described["settings"]:
        values = np.fromiter(map(decode, column["values"]), object)  # this keeps tuples and arrays as cells
        dtype = column["dtype"]
        columns[column["name"]] = pd.Series(list(values)) if dtype == "text" else pd.Series(values, dtype=dtype)
    return {
        "settings": pd.DataFrame(columns),
        "alpha": described["alpha"],
        "precision": described.get("precision"),
        "_problem_keys": tuple(described["problem_keys"]),
        "_nulls": np.array(described["nulls"], bool),
    }


def _from_archive(archive: Archive, path: Path) -> dict[str, Any]:
    header, read = migrate.upgraded_header(archive.header, path), archive.array
    details = [
        {kept["name"]: read(f"details/{row}/{number}").view(kept["dtype"]) for number, kept in enumerate(names)}
        for row, names in enumerate(header["details"])
    ]
    absent = migrate.absent_arrays(archive.file.namelist(), len(details))
    arrays = {field: absent[name] if name in absent else read(name) for name, field in _FIELD_OF_ARRAY.items()}
    return _fields_of_description(header) | arrays | {"details": details, "seed": header["seed"]}


def _from_checkpoint(folder: Path) -> dict[str, Any]:
    journal = Journal(folder)
    if not journal.runs:
        raise ValueError(
            f"{folder} holds no checkpoint that can be read. Give the folder that was passed as checkpoint, or a "
            "file written by Study.save."
        )
    plan = journal.runs[-1].plan
    described = _fields_of_description(plan["study"])
    stopping = described["precision"] and Stopping(described["precision"], described["alpha"])
    results = Trials(len(plan["rows"]), plan["trials"], stopping)
    restore(journal, plan["rows"], results)
    # A p-value below the floor of its permutations shows that the test works out its own far tail.
    has_no_floor = (results.pvalues * (results.resamples[:, None] + 1) < 0.5).any(1)
    results.resamples[has_no_floor] = 0
    if journal.damaged and results.lacking().any():
        names = ", ".join(sorted(journal.damaged))
        warn(f"The checkpoint {folder} has damaged files ({names}). Any trials lost with them count as unfinished.")
    results.drop_unwanted()
    return described | fields_of_trials(results) | {"seed": plan["seed"]}
