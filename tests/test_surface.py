"""A program written against release 0.2 keeps working: its surface may grow, and the changelog names whatever goes.

To record a release, install it and run `python tests/test_surface.py > tests/fixtures/surface-VERSION.json`.
"""

import argparse
import contextlib
import copy
import dataclasses
import inspect
import io
import json
import re
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import c2st_jax as cj
from c2st_jax import cli
from c2st_jax.apps import figure1

MODULES = cj, cj.methods, cj.problems
# The other members of methods and problems are for the engine.
PROTOCOL = {"__call__", "witness", "sample", "null", "sample_on_host"}
OPERATORS = {"__call__", "__len__", "__iter__", "__getitem__", "__float__", "__bool__"}
# Members and arguments that some class has lost since the release.
REMOVED = (
    *("witness", "has_witness", "score", "for_witness", "findings", "in_units", "restore", "restore_statistics"),
    *("null", "rule", "scheme"),
)
JSON_COMMANDS = (
    "test x.npy y.npy --explain",
    "test x.npy y.npy --method c2st_knn",
    "power --problem mean_shift --set d=2 --methods hotelling --n 30 --trials 64",
    "rank real.npy good.npy copier.npy --train train.npy",
    "cause x.npy --judge knn --ensemble 2",
    "cause x.npy x.npy --judge knn --ensemble 2",
    "figure1 --trials 2",
)
STATUS_COMMANDS = (
    "test x.npy y.npy --method hotelling",
    "test x.npy y.npy --method me --set learning_rate=1e30",
    "test x.npy gone.npy",
    "test x.npy y.npy --no-such-flag",
    "test x.npy y.npy --method ctrl-c",
)


def parameters(function):
    """As they are written in a `def`, without `self`."""
    bare = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name != "self":
            bare.append(parameter.replace(annotation=parameter.empty))
    written = [re.sub(r" at 0x\w+", "", str(parameter)) for parameter in bare]
    kinds = [parameter.kind for parameter in bare]
    if inspect.Parameter.KEYWORD_ONLY in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds:
        written.insert(kinds.index(inspect.Parameter.KEYWORD_ONLY), "*")
    if inspect.Parameter.POSITIONAL_ONLY in kinds:
        written.insert(kinds.count(inspect.Parameter.POSITIONAL_ONLY), "/")
    return written


def members(cls, module):
    own = {name for base in cls.__mro__ if base.__module__.startswith("c2st_jax") for name in vars(base)}
    if module is not cj or cls in (cj.Method, cj.Problem):
        return own & PROTOCOL
    return {name for name in own if not name.startswith("_") or name in OPERATORS}


def library():
    names = {module.__name__: sorted(module.__all__) for module in MODULES} | {"NAMES": list(cj.methods.NAMES)}
    calls = {}
    for module in MODULES:
        for name in module.__all__:
            value, title = getattr(module, name), f"{module.__name__}.{name}"
            if callable(value) and value not in (cj.Method, cj.Problem):
                calls[title] = parameters(value)
            if inspect.isclass(value):
                fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
                fields = {field.name for field in fields if not field.name.startswith("_")}
                rest = members(value, module) - fields
                functions = {member for member in rest if callable(getattr(value, member))}
                names[title] = sorted(fields | (rest - functions))
                calls |= {f"{title}.{member}": parameters(getattr(value, member)) for member in sorted(functions)}
    return {"names": {title: found for title, found in names.items() if found}, "calls": calls}


def flags():
    top = cli._parser()
    commands = next(action for action in top._actions if isinstance(action, argparse._SubParsersAction))
    found = {}
    for command, parser in {"c2st": top, **commands.choices}.items():
        positionals = [action for action in parser._actions if not action.option_strings]
        for action in parser._actions:
            if action is commands or isinstance(action, argparse._HelpAction):
                continue
            facts = {
                "action": type(action).__name__.strip("_").removesuffix("Action"),
                "type": getattr(action.type, "__name__", None),
                "nargs": action.nargs or None,
                "const": action.const,
                "default": None if action.default in (None, argparse.SUPPRESS) else str(action.default),
                "choices": action.choices and list(action.choices),
                "required": action.required or None,
            }
            for flag in action.option_strings or [f"argument {positionals.index(action) + 1}"]:
                found[f"{command} {flag}"] = {fact: value for fact, value in facts.items() if value is not None}
    return found


