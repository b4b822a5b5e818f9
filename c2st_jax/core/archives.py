"""Writes and reads the zip archives that keep studies and monitors: a JSON header, and arrays with no pickle."""

import contextlib
import io
import json
import os
import secrets
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


class NewerFormat(ValueError):
    """A file from a later release, which must not be mistaken for a damaged one."""


def check_version(version: int, newest: int, path: Path) -> None:
    if version > newest:
        raise NewerFormat(
            f"{path} has format version {version}, and this release reads up to {newest}. "
            "Run `pip install --upgrade .` in a newer clone."
        )


def as_path(name: str, path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or path == "":
        raise TypeError(f"{name} must be a path; got {path!r}.")
    return Path(path).expanduser()


def write_archive(
    path: Path, noun: str, header: Mapping[str, object], arrays: Mapping[str, np.ndarray], compression: int
) -> None:
    """Write the file beside its place and then rename it, so that neither a failure nor a kill harms an earlier one."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Name a file, such as {path / f'{noun}.npz'}.")
    path = path.resolve()  # This writes through a link, and not over it.
    unfinished = path.with_name(f".c2st-{secrets.token_hex(4)}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with unfinished.open("xb") as file:
            if path.exists():  # A file that was kept private stays so.
                unfinished.chmod(path.stat().st_mode)
            with zipfile.ZipFile(file, "w", compression) as archive:
                archive.writestr(f"{noun}.json", json.dumps({"format": f"c2st-jax {noun}", **header}, allow_nan=False))
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    except OSError as error:
        raise OSError(
            error.errno,
            f"Cannot save the {noun} as {path}: {error.strerror or error}. Any earlier file there is unchanged. "
            "Free some disk space, or choose another place.",
        ) from error
    finally:
        if unfinished.exists():
            unfinished.unlink()


class Archive(NamedTuple):
    file: zipfile.ZipFile
    header: dict[str, Any]

    def array(self, name: str) -> np.ndarray:
        # Reading the whole member verifies its checksum before NumPy believes its shape.
        return np.lib.format.read_array(io.BytesIO(self.file.read(f"{name}.npy")), allow_pickle=False)


@contextlib.contextmanager
def reading_archive(path: Path, noun: str, advice: str) -> Iterator[Archive]:
    """Open an archive. Whatever is wrong with it, in here or in the block, raises a ValueError with the `advice`."""
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            header = json.loads(archive.read(f"{noun}.json"))
            if header["format"] != f"c2st-jax {noun}":
                raise ValueError(f"its format is {header['format']!r}")
            yield Archive(archive, header)
        except NewerFormat:
            raise
        except (
            zipfile.BadZipFile,
            zlib.error,
            EOFError,
            OSError,
            LookupError,
            TypeError,
            ValueError,
            RuntimeError,
        ) as error:
            raise ValueError(f"{path} is damaged, or is not a saved {noun} ({error}). {advice}") from error
