"""Measures the default test on dependent rows, on ordered rows and on text."""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy import stats
from scipy.signal import lfilter

import c2st_jax as cj
from bench.runner import Row, Run, Script

script = Script(__file__, __doc__)

Draw = Callable[[np.random.Generator], np.ndarray]
PERMUTATIONS = 99
TOPICS = (("art", "work", 40), ("wisdom", "people", 60), ("science", "computers", 30), ("politics", "people", 50))


def arma(n: int, ar: float, ma: float = 0, d: int = 2) -> Draw:
    """Return a sampler of d series of unit variance."""
    spread = np.sqrt((1 + 2 * ar * ma + ma**2) / (1 - ar**2))
    return lambda rng: lfilter([1, ma], [1, -ar], rng.normal(size=(n + 500, d)), axis=0)[500:] / spread


def garch(rng: np.random.Generator) -> np.ndarray:
    rows, variance = rng.normal(size=(1200, 2)), np.ones(2)
    for row in rows:
        row *= np.sqrt(variance)
        variance = 0.05 + 0.1 * row**2 + 0.85 * variance
    return rows[200:]


def sensors(rng: np.random.Generator) -> np.ndarray:
    return arma(100, 0.9, d=20)(rng).reshape(-1, 2)


def sorted_rows(rng: np.random.Generator) -> np.ndarray:
    rows = 0.7 * (rng.normal(size=(200, 1)) + rng.normal(size=(200, 2)))
    return rows[np.argsort(rows[:, 0])]


def blocks(*means: float) -> Draw:
    return lambda rng: rng.normal(np.repeat(means, 200 // len(means))[:, None], size=(200, 2))


DEPENDENT: dict[str, tuple[Draw, Draw]] = {
    **{
        f"AR(1) at {ar}, {n:,} rows": (arma(n, ar),) * 2
        for n, ar in ((100, 0.3), (1000, 0.3), (1000, 0.5), (300, 0.9), (1000, 0.9), (2000, 0.98))
    },
    "ARMA(1, 1) at 0.95 and -0.8, 1,000 rows": (arma(1000, 0.95, -0.8),) * 2,
    "GARCH(1, 1) at 0.1 and 0.85, 1,000 rows": (garch, garch),
    "Ten interleaved AR(1) at 0.9, 1,000 rows": (sensors, sensors),
    "1,500 exact draws against 500 of AR(1) at 0.9": (arma(1500, 0), arma(500, 0.9)),
}
ORDERED: dict[str, Draw] = {
    "In random order": blocks(0),
    "Sorted by one of two correlated columns": sorted_rows,
    "Two blocks, half a deviation apart": blocks(0, 0.5),
    "Two blocks, two deviations apart": blocks(0, 2),
    "Five blocks": blocks(0, 1, -1, 2, 0),
}


def tested(x: object, y: object, rng: np.random.Generator, **options: object) -> cj.Result:
    return cj.two_sample_test(x, y, permutations=PERMUTATIONS, rng=rng, **options)


def on_series(name: str, trials: int) -> Row:
    rng, counts, kept = np.random.default_rng(list(name.encode())), np.zeros(3), []
    for trial in range(trials):
        x, y = (draw(rng) for draw in DEPENDENT[name])
        try:
            result = tested(x, y, rng)
        except ValueError:
            counts[1] += 1
            continue
        kept.append(result.details["rows_used"][1])
        counts[0] += result.pvalue <= 0.05
        if trial % 5 == 0:
            counts[2] += 5 * (tested(x, y + 1, rng).pvalue <= 0.05)
    level, refused, power = (f"{count / trials:.3f}" for count in counts)
    return {
        "Rows": name,
        "Level": level,
        "Refused": refused,
        "Rows of y kept": int(np.median(kept)),
        "Power": power[:4],
    }


@script.part("dependent-rows")
def dependent(run: Run, trials: int = 1000) -> None:
    """Count the false alarms on series with equal margins."""
    rows = [run.cell(on_series, name, trials, key=name) for name in DEPENDENT]
    run.table("dependent-rows", rows)


def on_ordered(name: str, trials: int) -> Row:
    rng, counts = np.random.default_rng(list(name.encode())), np.zeros(3)
    for seed in range(trials):
        x, y = ORDERED[name](rng), ORDERED[name](rng) + np.array([0.3, 0])
        result = tested(x, y, np.random.default_rng(seed))
        # Rows that were left alone give the same p-value when they are vouched for.
        vouched = tested(x, y, np.random.default_rng(seed), independent=True) if result.notes else result
        counts += bool(result.notes), result.pvalue <= 0.05, vouched.pvalue <= 0.05
    names = "Thinned", "Power", "With `independent=True`"
    return {"Rows": name} | {title: f"{count / trials:.3f}" for title, count in zip(names, counts, strict=True)}


@script.part("ordered-rows")
def ordered(run: Run, trials: int = 1000) -> None:
    """Measure the power that the default costs on independent rows, in several orders."""
    run.table("ordered-rows", [run.cell(on_ordered, name, trials, key=name) for name in ORDERED])


def tf_idf_rejects(x: list[str], y: list[str]) -> bool:
    """Run a C2ST with TF-IDF features of the pooled texts, and a logistic regression on half of them."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression

    rows, labels = TfidfVectorizer(sublinear_tf=True).fit_transform(x + y), np.repeat([0, 1], len(x))
    right = LogisticRegression().fit(rows[::2], labels[::2]).predict(rows[1::2]) == labels[1::2]
    return stats.binom.sf(right.sum() - 1, len(right), 0.5) <= 0.05


def on_topics(fortunes: Path, first: str, second: str, n: int, trials: int) -> Row:
    texts = ((fortunes / name).read_text("utf-8", "replace").split("\n%\n") for name in (first, second))
    a, b = (np.array(list(dict.fromkeys(filter(None, map(str.strip, topic)))), object) for topic in texts)
    rng, counts = np.random.default_rng(n), np.zeros(3)
    for _ in range(trials):
        x, same = (part.tolist() for part in rng.choice(a, (2, n), replace=False))
        y = rng.choice(b, n, replace=False).tolist()
        counts += tested(x, same, rng).pvalue <= 0.05, tested(x, y, rng).pvalue <= 0.05, tf_idf_rejects(x, y)
    rates = zip(("Level within the first", "Power", "TF-IDF C2ST"), counts / trials, strict=True)
    return {"Topics": f"{first}, {second}", "Texts a side": n} | {name: f"{rate:.3f}" for name, rate in rates}


@script.part("text", peers=("scikit-learn",))
def text(run: Run, data: Path, trials: int = 400) -> None:
    """Test short texts within and between topics, beside a classifier test on TF-IDF features."""
    run.table("text", [run.cell(on_topics, data / "fortunes", *case, trials, key=case) for case in TOPICS])


if __name__ == "__main__":
    sys.exit(script.main())
