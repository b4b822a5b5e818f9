"""The base of the independence tests, and the two that run a method's own code: its witness, or its whole test."""

import abc
import dataclasses
from typing import ClassVar, Generic, Self, TypeVar

from jax import Array

from c2st_jax.core import sizes
from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.fields import check_fields, field_values, is_built_in, pytree, static, traced
from c2st_jax.core.loops import pad_rows
from c2st_jax.core.method import AbstractLearner, AbstractMethod, Details, Outcome, check_groups
from c2st_jax.core.primitives import at, repeat
from c2st_jax.core.protocols import Classifies, HasLengths, PadsFields, RestoresDetails
from c2st_jax.core.random import choose, subkeys
from c2st_jax.core.rescaling import Invariance, Rescaling
from c2st_jax.core.runners import xp
from c2st_jax.core.sizes import Count, as_float, ceil_div, indices, mean_of, quotient, train_rows, zero_padding
from c2st_jax.kit.base import report
from c2st_jax.kit.classifier import ClassifierTest, as_scores
from c2st_jax.methods.kernel.linear_mmd import LinearMMD
from c2st_jax.methods.kernel.locations import LocationTest
from c2st_jax.numerics.permutations import EPS, FEWEST_ROWS, draw_pairings, resampled_pvalue

M = TypeVar("M", bound=AbstractMethod)

# Held-out rows are re-paired within blocks, so the witness is needed this many times a row, not once a permutation.
_BLOCK_ROWS = 32
_FEWEST_TRAINING_UNITS = 2
_FEWEST_TEST_UNITS = 4


