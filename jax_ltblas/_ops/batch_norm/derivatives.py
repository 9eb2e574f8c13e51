"""Derivative rules: of the primitives, and of the plain definitions where none is bound."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import ad

from jax_ltblas._core.jax_internals import register_rule
from jax_ltblas._core.options import Options
from jax_ltblas._ops.batch_norm import tangents
from jax_ltblas._ops.batch_norm.moments import batch_moments
from jax_ltblas._ops.batch_norm.norm import Norm, Saved
from jax_ltblas._ops.batch_norm.plain import (
    inverse_deviation,
    plain_backward,
    plain_forward,
    plain_inference,
)
from jax_ltblas._ops.batch_norm.primitives import (
    backward_p,
    bind,
    forward_p,
    inference_p,
    plain_tangent,
    tangent_p,
)
from jax_ltblas._ops.batch_norm.reserve import wants_reserve
from jax_ltblas._primitive.derivatives import Jvp, define_jvp, jvp_of_plain, with_jvp

Arrays = Sequence[jax.Array]


# With None for `options`, these and their rules bind no primitive.
def infer(norm: Norm, options: Options | None, *operands: jax.Array) -> Arrays:
    if options is None:
        return with_jvp(plain_inference, _inference_jvp, operands, norm=norm)
    return bind(inference_p, *operands, norm=norm, options=options)


def infer_under_mask(
    norm: Norm, options: Options | None, mask: jax.Array, *operands: jax.Array
) -> Arrays:
    """The same values. What is masked may be NaN, which a zero cotangent would not cancel."""

    def function(mask: jax.Array, *operands: jax.Array) -> Arrays:
        return infer(norm, options, *operands)

    def rule(primals: Arrays, dots: Sequence[Any]) -> Jvp:
        (y,), (mask, *operands) = infer_under_mask(norm, options, *primals), primals
        return [y], [tangents.masked_tangent(norm, _saved(norm, operands, y), mask, dots[1:])]

    return with_jvp(function, rule, (mask, *operands))


def train(norm: Norm, options: Options | None, *operands: jax.Array) -> Arrays:
    if options is None:
        return with_jvp(plain_forward, _forward_jvp, operands, norm=norm)
    return bind(forward_p, *operands, norm=norm, options=options)


def measure(norm: Norm, x: jax.Array, *mask: jax.Array) -> Arrays:
    """The mean and the variance."""
    return with_jvp(_plain_moments, _moments_jvp, (x, *mask), norm=norm)


def _plain_moments(x: jax.Array, mask: jax.Array | None = None, *, norm: Norm) -> Arrays:
    return list(batch_moments(x, mask, norm.axes))


def _moments_jvp(primals: Arrays, dots: Sequence[Any], *, norm: Norm) -> Jvp:
    mean, variance = measure(norm, *primals)
    x, mask, *_ = *primals, None
    return [mean, variance], tangents.moments_tangent(norm.axes, x, mask, mean, dots[0])


def _inference_jvp(
    primals: Arrays, dots: Sequence[Any], *, norm: Norm, options: Options | None = None
) -> Jvp:
    (y,) = infer(norm, options, *primals)
    return [y], [tangents.inference_tangent(norm, _saved(norm, primals, y), dots)]


def _saved(norm: Norm, inference_operands: Arrays, y: jax.Array) -> Saved:
    x, scale, bias, mean, variance, *residual = inference_operands
    return Saved(x, scale, bias, mean, inverse_deviation(variance, norm), y if residual else None)


def _forward_jvp(
    primals: Arrays, dots: Sequence[Any], *, norm: Norm, options: Options | None = None
) -> Jvp:
    x, count = primals[0], 4 + 2 * norm.has_reserve
    if options is not None and not norm.is_differentiated:
        norm = norm.replace(is_differentiated=True, has_reserve=wants_reserve(x, norm, options))
    results = train(norm, options, *primals)
    saved = Saved.of(norm, primals, results)

    if options is None:
        y_dot = tangents.training_tangent(norm, saved, dots)
    else:
        y_dot = _bind_tangent(dots, saved.operands, norm, options)
    mean_dot, variance_dot = (
        (None, None)
        if dots[0] is None
        else tangents.moments_tangent(norm.axes, x, None, saved.mean, dots[0])
    )
    inverse_dot = tangents.inverse_deviation_tangent(saved.inverse_deviation, variance_dot)
    return results[:count], [y_dot, mean_dot, variance_dot, inverse_dot, None, None][:count]


def _bind_tangent(dots: Sequence[Any], saved: Arrays, norm: Norm, options: Options) -> jax.Array:
    present, moving = [dot for dot in dots if dot is not None], tuple(d is not None for d in dots)
    return bind(tangent_p, *present, *saved, norm=norm, options=options, moving=moving)[0]


def _transpose_backward(
    cotangents: Sequence[Any], dy: Any, *saved: jax.Array, norm: Norm, options: Options
) -> list[Any]:
    dots = [None if isinstance(each, ad.Zero) else each for each in cotangents]
    is_zero = all(dot is None for dot in dots)
    return [None if is_zero else _bind_tangent(dots, saved, norm, options), *[None] * len(saved)]


def _transpose_tangent(
    cotangents: Sequence[Any],
    *operands: Any,
    norm: Norm,
    options: Options,
    moving: tuple[bool, ...],
) -> list[Any]:
    (dy,), dots, saved = cotangents, operands[: sum(moving)], operands[sum(moving) :]
    if isinstance(dy, ad.Zero):
        return [None] * len(operands)
    results = bind(backward_p, dy, *saved, norm=norm, options=options)
    wanted = (result for result, is_moving in zip(results, moving, strict=True) if is_moving)
    pairs = zip(wanted, dots, strict=True)
    return [x if ad.is_undefined_primal(dot) else None for x, dot in pairs] + [None] * len(saved)


def _second_order(plain: Callable[..., Arrays]) -> Callable[..., Jvp]:
    """The saved statistics carry their own tangents, so the chain rule does the rest."""

    def rule(primals: Arrays, dots: Sequence[Any], *, options: Options, **params: Any) -> Jvp:
        return jvp_of_plain(functools.partial(plain, **params), primals, dots)

    return rule


define_jvp(inference_p, _inference_jvp)
define_jvp(forward_p, _forward_jvp)
define_jvp(tangent_p, _second_order(plain_tangent))
define_jvp(backward_p, _second_order(plain_backward))
register_rule("transpose", tangent_p, _transpose_tangent)
register_rule("transpose", backward_p, _transpose_backward)
