"""The primitive for sums, and its rules, which bind it again to stay on the handler."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import ad

from jax_ltblas._core import jax_internals
from jax_ltblas._core.dtypes import allowing
from jax_ltblas._core.options import Options
from jax_ltblas._ops.geam.lowering import locate, sharding_rule
from jax_ltblas._ops.geam.plain import oriented, plain_sum
from jax_ltblas._ops.geam.summands import TRACED, Form, Summand, join, split
from jax_ltblas._primitive.declare import declare_primitive, takes_plain_definition
from jax_ltblas._primitive.derivatives import Jvp, define_jvp
from jax_ltblas._primitive.operation import Operation

sum_p = declare_primitive(Operation("ltblas_geam", plain_sum, locate, sharding_rule))


def add_up(summands: Sequence[Summand], options: Options) -> jax.Array:
    form, operands = split(summands)
    operands = jax_internals.align_varying_axes(*operands)
    if takes_plain_definition(options, *map(jax.typeof, operands)):
        return plain_sum(*operands, form=form)[0]
    return sum_p.bind(*operands, form=form, options=options)[0]


def _jvp(primals: Sequence[jax.Array], dots: Sequence[Any], *, form: Form, options: Options) -> Jvp:
    summands, by_matrices, by_scales = join(form, primals), [], []
    for stated, summand, dot in zip(form, summands, join(form, dots), strict=True):
        if dot.matrix is not None:
            by_matrices.append(summand._replace(matrix=dot.matrix))
        if stated.scale == TRACED and dot.scale is not None:
            by_scales.append(summand._replace(scale=dot.scale))
    parts = [add_up(each, options) for each in (by_matrices, by_scales) if each]
    return [add_up(summands, options)], [functools.reduce(operator.add, parts)]


def _transpose(
    cotangents: Sequence[Any], *operands: Any, form: Form, options: Options
) -> list[jax.Array | None]:
    (cotangent,) = cotangents
    if isinstance(cotangent, ad.Zero):
        return [None] * len(operands)
    matrices, scales = [], []
    for stated, summand in zip(form, join(form, operands), strict=True):
        in_matrix, in_scale = map(ad.is_undefined_primal, (summand.matrix, summand.scale))
        if in_matrix and in_scale:
            raise TypeError(
                "geam is linear in a matrix or in its scale, but not in both; "
                "use jax.vjp instead of jax.linear_transpose"
            )
        matrices.append(_matrix_cotangent(summand, cotangent, options) if in_matrix else None)
        if stated.scale == TRACED:
            scales.append(_scale_cotangent(summand, cotangent) if in_scale else None)
    return [*matrices, *scales]


def _matrix_cotangent(summand: Summand, cotangent: jax.Array, options: Options) -> jax.Array:
    if summand.scale is None and not summand.transposed:
        return cotangent
    return add_up([summand._replace(matrix=cotangent)], options)


def _scale_cotangent(summand: Summand, cotangent: jax.Array) -> jax.Array:
    scale = summand.scale.aval
    with allowing(scale):
        terms = cotangent.astype(scale.dtype) * oriented(summand).astype(scale.dtype)
        return terms.sum(tuple(range(scale.ndim, terms.ndim)))


def _batch(
    axis_data: Any,
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    form: Form,
    options: Options,
) -> tuple[Sequence[jax.Array], list[int | None]]:
    if all(axis is None for axis in axes):
        return [add_up(join(form, operands), options)], [None]
    mapped = [
        x if axis is None and not x.ndim else jax_internals.mapped_first(axis_data, x, axis)
        for x, axis in zip(operands, axes, strict=True)
    ]
    return [add_up(join(form, mapped), options)], [0]


define_jvp(sum_p, _jvp)
jax_internals.register_rule("transpose", sum_p, _transpose)
jax_internals.register_rule("vmap", sum_p, _batch)
