"""The cause-effect method of Lopez-Paz and Oquab (section 6), on one pair or many."""

from typing import Any

import numpy as np
from tqdm import tqdm

from c2st_jax.apps.causal.results import CauseEffectBatch, CauseEffectResult
from c2st_jax.apps.causal.scoring import FEWEST_ROWS, JUDGES, score_directions
from c2st_jax.core.errors import Message, message_of, warn
from c2st_jax.core.limits import MOST_GENERATORS
from c2st_jax.core.rules import at_least, one_of
from c2st_jax.core.seeds import as_seed
from c2st_jax.data.missing import OMIT_THEM
from c2st_jax.data.paired import as_paired, from_origin
from c2st_jax.data.tables import is_table
from c2st_jax.engine.execution import Execution

_JUDGE_OF_METHOD = {"c2st_knn": "knn", "c2st_nn": "nn", "mmd_quadratic": "mmd"}
_FEWEST_LEVELS = 5


def cause_effect(
    x: Any,
    y: Any,
    *,
    ensemble: int = 100,
    judge: str = "knn",
    rng: Any = None,
    nan_policy: str = "raise",
    progress: bool | None = None,
    workers: int | None = None,
) -> Any:
    """Decide whether x causes y or y causes x, given that one does and that nothing causes both.

    Conditional GANs learn to generate each variable from the other, and the direction whose best generator
    is harder to tell from the data wins. One pair gives a `CauseEffectResult`, and many a `CauseEffectBatch`.

    Args:
        x, y: two numeric variables on the same rows. For many pairs, two lists of them, or (pairs, n) arrays.
        ensemble: generators to train in each direction.
        judge: "knn" or "nn" for that classifier's accuracy, or "mmd".
        rng: anything that `numpy.random.default_rng` takes. A pair's result does not depend on the other pairs.
        nan_policy: "raise", or "omit" to drop rows with a missing value.
        progress: whether to show a progress bar; by default, for many pairs.
        workers: how many chunks run at once; by default one for each core or device.
    """
    at_least(1, MOST_GENERATORS).check("ensemble", ensemble)
    one_of(*JUDGES, *_JUDGE_OF_METHOD).check("judge", judge)
    one_of("raise", "omit").check("nan_policy", nan_policy)
    judge, seed, execution = _JUDGE_OF_METHOD.get(judge, judge), as_seed(rng), Execution(workers)
    many = _holds_many(x, "x") | _holds_many(y, "y")
    pairs = _checked_pairs(x, y, nan_policy) if many else [_checked_pair(x, y, nan_policy)]
    results = []
    for rows, names in tqdm(pairs, unit="pair", disable=not (many if progress is None else progress)):
        scores = score_directions(rows, judge, int(ensemble), seed, execution)
        if np.isnan(scores.interval).any():
            warn(f"Training failed for {names[0]} and {names[1]}, so their direction is undecided.", RuntimeWarning)
        results.append(
            CauseEffectResult(
                score_xy=float(scores.distances[0]),
                score_yx=float(scores.distances[1]),
                interval=scores.interval,
                names=names,
                judge=judge,
                ensemble=int(ensemble),
                rows_used=scores.used,
                seed=seed,
                _scores=scores,
            )
        )
    return CauseEffectBatch(tuple(results)) if many else results[0]


def _holds_many(values: Any, name: str) -> bool:
    """A column vector is one variable."""
    if isinstance(values, list | tuple):
        return any(np.size(item) > 1 for item in values[:1])
    shape = np.shape(values)
    if len(shape) > 1 and shape[1] > 1 and (is_table(values) or shape[1] < max(shape[0], FEWEST_ROWS)):
        raise ValueError(
            f"{name} has {shape[1]} columns, and a cause or an effect is one variable. For many pairs, give two "
            "lists of variables, or two (pairs, n) arrays with no more pairs than rows."
        )
    return len(shape) > 1 and shape[1] > 1


def _checked_pairs(xs: Any, ys: Any, nan_policy: str) -> list[tuple[np.ndarray, tuple[str, str]]]:
    if len(xs) != len(ys) or not (_holds_many(xs, "x") and _holds_many(ys, "y")):
        raise ValueError("For many pairs, x and y must both list one variable for each pair.")
    pairs = []
    for index, (x, y) in enumerate(zip(xs, ys, strict=True)):
        try:
            pairs.append(_checked_pair(x, y, nan_policy))
        except (ValueError, TypeError) as error:
            raise type(error)(Message(f"Pair {index}: ", message_of(error))) from None
    return pairs


def _checked_pair(x: Any, y: Any, nan_policy: str) -> tuple[np.ndarray, tuple[str, str]]:
    data = as_paired(x, y, nan_policy)
    for name, (rows, features) in (("x", data.x), ("y", data.y)):
        if features[-1].endswith(" is missing"):
            raise ValueError(Message(f"{name} has missing values. ", OMIT_THEM))
        if rows.shape[1] > 1:
            raise ValueError(f"{name} must be one numeric variable; got the features {', '.join(features[:4])}.")
        if len(rows) < FEWEST_ROWS:
            raise ValueError(f"x and y have {len(rows)} complete rows, and at least {FEWEST_ROWS} are needed.")
        levels = len(np.unique(rows))
        if levels == 1:
            raise ValueError(f"{features[0]} is constant, so it shows neither a cause nor an effect.")
        if levels < _FEWEST_LEVELS:
            warn(f"{features[0]} takes only {levels} values, and the method is not reliable on such coarse data.")
    columns = [from_origin(variable.rows) for variable in (data.x, data.y)]
    return np.concatenate(columns, axis=1), (data.x.features[0], data.y.features[0])
