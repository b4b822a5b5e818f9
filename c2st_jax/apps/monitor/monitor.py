"""`Monitor` reads the reference and the batches as the tests do, and reports its status."""

from __future__ import annotations

import dataclasses
import os
import threading
from collections.abc import Hashable, Mapping, Sized
from typing import Self

import jax
import numpy as np
import pandas as pd

from c2st_jax.apps.monitor.columns import LEVELS, ColumnCode
from c2st_jax.apps.monitor.history import History
from c2st_jax.apps.monitor.storage import Setup, load_monitor, save_monitor
from c2st_jax.apps.monitor.watch import Watch, scores_of
from c2st_jax.core.archives import as_path
from c2st_jax.core.arguments import Data
from c2st_jax.core.column import FREE_TEXT
from c2st_jax.core.fields import BOOLEAN, between
from c2st_jax.core.notes import note, recalling, taking_notes, with_notes
from c2st_jax.core.random import Seed, Stream, as_seed
from c2st_jax.core.text import as_html
from c2st_jax.core.values import Value
from c2st_jax.data import dependence
from c2st_jax.data.bookkeeping import bookkeeping_in_frames
from c2st_jax.data.cells import fit_readers, read_cells
from c2st_jax.data.prepared import prepare
from c2st_jax.data.samples import sorted_levels
from c2st_jax.data.tables import Columns, as_frames, in_pandas, is_table, listing, repeated, select_columns

FEWEST_ROWS = 20
# A third of the reference, up to this many rows, is set aside to fit the scores.
_MOST_FITTED = 2000


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class MonitorStatus(Value):
    """What a `Monitor` has found so far. It prints as a sentence.

    Attributes:
        alarm: whether the stream has been found to differ from the reference. Once true, it stays so.
        pvalue: it never rises, and the alarm is raised when it reaches alpha. It is valid whenever you choose to look.
        rows_seen: the rows of all the batches so far, without those that were given twice.
        alarm_row: `rows_seen` at the end of the batch that raised the alarm, or None.
        columns: the columns that moved, in the order in which they were found. It is empty until there is an alarm.
        changes: for each of those, how it moved, in words.
        notes: what was done to the last batch, in one line each.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> reference, batch = np.random.default_rng(0).normal(size=(2, 300, 2))
        >>> status = cj.Monitor(reference, rng=0).update(batch + [0, 1])
        >>> status.alarm, status.alarm_row, status.changes
        (True, 300, {1: 'rose'})
    """

    alarm: bool
    pvalue: float
    rows_seen: int
    alarm_row: int | None
    columns: tuple[Hashable, ...]
    changes: dict[Hashable, str]
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        if not self.alarm:
            return with_notes(f"No alarm in {self.rows_seen:,} rows (p = {self.pvalue:.2g}).", self.notes)
        heading = f"Alarm since row {self.alarm_row:,} of {self.rows_seen:,} (p = {self.pvalue:.2g})."
        lines = [f"{label}: {words}" for label, words in self.changes.items()] or ["No column stands out yet."]
        return with_notes("\n".join([heading, *lines]), self.notes)

    def _repr_html_(self) -> str:
        return as_html(*repr(self).split("\n"))


