"""A training pass in steps, between which JAX pools the sums of groups and of devices.

The forward pass is `MOMENTS` and then inference. The tangent has two linear parts, whose transposes
are the backward pass's `SUMS` and `COTANGENT`. So each pass has one exchange, and JAX's own rules
transpose it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_ltblas._autotune.candidates import Computation
from jax_ltblas._core.jax_internals import ad
from jax_ltblas._core.options import Options
from jax_ltblas._op.derivatives import Jvp, with_jvp
from jax_ltblas._ops.batch_norm import kernel
from jax_ltblas._ops.batch_norm.base import Arrays, NormOp, saved_roles
from jax_ltblas._ops.batch_norm.problem import NormProblem
from jax_ltblas._ops.batch_norm.reference import (
    Moments,
    Norm,
    Saved,
    at_least_one,
    batch_moments,
    centred,
    count_values,
    for_derivative,
    group_total,
    in_groups,
    inverse_deviation,
    merged,
    other_axes,
    sound,
    spread,
    through_activation,
)
from jax_ltblas._ops.batch_norm.tangents import checkpoint
from jax_ltblas._ops.batch_norm.tiles import Tiling


class Devices(NamedTuple):
    """The mapped axis that the statistics span, if any."""

    axis_name: Any = None
    groups: Any = None

    def merged(self, mean: Any, variance: Any, count: Any) -> tuple[Moments, Any]:
        if self.axis_name is None:
            return Moments(mean, variance), count
        # A sum of squares would cancel at a large mean, so each device's own moments travel.
        parts = self._gathered(jnp.stack([mean, variance, count]))
        both, count = merged(Moments(parts[:, 0], parts[:, 1]), parts[:, 2], _sum_of_parts)
        return Moments(both.mean[0], both.var[0]), count[0]

    def total(self, x: jax.Array) -> jax.Array:
        if self.axis_name is None:
            return x
        return lax.psum(x, self.axis_name) if self.groups is None else self._gathered(x).sum(0)

    def _gathered(self, x: jax.Array) -> jax.Array:
        """Stacks every device's x, with zeros for those of other groups."""
        if self.groups is None:
            return _gathered_alike(x, self.axis_name)
        # psum takes no groups under shard_map, and all_gather only equal ones.
        is_peer = jnp.expand_dims(self._peers(), range(1, 1 + x.ndim))
        return jnp.where(is_peer, lax.all_gather(x, self.axis_name), 0)

    def _peers(self) -> jax.Array:
        """Marks the indices of the axis that are in this device's group."""
        size = lax.axis_size(self.axis_name)
        members = sorted((i, number) for number, group in enumerate(self.groups) for i in group)
        if [index for index, _ in members] != list(range(size)):
            raise ValueError(
                f"axis_index_groups {self.groups} must hold each of the {size} indices of "
                f"{self.axis_name!r} once"
            )
        numbers = jnp.asarray([number for _, number in members])
        return numbers == numbers[lax.axis_index(self.axis_name)]


def _gathered_alike(x: jax.Array, axis_name: Any) -> jax.Array:
    """Gathers by a sum, whose result `shard_map` knows to be the same on every device."""
    places = lax.broadcasted_iota("int32", (lax.axis_size(axis_name), *[1] * x.ndim), 0)
    return lax.psum(jnp.where(places == lax.axis_index(axis_name), x[None], 0), axis_name)


def _sum_of_parts(x: jax.Array) -> jax.Array:
    return x.sum(0, keepdims=True)


def _devices_of(norm: Norm) -> Devices:
    return Devices(tuple(name for each in norm.shards for name in each.device_axes) or None)


def _unpacked(norm: Norm, operands: Arrays) -> tuple[Any, Saved]:
    mask = operands[0] if norm.has_mask else None
    return mask, sound(Saved(*operands[norm.has_mask :]), norm, mask)


def _counted(values: jax.Array, mask: Any) -> jax.Array:
    return values if mask is None else jnp.where(mask, values, 0)


class Measure(NormOp):
    """Gives each channel's mean, variance and count."""

    primitive_name = "ltblas_batch_norm_moments"
    step = "moments"

    def roles(self, *, norm: Norm, **_: Any) -> tuple[str, str]:
        return "x" + "m" * norm.has_mask, "ccc"

    def reference(self, *operands: jax.Array, norm: Norm) -> Arrays:
        def of_one_device(x: jax.Array, mask: Any = None) -> Arrays:
            mean, variance = batch_moments(x, mask, norm.axes)
            return [mean, variance, jnp.zeros_like(mean) + count_values(x, mask, norm.axes)]

        return self._across_shards(of_one_device, norm, *operands)

    def on_kernel(self, problem: NormProblem, tiling: Tiling) -> Computation:
        run = functools.partial(kernel.moments, problem, tiling)
        return functools.partial(self._across_shards, run, problem.norm)

    @staticmethod
    def _across_shards(measure: Computation, norm: Norm, x: jax.Array, *mask: Any) -> Arrays:
        for axis, names, size in norm.shards:
            if lax.axis_size(names) * x.shape[axis] > size:
                shape = [n if a == axis else 1 for a, n in enumerate(x.shape)]
                index = lax.broadcasted_iota("int32", shape, axis)
                is_inside = index + lax.axis_index(names) * x.shape[axis] < size
                mask = (mask[0] & is_inside if mask else is_inside,)
        moments, count = _devices_of(norm).merged(*measure(x, *mask))
        return [*moments, count]


