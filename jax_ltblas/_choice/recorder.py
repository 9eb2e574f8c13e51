"""Collects what lowering rules decide."""

import contextlib
import contextvars
from collections.abc import Iterator

import jax

from jax_ltblas._choice.report import Entry

_entries: contextvars.ContextVar[list[Entry]] = contextvars.ContextVar("entries")
# A recorded trace binds primitives even for "xla", so jit must cache it apart.
_recording = jax.make_user_context(False)


@contextlib.contextmanager
def recording() -> Iterator[list[Entry]]:
    entries: list[Entry] = []
    token = _entries.set(entries)
    try:
        with _recording(True):
            yield entries
    finally:
        _entries.reset(token)


def is_recording() -> bool:
    return _recording.value


def record(entry: Entry) -> None:
    _entries.get().append(entry)
