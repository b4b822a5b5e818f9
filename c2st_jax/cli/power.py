"""Run a power study from flags or a TOML file, and write its table and plots."""

import argparse
import contextlib
import logging
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from c2st_jax.cli.common import check_seed, print_json
from c2st_jax.cli.export import spreadsheet_safe
from c2st_jax.cli.power_data import add_data_arguments
from c2st_jax.cli.power_file import read_study_file
from c2st_jax.cli.power_request import PROBLEMS, as_request
from c2st_jax.engine.cluster import import_distributed
from c2st_jax.problems import GaussianNull, Resample
from c2st_jax.studies.power import power
from c2st_jax.studies.study import Study

_CONNECT_SECONDS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(seed=None)  # so that the file's seed counts when the flag is absent
    add = parser.add_argument
    add("file", nargs="?", type=Path, metavar="STUDY.toml", help="a study file, which the flags override")
    add("--problem", metavar="NAME", help=", ".join(PROBLEMS))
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
    add("--checkpoint", type=Path, metavar="FOLDER", help="save finished trials there, and resume from them")
    add("--scheduler", metavar="ADDRESS", help="run on the Dask cluster with this scheduler")
    add("--workers", type=int, help="chunks to run at once on this machine (default: one a core or device)")
    add("--chunk-size", type=int, metavar="TRIALS", help="trials in a chunk")
    add("--memory-limit", type=float, metavar="BYTES", help="the memory that the run may use")
    add("--progress", action=argparse.BooleanOptionalAction, help="show a progress bar (default: in a terminal)")
    add_data_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    request = as_request(read_study_file(arguments.file) if arguments.file else {}, arguments)
    out = request.pop("out")
    check_seed(request["rng"])  # it may come from the file
    progress = sys.stderr.isatty() if arguments.progress is None else arguments.progress
    _check_writable(out)  # fail now, not after the work
    try:
        with _connected(arguments.scheduler) as client:
            study = power(**request, executor=client, progress=progress)
    except KeyboardInterrupt:
        advice = "Run the same command to go on." if "checkpoint" in request else "--checkpoint would let it resume."
        print(f"c2st: interrupted. {advice}", file=sys.stderr)
        raise
    files = _write(study, out, _is_null(request["problem"]))
    if arguments.json:
        summary = {"alpha": study.alpha, "seed": study.seed, "trials": study.pvalues.shape[1]}
        print_json(summary | {"table": study.table.to_dict("records"), "files": files})
    else:
        print(f"{study}\nWrote {', '.join(map(str, files.values()))}.")
    return 0


def _check_writable(out: Path) -> None:
    existing = next(folder for folder in (out, *out.parents) if folder.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise ValueError(
            f"Cannot write into {out}: {error.strerror}. Give --out a folder that you can write."
        ) from None


@contextlib.contextmanager
def _connected(address: str | None) -> Iterator[Any]:
    if address is None:
        yield None
        return
    try:
        distributed = import_distributed()
    except ImportError as error:
        raise ValueError(str(error)) from None
    logging.getLogger("distributed").setLevel(logging.CRITICAL)  # our own message takes the place of its tracebacks
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"Cannot reach a Dask scheduler at {address!r} ({error}). Give the address that `dask scheduler` prints, "
            "such as tcp://HOST:8786."
        ) from None
    with client:
        yield client


def _is_null(problem: Any) -> bool:
    return problem.pooled or isinstance(problem, GaussianNull) or (isinstance(problem, Resample) and problem.y is None)


def _write(study: Study, out: Path, is_null: bool) -> dict[str, Path]:
    import matplotlib

    matplotlib.use("Agg")
    from c2st_jax.plots.settings import varying, with_text_settings

    files = {"study": out / "study.npz", "table": out / "table.csv"}
    study.save(files["study"])
    # Excel needs the mark to read labels as UTF-8, and other readers may not expect it.
    text = spreadsheet_safe(study.table).to_csv(index=False, lineterminator="\n")
    files["table"].write_text(text, encoding="ascii" if text.isascii() else "utf-8-sig")
    figures = {"power": study.plot()}
    columns = list(study.settings.columns[1:])
    if len(varied := varying(with_text_settings(study.settings, columns), columns)) >= 2:
        with contextlib.suppress(ValueError):  # no method has both, or the panels are too many to read
            figures["heatmap"] = study.plot_heatmap(*varied[-2:])
    if is_null and study.table.power.notna().any():
        figures["calibration"] = study.plot_calibration()
    for name, figure in figures.items():
        files[name] = out / f"{name}.png"
        figure.savefig(files[name], dpi=110)
    return files
