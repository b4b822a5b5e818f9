"""Which of two models is better, and by which statistic."""

import itertools
from collections.abc import Collection, Hashable, Iterator
from typing import NamedTuple

import pandas as pd

from c2st_jax.apps.ranking import classifiers, mmd
from c2st_jax.apps.ranking.scores import Scores


class Decision(NamedTuple):
    """`pvalue` is corrected for every comparison that is made."""

    better: Hashable
    worse: Hashable
    statistic: str
    difference: float
    pvalue: float


def compare(scores: dict[Hashable, Scores], by: tuple[str, ...] | None, alpha: float) -> pd.DataFrame:
    """The pairs that can be told apart. Bonferroni's correction runs over all pairs and statistics."""
    pairs = [{a: scores[a], b: scores[b]} for a, b in itertools.combinations(scores, 2)]
    if by is not None:
        firsts = (next(_by_each(pair, by, len(pairs) * len(by), alpha), None) for pair in pairs)
        return pd.DataFrame([found for found in firsts if found], columns=Decision._fields)
    # Half of alpha goes to the best classifiers, and half to the single statistics.
    plain = [_by_best_judges(pair, 2 * len(pairs), alpha) for pair in pairs]
    rest = [_most_decisive(pair, 2 * len(pairs), alpha) for pair, found in zip(pairs, plain, strict=True) if not found]
    decided: list[Decision] = []
    for found in [*filter(None, plain), *sorted(filter(None, rest), key=lambda found: found.pvalue)]:
        if found.worse not in ahead_of(found.better, [one[:2] for one in decided]):  # or A would beat B and B beat A
            decided.append(found)
    return pd.DataFrame(decided, columns=Decision._fields)


def _by_each(pair: dict[Hashable, Scores], names: tuple[str, ...], tests: int, alpha: float) -> Iterator[Decision]:
    for name in names:
        if name != "mmd" and not all(each.judges[name].ok for each in pair.values()):
            continue
        (better, a), (worse, b) = sorted(pair.items(), key=lambda item: item[1].statistics[name].estimate)
        if name == "mmd":
            pvalue = tests * mmd.difference_pvalue(a.mmd, b.mmd)
        else:
            pvalue = tests * classifiers.difference_pvalue(a.judges[name], b.judges[name], alpha / tests)
        if pvalue <= alpha:
            yield Decision(better, worse, name, b.statistics[name].estimate - a.statistics[name].estimate, pvalue)


def _best_judges(pair: dict[Hashable, Scores]) -> dict[Hashable, classifiers.Judge]:
    """Empty unless each model has one."""
    found = {model: scores.judges[scores.best_judge] for model, scores in pair.items() if scores.best_judge}
    return found if len(found) == len(pair) else {}


def _by_best_judges(pair: dict[Hashable, Scores], tests: int, alpha: float) -> Decision | None:
    """A model is as bad as its most accurate classifier says, whatever the others miss."""
    if not (judges := _best_judges(pair)):
        return None
    better, worse = sorted(judges, key=lambda model: judges[model].estimate)
    tests *= len(pair[better].judges) ** 2  # any two might have been the best
    pvalue = tests * classifiers.difference_pvalue(judges[better], judges[worse], alpha / tests)
    gap = judges[worse].estimate - judges[better].estimate
    return Decision(better, worse, str(pair[worse].best_judge), gap, pvalue) if pvalue <= alpha else None


def _most_decisive(pair: dict[Hashable, Scores], tests: int, alpha: float) -> Decision | None:
    """The least p-value decides, but never against the intervals of the best classifiers."""
    names, judges = tuple(next(iter(pair.values())).statistics), _best_judges(pair)
    found = _by_each(pair, names, tests * len(names), alpha)
    fitting = (one for one in found if not judges or judges[one.better].interval[0] <= judges[one.worse].interval[1])
    return min(fitting, key=lambda one: one.pvalue, default=None)


def ahead_of(model: Hashable, wins: Collection[tuple[Hashable, Hashable]]) -> set[Hashable]:
    """The models that beat this one, or beat one that does, and so on. `wins` has pairs (better, worse)."""
    reached, newest = {model}, {model}
    while newest:
        newest = {better for better, worse in wins if worse in newest} - reached
        reached |= newest
    return reached - {model}
