"""A study holds whole numbers and features as data. That shares its programs, and changes no result."""

import numpy as np
import pytest
from support import compiling, quick_only, short, study

import c2st_jax as cj
from c2st_jax.core.fields import with_fields
from c2st_jax.core.padded import room_for
from c2st_jax.engine import jobs
from c2st_jax.problems import MeanShift, StratifiedShift

pytestmark = [pytest.mark.chooses_runner, pytest.mark.filterwarnings("ignore::UserWarning")]

# Each case has a method, its features, and fields that leave part of each room empty.
CASES = {
    "network": (
        "c2st_score",
        6,
        {"hidden": 7, "epochs": 3, "batch_size": 11, "train_fraction": 0.7, "permutations": 77},
    ),
    "deep network": ("c2st_score", 21, {"hidden": (9, 24), "train_fraction": 0.3}),
    "early stopping": ("c2st_score", 2, {"hidden": 9, "epochs": 4, "patience": 1}),
    "neighbours": ("c2st_knn", 7, {"k": 5, "statistic": "score", "permutations": 300, "train_fraction": 0.6}),
    "trees": ("c2st_trees", 5, {"trees": 7, "statistic": "score"}),
    "me": ("me", 5, {"n_locations": 3, "train_fraction": 0.7, "permutations": 50}),
    "me, asymptotic": ("me_grid", 2, {"n_locations": 6, "null": "asymptotic", "ridge": 0.0}),
    "scf": ("scf", 6, {"n_locations": 2, "train_fraction": 0.4}),
    "linear MMD": ("mmd_linear", 11, {"train_fraction": 0.6, "permutations": 120}),
    "quadratic MMD": ("mmd_quadratic", 5, {"train_fraction": 0.3, "permutations": 99}),
    "energy": ("energy", 17, {"permutations": 250}),
    "hotelling": ("hotelling", 7, {"permutations": 39}),
    "auto": ("auto", 3, {"permutations": 99}),
    "ks": ("ks", 1, {"null": "permutation", "permutations": 99}),
    "mann_whitney": ("mann_whitney", 1, {"null": "permutation", "permutations": 99}),
}
QUICK = ["network", "neighbours", "me", "hotelling"]


def assert_same(found, expected):
    np.testing.assert_allclose(found.statistic, expected.statistic, rtol=5e-3, atol=2e-4)
    # Other permutations would move a p-value by about 0.05.
    assert np.median(np.abs(found.pvalue - expected.pvalue)) < 1e-3
    assert found.details.keys() == expected.details.keys()
    for name, values in expected.details.items():
        assert found.details[name].shape == values.shape
        assert np.median(np.abs(found.details[name] - values)) <= 0.01 * np.abs(values).mean()


def padded_and_plain(call, monkeypatch):
    padded = call()
    monkeypatch.setattr(jobs, "is_unpatched", lambda: False)  # A job then runs its task whole, and as it is.
    return padded, call()


@pytest.mark.parametrize("case", quick_only(CASES, QUICK, set(CASES) - set(QUICK)))
def test_padding_and_stages_change_no_result(case, rng, monkeypatch):
    name, d, fields = CASES[case]
    xs, ys = rng.normal(size=(5, 120, d)), rng.normal(0.05, size=(5, 110, d))
    method = with_fields(short(name), fields)
    assert_same(*padded_and_plain(lambda: cj.batch_test(xs, ys, method, rng=0), monkeypatch))


DESIGNS = {
    "pairs": cj.problems.PairedShift(5, 0.05),
    "strata": StratifiedShift(5, 0.1, imbalance=2.5),
    "several": cj.problems.SeveralSamples(d=5, shift=0.1),
    "independence": cj.problems.JointResample(*np.random.default_rng(0).normal(size=(2, 300, 2))),
}
DESIGN_CASES = [(design, name) for design in DESIGNS for name in ("auto", "energy", "hotelling", "c2st_knn")]


@pytest.mark.parametrize("case", quick_only(DESIGN_CASES, [("strata", "hotelling")], [("independence", "energy")]))
def test_every_design_has_the_same_permutations(case, monkeypatch):
    design, name = case
    method = cj.methods.by_name(name, permutations=150)
    found, expected = padded_and_plain(lambda: study(DESIGNS[design], method, n=60, trials=5), monkeypatch)
    np.testing.assert_allclose(found.statistics, expected.statistics, rtol=5e-3, atol=1e-5)
    assert np.median(np.abs(found.pvalues - expected.pvalues)) < 1e-3


