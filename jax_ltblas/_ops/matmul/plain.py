"""A product in plain JAX: its meaning, and what runs wherever the handlers do not."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltblas._core.dtypes import BF16, F32, I8, I32
from jax_ltblas._ops.matmul.epilogue import apply_epilogue
from jax_ltblas._ops.matmul.product import Product, positions

_INT8_INSTRUCTION_DEPTH = 32
# Sums of this many int8 products stay below 2**24, so f32 holds them exactly.
_EXACT_F32_DEPTH = 512
# Up to this many multiplications, a launch takes the time, so f32 costs next to nothing.
_TINY_MULTIPLICATIONS = 2**24


def plain_product(
    lhs: jax.Array, rhs: jax.Array, *terms: jax.Array, product: Product
) -> list[jax.Array]:
    bare = product.without_epilogue()
    is_widened = lhs.dtype == rhs.dtype == product.dtype == BF16 and bare.dtype == F32
    sums = (bf16_sums_in_f32 if is_widened else _contract)(lhs, rhs, bare)
    return apply_epilogue(sums, *terms, product=product)


@functools.partial(jax.jit, static_argnums=2, inline=True)
def bf16_sums_in_f32(lhs: jax.Array, rhs: jax.Array, product: Product) -> jax.Array:
    """Of operands that bf16 holds. On a CPU, XLA lacks some layouts from bf16 to f32."""

    def through(dtype: np.dtype) -> Callable[..., jax.Array]:
        return lambda a, b: _contract(a.astype(dtype), b.astype(dtype), product)

    return lax.platform_dependent(lhs, rhs, cpu=through(F32), default=through(BF16))


def _risks_faulty_int8_kernel(lhs: jax.Array, rhs: jax.Array, product: Product) -> bool:
    """On an H100, one of XLA's kernels for small products returns twice the result."""
    k = math.prod(lhs.shape[axis] for axis in positions(product.contracted, product.lhs))
    integers = lhs.dtype == rhs.dtype == I8 and jnp.issubdtype(product.dtype, jnp.signedinteger)
    if not integers or not isinstance(k, int) or k > _EXACT_F32_DEPTH:
        return False
    columns = (rhs.shape[axis] for axis in positions(product.rhs_free, product.rhs))
    multiplications = math.prod((*lhs.shape, *columns))
    is_tiny = isinstance(multiplications, int) and multiplications <= _TINY_MULTIPLICATIONS
    return is_tiny or k < _INT8_INSTRUCTION_DEPTH


def _contract(lhs: jax.Array, rhs: jax.Array, product: Product) -> jax.Array:
    if _risks_faulty_int8_kernel(lhs, rhs, product):
        sums = _contract(lhs.astype(F32), rhs.astype(F32), product.replace(dtype=F32))
        return sums.astype(I32).astype(product.dtype)
    if product.rhs_first:
        swapped = product.replace(lhs=product.rhs, rhs=product.lhs, rhs_first=False)
        return _contract(rhs, lhs, swapped)
    natural_order = product.batch + product.lhs_free + product.rhs_free
    result = lax.dot_general(
        lhs,
        rhs,
        product.dimension_numbers,
        precision=product.precision,
        preferred_element_type=product.dtype,
        out_sharding=product.sharding_along(natural_order),
    )
    return lax.transpose(result, positions(product.out, natural_order))
