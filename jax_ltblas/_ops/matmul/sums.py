"""Sums and broadcasts in derivatives. The transpose of a broadcast is a sum.

XLA picks a sum's kernel, and with it the order of the terms, by timing. Under `deterministic=True`
both are therefore products with ones.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jax_ltblas._core.jax_internals import resolve_precision
from jax_ltblas._core.options import Options
from jax_ltblas._ops.matmul.epilogue import spread
from jax_ltblas._ops.matmul.primitive import bind_product
from jax_ltblas._ops.matmul.product import Labels, Product, positions, without


def spread_term(
    options: Options, term: Any, labels: Labels | complex, product: Product, like: Any
) -> jax.Array:
    """As `plain.spread`."""
    if not isinstance(labels, tuple) or not _takes_product(options, product, labels):
        return spread(term, labels, product, like)
    return _with_ones(options, term.astype(like.dtype), labels, product.out, product, like.shape)


def sum_to(options: Options, x: jax.Array, labels: Labels, product: Product) -> jax.Array:
    """Sums an array of the result's shape over every axis but `labels`."""
    if not _takes_product(options, product, labels):
        return jnp.sum(x, positions(without(product.out, labels), product.out))
    return _with_ones(options, x, product.out, labels, product, x.shape)


def _takes_product(options: Options, product: Product, labels: Labels) -> bool:
    return options.deterministic and labels != product.out


def _with_ones(
    options: Options, x: jax.Array, given: Labels, wanted: Labels, product: Product, shape: Any
) -> jax.Array:
    """One of `given` and `wanted` is the product's result, which has this shape."""
    others = without(product.out, min(given, wanted, key=len))
    ones = jnp.ones(
        [shape[axis] for axis in positions(others, product.out)],
        x.dtype,
        out_sharding=product.sharding_along(others),
    )
    precision, sharding = resolve_precision("highest"), product.sharding_along(wanted)
    with_ones = Product(others, given, wanted, x.dtype, precision, sharding)
    return bind_product(with_ones, options, ones, x)[0]
