"""Tells one version of this package's code from another."""

import functools
import hashlib
import pathlib


@functools.cache
def source_digest() -> str:
    """Unlike a version number, it also changes between releases."""
    sources = sorted(pathlib.Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
