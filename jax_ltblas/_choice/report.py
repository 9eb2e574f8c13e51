"""What `explain` returns."""

import dataclasses
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, Literal


@dataclasses.dataclass(frozen=True)
class Entry:
    """One distinct problem, what will run it, and why."""

    problem: str
    implementation: Literal["ffi", "xla", "unsupported"]
    reason: str


class Report(Sequence[Entry]):
    """A sequence of entries that prints as a table."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._entries = tuple(dict.fromkeys(entries))

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: Any) -> Any:
        return self._entries[index]

    def __repr__(self) -> str:
        if not self._entries:
            return "No jax_ltblas operation runs in this function."
        width = max(len("runs on"), *(len(entry.implementation) for entry in self._entries)) + 2
        lines = [f"{'runs on':<{width}}problem, and why"]
        for entry in self._entries:
            lines.append(f"{entry.implementation:<{width}}{entry.problem}")
            lines.append(textwrap.indent(entry.reason, " " * (width + 2)))
        return "\n".join(lines)
