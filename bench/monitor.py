"""Measures the false alarms of `Monitor`, its cost, and its delays beside two other ways to watch a stream."""

import bisect
import functools
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import signal, spatial

import c2st_jax as cj
from bench.runner import Row, Run, Script
from bench.support.frames import customers
from bench.support.timing import in_turns, seconds_of

script = Script(__file__, __doc__)

Rows = np.ndarray | pd.DataFrame
Draw = Callable[[np.random.Generator, int], Rows]
# A detector takes a reference, a stream and the first look that counts. It yields its evidence at each look from then.
Detector = Callable[[np.ndarray, np.ndarray, int, np.random.Generator], Iterator[np.ndarray]]

D = 4
REFERENCE_ROWS = 500
BATCH_ROWS = 25
HORIZON = 2000
LATE = 1500
LONGEST_DELAY = 500
AUTO_WINDOW = 200


def normal(rng: np.random.Generator, rows: int) -> np.ndarray:
    return rng.normal(size=(rows, D))


def tied(rng: np.random.Generator, rows: int) -> np.ndarray:
    return np.c_[rng.random(rows) < 0.05, rng.poisson(1, rows), np.zeros(rows), rng.normal(size=rows).round()]


def series(coefficient: float, rng: np.random.Generator, rows: int) -> np.ndarray:
    return signal.lfilter([(1 - coefficient**2) ** 0.5], [1, -coefficient], normal(rng, rows + 1000), axis=0)[1000:]


def sorted_batches(rng: np.random.Generator, rows: int) -> np.ndarray:
    return np.sort(normal(rng, rows).reshape(-1, 100, D), axis=1).reshape(rows, D)[:, :1]


def texts(rng: np.random.Generator, rows: int) -> pd.DataFrame:
    return pd.DataFrame(
        {"text": [" ".join(f"w{word}" for word in rng.zipf(1.5, 3 + rng.poisson(5))) for _ in range(rows)]}
    )


# Each null has the rows of its reference, and how those and the stream are drawn.
NULLS: dict[str, tuple[int, Draw, Draw]] = {
    "Normal": (100, normal, normal),
    "Normal, with a larger reference": (2000, normal, normal),
    "Ties: a rare flag, counts, a constant, rounding": (100, tied, tied),
    "A mixed frame with holes": (100, customers, customers),
    "Text": (100, texts, texts),
    "Each batch sorted": (100, lambda rng, rows: normal(rng, rows)[:, :1], sorted_batches),
    "AR(1) at 0.8 in both": (3000, functools.partial(series, 0.8), functools.partial(series, 0.8)),
    "AR(1) at 0.8 in the stream alone": (500, normal, functools.partial(series, 0.8)),
    "AR(1) at 0.99 in the stream alone": (500, normal, functools.partial(series, 0.99)),
}


def _correlated(z: np.ndarray) -> np.ndarray:
    return np.c_[z[:, 0], 0.7 * z[:, 0] + 0.51**0.5 * z[:, 1], z[:, 2:]]


CHANGES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "One mean, by 0.3": lambda z: z + 0.3 * np.eye(D)[0],
    "One mean, by 0.6": lambda z: z + 0.6 * np.eye(D)[0],
    "One mean, by 2": lambda z: z + 2 * np.eye(D)[0],
    "Every mean, by 0.25": lambda z: z + 0.25 * (-1) ** np.arange(D),
    "One deviation, times 1.5": lambda z: z * (1 + 0.5 * np.eye(D)[0]),
    "A sentinel in 5% of one column": lambda z: np.where(
        (np.arange(len(z))[:, None] % 20 == 9) & (np.arange(D) == 0), 99, z
    ),
    "A correlation of 0.7": _correlated,
    "One column rounded to halves": lambda z: np.c_[np.round(2 * z[:, 0]) / 2, z[:, 1:]],
}


@script.part("monitor-alarms")
def alarms(run: Run, streams: int = 1000, seed: int = 1) -> None:
    """Count the false alarms on streams of 3,000 rows, in batches of 100."""
    run.table("monitor-alarms", [run.cell(false_alarms, name, streams, seed, key=name) for name in NULLS])


def false_alarms(name: str, streams: int, seed: int) -> Row:
    rng, pvalues = np.random.default_rng([seed, list(NULLS).index(name)]), []
    rows, of_reference, of_stream = NULLS[name]
    while len(pvalues) < streams:
        try:
            monitor, stream = cj.Monitor(of_reference(rng, rows), rng=rng), of_stream(rng, 3000)
        except ValueError:  # Chance has made a short reference look too dependent to use.
            continue
        for start in range(0, len(stream), 100):
            monitor.update(stream[start : start + 100])
        pvalues.append(monitor.status.pvalue)
    return {"Rows": name, "Reference": f"{rows:,}", "False alarms": np.mean(np.less_equal(pvalues, 0.05))}


@script.part("monitor-delays", "monitor-thresholds", peers=("online-cp",))
def delays(run: Run, nulls: int = 200, streams: int = 30, seed: int = 1) -> None:
    """Set each detector's threshold for 5% of false alarms on null streams, and find its median delays."""
    cells: dict[tuple[str, int], Row] = {(change, start): {} for change in CHANGES for start in (0, LATE)}
    levels: list[Row] = []
    for names, detector in DETECTORS.items():
        peaks = run.cell(null_peaks, detector, nulls, seed, key=names)
        thresholds = np.quantile(peaks, 0.95, axis=0, method="higher")
        thresholds = np.where([name == AS_IT_COMES for name in names], np.log(20) - 1e-9, thresholds)
        for name, threshold, rate in zip(names, thresholds, (peaks > thresholds).mean(0), strict=True):
            levels.append({"Detector": name, "Threshold": np.exp(threshold), "False alarms": rate})
        for case, row in cells.items():
            found = run.cell(median_delays, detector, thresholds, *case, streams, seed, key=(names, case))
            row |= {
                name: f"{rows:.0f}" if rows <= LONGEST_DELAY else "more"
                for name, rows in zip(names, found, strict=True)
            }
    run.table("monitor-thresholds", levels)
    run.table(
        "monitor-delays", [{"Change": change, "After": f"{start:,}"} | row for (change, start), row in cells.items()]
    )


