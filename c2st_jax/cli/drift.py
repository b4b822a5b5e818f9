"""Check batches against a reference: which drifted, how far, and in which columns."""

import argparse
import sys
from pathlib import Path

import pandas as pd

from c2st_jax.apps.drift.checking import FEWEST_TESTED, drift_report
from c2st_jax.apps.drift.report import DriftReport
from c2st_jax.cli import flags
from c2st_jax.cli.files import as_frame, read_pair, read_table
from c2st_jax.cli.files.layout import NoRows
from c2st_jax.cli.files.options import ReadOptions, add_reading_arguments, find_column, used_columns
from c2st_jax.cli.output import check_writable, joined, print_json, with_flags, write_csv, write_png
from c2st_jax.core.notes import taking_notes
from c2st_jax.data.cells import DATE, YEAR_LAST_DATE, ZONED_TIME, matching, parse_dates, proven_dayfirst
from c2st_jax.data.ordering import in_order
from c2st_jax.data.tables import listing

_PERIODS = {"hour": "h", "day": "D", "week": "W", "month": "M", "quarter": "Q", "year": "Y"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("first", type=Path, metavar="REFERENCE", help="CSV, TSV, Parquet, xlsx, .npy or .npz")
    add("batches", nargs="*", type=Path, metavar="BATCH", help="files to check against it")
    add("--by", metavar="COLUMN", help="split the last file into batches by this column")
    add("--every", choices=_PERIODS, help="with --by and a column of dates, make a batch of each such period")
    add("--reference", metavar="VALUE", help="with one file, the value of --by to check against (default: the first)")
    add("--tolerance", type=float, default=0.0, help="the share of rows that may change, such as 0.05 (default: 0)")
    flags.add_verdict_arguments(parser)
    flags.add_column_arguments(parser)
    add("--groups", metavar="COLUMN", help="a column that labels dependent rows")
    flags.add_independent_argument(parser)
    add("--out", type=Path, metavar="PATH", help="a page ending in .html, or a folder for it, the tables and the plot")
    add_reading_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.out:
        check_writable(arguments.out.parent if _is_page(arguments.out) else arguments.out)
    with taking_notes():
        name, reference, batches = _read(arguments)
        options = flags.attributes(arguments, "alpha", "tolerance", "independent")
        options |= flags.column_options([reference, *batches.values()], arguments)
        options["groups"] = flags.label_columns([reference], arguments.groups)
        report = with_flags(
            drift_report(reference, batches, rng=arguments.seed, progress=sys.stderr.isatty(), **options)
        )
    if arguments.json:
        facts = flags.attributes(report, "drifted", "alpha", "tolerance", "n", "seed", "notes")
        tables = {"table": report.table, "changes": report.changes, "columns": report.columns.to_dict("index")}
        print_json(facts | {"reference": name} | tables)
    else:
        print(f"The reference is {name}.\n{report}")
    if arguments.out:
        _save(report, arguments.out)
    if arguments.fail_on_difference and report.drifted:
        return flags.DIFFERENCE_FOUND
    return 1 if report.table.pvalue.isna().any() else 0


def _read(arguments: argparse.Namespace) -> tuple[str, pd.DataFrame, dict[str, pd.DataFrame]]:
    """Return the reference's name, the reference, and the batches by their names."""
    first, *paths = flags.expanded([arguments.first, *arguments.batches])
    by = arguments.by
    if (by is None and not paths) or (by is not None and len(paths) > 1):
        raise ValueError("Give a reference and its batches, or one file and --by COLUMN, or two files and --by COLUMN.")
    if arguments.reference is not None and paths:
        raise ValueError(f"--reference names a part of one file, and here the reference is {first}. Leave it out.")
    if arguments.every and by is None:
        raise ValueError("--every needs --by, with the column of dates to cut.")
    options = ReadOptions.among(vars(arguments))
    used = used_columns(arguments.columns, arguments.exclude)
    labels = list(filter(None, [arguments.groups, by]))
    if not paths:
        parts = _split(as_frame(read_table(first, options, used, labels), first), by, arguments)
        chosen = next(iter(parts)) if arguments.reference is None else arguments.reference
        if chosen not in parts or len(parts) < 2:
            need = "two values or more" if len(parts) < 2 else f"the value {chosen!r}"
            raise ValueError(f"Column {by!r} must have {need}, and has {listing(parts)}.")
        return f"{by} = {chosen}", parts.pop(chosen), parts
    # Each file is read beside the reference, so that a doubtful cell means the same in both.
    reference = None
    batches = {}
    for name, path in zip(flags.file_names(paths), paths, strict=True):
        try:
            reading, batch = read_pair(first, path, options, used, labels)
        except NoRows:  # An empty batch is reported with the rest. An empty reference raises again.
            batches[name] = as_frame(read_table(first, options, used, labels), first).iloc[:0]
            continue
        batches[name] = as_frame(batch, path)
        reading = as_frame(reading, first)
        if reference is not None and not reference.equals(reading):
            differing = [label for label in reference if not reference[label].equals(reading.get(label))]
            raise ValueError(
                f"{first} reads one way beside {paths[0]} and another beside {path}, in {listing(differing)}; save the "
                "files alike, or settle it with --header, --decimal, --day-first, --month-first or --text"
            )
        reference = reading
    if reference is None:
        raise ValueError(f"No batch has any rows: {listing(batches)}. Check the export.")
    if by is None:
        return str(first), reference, batches
    (whole,) = batches.values()
    return (
        str(first),
        reference.drop(columns=find_column(whole, by), errors="ignore"),
        _split(whole, by, arguments),
    )


def _split(frame: pd.DataFrame, by: str, arguments: argparse.Namespace) -> dict[str, pd.DataFrame]:
    """Return the batches in order, under their values as typed, or under the names of their periods."""
    labels = frame.pop(find_column(frame, by))
    if labels.isna().any():
        raise ValueError(f"Column {by!r} is empty in {labels.isna().sum()} rows. Fill them in, or delete them.")
    if (every := arguments.every) is not None:
        labels = _local_times(labels, by, arguments.dayfirst).dt.to_period(_PERIODS[every])
    codes, values = in_order(labels)
    if len(values) > max(len(labels) / FEWEST_TESTED, 2):
        fix = "Use a longer period." if every else "If they are times, add --every, as in --every month."
        raise ValueError(
            f"Column {by!r} gives {len(values):,} batches for {len(labels):,} rows, too small to test. {fix}"
        )
    if isinstance(values, pd.DatetimeIndex):
        values = values.astype(str)
    names = [str(value).removesuffix(".0") if isinstance(value, float) else str(value) for value in values]
    return dict(zip(names, (part for _, part in frame.groupby(codes)), strict=True))


def _local_times(labels: pd.Series, by: str, dayfirst: bool | None) -> pd.Series:
    """Return the times as their own clocks show them, since a month starts at local midnight."""
    if labels.dtype.kind == "M":
        return labels.dt.tz_localize(None)
    cells = labels.astype("string").reset_index(drop=True)
    if not (is_date := matching(cells, DATE)).all():
        raise ValueError(f"--every needs dates, and column {by!r} has {cells[~is_date].iloc[0][:40]!r}.")
    dayfirst = proven_dayfirst(cells) if dayfirst is None else dayfirst
    if dayfirst is None and matching(cells, YEAR_LAST_DATE).any():
        raise ValueError(
            f"The dates of column {by!r} may start with the day or the month. Pass --day-first or --month-first."
        )
    local = cells.mask(matching(cells, ZONED_TIME), cells.str.replace(r" ?(Z|UTC|GMT|[+-][0-9:]+)$", "", regex=True))
    times = parse_dates(local, bool(dayfirst)).dt.tz_localize(None)
    if times.hasnans:
        raise ValueError(f"Column {by!r} has {cells[times.isna()].iloc[0][:40]!r}, which is no valid date. Correct it.")
    return times


def _is_page(out: Path) -> bool:
    return out.suffix.lower() in (".html", ".htm")


def _save(report: DriftReport, out: Path) -> None:
    page = out if _is_page(out) else out / "drift.html"
    page.parent.mkdir(parents=True, exist_ok=True)
    report.to_html(page)
    if not _is_page(out):
        write_csv(report.table.assign(changed=joined(report.table.changed)), out / "batches.csv")
        write_csv(report.columns.reset_index(allow_duplicates=True), out / "columns.csv")
        write_csv(report.changes, out / "changes.csv")
        write_png(report.plot(), out / "drift.png")
