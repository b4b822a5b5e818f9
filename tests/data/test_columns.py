"""Columns are read as what they mean, and those that only keep the books are left out."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from support import holds_level

import c2st_jax as cj
from c2st_jax.data.samples import as_samples

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("notes")]

DRAWS = np.random.default_rng(0)
SHUFFLED = DRAWS.permutation(200)
HOURS = pd.date_range("2024-01-01", periods=200, freq="h")
BOOKKEEPING = {
    "row": np.arange(200),
    "restarting": np.r_[0:120, 0:80],
    "shuffled": SHUFFLED,
    "wide": 2**62 + np.arange(200),
    "order": 10_000 + np.cumsum(DRAWS.random(200) < 0.6),
    "elapsed": np.arange(200) / 10,
    "epoch": 1.7e9 + DRAWS.exponential(60, 200).cumsum(),
    "placed": HOURS,
    "placed, shuffled": HOURS[np.r_[DRAWS.permutation(120), 120 + DRAWS.permutation(80)]],
    "placed, as text": HOURS.strftime("%Y-%m-%d %H:%M"),
    "user": [f"user-{i}" for i in SHUFFLED],
    "hash": [DRAWS.bytes(8).hex() for _ in range(200)],
    "order_id": SHUFFLED * 977,
    "customerId": np.r_[DRAWS.integers(50, size=120), DRAWS.integers(50, 90, size=80)],
    "step size": np.repeat([0.31, 0.3, 0.27], [60, 60, 80]),
    "version": np.repeat(["old", "new"], [120, 80]),
}


def column(values):
    return pd.DataFrame({"a": values})


def encoded(x, y):
    return as_samples(column(x), column(y), independent=True)


@pytest.mark.parametrize("name", BOOKKEEPING)
def test_bookkeeping_is_left_out_unless_it_is_asked_for_or_alone(name, rng, notes):
    rows = pd.DataFrame({"v": rng.normal(size=200), name: BOOKKEEPING[name]})
    x, y = rows[:120], rows[120:]
    assert as_samples(x, y).sources == ["v"]
    assert notes[-1].startswith(f"Column {name!r} was left out as a")
    assert name in as_samples(x, y, columns=["v", name], independent=True).sources
    assert set(as_samples(x, y, exclude="v", independent=True).sources) == {name}


@pytest.mark.parametrize("name", ["row", "shuffled", "order", "elapsed", "epoch", "step size"])
def test_so_it_is_in_arrays(name, rng):
    rows = np.c_[BOOKKEEPING[name], rng.normal(size=200)]
    assert as_samples(rows[:120], rows[120:]).sources == [1]
    assert cj.batch_test(rows[None, :120], rows[None, 120:], "hotelling", rng=0).notes[-1].startswith("Column 0 was")


def test_data_are_not_taken_for_bookkeeping(rng):
    def sample(shift):
        return pd.DataFrame(
            {
                "reaction_time": np.sort(rng.normal(size=100)),
                "far": np.sort(rng.normal(shift, size=100)),
                "far counts": np.sort(rng.poisson(20 + 2 * shift, size=100)),
                "price": np.sort(rng.integers(10**7, size=100)),
                "age": np.sort(rng.integers(18, 90, size=100)),
                "born": pd.to_datetime(rng.integers(10**9, size=100), unit="s"),
                "store_id": rng.integers(40, size=100),
                "stuck": rng.normal(size=100) * (shift == 0),
                "rare flag": np.arange(100) == 99 - shift,
            }
        )

    assert as_samples(sample(0), sample(100)).x.shape == (100, 9)


@pytest.mark.parametrize("written", ["{:.2f}", " {:,.2f} ", "${:,.2f}", "{:.2f} kg", "{:.2f}%", "comma"])
def test_numbers_held_as_text_are_numbers(written, rng):
    x, y = rng.normal(1000, 300, (2, 60)).round(2)
    text = [f"{value:.2f}".replace(".", ",") if written == "comma" else written.format(value) for value in x]
    assert_allclose(encoded(text, y).x[:, 0], x)


@pytest.mark.parametrize("written", ["%Y-%m-%d", "%d/%m/%Y", "%b %d, %Y"])
def test_dates_held_as_text_are_dates_despite_a_few_odd_cells(written, notes):
    days = pd.Series(pd.Timestamp("2024-01-01") + pd.to_timedelta(SHUFFLED, "D"))
    samples = encoded(days.dt.strftime(written).mask(days.index == 7, "unknown"), days.mask(days.index == 7))
    assert samples.features == ["a", "a is missing"]
    assert_array_equal(samples.x, samples.y)
    assert notes == ["The text in column 'a' was read as dates, and its cell 'unknown' counts as missing."]


def test_codes_stay_categories_and_digits_match_them():
    assert encoded(["1", "2", "3+"] * 5, [1, 2.0] * 5).features == ["a=1", "a=2", "a=3+"]
    assert encoded(["007", "7"] * 5, ["007"] * 5).features == ["a=007", "a=7"]
    assert encoded(["1 year", "2 years", "< 1 year"] * 5, ["1 year"] * 5).x.shape[1] == 3


def test_a_blatant_shift_in_text_is_found_explained_and_scored(rng):
    x, y = (column([f"{value:.4f}" for value in rng.normal(mean, 10, 60)]) for mean in (100, 200))
    result = cj.two_sample_test(x, y, rng=0)
    assert result.pvalue == 0.001
    explanation = result.explain()
    assert explanation.features.change[0].startswith("median rose")
    assert np.diff(explanation.witness(column(["100", "200"]))) > 0


@pytest.mark.parametrize("form", [np.asarray, pd.DataFrame])
@pytest.mark.parametrize("nan_policy", ["raise", "omit"])
def test_infinity_is_a_value(form, nan_policy, rng):
    x, y = rng.normal(size=(2, 60))
    x[::2], y[5] = np.inf, -np.inf
    result = cj.two_sample_test(form(x), form(y), "ks", nan_policy=nan_policy, independent=True, permutations=9999)
    assert result.statistic == pytest.approx(stats.ks_2samp(x, y).statistic)
    assert result.pvalue < 0.001
    assert result.details["rows_omitted"] == (0, 0)
    assert cj.batch_test(x[None], y[None], "ks", independent=True).statistic == pytest.approx(result.statistic)


def test_values_that_went_through_float32_unseen_have_one_precision(rng):
    x = rng.choice([0.1, 0.2, 0.3], 50)
    samples = as_samples(np.float64(np.float32(x)), x)
    assert_array_equal(samples.x, samples.y)


@pytest.mark.parametrize("name", ["me", "c2st_nn"])
def test_a_shift_is_found_under_tails_far_heavier_than_a_cauchys(name, rng):
    x, y = rng.standard_t(0.2, (2, 400, 3))
    assert cj.two_sample_test(x, y + np.array([100, 0, 0]), name, rng=0).pvalue < 1e-6


def test_a_file_of_digits_only_has_not_changed_its_type(rng):
    def rooms(shares):
        return pd.read_csv(io.StringIO("\n".join(["rooms", *rng.choice(["1", "2", "3+"], 300, p=shares)])))

    report = cj.drift_report(rooms([0.59, 0.4, 0.01]), [rooms([0.6, 0.4, 0])], alpha=0.002, rng=0)
    assert report.drifted is False


def test_measurements_that_lie_apart_are_not_bookkeeping(rng):
    def sample(shift):
        return pd.DataFrame(
            {
                "v": rng.normal(size=60),
                "response_time": np.sort(rng.normal(300 + 500 * shift, 20, 60)),
                "salary": np.sort(rng.integers(30_000, 40_000, 60)) + 50_000 * shift,
                "birth_date": pd.to_datetime(rng.integers(300, size=60) + 9000 * shift, unit="D"),
                "built": pd.to_datetime(rng.integers(5000, size=60) + 9000 * shift, unit="D"),
                "page": [f"https://example.org/{shift}/{i}" for i in rng.permutation(60)],
            }
        )

    assert set(as_samples(sample(0), sample(1), independent=True).sources) == set(sample(0))


def test_a_setting_stays_beside_columns_that_do_not_vary():
    x, y = (pd.DataFrame({"site": ["A"] * 30, "passed": passed}) for passed in (0, 1))
    assert cj.two_sample_test(x, y, rng=0).pvalue == 0.001


@pytest.mark.parametrize("form", [pd.DataFrame, lambda columns: np.column_stack(list(columns.values()))])
def test_unix_times_are_left_out_when_they_are_out_of_order(form, rng):
    x, y = ({"v": rng.normal(size=80), "at": rng.uniform(start, start + 9e4, 80)} for start in (1.7e9, 1.701e9))
    assert as_samples(form(x), form(y)).x.shape == (80, 1)


def test_bounds_and_a_common_word_leave_numbers_numbers(rng):
    x = rng.uniform(1, 9, 100).round(2)
    assert_allclose(encoded(["<0.5", *map(str, x[1:])], x).x[:, 0], [0.5, *x[1:]])
    mostly_unknown = [str(value) if i % 3 == 0 else "unknown" for i, value in enumerate(x)]
    assert encoded(mostly_unknown, mostly_unknown[::-1]).features == ["a", "a is missing"]


@pytest.mark.parametrize("written", ["%d/%m/%Y %H:%M", "%m/%d/%Y %H:%M", "%a, %d %b %Y %H:%M"])
def test_the_times_of_a_few_days_are_read_whichever_comes_first(written):
    hours = pd.Series(HOURS[SHUFFLED])
    samples = encoded(hours.dt.strftime(written), hours)
    assert_array_equal(samples.x, samples.y)


@pytest.mark.chooses_runner
def test_an_id_whose_rows_are_alike_is_taken_for_groups(rng):
    def visits(first):
        patient = rng.permutation(np.arange(120) // 6)
        return pd.DataFrame({"patient_id": patient + first, "v": rng.normal(rng.normal(size=20)[patient], 0.5)})

    results = [cj.two_sample_test(visits(0), visits(20), "hotelling", permutations=99, rng=rng) for _ in range(150)]
    assert all("taken as a group" in result.notes[1] for result in results)
    assert holds_level([result.pvalue for result in results])
