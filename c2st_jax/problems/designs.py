"""Problems whose rows come in pairs, in strata or from several samples. `drawn_as` tells a test which it is."""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from c2st_jax.core.batch import Shape
from c2st_jax.core.designs import INDEPENDENT, PAIRED, Design, Stratified, design_of_samples, pair_of
from c2st_jax.core.fields import BOOLEAN, FINITE, POSITIVE, at_least, between, pytree, static, traced
from c2st_jax.core.limits import FEATURE_COUNT, MOST_SAMPLES
from c2st_jax.core.padded import Share, ratio_of
from c2st_jax.core.primitives import at
from c2st_jax.core.problem import AbstractProblem
from c2st_jax.core.sizes import C, Count, as_float, indices, train_rows
from c2st_jax.problems.synthetic import Synthetic, first_feature_of_y, from_row, normal

_MOST_STRATA = 256


@pytree
class Pairable(AbstractProblem):
    """With `paired`, row i of x goes with row i of y, and is tested so. Pooling then swaps each pair on a coin."""

    paired: bool = static(default=False, rule=BOOLEAN, kw_only=True)

    def drawn_as(self, n: int, m: int) -> Design:
        return PAIRED if self.paired else INDEPENDENT

    def validate(self, n: int, m: int) -> None:
        super().validate(n, m)
        if self.paired and n != m:
            raise ValueError(f"Pairs need as many rows of y as of x; got {n:,} and {m:,}. Give n alone.")

    def deal(self, key: Array, n: Count, m: Count, capacity: int) -> Array:
        if not (self.paired and self.pooled):
            return super().deal(key, n, m, capacity)
        draw_key, coin_key = jax.random.split(key)
        place = indices(capacity)
        pair = pair_of(place, n)
        partner = jnp.minimum(jnp.where(place < n, place + n, pair), capacity - 1)
        swapped = at(jax.random.bits(coin_key, (capacity,), jnp.uint32), pair) >> 31 == 1
        return at(self.draw(draw_key, n, m, capacity), jnp.where(swapped, partner, place))

    def under_null(self, rng: np.random.Generator, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not self.paired:
            return super().under_null(rng, x, y)
        swapped = rng.integers(2, size=len(x), dtype=bool).reshape(-1, *[1] * (x.ndim - 1))
        return np.where(swapped, y, x), np.where(swapped, x, y)


@pytree
class PairedShift(Pairable, Synthetic):
    """Pairs of correlated N(0, I) rows, with `shift` added to the first feature of y.

    Attributes:
        d: the number of features.
        shift: the mean of y's first feature.
        correlation: between the two rows of a pair, in each feature.
        paired: False tests the same rows as independent samples, which shows what the pairing gains.
        pooled: swap each pair on a coin, so that the null is true. `null()` sets it.

    Examples:
        >>> import jax, numpy as np, c2st_jax as cj
        >>> x, y = cj.problems.PairedShift(correlation=0.9).sample(jax.random.key(0), 1000, 1000)
        >>> print(np.corrcoef(x[:, 0], y[:, 0])[0, 1].round(1))
        0.9
    """

    d: int = static(default=1, rule=FEATURE_COUNT)
    shift: float = traced(default=0.2, rule=FINITE)
    correlation: float = traced(default=0.9, rule=between(-1, 1))
    paired: bool = static(default=True, rule=BOOLEAN, kw_only=True)

    def _has_one_law(self) -> bool:
        return self.shift == 0

    def draw(self, key: Array, n: Count, m: Count, capacity: int) -> Array:
        noise = normal(key, capacity, self.d)
        rho = jnp.float32(self.correlation)
        y = rho * at(noise, pair_of(indices(capacity), n)) + jnp.sqrt(1 - rho**2) * noise
        shifts = jnp.where(first_feature_of_y(n, capacity, self.d), jnp.float32(self.shift), 0)
        return jnp.where(from_row(n, capacity), y, noise) + shifts


@pytree
class StratifiedShift(Synthetic):
    """Strata of N(0, I) rows that x and y mix in different shares, with `shift` added to the first feature of y.

    Attributes:
        d: the number of features.
        shift: the difference between y and x within every stratum.
        strata: how many there are.
        spacing: the distance between the means of neighbouring strata, in each feature.
        imbalance: the first stratum's share of x over the last one's. The shares fall geometrically in x, and rise in
            the same way in y.
        stratified: False tests the same rows with no regard to the strata.
        pooled: deal the rows of each stratum out afresh, so that the null is true. `null()` sets it.

    Examples:
        >>> import jax, c2st_jax as cj
        >>> x, y = cj.problems.StratifiedShift(shift=0.0).sample(jax.random.key(0), 1000, 1000)
        >>> round(float(y.mean() - x.mean()))  # from the mix alone
        1
    """

    d: int = static(default=1, rule=FEATURE_COUNT)
    shift: float = traced(default=0.5, rule=FINITE)
    strata: int = static(default=4, rule=at_least(2, _MOST_STRATA))
    spacing: float = traced(default=1.0, rule=FINITE)
    imbalance: float = static(default=4.0, rule=POSITIVE)
    stratified: bool = static(default=True, rule=BOOLEAN, kw_only=True)

    def _has_one_law(self) -> bool:
        return self.shift == 0 and (self.stratified or self.spacing == 0 or self.imbalance == 1)

    def _ends(self, rows: C, trend: int) -> list[C]:
        """Return the row at which each stratum but the last ends. The shares fall if `trend` is -1, and rise if 1."""
        if isinstance(self.imbalance, Share):
            shares = jax.tree.map(lambda counts: counts[int(trend > 0)], self.imbalance)
            return cast(list[C], train_rows(rows, shares))
        return [train_rows(rows, share) for share in self._shares(trend)]

    def _shares(self, trend: int) -> np.ndarray:
        totals = np.cumsum(float(self.imbalance) ** (trend * np.linspace(-0.5, 0.5, self.strata)))
        return totals[:-1] / totals[-1]

    def padded_fields(self, shape: Shape, capacity: int) -> dict[str, object]:
        """A sampler gets the shares of the rows before each end, those of x and then those of y."""
        ratios = np.array([[ratio_of(share) for share in self._shares(trend)] for trend in (-1, 1)], np.int32)
        return {"imbalance": Share(*np.moveaxis(ratios, -1, 0))}

    def drawn_as(self, n: int, m: int) -> Design:
        return Stratified.of(self._counts(n, -1), self._counts(m, 1)) if self.stratified else INDEPENDENT

    def _counts(self, rows: int, trend: int) -> np.ndarray:
        return np.diff([0, *self._ends(rows, trend), rows])

    def validate(self, n: int, m: int) -> None:
        super().validate(n, m)
        if self.stratified and not np.minimum(self._counts(n, -1), self._counts(m, 1)).any():
            raise ValueError(f"At {n:,} and {m:,} rows no stratum has both samples. Use more rows, or less imbalance.")

    def _unshifted(self, key: Array, n: Count, m: Count, capacity: int) -> Array:
        place = indices(capacity)[:, None]
        x_ends, y_ends = jnp.asarray(self._ends(n, -1)), n + jnp.asarray(self._ends(m, 1))
        stratum = (place >= jnp.where(place < n, x_ends[None], y_ends[None])).sum(1, keepdims=True)
        return normal(key, capacity, self.d) + jnp.float32(self.spacing) * as_float(stratum)

    def draw(self, key: Array, n: Count, m: Count, capacity: int) -> Array:
        shifts = jnp.where(first_feature_of_y(n, capacity, self.d), jnp.float32(self.shift), 0)
        return self._unshifted(key, n, m, capacity) + shifts

    def deal(self, key: Array, n: Count, m: Count, capacity: int) -> Array:
        """Pooled rows stay in their stratum, and a random half of them is shifted."""
        if not (self.pooled and self.stratified):
            return super().deal(key, n, m, capacity)
        draw_key, coin_key = jax.random.split(key)
        moved = (normal(coin_key, capacity, 1) > 0) & first_feature_of_y(0, capacity, self.d)
        return self._unshifted(draw_key, n, m, capacity) + jnp.where(moved, jnp.float32(self.shift), 0)


@pytree
class SeveralSamples(Synthetic):
    """One sample of n rows that differs from the others, which have m rows each and are N(0, I).

    Attributes:
        samples: how many there are in all.
        d: the number of features.
        shift: the mean of the odd sample's first feature.
        ratio: that feature's variance.
        correlation: that feature's correlation with the second.
        pooled: deal the rows of both samples out afresh, so that the null is true. `null()` sets it.

    Examples:
        >>> import c2st_jax as cj
        >>> problem = cj.problems.SeveralSamples(samples=4, shift=2.0)
        >>> cj.power(problem, "hotelling", n=30, trials=20, rng=0, progress=False).table.power.item()
        1.0
    """

    samples: int = static(default=3, rule=at_least(2, MOST_SAMPLES))
    d: int = static(default=2, rule=FEATURE_COUNT)
    shift: float = traced(default=0.5, rule=FINITE)
    ratio: float = traced(default=1.0, rule=POSITIVE)
    correlation: float = traced(default=0.0, rule=between(-1, 1))

    def _has_one_law(self) -> bool:
        return self.shift == 0 and self.ratio == 1 and self.correlation == 0

    def drawn_as(self, n: int, m: int) -> Design:
        return design_of_samples([n, *[m] * (self.samples - 1)])

    def validate(self, n: int, m: int) -> None:
        super().validate(n, m)
        if self.d == 1 and isinstance(self.correlation, int | float) and self.correlation:
            raise ValueError("A correlation needs a second feature. Use d=2 or more.")

    def draw(self, key: Array, n: Count, m: Count, capacity: int) -> Array:
        noise = normal(key, capacity, self.d)
        rho = jnp.float32(self.correlation)
        first = jnp.sqrt(1 - rho**2) * noise[:, :1] + rho * noise[:, 1:2].sum(1, keepdims=True)
        changed = jnp.sqrt(jnp.float32(self.ratio)) * first + jnp.float32(self.shift)
        return jnp.where(~from_row(n, capacity) & first_feature_of_y(0, capacity, self.d), changed, noise)
