"""Expands problems, methods, sizes and a sweep into settings, and groups those that can share a compilation."""

import contextlib
import dataclasses
import itertools
import math
import numbers
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, cast

import jax
import numpy as np

from c2st_jax.core.arguments import Sweep
from c2st_jax.core.batch import Shape
from c2st_jax.core.designs import INDEPENDENT
from c2st_jax.core.errors import naming, warn
from c2st_jax.core.fields import at_least, settable_values, suggest, with_fields
from c2st_jax.core.limits import MOST_CELLS, MOST_SETTINGS, check_limit, check_room
from c2st_jax.core.method import AbstractMethod, HostMethod, Method
from c2st_jax.core.problem import AbstractProblem, HostProblem, Problem
from c2st_jax.engine import stacking
from c2st_jax.engine.adapters import adapted_problem
from c2st_jax.engine.chunks import chunk_function
from c2st_jax.engine.devices import Chunking, without_mesh
from c2st_jax.engine.execution import Recipe
from c2st_jax.engine.reports import KeepableOutcomes
from c2st_jax.inference.choice import for_row_shape, takes_shaped_rows
from c2st_jax.inference.run import set_up

PROBLEM = "problem"
_BYTES_A_CELL = 32
# A sweep that has been checked has the values of each key, to be crossed, or else the keys and values of each setting.
CheckedSweep = Mapping[str, Sequence[object]] | Sequence[Mapping[str, object]]


@dataclasses.dataclass(frozen=True)
class Setting:
    """One row of a study's table, with the sweep's values that apply to it. A study's only problem has no label."""

    label: str
    method: AbstractMethod
    problem: AbstractProblem
    shape: Shape
    swept: dict[str, object]
    problem_label: str | None = None

    @property
    def sizes(self) -> dict[str, int]:
        """n and m as they were asked for. With several samples, m is the size of each after the first."""
        return {"n": self.shape.n, "m": self.shape.design.sizes(self.shape.n, self.shape.m)[-1]}


class ProblemWithMethods(NamedTuple):
    """A problem, and by label the methods that run on it, which have been set to suit its data."""

    problem: Problem
    methods: Mapping[str, Method]


class Target(NamedTuple):
    """The labels of the methods, or else of the problems, in which a key of the sweep sets a field."""

    methods: set[str]
    problems: set[str | None]
    field: str


def expand(
    problem: Problem, methods: Mapping[str, Method], sizes: Sequence[tuple[int, int]], sweep: CheckedSweep
) -> list[Setting]:
    """Return the settings of `expand_all` for one problem."""
    return expand_all({None: ProblemWithMethods(problem, methods)}, sizes, sweep)


def expand_all(
    cases: Mapping[str | None, ProblemWithMethods],
    sizes: Sequence[tuple[int, int]],
    sweep: CheckedSweep,
    trials: int = 1,
) -> list[Setting]:
    """Return every setting, validated. Neither a method nor a problem is repeated for a field that it lacks."""
    problems = {name: case.problem for name, case in cases.items()}
    methods = next(iter(cases.values())).methods
    targets = {key: target_of(key, problems, methods) for key in keys_of(sweep)}
    own_keys = {
        (label, name): [key for key, target in targets.items() if label in target.methods or name in target.problems]
        for label, name in itertools.product(methods, problems)
    }
    if isinstance(sweep, Mapping):
        count = len(sizes) * sum(math.prod(len(sweep[key]) for key in keys) for keys in own_keys.values())
    else:
        count = len(sizes) * sum(len(sweep) if keys else 1 for keys in own_keys.values())
    check_limit("This study", count, "settings", MOST_SETTINGS, "Sweep fewer values, or split the study.")
    check_trials(count, trials)
    feature_counts: dict[Hashable, int] = {}
    shapes: dict[Shape, Shape] = {}
    settings = []
    for (label, name), keys in own_keys.items():
        if len({(bool(targets[key].problems), targets[key].field) for key in keys}) < len(keys):
            raise ValueError(f"Two keys of the sweep set the same field for {label!r}: {keys}. Keep one.")
        owners = {key: problems[name] if targets[key].problems else cases[name].methods[label] for key in keys}
        unswept = {key: settable_values(owner)[targets[key].field] for key, owner in owners.items()}
        for (n, m), swept in itertools.product(sizes, _points(sweep, unswept)):
            problem_fields = {targets[key].field: swept[key] for key in keys if targets[key].problems}
            method_fields = {targets[key].field: swept[key] for key in keys if targets[key].methods}
            with naming("" if name is None else f"On the problem {name!r}: "):
                problem = adapted_problem(with_fields(problems[name], problem_fields))
                shape = _shape_of(problem, n, m, feature_counts)
                shape = shapes.setdefault(shape, shape)  # Settings of one shape share its design's arrays.
                given = with_fields(cases[name].methods[label], method_fields)
                method = set_up(_for_rows_of(given, problem, n, m), shape)
            settings.append(Setting(label, method, problem, shape, swept, name))
    return settings


