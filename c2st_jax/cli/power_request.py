"""Turns a study file and the flags that override it into the arguments of `power`."""

import argparse
import re
from pathlib import Path
from typing import Any

from c2st_jax import problems
from c2st_jax.api.choice import DEFAULT_METHOD, as_method
from c2st_jax.cli.common import names_in
from c2st_jax.cli.fields import as_field_value, assignments, set_fields
from c2st_jax.cli.power_data import resample_files
from c2st_jax.cli.power_file import DATA_KEYS, as_list
from c2st_jax.core import Method, Problem, suggest, with_fields
from c2st_jax.data.files.names import fold
from c2st_jax.studies.grid import Target, target_of

PROBLEMS = {
    re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower(): getattr(problems, name)
    for name in problems.__all__
    if name not in ("Resample", "JaxSampler", "NumpySampler")
}
Problems = dict[str | None, Problem]
_PLAIN_KEYS = ("trials", "alpha", "seed", "out", "checkpoint", "workers", "chunk_size", "memory_limit")


def as_request(file: dict[str, Any], flags: argparse.Namespace) -> dict[str, Any]:
    """Keywords for `power`, and `out`."""
    request = {"seed": 0, "out": Path("out")} | {
        key: file[key] for key in (*_PLAIN_KEYS, "n", "m", "keep") if key in file
    }
    request |= {key: getattr(flags, key) for key in _PLAIN_KEYS if getattr(flags, key) is not None}
    request |= {key: _sizes(key, getattr(flags, key)) for key in ("n", "m") if getattr(flags, key)}
    request |= {"keep": names_in(flags.keep)} if flags.keep else {}
    request["rng"] = request.pop("seed")
    posed, described = _problems(file.get("problems", {}), flags), _described_methods(file.get("methods", []))
    labels = names_in(flags.methods) if flags.methods else list(described) or [DEFAULT_METHOD]
    methods = {label: _method(label, described.get(label, {})) for label in labels}
    if "n" not in request:
        raise ValueError("Give the sample sizes: --n 100,200, or n = [100, 200] at the top of the study file.")

    dropped = (described.keys() - methods.keys()) | (file.get("problems", {}).keys() - posed.keys())
    sweep = {key: as_field_value(values) for key, values in file.get("sweep", {}).items()}
    sweep = {key: values for key, values in sweep.items() if key.rpartition(".")[0] not in dropped}
    fixed, varied = set_fields(flags.set, bare_tuples=False), assignments("--sweep", flags.sweep)
    if both := fixed.keys() & varied.keys():
        raise ValueError(f"{both.pop()!r} is given to both --set and --sweep. Keep one.")
    for key in (*fixed, *varied):
        target = _target(key, posed, methods)
        sweep = _without(sweep, target, posed, methods)
        if key in fixed:
            posed |= {name: with_fields(posed[name], {target.field: fixed[key]}) for name in target.problems}
            methods |= {label: with_fields(methods[label], {target.field: fixed[key]}) for label in target.methods}
    return request | {"problem": posed.get(None, posed), "methods": methods, "sweep": sweep | varied}


def _target(key: str, posed: Problems, methods: dict[str, Method]) -> Target:
    if key in ("n", "m"):
        raise ValueError(f"Sizes are not fields. Give them as --{key} 100,200.")
    return target_of(key, posed, methods, subject="")


def _without(sweep: dict[str, Any], given: Target, posed: Problems, methods: dict[str, Method]) -> dict[str, Any]:
    """The file's sweep, less the field that a flag gives."""
    rest = {}
    for key, values in sweep.items():
        swept = target_of(key, posed, methods)
        if swept.field != given.field or not (swept.methods & given.methods or swept.problems & given.problems):
            rest[key] = values
        else:
            others = (swept.methods - given.methods) | (swept.problems - given.problems)
            rest |= {f"{label}.{given.field}": values for label in (*methods, *posed) if label in others}
    return rest


def _problems(tables: dict[str | None, dict[str, Any]], flags: argparse.Namespace) -> Problems:
    """--problem gives names, or labels in the file."""
    if flags.problem and flags.data:
        raise ValueError("Give --problem or --data, not both.")
    names = names_in([flags.problem or ""])
    if len(names) < 2 and (not tables or None in tables or flags.data):
        return {None: _problem(tables.get(None, {}), next(iter(names), None), flags)}
    return {
        label: _problem(tables[label], None, flags) if label in tables else _problem(tables.get(None, {}), label, flags)
        for label in names or tables
    }


def _problem(table: dict[str, Any], flagged: str | None, flags: argparse.Namespace) -> Problem:
    given = {key: getattr(flags, key) for key in DATA_KEYS if getattr(flags, key) is not None}
    renamed = flagged and fold(flagged) != fold(table.get("name", ""))
    if renamed or (flags.data and "data" not in table):  # the file's fields are those of another problem
        table = {key: table[key] for key in table.keys() & {"null"}}
    keys = table | given | ({"name": flagged} if flagged else {})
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


def _sizes(flag: str, texts: list[str]) -> list[int]:
    sizes = names_in(texts)
    if not all(re.fullmatch(r"[1-9][0-9]*(_[0-9]+)*", size) for size in sizes):
        raise ValueError(f"--{flag} takes whole numbers above 0, such as 100,2000; got {' '.join(texts)!r}.")
    return list(map(int, sizes))
