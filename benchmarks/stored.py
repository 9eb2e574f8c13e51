"""A file of results: a line of JSON for each row of the benchmark, all from one kind of card."""

import json
import pathlib
from collections.abc import Iterable, Sequence
from typing import Any

# A result is a row of `bench --json`, with the `date` and the `setup` that gave it.
Result = dict[str, Any]

ROOT = pathlib.Path(__file__).resolve().parents[1]
PATH = ROOT / "benchmarks/results/h100.jsonl"


def load(path: pathlib.Path) -> dict[str, Result]:
    """Returns the results by name, in the file's order."""
    results = {}
    for number, line in enumerate(path.read_text("utf-8").splitlines(), 1):
        try:
            result = json.loads(line)
            results[result["name"]] = result
            card_of(result), is_right(result)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"{path}, line {number}, is not a result: {error!r}") from None
    return results


def card_of(result: Result) -> str:
    return result["setup"]["device"]


def is_right(result: Result) -> bool:
    """A wrong result of PyTorch's does not count, as it is no fault of this package."""
    return not any(cell.get("wrong") for name, cell in result["cells"].items() if name != "pytorch")


def require_one_card(path: pathlib.Path, cards: Iterable[str]) -> None:
    """Raises ValueError unless `cards` and those of the file's results are all the same."""
    if len(distinct := {*cards, *map(card_of, load(path).values())}) > 1:
        raise ValueError(f"{path} cannot mix results from {' and '.join(sorted(distinct))}")


def merge(path: pathlib.Path, new: Sequence[Result], order: Sequence[str]) -> None:
    """Adds or replaces results. Those whose names are not in `order` stay, at the end."""
    require_one_card(path, map(card_of, new))
    results = load(path) | {result["name"]: result for result in new}
    names = dict.fromkeys([*(name for name in order if name in results), *results])
    # Renaming keeps the file whole when a run is cut off.
    draft = path.with_suffix(".draft")
    draft.write_text("".join(json.dumps(results[name]) + "\n" for name in names), "utf-8")
    draft.replace(path)
