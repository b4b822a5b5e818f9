"""Notes say what was done to a user's data, in one plain line each. An entry point collects them for its result."""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

from c2st_jax.core.errors import Message, message_of, warn

_open: ContextVar[list[str] | None] = ContextVar("notes", default=None)


def note(message: str) -> None:
    """Add a note, once. Where no result can carry it, as in a study, it is a warning."""
    notes = _open.get()
    if notes is None:
        warn(message)
    elif message not in notes:
        notes.append(message)


@contextlib.contextmanager
def taking_notes(*, fresh: bool = False) -> Iterator[list[str]]:
    """Yield a list that gains the notes of this block. Unless `fresh`, it starts with those of an enclosing block."""
    notes = [] if fresh else list(_open.get() or ())
    token = _open.set(notes)
    try:
        yield notes
    finally:
        _open.reset(token)


@contextlib.contextmanager
def recalling(notes: Iterable[str]) -> Iterator[None]:
    """End any ValueError with these notes, since it may speak of fewer rows or columns than the user gave."""
    try:
        yield
    except ValueError as error:
        if not (notes := list(notes)):
            raise
        raise ValueError(Message(message_of(error), *(Message(" ", line) for line in notes))) from error


def note_parts(by_part: Iterable[tuple[object, Iterable[str]]], one: str, several: str, total: int) -> None:
    """Note once what was done to any of `total` parts, such as batches, and say to which."""
    parts: dict[str, list[str]] = {}
    for name, notes in by_part:
        for line in notes:
            parts.setdefault(line, []).append(repr(name))
    for line, names in parts.items():
        more = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
        where = f"In {one if len(names) == 1 else several} {', '.join(names[:5])}{more}: "
        note(line if len(names) == total else Message(where, line))


def with_notes(text: str, notes: Iterable[str]) -> str:
    """Return the text with a line for each note below it."""
    return "\n".join([text, *(f"Note: {line}" for line in notes)])
