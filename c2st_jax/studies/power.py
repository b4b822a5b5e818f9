"""`power` checks what a user asks for, expands it into settings, and runs those as a study."""

from __future__ import annotations

import dataclasses
import operator
import os
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from c2st_jax.core.arguments import DaskClient, Methods, Problems, Sizes, Sweep
from c2st_jax.core.fields import LEVEL, at_least
from c2st_jax.core.limits import MOST_ROWS, MOST_SETTINGS, check_limit
from c2st_jax.core.method import Method
from c2st_jax.core.problem import Problem
from c2st_jax.core.random import Seed
from c2st_jax.core.values import snapshot
from c2st_jax.data.samples import as_joint_sample, as_samples
from c2st_jax.data.tables import flatten_rows
from c2st_jax.engine.adapters import adapted_problem
from c2st_jax.engine.execution import Execution
from c2st_jax.inference.choice import DEFAULT_METHOD, as_labelled, for_row_shape, suited_to
from c2st_jax.problems import JointResample, Resample
from c2st_jax.studies import grid, stopping
from c2st_jax.studies.grid import PROBLEM, ProblemWithMethods, Setting
from c2st_jax.studies.running import Experiment
from c2st_jax.studies.study import Study

_USUAL_TRIALS = 500
_TABLE_COLUMNS = {"method", "n", "m", "trials", "failed", "rejections", "power", "ci_low", "ci_high"}


def power(
    problem: Problems,
    methods: Methods = DEFAULT_METHOD,
    *,
    n: Sizes,
    m: Sizes | None = None,
    sweep: Sweep | None = None,
    trials: int | None = None,
    precision: float | None = None,
    alpha: float = 0.05,
    rng: Seed = None,
    checkpoint: str | os.PathLike[str] | None = None,
    executor: DaskClient | None = None,
    progress: bool = True,
    keep: Sequence[str] | str = (),
    workers: int | None = None,
    chunk_size: int | None = None,
    memory_limit: float | None = None,
) -> Study:
    """Estimate how often each method rejects on a problem: its power, or on a null problem its type-I error.

    Every trial draws two fresh samples, and all the methods and settings see the same draws. Trials run together, on
    every core or device. On a problem of two variables, such as `Dependence`, each method runs as in
    `independence_test`.

    Args:
        problem: one of `c2st_jax.problems`, or any object with `sample(key, n, m)`. A list of them, or
            {label: problem}, adds the column "problem".
        methods: a name, a method object, a scikit-learn classifier, a list of them, or {label: method}.
        n: the rows of x before any split, or a list of such sizes.
        m: the rows of y; by default n. A list is read side by side with that of n. Two variables have no m.
        sweep: {field: values}, crossed with each other and with the sizes. "df" is a field of every problem
            or method that has it; "c2st_nn.learning_rate" is a field of the one with that label. Or a list of
            {field: value}, to run just those settings, as for a random search.
        trials: draws at each setting; by default 500. A trial's draws depend on the seed and its number alone.
        precision: run each setting until its 95% interval lies within this of its rate, so that rates near 0 or 1
            stop early. `trials`, if given, is then the most to run.
        alpha: the level. A trial rejects when its p-value is at most this.
        rng: anything that `numpy.random.default_rng` takes. The seed used is kept on the study. With
            None, a checkpoint's seed is used.
        checkpoint: a folder in which finished trials are saved. A rerun skips them, and more trials or
            settings extend the study. A folder that holds another seed, problem or method is refused.
        executor: a `dask.distributed.Client`, to run on its cluster and not on this machine.
        progress: whether to show a progress bar.
        keep: names of details to keep for each trial, such as "locations".
        workers: how many chunks of trials run at once; by default one for each core or device.
        chunk_size: trials in a chunk; by default what suits the cache or the accelerator's memory.
        memory_limit: the bytes that the run may use; by default the device's.

    Returns:
        A `Study`, with every p-value. Its `table` has the rejection rates, and `plot()` draws them.

    Examples:
        >>> import c2st_jax as cj
        >>> sweep = {"shift": [0.0, 2.0]}
        >>> study = cj.power(cj.problems.MeanShift(), "ks", n=50, sweep=sweep, trials=200, rng=0, progress=False)
        >>> level, power = study.table.power
        >>> level < 0.1, power
        (True, 1.0)
    """
    LEVEL.check("alpha", alpha)
    if precision is not None:
        stopping.PRECISION.check("precision", precision)
        precision = float(precision)
    if trials is None:
        trials = _USUAL_TRIALS if precision is None else stopping.most_trials(precision)
    sweep = grid.checked_sweep(sweep)
    keys = grid.keys_of(sweep)
    keep = (keep,) if isinstance(keep, str) else tuple(keep)
    execution = Execution(workers, chunk_size, memory_limit, progress)
    labelled = as_labelled(methods)
    problems = labelled_problems(problem)
    cases, encoded = {}, False
    for name, given in problems.items():
        cases[name], encoded = with_checked_data(given, labelled)
    settings = grid.expand_all(cases, paired_sizes(n, m), sweep, trials)
    grid.check_kept(settings, keep)
    named = () if None in problems else (PROBLEM,)
    problem_keys = (*named, *(key for key in keys if grid.target_of(key, problems, labelled).problems))
    table = settings_table(settings, named, keys)
    experiment = Experiment(settings, table, problem_keys, keep, execution, encoded=encoded and not named)
    return Study(**experiment.run(trials, float(alpha), rng, checkpoint, executor, precision))


