"""What a user's Flax module may do, and where the plain networks start."""

import re

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import count_trials, fewest_rejections, holds_level, quick_only, study

import c2st_jax as cj
from c2st_jax.numerics.flax_modules import wrap
from c2st_jax.numerics.networks import scikit_network

X, Y = np.random.default_rng(0).normal(size=(2, 40, 2))


def traced(module):
    """The start of training, as a program would trace it."""
    return jax.eval_shape(wrap(module).init, jax.random.key(0), X.T)


def linen(*middle):
    return nn.Sequential([nn.Dense(8), *middle, nn.tanh, nn.Dense(1, kernel_init=nn.initializers.zeros)])


class NeedsTrain(nn.Module):
    @nn.compact
    def __call__(self, rows, train):
        return nn.Dense(1)(nn.Dropout(0.5, deterministic=not train)(rows))


@pytest.fixture
def nnx():
    try:
        from flax import nnx
    except (ImportError, AttributeError):
        pytest.skip("this Flax's NNX does not import with this JAX")
    return nnx


class Told(nn.Module):
    """Its mode is a field, as in many of Flax's examples."""

    training: bool = False

    @nn.compact
    def __call__(self, rows):
        return nn.Dense(1)(nn.Dropout(0.5, deterministic=not self.training)(rows))


class Deterministic(nn.Module):
    @nn.compact
    def __call__(self, rows, deterministic=True):
        return nn.Dense(1)(nn.Dropout(0.5)(rows, deterministic))


class Cnn(nn.Module):
    width: int = 4
    dropout: float = 0.1

    @nn.compact
    def __call__(self, images, train):
        hidden = nn.relu(nn.BatchNorm(use_running_average=not train)(nn.Conv(self.width, (2, 2))(images)))
        return nn.Dense(2)(nn.Dropout(self.dropout, deterministic=not train)(hidden.mean((1, 2))))


def plain(*middle):
    return nn.Sequential([nn.Dense(8), *middle, nn.tanh, nn.Dense(1)])


def modes(module):
    """Say whether two keys give other logits in training, and whether its state moves. Evaluation passed the check."""
    network = wrap(module)

    @jax.jit
    def run():
        keys = jax.random.split(jax.random.key(0))
        variables = network.init(keys[0], X.T)
        (first, state), (second, _) = (network.in_training(variables, X.T, key) for key in keys)
        return (first != second).any(), jax.tree.map(lambda a, b: (a != b).any(), state, variables.state)

    is_random, moved = run()
    return bool(is_random), any(jax.tree.leaves(moved))


LINEN = {
    "dropout left on": (plain(nn.Dropout(0.5, deterministic=False)), (True, False)),
    "dropout, undecided": (plain(nn.Dropout(0.5)), (True, False)),
    "batch statistics left on": (plain(nn.BatchNorm(use_running_average=False)), (False, True)),
    "batch statistics, undecided": (plain(nn.BatchNorm()), (False, True)),
    "frozen": (plain(nn.BatchNorm(use_running_average=True), nn.Dropout(0.5, deterministic=True)), (False, False)),
    "a required argument": (NeedsTrain(), (True, False)),
    "an inner block's argument": (nn.Sequential([nn.Dense(3), NeedsTrain()]), (True, False)),
    "a field": (Told(), (True, False)),
    "deterministic": (Deterministic(), (True, False)),
}


@pytest.mark.parametrize("case", LINEN)
def test_a_linen_module_trains_in_one_mode_and_scores_in_the_other(case):
    module, expected = LINEN[case]
    before = repr(module)
    assert modes(module) == expected
    assert repr(module) == before


@pytest.mark.parametrize("layer", ["dropout", "dropout with no stream", "batch statistics"])
def test_an_nnx_module_does_too(layer, nnx):
    rngs = nnx.Rngs(0)
    dropout = nnx.Dropout(0.1, rngs=rngs if layer == "dropout" else None)
    middle = dropout if "dropout" in layer else nnx.BatchNorm(8, rngs=rngs)
    module = nnx.Sequential(nnx.Linear(2, 8, rngs=rngs), middle, nnx.Linear(8, 1, rngs=rngs))
    before = repr(module)
    assert modes(module) == ("dropout" in layer, "batch" in layer)
    assert repr(module) == before


