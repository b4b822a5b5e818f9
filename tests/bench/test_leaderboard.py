"""The leaderboard's tables follow from its counts, and every method has its line."""

import pandas as pd
import pytest

import c2st_jax as cj
from bench import leaderboard
from bench.runner import EVIDENCE

COUNTS = pd.read_csv(EVIDENCE / "leaderboard.csv")


def test_every_method_is_listed_at_its_present_revision():
    revisions = {name: {cj.methods.by_name(name).revision} for name in cj.methods.NAMES}
    assert COUNTS.groupby("method").revision.agg(set).to_dict() == revisions


def test_a_method_that_skips_a_setting_gets_no_mean_and_the_best_is_bold(monkeypatch):
    monkeypatch.setattr(leaderboard, "sampled", lambda suite: [0, 1])
    rates = [("auto", "blob", 2), ("auto", "blob", 4), ("me", "blob", 1), ("me", "blob", 2), ("ks", "blob", 9)]
    counts = pd.DataFrame(rates, columns=["method", "suite", "rejections"]).assign(trials=10)
    entries = {row["Method"]: row["`blob`"] for row in leaderboard.power_rows(counts)}
    assert entries == {"`auto`": "**0.30**†", "`me`": "0.15", "`ks`": ""}


@pytest.mark.parametrize(("rejections", "verdict"), [(60, "no"), (90, "yes")])
def test_a_level_is_too_high_only_beyond_chance(rejections, verdict):
    nulls = pd.DataFrame({"method": "me", "trials": 1000, "failed": 0, "rejections": [50, rejections]})
    assert leaderboard.level_row(nulls)["Too high"] == verdict


def test_only_a_revised_method_is_run_again():
    class Run:
        def cell(self, *_, key):
            raise TimeoutError(key)

    assert leaderboard.counts_of(Run(), "me", 10, COUNTS).equals(COUNTS[COUNTS.method == "me"])
    with pytest.raises(TimeoutError):
        leaderboard.counts_of(Run(), "me", 10, COUNTS.assign(revision=0))
