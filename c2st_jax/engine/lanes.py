"""Gives each trial a lane of the `vmap` that does not depend on which other trials run.

A CPU rounds the lanes that fill a vector register differently from those left over, and training amplifies
that. With fixed lanes, a p-value is the same in a sweep, alone, and after a restart.
"""

import numbers
import zlib
from collections.abc import Iterator

import numpy as np

from c2st_jax.core import AbstractProblem, Task
from c2st_jax.engine import stacking
from c2st_jax.engine.resources import Chunking
from c2st_jax.engine.sources import Cells

_WINDOW_CELLS = 4096


def first_lane(task: Task, problem: AbstractProblem) -> int:
    """Trial 0's lane. Settings start in different lanes, so that a sweep of few trials still fills its chunks."""
    leaves = stacking.flatten(task)[0] + stacking.flatten(problem)[0]
    return zlib.crc32(np.array([leaf for leaf in leaves if isinstance(leaf, numbers.Real)], "<f8").tobytes())


def places(cells: Cells, first_lanes: np.ndarray | None, width: int) -> np.ndarray:
    """Where each cell goes in a run of batches of `width`. With no `first_lanes`, they go in order."""
    count = len(cells.trials)
    if first_lanes is None or width == 1:
        return np.arange(count)
    lanes = (first_lanes[cells.settings] + cells.trials) % width
    order = np.argsort(lanes, kind="stable")
    batches = np.empty(count, np.int64)
    batches[order] = np.arange(count) - np.searchsorted(lanes[order], lanes[order])
    return batches * width + lanes


def split(cells: Cells, first_lanes: np.ndarray | None, chunking: Chunking) -> Iterator[Cells]:
    chunk_of = places(cells, first_lanes, chunking.width) // chunking.size
    order = np.argsort(chunk_of, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(chunk_of[order])) + 1):
        if len(members):
            yield Cells(cells.settings[members], cells.trials[members])


def chunks(todo: np.ndarray, first_lanes: np.ndarray | None, chunking: Chunking) -> Iterator[Cells]:
    """The cells marked in `todo[trial, setting]`, a window of trials at a time so that memory stays flat."""
    window = chunking.size * max(_WINDOW_CELLS // (chunking.size * todo.shape[1]), 1)
    for first in range(0, len(todo), window):
        trials, settings = np.nonzero(todo[first : first + window])
        yield from split(Cells(settings, first + trials), first_lanes, chunking)
