"""`precision=` stops each setting early, and its intervals keep their coverage."""

import numpy as np
import pytest
from scipy import special, stats
from support import count_trials, fewest_rejections, most_rejections, quick_only, study

import c2st_jax as cj
from c2st_jax.cli import main
from c2st_jax.numerics.proportions import clopper_pearson
from c2st_jax.studies import running, stopping

PROBLEM = cj.problems.MeanShift()
OPTIONS = {"n": 30, "sweep": {"shift": [0.0, 0.5, 3.0]}, "precision": 0.05}


def least_coverage(precision, confidence):
    """Follow every sequence of trials to its stop, and add up the chances of those whose interval holds the rate."""

    def log_choose(n, k):
        return special.gammaln(n + 1) - special.gammaln(k + 1) - special.gammaln(n - k + 1)

    rates = np.linspace(0, 0.5, 1201)
    covered, stopped = np.zeros((2, len(rates)))
    running, before = np.ones(1), 0  # This is the share of the sequences with each count that have not stopped.
    for n in stopping.looks(stopping.most_trials(precision)):
        old, counts, reached = np.arange(before + 1), np.arange(n + 1), np.zeros(n + 1)
        for new in range(n - before + 1):
            ways = log_choose(before, old) + log_choose(n - before, new) - log_choose(n, old + new)
            reached[old + new] += running * np.exp(ways)
        stops = stopping.is_precise(counts, n, precision)
        ending = np.flatnonzero(stops & (reached > 0))[:, None]
        chances = stats.binom.pmf(ending, n, rates) * reached[ending]
        low, high = clopper_pearson(ending, n, confidence)
        covered += (chances * ((low <= rates) & (rates <= high))).sum(0)
        stopped += chances.sum(0)
        running, before = np.where(stops, 0, reached), n
        if not running.any():
            break
    np.testing.assert_allclose(stopped, 1)
    return covered.min()


PRECISIONS = [0.005, 0.01, *np.round(np.arange(0.015, 0.2, 0.005), 3).tolist(), 0.3, 0.5]


@pytest.mark.parametrize("precision", quick_only(PRECISIONS, [0.02, 0.05, 0.1]))
def test_the_interval_covers_every_rate_under_stopping(precision):
    assert least_coverage(precision, stopping.CONFIDENCE) >= 0.95


def test_the_usual_interval_would_not():
    assert least_coverage(0.05, 0.95) < 0.95


def test_each_rate_is_precise_and_has_the_trials_of_a_plain_study(monkeypatch):
    ran = count_trials(monkeypatch)
    found = study(PROBLEM, "hotelling", **OPTIONS, keep="rows_used")
    table = found.table
    assert (np.maximum(table.ci_high - table.power, table.power - table.ci_low) <= 0.05).all()
    assert table.trials[2] == 96 < table.trials[0] < table.trials[1] == found.pvalues.shape[1]
    assert sum(ran) == table.trials.sum()  # None ran in vain.
    assert not table.failed.any()
    assert [len(kept["rows_used"]) for kept in found.details] == table.trials.tolist()
    plain = study(PROBLEM, "hotelling", n=30, sweep=OPTIONS["sweep"], trials=found.pvalues.shape[1])
    np.testing.assert_array_equal(found.pvalues, np.where(found.finished, plain.pvalues, np.nan))
    assert str(found).startswith("Rejection rates at alpha = 0.05, to within 0.05 (seed 1)\n")
    assert "except for" in str(found.at_alpha(0.3))
    assert found.summary().failed.item() == 0
    assert found.plot_calibration().axes


def test_a_setting_stops_as_it_would_alone_and_in_any_wave(monkeypatch):
    alone = study(cj.problems.MeanShift(shift=0.0), "hotelling", n=30, precision=0.05)
    monkeypatch.setattr(running, "MOST_LIVE_JOBS", 1)
    together = study(PROBLEM, ["ks", "hotelling"], **OPTIONS).select([3])
    assert alone.table.trials.item() == together.table.trials.item()
    np.testing.assert_array_equal(alone.pvalues[0], together.pvalues[0][together.finished[0]])


def test_trials_are_the_most_to_run():
    with pytest.warns(UserWarning, match="2 of 3 settings stopped at 100 trials.*Raise trials"):
        assert study(PROBLEM, "hotelling", **OPTIONS, trials=100).table.trials.tolist() == [100, 100, 96]


