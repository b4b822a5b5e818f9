"""Users' classifiers, model selection, and sbibm's score."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier
from support import fewest_rejections, holds_level, shifted_pair, study

import c2st_jax as cj


def nnx_layer():
    nnx = pytest.importorskip("flax.nnx", reason="this Flax's NNX does not import with this JAX", exc_type=ImportError)
    return nnx.Linear(2, 1, rngs=nnx.Rngs(0))


CLASSIFIERS = {
    "linen": lambda: nn.Sequential([nn.Dense(8), nn.tanh, nn.Dense(2)]),
    "nnx": nnx_layer,
    "probabilities": LogisticRegression,
    "margins": LinearSVC,
    "search": lambda: GridSearchCV(KNeighborsClassifier(), {"n_neighbors": [3, 9]}, cv=2),
}


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_a_users_classifier_finds_a_shift(kind, rng):
    classifier, pair = CLASSIFIERS[kind](), shifted_pair(rng, "c2st_nn", shift=2.5)
    result = cj.c2st(*pair, classifier, rng=0)
    assert result.accuracy_interval[0] < result.accuracy == result.statistic > 0.8
    assert result.pvalue < 1e-5
    assert cj.c2st(*pair, classifier, rng=0).pvalue == result.pvalue
    assert not hasattr(classifier, "classes_")


@pytest.mark.costly
def test_a_flax_module_is_a_method_of_a_study():
    found = study(
        cj.problems.MeanShift(2, 5.0), {"net": nn.Dense(1)}, n=40, trials=8, sweep={"net.learning_rate": [0.1]}
    )
    assert found.table.power.item() == 1


@pytest.mark.parametrize("estimator", [DecisionTreeClassifier(), KNeighborsClassifier()], ids=["weights", "no weights"])
def test_an_estimator_holds_the_level_with_unequal_sizes(estimator, rng):
    results = [cj.c2st(rng.normal(size=180), rng.normal(size=20), estimator, rng=rng) for _ in range(400)]
    assert holds_level([result.pvalue for result in results], 2)
    covered = sum(low <= 0.5 <= high for low, high in (result.accuracy_interval for result in results))
    assert covered >= fewest_rejections(400, 0.95, 2)


def test_bad_classifiers_are_named(rng):
    pair = shifted_pair(rng, "c2st_nn")
    with pytest.raises(ValueError, match="one or two logits a row"):
        cj.c2st(*pair, nn.Dense(3))
    with pytest.raises(TypeError, match="classifier must be"):
        cj.c2st(*pair, LogisticRegression)
    with pytest.raises(ValueError, match="GridSearchCV"):
        cj.c2st(*pair, ["nn", LogisticRegression()])
    with pytest.raises(TypeError, match="kernel must be written with jax"):
        cj.two_sample_test(*pair, "mmd_quadratic", kernel=lambda a, b: np.exp(a - b))


@pytest.mark.costly
@pytest.mark.parametrize("name", ["mmd_linear", "me"])
def test_linear_time_tests_take_a_users_kernel(name, rng):
    def cauchy(a, b, bandwidth):
        return 1 / (1 + jnp.sum((a - b) ** 2) / bandwidth**2)

    assert cj.two_sample_test(*shifted_pair(rng, name, shift=3), name, kernel=cauchy, rng=0).pvalue <= 0.01


@pytest.mark.costly
def test_model_selection_picks_the_better_classifier_and_holds_the_level():
    method = cj.methods.SelectedC2ST([cj.methods.KnnC2ST(k=130), cj.methods.KnnC2ST(k=9)])
    result = study(cj.problems.VarianceShift(1), method, n=200, sweep={"ratio": [1, 25]}, trials=1000, keep="selected")
    assert holds_level(result.pvalues[0])
    assert result.details[1]["selected"].mean() > 0.8


def scikit_score(x, y):
    rows = (np.concatenate([x, y]) - x.mean(0)) / x.std(0, ddof=1)
    network = MLPClassifier((10 * x.shape[1],) * 2, max_iter=10_000, random_state=1)
    labels = np.arange(len(rows)) >= len(x)
    return cross_val_score(network, rows, labels, cv=KFold(5, shuffle=True, random_state=1)).mean()


@pytest.mark.costly
def test_sbibm_score_reaches_the_best_accuracy_and_has_no_pvalue(rng):
    x, y = rng.normal(size=(2, 4001, 2))
    result = cj.sbibm_c2st(x, y + np.array([1, 0]), rng=0)
    assert float(result) == pytest.approx(stats.norm.cdf(0.5), abs=4 * (0.21 / 8002) ** 0.5)
    assert len(result.fold_accuracies) == 5
    assert not hasattr(result, "pvalue")


@pytest.mark.slow
def test_sbibm_score_agrees_with_scikit_learn(data_folder):
    x = pd.read_csv(data_folder / "sbibm/two_moons/num_observation_1/reference_posterior_samples.csv.bz2").to_numpy()
    x, y = x[:5000], x[5000:] + 0.5 * x.std(0)
    assert cj.sbibm_c2st(x, y, rng=0).accuracy == pytest.approx(scikit_score(x, y), abs=0.02)


@pytest.mark.costly
def test_the_sbibm_score_of_equal_laws_is_a_half_at_unequal_sizes(rng):
    result = cj.sbibm_c2st(rng.normal(size=1800), rng.normal(size=200), rng=0)
    assert result.accuracy == pytest.approx(0.5, abs=0.1)
    assert "cut to 200 random rows" in str(result)
