"""Measures the level and the power of tests on weighted samples, beside two usual workarounds."""

import sys
from collections.abc import Callable

import numpy as np

import c2st_jax as cj
from bench.runner import Row, Run, Script
from bench.support import weighted
from bench.support.weighted import Weighted

script = Script(__file__, __doc__)

PERMUTATIONS = 99
SHIFT = 0.5
CASES: dict[str, tuple[Callable[..., Weighted], tuple[float, ...]]] = {
    "Survey weights of 1 and 4": (weighted.survey, (400, 400, 4)),
    "Importance weights, from 1 deviation away": (weighted.importance, (1000, 1000, 1)),
    "Importance weights, from 2 deviations away": (weighted.importance, (20_000, 2000, 2)),
    "The same rows under two weightings": (weighted.same_rows, (600, 600)),
    "20% negative": (weighted.signed, (400, 400, 0.2)),
    "20% negative, in the larger sample": (weighted.signed, (1000, 100, 0.2)),
    "30% negative, in the smaller sample": (weighted.signed, (100, 600, 0.3)),
    "30% negative, far from the other rows": (weighted.signed, (300, 2000, 0.3, 6)),
    "25% negative in both, of uneven size": (weighted.both_signed, (600, 600, 0.25)),
}


@script.part("weights")
def level(run: Run, trials: int = 2000, seed: int = 1) -> None:
    """Run the default test on each case under the null, and on a quarter as many trials of a shift."""
    run.table("weights", [run.cell(rates, name, trials, seed, key=name) for name in CASES])


def rates(name: str, trials: int, seed: int) -> Row:
    draw, sizes = CASES[name]
    rng = np.random.default_rng([seed, list(CASES).index(name)])
    null = [thinned(draw(rng, *sizes), rng) for _ in range(trials)]
    shifted = [thinned(draw(rng, *sizes, shift=SHIFT), rng) for _ in range(trials // 4)]
    answered = [result for result in null if result is not None]
    used = np.mean([result.details["rows_used"] for result in answered], axis=0)
    return {
        "Weights": name,
        "Rows given": f"{sizes[0]:,}, {sizes[1]:,}",
        "Rows tested": f"{used[0]:,.0f}, {used[1]:,.0f}",
        "Refused": 1 - len(answered) / trials,
        "Level": np.mean([result.pvalue <= 0.05 for result in answered]),
        "Power": np.mean([result is not None and result.pvalue <= 0.05 for result in shifted]),
        "Level if the weights are permuted": np.mean(
            [permuted(draw(rng, *sizes), rng) <= 0.05 for _ in range(trials // 4)]
        ),
        "Level if resampled": np.mean([resampled(draw(rng, *sizes), rng) <= 0.05 for _ in range(trials // 4)]),
    }


def thinned(drawn: Weighted, rng: np.random.Generator) -> cj.Result | None:
    """Return None if too few rows are left."""
    try:
        return cj.two_sample_test(drawn.x, drawn.y, weights=drawn.weights, permutations=PERMUTATIONS, rng=rng)
    except ValueError:
        return None


def _weights_of(drawn: Weighted) -> list[np.ndarray]:
    return [
        np.ones(len(rows)) if own is None else own / own.mean() for rows, own in zip(drawn, drawn.weights, strict=False)
    ]


def permuted(drawn: Weighted, rng: np.random.Generator) -> float:
    """Return the p-value of the gap between the weighted means, when each row takes its weight along."""
    rows, weights, n = np.r_[drawn.x, drawn.y], np.concatenate(_weights_of(drawn)), len(drawn.x)
    orders = [np.arange(len(rows)), *(rng.permutation(len(rows)) for _ in range(PERMUTATIONS))]
    means = np.array(
        [[weights[own] @ rows[own] / weights[own].sum() for own in np.split(order, [n])] for order in orders]
    )
    gaps = np.linalg.norm(means[:, 0] - means[:, 1], axis=1)
    return np.mean(gaps >= gaps[0])


def resampled(drawn: Weighted, rng: np.random.Generator) -> float:
    """Return the p-value of Hotelling's test on rows drawn by weight with replacement. Negative rows are dropped."""
    chances = [own.clip(0) / own.clip(0).sum() for own in _weights_of(drawn)]
    x, y = (
        rng.choice(rows, len(rows), p=own) if np.ptp(own) else rows for rows, own in zip(drawn, chances, strict=False)
    )
    return cj.two_sample_test(x, y, "hotelling", independent=True, permutations=PERMUTATIONS, rng=rng).pvalue


if __name__ == "__main__":
    sys.exit(script.main())
