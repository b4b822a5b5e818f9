"""Independence tests from methods that learn a witness, and from any other."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from c2st_jax.apps.independence.base import Independence
from c2st_jax.core import Outcome, Shape, hook, pytree, static
from c2st_jax.core.loops import ceil_div
from c2st_jax.core.units import Units
from c2st_jax.core.words import subkeys
from c2st_jax.methods.base import report
from c2st_jax.methods.classifier.base import ClassifierTest
from c2st_jax.numerics.pairings import draw_pairings
from c2st_jax.numerics.permutations import EPS, resampled_pvalue
from c2st_jax.numerics.shuffles import choose, train_rows

# Held-out rows are re-paired within blocks, so the witness is needed this many times a row, not once a permutation.
_BLOCK_ROWS = 32
_FEWEST_TRAINING_ROWS, _FEWEST_TEST_ROWS = 2, 4


def _shuffled_pairs(key: Array, x: Array, y: Array) -> Array:
    return jnp.concatenate([x, y[choose(key, len(y), len(y))]], axis=1)


@pytree
class HeldOutPairs(Independence):
    """Learns to tell true pairs from shuffled ones on some rows, and re-pairs the others against that witness."""

    def _blocks(self, rows: int) -> tuple[int, int]:
        """The number and the size of the held-out blocks. Rows that fill no block train."""
        held_out = rows - train_rows(rows, self.method.train_fraction)
        count = max(ceil_div(held_out, _BLOCK_ROWS), 1)
        return count, held_out // count

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        rows = shape.n + shape.m
        count, size = self._blocks(rows)
        training = rows - count * size
        if training < _FEWEST_TRAINING_ROWS or size < _FEWEST_TEST_ROWS:
            raise ValueError(
                f"train_fraction={self.method.train_fraction} splits the {rows} rows into {training} to train and "
                f"{count * size} to test; at least {_FEWEST_TRAINING_ROWS} and {_FEWEST_TEST_ROWS} are needed. Give "
                "more data, or use 'auto', which needs no split."
            )
        self.method.validate(Shape(rows, rows, shape.d))

    def restore(self, details: dict[str, Any], units: Units) -> dict[str, Any]:
        return self.method.restore(details, units)

    def _test(self, key: Array, x: Array, y: Array) -> Outcome:
        shuffle_key, fit_key, null_key = subkeys(key, 3)
        count, size = self._blocks(len(x))
        training = len(x) - count * size
        true_pairs = jnp.concatenate([x, y], axis=1)[:training]
        shuffled = _shuffled_pairs(shuffle_key, x[:training], y[:training])
        details, fitted = self.method.fit_witness(fit_key, shuffled, true_pairs)
        is_classifier = isinstance(self.method, ClassifierTest)

        def of_block(block: tuple[Array, Array]) -> tuple[Array, Array]:
            """The witness of every x with every y, and whether it calls them a true pair."""
            every = jnp.concatenate([jnp.repeat(block[0], size, 0), jnp.tile(block[1], (size, 1))], axis=1)
            values = self.method.witness(details, every).reshape(size, size)
            return jnp.tanh(values / 2) if is_classifier else values, (values > 0).astype(jnp.float32)

        scores, calls = lax.map(of_block, tuple(rows[training:].reshape(count, size, -1) for rows in (x, y)))
        by_accuracy = is_classifier and self.method.statistic == "accuracy"
        values = calls if by_accuracy else scores
        partners = draw_pairings(null_key, size, self.method.permutations).partners()

        def advantages(values: Array) -> Array:
            """For each pairing, the mean over its pairs less the mean over all other pairs."""
            table = (values - values.mean()).mean(0)
            return (table[jnp.arange(size)[None], partners].mean(1) - table.mean()) * size / (size - 1)

        details |= {"rows_tested": jnp.int32(count * size)}
        statistics = advantages(values)
        statistic = statistics[0] / 2 if is_classifier else statistics[0]
        if is_classifier:
            details |= {"accuracy": (1 + advantages(calls)[0]) / 2}
        pvalue = resampled_pvalue(statistics, 32 * EPS * jnp.abs(values).max())
        ok = fitted & jnp.isfinite(scores).all()
        return report(details["accuracy"] if by_accuracy else statistic, pvalue, details, ok)


@pytree
class HalvedRows(Independence):
    """Any two-sample test, on half of the rows as they are against the other half shuffled."""

    method: Any = static()  # a user's function is no pytree

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        if hook(self.method, "validate"):
            self.method.validate(shape)

    def _test(self, key: Array, x: Array, y: Array) -> Outcome:
        shuffle_key, test_key = subkeys(key, 2)
        half = len(x) // 2
        true_pairs = jnp.concatenate([x, y], axis=1)[:half]
        return self.method(test_key, true_pairs, _shuffled_pairs(shuffle_key, x[half:], y[half:]))
