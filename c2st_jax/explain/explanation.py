"""The `Explanation` that a result gives, with its tables and plots.

`explain` builds one from the scan of the columns and from witnesses that score each row without having seen it.
`explain_several` does so for several samples, by setting each against the rest.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import scipy
from numpy.typing import ArrayLike

from c2st_jax.core.arguments import Data
from c2st_jax.core.column import Column
from c2st_jax.core.designs import INDEPENDENT, PAIRED
from c2st_jax.core.fields import at_least, suggest
from c2st_jax.core.protocols import Classifies, HasLocations, NamesDifferences
from c2st_jax.core.random import Stream
from c2st_jax.core.text import as_html
from c2st_jax.core.values import Value
from c2st_jax.data.samples import Samples, rows_like
from c2st_jax.data.tables import Columns, listing
from c2st_jax.engine.adapters import has_witness
from c2st_jax.engine.reports import Results
from c2st_jax.explain.scan import Change, find_changes
from c2st_jax.explain.witnesses import Witnesses, findings_on_all_rows, fit_witnesses, kinds_of_difference
from c2st_jax.explain.wording import tabulate
from c2st_jax.inference.choice import label_of
from c2st_jax.inference.fitted import Fitted, KeptTest
from c2st_jax.inference.run import run_quietly
from c2st_jax.numerics.splits import matched_rows

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from c2st_jax.plots.explanations import View

_MOST_PANELS = 5
_FEWEST_MATCHED = 8


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Explanation(Value):
    """Where two samples differ, from `Result.explain`. It describes the data, and is no test.

    If the test did not reject, what it shows is noise.

    Attributes:
        features: a line for each column, the most changed first. `importance` is near 0 for what chance gives,
            and near 1 if the column parts the samples. `changed` says whether it stands out from chance, and
            `change` how. `before` and `after` describe x and y in words, and `median_x`, `iqr_x`, `missing_x`
            and the same for y in numbers.
        rows: under the caller's index, `sample` ("x" or "y", or its name among several), `score` (higher is more like
            y) and `typicality` (higher is more like its own sample than the other, within its pair or stratum), most
            typical first.
        differences: for `auto`, each `kind` of difference, its `share` of the evidence and `where` it is
            strongest, largest first; otherwise None.
        locations: for ME the learned locations, and for SCF the frequencies; otherwise None.
        discriminative_feature: for C2ST-NN, first-layer weights on the standardised features that are
            positive where y is larger; otherwise None.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = np.random.default_rng(0).normal(size=(2, 100, 2))
        >>> found = cj.two_sample_test(x, y + [0, 2], "me", rng=0).explain(progress=False)
        >>> found.features.query("changed").feature.tolist()
        [1]
        >>> like_x, like_y = found.witness([[0, 0], [0, 2]])
        >>> bool(like_y > like_x)
        True
        >>> figures = found.plot(), found.plot_importance(), found.plot_map(), found.plot_objective()
        >>> figure = found.plot_image((1, 2))
    """

    features: pd.DataFrame
    rows: pd.DataFrame
    differences: pd.DataFrame | None
    locations: pd.DataFrame | None
    discriminative_feature: pd.Series | None
    _samples: Samples
    _kept: KeptTest
    _located: Fitted | None
    _witnesses: Witnesses
    _views: list[tuple[int, ...]]
    _basis: str

    def witness(self, rows: Data) -> np.ndarray:
        """Score new rows by how much they are like y and unlike x.

        Args:
            rows: an array or a frame with the samples' features. A frame's columns are matched by name.

        Returns:
            A score for each row, averaged over the folds. Higher is more like y.
        """
        self._kept.check_unchanged()
        return self._witnesses.score(rows_like(self._samples, rows))

    @property
    def _places(self) -> np.ndarray | None:
        """The locations, if they are places in the space of the data."""
        return None if self._located is None or self.locations is None else self.locations.to_numpy()

    def plot(self) -> Figure:
        """Draw the importances, and a panel for each of the largest changes.

        Returns:
            The matplotlib Figure.
        """
        from c2st_jax.plots.canvas import new_panels  # matplotlib is slow to import.
        from c2st_jax.plots.explanations import draw_change

        if len(self.features) == 1:
            return self.plot_map()
        lines: dict[tuple[int, ...], int] = {}  # Lines of `features` that show the same columns share a panel.
        for line, (changed, view) in enumerate(zip(self.features.changed, self._views, strict=True)):
            if len(lines) < _MOST_PANELS and (changed or not lines):
                lines.setdefault(view, line)
        figure, (first, *others) = new_panels(1 + len(lines), 2 if len(lines) == 3 else 3)
        self.plot_importance(ax=first)
        for (view, line), ax in zip(lines.items(), others, strict=True):
            title, columns = self._panel(line)
            draw_change([columns[number] for number in view], title, ax)
        return figure

    def plot_importance(self, top: int = 15, *, ax: Axes | None = None) -> Figure:
        """Draw a bar for the importance of each column.

        Args:
            top: how many of the most changed columns to show.
            ax: the matplotlib Axes to draw on; by default those of a new figure.

        Returns:
            The matplotlib Figure.
        """
        from c2st_jax.plots.explanations import draw_importance

        return draw_importance(self.features.head(top), ax)

    def plot_map(self, features: Columns = None, *, ax: Axes | None = None) -> Figure:
        """Draw where each sample prevails, over one or two features.

        If the samples have no other features this is the witness, and otherwise a smoothed share of the rows.

        Args:
            features: a column's name or a list of two; by default those of the largest change.
            ax: the matplotlib Axes to draw on; by default those of a new figure.

        Returns:
            The matplotlib Figure.
        """
        from c2st_jax.plots.canvas import axes_or_new, figure_of
        from c2st_jax.plots.explanations import draw_map, draw_pair, draw_single, is_categorical

        log_odds = isinstance(self._kept.test, Classifies)
        shown = [self._columns[number] for number in self._column_numbers(features)]
        if len(shown) < len(self._columns) or self._samples.mixed or any(map(is_categorical, shown)):
            ax = axes_or_new(ax)
            if len(shown) == 1:
                draw_single(shown[0], ax, log_odds)
            else:
                draw_pair(shown[0], shown[1], ax, log_odds)
            return figure_of(ax)

        def values(rows: np.ndarray) -> np.ndarray:
            return scipy.special.expit(self.witness(rows)) if log_odds else self.witness(rows)

        label, centre = ("P(y)", 0.5) if log_odds else ("witness (higher is like y)", 0.0)
        return draw_map(self._view(features, None), values, label, centre, self._places, ax)

    def plot_objective(self, location: int = 0, features: Columns = None, *, ax: Axes | None = None) -> Figure:
        """Draw the ME statistic, on up to 2,000 pairs of rows, as one location moves and the others stay.

        Args:
            location: the number of the location that moves.
            features: the one or two columns over which it moves; by default the two most changed.
            ax: the matplotlib Axes to draw on; by default those of a new figure.

        Returns:
            The matplotlib Figure.
        """
        from c2st_jax.plots.explanations import draw_map

        fitted, locations, samples = self._located, self._places, self._samples
        if fitted is None or locations is None:
            raise ValueError("Only ME has locations in the space of the data. Run the test with method='me'.")
        if location not in range(len(locations)):
            raise ValueError(f"location must be from 0 to {len(locations) - 1}; got {location!r}.")
        pairs = min(len(samples.x), len(samples.y), 2000)
        rng = np.random.default_rng(0)
        x, y = (rng.choice(rows, pairs, replace=False) for rows in (samples.x, samples.y))
        view = self._view(features, locations[location])
        label = f"ME statistic as location {location} moves"
        return draw_map(view, lambda places: fitted.objective(x, y, location, places), label, None, locations, ax)

    def plot_image(self, shape: tuple[int, ...], values: ArrayLike | None = None, *, ax: Axes | None = None) -> Figure:
        """Draw one number for each feature as an image, for samples whose features are pixels.

        Args:
            shape: (height, width) or (height, width, channels).
            values: the numbers. By default the discriminative feature, or else ME's first location less the mean row,
                or else the importances.
            ax: the matplotlib Axes to draw on; by default those of a new figure.

        Returns:
            The matplotlib Figure.
        """
        from c2st_jax.plots.explanations import draw_image

        if values is not None:
            title = ""
        elif self.discriminative_feature is not None:
            title, values = "discriminative feature (red: larger in y)", self.discriminative_feature
        elif self._places is not None:
            title, values = "location 0 less the mean", self._places[0] - self._samples.pooled.mean(0)
        else:
            importance_of = dict(zip(self.features.feature, self.features.importance, strict=True))
            title, values = "importance", [importance_of[column.name] for column in self._columns]
        return draw_image(np.asarray(values, np.float64), shape, title, ax)

    @functools.cached_property
    def _columns(self) -> list[Column]:
        return self._samples.columns()

    def _panel(self, line: int) -> tuple[str, list[Column]]:
        """Return the title for a line of `features`, and the columns that it is about."""
        return f"{self.features.feature[line]}: {self.features.change[line]}", self._columns

    def _column_numbers(self, features: Columns) -> list[int]:
        """Return the numbers of the user's columns that a map of these features shows."""
        if features is None and len(self._views[0]) == 2:
            return list(self._views[0])
        names = [column.name for column in self._columns]
        numbers = [names.index(self._samples.sources[axis]) for axis in self._axes(features)]
        return sorted(numbers) if features is None else list(dict.fromkeys(numbers))

    def _axes(self, features: Columns) -> list[int]:
        """Return the encoded columns that a map of these features shows, by default of the two most changed."""
        if features is None:
            return sorted(self._axis(name) for name in self.features.feature[:2])
        wanted = list(features) if isinstance(features, list | tuple) else [features]
        if len(wanted) not in (1, 2):
            raise ValueError(f"A map shows one or two features; got {wanted}.")
        return [self._axis(name) for name in wanted]

    def _axis(self, name: object) -> int:
        """Return the encoded column of that name or, of those that encode that column, the one that differs most."""
        samples = self._samples
        columns = [i for i, source in enumerate(samples.sources) if name in (source, samples.features[i])]
        if not columns:
            raise ValueError(f"Unknown feature {name!r}. {suggest(str(name), map(str, samples.features[:50]))}")
        x, y = samples.x[:, columns], samples.y[:, columns]
        return columns[int(np.argmax(np.abs(x.mean(0) - y.mean(0)) / (np.concatenate([x, y]).std(0) + 1e-300)))]

    def _view(self, features: Columns, anchor: np.ndarray | None) -> View:
        from c2st_jax.plots.explanations import View

        pooled = self._samples.pooled.astype(np.float64)
        axes = self._axes(features)
        names = [str(self._samples.features[axis]) for axis in axes]
        return View(pooled, len(self._samples.x), axes, names, np.median(pooled, axis=0) if anchor is None else anchor)

    def _leading(self) -> pd.DataFrame:
        return self.features.head(int(np.clip(self.features.changed.sum(), 3, 10)))

    def _parts(self) -> list[tuple[str, pd.DataFrame]]:
        """Return the tables that are printed, each with its title."""
        kinds = [] if self.differences is None else [("Kinds of difference", self.differences.head(4))]
        shown = self._leading()
        title = f"Columns that changed from x to y{self._basis}: {self.features.changed.sum()} of {len(self.features)}"
        return [
            (title, shown[["feature", "importance", "change"]]),
            (f"Their medians and quartiles, or levels{self._basis}", shown[["feature", "before", "after"]]),
            *kinds,
            ("Rows most typical of their own sample", self.rows.groupby("sample").head(3)),
            ("Rows least typical of their own sample", self.rows[::-1].groupby("sample").head(3)),
        ]

    def __repr__(self) -> str:
        three_places = "{:.3f}".format
        return "\n\n".join(f"{title}\n{frame.to_string(float_format=three_places)}" for title, frame in self._parts())

    def _repr_html_(self) -> str:
        return as_html(*itertools.chain(*self._parts()), float_format="{:.3f}".format)


