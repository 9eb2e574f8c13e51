"""The `vmap` rule: the mapped axis becomes one more label of the same product."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ltblas._core.jax_internals import register_rule, sharding_with_batch_axis
from jax_ltblas._core.options import Options
from jax_ltblas._ops.matmul.epilogue import apply_epilogue
from jax_ltblas._ops.matmul.primitive import bind_product, product_p
from jax_ltblas._ops.matmul.product import Labels, Product


def _batch(
    axis_data: Any,
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    product: Product,
    options: Options,
) -> tuple[Sequence[jax.Array], list[int | None]]:
    lhs, rhs, *terms = operands
    lhs_axis, rhs_axis, *term_axes = axes
    if all(axis is None for axis in axes):
        results = bind_product(product, options, *operands)
        return results, [None] * len(results)
    if lhs_axis is None and rhs_axis is None:
        # One product serves the whole batch.
        (bare,) = bind_product(product.without_epilogue(), options, lhs, rhs)
        epilogue = functools.partial(apply_epilogue, bare, product=product)
        results = jax.vmap(epilogue, tuple(term_axes))(*terms)
        return results, [0] * len(results)

    label = 1 + max(product.lhs + product.rhs, default=0)

    def mapped(labels: Labels, axis: int | None) -> Labels:
        return labels if axis is None else (*labels[:axis], label, *labels[axis:])

    terms = [
        x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(terms, term_axes, strict=True)
    ]
    term_labels = [
        mapped(labels, None if axis is None else 0)
        for labels, axis in zip(product.terms.array_labels, term_axes, strict=True)
    ]
    sharding = product.out_sharding
    batched = product.replace(
        lhs=mapped(product.lhs, lhs_axis),
        rhs=mapped(product.rhs, rhs_axis),
        out=mapped(product.out, 0),
        terms=product.terms.filled(term_labels),
        out_sharding=sharding and sharding_with_batch_axis(axis_data, sharding),
    )
    results = bind_product(batched, options, lhs, rhs, *terms)
    return results, [0] * len(results)


register_rule("vmap", product_p, _batch)
