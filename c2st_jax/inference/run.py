"""The one run behind every test: it sets the method up, runs it, adds permutations where they are needed, and warns.

Entry points only prepare the samples and present the results. A study uses the same `set_up`, the same jobs of the
engine, which finish the p-values on the host, and the same warnings, so it measures the test that a user calls.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from c2st_jax.core.batch import Shape
from c2st_jax.core.errors import Field, Message, naming, warn
from c2st_jax.core.fields import field_values, with_fields
from c2st_jax.core.limits import MOST_PERMUTATIONS
from c2st_jax.core.method import AbstractMethod, Method, check_groups
from c2st_jax.core.protocols import AddsUpFeatures, Capability, Classifies, ExactTails
from c2st_jax.data.dependence import TooFewEffectiveRows
from c2st_jax.data.pairing import pairing_warning
from c2st_jax.data.samples import Samples
from c2st_jax.data.tables import listing
from c2st_jax.engine.adapters import adapted_method
from c2st_jax.engine.execution import Execution, Stack
from c2st_jax.engine.reports import Results, joined, take_trials
from c2st_jax.inference.choice import label_of, suited_to
from c2st_jax.kit.base import ResamplingMethod
from c2st_jax.methods import NAMES, by_name
from c2st_jax.methods.independence import for_independence

USUAL_LEVEL = 0.05
# No more than this many permutations are run without being asked for.
MOST_ADDED_PERMUTATIONS = 199_999
FAILURE_CAUSES = "Training may have diverged (lower learning_rate), or the data may hold NaN or overflow float32."
_USUAL_PERMUTATIONS = ResamplingMethod.permutations
# More permutations could change the verdict on a p-value that fewer than this many have reached.
_FEW_REACHED = 10
# If the level is under `_FEWEST_STEPS` steps of the p-value, permutations are added until it is `_WANTED_STEPS`.
_FEWEST_STEPS = 2
_WANTED_STEPS = 5


class FitsOnHost(Capability):
    """A classifier test in plain Python. A single test keeps what it fitted, and lets its exceptions through."""

    def fit_and_test(self, x: np.ndarray, y: np.ndarray, shape: Shape, seed: int) -> Results:
        """Return the results of one trial, with its model."""

    def train_on_host(self, x: np.ndarray, y: np.ndarray, seed: int) -> object:
        """Return a model that is fitted to all these rows as they are."""

    def score(self, model: Any, rows: np.ndarray) -> np.ndarray:
        """Return the log odds that each row came from y."""


def set_up(method: Method, shape: Shape) -> AbstractMethod:
    """Return the test that runs on samples of this shape and design, or raise ValueError if the method cannot."""
    test, design = adapted_method(method), shape.design
    if design.second_variable is not None:
        test = for_independence(test, design.second_variable, design.group)
    if not set(design.schemes) <= set(test.schemes):
        able = [name for name in NAMES if set(design.schemes) <= set(adapted_method(by_name(name)).schemes)]
        raise ValueError(
            f"{label_of(test)} cannot test {design.noun}. Use one of {', '.join(able)}, or a scikit-learn classifier."
        )
    check_groups(test, design.group)
    test.validate(shape)
    return test


def stacked(tests: Mapping[int, tuple[Method, Samples]], unit: str = "") -> list[Stack]:
    """Set up tests that are keyed by their trial's number, and gather those that can share a job.

    With a `unit`, an error says which test it is about.
    """
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for number, (method, samples) in tests.items():
        is_heavy = isinstance(method, AddsUpFeatures) and samples.has_heavy_tails
        alike[id(method), samples.shape, samples.x.dtype, samples.y.dtype, samples.mixed, is_heavy].append(number)
    stacks = []
    for numbers in alike.values():
        method, first = tests[numbers[0]]
        with naming(f"In {unit} {numbers[0]}: " if unit else ""):
            test = set_up(suited_to(method, first), first.shape)
        stacks.append(stack_of(test, [tests[number][1] for number in numbers], numbers))
    return stacks


def stack_of(test: AbstractMethod, alike: Sequence[Samples], numbers: Sequence[int] = (0,)) -> Stack:
    """Return the trials of a test on samples of one shape. A method that may not be rescaled gets them as they are."""
    if test.invariance in ("affine", "similarity"):
        alike = [samples.for_float32() for samples in alike]
    return Stack(test, [each.x for each in alike], [each.y for each in alike], alike[0].design, np.array(numbers))


def run(
    stacks: Sequence[Stack],
    seed: int,
    execution: Execution,
    *,
    inspected: Mapping[int, Samples] | None = None,
    least_pvalues: Sequence[float] = (),
    level: float = USUAL_LEVEL,
    adds_permutations: bool = False,
    units: str = "",
) -> Results:
    """Run tests that have been set up, and return their results in the order of their trials' numbers.

    Args:
        inspected: by trial, the samples in which to look for signs of hidden pairs.
        least_pvalues: the `least_pvalue` of the samples of each test.
        level: the least at which a p-value will be judged, after any correction for the number of tests.
        adds_permutations: whether a test that has the default permutations is run again with more, if they are too
            few for that level.
        units: what messages call the tests, if there are several.
    """
    parts = _execute(stacks, seed, execution)
    may_add = [adds_permutations and field_values(s.method).get("permutations") == _USUAL_PERMUTATIONS for s in stacks]
    _add_permutations(stacks, parts, may_add, seed, execution, level)
    results = joined(parts, np.argsort(np.concatenate([stack.trials for stack in stacks])))
    if any(least_pvalues):
        least = np.array(least_pvalues)
        is_below = (results.pvalue < least) & ((results.resamples > 0) | (least == 1))
        pvalues = np.where(is_below, least, results.pvalue)
        log_pvalues = np.where(is_below, np.log(np.where(is_below, least, 1)), results.log_pvalue)
        results = results._replace(pvalue=pvalues, log_pvalue=log_pvalues)

    inspected = inspected or {}
    grouped = any(samples.grouped for samples in inspected.values())
    _, error = results.first_error() or (0, "")
    failed = 0
    messages: list[str | None] = []
    for stack, part, could_add in zip(stacks, parts, may_add, strict=True):
        # Samples that hold NaN were asked to fail, so they do not count.
        failed += sum(Samples(stack.xs[i], stack.ys[i]).is_finite for i in np.isnan(part.pvalue).nonzero()[0].tolist())
        limited = _is_near_floor(part) if could_add else slice(None)
        if has_floor(stack.method, stack.shape):
            messages.append(too_few_permutations(label_of(stack.method), part.resamples[limited].max(initial=0), level))
        messages.append(_too_few_rows(stack, part, grouped))
        if messages[-1] and not units and any(samples.thinned for samples in inspected.values()):
            raise TooFewEffectiveRows(messages[-1])
    warn_of_failures(label_of(stacks[0].method), failed, len(results.pvalue), units, error=error)
    for message in dict.fromkeys(filter(None, messages)):
        warn(message)
    warn_of_pairing(inspected, units if len(inspected) > 1 else "")
    return results


def _execute(stacks: Sequence[Stack], seed: int, execution: Execution) -> list[Results]:
    """Return the results of each stack, and warn of nothing."""
    method = stacks[0].method
    if execution.alone and isinstance(method, FitsOnHost):
        return [method.fit_and_test(stack.xs[0], stack.ys[0], stack.shape, seed) for stack in stacks]
    return execution.test(stacks, seed)


def run_once(test: AbstractMethod, samples: Samples, seed: int, memory_limit: float | None = None) -> Results:
    """`run` one test that has been set up. The results have no axis of trials, and hold the model that was fitted."""
    stacks, execution = [stack_of(test, [samples])], Execution.for_one_trial(memory_limit)
    return take_trials(run(stacks, seed, execution, inspected={0: samples}, least_pvalues=[samples.least_pvalue]), 0)


def run_quietly(test: AbstractMethod, samples: Samples, seed: int, memory_limit: float | None = None) -> Results:
    """`run_once` with no warnings, for a test that is one step of a larger job."""
    test.validate(samples.shape)
    stack = Stack(test, [samples.x], [samples.y], samples.design)
    return take_trials(_execute([stack], seed, Execution.for_one_trial(memory_limit))[0], 0)


def permutations_for(level: float, permutations: int = _USUAL_PERMUTATIONS) -> int:
    """Return these permutations if they can reach the level with room to spare, or else as many thousands as can."""
    if level * (permutations + 1) >= _FEWEST_STEPS - 1e-9:
        return permutations
    return min(permutations_to_reach(level, _WANTED_STEPS), MOST_ADDED_PERMUTATIONS)


def permutations_to_reach(level: float, steps: int = _FEWEST_STEPS) -> int:
    """Return the fewest permutations, one short of a whole thousand, that put so many steps below the level."""
    return 1000 * math.ceil(steps / (1000 * level) - 1e-9) - 1


def _add_permutations(
    stacks: Sequence[Stack], parts: list[Results], may_add: list[bool], seed: int, execution: Execution, level: float
) -> None:
    """Run again with more permutations each test that few of them reached, and replace its results in `parts`.

    A p-value is replaced only if it was below `_FEW_REACHED` steps, and so the new one is still valid: above that
    level the first run decides, and below it the second.
    """
    again: dict[int, tuple[np.ndarray, Stack]] = {}
    enough = permutations_for(level)
    for i, stack in enumerate(stacks):
        if may_add[i] and enough > _USUAL_PERMUTATIONS and len(places := np.flatnonzero(_is_near_floor(parts[i]))):
            again[i] = places, stack.only(places)._replace(method=with_fields(stack.method, {"permutations": enough}))
    finer = execution.test([stack for _, stack in again.values()], seed) if again else []
    for (i, (places, _)), part in zip(again.items(), finer, strict=True):
        order = np.arange(len(parts[i].pvalue))
        order[places] = len(order) + np.arange(len(places))
        parts[i] = joined([parts[i], part], order)


def _is_near_floor(results: Results) -> np.ndarray:
    return (results.resamples > 0) & (results.pvalue * (results.resamples + 1) < _FEW_REACHED - 0.5)


def has_floor(test: AbstractMethod, shape: Shape) -> bool:
    """Return whether permutations limit the p-value. They do not if the test works out its own far tail."""
    return not (isinstance(test, ExactTails) and test.wants_exact_tail(shape, resamples=1))


def adjust(pvalues: np.ndarray, correction: str = "holm") -> np.ndarray:
    """Correct p-values for their number, by Holm (1979) or Benjamini and Hochberg (1995). A NaN stays NaN."""
    failed = np.isnan(pvalues)
    pvalues = np.where(failed, 1, pvalues)
    if correction == "bh":
        from scipy.stats import false_discovery_control  # This is slow to import.

        adjusted = false_discovery_control(pvalues)
    else:
        order, adjusted = np.argsort(pvalues), np.empty_like(pvalues)
        adjusted[order] = np.maximum.accumulate(pvalues[order] * np.arange(len(pvalues), 0, -1))
    return np.where(failed, np.nan, np.minimum(adjusted, 1))


def warn_of_failures(
    label: str, failed: int, total: int = 1, units: str = "", consequence: str = "", error: str = ""
) -> None:
    """Warn if any of the `total` tests failed. A single test has no `units`, and `error` is the first exception."""
    if failed:
        what = f" on {failed:,} of {total:,} {units}{consequence}" if units else ", and its p-value is NaN"
        cause = f"The {'first ' if failed > 1 else ''}error was {error}" if error else FAILURE_CAUSES
        warn(f"{label} failed{what}. {cause}", RuntimeWarning)


def too_few_permutations(label: str, permutations: int, level: float) -> str | None:
    """Return a warning if so many permutations cannot reject at this level. A p-value from a formula has 0."""
    if not permutations or 1 / (permutations + 1) <= level:
        return None
    cause = f"With {permutations} permutations the smallest p-value of {label} is 1/{permutations + 1}"
    enough = max(999, round(10 / level) - 1)
    advice = Message("Use ", Field("permutations", enough), " or more.")
    if enough > MOST_PERMUTATIONS:
        advice = Message("Use a test whose p-value comes from a formula, such as 'c2st_nn'.")
    return Message(f"{cause}, so it can never reject at {level}. ", advice)


def _too_few_rows(stack: Stack, results: Results, grouped: bool) -> str | None:
    """Return a warning if no test of the stack rejected, and none could have."""
    if not (results.pvalue > USUAL_LEVEL).any() or (results.pvalue <= USUAL_LEVEL).any():
        return None
    design, shape = stack.design, stack.shape
    held_out = results.details.get("rows_tested", ())
    is_split = np.shape(held_out)[1:] == (2,)
    n, m = (int(rows) // design.group for rows in (held_out[0] if is_split else (shape.n, shape.m)))
    symmetric = not isinstance(stack.method, Classifies)
    if design.smallest_pvalue(shape.n, (n, m), symmetric, stack.method.smallest_pvalue(n, m)) <= USUAL_LEVEL:
        return None
    units = design.unit_noun(grouped or design.group > 1)
    other = ", or use a method that needs no split, such as 'auto'" if is_split or design.exchangeable else ""
    return (
        f"{label_of(stack.method)} tests only {design.describe_units(n, m, units)} here, too few to reject at "
        f"{USUAL_LEVEL} however much the samples differ. Give more {units}{other}."
    )


def warn_of_pairing(inspected: Mapping[int, Samples], units: str = "", takes_pairs: bool = True) -> None:
    """Warn once of each sign that samples are not independent. With `units`, say in which of them it was seen."""
    seen: dict[str, list[int]] = defaultdict(list)
    for number, samples in inspected.items():
        if message := pairing_warning(samples, takes_pairs):
            seen[message].append(number)
    for message, numbers in seen.items():
        where = f" Of the {len(inspected):,} {units} that were checked, this was seen in {listing(numbers, 5)}."
        warn(Message(message, where) if units else message)
