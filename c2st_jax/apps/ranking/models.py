"""Ranks generative models against real data: it reads the sets, checks them, scores them alike and orders them.

`reading` and `extractors` turn each set into rows. `checks` finds the models that are broken or copy, `scores` measures
the statistics, and `result` decides the order.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd

from c2st_jax.apps.ranking.checks import CopyCheck, Copying, examine, shared_rows
from c2st_jax.apps.ranking.extractors import Features, as_extractor
from c2st_jax.apps.ranking.reading import Reader, SampleSet
from c2st_jax.apps.ranking.result import Ranking, compare, copies_table, ranked_table
from c2st_jax.apps.ranking.scores import STATISTICS, ModelScores, Scorer, fit_to_real, realism, scaled
from c2st_jax.core.arguments import ClassifierLike, Name, SampleSource
from c2st_jax.core.batch import Shape
from c2st_jax.core.errors import Argument, Message, warn
from c2st_jax.core.fields import BOOLEAN, FINITE, LEVEL, NONE, at_least, one_of
from c2st_jax.core.limits import MOST_IMAGE_SIZE, MOST_RANKED_ROWS
from c2st_jax.core.notes import taking_notes
from c2st_jax.core.random import Seed, Stream, as_seed
from c2st_jax.data.tables import Columns
from c2st_jax.engine.progress import counting
from c2st_jax.inference.choice import as_classifier_test
from c2st_jax.inference.run import FitsOnHost
from c2st_jax.kit.classifier import check_only_trained
from c2st_jax.numerics.scaling import Scaler

_FEWEST_ROWS = 20
_MOST_ROWS_BY_DEFAULT = 5000
_IMAGENET_SIDE = 224


def rank_models(
    real: SampleSource,
    models: Mapping[Name, SampleSource],
    *,
    train: SampleSource | None = None,
    features: Features = None,
    weights: str | os.PathLike[str] | None = None,
    image_size: int | None = None,
    pixel_range: tuple[float, float] | None = None,
    columns: Columns = None,
    exclude: Columns = None,
    independent: bool = False,
    standardize: bool | None = None,
    n: int | None = None,
    classifier: ClassifierLike | None = None,
    by: str | tuple[str, ...] | None = None,
    alpha: float = 0.01,
    rng: Seed = None,
    progress: bool = True,
) -> Ranking:
    """Rank generative models by how hard their samples are to tell from real data.

    Each model's samples are set against the real ones by the MMD and by several classifiers. Two models tie unless a
    test tells their scores apart.

    Args:
        real: data that no model trained on: a (count, features) array, a DataFrame, an array of images,
            a folder of images or a list of image files.
        models: {name: samples}, in the same form.
        train: the models' training set. Given it, a model that copies is flagged and not ranked.
        features: "resnet18", "resnet34", or a function from a batch of samples to one row for each. Images
            reach it as float32 (batch, height, width, channels) with black at 0 and white at 1.
        weights: the ResNet's safetensors file, or its Hugging Face repository.
        image_size: the side that images are cropped and resized to.
        pixel_range: the values of black and white in image arrays. Detected by default.
        columns: the columns to use: a name or a list of names, or positions for an array.
        exclude: the columns to leave out, in the same form.
        independent: True vouches that the rows of each set are independent, so that none is thinned. Images never are.
        standardize: whether each feature gets unit variance. By default, unless these are images or `features`.
        n: the samples to score of each model. By default half of `real` or all of the smallest model, up to 5,000.
        classifier: one more judge, in any form that `c2st` takes, such as a scikit-learn estimator.
        by: some of "mmd", "knn", "nn", "trees" and "classifier", of which the first that tells two models apart
            decides. By default each model's most accurate classifier does, or else the most decisive statistic.
        alpha: bounds the chance of any false split of a tie, and each honest model's chance of a copying flag.
        rng: anything that `numpy.random.default_rng` takes. The seed used is kept on the result.
        progress: whether slow steps show a bar.

    Returns:
        A `Ranking`.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> real, good, blurred = np.random.default_rng(0).random((3, 200, 4, 4))
        >>> models = {"blurred": 0.4 + 0.2 * blurred, "good": good}
        >>> cj.rank_models(real, models, rng=0, progress=False).table.model.tolist()
        ['good', 'blurred']

    References:
        Lopez-Paz and Oquab, Revisiting Classifier Two-Sample Tests, 2017, section 5.
    """
    if not isinstance(models, Mapping):
        raise TypeError(f"models must be a dict {{name: samples}}; got {type(models).__name__}.")
    if not models:
        raise ValueError("models is empty. Give at least one {name: samples}.")
    (at_least(_FEWEST_ROWS, MOST_RANKED_ROWS) | NONE).check("n", n)
    LEVEL.check("alpha", alpha)
    (at_least(1, MOST_IMAGE_SIZE) | NONE).check("image_size", image_size)
    (BOOLEAN | NONE).check("standardize", standardize)
    pixel_range = None if pixel_range is None else _checked_range(pixel_range)
    extra_judge = {} if classifier is None else {"classifier": as_classifier_test(classifier)}
    if extra_judge and not isinstance(extra_judge["classifier"], FitsOnHost):
        check_only_trained(extra_judge["classifier"], "rank_models")
    by = () if by is None else _checked_order(by, (*STATISTICS, *extra_judge))
    seed = as_seed(rng)

    reader = Reader(
        pick=functools.partial(_pick, seed, n),
        features=as_extractor(features, weights),
        image_size=(image_size or _IMAGENET_SIDE) if isinstance(features, str) else image_size,
        pixel_range=pixel_range,
        columns=columns,
        exclude=exclude,
        progress=progress,
        independent=independent,
    )
    given = {"real": real} if train is None else {"real": real, "train": train}
    with taking_notes() as notes:
        sets = reader.read(given | {f"model {name!r}": samples for name, samples in models.items()})
    held_out = sets["real"]
    entered: dict[Hashable, SampleSet] = {name: sets[f"model {name!r}"] for name in models}
    if (held_out.rows == held_out.rows[0]).all():
        raise ValueError("real is constant, so there is no distribution to compare with. Check the data.")

    is_table = held_out.pictures is None and features is None
    per_feature = is_table if standardize is None else standardize
    readable = [sample.rows for sample in sets.values() if not sample.fault]
    binary = per_feature and np.all([((rows == 0) | (rows == 1)).all(0) for rows in readable], axis=0)
    scalers = [fit_to_real(held_out.rows, per_feature, binary)]
    if per_feature:
        scalers.append(fit_to_real(held_out.rows, per_feature=False))
    for model in entered.values():
        if not model.fault:
            examine(model, held_out.rows, scalers[0])
    sound = {name: model for name, model in entered.items() if not model.fault}
    copy_check = None if train is None else _copy_check(sets["train"], held_out, scalers)

    n = min([len(held_out.rows) // 2, *(len(model.rows) for model in sound.values())])
    # These rows train the baseline's classifiers and are in no model's test, which keeps those tests exact.
    spare = held_out.rows[n : n + n // 2]
    scaler = fit_to_real(spare, per_feature, binary)
    classifiers = {name: as_classifier_test(name) for name in ("knn", "nn", "trees")} | extra_judge
    if held_out.pictures is not None and features is None and "trees" not in by:
        del classifiers["trees"]  # On pixels, they would judge how the images were saved rather than how they look.
    if extra_judge:
        classifiers["classifier"].validate(Shape(n, n, spare.shape[1]))
    scorer = Scorer(held_out.rows[:n], spare, scaler, classifiers, seed)
    baseline = scorer(held_out.rows[n : 2 * n])
    if extra_judge and (error := baseline.judges["classifier"].error):
        raise error

    scores: dict[Hashable, ModelScores] = {}
    copying: dict[Hashable, Copying] = {}
    with counting(sound.items(), progress, desc="scoring", unit="model") as counted:
        for name, model in counted:
            scores[name] = scorer(model.rows[:n])
            # The scan of the columns has no guaranteed level, so it waits for the test to reject.
            if model.sources and scores[name].pvalue <= alpha:
                scores[name] = scores[name]._replace(giveaways=scorer.giveaways(model))
            _record_failures(model, scores[name], by)
            if copy_check:
                copying[name] = copy_check(model.rows)
                _record_copying(model, copying[name], alpha)
    comparisons = compare({name: scores[name] for name, model in sound.items() if not model.fault}, by, alpha)
    table = ranked_table(entered, scores, baseline, comparisons, by)
    if copy_check:
        pvalues = np.array([copying[name].pvalue if name in copying else np.nan for name in table.model])
        exact = pd.array([copying[name].exact if name in copying else None for name in table.model], "Int64")
        table = table.assign(copying=pvalues <= alpha, copying_pvalue=pvalues, exact_copies=exact)
    return Ranking(
        table=table,
        baseline=pd.Series(baseline.as_row(), name="real"),
        comparisons=comparisons,
        copies=copies_table(copying, entered, sets["train"], alpha) if copy_check else None,
        notes=(*notes, *_report(sets)),
        n=n,
        alpha=alpha,
        seed=seed,
        _measured_on=_measured_on(held_out, features),
        _sets={name: model.copy() for name, model in sound.items()},
        _realism=functools.partial(realism, scaled(scaler, held_out.rows[:n]), scaler, seed),
    )


def _checked_range(span: tuple[float, float]) -> tuple[float, float]:
    if not (np.shape(span) == (2,) and all(map(FINITE.accepts, span)) and span[0] < span[1]):
        raise ValueError(f"pixel_range must be the values of black and white, such as (-1, 1); got {span!r}.")
    return float(span[0]), float(span[1])


def _checked_order(by: str | tuple[str, ...], statistics: tuple[str, ...]) -> tuple[str, ...]:
    names = tuple(by) if isinstance(by, tuple | list) and by else (str(by),)
    for name in names:
        one_of(*statistics).check("by", name)
    return tuple(dict.fromkeys(names))


def _pick(seed: int, n: int | None, name: str, count: int) -> np.ndarray:
    """Choose the samples to read. Models share a stream, so that one's depend on neither its name nor the others."""
    halves = 2 if name == "real" else 1
    needed = _FEWEST_ROWS if name == "train" else halves * (n or _FEWEST_ROWS)
    if count < needed:
        reason = ", half of them for the baseline" if name == "real" else ""
        fix = Message("Give more, or lower ", Argument("n"), ".") if needed > halves * _FEWEST_ROWS else "Give more."
        raise ValueError(Message(f"{name} has {count:,} samples, and needs at least {needed:,}{reason}. ", fix))
    if name == "train":
        return np.arange(count)
    return Stream.RANKED_ROWS.generator(seed, halves).permutation(count)[: halves * (n or _MOST_ROWS_BY_DEFAULT)]


