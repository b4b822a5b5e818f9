"""Draws weighted samples. Under its weights x is standard normal in two columns, and y is that plus a `shift`."""

from typing import NamedTuple

import numpy as np


class Weighted(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    weights: tuple[np.ndarray, np.ndarray | None]


def _normal(rng: np.random.Generator, rows: int, mean: float = 0) -> np.ndarray:
    return rng.normal([mean, 0], size=(rows, 2))


def importance(rng: np.random.Generator, n: int, m: int, offset: float, shift: float = 0) -> Weighted:
    """x is drawn `offset` away, so its weights are lognormal, and have no bound."""
    x = _normal(rng, n, offset)
    return Weighted(x, _normal(rng, m, shift), (np.exp(-offset * x[:, 0]), None))


def survey(rng: np.random.Generator, n: int, m: int, ratio: float, shift: float = 0) -> Weighted:
    """x has `ratio` times too many rows above zero."""
    x, is_over = _normal(rng, n), rng.random(n) < ratio / (1 + ratio)
    x[:, 0] = np.abs(x[:, 0]) * np.where(is_over, 1, -1)
    return Weighted(x, _normal(rng, m, shift), (np.where(is_over, 1, ratio + 0.0) / 7, None))


def _with_negatives(rng: np.random.Generator, rows: int, share: float, place: float) -> tuple[np.ndarray, np.ndarray]:
    """A `share` of the rows is negative and lies near `place`, where as many positive rows cancel it on average."""
    kinds = rng.choice(3, rows, p=[share, share, 1 - 2 * share])
    cancelled = [place, 0] + 0.5 * _normal(rng, rows)
    return np.where(kinds[:, None] < 2, cancelled, _normal(rng, rows)), np.where(kinds == 0, -1.0, 1.0)


def signed(rng: np.random.Generator, n: int, m: int, share: float, place: float = 1.5, shift: float = 0) -> Weighted:
    x, signs = _with_negatives(rng, n, share, place)
    return Weighted(x, _normal(rng, m, shift), (signs, None))


def both_signed(
    rng: np.random.Generator, n: int, m: int, share: float, place: float = 1.5, shift: float = 0
) -> Weighted:
    """The weights also vary in size."""
    (x, of_x), (y, of_y) = (_with_negatives(rng, rows, share, place) for rows in (n, m))
    return Weighted(x, y + np.array([shift, 0]), (of_x * rng.uniform(1, 2, n), of_y * rng.uniform(1, 2, m)))


def same_rows(rng: np.random.Generator, n: int, m: int, shift: float = 0) -> Weighted:
    """One set of rows has two weightings, which differ by noise."""
    rows = _normal(rng, n)
    noise = rng.uniform(size=(2, n))
    return Weighted(rows, rows, (noise[0], noise[1] * np.exp(shift * rows[:, 0].clip(-3, 3))))