def _shape_of(problem: AbstractProblem, n: int, m: int, feature_counts: dict[Hashable, int]) -> Shape:
    problem.validate(n, m)
    kind = _problem_kind(problem), n, m
    if kind not in feature_counts:  # Counting may trace the problem, so it is done once for each kind.
        feature_counts[kind] = problem.feature_count(n, m)
    design = problem.drawn_as(n, m)
    return Shape(n, sum(design.sizes(n, m)[1:]), feature_counts[kind], design=design)


def _for_rows_of(method: Method, problem: AbstractProblem, n: int, m: int) -> Method:
    """Tell a method's network the shape of the rows that the problem draws, if they are no vectors."""
    if not takes_shaped_rows(method):
        return method
    row_shape = problem.row_shape(n, m)
    return for_row_shape(method, row_shape) if len(row_shape) > 1 else method


def check_trials(settings: int, trials: int) -> None:
    at_least(1, MOST_CELLS).check("trials", trials)
    advice = "Use fewer trials or settings, or split the study."
    check_limit(f"A study of {settings:,} settings", settings * int(trials), "trials in all", MOST_CELLS, advice)
    check_room("The results of this study", _BYTES_A_CELL * settings * int(trials), advice)


def checked_sweep(given: Sweep | None) -> CheckedSweep:
    """Return a user's sweep with its values in lists, and NumPy's scalars as Python's."""
    if given is None or hasattr(given, "keys"):
        crossed = {} if given is None else dict(cast(Mapping[str, object], given))
        return {key: [*map(_plain, _as_list(f"sweep[{key!r}]", values))] for key, values in crossed.items()}
    settings = []
    for setting in _as_list("sweep", given):
        if not isinstance(setting, Mapping):
            raise TypeError(f"sweep must be {{field: values}}, or a list of {{field: value}}; it holds {setting!r}.")
        settings.append({key: _plain(value) for key, value in setting.items()})
    return settings


def _as_list(name: str, given: object) -> list[object]:
    check_limit(name, operator.length_hint(given), "values", MOST_SETTINGS, "Sweep fewer.")
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else ()
    values = list(itertools.islice(items, MOST_SETTINGS + 1))  # A generator may be endless.
    if not values:
        raise ValueError(f"{name} must be a list of at least one value; got {given!r}.")
    return values


def _plain(value: object) -> object:
    return cast(np.ndarray, value).item() if getattr(value, "ndim", None) == 0 else value


def keys_of(sweep: CheckedSweep) -> list[str]:
    return list(sweep if isinstance(sweep, Mapping) else dict.fromkeys(itertools.chain.from_iterable(sweep)))


def only_keys(sweep: CheckedSweep, keys: Sequence[str]) -> CheckedSweep:
    """Return the part of the sweep that sets these keys."""
    if isinstance(sweep, Mapping):
        return {key: sweep[key] for key in keys}
    return [{key: setting[key] for key in keys if key in setting} for setting in sweep]


def _points(sweep: CheckedSweep, unswept: dict[str, object]) -> list[dict[str, object]]:
    """Return the values that the sweep gives the keys of `unswept`, for each setting of one method and problem.

    A listed setting that lacks a key keeps its `unswept` value. Those that differ only in other keys run once.
    """
    if isinstance(sweep, Mapping):
        return [dict(zip(unswept, point, strict=True)) for point in itertools.product(*(sweep[key] for key in unswept))]
    points: dict[Hashable, dict[str, object]] = {}
    for setting in sweep:
        point = {key: setting.get(key, value) for key, value in unswept.items()}
        points.setdefault(tuple(map(_identity, point.values())), point)
    return list(points.values())


def _identity(value: object) -> Hashable:
    """Plain values are the same if they are equal and of one type. Anything else is only the same as itself."""
    if isinstance(value, tuple | list):
        return tuple(map(_identity, value))
    return repr(value) if isinstance(value, numbers.Real | str | None) else stacking.Opaque(value)


