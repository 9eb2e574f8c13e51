"""The tables that a lookup consults, in order."""

import functools
import hashlib
import pathlib
from typing import NamedTuple

import jax

from jax_ltblas._core.files import cache_folder
from jax_ltblas._core.options import Options
from jax_ltblas._table.changes import note_consulted
from jax_ltblas._table.store import store_at
from jax_ltblas._table.table import Table

SHIPPED_PATH = pathlib.Path(__file__).with_name("h100.json")


class Source(NamedTuple):
    name: str
    table: Table
    # Why the table is empty although its file is not.
    damage: str | None = None
    # If so, it was tuned for no program in particular.
    is_shipped: bool = False


def cache_path() -> pathlib.Path:
    return cache_folder() / "tuning.json"


def must_choose_alike(options: Options) -> bool:
    """Whether other processes must compile the same program, which local timings would not give."""
    return options.deterministic or jax.process_count() > 1


def user_table_path(options: Options) -> pathlib.Path | None:
    if options.table is not None:
        return pathlib.Path(options.table)
    return None if must_choose_alike(options) else cache_path()


@functools.cache
def shipped_table() -> Table:
    return Table.load(SHIPPED_PATH)


def sources_for(options: Options) -> list[Source]:
    shipped = Source("the shipped table", shipped_table(), is_shipped=True)
    if (path := user_table_path(options)) is None:
        return [shipped]
    note_consulted(path)
    store = store_at(path)
    return [
        Source(str(path), store.read(required=options.table is not None), store.damage),
        shipped,
    ]


def digest_of_verdicts(options: Options) -> str:
    """Of the tuned entries that a lookup reads. A first compile's search does not change it."""
    entries = [
        sorted(repr(entry) for entry in source.table._listed() if entry.origin != "search")
        for source in sources_for(options)
    ]
    return hashlib.sha256(repr(entries).encode()).hexdigest()
