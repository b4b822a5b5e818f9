"""Puts the scan's changes into a table, with each column's change and its state before and after in plain words.

The scan has already said which columns changed. The thresholds here are heuristics that only choose the words.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd

from c2st_jax.core.column import Column
from c2st_jax.explain.columns import Clue, Marginal, PairedClue, scan_marginal, share_evidence
from c2st_jax.explain.dependence import Link
from c2st_jax.explain.scan import Change

# The first of these kinds that has its share of the strongest kind's evidence is named, as being plainer.
_PLAINEST = {"value": 0.9, "ties": 0.9, "location": 0.35, "spread": 0.35, "tail": 0.7}
_CLEAR = 5.0  # the evidence of a clear change
_MOST_LEVELS_NAMED = 3
_MOST_WORDS_NAMED = 6
_MOST_LINKS_SEARCHED = 20  # for a segment
_SUMMARIES = ["before", "after", "median_x", "median_y", "iqr_x", "iqr_y", "missing_x", "missing_y"]


class _Segment(NamedTuple):
    """The rows that column `by` picks, as told in `words`, and the marginal of column `of` within them."""

    by: int
    of: int
    words: str
    marginal: Marginal


def tabulate(changes: Sequence[Change], pairs: str = "pairs") -> tuple[pd.DataFrame, list[tuple[int, ...]]]:
    """Returns a line for each column, the most changed first, and the numbers of the columns to draw for each line.

    `pairs` is what to call the pairs of rows, if there are any.
    """
    columns = [change.marginal.column for change in changes]
    lines, views = [], []
    segments: dict[tuple[int, ...], _Segment | None] = {}
    for number in np.argsort([-change.evidence for change in changes], kind="stable").tolist():
        change = changes[number]
        link, marginal = change.link, change.marginal
        segment = None
        view: tuple[int, ...] = (number,)
        if link is not None:
            if link.members not in segments and len(segments) < _MOST_LINKS_SEARCHED:
                segments[link.members] = _telling_segment(link, columns)
            segment = segments.get(link.members)
            if segment is not None:
                view = segment.by, segment.of
            elif len(link.members) == 2 and (not change.alone or link.evidence > marginal.evidence):
                view = link.members
        views.append(view)
        words = _change_words(change, number, columns, segment, pairs)
        summaries = chain(*zip(_summary(marginal, 0), _summary(marginal, 1), strict=True))
        lines.append((columns[number].name, change.importance, change.changed, words, *summaries))
    return pd.DataFrame(lines, columns=["feature", "importance", "changed", "change", *_SUMMARIES]), views


def _change_words(change: Change, number: int, columns: Sequence[Column], segment: _Segment | None, pairs: str) -> str:
    parts = [_marginal_words(change.marginal)] if change.alone else []
    clue = change.in_pairs
    if clue is not None and (len(clue.differences) or not change.alone):
        # Across pairs or strata, a plain shift within them can look like a change of shape.
        if change.marginal.evidence <= clue.evidence or clue.kind == "uneven":
            parts.clear()
        parts.insert(0, _paired_words(clue, columns[number], pairs))
    if change.shift is not None:
        parts.append(f"{'higher' if change.shift.rose else 'lower'} than the other columns predict")
    if change.link is not None:
        parts.append(_link_words(change.link, number, columns, segment))
    if not parts and change.changed and columns[number].texts is not None:
        names, _ = columns[number].moved_words(_MOST_WORDS_NAMED)
        parts.append("the wording changed" + f", most in {', '.join(map(repr, names))}" * bool(names))
    return "; ".join(parts) or ("changed together with other columns" if change.changed else "no clear change")


def _paired_words(clue: PairedClue, column: Column, pairs: str) -> str:
    n = column.n
    if clue.kind == "missing":
        return _share_moved("missing values", np.isnan(column.sides).sum(1), n, n)
    if clue.kind == "levels":
        return _share_moved(column.levels[clue.level], np.equal(column.sides, clue.level).sum(1), n, n)
    if clue.kind == "uneven":
        return "shifted in some strata, and less or the other way in others"
    ways = ("rose", "fell") if clue.kind == "location" else ("moved away from the median", "moved towards the median")
    main_way, other_way = ways if clue.rose else ways[::-1]
    moves = clue.differences if clue.rose else -clue.differences
    words = f"{main_way} in {_percent(float(np.mean(moves > 0)))} of {pairs}"
    if (moves == 0).any():
        words += f" and {other_way} in {_percent(float(np.mean(moves < 0)))}"
    typical = float(np.median(moves))
    if typical > 0 and not column.levels:
        words += f", by a median of {column.show_width(typical, typical)}"
    return words


def _link_words(link: Link, number: int, columns: Sequence[Column], segment: _Segment | None) -> str:
    others = " and ".join(_name(columns[member]) for member in link.members if member != number)
    if link.correlations is not None:
        before, after = link.correlations
        style = "z.2f" if abs(after - before) > 0.02 else "z.4f"
        return _moved(f"rank correlation with {others}", before < after, format(before, style), format(after, style))
    if segment is None:
        return f"depends on {others} in a different way"
    subject = "" if segment.of == number else f"{_name(columns[segment.of])}: "
    return f"where {segment.words}, {subject}{_marginal_words(segment.marginal)}"


def _name(column: Column) -> str:
    return column.name if isinstance(column.name, str) else f"column {column.name}"


def _telling_segment(link: Link, columns: Sequence[Column]) -> _Segment | None:
    """Finds the rows in which a change of two columns has the most evidence per row, unless a correlation tells it."""
    if len(link.members) != 2 or link.correlations is not None:
        return None
    segments = [
        _Segment(by, of, f"{_name(columns[by])} is {words}", scan_marginal(columns[of].where(rows)))
        for by, of in (link.members, link.members[::-1])
        for words, rows in _segments(columns[by])
    ]
    clear = [segment for segment in segments if segment.marginal.evidence > _CLEAR]
    # A category is a more natural segment than a range of numbers.
    clear = [segment for segment in clear if columns[segment.by].levels] or clear
    densities = [(segment.marginal.evidence - _CLEAR) / len(segment.marginal.column.values) for segment in clear]
    return clear[np.argmax(densities)] if clear else None


def _segments(column: Column) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the words and the mask of the missing rows, and of each level or else each third of the values."""
    values = column.values
    missing = np.isnan(values)
    distinct = np.unique(values[~missing])
    if missing.any():
        yield "missing", missing
    if column.levels or len(distinct) <= 3:
        named = distinct[distinct < len(column.levels) - column.rare] if column.rare else distinct
        yield from ((column.show(value), values == value) for value in named)
    else:
        low, high = np.quantile(values[~missing], [1 / 3, 2 / 3], method="lower")
        first, second = (column.show(edge, high - low) for edge in (low, high))
        yield f"up to {first}", values <= low
        yield f"between {first} and {second}", (values > low) & (values <= high)
        yield f"above {second}", values > high


