import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import c2st_jax as cj
from c2st_jax.cli import main


@pytest.fixture
def rank(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        return main(["rank", *map(str, arguments), "--no-cache"]), *capsys.readouterr()

    return run


@pytest.fixture
def sets(rng, tmp_path):
    real, good, bad, train = np.split(rng.normal(size=(600, 16)), [200, 300, 400])
    named = {"real": real, "good": good, "bad": bad + 1, "train": train, "copier": train[:100]}
    for name, rows in named.items():
        np.save(tmp_path / f"{name}.npy", rows)
    return named


def test_files_of_any_format_give_the_librarys_table(sets, rank):
    frames = {name: pd.DataFrame(rows).add_prefix("c") for name, rows in sets.items()}
    frames["real"].to_csv("real.csv", index=False, sep=";", decimal=",")
    frames["bad"].iloc[:, ::-1].assign(Step=3).to_parquet("bad.parquet")
    frames["good"].to_csv("good.tsv", index=False, sep="\t")
    status, out, err = rank("real.csv", "bad.parquet", "good.tsv", "--exclude", "step", "--json", "--seed", 3)
    expected = cj.rank_models(sets["real"], {name: sets[name] for name in ("bad", "good")}, rng=3)
    printed = json.loads(out)
    assert (status, err, printed["seed"], printed["copies"]) == (0, "", 3, None)
    assert [row["model"] for row in printed["table"]] == ["good", "bad"]
    assert [row["mmd"] for row in printed["table"]] == pytest.approx(expected.table.mmd.tolist(), abs=1e-7)
    assert printed["least_realistic"]["bad"] == expected.least_realistic("bad")


def test_a_copier_and_a_broken_model_are_marked(sets, rank):
    np.savez("nan.npz", sets["good"] * np.nan)
    arguments = "real.npy", "copier.npy", "nan.npz", "good.npy", "--train", "train.npy"
    status, out, err = rank(*arguments)
    assert (status, err) == (0, "")
    assert [line.split()[:2] for line in out.splitlines()[2:5]] == [
        ["1", "good"],
        ["COPIES", "copier"],
        ["BROKEN", "nan"],
    ]
    table = json.loads(rank(*arguments, "--json")[1])["table"]
    assert [(row["rank"], row["copying"]) for row in table] == [(1, False), (None, True), (None, False)]
    assert rank("real.npy", "nan.npz")[0] == 1


def test_image_arrays_fill_the_output_folder(rng, rank, tmp_path):
    real, model = np.split(rng.integers(256, size=(300, 4, 4), dtype=np.uint8), [200])
    np.save("real.npy", real)
    np.savez("=a.npz", images=model[:, None] / 127.5 - 1)
    status, out, _ = rank("real.npy", "=a.npz", "--out", "report", "--pixel-range", -1, 1)
    assert (status, "pixels at 4 x 4" in out) == (0, True)
    written = sorted(path.name for path in (tmp_path / "report").iterdir())
    assert written == ["ranking.csv", "ranking.png", "realism.csv", "samples.png"]
    assert pd.read_csv("report/realism.csv").model.tolist() == ["'=a"] * 100


@pytest.mark.slow
def test_folders_give_file_names(rng, rank, tmp_path):
    real, model = np.split(rng.integers(128, size=(120, 4, 4, 3), dtype=np.uint8), [80])
    model[::5] += 127
    np.save("real.npy", real)
    (tmp_path / "gan").mkdir()
    for number, image in enumerate(model):
        Image.fromarray(image).save(f"gan/{number}.png")
    worst = json.loads(rank("real.npy", "gan", "--json")[1])["least_realistic"]["gan"]
    assert set(worst[:3]) <= {f"{number}.png" for number in range(0, 40, 5)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.npy"], "absent.npy: no such file"),
        (["good.npy", "good.npy"], "good.npy is given twice"),
        (["good.npy", "--n", 150], "lower --n."),
        (["good.npy", "--weights", "w.safetensors"], "--features resnet18"),
        (["good.npy", "--features", "resnet18"], "need images"),
        (["good.npy", "--train", "real.npy"], "real is part of train"),
        (["good.npy", "--exclude", "99"], "99"),
        (["good.npy", "--out", "real.npy"], "real.npy"),
        (["."], "holds no images"),
    ],
)
def test_bad_input_is_one_line_and_status_2(arguments, message, sets, rank):
    status, out, err = rank("real.npy", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
