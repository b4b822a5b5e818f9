"""Each of NumPy's stand-ins and each primitive gives what JAX does, at the edges too."""

import pickle
import threading

import jax
import numpy as np
import pytest

from c2st_jax.core import primitives as p
from c2st_jax.core.runners import lax, nn, on_numpy, running_on_numpy, special, xp

RNG = np.random.default_rng(0)
SMALL = RNG.normal(size=(5, 3)).astype(np.float32)
LARGE = RNG.choice(np.float32([0, -0.0, 1.5, -2, np.inf, np.nan]), (90, 70))
COUNTS = RNG.integers(9, size=(6, 7), dtype=np.int32)
ROWS = np.int32([4, 0, 4, 2, 1])

CASES = {
    "where of numbers": lambda: (xp.where(SMALL > 0, 1, 0), xp.where(SMALL > 0, 1.0, 0), xp.where(True, 1, 2)),
    "where by bits": lambda: [xp.where(LARGE > 0, a, b) for a, b in [(LARGE, 0), (-1, LARGE), (LARGE[:1], -0.0)]],
    "where of flags": lambda: xp.where(LARGE > 0, LARGE.T.reshape(90, 70) < 0, LARGE[:, :1] == 0),
    "pad": lambda: (xp.pad(SMALL, [(1, 0), (0, 2)], constant_values=7), xp.pad(ROWS, (0, 0))),
    "other pads": lambda: (xp.pad(SMALL, 1), xp.pad(SMALL, ((0, 1), (2, 0))), xp.pad(ROWS, (1, 2), mode="edge")),
    "pads by name": lambda: (xp.pad(SMALL, pad_width=1), xp.pad(ROWS, 1, constant_values=(5, 7))),
    "argsort of ties": lambda: xp.int32(xp.argsort(np.tile(COUNTS.ravel(), 9))),
    "where of counts": lambda: xp.where(2 * xp.int32(LARGE > 0), LARGE, 3),
    "stack": lambda: [xp.stack([SMALL, -SMALL], axis) for axis in (0, 1, 2)],
    "clip": lambda: (xp.clip(LARGE, -1, 1), xp.clip(SMALL, 0, None)),
    "nanargmax": lambda: (xp.int32(xp.nanargmax(LARGE[0])), xp.int32(xp.nanargmax(LARGE[0] * np.nan))),
    "eigh": lambda: [xp.linalg.eigh(matrix)[0] for matrix in (SMALL.T @ SMALL, SMALL[:3] * np.nan)],
    "slices": lambda: [lax.dynamic_slice_in_dim(SMALL, start, 2) for start in (0, 2, 9)],
    "sorts": lambda: (lax.sort(COUNTS), *lax.sort((COUNTS % 2, COUNTS % 3, COUNTS), num_keys=2)),
    "running extremes": lambda: (lax.cummax(ROWS), lax.cummin(ROWS), lax.cummin(ROWS, reverse=True)),
    "scan": lambda: lax.scan(lambda total, row: (total + row[0], (total, row[1])), SMALL[0], (SMALL, ROWS)),
    "switch": lambda: [lax.switch(i, [lambda: SMALL, lambda: -SMALL]) for i in (-1, 1, 5)],
    "activations": lambda: [f(40 * SMALL[0]) for f in (nn.relu, nn.sigmoid, nn.log_sigmoid, nn.softmax)],
    "special": lambda: (special.erfc(4 * SMALL), special.gammaln(9 * SMALL**2), lax.erf_inv(SMALL / 3)),
    "far normal scores": lambda: lax.erf_inv(np.float32([0, -0.99, 0.997, 0.9999, 2.0**-24 - 1])),
    "logsumexp": lambda: [special.logsumexp(values, 0) for values in (99 * SMALL, SMALL - np.inf)],
    "weighted logsumexp": lambda: special.logsumexp(200 * SMALL, 0, b=np.float32([[0], [1], [0], [2], [0]])),
    "updates": lambda: [f(xp.zeros((5, 3), xp.float32), ROWS, SMALL) for f in (p.add_at, p.max_at)],
    "counts below": lambda: p.count_below(xp.asarray(np.sort(ROWS)), COUNTS, 4),
    "ranks": lambda: [p.smallest_with_rank(COUNTS, xp.asarray(rank)) for rank in (np.int32(20), np.int32([3] * 7))],
    "batches": lambda: p.map_in_batches(lambda row: {"sum": row.sum(-1)}, SMALL, 2),
    "sines": lambda: p.sin_cos(9 * SMALL),
    "gradient": lambda: p.gradient(bumpy, np.float32([0.5, -1, 0, 2])),
}


def bumpy(point):
    """This has every operation that NumPy can differentiate, and kinks at zero."""
    table = xp.concatenate([point[:, None], SMALL[:4]], axis=1)
    table = p.matmul(SMALL[:4, :2] @ SMALL[:4, 1:].T, table) / (1 + table**2) - lax.stop_gradient(table).mean()
    kinked = xp.abs(point) + xp.maximum(point, 0) * xp.sqrt(xp.exp(-point)) + xp.log1p(point**2).sum()
    return special.logsumexp(p.at(table, np.int32([3, 1])).reshape(-1)) + (kinked * table.sum(1)).sum()


@pytest.mark.parametrize("case", CASES)
def test_numpy_gives_what_jax_does(case):
    with running_on_numpy():
        ours = jax.tree.leaves(CASES[case]())
    for mine, theirs in zip(ours, jax.tree.leaves(jax.jit(CASES[case])()), strict=True):
        assert not isinstance(mine, jax.Array)
        np.testing.assert_allclose(mine, np.asarray(theirs), rtol=2e-5, atol=5e-6, strict=True)


def test_an_operation_with_no_derivative_is_refused():
    with running_on_numpy(), pytest.raises(TypeError):
        p.gradient(lambda point: xp.tanh(point).sum(), SMALL)


def test_the_runner_belongs_to_one_thread_and_one_block():
    seen = []
    with running_on_numpy():
        thread = threading.Thread(target=lambda: seen.append(xp.exp))
        thread.start()
        thread.join()
        assert xp.exp is np.exp
    assert not on_numpy()
    assert seen == [jax.numpy.exp] == [xp.exp]
    assert pickle.loads(pickle.dumps(xp)) is xp
