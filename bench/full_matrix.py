"""ME and SCF with one bandwidth, one for each feature, and a full matrix."""

import argparse

import numpy as np

import c2st_jax as cj

ALPHA, ROWS, FEATURES = 0.01, 500, 10
KERNELS = {"one bandwidth": {}, "`per_feature`": {"per_feature": True}, "`full_matrix`": {"full_matrix": True}}


def noisier_sensor(rng: np.random.Generator, n: int, m: int, ratio: float = 2.0) -> tuple[np.ndarray, np.ndarray]:
    """Sensors read one standard normal signal, with errors of sd 0.2. In y, the first one's is `ratio` times that."""
    errors = 0.2 * rng.normal(size=(n + m, FEATURES))
    errors[n:, 0] *= ratio
    rows = rng.normal(size=(n + m, 1)) + errors
    return rows[:n], rows[n:]


PROBLEMS = {
    "A noisier sensor": cj.problems.NumpySampler(noisier_sensor),
    "The same sensors (null)": cj.problems.NumpySampler(noisier_sensor, {"ratio": 1.0}),
    "Mean shift 0.5": cj.problems.MeanShift(FEATURES, 0.5),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    methods = {
        f"{name.upper()}, {kernel}": cj.methods.by_name(name, **fields)
        for name in ("me", "scf")
        for kernel, fields in KERNELS.items()
    }
    study = cj.power(PROBLEMS, methods, n=ROWS, trials=arguments.trials, alpha=ALPHA, rng=arguments.seed)
    print(study.pivot().droplevel("n").T.to_markdown(floatfmt=".3f"))


if __name__ == "__main__":
    main()
