"""Turns the names and objects that users give into method objects, and gives those their labels."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any, cast

import pandas as pd
from pandas.api.types import is_list_like

from c2st_jax.core.arguments import Estimator
from c2st_jax.core.errors import Argument, Message
from c2st_jax.core.fields import field_values, one_of, with_fields
from c2st_jax.core.method import AbstractMethod, Method
from c2st_jax.core.protocols import AddsUpFeatures, TakesShapedRows, WrapsCode
from c2st_jax.data.samples import Samples
from c2st_jax.data.tables import flatten_rows, in_pandas, is_table
from c2st_jax.engine.adapters import as_given
from c2st_jax.inference.estimators import EstimatorTest
from c2st_jax.kit.classifier import ClassifierTest
from c2st_jax.methods import NAMES, NeuralC2ST, SelectedC2ST, by_name, name_of
from c2st_jax.methods.independence.base import Independence
from c2st_jax.numerics.networks import is_module

DEFAULT_METHOD = "auto"
_THIRD_SAMPLE = (
    "Data were given where the method goes. For more than two samples, call k_sample_test on one list or dict of "
    "them, batch_test on many pairs, or rank_models to compare several with one reference."
)
_NO_WEIGHTS = "Rows are weighted by the argument weights, which two_sample_test, c2st, k_sample_test and Resample take."


def as_method(method: object, fields: dict[str, object] | None = None) -> Method:
    """Return the method that a name, an estimator, a Flax module or a callable stands for, with these fields set."""
    fields = fields or {}
    if isinstance(method, str):
        method = by_name(method)
    elif isinstance(method, type):
        raise TypeError(f"method must be an instance. Write {method.__name__}() in place of {method.__name__}.")
    elif _is_sample(method):
        raise TypeError(_THIRD_SAMPLE)
    elif hasattr(method, "fit") and not callable(method):
        method = EstimatorTest.of(cast(Estimator, method))
    elif is_module(method):
        method = NeuralC2ST(module=cast(Callable, method))
    elif not callable(method):
        raise TypeError(f"method must be a method object or one of {', '.join(NAMES)}; got {method!r}.")
    for name in {"weights", "sample_weight", "sample_weights"} & fields.keys():
        # An estimator's own field, as in weights="distance", is no sampling weight.
        if name not in field_values(method) or is_list_like(fields[name]):
            raise TypeError(_NO_WEIGHTS)
    for name in ({"paired", "strata"} & fields.keys()) - field_values(method).keys():
        raise TypeError(Message(Argument(name), " is not taken here. Run two_sample_test on each two samples."))
    return with_fields(cast(Method, method), fields)


def with_own_weights(method: Method, weights: object, *samples: object) -> tuple[Method, object]:
    """Return the method and the rows' weights. A value such as "distance" may be an estimator's own field."""
    if weights is None or is_list_like(weights) or "weights" not in field_values(method):
        return method, weights
    if any(is_table(sample) and weights in pd.DataFrame(in_pandas(sample)) for sample in samples):
        return method, weights
    return with_fields(method, {"weights": weights}), None


def _is_sample(value: object) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and (isinstance(value[0], numbers.Real) or _is_sample(value[0]))
    return not callable(value) and (hasattr(value, "shape") or (is_table(value) and not isinstance(value, Mapping)))


def as_classifier_test(classifier: object) -> Any:
    """Return the `ClassifierTest` or the `EstimatorTest` of a classifier."""
    if _is_sample(classifier):
        raise TypeError(_THIRD_SAMPLE)
    if isinstance(classifier, list | tuple):
        return SelectedC2ST(candidates=tuple(as_classifier_test(item) for item in classifier))
    if isinstance(classifier, str):
        one_of("nn", "knn", "trees").check("A classifier's name", classifier)
        return by_name(f"c2st_{classifier}")
    if isinstance(classifier, ClassifierTest):
        return classifier
    if hasattr(classifier, "fit") and not isinstance(classifier, type):
        return EstimatorTest.of(cast(Estimator, classifier))
    if is_module(classifier):
        return NeuralC2ST(module=cast(Callable, classifier))
    raise TypeError(
        "classifier must be 'nn', 'knn', 'trees', a Flax module or a scikit-learn estimator (an instance); got "
        f"{classifier!r}."
    )


def takes_shaped_rows(method: Method) -> bool:
    """Say whether the method has a user's network, which takes rows of any shape."""
    return for_row_shape(method, (1, 1)) is not method


