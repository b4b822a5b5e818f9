"""Test whether two files, or the parts of one, come from the same distribution."""

import argparse
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from c2st_jax.cli import flags
from c2st_jax.cli.files import Table, as_frame, read_pair, read_table
from c2st_jax.cli.files.options import ReadOptions, add_reading_arguments, find_column, named_columns, used_columns
from c2st_jax.cli.output import check_writable, print_json, with_flags, write_csv, write_png
from c2st_jax.core.errors import warn
from c2st_jax.core.fields import LEVEL, field_values
from c2st_jax.core.limits import MOST_SAMPLES
from c2st_jax.core.method import Method
from c2st_jax.core.notes import note, taking_notes, with_notes
from c2st_jax.data.ordering import in_order
from c2st_jax.data.tables import listing
from c2st_jax.data.weights import WEIGHT_TYPES
from c2st_jax.explain.explanation import Explanation
from c2st_jax.inference.choice import DEFAULT_METHOD, as_method
from c2st_jax.inference.k_sample import KSampleResult, k_sample_test
from c2st_jax.inference.results import C2STResult, Result
from c2st_jax.inference.run import permutations_for, too_few_permutations
from c2st_jax.inference.two_sample import two_sample_test
from c2st_jax.methods import NAMES

_AnyResult = Result | KSampleResult
_MOST_PAIRS_SHOWN = 20
_REPORTED = ("method", "statistic", "pvalue", "log_pvalue", "permutations", "n", "seed", "details", "notes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="CSV, TSV, Parquet, xlsx, .npy or .npz")
    by_help = "split one file by a column with two or more values (0 is the first, if unnamed)"
    add("--by", metavar="COLUMN", help=by_help)
    add("--method", default=DEFAULT_METHOD, help=f"{', '.join(NAMES)} (default: {DEFAULT_METHOD})")
    add("--set", action="append", default=[], metavar="FIELD=VALUE", help="set a field of the method")
    flags.add_column_arguments(parser)
    add("--groups", metavar="COLUMN", help="a column that labels dependent rows")
    add("--weights", metavar="COLUMN", help="a column of weights, in one file or in both")
    add("--weight-type", choices=WEIGHT_TYPES, default="sampling", help="'counts' if they say how often a row was seen")
    flags.add_independent_argument(parser)
    add("--paired", action="store_true", help="row i of one sample goes with row i of the other")
    add("--pair-by", metavar="NAMES", help="pair the rows that have the same ids in these columns")
    add("--strata", action="append", metavar="NAMES", help="compare only within the levels of these columns")
    add("--nan-policy", choices=["raise", "omit"], default="raise", help="'omit' drops rows with missing values")
    add("--explain", action="store_true", help="also show the features and rows that differ most")
    add("--out", type=Path, metavar="FOLDER", help="write the explanation there: features.csv, rows.csv and a plot")
    flags.add_verdict_arguments(parser)
    add_reading_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    alpha = arguments.alpha
    fields = flags.set_fields(arguments.set)
    LEVEL.check("--alpha", alpha)
    if arguments.out:
        check_writable(arguments.out)
    method = as_method(arguments.method, fields)
    # Too few permutations could never reach a small alpha, and a pipeline would always pass.
    if "permutations" not in fields and (usual := field_values(method).get("permutations")):
        method = as_method(method, {"permutations": permutations_for(alpha, usual)})
    with taking_notes():
        names, tables = _read(arguments)
        result = with_flags(_test(names, tables, method, arguments))
    # The test itself warns if it cannot reach the usual level.
    if result.permutations >= 19 and (message := too_few_permutations(result.method, result.permutations, alpha)):
        warn(message)
    explanation = None
    if result.ok and (arguments.explain or arguments.out):
        explanation = result.explain(progress=sys.stderr.isatty())

    reject = result.pvalue <= alpha
    if arguments.json:
        print_json(_as_json(result, names, explanation) | {"alpha": alpha, "reject": reject if result.ok else None})
    else:
        print(_as_text(result, names, alpha))
        if explanation is not None:
            print(f"\n{explanation}")
    if explanation is not None and arguments.out:
        _save(explanation, arguments.out)

    cannot_reject = result.permutations > 0 and 1 / (result.permutations + 1) > alpha
    if arguments.fail_on_difference and (reject or cannot_reject):
        return flags.DIFFERENCE_FOUND if reject else 1
    return 0 if result.ok else 1


def _read(arguments: argparse.Namespace) -> tuple[list[str], list[Table]]:
    """Return the samples' names, and the samples."""
    files = arguments.files
    options = ReadOptions.among(vars(arguments))
    if len(files) != (2 if arguments.by is None else 1):
        raise ValueError("Give two files, or one file and --by COLUMN.")
    labelling = [*filter(None, [arguments.by, arguments.groups, arguments.pair_by]), *(arguments.strata or [])]
    used = used_columns(arguments.columns, arguments.exclude, arguments.weights)
    if arguments.by is not None:
        return _split(as_frame(read_table(files[0], options, used, labelling), files[0]), arguments)
    tables = read_pair(files[0], files[1], options, used, labelling)
    if arguments.columns or arguments.exclude or labelling or arguments.weights:
        tables = [as_frame(table, path) for table, path in zip(tables, files, strict=True)]
    return [str(path) for path in files], tables


def _split(frame: pd.DataFrame, arguments: argparse.Namespace) -> tuple[list[str], list[Table]]:
    """Return a name and a sample for each value of --by, in the order of the values."""
    column = find_column(frame, arguments.by)
    labels = frame.pop(column)
    if labels.isna().any():
        cause = f"Column {column!r} is empty in {labels.isna().sum()} rows."
        if arguments.paired and arguments.pair_by is None:
            raise ValueError(f"{cause} Dropping them would shift the pairs, so fill them in, or use --pair-by.")
        if arguments.nan_policy != "omit":
            raise ValueError(f"{cause} Use --nan-policy omit to drop them.")
        note(f"{cause} They are in no sample, and were left out.")
    codes, levels = in_order(labels)
    if not 2 <= len(levels) <= MOST_SAMPLES:
        shown = ", ".join(map(str, levels[:5])) + (", ..." if len(levels) > 5 else "")
        raise ValueError(
            f"--by needs a column with 2 to {MOST_SAMPLES} values, and {column!r} has {len(levels)}: {shown}."
        )
    texts = [f"{level:g}" if isinstance(level, float | np.floating) else f"{level}" for level in levels]
    if len(set(texts)) < len(texts):  # They differ only in later digits, or in type.
        texts = [repr(level) for level in levels.tolist()]
    return [f"{column} = {text}" for text in texts], [frame[codes == code] for code in range(len(levels))]


def _test(names: list[str], tables: list[Table], method: Method, arguments: argparse.Namespace) -> _AnyResult:
    groups, ids = (flags.label_columns(tables, text) for text in (arguments.groups, arguments.pair_by))
    options = {"rng": arguments.seed, "groups": groups, "paired": arguments.paired if ids is None else ids}
    options |= flags.attributes(arguments, "nan_policy", "independent", "weight_type")
    options["weights"] = flags.label_columns(tables, arguments.weights)
    options |= flags.column_options(tables, arguments)
    strata = named_columns(tables, arguments.strata)
    if len(tables) == 2:
        return two_sample_test(tables[0], tables[1], method, strata=strata, **options)
    if strata:
        raise ValueError(f"Strata are for two samples, and --by {arguments.by} gives {listing(names, 5)}.")
    return k_sample_test(dict(zip(names, tables, strict=True)), method, **options)


def _as_text(result: _AnyResult, names: list[str], alpha: float) -> str:
    verdict = with_notes(result._describe(alpha), result.notes)
    if isinstance(result, Result):
        return f"x is {names[0]}; y is {names[1]}.\n{verdict}"
    text = f"The samples are {listing(names)}.\n{verdict}"
    if result.pvalue <= alpha:
        table = result.pairwise.to_string(index=False, max_rows=_MOST_PAIRS_SHOWN, float_format="{:.3g}".format)
        text += f"\n\nEach two, with Holm's adjustment:\n{table}"
    return text


def _as_json(result: _AnyResult, names: list[str], explanation: Explanation | None) -> dict[str, object]:
    report = flags.attributes(result, *_REPORTED)
    if isinstance(result, C2STResult):
        report |= {"accuracy": result.accuracy, "accuracy_interval": result.accuracy_interval}
    if isinstance(result, Result):
        report |= {"m": result.m, "x": names[0], "y": names[1]}
        if result.effect_size is not None:
            report["effect_size"] = result.effect_size
    else:
        report |= {"sizes": result.sizes, "pairwise": result.pairwise if result.ok else None}
    if explanation is not None:
        report["features"] = explanation.features
        if explanation.differences is not None:
            report["differences"] = explanation.differences
    return report


def _save(explanation: Explanation, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_csv(explanation.features, folder / "features.csv")
    rows = explanation.rows.set_axis(explanation.rows.index.to_flat_index())
    write_csv(rows.reset_index(names="row"), folder / "rows.csv")
    write_png(explanation.plot(), folder / "explanation.png")
