"""What a sweep compiles, and that a row's result does not depend on the rest of the study."""

import jax
import numpy as np
import pytest
from support import study

import c2st_jax as cj
from c2st_jax.core.batch import Shape
from c2st_jax.engine import jobs as lanes
from c2st_jax.engine.devices import Chunking
from c2st_jax.engine.sources import Cells
from c2st_jax.studies.grid import Setting, recipe_for

PROBLEM = cj.problems.MeanShift(2, 0.5)


def test_a_hundred_learning_rates_and_two_effects_compile_once(compiled):
    sweep = {"learning_rate": np.geomspace(1e-4, 0.02, 100), "shift": [0, 1]}
    result = study(PROBLEM, "c2st_nn", n=30, sweep=sweep, trials=1)
    assert len(compiled) == 4  # the sampler, and the three stages
    assert len(result.table) == 200
    assert len(np.unique(result.statistics)) > 2


def test_static_fields_group_themselves(compiled):
    result = study(PROBLEM, "hotelling", n=30, sweep={"shift": [0, 1, 2], "null": ["permutation", "asymptotic"]})
    assert len(compiled) == 3
    assert result.table["null"].tolist() == ["permutation", "asymptotic"] * 3
    np.testing.assert_array_equal(np.isclose(result.pvalues, result.pvalues.round(3), 0, 1e-12)[:2].all(1), [1, 0])


def test_an_unknown_field_lists_the_valid_ones():
    with pytest.raises(ValueError, match=r"Valid names: pooled, d, shift, .*c2st_nn\.hidden.*c2st_nn\.learning_rate"):
        study(PROBLEM, "c2st_nn", n=30, sweep={"lr": [0.1]})


@pytest.mark.costly
@pytest.mark.parametrize(
    ("method", "shape", "width"),
    [
        (cj.methods.MeanEmbedding(), Shape(30, 30, 2), 32),
        pytest.param(cj.methods.NeuralC2ST(statistic="score"), Shape(31, 31, 3), 21, marks=pytest.mark.slow),
    ],
)
@pytest.mark.cpu
def test_a_trained_result_does_not_depend_on_its_neighbours(method, shape, width, rng):
    """At these widths some lanes round differently from the others."""
    settings = [Setting("", method, cj.problems.MeanShift(shape.d, shift), shape, {}) for shift in (0.0, 0.5)]
    device = jax.devices("cpu")[0]
    both, alone = (recipe_for(s, 1, Chunking(width, width), (), cpu=True).job({}) for s in (settings, settings[1:]))
    expected = alone.run(Cells(np.zeros(64, int), np.arange(64)), device).statistic
    order = rng.permutation(128)[:100]
    cells = Cells(order % 2, order // 2)
    found = both.run(cells, device).statistic
    np.testing.assert_array_equal(found[cells.settings == 1], expected[cells.trials[cells.settings == 1]])


@pytest.mark.parametrize("chunking", [Chunking(32, 32), Chunking(32, 16), Chunking(21, 7), Chunking(8, 1)])
def test_chunks_cover_the_cells_once_in_their_own_lanes(chunking, rng):
    todo, first_lanes = rng.random((900, 7)) < 0.6, rng.integers(2**32, size=7)
    seen = np.zeros(todo.shape, int)
    for cells in lanes.chunks_by_lane(todo, first_lanes, chunking):
        places = lanes.lane_places(cells, first_lanes, chunking.width)
        assert len(set(places)) == len(places)
        assert places.max() < chunking.size
        assert not ((first_lanes[cells.settings] + cells.trials - places) % chunking.width).any()
        np.add.at(seen, (cells.trials, cells.settings), 1)
    np.testing.assert_array_equal(seen, todo)


def test_a_wide_sweep_of_few_trials_fills_its_chunks():
    methods = [cj.methods.NeuralC2ST(learning_rate=rate) for rate in np.geomspace(1e-4, 0.1, 100)]
    first_lanes = np.array([lanes.first_lane(method, PROBLEM) for method in methods])
    chunks = list(lanes.chunks_by_lane(np.ones((20, 100), bool), first_lanes, Chunking(32, 32)))
    assert 32 * len(chunks) < 1.3 * 2000


def test_a_list_of_settings_runs_just_those():
    listed = [{"shift": 0.2, "null": "asymptotic"}, {"shift": np.float64(1)}, {"shift": 0.2, "null": "permutation"}]
    found = study(PROBLEM, {"t": "hotelling", "other": "energy"}, n=30, sweep=iter(listed), trials=32)
    # A field that a setting leaves out keeps its value, and a method that lacks one is not repeated for it.
    assert found.settings[["method", "shift", "null"]].fillna("").to_numpy().tolist() == [
        *(["t", 0.2, "asymptotic"], ["t", 1.0, cj.methods.Hotelling.null], ["t", 0.2, "permutation"]),
        *(["other", 0.2, ""], ["other", 1.0, ""]),
    ]
    crossed = study(
        PROBLEM, "hotelling", n=30, sweep={"shift": [0.2], "null": ["asymptotic", "permutation"]}, trials=32
    )
    np.testing.assert_array_equal(found.pvalues[[0, 2]], crossed.pvalues)
    assert found.best("t").settings["shift"].tolist() == [0.2, 1.0]


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ([], "sweep must be a list of at least one"),
        (["shift"], "a list of {field: value}; it holds 'shift'"),
        ([{"shift": 1}, {"shfit": 2}], "Did you mean 'shift'"),
        ([{"shift": [1, 2]}], r"shift must be a finite number; got \[1, 2\]"),
    ],
)
def test_a_bad_list_of_settings_is_refused(sweep, message):
    with pytest.raises((ValueError, TypeError), match=message):
        study(PROBLEM, "hotelling", n=30, sweep=sweep)


def test_a_random_search_is_drawn_as_points_against_each_field(rng):
    listed = [{"shift": shift, "bandwidth": bandwidth} for shift, bandwidth in rng.uniform(0.5, 2, (6, 2))]
    axes = study(PROBLEM, "mmd_linear", n=30, sweep=listed, trials=32).plot().axes
    assert [ax.get_xlabel() for ax in axes] == ["shift", "bandwidth"]
    assert [(len(ax.lines[0].get_xdata()), ax.lines[0].get_linestyle()) for ax in axes] == [(6, "None")] * 2
