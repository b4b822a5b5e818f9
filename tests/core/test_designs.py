"""A design keeps its rows' arrays and units together, on the host and in a compiled test."""

import ast
import dataclasses
import itertools
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from support import study

import c2st_jax as cj
from c2st_jax.core import designs
from c2st_jax.core.designs import INDEPENDENT, PAIRED, Stratified, design_of_samples
from c2st_jax.numerics.splits import split_rows
from c2st_jax.studies.storage.identity import design_text

# Each has 24 rows of x and 24 of y.
DESIGNS = {
    "independent": INDEPENDENT,
    "pairs": PAIRED,
    "strata": Stratified.of((12, 4, 8), (6, 14, 4)),
    "several": design_of_samples([24, 10, 14]),
}
EVERY_DESIGN = [design.in_groups(group) for design in DESIGNS.values() for group in (1, 2)]


def named(design):
    return f"{design.kind}-{design.group}"


@pytest.mark.parametrize("design", EVERY_DESIGN, ids=named)
def test_an_array_goes_with_its_rows_through_a_shuffle_and_a_split(design):
    numbers = np.arange(1, 49, dtype=np.float32)
    design = dataclasses.replace(design, arrays=design.arrays | {"weights": numbers}).padded(64)
    batch = cj.Batch(np.pad(numbers, (0, 16))[:, None], (24, 24), design=design)
    parts = jax.jit(
        lambda batch: [
            part.to_learn_from() if design.exchangeable else part
            for part in batch.shuffled(jax.random.key(0)).split(0.5)
        ]
    )(batch)
    seen = []
    for part in parts:
        rows = np.asarray(part.rows[: part.total, 0])
        np.testing.assert_array_equal(part.design.arrays["weights"][: part.total], rows)
        assert (np.diff(rows.reshape(-1, design.group)) == 1).all()
        seen += rows.tolist()
    assert sorted(seen) == numbers.tolist() != seen


@pytest.mark.parametrize("design", EVERY_DESIGN, ids=named)
def test_the_split_on_the_host_keeps_units_and_pairs_whole(design, rng):
    classes, sides = split_rows(cj.Shape(24, 24, 1, design=design), 0.5, rng)
    held_out = np.concatenate(sides)
    training = np.setdiff1d(range(48), held_out)
    assert len(training) == len(held_out) == 24
    assert len(classes) == design.contrasts
    for of_x, of_y in classes:
        assert {*of_x, *of_y} <= set(training)
        if design.stratified:
            np.testing.assert_array_equal(*(design.stratum_numbers(24, 24)[rows] for rows in (of_x, of_y)))
    assert not set(training // design.group) & set(held_out // design.group)
    if design.stratified:
        strata = design.stratum_numbers(24, 24)
        # Systematic sampling puts half of each stratum's units in training, to within one for each sample.
        assert (
            np.abs(np.bincount(strata[training], minlength=24) - np.bincount(strata, minlength=24) / 2).max()
            <= 2 * design.group
        )
        assert design.large_strata or not set(strata[training]) & set(strata[held_out])


def test_designs_are_equal_only_if_all_that_they_hold_is():
    others = [Stratified.of((12, 4, 8), (14, 6, 4)), designs.Joint(x_width=1), designs.Joint(x_width=2)]
    assert all(a != b for a, b in itertools.combinations(EVERY_DESIGN + others, 2))
    assert len({DESIGNS["strata"], Stratified.of([12, 4, 8], [6, 14, 4]), INDEPENDENT, design_of_samples([3, 4])}) == 2


@pytest.mark.parametrize(
    ("design", "n", "tested", "labellings"),
    [
        (PAIRED, 4, (4, 4), 2**4),
        (Stratified.of((1, 2), (2, 2)), 3, (3, 4), 3 * 6),
        (design_of_samples([2, 2, 2]), 2, (2, 4), 90),
    ],
)
def test_the_smallest_pvalue_is_one_over_the_labellings(design, n, tested, labellings):
    assert design.smallest_pvalue(n, tested, False, 0) == pytest.approx(1 / labellings)


def test_a_shape_names_its_groups_and_its_kind():
    shape = cj.Shape(20, 20, 1, group=5)
    assert (shape.group, shape.design.group, shape.scheme.kind, shape.filled().group) == (5, 5, "independent", 5)


def branches_on_a_kind(source):
    """Whether code tests for the class of a design, or compares a design's kind with a word."""
    classes = {"Independent", "Paired", "Stratified", "KSamples", "Joint"}
    nodes = list(ast.walk(ast.parse(source)))
    calls = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance"]
    comparisons = [ast.unparse(node) for node in nodes if isinstance(node, ast.Compare)]
    by_class = any(classes & set(re.findall(r"\w+", ast.unparse(call.args[1]))) for call in calls)
    return by_class or any(re.search(r"(design|scheme)\.kind [^']*'", text) for text in comparisons)


def test_no_other_module_branches_on_the_kind():
    assert branches_on_a_kind("isinstance(batch.design, Paired | Joint)")
    assert branches_on_a_kind("shape.design.kind in ('pairs', 'strata')")
    paths = Path(cj.__file__).parent.rglob("*.py")
    assert [path.name for path in paths if branches_on_a_kind(path.read_text("utf-8"))] == []


@pytest.mark.costly
@pytest.mark.parametrize("permutations", [1, 19])
def test_strata_with_few_permutations_compile(permutations):
    """XLA compiles so small a loop in another way, in which a barrier of two arrays ended the process."""
    method = cj.methods.Hotelling(permutations=permutations)
    found = study(cj.problems.StratifiedShift(shift=9.0), method, n=20, trials=3, alpha=0.5)
    assert found.pvalues.tolist() == [[1 / (permutations + 1)] * 3]


def test_a_batch_can_be_built_again_from_its_parts():
    batch = cj.Batch(np.ones((64, 1)), (24, 24), 2, DESIGNS["strata"].padded(64))
    again = cj.Batch(batch.rows, batch.counts, batch.group, batch.rule)
    assert jax.jit(cj.Batch.units)(again).design.numbers.tolist() == batch.design.numbers[::2].tolist()


def test_a_checkpoint_tells_the_sizes_of_groups_apart():
    texts = {design_text(cj.Shape(24, 24, 1, design=design)) for design in EVERY_DESIGN}
    assert len(texts) == len(EVERY_DESIGN)
