"""Finds and replaces values inside a caller's containers and objects.

Unlike `jax.tree`, it changes in place whatever can be changed, so containers keep their identity,
their order and their type, and it looks inside objects that are not pytrees.
"""

import collections
import contextlib
import itertools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

_OPAQUE = (
    *(jax.Array, jax.core.Tracer, np.ndarray, np.generic, str, bytes, int, float, types.NoneType),
    *(type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType),
)
_SCALARS = frozenset((str, bytes, int, float, bool, types.NoneType))
_LOST = object()
# Objects that are not pytrees can lead to most of the process. A tracer that lies deeper than this
# stays where it is, and JAX raises when it is used.
_MOST_NESTED_OBJECTS = 8


def found_in(tree: Any, is_wanted: Callable[[Any], bool]) -> list[Any]:
    """Lists each wanted value in `tree` once, in a fixed order."""
    found: dict[int, Any] = {}
    replaced_in(tree, is_wanted, lambda x: found.setdefault(id(x), x))
    return list(found.values())


def replaced_in(tree: Any, is_wanted: Callable[[Any], bool], replace: Callable[[Any], Any]) -> Any:
    """Replaces the wanted values. It gives `tree` itself, unless that had to be made again."""
    return _Walk(is_wanted, replace).visit(tree, 0)


@contextlib.contextmanager
def restoring_on_failure(tree: Any, is_lost: Callable[[Any], bool]) -> Iterator[None]:
    """After an exception, gives each place that holds a lost value its earlier value back."""
    before = _Walk(lambda _: False, lambda x: x)
    before.visit(tree, 0)
    try:
        yield
    except BaseException:
        _Walk(is_lost, lambda _: _LOST, before.places).visit(tree, 0)
        raise


class _Walk:
    def __init__(
        self,
        is_wanted: Callable[[Any], bool],
        replace: Callable[[Any], Any],
        places: dict[Any, Any] | None = None,
    ) -> None:
        self._is_wanted, self._replace = is_wanted, replace
        # This holds the value that each attribute and item had when it was first seen.
        self.places = places or {}
        # This keeps each visited object alive, so that no other can take its id.
        self._seen: dict[int, tuple[Any, Any]] = {}
        self._changes = 0

    def visit(self, x: Any, depth: int) -> Any:
        if self._is_wanted(x):
            new = self._replace(x)
        elif isinstance(x, _OPAQUE):
            return x
        elif id(x) in self._seen:
            new = self._seen[id(x)][1]
        else:
            self._seen[id(x)] = x, x
            new = self._inside(x, depth)
            self._seen[id(x)] = x, new
        self._changes += new is not x
        return new

    def _inside(self, x: Any, depth: int) -> Any:
        if _holds_only_scalars(x):
            return x
        is_pytree = isinstance(x, dict) or jax.tree_util.is_tree_node(type(x))
        if (depth := depth + (not is_pytree)) > _MOST_NESTED_OBJECTS:
            return x
        if isinstance(x, types.MethodType):
            owner = self.visit(x.__self__, depth)
            return x if owner is x.__self__ else types.MethodType(x.__func__, owner)
        for name in _attribute_names(x):
            # `object`'s own accessors pass by a frozen class's guard, and any class's hooks.
            try:
                old = object.__getattribute__(x, name)
            except (AttributeError, ValueError):
                continue
            if (new := self._held(x, name, old, depth)) is not old:
                object.__setattr__(x, name, new)
        if isinstance(x, dict | list | collections.deque):
            for key, old in list(x.items() if isinstance(x, dict) else enumerate(x)):
                if (new := self._held(x, (key,), old, depth)) is not old:
                    x[key] = new
        if isinstance(x, dict | set):
            self._replace_keys(x, depth)
        if isinstance(x, dict | set | list | collections.deque):
            return x
        return self._rebuilt(x, depth) if is_pytree or isinstance(x, tuple | frozenset) else x

    def _held(self, owner: Any, place: Any, old: Any, depth: int) -> Any:
        earlier = self.places.setdefault((id(owner), place), old)
        return earlier if (new := self.visit(old, depth)) is _LOST else new

    def _replace_keys(self, x: dict[Any, Any] | set[Any], depth: int) -> None:
        keys = [self.visit(key, depth) for key in list(x)]
        if not all(map(operator.is_, keys, x)):
            contents: Any = (
                dict(zip(keys, x.values(), strict=True)) if isinstance(x, dict) else keys
            )
            x.clear()
            x.update(contents)

    def _rebuilt(self, x: Any, depth: int) -> Any:
        base: Any = frozenset if isinstance(x, frozenset) else tuple
        if type(x) is tuple or not jax.tree_util.is_tree_node(type(x)):
            children, structure = list(x), None
        else:
            children, structure = jax.tree.flatten(x, lambda each: each is not x)
        before = self._changes
        new = [self.visit(child, depth) for child in children]
        if self._changes == before:
            return x
        if any(child is _LOST for child in new):
            return _LOST
        return base.__new__(type(x), new) if structure is None else structure.unflatten(new)


def _holds_only_scalars(x: Any) -> bool:
    """Says quickly whether a large container, such as a vocabulary, holds only scalars."""
    if type(x) not in (dict, list, tuple, set, frozenset) or len(x) < 64:
        return False
    for items in (x, x.values()) if type(x) is dict else (x,):
        kinds = set(map(type, items))
        if kinds <= {tuple, list}:
            kinds = set(map(type, itertools.chain.from_iterable(items)))
        if not kinds <= _SCALARS:
            return False
    return True


def _attribute_names(x: Any) -> list[str]:
    if isinstance(x, types.CellType):
        return ["cell_contents"]
    slots = (
        name
        for cls in type(x).__mro__
        if "__slots__" in vars(cls)
        for name, member in vars(cls).items()
        if isinstance(member, types.MemberDescriptorType)
    )
    return [*(vars(x) if type(x).__dictoffset__ else ()), *slots]