class _Linear(NormOp):
    """This is linear in its first operands, which any mask and a `Saved` follow.

    The parts of y's tangent can cancel, so they stay wide until they are added. A transpose rounds
    y's cotangent back to x's type, and XLA removes that pair of conversions.
    """

    transposed: "_Linear"

    def linear_roles(self, norm: Norm) -> str:
        raise NotImplementedError

    def roles(self, *, norm: Norm, **_: Any) -> tuple[str, str]:
        return self.linear_roles(norm) + saved_roles(norm), self.transposed.linear_roles(norm)

    def transpose(
        self, cotangents: Sequence[Any], *operands: Any, norm: Norm, options: Options
    ) -> list[Any]:
        count = len(self.linear_roles(norm))
        saved, dtype = operands[count:], operands[count + norm.has_mask].dtype
        roles = self.transposed.linear_roles(norm)
        given = (
            each.astype(dtype) if role == "x" else each
            for each, role in zip(map(ad.instantiate_zeros, cotangents), roles, strict=True)
        )
        results = self.transposed.bind(*given, *saved, norm=norm, options=options)
        wanted = [
            x.astype(operand.aval.dtype) if ad.is_undefined_primal(operand) else None
            for x, operand in zip(results, operands, strict=False)
        ]
        return wanted + [None] * (len(operands) - count)

    def apply(self, norm: Norm, options: Options | None, *operands: jax.Array) -> Arrays:
        if options is None:
            return checkpoint(lambda norm, *xs: self.reference(*xs, norm=norm))(norm, *operands)
        return self.bind(*operands, norm=norm, options=options)


class Sums(_Linear):
    """Gives the gradients of the scale and of the bias from y's cotangent."""

    primitive_name = "ltblas_batch_norm_sums"
    step = "sums"

    def linear_roles(self, norm: Norm) -> str:
        return "x"

    def reference(self, dy: jax.Array, *operands: jax.Array, norm: Norm) -> Arrays:
        (mask, saved), reduced = _unpacked(norm, operands), other_axes(dy.ndim, norm.axes)
        active = through_activation(dy.astype(saved.mean.dtype), saved, norm, mask)
        weighted = (active * centred(saved.x, saved.mean, norm.axes)).sum(reduced)
        return self._across_shards([weighted * saved.inverse_deviation, active.sum(reduced)], norm)

    def on_kernel(self, problem: NormProblem, tiling: Tiling) -> Computation:
        return lambda *xs: self._across_shards(kernel.sums(problem, tiling, *xs), problem.norm)

    @staticmethod
    def _across_shards(sums: Arrays, norm: Norm) -> Arrays:
        return list(_devices_of(norm).total(jnp.stack(sums))) if norm.shards else sums


class ParameterTangent(_Linear):
    """Gives y's tangent from those of the scale and of the bias."""

    primitive_name = "ltblas_batch_norm_parameter_tangent"
    step = "sums"
    routines = ()

    def linear_roles(self, norm: Norm) -> str:
        return "cc"

    def reference(self, scale_dot: Any, bias_dot: Any, *operands: jax.Array, norm: Norm) -> Arrays:
        (mask, saved), x = _unpacked(norm, operands), operands[norm.has_mask]
        gain_dot = spread(scale_dot * saved.inverse_deviation, x, norm.axes)
        total = gain_dot * centred(saved.x, saved.mean, norm.axes) + spread(bias_dot, x, norm.axes)
        return [through_activation(total, saved, norm, mask)]


class Cotangent(_Linear):
    """Gives the cotangents of x and of any residual from y's, a shift and a slope."""

    primitive_name = "ltblas_batch_norm_cotangent"
    step = "cotangent"

    def linear_roles(self, norm: Norm) -> str:
        return "xcc"

    def reference(
        self, dy: jax.Array, shift: Any, slope: Any, *operands: jax.Array, norm: Norm
    ) -> Arrays:
        mask, saved = _unpacked(norm, operands)
        active = through_activation(dy.astype(saved.mean.dtype), saved, norm, mask)
        gain = saved.scale * saved.inverse_deviation
        gain, shift, slope = (spread(each, dy, norm.axes) for each in (gain, shift, slope))
        by_moments = _counted(shift + slope * centred(saved.x, saved.mean, norm.axes), mask)
        results = active * gain + by_moments, *[active] * norm.has_residual
        return [each.astype(dy.dtype) for each in results]