def explain(
    kept: KeptTest, results: Results, folds: int, progress: bool, row_names: Sequence[Hashable] = (), scans: int = 1
) -> Explanation:
    """Explain the test that gave these results.

    `row_names` has each pooled row's sample. The thresholds allow for this being the strongest of so many `scans`.
    """
    at_least(2).check("folds", folds)
    test, given = kept.test, kept.samples
    if not has_witness(test):
        raise ValueError(
            f"{label_of(test)} has no witness to explain it. Use a multivariate method, such as 'c2st_nn', or give "
            "your subclass a score."
        )
    kept.check_unchanged()
    rng = Stream.FOLDS.generator(kept.seed)
    samples, used, pair_strata = _comparable(given, rng)
    is_matched = samples is not given

    witnesses = fit_witnesses(kept, samples, folds, rng, progress)
    shuffling = functools.partial(witnesses.shuffling_evidence, samples, rng)
    changes = find_changes(samples.columns(), rng, samples.design.group, shuffling, pair_strata, scans)
    features, views = tabulate(changes, "matched pairs" if is_matched else "pairs")

    # No fold saw the rows that were left unmatched, so all the folds score those.
    scores = witnesses.score(given.pooled) if is_matched else witnesses.scores
    scores[used] = witnesses.scores
    is_y = np.arange(len(scores)) >= len(given.x)
    sample = row_names or np.where(is_y, "y", "x")
    typicality = np.where(is_y, 1, -1) * _centred(scores, given)
    rows = pd.DataFrame({"sample": sample, "score": scores, "typicality": typicality}, index=given.index)
    rows = rows if given.fillers is None else rows[~given.fillers]

    findings = witnesses.findings
    if is_matched and isinstance(test, NamesDifferences):
        findings = [findings_on_all_rows(kept)]  # The folds saw the strata apart, which blurs the kinds of change.
    locations, weights = results.details.get("locations"), results.details.get("discriminative_feature")
    return Explanation(
        differences=kinds_of_difference(findings),
        features=features,
        rows=rows.sort_values("typicality", ascending=False, kind="stable"),
        locations=None if locations is None else pd.DataFrame(locations, columns=samples.features, dtype=float),
        discriminative_feature=None if weights is None else pd.Series(weights, samples.features, dtype=float),
        _samples=samples,
        _kept=kept,
        _located=Fitted.of(test, results, given.shape) if isinstance(test, HasLocations) else None,
        _witnesses=witnesses,
        _views=views,
        _basis=f", in {len(samples.x):,} pairs matched within the strata" if is_matched else "",
    )


