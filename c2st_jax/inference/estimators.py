"""The classifier test with a scikit-learn estimator, which trains on the host."""

import copy
import dataclasses
import numbers
from collections.abc import Iterable
from typing import Self, cast

import numpy as np

from c2st_jax.core.arguments import Estimator
from c2st_jax.core.batch import Shape
from c2st_jax.core.designs import ALL_SCHEMES
from c2st_jax.core.fields import BOOLEAN, FRACTION, static
from c2st_jax.core.method import HostMethod, HostOutcome
from c2st_jax.core.protocols import WrapsCode
from c2st_jax.core.random import Stream
from c2st_jax.core.runners import running_on_numpy, xp
from c2st_jax.engine.execution import Execution, Stack
from c2st_jax.engine.reports import Results, take_trials
from c2st_jax.kit.base import check_split, witness_fraction
from c2st_jax.kit.classifier import ClassifierTest, HeldOutScores, as_scores
from c2st_jax.numerics.scaling import Scaler, fit_on_host
from c2st_jax.numerics.splits import split_rows


@dataclasses.dataclass(frozen=True)
class FittedEstimator:
    """A fitted clone, and the scaling of the rows that it saw, if they were scaled."""

    estimator: Estimator
    scaler: Scaler | None = None


@dataclasses.dataclass(frozen=True)
class EstimatorTest(HostMethod, WrapsCode):
    """A classifier test that fits clones of an estimator. The fields mean what those of `NeuralC2ST` do.

    `params` are the estimator's own parameters, which a sweep or a keyword may set by name.
    """

    min_rows = ClassifierTest.min_rows
    schemes = ALL_SCHEMES
    revision = 1
    keeps_state = False
    gives_log_odds = True

    estimator: Estimator
    statistic: str = "accuracy"
    null: str = "exact"
    permutations: int = 999
    train_fraction: float = static(default=0.5, rule=FRACTION)
    standardize: bool = static(default=True, rule=BOOLEAN)
    params: dict[str, object] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, estimator: Estimator) -> Self:
        plain_types = str | numbers.Real | tuple | None
        plain = {name: value for name, value in _parameters(estimator).items() if isinstance(value, plain_types)}
        return cls(estimator, params={name: plain[name] for name in plain if name not in cls.__dataclass_fields__})

    def replacing(self, changes: dict[str, object]) -> Self:
        """Another estimator brings its own parameters, which those of this one must not overwrite."""
        if "estimator" not in changes:
            return self
        return dataclasses.replace(self, params=self.of(cast(Estimator, changes["estimator"])).params)

    @property
    def label(self) -> str:
        return type(self.estimator).__name__

    @property
    def title(self) -> str:
        return f"C2ST with {self.label}"

    @property
    def blank_details(self) -> dict[str, np.ndarray]:
        nan = np.full((), np.nan, np.float32)
        return {"accuracy": nan, "recall": nan.repeat(2), "rows_tested": np.zeros(2, np.int32)}

    @property
    def _judge(self) -> HeldOutScores:
        return HeldOutScores(statistic=self.statistic, null=self.null, permutations=self.permutations)

    def smallest_pvalue(self, n: int, m: int) -> float:
        return self._judge.smallest_pvalue(n, m)

    def validate(self, shape: Shape) -> None:
        self._judge.validate(shape)
        super().validate(shape)
        check_split(shape, self.train_fraction, train=1, test=1)
        if not any(hasattr(self.estimator, name) for name in ("predict_proba", "decision_function", "predict")):
            raise TypeError(f"{self.label} has no predict, so it cannot be a test. Give a classifier.")

    def for_witness(self, shape: Shape) -> Self:
        return dataclasses.replace(self, train_fraction=witness_fraction(shape), null="exact", permutations=1)

    def test_on_host(self, rng: np.random.Generator, x: np.ndarray, y: np.ndarray, shape: Shape) -> HostOutcome:
        results = take_trials(self.fit_and_test(x, y, shape, int(rng.integers(2**53))), 0)
        details = {name: results.details.get(name, blank) for name, blank in self.blank_details.items()}
        return HostOutcome(float(results.statistic), float(results.pvalue), details, int(results.resamples))

    def fit_and_test(self, x: np.ndarray, y: np.ndarray, shape: Shape, seed: int) -> Results:
        rng = Stream.ESTIMATOR.generator(seed)
        rows = np.concatenate([x, y], dtype=np.float64)
        classes, (x_held_out, y_held_out) = split_rows(shape, self.train_fraction, rng)
        held_out = np.r_[x_held_out, y_held_out]

        model = None
        scores = np.full((len(held_out), len(classes)), np.nan, np.float32)
        for column, (of_x, of_y) in enumerate(classes if np.isfinite(rows).all() else ()):
            seen = rows[np.r_[of_x, of_y]]
            scaler = fit_on_host(seen) if self.standardize else None
            seen = seen if scaler is None else scaler.on_host(seen)
            model = FittedEstimator(self._fit(seen, len(of_x), rng), scaler)
            log_odds = self.score(model, rows[held_out])
            with running_on_numpy():
                scores[:, column] = as_scores(xp.asarray(log_odds), self.statistic)

        x_scores, y_scores = np.split(scores, [len(x_held_out)])
        stack = Stack(self._judge, [x_scores], [y_scores], shape.design.among(held_out))
        (results,) = Execution.for_one_trial().test([stack], seed)
        if model is None or len(classes) > 1:
            return results
        # These get an axis of trials. `np.array` would unpack an object that has a length, as a pipeline does.
        details = results.details | {"estimator": np.fromiter([model.estimator], object)}
        return results._replace(details=details, model=np.fromiter([model], object))

    def train_on_host(self, x: np.ndarray, y: np.ndarray, seed: int) -> FittedEstimator:
        return FittedEstimator(self._fit(np.concatenate([x, y]), len(x), Stream.ESTIMATOR.generator(seed)))

    def score(self, model: FittedEstimator, rows: np.ndarray) -> np.ndarray:
        estimator = model.estimator
        rows = rows if model.scaler is None else model.scaler.on_host(rows)
        if hasattr(estimator, "predict_proba"):
            chance = estimator.predict_proba(rows)[:, 1]
        elif hasattr(estimator, "decision_function"):
            return np.ravel(estimator.decision_function(rows))
        else:
            chance = estimator.predict(rows)
        chance = np.clip(np.asarray(chance, np.float64), 1e-12, 1 - 1e-12)
        return np.log(chance) - np.log1p(-chance)

    def _fit(self, rows: np.ndarray, n: int, rng: np.random.Generator) -> Estimator:
        """Fit a clone, with the first n rows as x. The classes count equally, by weights or by cutting the larger."""
        from sklearn.base import clone
        from sklearn.utils.validation import has_fit_parameter

        estimator = copy.deepcopy(clone(self.estimator, safe=False))  # A clone shares whatever is frozen in it.
        original = _parameters(self.estimator)
        # To scikit-learn, 1 is a count and 1.0 a share.
        if changed := {name: value for name, value in self.params.items() if repr(value) != repr(original[name])}:
            estimator.set_params(**changed)
        _seed(estimator, int(rng.integers(2**31)))
        labels = (np.arange(len(rows)) >= n).astype(int)
        counts = np.bincount(labels)
        balances_itself = _parameters(estimator).get("class_weight") is not None
        weighs = counts[0] != counts[1] and has_fit_parameter(estimator, "sample_weight")
        kept = np.arange(len(rows)) if weighs else np.r_[: counts.min(), n : n + counts.min()]
        kept = rng.permutation(kept)  # Some estimators break ties by position.
        weights = {"sample_weight": (counts.mean() / counts)[labels[kept]]} if weighs and not balances_itself else {}
        estimator.fit(rows[kept], labels[kept], **weights)
        return estimator


def _parameters(estimator: Estimator) -> dict[str, object]:
    return estimator.get_params() if hasattr(estimator, "get_params") else {}


def _seed(node: object, seed: int) -> None:
    """Set every `random_state` that is None: in the estimator, its parts, its grid and its splitter."""
    parts: Iterable[object] = ()
    if hasattr(node, "get_params") and not isinstance(node, type):
        parameters = node.get_params(deep=False)
        if parameters.get("random_state", 0) is None:
            node.set_params(random_state=seed)  # type: ignore[attr-defined]
        parts = parameters.values()
    elif hasattr(node, "get_n_splits") and getattr(node, "random_state", 0) is None:
        node.random_state = seed  # type: ignore[attr-defined]
    elif isinstance(node, dict | list | tuple):
        parts = node.values() if isinstance(node, dict) else node
    for part in parts:
        _seed(part, seed)