def target_of(
    key: str, problems: Mapping[str | None, Problem], methods: Mapping[str, Method], subject: str = "The sweep's "
) -> Target:
    """Find what a key such as "shift" or "c2st_nn.epochs" sets. An error starts with the words of `subject`."""
    owner, _, field = str(key).rpartition(".")
    labels = {label for label, method in methods.items() if owner in ("", label) and field in settable_values(method)}
    names = {name for name in problems if owner in ("", PROBLEM, name) and field in settable_values(problems[name])}
    if labels and names:
        raise ValueError(
            f"{subject}{key!r} is a field of both the problem and a method. "
            f"Write '{PROBLEM}.{field}' or '{min(labels)}.{field}'."
        )
    if labels or names:
        return Target(labels, names, field)
    if key in ("n", "m"):
        raise ValueError(f"Sizes are not swept. Give a list as {key}= instead.")
    valid = list(dict.fromkeys(name for problem in problems.values() for name in settable_values(problem)))
    valid += [f"{label}.{name}" for label, method in methods.items() for name in settable_values(method)]
    raise ValueError(f"{subject}{key!r} is no field of the problem or the methods. {suggest(str(key), valid)}")


def keys_told_by_type(settings: Sequence[Setting]) -> set[str]:
    """Return the keys of the sweep that have equal values of different types, such as 1, 1.0 and True."""
    types = defaultdict(set)
    for setting in settings:
        for key, value in setting.swept.items():
            if isinstance(value, numbers.Real | tuple | frozenset):
                with contextlib.suppress(TypeError):  # A tuple that holds an array has no hash.
                    types[key, value].add(repr(value))
    return {key for (key, _), spellings in types.items() if len(spellings) > 1}


def _problem_kind(problem: AbstractProblem) -> Hashable:
    """Return a key that is equal for problems which one sampler can draw together."""
    if isinstance(problem, HostProblem):  # Nothing is compiled, and any parameter may change the shape.
        return id(problem)
    leaves, structure = stacking.flatten(problem)
    return structure, stacking.leaf_kinds(leaves), *(stacking.Opaque(leaf) for leaf in leaves if np.ndim(leaf))


def job_groups(settings: Sequence[Setting], cpu: bool) -> list[list[int]]:
    """Group the indices of settings that differ only in traced numbers, as sizes of one capacity are off the CPU."""
    groups: dict[Hashable, list[int]] = {}
    for index, setting in enumerate(settings):
        method, problem, shape = setting.method, setting.problem, setting.shape
        one_size = cpu or method.exact_sizes or problem.exact_sizes or isinstance(problem, HostProblem)
        leaves, structure = stacking.flatten(method)
        key = structure, stacking.leaf_kinds(leaves), shape if one_size else shape.filled(cpu), _problem_kind(problem)
        groups.setdefault(index if isinstance(method, HostMethod) else key, []).append(index)
    return list(groups.values())


def recipe_for(settings: Sequence[Setting], seed: int, chunking: Chunking, keep: tuple[str, ...], cpu: bool) -> Recipe:
    methods, problems, shapes = zip(*((s.method, s.problem, s.shape) for s in settings), strict=True)
    return Recipe(methods, problems, shapes, seed, chunking, keep, cpu)


def reported_details(method: AbstractMethod, shape: Shape) -> set[str]:
    """Return the details that a method reports for this design as arrays, and that can therefore be kept."""
    if isinstance(method, HostMethod):
        return set(method.blank_details)
    function, arguments = chunk_function(method, shape, KeepableOutcomes())
    with jax.disable_jit(False), without_mesh():
        return set(jax.eval_shape(lambda *given: function(*given), *arguments).details)


def check_kept(settings: Sequence[Setting], keep: Sequence[str]) -> None:
    """Raise unless each name is a detail of some method. Methods that lack it keep nothing."""
    if not keep:
        return
    valid: set[str] = set()
    firsts = [settings[group[0]] for group in job_groups(settings, cpu=False)]
    for setting in firsts:
        valid |= reported_details(setting.method, setting.shape)
        if valid.issuperset(keep):
            return
    lacking = [name for name in keep if name not in valid]
    for setting in firsts:
        if not setting.shape.design.exchangeable and INDEPENDENT.kind in setting.method.schemes:
            valid |= reported_details(setting.method, dataclasses.replace(setting.shape, design=INDEPENDENT))
    if unknown := [name for name in keep if name not in valid]:
        raise ValueError(f"keep names {unknown[0]!r}, which no method reports. {suggest(unknown[0], sorted(valid))}")
    warn(f"keep names {lacking[0]!r}, which the methods report only for two independent samples, so it is not kept.")