@pytest.mark.costly
def test_an_nnx_module_finds_a_shift_and_runs_in_a_study(nnx):
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(2, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.relu, nnx.Dropout(0.1, rngs=rngs)
    method = cj.methods.NeuralC2ST(module=nnx.Sequential(*layers, nnx.Linear(8, 1, rngs=rngs)), epochs=30)
    assert study(cj.problems.MeanShift(2, 3.0), method, n=60, trials=4).table.power.item() == 1


@pytest.mark.parametrize(
    ("module", "shape", "message"),
    [
        (plain(lambda hidden: hidden - hidden.mean(0)), (2,), "must score each row on its own"),
        (nn.Sequential([nn.Conv(3, (3, 3)), lambda a: a.mean((1, 2))]), (4, 4), "last axis of channels"),
        (Cnn(), (16,), r"failed on an array of shape \(rows, 16\).*set row_shape"),
    ],
)
def test_a_module_that_mixes_rows_or_cannot_take_them_is_refused(module, shape, message, rng):
    with pytest.raises(ValueError, match=message):
        cj.c2st(*rng.normal(size=(2, 20, *shape)), module)


def stripes(rng, n, m):
    """Rows of equal pixels against columns of them, which no single pixel tells apart."""
    x, y = rng.normal(size=(n, 4, 1, 1)), rng.normal(size=(m, 1, 4, 1))
    return (np.broadcast_to(a, (len(a), 4, 4, 1)) + 0.3 * rng.normal(size=(len(a), 4, 4, 1)) for a in (x, y))


def test_a_cnn_tells_images_apart_after_few_steps(rng):
    """In 80 steps a running average at Flax's momentum would still be half its start."""
    x, y = stripes(rng, 120, 120)
    result = cj.c2st(x, y, Cnn(8), optimizer=optax.adamw(0.03), epochs=20, patience=10, rng=0)
    assert result.accuracy > 0.9
    assert 1 <= result.details["epochs"] <= 20


@pytest.mark.costly
def test_images_reach_every_entry_point(rng):
    x, y = stripes(rng, 80, 80)
    method = cj.methods.NeuralC2ST(module=Cnn(8), learning_rate=0.03, epochs=20)
    result = cj.two_sample_test(x, y, method, rng=0)
    flat = cj.two_sample_test(x.reshape(80, 16), y.reshape(80, 16), method, row_shape=(4, 4, 1), rng=0)
    assert result.pvalue == flat.pvalue < 1e-4
    witness = result.explain(2, progress=False).witness
    assert witness(y).mean() > witness(x).mean()
    assert cj.batch_test(x[None], y[None], method, rng=0).pvalue == cj.batch_test([x], [y], method, rng=0).pvalue < 1e-4
    assert cj.k_sample_test([x, y[:40], y[40:]], method, rng=0).pvalue == 0.001
    sampler = cj.problems.NumpySampler(lambda rng, n, m: tuple(stripes(rng, n, m)))
    problems = {"held": cj.problems.Resample(x, y), "drawn": sampler}
    assert study(problems, method, n=80, trials=2).table.power.tolist() == [1, 1]


@pytest.mark.parametrize("trials", quick_only([600, 4000], [], [600]))
def test_the_level_is_exact_with_dropout_batch_statistics_and_early_stopping(trials):
    def images(key, n, m):
        return tuple(jnp.split(jax.random.exponential(key, (n + m, 3, 3, 1)), [n]))

    method = cj.methods.NeuralC2ST(module=Cnn(), epochs=8, learning_rate=0.05, patience=3, statistic="score")
    found = study(cj.problems.JaxSampler(images), method, n=40, m=24, trials=trials)
    assert holds_level(found.pvalues[0])
    assert (found.pvalues <= 0.5).sum() >= fewest_rejections(trials, 0.5)


@pytest.mark.costly
def test_a_modules_own_fields_are_swept_and_extend_a_checkpoint(tmp_path, rng, monkeypatch):
    problem = cj.problems.Resample(*stripes(rng, 60, 60))
    methods = {"net": cj.methods.NeuralC2ST(module=Cnn(), epochs=2, statistic="score"), "other": "energy"}
    first = study(problem, methods, n=40, sweep={"net.width": [2]}, trials=2, checkpoint=tmp_path)
    ran = count_trials(monkeypatch)
    second = study(problem, methods, n=40, sweep={"net.width": [2, 6]}, trials=2, checkpoint=tmp_path)
    assert sum(ran) == 2
    assert second.statistics[0].tolist() == first.statistics[0].tolist() != second.statistics[1].tolist()
    assert second.select([1]).best_method().module.width == 6
    with pytest.raises(ValueError, match=r"Did you mean 'net\.width'"):
        study(problem, methods, n=40, sweep={"net.widht": [2]})


@pytest.mark.costly
def test_a_module_runs_under_vmap(rng):
    xs, ys = map(np.stack, zip(*(stripes(rng, 40, 40) for _ in range(2)), strict=True))
    method = cj.methods.NeuralC2ST(module=Cnn(), epochs=3, patience=1, statistic="score", row_shape=(4, 4, 1))
    arguments = jax.random.split(jax.random.key(0)), xs.reshape(2, 40, 16), ys.reshape(2, 40, 16)
    together = jax.jit(jax.vmap(method))(*arguments)
    alone = jax.jit(method)(*(array[1] for array in arguments))
    assert float(together.statistic[1]) == pytest.approx(float(alone.statistic), abs=2e-3)


OPTIMISERS = {"a transformation": optax.sgd(0.05, 0.9), "a function": optax.rmsprop, "a line search": optax.lbfgs()}


@pytest.mark.parametrize("name", quick_only(OPTIMISERS, ["a function"], ["a transformation", "a line search"]))
def test_any_optimiser_trains(name):
    options = {"batch_size": 40, "epochs": 3} if name == "a line search" else {}
    assert cj.c2st(X, Y + 4, optimizer=OPTIMISERS[name], rng=0, **options).accuracy > 0.9


def test_the_optimiser_is_the_one_that_trains():
    assert cj.c2st(X, Y + 4, optimizer=optax.set_to_zero(), rng=0).accuracy == 0.5


def test_early_stopping_keeps_the_best_epoch(rng):
    x, y = rng.normal(size=(2, 20, 100, 8))
    options = {"epochs": 60, "patience": 5, "rng": 0}
    on_noise, on_a_shift = (cj.batch_test(x, y + shift, "c2st_nn", **options) for shift in (0, 2))
    assert np.median(on_noise.details["epochs"]) < 10 < 50 < np.median(on_a_shift.details["epochs"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "adam"}, "must be an Optax optimiser"),
        ({"optimizer": optax.adam(0.1), "learning_rate": 0.1}, "learning_rate has no effect on this optimizer"),
        ({"optimizer": optax.adam, "weight_decay": 0.1}, "weight_decay has no effect"),
        ({"patience": 3, "validation_fraction": 0.99}, "cannot cut in two the 20 rows"),
        ({"row_shape": (1, 2)}, "needs a Flax module"),
        ({"module": Cnn(), "row_shape": (3, 3)}, "these have 2"),
    ],
)
def test_mistakes_in_training_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        cj.c2st(X, Y, **options)


