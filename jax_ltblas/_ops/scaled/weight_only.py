"""The product of a dense operand and a quantised one, which is converted to meet it."""

import functools
import math

import jax
import numpy as np

from jax_ltblas._arrays.blocks import Blocked
from jax_ltblas._core.dtypes import BF16, F16, F32
from jax_ltblas._core.options import Options
from jax_ltblas._ops.matmul.epilogue import apply_epilogue
from jax_ltblas._ops.matmul.primitive import dense_product
from jax_ltblas._ops.matmul.product import Product, positions
from jax_ltblas._ops.policies import dots_saveable
from jax_ltblas._ops.scaled.plain import bare, has_one_scale_along_k, rescaled

# Up to about this many rows, reading the weight takes longer than multiplying by it.
_FEW_ROWS = 256


def weight_only_product(
    product: Product,
    options: Options,
    lhs: Blocked | jax.Array,
    rhs: Blocked | jax.Array,
    *bias: jax.Array,
) -> jax.Array:
    """A backward pass converts the 8-bit values again, and so keeps no wide copy of them."""
    compute = functools.partial(_product, product, options)
    return jax.checkpoint(compute, policy=dots_saveable)(lhs, rhs, *bias)


def _product(
    product: Product,
    options: Options,
    lhs: Blocked | jax.Array,
    rhs: Blocked | jax.Array,
    *bias: jax.Array,
) -> jax.Array:
    dense, quantized, labels = (
        (rhs, lhs, product.lhs) if isinstance(lhs, Blocked) else (lhs, rhs, product.rhs)
    )
    assert isinstance(quantized, Blocked)
    assert not isinstance(dense, Blocked)

    def with_converted(x: jax.Array) -> list[jax.Array]:
        return [x if each is quantized else dense.astype(x.dtype) for each in (lhs, rhs)]

    def dequantizing_to(dtype: np.dtype) -> jax.Array:
        operands = with_converted(quantized.dequantized().astype(dtype))
        return dense_product(product, options, *operands, *bias)

    def scaling_sums_of(dtype: np.dtype) -> jax.Array:
        operands = with_converted(quantized.values.astype(dense.dtype))
        sums = dense_product(bare(product).replace(dtype=dtype), options, *operands).astype(F32)
        sums = rescaled(sums, product, (quantized, labels))
        return apply_epilogue(sums, *bias, product=product)[0]

    if dense.dtype not in (F16, BF16):
        return dequantizing_to(dense.dtype)
    can_scale_sums = has_one_scale_along_k(quantized.extents, labels, product)
    if not dense.dtype == product.dtype == BF16:
        # Dequantising to 16 bits would lose digits that the result can hold or, in f16, range.
        return scaling_sums_of(F32) if can_scale_sums else dequantizing_to(F32)
    # XLA converts a weight as it reads it, but writes out one that it must also scale.
    scales_sums = can_scale_sums and _has_few_rows(dense, dense is lhs, product)
    return scaling_sums_of(BF16) if scales_sums else dequantizing_to(BF16)


def _has_few_rows(dense: jax.Array, is_lhs: bool, product: Product) -> bool:
    free, labels = (product.lhs_free, product.lhs) if is_lhs else (product.rhs_free, product.rhs)
    rows = math.prod(dense.shape[axis] for axis in positions(free, labels))
    return isinstance(rows, int) and rows <= _FEW_ROWS
