"""Progress bars, which say "compiling" once a call has spent two seconds on that.

A call with no bar of its own gets a passing one, but only in a terminal or a notebook, so that logs stay clean.
"""

import contextlib
import contextvars
import sys
import threading
import time
from collections.abc import Collection, Iterator
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")

QUIET_SECONDS = 2.0
_TICK_SECONDS = 0.25


class Notice:
    """Adds up the time in which any thread of a call compiles, and shows it on the call's bar."""

    def __init__(self, bar: tqdm | None = None) -> None:
        self._bar = bar
        self._lock = threading.Lock()
        self._compilers = 0
        self._seconds = 0.0
        self._ended = threading.Event()
        self._ticker: threading.Thread | None = None

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        with self._lock:
            self._compilers += 1
            if self._compilers == 1:
                self._ended.clear()
                self._ticker = threading.Thread(target=self._tick, daemon=True)
                self._ticker.start()
        try:
            yield
        finally:
            with self._lock:
                self._compilers -= 1
                if self._compilers == 0 and self._ticker is not None:
                    self._ended.set()
                    self._ticker.join()

    def _tick(self) -> None:
        start = time.monotonic()
        if not self._ended.wait(QUIET_SECONDS - self._seconds):
            bar = tqdm(bar_format="{desc}", leave=False, miniters=0) if self._bar is None else self._bar
            while not self._ended.is_set():
                words = f"compiling for {self._seconds + time.monotonic() - start:.0f} s"
                (bar.set_description_str if self._bar is None else bar.set_postfix_str)(words, refresh=False)
                bar.update(0)  # Unlike a refresh, this marks the bar as shown, so that closing it clears the line.
                self._ended.wait(_TICK_SECONDS)
            if self._bar is None:
                bar.close()
            else:
                bar.set_postfix_str("", refresh=False)
        self._seconds += time.monotonic() - start


current_notice: contextvars.ContextVar[Notice | None] = contextvars.ContextVar("notice", default=None)


@contextlib.contextmanager
def giving(notice: Notice | None) -> Iterator[None]:
    """Send this thread's compilations to a notice."""
    token = current_notice.set(notice)
    try:
        yield
    finally:
        current_notice.reset(token)


@contextlib.contextmanager
def progress_bar(shown: bool | None, total: int, **options: object) -> Iterator[tqdm]:
    """Yield a bar with tqdm's options. False silences the block, and None leaves it to any bar around this one."""
    bar = tqdm(total=total, disable=not shown, miniters=0, **options)
    with bar, giving(current_notice.get() if shown is None else Notice(bar)):
        yield bar


@contextlib.contextmanager
def counting(items: Collection[T], shown: bool, **options: object) -> Iterator[Iterator[T]]:
    """Yield the items, with a passing bar that counts them once two seconds have gone by."""
    with progress_bar(shown, len(items), delay=QUIET_SECONDS, leave=False, **options) as bar:

        def each() -> Iterator[T]:
            for item in items:
                yield item
                bar.update()

        yield each()


@contextlib.contextmanager
def one_notice() -> Iterator[Notice | None]:
    """Add up the block's compilations on one notice: that of the call's bar, or else a new one if someone watches."""
    notice = current_notice.get()
    if notice is None and _is_watched():
        notice = Notice()
    with giving(notice):
        yield notice


def _is_watched() -> bool:
    is_open = not getattr(sys.stderr, "closed", True)
    return "ipykernel" in sys.modules or (is_open and sys.stderr.isatty())


@contextlib.contextmanager
def announcing_compilation() -> Iterator[None]:
    with one_notice() as notice, contextlib.nullcontext() if notice is None else notice.compiling():
        yield