def _comparable(samples: Samples, rng: np.random.Generator) -> tuple[Samples, np.ndarray, np.ndarray | None]:
    """Return samples that differ only in what is tested, their rows' places, and the strata of their pairs if any.

    Strata give pairs from one stratum, so that x and y have the same mix.
    """
    design = samples.design
    n, m = len(samples.x), len(samples.y)
    if not design.large_strata:
        return samples, np.arange(n + m), np.zeros(n, np.int32) if design.stratified else None
    x_rows, y_rows = matched_rows(samples.shape, rng)
    matched = len(x_rows) // design.group
    if matched < _FEWEST_MATCHED:
        raise ValueError(
            f"An explanation matches x with y within each stratum. That gives {matched} pairs, and it needs "
            f"{_FEWEST_MATCHED}. Use coarser strata, or more rows."
        )
    return samples.rearranged(x_rows, y_rows, PAIRED), np.r_[x_rows, y_rows], design.stratum_numbers(n, m)[x_rows]


def _centred(scores: np.ndarray, samples: Samples) -> np.ndarray:
    """Subtract the midpoint of x and y in each row's pair or stratum, which would else decide what looks typical."""
    if not samples.design.stratified:
        return scores
    n = len(samples.x)
    strata = samples.design.stratum_numbers(n, len(samples.y))
    x_means = np.bincount(strata[:n], scores[:n]) / np.bincount(strata[:n])
    y_means = np.bincount(strata[n:], scores[n:]) / np.bincount(strata[n:])
    return scores - (x_means + y_means)[strata] / 2


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ExplanationOfSeveral(Explanation):
    """Here y is one sample and x the rest. Each line of `features` names its sample, and elsewhere it is `standout`."""

    standout: Hashable
    _pooled: Samples
    _names: list[Hashable]

    def _panel(self, line: int) -> tuple[str, list[Column]]:
        feature, sample, change = self.features.loc[line, ["feature", "sample", "change"]]
        title = f"{feature}, from the rest (x) to {sample} (y): {change}"
        return title, _against_the_rest(self._pooled, self._names.index(sample)).columns()

    def _parts(self) -> list[tuple[str, pd.DataFrame]]:
        shown = self._leading()
        title = f"Columns that change from the rest to a sample: {self.features.changed.sum()} of {len(self.features)}"
        parts = [
            (title, shown[["feature", "sample", "importance", "change"]]),
            ("Their medians and quartiles, or levels", shown[["feature", "sample", "before", "after"]]),
        ]
        if self.differences is not None:
            parts.append((f"Kinds of difference between {self.standout!r} and the rest", self.differences.head(4)))
        typical = self.rows[self.rows["sample"] == self.standout].head(3)
        return [*parts, (f"Rows most typical of {self.standout!r}", typical)]


