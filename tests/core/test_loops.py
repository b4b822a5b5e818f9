import jax
import numpy as np

from c2st_jax.core.primitives import sin_cos


def test_sin_cos_and_their_derivatives():
    angle = np.linspace(-40, 40, 5001, dtype=np.float32)
    values, slopes = jax.jit(lambda a: jax.jvp(sin_cos, (a,), (a * 0 + 1,)))(angle)
    np.testing.assert_allclose(
        [*values, *slopes], [np.sin(angle), np.cos(angle), np.cos(angle), -np.sin(angle)], atol=1e-5
    )
