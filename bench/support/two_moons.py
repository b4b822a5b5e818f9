"""The two-moons simulator of Greenberg, Nonnenmacher and Macke (2019), and draws from its exact posterior."""

import numpy as np

_ROTATION = np.array([[1, -1], [1, 1]]) / 2**0.5


def _on_the_moon(rng: np.random.Generator, count: int) -> np.ndarray:
    angles, radii = rng.uniform(-np.pi / 2, np.pi / 2, count), rng.normal(0.1, 0.01, count)
    return np.c_[radii * np.cos(angles) + 0.25, radii * np.sin(angles)]


def simulate(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    theta = rng.uniform(-1, 1, (count, 2))
    along, across = (theta @ _ROTATION).T
    return theta, _on_the_moon(rng, count) + np.c_[-np.abs(along), across]


def posterior(rng: np.random.Generator, x: np.ndarray) -> np.ndarray:
    """Invert the simulator for fresh noise, and reject what the prior excludes. Some x need many tries."""
    theta, todo = np.empty_like(x), np.arange(len(x))
    while len(todo):
        tries = todo.repeat(max(20_000 // len(todo), 1))
        along, across = ((_on_the_moon(rng, len(tries)) - x[tries]) * [1, -1]).T
        found = np.c_[along * rng.choice([-1, 1], len(tries)), across] @ _ROTATION.T
        is_possible = (along >= 0) & (np.abs(found) <= 1).all(1)
        theta[tries[is_possible]] = found[is_possible]
        todo = np.setdiff1d(todo, tries[is_possible])
    return theta


def with_one_moon(theta: np.ndarray, x: np.ndarray, place: np.ndarray, radius: float = 0.1) -> np.ndarray:
    """Return the draws of a posterior that has lost a mode for the x within `radius` of `place`."""
    is_lost = (np.linalg.norm(x - place, axis=1) < radius) & (theta.sum(1) < 0)
    return np.where(is_lost[:, None], -theta[:, ::-1], theta)
