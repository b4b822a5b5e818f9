"""The `c2st` command, which parses the flags, runs one command's module, and reports its errors in single lines.

Each command has a module with `add_arguments` and `run`, whose docstring is its help. The commands share `flags`,
`output` and the readers in `files`.
"""

import argparse
import contextlib
import io
import os
import sys
import warnings
from collections.abc import Sequence

from c2st_jax import __version__
from c2st_jax.cli import bench, cause, drift, figure1, monitor, power, rank, test
from c2st_jax.cli.flags import check_seed, expand_paths
from c2st_jax.cli.output import in_flags
from c2st_jax.engine import store
from c2st_jax.engine.devices import is_out_of_memory


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status 1 when a test fails, 2 for bad input or a lack of memory, and 3 for a difference, if asked for."""
    arguments = _parser().parse_args(argv)
    os.environ["MPLBACKEND"] = "agg"  # Plots go only to files, so matplotlib must not look for a display.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings(), store.turned_off() if arguments.no_cache else contextlib.nullcontext():
        warnings.showwarning = lambda message, *_, **__: _report("warning", message)
        try:
            check_seed(arguments.seed)
            expand_paths(arguments)
            return arguments.run(arguments)
        except (ValueError, TypeError, OSError, MemoryError, OverflowError, RuntimeError, ImportError) as error:
            _report("error", _explained(error))
            return 2
        except KeyboardInterrupt:
            return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="c2st", description="Two-sample tests and power studies.")
    parser.add_argument("--version", action="version", version=f"c2st-jax {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for module in (test, drift, monitor, power, bench, rank, cause, figure1):
        name = module.__name__.rpartition(".")[2]
        # An abbreviation that works today would stop working when a later flag shares its start.
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        command.add_argument("--seed", type=int, default=0, help="seed of all random draws (default: 0)")
        command.add_argument("--json", action="store_true", help="print one JSON object")
        command.add_argument("--no-cache", action="store_true", help="keep no compiled programs on disk")
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _report(kind: str, message: str | BaseException) -> None:
    print(f"c2st: {kind}: {' '.join(in_flags(message).split())}", file=sys.stderr)


def _explained(error: Exception) -> str | Exception:
    """Python and XLA say little or nothing when memory runs out. Our own error wraps theirs, and has its advice."""
    if (isinstance(error, MemoryError) or is_out_of_memory(error)) and error.__cause__ is None:
        detail = str(error).partition("\n")[0].rstrip(".")
        cause = f"Out of memory ({detail})" if detail else "Out of memory"
        return f"{cause}. Use fewer rows or columns, or free some memory."
    return error if str(error) else type(error).__name__