def explain_several(kept: KeptTest, names: list[Hashable], sample: Hashable, folds: int, progress: bool) -> Explanation:
    """Explain the named sample against the rest, or else the one that stands out most."""
    samples = kept.samples
    if sample is None:
        searched = [1] if len(names) == 2 else list(range(len(names)))  # Of two samples, each is the other's rest.
    elif sample in names:
        searched = [names.index(sample)]
    else:
        raise ValueError(f"sample must be one of {listing(names)}; got {sample!r}.")
    rng = Stream.FOLDS.generator(kept.seed)
    contrasts = (_against_the_rest(samples, number).columns() for number in searched)
    pairs = np.zeros(len(samples.x), np.int32) if samples.design.matched else None
    scans = [
        find_changes(each, rng, samples.design.group, pair_strata=pairs, scans=len(searched)) for each in contrasts
    ]
    evidence = np.array([[change.evidence for change in scan] for scan in scans])
    standout = searched[np.logaddexp.reduce(evidence, axis=1).argmax()]

    contrast = _against_the_rest(samples, standout)
    results = run_quietly(kept.test, contrast, kept.seed, kept.memory_limit)
    row_names = [names[owner] for owner in _owners(samples)[np.concatenate(_rest_and_chosen(samples, standout))]]
    explained = explain(dataclasses.replace(kept, samples=contrast), results, folds, progress, row_names, len(searched))
    features, views = explained.features, explained._views
    line_names = [names[standout]] * len(features)
    # Those lines stand only if the witness has found a change that no scan did.
    if any(change.changed for scan in scans for change in scan) or not features.changed.any():
        features, views, winners = _strongest_lines(scans, evidence)
        line_names = [names[searched[winner]] for winner in winners]
    features.insert(1, "sample", line_names)
    fields = vars(dataclasses.replace(explained, features=features, _views=views))
    return ExplanationOfSeveral(**fields, standout=names[standout], _pooled=samples, _names=names)


