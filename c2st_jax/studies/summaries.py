"""Condenses the table of a study: to a comparison of two methods, its best rows or a leaderboard.

Throughout, `case_keys` are the columns that set the data, and `method_keys` are those that set a method's fields. A
variant is a method at one set of those fields. A judged table is one that `with_levels` has marked.
"""

import json
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd
import scipy

from c2st_jax.core.fields import suggest
from c2st_jax.core.text import applies, as_texts, captions
from c2st_jax.numerics.proportions import clopper_pearson, paired_difference_interval
from c2st_jax.studies.storage.encoding import encode

# This is the chance that a valid test is flagged, however many null settings it meets.
_FALSE_FLAG = 0.005

Keys = Sequence[str]
# Each row's rejections, trial by trial, with NaN for an unfinished one. A row of which only counts are known has None.
Verdicts = Sequence[np.ndarray | None]


def rows_of(settings: pd.DataFrame, label: str) -> np.ndarray:
    labels = list(settings.method.unique())
    if not isinstance(label, str) or label not in labels:
        raise ValueError(f"The study has no method labelled {label!r}. {suggest(str(label), labels)}")
    return np.flatnonzero(settings.method == label)


def grouped(table: pd.DataFrame, columns: Keys, rows: np.ndarray | None = None) -> dict[str, list[int]]:
    """Group the positions of some rows, or of all, by their values. pandas cannot group by lists or arrays."""
    rows = np.arange(len(table)) if rows is None else rows
    groups = defaultdict(list)
    for row, *values in zip(rows, *(table[column].iloc[rows] for column in columns), strict=True):
        groups[json.dumps(encode(values))].append(row)
    return groups


def compare(
    settings: pd.DataFrame, pvalues: np.ndarray, alpha: float, a: str, b: str, paired_on: Keys | None = None
) -> pd.DataFrame:
    """Rows are paired when they agree on `paired_on`; by default, on all the columns that both methods have."""
    a_rows, b_rows = rows_of(settings, a), rows_of(settings, b)
    if a == b:
        raise ValueError(f"Both methods are {a!r}. To compare two settings of one method, give each its own label.")
    a_columns, b_columns = _columns_of(settings.iloc[a_rows]), _columns_of(settings.iloc[b_rows])
    shared = [column for column in a_columns if column in b_columns]
    paired_on = shared if paired_on is None else paired_on
    a_groups, b_groups = grouped(settings, paired_on, a_rows), grouped(settings, paired_on, b_rows)
    pairs = [(i, j) for key in a_groups for i in a_groups[key] for j in b_groups.get(key, ())]
    if not pairs:
        raise ValueError(f"{a!r} and {b!r} have no setting in common. Keep rows of both at the same sizes and problem.")
    first, second = np.array(sorted(pairs)).T
    a_settings, b_settings = settings.iloc[first].reset_index(drop=True), settings.iloc[second].reset_index(drop=True)
    described = []
    for column in settings.columns:
        if column in shared and column not in paired_on:
            described += [a_settings[column].rename(f"{column}_a"), b_settings[column].rename(f"{column}_b")]
        elif column in a_columns:
            described.append(a_settings[column])
        elif column in b_columns:
            described.append(b_settings[column])
    return pd.concat([*described, _paired_powers(pvalues[first], pvalues[second], alpha)], axis=1)


def _columns_of(rows: pd.DataFrame) -> list[str]:
    """Return the columns after `method` that apply to any of these rows."""
    return [column for column in rows.columns[1:] if any(map(applies, rows[column]))]


def _paired_powers(a_pvalues: np.ndarray, b_pvalues: np.ndarray, alpha: float) -> pd.DataFrame:
    """Compare rejection rates over the trials in which neither test failed, by the exact form of McNemar's test."""
    valid = ~np.isnan(a_pvalues) & ~np.isnan(b_pvalues)
    by_a, by_b = (a_pvalues <= alpha) & valid, (b_pvalues <= alpha) & valid
    only_a, only_b = (by_a & ~by_b).sum(1), (by_b & ~by_a).sum(1)
    pairs = np.where(valid.any(1), valid.sum(1), np.nan)
    low, high = paired_difference_interval(only_a, only_b, pairs)
    mcnemar = np.minimum(2 * scipy.special.bdtr(np.minimum(only_a, only_b), only_a + only_b, 0.5), 1)
    powers = pd.DataFrame({"pairs": valid.sum(1), "power_a": by_a.sum(1) / pairs, "power_b": by_b.sum(1) / pairs})
    pvalue = np.where(valid.any(1), mcnemar, np.nan)
    return powers.assign(difference=(only_a - only_b) / pairs, ci_low=low, ci_high=high, pvalue=pvalue)