def test_images_need_one_shape_and_a_module():
    with pytest.raises(ValueError, match=r"must have one shape; got \(2, 3\), \(3, 2\)"):
        cj.c2st(np.ones((9, 2, 3)), np.ones((9, 3, 2)), Cnn())
    with pytest.raises(ValueError, match="give a Flax module"):
        cj.c2st(np.ones((9, 2, 3)), np.ones((9, 2, 3)))


@pytest.mark.costly
def test_sequences_and_half_precision_pass_the_check():
    def as_steps(rows):
        return rows.reshape(len(rows), -1, 2)

    layers = nn.RNN(nn.GRUCell(4)), nn.MultiHeadAttention(2), nn.LayerNorm(), lambda steps: steps.mean(1)
    traced(linen(as_steps, *layers))
    traced(nn.Sequential([nn.Dense(64, dtype=jnp.bfloat16), nn.gelu, nn.Dense(2, dtype=jnp.bfloat16)]))


def test_a_flax_that_is_too_old_for_jax_is_named_with_it(monkeypatch):
    def removed(*_, **__):
        raise AttributeError("module 'jax.core' has no attribute 'get_opaque_trace_state'")

    monkeypatch.setattr(flax.core.tracers, "current_trace", removed)
    pair = re.escape(f"Flax {flax.__version__} does not work with JAX {jax.__version__}")
    with pytest.raises(RuntimeError, match=f"{pair}.*pip install --upgrade flax"):
        cj.c2st(X, Y, nn.Dense(1))


@pytest.mark.parametrize("module", [nn.Dense, jnp.tanh])
def test_what_is_no_module_is_refused_before_flax_sees_it(module):
    with pytest.raises((TypeError, ValueError), match="a Flax module"):
        cj.c2st(X, Y, module=module)


def test_sbibms_network_keeps_the_start_that_its_published_scores_had():
    start = jax.jit(scikit_network((3,)).init)(jax.random.key(0), X.T)
    firsts = [array[0, 0] for layer in zip(*start, strict=True) for array in layer]
    np.testing.assert_allclose(firsts, [0.0664872, 0.4958677, 0.9882928, 0.545987], rtol=1e-5)
