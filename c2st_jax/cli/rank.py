"""Rank generative models by how hard their samples are to tell from real data."""

import argparse
import sys
import warnings
from pathlib import Path

import pandas as pd

from c2st_jax.apps.ranking.extractors import REPOSITORIES
from c2st_jax.apps.ranking.models import rank_models
from c2st_jax.apps.ranking.result import Ranking
from c2st_jax.apps.ranking.scores import STATISTICS
from c2st_jax.cli.files import Table, read_pair, read_table
from c2st_jax.cli.files.options import ReadOptions, add_reading_arguments, used_columns
from c2st_jax.cli.flags import (
    add_column_arguments,
    add_independent_argument,
    attributes,
    column_options,
    expanded,
    file_names,
)
from c2st_jax.cli.output import joined, make_folder, print_json, with_flags, write_csv, write_png
from c2st_jax.core.notes import taking_notes

_PASSED_ON = ("features", "weights", "image_size", "pixel_range", "standardize", "n", "by", "alpha", "independent")
_MOST_MODELS_DRAWN = 24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("real", type=Path, metavar="REAL", help="held-out data: a table, an .npy or .npz, or a folder of images")
    add("models", nargs="+", type=Path, metavar="MODEL", help="the samples of one model, in the same form")
    add("--train", type=Path, metavar="PATH", help="the models' training set, to check for copying")
    add("--features", choices=list(REPOSITORIES), help="compare images by a network's features, not their pixels")
    add("--weights", metavar="FILE", help="its safetensors file, or its Hugging Face repository")
    add("--image-size", type=int, metavar="SIDE", help="crop and resize images to this many pixels a side")
    add("--pixel-range", type=float, nargs=2, metavar=("BLACK", "WHITE"), help="of image arrays (default: detected)")
    add_column_arguments(parser)
    add_independent_argument(parser)
    add("--standardize", action=argparse.BooleanOptionalAction, help="scale each feature (default: unless images)")
    add("--n", type=int, help="samples to score of each model (default: as many as all have, up to 5,000)")
    add("--by", action="append", choices=STATISTICS, help="order by this; may be repeated (default: the strongest)")
    add("--alpha", type=float, help="the level of the tests for ties and for copying (default: 0.01)")
    add("--out", type=Path, metavar="FOLDER", help="write the table, each sample's realism and the plots there")
    add_reading_arguments(parser)


@taking_notes()
def run(arguments: argparse.Namespace) -> int:
    real_path, *paths = expanded([arguments.real, *arguments.models])
    names = file_names(paths)
    if arguments.out:
        make_folder(arguments.out)
    if arguments.train:
        paths.append(arguments.train)
    real, *others = _read(real_path, paths, arguments)
    options = {name: getattr(arguments, name) for name in _PASSED_ON if getattr(arguments, name) is not None}
    options |= column_options([real, *others], arguments)
    train = others.pop() if arguments.train else None
    models = dict(zip(names, others, strict=True))
    with warnings.catch_warnings(record=True) as caught:
        ranking = rank_models(real, models, train=train, rng=arguments.seed, progress=sys.stderr.isatty(), **options)
    for warning in caught:
        if arguments.json or str(warning.message) not in ranking.notes:  # The notes are printed below.
            warnings.warn(warning.message, stacklevel=1)
    scored = ranking.table.model[ranking.table.nn.notna()].tolist()
    if arguments.json:
        report = attributes(ranking, "n", "alpha", "seed", "notes", "table", "comparisons", "copies")
        report["baseline"] = ranking.baseline.to_dict()
        report["most_realistic"] = {model: ranking.most_realistic(model) for model in scored}
        report["least_realistic"] = {model: ranking.least_realistic(model) for model in scored}
        print_json(report)
    else:
        print(with_flags(ranking))
    if arguments.out:
        _save(ranking, scored, arguments.out, are_images=isinstance(real, Path) or real.ndim > 2)
    return 0 if ranking.table.mmd.notna().any() else 1


def _read(real_path: Path, paths: list[Path], arguments: argparse.Namespace) -> list[Table | Path]:
    """Return the real data and then the others. A folder of images stays a path."""
    options = ReadOptions.among(vars(arguments))
    used = used_columns(arguments.columns, arguments.exclude)
    if real_path.is_dir() or any(path.is_dir() for path in paths):
        return [path if path.is_dir() else read_table(path, options, used) for path in (real_path, *paths)]
    # Each file is read beside the real one, so that a doubtful cell means the same in both.
    real = None
    others = []
    for path in paths:
        reading, other = read_pair(real_path, path, options, used)
        others.append(other)
        if not isinstance(real, pd.DataFrame):  # An array gains names when it is read beside a table.
            real = reading
    return [real, *others]


def _save(ranking: Ranking, scored: list[str], folder: Path, are_images: bool) -> None:
    lists = {name: joined(ranking.table[name]) for name in ("tied_with", "giveaways")}
    write_csv(ranking.table.assign(**lists), folder / "ranking.csv")
    if ranking.copies is not None:
        write_csv(ranking.copies, folder / "copies.csv")
    if scored:
        realism = {model: ranking.realism(model) for model in scored}
        flat = {model: scores.set_axis(scores.index.to_flat_index()) for model, scores in realism.items()}
        write_csv(pd.concat(flat, names=["model", "sample"]).reset_index(), folder / "realism.csv")
    write_png(ranking.plot(), folder / "ranking.png")
    if are_images and scored:
        write_png(ranking.plot_samples(scored[:_MOST_MODELS_DRAWN]), folder / "samples.png")
