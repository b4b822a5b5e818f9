"""One test on many pairs of samples: two arrays with the pairs first, or two lists of what a single test takes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import cast

import jax
import numpy as np

from c2st_jax.core.arguments import Data, Features, Labels, MethodLike
from c2st_jax.core.errors import Argument, Message, naming
from c2st_jax.core.fields import one_of
from c2st_jax.core.method import Method
from c2st_jax.core.notes import note_parts, taking_notes
from c2st_jax.core.random import Seed, as_seed
from c2st_jax.core.rescaling import coarsest_float, rounded_to
from c2st_jax.data.dependence import TooFewEffectiveRows
from c2st_jax.data.samples import SampleOptions, Samples, as_samples
from c2st_jax.data.serial import plainly_serial
from c2st_jax.data.tables import Columns, as_numeric, is_table, require_finite
from c2st_jax.engine.execution import Execution, Stack
from c2st_jax.inference.choice import DEFAULT_METHOD, as_method, suited_to, with_flat_rows
from c2st_jax.inference.results import BatchResult
from c2st_jax.inference.run import run, set_up, stacked
from c2st_jax.methods import name_of

# Inspecting a pair for dependent rows can take far longer than testing it, so only some of many are inspected.
_INSPECTED_ROWS = 2**14
_FEWEST_INSPECTED = 4
_MOST_INSPECTED = 64
Batched = Data | Sequence[Data]
_THINNED = "The rows are serially dependent, and were thinned to the counts `n` and `m`."
_UNTESTED = "The rows are so serially dependent that too few are left to test, and the p-value is NaN."
_FOR_ONE = "For one pair of samples use two_sample_test"


def batch_test(
    xs: Data | Sequence[Data],
    ys: Data | Sequence[Data],
    method: MethodLike = DEFAULT_METHOD,
    *,
    rng: Seed = None,
    nan_policy: str = "raise",
    columns: Columns = None,
    exclude: Columns = None,
    groups: Labels = None,
    paired: Hashable = False,
    independent: bool = False,
    features: Features = None,
    progress: bool = False,
    workers: int | None = None,
    chunk_size: int | None = None,
    memory_limit: float | None = None,
    **fields: object,
) -> BatchResult:
    """Test xs[i] against ys[i] for every i, on every core or device.

    This is much faster than a loop over `two_sample_test`. The p-values are not corrected for their number.
    Each pair is prepared as for a single test, and one with too few effective rows gets NaN. Arrays of one shape are
    first screened, and are tested as they are unless some pair plainly needs more.

    Args:
        xs: a (pairs, n, d) array, or (pairs, n) for one feature. Or a list of arrays or frames of any sizes.
        ys: the second sample of each pair, in the same form.
        method: as in `two_sample_test`.
        rng: anything that `numpy.random.default_rng` takes. The seed used is kept on the result.
        nan_policy: as in `two_sample_test`. With "propagate", a pair with a missing number or infinity is not `ok`.
        columns: the columns to use: a name or a list of names, or positions for an array.
        exclude: the columns to leave out, in the same form.
        groups: as in `two_sample_test`, and the same for every pair.
        paired: as in `two_sample_test`, for the rows within each pair of samples.
        independent: as in `two_sample_test`.
        features: as in `two_sample_test`. It is called once for each pair.
        progress: whether to show a progress bar.
        workers: how many chunks of trials run at once; by default one for each core or device.
        chunk_size: pairs in a chunk; by default what suits the cache or the accelerator's memory.
        memory_limit: the bytes that the run may use; by default the device's.
        **fields: fields of the method, such as `permutations=9999`.

    Returns:
        A `BatchResult`, whose arrays have an entry for each pair.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> xs, ys = np.random.default_rng(0).normal(size=(2, 3, 100))
        >>> ys[2] += 1
        >>> (cj.batch_test(xs, ys, "ks").pvalue < 0.001).tolist()
        [False, False, True]
    """
    chosen = as_method(method, fields)
    if features is None:
        chosen, xs, ys = _with_flat_rows(chosen, xs, ys)
    seed = as_seed(rng)
    one_of("raise", "omit", "propagate").check("nan_policy", nan_policy)
    execution = Execution(workers, chunk_size, memory_limit, progress)
    options: SampleOptions = {"nan_policy": nan_policy, "groups": groups, "paired": paired, "independent": independent}
    options |= {"columns": columns, "exclude": exclude, "features": features, "seed": seed}
    takes_all = all(option is None for option in (columns, exclude, groups, features)) and nan_policy != "omit"
    plain, count = None, 0
    if takes_all and isinstance(paired, bool) and _is_uniform(xs) and _is_uniform(ys):
        xs, ys = _as_stacks(xs, ys, nan_policy)
        plain, count = _inspected_if_plain(xs, ys, chosen, options), len(xs)
    with taking_notes() as notes:
        if plain is not None:
            least, inspected = [], plain
            stacks = [Stack(set_up(chosen, plain[0].shape), xs, ys, plain[0].design)]  # type: ignore[arg-type]
        else:
            count, pairs = _each_pair(xs, ys, chosen, options)
            stacks = stacked({number: (chosen, samples) for number, samples in pairs.items()}, "pair")
            numbers, first = list(pairs), next(iter(pairs.values()))
            inspected = {numbers[i]: pairs[numbers[i]] for i in _spread_over(len(pairs), first.x, first.y)}
            least = [samples.least_pvalue for samples in pairs.values()]
    results = run(stacks, seed, execution, inspected=inspected, least_pvalues=least, units="pairs")

    n, m, group_sizes = np.zeros((3, count), int)
    for stack in stacks:
        n[stack.trials] = stack.shape.n
        m[stack.trials] = stack.shape.m
        group_sizes[stack.trials] = stack.design.group
    spread = functools.partial(_among_all, n > 0)
    return BatchResult(
        method=name_of(chosen),
        statistic=spread(results.statistic),
        pvalue=spread(results.pvalue),
        log_pvalue=spread(results.log_pvalue),
        seed=seed,
        details=jax.tree.map(spread, results.details),
        n=n,
        m=m,
        notes=tuple(notes),
        _groups=group_sizes,
    )


def _among_all(was_tested: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Give NaN to the pairs that were not tested."""
    if was_tested.all():
        return values
    spread = np.full((len(was_tested), *values.shape[1:]), np.nan)
    spread[was_tested] = values
    return spread


