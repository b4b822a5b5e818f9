"""Which columns an explanation names, and in what words. The scan is the same for every method."""

import numpy as np
import pandas as pd
import pytest
from support import fewest_rejections, most_rejections, quick_only

import c2st_jax as cj
from c2st_jax.data.encoder import columns_of
from c2st_jax.data.samples import as_samples
from c2st_jax.explain.scan import find_changes
from c2st_jax.explain.wording import tabulate

pytestmark = pytest.mark.filterwarnings("ignore:column .* (constant|timestamp)", "error::RuntimeWarning")


def scan(x, y, **options):
    samples = as_samples(x, y, independent=True, keeps_all=True, **options)
    columns = columns_of(np.concatenate([samples.x, samples.y]), len(samples.x), samples.sources, samples.encoder)
    return tabulate(find_changes(columns, np.random.default_rng(0), samples.design.group))[0]


def people(rng, rows=600, west=0.1):
    regions = rng.choice(["east", "north", "west"], rows, p=[0.7 - west, 0.3, west])
    numbers = {"income": rng.lognormal(10, 0.5, rows), "age": rng.normal(40, 10, rows).round()}
    numbers |= {"score": rng.normal(size=rows), "height": rng.normal(170, 9, rows), "visits": rng.poisson(3, rows)}
    others = {"region": regions, "plan": rng.choice(["free", "paid"], rows), "member": rng.random(rows) < 0.3}
    return pd.DataFrame(numbers | others)


@pytest.mark.parametrize("name", quick_only(["auto", "c2st_nn", "hotelling"], ["hotelling"]))
def test_redundant_blatant_columns_all_come_first(name, rng):
    x, y = rng.normal(size=(2, 200, 10))
    x[:, 7:], y[:, 7:] = 0, 1
    features = cj.two_sample_test(x, y, name, columns=range(10), rng=0).explain().features
    assert features.feature[:3].tolist() == [7, 8, 9]
    assert features.importance[:3].min() > 0.95 > 0.2 > features.importance[3]
    assert features.loc[0, ["median_x", "median_y", "iqr_x", "missing_y"]].tolist() == [0, 1, 0, 0]


def test_a_large_change_hides_no_other(rng):
    x, y = people(rng), people(rng, west=0.31)
    y = y.assign(income=100 * y.income, age=y.age + 5)
    features = scan(x, y).set_index("feature")
    assert set(features.index[:3]) == {"income", "age", "region"}
    assert features.changed[:3].all()
    before, after = (frame.age.quantile(0.5, "lower") for frame in (x, y))
    assert features.change["age"] == f"median rose from {before:g} to {after:g}"
    shares = [f"{100 * (frame.region == 'west').mean():.2g}%" for frame in (x, y)]
    assert features.change["region"].startswith(f"west rose from {shares[0]} to {shares[1]}")
    assert features.after["region"].startswith(f"west {shares[1]}")
    assert features.median_y["income"] == y.income.quantile(0.5, "lower")


@pytest.mark.parametrize("name", quick_only(["auto", "hotelling"], ["hotelling"]))
def test_the_map_shows_the_segment_that_the_text_names(name, rng):
    x, y = people(rng, west=0.2), people(rng, west=0.2)
    y.loc[y.region == "west", "score"] += 2
    found = cj.two_sample_test(x, y, name, rng=0).explain()
    assert found.features.feature[:2].tolist() == ["score", "region"]
    assert "where region is west, median rose" in found.features.change[0]
    for ax in (found.plot_map().axes[0], found.plot().axes[1]):
        assert [label.get_text() for label in ax.get_xticklabels()] == ["east", "north", "west"]
        middles = [box.get_path().vertices[:4, 1].mean() for box in ax.patches]
        np.testing.assert_allclose(middles, [0, 0, 0, 0, 0, 2], atol=0.4)
        assert [text.get_text() for text in ax.get_legend().get_texts()] == ["x", "y"]
        assert ax.patches[-1].get_facecolor()[0] > ax.patches[-1].get_facecolor()[2]  # y is red


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda z, u: z - 1, r"median fell from \S+ to -\S+$"),
        (lambda z, u: 2 * z, "interquartile range rose"),
        (lambda z, u: np.where(u < 0.1, np.nan, z), r"missing values rose from 0% to \S+%$"),
        (lambda z, u: np.where(np.arange(1000) < 40, 0, z), "the value 0 rose from 0% to 4%$"),
        (lambda z, u: np.round(z, 1), "values that repeat exactly rose from 0%"),
        (lambda z, u: z + 50 * (np.arange(1000) < 25), "or more rose from"),
        (lambda z, u: z * np.nan, "missing values rose from 0% to 100%$"),
    ],
)
def test_each_fault_has_its_own_words(change, words, rng):
    x, y = (pd.DataFrame(rng.normal(size=(1000, 4)), columns=list("abcd")) for _ in "xy")
    features = scan(x, y.assign(c=change(y.c, rng.random(1000))))
    assert features.feature[0] == "c"
    assert features.change.str.contains(words)[0], features.change[0]
    assert features.change.str.len().min() > 0


