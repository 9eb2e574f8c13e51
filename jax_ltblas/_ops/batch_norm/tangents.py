"""Forward mode in plain JAX. A tangent that is None is zero.

Each function is a checkpoint, so a gradient keeps its arguments and nothing computed from them.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jax_ltblas._core.jax_internals import explicit_sharding
from jax_ltblas._ops.batch_norm.reference import (
    Blend,
    Moments,
    Norm,
    Saved,
    average,
    centred,
    group_total,
    sound,
    spread,
    through_activation,
)

checkpoint = functools.partial(jax.checkpoint, prevent_cse=False, static_argnums=0)


def _times(tangent: Any, factor: Any) -> Any:
    return None if tangent is None else tangent * factor


def _sum(*terms: Any) -> Any:
    present = [term for term in terms if term is not None]
    return functools.reduce(operator.add, present) if present else None


def inverse_deviation_tangent(inverse: jax.Array, variance_dot: Any) -> Any:
    # This takes two steps, as the cube of the inverse can underflow.
    return _times(_times(variance_dot, inverse * inverse), -0.5 * inverse)


def blend_tangent(blend: Blend, running: Sequence[Any], batch: Sequence[Any]) -> list[Any]:
    terms = zip(running, batch, (blend.mean, blend.variance), strict=True)
    return [_sum(_times(old, blend.running), _times(new, weight)) for old, new, weight in terms]


@checkpoint
def moments_tangent(norm: Norm, x: jax.Array, mean: jax.Array, x_dot: jax.Array) -> Moments:
    x_dot, size = x_dot.astype(mean.dtype), norm.group_size
    terms = x_dot, 2 * centred(x, mean, norm.axes) * x_dot
    return Moments(*(group_total(average(each, None, norm.axes), size) / size for each in terms))


@checkpoint
def inference_tangent(
    norm: Norm, saved: Saved, dots: Sequence[Any], mask: jax.Array | None = None
) -> jax.Array:
    """Gives y's tangent from those of x, scale, bias, mean, variance and any residual."""
    x, inverse, saved = saved.x, saved.inverse_deviation, sound(saved, norm, mask)
    x_dot, scale_dot, bias_dot, mean_dot, variance_dot, *residual_dot = (
        None if dot is None else dot.astype(inverse.dtype) for dot in dots
    )

    def everywhere(by_channel: Any) -> Any:
        return None if by_channel is None else spread(by_channel, x, norm.axes)

    gain, inverse_dot = saved.scale * inverse, inverse_deviation_tangent(inverse, variance_dot)
    gain_dot = _sum(_times(scale_dot, inverse), _times(inverse_dot, saved.scale))
    total = _sum(
        _times(x_dot, everywhere(gain)),
        _times(everywhere(gain_dot), centred(saved.x, saved.mean, norm.axes)),
        everywhere(_sum(bias_dot, _times(mean_dot, -gain))),
        *residual_dot,
    )
    sharding = explicit_sharding(jax.typeof(x))
    total = lax.broadcast_in_dim(total, x.shape, range(x.ndim), out_sharding=sharding)
    return through_activation(total, saved, norm, mask).astype(x.dtype)


@checkpoint
def training_tangent(norm: Norm, saved: Saved, dots: Sequence[Any]) -> jax.Array:
    """Gives y's tangent from those of x, the scale, the bias and any residual."""
    x_dot, scale_dot, bias_dot, *residual_dot = dots
    moments_dot: Sequence[Any] = (None, None)
    if x_dot is not None:
        # One widening lets the cotangent's terms be summed before they are rounded.
        x_dot = x_dot.astype(saved.mean.dtype)
        moments_dot = moments_tangent(norm, saved.x, saved.mean, x_dot)
    return inference_tangent(norm, saved, (x_dot, scale_dot, bias_dot, *moments_dot, *residual_dot))
