"""The changes as users get them: a table, and what to draw for each."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from c2st_jax.api.changes.margins import Margin
from c2st_jax.api.changes.ranking import Change
from c2st_jax.api.changes.words import Segment, describe, quartiles, states, telling_segment

_MOST_SEARCHED = 20


def tabulate(changes: Sequence[Change], pairs: str = "pairs") -> tuple[pd.DataFrame, list[tuple[int, ...]]]:
    """A line for each column, the most changed first, and the numbers of the columns that show each line's change."""
    columns, lines, views = [change.margin.column for change in changes], [], []
    segments: dict[tuple[int, ...], Segment | None] = {}
    for number in np.argsort([-change.evidence for change in changes], kind="stable").tolist():
        change, segment = changes[number], None
        view: tuple[int, ...] = (number,)
        if (link := change.link) is not None:
            if link.members not in segments and len(segments) < _MOST_SEARCHED:
                segments[link.members] = telling_segment(link, columns)
            segment = segments.get(link.members)
            if len(link.members) == 2 and (segment or not change.alone or link.evidence > change.margin.evidence):
                view = (segment.by, segment.of) if segment else link.members
        views.append(view)
        words = describe(change, number, columns, segment, pairs), *states(change.margin)
        lines.append((columns[number].name, change.importance, change.changed, *words, *_figures(change.margin)))
    figures = [f"{figure}_{sample}" for figure in ("median", "iqr", "missing") for sample in "xy"]
    return pd.DataFrame(
        lines, columns=["feature", "importance", "changed", "change", "before", "after", *figures]
    ), views


def _figures(margin: Margin) -> list[float]:
    column, sides = margin.column, (margin.x, margin.y)
    are_numbers = column.kind == "numbers" and not column.levels
    each = [quartiles(side) if are_numbers else [math.nan] * 3 for side in sides]
    missing = [1 - len(side) / len(given) for side, given in zip(sides, column.sides, strict=True)]
    return [*(column.origin + median for _, median, _ in each), *(high - low for low, _, high in each), *missing]
