"""What the engine, and users of the JAX layer, may assume of every method."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import DISTINCT, MODERN, features_for, quick_only, short, study

import c2st_jax as cj
from c2st_jax.core.fields import field_values
from c2st_jax.core.platform import tracing_for
from c2st_jax.methods.independence import for_independence


def trials(name, count=3):
    rng, d = np.random.default_rng(5), features_for(name)
    xs, ys = (jnp.float32(rng.normal(shift, size=(count, rows, d))) for shift, rows in ((0, 48), (0.4, 40)))
    return jax.random.split(jax.random.key(3), count), xs, ys


def assert_close(a, b):
    np.testing.assert_allclose(a.statistic, b.statistic, rtol=5e-3, atol=1e-5)
    np.testing.assert_allclose(np.exp(a.log_pvalue), np.exp(b.log_pvalue), rtol=0.02, atol=0.003)


@pytest.mark.costly
@pytest.mark.parametrize("name", quick_only(DISTINCT, ["mmd_quadratic", "ks"]))
def test_a_batch_equals_a_loop(name):
    method, (keys, xs, ys) = short(name), trials(name)
    jitted = jax.jit(lambda method, *trial: method(*trial))
    looped = [jitted(method, *trial) for trial in zip(keys, xs, ys, strict=True)]
    assert all(outcome.ok and outcome.statistic.shape == () for outcome in looped)
    assert_close(jax.jit(jax.vmap(method))(keys, xs, ys), jax.tree.map(lambda *rows: np.stack(rows), *looped))


@pytest.mark.slow
@pytest.mark.parametrize("name", DISTINCT)
def test_jit_equals_eager(name):
    """Eager JAX compiles each operation on its own, which takes long."""
    method, trial = short(name), [each[0] for each in trials(name)]
    assert_close(method(*trial), jax.jit(lambda method, *trial: method(*trial))(method, *trial))


@pytest.mark.parametrize("name", DISTINCT)
def test_lowers_for_accelerators_without_callbacks(name):
    method = cj.methods.by_name(name)
    run = jax.jit(jax.vmap(lambda key, x, y: method(key, x, y).log_pvalue))
    with tracing_for("gpu"):
        text = jax.export.export(run, platforms=["cuda", "tpu"])(*trials(name)).mlir_module()
    assert "python" not in " ".join(re.findall(r"custom_call @(\w+)", text))
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    # Only a network's own layers may be rounded: the test stays valid for any classifier.
    assert isinstance(method, cj.methods.NeuralC2ST) or all("HIGHEST" in line for line in products)


@pytest.mark.costly
@pytest.mark.parametrize("name", quick_only(DISTINCT, ["mmd_quadratic", "kuiper"]))
def test_accelerator_kernels_give_the_same_test(name):
    method, trial = short(name), [each[0] for each in trials(name)]
    with tracing_for("cpu"):
        on_cpu = jax.jit(lambda *trial: method(*trial))(*trial)
    with tracing_for("gpu"):
        other = jax.jit(lambda *trial: method(*trial))(*trial)
    uses_permutations = name in ("auto", "mmd_agg")
    assert other.statistic == pytest.approx(float(on_cpu.statistic), rel=0.3 if uses_permutations else 5e-3)
    p, q = np.exp([on_cpu.log_pvalue, other.log_pvalue])
    assert abs(p - q) <= 4 * np.sqrt((p + q) / 999)  # they draw different permutations


@pytest.mark.parametrize("name", DISTINCT)
def test_traces_in_64_bit_mode_and_with_groups(name):
    method, d = cj.methods.by_name(name), features_for(name)
    with jax.enable_x64(True):
        x, y = jnp.zeros((48, d), jnp.float64), jnp.zeros((40, d), jnp.float64)
        for groups in (None, (np.arange(48) // 2, np.arange(48, 88) // 2)):
            outcome = jax.eval_shape(lambda x, y, g=groups: method(jax.random.key(0), x, y, groups=g), x, y)
            assert outcome.log_pvalue.shape == ()


@pytest.mark.parametrize("name", quick_only(DISTINCT, ["c2st_nn", "mmd_linear"]))
def test_sizes_and_traced_fields_share_one_program(name, compiled):
    method = short(name)
    sweep = {"shift": [0, 0.5, 3]}
    sweep |= {field: [0.001, 0.02] for field in ("learning_rate", "ridge") if field in field_values(method)}
    sweep |= {"bandwidth": [0.5, 1]} if "bandwidth" in field_values(method) else {}
    result = study(cj.problems.MeanShift(features_for(name)), method, n=[43, 90], m=[43, 41], sweep=sweep, trials=24)
    stages = 3 if name.startswith("c2st") else 1  # A classifier splits, learns and judges.
    assert len(compiled) == 1 + stages  # The one is the sampler.
    assert len(np.unique(result.statistics, axis=0)) > len(result.table) // 2  # the values reach the method
    study(cj.problems.VarianceShift(features_for(name)), method, n=57, sweep=dict(list(sweep.items())[1:]), trials=17)
    assert len(compiled) == 2 + stages  # Only another sampler is compiled.


def tied_rows(name):
    """Rounded, and with a constant feature if there are several. Scales and distances then have no derivative."""
    x, y = np.random.default_rng(0).normal([[[0]], [[1]]], size=(2, 20, features_for(name))).round().astype(np.float32)
    x[:, 1:] = y[:, 1:] = 0
    return x, y


SMOOTH = ["c2st_score", "mmd_linear", "mmd_quadratic", "me", "me_grid", "scf", "scf_grid", "hotelling", "energy"]


@pytest.mark.parametrize(
    "name", quick_only(sorted(set(cj.methods.NAMES) - {"auto", *MODERN}), [], ["c2st_score", "me"])
)
def test_a_gradient_is_finite_and_is_zero_only_for_a_count(name):
    (x, y), method = tied_rows(name), short(name)
    gradient = jax.jit(jax.grad(lambda y: method(jax.random.key(0), x, y).statistic))(y)
    assert np.isfinite(gradient).all()
    assert gradient.any() == (name in SMOOTH)


@pytest.mark.costly
@pytest.mark.parametrize(("name", "fields"), [("energy", {}), ("hotelling", {}), ("mmd_quadratic", {"bandwidth": 1.0})])
def test_the_gradient_of_a_loss_is_its_derivative(name, fields, rng):
    (x, y), method = tied_rows(name), cj.methods.by_name(name, permutations=1, **fields)
    loss = jax.jit(jax.value_and_grad(lambda y: method(jax.random.key(0), x, y).statistic))
    y, step = y + np.float32([[0.3, 0]]), 0.01 * rng.normal(size=y.shape).astype(np.float32) * np.float32([[1, 0]])
    change = float(loss(y + step)[0] - loss(y - step)[0]) / 2
    assert float((loss(y)[1] * step).sum()) == pytest.approx(change, rel=0.02)


def test_what_has_no_gradient_says_so():
    x, y = tied_rows("auto")
    with pytest.raises(TypeError, match=r"has no gradient\. For a loss, use Energy"):
        jax.eval_shape(jax.grad(lambda y: cj.methods.Fused()(jax.random.key(0), x, y).statistic), y)
    for transform in (jax.grad, jax.jit):
        with pytest.raises(TypeError, match=r"y is being traced.*Call a method object"):
            transform(lambda y: cj.two_sample_test(x, y, "energy").statistic)(y)


@pytest.mark.parametrize("name", cj.methods.NAMES)
def test_bad_fields_raise_even_in_the_jax_layer(name):
    keys, xs, ys = trials(name)
    with pytest.raises(ValueError, match="permutations must be"):
        cj.methods.by_name(name, permutations=0)(keys[0], xs[0], ys[0])


@pytest.mark.parametrize("name", DISTINCT)
def test_products_of_sizes_do_not_overflow(name):
    """At this size n m is past int32, and JAX refuses a Python integer that large."""
    rows = jax.ShapeDtypeStruct((45_000 if name == "sliced_wasserstein" else 60_000, features_for(name)), np.float32)
    limit = {"max_rows": 2 * len(rows)} if name in MODERN else {}
    method, key = cj.methods.by_name(name, **limit), jax.random.key(0)
    assert jax.eval_shape(method, key, rows, rows).log_pvalue.shape == ()
    if name in ("auto", "mmd_quadratic", "hotelling"):
        paired = for_independence(method, 1)
        assert jax.eval_shape(lambda x: paired.run(key, cj.Batch.of(x, x[:0])), rows).log_pvalue.shape == ()
