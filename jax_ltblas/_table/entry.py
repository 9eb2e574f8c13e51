"""What a table knows of one problem."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, get_args

import jax

# JSON that only the operation understands.
Settings = Mapping[str, Any]
# From the least to the most thorough.
Origin = Literal["search", "import", "tune"]


def rounded(microseconds: float) -> float:
    """To the four digits that a table keeps of a time."""
    return float(f"{microseconds:.4g}")


class Key(NamedTuple):
    operation: str
    problem: str
    gpu: str
    library: str


# The settings of an XLA way whose result was wrong, so that only its time is of use.
DROPPED = {"dropped": True}


class Way(NamedTuple):
    """One way to run a problem."""

    implementation: Literal["ffi", "xla"]
    microseconds: float
    settings: Settings


@dataclasses.dataclass(frozen=True)
class Entry:
    key: Key
    origin: Origin
    # In order of preference, and never empty.
    ways: tuple[Way, ...]
    # For people, who may want to tune again for a much newer XLA.
    jax: str = jax.__version__

    def first(self, implementation: str) -> Way | None:
        return next((way for way in self.ways if way.implementation == implementation), None)

    @property
    def is_compared_with_xla(self) -> bool:
        return self.first("xla") is not None

    @property
    def lead(self) -> float | None:
        """XLA's time over the handler's, if both were measured."""
        ffi, xla = self.first("ffi"), self.first("xla")
        return xla.microseconds / ffi.microseconds if ffi and xla else None

    @property
    def merit(self) -> tuple[Any, ...]:
        """Decides between entries for one key. Its last part makes the order of merging moot."""
        thoroughness = get_args(Origin).index(self.origin)
        return self.is_compared_with_xla, thoroughness, -self.ways[0].microseconds, repr(self)
