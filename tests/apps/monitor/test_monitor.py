import copy

import numpy as np
import pandas as pd
import pytest
from scipy import signal
from support import most_rejections

import c2st_jax as cj
from c2st_jax.apps.monitor import bets
from c2st_jax.apps.monitor.bets import Urns

WORDS = np.array(["the", "parcel", "came", "on", "time", "and", "was", "well", "packed", "late", "broken"])


def orders(rng, rows, start=0):
    price = rng.gamma(4, 5, rows)
    return pd.DataFrame(
        {
            "order_id": start + np.arange(rows),
            "placed": pd.Timestamp("2026-01-01") + pd.to_timedelta(start + rng.permutation(rows), "min"),
            "price": price,
            "tax": 0.2 * price + 0.3 * rng.normal(size=rows),
            "items": rng.poisson(2, rows),
            "shop": rng.choice(["web", "app", "store"], rows),
            "gift": rng.random(rows) < 0.2,
            "weight": [f"{value:.3f} kg" for value in rng.lognormal(size=rows)],
            "review": [" ".join(rng.choice(WORDS[:-2], 8)) for _ in range(rows)],
        }
    )


def series(rng, rows, coefficient=0.9):
    return signal.lfilter([(1 - coefficient**2) ** 0.5], [1, -coefficient], rng.normal(size=(rows + 99, 2)), axis=0)[
        99:
    ]


def watched(monitor, stream, batch):
    """The status at the first alarm, or else at the end."""
    for start in range(0, len(stream), batch):
        if (status := monitor.update(stream[start : start + batch])).alarm:
            break
    return status


@pytest.mark.parametrize("law", ["normal", "constant", "rare flag"])
def test_every_bet_is_fair_however_small_the_reference(law, rng):
    """Each score is a stream of its own. Bets centred at a half would gain, and so would those on unbroken ties."""
    draws = {"normal": rng.normal(size=(30, 8000)), "constant": np.zeros((30, 8000))}
    values = draws.get(law, 1.0 * (rng.random((30, 8000)) < 0.1))
    values[rng.random(values.shape) < 0.1] = np.nan
    urns = Urns.of(values[:10], np.full(8000, 0.1 if law == "rare flag" else np.nan), rng)
    for start in (10, 17):
        urns, _ = urns.after(values[start : 17 if start == 10 else None], start - 10, rng)
    mild = urns.wealth[:, [1, 2, 11, 12] if law == "rare flag" else [0, 1, 4, 5, 10, 11]] / bets._stakes(0, 20).sum()
    assert (np.abs(mild.mean(0) - 1) < 4 * mild.std(0) / 8000**0.5).all()


def test_the_stakes_of_all_time_add_up_to_one():
    assert bets._stakes(0, 10**6).sum() == pytest.approx(1 - 0.8 / 1001**0.5)
    np.testing.assert_array_equal(bets._stakes(5, 3), bets._stakes(0, 8)[5:])


NULLS = {
    "normal": lambda rng, rows: rng.normal(size=(rows, 3)),
    "ties": lambda rng, rows: np.c_[rng.random(rows) < 0.05, rng.poisson(1, rows), np.zeros(rows)],
    "frame": orders,
}


@pytest.mark.parametrize(
    ("law", "streams"),
    [("ties", 100), *(pytest.param(law, 1000, marks=pytest.mark.slow) for law in NULLS)],
)
def test_false_alarms_with_a_reference_of_100_rows(law, streams, rng):
    monitors = (cj.Monitor(NULLS[law](rng, 100), rng=rng) for _ in range(streams))
    pvalues = np.array([watched(monitor, NULLS[law](rng, 1000), 200).pvalue for monitor in monitors])
    assert all((pvalues <= alpha).sum() <= most_rejections(streams, alpha, 2) for alpha in (0.05, 0.2))