def run(command):
    """The exit status and the output, in a folder of small files."""
    rng = np.random.default_rng(0)
    real, good, train = np.split(rng.normal(size=(500, 16)), [200, 300])
    files = {"x": rng.normal(size=(60, 2)), "y": rng.normal(1, size=(50, 2))}
    files |= {"real": real, "good": good, "train": train, "copier": train[:100]}
    points = figure1.paper_points()
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.chdir(stack.enter_context(tempfile.TemporaryDirectory())))
        out = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        few = points[points.test == "mmd_linear"].groupby("panel").tail(1)
        stack.enter_context(mock.patch.object(figure1, "paper_points", return_value=few))
        if "ctrl-c" in command:
            stack.enter_context(mock.patch.object(cli.test, "run", side_effect=KeyboardInterrupt))
        for name, rows in files.items():
            np.save(name, rows)
        try:
            return cli.main([*command.split(), "--no-cache"]), out.getvalue()
        except SystemExit as stopped:
            return stopped.code, ""


def keys(value, prefix=""):
    if isinstance(value, list):
        return set().union(*(keys(item, f"{prefix[:-1]}[].") for item in value))
    if isinstance(value, dict):
        return set().union(*({prefix + key} | keys(item, f"{prefix}{key}.") for key, item in value.items()))
    return set()


def json_keys(command):
    return sorted(keys(json.loads(run(f"{command} --json")[1])))


def lost_names(old, new):
    return [f"{title} lost {name}" for title, names in old.items() for name in names if name not in new.get(title, ())]


def broken_calls(old, new):
    return [
        f"{title}: {change}"
        for title, written in old.items()
        for change in (changes(written, new[title]) if title in new else ["is gone"])
    ]


def parsed(written):
    """{name: (position, can be named, default)}. The names of *args and **kwargs do not matter."""
    found, positional = {}, True
    for text in written:
        if text == "/":
            found = {name: (position, False, default) for name, (position, _, default) in found.items()}
        elif text.startswith("*"):
            positional = False
            found |= {} if text == "*" else {text[: text.count("*")]: (None, False, "")}
        else:
            name, equals, default = text.partition("=")
            found[name] = len(found) if positional else None, True, default if equals else None
    return found


def without_new_fields(written, old):
    """A default that is a method may have gained fields."""
    return written and re.sub(r", (\w+=)[\w.]+", lambda field: field[0] * (field[1] in old), written)


def changes(old, new):
    old, new = parsed(old), parsed(new)
    for name, (position, named, default) in old.items():
        if name.startswith("_"):
            continue
        if name not in new:
            yield f"{name} is gone"
        elif position not in (None, new[name][0]) or named > new[name][1]:
            yield f"{name} has moved"
        elif default is not None and default != without_new_fields(new[name][2], default):
            yield f"the default of {name} is not {default}"
    # No program builds a result that needs private arguments.
    if not any(name.startswith("_") and default is None for name, (_, _, default) in old.items()):
        yield from (f"{name} is newly required" for name in new if name not in old and new[name][2] is None)


def broken_flags(old, new):
    commands = {flag.split()[0] for flag in old}
    broken = [flag for flag in new if flag not in old and flag.split()[0] in commands and new[flag].get("required")]
    for flag, facts in old.items():
        now = dict(new.get(flag, {}))
        if "choices" in facts and ("choices" not in now or set(facts["choices"]) <= set(now["choices"])):
            now["choices"] = facts["choices"]
        broken += [flag] * (now != facts)
    return broken


@pytest.fixture(scope="module")
def released():
    return json.loads((Path(__file__).parent / "fixtures/surface-0.2.json").read_text())


