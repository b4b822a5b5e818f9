"""A folder that keeps the draws of trained GANs, so that a run resumes and other judges need no training."""

import hashlib
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from c2st_jax.core.errors import Argument, Message, warn
from c2st_jax.core.seeds import Seed, as_seed
from c2st_jax.studies.storage.journal import refuse_file


def open_checkpoint(folder: Path, rng: Seed) -> int:
    """The seed. Without `rng`, it is that of the folder's first run."""
    refuse_file(folder)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "cgan-seed.txt"
    if rng is None and path.exists():
        text = path.read_text("utf-8-sig", "replace").strip()
        if not text.isdecimal():
            raise ValueError(Message(f"{path} must hold a seed alone. Restore it, or pass ", Argument("rng"), "."))
        return int(text)
    seed = as_seed(rng)
    if not path.exists():
        unfinished = folder / f"{uuid.uuid4().hex}.part"
        unfinished.write_text(str(seed))
        unfinished.replace(path)
    return seed


class StoredDraws:
    """The files of one pair. Their names digest all that the draws depend on, so other runs never mix in."""

    def __init__(self, folder: Path, rows: np.ndarray, seed: int, revision: int) -> None:
        digest = hashlib.sha256(f"{seed} {revision} ".encode() + rows.astype("<f4").tobytes()).hexdigest()
        self._folder, self._stem = folder, f"cgan-{digest[:32]}"

    def read(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The numbers of some trials, and their draws."""
        for path in sorted(self._folder.glob(f"{self._stem}-*.npz")):
            try:
                with path.open("rb") as file, np.load(file) as stored:
                    yield stored["trials"], stored["effects"]
            except (zipfile.BadZipFile, EOFError, ValueError, KeyError, FileNotFoundError):
                warn(f"{path} is damaged, so its GANs are trained again. Delete it to end this warning.")

    def add(self, trials: np.ndarray, effects: np.ndarray) -> None:
        unfinished = self._folder / f"{self._stem}-{uuid.uuid4().hex[:8]}.part"
        with unfinished.open("wb") as file:
            np.savez(file, trials=trials, effects=effects)
        unfinished.replace(unfinished.with_suffix(".npz"))
