"""Users live in `help()`, so everything public says what it takes, what it gives, and how to call it."""

import dataclasses
import functools
import inspect
import re

import pytest

import c2st_jax as cj

MODULES = cj, cj.methods, cj.problems
PUBLIC = {name: value for module in MODULES for name in module.__all__ if callable(value := getattr(module, name))}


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
    parameters = [parameter for name, parameter in signature.parameters.items() if name not in ("self", "cls")]
    if described(function, "Args") != [parameter.name for parameter in parameters]:
        yield "its Args are not its parameters"
    if not text or ("Returns:" in text) == (signature.return_annotation in (None, "None")):
        yield "its Returns do not match its annotation"
    # A field's default stands in for a value of any type, so type checkers need these two to return Any.
    if re.search(r"\bAny\b", str(signature)) and function not in (cj.static, cj.traced):
        yield "its signature has Any"


def faults_of_class(cls):
    documented = {name for base in cls.__mro__ if base in PUBLIC.values() for name in described(base, "Attributes")}
    yield from (f"{name} is not in its Attributes" for name in field_names(cls) if name not in documented)
    for name in described(cls, "Attributes"):
        if name not in field_names(cls) and not hasattr(cls, name):
            yield f"{name} is in its Attributes, but does not exist"
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        if re.search(r"\bAny\b", str(field.type)) and field.name not in ("details", *filter(is_private, [field.name])):
            yield f"{field.name} is Any"
    for name, member in own_members(cls).items():
        if isinstance(member, property | functools.cached_property):
            yield from [f"{name} has no docstring"] * (not member.__doc__)
        else:
            yield from (f"{name}: {fault}" for fault in faults_of_function(getattr(cls, name)))


def is_private(name):
    return name.startswith("_")


def faults(value):
    yield from faults_of_class(value) if inspect.isclass(value) else faults_of_function(value)
    if "Examples:" not in value.__doc__ or ">>>" not in value.__doc__:
        yield "it has no example"


@pytest.mark.parametrize("name", PUBLIC)
def test_it_is_documented_and_typed(name):
    assert list(faults(PUBLIC[name])) == []


def test_the_check_finds_each_kind_of_fault():
    def function(x: "Any", y: int) -> int:  # noqa: F821
        """Adds.

        Args:
            x: a number.
        """

    assert len(list(faults(function))) == 4
