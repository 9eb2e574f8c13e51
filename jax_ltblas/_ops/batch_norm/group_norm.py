"""`group_norm`, which is a batch norm whose channels are each example's own, in groups."""

import numbers
from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import ArrayLike

from jax_ltblas._core.operands import dispatch
from jax_ltblas._core.options import Implementation, Options, resolve_options
from jax_ltblas._ops.batch_norm.api import Activation, Arguments, Call, Layer
from jax_ltblas._ops.batch_norm.reference import other_axes
from jax_ltblas._ops.batch_norm.steps import Devices


def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    num_groups: int,
    epsilon: ArrayLike = 1e-6,
    activation: Activation = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Normalises each example's groups of neighbouring channels, as `flax.nnx.GroupNorm` does.

    Args:
        x: has the examples first, and the channels last. A vector is one example.
        scale, bias: one value a channel, or `None`.
        num_groups: must divide the channels.
        implementation: as in `options`; `None` takes it from there.

    Returns:
        `activation(normalised * scale + bias)` in x's type.
    """
    return in_groups("group_norm", x, scale, bias, num_groups, epsilon, activation, implementation)


def in_groups(
    operation: str,
    x: Any,
    scale: Any,
    bias: Any,
    num_groups: Any,
    epsilon: Any,
    activation: Any,
    implementation: Implementation | None,
    *,
    reduction_axes: int | Sequence[int] | None = None,
    mask: Any = None,
    axis_name: Any = None,
    axis_index_groups: Any = None,
) -> jax.Array:
    """Gives `group_norm`, with the further arguments of Flax's layer."""
    given = Arguments(operation)
    x = given.array("x", x)
    if not x.ndim:
        raise ValueError(f"{operation}: x needs an axis of channels, but is a scalar")
    channels, last = x.shape[-1], x.ndim - 1
    if not isinstance(num_groups, numbers.Integral):
        raise TypeError(f"{operation}: num_groups must be a static integer, not {num_groups!r}")
    if jax.export.is_symbolic_dim(channels):
        raise ValueError(f"{operation}: the channels, last in x {x.shape}, must not be symbolic")
    num_groups = int(num_groups)
    if num_groups < 1 or channels % num_groups:
        raise ValueError(
            f"{operation}: num_groups {num_groups} must divide the {channels} channels, which are "
            f"the last axis of x {x.shape}"
        )
    parameters = {"scale": given.optional("scale", scale), "bias": given.optional("bias", bias)}
    for name, value in parameters.items():
        if value is not None and value.shape not in ((), (1,), (channels,)):
            raise ValueError(f"{operation}: {name} {value.shape} does not fit {channels} channels")
    reduced = range(1, last) if reduction_axes is None else given.axes(reduction_axes, x)
    axes = (*other_axes(last, tuple(reduced)), last)
    return dispatch(
        _group_norm,
        operation,
        Layer(axes, given.activation(activation), max(channels // num_groups, 1)),
        given.devices(axis_name, axis_index_groups),
        resolve_options(implementation),
        given.optional("mask", mask),
        x,
        *parameters.values(),
        None,
        given.scalar("epsilon", epsilon),
    )


def _group_norm(
    operation: str, layer: Layer, devices: Devices, options: Options, mask: Any, *arguments: Any
) -> jax.Array:
    return Call(operation, layer, options, *arguments).train(mask, devices)[0]
