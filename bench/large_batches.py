"""C2ST-NN's power on large samples, with its default batches and with batches of 64, which take more steps."""

import argparse

from scipy import stats

import c2st_jax as cj
from bench.timing import print_table

PROBLEMS = {
    "Mean shift 0.04, d = 5": cj.problems.MeanShift(5, 0.04),
    "Student, df = 40": cj.problems.StudentT(40, iid=True),
    "Blobs, ratio 1.15": cj.problems.Blobs(1.15),
    "Sinusoid, frequency 10, noise 2": cj.problems.Sinusoid(10, 2, iid=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n", type=int, default=100_000)
    parser.add_argument("--trials", type=int, default=100)
    arguments = parser.parse_args()
    methods, rows = {"default": cj.methods.NeuralC2ST(), "64": cj.methods.NeuralC2ST(batch_size=64)}, []
    for name, problem in PROBLEMS.items():
        study = cj.power(problem, methods, n=arguments.n, trials=arguments.trials, rng=0, progress=False)
        gains = 100 * (study.statistics[0] - study.statistics[1])
        powers = dict(zip(("Power", "With batches of 64"), study.table.power, strict=True))
        rows.append(
            {"Problem": name} | powers | {"Accuracy gained, points": f"{gains.mean():.3f} ± {stats.sem(gains):.3f}"}
        )
    print_table(rows)


if __name__ == "__main__":
    main()