def unannounced(changes):
    """The changes that are not the loss of a name which the changelog gives a step for."""
    changelog = (Path(__file__).parents[1] / "CHANGELOG.md").read_text("utf-8")
    assert all(f"`{name}" in changelog for name in REMOVED)
    return [change for change in changes if not re.search(rf"\b({'|'.join(REMOVED)})(:? is gone)?$", change)]


def test_names_and_attributes_remain(released):
    assert unannounced(lost_names(released["names"], library()["names"])) == []
    for module in MODULES:
        assert all(hasattr(module, name) for name in released["names"][module.__name__])


def test_calls_mean_the_same(released):
    # A batch takes its groups from its design unless it is told otherwise, and those are of one row by default.
    # An ensemble that is not given still has 100 members, and a study 500 trials.
    assert unannounced(broken_calls(released["calls"], library()["calls"])) == [
        "c2st_jax.Batch: the default of group is not 1",
        "c2st_jax.cause_effect: the default of ensemble is not 100",
        "c2st_jax.power: the default of trials is not 500",
    ]


def test_flags_mean_the_same(released):
    now = flags()
    now["cause --ensemble"]["default"] = "100"  # as above
    assert broken_flags(released["flags"], now) == []


@pytest.mark.parametrize("command", JSON_COMMANDS)
def test_json_keeps_its_keys(command, released):
    assert set(released["json"][command]) - set(json_keys(command)) == set()


@pytest.mark.parametrize("command", STATUS_COMMANDS)
def test_exit_statuses(command, released):
    assert run(command)[0] == released["status"][command]


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        (lambda x, y, n=1, more=2, *, paired=False, rng=None, **options: 0, []),
        (lambda x, y=None, n=1, rng=None, **fields: 0, []),
        (lambda x, y, n=1, **fields: 0, ["rng is gone"]),
        (lambda x, y, n=1, *, rng=None: 0, ["** is gone"]),
        (lambda x, y, size=1, *, rng=None, **fields: 0, ["n is gone"]),
        (lambda y, x, n=1, *, rng=None, **fields: 0, ["x has moved", "y has moved"]),
        (lambda x, y, *, n=1, rng=None, **fields: 0, ["n has moved"]),
        (lambda x, /, y, n=1, *, rng=None, **fields: 0, ["x has moved"]),
        (lambda x, y, n=2, *, rng=None, **fields: 0, ["the default of n is not 1"]),
        (lambda x, y, n=1, *, rng, **fields: 0, ["the default of rng is not None"]),
        (lambda x, y, n=1, *, rng=None, level, **fields: 0, ["level is newly required"]),
    ],
)
def test_the_check_of_calls_passes_only_additions(now, expected):
    assert list(changes(parameters(lambda x, y, n=1, *, rng=None, **fields: 0), parameters(now))) == expected


def test_the_other_checks_pass_only_additions(released, monkeypatch):
    monkeypatch.setattr(cj, "__all__", [name for name in cj.__all__ if name != "power"])
    assert unannounced(lost_names(released["names"], library()["names"])) == ["c2st_jax lost power"]
    assert "c2st_jax.power: is gone" in broken_calls(released["calls"], library()["calls"])
    now = copy.deepcopy(released["flags"])
    now["cause --judge"]["choices"].append("new")
    now |= {"test --new": {"action": "Store"}, "new argument 1": {"required": True}}
    assert broken_flags(released["flags"], now) == []
    now["test --new"]["required"], now["test --seed"]["default"] = True, "1"
    now["cause --judge"]["choices"].remove("knn")
    del now["rank --n"]
    assert sorted(broken_flags(released["flags"], now)) == ["cause --judge", "rank --n", "test --new", "test --seed"]


if __name__ == "__main__":
    surface = library() | {"flags": flags(), "json": {command: json_keys(command) for command in JSON_COMMANDS}}
    surface["status"] = {command: run(command)[0] for command in STATUS_COMMANDS}
    sections = {
        name: ",\n".join(f"  {json.dumps(title)}: {json.dumps(value)}" for title, value in section.items())
        for name, section in surface.items()
    }
    print("{\n" + ",\n".join(f'"{name}": {{\n{lines}\n}}' for name, lines in sections.items()) + "\n}")
