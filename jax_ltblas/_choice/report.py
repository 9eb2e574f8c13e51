"""Reports: sequences of records that print as a table and render in a notebook."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Protocol, TypeVar

from jax_ltblas._core.listing import Listing

NO_OPERATIONS = "No jax_ltblas operation feeds an array that this function returns."


class Record(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]
    _HEADINGS: ClassVar[tuple[str, ...]]

    @property
    def reason(self) -> str: ...

    def _cells(self) -> tuple[str, ...]: ...


R = TypeVar("R", bound=Record)


class Report(Sequence[R]):
    def __init__(self, records: Iterable[R], footer: str = "") -> None:
        self._records = tuple(records)
        self._footer = footer

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: Any) -> Any:
        return self._records[index]

    def as_dicts(self) -> list[dict[str, Any]]:
        """Plain data, as `json.dumps` and `pandas.DataFrame` take it."""
        return [dataclasses.asdict(record) for record in self._records]

    def _listing(self) -> Listing:
        headings = self._records[0]._HEADINGS if self._records else ()
        rows = [(record._cells(), record.reason) for record in self._records]
        return Listing(headings, rows, self._footer)

    def __repr__(self) -> str:
        return self._listing().as_text()

    def _repr_html_(self) -> str:
        return self._listing().as_html()
