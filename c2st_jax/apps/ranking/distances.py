"""Squared distances on the host. Variances and near copies need more digits than float32 has."""

from collections.abc import Iterator

import numpy as np

_BLOCK_CELLS = 2**23


def distance_blocks(a: np.ndarray, b: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Positions in a, and the squared distances from those rows to every row of b."""
    b = np.asarray(b, np.float64)
    norms, step = np.einsum("ij,ij->i", b, b), max(_BLOCK_CELLS // len(b), 64)
    for start in range(0, len(a), step):
        block = np.asarray(a[start : start + step], np.float64)
        squared = (-2 * block) @ b.T
        squared += norms
        squared += np.einsum("ij,ij->i", block, block)[:, None]
        yield np.arange(start, start + len(block)), np.maximum(squared, 0, out=squared)