class Monitor:
    """Watch a stream of rows for a change from a reference, with at most a chance `alpha` of ever a false alarm.

    It sees changes of location, spread, levels, missingness, wording and dependence. Neither its memory nor the time of
    an update grows with the stream. After an alarm, start a new monitor on a fresh reference.

    Args:
        reference: an array, a DataFrame or a list of texts, with at least 20 rows. Hundreds are better.
        alpha: the chance that a stream which never changes ever raises an alarm.
        rng: anything that `numpy.random.default_rng` takes.
        columns: the columns to watch: a name or a list of names, or positions for an array. By default all are, except
            ids, counters and timestamps.
        exclude: the columns to leave out, in the same form.
        independent: True vouches that the rows are independent, so that none is thinned or dropped as a repeat.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> rng = np.random.default_rng(0)
        >>> monitor = cj.Monitor(rng.normal(size=(500, 3)), rng=0)
        >>> any(monitor.update(rng.normal(size=(50, 3))).alarm for _ in range(20))
        False
        >>> monitor.update(rng.normal(size=(200, 3)) * [1, 2, 1]).changes
        {1: 'has a wider spread'}

    References:
        The bets are centred by Pólya's urn, as in Kuang and Xia (arXiv 2609.00536).
    """

    def __init__(
        self,
        reference: Data,
        *,
        alpha: float = 0.05,
        rng: Seed = None,
        columns: Columns = None,
        exclude: Columns = None,
        independent: bool = False,
    ) -> None:
        between(1e-50, 0.5).check("alpha", alpha)
        BOOLEAN.check("independent", independent)
        reference = in_pandas(reference)  # type: ignore[assignment]
        whole = as_frames({"the reference": reference})["the reference"]
        names = tuple(map(str, whole.columns))
        if twice := repeated(names):
            raise ValueError(f"The reference has several columns named {listing(twice)}. Rename or drop them.")
        with taking_notes() as notes:
            self._watch = _fit(whole, float(alpha), as_seed(rng), columns, exclude, bool(independent), notes)
        self._setup = Setup(names, isinstance(reference, pd.DataFrame), len(whole), bool(independent), tuple(notes))

    @property
    def alpha(self) -> float:
        """The chance that a stream which never changes ever raises an alarm."""
        return self._watch.alpha

    @property
    def seed(self) -> int:
        """Passing it as `rng` repeats the monitor, given the same batches."""
        return self._watch.seed

    @property
    def notes(self) -> tuple[str, ...]:
        """What was done to the reference, such as columns left out or rows thinned, in one line each."""
        return self._setup.notes

    @property
    def status(self) -> MonitorStatus:
        """What has been found so far."""
        progress = self._watch.progress
        changes = {self._watch.codes[number].label: words for number, words in progress.changes}
        return MonitorStatus(
            alarm=progress.alarm_row is not None,
            pvalue=1 / progress.evidence,
            rows_seen=progress.rows_seen,
            alarm_row=progress.alarm_row,
            columns=tuple(changes),
            changes=changes,
        )

    def update(self, rows: Data) -> MonitorStatus:
        """Take the next batch. If this raises, the monitor is as it was.

        Args:
            rows: any number of rows with the reference's columns, or a single row. A batch is judged as a whole.

        Returns:
            The `MonitorStatus` after it.
        """
        with taking_notes() as notes, _UPDATING:
            if columns := self._columns_of(rows):
                self._watch = self._watch.after(scores_of(self._watch.codes, columns), self._setup.independent)
            return dataclasses.replace(self.status, notes=tuple(notes))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the monitor to one file, which every later release can load. A kill leaves any earlier file whole.

        Args:
            path: the file, such as "state.npz".
        """
        save_monitor(self._setup, self._watch, as_path("path", path))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a monitor that `save` wrote. It goes on exactly as the saved one would have.

        Args:
            path: the file.

        Returns:
            The `Monitor`.
        """
        monitor = cls.__new__(cls)
        monitor._setup, monitor._watch = load_monitor(as_path("path", path))
        return monitor

    def __repr__(self) -> str:
        watched = f"{len(self._watch.codes):,} columns against a reference of {self._setup.reference_rows:,} rows"
        return with_notes(f"A monitor of {watched}, at the {100 * self.alpha:g}% level. {self.status}", self.notes)

    def _columns_of(self, rows: object) -> list[pd.Series]:
        """Return the columns that are watched, or none if there are no rows."""
        names, codes = self._setup.names, self._watch.codes
        rows = in_pandas(_as_batch(rows, names))
        if isinstance(rows, Sized) and not len(rows):
            return []
        frame = as_frames({"the batch": rows})["the batch"]
        if not (self._setup.named and isinstance(rows, pd.DataFrame)):
            if frame.shape[1] != len(names):
                raise ValueError(
                    f"The reference has {len(names)} columns and the batch has {frame.shape[1]}. Give it the same."
                )
            frame = frame.set_axis(names, axis=1)
        given = list(map(str, frame.columns))
        wanted, by_name = [names[code.place] for code in codes], dict(zip(given, frame.items(), strict=True))
        if lacking := [name for name in wanted if name not in by_name]:
            raise ValueError(f"The batch lacks the columns {listing(lacking)}. Restore them, even if they are empty.")
        if twice := set(repeated(given)).intersection(wanted):
            raise ValueError(f"The batch has several columns named {listing(twice)}. Rename or drop them.")
        if new := sorted(set(given).difference(names)):
            note(f"The reference has no columns {listing(new, 8)}, so they are not watched.")
        return [by_name[name][1] for name in wanted]


