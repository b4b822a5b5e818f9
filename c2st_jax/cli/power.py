"""Run a power study from flags or a TOML file, and write its table and plots."""

import argparse
import contextlib
from pathlib import Path
from typing import Any

from c2st_jax.cli.common import check_seed, print_json
from c2st_jax.cli.export import check_writable, write_csv
from c2st_jax.cli.long_runs import add_run_arguments, run_options
from c2st_jax.cli.power_data import add_data_arguments
from c2st_jax.cli.power_file import read_study_file
from c2st_jax.cli.power_request import PROBLEMS, as_request
from c2st_jax.problems import AwkwardNull, GaussianNull, Resample
from c2st_jax.studies.power import power
from c2st_jax.studies.study import Study


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(seed=None)  # so that the file's seed counts when the flag is absent
    add = parser.add_argument
    add("file", nargs="?", type=Path, metavar="STUDY.toml", help="a study file, which the flags override")
    add("--problem", metavar="NAME", help=f"one or more, with commas, of {', '.join(PROBLEMS)}")
    add("--null", action=argparse.BooleanOptionalAction, help="pool both samples, to measure the type-I error")
    add("--methods", "--method", nargs="+", action="extend", metavar="NAMES", help="names, or labels in the file")
    add("--n", nargs="+", action="extend", metavar="SIZES", help="rows of x, such as 100,200,500")
    add("--m", nargs="+", action="extend", metavar="SIZES", help="rows of y (default: n)")
    add("--set", action="append", default=[], metavar="FIELD=VALUE", help="set a field of the problem or of methods")
    add("--sweep", action="append", default=[], metavar="FIELD=VALUES", help="vary one, such as shift=0,0.5,1")
    add("--trials", type=int, help="trials at each setting (default: 500)")
    add("--alpha", type=float, help="the level (default: 0.05)")
    add("--keep", nargs="+", action="extend", metavar="NAMES", help="details to keep in the saved study")
    add("--out", type=Path, metavar="FOLDER", help="for the table, the study and the plots (default: out)")
    add_run_arguments(parser)
    add("--chunk-size", type=int, metavar="TRIALS", help="trials in a chunk")
    add("--memory-limit", type=float, metavar="BYTES", help="the memory that the run may use")
    add_data_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    request = as_request(read_study_file(arguments.file) if arguments.file else {}, arguments)
    out = request.pop("out")
    check_seed(request["rng"])  # it may come from the file
    check_writable(out)  # fail now, not after the work
    with run_options(arguments, resumable="checkpoint" in request) as options:
        study = power(**request, **options)
    problems = request["problem"].values() if isinstance(request["problem"], dict) else [request["problem"]]
    files = _write(study, out, all(map(_is_null, problems)))
    if arguments.json:
        summary = {"alpha": study.alpha, "seed": study.seed, "trials": study.pvalues.shape[1]}
        print_json(summary | {"table": study.table.to_dict("records"), "files": files})
    else:
        print(f"{study}\nWrote {', '.join(map(str, files.values()))}.")
    return 0


def _is_null(problem: Any) -> bool:
    return (
        problem.pooled
        or isinstance(problem, GaussianNull | AwkwardNull)
        or (isinstance(problem, Resample) and problem.y is None)
    )


def _write(study: Study, out: Path, is_null: bool) -> dict[str, Path]:
    import matplotlib

    matplotlib.use("Agg")
    from c2st_jax.plots.settings import varying, with_text_settings

    files = {"study": out / "study.npz", "table": out / "table.csv"}
    study.save(files["study"])
    write_csv(study.table, files["table"])
    figures = {"power": study.plot()}
    columns = [column for column in study.settings.columns[1:] if column != "problem"]
    if len(varied := varying(with_text_settings(study.settings, columns), columns)) >= 2:
        with contextlib.suppress(ValueError):  # no method has both, or the panels are too many to read
            figures["heatmap"] = study.plot_heatmap(*varied[-2:])
    if is_null and study.table.power.notna().any():
        figures["calibration"] = study.plot_calibration()
    for name, figure in figures.items():
        files[name] = out / f"{name}.png"
        figure.savefig(files[name], dpi=110)
    return files
