"""The primitive `a -> (inverse, info)`, and its rules."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ltblas._core.jax_internals import register_rule
from jax_ltblas._core.options import Options
from jax_ltblas._ops.inverse.lowering import locate, sharding_rule
from jax_ltblas._ops.inverse.plain import plain_inverse
from jax_ltblas._ops.matmul.labelling import Request, label_matmul
from jax_ltblas._ops.matmul.primitive import dense_product
from jax_ltblas._primitive.declare import declare_primitive, takes_plain_definition
from jax_ltblas._primitive.derivatives import Jvp, define_jvp, with_jvp
from jax_ltblas._primitive.operation import Operation

inverse_p = declare_primitive(Operation("ltblas_inverse", plain_inverse, locate, sharding_rule))


def invert(a: jax.Array, options: Options) -> Sequence[jax.Array]:
    if takes_plain_definition(options, jax.typeof(a)):
        return with_jvp(plain_inverse, functools.partial(_jvp, options=options), [a])
    return inverse_p.bind(a, options=options)


def _jvp(primals: Sequence[jax.Array], dots: Sequence[Any], *, options: Options) -> Jvp:
    def times(a: jax.Array, b: jax.Array) -> jax.Array:
        # As in jnp's derivative: TF32 would leave three digits.
        lhs, rhs, product, _ = label_matmul(a, b, Request.of("highest", None, None))
        return dense_product(product, options, lhs, rhs)

    inverse, info = invert(primals[0], options)
    return [inverse, info], [-times(inverse, times(dots[0], inverse)), None]


def _batch(
    _: Any, operands: Sequence[jax.Array], axes: Sequence[int | None], *, options: Options
) -> tuple[Sequence[jax.Array], list[int | None]]:
    (a,), (axis,) = operands, axes
    if axis is None:
        return invert(a, options), [None, None]
    return invert(jnp.moveaxis(a, axis, 0), options), [0, 0]


define_jvp(inverse_p, _jvp)
register_rule("vmap", inverse_p, _batch)
