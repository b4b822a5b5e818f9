"""All that a monitor knows, as plain data, and how a batch of rows changes it.

Each score has its own martingale. One score's ranks say something of another's, so the mean of the martingales need
not be a martingale. Alpha is instead divided among them by Bonferroni's rule. The evidence is the highest wealth,
times its share, that any has ever had.
"""

import math
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from c2st_jax.apps.monitor.bets import WORDS_OF_FLAGS, WORDS_OF_NUMBERS, Urns
from c2st_jax.apps.monitor.columns import ColumnCode, Score
from c2st_jax.apps.monitor.history import History
from c2st_jax.apps.monitor.joint import MOST_RANKED, WINDOWS, Learner, RowBasis
from c2st_jax.core.limits import check_room
from c2st_jax.core.notes import note
from c2st_jax.core.random import Stream
from c2st_jax.data.serial import find_thinning, is_sorted

# The columns divide this share of alpha evenly, and the scores of whole rows divide the rest.
_COLUMNS_SHARE = 0.6
# Once there is an alarm, a column is named if it has this share of the evidence that raises one, or if it shows in a
# scan of the latest rows at this chance.
_NAMING_SHARE = 0.2
_NAMING_CHANCE = 1e-3
# Fewer rows of a series than the first count look like a shift, and fewer than the second may look like a trend.
_FEWEST_JUDGED = 40
_FEWEST_FOR_TREND = 400


class Progress(NamedTuple):
    """The counts of a stream. One row in every `step` is used, and `changes` has words for some columns by number."""

    step: int = 1
    rows_seen: int = 0
    rows_used: int = 0
    evidence: float = 1.0
    alarm_row: int | None = None
    changes: tuple[tuple[int, str], ...] = ()


