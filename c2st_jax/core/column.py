"""One of a user's columns over the pooled rows, and its values in words."""

import dataclasses
import datetime
import functools
import math
import re
from collections import Counter
from collections.abc import Hashable
from typing import Self

import numpy as np

UNORDERED_KINDS = ("text", "categories")
FREE_TEXT = "free text"
_DAY = 86400  # seconds
# Chinese and Japanese put no spaces between words, so each of their characters counts as one.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+(?:'[a-z]{1,2}\b)?|[\U0001f300-\U0001faff]")


def words_of(text: str) -> list[str]:
    return _WORD.findall(text.lower())


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """The first `n` values are x's. NaN is missing, and a level is its number in `levels`.

    Dates and durations are in seconds. Dates, and integers too wide for a float, count from `origin`.
    The last `rare` levels each stand for many rare values. The values of free text are the lengths of its `texts`.
    """

    name: Hashable
    values: np.ndarray
    n: int
    kind: str = "numbers"
    levels: tuple[str, ...] = ()
    origin: int = 0
    rare: int = 0
    zone: datetime.tzinfo | None = None
    texts: np.ndarray | None = None

    @property
    def is_unordered(self) -> bool:
        return self.kind in UNORDERED_KINDS

    @property
    def sides(self) -> tuple[np.ndarray, np.ndarray]:
        return self.values[: self.n], self.values[self.n :]

    def where(self, rows: np.ndarray) -> Self:
        """Keeps the rows that a boolean mask marks."""
        texts = None if self.texts is None else self.texts[rows]
        return dataclasses.replace(self, values=self.values[rows], n=int(rows[: self.n].sum()), texts=texts)

    @functools.cached_property
    def word_counts(self) -> tuple[list[str], np.ndarray]:
        """The words that several texts have, and the (2, words) counts of the texts of x and of y that have each."""
        assert self.texts is not None
        x, y = (
            Counter(word for text in side for word in set(words_of(text))) for side in np.split(self.texts, [self.n])
        )
        words = sorted(word for word, count in (x + y).items() if count > 1)
        return words, np.array([[side[word] for word in words] for side in (x, y)], int)

    def moved_words(self, most: int) -> tuple[list[str], np.ndarray]:
        """Returns the words whose share of the texts changed most, some each way, and their (2, words) counts."""
        words, counts = self.word_counts
        n, m = (max(np.count_nonzero(~np.isnan(side)), 1) for side in self.sides)
        # The arcsine of its root gives a share one variance, however rare the word is.
        moves = np.arcsin(np.sqrt(counts[1] / m)) - np.arcsin(np.sqrt(counts[0] / n))
        order = np.argsort(-np.abs(moves), kind="stable")
        order = order[np.abs(moves[order]) > np.abs(moves).max(initial=0) / 2]
        chosen = np.r_[order[moves[order] > 0][: most // 2], order[moves[order] < 0][: most // 2]]
        return [words[i] for i in chosen], counts[:, chosen]

    def show(self, value: float, scale: float = 0) -> str:
        """Writes a value with enough digits to resolve a tenth of `scale`, or with all of them if that is 0."""
        if self.levels:
            return self.levels[round(value)]
        if self.kind == "dates":
            return self._date(self.origin + round(value), scale)
        return f"{self.origin + round(value):,}" if self.origin else self.show_width(value, scale)

    def show_width(self, width: float, scale: float) -> str:
        """Writes a difference between two values."""
        if self.kind not in ("dates", "durations"):
            return _number(width, scale)
        if abs(width) >= 2 * _DAY:
            return f"{_number(width / _DAY, scale / _DAY)} days"
        if abs(width) < 60 or 0 < scale < 10:
            return f"{_number(width, scale)} s"
        return ("-" if width < 0 else "") + str(datetime.timedelta(seconds=round(abs(width))))

    def _date(self, seconds: int, scale: float) -> str:
        if self.zone is not None:
            # On Windows, `fromtimestamp` refuses dates before 1970.
            instant = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC) + datetime.timedelta(seconds=int(seconds))
            local = instant.astimezone(self.zone).replace(tzinfo=datetime.UTC)
            seconds = round(local.timestamp())
        clock_unit = "m" if scale >= 600 else "s"
        unit = "D" if scale >= 10 * _DAY or seconds % _DAY == 0 else clock_unit
        text = str(np.datetime64(seconds, "s").astype(f"M8[{unit}]")).replace("T", " ")
        return f"{text} UTC" if str(self.zone) == "UTC" else text


def _number(value: float, scale: float) -> str:
    digits = 7
    if value % 1 == 0 and abs(value) < 1e15:
        digits = 15
    elif 0 < scale < math.inf and math.isfinite(value):
        digits = min(3 + max(math.floor(math.log10(abs(value))) - math.floor(math.log10(scale)), 0), 15)
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded:z,.15g}"
