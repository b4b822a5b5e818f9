"""Where two samples differ."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from c2st_jax.api.cross_fitting import CrossFit, cross_fit
from c2st_jax.api.runners import Run, Runner
from c2st_jax.core import Shape, suggest
from c2st_jax.core.rules import at_least
from c2st_jax.data.samples import Samples, rows_like


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Explanation:
    """What a test's witness found. It describes the data and is no test: without a rejection it shows noise.

    Attributes:
        features: `feature` and `importance`, largest first. Importance is the fall in held-out AUC when
            the feature is shuffled.
        rows: under the caller's index, `sample` ("x" or "y"), `score` (higher is more like y) and
            `typicality` (higher is more like its own sample than the other), most typical first.
        differences: for `auto`, each `kind` of difference, its `share` of the evidence and `where` it is
            strongest, largest first; otherwise None.
        locations: for ME the learned locations, and for SCF the frequencies; otherwise None.
        discriminative_feature: for C2ST-NN, first-layer weights on the standardised features that are
            positive where y is larger; otherwise None.

    Each `plot` method returns a matplotlib Figure.
    """

    features: pd.DataFrame
    rows: pd.DataFrame
    differences: pd.DataFrame | None
    locations: pd.DataFrame | None
    discriminative_feature: pd.Series | None
    _samples: Samples
    _fit: Run
    _cross_fit: CrossFit
    _gives_log_odds: bool

    def witness(self, rows: Any) -> np.ndarray:
        """The folds' mean score for new rows; higher is more like y. A frame aligns by name."""
        return self._cross_fit.witness(rows_like(self._samples, rows))

    def plot(self) -> Any:
        """The importance of the features, beside the map of the most important."""
        from c2st_jax.plots.canvas import new_panels  # matplotlib is slow to import

        if len(self.features) == 1:
            return self.plot_map()
        figure, (left, right) = new_panels(2)
        self.plot_importance(ax=left)
        self.plot_map(ax=right)
        return figure

    def plot_importance(self, top: int = 15, *, ax: Any = None) -> Any:
        from c2st_jax.plots.explanations import draw_importance

        return draw_importance(self.features.head(top), ax)

    def plot_map(self, features: Any = None, *, ax: Any = None) -> Any:
        """P(y) or the witness over one or two features (by default the top two), with the rest at their medians."""
        from c2st_jax.plots.explanations import draw_map

        def values(rows: np.ndarray) -> np.ndarray:
            return expit(self.witness(rows)) if self._gives_log_odds else self.witness(rows)

        label, centre = ("P(y)", 0.5) if self._gives_log_odds else ("witness (higher is like y)", 0.0)
        marks = None if self._fit.objective is None else self._fit.results.details["locations"]
        return draw_map(self._view(features, None), values, label, centre, marks, ax)

    def plot_objective(self, location: int = 0, features: Any = None, *, ax: Any = None) -> Any:
        """The ME statistic on up to 2,000 pairs as one location moves over one or two features."""
        from c2st_jax.plots.explanations import draw_map

        objective = self._fit.objective
        if objective is None:
            raise ValueError("Only ME has locations in the space of the data. Run the test with method='me'.")
        locations, samples = self._fit.results.details["locations"], self._samples
        if location not in range(len(locations)):
            raise ValueError(f"location must be from 0 to {len(locations) - 1}; got {location!r}.")
        pairs, rng = min(len(samples.x), len(samples.y), 2000), np.random.default_rng(0)
        x, y = (rng.choice(rows, pairs, replace=False) for rows in (samples.x, samples.y))
        view, label = self._view(features, locations[location]), f"ME statistic as location {location} moves"
        return draw_map(view, lambda places: objective(x, y, location, places), label, None, locations, ax)

    def plot_image(self, shape: tuple[int, ...], values: Any = None, *, ax: Any = None) -> Any:
        """One number a feature, laid out as an image of (height, width) or (height, width, channels).

        `values` defaults to the discriminative feature, to ME's first location less the mean row, or to
        the importances.
        """
        from c2st_jax.plots.explanations import draw_image

        if values is not None:
            title = ""
        elif self.discriminative_feature is not None:
            title, values = "discriminative feature (red: larger in y)", self.discriminative_feature
        elif self._fit.objective is not None:
            mean = np.concatenate([self._samples.x, self._samples.y]).mean(0)
            title, values = "location 0 less the mean", self._fit.results.details["locations"][0] - mean
        else:
            title, values = "importance", self._cross_fit.importances
        return draw_image(np.asarray(values, np.float64), shape, title, ax)

    def _view(self, features: Any, anchor: np.ndarray | None) -> Any:
        from c2st_jax.plots.explanations import View

        samples = self._samples
        pooled = np.concatenate([samples.x, samples.y]).astype(np.float64)
        if features is None:
            wanted = list(self.features.feature[:2])
        else:
            wanted = list(features) if isinstance(features, list | tuple) else [features]
        if len(wanted) not in (1, 2):
            raise ValueError(f"A map shows one or two features; got {wanted}.")
        axes = [self._column_for(name, pooled) for name in wanted]
        axes = sorted(axes) if features is None else axes
        anchor = np.median(pooled, axis=0) if anchor is None else anchor
        return View(pooled, len(samples.x), axes, [str(samples.features[axis]) for axis in axes], anchor)

    def _column_for(self, name: Any, pooled: np.ndarray) -> int:
        """The encoded column of that name, or the one of that user's column whose mean differs most."""
        samples = self._samples
        columns = [i for i, source in enumerate(samples.sources) if name in (source, samples.features[i])]
        if not columns:
            raise ValueError(f"Unknown feature {name!r}. {suggest(str(name), map(str, samples.features[:50]))}")
        x, y = np.split(pooled[:, columns], [len(samples.x)])
        return columns[int(np.argmax(np.abs(x.mean(0) - y.mean(0)) / (pooled[:, columns].std(0) + 1e-300)))]

    def _parts(self) -> list[tuple[str, pd.DataFrame]]:
        kinds = [] if self.differences is None else [("Kinds of difference", self.differences.head(4))]
        return [
            *kinds,
            ("Features that differ most (fall in held-out AUC when shuffled)", self.features.head(8)),
            ("Rows most typical of their own sample", self.rows.groupby("sample").head(3)),
            ("Rows least typical of their own sample", self.rows[::-1].groupby("sample").head(3)),
        ]

    def __repr__(self) -> str:
        return "\n\n".join(
            f"{title}\n{frame.to_string(float_format='{:.3f}'.format)}" for title, frame in self._parts()
        )

    def _repr_html_(self) -> str:
        return "".join(f"<p>{title}</p>{frame.to_html(float_format='{:.3f}'.format)}" for title, frame in self._parts())


