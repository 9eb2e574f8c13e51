"""Batch normalisation in plain JAX: its meaning, and what runs wherever the handlers do not."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_ltblas._ops.batch_norm.moments import at_least_one, batch_moments, centred, count_values
from jax_ltblas._ops.batch_norm.norm import Epilogue, Norm, Saved, other_axes, spread
from jax_ltblas._ops.batch_norm.reserve import blank_reserve


def inverse_deviation(variance: jax.Array, norm: Norm) -> jax.Array:
    return lax.rsqrt(variance + norm.epsilon)


def _scaled(saved: Saved, norm: Norm) -> jax.Array:
    x, gain = saved.x, saved.scale * saved.inverse_deviation
    return centred(x, saved.mean, norm.axes) * spread(gain, x, norm.axes)


def _normalised(saved: Saved, norm: Norm) -> jax.Array:
    return _scaled(saved, norm) + spread(saved.bias, saved.x, norm.axes)


def apply_epilogue(epilogue: Epilogue, value: jax.Array, *residual: jax.Array) -> jax.Array:
    if epilogue == "add_relu":
        value += residual[0].astype(value.dtype)
    return value if epilogue == "none" else jnp.maximum(value, 0)


def where_active(values: jax.Array, saved: Saved, norm: Norm) -> jax.Array:
    """Zero where the activation is flat."""
    if norm.epilogue == "none":
        return values
    # x is read in any case, so computing from it spares a pass over y.
    before = _normalised(saved, norm) if norm.epilogue == "relu" else saved.y
    return jnp.where(before > 0, values, 0)


def plain_inference(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    mean: jax.Array,
    variance: jax.Array,
    *residual: jax.Array,
    norm: Norm,
) -> list[jax.Array]:
    value = _normalised(Saved(x, scale, bias, mean, inverse_deviation(variance, norm)), norm)
    return [apply_epilogue(norm.epilogue, value, *residual).astype(x.dtype)]


def plain_forward(
    x: jax.Array, scale: jax.Array, bias: jax.Array, *residual: jax.Array, norm: Norm
) -> list[jax.Array]:
    """y, the mean, the variance, the inverse deviation, and any reserve space with its flag."""
    mean, variance = batch_moments(x, None, norm.axes)
    (y,) = plain_inference(x, scale, bias, mean, variance, *residual, norm=norm)
    if residual and norm.is_differentiated:
        # The backward pass reads y, so it is in memory. Yet XLA would compute it again, from all of
        # its operands, for each later block that has it as a residual.
        y = lax.optimization_barrier(y)
    return [y, mean, variance, inverse_deviation(variance, norm), *blank_reserve(x, norm, x.shape)]


def plain_backward(dy: jax.Array, *operands: jax.Array, norm: Norm) -> list[jax.Array]:
    """The cotangents of the forward pass's operands, from y's. `operands` are a `Saved`."""
    saved, axes = Saved(*operands), norm.axes
    x, inverse, reduced = saved.x, saved.inverse_deviation, other_axes(dy.ndim, axes)
    count = at_least_one(count_values(x, None, axes))
    gain, offsets = saved.scale * inverse, centred(x, saved.mean, axes)
    if norm.epilogue == "relu":
        wide = dy.astype(gain.dtype)
        active = where_active(wide, saved, norm)
        # The same test in other words. XLA would write one that is used twice to memory.
        is_active = _scaled(saved, norm) > spread(-saved.bias, x, axes)
        direct = jnp.where(is_active, wide * spread(gain, x, axes), 0)
    else:
        dy = where_active(dy, saved, norm)
        active = dy.astype(gain.dtype)
        direct = active * spread(gain, x, axes)
    dbias, dscale = active.sum(reduced), (active * offsets).sum(reduced) * inverse
    shift, slope = (spread(gain * each / count, x, axes) for each in (dbias, dscale * inverse))
    dx = (direct - shift - offsets * slope).astype(x.dtype)
    return [dx, dscale, dbias, *[dy] * (norm.epilogue == "add_relu")]