FAULTS = {
    "location": (lambda f, rng: f.assign(items=f["items"] + 2), {"items": ""}),
    "spread": (lambda f, rng: f.assign(tax=f.tax.mean() + 0.1 * (f.tax - f.tax.mean())), {"tax": "narrower"}),
    "new level": (lambda f, rng: f.assign(shop=f.shop.mask(f.index % 10 == 0, "kiosk")), {"shop": "new"}),
    "lost level": (lambda f, rng: f.assign(shop=f.shop.replace("app", "web")), {"shop": "rows of"}),
    "new holes": (lambda f, rng: f.assign(gift=f.gift.astype(object).mask(f.index % 10 == 0)), {"gift": "missing"}),
    "odd cells": (lambda f, rng: f.assign(weight=f.weight.mask(f.index % 10 == 0, "heavy")), {"weight": "missing"}),
    "empty column": (lambda f, rng: f.assign(review=None), {"review": "more missing"}),
    "infinity": (lambda f, rng: f.assign(items=f["items"].mask(f.index % 5 == 0, np.inf)), {"items": "high"}),
    "rounding": (lambda f, rng: f.assign(price=f.price.round(1)), {"price": "more round"}),
    "wording": (lambda f, rng: f.assign(review=f.review.str.replace("time", "late")), {"review": "wording"}),
    "dependence": (lambda f, rng: f.assign(tax=rng.permutation(f.tax)), {"price": "'tax'", "tax": "'price'"}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_a_messy_table_is_found_and_named(fault, rng):
    spoil, expected = FAULTS[fault]
    monitor = cj.Monitor(orders(rng, 900), alpha=1e-3, rng=rng)
    assert not monitor.update(orders(rng, 300, 1000)).alarm
    status = monitor.update(spoil(orders(rng, 300, 2000), rng))
    assert (status.alarm, status.alarm_row) == (True, 600)
    assert set(expected) <= set(status.columns) <= {*expected, "price" if "tax" in expected else ""}
    assert all(words in status.changes[label] for label, words in expected.items())
    assert "'order_id'" in str(monitor)
    assert "'placed'" in str(monitor)


def test_a_dependence_among_many_columns_is_learned(rng):
    """Few of the 435 pairs have a score of their own, and no margin changes."""
    monitor, stream = cj.Monitor(rng.normal(size=(3000, 30)), rng=rng), rng.normal(size=(3000, 30))
    stream[:, 29] = np.abs(stream[:, 29]) * np.sign(stream[:, 7])
    assert set(watched(monitor, stream, 100).columns) == {7, 29}


def test_a_late_change_is_found_nearly_as_soon_as_an_early_one(rng):
    fresh = cj.Monitor(rng.normal(size=(1000, 2)), alpha=1e-3, rng=rng)
    old = copy.deepcopy(fresh)
    assert not old.update(rng.normal(size=(30_000, 2))).alarm
    early, late = (
        np.mean([watched(copy.copy(own), rng.normal([0.6, 0], size=(900, 2)), 10).rows_seen - seen for _ in range(30)])
        for own, seen in ((fresh, 0), (old, 30_000))
    )
    assert late < 2 * early < 300


def test_an_alarm_is_never_withdrawn(rng):
    monitor = cj.Monitor(rng.normal(size=(200, 2)), rng=0)
    first = monitor.update(rng.normal([0, 2], size=(50, 2)))
    statuses = [monitor.update(rng.normal(size=(500, 2))) for _ in range(5)]
    assert all(status.alarm and status.alarm_row == 50 and status.columns[0] == 1 for status in statuses)
    assert statuses[-1].pvalue <= first.pvalue <= 0.05
    assert str(first).startswith("Alarm since row 50 of 50")


@pytest.mark.parametrize("reference", ["series", "shuffled"])
def test_serial_dependence_raises_few_false_alarms_and_hides_no_change(reference, rng):
    alarms = 0
    for _ in range(40):
        rows = series(rng, 4000)
        monitor = cj.Monitor(rows if reference == "series" else rng.normal(size=(500, 2)), rng=rng)
        alarms += watched(monitor, series(rng, 1000), 50).alarm
    assert alarms <= most_rejections(40, 0.05)
    assert watched(monitor, series(rng, 30_000) + np.array([2, 0]), 500).columns[0] == 0
    assert watched(cj.Monitor(rows[:100], independent=True, rng=0), series(rng, 3000, 0.99), 50).alarm


def test_sorted_batches_are_no_change(rng):
    monitor = cj.Monitor(np.sort(rng.normal(size=500)), alpha=1e-3, rng=rng)
    assert not any(monitor.update(np.sort(rng.normal(size=500))).alarm for _ in range(5))


def test_what_was_given_before_counts_once(rng):
    reference, stream = rng.normal(size=(2, 300, 2))
    monitor = cj.Monitor(reference, rng=0)
    monitor.update(stream[:100])
    for batch, words, seen in [
        (stream[:100], "This batch was given before", 100),
        (reference, "This batch was given before", 100),
        (stream[99::-1], "100 rows were given before", 100),
        (stream[50:150], "50 rows were given before", 150),
        (stream[150:200].repeat(2, axis=0), "50 rows are copies", 200),
    ]:
        status = monitor.update(batch)
        assert (status.rows_seen, words in status.notes[0]) == (seen, True)


def test_repeats_that_chance_or_a_stuck_sensor_gives_all_count(rng):
    coins = cj.Monitor(rng.integers(2, size=200), rng=0)
    assert watched(coins, rng.integers(2, size=300), 3).rows_seen == 300
    assert watched(cj.Monitor(rng.normal(size=(200, 2)), rng=0), np.full((200, 2), 0.123), 5).alarm


def test_a_row_or_a_batch_may_come_in_any_form(rng):
    frame = orders(rng, 200).drop(columns="placed")
    monitor, new = cj.Monitor(frame, rng=0), orders(rng, 9, 200).drop(columns="placed")
    forms = (
        new.iloc[0],
        new.iloc[1].to_dict(),
        new[2:4].to_dict("records"),
        new[4:6].iloc[:, ::-1],
        new.iloc[6].tolist(),
    )
    assert [monitor.update(rows).rows_seen for rows in (*forms, new[:0], [])] == [1, 2, 4, 6, 7, 7, 7]
    assert "'extra'" in monitor.update(new[7:].assign(extra=1)).notes[0]
    assert cj.Monitor(rng.normal(size=(50, 3))).update(np.ones(3)).rows_seen == 1
    assert cj.Monitor(rng.normal(size=50)).update(0.5).rows_seen == 1
    assert cj.Monitor(frame.review.tolist()).update("it came late").rows_seen == 1


def test_types_that_mean_the_same_are_no_change(rng):
    def draw():
        return pd.DataFrame({"dose": rng.choice([0.1, 0.7], 2000), "arm": rng.choice(["a", "b"], 2000)})

    monitor = cj.Monitor(draw(), alpha=1e-3, rng=0)
    for types in ({"dose": "float32", "arm": "category"}, {"dose": str, "arm": "string"}, {"dose": "category"}):
        assert not monitor.update(draw().astype(types)).alarm


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda frame: frame.drop(columns="price"), "lacks the columns 'price'"),
        (lambda frame: frame.assign(price=frame.placed), "held numbers in the reference, and now holds dates"),
        (lambda frame: pd.concat([frame, frame.price], axis=1), "several columns named 'price'"),
        (lambda frame: np.ones((5, 2)), "has 9 columns and the batch has 2"),
    ],
)
def test_a_bad_batch_is_refused_and_changes_nothing(spoil, message, rng):
    monitor, batch = cj.Monitor(orders(rng, 60), rng=0), orders(rng, 50, 60)
    with pytest.raises(ValueError, match=message):
        monitor.update(spoil(batch))
    assert monitor.update(batch).rows_seen == 50