def explain(runner: Runner, fit: Run, samples: Samples, seed: int, folds: int) -> Explanation:
    at_least(2).check("folds", folds)
    if fit.witness is None:
        raise ValueError(f"{runner.label} has no witness to explain it. Use a multivariate method, such as 'c2st_nn'.")
    found = cross_fit(runner, samples, folds, seed)
    sample = np.repeat(["x", "y"], [len(samples.x), len(samples.y)])
    rows = pd.DataFrame(
        {
            "sample": sample,
            "score": found.scores,
            "typicality": np.where(sample == "y", found.scores, -found.scores),
        },
        index=samples.x_index.append(samples.y_index),
    )
    features = pd.DataFrame({"feature": found.importances.index, "importance": found.importances.to_numpy()})
    locations, weights = (fit.results.details.get(name) for name in ("locations", "discriminative_feature"))
    differences = None
    if fit.findings is not None:
        shape = Shape(len(samples.x), len(samples.y), len(samples.features), samples.group)
        details = runner.for_explaining(shape).run(samples.x, samples.y, samples.group, seed).results.details
        findings = sorted(fit.findings(details, samples.features), key=lambda finding: -finding.share)
        differences = pd.DataFrame(findings, columns=["kind", "share", "where"])
    return Explanation(
        differences=differences,
        features=features.sort_values("importance", ascending=False, kind="stable", ignore_index=True),
        rows=rows.sort_values("typicality", ascending=False, kind="stable"),
        locations=None if locations is None else pd.DataFrame(locations, columns=samples.features, dtype=float),
        discriminative_feature=None if weights is None else pd.Series(weights, samples.features, dtype=float),
        _samples=samples,
        _fit=fit,
        _cross_fit=found,
        _gives_log_odds=runner.gives_log_odds,
    )