def _inspected_if_plain(
    xs: np.ndarray, ys: np.ndarray, method: Method, options: SampleOptions
) -> dict[int, Samples] | None:
    """Return some of the pairs, or None unless all may be tested as they are.

    Preparing a pair can take far longer than testing it. So all are screened, and only a few are prepared.
    """
    if options["nan_policy"] == "raise" and (np.isinf(xs).any() or np.isinf(ys).any()):
        return None
    spread = _spread_over(len(xs), xs[0], ys[0])
    is_suspect = (xs[:, 0] == ys[:, 0]).all(1)
    if not options["independent"]:
        series = [ys[:, :1024] / 2 - xs[:, :1024] / 2] if options["paired"] and xs.shape == ys.shape else [xs, ys]
        if any(plainly_serial(stack).any() for stack in series):
            return None
    thinned, inspected = 0, {}
    for number in dict.fromkeys([*spread, *np.flatnonzero(is_suspect)[:_MOST_INSPECTED].tolist()]):
        with taking_notes(fresh=True) as notes:
            try:
                samples = as_samples(xs[number], ys[number], **options)
            except TooFewEffectiveRows:
                return None
        thinned += samples.thinned
        if (notes and not samples.thinned) or samples.least_pvalue or samples.for_float32() is not samples:
            return None
        if suited_to(method, samples) is not method:
            return None
        inspected[number] = Samples(xs[number], ys[number], samples.design)
    # Independent rows are thinned by chance in a few pairs of a thousand.
    return inspected if thinned <= len(spread) // 32 else None


def _with_flat_rows(method: Method, xs: Batched, ys: Batched) -> tuple[Method, Batched, Batched]:
    if isinstance(xs, list | tuple) and isinstance(ys, list | tuple):
        method, flat = with_flat_rows(method, *xs, *ys)
        return method, cast(Batched, flat[: len(xs)]), cast(Batched, flat[len(xs) :])
    method, flat = with_flat_rows(method, xs, ys, axes=2)
    return method, cast(Batched, flat[0]), cast(Batched, flat[1])


def _is_uniform(samples: object) -> bool:
    """Return whether the samples can be stacked with no change to any of them."""
    if not isinstance(samples, list | tuple):
        return True
    are_arrays = all(type(item) is np.ndarray and item.dtype.kind in "fiub" for item in samples)
    return are_arrays and len({(item.shape, item.dtype) for item in samples}) <= 1


