"""Turns a study file and the flags that override it into the arguments of `power`."""

import argparse
import ast
import re
from pathlib import Path
from typing import Any

from c2st_jax import problems
from c2st_jax.api.choice import DEFAULT_METHOD, as_method
from c2st_jax.cli.power_data import resample_files
from c2st_jax.cli.power_file import DATA_KEYS, as_list
from c2st_jax.core import suggest, with_fields
from c2st_jax.data.files.names import fold
from c2st_jax.studies.grid import target_of

PROBLEMS = {
    re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower(): getattr(problems, name)
    for name in problems.__all__
    if name not in ("Resample", "JaxSampler", "NumpySampler")
}
_PLAIN_KEYS = ("trials", "alpha", "seed", "out", "checkpoint", "workers", "chunk_size", "memory_limit")
_CONSTANTS = {"true": True, "false": False, "none": None}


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
    sweep = {key: _from_toml(values) for key, values in file.get("sweep", {}).items()}
    sweep = {key: values for key, values in sweep.items() if key.rpartition(".")[0] not in dropped}
    fixed = {key: _value(key, text) for key, text in (_assignment("--set", text) for text in flags.set)}
    varied = {key: _values(text) for key, text in (_assignment("--sweep", text) for text in flags.sweep)}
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


def _target(key: str, problem: Any, methods: dict[str, Any]) -> tuple[set[str | None], str]:
    if key in ("n", "m"):
        raise ValueError(f"Sizes are not fields. Give them as --{key} 100,200.")
    try:
        return target_of(key, problem, methods)
    except ValueError as error:
        raise ValueError(str(error).removeprefix("The sweep's ")) from None


def _without(
    sweep: dict[str, Any], owners: set[str | None], field: str, problem: Any, methods: dict[str, Any]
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


def _problem(table: dict[str, Any], flags: argparse.Namespace) -> Any:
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
        problem = with_fields(found[0](), {field: _from_toml(value) for field, value in keys.items()})
    return problem.null() if is_null else problem


def _described_methods(given: Any) -> dict[str, dict[str, Any]]:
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


def _method(label: str, fields: dict[str, Any]) -> Any:
    changes = {field: _from_toml(value) for field, value in fields.items() if field != "name"}
    return as_method(fields.get("name", label), changes)


def _from_toml(value: Any) -> Any:
    """TOML has no None and no tuple."""
    if isinstance(value, list):
        return tuple(map(_from_toml, value))
    return None if isinstance(value, str) and value.lower() == "none" else value


def _names(texts: list[str]) -> list[str]:
    return [name.strip() for text in texts for name in text.split(",") if name.strip()]


def _sizes(flag: str, texts: list[str]) -> list[int]:
    sizes = _names(texts)
    if not all(re.fullmatch(r"[1-9][0-9]*(_[0-9]+)*", size) for size in sizes):
        raise ValueError(f"--{flag} takes whole numbers above 0, such as 100,2000; got {' '.join(texts)!r}.")
    return list(map(int, sizes))


def _assignment(flag: str, text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (equals and value.strip()):
        example = "d=5" if flag == "--set" else "shift=0,0.5,1"
        raise ValueError(f"{flag} takes a field, = and a value, such as {example}; got {text!r}.")
    return key.strip(), value


def _values(text: str) -> list[Any]:
    """Values separated by commas. One in brackets is a tuple, and a bare word is text."""
    values, depth, start = [], 0, 0
    for end, character in enumerate(f"{text},"):
        depth += (character in "([") - (character in ")]")
        if character == "," and (depth == 0 or end == len(text)):
            values.append(text[start:end].strip())
            start = end + 1
    return [_literal(value) for value in values if value]


def _value(key: str, text: str) -> Any:
    values = _values(text)
    if len(values) != 1:
        raise ValueError(f"--set takes one value for {key}. Use --sweep for several, and brackets for a tuple.")
    return values[0]


def _literal(text: str) -> Any:
    try:
        return _from_toml(ast.literal_eval(text))
    except (ValueError, SyntaxError):
        return _CONSTANTS.get(text.lower(), text)