def with_levels(table: pd.DataFrame, nulls: np.ndarray, alpha: float, method_keys: Keys) -> pd.DataFrame:
    """Return the table with `_null`, and with the `_worst_level` and `_breaks_level` of each row's variant.

    The worst level is the highest rejection rate on a null. A level is broken if the one-sided binomial test of
    some null's rejections is significant, after Bonferroni's correction for the number of nulls.
    """
    worst, broken = np.full(len(table), np.nan), np.zeros(len(table), bool)
    if nulls.any():
        counted = (table.trials - table.failed).to_numpy(int)
        rejections = np.rint(table.rejections.to_numpy(float)).astype(int)  # published counts are not whole
        rates, tails = table.power.to_numpy(float), scipy.special.bdtrc(rejections - 1, counted, alpha)
        for rows in grouped(table, ["method", *method_keys]).values():
            checked = [row for row in rows if nulls[row] and counted[row]]
            if checked:
                worst[rows] = rates[checked].max()
                broken[rows] = tails[checked].min() * len(checked) <= _FALSE_FLAG
    return table.assign(_null=nulls, _worst_level=worst, _breaks_level=broken)


def powers_only(table: pd.DataFrame, purpose: str) -> pd.DataFrame:
    """Return the rows of a judged table that are not null. `purpose` says what they are needed for."""
    if table._null.all():
        raise ValueError(f"Every problem here is null, so there is no power to {purpose}. summary() gives the levels.")
    return table[~table._null]


def flagged(table: pd.DataFrame) -> pd.DataFrame:
    """Name a broken level in the method's label."""
    return table.assign(method=table.method.mask(table._breaks_level, table.method + " (breaks its level)"))


def variants(table: pd.DataFrame, method_keys: Keys) -> pd.Series:
    """Put in words, for each row, the values that a sweep gave its method."""
    if not method_keys:
        return pd.Series("", table.index)
    rows = pd.DataFrame({key: as_texts(table[key]) for key in method_keys}).iterrows()
    return pd.Series([", ".join(captions(row, method_keys)) for _, row in rows], table.index)


def best_variant(table: pd.DataFrame, method_keys: Keys) -> np.ndarray:
    """Return the positions of the rows of the variant that rejects most often, in a judged table with no nulls.

    A variant that breaks its level wins only if all the others do too.
    """
    rates, broken = (table.rejections / table.trials).to_numpy(), table._breaks_level.to_numpy()
    candidates = grouped(table, ["method", *method_keys], _with_trials(table, np.arange(len(table)))).values()
    return np.array(max(candidates, key=lambda rows: (not broken[rows].any(), len(rows), rates[rows].mean())))


def best_rows(
    table: pd.DataFrame, pvalues: np.ndarray, case_keys: Keys, method_keys: Keys, label: str | None
) -> np.ndarray:
    """Return, for each case of a judged table, the row that rejects most often. A smaller mean p-value wins a tie.

    A row that breaks its level wins only if all the others do too. A false alarm is no merit, so beside other problems
    a null keeps the row of the variant that is best on those.
    """
    rows = _with_trials(table, np.arange(len(table)) if label is None else rows_of(table, label))
    trials, rejections, failed = table[["trials", "rejections", "failed"]].to_numpy().T
    nulls, demoted = table._null.to_numpy(), table._breaks_level.to_numpy().copy()
    powered = rows[~nulls[rows]]
    if 0 < len(powered) < len(rows):
        winner = powered[best_variant(table.iloc[powered], method_keys)[0]]
        winners = next(group for group in grouped(table, ["method", *method_keys], rows).values() if winner in group)
        demoted[nulls] = ~np.isin(np.flatnonzero(nulls), winners)

    def rank(row: int) -> tuple[bool, float, float]:
        # A failed trial counts as a miss, or a setting that nearly always fails could win on the rest.
        return demoted[row], -rejections[row] / trials[row], (np.nansum(pvalues[row]) + failed[row]) / trials[row]

    return np.array([min(group, key=rank) for group in grouped(table, case_keys, rows).values()])


def _with_trials(table: pd.DataFrame, rows: np.ndarray) -> np.ndarray:
    rows = rows[table.trials.to_numpy()[rows] > 0]
    if not len(rows):
        raise ValueError("No trial has finished, so no setting is best. Resume the study first.")
    return rows


