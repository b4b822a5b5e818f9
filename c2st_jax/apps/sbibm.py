"""The C2ST score of simulation-based inference, which is the cross-validated accuracy that sbibm reports."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from c2st_jax.core.arguments import Data
from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.fields import at_least, pytree, static, traced
from c2st_jax.core.loops import map_blocks
from c2st_jax.core.method import Task
from c2st_jax.core.notes import note, taking_notes, with_notes
from c2st_jax.core.platform import on_cpu
from c2st_jax.core.primitives import at
from c2st_jax.core.random import Seed, Stream, as_seed, choose
from c2st_jax.core.sizes import as_float, ceil_div, indices, least, mean_of
from c2st_jax.core.values import Value
from c2st_jax.data.samples import as_samples
from c2st_jax.engine.execution import Execution
from c2st_jax.numerics.networks import ScikitWeights, scikit_network

if TYPE_CHECKING:
    import optax

# These are the defaults of scikit-learn's MLPClassifier, and sbibm's limit on epochs.
_BATCH = 200
_PENALTY = 1e-4
_TOLERANCE = 1e-4
_PATIENCE = 10
_MOST_EPOCHS = 10_000


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class CrossValidatedAccuracy(Value):
    """The result of `sbibm_c2st`. The folds are dependent, so there is no p-value.

    Attributes:
        accuracy: the mean over the folds, which `float(result)` also gives.
        fold_accuracies: the accuracy on each fold.
        seed: passing it as `rng` repeats the run.
        notes: what was done to the data, in one line each.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = np.random.default_rng(0).normal([0, 1], size=(100, 2)).T
        >>> result = cj.sbibm_c2st(x, y, rng=0)
        >>> float(result) == result.accuracy, len(result.fold_accuracies)
        (True, 5)
    """

    accuracy: float
    fold_accuracies: np.ndarray
    seed: int
    notes: tuple[str, ...] = ()

    def __float__(self) -> float:
        return self.accuracy

    def __repr__(self) -> str:
        folds = self.fold_accuracies
        return with_notes(
            f"C2ST score {self.accuracy:.3f} over {len(folds)} folds ({folds.min():.3f} to {folds.max():.3f}). "
            "The folds share training rows, so this has no p-value; c2st() gives one.",
            self.notes,
        )


def sbibm_c2st(
    x: Data,
    y: Data,
    *,
    folds: int = 5,
    rng: Seed = None,
    nan_policy: str = "raise",
    independent: bool = False,
    workers: int | None = None,
) -> CrossValidatedAccuracy:
    """Compute the C2ST score as sbibm does, for comparison with published scores of posterior samples.

    Both samples are standardised by x. A network of two ReLU layers of 10 d units is trained as scikit-learn's
    MLPClassifier would be, and the score is its mean accuracy over shuffled folds. The larger sample is cut to the
    size of the smaller, so that 0.5 means that it cannot tell them apart. For a p-value, use `two_sample_test`.

    Args:
        x: the reference sample: an (n, d) array or a DataFrame.
        y: the sample to score, with the same features.
        folds: the number of folds.
        rng: anything that `numpy.random.default_rng` takes. The seed used is kept on the result.
        nan_policy: as in `two_sample_test`.
        independent: as in `two_sample_test`.
        workers: how many folds train at once; by default one for each core or device.

    Returns:
        A `CrossValidatedAccuracy`.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = np.random.default_rng(0).normal([0, 1], size=(100, 2)).T
        >>> cj.sbibm_c2st(x, y + 2, rng=0).accuracy > 0.85
        True

    References:
        Lueckmann et al., Benchmarking Simulation-Based Inference, 2021.
    """
    at_least(2).check("folds", folds)
    execution = Execution(workers, chunk_size=1 if on_cpu() else None)  # A CPU's folds stop at different times.
    seed = as_seed(rng)
    with taking_notes() as notes:
        samples = as_samples(x, y, nan_policy=nan_policy, independent=independent, seed=seed)
        n = min(len(samples.x), len(samples.y))
        if len(samples.x) != len(samples.y):
            note(f"The larger sample was cut to {n:,} random rows, so that equal distributions score 0.5.")
    if n < folds:
        sizes = f"{len(samples.x)} and {len(samples.y)}"
        raise ValueError(f"x and y need at least {folds} rows each for {folds} folds; they have {sizes}.")
    draw = Stream.THINNING.generator(seed, 1)
    cut = [rows[np.sort(draw.choice(len(rows), n, replace=False))] for rows in (samples.x, samples.y)]
    rows = np.concatenate(cut, dtype=np.float64)
    rows -= rows[0].copy()  # A constant column becomes exactly zero.
    spread = rows[:n].std(0, ddof=1)
    rows = ((rows - rows[:n].mean(0)) / np.where(spread > 0, spread, 1)).astype(np.float32)
    tasks = [SbibmFold(number, folds) for number in range(folds)]
    accuracies = np.asarray(execution.map_settings(tasks, rows[:n], rows[n:], seed), np.float64)
    return CrossValidatedAccuracy(
        accuracy=float(accuracies.mean()), fold_accuracies=accuracies, seed=seed, notes=tuple(notes)
    )


class _FoldTraining(NamedTuple):
    params: ScikitWeights
    moments: optax.OptState
    epoch_loss: Array
    best: Array
    stalled: Array
    epochs: Array


@pytree
class SbibmFold(Task[Array]):
    """The held-out accuracy of one fold. Every fold of a trial has the same shuffle and start, as in sbibm."""

    number: float = traced()
    folds: int = static()

    @property
    def exact_sizes(self) -> bool:
        """An accelerator must know an epoch's steps, or it would wait for the host after each of them."""
        return not on_cpu()

    def memory(self, shape: Shape) -> int:
        return super().memory(shape) + 40 * (10 * shape.d) * (10 * shape.d + 1024)

    def run(self, key: Array, batch: Batch) -> Array:
        import optax  # It is slow to import.

        network = scikit_network((10 * batch.d, 10 * batch.d))
        adam = optax.adam(1e-3)
        order_key, start_key, epoch_key = jax.random.split(key, 3)
        total, number, folds = batch.total, jnp.int32(self.number), self.folds
        # The shuffled rows are rotated so that this fold comes first. The last column is the label, as a sign.
        first = number * (total // folds) + jnp.minimum(number, total % folds)
        order = at(choose(order_key, total, batch.capacity), (indices(batch.capacity) + first) % total)
        signs = jnp.where(batch.is_x, jnp.float32(-1), jnp.float32(1))
        table = at(jnp.concatenate([batch.rows, signs[:, None]], axis=1), order)
        held_out = ceil_div(total, folds)
        training_rows = total - held_out
        step_rows = least(_BATCH, training_rows)
        steps = ceil_div(training_rows, step_rows)

        def margins(params: ScikitWeights, rows: Array) -> Array:
            return rows[:, -1] * network.logits(params, rows[:, :-1].T)

        def loss(params: ScikitWeights, rows: Array) -> Array:
            penalty = _PENALTY / 2 * sum((kernel**2).sum() for kernel in params.kernels) / as_float(step_rows)
            return mean_of(-jax.nn.log_sigmoid(margins(params, rows)), step_rows) + penalty

        def one_epoch(state: _FoldTraining) -> _FoldTraining:
            shuffled = held_out + choose(jax.random.fold_in(epoch_key, state.epochs), training_rows, batch.capacity)

            def one_step(i: Array, before: _FoldTraining) -> _FoldTraining:
                places = (i * step_rows + indices(min(_BATCH, batch.capacity))) % training_rows
                value, gradient = jax.value_and_grad(loss)(before.params, at(table, at(shuffled, places)))
                updates, moments = adam.update(gradient, before.moments)
                params = optax.apply_updates(before.params, updates)
                return before._replace(params=params, moments=moments, epoch_loss=before.epoch_loss + value)

            state = lax.fori_loop(0, steps, one_step, state._replace(epoch_loss=jnp.float32(0)))
            mean = state.epoch_loss / as_float(steps)
            stalled = jnp.where(mean < state.best - _TOLERANCE, 0, state.stalled + 1)
            return state._replace(best=jnp.minimum(state.best, mean), stalled=stalled, epochs=state.epochs + 1)

        start = network.init(start_key, batch.rows[:1].T)
        state = _FoldTraining(start, adam.init(start), jnp.float32(0), jnp.float32(jnp.inf), jnp.int32(0), jnp.int32(0))
        state = lax.while_loop(lambda now: (now.stalled <= _PATIENCE) & (now.epochs < _MOST_EPOCHS), one_epoch, state)
        margin = map_blocks(lambda rows: margins(state.params, rows), table, 1024, held_out)
        accuracy = mean_of(as_float(margin > 0), total // folds + (number < total % folds))
        return jnp.where(jnp.isfinite(margin).all(), accuracy, jnp.nan)