def _as_stacks(xs: object, ys: object, nan_policy: str) -> tuple[np.ndarray, np.ndarray]:
    """Return arrays of the shapes (pairs, n, d) and (pairs, m, d). A 2-D array has one feature."""
    x, y = _stacked(xs, "xs", nan_policy), _stacked(ys, "ys", nan_policy)
    if (len(x), x.shape[2]) != (len(y), y.shape[2]):
        raise ValueError(
            f"xs and ys must have the same pairs and features; got shapes {x.shape} and {y.shape}. {_FOR_ONE}, and "
            "for one test a column, feature_tests."
        )
    precision = coarsest_float(getattr(values, "dtype", rows.dtype) for values, rows in ((xs, x), (ys, y)))
    return rounded_to(x, precision), rounded_to(y, precision)


def _each_pair(xs: object, ys: object, method: Method, options: SampleOptions) -> tuple[int, dict[int, Samples]]:
    """Return the number of pairs, and by number those that can be tested. Each is prepared on its own."""
    xs, ys = _listed(xs, "xs"), _listed(ys, "ys")
    if len(xs) != len(ys):
        raise ValueError(f"xs has {len(xs)} samples and ys has {len(ys)}. Give one y for each x.")
    pairs, notes = {}, {}
    refusal: ValueError | None = None
    for number, (x, y) in enumerate(zip(xs, ys, strict=True)):
        with naming(f"In pair {number}: "), taking_notes(fresh=True) as notes[number]:
            try:
                samples = as_samples(x, y, **options)
            except TooFewEffectiveRows as error:
                notes[number], refusal = [_UNTESTED], refusal or error
                continue
        if samples.thinned:  # Each pair has its own step, and `n` and `m` say what is left.
            notes[number] = [line for line in notes[number] if "serially dependent" not in line] + [_THINNED]
            try:
                set_up(suited_to(method, samples), samples.shape)
            except ValueError as error:
                notes[number], refusal = [_UNTESTED], refusal or error
                continue
        codes = samples.encoder.codes.values() if options["nan_policy"] == "propagate" and samples.encoder else ()
        if any(code.fill is not None and not code.has_levels for code in codes):  # A missing number fails the pair.
            x_holes, y_holes = (np.full((len(rows), len(codes)), np.nan) for rows in (samples.x, samples.y))
            samples = dataclasses.replace(samples, x=x_holes, y=y_holes, mixed=False)
        pairs[number] = samples
    if refusal is not None and not pairs:
        raise refusal
    note_parts(notes.items(), "pair", "pairs", len(xs))
    return len(xs), pairs


def _spread_over(pairs: int, x: np.ndarray, y: np.ndarray) -> list[int]:
    """Return the numbers of the pairs that are inspected, when the first is x and y. Wide rows cost more."""
    cost = (len(x) + len(y)) * max(x.shape[1] // 32, 1)
    count = min(max(_INSPECTED_ROWS // cost, _FEWEST_INSPECTED), _MOST_INSPECTED, pairs)
    return np.linspace(0, pairs - 1, count).astype(int).tolist()


def _listed(values: object, name: str) -> Sequence[object]:
    if isinstance(values, list | tuple) and values and not np.isscalar(values[0]):
        return values
    if isinstance(values, np.ndarray) and (values.ndim > 3 or (values.ndim == 2 and is_table(values))):
        return list(values)
    return list(_stacked(values, name, "propagate"))


def _stacked(values: object, name: str, nan_policy: str) -> np.ndarray:
    try:
        array = as_numeric(values, name)
    except TypeError as error:
        raise TypeError(f"{name} must be an array of real numbers, or a list of samples. {_FOR_ONE}.") from error
    if array.ndim not in (2, 3) or array.size == 0:
        raise ValueError(
            f"{name} must be (pairs, rows, features) or (pairs, rows), and not empty; got {array.shape}. {_FOR_ONE}."
        )
    array = array.reshape(*array.shape[:2], -1)
    if nan_policy == "raise":
        advice = Message("With ", Argument("nan_policy", "propagate"), ", such pairs get a NaN p-value.")
        require_finite(array, name, range(array.shape[2]), advice, allows_infinity=True)
    return array
