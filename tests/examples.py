"""Runs the examples of the README and docs/ as written, each page in a fresh process and an empty folder.

python tests/examples.py [PAGE ...]
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]


def write_inputs(folder):
    """The files that the shell examples name."""
    rng = np.random.default_rng(0)

    def table():
        return pd.DataFrame(rng.normal(size=(200, 2)), columns=["altitude", "temperature"])

    for name in ("a", "b", "pair"):
        table().to_csv(folder / f"{name}.csv", index=False)
        np.save(folder / f"{name}.npy", table())
    for name in ("before", "after", "real", "gan", "train"):
        table().to_csv(folder / f"{name}.csv", index_label="id")
    table().reset_index(names="id").to_parquet(folder / "vae.parquet")
    table().assign(label=["x", "y"] * 100).to_csv(folder / "events.csv.gz", index=False)
    for name in ("faces/held_out", "samples/first", "samples/second"):
        (folder / name).mkdir(parents=True)
        for index, pixels in enumerate(rng.integers(256, size=(40, 16, 16, 3), dtype=np.uint8)):
            Image.fromarray(pixels).save(folder / name / f"{index}.png")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_page(page, folder):
    """Shell lines that install or benchmark are left to their own checks."""
    write_inputs(folder)
    (folder / "study.toml").write_text("".join(blocks(page, "toml")))
    (folder / "page.py").write_text("\n".join(blocks(page, "python")))
    commands = [line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("c2st ")]
    environment = os.environ | {"MPLBACKEND": "Agg", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for command in ["python page.py", *commands]:
        print(f"\n{page.name}$ {command}", flush=True)
        subprocess.run(command, shell=True, check=True, cwd=folder, env=environment)


if __name__ == "__main__":
    for page in map(Path, sys.argv[1:] or [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]):
        with tempfile.TemporaryDirectory() as folder:
            run_page(page, Path(folder))