@pytree
class Independence(AbstractMethod, Generic[M]):
    """Tests whether the first `x_width` columns are independent of the rest. Runs of `group` rows stay whole."""

    revision: ClassVar[int] = 1
    schemes = ("joint", "groups")

    method: M = traced()
    x_width: int = static()
    group: int = static(default=1, kw_only=True)

    @abc.abstractmethod
    def test_pairs(self, key: Array, x: Array, y: Array, count: Count) -> Outcome:
        """Test x and y, which hold `count` paired rows in random order and then zeros."""

    def test(self, key: Array, batch: Batch) -> Outcome:
        shuffle_key, test_key = subkeys(key, 2)
        rows = batch.take(self._shuffle(shuffle_key, batch.total, batch.capacity), batch.counts).rows
        return self.test_pairs(test_key, rows[:, : self.x_width], rows[:, self.x_width :], batch.total)

    def _shuffle(self, key: Array, count: Count, capacity: int) -> Array:
        return sizes.rows_of_units(choose(key, quotient(count, self.group), capacity // self.group), self.group)

    @property
    def title(self) -> str:
        return self.method.title

    @property
    def invariance(self) -> Invariance:
        return self.method.invariance

    @property
    def trains(self) -> bool:
        return self.method.trains

    def in_units(self, units: Rescaling) -> Self:
        method = self.method
        return dataclasses.replace(self, method=method.in_units(units)) if isinstance(method, HasLengths) else self

    def restore(self, details: Details, units: Rescaling) -> Details:
        return self.method.restore(details, units) if isinstance(self.method, RestoresDetails) else details

    def padded_fields(self, shape: Shape, capacity: int) -> dict[str, object]:
        """The method's own split is not used here, and its locations would have to be trimmed."""
        method = self.method
        if not (is_built_in(method) and isinstance(method, PadsFields)):
            return {}
        fields = method.padded_fields(shape, capacity)
        padded = {name: fields[name] for name in fields.keys() - {"train_fraction", "n_locations"}}
        return {"method": dataclasses.replace(method, **padded)}

    def memory(self, shape: Shape) -> int:
        return self.method.memory(dataclasses.replace(shape, n=shape.n + shape.m, m=shape.n + shape.m))

    def validate(self, shape: Shape) -> None:
        check_fields(self.method)
        if shape.n < FEWEST_ROWS:
            raise ValueError(f"x and y have {shape.n} rows, and at least {FEWEST_ROWS} are needed.")


def _pairs(x: Array, x_rows: Array, y: Array, y_rows: Array) -> Array:
    return xp.concatenate([at(x, x_rows), at(y, y_rows)], axis=1)


@pytree
class HeldOutPairs(Independence[ClassifierTest | LocationTest | LinearMMD]):
    """Learns to tell true pairs from shuffled ones on some rows, and re-pairs the others against that witness."""

    def _blocks(self, units: Count) -> tuple[Count, Count]:
        """Return the number and the size of the blocks of held-out units. The units that fill no block train."""
        held_out = units - train_rows(units, self.method.train_fraction)
        blocks = sizes.most(ceil_div(held_out, _BLOCK_ROWS), 1)
        return blocks, held_out // blocks

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        units = shape.n // self.group
        blocks, size = self._blocks(units)
        training = units - blocks * size
        if training < _FEWEST_TRAINING_UNITS or size < _FEWEST_TEST_UNITS:
            raise ValueError(
                f"train_fraction={self.method.train_fraction} splits the {units} "
                f"{shape.design.unit_noun(self.group > 1)} into {training} to train and {blocks * size} to test; at "
                f"least {_FEWEST_TRAINING_UNITS} and {_FEWEST_TEST_UNITS} are needed. Give more data, or use 'auto', "
                "which needs no split."
            )
        self.method.validate(Shape(shape.n, shape.n, shape.d))

    def numpy_seconds(self, shape: Shape) -> float:
        # The witness scores about 16 pairings of each row, and a kernel's may sum over all the training rows.
        return self.method.numpy_seconds(Shape(4 * shape.n, 4 * shape.n, shape.d)) + 5e-8 * shape.n**2

    def _training(self, key: Array, x: Array, y: Array, rows: Count) -> Batch:
        """Return two samples: the first `rows` with y shuffled, and the same rows as they are."""
        # Leftover rows also train, and there are fewer of those than blocks.
        units = len(x) // self.group
        room = min(train_rows(units, self.method.train_fraction) + ceil_div(units, _BLOCK_ROWS), units) * self.group
        place = indices(2 * room)
        x_rows = xp.where(place < rows, place, xp.minimum(place - rows, room - 1))
        y_rows = xp.where(place < rows, pad_rows(choose(key, rows, room), 2 * room), x_rows)
        return Batch(zero_padding(_pairs(x, x_rows, y, y_rows), 2 * rows), (rows, rows))

    def test_pairs(self, key: Array, x: Array, y: Array, count: Count) -> Outcome:
        shuffle_key, fit_key, null_key = subkeys(key, 3)
        group = self.group
        units = quotient(count, group)
        blocks, size = self._blocks(units)
        training = units - blocks * size
        learner: AbstractLearner = self.method
        model, fitted, details = learner.fit(fit_key, self._training(shuffle_key, x, y, training * group))
        is_classifier = isinstance(self.method, Classifies)
        by_accuracy = is_classifier and field_values(self.method)["statistic"] == "accuracy"
        # Cell c of a block's table pairs its x number c // size with its y number c % size.
        cell = indices(_BLOCK_ROWS**2)
        cells = size * size

        # A block of groups has a table for each place in a group. All the tables are re-paired alike.
        def add_table(table: Count, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            score_sums, call_counts, largest = sums
            block: Count = quotient(table, group)
            first = xp.minimum(training + block * size, units - size) * group + sizes.remainder(table, group)
            pairs = _pairs(x, first + xp.minimum(cell // size, size - 1) * group, y, first + cell % size * group)
            values = zero_padding(learner.score(model, pairs, cells), xp.where(block < blocks, cells, 0))
            scores = as_scores(values, str(field_values(self.method)["statistic"])) if is_classifier else values
            return score_sums + scores, call_counts + (values > 0), xp.maximum(largest, xp.abs(scores).max())

        zeros = xp.zeros(len(cell), xp.float32)
        scores, calls, largest = repeat(blocks * group, add_table, (zeros, zeros, xp.float32(0)))
        pairings = draw_pairings(null_key, size, _BLOCK_ROWS, self.method.permutations)
        row = indices(_BLOCK_ROWS)
        partners = pairings.partners(pairings.order[None], pairings.shift[None], row[:, None])

        def advantages(sums: Array) -> Array:
            """Return for each pairing the mean over its pairs less the mean over all other pairs."""
            table = (sums - mean_of(sums, cells)) / as_float(blocks * group)
            paired = at(table, xp.minimum(row, size - 1)[:, None] * size + partners)
            return mean_of(paired, size) * as_float(size) / as_float(size - 1)

        details |= {"model": model, "rows_tested": xp.int32(blocks * size * group)}
        statistics = advantages(calls if by_accuracy else scores)
        statistic = statistics[0] / 2 if is_classifier else statistics[0]
        if is_classifier:
            details |= {"accuracy": (1 + advantages(calls)[0]) / 2}
        pvalue = resampled_pvalue(statistics, 32 * EPS * (1 if by_accuracy else largest), pairings.permutations)
        ok = fitted & xp.isfinite(scores).all()
        return report(details["accuracy"] if by_accuracy else statistic, pvalue, details, ok)


@pytree
class HalvedRows(Independence[AbstractMethod]):
    """Runs any two-sample test on half of the rows as they are, against the other half with y shuffled."""

    method: AbstractMethod = static()  # A user's function may branch on its own fields.

    @property
    def invariance(self) -> Invariance:
        # Fields that are compiled in cannot be converted. Those of a built-in that standardises have no units.
        return "affine" if is_built_in(self.method) and self.method.invariance == "affine" else None

    def numpy_seconds(self, shape: Shape) -> float:
        return self.method.numpy_seconds(Shape(shape.n // 2, shape.n // 2, shape.d, self.group))

    def padded_fields(self, shape: Shape, capacity: int) -> dict[str, object]:
        return {}

    @property
    def exact_sizes(self) -> bool:
        return self.method.exact_sizes

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        half = train_rows(shape.n, 0.5, self.group)
        check_groups(self.method, self.group)
        self.method.validate(Shape(half, shape.n - half, shape.d, self.group))

    def test_pairs(self, key: Array, x: Array, y: Array, count: Count) -> Outcome:
        shuffle_key, test_key = subkeys(key, 2)
        half = train_rows(count, 0.5, self.group)
        place = indices(len(x))
        shuffled = half + at(self._shuffle(shuffle_key, count - half, len(x)), xp.maximum(place - half, 0))
        rows = zero_padding(_pairs(x, place, y, xp.where(place < half, place, shuffled)), count)
        return self.method.run(test_key, Batch(rows, (half, count - half), self.group))
