"""Test whether two files, or the two parts of one, come from the same distribution."""

import argparse
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from c2st_jax.api.choice import DEFAULT_METHOD, as_method
from c2st_jax.api.corrections import MOST_ADDED_PERMUTATIONS, permutations_for
from c2st_jax.api.explanation import Explanation
from c2st_jax.api.notices import warn_of_few_permutations
from c2st_jax.api.results import C2STResult
from c2st_jax.api.single import two_sample_test
from c2st_jax.cli.common import DIFFERENCE_FOUND, add_verdict_arguments, print_json
from c2st_jax.cli.export import spreadsheet_safe
from c2st_jax.cli.fields import set_fields
from c2st_jax.cli.reading import add_reading_arguments, as_frame, named_columns, read_options, used_columns
from c2st_jax.core import field_values
from c2st_jax.core.rules import FRACTION
from c2st_jax.data.files import find_column, read_pair, read_table
from c2st_jax.methods import NAMES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="CSV, TSV, Parquet, xlsx, .npy or .npz")
    add(
        "--by",
        metavar="COLUMN",
        help="split one file by a column with two values (0 is the first, if unnamed)",
    )
    add("--method", default=DEFAULT_METHOD, help=f"{', '.join(NAMES)} (default: {DEFAULT_METHOD})")
    add("--set", action="append", default=[], metavar="FIELD=VALUE", help="set a field of the method")
    add("--columns", action="append", metavar="NAMES", help="use only these columns, separated by commas")
    add("--exclude", action="append", metavar="NAMES", help="leave out these columns")
    add("--groups", metavar="COLUMN", help="a column that labels dependent rows")
    add(
        "--nan-policy",
        choices=["raise", "omit"],
        default="raise",
        help="'omit' drops rows with missing values",
    )
    add("--explain", action="store_true", help="also show the features and rows that differ most")
    add(
        "--out",
        type=Path,
        metavar="FOLDER",
        help="write the explanation there: features.csv, rows.csv and a plot",
    )
    add_verdict_arguments(parser)
    add_reading_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    alpha, fields = arguments.alpha, set_fields(arguments.set, bare_tuples=True)
    FRACTION.check("--alpha", alpha)
    method = as_method(arguments.method, fields)
    # Too few permutations could never reach a small alpha, and a pipeline would always pass.
    if "permutations" not in fields and permutations_for(alpha) > 999 and "permutations" in field_values(method):
        method = as_method(method, {"permutations": min(permutations_for(alpha), MOST_ADDED_PERMUTATIONS)})
    x, y, names = _read(arguments)
    columns, exclude = named_columns([x, y], arguments.columns), named_columns([x, y], arguments.exclude)
    groups = None if arguments.groups is None else find_column(x, arguments.groups)
    result = two_sample_test(
        x,
        y,
        method,
        rng=arguments.seed,
        nan_policy=arguments.nan_policy,
        columns=columns,
        exclude=exclude,
        groups=groups,
    )
    reject, is_blind = result.pvalue <= alpha, result.permutations > 0 and 1 / (result.permutations + 1) > alpha
    if alpha < 0.05 and result.permutations >= 19:  # the test itself warns of fewer
        warn_of_few_permutations(result.method, result.permutations, alpha)
    explains = result.ok and (arguments.explain or arguments.out)
    explanation = result.explain(progress=sys.stderr.isatty()) if explains else None
    if arguments.json:
        public = ["method", "statistic", "pvalue", "log_pvalue", "permutations", "n", "m", "seed", "details"]
        public += ["accuracy", "accuracy_interval"] if isinstance(result, C2STResult) else []
        found = {} if explanation is None else {"features": explanation.features.to_dict("records")}
        public += [] if result.effect_size is None else ["effect_size"]
        if explanation is not None and explanation.differences is not None:
            found["differences"] = explanation.differences.to_dict("records")
        found |= {"alpha": alpha, "reject": reject if result.ok else None}
        print_json({name: getattr(result, name) for name in public} | {"x": names[0], "y": names[1]} | found)
    else:
        print(f"x is {names[0]}; y is {names[1]}.\n{result._describe(alpha)}")
        if explanation is not None:
            print(f"\n{explanation}")
    if explanation is not None and arguments.out:
        _save(explanation, arguments.out)
    if arguments.fail_on_difference and (reject or is_blind):
        return DIFFERENCE_FOUND if reject else 1
    return 0 if result.ok else 1


def _read(arguments: argparse.Namespace) -> tuple[pd.DataFrame | np.ndarray, pd.DataFrame | np.ndarray, list[str]]:
    options = read_options(arguments)
    files, used = arguments.files, used_columns(arguments.columns, arguments.exclude, arguments.by, arguments.groups)
    if len(files) != (2 if arguments.by is None else 1):
        raise ValueError("Give two files, or one file and --by COLUMN.")
    if arguments.by is None:
        x, y = read_pair(files[0], files[1], options, used)
        if arguments.columns or arguments.exclude or arguments.groups:
            x, y = as_frame(x, files[0]), as_frame(y, files[1])
        return x, y, list(map(str, files))
    frame = as_frame(read_table(files[0], options, used), files[0])
    column = find_column(frame, arguments.by)
    labels = frame.pop(column)
    if labels.isna().any() and arguments.nan_policy != "omit":
        raise ValueError(
            f"Column {column!r} is empty in {labels.isna().sum()} rows. Use --nan-policy omit to drop them."
        )
    codes, levels = pd.factorize(labels, sort=True)
    if len(levels) != 2:
        shown = ", ".join(map(str, levels[:5])) + (", ..." if len(levels) > 5 else "")
        raise ValueError(f"--by needs a column with two values, and {column!r} has {len(levels)}: {shown}.")
    names = [
        f"{column} = {level:g}" if isinstance(level, float | np.floating) else f"{column} = {level}" for level in levels
    ]
    return frame[codes == 0], frame[codes == 1], names


def _save(explanation: Explanation, folder: Path) -> None:
    import matplotlib

    matplotlib.use("Agg")
    folder.mkdir(parents=True, exist_ok=True)
    spreadsheet_safe(explanation.features).to_csv(folder / "features.csv", index=False)
    rows = explanation.rows.set_axis(explanation.rows.index.to_flat_index()).reset_index(names="row")
    spreadsheet_safe(rows).to_csv(folder / "rows.csv", index=False)
    explanation.plot().savefig(folder / "explanation.png", dpi=110)
