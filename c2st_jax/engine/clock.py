"""Keeps the time spent on compiling apart from the time spent on running."""

import contextlib
import contextvars
import threading
import time
from collections.abc import Iterator

_current: contextvars.ContextVar["CompileClock | None"] = contextvars.ContextVar("compile clock", default=None)


class CompileClock:
    """The seconds that threads have spent tracing, compiling and loading programs while `charged` to it."""

    def __init__(self) -> None:
        self._seconds, self._lock = 0.0, threading.Lock()

    @contextlib.contextmanager
    def charged(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def add(self, seconds: float) -> None:
        with self._lock:
            self._seconds += seconds

    def take(self) -> float:
        """The seconds since the last call."""
        with self._lock:
            seconds, self._seconds = self._seconds, 0.0
        return seconds


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    start = time.perf_counter()
    yield
    if (clock := _current.get()) is not None:
        clock.add(time.perf_counter() - start)
