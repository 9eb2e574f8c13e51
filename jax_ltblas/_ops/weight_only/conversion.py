"""Multiplies by a quantised weight through a dense product of its converted values."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jax_ltblas._arrays.blocks import Blocked
from jax_ltblas._core.dtypes import BF16, F16, F32
from jax_ltblas._op.derivatives import jvp_of_reference, with_jvp
from jax_ltblas._ops.matmul.product import Product, apply_epilogue
from jax_ltblas._ops.scaled.problem import has_one_scale_along_k, rescaled, unfused

# Up to about this many rows, reading the weight takes longer than multiplying by it.
_FEW_ROWS = 256
# bf16 has f32's range, so its sums by bare values could overflow where the result does not. x is
# made this much smaller, as XLA would write out a weight that it had to scale.
_SUM_UNIT = 2.0**24


def converted_product(
    multiply: Callable[..., jax.Array],
    rows: int | None,
    product: Product,
    lhs: Blocked | jax.Array,
    rhs: Blocked | jax.Array,
    *bias: jax.Array,
) -> jax.Array:
    """`multiply` takes a `Product` and dense operands.

    The dense operand has `rows` in all. With None, the way taken must not depend on them.
    """
    dense, quantized, labels = (
        (rhs, lhs, product.lhs) if isinstance(lhs, Blocked) else (lhs, rhs, product.rhs)
    )
    assert isinstance(quantized, Blocked)
    assert not isinstance(dense, Blocked)

    def with_converted(x: jax.Array, dense: jax.Array = dense) -> list[jax.Array]:
        return [x if each is quantized else dense.astype(x.dtype) for each in (lhs, rhs)]

    def dequantizing_to(dtype: np.dtype) -> jax.Array:
        operands = with_converted(quantized.dequantized(dtype))
        return multiply(product, *operands, *bias)

    def scaled_sums(
        x: jax.Array, values: jax.Array, scale: jax.Array, *, dtype: np.dtype, unit: float = 1
    ) -> list[jax.Array]:
        """Sums x in multiples of `unit`. No step leaves the range of the result."""
        operands = with_converted(values.astype(x.dtype), x if unit == 1 else x * (1 / unit))
        sums = multiply(unfused(product).replace(dtype=dtype), *operands).astype(F32)
        is_small = abs(scale) <= 1
        factors = [jnp.where(is_small, scale * unit, scale), jnp.where(is_small, 1, unit)]
        for factor in [scale] if unit == 1 else factors:
            sums = rescaled(sums, product, (Blocked(values, factor, quantized.extents), labels))
        return [sums]

    def scaling_sums_of(dtype: np.dtype) -> jax.Array:
        arrays = dense, quantized.values, quantized.scale
        plain = functools.partial(scaled_sums, dtype=dtype)
        if dense.dtype != BF16:
            return apply_epilogue(*plain(*arrays), *bias, product=product)[0]
        # A cotangent meets the scale before the values, so a derivative needs no unit.
        guarded = functools.partial(plain, unit=_SUM_UNIT)
        [sums] = with_jvp(
            guarded, lambda xs, dots: (guarded(*xs), jvp_of_reference(plain, xs, dots)[1]), arrays
        )
        return apply_epilogue(sums, *bias, product=product)[0]

    if dense.dtype not in (F16, BF16):
        return dequantizing_to(dense.dtype)
    can_scale_sums = has_one_scale_along_k(quantized.extents, labels, product)
    if not dense.dtype == product.dtype == BF16:
        # Dequantising to 16 bits would lose digits that the result can hold or, in f16, range.
        return scaling_sums_of(F32) if can_scale_sums else dequantizing_to(F32)
    # XLA converts a weight as it reads it, but writes out one that it must also scale.
    scales_sums = can_scale_sums and isinstance(rows, int) and rows <= _FEW_ROWS
    return scaling_sums_of(BF16) if scales_sums else dequantizing_to(BF16)
