"""One test on one pair of samples: `two_sample_test` for any method, and `c2st` for a classifier."""

from __future__ import annotations

import functools
from collections.abc import Hashable

import numpy as np

from c2st_jax.core.arguments import ClassifierLike, Data, Features, Labels, MethodLike, RowWeights
from c2st_jax.core.method import Details
from c2st_jax.core.notes import recalling, taking_notes
from c2st_jax.core.protocols import Classifies
from c2st_jax.core.random import Seed, as_seed
from c2st_jax.data.samples import Samples, as_samples
from c2st_jax.data.tables import Columns
from c2st_jax.engine.reports import Results
from c2st_jax.explain.explanation import explain
from c2st_jax.inference.choice import (
    DEFAULT_METHOD,
    as_classifier_test,
    as_method,
    label_of,
    suited_to,
    with_flat_rows,
    with_own_weights,
)
from c2st_jax.inference.fitted import KeptTest
from c2st_jax.inference.results import C2STResult, Result, plain
from c2st_jax.inference.run import run_once, set_up
from c2st_jax.numerics.proportions import balanced_accuracy_interval


def two_sample_test(
    x: Data,
    y: Data,
    method: MethodLike = DEFAULT_METHOD,
    *,
    rng: Seed = None,
    nan_policy: str = "raise",
    columns: Columns = None,
    exclude: Columns = None,
    groups: Labels = None,
    paired: Hashable = False,
    strata: Labels = None,
    weights: RowWeights = None,
    weight_type: str = "sampling",
    independent: bool = False,
    features: Features = None,
    memory_limit: float | None = None,
    **fields: object,
) -> Result:
    """Test whether the rows of x and the rows of y come from one distribution.

    A small p-value says that they do not. The default method looks for many kinds of difference at once, and needs no
    tuning. `explain()` on the result then says where the samples differ.

    Args:
        x: the first sample: an (n, d) array, a DataFrame or a list of texts. A 1-D array is one feature.
        y: the second sample, with the same features and any number of rows.
        method: a name from `c2st_jax.methods.NAMES`, a method object, or a scikit-learn classifier.
        rng: anything that `numpy.random.default_rng` takes. The seed used is kept on the result.
        nan_policy: "raise", "omit" (drop the rows) or "propagate" (a NaN p-value). In a DataFrame,
            missingness is a feature unless this is "omit".
        columns: the columns to use: a name or a list of names, or positions for an array. By default all are, except
            ids, counters, timestamps and constants of each run.
        exclude: the columns to leave out, in the same form.
        groups: (labels of x's rows, labels of y's rows), or a column's name, when rows are dependent.
        paired: True if row i of x goes with row i of y, or the name of a column of ids to pair the rows by.
        strata: (labels of x's rows, labels of y's rows), or one or more columns' names. The test then asks whether
            the samples differ within the strata, whatever their mix. Hotelling's test and the classifiers see only
            a change that the strata share.
        weights: (weights of x's rows, weights of y's rows), with None for a sample that has none, or a column's name.
            The test is then of the weighted distributions. Weights may be negative, and their scale does not matter.
        weight_type: "sampling" for importance, survey and Monte Carlo weights, by which the rows are thinned at
            random. "counts" if each says how often its row was observed.
        independent: True vouches that the rows are independent, so that none is thinned or dropped as a copy.
        features: a function from rows to an array, such as a sentence embedding, whose output is tested in their place.
            It is called once, on the rows of all the samples in a random order.
        memory_limit: the bytes that the test may need before it is refused; by default the device's.
        **fields: fields of the method, such as `permutations=9999`.

    Returns:
        A `Result`, which for a classifier test is a `C2STResult`.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = np.random.default_rng(0).normal([0, 1], size=(100, 2)).T
        >>> cj.two_sample_test(x, y, rng=0).pvalue
        0.001
        >>> cj.two_sample_test(x, y, "ks").pvalue < 1e-6
        True
    """
    chosen, row_weights = with_own_weights(as_method(method, fields), weights, x, y)
    chosen, given = with_flat_rows(chosen, x, y) if features is None else (chosen, [x, y])
    seed = as_seed(rng)
    with taking_notes() as notes:
        samples = as_samples(
            *given,
            nan_policy=nan_policy,
            columns=columns,
            exclude=exclude,
            groups=groups,
            paired=paired,
            strata=strata,
            weights=row_weights,
            weight_type=weight_type,
            independent=independent,
            features=features,
            seed=seed,
        )
    with recalling(notes):
        test = set_up(suited_to(chosen, samples), samples.shape)
        results = run_once(test, samples, seed, memory_limit)
    return _as_result(KeptTest.of(test, samples, seed, memory_limit), results, tuple(notes))