def _copy_check(train: SampleSet, real: SampleSet, scalers: list[Scaler]) -> CopyCheck:
    if (train.rows == train.rows[0]).all():
        raise ValueError("train is constant, so it cannot be the models' training set. Check the data.")
    shared = shared_rows(scaled(scalers[0], real.rows), scaled(scalers[0], train.rows))
    if (~shared).sum() < _FEWEST_ROWS:
        fix = "Give real data that no model trained on."
        raise ValueError(f"real is part of train, so a copy would look like real data. {fix}")
    if shared.any():
        real.doubts.append(f"has {shared.sum():,} samples that are also in train, which flatters a model that overfits")
    check = CopyCheck(train.rows, real.rows[~shared], scalers)
    if check.chance_matches > 0.1:
        real.notes.append(f"equals a training row in {check.chance_matches:.0%} of its samples, so copies can hide")
    return check


def _record_failures(model: SampleSet, scores: ModelScores, by: tuple[str, ...]) -> None:
    failed = [name for name, judge in scores.judges.items() if not judge.ok]
    message = f"has no {' or '.join(failed)} score, because training the classifier failed"
    if by and set(by) <= set(failed):
        model.fault = message
    elif failed:
        model.doubts.append(message)


def _record_copying(model: SampleSet, copying: Copying, alpha: float) -> None:
    exact = f"{copying.exact:,} of {len(model.rows):,} equal a training row"
    if copying.pvalue <= alpha:
        model.fault = f"COPIES its training set: about {copying.excess:.0%} of its samples; {exact}"
    elif copying.exact and not copying.exact_by_chance:
        model.doubts.append(f"may copy its training set: of its samples, {exact}, too few to rule out chance")


def _report(sets: dict[str, SampleSet]) -> tuple[str, ...]:
    """Return every remark on every set as a sentence, and warn of the faults and doubts."""
    lines = []
    for name, sample in sets.items():
        problems = [Message(f"{name} ", sample.fault, ". It is not ranked.")] if sample.fault else []
        problems += [Message(f"{name} ", doubt, ".") for doubt in sample.doubts]
        for problem in problems:
            warn(problem)
        lines += problems + [Message(f"{name} ", note, ".") for note in sample.notes]
    return tuple(lines)


def _measured_on(real: SampleSet, features: Features) -> str:
    if real.pictures is None:
        return "1 feature" if real.rows.shape[1] == 1 else f"{real.rows.shape[1]:,} features"
    extractor = features if isinstance(features, str) else "your"
    values = "pixels" if features is None else f"{extractor} features"
    return f"{values} at {real.pictures.shape[0]} x {real.pictures.shape[1]}"