def test_failed_trials_do_not_count_towards_the_precision():
    def fails_at_times(key, x, y):
        return cj.Outcome(statistic=x.sum(), log_pvalue=-9.0, ok=x[0, 0] < 0.5)

    with pytest.warns(RuntimeWarning, match="failed on"):
        row = study(PROBLEM, fails_at_times, n=5, precision=0.02).table.iloc[0]
    assert row.failed > 0
    assert row.ci_low >= 0.98
    with pytest.warns(RuntimeWarning), pytest.warns(UserWarning, match="Some of their trials failed"):
        study(PROBLEM, lambda key, x, y: cj.Outcome(statistic=x.sum(), log_pvalue=np.nan), n=5, precision=0.2)


def test_a_checkpoint_resumes_extends_and_loads(tmp_path, monkeypatch):
    expected, folder = study(PROBLEM, "hotelling", **OPTIONS), tmp_path / "run"
    ran = count_trials(monkeypatch, interrupt_after=300)
    with pytest.raises(KeyboardInterrupt):
        study(PROBLEM, "hotelling", **OPTIONS, checkpoint=folder, workers=1)
    assert "with too few trials" in str(cj.Study.load(folder))
    resumed = study(PROBLEM, "hotelling", **OPTIONS, checkpoint=folder)
    resumed.save(tmp_path / "study.npz")
    study(PROBLEM, "hotelling", **OPTIONS | {"precision": 0.03}, checkpoint=folder)
    ran.clear()
    again = study(PROBLEM, "hotelling", **OPTIONS, checkpoint=folder)  # The folder now holds more trials than needed.
    assert not ran
    for found in (resumed, again, cj.Study.load(folder), cj.Study.load(tmp_path / "study.npz")):
        assert found.table.equals(expected.table)
        np.testing.assert_array_equal(found.pvalues, expected.pvalues)


def test_confirm_keeps_the_precision():
    found = study(PROBLEM, "hotelling", **OPTIONS)
    assert (found.confirm().precision, found.confirm().table.trials[2]) == (0.05, 96)
    assert found.confirm(trials=40).table.trials.tolist() == [40] * 3


@pytest.mark.parametrize(("only_a", "only_b", "both"), [(0.02, 0.02, 0.94), (0.1, 0.1, 0.4), (0.45, 0.01, 0.5)])
def test_compare_keeps_its_coverage_and_its_level(only_a, only_b, both, rng):
    runs, most = 2000, stopping.most_trials(0.05)
    chances = rng.random((runs, most))
    by_a, by_b = chances < both + only_a, (chances < both) | (chances > 1 - only_b)
    pvalues = np.where(np.concatenate([by_a, by_b]), 0.0, 1.0)
    needed = stopping.Stopping(0.05, 0.05).needed(pvalues, np.ones(pvalues.shape, bool), np.zeros(2 * runs))
    pvalues[np.arange(most) >= needed[:, None]] = np.nan
    found = cj.studies.summaries._paired_powers(pvalues[:runs], pvalues[runs:], 0.05)
    np.testing.assert_array_equal(found.pairs, np.minimum(needed[:runs], needed[runs:]))
    covered = (found.ci_low <= only_a - only_b) & (only_a - only_b <= found.ci_high)
    assert covered.sum() >= fewest_rejections(runs, 0.95, 3)
    assert only_a != only_b or (found.pvalue <= 0.05).sum() <= most_rejections(runs, 0.05, 2)


def test_compare_pairs_the_trials_that_both_ran():
    found = study(PROBLEM, ["hotelling", "ks"], **OPTIONS)
    trials = found.table.trials.to_numpy().reshape(2, 3)
    assert found.compare("hotelling", "ks").pairs.tolist() == trials.min(0).tolist()


@pytest.mark.parametrize("precision", [0, 1e-4, 2, "0.02", True])
def test_a_bad_precision_is_refused(precision):
    with pytest.raises(ValueError, match=r"precision must be a number from 0\.0005 to 0\.5"):
        study(PROBLEM, "ks", n=30, precision=precision)


def test_the_command_takes_a_precision(tmp_path, capsys):
    command = f"power --problem mean_shift --set shift=3 --methods hotelling --n 30 --precision 0.05 --out {tmp_path}"
    assert main(command.split()) == 0
    assert "to within 0.05" in capsys.readouterr().out
