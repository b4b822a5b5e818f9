"""Expands sizes, methods and a sweep into settings, and groups those that can share a compilation."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from c2st_jax.core import Shape, field_values, hook, suggest, with_fields
from c2st_jax.engine import stacking
from c2st_jax.engine.sources import feature_count

PROBLEM = "problem"


@dataclasses.dataclass(frozen=True)
class Setting:
    """One row of a study's table. `swept` holds the sweep's values that apply to it."""

    label: str
    method: Any
    problem: Any
    shape: Shape
    swept: dict[str, Any]


def expand(
    problem: Any, methods: Mapping[str, Any], sizes: Sequence[tuple[int, int]], sweep: Mapping[str, Any]
) -> list[Setting]:
    """Every setting, validated. A method is not repeated for a field that it lacks."""
    values = {key: _as_list(key, given) for key, given in sweep.items()}
    targets = {key: target_of(key, problem, methods) for key in sweep}
    feature_counts: dict[Hashable, int] = {}
    settings = []
    for label, method in methods.items():
        keys = [key for key in sweep if targets[key][0] & {label, None}]
        if len({(None in targets[key][0], targets[key][1]) for key in keys}) < len(keys):
            raise ValueError(f"Two keys of the sweep set the same field for {label!r}: {keys}. Keep one.")
        for (n, m), *point in itertools.product(sizes, *(values[key] for key in keys)):
            swept = dict(zip(keys, point, strict=True))
            new_problem, new_method = (
                with_fields(node, {targets[key][1]: swept[key] for key in keys if owner in targets[key][0]})
                for node, owner in ((problem, None), (method, label))
            )
            if hook(new_problem, "validate"):
                new_problem.validate(n, m)
            kind = _problem_kind(new_problem), n, m
            if kind not in feature_counts:
                feature_counts[kind] = feature_count(new_problem, n, m)
            shape = Shape(n, m, feature_counts[kind])
            if hook(new_method, "validate"):
                new_method.validate(shape)
            settings.append(Setting(label, new_method, new_problem, shape, swept))
    return settings


def _as_list(key: str, given: Any) -> list[Any]:
    values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else []
    if not values:
        raise ValueError(f"sweep[{key!r}] must be a list of at least one value; got {given!r}.")
    return [value.item() if getattr(value, "ndim", None) == 0 else value for value in values]


def target_of(key: str, problem: Any, methods: Mapping[str, Any]) -> tuple[set[str | None], str]:
    """The labels whose methods a key sets (None for the problem), and the field."""
    owner, _, field = str(key).rpartition(".")
    labels: set[str | None] = {
        label for label, method in methods.items() if owner in ("", label) and field in field_values(method)
    }
    if owner in ("", PROBLEM) and field in field_values(problem):
        if labels:
            raise ValueError(
                f"The sweep's {key!r} is a field of both the problem and a method. "
                f"Write '{PROBLEM}.{field}' or '{next(iter(labels))}.{field}'."
            )
        return {None}, field
    if labels:
        return labels, field
    if key in ("n", "m"):
        raise ValueError(f"Sizes are not swept. Give a list as {key}= instead.")
    valid = [*field_values(problem)]
    valid += [f"{label}.{name}" for label, method in methods.items() for name in field_values(method)]
    raise ValueError(f"The sweep's {key!r} is no field of the problem or the methods. {suggest(str(key), valid)}")


def _problem_kind(problem: Any) -> Hashable:
    """Equal for problems that one sampler can draw together."""
    if hook(problem, "sample_on_host"):  # nothing is compiled, and any parameter may change the shape
        return id(problem)
    leaves, structure = stacking.flatten(problem)
    return structure, *(stacking.Opaque(leaf) for leaf in leaves if np.ndim(leaf))


def compile_groups(settings: Sequence[Setting]) -> list[list[int]]:
    """The indices of settings that differ only in traced numbers."""
    groups: dict[Hashable, list[int]] = {}
    for index, setting in enumerate(settings):
        leaves, structure = stacking.flatten(setting.method)
        key = structure, tuple(map(np.shape, leaves)), setting.shape, _problem_kind(setting.problem)
        groups.setdefault(key, []).append(index)
    return list(groups.values())


def reported_details(setting: Setting) -> set[str]:
    """The details of a setting's method that are arrays, and so can be kept."""
    n, m, d, _ = setting.shape
    data = (jax.ShapeDtypeStruct((rows, d), np.float32) for rows in (n, m))
    outcome = jax.eval_shape(lambda x, y: setting.method(jax.random.key(0), x, y), *data)
    details = outcome.details if isinstance(outcome.details, dict) else {"details": outcome.details}
    return {name for name, value in details.items() if isinstance(value, jax.ShapeDtypeStruct)}


def check_kept(settings: Sequence[Setting], keep: Sequence[str]) -> None:
    """Raise unless each name is a detail of some method. Methods that lack it keep nothing."""
    if not keep:
        return
    valid: set[str] = set()
    for group in compile_groups(settings):
        valid |= reported_details(settings[group[0]])
        if valid.issuperset(keep):
            return
    unknown = next(name for name in keep if name not in valid)
    raise ValueError(f"keep names {unknown!r}, which no method reports. {suggest(unknown, sorted(valid))}")
