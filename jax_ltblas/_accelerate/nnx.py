"""Carries Flax NNX objects into a trace, and their updates out of it."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax

_TAG = "jax_ltblas.accelerate"


def call_with_updates(
    trace: Callable[[Callable[[], Any]], Any],
    f: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
) -> Any:
    """`trace(lambda: f(*args, **kwargs))`. `f` may itself be a model, or a method of one."""
    # Whoever holds such an object has imported Flax.
    nnx: Any = sys.modules.get("flax.nnx")

    def is_node(x: Any) -> bool:
        return isinstance(x, nnx.Variable | nnx.Pytree)

    def holds_node(x: Any) -> bool:
        return any(map(is_node, jax.tree.leaves(x, is_node)))

    if nnx is None:
        return trace(lambda: f(*args, **kwargs))
    if inspect.ismethod(f) and is_node(owner := f.__self__):
        f, args = f.__func__, (owner, *args)
    inputs = [f, *args, *kwargs.values()]
    # Flax rebuilds what it is given, so it gets only the inputs that it must.
    indices = [index for index, x in enumerate(inputs) if holds_node(x)]
    if not indices:
        return trace(lambda: f(*args, **kwargs))

    def call(pure: Any) -> tuple[Any, Any]:
        copies = nnx.from_tree(pure, ctxtag=_TAG, is_inner=True)
        nodes = list(filter(is_node, jax.tree.leaves(copies, is_node)))
        by_index = dict(zip(indices, copies, strict=True))
        function, *values = (by_index.get(index, x) for index, x in enumerate(inputs))
        before = jax.tree.flatten(nnx.to_tree(nodes))
        out = function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
        if not holds_node(out) and _are_same(before, jax.tree.flatten(nnx.to_tree(nodes))):
            return None, out
        return nnx.to_tree((nodes, out), ctxtag=_TAG), None

    with nnx.update_context(_TAG):
        pure = nnx.to_tree([inputs[index] for index in indices], ctxtag=_TAG)
        updated, out = trace(functools.partial(call, pure))
        # Flax forbids writing to a model that an outer `jit` has closed over, even the same values.
        return out if updated is None else nnx.from_tree(updated, ctxtag=_TAG, is_inner=False)[1]


def _are_same(before: tuple[list[Any], Any], after: tuple[list[Any], Any]) -> bool:
    return before[1] == after[1] and all(map(operator.is_, before[0], after[0]))
