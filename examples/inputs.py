"""Turns bad input into an error of one line."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path


class InputError(Exception):
    """A fault in what the user gave, which needs no traceback."""


@contextlib.contextmanager
def reading(source: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    # The readers of these formats share no narrower class: tokenizers raises Exception itself.
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        raise InputError(f"cannot read {source}: {reason.splitlines()[0]}") from error


def read_text(path: Path) -> str:
    with reading(path):
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text, so save it again as UTF-8") from None


def check_writable(path: Path) -> None:
    """Fails before a long job, and not after it."""
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"{path} must be a file in a folder that exists")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"cannot write in {path.parent}: {error.strerror}") from None


@contextlib.contextmanager
def the_extra() -> Iterator[None]:
    """Says what to install if an import fails."""
    try:
        yield
    except ModuleNotFoundError as error:
        error.add_note('The examples need the "examples" extra: pip install ".[examples]"')
        raise


@contextlib.contextmanager
def exit_on_bad_input() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise SystemExit(f"error: {error}") from None
