"""The linear-time maximum mean discrepancy test."""

import numpy as np
from jax import Array

from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.designs import ROWS_OR_GROUPS
from c2st_jax.core.fields import FRACTION, one_of, pytree, static
from c2st_jax.core.loops import block_rows, fold_blocks
from c2st_jax.core.method import AbstractLearner, Fit, Outcome
from c2st_jax.core.primitives import at
from c2st_jax.core.random import subkeys
from c2st_jax.core.runners import lax, xp
from c2st_jax.core.sizes import Count, as_float, indices, least, most, quotient, remainder, zero_padding
from c2st_jax.kit.base import check_split, feature_room, held_fixed, report, row_counts
from c2st_jax.methods.kernel.base import MMD, leading_median
from c2st_jax.numerics.distances import MeanKernels, paired_kernel, radial_kernel
from c2st_jax.numerics.permutations import EPS, PValue, flipped_sums, group_means, sign_flip_pvalue, swap_at_random
from c2st_jax.numerics.tails import log_normal_tail

# Tuning tries these multiples of the median distance. It limits its terms, its terms times the features, and the
# partners of each row. All four are heuristics.
_BANDWIDTHS = np.geomspace(1 / 12, 4, 17, dtype=np.float32)
_TUNING_TERMS = 8192
_TUNING_CELLS = 2**19
_MOST_SHIFTS = 16
# A normalised sum of randomly signed terms has at most 3.18 times the normal tail (Bentkus and Dzindzalieta, 2015).
_LOG_TAIL_FACTOR = 1.16


