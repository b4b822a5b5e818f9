"""Condenses the table of a study: to a line for each method, or to settings against methods."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd

from c2st_jax.api.intervals import clopper_pearson
from c2st_jax.core import suggest
from c2st_jax.core.captions import as_texts, captions
from c2st_jax.studies.selection import grouped
from c2st_jax.studies.typeset import Typeset


def variants(table: pd.DataFrame, method_keys: Sequence[str]) -> pd.Series:
    """For each row, the values that a sweep gave its method, in words."""
    if not method_keys:
        return pd.Series("", table.index)
    rows = pd.DataFrame({key: as_texts(table[key]) for key in method_keys}).iterrows()
    return pd.Series([", ".join(captions(row, method_keys)) for _, row in rows], table.index)


def best_variant(table: pd.DataFrame, method_keys: Sequence[str]) -> np.ndarray:
    """The positions of the rows of the one method and field values that reject most often, over sizes and problems."""
    finished = np.flatnonzero(table.trials > 0)
    if not len(finished):
        raise ValueError("No trial has finished, so no setting is best. Resume the study first.")
    rates = (table.rejections / table.trials).to_numpy()
    candidates = grouped(table, finished, ["method", *method_keys]).values()
    return np.array(max(candidates, key=lambda rows: (len(rows), rates[rows].mean())))


def leaderboard(
    table: pd.DataFrame,
    rejected: Sequence[np.ndarray | None],
    case_keys: Sequence[str],
    method_keys: Sequence[str],
    disqualified: Collection[str] = (),
) -> pd.DataFrame:
    """A line for each method, at its best field values. `case_keys` are the columns that set the data.

    `rejected` has each row's verdicts, with NaN for an unfinished trial, or None if only its counts are known. The
    `disqualified` methods go last, unranked.
    """
    table = table.reset_index(drop=True)
    table = table.assign(_rate=table.rejections / table.trials, _variant=variants(table, method_keys), _case=0)
    for number, rows in enumerate(grouped(table, np.arange(len(table)), case_keys).values()):
        table.loc[rows, "_case"] = number
    methods = [rows for _, rows in table.groupby("method", sort=False) if rows.trials.any()] or [table]
    kept = pd.concat([_at_its_best(rows, method_keys) for rows in methods])
    kept = kept.drop_duplicates(["method", "_case"])
    ranked = kept._rate.mask(kept.method.isin(disqualified))
    by_case = ranked.groupby(kept._case)
    kept = kept.assign(_rank=by_case.rank(ascending=False), _gap=by_case.transform("max") - ranked)
    lines: list[dict[str, Any]] = []
    for method, rows in kept.groupby("method", sort=False):
        low, high = _interval(rows, [rejected[i] for i in rows.index])
        lines.append(
            {"method": method}
            | ({"fields": "; ".join(rows._variant.unique())} if method_keys else {})
            | {"mean_power": rows._rate.mean(), "ci_low": low, "ci_high": high}
            | {"mean_rank": rows._rank.mean(), "worst_gap": rows._gap.max(), "settings": len(rows)}
            | {"failed": rows.failed.sum(), "seconds_per_trial": rows.seconds_per_trial.mean()}
        )
    # A mean over fewer settings, perhaps the easier ones, cannot win.
    lines.sort(key=lambda line: (line["method"] in disqualified, -line["settings"], -line["mean_power"]))
    return pd.DataFrame(lines)


def _at_its_best(rows: pd.DataFrame, method_keys: Sequence[str]) -> pd.DataFrame:
    """After `best` or `confirm`, each case has one row already, with its own values."""
    best = best_variant(rows, method_keys)
    return rows[rows.trials > 0] if rows._case.is_unique else rows.iloc[best]


def _interval(rows: pd.DataFrame, rejected: Sequence[np.ndarray | None]) -> tuple[float, float]:
    """Clopper and Pearson's, for as many independent trials as would give the mean its variance."""
    rates, mean = rows._rate.to_numpy(), rows._rate.mean()
    variance = (rates * (1 - rates) / rows.trials).sum() / len(rows) ** 2
    if rejected[0] is not None:  # the settings share their draws, so they are not independent
        shares = (np.array(rejected) - rates[:, None]) / rows.trials.to_numpy()[:, None]
        variance = (np.nansum(shares, axis=0) ** 2).sum() / len(rows) ** 2
    trials = mean * (1 - mean) / variance if variance > 1e-15 else rows.trials.min()
    low, high = clopper_pearson(np.array(mean * trials), np.array(trials))
    return float(low), float(high)


def pivot(table: pd.DataFrame, case_keys: Sequence[str], method_keys: Sequence[str], values: str) -> pd.DataFrame:
    measures = [column for column in table.columns if column not in ("method", *case_keys, *method_keys)]
    if values not in measures:
        raise ValueError(f"values must be a measured column; got {values!r}. {suggest(str(values), measures)}")
    table = table.reset_index(drop=True)
    named = zip(table.method, variants(table, method_keys), strict=True)
    names = [f"{method} ({variant})" if variant else method for method, variant in named]
    cases = list(grouped(table, np.arange(len(table)), case_keys).values())
    shown = [key for key in case_keys if key != "m" or (table.m != table.n).any()]
    labels = pd.DataFrame({key: _as_labels(table[key].iloc[[rows[0] for rows in cases]]) for key in shown})
    cells = [{names[row]: table[values].iloc[row] for row in rows} for rows in cases]
    return Typeset(cells, index=labels.set_index(shown).index, columns=list(dict.fromkeys(names)))


def _as_labels(values: pd.Series) -> pd.Series:
    """A field that a problem lacks is blank."""
    pairs = zip(values, as_texts(values), strict=True)
    labels = ["" if pd.isna(text) else value if np.isscalar(value) else text for value, text in pairs]
    return pd.Series(labels, dtype=object if "" in labels else None)
