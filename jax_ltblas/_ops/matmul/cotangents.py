"""Reverse mode: the transpose of a product that is linear in some of its operands."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import ad

from jax_ltblas._core import jax_internals
from jax_ltblas._core.dtypes import scale_dtype
from jax_ltblas._core.options import Options
from jax_ltblas._ops.matmul.primitive import bind_product, product_p
from jax_ltblas._ops.matmul.product import Product, Terms
from jax_ltblas._ops.matmul.sums import spread_term, sum_to
from jax_ltblas._ops.matmul.tangents import scaled_product, sum_tangents


def _transpose(
    cotangents: Sequence[Any], *operands: Any, product: Product, options: Options
) -> list[jax.Array | None]:
    factor_count = 2 + isinstance(product.terms.alpha, tuple)
    linear = [i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    factors = [i for i in linear if i < factor_count]
    terms = product.terms.filled(operands[2:])
    bilinear_sum = all(map(ad.is_undefined_primal, (terms.addend, terms.beta)))
    if product.activation or len(factors) > 1 or bilinear_sum:
        raise TypeError(
            "a product is linear only with no activation, and in one of its factors at a time; "
            "use jax.vjp instead of jax.linear_transpose"
        )
    results: list[jax.Array | None] = [None] * len(operands)
    if isinstance(cotangent := cotangents[0], ad.Zero):
        return results
    for index in linear:
        aval = operands[index].aval.to_ct_aval()
        if index < 2:
            value = _operand_cotangent(product, options, cotangent, operands, index, aval)
        elif index < factor_count:
            value = _alpha_cotangent(product, options, cotangent, *operands[:2])
        else:
            value = _summand_cotangent(product, options, cotangent, operands[2:], index - 2)
        results[index] = jax_internals.with_weak_type(value, aval.dtype, aval.weak_type)
    return results


def _operand_cotangent(
    product: Product,
    options: Options,
    cotangent: jax.Array,
    operands: Sequence[Any],
    index: int,
    aval: Any,
) -> jax.Array:
    labels, alpha = product.terms.alpha, product.terms.filled(operands[2:]).alpha
    if isinstance(labels, tuple) and labels:
        # A mapped alpha may vary along an axis that this product sums over.
        wide = cotangent.astype(scale_dtype(cotangent.dtype))
        cotangent = (spread_term(options, alpha, labels, product, wide) * wide).astype(
            cotangent.dtype
        )
        labels = None
    sharding = jax_internals.explicit_sharding(aval)
    if sharding is None and product.out_sharding is not None:
        # An array from the host has no mesh, and is whole on every device.
        sharding = product.out_sharding.update(spec=aval.sharding.spec)
    backward = product.replace(terms=Terms(labels), out_sharding=sharding)
    if index == 0:
        backward = backward.replace(lhs=product.out, out=product.lhs, rhs_first=False)
        return scaled_product(backward, options, cotangent, operands[1], alpha)
    # As in JAX's own rule, the cotangent comes first.
    backward = backward.replace(rhs=product.out, out=product.rhs, rhs_first=True)
    return scaled_product(backward, options, operands[0], cotangent, alpha)


def _alpha_cotangent(
    product: Product, options: Options, cotangent: jax.Array, lhs: jax.Array, rhs: jax.Array
) -> jax.Array:
    (bare,) = bind_product(product.without_epilogue(), options, lhs, rhs)
    return sum_to(options, cotangent.astype(bare.dtype) * bare, product.terms.alpha, product)


def _summand_cotangent(
    product: Product, options: Options, cotangent: jax.Array, arrays: Sequence[Any], index: int
) -> jax.Array:
    def contribution(term: jax.Array) -> jax.Array:
        only = [term if i == index else None for i in range(len(arrays))]
        return functools.reduce(
            operator.add, sum_tangents(product, options, arrays, only, cotangent)
        )

    return jax.linear_transpose(contribution, ad.zeros_like_aval(arrays[index].aval))(cotangent)[0]


jax_internals.register_rule("transpose", product_p, _transpose)