def _marginal_words(marginal: Marginal) -> str:
    """Tells the stronger of the changes in the missing and in the present values, and the other if it is very clear."""
    clues = [clue for clue in marginal.clues if clue.kind == "missing"]
    if of_values := [clue for clue in marginal.clues if clue.kind != "missing"]:
        clues.append(max(of_values, key=lambda clue: clue.evidence))
    clues += [clue for clue in marginal.clues if clue.kind == "words" and clue not in clues]
    parts = []
    for clue in clues:
        if clue.evidence <= _CLEAR + 2 and clue.evidence != marginal.evidence:
            continue
        if clue.kind == "missing":
            words = _share_moved("missing values", clue.counts, *map(len, marginal.column.sides))
        elif clue.kind == "words":
            names, counts = marginal.column.moved_words(_MOST_WORDS_NAMED)
            n, m = len(marginal.x), len(marginal.y)
            words = ", ".join(_share_moved(repr(name), own, n, m) for name, own in zip(names, counts.T, strict=True))
        elif _is_told_by_level(marginal.column):
            words = _level_words(marginal, clue)
        else:
            words = "in characters, " * (marginal.column.texts is not None) + _value_words(marginal, clue)
        parts.append((clue.evidence, words))
    return "; ".join(words for _, words in sorted(parts, reverse=True))


def _is_told_by_level(column: Column) -> bool:
    return column.is_unordered or 0 < len(column.levels) <= 2


def _level_words(marginal: Marginal, strongest: Clue) -> str:
    n, m = len(marginal.x), len(marginal.y)
    names, counts = _named_levels(marginal)
    if share_evidence(counts, n, m).sum() < strongest.evidence / 2:
        return "the mix of rare values changed"
    return ", ".join(_share_moved(names[i], counts[:, i], n, m) for i in _moved_levels(counts))


def _value_words(marginal: Marginal, strongest: Clue) -> str:
    column, x, y, clues = marginal
    needed = {kind: max(share * strongest.evidence, _CLEAR) for kind, share in _PLAINEST.items()}
    plain = [clue for kind in needed for clue in clues if clue.kind == kind and clue.evidence >= needed[kind]]
    clue = plain[0] if plain else strongest
    before, after = _quartiles(x), _quartiles(y)
    scale = _scale(x, y)
    if clue.kind == "location":
        name, a, b = ("median", before[1], after[1]) if before[1] != after[1] else ("mean", x.mean(), y.mean())
        if name == "median" or not column.levels:
            return _moved(name, a < b, *(column.show(value, min(scale, 10 * abs(b - a))) for value in (a, b)))
    if clue.kind == "spread" and not column.levels:
        name, a, b = "interquartile range", before[2] - before[0], after[2] - after[0]
        if abs(b - a) <= 0.1 * max(a, b):
            name, a, b = "standard deviation", x.std(), y.std()
        return _moved(name, a < b, *(column.show_width(value, 10 * abs(b - a)) for value in (a, b)))
    if clue.kind in ("location", "spread"):  # Ordered levels have no mean or width, so a tail tells their change.
        clue = next(other for other in clues if other.kind == "tail")
    return _share_moved(_set_words(column, clue, scale), clue.counts, len(x), len(y))


