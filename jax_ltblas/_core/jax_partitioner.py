"""JAX's `custom_partitioning`, used from inside a lowering rule."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.mlir import ir
from jax.sharding import AbstractMesh, NamedSharding

from jax_ltblas._core import jax_internals
from jax_ltblas._core.dtypes import allowing


class Partition(NamedTuple):
    """XLA moves the operands to these shardings, and the results on from theirs."""

    mesh: AbstractMesh
    # What each device runs. It may name the mesh's axes in collectives.
    program: Callable[..., Sequence[jax.Array]]
    operands: Sequence[NamedSharding]
    results: Sequence[NamedSharding]


def without_mesh() -> contextlib.AbstractContextManager[Any]:
    return jax.sharding.use_abstract_mesh(AbstractMesh((), ()))


def _shard_map_mesh(ctx: Any) -> Any | None:
    return getattr(ctx.module_context.axis_context, "mesh", None)


def device_count(ctx: Any) -> int:
    """Among how many devices XLA will split this operation's operands after lowering."""
    context = ctx.module_context.axis_context
    if (mesh := _shard_map_mesh(ctx)) is None:
        return context.num_devices
    return int(np.prod([n for axis, n in mesh.shape.items() if axis not in context.manual_axes]))


def has_several_devices(ctx: Any) -> bool:
    """Of the whole program, which may then run collectives beside this operation."""
    mesh = _shard_map_mesh(ctx)
    return (ctx.module_context.axis_context.num_devices if mesh is None else mesh.size) > 1


def is_partitioned(ctx: Any) -> bool:
    return device_count(ctx) > 1


def mesh_sizes(ctx: Any) -> Sequence[int] | None:
    meshes = (aval.sharding.mesh for aval in (*ctx.avals_in, *ctx.avals_out))
    return next((mesh.axis_sizes for mesh in meshes if mesh.size == device_count(ctx)), None)


def obstacle(ctx: Any) -> str | None:
    """Why XLA could not call back for this operation."""
    if _shard_map_mesh(ctx) is not None:
        return "a custom call cannot be partitioned inside a shard_map over only some mesh axes"
    if jax_internals.is_exporting(ctx):
        return "a custom call that is partitioned outside shard_map cannot be exported"
    if not getattr(jax.config, "jax_use_shardy_partitioner", True):
        return "partitioning it needs Shardy, and jax_use_shardy_partitioner is off"
    return jax_internals.why_no_partitioning()


def lower_partitioned(
    ctx: Any,
    values: Sequence[ir.Value],
    partition: Callable[[Sequence[np.ndarray]], Partition],
    *,
    operands: Sequence[Sequence[int]],
    results: Sequence[Sequence[int]],
    precedence: Sequence[int],
    summed: Sequence[int],
    whole: Sequence[int],
    identity: str,
) -> Sequence[ir.Value]:
    """Lowers a call whose program `partition` gives when XLA compiles.

    `partition` takes, for each operand and then each result, the tile that each device holds along
    each dimension. Calls with one `identity` must be partitioned alike.
    """
    # `obstacle` has checked that these exist.
    from jax.experimental.custom_partitioning import (
        ArrayMapping,
        SdyShardingRule,
        custom_partitioning,
    )

    count, avals_out = device_count(ctx), ctx.avals_out

    order = [*precedence, *range(len(precedence), len(values))]

    def for_xla(items: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(items[index] for index in order)

    def from_xla(items: Sequence[Any]) -> list[Any]:
        return [items[order.index(index)] for index in range(len(order))]

    def callback(_: Any, operand_types: Any, result_types: Any) -> tuple[Any, ...]:
        types = (*from_xla(operand_types), *result_types)
        planned = partition([_tile_indices(each, count) for each in types])

        def on_one_device(*arrays: jax.Array) -> tuple[jax.Array, ...]:
            with without_mesh(), allowing(*arrays, *avals_out):
                return tuple(planned.program(*from_xla(arrays)))

        return planned.mesh, on_one_device, tuple(planned.results), for_xla(planned.operands)

    def as_first_named(factors: Sequence[int]) -> tuple[str, ...]:
        """Shardy refuses any other order."""
        named = [factor for array in (*for_xla(operands), *results) for factor in array]
        return _names(sorted(factors, key=named.index))

    call = custom_partitioning(lambda *_: tuple(jnp.zeros(a.shape, a.dtype) for a in avals_out))
    call.def_partition(
        callback,
        decode_shardings=False,
        sharding_rule=SdyShardingRule(
            tuple(ArrayMapping(*_names(factors)) for factors in for_xla(operands)),
            tuple(ArrayMapping(*_names(factors)) for factors in results),
            reduction_factors=as_first_named(summed),
            need_replication_factors=as_first_named(whole),
        ),
    )
    with without_mesh():
        bare = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in for_xla(ctx.avals_in)]
        (equation,) = jax.make_jaxpr(call)(*bare).eqns
        lowered = jax_internals.lower_custom_partitioning(
            ctx, for_xla(values), equation.params, identity
        )
    return [jax_internals.constrained(ctx, *pair) for pair in zip(lowered, avals_out, strict=True)]


def _names(factors: Sequence[int]) -> tuple[str, ...]:
    return tuple(f"f{factor}" for factor in factors)


def _tile_indices(array: jax.ShapeDtypeStruct, device_count: int) -> np.ndarray:
    sharding = jax_internals.hlo_sharding(array)
    indices = np.zeros((device_count, array.ndim), int)
    if sharding.is_tiled():
        tiles = np.indices(sharding.tile_assignment_dimensions())[: array.ndim]
        indices[list(sharding.tile_assignment_devices())] = tiles.reshape(array.ndim, -1).T
    return indices
