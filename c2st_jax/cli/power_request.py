"""Turns a study file and the flags that override it into the arguments of `power`."""

import argparse
import re
from pathlib import Path
from typing import Any

from c2st_jax import problems
from c2st_jax.api.choice import DEFAULT_METHOD, as_method
from c2st_jax.cli.fields import as_field_value, assignments, set_fields
from c2st_jax.cli.power_data import resample_files
from c2st_jax.cli.power_file import DATA_KEYS, as_list
from c2st_jax.core import Method, Problem, suggest, with_fields
from c2st_jax.data.files.names import fold
from c2st_jax.studies.grid import target_of

PROBLEMS = {
    re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower(): getattr(problems, name)
    for name in problems.__all__
    if name not in ("Resample", "JaxSampler", "NumpySampler")
}
_PLAIN_KEYS = ("trials", "alpha", "seed", "out", "checkpoint", "workers", "chunk_size", "memory_limit")


def as_request(file: dict[str, Any], flags: argparse.Namespace) -> dict[str, Any]:
    """Keywords for `power`, and `out`."""
    request = {"seed": 0, "out": Path("out")} | {
        key: file[key] for key in (*_PLAIN_KEYS, "n", "m", "keep") if key in file
    }
    request |= {key: getattr(flags, key) for key in _PLAIN_KEYS if getattr(flags, key) is not None}
    request |= {key: _sizes(key, getattr(flags, key)) for key in ("n", "m") if getattr(flags, key)}
    request |= {"keep": _names(flags.keep)} if flags.keep else {}
    request["rng"] = request.pop("seed")
    problem, described = _problem(file.get("problem", {}), flags), _described_methods(file.get("methods", []))
    labels = _names(flags.methods) if flags.methods else list(described) or [DEFAULT_METHOD]
    methods = {label: _method(label, described.get(label, {})) for label in labels}
    if "n" not in request:
        raise ValueError("Give the sample sizes: --n 100,200, or n = [100, 200] at the top of the study file.")

    dropped = described.keys() - methods.keys()
    sweep = {key: as_field_value(values) for key, values in file.get("sweep", {}).items()}
    sweep = {key: values for key, values in sweep.items() if key.rpartition(".")[0] not in dropped}
    fixed, varied = set_fields(flags.set, bare_tuples=False), assignments("--sweep", flags.sweep)
    if both := fixed.keys() & varied.keys():
        raise ValueError(f"{both.pop()!r} is given to both --set and --sweep. Keep one.")
    for key in (*fixed, *varied):
        owners, field = _target(key, problem, methods)
        sweep = _without(sweep, owners, field, problem, methods)
        if key in fixed:
            problem = with_fields(problem, {field: fixed[key]} if None in owners else {})
            methods |= {
                label: with_fields(methods[label], {field: fixed[key]}) for label in owners if label is not None
            }
    return request | {"problem": problem, "methods": methods, "sweep": sweep | varied}


def _target(key: str, problem: Problem, methods: dict[str, Method]) -> tuple[set[str | None], str]:
    if key in ("n", "m"):
        raise ValueError(f"Sizes are not fields. Give them as --{key} 100,200.")
    return target_of(key, problem, methods, subject="")


def _without(
    sweep: dict[str, Any], owners: set[str | None], field: str, problem: Problem, methods: dict[str, Method]
) -> dict[str, Any]:
    """The file's sweep, less the field that a flag gives for these owners."""
    rest = {}
    for key, values in sweep.items():
        swept, swept_field = target_of(key, problem, methods)
        if swept_field != field or not swept & owners:
            rest[key] = values
        else:
            rest |= {f"{label}.{field}": values for label in methods if label in swept - owners}
    return rest


def _problem(table: dict[str, Any], flags: argparse.Namespace) -> Problem:
    given = {key: getattr(flags, key) for key in DATA_KEYS if getattr(flags, key) is not None}
    if flags.problem and flags.data:
        raise ValueError("Give --problem or --data, not both.")
    renamed = flags.problem and fold(flags.problem) != fold(table.get("name", ""))
    if renamed or (flags.data and "data" not in table):  # the file's fields are those of another problem
        table = {key: table[key] for key in table.keys() & {"null"}}
    keys = table | given | ({"name": flags.problem} if flags.problem else {})
    is_null = keys.pop("null", False)
    if "data" in keys:
        problem = resample_files(keys)
    elif "name" not in keys:
        raise ValueError(
            "Give a problem: --problem NAME or --data X Y, or name or data under [problem] in a study file. "
            f"The names are {', '.join(PROBLEMS)}."
        )
    elif given.keys() - {"null"}:
        raise ValueError("The flags that choose columns and read files need --data, and this problem has no files.")
    else:
        name = keys.pop("name")
        found = [cls for known, cls in PROBLEMS.items() if fold(known) == fold(name.replace("-", "_"))]
        if not found:
            raise ValueError(f"Unknown problem {name!r}. {suggest(name, PROBLEMS)}")
        problem = with_fields(found[0](), {field: as_field_value(value) for field, value in keys.items()})
    return problem.null() if is_null else problem


def _described_methods(given: object) -> dict[str, dict[str, Any]]:
    """{label: fields}, from a name, a list of names, or a table with a name or a table of fields for each label."""
    if not isinstance(given, dict):
        if not all(isinstance(name, str) for name in as_list(given)):
            raise ValueError('methods must list names, as in ["ks", "me"]. Set fields under [methods.LABEL].')
        return {name: {} for name in as_list(given)}
    for label, fields in given.items():
        if not isinstance(fields, dict | str):
            raise ValueError(
                f"{label!r} under [methods] must be a method's name or a table of its fields; got {fields!r}. "
                "Keys of the whole study go above the first [section] of the file."
            )
    return {label: {"name": fields} if isinstance(fields, str) else fields for label, fields in given.items()}


def _method(label: str, fields: dict[str, Any]) -> Method:
    changes = {field: as_field_value(value) for field, value in fields.items() if field != "name"}
    return as_method(fields.get("name", label), changes)


def _names(texts: list[str]) -> list[str]:
    return [name.strip() for text in texts for name in text.split(",") if name.strip()]


def _sizes(flag: str, texts: list[str]) -> list[int]:
    sizes = _names(texts)
    if not all(re.fullmatch(r"[1-9][0-9]*(_[0-9]+)*", size) for size in sizes):
        raise ValueError(f"--{flag} takes whole numbers above 0, such as 100,2000; got {' '.join(texts)!r}.")
    return list(map(int, sizes))
