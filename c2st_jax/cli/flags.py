"""The flags that several commands share, and the reading of their values: paths, lists of names, and fields."""

import argparse
import ast
import contextlib
import glob
import logging
import os
import sys
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

from c2st_jax.cli.files.options import named_columns, quoted
from c2st_jax.engine.dask import import_distributed

DIFFERENCE_FOUND = 3
_CONNECT_SECONDS = 10
_CONSTANTS = {"true": True, "false": False, "none": None}


def add_verdict_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--alpha", type=float, default=0.05, help="the chance of a false alarm (default: 0.05)")
    add("--fail-on-difference", action="store_true", help=f"exit with status {DIFFERENCE_FOUND} if one is found")


def add_independent_argument(parser: argparse.ArgumentParser) -> None:
    help_text = "the rows are independent: thin none of them, and keep any copies"
    parser.add_argument("--independent", action="store_true", help=help_text)


def add_column_arguments(parser: argparse.ArgumentParser | argparse._ArgumentGroup) -> None:
    add = parser.add_argument
    add("--columns", action="append", metavar="NAMES", help="use only these columns, separated by commas")
    add("--exclude", action="append", metavar="NAMES", help="leave out these columns")


def column_options(tables: Sequence[object], arguments: argparse.Namespace) -> dict[str, Any]:
    return {flag: named_columns(tables, getattr(arguments, flag)) for flag in ("columns", "exclude")}


def label_columns(tables: Sequence[object], text: str | None) -> Hashable | list[Hashable]:
    """Return the column that a flag names, or a list if it names several."""
    names = named_columns(tables, None if text is None else [text])
    return names[0] if names and len(names) == 1 else names


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--checkpoint", type=Path, metavar="FOLDER", help="save finished trials there, and resume from them")
    add("--scheduler", metavar="ADDRESS", help="run on the Dask cluster with this scheduler")
    add("--workers", type=int, help="chunks to run at once on this machine (default: one a core or device)")
    add("--progress", action=argparse.BooleanOptionalAction, help="show a progress bar (default: in a terminal)")


@contextlib.contextmanager
def run_options(arguments: argparse.Namespace, *, resumable: bool) -> Iterator[dict[str, Any]]:
    """Yield a study's `executor` and `progress`, and say how to go on if it is interrupted."""
    progress = sys.stderr.isatty() if arguments.progress is None else arguments.progress
    try:
        with _dask_client(arguments.scheduler) as client:
            yield {"executor": client, "progress": progress}
    except KeyboardInterrupt:
        advice = "Run the same command to go on." if resumable else "--checkpoint would let it resume."
        print(f"c2st: interrupted. {advice}", file=sys.stderr)
        raise


def _dask_client(address: str | None) -> contextlib.AbstractContextManager[object]:
    if address is None:
        return contextlib.nullcontext()
    distributed = import_distributed()
    logging.getLogger("distributed").setLevel(logging.CRITICAL)  # Our own message takes the place of its tracebacks.
    try:
        return distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"Cannot reach a Dask scheduler at {address!r} ({error}). Give the address that `dask scheduler` prints, "
            "such as tcp://HOST:8786."
        ) from None


def check_seed(seed: int | None) -> None:
    if seed is not None and seed < 0:
        raise ValueError(f"--seed must be >= 0; got {seed}.")


def expand_paths(arguments: argparse.Namespace) -> None:
    """Expand ~ in every path, and wildcards where several may be given, since the shells of Windows do not."""
    for name, value in vars(arguments).items():
        if isinstance(value, Path):
            setattr(arguments, name, _expand_home(value))
        elif isinstance(value, list) and all(isinstance(item, Path) for item in value):
            setattr(arguments, name, expanded([_expand_home(path) for path in value]))


def _expand_home(path: Path) -> Path:
    """Only a bare ~ is the home folder, since a file's name may start with one."""
    return Path(os.path.expanduser(path)) if path.parts[:1] == ("~",) else path


def expanded(patterns: list[Path]) -> list[Path]:
    """Return each pattern's matches in the order of their names. One that has none stays, to be reported later."""
    paths = []
    for pattern in patterns:
        matches = []
        if not os.path.lexists(pattern):
            # Brackets are first taken as part of a name, as in "run [2]/*.csv", and only then as a set of characters.
            matches = glob.glob(str(pattern).replace("[", "[[]")) or glob.glob(str(pattern))
        paths += [Path(match) for match in sorted(matches)] or [pattern]
    return paths


def file_names(paths: list[Path]) -> list[str]:
    """Return the files' bare names if those tell them apart, and otherwise their paths."""
    bare_names = [path.name if path.is_dir() else path.stem for path in paths]
    for names in (bare_names, [str(path) for path in paths]):
        if all(names) and len(set(names)) == len(paths):
            return names
    raise ValueError(f"{max(paths, key=paths.count)} is given twice. Name each once.")


def attributes(owner: object, *names: str) -> dict[str, Any]:
    return {name: getattr(owner, name) for name in names}


def names_in(texts: list[str]) -> list[str]:
    return [name.strip() for text in texts for name in text.split(",") if name.strip()]


def set_fields(texts: list[str]) -> dict[str, object]:
    """Return the value that --set gives to each field. A bare 1,2 is refused: it could mean a tuple or a sweep."""
    fields = {}
    for key, values in assignments("--set", texts).items():
        if len(values) != 1:
            as_tuple = quoted(f"{key}=({','.join(map(repr, values))})")
            raise ValueError(
                f"--set takes one value for {key}. For a tuple, write --set {as_tuple}. To try several values, use "
                "--sweep in c2st power."
            )
        fields[key] = values[0]
    return fields


def assignments(flag: str, texts: list[str]) -> dict[str, list[object]]:
    """Return the values of each field, from texts such as shift=0,0.5,1."""
    values_of = {}
    for text in texts:
        key, _, values = text.partition("=")
        if not values.strip():
            example = "permutations=9999" if flag == "--set" else "shift=0,0.5,1"
            raise ValueError(f"{flag} takes a field, = and a value, such as {example}; got {text!r}.")
        values_of[key.strip()] = [_literal(value) for value in _split_outside_brackets(values)]
    return values_of


def _split_outside_brackets(text: str) -> list[str]:
    parts = [""]
    depth = 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts if part.strip()]


def _literal(text: str) -> object:
    """A value in brackets is a tuple, and a bare word is text."""
    try:
        return as_field_value(ast.literal_eval(text))
    except (ValueError, SyntaxError):
        return _CONSTANTS.get(text.lower(), text)


def as_field_value(value: object) -> object:
    """Turn lists into tuples and "none" into None, because TOML has neither."""
    if isinstance(value, list):
        return tuple(map(as_field_value, value))
    return None if isinstance(value, str) and value.lower() == "none" else value
