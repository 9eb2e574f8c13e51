"""Carries out an arrangement. JAX pads and transposes, so that XLA can fuse those steps."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltblas._arrays.blocks import padded_to
from jax_ltblas._autotune.candidates import Computation
from jax_ltblas._core.dtypes import scale_dtype
from jax_ltblas._ops.matmul.arrangement import Arrangement
from jax_ltblas._ops.matmul.problem import ProductProblem
from jax_ltblas._ops.matmul.product import Labels, Terms, apply_epilogue, positions
from jax_ltblas._ops.matmul.reference import reference_product


def execute(
    arrangement: Arrangement, launch: Computation, *operands: jax.Array
) -> Sequence[jax.Array]:
    """Runs the product. Operands may have any shape that has their elements in order.

    `launch` takes `call_library`'s arguments from `operands` on.
    """
    grouping, call = arrangement.grouping, arrangement.call
    product, fused = arrangement.problem.product, arrangement.fused.terms
    lhs, rhs, *arrays = _in_shape(arrangement.problem, operands)
    fused_count = len(fused.array_labels)
    terms = fused.filled(arrays[:fused_count])

    lhs = _pack(arrangement, lhs.astype(call.input_type), product.lhs, grouping.lhs.order)
    rhs = _pack(arrangement, rhs.astype(call.input_type), product.rhs, grouping.rhs.order)
    buffers = [rhs, lhs] if arrangement.row_group == "n" else [lhs, rhs]
    if call.has_addend:
        buffers.append(_pack(arrangement, terms.addend, fused.addend, grouping.out.order))
    if call.has_bias:
        buffers.append(_pack(arrangement, terms.bias, fused.bias, arrangement.bias_order))
    scales = _scales(terms)
    if call.scales_on_device:
        buffers += [scale_on_device(scale, scale_dtype(product.dtype)) for scale in scales]
        scales = (1, 0)

    # Overwriting an addend that must survive would make XLA copy it first.
    addend_is_fresh = fused.addend != product.out or arrangement.copies(grouping.out)
    may_overwrite = addend_is_fresh or not arrangement.problem.addend_must_survive
    results = launch(
        buffers,
        result_shape=arrangement.shape(grouping.out.order),
        alpha=complex(scales[0]),
        beta=complex(scales[1]),
        overwrite_addend=call.has_addend and may_overwrite,
    )
    value, *preactivation = (_unpack(arrangement, result) for result in results)
    if not jnp.issubdtype(product.dtype, jnp.inexact):
        value = value.astype(product.dtype)
    return [
        *apply_epilogue(value, *arrays[fused_count:], product=arrangement.unfused),
        *preactivation,
    ]


def execute_padded_on_xla(arrangement: Arrangement, *operands: jax.Array) -> Sequence[jax.Array]:
    """Puts the arrangement's copies around XLA's own product."""
    grouping, product = arrangement.grouping, arrangement.problem.product
    lhs, rhs, *arrays = _in_shape(arrangement.problem, operands)
    lhs_labels, rhs_labels, out_labels = (
        tuple(map("bmnk".index, storage.order))
        for storage in (grouping.lhs, grouping.rhs, grouping.out)
    )
    packed = product.without_epilogue().replace(lhs=lhs_labels, rhs=rhs_labels, out=out_labels)
    # Without the barriers, XLA would fuse the padding back into an unaligned product.
    lhs, rhs = (
        lax.optimization_barrier(_pack(arrangement, x, labels, storage.order))
        for x, labels, storage in (
            (lhs, product.lhs, grouping.lhs),
            (rhs, product.rhs, grouping.rhs),
        )
    )
    (value,) = lax.optimization_barrier(reference_product(lhs, rhs, product=packed))
    return apply_epilogue(_unpack(arrangement, value), *arrays, product=product)


def _in_shape(problem: ProductProblem, operands: Sequence[jax.Array]) -> list[jax.Array]:
    product = problem.product
    all_labels = [product.lhs, product.rhs, *product.terms.array_labels]
    return [
        x.reshape(problem.shape(labels)) for x, labels in zip(operands, all_labels, strict=True)
    ]


def scale_on_device(scale: Any, dtype: np.dtype) -> jax.Array:
    """Makes a scale an array. A traced beta of zero needs no care: BLAS then does not read C."""
    return scale if isinstance(scale, jax.Array) else jnp.asarray(np.asarray(scale).astype(dtype))


def _scales(terms: Terms) -> tuple[Any, Any]:
    alpha = 1 if terms.alpha is None else terms.alpha
    beta = 1 if terms.beta is None else terms.beta
    return alpha, 0 if terms.addend is None else beta


def _pack(arrangement: Arrangement, x: jax.Array, labels: Labels, order: str) -> jax.Array:
    """Broadcasts, transposes, merges and pads `x` until it has one axis for each of `order`."""
    wanted = arrangement.grouping.labels(order)
    present = tuple(label for label in wanted if label in labels)
    x = lax.transpose(x, positions(present, labels))
    x = lax.broadcast_in_dim(x, arrangement.problem.shape(wanted), positions(present, wanted))
    return padded_to(
        x.reshape([arrangement.length(group) for group in order]), arrangement.shape(order)
    )


def _unpack(arrangement: Arrangement, x: jax.Array) -> jax.Array:
    order = arrangement.grouping.out.order
    stored = arrangement.grouping.labels(order)
    x = x[tuple(slice(arrangement.length(group)) for group in order)]
    x = x.reshape(arrangement.problem.shape(stored))
    return lax.transpose(x, positions(arrangement.problem.product.out, stored))
