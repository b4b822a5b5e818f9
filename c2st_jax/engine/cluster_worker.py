"""The part of a study that lives on a Dask worker."""

import itertools
import threading
import time
from typing import Any

from distributed import WorkerPlugin, get_worker

from c2st_jax.core.platform import local_devices
from c2st_jax.engine.context import JaxContext
from c2st_jax.engine.jobs import Job
from c2st_jax.engine.recipes import Recipe
from c2st_jax.engine.reports import Results
from c2st_jax.engine.resources import versions
from c2st_jax.engine.shipping import unpack
from c2st_jax.engine.sources import Cells, Stocks


class Shipment(WorkerPlugin):
    """A study's recipes and data. Dask gives a plugin to every worker once, also to those that join later."""

    def __init__(self, packed: bytes) -> None:
        self._packed = packed
        self._release = versions()["c2st-jax"]
        self._context = JaxContext.current().portable()

    def setup(self, worker: Any) -> None:
        # This runs on the worker's event loop, so unpacking waits for the first task.
        self._lock = threading.Lock()
        self._recipes: list[Recipe] = []
        self._jobs: dict[int, Job] = {}
        self._stocks: Stocks = {}
        self._devices: dict[int, Any] = {}
        self._turns = itertools.count()

    def run(self, index: int, cells: Cells) -> tuple[Results, float]:
        with self._context.applied():
            job, device = self._job_and_device(index)
            job.compile_ahead(device)
            start = time.perf_counter()
            return job.run(cells, device), time.perf_counter() - start

    def _job_and_device(self, index: int) -> tuple[Job, Any]:
        if versions()["c2st-jax"] != self._release:
            raise ValueError(
                f"A worker has c2st-jax {versions()['c2st-jax']}, and this process has {self._release}. "
                "Install one release everywhere."
            )
        with self._lock:
            if not self._recipes:
                self._recipes, self._packed = unpack(self._packed), b""
            if index not in self._jobs:
                self._jobs[index] = self._recipes[index].job(self._stocks)
            thread, devices = threading.get_ident(), local_devices()
            if thread not in self._devices:
                self._devices[thread] = devices[next(self._turns) % len(devices)]
            return self._jobs[index], self._devices[thread]


def run_chunks(shipment: str, index: int, cells: Cells) -> tuple[Results, float]:
    """The results of some cells of a job, and the seconds that they took once compiled."""
    plugin: Any = get_worker().plugins[shipment]
    return plugin.run(index, cells)