def test_imbalance_is_data_to_the_sampler(compiled):
    found = study(StratifiedShift(), "hotelling", n=40, sweep={"imbalance": [1, 2.5, 9]}, trials=8)
    assert len(compiled) == 2

    class Unpadded(StratifiedShift):
        pass

    expected = study(cj.pytree(Unpadded)(imbalance=2.5), "hotelling", n=40, trials=8)
    np.testing.assert_allclose(found.statistics[1], expected.statistics[0], rtol=1e-5)


SWEEPS = {
    "c2st_nn": {"hidden": [4, 11, 20], "epochs": [1, 3], "batch_size": [9, 16], "train_fraction": [0.3, 0.5, 0.7]},
    "c2st_knn": {"k": [1, 7, 20], "permutations": [19, 99]},
    "c2st_trees": {"trees": [1, 10, 100]},
    "me": {"steps": [1, 4], "n_locations": [2, 3, 5], "train_fraction": [0.3, 0.6], "permutations": [19, 199]},
    "energy": {"permutations": [19, 99, 199]},
}


@pytest.mark.parametrize("name", quick_only(SWEEPS, ["c2st_nn"], set(SWEEPS) - {"c2st_nn"}))
def test_a_sweep_compiles_once_and_each_setting_is_as_it_is_alone(name, compiled):
    sweep = SWEEPS[name] | {"d": [5, 10]}
    found = study(MeanShift(), name, n=40, sweep=sweep, trials=3)
    stages = 3 if name.startswith("c2st") else 1
    assert len(compiled) == 2 + stages  # Each d has its sampler.
    assert len(np.unique(found.statistics, axis=0)) > 2 or name == "energy"
    alone = study(MeanShift(), name, n=40, sweep={key: values[-1:] for key, values in sweep.items()}, trials=3)
    np.testing.assert_array_equal([found.pvalues[-1], found.statistics[-1]], [alone.pvalues[0], alone.statistics[0]])


def test_classifiers_share_their_split_and_their_pvalue(compiled):
    study(MeanShift(2), [short("c2st_nn"), "c2st_knn"], n=30, trials=2)
    assert len(compiled) == 5  # a sampler, the split, two classifiers and the p-value
    study(MeanShift(1), "c2st_knn", n=30, trials=2)
    assert len(compiled) == 8  # The p-value serves any d.


def test_a_stage_fails_a_trial_whose_data_are_not_finite(rng):
    xs, ys = rng.normal(size=(2, 3, 30, 2))
    xs[1, 4, 1] = np.inf
    assert cj.batch_test(xs, ys, "c2st_knn", nan_policy="propagate").ok.tolist() == [True, False, True]


def test_a_users_subclass_and_a_large_call_see_plain_fields(rng):
    seen = []

    @cj.pytree
    class Own(cj.methods.KnnC2ST):
        def train(self, key, batch):
            seen.append((self.k, self.train_fraction, self.permutations, batch.d))
            return super().train(key, batch)

    study(MeanShift(5), Own(k=3), n=30, trials=2)
    assert set(seen) == {(3, 0.5, 999, 5)}
    with compiling():
        result = cj.two_sample_test(*rng.normal(size=(2, 40, 5)), short("me"), n_locations=3)
    assert result.details["locations"].shape == (3, 5)


def test_a_room_wastes_little():
    values = np.arange(257, 20_000)
    rooms = np.array([room_for(int(value), (20, 256)) for value in values])
    assert (values <= rooms).all()
    assert (rooms < 1.25 * values).all()
    assert len(set(rooms)) <= 4 * 7


@pytest.mark.slow
@pytest.mark.parametrize(
    "problem", [StratifiedShift(2), cj.problems.SeveralSamples(), cj.problems.Dependence(d=2)], ids=repr
)
def test_spare_permutations_do_not_scale_the_evidence_of_auto(problem, monkeypatch):
    method = cj.methods.Fused(landmarks=16, permutations=49)
    padded, plain = padded_and_plain(lambda: study(problem, method, n=60, trials=5), monkeypatch)
    np.testing.assert_allclose(padded.statistics, plain.statistics, rtol=5e-3, atol=2e-3)
