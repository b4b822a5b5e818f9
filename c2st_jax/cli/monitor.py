"""Watch batches as they arrive, with a bounded chance of ever a false alarm. The state is kept in a file."""

import argparse
import dataclasses
from pathlib import Path

import pandas as pd

from c2st_jax.apps.monitor.monitor import Monitor, columns_of
from c2st_jax.cli import flags
from c2st_jax.cli.files import as_frame, read_table, respelled
from c2st_jax.cli.files.layout import NoRows
from c2st_jax.cli.files.options import ReadOptions, add_reading_arguments, matching_labels, position_names, used_columns
from c2st_jax.cli.output import in_flags, print_json
from c2st_jax.core.errors import naming
from c2st_jax.core.notes import note, note_parts, taking_notes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("state", type=Path, metavar="STATE", help="the file that keeps the monitor between runs, such as state.npz")
    add("batches", nargs="*", type=Path, metavar="BATCH", help="new files, oldest first; with none, show the status")
    add("--reference", type=Path, metavar="FILE", help="start a monitor on these rows, if STATE does not exist yet")
    flags.add_verdict_arguments(parser)
    parser.set_defaults(alpha=None)
    flags.add_column_arguments(parser)
    flags.add_independent_argument(parser)
    add_reading_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    state, options = arguments.state, ReadOptions.among(vars(arguments))
    version = _version(state)
    with taking_notes() as notes:
        monitor = _started(arguments, options) if version is None else _resumed(arguments)
        notes_of = {}
        for path in arguments.batches:
            with taking_notes(fresh=True):
                batch = _read_batch(path, monitor, options)
                with naming(f"{path}: "):
                    notes_of[str(path)] = monitor.update(batch).notes
        note_parts(notes_of.items(), "file", "files", 0)
    if arguments.batches or version is None:
        if _version(state) != version:
            raise ValueError(f"Another run has changed {state} meanwhile, so nothing was saved. Run this one again.")
        monitor.save(state)
    status = dataclasses.replace(monitor.status, notes=tuple(map(in_flags, notes)))
    if arguments.json:
        facts = flags.attributes(status, "alarm", "pvalue", "rows_seen", "alarm_row", "columns", "changes", "notes")
        print_json(facts | flags.attributes(monitor, "alpha", "seed"))
    else:
        print(status)
    return flags.DIFFERENCE_FOUND if arguments.fail_on_difference and status.alarm else 0


def _version(state: Path) -> tuple[int, int] | None:
    """Return what tells one saving of the file from another, or None if there is no file."""
    return (state.stat().st_ino, state.stat().st_mtime_ns) if state.exists() else None


def _started(arguments: argparse.Namespace, options: ReadOptions) -> Monitor:
    if (path := arguments.reference) is None:
        raise ValueError(
            f"There is no monitor at {arguments.state}. Check the path, or start one with --reference FILE."
        )
    reference = as_frame(read_table(path, options, used_columns(arguments.columns, arguments.exclude)), path)
    settings = flags.column_options([reference], arguments) | flags.attributes(arguments, "independent")
    settings |= {} if arguments.alpha is None else {"alpha": arguments.alpha}
    monitor = Monitor(reference, rng=arguments.seed, **settings)
    for line in monitor.notes:
        note(line)
    return monitor


def _resumed(arguments: argparse.Namespace) -> Monitor:
    """The flags that started the monitor may stay on the command line, so that one line serves every run."""
    monitor = Monitor.load(arguments.state)
    if arguments.alpha not in (None, monitor.alpha):
        raise ValueError(f"{arguments.state} has an alpha of {monitor.alpha:g}. For another, start a new state file.")
    if arguments.reference or arguments.columns or arguments.exclude or arguments.independent:
        note(f"{arguments.state} keeps the reference and the settings of its first run. For others, start a new file.")
    return monitor


def _read_batch(path: Path, monitor: Monitor, options: ReadOptions) -> pd.DataFrame:
    """Read a file as the reference was read: a batch alone may not show that it has a header, or that 007 is a code."""
    names, watched, of_text = columns_of(monitor)
    has_header = names != position_names(len(names))
    options = dataclasses.replace(options, header=has_header if options.header is None else options.header)
    try:
        table = read_table(
            path,
            options,
            lambda labels: {label for name in watched for label in matching_labels(labels, name)},
            of_text,
        )
    except NoRows:
        note(f"{path} has no rows.")
        return pd.DataFrame()
    frame = as_frame(table, path)
    given = list(frame.columns)
    by_position = len(given) == len(names) and (not has_header or given == position_names(len(given)))
    return frame.set_axis(names if by_position else respelled(given, like=names), axis=1)
