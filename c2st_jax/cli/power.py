"""Run a power study from flags or a TOML file, and write its table and plots."""

import argparse
import contextlib
import dataclasses
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from c2st_jax import problems as built_in_problems
from c2st_jax.cli import flags
from c2st_jax.cli.files import as_frame, read_pair, read_table
from c2st_jax.cli.files.formats import decode
from c2st_jax.cli.files.options import ReadOptions, add_reading_arguments, as_list, fold, named_columns, used_columns
from c2st_jax.cli.output import check_writable, print_json, write_csv, write_png
from c2st_jax.core.fields import suggest, with_fields
from c2st_jax.core.method import Method
from c2st_jax.core.problem import AbstractProblem
from c2st_jax.data.tables import select_columns
from c2st_jax.inference.choice import DEFAULT_METHOD, as_method
from c2st_jax.problems import AwkwardNull, GaussianNull, Resample
from c2st_jax.studies.grid import Target, target_of
from c2st_jax.studies.power import power
from c2st_jax.studies.study import Study

Keys: TypeAlias = dict[str, Any]  # These are the keys of a study file or of one of its tables, with their values.
Problems: TypeAlias = dict[str | None, AbstractProblem]  # A study's only problem may have the label None.

_PROBLEMS = {
    re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower(): getattr(built_in_problems, name)
    for name in built_in_problems.__all__
    if not name.endswith(("Resample", "Sampler"))
}
_PLAIN_FLAGS = ("trials", "precision", "alpha", "seed", "out", "checkpoint", "workers", "chunk_size", "memory_limit")

