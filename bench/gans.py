"""Tables 3 and 6 of Lopez-Paz and Oquab in small: DCGANs on faces, scored on pixels and on features. It resumes."""

import argparse
import itertools
import zlib
from pathlib import Path
from typing import Any

import flax.serialization
import jax
import numpy as np
import pandas as pd
from scipy import stats

import c2st_jax as cj
from bench import dcgan
from bench.timing import print_table

GRID = list(itertools.product((8, 16), (8, 16)))  # the widths of the generator and of the discriminator
EPOCHS = 1, 5, 20, 50
HELD_OUT, SAMPLES = 2000, 1000
STATISTICS, SATURATED = ("mmd", "knn", "nn"), 0.99
BASELINE = "real against real"


def label(gf: int, df: int, epoch: int) -> str:
    return f"gf{gf} df{df} ep{epoch}"


def write(path: Path, data: bytes) -> None:
    """An interrupted run must not leave half a file."""
    partial = path.with_suffix(".partial")
    partial.write_bytes(data)
    partial.replace(path)


def train(faces: np.ndarray, gf: int, df: int, seed: int, folder: Path) -> dict[str, np.ndarray]:
    """Samples after each of EPOCHS. Every epoch is saved, and has its own seed, so a run can resume."""
    state, samples = dcgan.start(gf, df, jax.random.key(seed)), {}
    for epoch in range(1, max(EPOCHS) + 1):
        path = folder / f"seed{seed}-gf{gf}-df{df}-ep{epoch}.msgpack"
        if not path.exists():
            state = dcgan.train_epoch(gf, df, state, faces, np.random.default_rng([seed, gf, df, epoch]))
            write(path, flax.serialization.to_bytes(state))
            print(f"Trained {path.stem}", flush=True)
        state = flax.serialization.from_bytes(state, path.read_bytes())
        if epoch in EPOCHS:
            rng = np.random.default_rng([seed, gf, df, epoch, 1])
            samples[label(gf, df, epoch)] = dcgan.sample(gf, state, SAMPLES, rng)
    return samples


def score(real: np.ndarray, models: dict[str, np.ndarray], stem: Path, **options: Any) -> pd.DataFrame:
    """The ranking's table, with the baseline as its last row. The plots go beside it."""
    path = stem.with_suffix(".csv")
    if not path.exists():
        ranking = cj.rank_models(real, models, **options)
        ranking.plot().savefig(f"{stem}-statistics.png", dpi=110)
        ranked = ranking.table.dropna(subset="rank").model.tolist()
        shown = [ranked[i] for i in np.unique(np.linspace(0, len(ranked) - 1, 5).astype(int))]
        ranking.plot_samples(shown).savefig(f"{stem}-samples.png", dpi=110)
        baseline = pd.DataFrame([{"model": BASELINE, **ranking.baseline}])
        write(path, pd.concat([ranking.table, baseline]).to_csv(index=False).encode())
    return pd.read_csv(path, index_col="model")


def cells(tables: dict[str, pd.DataFrame], model: str) -> dict[str, str]:
    row = {"Model": model}
    for kind, table in tables.items():
        row |= {f"{kind} {name.upper()}": f"{table[name][model]:z.3f}" for name in STATISTICS}
        rank = table["rank"][model]
        row[f"{kind} rank"] = "copies" if table.copying[model] is True else "" if np.isnan(rank) else f"{rank:.0f}"
    return row


def findings(kind: str, table: pd.DataFrame, name: str) -> dict[str, str]:
    """Whether a statistic saturates, and whether it falls as each GAN trains."""
    runs = np.array([[table[name][label(gf, df, epoch)] for epoch in EPOCHS] for gf, df in GRID])
    falls = np.diff(runs) < 0
    correlation = stats.spearmanr(np.tile(EPOCHS, len(GRID)), runs.ravel()).statistic if np.ptp(runs) else np.nan
    return {
        "Statistic": f"{kind} {name.upper()}",
        "Range": f"{runs.min():.3f} to {runs.max():.3f}",
        f"Accuracy over {SATURATED}": "" if name == "mmd" else f"{(runs > SATURATED).sum()} of {runs.size}",
        "Falls from one checkpoint to the next": f"{falls.sum()} of {falls.size}",
        "Spearman with epochs": f"{correlation:.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the data folder of docs/experiments.md")
    parser.add_argument("--features", default="resnet18", choices=["resnet18", "resnet34"])
    parser.add_argument("--weights", help="a safetensors file, in place of a download")
    parser.add_argument("--image-size", type=int, default=64, help="the side of the ResNet's input")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out/gans"))
    arguments = parser.parse_args()
    out, seed = arguments.out, arguments.seed
    (out / "checkpoints").mkdir(parents=True, exist_ok=True)
    real, faces = np.split(np.load(arguments.data / "lfw/lfwcrop_color_32.npz")["images"], [HELD_OUT])
    models = {}
    for gf, df in GRID:
        models |= train(faces, gf, df, seed, out / "checkpoints")
    models["training faces"] = faces[:SAMPLES]  # the memoriser of the paper's Remark 4

    network = {name: getattr(arguments, name) for name in ("features", "weights", "image_size")}
    stem = f"seed{seed}-{arguments.features}-{arguments.image_size}px"
    stem += "" if arguments.weights is None else f"-{zlib.crc32(arguments.weights.encode()):08x}"
    tables = {
        "Pixel": score(real, models, out / f"seed{seed}-pixels", train=faces, rng=seed),
        "ResNet": score(real, models, out / stem, train=faces, rng=seed, **network),
    }
    print(f"{SAMPLES} samples a model; {arguments.features} at {arguments.image_size} pixels. Lower is better.\n")
    print_table([cells(tables, model) for model in (*models, BASELINE)])
    print_table([findings(kind, table, name) for kind, table in tables.items() for name in STATISTICS])
    print(f"The most and least realistic samples, from the best GAN to the worst, are in {out}/*-samples.png.")


if __name__ == "__main__":
    main()