def _strongest_lines(
    scans: list[list[Change]], evidence: np.ndarray
) -> tuple[pd.DataFrame, list[tuple[int, ...]], np.ndarray]:
    """Take each column's line from the scan with the most evidence. Return the lines, their views and their scans."""
    tables, views = zip(*(tabulate(scan) for scan in scans), strict=True)
    columns = np.argsort(-evidence.max(0), kind="stable")
    winners = evidence.argmax(0)[columns]
    # Each table is sorted by its own evidence, so a column's line in it is that column's rank.
    lines = np.argsort(np.argsort(-evidence, axis=1, kind="stable"), axis=1)[winners, columns]
    merged = pd.concat(tables).iloc[winners * len(columns) + lines].reset_index(drop=True)
    return merged, [views[winner][line] for winner, line in zip(winners, lines, strict=True)], winners


def _owners(samples: Samples) -> np.ndarray:
    sizes = [len(rows) for rows in samples.each()]
    return np.arange(len(sizes)).repeat(sizes)


def _rest_and_chosen(samples: Samples, number: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the pooled rows of the other samples, and of this one. Repeated measures take turns as its partners."""
    is_chosen = _owners(samples) == number
    rest = np.flatnonzero(~is_chosen)
    if samples.design.matched:
        rows, others = np.arange(len(samples.x)), samples.design.sample_count - 1
        rest = rest.reshape(others, -1)[rows // samples.design.group % others, rows]
    return rest, np.flatnonzero(is_chosen)


def _against_the_rest(samples: Samples, number: int) -> Samples:
    return samples.rearranged(*_rest_and_chosen(samples, number), PAIRED if samples.design.matched else INDEPENDENT)
