import numpy as np
import pandas as pd
import pytest
from support import holds_level

import c2st_jax as cj
from bench.support import two_moons

OBSERVATION = np.array([-0.3, 0.2])


@pytest.fixture
def gaussian(rng):
    theta, noise, spread = rng.normal(size=(3, 500, 2))
    x = theta + 0.5 * noise
    return theta, x, 0.8 * x + 0.2**0.5 * spread


def test_the_global_check_is_the_paired_test(gaussian, rng):
    theta, x, draws = gaussian
    expected = cj.two_sample_test(np.c_[theta, x], np.c_[draws, x], paired=True, rng=0)
    assert cj.posterior_test(theta, x, draws, rng=0).pvalue == expected.pvalue
    assert cj.posterior_test(theta, x, rng.normal(size=(500, 2)), rng=0).pvalue == 0.001


def test_a_fault_near_one_observation_is_found_there(rng):
    theta, x = two_moons.simulate(rng, 50_000)
    draws = two_moons.with_one_moon(two_moons.posterior(rng, x), x, OBSERVATION)
    result = cj.posterior_test(theta, x, draws, at=OBSERVATION, rng=0)
    assert (result.pvalue, result.n, result.notes) == (0.001, 1000, ())
    assert np.linalg.norm(x[result.details["simulations"]] - OBSERVATION, axis=1).max() < 0.2
    assert set(result.explain(progress=False).features.feature[:2]) == {"theta[0]", "theta[1]"}


@pytest.mark.parametrize("trials", [150, pytest.param(2000, marks=pytest.mark.slow)])
def test_a_fault_elsewhere_leaves_the_level_exact(trials, rng):
    def pvalue():
        theta, x = two_moons.simulate(rng, 1000)
        draws = lambda rows: two_moons.with_one_moon(two_moons.posterior(rng, rows), rows, np.array([0, -0.7]), 0.4)  # noqa: E731
        return cj.posterior_test(theta, x, draws, at=OBSERVATION, nearest=60, permutations=99, rng=rng).pvalue

    assert holds_level([pvalue() for _ in range(trials)])


def test_frames_are_matched_by_name_and_units_do_not_matter(gaussian):
    theta, x, draws = gaussian
    expected = cj.posterior_test(theta, x, draws, at=[1, 0], rng=0)
    named = pd.DataFrame(theta, columns=["a", "b"]), pd.DataFrame(x * [1024, 1], columns=["a", "c"])
    turned = pd.DataFrame(draws[:, ::-1], columns=["b", "a"])
    for at in ({"c": 0, "a": 1024}, pd.Series({"c": 0, "a": 1024}), pd.DataFrame({"c": [0], "a": [1024]}), [[1024, 0]]):
        result = cj.posterior_test(*named, turned, at=at, rng=0)
        np.testing.assert_array_equal(result.details["simulations"], expected.details["simulations"])
        assert result.pvalue == expected.pvalue


def test_a_wide_window_is_noted(gaussian, rng):
    theta, x, draws = gaussian
    for rows, at in (np.c_[x, rng.normal(size=(500, 18))], np.zeros(20)), (x, [50, 50]):
        assert "hardly local" in cj.posterior_test(theta, rows, draws, at=at).notes[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.ones((499, 2))}, "theta has 500 rows and x has 499"),
        ({"draws": np.ones((500, 7, 2))}, "Of several draws for each, pass one"),
        ({"draws": np.full((500, 2), np.nan)}, "draws is missing or infinite"),
        ({"at": [1, 2, 3]}, "at must be one observation"),
        ({"at": [np.nan, 0]}, r"at is missing or infinite in 'x\[0\]'"),
        ({"nearest": 50}, "nearest is for a local check"),
        ({"at": [0, 0], "nearest": 501}, "only 500 simulations"),
    ],
)
def test_bad_input_is_refused(change, message, gaussian):
    with pytest.raises(ValueError, match=message):
        cj.posterior_test(**dict(zip(["theta", "x", "draws"], gaussian, strict=True)) | change)


def test_an_index_aligns_the_rows_and_half_shared_names_are_refused(gaussian):
    theta, x, draws = (
        pd.DataFrame(rows, columns=list(names)) for rows, names in zip(gaussian, ("ms", "uv", "ms"), strict=True)
    )
    expected = cj.posterior_test(theta, x, draws, rng=0).pvalue
    assert cj.posterior_test(theta, x[::-1], draws.sample(frac=1, random_state=0), rng=0).pvalue == expected
    assert cj.posterior_test(theta, x.assign(site="a"), draws, at=[0, 0, "a"]).n == 50
    with pytest.raises(ValueError, match="Name them alike"):
        cj.posterior_test(theta, x, draws.rename(columns={"m": "M"}))
    with pytest.raises(ValueError, match="Name them alike"):
        cj.posterior_test(theta, x, draws, at=pd.Series({"v": 2, "U": -2}))