def _set_words(column: Column, clue: Clue, scale: float) -> str:
    if clue.kind == "ties":
        return "values that repeat exactly"
    if clue.low == clue.high:
        return f"the value {column.show(clue.low)}"
    ends = [column.show(end, scale) for end in (clue.low, clue.high) if math.isfinite(end)]
    if len(ends) == 2:
        return f"values between {ends[0]} and {ends[1]}"
    return f"values of {ends[0]} or {'more' if math.isfinite(clue.low) else 'less'}"


def _named_levels(marginal: Marginal) -> tuple[list[str], np.ndarray]:
    """Returns the levels' names and (2, levels) counts. The groups of rare values mean nothing, and are merged."""
    levels = marginal.column.levels
    counts = marginal.level_counts()
    common = len(levels) - marginal.column.rare
    return [*levels[:common], "rare values"], np.column_stack([counts[:, :common], counts[:, common:].sum(1)])


def _moved_levels(counts: np.ndarray) -> list[int]:
    """Returns the levels with the most evidence, or the commonest if none has any. Of two, it is the one that rose."""
    n, m = counts.sum(1)
    used = np.flatnonzero(counts.sum(0))
    if len(used) == 2:
        return [used[np.argmax(counts[1, used] / m - counts[0, used] / n)]]
    evidence = share_evidence(counts, n, m)
    return _largest(evidence if evidence.max() > 1e-6 else counts.sum(0))


def _largest(values: np.ndarray) -> list[int]:
    return [i for i in np.argsort(-values, kind="stable")[:_MOST_LEVELS_NAMED] if values[i] >= values.max() / 3]


def _share_moved(name: str, counts: Sequence[int] | np.ndarray, n: int, m: int) -> str:
    before, after = counts[0] / n, counts[1] / m
    digits = 2 if abs(after - before) >= 0.1 * max(before, after) else 3
    return _moved(name, before < after, _percent(before, digits), _percent(after, digits))


def _moved(name: str, rose: bool, before: str, after: str) -> str:
    return f"{name} {'rose' if rose else 'fell'} from {before} to {after}"


def _percent(share: float, digits: int = 2) -> str:
    if 0.99 < share < 1:  # Two digits would round this to 99% or 100%.
        digits += 1
    rounded = float(f"{100 * share:.{digits}g}")
    return f"{rounded:g}%"


def _quartiles(ordered: np.ndarray) -> list[float]:
    """Returns the three quartiles as values that occur, so that a level or a count stays one."""
    return [float(ordered[(len(ordered) - 1) * k // 4]) if len(ordered) else math.nan for k in (1, 2, 3)]


def _scale(*sides: np.ndarray) -> float:
    """Returns the narrowest spread that is not zero: a sample's interquartile range, or failing that its range."""
    spreads = []
    for side in sides:
        low, _, high = _quartiles(side)
        spreads.append((high - low) or side[-1] - side[0])
    return min((spread for spread in spreads if spread), default=0)


def _summary(marginal: Marginal, sample: int) -> tuple[str, float, float, float]:
    """Returns a sample's state in words, its median and interquartile range if it is numbers, and its share missing."""
    column = marginal.column
    values = marginal.y if sample else marginal.x
    low, median, high = _quartiles(values)
    missing = 1 - len(values) / len(column.sides[sample])
    parts = []
    if len(values) and _is_told_by_level(column):
        names, counts = _named_levels(marginal)
        shown = _moved_levels(counts) if counts.sum(1).all() else _largest(counts.sum(0))
        parts += [f"{names[i]} {_percent(counts[sample, i] / len(values))}" for i in shown]
    elif len(values):
        scale = _scale(values)
        parts.append(f"{column.show(median, scale)} ({column.show(low, scale)} to {column.show(high, scale)})")
    if len(values) and column.texts is not None:
        parts[0] += " characters"
    if missing:
        parts.append(f"{_percent(missing)} missing")
    if column.kind != "numbers" or column.levels:
        return ", ".join(parts), math.nan, math.nan, missing
    return ", ".join(parts), column.origin + median, high - low, missing
