"""A test for each feature, corrected for their number."""

from typing import Any

import numpy as np
import pandas as pd

from c2st_jax.api.choice import as_method
from c2st_jax.api.notices import warn_of_dependence, warn_of_results
from c2st_jax.core.rules import FRACTION, one_of
from c2st_jax.core.seeds import as_seed
from c2st_jax.data.samples import as_samples
from c2st_jax.engine.adapters import adapted_method
from c2st_jax.engine.execution import Execution
from c2st_jax.methods.names import name_of


def feature_tests(
    x: Any,
    y: Any,
    method: Any = "ks",
    *,
    correction: str = "holm",
    alpha: float = 0.05,
    rng: Any = None,
    nan_policy: str = "raise",
    columns: Any = None,
    exclude: Any = None,
    groups: Any = None,
    workers: int | None = None,
    **fields: Any,
) -> pd.DataFrame:
    """Test each feature on its own, in one batch.

    `correction="holm"` bounds the chance of any false rejection, and "bh" (Benjamini-Hochberg) their
    expected share. Each level of a category, and each column's missingness, is a feature. The other
    arguments are those of `two_sample_test`.

    Returns `feature`, `column`, `statistic`, `pvalue`, `adjusted_pvalue` and `reject`, smallest p-value
    first. The seed is in `.attrs["seed"]`.
    """
    one_of("holm", "bh").check("correction", correction)
    FRACTION.check("alpha", alpha)
    chosen, seed = as_method(method, fields), as_seed(rng)
    samples = as_samples(x, y, nan_policy=nan_policy, columns=columns, exclude=exclude, groups=groups, seed=seed)
    xs, ys = samples.x.T[..., None], samples.y.T[..., None]
    results = Execution(workers).test_pairs(adapted_method(chosen), xs, ys, seed, samples.group)
    warn_of_results(name_of(chosen), results, xs, ys, "features", alpha / len(xs))
    if groups is None:
        warn_of_dependence(samples.x, samples.y)
    failed = np.isnan(results.pvalue)
    adjusted = np.where(failed, np.nan, _adjust(np.where(failed, 1, results.pvalue), correction))
    table = pd.DataFrame(
        {
            "feature": samples.features,
            "column": samples.sources,
            "statistic": results.statistic,
            "pvalue": results.pvalue,
            "adjusted_pvalue": adjusted,
            "reject": adjusted <= alpha,
        }
    ).iloc[np.argsort(results.log_pvalue, kind="stable")]
    table = table.reset_index(drop=True)
    table.attrs["seed"] = seed
    return table


def _adjust(pvalues: np.ndarray, correction: str) -> np.ndarray:
    if correction == "bh":
        from scipy.stats import false_discovery_control  # slow to import

        return false_discovery_control(pvalues)
    order, adjusted = np.argsort(pvalues), np.empty_like(pvalues)
    adjusted[order] = np.maximum.accumulate(pvalues[order] * np.arange(len(pvalues), 0, -1))
    return np.minimum(adjusted, 1)