def leaderboard(table: pd.DataFrame, verdicts: Verdicts, case_keys: Keys, method_keys: Keys) -> pd.DataFrame:
    """Give each method of a judged table a line, at its best variant. One that breaks its level goes last, unranked."""
    table = table.reset_index(drop=True)
    if table._null.all():
        return _level_board(table, method_keys)
    powered = table[~table._null]
    board = _power_board(powered, verdicts, case_keys, method_keys)
    if not table._null.any():
        return board.drop(columns=["worst_level", "breaks_level"])
    has_power = table.method.isin(powered.method)
    if not has_power.all():
        board = pd.concat([board, _level_board(table[~has_power], method_keys)], ignore_index=True)
    failed_on_nulls = table[table._null & has_power].groupby("method").failed.sum()
    return board.assign(failed=board.failed + board.method.map(failed_on_nulls).fillna(0).astype(int))


def _level_board(table: pd.DataFrame, method_keys: Keys) -> pd.DataFrame:
    """No variant is best on null settings, so each has a line. The lowest level is first."""
    board = table.assign(fields=variants(table, method_keys)).groupby(["method", "fields"], sort=False)
    lines = board.agg(
        worst_level=("_worst_level", "max"),
        breaks_level=("_breaks_level", "any"),
        settings=("n", "size"),
        failed=("failed", "sum"),
        seconds_per_trial=("seconds_per_trial", "mean"),
    ).reset_index()
    lines = lines.sort_values(["breaks_level", "worst_level"], kind="stable", ignore_index=True)
    return lines if method_keys else lines.drop(columns="fields")


def _power_board(table: pd.DataFrame, verdicts: Verdicts, case_keys: Keys, method_keys: Keys) -> pd.DataFrame:
    """The table's index gives each row's place among the verdicts."""
    cases = np.zeros(len(table), int)
    for number, positions in enumerate(grouped(table, case_keys).values()):
        cases[positions] = number
    table = table.assign(_rate=table.rejections / table.trials, _variant=variants(table, method_keys), _case=cases)
    methods = [rows for _, rows in table.groupby("method", sort=False) if rows.trials.any()] or [table]
    best = pd.concat([_at_its_best(rows, method_keys) for rows in methods]).drop_duplicates(["method", "_case"])
    valid_rates = best._rate.mask(best.groupby("method")._breaks_level.transform("any"))
    by_case = valid_rates.groupby(best._case)
    best = best.assign(_rank=by_case.rank(ascending=False), _gap=by_case.transform("max") - valid_rates)
    lines = []
    for method, rows in best.groupby("method", sort=False):
        low, high = _interval_of_mean(rows, [verdicts[i] for i in rows.index])
        line = {
            "method": method,
            "fields": "; ".join(rows._variant.unique()),
            "mean_power": rows._rate.mean(),
            "ci_low": low,
            "ci_high": high,
            "mean_rank": rows._rank.mean(),
            "worst_gap": rows._gap.max(),
            "settings": len(rows),
            "failed": rows.failed.sum(),
            "seconds_per_trial": rows.seconds_per_trial.mean(),
            "worst_level": rows._worst_level.max(),
            "breaks_level": rows._breaks_level.any(),
        }
        lines.append(line)
    # A mean over fewer settings, perhaps the easier ones, cannot win.
    lines.sort(key=lambda line: (line["breaks_level"], -line["settings"], -line["mean_power"]))
    return pd.DataFrame(lines) if method_keys else pd.DataFrame(lines).drop(columns="fields")


def _at_its_best(rows: pd.DataFrame, method_keys: Keys) -> pd.DataFrame:
    """After `best` or `confirm`, each case has one row already, with its own values."""
    best = best_variant(rows, method_keys)  # this also raises if no trial has finished
    return rows[rows.trials > 0] if rows._case.is_unique else rows.iloc[best]


def _interval_of_mean(rows: pd.DataFrame, verdicts: Verdicts) -> tuple[float, float]:
    """Return Clopper and Pearson's interval for as many independent trials as would give the mean its variance."""
    rates, trials, mean = rows._rate.to_numpy(), rows.trials.to_numpy(), rows._rate.mean()
    if verdicts[0] is None:
        variance = (rates * (1 - rates) / trials).sum() / len(rows) ** 2
    else:  # the settings share their draws, so they are not independent
        deviations = (np.array(verdicts) - rates[:, None]) / trials[:, None]
        variance = (np.nansum(deviations, axis=0) ** 2).sum() / len(rows) ** 2
    effective_trials = mean * (1 - mean) / variance if variance > 1e-15 else trials.min()
    low, high = clopper_pearson(np.array(mean * effective_trials), np.array(effective_trials))
    return float(low), float(high)
