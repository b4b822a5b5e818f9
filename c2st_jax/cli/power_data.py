"""The problem of a study on data files."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from c2st_jax.cli.power_file import as_list
from c2st_jax.cli.reading import add_reading_arguments, as_frame, named_columns, used_columns
from c2st_jax.data.files import ReadOptions, read_pair, read_table
from c2st_jax.data.tables import select_columns
from c2st_jax.problems import Resample


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("your own data").add_argument
    add("--data", nargs="+", type=Path, metavar="FILE", help="draw x and y from two files, or both from one")
    add("--columns", action="append", metavar="NAMES", help="use only these columns, separated by commas")
    add("--exclude", action="append", metavar="NAMES", help="leave out these columns")
    add_reading_arguments(parser)


def resample_files(keys: dict[str, Any]) -> Resample:
    files = keys["data"]
    if len(files) not in (1, 2):
        raise ValueError(f"The data must be two files, for x and y, or one to draw both from; got {len(files)}.")
    given = {field.name: keys[field.name] for field in dataclasses.fields(ReadOptions) if field.name in keys}
    given |= {name: tuple(as_list(given[name])) for name in ("text_columns", "na_values") if name in given}
    options = ReadOptions(**given)
    texts = [list(map(str, as_list(keys[option]))) if option in keys else None for option in ("columns", "exclude")]
    used = used_columns(texts[0], texts[1])
    x, y = read_pair(files[0], files[1], options, used) if files[1:] else (read_table(files[0], options, used),) * 2
    if keys.keys() & {"columns", "exclude"}:
        frames = {"x": as_frame(x, files[0]), "y": as_frame(y, files[-1])}
        x, y = select_columns(frames, *(named_columns(list(frames.values()), names) for names in texts)).values()
    return Resample(x, y if files[1:] else None)
