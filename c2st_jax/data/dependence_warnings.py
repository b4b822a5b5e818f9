"""What to say of rows that are not independent draws."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from c2st_jax.core.errors import Argument, Message
from c2st_jax.core.schemes import INDEPENDENT, Scheme
from c2st_jax.data.dependence import (
    are_both_serial,
    find_patterns,
    find_repeats,
    has_repeated_units,
    has_serial_correlation,
    looks_paired,
)

_HARM = "The test assumes independent rows, so its p-value may be far too small."
_USE_GROUPS = Message(_HARM, " Pass ", Argument("groups"), " to label the rows that belong together")
_USE_PAIRS = Message("If row i of both describes one unit, pass ", Argument("paired", True), ".")


def dependence_warnings(
    x: np.ndarray, y: np.ndarray, names: tuple[str, str] | None = None, scheme: Scheme = INDEPENDENT
) -> list[str]:
    """A message for each sign of dependence in two finite 2-D float64 samples.

    `names` are the samples' in a function that takes no groups or pairs.
    """
    if scheme.kind == "pairs":
        return _between_pairs(x, y)
    if scheme.kind == "strata":  # rows of one stratum are alike, and now lie together, so most checks take just one
        repeated, numbers, largest = find_repeats(x, y), scheme.numbers(), np.min(scheme.counts, axis=0).argmax()
        x, y = x[numbers[: len(x)] == largest], y[numbers[len(x) :] == largest]
        shared, _, serial = find_patterns(x, y)
    else:
        shared, repeated, serial = find_patterns(x, y)
    own = names or ("x", "y")
    messages: list[str] = []
    if shared:
        fix = "Remove the overlap." if names else Message(_USE_PAIRS, " Otherwise remove the overlap.")
        messages.append(Message(_shared_rows(*own), fix))
    elif names is None and looks_paired(x, y):
        messages.append(Message(_in_step(*own), _USE_PAIRS))
    chosen = ([*itertools.compress(own, found)] for found in (repeated, serial))
    return messages + _within_samples(next(chosen), next(chosen), takes_groups=names is None)


def warnings_among(samples: Mapping[str, np.ndarray]) -> list[str]:
    """The same for several samples, each set against the next."""
    messages: list[str] = []
    repeated: dict[str, bool] = {}
    serial: dict[str, bool] = {}
    for names in itertools.pairwise(samples):
        x, y = (samples[name] for name in names)
        found = find_patterns(x, y)
        repeated, serial = (
            dict(zip(names, found.repeated, strict=True)) | repeated,
            dict(zip(names, found.serial, strict=True)) | serial,
        )
        if found.shared and not messages:
            messages.append(_shared_rows(*names) + "Remove the overlap.")
        elif not messages and looks_paired(x, y):
            fix = Message(
                "If they describe the same units, compare each two by two_sample_test with ",
                Argument("paired", True),
                ".",
            )
            messages.append(Message(_in_step(*names), fix))
    chosen = ([name for name in samples if found[name]] for found in (repeated, serial))
    return messages + _within_samples(next(chosen), next(chosen), takes_groups=True)


def pairing_warnings(x: np.ndarray, y: np.ndarray) -> list[str]:
    """For two variables on one set of rows. Dependent rows do harm only when both have them."""
    if has_repeated_units(x, y):
        return [Message("Rows are repeated more than chance explains. ", _USE_GROUPS, ", or drop the duplicates.")]
    if are_both_serial(x, y):
        found = "Both x and y are serially correlated, as time series are. "
        return [Message(found, _USE_GROUPS, ", or thin or difference the rows.")]
    return []


def _between_pairs(x: np.ndarray, y: np.ndarray) -> list[str]:
    """What both rows of a pair share does no harm, even if it runs on from pair to pair."""
    if has_repeated_units(x, y):
        return [Message("Pairs are repeated more than chance explains. ", _USE_GROUPS, ", or drop the duplicates.")]
    if has_serial_correlation(y / 2 - x / 2):
        return [
            Message("The differences of consecutive pairs are serially correlated. ", _USE_GROUPS, ", or thin them.")
        ]
    return []


def _shared_rows(x_name: str, y_name: str) -> str:
    return (
        f"{x_name} and {y_name} have shared rows: many rows of one are copies or near copies of rows of the other. "
        "The test assumes independent samples, so it may miss a difference or, as ME and SCF do, find a false one. "
        "Accuracy may fall below 0.5. "
    )


def _in_step(x_name: str, y_name: str) -> str:
    return (
        f"{x_name} and {y_name} look paired: each row of one is correlated with the same row of the other. The test "
        "assumes independent samples, so its p-value may be far off. "
    )


def _within_samples(repeated: Sequence[str], serial: Sequence[str], takes_groups: bool) -> list[str]:
    messages: list[str] = []
    if repeated:
        found = f"Rows are repeated in {' and '.join(repeated)} more than chance explains. "
        fix = Message(_USE_GROUPS, ", or drop") if takes_groups else f"{_HARM} Drop"
        messages.append(Message(found, fix, " the duplicates."))
    if serial:
        found = f"Consecutive rows of {' and '.join(serial)} are serially correlated"
        fix = Message(_USE_GROUPS, ", or thin") if takes_groups else f"{_HARM} Thin"
        messages.append(Message(found, ", as in a chain or a time series. ", fix, " the rows."))
    return messages
