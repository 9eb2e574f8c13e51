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

_TAG = "jax_ltblas.accelerate"

Trace = Callable[[Callable[[], Any]], Any]


def call_with_updates(
    trace: Trace, f: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Any:
    """`trace(lambda: f(*args, **kwargs))`. `f` may be a model, or a method or partial of one."""
    # Whoever holds such an object has imported Flax.
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return trace(lambda: f(*args, **kwargs))
    while type(f) is functools.partial:
        args, kwargs = (*f.args, *args), {**f.keywords, **kwargs}
        f = f.func
    bridge = _Bridge(nnx)
    if inspect.ismethod(f) and bridge.is_node(owner := f.__self__):
        f, args = f.__func__, (owner, *args)
    return bridge.call(trace, lambda f, args, kwargs: f(*args, **kwargs), (f, args, dict(kwargs)))


class _Given:
    """Stands for an object of the caller's in a result. It is no pytree, so nothing rebuilds it."""

    def __init__(self, node: Any) -> None:
        self.node = node


class _Updates(NamedTuple):
    # For each input, the changed part of its state; None if its structure changed too.
    states: list[Any]
    # Those whose structure changed, and the result, as Flax packs them.
    packed: Any


class _Bridge:
    def __init__(self, nnx: Any) -> None:
        self._nnx = nnx

    def is_node(self, x: Any) -> bool:
        return isinstance(x, self._nnx.Variable | self._nnx.Pytree | _Given)

    def call(self, trace: Trace, f: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
        nnx, nodes = self._nnx, self._nodes_in(inputs)
        if not nodes:
            return trace(lambda: f(*inputs))
        parts = self._parts(nodes)
        orders = {path: list(names) for path, part in parts.items() if (names := _names(part))}

        def on_copies(pure: Any) -> _Updates:
            copies = nnx.from_tree(pure, ctxtag=_TAG, is_inner=True)
            copied_parts, supply = self._parts(copies), iter(copies)
            _put_in_order(copied_parts, orders)
            before = list(map(self._snapshot, copies))
            out = f(*self._replace_nodes(inputs, lambda _: next(supply)))
            states = list(map(self._changes, copies, before))
            reshaped = [copy for copy, state in zip(copies, states, strict=True) if state is None]
            given = {id(part): _Given(parts[path]) for path, part in copied_parts.items()}
            out = self._replace_nodes(out, lambda node: given.get(id(node), node))
            return _Updates(states, nnx.to_tree((reshaped, out), ctxtag=_TAG))

        with nnx.update_context(_TAG):
            states, packed = trace(functools.partial(on_copies, nnx.to_tree(nodes, ctxtag=_TAG)))
            for node, state in zip(nodes, states, strict=True):
                # Writing a state onto itself raises if Flax forbids the change. Failing later,
                # halfway through a new structure, would leave the model without its attributes.
                nnx.update([node], nnx.state([node], graph=True) if state is None else state)
            _, out = nnx.from_tree(packed, ctxtag=_TAG, is_inner=False)
        if any(state is None for state in states):
            _put_in_order(self._parts(nodes), orders)
        return self._replace_nodes(out, lambda x: x.node if isinstance(x, _Given) else x)

    def _stops_at(self, x: Any) -> bool:
        # JAX would sort a dictionary's keys, and fail on some.
        return type(x) is dict or self.is_node(x)

    def _nodes_in(self, x: Any) -> list[Any]:
        if self.is_node(x):
            return [x]
        inner = x.values() if type(x) is dict else jax.tree.leaves(x, self._stops_at)
        return [node for each in inner if each is not x for node in self._nodes_in(each)]

    def _replace_nodes(self, x: Any, replace: Callable[[Any], Any]) -> Any:
        """Rebuilds only the containers that hold one."""
        if self.is_node(x):
            return replace(x)
        if not self._nodes_in(x):
            return x
        if type(x) is dict:
            return {key: self._replace_nodes(value, replace) for key, value in x.items()}
        children, structure = jax.tree.flatten(x, lambda each: each is not x)
        return jax.tree.unflatten(structure, [self._replace_nodes(c, replace) for c in children])

    def _parts(self, nodes: Sequence[Any]) -> dict[Any, Any]:
        """Every module, variable and dictionary in them, by its path."""
        parts = self._nnx.iter_graph(list(nodes), graph=True)
        return {path: part for path, part in parts if self._stops_at(part)}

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


def _names(part: Any) -> dict[Any, Any]:
    return part if type(part) is dict else getattr(part, "__dict__", {})


def _put_in_order(parts: Mapping[Any, Any], orders: Mapping[Any, Sequence[Any]]) -> None:
    """Flax sorts what it rebuilds, which would reorder a loop over a dictionary of layers."""
    for path, part in parts.items():
        names = _names(part)
        for name in dict.fromkeys([*orders.get(path, ()), *names]):
            if name in names:
                names[name] = names.pop(name)
