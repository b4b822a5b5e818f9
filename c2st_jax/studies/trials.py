"""The results of a study while it runs."""

import numpy as np

from c2st_jax.engine.reports import Results


class Trials:
    """(settings, trials) arrays that fill up as chunks finish."""

    def __init__(self, settings: int, trials: int) -> None:
        self.statistics, self.pvalues = np.full((2, settings, trials), np.nan)
        self.finished = np.zeros((settings, trials), bool)
        self.resamples = np.zeros(settings, np.int64)
        self.details: list[dict[str, np.ndarray]] = [{} for _ in range(settings)]

    def add(self, settings: np.ndarray, trials: np.ndarray, results: Results) -> None:
        self.statistics[settings, trials] = results.statistic
        self.pvalues[settings, trials] = results.pvalue
        self.finished[settings, trials] = True
        np.maximum.at(self.resamples, settings, results.resamples)
        for name, values in results.details.items():
            for setting, trial, value in zip(settings, trials, values, strict=True):
                kept = self.details[setting]
                if name not in kept:
                    kept[name] = np.zeros((self.pvalues.shape[1], *value.shape), value.dtype)
                kept[name][trial] = value
