"""The files of a checkpoint. Each run appends checksummed lines to a file of its own, and nothing is rewritten.

So a line counts in full or not at all, damage costs only the lines that it touches, and processes need no lock.
"""

import contextlib
import json
import os
import re
import secrets
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from c2st_jax.engine.reports import Results
from c2st_jax.studies.storage.encoding import FORMAT_VERSION, check_version, decode_array, encode_array

_FORMAT = "c2st-jax checkpoint"
_NAME = re.compile(r"(c2st-(\d{6,})-[0-9a-f]{8})\.(plan|log)")
_SECONDS_BETWEEN_SYNCS = 5


class Chunk(NamedTuple):
    """Finished trials. `rows` index the rows of their run's plan."""

    rows: np.ndarray
    trials: np.ndarray
    results: Results


class Run(NamedTuple):
    plan: dict[str, Any]
    log: Path


def _as_line(record: dict[str, Any]) -> bytes:
    text = json.dumps(record, separators=(",", ":"), allow_nan=False).encode()
    return b"%08x %s\n" % (zlib.crc32(text), text)


def _from_line(line: bytes) -> dict[str, Any] | None:
    text = line[9:].rstrip(b"\r\n")
    return json.loads(text) if text and line[:9] == b"%08x " % zlib.crc32(text) else None


def _as_record(chunk: Chunk) -> dict[str, Any]:
    results = chunk.results
    arrays = {"row": chunk.rows.astype(np.uint32), "trial": chunk.trials.astype(np.uint32)}
    arrays |= {name: getattr(results, name) for name in ("statistic", "pvalue", "resamples", "seconds")}
    record: dict[str, Any] = {name: encode_array(array) for name, array in arrays.items()}
    record["details"] = {name: encode_array(array) for name, array in results.details.items()}
    assert results.compile_seconds is not None
    return record | {
        "compile_seconds": float(results.compile_seconds.mean(dtype=float)),
        "error": results.first_error(),
    }


def _as_chunk(record: dict[str, Any]) -> Chunk:
    rows, trials, statistic, pvalue, resamples = (
        decode_array(record[name]) for name in ("row", "trial", "statistic", "pvalue", "resamples")
    )
    details = {name: decode_array(array) for name, array in record["details"].items()}
    results = Results(statistic, pvalue, np.full(len(rows), np.nan), resamples, details)
    if "seconds" in record:
        compiling = np.full(len(rows), record["compile_seconds"], np.float32)
        results = results._replace(seconds=decode_array(record["seconds"]), compile_seconds=compiling)
    if record.get("error"):
        place, text = record["error"]
        results = results._replace(errors=np.where(np.arange(len(rows)) == place, text, ""))
    return Chunk(rows, trials, results)


def _first_record(path: Path) -> dict[str, Any]:
    with contextlib.suppress(FileNotFoundError, IsADirectoryError), path.open("rb") as file:
        return _from_line(file.readline()) or {}
    return {}


def refuse_file(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"The checkpoint {folder} is a file. Name a folder, which is made if it is missing.")


class Journal:
    """The `runs` in a folder, oldest first. `damaged` gathers the names of files that lost something."""

    def __init__(self, folder: Path) -> None:
        refuse_file(folder)
        self.folder = folder
        self.runs: list[Run] = []
        self.damaged: set[str] = set()
        found = filter(None, map(_NAME.fullmatch, os.listdir(folder) if folder.exists() else ()))
        stems = sorted({(int(name[2]), name[1]) for name in found})
        self._next_number = stems[-1][0] + 1 if stems else 1
        self._file: Any = None
        self._synced = time.monotonic()
        for _, stem in stems:
            log = folder / f"{stem}.log"
            plan = _first_record(log.with_suffix(".plan")) or _first_record(log)
            if plan.get("format") == _FORMAT:
                check_version(plan, folder)
                self.runs.append(Run(plan, log))
            else:
                self.damaged.add(log.name)

    def chunks(self, run: Run) -> Iterator[Chunk]:
        with contextlib.suppress(FileNotFoundError), run.log.open("rb") as file:
            for line in file:
                record = _from_line(line)
                if record is None and line.endswith(b"\n"):  # a cut-off last line is the usual end of a killed run
                    self.damaged.add(run.log.name)
                elif record is not None and "pvalue" in record:
                    yield _as_chunk(record)

    def is_latest(self, plan: dict[str, Any]) -> bool:
        return bool(self.runs) and all(self.runs[-1].plan.get(name) == value for name, value in plan.items())

    def begin(self, plan: dict[str, Any]) -> None:
        """Start a run. Its results mean nothing without the plan, so that is written to two files."""
        line = _as_line({"format": _FORMAT, "version": FORMAT_VERSION} | plan)
        stem = self.folder / f"c2st-{self._next_number:06d}-{secrets.token_hex(4)}"
        made = []
        with self._explaining():
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                for path in (stem.with_suffix(".plan"), stem.with_suffix(".log")):
                    self.close()
                    self._file = path.open("xb", buffering=0)
                    made.append(path)
                    self._write(line)
            except BaseException:
                with contextlib.suppress(OSError):
                    self.close()
                for path in made:
                    path.unlink(missing_ok=True)
                raise

    def append(self, chunk: Chunk) -> None:
        with self._explaining():
            self._write(_as_line(_as_record(chunk)))
            if time.monotonic() - self._synced > _SECONDS_BETWEEN_SYNCS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with self._explaining(), file:
                os.fsync(file.fileno())

    def _write(self, line: bytes) -> None:
        while line:  # a nearly full disk takes part of a write
            line = line[self._file.write(line) :]

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.__cause__ is not None:  # explained already
                raise
            raise OSError(
                error.errno,
                f"Cannot write to the checkpoint {self.folder}: {error.strerror or error}. What it holds is safe. "
                "Free some disk space, or move the folder to where it can be written, and run again to go on.",
            ) from error
