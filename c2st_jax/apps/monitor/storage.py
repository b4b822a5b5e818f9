"""Saves a monitor as one zip archive, and loads it. docs/formats.md describes the file."""

import zipfile
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from c2st_jax.apps.monitor.bets import Urns
from c2st_jax.apps.monitor.columns import ColumnCode
from c2st_jax.apps.monitor.history import History
from c2st_jax.apps.monitor.joint import Learner, RowBasis
from c2st_jax.apps.monitor.watch import Progress, Watch
from c2st_jax.core.archives import Archive, check_version, reading_archive, write_archive
from c2st_jax.data.cells import CellReader
from c2st_jax.data.texts import TextAxes, TextCode
from c2st_jax.studies.storage.encoding import Json, decode, encode

FORMAT_VERSION = 1
# These fields of a `Watch` are groups of arrays, and these others are single arrays.
_GROUPS: dict[str, type[RowBasis | Learner | Urns | History]] = {
    "basis": RowBasis,
    "learner": Learner,
    "urns": Urns,
    "history": History,
}
_ARRAYS = "shares", "ranked", "recent"
_TEXT_AXES = "of_words", "of_characters"


class Setup(NamedTuple):
    """The reference's column `names` as text, whether the user gave those, and what was asked for and noted."""

    names: tuple[str, ...]
    named: bool
    reference_rows: int
    independent: bool
    notes: tuple[str, ...]


def save_monitor(setup: Setup, watch: Watch, path: Path) -> None:
    arrays = {name: getattr(watch, name) for name in _ARRAYS}
    groups = {name: getattr(watch, name) for name in _GROUPS}
    columns = []
    for number, code in enumerate(watch.codes):
        reader = None if code.reader is None else code.reader._asdict()
        text = None if code.text is None else {"vocabulary": list(code.text.vocabulary), "stock": list(code.text.stock)}
        columns.append(code._asdict() | {"label": encode(code.label), "reader": reader, "text": text})
        groups |= {f"text/{number}/{name}": getattr(code.text, name) for name in _TEXT_AXES if code.text is not None}
    arrays |= {f"{name}/{field}": array for name, group in groups.items() for field, array in group._asdict().items()}
    header = {"version": FORMAT_VERSION, "alpha": watch.alpha, "seed": watch.seed, "columns": columns}
    header |= {"setup": setup._asdict(), "progress": watch.progress._asdict()}
    write_archive(path, "monitor", header, arrays, zipfile.ZIP_STORED)


def load_monitor(path: Path) -> tuple[Setup, Watch]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no saved monitor at {path}. Check the path.")
    advice = "Give a file written by Monitor.save, or start a new monitor from the reference."
    with reading_archive(path, "monitor", advice) as archive:
        header = archive.header
        check_version(header["version"], FORMAT_VERSION, path)
        setup, progress = Setup(**_with_tuples(header["setup"])), Progress(**_with_tuples(header["progress"]))
        codes = tuple(_code(column, number, archive) for number, column in enumerate(header["columns"]))
        fields: dict[str, Json] = {name: archive.array(name) for name in _ARRAYS}
        for name, kind in _GROUPS.items():
            fields[name] = kind(*(archive.array(f"{name}/{field}") for field in kind._fields))
        return setup, Watch(header["alpha"], header["seed"], codes, progress, **fields)


def _code(stored: Json, number: int, archive: Archive) -> ColumnCode:
    text = None
    if stored["text"] is not None:
        vocabulary, stock = (pd.Index(stored["text"][name], dtype=object) for name in ("vocabulary", "stock"))
        of_words, of_characters = (
            TextAxes(*(archive.array(f"text/{number}/{name}/{field}") for field in TextAxes._fields))
            for name in _TEXT_AXES
        )
        text = TextCode(vocabulary, of_words, of_characters, stock)
    reader = None if stored["reader"] is None else CellReader(**stored["reader"])
    return ColumnCode(**_with_tuples(stored) | {"label": decode(stored["label"]), "reader": reader, "text": text})


def _with_tuples(stored: Json) -> Json:
    """JSON has made every tuple a list."""
    if isinstance(stored, dict):
        return {name: _with_tuples(value) for name, value in stored.items()}
    return tuple(map(_with_tuples, stored)) if isinstance(stored, list) else stored
