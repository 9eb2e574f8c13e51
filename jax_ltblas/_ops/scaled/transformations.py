"""The scaled product's rules for `jvp`, `vmap` and `checkpoint`."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ltblas._arrays.blocks import Blocked, Extents
from jax_ltblas._core.jax_internals import register_rule
from jax_ltblas._core.options import Options
from jax_ltblas._ops.matmul.checkpoints import split_under_checkpoint
from jax_ltblas._ops.matmul.epilogue import apply_epilogue
from jax_ltblas._ops.matmul.primitive import bind_product
from jax_ltblas._ops.matmul.product import Labels, Product, Terms
from jax_ltblas._ops.matmul.sums import spread_term
from jax_ltblas._ops.scaled.plain import BothExtents, bare
from jax_ltblas._ops.scaled.primitive import scaled_product, scaled_product_p
from jax_ltblas._primitive.derivatives import Jvp, define_jvp, jvp_of_plain


def _jvp(
    primals: Sequence[jax.Array],
    dots: Sequence[Any],
    *,
    product: Product,
    extents: BothExtents,
    options: Options,
) -> Jvp:
    """A tangent is not quantised, so a scale's takes a dense product."""
    lhs, rhs = map(Blocked, primals[:2], primals[2:4], extents)
    before = scaled_product(product.replace(activation=None), options, lhs, rhs, *primals[4:])
    parts = [
        spread_term(options, dot, product.terms.bias, product, before)
        for dot in dots[4:]
        if dot is not None
    ]
    if (lhs_dot := _dense_tangent(lhs, dots[0], dots[2])) is not None:
        parts += bind_product(bare(product), options, lhs_dot, rhs.dequantized())
    if (rhs_dot := _dense_tangent(rhs, dots[1], dots[3])) is not None:
        parts += bind_product(bare(product), options, lhs.dequantized(), rhs_dot)
    dot = functools.reduce(operator.add, (part.astype(product.dtype) for part in parts))
    activate = functools.partial(apply_epilogue, product=product.replace(terms=Terms()))
    return jax.jvp(activate, [before], [dot])


def _dense_tangent(x: Blocked, *dots: Any) -> jax.Array | None:
    if all(dot is None for dot in dots):
        return None

    def dequantized(values: jax.Array, scale: jax.Array) -> list[jax.Array]:
        return [Blocked(values, scale, x.extents).dequantized()]

    return jvp_of_plain(dequantized, [x.values, x.scale], dots)[1][0]


def _batch(
    axis_data: Any,
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    product: Product,
    extents: BothExtents,
    options: Options,
) -> tuple[Sequence[jax.Array], list[int | None]]:
    label = 1 + max(product.lhs + product.rhs, default=0)

    def mapped(side: int, labels: Labels, extents: Extents) -> tuple[Blocked, Labels]:
        (values, values_axis), (scale, scale_axis) = (
            (operands[i], axes[i]) for i in (side, side + 2)
        )
        if values_axis is None and scale_axis is None:
            return Blocked(values, scale, extents), labels
        if values_axis is None:
            values, values_axis = jax.lax.broadcast(values, [axis_data.size]), 0
        scale = scale if scale_axis is None else jnp.moveaxis(scale, scale_axis, 0)
        extents = (None if scale_axis is None else 1, *extents)
        return Blocked(jnp.moveaxis(values, values_axis, 0), scale, extents), (label, *labels)

    (lhs, lhs_labels), (rhs, rhs_labels) = map(mapped, (0, 1), (product.lhs, product.rhs), extents)
    axis = 0 if label in lhs_labels + rhs_labels else None
    out = product.out if axis is None else (label, *product.out)
    batched = product.replace(lhs=lhs_labels, rhs=rhs_labels, out=out)
    if all(bias_axis is None for bias_axis in axes[4:]):
        return [scaled_product(batched, options, lhs, rhs, *operands[4:])], [axis]
    value = scaled_product(batched.without_epilogue(), options, lhs, rhs)
    epilogue = functools.partial(apply_epilogue, product=product)
    return jax.vmap(epilogue, (axis, axes[4]))(value, operands[4]), [0]


define_jvp(scaled_product_p, _jvp)
register_rule("vmap", scaled_product_p, _batch)
register_rule("checkpoint", scaled_product_p, split_under_checkpoint)