class Watch(NamedTuple):
    """The urns are those of the columns' scores, of the fixed scores of whole rows, and of the learned ones."""

    alpha: float
    seed: int
    codes: tuple[ColumnCode, ...]
    progress: Progress
    basis: RowBasis
    learner: Learner
    urns: Urns
    history: History
    shares: np.ndarray
    ranked: np.ndarray  # standardised reference rows, among which the learned scores are ranked
    recent: np.ndarray  # the latest standardised rows that were used, newest last, after NaN

    @classmethod
    def of(
        cls,
        codes: tuple[ColumnCode, ...],
        scores: np.ndarray,
        fitted: int,
        history: History,
        step: int,
        alpha: float,
        seed: int,
    ) -> Self:
        """Start from the scores of independent reference rows in random order, of which the first are `fitted`."""
        described = [score for code in codes for score in code.scores]
        owners = np.arange(len(codes)).repeat([len(code.scores) for code in codes])
        basis, rng = RowBasis.fit(scores[:fitted], owners), Stream.MONITOR.generator(seed, 0, 1)
        z = basis.standardised(scores)
        learner = Learner.of(basis.terms(z[:fitted]))
        of_rows = [basis.fixed_scores(block) for block in np.array_split(z, len(z) // 4096 + 1)]
        ranked = np.c_[scores, np.concatenate(of_rows), np.zeros((len(z), len(WINDOWS)))]
        ranked[:fitted, [score.fitted for score in described] + [True] * len(basis.shares)] = np.nan
        is_flag = np.array([score.is_flag for score in described])
        flag_shares = np.full(ranked.shape[1], np.nan)
        flag_shares[np.flatnonzero(is_flag)] = np.ma.masked_invalid(scores[:fitted, is_flag]).mean(0).filled(0)
        shares = [_COLUMNS_SHARE / len(codes) * score.share for score in described]
        shares += ((1 - _COLUMNS_SHARE) * basis.shares).tolist()
        urns, recent = Urns.of(ranked, flag_shares, rng), np.full((WINDOWS[-1], z.shape[1]), np.nan)
        kept = z[fitted : fitted + MOST_RANKED].copy()
        return cls(alpha, seed, codes, Progress(step), basis, learner, urns, history, np.array(shares), kept, recent)

    def after(self, scores: np.ndarray, independent: bool) -> Self:
        """Return the state after a batch, which is given as its `scores_of`."""
        if independent:
            return self._after_new_rows(scores, may_be_serial=False)
        history, is_new = self.history.new_rows(scores)
        scores = scores[is_new]
        if is_sorted(self.basis.standardised(scores)):  # The order would pass for dependence, and bias any thinning.
            scores = Stream.MONITOR.generator(self.seed, 2, self.progress.rows_seen).permutation(scores)
        return self._replace(history=history)._after_new_rows(scores, may_be_serial=True)

    def _after_new_rows(self, scores: np.ndarray, may_be_serial: bool) -> Self:
        before = self.progress
        rows, rows_seen = scores[-before.rows_seen % before.step :: before.step], before.rows_seen + len(scores)
        z = self.basis.standardised(rows)
        recent = np.concatenate([self.recent, z])
        watch, evidence = self._after_bets(rows, z)
        # The stream may be more dependent than the reference was. That matters only when it looks like a change.
        if may_be_serial and before.alarm_row is None and evidence.max() > before.evidence:
            latest = _without_padding(recent)
            if (step := _further_step(latest)) > 1:
                return self._thinned_further(step)._after_new_rows(scores, may_be_serial)
            if rows_seen < _FEWEST_JUDGED or _may_be_a_slow_series(latest):
                note("The rows may differ, but they are still too few to tell that from serial dependence.")
                evidence = np.zeros_like(evidence)
        progress = watch.progress._replace(rows_seen=rows_seen, evidence=max(before.evidence, float(evidence.max())))
        watch = watch._replace(recent=recent[len(z) :].copy())
        if progress.evidence * self.alpha >= 1:
            changes = dict(before.changes) | watch._changes(evidence)
            progress = progress._replace(alarm_row=before.alarm_row or rows_seen, changes=tuple(changes.items()))
        return watch._replace(progress=progress)

    def _thinned_further(self, factor: int) -> Self:
        step = self.progress.step * factor
        note(f"The stream is serially dependent, so the bets start again, on one row in {step:,}.")
        progress = self.progress._replace(step=step)
        return self._replace(progress=progress, urns=self.urns.emptied(), recent=np.full_like(self.recent, np.nan))

    def _after_bets(self, rows: np.ndarray, z: np.ndarray) -> tuple[Self, np.ndarray]:
        """Return the state, and each score's highest evidence. The rows are shuffled, as a batch is often sorted."""
        basis, learner, urns, used = self.basis, self.learner, self.urns, self.progress.rows_used
        rng = Stream.MONITOR.generator(self.seed, 1, self.progress.rows_seen)
        order, peaks, ranked_terms = rng.permutation(len(rows)), np.zeros(len(self.shares)), None
        for block in filter(len, np.split(order, np.arange(-used % WINDOWS[0], len(order), WINDOWS[0]))):
            terms = basis.terms(z[block])
            urns, reached = urns.after(
                np.c_[rows[block], basis.fixed_scores(z[block]), learner.scores(terms)], used, rng
            )
            learner, used, peaks = learner.after(terms), used + len(block), np.maximum(peaks, reached)
            for window in np.flatnonzero(used % np.array(WINDOWS) == 0).tolist():
                ranked_terms = basis.terms(self.ranked) if ranked_terms is None else ranked_terms
                learner = learner.refitted(window)
                fresh = Urns.of(learner.scores(ranked_terms, np.s_[window : window + 1]), np.full(1, np.nan), rng)
                urns = urns.replacing(len(self.shares) - len(WINDOWS) + window, fresh)
        moved = self._replace(learner=learner, urns=urns, progress=self.progress._replace(rows_used=used))
        return moved, peaks * self.shares

    def _changes(self, evidence: np.ndarray) -> dict[int, str]:
        """Return words for the columns that moved in the last batch, by their numbers, the clearest first."""
        described: list[tuple[int, Score]] = [(i, score) for i, code in enumerate(self.codes) for score in code.scores]
        changes: dict[int, str] = {}
        for place in np.argsort(-evidence[: len(described)], kind="stable").tolist():
            if evidence[place] * self.alpha < _NAMING_SHARE:
                break
            column, score = described[place]
            words = (WORDS_OF_FLAGS if score.is_flag else WORDS_OF_NUMBERS)[self.urns.wealth[place].argmax()]
            if column not in changes or not score.fitted:  # A change of the value itself says more than a flag's.
                changes[column] = score.words.replace("{}", words, 1)
        if evidence[len(described) :].max() * self.alpha < 1:
            return changes
        named = changes.keys() | dict(self.progress.changes)
        known = {place for place, (column, _) in enumerate(described) if column in named}
        found = self.basis.moved(self.ranked, _without_padding(self.recent), known)
        alarming = self.basis.pairs_of(evidence[len(described) :] * self.alpha >= 1)
        found += [(math.inf, first, second) for first, second in alarming if known.isdisjoint((first, second))]
        # A normal tail gives this limit for so many z-scores.
        limit = math.sqrt(2 * math.log(max(len(found), 1) / _NAMING_CHANCE))
        for rank, (z, *places) in enumerate(sorted(found, reverse=True)):
            # Something has moved, so the first to be named needs less.
            if z < (limit if named or rank else 0.7 * limit):
                break
            columns = [described[place][0] for place in places]
            if rank and not changes.keys().isdisjoint(columns):
                continue
            for column, other in (columns, columns[::-1]):
                words = f"its dependence on {self.codes[other].label!r} changed"
                changes.setdefault(column, "changed" if column == other else words)
        return changes


def scores_of(codes: tuple[ColumnCode, ...], columns: list[pd.Series]) -> np.ndarray:
    rows, width = len(columns[0]), sum(len(code.scores) for code in codes)
    check_room(f"Scoring {rows:,} rows", 40 * rows * width, "Give fewer rows at a time.")
    return np.hstack([code.transform(cells) for code, cells in zip(codes, columns, strict=True)])


def _further_step(rows: np.ndarray) -> int:
    """Return the step by which a test would thin the rows, or 1 if they are independent within short stretches.

    A change also makes neighbours alike, but only over long stretches, and must not be thinned away.
    """
    is_dependent = find_thinning([rows], [np.arange(len(rows)) // _FEWEST_JUDGED])[0].step > 1
    return find_thinning([rows])[0].step if is_dependent else 1


def _may_be_a_slow_series(z: np.ndarray) -> bool:
    """Return whether few rows move by steps that are small beside both their own spread and the reference's.

    Half the mean squared step of independent rows is their variance (von Neumann, 1941), and a shift hardly changes it.
    """
    if not 1 < len(z) < _FEWEST_FOR_TREND:
        return False
    return bool(((np.diff(z, axis=0) ** 2).mean(0) / 2 < np.minimum(z.var(0), 1) / 2 - 1e-9).any())


def _without_padding(recent: np.ndarray) -> np.ndarray:
    return recent[~np.isnan(recent[:, 0])]
