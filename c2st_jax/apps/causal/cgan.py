"""Scores both directions of a pair with ensembles of conditional GANs (Lopez-Paz and Oquab, 2017, section 6).

The settings are those of the authors' code. A checkpoint keeps the GANs' draws, so that none is trained twice.
"""

import contextlib
import dataclasses
import hashlib
import uuid
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from c2st_jax.apps.causal import scoring
from c2st_jax.apps.causal.scoring import FIT_LEVEL, JUDGES, SHOWN_ROWS, PairScores, StandardisedPair, with_effects
from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.designs import INDEPENDENT
from c2st_jax.core.errors import Argument, Message, warn
from c2st_jax.core.fields import pytree, static
from c2st_jax.core.loops import repeat_small_steps
from c2st_jax.core.method import Task
from c2st_jax.core.platform import on_cpu
from c2st_jax.core.primitives import as_key, at, repeat
from c2st_jax.core.random import Seed, Stream, as_seed, as_uniform, choose, random_normal, random_words, subkeys
from c2st_jax.core.sizes import ceil_div, indices, remainder
from c2st_jax.engine.execution import Execution
from c2st_jax.engine.reports import Report
from c2st_jax.studies.storage.journal import refuse_file

if TYPE_CHECKING:
    import optax

_MOST_ROWS = 5263  # Dropping the outliers leaves the authors' 5,000.
_FINALISTS = 4  # The spread of this many of the best GANs sets the interval. A smaller ensemble trains spares for it.
_CPU_WIDTH = 4
_UNITS = 128
_NOISE_INPUTS = 10
_BATCH = 16
_LABELS = np.array([0.8, 0.2], np.float32).repeat(_BATCH)  # These are smoothed labels, of real rows and then of fakes.


def score_pair(
    rows: np.ndarray, judge: str, ensemble: int, seed: int, execution: Execution, checkpoint: Path | None
) -> PairScores:
    """Score each direction by the best of its GANs, which is the one that the judge can least tell from the data."""
    chosen = scoring.subsample(rows, _MOST_ROWS, Stream.CAUSAL_ROWS.generator(seed))
    rows = scoring.without_outliers(chosen)
    data = StandardisedPair.by_moments(rows)
    # Trial 2i is member i of x->y and trial 2i + 1 that of y->x, so a larger ensemble extends a smaller one.
    real = np.tile(np.array([data.rows, data.rows[:, ::-1]], np.float32), (max(ensemble, _FINALISTS), 1, 1))
    generated = with_effects(real, _draws(real, seed, execution, checkpoint))

    (results,) = scoring.compare(JUDGES[judge], [(real, generated)], INDEPENDENT, seed, execution)
    statistics = results.statistic.reshape(-1, 2).T
    # Accuracies are rounded, so that equal counts of right answers tie.
    distances = np.abs(statistics) if judge == "mmd" else np.abs(statistics - 0.5).round(6)
    winners = distances[:, :ensemble].argsort(1, kind="stable")[:, 0]
    best = distances[[0, 1], winners]
    margin = (
        scipy.special.stdtrit(2 * _FINALISTS - 2, 0.975)
        * np.sort(distances)[:, :_FINALISTS].var(1, ddof=1).sum() ** 0.5
    )

    # Both winners are checked, and a third trial, with each effect moved to the next row, tests for any dependence.
    of_winners = generated[2 * winners + [0, 1]]
    unrelated = with_effects(real[:1], np.roll(real[:1, :, 1], 1, axis=1))
    (pvalues,) = scoring.check_fit([(real[[0, 1, 0]], np.concatenate([of_winners, unrelated]))], seed, execution)
    scores = PairScores(
        distances=best,
        interval=(float(best[1] - best[0] - margin), float(best[1] - best[0] + margin)),
        fit_pvalues=pvalues[:2],
        rows=rows[:SHOWN_ROWS],
        generated=data.restored(of_winners[:, :SHOWN_ROWS, 1]),
        used=len(rows),
        outliers=len(chosen) - len(rows),
        seems_independent=bool(pvalues[2] > FIT_LEVEL),
        members=distances[:, :ensemble],
    )
    # Without dependence, the distances differ only in how well each variable's own shape is generated.
    return scores.undecided() if scores.seems_independent else scores


