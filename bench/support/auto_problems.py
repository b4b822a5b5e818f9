"""Draws the problems on which the weights of `auto` are fitted. Each has a law, a change of any strength, and sizes.

Each row starts as correlated normal values and a uniform number, which picks its cluster or segment. A change acts
on those, or, if it is a fault of the table, on the rows that the law made of them. A law returns the rows, and a
change alters them in place, at the strength `s`.
"""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, ndtr, ndtri

STRONGEST = 5.0


class Rows(NamedTuple):
    """`fixed` draws what is the same in every trial of a problem, and `rng` what is not."""

    z: np.ndarray
    u: np.ndarray
    fixed: np.random.Generator
    rng: np.random.Generator

    def some(self):
        """Choose one feature, a few, or all."""
        d = self.z.shape[1]
        return slice(self.fixed.choice([1, 1, max(d // 10, 1), max(d // 3, 1), d]))

    def chance(self, share):
        return self.rng.random(len(self.z)) < share


def normal(rows):
    return rows.z


def elliptical(rows):
    count = len(rows.z)
    df = rows.fixed.choice([3, 5, 8, 12])
    share = rows.fixed.choice([0.4, 1])
    laplace = rows.fixed.random() < 0.25
    variances = rows.rng.exponential(size=count) if laplace else df / rows.rng.chisquare(df, count)
    return rows.z * np.sqrt(np.where(rows.chance(share), variances, 1))[:, None]


def noisy(rows):
    return rows.z + rows.fixed.uniform(0.15, 0.6) * rows.rng.standard_t(rows.fixed.choice([3, 4, 6]), rows.z.shape)


def logistic(rows):
    return log_ndtr(rows.z) - log_ndtr(-rows.z)


def mixture(rows):
    """Make two or three overlapping classes, which lie apart along one direction."""
    d = rows.z.shape[1]
    direction = np.ones(d) if rows.fixed.random() < 0.5 else rows.fixed.normal(size=d)
    classes = np.searchsorted(rows.fixed.uniform(0.2, 0.8, rows.fixed.integers(1, 3)).cumsum(), rows.u)
    return rows.z + rows.fixed.uniform(1.5, 3.5) * classes[:, None] * direction


def bounded(rows):
    return ndtr(rows.z * rows.fixed.choice([1, 1, 0.7]))


def skewed(rows):
    bend = rows.fixed.uniform(0.25, 1)
    return np.exp(bend * rows.z) if rows.fixed.random() < 0.5 else (-np.log(ndtr(-rows.z) + 1e-300)) ** bend**0.5


def _cluster(rows, count):
    return np.minimum(rows.u * count, count - 1).astype(int)


def clusters(rows):
    d = rows.z.shape[1]
    side = rows.fixed.choice([2, 3, 3, 4])
    gap = rows.fixed.choice([4, 5, 6, 8, 25])
    if d >= 50:  # A few clusters are far apart, and may differ in spread.
        count = rows.fixed.choice([2, 3, 5, 8])
        spreads = np.exp(rows.fixed.choice([0, 0, 0.2]) * rows.fixed.normal(size=(count, 1)))
        centres = rows.fixed.normal(0, rows.fixed.choice([0.3, 1, 3]), (count, d))
        return rows.z * spreads[_cluster(rows, count)] + centres[_cluster(rows, count)]
    if d > 3:
        return rows.z + (rows.fixed.normal(size=(side**2, d)) * gap / d**0.5)[_cluster(rows, side**2)]
    cells = np.unravel_index(_cluster(rows, side ** min(d, 2)), [side] * min(d, 2))
    return rows.z + gap * np.pad(np.stack(cells, 1), [(0, 0), (0, d - len(cells))])


def pictures(rows):
    """Make ten classes near a surface of few dimensions, with many zeros."""
    d = rows.z.shape[1]
    fixed, rng = rows.fixed, rows.rng
    k = min(d, fixed.integers(5, 14))
    codes = rows.z[:, :k] + fixed.normal(0, 0.9, (10, k))[_cluster(rows, 10)]
    levels = codes @ fixed.normal(0, k**-0.5, (k, d)) + fixed.normal(-0.3, 1.2, d)
    return np.maximum(levels + 0.3 * rng.normal(size=levels.shape), 0)


def table(rows):
    """Make measurements, amounts, counts, flags, gaps with their indicators, and one-hot categories."""
    d = rows.z.shape[1]
    columns = []
    for z in rows.z.T:
        kind = rows.fixed.integers(9)
        cut = rows.fixed.uniform(0.3, 1.8)
        levels = rows.fixed.integers(3, 9)
        edges = ndtri(np.cumsum(rows.fixed.dirichlet(np.full(levels, 2)))[:-1])
        missing = rows.chance(ndtr(-cut))
        gappy = np.where(z > cut, 0, rows.rng.normal(size=len(z)))
        one_hot = list(np.searchsorted(edges, z) == rows.fixed.permutation(levels)[:, None])
        columns += [
            [z],
            [np.exp(0.5 * cut * z)],
            [np.floor(np.exp(cut + 0.6 * z))],
            [z > cut - 0.3],
            [np.maximum(z + 1 - cut, 0) ** 2],
            [np.where(missing, 0, z), missing],
            [gappy, z > cut],
            one_hot,
            one_hot,
        ][kind]
        if len(columns) >= d:
            break
    return np.stack(columns[:d], 1).astype(float)


def shift(rows, s):
    changed = rows.z[:, rows.some()]
    changed += s * (rows.fixed.normal(size=changed.shape[1]) if rows.fixed.random() < 0.4 else 1)


def dense_shift(rows, s):
    d = rows.z.shape[1]
    rows.z[:] += s * d**-0.25 * (rows.fixed.normal(size=d) if rows.fixed.random() < 0.8 else 1)


def scale(rows, s):
    rows.z[:, rows.some()] *= np.exp(rows.fixed.choice([-0.5, 0.5]) * s)


def overall_scale(rows, s):
    rows.z[:] *= np.exp(rows.fixed.choice([-0.2, 0.2, 0.2]) * s)


def shift_and_scale(rows, s):
    changed = rows.z[:, rows.some()]
    changed *= np.exp(rows.fixed.choice([-0.5, 0.5]) * s)
    changed += rows.fixed.uniform(0.1, 1) * s


def tails(rows, s):
    changed = rows.z[:, rows.some()]
    df = 1 + 4 / s
    changed *= np.sqrt((df - rows.fixed.choice([0, min(2, df / 2)])) / rows.rng.chisquare(df, changed.shape))


def some_tails(rows, s):
    """A twentieth to a third of the features get Student's tails, which also widen them."""
    changed = rows.z[:, : max(int(rows.z.shape[1] * rows.fixed.uniform(0.05, 0.3)), 1)]
    changed *= np.sqrt((1 + 2 / s) / rows.rng.chisquare(1 + 2 / s, changed.shape))


def shared_tails(rows, s):
    """Each row is stretched by a factor of its own, which leaves the covariance as it was."""
    rows.z[:] *= np.exp(0.1 * s * rows.rng.normal(size=(len(rows.z), 1)) - (0.1 * s) ** 2)


def skew(rows, s):
    changed = rows.z[:, rows.some()]
    bend = 0.3 * s
    changed[:] = (np.exp(bend * changed - bend**2 / 2) - 1) / np.sqrt(np.expm1(bend**2))


def split(rows, s):
    changed = rows.z[:, rows.some()]
    changed += s * rows.rng.choice([-1, 1], changed.shape)
    changed /= np.hypot(1, s * rows.fixed.choice([0, 1]))


def correlation(rows, s):
    d = rows.z.shape[1]
    changed = rows.z[:, 1 : rows.fixed.choice([2, 2, max(d // 4, 2), d])]
    angle = np.arctan(s)
    changed[:] = np.cos(angle) * changed + np.sin(angle) * rows.z[:, :1]


def chain(rows, s):
    """Each feature takes in some of the one before it, or all take in one new factor."""
    other = np.roll(rows.z, 1, 1) if rows.fixed.random() < 0.6 else rows.rng.normal(size=(len(rows.z), 1))
    rows.z[:] = (rows.z + s * other) / np.hypot(1, s)


def curve(rows, s):
    angle = np.arctan(s)
    frequency = rows.fixed.uniform(1, 4)
    rows.z[:, 1] = np.cos(angle) * rows.z[:, 1] + np.sin(angle) * 2**0.5 * np.sin(frequency * np.abs(rows.z[:, 0]) - 1)


def wiggle(rows, s):
    """Some rows lie on a fine curve, which leaves both features' own laws as they were."""
    hit = rows.chance(s)
    along = rows.fixed.uniform(5, 14) * ndtr(rows.z[hit, 0]) + 0.03 * rows.z[hit, 1]
    rows.z[hit, 1] = ndtri(np.clip(np.abs(2 * (along % 1) - 1), 1e-4, 1 - 1e-4))


def parity(rows, s):
    last = 1 if rows.z.shape[1] == 2 or rows.fixed.random() < 0.3 else 2
    hit = rows.chance(s)
    rows.z[hit, last] = np.abs(rows.z[hit, last]) * np.sign(rows.z[hit, :last].prod(1))


def ripple(rows, s):
    """The density of the first one or two ranks is multiplied by a wave, or by bumps of either sign."""
    k = min(rows.z.shape[1], rows.fixed.integers(1, 3))
    cells = rows.fixed.choice([1, 2, 2, 3])
    ranks = rows.rng.random((4 * len(rows.z) + 40, k))
    signs = rows.rng.choice([-1, 1], [cells] * k)
    wave = np.sin(2 * np.pi * cells * ranks).prod(1)
    if rows.fixed.random() < 0.6:
        wave *= signs[tuple((ranks * cells).astype(int).T)]
    rows.z[:, :k] = ndtri(ranks[2 * rows.rng.random(len(ranks)) < 1 + s * wave][: len(rows.z)])


def bump(rows, s):
    changed = rows.z[:, rows.some()]
    hit = rows.chance(s / 4)
    width = rows.fixed.uniform(0.1, 0.5)
    changed[hit] = rows.fixed.normal(0, 0.8, changed.shape[1]) + width * changed[hit]


def outliers(rows, s):
    changed = rows.z[:, rows.some()]
    hit = rows.chance(s / 10)
    far = rows.fixed.uniform(3, 6)
    sides = rows.rng.choice([1, rows.fixed.choice([-1, 1])], changed[hit].shape)
    changed[hit] = rows.fixed.uniform(0.4, 1) * changed[hit] + sides * far / changed.shape[1] ** 0.25


def segment(rows, s):
    """Change the rows of one cluster, or those in which the second feature is high."""
    inside = rows.u < rows.fixed.choice([1 / 4, 1 / 9])
    if rows.z.shape[1] > 1 and rows.fixed.random() < 0.3:
        inside = rows.z[:, 1] > rows.fixed.uniform(0.5, 1.3)
    part = rows._replace(z=rows.z[inside])
    change = shift if rows.fixed.random() < 0.5 else overall_scale
    change(part, 2 * s)
    rows.z[inside] = part.z


def tilt(rows, s):
    """Each cluster gets a correlation of its own."""
    angle = np.arctan(s) * rows.fixed.choice([-1, 1], 144)[_cluster(rows, rows.fixed.choice([2, 9]))]
    rows.z[:, 1] = np.cos(angle) * rows.z[:, 1] + np.sin(angle) * rows.z[:, 0]


def proportions(rows, s):
    """Some clusters grow rarer."""
    rare = rows.fixed.choice([0.1, 0.25, 0.5])
    moved = (rows.u < rare) & rows.chance(s)
    rows.u[moved] = rows.rng.uniform(rare, 1, moved.sum())


def mass_point(rows, s):
    rows.z[rows.chance(s / 10), 0] = rows.fixed.choice([0, 0.37])


def rounding(rows, s):
    hit = rows.chance(s)
    step = rows.fixed.choice([0.05, 0.25, 0.5])
    rows.z[hit, 0] = np.round(rows.z[hit, 0] / step) * step


def sentinel(rows, s):
    rows.z[rows.chance(s / 10), 0] = rows.fixed.choice([-999, 9999])


def cap(rows, s):
    rows.z[:, 0] = np.minimum(rows.z[:, 0], np.quantile(rows.z[:, 0], 1 - s / 10))


FAULTS = (mass_point, rounding, sentinel, cap)
_SMOOTH = {normal: 6, elliptical: 1.5, noisy: 0.7, bounded: 1, skewed: 1.5, clusters: 0.5, pictures: 0.4, table: 1.5}
_SMOOTH |= {logistic: 0.7, mixture: 1}
_PLAIN = {normal: 6, bounded: 1, skewed: 1, table: 1}
# Each change has its odds with 1, with 2 or 3, with up to 20 and with more features, and then the odds of its laws.
CHANGES = {
    shift: ((24, 12, 14, 12), _SMOOTH),
    dense_shift: ((0, 10, 14, 14), _SMOOTH),
    scale: ((10, 4, 7, 16), _SMOOTH),
    overall_scale: ((0, 5, 16, 22), {normal: 3, elliptical: 4, noisy: 1.5, clusters: 3}),
    shift_and_scale: ((6, 2, 5, 8), _SMOOTH),
    tails: ((7, 1, 2, 9), {normal: 3, noisy: 1}),
    skew: ((6, 1, 1, 1), {normal: 1}),
    split: ((4, 1, 1, 1), {normal: 1}),
    correlation: ((0, 3, 5, 3), _SMOOTH | {table: 6}),
    curve: ((0, 3, 2, 0), _PLAIN),
    wiggle: ((0, 3, 0, 0), _PLAIN),
    parity: ((0, 2, 3, 1), _PLAIN),
    ripple: ((18, 18, 1, 0), {bounded: 4, normal: 1}),
    bump: ((8, 3, 2, 1), {bounded: 1, normal: 1, skewed: 1}),
    outliers: ((8, 2, 2, 2), _PLAIN),
    segment: ((2, 14, 5, 2), {clusters: 3, table: 1.5}),
    tilt: ((0, 10, 1, 0), {clusters: 1}),
    proportions: ((1, 2, 3, 7), {clusters: 1, pictures: 3}),
    mass_point: ((1, 1, 2, 1), _PLAIN),
    rounding: ((1, 1, 1, 1), {normal: 1, skewed: 1}),
    sentinel: ((1, 1, 3, 1), _PLAIN),
    cap: ((1, 1, 1, 1), {normal: 1, skewed: 1}),
}
LAWS = {law.__name__: law for law in _SMOOTH}
# With 5 to 100 features, each of these is added three times, since the odds above make such dependence rare.
_ADDED = [(table, correlation), (table, correlation), (table, segment), (table, shift), (normal, chain)]
# From 50 features, each of these is added once at each of the sizes.
_ADDED_WIDE = [
    (normal, some_tails),
    (normal, some_tails),
    (normal, scale),
    (normal, dense_shift),
    (elliptical, overall_scale),
]
_WIDE_SIZES = (110, 110), (60, 60), (100, 12), (12, 100)
_BY_NAME = {change.__name__: change for change in (*CHANGES, chain, some_tails, shared_tails)}
# Each number of features gets this many problems.
FEATURES = {1: 150, 2: 110, 3: 40, 5: 50, 10: 90, 20: 70, 50: 90, 100: 80, 300: 60, 800: 40}
_SIZES = {(20, 20): 1, (100, 12): 2, (50, 50): 2, (110, 110): 4, (250, 250): 3, (500, 500): 3, (800, 150): 1}


@dataclasses.dataclass(frozen=True)
class Problem:
    law: str
    change: str
    d: int
    n: int
    m: int
    seed: int

    @property
    def importance(self):
        """Plain shifts are what users try first. The other kinds here are commoner in practice than their odds say."""
        if self.change in ("shift", "dense_shift"):
            return 2 if self.law == "table" or (self.law == "normal" and self.d > 1) else 1
        if self.change == "overall_scale" and self.law != "clusters" and self.d >= 5:
            return 1.5
        if self.change == "proportions":
            return 2
        return 3 if self.change in ("scale", "tails", "some_tails", "shift_and_scale") and self.d >= 100 else 1

    def sample(self, rng, strength):
        layout, for_law, for_change = (np.random.default_rng([self.seed, part]) for part in range(3))
        z = rng.normal(size=(self.n + self.m, self.d))
        u = rng.random(self.n + self.m)
        change = _BY_NAME[self.change]
        # The features are independent, form a chain, or share three factors.
        kind = layout.choice(3, p=[0.5, 0.3, 0.2])
        link = layout.uniform(0.3, 0.8)
        if kind == 1 and change not in (ripple, tilt):
            for j in range(1, self.d):
                z[:, j] = link * z[:, j - 1] + (1 - link**2) ** 0.5 * z[:, j]
        elif kind == 2 and change not in (ripple, tilt):
            loadings = layout.normal(0, link, (3, self.d))
            z = (z + rng.normal(size=(len(z), 3)) @ loadings) / np.sqrt(1 + (loadings**2).sum(0))
        changed = slice(self.n) if layout.random() < 0.25 else slice(self.n, None)
        if change not in FAULTS:
            change(Rows(z[changed], u[changed], for_change, rng), strength)
        rows = LAWS[self.law](Rows(z, u, for_law, rng))
        if change in FAULTS:
            change(Rows(rows[changed], u[changed], for_change, rng), strength)
        return rows[: self.n], rows[self.n :]


def _pick(rng, odds):
    weights = np.array(list(odds.values()), float)
    return list(odds)[rng.choice(len(odds), p=weights / weights.sum())]


def problems(d, seed):
    """The changes come in their exact proportions."""
    rng = np.random.default_rng([seed, d])
    band = np.searchsorted([1, 3, 20], d)
    ends = np.cumsum([odds[band] for odds, _ in CHANGES.values()])
    for place in (np.arange(FEATURES[d]) + rng.random()) / FEATURES[d] * ends[-1]:
        change = list(CHANGES)[np.searchsorted(ends, place)]
        laws = {law: odds for law, odds in CHANGES[change][1].items() if law is not pictures or d >= 10}
        smooth = change in (shift, dense_shift, scale, overall_scale, shift_and_scale) or (change is tails and d > 20)
        fewest = 0 if smooth else 950 if change is wiggle else 220
        most = next(rows for widest, rows in ((50, 1000), (100, 500), (np.inf, 220)) if d <= widest)
        sizes = {size: odds for size, odds in _SIZES.items() if fewest <= sum(size) <= most}
        yield Problem(_pick(rng, laws).__name__, change.__name__, d, *_pick(rng, sizes), int(rng.integers(2**31)))
    for law, change in _ADDED * 3 * (5 <= d <= 100):
        n = 250 if d > 20 else int(rng.choice([250, 500]))
        yield Problem(law.__name__, change.__name__, d, n, n, int(rng.integers(2**31)))
    for (law, change), sizes in itertools.product(_ADDED_WIDE * (d >= 50), _WIDE_SIZES):
        yield Problem(law.__name__, change.__name__, d, *sizes, int(rng.integers(2**31)))
    for n in (50, 110) * (d >= 5):
        yield Problem("normal", "shared_tails", d, n, n, int(rng.integers(2**31)))
