"""Gives a function copies of the NNX models that it refers to."""

import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any


def with_own_models(f: Callable[..., Any]) -> Callable[..., Any]:
    """An NNX model can update its state only in the trace that built it, so call this in that."""
    # A caller who holds a model has already imported Flax.
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return f
    seen: dict[int, Any] = {}

    def own(x: Any) -> Any:
        if id(x) not in seen:
            seen[id(x)] = x
            seen[id(x)] = copied(x)
        return seen[id(x)]

    def copied(x: Any) -> Any:
        if isinstance(x, nnx.Pytree):
            return nnx.clone(x)
        if isinstance(x, types.MethodType) and (owner := own(x.__self__)) is not x.__self__:
            return types.MethodType(x.__func__, owner)
        if type(x) is functools.partial:
            keywords = {name: own(value) for name, value in x.keywords.items()}
            parts: Any = [*map(own, (x.func, *x.args))]
            pairs = zip(
                (*parts, *keywords.values()), (x.func, *x.args, *x.keywords.values()), strict=True
            )
            return x if all(a is b for a, b in pairs) else functools.partial(*parts, **keywords)
        return _rebuilt(x, own) if isinstance(x, types.FunctionType) else x

    return own(f)


def _rebuilt(f: types.FunctionType, own: Callable[[Any], Any]) -> types.FunctionType:
    """Passes the closure and the globals that `f` names through `own`."""
    changed = {}
    for name in f.__globals__.keys() & set(_names(f.__code__)):
        value = f.__globals__[name]
        is_foreign = isinstance(value, types.FunctionType) and value.__module__ != f.__module__
        if not is_foreign and (new := own(value)) is not value:
            changed[name] = new
    cells = tuple(_own_cell(cell, own) for cell in f.__closure__ or ())
    if not changed and all(a is b for a, b in zip(cells, f.__closure__ or (), strict=True)):
        return f
    copy = types.FunctionType(f.__code__, f.__globals__ | changed, None, f.__defaults__, cells)
    copy.__kwdefaults__ = f.__kwdefaults__
    return functools.update_wrapper(copy, f)  # type: ignore[return-value]


def _own_cell(cell: types.CellType, own: Callable[[Any], Any]) -> types.CellType:
    if cell == types.CellType():
        return cell
    new = own(cell.cell_contents)
    return cell if new is cell.cell_contents else types.CellType(new)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