@pytest.mark.parametrize(
    ("reference", "options", "message"),
    [
        (np.arange(10.0), {}, "10 rows, and a monitor needs 20"),
        (np.random.default_rng(0).normal(size=50), {"alpha": 0}, "alpha must be"),
        (series(np.random.default_rng(0), 300), {}, "serially dependent"),
        (np.ones((50, 2)), {"columns": [3]}, "which no frame has"),
    ],
)
def test_a_bad_reference_is_refused(reference, options, message):
    with pytest.raises(ValueError, match=message):
        cj.Monitor(reference, **options)


def test_columns_that_are_constant_or_empty_in_the_reference_are_watched():
    monitor = cj.Monitor(pd.DataFrame({"one": np.ones(90), "none": np.nan}), rng=0)
    assert monitor.update(pd.DataFrame({"one": np.full(60, 2.0), "none": "here"})).changes.keys() == {"one", "none"}


@pytest.mark.parametrize(
    ("values", "before", "after"),
    [
        ([51.5074, 51.5081, 51.5102], "float64", "float32"),
        ([0.1], "float32", "float64"),
        ([0.1, 0.2, 0.3], "category", "float32"),
        ([True, False], "bool", str),
        ([True, False], str, "bool"),
    ],
)
def test_ties_survive_a_change_of_type(values, before, after, rng):
    reference, batch = (pd.DataFrame({"a": rng.choice(values, 500)}).astype(kind) for kind in (before, after))
    assert not cj.Monitor(reference, alpha=1e-3, rng=0).update(batch).alarm


def test_sorted_batches_neither_hide_a_change_nor_bias_the_thinning(rng):
    def batch(shift=0):
        return pd.DataFrame({"a": rng.normal(shift, size=500), "shop": rng.choice(list("xyz"), 500)}).sort_values(
            "shop"
        )

    monitor = cj.Monitor(batch(), alpha=1e-3, rng=0)
    assert [monitor.update(batch(shift)).alarm for shift in (0, 0, 0.8)] == [False, False, True]
    monitor = cj.Monitor(series(rng, 6000)[:, 0], alpha=1e-3, rng=0)
    step = monitor._watch.progress.step
    assert not any(monitor.update(np.sort(rng.normal(size=step))).alarm for _ in range(100))
