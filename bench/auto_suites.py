"""`auto` on the published suites and on mixed frames, with 199 permutations. A rerun resumes.

python -m bench.auto_suites mmdfuse frames
"""

import argparse
from pathlib import Path

import numpy as np
from scipy import stats

import c2st_jax as cj
from bench.frames import CHANGES, customers
from bench.timing import print_table

AUTO = cj.methods.Fused(permutations=199)


def by_lightgbm(x, y):
    from bench.trees import lightgbm_answers

    counts = [[answers.sum(), (~answers).sum()] for answers in lightgbm_answers(x, y)]
    return stats.fisher_exact(counts, alternative="less").pvalue


def by_columns(x, y):
    """Chi-square for levels and for gaps, and KS for numbers, with Bonferroni's correction."""
    pvalues = []
    for name in x:
        a, b = x[name], y[name]
        if a.dtype.kind in "if":
            pvalues.append(stats.ks_2samp(a.dropna(), b.dropna(), method="asymp").pvalue)
            a, b = a.isna(), b.isna()
        counts = a.value_counts().to_frame("x").join(b.value_counts().rename("y"), how="outer").fillna(0)
        if len(counts) > 1:
            pvalues.append(stats.chi2_contingency(counts).pvalue)
    return len(pvalues) * min(pvalues)


def frames(trials, seed):
    for change in CHANGES:
        rng, pvalues = np.random.default_rng(seed), []
        for _ in range(trials):
            x, y = customers(rng, 500), customers(rng, 500, change)
            pvalues.append([cj.two_sample_test(x, y, AUTO, rng=rng).pvalue, by_lightgbm(x, y), by_columns(x, y)])
        powers = (np.array(pvalues) <= 0.05).mean(0)
        yield {"Change": change} | dict(zip(("auto", "LightGBM", "Each column"), powers, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="+", choices=[*cj.suites.NAMES, "frames"])
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out/auto_suites"))
    arguments = parser.parse_args()
    for suite in arguments.suites:
        if suite == "frames":
            print_table(list(frames(arguments.trials, arguments.seed)))
            continue
        checkpoint = arguments.out / f"{suite}-{arguments.seed}"
        options = {"trials": arguments.trials, "rng": arguments.seed, "check_level": False, "checkpoint": checkpoint}
        result = cj.benchmark({"auto": AUTO}, suite, **options)
        result.table.to_csv(checkpoint.with_suffix(".csv"), index=False)
        print(result, end="\n\n", flush=True)


if __name__ == "__main__":
    main()
