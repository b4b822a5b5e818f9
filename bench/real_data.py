"""The NIPS and face problems of Tables 1 and 2, from the files described in docs/experiments.md."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.sparse

NIPS_PAIRS = ["Bayes-Bayes", "Bayes-Deep", "Bayes-Learn", "Bayes-Neuro", "Learn-Deep", "Learn-Neuro"]
FACE_SHAPE = (32, 32)


class RealProblem(NamedTuple):
    """With no y, the problem is null: both samples come from x."""

    name: str
    x: np.ndarray
    y: np.ndarray | None
    features: np.ndarray | None = None

    @property
    def n(self) -> int:
        return len(self.x) // 2 if self.y is None else min(len(self.x), len(self.y))


def nips_problems(data: Path) -> Iterator[RealProblem]:
    """TF-IDF of the noun stems, by the recipe of Jitkrittum et al. Fewer than their 2,000 stems are left."""
    stored = np.load(data / "nips/nips_abstracts_1988_2015.npz")
    counts = scipy.sparse.csr_array((stored["data"], stored["indices"], stored["indptr"]), stored["shape"]).toarray()
    papers_with = (counts > 0).sum(0)
    usable = (papers_with >= 5) & (papers_with <= int(0.4 * len(counts)))
    tf_idf = np.float32(counts[:, usable] * np.log(len(counts) / papers_with[usable]))
    titles = np.char.lower(stored["title"])
    keywords = json.loads((data / "nips/keywords.json").read_text())

    def members(category: str) -> np.ndarray:
        (words,) = (words for name, words in keywords.items() if name.lower().startswith(category.lower()))
        return np.any([np.char.find(titles, word) >= 0 for word in words], axis=0)

    for name in NIPS_PAIRS:
        first, second = map(members, name.split("-"))
        groups = [first] if name == "Bayes-Bayes" else [first & ~second, second & ~first]
        present = tf_idf[np.any(groups, axis=0)].any(0)
        x, y = [*(tf_idf[group][:, present] for group in groups), None][:2]
        yield RealProblem(name, x, y, stored["vocab"][usable][present])


def face_problems(data: Path) -> Iterator[RealProblem]:
    """402 faces a class, as in the paper. Averaging 2 x 2 pixels leaves 1,024 features, near its 1,632."""
    stored = np.load(data / "lfw_smiles/smiles_64.npz")
    pixels = np.float32(stored["images"].reshape(-1, 32, 2, 32, 2).mean((2, 4)).reshape(-1, 1024) / 255)
    smiling, neutral = pixels[stored["smile"]], pixels[~stored["smile"]]
    yield RealProblem("Smile-Smile", smiling, None)
    yield RealProblem("Neutral-Smile", neutral[:402], smiling[:402])
