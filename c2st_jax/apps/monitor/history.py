"""Remembers the latest batches and rows by their hashes, so that those that come again count once."""

import hashlib
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from c2st_jax.core.notes import note
from c2st_jax.data.copies import CHANCE, copied_units, row_hashes, rows_in_both

MOST_BATCHES = 2**14
MOST_ROWS = 2**16


class History(NamedTuple):
    """The hashes are newest last, after zeros. `tie_chance` bounds that of two independent rows being equal."""

    batches: np.ndarray
    rows: np.ndarray
    tie_chance: np.ndarray

    @classmethod
    def of(cls, reference: np.ndarray) -> Self:
        hashes = row_hashes(_comparable(reference))
        counts = np.unique(hashes, return_counts=True)[1]
        tie_chance = min((counts @ (counts - 1) + 2) / (len(hashes) * (len(hashes) - 1)), 1)
        empty = cls(np.zeros(MOST_BATCHES, np.uint64), np.zeros(MOST_ROWS, np.uint64), np.array(tie_chance))
        return empty._with(_digest(hashes), hashes)

    def new_rows(self, scores: np.ndarray) -> tuple[Self, np.ndarray]:
        """Return the history with a batch, and which of its rows are new. Repeats that chance could give are new."""
        rows = _comparable(scores)
        hashes = row_hashes(rows)
        digest = _digest(hashes)
        # A run of equal rows counts as one, since a stuck sensor repeats whole batches, and that is a change.
        runs = 1 + np.count_nonzero(hashes[1:] != hashes[:-1])
        if MOST_BATCHES * self.tie_chance**runs < CHANCE and digest in self.batches:
            note("This batch was given before, and was not counted again.")
            return self, np.zeros(len(rows), bool)
        is_new = ~copied_units([rows])
        if not is_new.all():
            note(f"{(~is_new).sum():,} rows are copies of others in the batch, and were left out.")
        # Fewer rows than this could never be too many.
        if is_new.sum() > -np.log2(CHANCE) and pd.Index(self.rows).isin(hashes).any():
            codes = pd.factorize(np.r_[hashes[is_new], self.rows[self.rows > 0]])[0]
            of_batch, of_earlier = np.split(codes, [is_new.sum()])
            is_old = rows_in_both(of_batch, of_earlier)[of_batch]
            if is_old.any():
                note(f"{is_old.sum():,} rows were given before, and were not counted again.")
                is_new[is_new] = ~is_old
        return self._with(digest, hashes[is_new]), is_new

    def _with(self, digest: np.uint64, hashes: np.ndarray) -> Self:
        rows = np.concatenate([self.rows[len(hashes) :], hashes[-MOST_ROWS:]])
        return self._replace(batches=np.append(self.batches[1:], digest), rows=rows)


def _comparable(scores: np.ndarray) -> np.ndarray:
    """A hole has a flag of its own, so its NaN, which equals nothing, can be any number."""
    return np.nan_to_num(scores)


def _digest(hashes: np.ndarray) -> np.uint64:
    return np.uint64(int.from_bytes(hashlib.blake2b(hashes.astype("<u8").tobytes(), digest_size=8).digest()))
