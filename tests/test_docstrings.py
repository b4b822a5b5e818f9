"""Users live in `help()`, so everything public says what it takes, what it gives, and how to call it."""

import collections
import dataclasses
import functools
import inspect
import re
import typing
from pathlib import Path

import pytest

import c2st_jax as cj

MODULES = cj, cj.methods, cj.problems
PUBLIC = {name: value for module in MODULES for name in module.__all__ if callable(value := getattr(module, name))}
# These stand in for a field's value.
TAKE_ANY_TYPE = cj.static, cj.traced


def own_members(cls):
    """Methods and properties. Those of built-in methods and problems are described by their abstract classes."""
    if cls.__name__ not in cj.__all__:
        return {}
    found = {}
    for base in reversed(cls.__mro__):
        for name, value in vars(base).items() if base.__module__.startswith("c2st_jax") else ():
            is_code = inspect.isfunction(value) or isinstance(value, property | functools.cached_property | classmethod)
            if is_code and not name.startswith("_"):
                found[name] = value
    return found


def field_names(cls):
    names = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    return [name for name in getattr(cls, "_fields", names) if not name.startswith("_")]


def described(value, section):
    found = re.search(rf"^{section}:\n((?: {{4}}.*\n?)+)", inspect.getdoc(value) or "", re.MULTILINE)
    return re.findall(r"^ {4}\**(\w+):", found[1], re.MULTILINE) if found else []


def faults_of_function(function):
    signature, text = inspect.signature(function), inspect.getdoc(function) or ""
    parameters = [parameter for name, parameter in signature.parameters.items() if name != "self"]
    if described(function, "Args") != [parameter.name for parameter in parameters]:
        yield "its Args are not its parameters"
    if not text or ("Returns:" in text) == (signature.return_annotation in (None, "None")):
        yield "its Returns do not match its annotation"
    if has_any(signature) and function not in TAKE_ANY_TYPE:
        yield "its signature has Any"


def faults_of_class(cls):
    documented = {name for base in cls.__mro__ if base in PUBLIC.values() for name in described(base, "Attributes")}
    yield from (f"{name} is not in its Attributes" for name in field_names(cls) if name not in documented)
    for name in described(cls, "Attributes"):
        if name not in field_names(cls) and not hasattr(cls, name):
            yield f"{name} is in its Attributes, but does not exist"
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        if field.name in field_names(cls) and field.name != "details" and has_any(field.type):
            yield f"{field.name} is Any"
    for name, member in own_members(cls).items():
        if isinstance(member, property | functools.cached_property):
            yield from [f"{name} has no docstring"] * (not member.__doc__)
        else:
            yield from (f"{name}: {fault}" for fault in faults_of_function(getattr(cls, name)))


def has_any(annotated):
    """Details are a dict of values of many types."""
    return bool(re.search(r"\bAny\b", str(annotated).replace("dict[str, typing.Any]", "")))


def faults(value):
    yield from faults_of_class(value) if inspect.isclass(value) else faults_of_function(value)
    if "Examples:" not in value.__doc__ or ">>>" not in value.__doc__:
        yield "it has no example"


@pytest.mark.parametrize("name", PUBLIC)
def test_it_is_documented_and_typed(name):
    assert list(faults(PUBLIC[name])) == []


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if inspect.isfunction(value)])
def test_a_functions_annotations_resolve_at_run_time(name):
    assert typing.get_type_hints(PUBLIC[name]).keys() == {*inspect.signature(PUBLIC[name]).parameters, "return"}


def test_the_reference_lists_each_name_once():
    pages = (Path(__file__).parents[1] / "docs" / "reference").glob("*.md")
    listed = [name for page in pages for name in re.findall(r"^::: .*\.(\w+)$", page.read_text(), re.MULTILINE)]
    of_kit = [name for name in cj.kit.__all__ if name not in PUBLIC and callable(getattr(cj.kit, name))]
    assert sorted(listed) == sorted({*PUBLIC, *of_kit} - {"Count", "Between", "Details", "PyTree"})
    assert all(inspect.getdoc(getattr(cj.kit, name)) for name in of_kit if name not in ("Between", "Details", "PyTree"))


def test_the_check_finds_each_kind_of_fault():
    def function(x: "Any", y: int) -> int:  # noqa: F821
        """Adds.

        Args:
            x: a number.
        """

    assert len(list(faults(function))) == 4


def test_no_class_name_is_used_twice():
    sources = [path.read_text("utf-8") for path in Path(cj.__file__).parent.rglob("*.py")]
    names = collections.Counter(name for text in sources for name in re.findall(r"^class _?(\w+)", text, re.MULTILINE))
    assert len(names) > 100
    assert [name for name, count in names.items() if count > 1] == []
