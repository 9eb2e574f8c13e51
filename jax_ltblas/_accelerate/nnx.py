"""Carries Flax NNX objects into a trace, and their updates out of it.

Flax lets an object change only in the trace that made it, so the function gets copies. Only what
it changed is written back: another argument may belong to an outer trace, as a frozen model does.
"""

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jax_ltblas._core.containers import found_in, replaced_in

_TAG = "jax_ltblas.accelerate"

# A tracing function takes a function, and the objects in which that may store arrays.
Trace = Callable[[Callable[[], Any], Any], Any]


def call_with_updates(
    trace: Trace, f: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Any:
    """Traces `f(*args, **kwargs)`. `f` may be a model, or a method or partial of one."""
    while type(f) is functools.partial:
        args, kwargs = (*f.args, *args), {**f.keywords, **kwargs}
        f = f.func
    inputs, closure = (f, args, dict(kwargs)), f.__closure__ if inspect.isfunction(f) else None

    def traced(function: Callable[[], Any]) -> Any:
        return trace(function, (inputs, closure))

    # A caller who holds an NNX object has already imported Flax.
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return traced(lambda: f(*args, **kwargs))
    return _Bridge(nnx).call(traced, lambda f, args, kwargs: f(*args, **kwargs), inputs, closure)


class _Updates(NamedTuple):
    # Each input has the changed part of its state here, or None if its structure changed too.
    states: list[Any]
    # Flax packs here the inputs whose structure changed, and the objects that the function made.
    packed: Any
    result: Any


class _Bridge:
    def __init__(self, nnx: Any) -> None:
        self._nnx = nnx

    def is_node(self, x: Any) -> bool:
        return isinstance(x, self._nnx.Variable | self._nnx.Pytree)

    def call(self, trace: Any, f: Callable[..., Any], inputs: tuple[Any, ...], closure: Any) -> Any:
        nnx, nodes = self._nnx, found_in(inputs, self.is_node)
        if not nodes:
            return trace(lambda: f(*inputs))
        parts = self._parts(nodes)
        made: list[Any] = []
        # These hold, by path, the orders and the caller's own containers as the function left them.
        orders: dict[Any, list[Any]] = {}
        kept: dict[Any, Any] = {}

        def on_copies(pure: Any) -> _Updates:
            copies = nnx.from_tree(pure, ctxtag=_TAG, is_inner=True)
            copied_parts = self._parts(copies)
            _put_in_order(copied_parts, _orders(parts))
            before = list(map(self._snapshot, copies))
            back = list(copied_parts.values()), [parts[path] for path in copied_parts]
            # The copies stand in the caller's own containers, so that assignments reach those.
            lent, _ = self._swapped((inputs, closure), *back[::-1])
            try:
                out = f(*lent)
            finally:
                self._swapped((inputs, closure), *back)
            out = self._swapped(out, *back)
            states = list(map(self._changes, copies, before))
            reshaped = [copy for copy, state in zip(copies, states, strict=True) if state is None]
            given = set(map(id, parts.values()))
            made.extend(x for x in found_in((out, inputs), self.is_node) if id(x) not in given)
            left, originals = self._parts([*copies, *made]), _by_id(*back)
            orders.update(_orders(left))
            kept.update({path: originals[id(x)] for path, x in left.items() if id(x) in originals})
            return _Updates(states, nnx.to_tree((reshaped, made), ctxtag=_TAG), out)

        with nnx.update_context(_TAG):
            states, packed, out = trace(
                functools.partial(on_copies, nnx.to_tree(nodes, ctxtag=_TAG))
            )
            for node, state in zip(nodes, states, strict=True):
                # Writing a state onto itself raises if Flax forbids the change. Failing later,
                # halfway through a new structure, would leave the model without its attributes.
                nnx.update([node], nnx.state([node], graph=True) if state is None else state)
            _, remade = nnx.from_tree(packed, ctxtag=_TAG, is_inner=False)
        self._put_back(self._parts([*nodes, *remade]), kept)
        _put_in_order(self._parts([*nodes, *remade]), orders)
        return self._swapped((out, inputs), made, remade)[0]

    def _swapped(self, tree: Any, old: Sequence[Any], new: Sequence[Any]) -> Any:
        by_id = _by_id(old, new)
        return replaced_in(tree, self.is_node, lambda node: by_id.get(id(node), node))

    def _put_back(self, parts: Mapping[Any, Any], kept: Mapping[Any, Any]) -> None:
        """Restores the caller's containers, since Flax replaces those that it rebuilds."""
        stale = {
            id(part): (part, kept[path])
            for path, part in parts.items()
            if not self.is_node(part) and kept.get(path, part) is not part
        }
        for part, original in stale.values():
            original.clear()
            (original.update if isinstance(original, dict) else original.extend)(part)
        for holder in [*parts.values(), *kept.values()] if stale else ():
            replaced_in(
                holder if isinstance(holder, list) else _names(holder),
                lambda x: id(x) in stale or self.is_node(x),
                lambda x: stale.get(id(x), (x, x))[1],
            )

    def _parts(self, nodes: Sequence[Any]) -> dict[Any, Any]:
        """Gives every module, variable, list and dictionary in the nodes, by its path."""
        parts = self._nnx.iter_graph(list(nodes), graph=True)
        return {
            path: part
            for path, part in parts
            if isinstance(part, dict | list) or self.is_node(part)
        }

    def _snapshot(self, node: Any) -> tuple[Any, dict[Any, Any]]:
        structure, state = self._nnx.split([node], graph=True)
        flat = self._nnx.to_flat_state(state)
        return structure, {path: (value, *jax.tree.flatten(value)) for path, value in flat}

    def _changes(self, node: Any, before: tuple[Any, dict[Any, Any]]) -> Any | None:
        (old_structure, old), (structure, new) = before, self._snapshot(node)
        if structure != old_structure:
            return None
        return self._nnx.from_flat_state(
            (path, value)
            for path, (value, leaves, tree) in new.items()
            if tree != old[path][2] or not all(map(operator.is_, leaves, old[path][1]))
        )


def _by_id(old: Sequence[Any], new: Sequence[Any]) -> dict[int, Any]:
    return dict(zip(map(id, old), new, strict=True))


def _orders(parts: Mapping[Any, Any]) -> dict[Any, list[Any]]:
    return {path: list(_names(part)) for path, part in parts.items()}


def _names(part: Any) -> dict[Any, Any]:
    return part if isinstance(part, dict) else getattr(part, "__dict__", {})


def _put_in_order(parts: Mapping[Any, Any], orders: Mapping[Any, Sequence[Any]]) -> None:
    """Undoes Flax's sorting, which would reorder a loop over a dictionary of layers."""
    for path, part in parts.items():
        names = _names(part)
        order = [name for name in dict.fromkeys([*orders.get(path, ()), *names]) if name in names]
        if order != list(names):
            for name in order:
                names[name] = names.pop(name)