def _draws(real: np.ndarray, seed: int, execution: Execution, checkpoint: Path | None) -> np.ndarray:
    """Return the (trials, n) effects that a GAN generates after training on each real[i]."""
    effects = np.empty(real.shape[:2], np.float32)
    # Small chunks keep every core busy on one pair, and lose little to an interruption.
    execution = dataclasses.replace(execution, chunk_size=_CPU_WIDTH if on_cpu() else None)
    job = execution.job([ConditionalGAN()], real, real[:, :0], seed, Report())
    job.first_lanes = np.zeros(1, int)  # With fixed lanes, a resumed run repeats exactly.
    # A file's name digests all that its draws depend on, so other runs never mix in.
    digest = hashlib.sha256(f"{seed} {ConditionalGAN.revision} ".encode() + real[0].astype("<f4").tobytes())
    stem = f"cgan-{digest.hexdigest()[:32]}"
    for trials, draws in _stored_draws(checkpoint, stem) if checkpoint else ():
        wanted = trials < len(real)
        effects[trials[wanted]] = draws[wanted]
        job.todo[trials[wanted]] = False
    with contextlib.closing(execution.run([job] if job.todo.any() else [])) as chunks:
        for _, cells, draws in chunks:
            effects[cells.trials] = draws[:, : real.shape[1]]
            if checkpoint:
                unfinished = checkpoint / f"{stem}-{uuid.uuid4().hex[:8]}.part"
                with unfinished.open("wb") as file:
                    np.savez(file, trials=cells.trials, effects=effects[cells.trials])
                unfinished.replace(unfinished.with_suffix(".npz"))
    return effects


class GanNetwork(NamedTuple):
    """A network with one hidden layer of ReLUs and one output. The last row of `hidden` is that layer's bias."""

    hidden: Array
    output: Array
    bias: Array

    @classmethod
    def start(cls, key: Array, inputs: int) -> Self:
        """Draw each weight uniformly within one over the root of its layer's inputs, as Torch does."""
        values = 2 * as_uniform(random_words(key, inputs + 3, _UNITS)) - 1
        return cls(values[:-2] * inputs**-0.5, values[-2] * _UNITS**-0.5, values[-1, 0] * _UNITS**-0.5)

    def __call__(self, rows: Array, dropout: Array | float = 1.0) -> Array:
        with_ones = jnp.concatenate([rows, jnp.ones_like(rows[:, :1])], axis=1)
        return (jax.nn.relu(with_ones @ self.hidden) * dropout) @ self.output + self.bias


class _Player(NamedTuple):
    network: GanNetwork
    moments: "optax.OptState"


