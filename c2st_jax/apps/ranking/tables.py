"""The tables of a ranking."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from c2st_jax.apps.ranking.copying import EXACT, Copying
from c2st_jax.apps.ranking.order import ahead_of
from c2st_jax.apps.ranking.scores import Scores
from c2st_jax.data.sets import SampleSet


def ranked_table(
    models: dict[Hashable, SampleSet],
    scores: dict[Hashable, Scores],
    baseline: Scores,
    comparisons: pd.DataFrame,
    by: tuple[str, ...] | None,
) -> pd.DataFrame:
    ranked = [model for model, found in models.items() if not found.fault]
    wins = dict(zip(zip(comparisons.better, comparisons.worse, strict=True), comparisons.statistic, strict=True))
    rank = {model: 1 + len(ahead_of(model, wins)) for model in ranked}
    blank = dict.fromkeys(baseline.as_row(), np.nan)
    values = {model: scores[model].as_row() if model in scores else blank for model in models}

    def place(model: Hashable) -> tuple[float, ...]:
        names = by or ((scores[model].best_judge if model in scores else None) or "mmd", "mmd")
        return rank.get(model, np.inf), *np.nan_to_num([values[model][name] for name in names], nan=np.inf)

    def tied(a: Hashable, b: Hashable) -> bool:
        return a != b and a in rank and b in rank and (a, b) not in wins and (b, a) not in wins

    order = sorted(models, key=place)
    rows = [
        {"model": model, "rank": rank.get(model), "tied_with": tuple(other for other in order if tied(model, other))}
        | values[model]
        | {"samples": len(models[model].labels), "problem": "; ".join(_problems(models[model]))}
        | {"decided_by": next((wins[other, model] for other in order[::-1] if (other, model) in wins), "")}
        for model in order
    ]
    return pd.DataFrame(rows).astype({"rank": "Int64"})


def in_column_order(table: pd.DataFrame) -> pd.DataFrame:
    """These come last, so that the others have the same places in every table and file."""
    last = [name for name in table if name.startswith(("trees", "classifier", "decided_by", "giveaways"))]
    return table[[*table.columns.drop(last), *last]]


def _problems(found: SampleSet) -> list[str]:
    return [found.fault, *found.doubts] if found.fault else found.doubts


def with_copying(table: pd.DataFrame, copying: dict[Hashable, Copying], alpha: float) -> pd.DataFrame:
    found = [copying.get(model) for model in table.model]
    pvalues = np.array([np.nan if one is None else one.pvalue for one in found])
    exact = pd.array([None if one is None else one.exact for one in found], "Int64")
    return table.assign(copying=pvalues <= alpha, copying_pvalue=pvalues, exact_copies=exact)


def copies_table(
    copying: dict[Hashable, Copying], models: dict[Hashable, SampleSet], train: SampleSet, alpha: float
) -> pd.DataFrame:
    rows: list[tuple[object, ...]] = []
    for model, found in copying.items():
        ratios = found.nearest.ratio
        listed = found.suspects if found.pvalue <= alpha else np.flatnonzero(ratios <= EXACT)
        listed = listed[np.argsort(ratios[listed], kind="stable")]
        matches = models[model].labels_of(listed), train.labels_of(found.nearest.row[listed]), ratios[listed]
        rows += [(model, *match) for match in zip(*matches, strict=True)]
    return pd.DataFrame(rows, columns=["model", "sample", "train_sample", "ratio"])
