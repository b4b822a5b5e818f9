"""Advice about an argument reads as Python in the library, and as a flag on the command line."""

import pickle

import numpy as np
import pandas as pd
import pytest

import c2st_jax as cj
from c2st_jax.cli import main
from c2st_jax.cli.flags import set_fields
from c2st_jax.cli.output import in_flags
from c2st_jax.core.errors import Argument, Field, Message, message_of


@pytest.mark.parametrize("kind", [ValueError, TypeError, UserWarning])
def test_arguments_survive_nesting_and_pickling(kind):
    advice = Message("pass ", Argument("exclude", "Row Id"), " or ", Argument("image_size"))
    error = kind(Message("'columns=3': ", message_of(kind(advice)), ", or set ", Field("max_rows", None), "."))
    error = pickle.loads(pickle.dumps(error))
    assert str(error) == "'columns=3': pass exclude='Row Id' or image_size=, or set max_rows=None."
    assert in_flags(error) == "'columns=3': pass --exclude 'Row Id' or --image-size, or set --set max_rows=None."


def test_a_warning_points_at_the_callers_line():
    with pytest.warns(UserWarning, match="never reject") as caught:
        cj.two_sample_test(*np.random.default_rng(0).normal(size=(2, 60)), "hotelling", permutations=9)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("test a.csv b.csv --method hotelling --independent", "name them in --columns to test them"),
        (
            "test a.csv b.csv --method hotelling --columns v,walk",
            "labelled by --groups. If they are independent after all, pass --independent.",
        ),
        (
            "test a.csv b.csv --method ks --independent",
            "with --columns, and drop its missing values with --nan-policy omit.",
        ),
        ("test a.csv b.csv --method hotelling --columns v --set permutations=9", "Use --set permutations=999 or"),
        ("test a.csv b.csv --method mmd_quadratic --set max_rows=9 --independent", "set --set max_rows=None."),
        ("test a.csv b.csv --method c2st_knn --set null=gaussian --independent", "Use --set null='exact'."),
        ("test a.csv b.csv --method ks --columns v --groups pair --set null=exact", "use --set null='permutation'."),
        ("cause a.csv --columns v,holes", "Use --nan-policy omit"),
        ("cause a.csv b.csv --columns v,holes", "Use --nan-policy omit"),
        ("power seed.toml", "--seed must be >= 0"),
        ("rank a.csv b.csv --image-size 8", "--image-size and --pixel-range need images"),
        ("rank images.npy wide.npy", "Set --pixel-range to"),
        ("rank wide.npy images.npy", "Set --pixel-range to"),
    ],
)
def test_advice_names_flags(command, advice, rng, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame({"Row Id": range(110), "v": rng.normal(size=110), "walk": rng.normal(size=110).cumsum()})
    frame["holes"], frame["pair"] = frame.walk.where(frame.v < 1), frame.index // 2
    frame[:60].to_csv("a.csv", index=False)
    frame[60:].to_csv("b.csv", index=False)
    np.save("images.npy", rng.integers(256, size=(200, 4, 4), dtype=np.uint8))
    np.save("wide.npy", rng.normal(0, 1e4, size=(200, 4, 4)))
    (tmp_path / "seed.toml").write_text("problem = 'blobs'\nn = 30\nseed = -1")
    main([*command.split(), "--no-cache"])
    assert advice in "".join(capsys.readouterr())


def test_set_reads_literals_and_bare_words():
    texts = ["a=1e-3", "b=None", "c=TRUE", "d=exact", "e='exact'", "f=[[1, 2]]", " g = (8,)"]
    expected = {"a": 0.001, "b": None, "c": True, "d": "exact", "e": "exact", "f": ((1, 2),), "g": (8,)}
    assert set_fields(texts) == expected


@pytest.mark.parametrize("command", ["test a.csv b.csv", "power --problem blobs --n 30"])
def test_set_refuses_a_tuple_without_brackets(command, capsys):
    assert main([*command.split(), "--method", "c2st_nn", "--set", "hidden=8,8"]) == 2
    assert "hidden=(8,8)" in capsys.readouterr().err
