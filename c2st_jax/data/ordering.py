"""Puts the labels of samples or batches in the order that a person means."""

import re

import numpy as np
import pandas as pd

from c2st_jax.data.cells import DATE, PLAIN_NUMBER, YEAR_LAST_DATE, matching, parse_dates, proven_dayfirst

_MONTHS = "january february march april may june july august september october november december"
_DAYS = "monday tuesday wednesday thursday friday saturday sunday"
# The words of one line name one stage, and a later line a later stage.
_STAGES = (
    "verylow",
    "before pre old baseline base reference ref control ctrl placebo untreated train training real original previous",
    "low start",
    "during medium mid val valid validation",
    "after post new current treatment treated test testing fake synthetic generated production high end",
    "followup veryhigh",
)
_MOST_COMPARED = 10_000
_STAGE_OF = {word: stage for stage, words in enumerate(_STAGES) for word in words.split()}


def in_order(labels: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Return each row's number among the distinct labels, or -1 if it has none, and those labels in order.

    Numbers, dates, versions, months, weekdays and words such as "before" have their own order. Other labels keep the
    order of the rows if each one's rows are together, and are otherwise sorted, with "week 2" before "week 10".
    """
    if isinstance(labels.dtype, pd.CategoricalDtype):
        if labels.cat.ordered or not labels.cat.categories.is_monotonic_increasing:
            return pd.factorize(labels, sort=True)
        labels = labels.astype(object)
    codes, values = pd.factorize(labels)
    if pd.api.types.infer_dtype(values) != "string":
        is_mixed = pd.api.types.infer_dtype(values).startswith("mixed")
        return (codes, values) if is_mixed else pd.factorize(labels, sort=True)
    texts = [str(value).strip() for value in values]
    keys = _own_order(texts)
    if keys is None:
        are_together = (np.diff(codes[codes >= 0]) >= 0).all()
        keys = list(range(len(texts))) if are_together else [_natural(text) for text in texts]
    order = sorted(range(len(texts)), key=keys.__getitem__)
    return np.append(np.argsort(order), -1)[codes], values[order]


def _own_order(texts: list[str]) -> list | None:
    """Return a key for each label, if they are all of a kind that has an order."""
    cells = pd.Series(texts, dtype="string")
    if matching(cells, PLAIN_NUMBER).all():
        # Beside 1.9, 1.10 is a version, since a number would be written 1.1 or 1.90.
        decimals = {len(text.partition(".")[2]) for text in texts}
        are_versions = len(decimals) > 1 and matching(cells, r"[0-9]+\.[1-9][0-9]*0").any()
        return [_natural(text) if are_versions else float(text) for text in texts]
    if matching(cells, DATE).all():
        dayfirst = proven_dayfirst(cells)
        dates = parse_dates(cells, bool(dayfirst))
        if dates.notna().all() and (dayfirst is not None or not matching(cells, YEAR_LAST_DATE).any()):
            return dates.tolist()
    if keys := _in_cycle(texts, _MONTHS.split()) or _in_cycle(texts, _DAYS.split()):
        return keys
    joined = [re.sub(r"\b(follow|very)[ _-]", r"\1", text.lower()) for text in texts]
    words = [re.findall("[a-z]+", re.sub(r"\b(pre(?!vious)|post)", r"\1 ", text)) for text in joined]
    common = set(words[0]).intersection(*words)
    stages = [
        next((_STAGE_OF[word] for word in some if word in _STAGE_OF and word not in common), None) for some in words
    ]
    if None not in stages and len(set(stages)) == len(texts):
        return stages
    if all(hours := [re.fullmatch(r"([0-9]{1,2})(:[0-9]{2})? ?([ap])m", text.lower()) for text in texts]):
        return [(hour[3], int(hour[1]) % 12, hour[2] or "") for hour in hours if hour]
    amounts = [re.fullmatch(r"([+-]?[0-9]+(?:\.[0-9]+)?)( ?[^0-9.]+)", text) for text in texts]
    if all(amounts) and len({amount[2] for amount in amounts if amount}) == 1:
        return [float(amount[1]) for amount in amounts if amount]
    if len({re.sub("[0-9]+", "0", text) for text in texts}) == 1:
        # A year counts first wherever it stands, as in "Q4 2024".
        return [(re.findall(r"(?<![0-9.])(?:19|20)[0-9]{2}$", text), _natural(text)) for text in texts]
    return None


def _in_cycle(texts: list[str], names: list[str]) -> list | None:
    """Order names such as "Nov" or "November 2024". Without years, they start after the longest gap in the cycle."""
    years, places = [], []
    for text in texts:
        match = re.fullmatch(r"([0-9]{4})?[ ./_-]*([a-z]{3,})[ ./_-]*([0-9]{2}|[0-9]{4})?", text.lower())
        place = match and next((i for i, name in enumerate(names) if name.startswith(match[2])), None)
        if match is None or place is None:
            return None
        years.append(int(match[1] or match[3] or 0))
        places.append(place)
    ordered = np.sort(places)
    gaps = np.diff(ordered, prepend=ordered[-1] - len(names))
    first = 0 if any(years) else ordered[gaps.argmax()]
    if not any(years) and len(set(places)) == len(names) and (np.diff(places) % len(names) == 1).all():
        first = places[0]  # A whole cycle may start anywhere.
    return [(year, (place - first) % len(names)) for year, place in zip(years, places, strict=True)]


def _natural(text: str) -> list[str | int]:
    return [int(part) if place % 2 else part.casefold() for place, part in enumerate(re.split("([0-9]{1,30})", text))]


def is_alphabetical(texts: pd.Series) -> bool:
    """Say whether texts are sorted either way, or mostly so, as after sorting by other rules or adding some."""
    if texts.is_monotonic_increasing or texts.is_monotonic_decreasing:
        return True
    keys = texts.iloc[:_MOST_COMPARED].str[:60].str.lower().str.replace(r"^\W+", "", regex=True).to_numpy(object)
    rises, falls = np.count_nonzero(keys[1:] > keys[:-1]), np.count_nonzero(keys[1:] < keys[:-1])
    # In random order, the rises less the falls have a variance of a third of their number (Moore and Wallis, 1943).
    return bool(abs(rises - falls) > max(0.3 * (rises + falls), 4 * ((rises + falls) / 3) ** 0.5))
