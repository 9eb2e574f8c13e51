"""The one file that relies on what JAX keeps private. CI tries it on the oldest and newest JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src import api_util, checkify, core, sharding_impls
from jax._src.interpreters import batching, mlir, partial_eval
from jax._src.lax import lax
from jax._src.lib import _profiler
from jax.sharding import NamedSharding

CanonicalPrecision = (
    tuple[jax.lax.Precision, jax.lax.Precision] | jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset
)


def resolve_precision(precision: Any) -> CanonicalPrecision:
    """Applies `jax.default_matmul_precision` now, so that no later context can."""
    return lax.canonicalize_precision(precision) or (jax.lax.Precision.DEFAULT,) * 2


def index_tuple(axes: Any) -> tuple[int, ...]:
    return api_util._ensure_index_tuple(axes)


def abstract_results(function: Callable[..., Any], *avals: Any) -> list[Any]:
    """Like `jax.eval_shape`, but on abstract values, with their sharding and varying axes."""
    debug_info = api_util.debug_info("jax_ltblas", function, avals, {})
    return partial_eval.abstract_eval_fun(function, *avals, debug_info=debug_info)


def align_varying_axes(*operands: jax.Array) -> list[jax.Array]:
    """Inside `shard_map`, makes every operand vary over the axes that any of them does."""
    return list(core.auto_insert_reshard(*operands))


def with_weak_type(value: jax.Array, dtype: np.dtype, weak_type: bool) -> jax.Array:
    return lax._convert_element_type(value, dtype, weak_type, warn_on_complex_to_real_cast=False)


def explicit_sharding(aval: Any) -> NamedSharding | None:
    """The value's sharding, if its mesh has axes whose sharding is part of the type."""
    return aval.sharding if aval.sharding.mesh.explicit_axes else None


def has_reduction_annotation(aval: Any) -> bool:
    return bool(aval.sharding.spec.unreduced or aval.sharding.spec.reduced)


def sharding_with_batch_axis(axis_data: Any, sharding: NamedSharding) -> NamedSharding:
    return batching.get_sharding_for_vmap(axis_data, sharding, 0)


def is_partitioned(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether XLA will split this operation's operands among devices after lowering."""
    context = ctx.module_context.axis_context
    if isinstance(context, sharding_impls.SPMDAxisContext):
        return any(
            size > 1 and axis not in context.manual_axes
            for axis, size in context.mesh.shape.items()
        )
    return context.num_devices > 1


def lowering_platforms(ctx: mlir.LoweringRuleContext) -> tuple[str, ...]:
    return mlir._platforms_for_eqn(ctx)


def is_exporting(ctx: mlir.LoweringRuleContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def traced_transpose(value: Any) -> tuple[jax.Array, tuple[int, ...]] | None:
    """The operand and permutation of the transpose that made a value, if it is being staged."""
    equation: Any = getattr(value, "parent", None)
    if getattr(equation, "primitive", None) is not jax.lax.transpose_p:
        return None
    return equation.in_tracers[0], tuple(equation.params["permutation"])


def is_staging() -> bool:
    """Whether operations are being collected into a program, as under `jit`, and not run."""
    trace: Any = core.trace_ctx.trace
    while trace is not None and not isinstance(trace, partial_eval.DynamicJaxprTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def register_nan_check(primitive: Any) -> None:
    """Makes `checkify.float_checks` look at the primitive's results."""
    checkify.error_checks[primitive] = functools.partial(checkify.nan_error_check, primitive)


def profile(action: Callable[[], None], options: Any) -> Any:
    """The profile of an action, which `jax.profiler.trace` would write to disk and convert."""
    session = _profiler.ProfilerSession(options)
    try:
        action()
    finally:
        data = session.stop_and_get_profile_data()
    return data