@pytree
class ConditionalGAN(Task[Array]):
    """A GAN that learns to generate the second column from the first and from noise. It returns a draw for each row."""

    revision = 1

    epochs: int = static(default=100)

    def cpu_width(self, shape: Shape) -> int:
        return _CPU_WIDTH

    def memory(self, shape: Shape) -> int:
        return 16 * _UNITS * (shape.n + shape.m)

    def run(self, key: Array, batch: Batch) -> Array:
        import optax  # It is slow to import.

        generator_key, discriminator_key, training_key, draw_key = subkeys(key, 4)
        adam = optax.adam(0.001, b1=0.5)
        rounds = ceil_div(batch.total, 2 * _BATCH)
        seeds = random_words(training_key, self.epochs, 2)

        def descend(player: _Player, loss: Callable[[GanNetwork], Array]) -> _Player:
            change, moments = adam.update(jax.grad(loss)(player.network), player.moments)
            return _Player(optax.apply_updates(player.network, change), moments)

        def one_epoch(epoch: Array, players: list[_Player]) -> list[_Player]:
            order = choose(as_key(at(seeds, epoch)), batch.total, batch.capacity)

            def one_round(number: Array, before: list[_Player]) -> list[_Player]:
                """Train the discriminator on one batch, and the generator on the next."""
                generator, discriminator = before
                noise_key, dropout_key = subkeys(as_key(at(seeds, epoch) + (number + 1).astype(jnp.uint32)), 2)
                rows = at(batch.rows, at(order, remainder(number * 2 * _BATCH + indices(2 * _BATCH), batch.total)))
                first, second = jnp.split(_with_noise(noise_key, rows), 2)
                dropout = _dropout(dropout_key, 4)

                def discriminator_loss(network: GanNetwork) -> Array:
                    fake = jnp.stack([first[:, 0], generator.network(first)], axis=1)
                    logits = network(jnp.concatenate([rows[:_BATCH], fake]), dropout[:2].reshape(-1, _UNITS))
                    return optax.sigmoid_binary_cross_entropy(logits, _LABELS).mean()

                def generator_loss(network: GanNetwork) -> Array:
                    fake = jnp.stack([second[:, 0], network(second, dropout[2])], axis=1)
                    logits = discriminator.network(fake, dropout[3])
                    return optax.sigmoid_binary_cross_entropy(logits, _LABELS[:_BATCH]).mean()

                discriminator = descend(discriminator, discriminator_loss)  # The generator then faces this new one.
                after = [descend(generator, generator_loss), discriminator]
                # An accelerator runs whole blocks of rounds, so those past the last must change nothing.
                return jax.tree.map(lambda new, old: jnp.where(number < rounds, new, old), after, before)

            return repeat_small_steps(rounds, one_round, players)

        networks = GanNetwork.start(generator_key, 1 + _NOISE_INPUTS), GanNetwork.start(discriminator_key, 2)
        generator, _ = repeat(self.epochs, one_epoch, [_Player(network, adam.init(network)) for network in networks])
        return generator.network(_with_noise(draw_key, batch.rows))


def _with_noise(key: Array, rows: Array) -> Array:
    return jnp.concatenate([rows[:, :1], random_normal(key, len(rows), _NOISE_INPUTS)], axis=1)


def _dropout(key: Array, batches: int) -> Array:
    """Return (batches, rows, units) factors that drop a quarter of the units. Each row takes two bits of a word."""
    shifts = 2 * np.arange(_BATCH, dtype=np.uint32)[None, :, None]
    return jnp.where((random_words(key, batches, 1, _UNITS) >> shifts) & 3 == 0, jnp.float32(0), jnp.float32(4 / 3))


def open_checkpoint(folder: Path, rng: Seed) -> int:
    """Make the folder if need be, and return the seed. Without `rng`, that is the seed of the folder's first run."""
    refuse_file(folder)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "cgan-seed.txt"
    if rng is None and path.exists():
        text = path.read_text("utf-8-sig", "replace").strip()
        if not text.isdecimal():
            raise ValueError(Message(f"{path} must hold a seed alone. Restore it, or pass ", Argument("rng"), "."))
        return int(text)
    seed = as_seed(rng)
    if not path.exists():
        unfinished = folder / f"{uuid.uuid4().hex}.part"
        unfinished.write_text(str(seed))
        unfinished.replace(path)
    return seed


def _stored_draws(folder: Path, stem: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for path in sorted(folder.glob(f"{stem}-*.npz")):
        try:
            with path.open("rb") as file, np.load(file) as stored:
                yield stored["trials"], stored["effects"]
        except (zipfile.BadZipFile, EOFError, ValueError, KeyError, FileNotFoundError):
            warn(f"{path} is damaged, so its GANs are trained again. Delete it to end this warning.")
