"""Expands sizes, methods and a sweep into settings, and groups those that can share a compilation."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from c2st_jax.core import AbstractMethod, AbstractProblem, Method, Problem, Shape, field_values, suggest, with_fields
from c2st_jax.core.limits import MOST_CELLS, MOST_SETTINGS, check_limit, check_room
from c2st_jax.core.problem import HostProblem
from c2st_jax.core.rules import at_least
from c2st_jax.engine import stacking
from c2st_jax.engine.adapters import adapted_method, adapted_problem
from c2st_jax.engine.jobs import Recipe
from c2st_jax.engine.resources import Chunking

PROBLEM = "problem"
_BYTES_A_CELL = 32


@dataclasses.dataclass(frozen=True)
class Setting:
    """One row of a study's table. `swept` holds the sweep's values that apply to it."""

    label: str
    method: AbstractMethod
    problem: AbstractProblem
    shape: Shape
    swept: dict[str, Any]


def expand(
    problem: Problem,
    methods: Mapping[str, Method],
    sizes: Sequence[tuple[int, int]],
    sweep: Mapping[str, Any],
    trials: int = 1,
) -> list[Setting]:
    """Every setting, validated. A method is not repeated for a field that it lacks."""
    values = {key: _as_list(key, given) for key, given in sweep.items()}
    targets = {key: target_of(key, problem, methods) for key in sweep}
    keys_of = {label: [key for key in sweep if targets[key][0] & {label, None}] for label in methods}
    count = len(sizes) * sum(math.prod(len(values[key]) for key in keys) for keys in keys_of.values())
    check_limit("This study", count, "settings", MOST_SETTINGS, "Sweep fewer values, or split the study.")
    check_trials(count, trials)
    feature_counts: dict[Hashable, int] = {}
    settings = []
    for label, method in methods.items():
        keys = keys_of[label]
        if len({(None in targets[key][0], targets[key][1]) for key in keys}) < len(keys):
            raise ValueError(f"Two keys of the sweep set the same field for {label!r}: {keys}. Keep one.")
        for (n, m), *point in itertools.product(sizes, *(values[key] for key in keys)):
            swept = dict(zip(keys, point, strict=True))
            of_problem, of_method = (
                {targets[key][1]: swept[key] for key in keys if owner in targets[key][0]} for owner in (None, label)
            )
            new_problem = adapted_problem(with_fields(problem, of_problem))
            new_method = adapted_method(with_fields(method, of_method))
            new_problem.validate(n, m)
            kind = _problem_kind(new_problem), n, m
            if kind not in feature_counts:
                feature_counts[kind] = new_problem.feature_count(n, m)
            shape = Shape(n, m, feature_counts[kind])
            new_method.validate(shape)
            settings.append(Setting(label, new_method, new_problem, shape, swept))
    return settings


def check_trials(settings: int, trials: int) -> None:
    at_least(1, MOST_CELLS).check("trials", trials)
    advice = "Use fewer trials or settings, or split the study."
    check_limit(f"A study of {settings:,} settings", settings * int(trials), "trials in all", MOST_CELLS, advice)
    check_room("The results of this study", _BYTES_A_CELL * settings * int(trials), advice)


def _as_list(key: str, given: Any) -> list[Any]:
    is_list = isinstance(given, Iterable) and not isinstance(given, str)
    check_limit(f"sweep[{key!r}]", operator.length_hint(given), "values", MOST_SETTINGS, "Sweep fewer.")
    values = list(itertools.islice(given, MOST_SETTINGS + 1)) if is_list else []  # a generator may be endless
    if not values:
        raise ValueError(f"sweep[{key!r}] must be a list of at least one value; got {given!r}.")
    return [value.item() if getattr(value, "ndim", None) == 0 else value for value in values]


def target_of(
    key: str, problem: Problem, methods: Mapping[str, Method], subject: str = "The sweep's "
) -> tuple[set[str | None], str]:
    """The labels whose methods a key sets (None for the problem), and the field. `subject` starts an error."""
    owner, _, field = str(key).rpartition(".")
    labels: set[str | None] = {
        label for label, method in methods.items() if owner in ("", label) and field in field_values(method)
    }
    if owner in ("", PROBLEM) and field in field_values(problem):
        if labels:
            raise ValueError(
                f"{subject}{key!r} is a field of both the problem and a method. "
                f"Write '{PROBLEM}.{field}' or '{next(iter(labels))}.{field}'."
            )
        return {None}, field
    if labels:
        return labels, field
    if key in ("n", "m"):
        raise ValueError(f"Sizes are not swept. Give a list as {key}= instead.")
    valid = [*field_values(problem)]
    valid += [f"{label}.{name}" for label, method in methods.items() for name in field_values(method)]
    raise ValueError(f"{subject}{key!r} is no field of the problem or the methods. {suggest(str(key), valid)}")


def _problem_kind(problem: AbstractProblem) -> Hashable:
    """Equal for problems that one sampler can draw together."""
    if isinstance(problem, HostProblem):  # nothing is compiled, and any parameter may change the shape
        return id(problem)
    leaves, structure = stacking.flatten(problem)
    return structure, *(stacking.Opaque(leaf) for leaf in leaves if np.ndim(leaf))


def job_groups(settings: Sequence[Setting], cpu: bool) -> list[list[int]]:
    """The indices of settings that can share a chunk: they differ only in traced numbers.

    On an accelerator those include the sizes, within one capacity.
    """
    groups: dict[Hashable, list[int]] = {}
    for index, setting in enumerate(settings):
        method, problem, shape = setting.method, setting.problem, setting.shape
        one_size = cpu or method.exact_sizes or problem.exact_sizes or isinstance(problem, HostProblem)
        leaves, structure = stacking.flatten(method)
        key = structure, tuple(map(np.shape, leaves)), shape if one_size else shape.filled(cpu), _problem_kind(problem)
        groups.setdefault(key, []).append(index)
    return list(groups.values())


def recipe_for(settings: Sequence[Setting], seed: int, chunking: Chunking, keep: tuple[str, ...], cpu: bool) -> Recipe:
    methods, problems, shapes = zip(*((s.method, s.problem, s.shape) for s in settings), strict=True)
    return Recipe(methods, problems, shapes, seed, chunking, keep, cpu)


def reported_details(setting: Setting) -> set[str]:
    """The details of a setting's method that are arrays, and so can be kept."""
    n, m, d, _ = setting.shape
    data = (jax.ShapeDtypeStruct((rows, d), np.float32) for rows in (n, m))
    with jax.disable_jit(False):
        outcome = jax.eval_shape(lambda x, y: setting.method(jax.random.key(0), x, y), *data)
    details = outcome.details if isinstance(outcome.details, dict) else {"details": outcome.details}
    return {name for name, value in details.items() if isinstance(value, jax.ShapeDtypeStruct)}


def check_kept(settings: Sequence[Setting], keep: Sequence[str]) -> None:
    """Raise unless each name is a detail of some method. Methods that lack it keep nothing."""
    if not keep:
        return
    valid: set[str] = set()
    for group in job_groups(settings, cpu=False):
        valid |= reported_details(settings[group[0]])
        if valid.issuperset(keep):
            return
    unknown = next(name for name in keep if name not in valid)
    raise ValueError(f"keep names {unknown!r}, which no method reports. {suggest(unknown, sorted(valid))}")
