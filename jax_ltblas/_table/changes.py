"""Makes jitted functions see a table that has changed."""

import os
import pathlib

import jax

# Part of jit's cache key. Raising it retraces every function, ours or not.
_generation = jax.make_user_context(0)
_consulted: set[str] = set()


def note_consulted(path: pathlib.Path) -> None:
    _consulted.add(os.path.realpath(path))


def announce_change(path: pathlib.Path) -> None:
    """Does nothing if no compiled function can depend on that file."""
    if os.path.realpath(path) in _consulted:
        _generation.set_global(_generation.get_global() + 1)
