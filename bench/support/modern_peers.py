"""Has the modern tests from other people's packages or, where none installs, as a user would write them.

Each returns a statistic and a p-value, for samples of equal size. The recipes keep float32 and do their permutations
in one matrix product, so that they are not slow for a reason that is easily mended.
"""

import warnings

import numpy as np
from scipy import special, stats
from scipy.spatial import cKDTree

from bench.support.peers import Answer

PERMUTATIONS = 999


def _labellings(n: int, permutations: int = PERMUTATIONS) -> np.ndarray:
    """Return which of 2 n rows count as x, with the observed labels in row 0."""
    labels = np.tile(np.arange(2 * n) < n, (permutations + 1, 1))
    np.random.default_rng(0).permuted(labels[1:], axis=1, out=labels[1:])
    return labels


def _ranked(statistics: np.ndarray) -> Answer:
    return statistics[0], np.mean(statistics >= statistics[0])


def _squares(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.maximum((a**2).sum(1)[:, None] + (b**2).sum(1) - 2 * a @ b.T, 0)


def _median_square(rows: np.ndarray) -> np.float32:
    some = rows[:: -(-len(rows) // 512)]
    return np.median(_squares(some, some))


def _mmds(kernel: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the unbiased squared MMD of each labelling. The kernel's diagonal is set to zero."""
    np.fill_diagonal(kernel, 0)
    n, signs = len(kernel) // 2, 2 * np.float32(labels) - 1
    signed, total = ((signs @ kernel) * signs).sum(1), kernel.sum()
    return (total + signed) / (2 * n * (n - 1)) - (total - signed) / (2 * n * n)


def mmd_fuse(x: np.ndarray, y: np.ndarray) -> Answer:
    import kt

    details = kt.two_sample(x, y, "mmdfuse").details
    return details["statistic"], details["p_value"]


def mmd_agg(x: np.ndarray, y: np.ndarray) -> Answer:
    """It gives a decision and no p-value."""
    import kt

    return -np.log(kt.two_sample(x, y).details["p_value"].min()), np.nan


def mmd_mahalanobis(x: np.ndarray, y: np.ndarray) -> Answer:
    rows, labels = np.r_[x, y], _labellings(len(x))
    squares = _squares(rows, rows) / _median_square(rows)
    kernels = [np.exp(-(2.0**j) * squares) for j in range(-2, 3)]
    halves = [kernel[::2, ::2] for kernel in kernels]
    centred = np.array([(k - k.mean(0) - k.mean(1)[:, None] + k.mean()).ravel() for k in halves], np.float64)
    covariance = 32 * centred @ centred.T / len(x) ** 2
    covariance += 1e-5 * covariance.diagonal().min() * np.eye(5)
    mmds = len(rows) * np.array([_mmds(kernel, labels) for kernel in kernels])
    return _ranked((mmds * np.linalg.solve(covariance, mmds)).sum(0))


def mmd_deep(x: np.ndarray, y: np.ndarray) -> Answer:
    """Train the kernel with the settings of Liu et al. (2020) for their Gaussian mixture."""
    import torch

    half, d = len(x) // 2, x.shape[1]
    train, test = (torch.from_numpy(np.r_[x[part], y[part]]) for part in (slice(half), slice(half, None)))
    layers = [layer for _ in range(3) for layer in (torch.nn.Softplus(), torch.nn.Linear(3 * d, 3 * d))]
    network = torch.nn.Sequential(torch.nn.Linear(d, 3 * d), *layers)
    numbers = torch.tensor([0.1**0.5, (2 * d) ** 0.5, np.log(5e-11)], dtype=torch.float32, requires_grad=True)

    def squares(rows: torch.Tensor) -> torch.Tensor:
        norms = (rows**2).sum(1)
        return norms[:, None] + norms - 2 * rows @ rows.T

    def kernel(rows: torch.Tensor) -> torch.Tensor:
        share = torch.sigmoid(numbers[2])
        of_features = torch.exp(-squares(network(rows)) / numbers[0] ** 2)
        return ((1 - share) * of_features + share) * torch.exp(-squares(rows) / numbers[1] ** 2)

    optimiser = torch.optim.Adam([*network.parameters(), numbers], 5e-5)
    for _ in range(1000):
        k = kernel(train)
        terms = k[:half, :half] + k[half:, half:] - k[:half, half:] - k[half:, :half]
        mmd = (terms.sum() - terms.trace()) / (half * (half - 1))
        optimiser.zero_grad()
        (-mmd / torch.sqrt(4 * terms.mean(1).var(correction=0) + 1e-8)).backward()
        optimiser.step()
    return _ranked(_mmds(kernel(test).detach().numpy(), _labellings(len(x) - half)))


def mmd_cross(x: np.ndarray, y: np.ndarray) -> Answer:
    half = len(x) // 2
    first, second = np.r_[x[:half], y[:half]], np.r_[x[half:], y[half:]]
    kernel = np.exp(_squares(second, first) / (-2 * _median_square(first)))
    a, b = (kernel[:, :half].mean(1) - kernel[:, half:].mean(1)).reshape(2, -1)
    statistic = (a.mean() - b.mean()) / np.sqrt((a.var() + b.var()) / len(a))
    return statistic, special.ndtr(-statistic)


def mmd_nystrom(x: np.ndarray, y: np.ndarray) -> Answer:
    rows = np.r_[x, y]
    chosen = np.random.default_rng(0).choice(len(rows), 20, replace=False)
    kernel = np.exp(_squares(rows, rows[chosen]) / (-2 * _median_square(rows)))
    gaps = (2 * np.float32(_labellings(len(x), 199)) - 1) @ kernel / len(x)
    return _ranked(((gaps @ np.linalg.pinv(kernel[chosen], hermitian=True)) * gaps).sum(1))


def compress_then_test(x: np.ndarray, y: np.ndarray, g: int) -> Answer:
    """Run `goodpoints` at the bandwidth of `mmd_nystrom`. It gives a decision, which stands in for the p-value."""
    from goodpoints.ctt import ctt

    bandwidth = float(np.sqrt(2 * _median_square(np.r_[x, y])))
    result = ctt(np.float64(x), np.float64(y), g, lam=bandwidth)
    return result.statistic_values, 1 - result.rejects


def zid(x: np.ndarray, y: np.ndarray) -> Answer:
    import zidstats

    result = zidstats.two_sample_test(x, y, "zid", seed=0)
    return result.statistic, result.pvalue


def edge_count(x: np.ndarray, y: np.ndarray) -> Answer:
    import zidstats

    result = zidstats.two_sample_test(x, y, "get", k=5)
    return result.statistic, stats.chi2.sf(result.statistic, 2)


def neighbours(x: np.ndarray, y: np.ndarray) -> Answer:
    rows, labels = np.r_[x, y], np.ascontiguousarray(_labellings(len(x)).T)
    nearest = cKDTree(rows).query(rows, 6)[1][:, 1:]
    return _ranked((labels[nearest] == labels[:, None]).mean((0, 1)))


def sliced_wasserstein(x: np.ndarray, y: np.ndarray) -> Answer:
    import ot

    rows = np.r_[x, y]
    return _ranked(np.array([ot.sliced_wasserstein_distance(rows[a], rows[~a], seed=0) for a in _labellings(len(x))]))


def chen_qin(x: np.ndarray, y: np.ndarray) -> Answer:
    """Estimate each trace of a square as Himeno and Yamada (2014) do."""
    n, variance = len(x), 0
    covariances = np.cov(x.T), np.cov(y.T)
    for rows, s in zip((x, y), covariances, strict=True):
        fourth = (((rows - rows.mean(0)) ** 2).sum(1) ** 2).sum() / (n - 1)
        variance += 2 * ((n - 1) * (n - 2) * (s * s).sum() + s.trace() ** 2 - n * fourth) / (n * n * (n - 2) * (n - 3))
    variance += 4 * np.vdot(*covariances) / n**2
    statistic = (((x.mean(0) - y.mean(0)) ** 2).sum() - sum(covariances).trace() / n) / np.sqrt(variance)
    return statistic, special.ndtr(-statistic)


def permuted_chen_qin(x: np.ndarray, y: np.ndarray) -> Answer:
    """Estimate the traces as Li and Chen (2012) do, from the matrix of the rows' products."""
    n, rows, in_x = len(x), np.r_[x, y], np.float32(_labellings(len(x)))
    products, in_y = rows @ rows.T, 1 - in_x
    np.fill_diagonal(products, 0)
    to_x, squares_to_x = in_x @ products, in_x @ products**2
    to_y, squares_to_y = products.sum(0) - to_x, (products**2).sum(0) - squares_to_x
    between = (in_y * to_x).sum(1)
    across = (in_y * (squares_to_x - to_x**2 / n) - in_x * to_y**2 / n).sum(1) + (between / n) ** 2
    gaps, variances = -2 * between / n**2, 4 * across / (n * (n - 1)) ** 2
    for own, sums, squares in ((in_x, to_x, squares_to_x), (in_y, to_y, squares_to_y)):
        within = (own * sums).sum(1)
        trace = (own * (squares - 2 * sums**2 / (n - 2))).sum(1) + within**2 / ((n - 1) * (n - 2))
        gaps, variances = gaps + within / (n * (n - 1)), variances + 2 * trace / (n * n * (n - 1) * (n - 3))
    return _ranked(gaps / np.sqrt(variances))


def welch(xs: np.ndarray, ys: np.ndarray) -> Answer:
    result = stats.ttest_ind(xs[..., 0], ys[..., 0], axis=1, equal_var=False)
    return result.statistic, result.pvalue


def permuted_welch(x: np.ndarray, y: np.ndarray) -> Answer:
    result = stats.ttest_ind(x[:, 0], y[:, 0], equal_var=False, method=stats.PermutationMethod(PERMUTATIONS))
    return result.statistic, result.pvalue


def anderson_darling(x: np.ndarray, y: np.ndarray) -> Answer:
    with warnings.catch_warnings(action="ignore"):  # SciPy is renaming an option that is left at its default.
        result = stats.anderson_ksamp([x[:, 0], y[:, 0]], method=stats.PermutationMethod(PERMUTATIONS))
    return result.statistic, result.pvalue


def cramer_von_mises(xs: np.ndarray, ys: np.ndarray) -> Answer:
    result = stats.cramervonmises_2samp(np.float64(xs[..., 0]), np.float64(ys[..., 0]), axis=1)
    return result.statistic, result.pvalue


def permuted_cramer_von_mises(x: np.ndarray, y: np.ndarray) -> Answer:
    def statistic(a: np.ndarray, b: np.ndarray, axis: int) -> np.ndarray:
        return stats.cramervonmises_2samp(a, b, axis=axis).statistic

    pair = np.float64([x[:, 0], y[:, 0]])
    result = stats.permutation_test(pair, statistic, n_resamples=PERMUTATIONS, alternative="greater")
    return result.statistic, result.pvalue


def zhang(x: np.ndarray, y: np.ndarray) -> Answer:
    n, labels = len(x), _labellings(len(x))[:, np.r_[x, y][:, 0].argsort()]
    shares, j = np.arange(2 * n + 1) / (2 * n), np.arange(2 * n)
    entropies = n * (special.xlogy(shares, shares) + special.xlogy(1 - shares, 1 - shares))
    half_steps = 2 * labels.cumsum(1) - labels
    return _ranked((entropies[half_steps] + entropies[2 * j + 1 - half_steps]) @ (1 / ((j + 0.5) * (2 * n - j - 0.5))))
