"""MMD-FUSE: a soft maximum of normalised MMDs over twenty kernels."""

from jax import Array

from c2st_jax import kit
from c2st_jax.kit import Batch, Outcome, Shape, xp


@kit.pytree
class MMDFuse(kit.DistanceMethod):
    """MMD-FUSE, `mmd_fuse`: it combines Laplace and Gaussian kernels at many bandwidths, with no split of the data.

    With k = min(n, m) and K a kernel's matrix without its diagonal, the statistic is

        log mean exp(c (k (k - 1))^1.5 MMD^2 / |K|),

    where |K| is the Frobenius norm. The kernels are exp(-sqrt(2) L1 / h) and exp(-L2^2 / (2 h^2)). For each norm, h
    runs evenly from half the 5% point of the pooled distances to twice the 95% point.

    Attributes:
        n_bandwidths: how many each norm has. `details["bandwidths"]` has those of L1, and then those of L2.
        lambda_multiplier: c. At 1, as in the authors' code, the statistic is nearly the largest of the scores. Their
            paper's formula is c = 1 / k, roughly, which is nearer to the mean.
        standardize: whether to scale each feature to unit variance first. None does so for a frame that needed
            encoding, and in `independence_test`.
        max_rows: the most pooled rows to accept, as the time is quadratic. None lifts the limit.
        permutations: how many times the labels are redrawn for a resampled p-value.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = np.random.default_rng(0).normal(0, [1, 3], size=(100, 2)).T
        >>> cj.two_sample_test(x, y, cj.methods.MMDFuse(), rng=0).pvalue
        0.0005

    References:
        Biggs, Schrab and Gretton, MMD-FUSE, 2023.
    """

    title = "MMD-FUSE"
    schemes = kit.ALL_SCHEMES
    compile_seconds = 4.0

    n_bandwidths: int = kit.static(default=10, rule=kit.at_least(2, 100))
    lambda_multiplier: float = kit.traced(default=1.0, rule=kit.POSITIVE)
    max_rows: int | None = kit.static(default=50_000, rule=kit.MAX_ROWS, kw_only=True)
    permutations: int = kit.static(default=1999, rule=kit.PERMUTATIONS, kw_only=True)

    @property
    def kernel_count(self) -> int:  # type: ignore[override]
        return 2 * self.n_bandwidths

    def numpy_seconds(self, shape: Shape) -> float:
        return super().numpy_seconds(shape) + 1e-9 * shape.d * (shape.n + shape.m) ** 2

    def test(self, key: Array, batch: Batch) -> Outcome:
        pooled = self.pool(key, batch)
        steps = kit.as_float(kit.indices(self.n_bandwidths)) / (self.n_bandwidths - 1)
        ends = (pooled.ordered_distances(_places, distance) for distance in (kit.manhattan_distances, None))
        of_l1, of_l2 = (low / 2 + steps * (2 * high - low / 2) for low, high in ends)
        mmds = pooled.mmds(kit.laplace_and_gaussian(of_l1 / 2**0.5, of_l2 * 2**0.5))
        k = xp.minimum(*pooled.sizes)
        scales = self.lambda_multiplier * (k * (k - 1)) * xp.sqrt(k * (k - 1) / xp.maximum(mmds.squares, 1e-30))
        scores = scales[:, None] * mmds.values
        top = scores.max(0)
        statistics = top + xp.log(xp.exp(scores - top[None]).mean(0))
        details = {"bandwidths": xp.concatenate([of_l1, of_l2]) / self.gain(pooled), "mmds": mmds.values[:, 0]}
        best = kit.at(of_l2, scores[self.n_bandwidths :, 0].argmax())
        # The constant allows for the rounding of the logarithm, which matters when the scores are small.
        pvalue = pooled.pvalue(statistics, (scales * mmds.rounding).max() + 5e-7)
        return pooled.report(statistics[0], pvalue, details, best)


def _places(rows: Array, zeros: Array) -> Array:
    """Return the places of the 5% and 95% points, as the authors find them.

    They take each pair once, with the diagonal, and replace the zeros by the median. No place here is of a zero.
    """
    size, zeros = rows * (rows + 1) // 2, (rows + zeros) // 2
    in_triangle = xp.maximum(xp.stack([xp.minimum(size // 20 + zeros, size // 2), size * 19 // 20]), zeros)
    return 2 * in_triangle - rows
