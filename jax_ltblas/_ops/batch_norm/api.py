"""`batch_norm` and `batch_norm_inference`."""

import math
import numbers
import operator
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_ltblas._core.dtypes import is_real_float, keeps_kind, scale_dtype
from jax_ltblas._core.jax_internals import explicit_sharding
from jax_ltblas._core.operands import as_operand, dispatch
from jax_ltblas._core.options import Implementation, Options, resolve_options
from jax_ltblas._op.op import takes_reference
from jax_ltblas._ops.batch_norm.op import infer, infer_under_mask, train
from jax_ltblas._ops.batch_norm.reference import (
    Axes,
    Blend,
    Moments,
    Norm,
    at_least_one,
    count_values,
)
from jax_ltblas._ops.batch_norm.steps import Devices, Training, step_options

Activation = Literal["relu", "silu"] | None


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    running: Moments | None = None,
    momentum: ArrayLike = 0.99,
    unbiased: bool = False,
    axis: int | Sequence[int] = -1,
    epsilon: ArrayLike = 1e-5,
    residual: ArrayLike | None = None,
    activation: Activation = None,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    axis_index_groups: Sequence[Sequence[int]] | None = None,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, Moments]:
    """Normalises `x` over every axis but `axis`, by the batch's own statistics.

    Args:
        scale, bias: one value a channel, or `None`. With several axes, in the order that x has.
        running: moments to blend with, as `momentum * running + (1 - momentum) * batch`. They come
            back unchanged where the batch has no valid element.
        unbiased: multiply the batch variance by n / (n - 1), as PyTorch does, in the returned
            moments only.
        mask: broadcasts to x, and is true for the elements that count in the statistics.
        axis_name, axis_index_groups: also take the statistics over this mapped axis.
        implementation: as in `options`; `None` takes it from there.

    Returns:
        `activation(normalised * scale + bias + residual)` in x's type, and moments in at least f32.
    """
    given = Arguments("batch_norm")
    layer, arrays = _layer(given, x, scale, bias, residual, epsilon, axis, activation)
    return dispatch(
        _batch_norm,
        layer,
        given.devices(axis_name, axis_index_groups),
        bool(unbiased),
        resolve_options(implementation),
        given.optional("mask", mask),
        given.scalar("momentum", momentum, most=1),
        *((None, None) if running is None else given.moments("running", running)),
        *arrays,
    )