# A monitor may be updated from several threads, and holds no lock of its own, so that it can be copied.
_UPDATING = threading.RLock()


def columns_of(monitor: Monitor) -> tuple[list[str], list[str], list[str]]:
    """Return the names of the reference's columns, of those that are watched, and of those that hold levels or text."""
    names, codes = list(monitor._setup.names), monitor._watch.codes
    of_text = [names[code.place] for code in codes if code.kind in (LEVELS, FREE_TEXT)]
    return names, [names[code.place] for code in codes], of_text


def _as_batch(rows: object, names: tuple[str, ...]) -> object:
    """Make a batch of a list of dicts, and of a single row: a dict, a Series, a flat array or a lone value."""
    if isinstance(rows, pd.Series) and set(map(str, rows.index[: 2 * len(names)])) >= set(names) and len(names) > 1:
        rows = rows.to_dict()
    if np.isscalar(rows) or (isinstance(rows, Mapping) and not is_table(rows)):
        rows = [rows]
    if isinstance(rows, list | tuple) and rows and isinstance(rows[0], Mapping):
        return pd.DataFrame(list(rows))
    is_flat = (
        isinstance(rows, list | tuple | np.ndarray | jax.Array) and len(rows) == len(names) > 1 and not np.ndim(rows[0])
    )
    return (
        pd.DataFrame([list(rows) if isinstance(rows, list | tuple) else np.asarray(rows)], columns=names)
        if is_flat
        else rows
    )


def _fit(
    whole: pd.DataFrame,
    alpha: float,
    seed: int,
    columns: Columns,
    exclude: Columns,
    independent: bool,
    notes: list[str],
) -> Watch:
    (frame,) = select_columns({"the reference": whole}, columns, exclude).values()
    if len(frame) < FEWEST_ROWS:
        raise ValueError(
            f"The reference has {len(frame)} rows, and a monitor needs {FEWEST_ROWS}. Give hundreds if you can."
        )
    readers = fit_readers({"the reference": frame})
    if columns is None and (left_out := bookkeeping_in_frames([read_cells(frame, readers)])):
        (frame,) = select_columns({"the reference": frame}, None, left_out).values()
    places, step = (np.arange(len(frame)), 1) if independent else _independent_rows(frame, seed)
    with recalling(notes):
        if len(places) < FEWEST_ROWS:
            raise dependence.TooFewEffectiveRows(
                f"A monitor needs {FEWEST_ROWS} independent rows. Give a longer reference."
            )
    places = Stream.MONITOR.generator(seed, 0, 0).permutation(places)
    fitted = min(len(places) // 3, _MOST_FITTED)
    is_fitted = np.isin(np.arange(len(frame)), places[:fitted])
    place_of = {label: place for place, label in enumerate(whole.columns)}
    codes = tuple(
        ColumnCode.fit(label, place_of[label], cells, readers.get(label), is_fitted) for label, cells in frame.items()
    )
    scores = scores_of(codes, [cells for _, cells in frame.items()])
    return Watch.of(codes, scores[places], fitted, History.of(scores), step, alpha, seed)


def _independent_rows(frame: pd.DataFrame, seed: int) -> tuple[np.ndarray, int]:
    """Return the positions of the rows that a test would use, and the step by which they were thinned."""
    with taking_notes(fresh=True):  # This encoding serves only here.
        (prepared,) = prepare({"the reference": frame})
    (distinct,) = dependence.of_samples([prepared.rows], ["the reference"], seed, None, thins=False).places
    prepared = prepared.at(distinct)
    runs = sorted_levels([prepared])
    (kept,) = dependence.of_samples([prepared.rows], ["the reference"], seed, None, runs, drops_copies=False).places
    return distinct[kept], int(kept[1] - kept[0])
