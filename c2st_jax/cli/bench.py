"""Score methods on a published suite, beside the published tests."""

import argparse
import contextlib
import os
import pkgutil
import sys
from pathlib import Path

from c2st_jax.cli.flags import add_run_arguments, attributes, names_in, run_options
from c2st_jax.cli.output import check_writable, print_json, write_csv, write_png
from c2st_jax.core.arguments import MethodLike
from c2st_jax.core.method import AbstractMethod
from c2st_jax.engine.adapters import takes_a_key
from c2st_jax.inference.choice import DEFAULT_METHOD
from c2st_jax.methods import NumpyMethod
from c2st_jax.suites import NAMES
from c2st_jax.suites.benchmark import Benchmark, benchmark


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suite", metavar="SUITE", help=", ".join(NAMES))
    methods_help = "names, or your own as module:name, each with LABEL= before it if you like (default: auto)"
    add("--methods", "--method", nargs="+", action="extend", metavar="METHODS", help=methods_help)
    add("--trials", type=int, default=200, help="trials at each setting (default: 200)")
    add("--no-level-check", action="store_true", help="add no null problems")
    add("--data", type=Path, metavar="FILE", help="for mnist, an .npz file with images and labels")
    add("--out", type=Path, default=Path("out"), metavar="FOLDER", help="for the tables and plots (default: out)")
    add_run_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    check_writable(arguments.out)
    here = os.getcwd()
    sys.path.insert(0, here)  # `python -m` finds the user's modules there, and an installed command would not.
    try:
        methods = _methods(names_in(arguments.methods or [DEFAULT_METHOD]))
        with run_options(arguments, resumable=arguments.checkpoint is not None) as options:
            options |= attributes(arguments, "suite", "trials", "data", "checkpoint", "workers")
            result = benchmark(methods, rng=arguments.seed, check_level=not arguments.no_level_check, **options)
    finally:
        sys.path.remove(here)
    files = _write(result, arguments.out)
    if arguments.json:
        report = {"suite": result.suite, "seed": result.study.seed, "trials": arguments.trials, "credit": result.credit}
        print_json(report | {"notes": result.notes, "summary": result.summary(), "files": files})
    else:
        print(f"{result}\nWrote {', '.join(map(str, files.values()))}.")
    return 0


def _methods(texts: list[str]) -> dict[str, MethodLike]:
    methods: dict[str, MethodLike] = {}
    for text in texts:
        label, _, name = text.rpartition("=")
        label = label or name.rpartition(":")[2]
        if label in methods:
            raise ValueError(f"Two methods are called {label!r}. Give one a label, as in other={name}.")
        methods[label] = _imported(name) if ":" in name else name
    return methods


def _imported(name: str) -> MethodLike:
    """Return the method at module:name. A class is instantiated, and a function without a key is run on NumPy."""
    module, _, attribute = name.rpartition(":")
    dotted = module.removesuffix(".py").replace("/", ".").replace("\\", ".").lstrip(".")
    try:
        method = pkgutil.resolve_name(f"{dotted}:{attribute}")
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise ValueError(
            f"Cannot import {name!r}: {error}. Write module:name, where the module is installed or is a .py file in "
            "this folder."
        ) from error
    if isinstance(method, type):
        return method()
    is_plain_function = callable(method) and not isinstance(method, AbstractMethod) and not takes_a_key(method)
    return NumpyMethod(method) if is_plain_function else method


def _write(result: Benchmark, out: Path) -> dict[str, Path]:
    files = {"study": out / "study.npz"}
    result.study.save(files["study"])
    files["summary"] = write_csv(result.summary(), out / "summary.csv")
    files["table"] = write_csv(result.table, out / "table.csv")
    files["latex"] = out / "table.tex"
    files["latex"].write_text(str(result.pivot().to_latex()), encoding="utf-8")
    files["power"] = write_png(result.plot(), out / "power.png")
    with contextlib.suppress(ValueError):  # A suite of nulls has no power to draw against time.
        files["time"] = write_png(result.plot_time(), out / "time.png")
    return files