@pytree
class LinearMMD(MMD, AbstractLearner[MeanKernels]):
    """The linear-time maximum mean discrepancy test, `mmd_linear`: quick on huge samples, and weak on small ones.

    The statistic estimates the squared MMD. It is the mean, over disjoint pairs of rows (a, b), of

        h = k(x_a, x_b) + k(y_a, y_b) - k(x_a, y_b) - k(x_b, y_a).

    The larger sample is cut to the size of the smaller. `bandwidth="power"` maximises mean(h) / sd(h) on the training
    rows, and any other bandwidth needs no split.

    Attributes:
        bandwidth: a length in the data's units, "median" for the median distance between rows, or "power" to
            tune it on the training rows. With `standardize`, a length is in standard deviations.
        kernel: "gaussian" is exp(-|a - b|^2 / (2 bandwidth^2)), and "laplace" is exp(-|a - b| / bandwidth).
            Or a JAX function `k(a, b)` or `k(a, b, bandwidth)`, of two rows or two matrices.
        train_fraction: the share of each sample that trains. The rest is tested.
        standardize: whether to scale each feature to unit variance first. None does so for a frame that
            needed encoding, and in `independence_test`, unless the bandwidth is a number.
        null: "permutation" flips the signs of the h. "auto" does too, but bounds a p-value far below what the flips
            can reach. "asymptotic" is the paper's normal law, which rejects too often on few rows.
        permutations: how many times the labels are redrawn for a resampled p-value.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = np.random.default_rng(0).normal([0, 1], size=(100, 2)).T
        >>> cj.two_sample_test(x, y + 2, cj.methods.LinearMMD(bandwidth="median"), rng=0).pvalue <= 0.001
        True

    References:
        Gretton et al., A Kernel Two-Sample Test, 2012.
    """

    schemes = ROWS_OR_GROUPS
    title = "linear MMD"

    train_fraction: float = static(default=0.25, rule=FRACTION, kw_only=True)
    null: str = static(default="auto", rule=one_of("auto", "permutation", "asymptotic"), kw_only=True)

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        if self._tunes_bandwidth:
            check_split(shape, self.train_fraction, train=1, test=4 if self.null == "asymptotic" else 2)

    def smallest_pvalue(self, n: int, m: int) -> float:
        return 0.5 ** (n // 2)

    def memory(self, shape: Shape) -> int:
        return super().memory(shape) + 48 * _TUNING_CELLS

    def feature_room(self, d: int) -> int:
        tunes_alike = feature_room(d) * _TUNING_TERMS <= _TUNING_CELLS
        return feature_room(d) if tunes_alike and isinstance(self.kernel, str) else d

    def fit(self, key: Array, batch: Batch) -> Fit[MeanKernels]:
        """Choose the bandwidth and keep the witness, from two samples of one size."""
        return self._fit(key, batch, batch)

    def _fit(self, key: Array, tuning: Batch, kept: Batch) -> Fit[MeanKernels]:
        coordinates = self.coordinates(key, tuning)
        batch = coordinates(tuning)
        bandwidth = self._most_powerful(batch) if self._tunes_bandwidth else self.untuned_bandwidth(batch, coordinates)
        model = MeanKernels.of(kept, coordinates.scaler, bandwidth)
        return Fit(model, True, self.bandwidth_details(bandwidth, coordinates))

    def test(self, key: Array, batch: Batch) -> Outcome:
        shuffle_key, swap_key, null_key, probe_key = subkeys(key, 4)
        batch, group = batch.shuffled(shuffle_key), batch.group
        training, held_out = batch.split_evenly(self.train_fraction if self._tunes_bandwidth else 0)
        model, _, details = self._fit(probe_key, held_fixed(training if self._tunes_bandwidth else held_out), batch)
        # Each sample's held-out units are cut into the halves a and b.
        terms = held_out.n // group // 2
        half, room = terms * group, held_out.capacity // group // 4 * group
        rows, starts = model.scaler(held_out.rows), (0, half, held_out.n, held_out.n + half)
        xa, xb, ya, yb = (lax.dynamic_slice_in_dim(rows, start, room) for start in starts)
        xa, ya, signs = swap_at_random(swap_key, xa, ya, group)
        left, right = xp.concatenate([xa, ya, xa, xb]), xp.concatenate([xb, yb, yb, ya])
        h = group_means(zero_padding(signs * _h(paired_kernel(self.kernel, left, right, model.bandwidth)), half), group)
        used = training.n + 2 * half
        details |= {"model": model, "rows_used": row_counts(used, used), "rows_tested": row_counts(2 * half, 2 * half)}
        return report(h.sum() / as_float(terms), self._pvalue(null_key, h, terms), details)

    def _pvalue(self, key: Array, h: Array, terms: Count) -> PValue:
        if self.null == "asymptotic":
            mean = h.sum() / as_float(terms)
            error = xp.linalg.norm(zero_padding(h - mean, terms)) * lax.rsqrt(as_float(terms - 1) * as_float(terms))
            return PValue.from_formula(xp.where(error == 0, 0, log_normal_tail(mean / error)))
        sums = flipped_sums(key, h[:, None], terms, self.permutations)[0]
        log_bound = _LOG_TAIL_FACTOR + log_normal_tail(h.sum() / xp.linalg.norm(h))
        return sign_flip_pvalue(sums, h[:, None], self.permutations, log_bound if self.null == "auto" else None)

    def _most_powerful(self, batch: Batch) -> Array:
        """Return the bandwidth at which mean(h) / sd(h) is largest (Gretton et al., Optimal Kernel Choice, 2012)."""
        n, wanted = batch.n, min(_TUNING_TERMS, _TUNING_CELLS // batch.d)
        # Tuning needs no independent terms, so small samples pair each row with several of the later units.
        shifts = least(least(wanted // n, (n // batch.group - 1) // 2), _MOST_SHIFTS)
        terms, room = n * most(shifts, 1), batch.capacity // 2
        capacity = max(min(wanted, _MOST_SHIFTS * room), room)
        size = block_rows(capacity, cpu=1024, accelerator=_TUNING_TERMS)
        grid = leading_median(batch) * _BANDWIDTHS

        def add(block: Array, sums: Array) -> Array:
            term = block * size + indices(size)
            a = remainder(term, n)
            b = remainder(a + batch.group * (quotient(term, n) + 1), n)
            left = at(batch.rows, xp.concatenate([a, a + n, a, b]))
            right = at(batch.rows, xp.concatenate([b, b + n, b + n, a + n]))
            squared = ((left - right) ** 2).sum(1)

            def moments(bandwidth: Array) -> Array:
                if isinstance(self.kernel, str):
                    h = _h(radial_kernel(self.kernel, squared * bandwidth**-2))
                else:
                    h = _h(paired_kernel(self.kernel, left, right, bandwidth))
                h = xp.where(term < terms, h, 0)
                return xp.stack([h.sum(), (h**2).sum()])

            return sums + lax.map(moments, grid)

        means = fold_blocks(add, xp.zeros((len(grid), 2), xp.float32), terms, size, capacity) / as_float(terms)
        return grid[xp.argmax(means[:, 0] * lax.rsqrt(means[:, 1] + 1e-8))]  # This rises with mean(h) / sd(h).


def _h(kernel_values: Array) -> Array:
    xx, yy, xy, yx = kernel_values.reshape(4, -1)
    within, between = xx + yy, xy + yx
    # Terms that cancel must give exactly zero, so that equal samples get p = 1.
    return xp.where(xp.abs(within - between) <= 4 * EPS * xp.abs(within), 0, within - between)