class InputTangent(_Linear):
    """Takes the tangents of x and of any residual.

    It gives y's tangent at fixed moments, and the sums of x's tangent, plain and times `x - mean`.
    """

    primitive_name = "ltblas_batch_norm_input_tangent"
    step = "cotangent"
    routines = ()

    def linear_roles(self, norm: Norm) -> str:
        return "x" * (1 + norm.has_residual)

    def reference(self, *operands: jax.Array, norm: Norm) -> Arrays:
        count, x = 1 + norm.has_residual, operands[0]
        mask, saved = _unpacked(norm, operands[count:])
        x_dot, *residual_dot = (each.astype(saved.mean.dtype) for each in operands[:count])
        gain = spread(saved.scale * saved.inverse_deviation, x, norm.axes)
        y_dot = through_activation(sum(residual_dot, x_dot * gain), saved, norm, mask)
        counted, reduced = _counted(x_dot, mask), other_axes(x.ndim, norm.axes)
        weighted = counted * _counted(centred(saved.x, saved.mean, norm.axes), mask)
        return [y_dot, counted.sum(reduced), weighted.sum(reduced)]


MOMENTS, SUMS, COTANGENT = Measure(), Sums(), Cotangent()
SUMS.transposed, COTANGENT.transposed = ParameterTangent(), InputTangent()
SUMS.transposed.transposed, COTANGENT.transposed.transposed = SUMS, COTANGENT

# This normalises by given moments, as `op.infer` does.
Infer = Callable[..., Arrays]


def step_options(options: Options) -> Options:
    """A step searches nothing, so it needs no entry in a table that was tuned for whole passes."""
    return options._replace(on_miss="heuristic") if options.on_miss == "error" else options


def measure(
    norm: Norm, options: Options | None, devices: Devices, x: jax.Array, *mask: jax.Array
) -> tuple[Moments, jax.Array]:
    """Gives the moments and the count that each channel is normalised by."""
    plain = Norm(norm.axes, 0.0, has_mask=bool(mask), is_step=True)
    if options is None:
        local = MOMENTS.reference(x, *mask, norm=plain)
    else:
        local = MOMENTS.bind(x, *mask, norm=plain, options=options)
    return in_groups(*devices.merged(*local), norm.group_size)


class Training(NamedTuple):
    """Maps `(x, scale, bias, epsilon, [residual], [mask])` to y, the moments and the count."""

    norm: Norm
    options: Options | None
    devices: Devices
    infer: Infer

    def __call__(self, *operands: jax.Array) -> Arrays:
        return with_jvp(self._values, self._jvp, operands)

    def _values(self, x: Any, scale: Any, bias: Any, epsilon: Any, *rest: Any) -> Arrays:
        norm, options = self.norm, self.options
        residual, mask = rest[: norm.has_residual], rest[norm.has_residual :]
        (mean, variance), count = measure(norm, options, self.devices, x, *mask)
        unmasked = norm.replace(has_mask=False, group_size=1)
        y, *bits = self.infer(
            unmasked, options, x, scale, bias, mean, variance + epsilon, *residual
        )
        return [y, mean, variance, count, *bits]

    def _jvp(self, primals: Arrays, dots: Sequence[Any]) -> Jvp:
        (x, scale, bias, epsilon, *rest), options = primals, self.options
        norm = for_derivative(self.norm, x, options)
        residual, mask = rest[: norm.has_residual], rest[norm.has_residual :]
        y, mean, variance, count, *bits = results = self._replace(norm=norm)(*primals)
        inverse = inverse_deviation(variance + epsilon, norm)
        saved = Saved.of(norm, [x, scale, bias, *residual], [y, mean, variance, inverse, *bits])
        x_dot, scale_dot, bias_dot, epsilon_dot, *residual_dot = (
            jnp.zeros_like(primal) if dot is None else dot
            for primal, dot in zip(primals[: 4 + norm.has_residual], dots, strict=False)
        )
        plain, given = norm.replace(group_size=1), (*mask, *saved.operands)

        y_dot, *sums = COTANGENT.transposed.apply(plain, options, x_dot, *residual_dot, *given)
        totals = group_total(self.devices.total(jnp.stack(sums)), norm.group_size)
        mean_dot, variance_dot = (
            totals[0] / at_least_one(count),
            2 * totals[1] / at_least_one(count),
        )
        # The moments move y as a change of the scale and of the bias would.
        scale_dot -= (variance_dot + epsilon_dot) * inverse * (0.5 * scale * inverse)
        bias_dot -= mean_dot * (scale * inverse)
        [moved] = SUMS.transposed.apply(plain, options, scale_dot, bias_dot, *given)
        result_count = 4 + self.norm.has_bits
        result_dots = [(y_dot + moved).astype(x.dtype), mean_dot, variance_dot, None, None]
        return results[:result_count], result_dots[:result_count]
