"""Decide which of two columns of a file causes the other."""

import argparse
import dataclasses
import sys
from pathlib import Path

import pandas as pd

from c2st_jax.apps.causal.direction import GENERATORS, JUDGE_NAMES, cause_effect
from c2st_jax.cli.files import as_frame, read_table
from c2st_jax.cli.files.options import ReadOptions, add_reading_arguments, named_columns, used_columns
from c2st_jax.cli.flags import add_independent_argument, attributes
from c2st_jax.cli.output import make_folder, print_json, with_flags, write_png
from c2st_jax.core.notes import taking_notes

_VERDICT = ("direction", "cause", "score", "interval", "score_xy", "score_yx", "fits", "fit_pvalue_xy", "fit_pvalue_yx")
_SETTINGS = ("generator", "judge", "ensemble", "rows_used", "seed", "notes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="a table with one pair; give several for many pairs")
    columns_help = "the two columns, if there are more (0 is the first, if unnamed)"
    add("--columns", action="append", metavar="X,Y", help=columns_help)
    add("--generator", choices=GENERATORS, default=GENERATORS[0], help=f"(default: {GENERATORS[0]})")
    add("--judge", choices=JUDGE_NAMES, help="what compares it with the data (default: likelihood, or knn for cgan)")
    add("--ensemble", type=int, help="GANs to train in each direction, or draws to judge (default: 100)")
    add("--checkpoint", type=Path, metavar="FOLDER", help="keep the GANs' draws there, and resume from them")
    add("--nan-policy", choices=["raise", "omit"], default="raise", help="'omit' drops rows with missing values")
    add_independent_argument(parser)
    add("--out", type=Path, metavar="FOLDER", help="write a plot of each pair there")
    add_reading_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    xs, ys, of_files = zip(*(_read(path, arguments) for path in arguments.files), strict=True)
    are_several = len(arguments.files) > 1
    if arguments.out:
        make_folder(arguments.out)
    options = attributes(arguments, "generator", "checkpoint", "ensemble", "judge", "nan_policy", "independent")
    results = cause_effect(xs, ys, rng=arguments.seed, progress=are_several and sys.stderr.isatty(), **options)
    reports = []
    for index, (path, result) in enumerate(zip(arguments.files, results, strict=True)):
        result = with_flags(dataclasses.replace(result, notes=(*of_files[index], *result.notes)))
        names = {"file": path, "x": result.names[0], "y": result.names[1]}
        reports.append(names | attributes(result, *_VERDICT, *_SETTINGS))
        if not arguments.json:
            print(f"{path}: {result}" if are_several else result)
        if arguments.out:
            write_png(result.plot(), arguments.out / (f"{index}-{path.stem}.png" if are_several else "cause.png"))
    if arguments.json:
        print_json({"pairs": reports} if are_several else reports[0])
    return 1 if pd.isna(results.score).any() else 0


def _read(path: Path, arguments: argparse.Namespace) -> tuple[pd.Series, pd.Series, list[str]]:
    options = ReadOptions.among(vars(arguments))
    with taking_notes() as notes:
        frame = as_frame(read_table(path, options, used_columns(arguments.columns, None)), path)
    columns = named_columns([frame], arguments.columns) or list(frame.columns)
    if len(columns) != 2 or columns[0] == columns[1]:
        shown = ", ".join(map(str, frame.columns[:8]))
        raise ValueError(f"{path} needs two different columns. Choose them with --columns X,Y from: {shown}.")
    x, y = (frame[column].rename(f"column {column}" if str(column).isdigit() else column) for column in columns)
    return x, y, notes
