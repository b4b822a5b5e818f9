import json

import numpy as np
import pandas as pd
import pytest
from support import shifted_pair

import c2st_jax as cj
from c2st_jax.apps import figure1
from c2st_jax.cli import main


@pytest.fixture
def c2st(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        return main([*map(str, arguments), "--no-cache"]), *capsys.readouterr()

    return run


@pytest.fixture
def frames(rng):
    return [pd.DataFrame(rows, columns=["=cmd()", "b"]) for rows in shifted_pair(rng, "hotelling", shift=0.4)]


@pytest.mark.parametrize("choice", [("--exclude", "At"), ("--columns", "b")])
def test_a_column_that_is_left_out_is_never_judged(choice, frames, c2st):
    for name, frame in zip("xy", frames, strict=True):
        frame[["b"]].assign(at="18.00.00").to_csv(f"{name}.csv", index=False)
    test = "test", "x.csv", "y.csv", "--method", "ks"
    assert "no valid date" in c2st(*test)[2]
    assert c2st(*test, *choice)[0] == 0
    assert c2st("power", "--data", "x.csv", "y.csv", "--methods", "ks", "--n", 20, "--trials", 4, *choice)[0] == 0


WRITERS = {
    "npy": lambda frame, path: np.save(path, frame.to_numpy()),
    "npz": lambda frame, path: np.savez(path, frame.to_numpy()),
    "csv": lambda frame, path: frame.to_csv(path, index=False, sep=";", decimal=",", encoding="utf-16"),
    "csv.gz": lambda frame, path: frame.to_csv(path, index=False, header=False),
    "tsv.bz2": lambda frame, path: frame.to_csv(path, sep="\t"),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "xlsx": lambda frame, path: frame.set_axis(["a", "b"], axis=1).to_excel(path, index=False),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_every_format_gives_the_librarys_result(suffix, frames, c2st):
    for name, frame in zip("ab", frames, strict=True):
        WRITERS[suffix](frame, f"{name}.{suffix}")
    status, out, err = c2st("test", f"a.{suffix}", f"b.{suffix}", "--method", "hotelling", "--json", "--seed", 3)
    expected, printed = cj.two_sample_test(*frames, "hotelling", rng=3), json.loads(out)
    assert (status, err) == (0, "")
    assert (printed["statistic"], printed["pvalue"]) == pytest.approx((expected.statistic, expected.pvalue))


def test_one_file_by_a_column_with_an_explanation(frames, c2st, tmp_path):
    table = pd.concat([frame.assign(Arm=arm, site="k") for frame, arm in zip(frames, ("old", "test"), strict=True)])
    table.to_csv("all.csv", index=False)
    status, out, _ = c2st(
        "test", "all.csv", "--by", "arm", "--exclude", "site", "--method", "hotelling", "--out", "why"
    )
    assert status == 0
    assert out.startswith(f"x is Arm = old; y is Arm = test.\n{cj.two_sample_test(*frames, 'hotelling', rng=0)}")
    assert "'=cmd()" in (tmp_path / "why/features.csv").read_text()
    assert len(pd.read_csv("why/rows.csv")) == 110
    assert (tmp_path / "why/explanation.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.csv", "Give two files"),
        ("a.csv gone.csv", "gone.csv"),
        ("a.csv --by b", "has only 1 rows"),
        ("a.csv a.csv --paired --method ks", "ks cannot test pairs"),
        ("a.csv a.csv --paired --strata b", "Drop --strata"),
        ("a.csv a.csv --pair-by unit", "unit"),
        ("a.csv --by nothing", "nothing"),
        ("a.csv a.csv --method mw", "Unknown method 'mw'"),
        ("a.csv a.csv --method ks", "compares one feature"),
        ("a.csv a.csv --set epoch=3 --method c2st_nn", "Did you mean 'epochs'"),
        ("a.csv a.csv --seed -1", "--seed must be >= 0"),
        ("holes.npy holes.npy", "Use --nan-policy omit"),
        ("pickled.npy pickled.npy", "pickled.npy"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(arguments, message, frames, c2st):
    frames[0].to_csv("a.csv", index=False)
    np.save("holes.npy", [1, np.nan, 2, 3, 4, 5])
    np.save("pickled.npy", np.array([{}] * 9))
    status, out, err = c2st("test", *arguments.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_higgs_signal_differs_from_background(data_folder, c2st):
    printed = json.loads(c2st("test", data_folder / "higgs/higgs_7500.csv.gz", "--by", 0, "--json")[1])
    assert (printed["n"], printed["m"]) == (3512, 3988)
    assert printed["pvalue"] <= 0.001


def test_two_posteriors_differ(data_folder, c2st):
    files = (data_folder / f"sbibm/two_moons/num_observation_{i}/reference_posterior_samples.csv.bz2" for i in (1, 2))
    assert json.loads(c2st("test", *files, "--json")[1])["pvalue"] <= 0.001


def test_figure1_writes_a_plot_and_a_table(c2st, tmp_path, monkeypatch):
    points = figure1.paper_points()
    assert len(points) == 180
    few = points[points.test == "mmd_linear"].groupby("panel").tail(1)
    monkeypatch.setattr(figure1, "paper_points", lambda: few)
    assert c2st("figure1", "--trials", 30, "--out", "figure")[0] == 0
    table = pd.read_csv("figure/figure1.csv")
    expected = cj.power(cj.problems.Sinusoid(), "mmd_linear", n=2000, trials=30, rng=0, progress=False).table
    assert table.panel.tolist() == list("abcdef")
    assert table.paper_rejection_rate.tolist() == few.paper_rejection_rate.tolist()
    assert table.rejection_rate[3] == pytest.approx(expected.power.item(), abs=1e-5)
    assert (tmp_path / "figure/figure1.png").read_bytes().startswith(b"\x89PNG")


def test_a_pipeline_can_ask_for_the_verdict(rng, c2st):
    x = rng.normal(size=(60, 2))
    np.save("x", x), np.save("near", x[:50, ::-1]), np.save("far", rng.normal(3, size=(50, 2)))
    test = "test", "x.npy", "--method", "hotelling"
    for name, reject in (("near.npy", False), ("far.npy", True)):
        status, out, _ = c2st(*test[:2], name, *test[2:], "--json", "--alpha", 0.001)
        assert (status, json.loads(out)["reject"], json.loads(out)["alpha"]) == (0, reject, 0.001)
        status, out, _ = c2st(*test[:2], name, *test[2:], "--fail-on-difference", "--alpha", 0.001)
        assert status == 3 * reject
        assert "at the 0.1% level" in out
    assert c2st("test", "x.npy", "far.npy", "--alpha", 5)[0] == 2


def test_a_small_alpha_never_passes_for_want_of_permutations(rng, c2st):
    np.save("x", rng.normal(size=(60, 2))), np.save("y", rng.normal(3, size=(50, 2)))
    test = "test", "x.npy", "y.npy", "--method", "energy", "--alpha", 0.0005, "--fail-on-difference"
    assert c2st(*test)[0] == 3
    status, _, error = c2st(*test, "--set", "permutations=999")
    assert status == 1
    assert "can never reject at 0.0005" in error


@pytest.fixture
def visits(rng):
    """Each of 60 patients, in three regions, before and after."""
    before = pd.DataFrame({"id": range(60), "region": [*"abc"] * 20, "weight": rng.normal(80, 15, 60).round(1)})
    after = before.assign(weight=(before.weight + rng.normal(-0.3, 1, 60)).round(1))
    return before, after


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--paired --columns weight", {"paired": True, "columns": "weight"}),
        ("--pair-by ID --columns weight", {"paired": "id", "columns": "weight"}),
        ("--strata region --columns weight", {"strata": "region", "columns": "weight"}),
        ("--strata id,region", {"strata": ["id", "region"]}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*paired=True")
def test_pairs_and_strata_give_the_librarys_result(flags, options, visits, c2st):
    for name, frame in zip("ab", visits, strict=True):
        frame.to_csv(f"{name}.csv", index=False)
    pd.concat([visits[0].assign(visit=1), visits[1].assign(visit=2)]).to_csv("long.csv", index=False)
    expected = cj.two_sample_test(*visits, "hotelling", rng=0, **options)
    for files in ("a.csv b.csv", "long.csv --by visit"):
        printed = json.loads(c2st("test", *files.split(), *flags.split(), "--method", "hotelling", "--json")[1])
        assert (printed["statistic"], printed["pvalue"]) == pytest.approx((expected.statistic, expected.pvalue))


def test_files_that_look_paired_name_the_flag(visits, c2st):
    for name, frame in zip("ab", visits, strict=True):
        frame[["weight"]].to_csv(f"{name}.csv", index=False)
    assert "pass --paired." in c2st("test", "a.csv", "b.csv", "--method", "hotelling")[2]


def test_a_column_with_three_values(visits, c2st, tmp_path):
    table = visits[0].assign(weight=lambda t: t.weight + 40 * (t.region == "b"), height=np.arange(60) % 7)
    table.to_csv("sites.csv", index=False)
    test = "test", "sites.csv", "--by", "region", "--exclude", "id", "--method", "hotelling"
    status, out, _ = c2st(*test, "--fail-on-difference", "--out", "why")
    assert status == 3
    assert "3 samples of 60 rows" in out
    assert "Holm" in out
    assert pd.read_csv("why/features.csv").loc[0, ["feature", "sample"]].tolist() == ["weight", "region = b"]
    printed = json.loads(c2st(*test, "--json")[1])
    assert printed["sizes"] == {f"region = {name}": 20 for name in "abc"}
    assert {(line["x"][-1], line["y"][-1]) for line in printed["pairwise"][:2]} == {("a", "b"), ("b", "c")}
    assert "for two samples" in c2st(*test, "--strata", "height")[2]
    assert "as repeated measures" in c2st(*test, "--paired")[1]


def test_pairs_by_position_are_never_shifted_in_silence(visits, c2st, tmp_path):
    table = pd.concat([visits[0].assign(visit=1.0), visits[1].assign(visit=2.0)], ignore_index=True)
    table.loc[[3, 115], "visit"] = np.nan
    table.to_csv("long.csv", index=False)
    assert "would shift the pairs" in c2st("test", "long.csv", "--by", "visit", "--paired", "--nan-policy", "omit")[2]
    for name, frame, blank in zip("ab", visits, (3, 55), strict=True):
        (tmp_path / f"{name}.csv").write_text("\n".join("" if i == blank else str(v) for i, v in frame.weight.items()))
    assert "blank lines of a.csv" in c2st("test", "a.csv", "b.csv", "--paired", "--method", "hotelling")[1]


def test_decimal_commas_beside_text_columns(visits, c2st):
    table = pd.concat([visits[0].assign(visit="before"), visits[1].assign(visit="later")])[
        ["visit", "region", "weight"]
    ]
    table.to_csv("plain.csv", index=False)
    table.to_csv("german.csv", index=False, sep=";", decimal=",")
    plain, german = (
        c2st("test", name, "--by", "visit", "--paired", "--method", "hotelling") for name in ("plain.csv", "german.csv")
    )
    assert german == plain
    assert plain[0] == 0


def test_the_tables_of_an_explanation_are_marked_as_utf8_for_excel(frames, c2st, tmp_path):
    for name, frame in zip("xy", frames, strict=True):
        frame.set_axis(["größe", "b"], axis=1).to_csv(f"{name}.csv", index=False)
    assert c2st("test", "x.csv", "y.csv", "--method", "hotelling", "--out", "out")[0] == 0
    text = (tmp_path / "out" / "features.csv").read_text(encoding="utf-8")
    assert text.startswith("\ufeff")
    assert "größe" in text