_TYPE_NAMES = {int: "a whole number", float: "a number", str: "text in quotes", bool: "true or false", dict: "a table"}
# Each key of a study file has the types that its value may take. `list` allows a list of the other types.
_STUDY_KEYS: dict[str, tuple[type, ...]] = {
    "problem": (dict, str),
    "problems": (str, list, dict),
    "methods": (str, list, dict),
    "n": (int, list),
    "m": (int, list),
    "sweep": (dict,),
    "trials": (int,),
    "precision": (float,),
    "alpha": (float,),
    "seed": (int,),
    "keep": (str, list),
    "out": (str,),
    "checkpoint": (str,),
    "workers": (int,),
    "chunk_size": (int,),
    "memory_limit": (float, int),
}
_DATA_KEYS: dict[str, tuple[type, ...]] = {
    "data": (str, list),
    "null": (bool,),
    **dict.fromkeys(("columns", "exclude"), (str, int, list)),
    **{field.name: (str,) for field in dataclasses.fields(ReadOptions)},
    **dict.fromkeys(("header", "dayfirst"), (bool,)),
    "skip_rows": (int,),
    "sheet": (str, int),
    "text_columns": (str, list),
    "na_values": (str, int, float, list),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(seed=None)  # The file's seed counts when the flag is absent.
    add = parser.add_argument
    add("file", nargs="?", type=Path, metavar="STUDY.toml", help="a study file, which the flags override")
    add("--problem", metavar="NAME", help=f"one or more, with commas, of {', '.join(_PROBLEMS)}")
    add("--null", action=argparse.BooleanOptionalAction, help="pool both samples, to measure the type-I error")
    add("--methods", "--method", nargs="+", action="extend", metavar="NAMES", help="names, or labels in the file")
    add("--n", nargs="+", action="extend", metavar="SIZES", help="rows of x, such as 100,200,500")
    add("--m", nargs="+", action="extend", metavar="SIZES", help="rows of y (default: n)")
    add("--set", action="append", default=[], metavar="FIELD=VALUE", help="set a field of the problem or of methods")
    add("--sweep", action="append", default=[], metavar="FIELD=VALUES", help="vary one, such as shift=0,0.5,1")
    add("--trials", type=int, help="trials at each setting (default: 500)")
    add("--precision", type=float, help="run each setting until its 95%% interval lies within this of its rate")
    add("--alpha", type=float, help="the level (default: 0.05)")
    add("--keep", nargs="+", action="extend", metavar="NAMES", help="details to keep in the saved study")
    add("--out", type=Path, metavar="FOLDER", help="for the table, the study and the plots (default: out)")
    flags.add_run_arguments(parser)
    add("--chunk-size", type=int, metavar="TRIALS", help="trials in a chunk")
    add("--memory-limit", type=float, metavar="BYTES", help="the memory that the run may use")
    group = parser.add_argument_group("your own data")
    data_help = "draw x and y from two files, or both from one"
    group.add_argument("--data", nargs="+", type=Path, metavar="FILE", help=data_help)
    flags.add_column_arguments(group)
    add_reading_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    file = _read_study_file(arguments.file) if arguments.file else {}
    options = _options(file, arguments)
    problems = _problems(file.get("problems", {}), arguments)
    methods = _methods(file.get("methods", []), arguments)
    if "n" not in options:
        raise ValueError("Give the sample sizes: --n 100,200, or n = [100, 200] at the top of the study file.")
    sweep = _apply_fields(file, problems, methods, arguments)
    seed = options.pop("seed", 0)
    flags.check_seed(seed)
    out = options.pop("out", Path("out"))
    check_writable(out)
    options |= {"problem": problems.get(None, problems), "methods": methods, "sweep": sweep, "rng": seed}
    with flags.run_options(arguments, resumable="checkpoint" in options) as running:
        study = power(**options, **running)
    files = _write(study, out, is_null=all(map(_is_null, problems.values())))
    if arguments.json:
        report = {"alpha": study.alpha, "seed": study.seed, "trials": study.pvalues.shape[1]}
        print_json(report | {"table": study.table, "files": files})
    else:
        print(f"{study}\nWrote {', '.join(map(str, files.values()))}.")
    return 0


def _options(file: Keys, arguments: argparse.Namespace) -> Keys:
    """Return the settings of the whole study, in which a flag overrides the file."""
    options = {key: file[key] for key in (*_PLAIN_FLAGS, "n", "m", "keep") if key in file}
    options |= {key: getattr(arguments, key) for key in _PLAIN_FLAGS if getattr(arguments, key) is not None}
    options |= {key: _sizes(key, getattr(arguments, key)) for key in ("n", "m") if getattr(arguments, key)}
    if arguments.keep:
        options["keep"] = flags.names_in(arguments.keep)
    return options


def _sizes(flag: str, texts: list[str]) -> list[int]:
    sizes = flags.names_in(texts)
    if not all(re.fullmatch(r"[1-9][0-9]*(_[0-9]+)*", size) for size in sizes):
        raise ValueError(f"--{flag} takes whole numbers above 0, such as 100,2000; got {' '.join(texts)!r}.")
    return [int(size) for size in sizes]


def _problems(tables: dict[str | None, Keys], arguments: argparse.Namespace) -> Problems:
    """--problem gives the names of built-in problems, or the labels of the file's tables."""
    if arguments.problem and arguments.data:
        raise ValueError("Give --problem or --data, not both.")
    names = flags.names_in([arguments.problem or ""])
    unlabelled = tables.get(None, {})
    if len(names) < 2 and (not tables or None in tables or arguments.data):
        return {None: _problem(unlabelled, names[0] if names else None, arguments)}
    return {
        label: _problem(tables[label], None, arguments) if label in tables else _problem(unlabelled, label, arguments)
        for label in names or tables
    }


def _problem(table: Keys, name: str | None, arguments: argparse.Namespace) -> AbstractProblem:
    """Return the problem that a table of the file describes, unless `name` or --data asks for another."""
    flagged = {key: getattr(arguments, key) for key in _DATA_KEYS if getattr(arguments, key) is not None}
    is_renamed = name and fold(name) != fold(table.get("name", ""))
    if is_renamed or (arguments.data and "data" not in table):  # The file's fields are those of another problem.
        table = {"null": table.get("null", False)}
    keys = table | flagged
    if name:
        keys["name"] = name
    is_null = keys.pop("null", False)
    if "data" in keys:
        problem = _resampled_files(keys)
    elif "name" not in keys:
        raise ValueError(
            "Give a problem: --problem NAME or --data X Y, or name or data under [problem] in a study file. "
            f"The names are {', '.join(_PROBLEMS)}."
        )
    elif flagged.keys() - {"null"}:
        raise ValueError("The flags that choose columns and read files need --data, and this problem has no files.")
    else:
        problem = with_fields(_built_in_problem(keys["name"]), _fields(keys))
    return problem.null() if is_null else problem


def _built_in_problem(name: str) -> AbstractProblem:
    for known, problem_class in _PROBLEMS.items():
        if fold(known) == fold(name.replace("-", "_")):
            return problem_class()
    raise ValueError(f"Unknown problem {name!r}. {suggest(name, _PROBLEMS)}")


def _resampled_files(keys: Keys) -> AbstractProblem:
    files = keys["data"]
    if len(files) not in (1, 2):
        raise ValueError(f"The data must be two files, for x and y, or one to draw both from; got {len(files)}.")
    options = ReadOptions.among(keys)
    columns = [str(name) for name in as_list(keys["columns"])] if "columns" in keys else None
    exclude = [str(name) for name in as_list(keys["exclude"])] if "exclude" in keys else None
    used = used_columns(columns, exclude)
    if len(files) == 2:
        x, y = read_pair(files[0], files[1], options, used)
    else:
        x = y = read_table(files[0], options, used)
    if columns is not None or exclude is not None:
        x, y = as_frame(x, files[0]), as_frame(y, files[-1])
        x, y = select_columns({"x": x, "y": y}, named_columns([x, y], columns), named_columns([x, y], exclude)).values()
    return Resample(x, y if len(files) == 2 else None)


def _methods(given: object, arguments: argparse.Namespace) -> dict[str, Method]:
    """--methods gives the names of built-in methods, or the labels of the file's tables."""
    tables = _method_tables(given)
    labels = flags.names_in(arguments.methods) if arguments.methods else list(tables) or [DEFAULT_METHOD]
    chosen = {label: tables.get(label, {}) for label in labels}
    return {label: as_method(table.get("name", label), _fields(table)) for label, table in chosen.items()}


def _method_tables(given: object) -> dict[str, Keys]:
    """Return each label's fields. The file gives a name, a list of names, or a name or a table for each label."""
    if not isinstance(given, dict):
        if not all(isinstance(name, str) for name in as_list(given)):
            raise ValueError('methods must list names, as in ["ks", "me"]. Set fields under [methods.LABEL].')
        return {name: {} for name in as_list(given)}
    return {label: _as_table(fields, f"{label!r} under [methods]", "method") for label, fields in given.items()}


def _as_table(given: object, place: str, kind: str) -> Keys:
    if not isinstance(given, dict | str):
        raise ValueError(
            f"{place} must be a {kind}'s name or a table of its fields; got {given!r}. Keys of the whole study go "
            "above the first [section] of the file."
        )
    return {"name": given} if isinstance(given, str) else given


def _fields(table: Keys) -> Keys:
    return {field: flags.as_field_value(value) for field, value in table.items() if field != "name"}


def _apply_fields(file: Keys, problems: Problems, methods: dict[str, Method], arguments: argparse.Namespace) -> Keys:
    """Apply --set to `problems` and `methods` in place, and return the file's sweep as the flags override it."""
    left_out = _method_tables(file.get("methods", [])).keys() - methods.keys()
    left_out |= file.get("problems", {}).keys() - problems.keys()
    sweep = {key: values for key, values in file.get("sweep", {}).items() if key.rpartition(".")[0] not in left_out}
    fixed = flags.set_fields(arguments.set)
    varied = flags.assignments("--sweep", arguments.sweep)
    if both := fixed.keys() & varied.keys():
        raise ValueError(f"{both.pop()!r} is given to both --set and --sweep. Keep one.")
    for key in (*fixed, *varied):
        if key in ("n", "m"):
            raise ValueError(f"Sizes are not fields. Give them as --{key} 100,200.")
        target = target_of(key, problems, methods, subject="")
        sweep = _without(sweep, target, problems, methods)
        if key in fixed:
            problems |= {label: with_fields(problems[label], {target.field: fixed[key]}) for label in target.problems}
            methods |= {label: with_fields(methods[label], {target.field: fixed[key]}) for label in target.methods}
    return sweep | varied


def _without(sweep: Keys, flagged: Target, problems: Problems, methods: dict[str, Method]) -> Keys:
    """Take out of the sweep the field that a flag gives. Methods and problems that the flag misses still sweep it."""
    rest: Keys = {}
    for key, values in sweep.items():
        swept = target_of(key, problems, methods)
        if swept.field == flagged.field and (swept.methods & flagged.methods or swept.problems & flagged.problems):
            missed = (swept.methods - flagged.methods) | (swept.problems - flagged.problems)
            rest |= {f"{label}.{swept.field}": values for label in (*methods, *problems) if label in missed}
        else:
            rest[key] = values
    return rest


def _is_null(problem: AbstractProblem) -> bool:
    draws_from_one_file = isinstance(problem, Resample) and problem.y is None
    return problem.pooled or isinstance(problem, GaussianNull | AwkwardNull) or draws_from_one_file


def _write(study: Study, out: Path, is_null: bool) -> dict[str, Path]:
    from c2st_jax.plots.studies import varying, with_text_settings  # matplotlib is slow to import.

    files = {"study": out / "study.npz"}
    study.save(files["study"])
    files["table"] = write_csv(study.table, out / "table.csv")
    files["power"] = write_png(study.plot(), out / "power.png")
    settings = [column for column in study.settings.columns if column not in ("method", "problem")]
    varied = varying(with_text_settings(study.settings, settings), settings)
    if len(varied) >= 2:
        with contextlib.suppress(ValueError):  # No method has both settings, or the panels are too many to read.
            files["heatmap"] = write_png(study.plot_heatmap(*varied[-2:]), out / "heatmap.png")
    if is_null and study.table.power.notna().any():
        files["calibration"] = write_png(study.plot_calibration(), out / "calibration.png")
    return files


def _read_study_file(path: Path) -> Keys:
    """Return the file's checked keys, with paths taken from its folder and a table for each label under `problems`."""
    try:
        file = _parse_toml(path)
        _check_types(file, _STUDY_KEYS, "")
        file["problems"] = _problem_tables(path, file)
        file["sweep"] = _flattened(file.get("sweep", {}))
        _check_no_study_keys(file["sweep"], "sweep")
        return file | {key: _beside(path, file[key]) for key in ("out", "checkpoint") if key in file}
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _parse_toml(path: Path) -> Keys:
    try:
        text = re.sub("\r\n?", "\n", decode(path.read_bytes()))
    except OSError as error:
        raise ValueError(f"cannot be opened ({error.strerror}). Give the path of a TOML file.") from None
    except ValueError:
        raise ValueError("this is not text. Give a TOML file, saved as UTF-8; data files go after --data.") from None
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
        raise ValueError(f"this is not valid TOML: {error}, in {line.strip()[:80]!r}. {_toml_advice(line)}") from None


def _toml_advice(line: str) -> str:
    if line.lstrip().startswith("```"):
        return "Remove the lines of backticks that came with the pasted text."
    if "\\" in line:
        return "Write a Windows path with / or in 'single quotes'."
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return "Replace the curly quotes with straight ones."
    if re.search(r"[^\x00-\x7f]", re.sub(r'"[^"]*"|#.*', "", line)):
        return "The line has a special character, perhaps an invisible one. Type it again."
    return 'Write each key once, as in n = [100, 200], alpha = 0.05, name = "blobs" or null = true.'


def _problem_tables(path: Path, file: Keys) -> dict[str | None, Keys]:
    if "problem" in file and "problems" in file:
        raise ValueError("it has both problem and problems. Keep one.")
    if "problems" not in file:
        return {None: _problem_table(path, None, file["problem"])} if "problem" in file else {}
    given = file["problems"]
    labelled = given if isinstance(given, dict) else {name: name for name in as_list(given) if isinstance(name, str)}
    if not labelled or len(labelled) < len(as_list(given)):
        raise ValueError('problems must list different names, as in ["blobs", "mixture"], or have [problems.LABEL].')
    return {label or None: _problem_table(path, label, table) for label, table in labelled.items()}


def _problem_table(path: Path, label: str | None, given: object) -> Keys:
    """A table without `name` or `data` describes the built-in problem that its label names."""
    section = "problem" if label is None else f"problems.{label}"
    table = _as_table(given, section, "problem")
    if "data" in table:
        _check_types(table, _DATA_KEYS, f" in [{section}], which has data")
        return table | {"data": [_beside(path, name) for name in as_list(table["data"])]}
    types = {"name": (str,), "null": (bool,)}
    _check_types({key: table[key] for key in types if key in table}, types, f" in [{section}]")
    _check_no_study_keys(table, section)
    return {"name": label} | table if label else table


def _check_types(table: Keys, types: Mapping[str, tuple[type, ...]], place: str) -> None:
    for key, value in table.items():
        if key not in types:
            raise ValueError(f"unknown key {key!r}{place}. {suggest(key, types)}")
        item_types = [allowed for allowed in types[key] if allowed is not list]
        items = as_list(value) if list in types[key] else [value]
        if any(type(item) not in item_types for item in items):
            expected = " or ".join(_TYPE_NAMES[allowed] for allowed in item_types)
            if list in types[key]:
                expected += " or a list of those"
            if str not in item_types and any(isinstance(item, str) for item in items):
                expected += ", without quotes"
            raise ValueError(f"{key} must be {expected}; got {value!r}.")


def _check_no_study_keys(table: Keys, section: str) -> None:
    if strays := sorted(table.keys() & _STUDY_KEYS.keys()):
        raise ValueError(f"{strays[0]!r} is under [{section}]. Move it above the first [section] of the file.")


def _flattened(sweep: Keys) -> Keys:
    """Return the values to try of each field. TOML reads an unquoted me.ridge as a table within a table."""
    flat: Keys = {}
    for key, value in sweep.items():
        keys = {f"{key}.{field}": item for field, item in value.items()} if isinstance(value, dict) else {key: value}
        if repeated := flat.keys() & keys.keys():
            raise ValueError(f"[sweep] has {repeated.pop()!r} twice. Keep one.")
        flat |= keys
    return {key: flags.as_field_value(values) for key, values in flat.items()}


def _beside(file: Path, name: str) -> Path:
    if re.search(r"[\x00-\x1f]", name):  # "runs\new" is valid TOML, with a line break in it.
        raise ValueError(f"the path {name!r} has a backslash escape. Write it with / or in 'single quotes'.")
    return file.parent / Path(name.replace("\\", "/")).expanduser()
