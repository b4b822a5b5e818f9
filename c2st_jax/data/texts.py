"""Encodes free text by its words and its characters, with no model.

A text becomes its length, its weights on the commonest words, and its places along the leading axes of two TF-IDF
matrices (Deerwester et al., 1990): one of words, and one of runs of three characters. All of it is fitted to the pooled
texts, whatever their samples and their order, so a permutation test stays exact.
"""

import itertools
import unicodedata
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import pandas as pd
import scipy

from c2st_jax.core.column import words_of
from c2st_jax.core.limits import MOST_CHARACTERS, check_limit
from c2st_jax.data.cells import FEW_LEVELS

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_AXES = 24
_COMMON_WORDS = 32
_MOST_WORDS = 30_000
_BUCKET_BITS = 15  # Runs of characters are hashed into so many bits.
# The axes are fitted to at most so much text, and the rest is encoded in blocks of this size.
_FITTED_TEXTS = 20_000
_BLOCK_CHARACTERS = 2**22


def is_free_text(names: np.ndarray, counts: np.ndarray, is_category: bool) -> bool:
    """Return whether these levels, with their counts, are texts that seldom repeat, and so no categories."""
    seen_once = np.count_nonzero(counts == 1) / counts.sum()
    some = names[:: len(names) // 500 + 1]
    if np.mean([len(name) >= 20 or len(name.split()) >= 3 for name in some]) >= 0.5:
        if is_category:  # The user's type stands, unless it leaves nothing to compare.
            return seen_once >= 0.5 and len(names) > FEW_LEVELS
        return (seen_once >= 0.1 and len(names) > 4) or bool(np.count_nonzero(counts == 1) >= 10)
    return seen_once >= 0.5 and len(names) > FEW_LEVELS and not is_category


class TextAxes(NamedTuple):
    """The inverse document frequency of each term, and (terms, axes) directions."""

    weights: np.ndarray
    directions: np.ndarray

    @classmethod
    def of(cls, counts: "csr_array") -> Self:
        """Find the leading principal axes by subspace iteration (Halko, Martinsson and Tropp, 2011)."""
        texts = counts.shape[0]
        holders = np.bincount(counts.indices, minlength=counts.shape[1])
        weights = np.where(holders > 1, 1 + np.log((1 + texts) / (1 + holders)), 0)
        used = np.flatnonzero(weights)
        rows = _tf_idf(counts, weights)[:, used]
        mean = rows.sum(0) / texts
        rank = min(2 * _AXES, texts, len(used))
        basis = np.random.default_rng(0).normal(size=(len(used), rank))
        for _ in range(4):
            scores = np.linalg.qr(rows @ basis - mean @ basis)[0]
            basis = rows.T @ scores - np.outer(mean, scores.sum(0))
        variances, turns = np.linalg.eigh(basis.T @ basis)
        leading = np.flatnonzero(variances > 1e-9)[::-1][: min(_AXES, texts // 4)]
        directions = np.zeros((len(weights), len(leading)))
        directions[used] = basis @ turns[:, leading] / np.sqrt(variances[leading])
        return cls(weights, directions)

    def places(self, counts: "csr_array") -> np.ndarray:
        return _tf_idf(counts, self.weights) @ self.directions


class TextCode(NamedTuple):
    """The words that are known, commonest first, the axes of words and of characters, and the texts that recur."""

    vocabulary: pd.Index
    of_words: TextAxes
    of_characters: TextAxes
    stock: pd.Index

    @classmethod
    def fit(cls, subject: str, names: np.ndarray, counts: np.ndarray) -> Self:
        """Fit it to the sorted distinct texts. `subject` is what an error calls them."""
        lengths = np.array([len(name) for name in names])
        check_limit(subject, int(lengths @ counts), "characters", MOST_CHARACTERS, "Give a random part of the rows.")
        order = np.argsort([zlib.crc32(name.encode(errors="replace")) for name in names], kind="stable")
        fitted = order[: min(np.searchsorted(lengths[order].cumsum(), _BLOCK_CHARACTERS) + 200, _FITTED_TEXTS)]
        texts = [name[: _BLOCK_CHARACTERS // 200] for name in names[fitted]]
        holders = pd.Series([word for text in texts for word in set(words_of(text))], dtype=object).value_counts()
        vocabulary = holders[holders > 1].sort_index().sort_values(ascending=False, kind="stable").index[:_MOST_WORDS]
        commonest = np.argsort(-counts, kind="stable")[:FEW_LEVELS]
        stock = pd.Index(names[commonest[counts[commonest] >= 5]], dtype=object)
        return cls(
            vocabulary, TextAxes.of(_word_counts(texts, vocabulary)), TextAxes.of(_character_counts(texts)), stock
        )

    def features(self, label: str) -> list[str]:
        names = [f"length of {label}", *(f"{word!r} in {label}" for word in self.vocabulary[:_COMMON_WORDS])]
        for kind, axes in (("words", self.of_words), ("characters", self.of_characters)):
            names += [f"{kind} of {label}, axis {axis + 1}" for axis in range(axes.directions.shape[1])]
        return names + [f"{label}={text[:40]}" for text in self.stock]

    def values(self, cells: pd.Series) -> np.ndarray:
        codes, distinct = pd.factorize(cells.to_numpy(dtype=object))
        texts = [as_text(cell) for cell in distinct]
        lengths = np.array([len(text) for text in texts])
        starts = np.flatnonzero(np.diff(lengths.cumsum() // _BLOCK_CHARACTERS, prepend=-1))
        blocks = []
        for start, end in itertools.pairwise([*starts, len(texts)]):
            words = _word_counts(texts[start:end], self.vocabulary)
            common = _tf_idf(words, self.of_words.weights)[:, :_COMMON_WORDS].toarray()
            characters = self.of_characters.places(_character_counts(texts[start:end]))
            blocks.append(np.column_stack([lengths[start:end], common, self.of_words.places(words), characters]))
        is_stock = self.stock.get_indexer(pd.Index(texts, dtype=object))[:, None] == np.arange(len(self.stock))
        return np.hstack([np.concatenate(blocks), is_stock])[codes]


def as_text(cell: object) -> str:
    """Return one spelling of a cell, whatever its outer spaces and the form of its accents."""
    text = cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else str(cell)
    return unicodedata.normalize("NFC", text).strip()


def _word_counts(texts: Sequence[str], vocabulary: pd.Index) -> "csr_array":
    words = [words_of(text) for text in texts]
    terms = vocabulary.get_indexer(pd.Index(list(itertools.chain.from_iterable(words)), dtype=object))
    owners = np.arange(len(texts)).repeat([len(some) for some in words])
    return _counts(owners[terms >= 0], terms[terms >= 0], len(texts), len(vocabulary))


def _character_counts(texts: Sequence[str]) -> "csr_array":
    """Count the runs of one to three characters, by a multiplicative hash (Knuth, 1973)."""
    padded = [f" {text} " for text in texts]
    points = np.frombuffer("".join(padded).encode("utf-32-le", "replace"), np.uint32)
    owners = np.arange(len(texts), dtype=np.int32).repeat([len(text) for text in padded])
    hashes, rows, terms = np.zeros(len(points), np.uint32), [], []
    for start in range(3):
        hashes = (hashes[: len(points) - start] ^ hashes[: len(points) - start] >> 15) + points[start:]
        hashes *= np.uint32(2654435761)
        within = owners[start:] == owners[: len(hashes)]
        rows.append(owners[start:][within])
        terms.append((hashes[within] >> 32 - _BUCKET_BITS).astype(np.int32))
    return _counts(np.concatenate(rows), np.concatenate(terms), len(texts), 2**_BUCKET_BITS)


def _counts(owners: np.ndarray, terms: np.ndarray, texts: int, width: int) -> "csr_array":
    return scipy.sparse.csr_array((np.ones(len(owners), np.float32), (owners, terms)), shape=(texts, width))


def _tf_idf(counts: "csr_array", weights: np.ndarray) -> "csr_array":
    """Return rows of unit length. A term counts by the logarithm of its repeats."""
    values = (1 + np.log(counts.data)) * weights[counts.indices]
    owners = np.arange(counts.shape[0]).repeat(np.diff(counts.indptr))
    lengths = np.sqrt(np.bincount(owners, values**2, counts.shape[0]))
    values /= np.maximum(lengths, 1e-9)[owners]
    return scipy.sparse.csr_array((values, counts.indices, counts.indptr), shape=counts.shape)