def labelled_problems(given: Problems) -> dict[str | None, Problem]:
    """Return the problems by their labels. One that comes alone has none."""
    if not isinstance(given, Mapping | list | tuple) or hasattr(given, "sample"):
        return {None: given}  # type: ignore[dict-item]
    if not given:
        raise ValueError("problem is empty. Give at least one.")
    problems = list(given.values() if isinstance(given, Mapping) else given)
    labels = list(map(str, given)) if isinstance(given, Mapping) else [type(problem).__name__ for problem in given]
    for problem in problems:
        adapted_problem(problem)  # This refuses whatever is no problem.
    if len(set(labels)) < len(labels):
        raise ValueError(f"Two problems have the same label in {labels}. Name them with a dict {{label: problem}}.")
    return dict(zip(labels, problems, strict=True))


def paired_sizes(n: Sizes, m: Sizes | None) -> list[tuple[int, int]]:
    ns = _checked_sizes("n", n)
    ms = ns if m is None else _checked_sizes("m", m)
    if len(ns) != len(ms) and 1 not in (len(ns), len(ms)):
        raise ValueError(f"n has {len(ns)} sizes and m has {len(ms)}. Give one m, or one for each n.")
    return [(int(x_rows), int(y_rows)) for x_rows, y_rows in np.broadcast(ns, ms)]


def _checked_sizes(name: str, given: Sizes) -> list[int]:
    check_limit(name, operator.length_hint(given), "sizes", MOST_SETTINGS, "Give fewer.")
    sizes = np.ravel(np.asarray(given, object)).tolist()
    for size in sizes or [sizes]:  # An empty list is refused as no integer.
        at_least(1, MOST_ROWS).check(name, size)
    return sizes


def with_checked_data(problem: Problem, methods: Mapping[str, Method]) -> tuple[ProblemWithMethods, bool]:
    """Make a user's data into arrays as a single test would, and suit the methods to them.

    The flag says whether the arrays are this package's encoding of the data, and not the numbers as they were given.
    """
    if isinstance(problem, type):
        raise TypeError(f"problem must be an instance. Write {problem.__name__}() in place of {problem.__name__}.")
    checked: Resample | JointResample
    if isinstance(problem, JointResample):
        samples = as_joint_sample(problem.x, problem.y, "propagate", independent=True)
        cut = samples.design.second_variable
        checked = dataclasses.replace(problem, x=samples.x[:, :cut], y=samples.x[:, cut:])
    elif isinstance(problem, Resample):
        has_y = problem.y is not None
        y = problem.y if has_y else problem.x
        given, row_shape = flatten_rows([problem.x, y])
        if row_shape is not None:
            methods = {label: for_row_shape(method, row_shape) for label, method in methods.items()}
        # Each trial draws its rows at random, which is all the independence that it needs.
        samples = as_samples(
            *given,
            nan_policy="propagate",
            paired=has_y and problem.paired,
            weights=problem.weights,
            weight_type=problem.weight_type,
            independent=True,
            keeps_all=not has_y,
        )
        checked = dataclasses.replace(
            problem,
            x=samples.x,
            y=samples.y if has_y else None,
            paired=bool(problem.paired),
            weights=None,
            weight_type="sampling",
        )
    else:
        return ProblemWithMethods(problem, methods), False
    for name, rows in zip("xy", checked.pools, strict=False):
        if not np.isfinite(rows).all():
            column = np.argwhere(~np.isfinite(rows))[0, 1]
            owner = type(problem).__name__
            raise ValueError(f"{owner}'s {name} has NaN or infinity in column {column}. Drop those rows first.")
    dtypes = {str(getattr(rows, "dtypes", getattr(rows, "dtype", ""))) for rows in problem.pools}
    suited = {label: suited_to(method, samples) for label, method in methods.items()}
    return ProblemWithMethods(checked, suited), samples.mixed or len(dtypes) > 1


def settings_table(settings: list[Setting], named: tuple[str, ...], sweep: list[str]) -> pd.DataFrame:
    if clashes := _TABLE_COLUMNS.union(named).intersection(sweep):
        name = clashes.pop()
        raise ValueError(
            f"The sweep's {name!r} is also a column of the table. Write 'problem.{name}' or 'LABEL.{name}'."
        )
    copies: dict[int, object] = {}
    rows = []
    for setting in settings:
        row: dict[str, object] = {"method": setting.label, PROBLEM: setting.problem_label, **setting.sizes}
        for key, value in setting.swept.items():
            # Data are copied. Code keeps its identity, by which its rows are told apart.
            row[key] = snapshot(value, copies) if isinstance(value, np.ndarray | list | dict) else value
        rows.append(row)
    sizes = ["n", "m"] if any(setting.shape.m for setting in settings) else ["n"]
    table = pd.DataFrame(rows, columns=["method", *named, *sizes, *sweep])
    by_type = grid.keys_told_by_type(settings)
    for key in sweep:
        values = [row.get(key, np.nan) for row in rows]
        # pandas would make 1 into 1.0, and None into NaN, which means "does not apply".
        if key in by_type or any(value is None for value in values):
            table[key] = pd.Series(values, dtype=object)
        elif table[key].dtype.kind == "f" and all(type(row.get(key, 0)) is int for row in rows):
            table[key] = pd.array(np.array(values, object), dtype="Int64")
    return table
