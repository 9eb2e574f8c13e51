"""A table's JSON. Every later release must read what this one writes."""

import json
import reprlib
from collections.abc import Collection, Iterable
from typing import Any, get_args

from jax_ltblas._table.entry import Entry, Key, Origin, Way

FORMAT = "jax_ltblas tuning table"
VERSION = 1


class NewerFormatError(ValueError):
    """The file is sound, but from a later release."""


def encode(entries: Iterable[Entry]) -> str:
    """Sorted, with a line for each way, so that a change of one entry is a small diff."""
    blocks = ",\n".join(map(_encode_entry, sorted(entries, key=lambda entry: entry.key)))
    listed = f"[\n{blocks}\n  ]" if blocks else "[]"
    return f'{{\n  "format": "{FORMAT}",\n  "version": {VERSION},\n  "entries": {listed}\n}}\n'


def _encode_entry(entry: Entry) -> str:
    operation, problem, gpu, library = map(json.dumps, entry.key)
    ways = ",\n".join(f"        {json.dumps(way._asdict())}" for way in entry.ways)
    return (
        f'    {{\n      "operation": {operation}, "problem": {problem},\n'
        f'      "gpu": {gpu}, "library": {library}, "jax": {json.dumps(entry.jax)}, '
        f'"origin": "{entry.origin}",\n'
        f'      "ways": [\n{ways}\n      ]\n    }}'
    )


def decode(data: bytes) -> list[Entry]:
    """Raises ValueError with the cause."""
    if not data.strip():
        raise ValueError("the file is empty")
    try:
        document = json.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not UTF-8, from byte {error.start}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'it lacks "format": "{FORMAT}"')
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise NewerFormatError(f"its format is version {version}; upgrade jax_ltblas to read it")
    _require(type(version) is int and version == VERSION, "version", version)
    _, _, listed = _fields(document, ("format", "version", "entries"))
    _require(isinstance(listed, list), "entries", listed)
    entries = []
    for number, fields in enumerate(listed, 1):
        try:
            entries.append(_decode_entry(fields))
        except ValueError as error:
            raise ValueError(f"entry {number}: {error}") from None
    return entries


def _decode_entry(fields: Any) -> Entry:
    texts = (*Key._fields, "jax")
    *key, jax, origin, ways = _fields(fields, (*texts, "origin", "ways"))
    for name in texts:
        _require(isinstance(fields[name], str), name, fields[name])
    _require(origin in get_args(Origin), "origin", origin)
    _require(isinstance(ways, list) and ways != [], "ways", ways)
    return Entry(Key(*key), origin, tuple(map(_decode_way, ways)), jax)


def _decode_way(fields: Any) -> Way:
    way = Way(*_fields(fields, Way._fields))
    _require(way.implementation in ("ffi", "xla"), "implementation", way.implementation)
    time = way.microseconds
    _require(type(time) in (int, float) and 0 < time < 2**63, "microseconds", time)
    _require(isinstance(way.settings, dict), "settings", way.settings)
    return way


def _fields(value: Any, names: Collection[str]) -> list[Any]:
    """An unknown field is refused, since saving the table would drop it."""
    if not isinstance(value, dict) or set(value) != set(names):
        found = reprlib.repr(list(value) if isinstance(value, dict) else value)
        raise ValueError(f"expected the fields {', '.join(names)}, not {found}")
    return [value[name] for name in names]


def _require(condition: bool, name: str, value: Any) -> None:
    if not condition:
        raise ValueError(f'"{name}" cannot be {reprlib.repr(value)}')
