"""A long compilation says so, and a short one does not."""

import sys
import time

import pytest
from support import study

import c2st_jax as cj
from c2st_jax.engine import programs, progress


def own(key, x, y):
    return cj.Outcome(statistic=x.sum(), log_pvalue=-1.0)


@pytest.fixture
def slow_compiler(monkeypatch):
    """Compiling lasts until the bar has had many turns to speak."""
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(progress, "_TICK_SECONDS", 0.01)
    monkeypatch.setattr(programs, "_live", {})
    build = programs.Program.build
    monkeypatch.setattr(programs.Program, "build", lambda *given: time.sleep(0.4) or build(*given))


@pytest.mark.parametrize("shown", [True, False])
def test_the_bar_of_a_study_says_compiling_and_then_stops(shown, slow_compiler, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    study(cj.problems.MeanShift(), own, n=9, trials=3, progress=shown)
    said = capsys.readouterr().err
    assert ("compiling for" in said) == shown == bool(said)
    assert "compiling" not in said.split("\r")[-1]


@pytest.mark.parametrize("in_a_terminal", [True, False])
def test_a_call_with_no_bar_gets_one_only_where_someone_watches(in_a_terminal, slow_compiler, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: in_a_terminal)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    cj.two_sample_test(range(9), range(9, 18), own)
    said = capsys.readouterr().err
    assert ("compiling for" in said) == in_a_terminal == bool(said)
    assert not said.rstrip("\r").split("\r")[-1].strip()  # The line is wiped.


def test_a_short_compilation_says_nothing(slow_compiler, capsys, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 600.0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    cj.two_sample_test(range(9), range(9, 18), own)
    assert not capsys.readouterr().err


def test_short_compilations_add_up(capsys, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.3)
    with progress.progress_bar(True, 1, mininterval=0):
        for _ in range(4):
            with progress.announcing_compilation():
                time.sleep(0.15)
    assert "compiling for" in capsys.readouterr().err


def test_a_closed_stream_of_errors_stops_no_call(monkeypatch, tmp_path):
    with (tmp_path / "errors").open("w") as stream:
        monkeypatch.setattr(sys, "stderr", stream)
    assert cj.two_sample_test(range(9), range(9, 18), own).ok