def for_row_shape(method: Method, row_shape: tuple[int, ...]) -> Method:
    return cast(Method, method.for_row_shape(row_shape)) if isinstance(method, TakesShapedRows) else method


def with_flat_rows(method: Method, *samples: object, axes: int = 1) -> tuple[Method, list[object]]:
    """Flatten rows of several axes, and tell the method their shape, if it has a network to take them.

    The rows lie along the first so many `axes`.
    """
    if not takes_shaped_rows(method):
        return method, list(samples)
    flat, row_shape = flatten_rows(samples, axes)
    return method if row_shape is None else for_row_shape(method, row_shape), flat


def suited_to(method: Method, samples: Samples) -> Method:
    """Return the method as it should see these samples.

    A distance cannot weigh a salary against a 0/1 category, and under very heavy tails it sees only the largest values.
    """
    if not samples.mixed:
        is_heavy = isinstance(method, AddsUpFeatures) and samples.has_heavy_tails
        return cast(Method, cast(AddsUpFeatures, method).for_mixed_units()) if is_heavy else method
    if isinstance(method, AbstractMethod) and method.invariance == "monotone" and samples.x.shape[1] > 1:
        raise ValueError(_why_not_ranked(samples))
    return cast(Method, method.for_mixed_units()) if isinstance(method, AddsUpFeatures) else method


def label_of(test: AbstractMethod) -> str:
    """Return the name of the method from which a test was set up."""
    return name_of(method_of(test))


def method_of(test: AbstractMethod) -> object:
    """Return the user's method, from which a test was set up."""
    return as_given(test.method if isinstance(test, Independence) else test)


def _why_not_ranked(samples: Samples) -> Message:
    assert samples.encoder is not None
    (label, code), *others = samples.encoder.codes.items()
    if others:
        omit = Argument("nan_policy", "omit")
        fix = Message("Choose one with ", Argument("columns"), ", and drop its missing values with ", omit, ".")
    elif code.has_levels:
        fix = Message(f"The levels of {label!r} have no order. Give both one ordered Categorical type, or use 'auto'.")
    else:
        fix = Message("Drop the missing values with ", Argument("nan_policy", "omit"), ".")
    need = "A rank test needs one numeric column with no missing values, or an ordered one"
    return Message(f"{need}; these frames give {samples.features[:4]}. ", fix)


def as_labelled(methods: object) -> dict[str, Method]:
    """Return the methods under their labels. Two of one kind are told apart by the fields in which they differ."""
    if isinstance(methods, Mapping):
        labelled = {str(label): as_method(method) for label, method in methods.items()}
    else:
        given = list(methods) if isinstance(methods, list | tuple) else [methods]
        objects = [as_method(method) for method in given]
        names = [method if isinstance(method, str) else name_of(method) for method in given]
        labels = [
            name if names.count(name) == 1 else _spelled_out(name, method, objects[names.index(name)])
            for name, method in zip(names, objects, strict=True)
        ]
        if len(set(labels)) < len(labels):
            raise ValueError(f"Two methods have the same label in {labels}. Name them with a dict {{label: method}}.")
        labelled = dict(zip(labels, objects, strict=True))
    if not labelled:
        raise ValueError("methods is empty. Give at least one name or method object.")
    return labelled


def _spelled_out(name: str, method: Method, first: Method) -> str:
    """Add to a name the fields that differ from their defaults or, for wrapped code, from the first of that name."""
    if isinstance(method, WrapsCode):
        usual = field_values(first)
    else:
        usual = field_values(by_name(name)) if name in NAMES else {}
    changed = {field: value for field, value in field_values(method).items() if repr(value) != repr(usual.get(field))}
    if len(changed) > 1:
        changed.pop("estimator", None)  # Its parameters say the same.
    listed = ", ".join(f"{field}={value!r}" for field, value in changed.items())
    return f"{name}({listed})" if changed else name