def batch_norm_inference(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    moments: Moments,
    *,
    axis: int | Sequence[int] = -1,
    epsilon: ArrayLike = 1e-5,
    residual: ArrayLike | None = None,
    activation: Activation = None,
    mask: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Gives `activation((x - mean) / sqrt(var + epsilon) * scale + bias + residual)` in x's type.

    The arguments are `batch_norm`'s. `mask` only keeps a NaN in the padding out of the gradients.
    """
    given = Arguments("batch_norm_inference")
    layer, arrays = _layer(given, x, scale, bias, residual, epsilon, axis, activation)
    options = resolve_options(implementation)
    mask = given.optional("mask", mask)
    return dispatch(_inference, layer, options, mask, *given.moments("moments", moments), *arrays)


class Arguments:
    """Checks the arguments of one call, and names its function in errors."""

    def __init__(self, operation: str) -> None:
        self._operation = operation

    def array(self, name: str, value: Any) -> jax.Array:
        array = as_operand(self._operation, name, value)
        if not keeps_kind(array.dtype, np.dtype(float)):
            raise TypeError(f"{self._operation}: {name} must be real, not {array.dtype}")
        return array

    def optional(self, name: str, value: Any) -> jax.Array | None:
        return None if value is None else self.array(name, value)

    def moments(self, name: str, value: Any) -> Moments:
        if not isinstance(value, tuple | list) or len(value) != 2:
            raise TypeError(
                f"{self._operation}: {name} must be lt.Moments(mean, var), "
                f"not {type(value).__name__}"
            )
        return Moments(self.array(f"{name}.mean", value[0]), self.array(f"{name}.var", value[1]))

    def scalar(self, name: str, value: Any, most: float = math.inf) -> float | jax.Array:
        """Checks a scalar, and gives it as a Python number unless it is traced."""
        if not isinstance(value, numbers.Real) and self.array(name, value).ndim:
            raise ValueError(f"{self._operation}: {name} must be a scalar, not {np.shape(value)}")
        if isinstance(value, jax.core.Tracer):
            return value
        if not (0 <= (number := float(value)) <= most and math.isfinite(number)):
            limits = f"from 0 to {most:g}" if math.isfinite(most) else "finite and at least 0"
            raise ValueError(f"{self._operation}: {name} must be {limits}, not {number}")
        return number

    def axes(self, axis: Any, x: jax.Array) -> Axes:
        try:
            given = [*map(operator.index, axis if isinstance(axis, Sequence) else [axis])]
        except TypeError:
            raise TypeError(
                f"{self._operation}: axis must be a static integer or a tuple of them, not {axis!r}"
            ) from None
        if not all(-x.ndim <= each < x.ndim for each in given):
            raise ValueError(f"{self._operation}: axis {axis} is out of range for x {x.shape}")
        axes = sorted({each % x.ndim for each in given})
        if len(axes) < len(given):
            raise ValueError(f"{self._operation}: axis {axis} names an axis twice")
        return tuple(axes)

    def devices(self, axis_name: Any, groups: Any) -> Devices:
        if groups is not None and axis_name is None:
            raise ValueError(f"{self._operation}: axis_index_groups needs an axis_name")
        try:
            indices = [] if groups is None else [tuple(map(operator.index, g)) for g in groups]
        except TypeError:
            raise TypeError(
                f"{self._operation}: axis_index_groups must be lists of integers, not {groups!r}"
            ) from None
        name = tuple(axis_name) if isinstance(axis_name, list) else axis_name
        return Devices(name, None if groups is None else tuple(indices))

    def activation(self, activation: Any) -> str | None:
        if not isinstance(activation, str | None) or activation not in (None, "relu", "silu"):
            raise ValueError(
                f'{self._operation}: activation must be None, "relu" or "silu", not {activation!r}'
            )
        return activation


class Fitter:
    """Fits other arrays to x and to its channels, shardings too."""

    def __init__(self, operation: str, x: jax.Array, axes: Axes) -> None:
        self._operation, self._axes = operation, axes
        self.x = x.astype(x.dtype if is_real_float(x.dtype) else float)

    def to_x(self, name: str, value: jax.Array) -> jax.Array:
        self._check(name, value, self.x.shape, f"x {self.x.shape}")
        return self._broadcast(value.astype(self.x.dtype), range(self.x.ndim))

    def to_channels(self, name: str, value: Any, *, may_be_wider: bool = False) -> jax.Array:
        shape, dtype = tuple(self.x.shape[axis] for axis in self._axes), scale_dtype(self.x.dtype)
        value = jnp.asarray(value)
        self._check(name, value, shape, f"{shape}, the axes {self._axes} of x {self.x.shape}")
        is_wider = is_real_float(value.dtype) and value.dtype.itemsize > dtype.itemsize
        keeps_type = may_be_wider and is_wider and not jax.typeof(value).weak_type
        return self._broadcast(value.astype(value.dtype if keeps_type else dtype), self._axes)

    def as_mask(self, mask: jax.Array) -> jax.Array:
        self._check("mask", mask, self.x.shape, f"x {self.x.shape}")
        return jnp.expand_dims(mask.astype(bool), range(self.x.ndim - mask.ndim))

    def _check(self, name: str, value: jax.Array, shape: Sequence[int], target: str) -> None:
        pairs = zip(reversed(value.shape), reversed(shape), strict=False)
        if value.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in pairs):
            raise ValueError(f"{self._operation}: {name} {value.shape} does not fit {target}")

    def _broadcast(self, value: jax.Array, axes: Sequence[int]) -> jax.Array:
        shape = [self.x.shape[axis] for axis in axes]
        if sharding := explicit_sharding(jax.typeof(self.x)):
            partitions = tuple(sharding.spec.partitions[axis] for axis in axes)
            sharding = sharding.update(spec=sharding.spec.update(partitions=partitions))
        places = range(len(shape) - value.ndim, len(shape))
        return lax.broadcast_in_dim(value, shape, places, out_sharding=sharding)


class Layer(NamedTuple):
    axes: Axes
    activation: str | None
    group_size: int = 1


def _layer(
    given: Arguments,
    x: Any,
    scale: Any,
    bias: Any,
    residual: Any,
    epsilon: Any,
    axis: Any,
    activation: Any,
) -> tuple[Layer, Sequence[Any]]:
    """Gives the static part of the arguments, and the rest as a `Call` takes it."""
    x = given.array("x", x)
    optional = map(given.optional, ("scale", "bias", "residual"), (scale, bias, residual))
    layer = Layer(given.axes(axis, x), given.activation(activation))
    return layer, (x, *optional, given.scalar("epsilon", epsilon))


class Call:
    """What each public function does around its primitives."""

    def __init__(self, operation: str, layer: Layer, options: Options, *arguments: Any) -> None:
        x, scale, bias, residual, self._epsilon = arguments
        self.fit = fit = Fitter(operation, x, layer.axes)
        self._operands = (
            fit.x,
            fit.to_channels("scale", 1 if scale is None else scale),
            fit.to_channels("bias", 0 if bias is None else bias),
        )
        residuals = () if residual is None else (fit.to_x("residual", residual),)
        # With no activation after it, XLA fuses a residual with what comes next.
        self._fused = residuals if layer.activation else ()
        self._added = () if layer.activation else residuals
        self._has_traced_epsilon = not isinstance(self._epsilon, float)
        epilogue: Any = "add_" * bool(self._fused) + (layer.activation or "none")
        epsilon = 0.0 if self._has_traced_epsilon else self._epsilon
        self._norm = Norm(layer.axes, epsilon, epilogue, layer.group_size)
        is_reference = takes_reference(options, *map(jax.typeof, self._operands))
        self._options = None if is_reference else options

    def train(self, mask: jax.Array | None, devices: Devices) -> tuple[jax.Array, Moments, Any]:
        """Gives the result, the batch's moments and the count of their values."""
        norm, options, x = self._norm, self._options, self.fit.x
        if mask is None and devices.axis_name is None and not self._has_traced_epsilon:
            y, mean, variance, _ = train(norm, options, *self._operands, *self._fused)
            count = count_values(x, None, norm.axes) * norm.group_size
        else:
            masks = () if mask is None else (self.fit.as_mask(mask),)
            norm = norm.replace(epsilon=0.0, is_step=True, has_mask=bool(masks))
            in_steps = Training(norm, options and step_options(options), devices, infer)
            epsilon = jnp.asarray(self._epsilon, scale_dtype(x.dtype))
            y, mean, variance, count = in_steps(*self._operands, epsilon, *self._fused, *masks)
        return sum(self._added, y), Moments(mean, variance), count

    def can_blend(self, running: Moments, momentum: Any) -> bool:
        """Says whether a whole pass on one device can update these running moments itself."""
        x = self.fit.x
        is_whole = self._options is not None and not self._has_traced_epsilon
        has_values = isinstance(x.size, int) and x.size > 0
        is_alike = all(each.dtype == scale_dtype(x.dtype) for each in running)
        has_mesh = any(not jax.typeof(each).sharding.mesh.empty for each in (x, *running))
        return is_whole and has_values and is_alike and isinstance(momentum, float) and not has_mesh

    def train_and_blend(
        self, running: Moments, momentum: float, unbiased: bool
    ) -> tuple[jax.Array, Moments]:
        count = count_values(self.fit.x, None, self._norm.axes)
        factor = count / at_least_one(count - 1) if unbiased else 1.0
        norm = self._norm.replace(blend=Blend(momentum, 1 - momentum, (1 - momentum) * factor))
        mean, variance, y, *_ = train(norm, self._options, *self._operands, *self._fused, *running)
        return sum(self._added, y), Moments(mean, variance)

    def infer(self, moments: Moments, obstacle: str | None, mask: Any = None) -> jax.Array:
        mean, variance = moments
        if self._has_traced_epsilon:
            variance += self._epsilon.astype(variance.dtype)
        norm = self._norm.replace(obstacle=obstacle)
        operands = (*self._operands, mean, variance, *self._fused)
        if mask is None:
            (y,) = infer(norm, self._options, *operands)
        else:
            (y,) = infer_under_mask(norm, self._options, mask, *operands)
        return sum(self._added, y)


def _batch_norm(
    layer: Layer,
    devices: Devices,
    unbiased: bool,
    options: Options,
    mask: jax.Array | None,
    momentum: Any,
    mean: jax.Array | None,
    variance: jax.Array | None,
    *arguments: Any,
) -> tuple[jax.Array, Moments]:
    call, running = Call("batch_norm", layer, options, *arguments), None
    if mean is not None:
        running = Moments(
            call.fit.to_channels("running.mean", mean, may_be_wider=True),
            call.fit.to_channels("running.var", variance, may_be_wider=True),
        )
        if mask is None and devices.axis_name is None and call.can_blend(running, momentum):
            return call.train_and_blend(running, momentum, unbiased)
    y, batch, count = call.train(mask, devices)
    return y, updated(batch, count, running, momentum, unbiased)


def _inference(
    layer: Layer,
    options: Options,
    mask: jax.Array | None,
    mean: jax.Array,
    variance: jax.Array,
    *arguments: Any,
) -> jax.Array:
    call = Call("batch_norm_inference", layer, options, *arguments)
    moments = Moments(
        call.fit.to_channels("moments.mean", mean), call.fit.to_channels("moments.var", variance)
    )
    # Otherwise deterministic=True would send whatever it can to the handlers.
    stays = options.deterministic and options.implementation == "auto"
    obstacle = "XLA's kernel sums nothing, so is deterministic" if stays else None
    return call.infer(moments, obstacle, None if mask is None else call.fit.as_mask(mask))


def updated(
    batch: Moments, count: Any, running: Moments | None, momentum: Any, unbiased: bool
) -> Moments:
    """Gives the moments that `batch_norm` returns."""
    if unbiased:
        batch = batch._replace(var=batch.var * (count / at_least_one(count - 1)))
    if running is None:
        return batch

    def blend(old: jax.Array, new: jax.Array) -> jax.Array:
        weight = momentum if isinstance(momentum, float) else momentum.astype(old.dtype)
        return jnp.where(count > 0, weight * old + (1 - weight) * new.astype(old.dtype), old)

    return Moments(*map(blend, running, batch))
