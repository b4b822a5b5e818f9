import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from support import fewest_rejections, quick_only

import c2st_jax as cj
from c2st_jax.apps.causal.tasks import ConditionalGAN
from c2st_jax.cli import main

ROWS = 500
CURVES = [lambda x: x**3, lambda x: x**3 + x, lambda x: 2 * np.exp(x), lambda x: 4 * np.tanh(2 * x), np.square]


def decide(x, y, **options):
    return cj.cause_effect(x, y, **{"ensemble": 2, "rng": 0, "progress": False} | options)


def nonlinear(rng, count):
    xs, noises = rng.normal(size=(2, count, ROWS))
    return xs, np.array([CURVES[i % len(CURVES)](x) for i, x in enumerate(xs)]) + 0.5 * noises


@pytest.mark.parametrize("pairs", quick_only([10, 50], [10]))
def test_nonlinear_pairs_get_their_direction_in_both_orders(pairs, rng):
    xs, ys = nonlinear(rng, pairs)
    forward, backward = decide(xs, ys), decide(ys, xs)
    print((forward.direction == "x->y").sum(), "of", pairs)
    assert (forward.direction == "x->y").sum() >= fewest_rejections(pairs, 0.9)
    assert not (forward.direction == "y->x").any()
    assert np.array_equal(backward.score, -forward.score)
    assert np.array_equal(backward.direction == "y->x", forward.direction == "x->y")


@pytest.mark.parametrize("pairs", quick_only([10, 100], [10]))
@pytest.mark.parametrize("kind", quick_only(["linear", "independent"], ["linear"]))
def test_pairs_with_no_direction_to_find_are_undecided(kind, pairs, rng):
    xs, noises = rng.normal(size=(2, pairs, ROWS))
    shapes = [np.positive, np.exp, lambda z: np.exp(2 * z), lambda z: z.clip(0.3), lambda z: z + 9 * np.sign(z)]
    ys = [shapes[i % len(shapes)](z) for i, z in enumerate(noises)]
    ys = rng.uniform(0.3, 3, (pairs, 1)) * xs + noises if kind == "linear" else ys
    undecided = (decide(xs, ys).direction == "undecided").sum()
    print(kind, undecided, "of", pairs)
    assert undecided >= fewest_rejections(pairs, 0.95, 4)


@pytest.mark.slow
@pytest.mark.parametrize("judge", ["mmd", "nn"])
def test_the_other_judges(judge, rng):
    assert (decide(*nonlinear(rng, 10), judge=judge).direction == "x->y").sum() >= fewest_rejections(10, 0.9, 2)


def test_a_pair_is_the_same_alone_in_a_batch_and_in_other_units(rng):
    xs, ys = nonlinear(rng, 2)
    batch, alone = decide(list(xs), list(ys)), decide(xs[1], ys[1][:, None])
    assert (len(batch), batch[1].interval, batch.table.score[1]) == (2, alone.interval, alone.score)
    scaled = decide(2.0**200 * xs[1], 2.0**-200 * ys[1])
    assert scaled.interval == alone.interval


def test_the_result_names_the_cause(rng):
    dose = pd.Series(rng.normal(size=ROWS), name="dose")
    result = decide((dose**2 + 0.3 * rng.normal(size=ROWS)).rename("<b>"), dose)
    assert (result.direction, result.cause) == ("y->x", "dose")
    assert result.interval[0] < result.score == result.score_yx - result.score_xy < result.interval[1] < 0
    assert "dose causes &lt;b&gt;" in result._repr_html_()
    assert result.plot().axes[1].get_title().startswith("dose → <b>")


def test_adversarial_training_moves_the_noise_towards_the_data(rng):
    """A few wild rows pull least squares off the bulk, and the discriminator pulls the generator back."""
    cause, noise = jnp.float32(rng.normal(size=(2, 4096)))
    effect = cause + 0.2 * noise + np.float32(5) * ((cause > 0) & (rng.uniform(size=4096) < 0.06))

    def bulk_error(rate):
        gan = ConditionalGAN(steps=400, learning_rate=rate)
        generator = gan.run(jax.random.key(0), cj.Batch(jax.numpy.stack([cause, effect], axis=1), (4096, 0)))
        return (generator.mechanism(cause) - cause).std()

    start, trained = jax.jit(jax.vmap(bulk_error))(np.float32([0, 0.003]))
    assert trained < 0.7 * start


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (np.arange(10), np.arange(10), {}, "at least 20"),
        (np.arange(30), np.ones(30), {}, "y is constant"),
        (np.arange(30), np.arange(31), {}, "30 rows and y has 31"),
        (np.ones((30, 2)), np.arange(30), {}, "x has 2 columns"),
        (np.ones((500, 30)), np.ones((500, 30)), {}, "x has 30 columns"),
        (np.arange(30), list("abc") * 10, {}, "one numeric variable"),
        (np.arange(30), np.r_[np.nan, 1:30], {}, "nan_policy='omit'"),
        ([np.arange(30), np.ones(30)], [np.arange(30)] * 2, {}, "Pair 1: x is constant"),
        ([np.arange(30)] * 30, np.arange(30), {}, "both list one variable"),
        (np.arange(30), np.arange(30), {"judge": "svm"}, "judge must be"),
        (np.arange(30), np.arange(30), {"ensemble": 0}, "ensemble must be"),
    ],
)
def test_bad_input(x, y, options, message):
    with pytest.raises(ValueError, match=message):
        cj.cause_effect(x, y, **options)


def test_the_command(tmp_path, capsys, rng):
    height = rng.normal(size=ROWS)
    frame = pd.DataFrame({"id": range(ROWS), "heat": height**2 + 0.3 * rng.normal(size=ROWS), "height": height})
    frame.to_csv(tmp_path / "pair.csv", index=False, sep=";", decimal=",")
    np.savetxt(tmp_path / "pair.txt", frame[["height", "heat"]])
    shared = ["--ensemble", "2", "--no-cache"]
    assert main(["cause", str(tmp_path / "pair.csv"), *shared]) == 2
    assert "--columns X,Y from: id, heat, height" in capsys.readouterr().err
    assert main(["cause", str(tmp_path / "pair.csv"), "--columns", "Heat,height", "--json", *shared]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["direction"], report["cause"], report["score"] < 0) == ("y->x", "height", True)
    assert main(["cause", str(tmp_path / "pair.txt"), "--out", str(tmp_path / "plots"), *shared]) == 0
    assert capsys.readouterr().out.startswith("column 0 causes column 1")
    assert (tmp_path / "plots" / "cause.png").stat().st_size > 10_000