def null_peaks(detector: Detector, nulls: int, seed: int) -> np.ndarray:
    rngs = (np.random.default_rng([seed, 0, number]) for number in range(nulls))
    return np.array(
        [np.max(list(detector(normal(rng, REFERENCE_ROWS), normal(rng, HORIZON), 0, rng)), 0) for rng in rngs]
    )


def median_delays(
    detector: Detector, thresholds: np.ndarray, change: str, start: int, streams: int, seed: int
) -> np.ndarray:
    """A stream whose evidence is past the threshold when the change comes has had a false alarm, and is left out."""
    found = np.full((streams, len(thresholds)), 2.0 * LONGEST_DELAY)
    for number, own in enumerate(found):
        rng = np.random.default_rng([seed, 1, number])
        reference, stream = (
            normal(rng, REFERENCE_ROWS),
            np.r_[normal(rng, start), CHANGES[change](normal(rng, LONGEST_DELAY))],
        )
        first = max(start - BATCH_ROWS, 0)
        for look, evidence in enumerate(detector(reference, stream, first, rng), 1):
            own[(evidence > thresholds) & (own > LONGEST_DELAY)] = first + look * BATCH_ROWS - start
            if (own <= LONGEST_DELAY).all():
                break
    return np.nanmedian(np.where(found > 0, found, np.nan), axis=0)


def with_monitor(
    reference: np.ndarray, stream: np.ndarray, first: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    monitor = cj.Monitor(reference, independent=True, rng=rng)
    for start in range(0, len(stream), BATCH_ROWS):
        evidence = -np.log(monitor.update(stream[start : start + BATCH_ROWS]).pvalue)
        if start >= first:
            yield np.full(2, evidence)


def with_jumpers(
    reference: np.ndarray, stream: np.ndarray, first: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield the highest log wealth of Vovk's Simple Jumpers, and that of their Shiryaev-Roberts statistics.

    There is one for each column, for its distance from the middle, and for the distance to the nearest of a third of
    the reference. Each is ranked among the rest of the reference and the stream so far.
    """
    from online_cp import ShiryaevRobertsWrapper, SimpleJumper

    training, rows = np.split(np.r_[reference, stream], [len(reference) // 3])
    scores = np.c_[rows, np.abs(rows - np.median(training, axis=0)), spatial.KDTree(training).query(rows)[0]]
    earlier = [sorted(column) for column in scores[: -len(stream)].T.tolist()]
    watchers = [ShiryaevRobertsWrapper(SimpleJumper()) for _ in earlier]
    peaks = np.full(2, -np.inf)
    for number, row in enumerate(scores[-len(stream) :].tolist()):
        for value, seen, watcher in zip(row, earlier, watchers, strict=True):
            bisect.insort(seen, value)
            watcher.update(rng.uniform(bisect.bisect_left(seen, value), bisect.bisect_right(seen, value)) / len(seen))
            peaks = np.maximum(peaks, [watcher.martingale.logM, np.log(watcher.R)])
        if number >= first and (number + 1) % BATCH_ROWS == 0:
            yield peaks


def with_auto(reference: np.ndarray, stream: np.ndarray, first: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Test the latest rows at each look. More permutations are run only while the p-value is near their floor."""
    for end in range(first + BATCH_ROWS, len(stream) + 1, BATCH_ROWS):
        window = stream[max(end - AUTO_WINDOW, 0) : end]
        for permutations in (99, 999, 9999):
            pvalue = cj.two_sample_test(reference, window, permutations=permutations, independent=True, rng=rng).pvalue
            if pvalue * (permutations + 1) > 4:
                break
        yield np.array([-np.log(pvalue)])


AS_IT_COMES = "`Monitor` at 0.05"
DETECTORS: dict[tuple[str, ...], Detector] = {
    (AS_IT_COMES, "`Monitor`"): with_monitor,
    ("Jumper", "Jumper, restarted"): with_jumpers,
    ("Repeated `auto`",): with_auto,
}


@script.part("monitor-cost")
def cost(run: Run, seed: int = 1) -> None:
    """Time an update and weigh the state, along a stream of a million rows of ten columns."""
    rng = np.random.default_rng(seed)
    monitor, rows = cj.Monitor(rng.normal(size=(2000, 10)), rng=rng), []
    with tempfile.TemporaryDirectory() as folder:
        for seen in (1000, 100_000, 1_000_000):
            while monitor.status.rows_seen < seen:
                monitor.update(rng.normal(size=(1000, 10)))
            updates = (lambda size=size: monitor.update(rng.normal(size=(size, 10))) for size in (1, 1000))
            one, thousand = in_turns(*updates, rounds=15)
            saving = seconds_of(monitor.save, path := Path(folder) / "state.npz")
            times = {"One row, ms": 1e3 * one, "1,000 rows, ms": 1e3 * thousand, "Saving, ms": 1e3 * saving}
            rows.append({"After rows": f"{seen:,}"} | times | {"State, MB": path.stat().st_size / 1e6})
    run.table("monitor-cost", rows)


if __name__ == "__main__":
    sys.exit(script.main())
