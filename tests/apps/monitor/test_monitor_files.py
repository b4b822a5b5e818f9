import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import c2st_jax as cj
from c2st_jax.cli import main

STORED = Path(__file__).parents[2] / "fixtures" / "monitor-1.npz"


def table(seed, rows, price=20):
    """The draws are NumPy's plainest, which stay the same from release to release."""
    u = np.random.default_rng(seed).random((5, rows))
    return pd.DataFrame(
        {
            "price": price * u[0],
            "cost": [f"{value:.2f}".replace(".", ",") + " €" for value in 9 * u[0] + u[1]],
            "code": np.array(["007", "010", "x1"])[(3 * u[2]).astype(int)],
            "born": pd.Timestamp("1950-01-01") + pd.to_timedelta((2e4 * u[3]).astype(int), "D"),
            "note": [f"it was {value:.4f} of the usual {'size' if value < 0.5 else 'wait'}" for value in u[4]],
        }
    )


def test_a_loaded_monitor_goes_on_as_the_saved_one_would(tmp_path):
    kept = cj.Monitor(table(0, 300).set_axis(["price", 7, ("a", "b"), "born", "<note>"], axis=1), rng=3)
    for seed, price in enumerate([20, 20, 25, 30, 30], 1):
        kept.save(tmp_path / "state.npz")
        loaded, batch = cj.Monitor.load(tmp_path / "state.npz"), table(seed, 70, price)
        batch.columns = ["price", 7, ("a", "b"), "born", "<note>"]
        assert vars(loaded.update(batch)) == vars(kept.update(batch))
    assert (loaded.status.columns[0], loaded.notes, loaded.seed) == ("price", kept.notes, 3)
    assert "urns/wealth" in np.load(tmp_path / "state.npz", allow_pickle=False)


def test_a_monitor_of_format_1_still_opens_and_works():
    """It has seen `table(1, 100)`, after a reference of `table(0, 150)`."""
    monitor = cj.Monitor.load(STORED)
    assert "given before" in monitor.update(table(1, 100)).notes[0]
    assert not monitor.update(table(2, 2000)).alarm
    status = monitor.update(table(3, 100, price=40))
    assert (status.rows_seen, status.columns[0], monitor.alpha) == (2200, "price", 0.01)


def test_the_state_does_not_grow(tmp_path, rng):
    monitor, sizes = cj.Monitor(rng.normal(size=(100, 2)), alpha=1e-6, rng=0), []
    for rows in (1, 80_000):
        monitor.update(rng.normal(size=(rows, 2)))
        monitor.save(tmp_path / "state.npz")
        sizes.append((tmp_path / "state.npz").stat().st_size)
    assert sizes[1] < sizes[0] + 100


def test_a_save_that_is_cut_short_leaves_the_earlier_file(tmp_path, monkeypatch):
    monitor, path = cj.Monitor(table(0, 60).price, rng=0), tmp_path / "state.npz"
    monitor.save(path)
    before = path.read_bytes()
    monitor.update(table(1, 10).price)

    def killed(descriptor):
        assert path.read_bytes() == before
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", killed)
    with pytest.raises(KeyboardInterrupt):
        monitor.save(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


def test_a_damaged_file_is_named_and_never_misread(tmp_path, rng):
    monitor, path = cj.Monitor(table(0, 60).price, rng=0), tmp_path / "state.npz"
    monitor.save(path)
    whole, expected = path.read_bytes(), vars(monitor.update(table(1, 50, 30).price))
    for size in (0, 100, len(whole) // 2, len(whole) - 30):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="is damaged, or is not a saved monitor"):
            cj.Monitor.load(path)
    refused = 0
    for place in [*rng.integers(len(whole), size=20), *range(0, 900, 23), *range(len(whole) - 2000, len(whole), 31)]:
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        try:
            loaded = cj.Monitor.load(path)
        except ValueError as error:
            refused += "is damaged" in str(error)
        else:  # Some bytes of a zip archive mean nothing.
            assert vars(loaded.update(table(1, 50, 30).price)) == expected
    assert refused > 70


def test_other_files_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="no saved monitor"):
        cj.Monitor.load(tmp_path / "absent.npz")
    with zipfile.ZipFile(tmp_path / "later.npz", "w") as archive:
        archive.writestr("monitor.json", json.dumps({"format": "c2st-jax monitor", "version": 2}))
    with pytest.raises(ValueError, match="format version 2"):
        cj.Monitor.load(tmp_path / "later.npz")


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table(0, 400).to_csv("reference.csv", index=False)

    def run(*arguments):
        return main(["monitor", "state.npz", *arguments]), *capsys.readouterr()

    return run


def test_one_command_line_serves_every_run(command):
    line = "--reference", "reference.csv", "--fail-on-difference", "--json"
    table(1, 200).to_csv("monday.csv", index=False, sep=";", decimal=",")
    table(2, 200).iloc[:, ::-1].rename(columns=str.upper).to_parquet("tuesday.parquet")
    table(3, 200, price=40).to_csv("friday.csv", index=False)
    runs = [command(name, *line) for name in ("monday.csv", "tuesday.parquet", "monday.csv", "friday.csv")]
    printed = [json.loads(out) for _, out, _ in runs]
    assert [status for status, *_ in runs] == [0, 0, 0, 3]
    assert [own["rows_seen"] for own in printed] == [200, 400, 400, 600]
    assert "given before" in printed[2]["notes"][-1]
    assert printed[3]["columns"][0] == "price"
    assert command()[0] == 0
    assert command("--fail-on-difference")[1].startswith("Alarm since row 600 of 600")


def test_a_batch_is_read_as_the_reference_was(command):
    """Alone, these files would read as having numbers for codes, and the last as having no header."""
    rows = table(1, 100)
    rows[rows.code != "x1"][:10].to_csv("digits.csv", index=False)
    rows[:0].to_csv("empty.csv", index=False)
    rows[-1:].to_csv("one.csv", index=False)
    status, out, _ = command("digits.csv", "empty.csv", "one.csv", "--reference", "reference.csv")
    assert (status, out.splitlines()[0]) == (0, "No alarm in 11 rows (p = 1).")
    assert "may differ" not in out


def test_bad_input_saves_nothing(command, monkeypatch):
    assert "start one with --reference" in command()[2]
    command("--reference", "reference.csv")
    before = Path("state.npz").read_bytes()
    table(1, 50).to_csv("good.csv", index=False)
    table(2, 50).drop(columns="price").to_csv("bad.csv", index=False)
    for arguments, words in [
        (("good.csv", "bad.csv"), "bad.csv: The batch lacks the columns 'price'"),
        (("good.csv", "--alpha", "0.01"), "has an alpha of 0.05"),
    ]:
        status, _, err = command(*arguments)
        assert (status, words in err, Path("state.npz").read_bytes()) == (2, True, before)
    update = cj.Monitor.update
    monkeypatch.setattr(cj.Monitor, "update", lambda own, rows: own.save("state.npz") or update(own, rows))
    assert "Another run has changed" in command("good.csv")[2]
