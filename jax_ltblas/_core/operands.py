"""How a public function takes its arguments and calls its implementation."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jax_ltblas._core.jax_internals import explicit_sharding

T = TypeVar("T")

_CONVERTIBLE = (np.ndarray, np.generic, bool, int, float, complex)


def as_operand(operation: str, name: str, value: Any) -> jax.Array:
    """Converts what `jax.numpy` accepts, which excludes lists, to an array."""
    if isinstance(value, jax.Array):
        return value
    complaint = f"{operation}: {name} must be an array or a scalar of a JAX type"
    if not isinstance(value, _CONVERTIBLE) and not hasattr(value, "__jax_array__"):
        raise TypeError(f"{complaint}, not {type(value).__name__}")
    try:
        return jnp.asarray(value)
    except TypeError as error:
        raise TypeError(f"{complaint}: {error}") from error


def as_int32(x: jax.Array) -> jax.Array:
    """Saturates where a cast would wrap."""
    if not np.can_cast(x.dtype, np.int32):
        limits = np.iinfo(np.int32)
        x = jnp.clip(x, max(limits.min, np.iinfo(x.dtype).min), limits.max)
    return x.astype(np.int32)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _jitted(function: Callable[..., T], static: tuple[Any, ...], *arrays: Any) -> T:
    return function(*(s if a is None else a for s, a in zip(static, arrays, strict=True)))


def dispatch(function: Callable[..., T], *arguments: Any) -> T:
    """Calls `function`: as one cached program when eager, in line when traced.

    An inner `jit` would hide from a traced call that its operand is a transpose. Arguments other
    than arrays must be hashable.
    """
    static: list[Any] = []
    arrays: list[jax.Array | None] = []
    for argument in arguments:
        if isinstance(argument, jax.core.Tracer):
            return function(*arguments)
        is_array = isinstance(argument, jax.Array)
        static.append(None if is_array else argument)
        arrays.append(argument if is_array else None)
    return _jitted(function, tuple(static), *arrays)


def dispatch_trees(function: Callable[..., T], static: tuple[Any, ...], *trees: Any) -> T:
    """Does what `dispatch` does for `function(*static, *trees)`, whose trees hold the arrays."""
    leaves, structure = jax.tree.flatten(trees)
    return dispatch(_of_leaves, function, static, structure, *leaves)


def _of_leaves(function: Callable[..., T], static: Any, structure: Any, *leaves: jax.Array) -> T:
    return function(*static, *jax.tree.unflatten(structure, leaves))


def with_auto_axes(function: Callable[..., T], shardings: Any, *arguments: Any) -> T:
    """Leaves shardings to XLA inside the call. `shardings` are the results', if explicit."""
    if not (leaves := jax.tree.leaves(shardings)):
        return function(*arguments)
    mesh, settled = leaves[0].mesh, jax.tree.map(_settled, shardings)
    call = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=settled)
    if mesh.manual_axes:
        # shard_map cannot pass on a residual that was made under auto_axes.
        call = jax.checkpoint(call)
    arguments = jax.tree.map(lambda x: _on(x, _settled(jax.typeof(x).sharding)), arguments)
    return jax.tree.map(_on, call(*arguments), shardings)


def substituted(operands: Sequence[T], by_position: Mapping[int, T]) -> list[T]:
    return [by_position.get(position, x) for position, x in enumerate(operands)]


def is_spread_over_devices(x: jax.Array) -> bool:
    mesh = jax.typeof(x).sharding.mesh
    return any(size > 1 for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)


def sharding_like_x(arrays: Any) -> Any:
    """Gives the explicit sharding, if any, that splits tokens as the first of the arrays does.

    An x from the host has no mesh, and is whole on every device of the others' mesh.
    """
    x, *others = map(jax.typeof, jax.tree.leaves(arrays))
    if (sharding := next(filter(None, map(explicit_sharding, (x, *others))), None)) is None:
        return None
    return sharding.update(spec=jax.P(*x.sharding.spec.partitions[:-1], None))


def evenly_split(
    sharding: NamedSharding, names: Sequence[Any], shape: Sequence[int]
) -> NamedSharding:
    """Splits the leading axes of `shape` by the mesh axes in `names`, wherever that is even."""
    spec = []
    for name, length in zip(names, shape, strict=False):
        axes = (name,) if isinstance(name, str) else name or ()
        parts = math.prod(sharding.mesh.shape[axis] for axis in axes)
        spec.append(name if length % parts == 0 else None)
    return sharding.update(spec=jax.P(*spec))


def _settled(sharding: NamedSharding) -> NamedSharding:
    """Drops any pending sum, as auto_axes would take a whole sum for each device's part of it."""
    return sharding.update(spec=jax.P(*sharding.spec.partitions))


def _on(x: jax.Array, sharding: NamedSharding) -> jax.Array:
    present = jax.typeof(x).sharding.spec
    is_there = (present.reduced, present.unreduced) == (
        sharding.spec.reduced,
        sharding.spec.unreduced,
    )
    return x if is_there else jax.reshard(x, sharding)
