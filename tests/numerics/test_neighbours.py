import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.neighbors import NearestNeighbors

from c2st_jax.numerics.neighbours import votes_by_search, votes_by_top_k, votes_on_a_line

KERNELS = [(votes_on_a_line, 1), (votes_by_search, 2), (votes_by_search, 30), (votes_by_top_k, 2), (votes_by_top_k, 30)]


@pytest.mark.parametrize("k", [1, 22, 503])
@pytest.mark.parametrize(("kernel", "d"), KERNELS)
def test_votes(kernel, d, k, rng):
    votes = jax.jit(kernel, static_argnums=3)
    x, y, queries = (rng.normal(size=(rows, d)).astype(np.float32) for rows in (300, 203, 150))
    nearest = NearestNeighbors(n_neighbors=k).fit(np.concatenate([x, y], dtype=float)).kneighbors(queries)[1]
    np.testing.assert_array_equal(votes(x, y, queries, k), (nearest >= len(x)).sum(1))

    x, y, queries = (rows.round() for rows in (x, y, queries))
    distances, is_y = cdist(queries, np.concatenate([x, y]), "sqeuclidean"), np.arange(503) >= 300
    radius = np.sort(distances)[:, k - 1, None]
    inside, tied = distances < radius, distances == radius
    shared = (inside & is_y).sum(1) + (k - inside.sum(1)) * (tied & is_y).sum(1) / tied.sum(1)
    np.testing.assert_allclose(votes(x, y, queries, k), shared, rtol=1e-6)
