"""The results of a study while it runs."""

import numpy as np

from c2st_jax.engine.reports import Results


class Trials:
    """(settings, trials) arrays that fill up as chunks finish."""

    def __init__(self, settings: int, trials: int) -> None:
        self.statistics, self.pvalues = np.full((2, settings, trials), np.nan)
        self.finished = np.zeros((settings, trials), bool)
        self.resamples = np.zeros(settings, np.int64)
        self.compile_seconds = np.zeros(settings)
        self.first_errors: dict[int, tuple[int, str]] = {}
        self._seconds, self._timed = np.zeros((2, settings))
        self.details: list[dict[str, np.ndarray]] = [{} for _ in range(settings)]

    @property
    def seconds_per_trial(self) -> np.ndarray:
        """NaN for a setting whose trials were stored without their times."""
        return self._seconds / np.where(self._timed > 0, self._timed, np.nan)

    def add(self, settings: np.ndarray, trials: np.ndarray, results: Results) -> None:
        self.statistics[settings, trials] = results.statistic
        self.pvalues[settings, trials] = results.pvalue
        self.finished[settings, trials] = True
        np.maximum.at(self.resamples, settings, results.resamples)
        if results.seconds is not None and results.compile_seconds is not None:
            np.add.at(self._seconds, settings, results.seconds)
            np.add.at(self._timed, settings, 1)
            np.add.at(self.compile_seconds, settings, results.compile_seconds)
        if error := results.first_error():
            setting, raised = int(settings[error[0]]), (int(trials[error[0]]), error[1])
            self.first_errors[setting] = min(self.first_errors.get(setting, raised), raised)
        for name, values in results.details.items():
            for setting, trial, value in zip(settings, trials, values, strict=True):
                kept = self.details[setting]
                if name not in kept:
                    kept[name] = np.zeros((self.pvalues.shape[1], *value.shape), value.dtype)
                kept[name][trial] = value