def test_values_are_told_in_the_columns_own_units():
    def frame(step):
        days = pd.to_timedelta(np.arange(101) + 50 * step, "D")
        return pd.DataFrame(
            {
                "day": pd.Timestamp("2024-01-01") + days,
                "wait": days / 24,
                "pause": days / 1440,
                "local": pd.Timestamp("2024-01-01", tz="Asia/Tokyo") + days,
                "edition": 2023 + step,
                "fixed": 0.0,
                "wide": 2**60 + np.arange(101) // 2 + 30 * step,
                "year": 2019 + np.arange(101) / 100 + 0.4 * step,
                "flag": np.arange(101) < 20 + 50 * step,
                "size": pd.Categorical.from_codes(np.arange(101) // 60 + step, ["S", "M", "L"], ordered=True),
            }
        )

    words = scan(frame(0), frame(1)).set_index("feature").change.str.split(";").str[0]
    assert words["day"] == "median rose from 2024-02-20 to 2024-04-10"
    assert words["wait"] == "median rose from 2.08 days to 4.17 days"
    assert words["pause"] == "median rose from 0:50:00 to 1:40:00"
    assert words["local"] == words["day"]
    assert words["edition"] == "the value 2,023 fell from 100% to 0%"
    assert words["fixed"] == "no clear change"
    assert words["year"] == "median rose from 2,019.5 to 2,019.9"
    assert words["wide"] == f"median rose from {2**60 + 25:,} to {2**60 + 55:,}"
    assert words["flag"] == "True rose from 20% to 69%"
    assert words["size"] in ("median rose from S to M", "the value S fell from 59% to 0%")


def correlated(rng, rows, correlation=0.9):
    return np.sqrt(correlation) * rng.normal(size=(rows, 1)) + np.sqrt(1 - correlation) * rng.normal(size=(rows, 6))


def shuffle_one(y, rng):
    y[:, 2] = rng.permutation(y[:, 2])
    return {2}


def nudge_one(y, rng):
    y[:, 4] += 0.17
    return {4}


def correlate(y, rng):
    y[:, 7] = 0.4 * y[:, 6] + np.sqrt(0.84) * y[:, 7]
    y[:, 0] += 20
    return {0, 6, 7}


def tie_signs(y, rng):
    y[:, 8] = np.abs(y[:, 8]) * np.sign(y[:, 6] * y[:, 7])
    return {6, 7, 8}


@pytest.mark.parametrize("plant", [shuffle_one, nudge_one, correlate, tie_signs])
def test_changes_of_dependence_rank_first(plant, rng):
    right = 0
    for _ in range(40):
        x, y = (np.c_[correlated(rng, 500), rng.normal(size=(500, 4))] for _ in "xy")
        changed = plant(y, rng)
        right += set(scan(x, y).feature[: len(changed)]) == changed
    assert right >= fewest_rejections(40, 0.95, 4)


def counts(rng, rows):
    return rng.poisson(0.1 * np.exp(correlated(rng, rows)))


def holed(rng, rows):
    return pd.DataFrame(correlated(rng, rows)).mask(rng.random((rows, 6)) < [0, 0, 0.3, 0.5, 0.8, 0.95])


def test_the_neighbour_of_shifted_columns_is_not_blamed(rng):
    def chain():
        rows = rng.normal(size=(400, 8))
        for j in range(1, 8):
            rows[:, j] = 0.98 * rows[:, j - 1] + 0.2 * rows[:, j]
        return rows

    blamed = sum(
        scan(chain(), chain() + 0.3 * (np.arange(8) < 3)).query("feature == 3").changed.item() for _ in range(40)
    )
    assert blamed <= most_rejections(40, 0.15)


@pytest.mark.costly
@pytest.mark.parametrize("law", [people, correlated, counts, holed])
def test_one_law_rarely_has_a_changed_column(law, rng):
    named = sum(scan(law(rng, 400), law(rng, 100)).changed.any() for _ in range(100))
    assert named <= most_rejections(100, 0.05, 4)


def test_new_holes_are_no_change_of_correlation(rng):
    x, y = (pd.DataFrame(correlated(rng, 5000)) for _ in "xy")
    y.loc[:2499, 0] = np.nan
    features = scan(x, y)
    assert (features.feature[0], features.change[0]) == (0, "missing values rose from 0% to 50%")


def test_rare_values_are_not_named_by_their_groups(rng):
    x, y = (pd.DataFrame({"user": [f"u{i}" for i in rng.integers(first, first + 900, 6000)]}) for first in (0, 450))
    assert "group" not in " ".join(scan(x, y).loc[0, ["change", "before", "after"]])


def test_groups_with_their_own_slopes_are_no_change(rng):
    def sample():
        a = rng.normal(size=600)
        return np.c_[a, rng.normal(size=30).repeat(20) * a + 0.3 * rng.normal(size=600)]

    labels = np.arange(600) // 20, 30 + np.arange(600) // 20
    assert sum(scan(sample(), sample(), groups=labels).changed.any() for _ in range(40)) <= most_rejections(40, 0.05)


def test_repeated_rows_count_once(rng):
    labels = np.arange(600) // 20, 30 + np.arange(600) // 20

    def named(**options):
        pairs = (np.repeat(rng.normal(size=(2, 30, 3)), 20, axis=1) for _ in range(30))
        return sum(scan(*pair, **options).changed.any() for pair in pairs)

    assert named(groups=labels) <= most_rejections(30, 0.05) < named()


@pytest.mark.slow
def test_the_witness_is_asked_when_the_scan_finds_nothing(rng):
    x, y = rng.choice([-1.0, 1.0], size=(2, 2000, 6))
    y[:, 3] = y[:, :3].prod(1)
    features = cj.c2st(x, y, rng=0).explain().features
    assert set(features.feature[features.changed]) == {0, 1, 2, 3}


def test_a_thousand_columns_score_no_row_more_than_once_a_fold(rng):
    scored = []

    class Means:
        def fit(self, rows, labels):
            self.gap = rows[labels == 1].mean(0) - rows[labels == 0].mean(0)

        def decision_function(self, rows):
            scored.append(len(rows))
            return rows @ self.gap

    x, y = rng.normal(size=(2, 500, 1000))
    y[:, 77] *= 1.6
    y[:, 500] += 0.6
    result = cj.c2st(x, y, Means(), rng=0)
    scored.clear()
    assert set(result.explain().features.feature[:2]) == {77, 500}
    assert sum(scored) <= 5 * 1000


def test_a_messy_table_is_described_and_drawn(rng):
    def frame(step):
        return pd.DataFrame(
            {
                "empty": np.nan,
                "constant": 1.0,
                ("a", 1): pd.array(rng.poisson(20 + 9 * step, 200), "Int64"),
                "city": rng.choice([f"$c_{i}$" for i in range(40 - 30 * step)], 200),
                "gone": np.nan if step else rng.normal(size=200),
                "huge": rng.normal(size=200) * 1e30 ** (1 + step),
            }
        )

    found = cj.two_sample_test(frame(0), frame(1), "hotelling", rng=0).explain()
    assert set(found.features.feature[found.features.changed]) == {("a", 1), "city", "gone", "huge"}
    assert found.features.set_index("feature").after["gone"] == "100% missing"
    for figure in (found.plot(), found.plot_map(["city", "gone"]), found.plot_map(["gone", "huge"])):
        figure.canvas.draw()