def c2st(x: Data, y: Data, classifier: ClassifierLike = "nn", *, rng: Seed = None, **options: object) -> C2STResult:
    """Run the classifier two-sample test: train on half of the rows, and test the accuracy on the rest.

    If both samples come from one distribution, no classifier can tell new rows apart better than a coin. So the
    statistic is the balanced accuracy on the held-out rows, (share of x right + share of y right) / 2, and the p-value
    is the chance of doing as well with labels that mean nothing.

    Args:
        x: the first sample: an (n, d) array or a DataFrame. A Flax module takes rows of any shape, such as images.
        y: the second sample, with the same features.
        classifier: "nn", "knn", "trees", a Flax module or a scikit-learn estimator. Given a list of the first four,
            the best is chosen within the training rows.
        rng: anything that `numpy.random.default_rng` takes. The seed used is kept on the result.
        **options: the other arguments of `two_sample_test`, and the test's fields, such as `epochs=50`.

    Returns:
        A `C2STResult`, with the accuracy and its interval.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = np.random.default_rng(0).normal([0, 1], size=(100, 2)).T
        >>> result = cj.c2st(x, y + 2, rng=0)
        >>> result.accuracy > 0.85, result.pvalue < 1e-9
        (True, True)

    References:
        Lopez-Paz and Oquab, Revisiting Classifier Two-Sample Tests, 2017.
    """
    result = two_sample_test(x, y, as_classifier_test(classifier), rng=rng, **options)  # type: ignore[arg-type]
    if not isinstance(result, C2STResult):
        raise TypeError(f"{result.method} has a test of its own that reports no accuracy. Give it to two_sample_test.")
    return result


def _as_result(kept: KeptTest, results: Results, notes: tuple[str, ...]) -> Result:
    test, samples = kept.test, kept.samples
    details = _with_row_counts({name: plain(value) for name, value in results.details.items()}, samples)
    n, m = samples.given
    heading = f"{test.title} on {n:,} and {m:,} rows{samples.design.describe()}"
    fields = {
        "n": n,
        "m": m,
        "notes": notes,
        "_heading": heading,
        "_explain": functools.partial(explain, kept, results),
    }
    # A subclass with a test of its own may report no accuracy.
    if not (isinstance(test, Classifies) and details.keys() >= {"accuracy", "recall", "rows_tested"}):
        return Result._of(test, results, kept.seed, details=details, **fields)

    recall = np.full(2, np.nan) if np.isnan(results.pvalue) else details["recall"]
    if "effective_rows" in details:  # The rows were weighted to give x and y one mix of strata.
        tested = details["effective_rows"]
        if not tested.all():
            raise ValueError(
                f"No stratum has both samples among the rows that {label_of(test)} held out. Use coarser strata, or a "
                "method that needs no split, such as 'auto'."
            )
    else:  # The device's float32 shares are whole counts, which give the accuracy to the last digit.
        tested = np.array(details["rows_tested"])
        recall = np.rint(recall * tested) / tested
    accuracy = float(recall.mean())
    if results.statistic == details["accuracy"]:
        results = results._replace(statistic=np.array(accuracy))
    details |= {"recall": recall, "accuracy": accuracy}
    interval = balanced_accuracy_interval(recall, tested / samples.design.group)
    fields |= {"accuracy": accuracy, "accuracy_interval": interval}
    return C2STResult._of(test, results, kept.seed, details=details, **fields)


def _with_row_counts(details: Details, samples: Samples) -> Details:
    """Add what became of the rows of x and of y. A user's method may report anything, under any name."""
    details = {"rows_used": (len(samples.x), len(samples.y))} | details
    counts = {name: details[name] for name in ("rows_used", "rows_tested") if np.shape(details.get(name, ())) == (2,)}
    used = np.minimum(counts.get("rows_used", samples.used), samples.used)
    counts |= {"rows_used": used} if "rows_used" in counts else {}
    unused = np.subtract(samples.given, used) - samples.omitted
    # Rows of negative weight change sides, so a sample may use more rows than it gave.
    counts |= {"rows_omitted": samples.omitted, "rows_unused": unused.clip(0, unused.sum())}
    return details | {name: (int(of_x), int(of_y)) for name, (of_x, of_y) in counts.items()}
