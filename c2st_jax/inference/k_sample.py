"""One test on several samples, which come by name, in a list or in one table, and the tests of each two."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
import pandas as pd

from c2st_jax.core.arguments import Data, Features, Labels, MethodLike, Name, RowWeights
from c2st_jax.core.designs import INDEPENDENT, PAIRED
from c2st_jax.core.errors import Argument, Message, message_of, warn
from c2st_jax.core.limits import MOST_SAMPLES
from c2st_jax.core.method import AbstractMethod, Details, fewest_rows
from c2st_jax.core.notes import note, recalling, taking_notes
from c2st_jax.core.random import Seed, as_seed
from c2st_jax.data.labels import RowLabels
from c2st_jax.data.ordering import in_order
from c2st_jax.data.samples import Samples, as_samples
from c2st_jax.data.tables import Columns, also_excluding, as_frames, is_table, listing
from c2st_jax.engine.adapters import adapted_method
from c2st_jax.engine.execution import Execution, Stack
from c2st_jax.explain.explanation import Explanation, explain_several
from c2st_jax.inference.choice import DEFAULT_METHOD, as_method, suited_to, with_flat_rows, with_own_weights
from c2st_jax.inference.fitted import KeptTest
from c2st_jax.inference.results import BaseResult, count_left_out, plain
from c2st_jax.inference.run import USUAL_LEVEL, adjust, run, run_once, set_up, stack_of

NamedSamples = dict[Hashable, object]


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class KSampleResult(BaseResult):
    """The result of `k_sample_test`. It rejects at level alpha when `pvalue <= alpha`.

    Attributes:
        method: the method's name.
        statistic: the test's statistic.
        pvalue: for "all the samples come from one distribution", or NaN if the test failed.
        log_pvalue: its natural logarithm.
        permutations: how many are behind the p-value, or 0 if it comes from a formula.
        n: the rows of all the samples together.
        sizes: the rows of each sample, by name.
        seed: passing it as `rng` repeats the run.
        details: the counts `rows_unused` and `rows_omitted`, and a classifier's `accuracy`.
        notes: what was done to the data, in one line each.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> a, b, c = np.random.default_rng(0).normal([0, 0, 1], size=(100, 3)).T
        >>> result = cj.k_sample_test({"a": a, "b": b, "c": c}, "hotelling", rng=0)
        >>> result.pairwise.query("adjusted_pvalue <= 0.05")[["x", "y"]].values.tolist()
        [['a', 'c'], ['b', 'c']]
        >>> result.explain(sample="c", progress=False).features.changed.tolist()
        [True]
    """

    sizes: dict[Hashable, int]
    _pairwise: Callable[[], pd.DataFrame]
    _explain: Callable[[Hashable, int, bool], Explanation]

    @functools.cached_property
    def pairwise(self) -> pd.DataFrame:
        """The same test on each two samples, smallest p-value first. It runs when first read.

        The columns are the names `x` and `y`, their rows `n` and `m`, `statistic`, `pvalue` and `adjusted_pvalue`,
        and `effect_size` or `accuracy` if the method has one. The adjustment is Holm's: calling the pairs with
        `adjusted_pvalue <= alpha` different makes any false call with a chance of at most alpha.
        """
        return self._pairwise()

    def explain(self, folds: int = 5, *, sample: Hashable = None, progress: bool = True) -> Explanation:
        """Find where the samples differ: for each column, the sample that stands out most from the rest, and how.

        Args:
            folds: as in `Result.explain`.
            sample: the name of one sample, to set only that one against the rest.
            progress: whether to show a bar once two seconds have passed.

        Returns:
            An `Explanation`.
        """
        self._require_ok("explain")
        return self._explain(sample, folds, progress)


def k_sample_test(
    samples: Mapping[Name, Data] | Sequence[Data] | Data,
    method: MethodLike = DEFAULT_METHOD,
    *,
    by: Hashable = None,
    rng: Seed = None,
    nan_policy: str = "raise",
    columns: Columns = None,
    exclude: Columns = None,
    groups: Labels = None,
    paired: Hashable = False,
    weights: RowWeights = None,
    weight_type: str = "sampling",
    independent: bool = False,
    features: Features = None,
    memory_limit: float | None = None,
    **fields: object,
) -> KSampleResult:
    """Test whether several samples all come from one distribution.

    It gives one p-value for all of them, so it needs no correction. The result's `pairwise` then says which differ.

    Args:
        samples: a dict from names to arrays or DataFrames, a list of them, or one DataFrame with `by`.
        method: as in `two_sample_test`. One that cannot take several samples is refused, with a list of those that can.
        by: the column that says which sample each row is from.
        rng: anything that `numpy.random.default_rng` takes. The seed used is kept on the result.
        nan_policy: as in `two_sample_test`.
        columns: the columns to use: a name or a list of names, or positions for an array.
        exclude: the columns to leave out, in the same form.
        groups: a list or dict with the labels of each sample's rows, or a column's name, when rows are dependent.
        paired: for repeated measures, True if row i of every sample is of one subject, or the name of a column of ids.
        weights: a list or dict with the weights of each sample's rows, or a column's name. They must not be negative.
        weight_type: as in `two_sample_test`.
        independent: as in `two_sample_test`.
        features: as in `two_sample_test`.
        memory_limit: the bytes that the test may need before it is refused; by default the device's.
        **fields: fields of the method, such as `permutations=9999`.

    Returns:
        A `KSampleResult`.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> a, b, c = np.random.default_rng(0).normal([0, 0, 1], size=(100, 3)).T
        >>> cj.k_sample_test({"a": a, "b": b, "c": c}, "hotelling", rng=0).pvalue
        0.001
    """
    chosen = as_method(method, fields)
    seed = as_seed(rng)
    with taking_notes() as notes:
        if by is None:
            named, per_row = _from_collection(samples, groups=groups, weights=weights)
        else:
            frame = _table_with_column(samples, by)
            exclude = also_excluding(exclude, [by], [frame])
            named, per_row = _split_by(frame, by, nan_policy, groups=groups, weights=weights)
        given = list(named.values())
        chosen, row_weights = with_own_weights(chosen, per_row["weights"], *given)
        if features is None:
            chosen, given = with_flat_rows(chosen, *given)
        pooled = as_samples(
            *given,
            names=[f"sample {name!r}" for name in named],
            nan_policy=nan_policy,
            columns=columns,
            exclude=exclude,
            groups=per_row["groups"],
            paired=paired,
            weights=row_weights,
            weight_type=weight_type,
            independent=independent,
            features=features,
            seed=seed,
        )
    with recalling(notes):
        _check_sizes(adapted_method(chosen), pooled)
        test = set_up(suited_to(chosen, pooled), pooled.shape)
        results = run_once(test, pooled, seed, memory_limit)

    details: Details = count_left_out(pooled)
    if "accuracy" in results.details:
        details["accuracy"] = plain(results.details["accuracy"])
    kept = KeptTest.of(test, pooled, seed, memory_limit)
    return KSampleResult._of(
        test,
        results,
        seed,
        n=sum(pooled.given),
        sizes=dict(zip(named, pooled.given, strict=True)),
        details=details,
        notes=tuple(notes),
        _heading=f"{test.title} on {len(named)} samples of {sum(pooled.given):,} rows in all{pooled.design.describe()}",
        _pairwise=functools.partial(_pairwise, kept, list(named), "permutations" not in fields),
        _explain=functools.partial(explain_several, kept, list(named)),
    )


def _from_collection(samples: object, **per_row: object) -> tuple[NamedSamples, dict[str, object]]:
    """Return by name the samples of a dict or a list, and the arguments with any dicts put in the same order."""
    if isinstance(samples, Mapping):
        named = dict(samples)
    elif isinstance(samples, list | tuple) and all(is_table(sample) or np.ndim(sample) for sample in samples):
        named = dict(enumerate(samples))
    else:
        advice = Message("For one table, name the column that tells them apart with ", Argument("by"), ".")
        raise TypeError(Message("samples must be a dict or a list of samples. ", advice))
    _check_count(len(named), "samples holds")
    for argument, given in per_row.items():
        if isinstance(given, Mapping):
            if set(given) != set(named):
                raise ValueError(f"{argument} must have the samples' names, {listing(named)}; got {listing(given)}.")
            per_row[argument] = [given[name] for name in named]
    return named, per_row


def _table_with_column(table: object, by: Hashable) -> pd.DataFrame:
    if not is_table(table):
        raise TypeError(Message(Argument("by"), f" names a column of one table; got a {type(table).__name__}."))
    frame = as_frames({"the table": table})["the table"]
    if not isinstance(by, Hashable) or by not in frame.columns:
        argument = Argument("by", by if isinstance(by, Hashable) else ...)
        raise ValueError(Message(argument, f" is not a column. Name one of {listing(frame.columns)}."))
    return frame


def _split_by(
    frame: pd.DataFrame, by: Hashable, nan_policy: str, **per_row: object
) -> tuple[NamedSamples, dict[str, object]]:
    """Return by name the samples of one table, and the arguments with any arrays split in the same way."""
    if missing := frame[by].isna().sum():
        fault = f"{by!r} is missing in {missing:,} rows, which are in no sample"
        if nan_policy != "omit":
            raise ValueError(Message(fault, ". Label them, or drop them with ", Argument("nan_policy", "omit"), "."))
        note(f"{fault} and were left out.")
    numbers, names = in_order(frame[by])
    _check_count(len(names), f"{by!r} gives")
    for argument, given in per_row.items():
        if isinstance(given, pd.Series) or np.asarray(given, object).shape == (len(frame),):
            (values,) = RowLabels.by_position(argument, {"samples": frame}, [given]).checked([len(frame)])
            per_row[argument] = [values[numbers == i] for i in range(len(names))]
    return {name: frame[numbers == i] for i, name in enumerate(names.tolist())}, per_row


def _check_count(count: int, source: str) -> None:
    if not 2 <= count <= MOST_SAMPLES:
        advice = " To ask whether a number goes with the rows, use independence_test." if count > 2 else ""
        raise ValueError(f"The test takes from 2 to {MOST_SAMPLES} samples, and {source} {count:,}.{advice}")


def _check_sizes(method: AbstractMethod, samples: Samples) -> None:
    units = [len(rows) // samples.design.group for rows in samples.each()]
    fewest = fewest_rows(method, len(units))
    if min(units) < fewest:
        raise ValueError(
            f"Of the {len(units)} samples, {samples.names[np.argmin(units)]} has only {min(units)} rows, and "
            f"{method.title} needs at least {fewest} in each. Drop or merge the small samples."
        )


def _pairwise(kept: KeptTest, names: list[Hashable], adds_permutations: bool) -> pd.DataFrame:
    kept.check_unchanged()
    rows = kept.samples.each()
    design = (PAIRED if kept.samples.design.matched else INDEPENDENT).in_groups(kept.samples.design.group)
    stacks: dict[tuple[int, int], Stack] = {}
    refusals: dict[tuple[int, int], str] = {}
    for i, j in itertools.combinations(range(len(rows)), 2):
        stack = stack_of(kept.test, [Samples(rows[i], rows[j], design)], [i * len(rows) + j])
        try:
            kept.test.validate(stack.shape)
            stacks[i, j] = stack
        except ValueError as error:
            refusals[i, j] = message_of(error)
    if refusals:
        shown = listing([f"{names[i]} with {names[j]}" for i, j in refusals], 3)
        first_reason = next(iter(refusals.values()))
        warn(Message(f"These pairs cannot be tested alone, and have no p-value: {shown}. ", first_reason))
    lines = [(names[i], names[j], len(rows[i]), len(rows[j])) for i, j in [*stacks, *refusals]]
    table = pd.DataFrame(lines, columns=["x", "y", "n", "m"])
    if not stacks:
        return table.assign(statistic=np.nan, pvalue=np.nan, adjusted_pvalue=np.nan)

    tests = list(stacks.values())
    execution = Execution(memory_limit=kept.memory_limit, single_call=True)
    level = USUAL_LEVEL / len(tests)
    results = run(tests, kept.seed, execution, level=level, adds_permutations=adds_permutations, units="pairs")
    figures = {"statistic": results.statistic, "pvalue": results.pvalue, "adjusted_pvalue": adjust(results.pvalue)}
    figures |= {name: plain(results.details[name]) for name in ("effect_size", "accuracy") if name in results.details}
    order = np.r_[np.argsort(results.log_pvalue, kind="stable"), len(stacks) : len(table)]
    return table.join(pd.DataFrame(figures)).iloc[order].reset_index(drop=True)
