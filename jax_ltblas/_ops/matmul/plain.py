"""A product in plain JAX: its meaning, and what runs wherever the handlers do not."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltblas._core.dtypes import BF16, F32, I8, I32, is_fp8, is_real_float
from jax_ltblas._ops.matmul.epilogue import apply_epilogue
from jax_ltblas._ops.matmul.product import DEFAULT, FP8_PRESETS, HIGHEST, Product, positions

_DEFAULT_PRESET = lax.DotAlgorithmPreset.DEFAULT
_INT8_INSTRUCTION_DEPTH = 32
# Sums of this many int8 products stay below 2**24, so f32 holds them exactly.
_EXACT_F32_DEPTH = 512
# Up to this many multiplications, a launch takes the time, so f32 costs next to nothing.
_TINY_MULTIPLICATIONS = 2**24


def plain_product(
    lhs: jax.Array, rhs: jax.Array, *terms: jax.Array, product: Product
) -> list[jax.Array]:
    bare = product.without_epilogue()
    if bare.precision in FP8_PRESETS:
        # XLA's default is its fast sum. It refuses these presets on a CPU, and on wider operands.
        bare = bare.replace(precision=DEFAULT)
    if _needs_long_sums(lhs, rhs, bare) and not product.allows_fast_sums:
        sums = long_fp8_sums(lhs, rhs, bare).astype(bare.dtype)
    elif lhs.dtype == rhs.dtype == product.dtype == BF16 and bare.dtype == F32:
        sums = bf16_sums_in_f32(lhs, rhs, bare)
    else:
        sums = _contract(lhs, rhs, bare)
    return apply_epilogue(sums, *terms, product=product)


def _needs_long_sums(lhs: jax.Array, rhs: jax.Array, product: Product) -> bool:
    """Any other preset names the types to multiply in."""
    is_open = isinstance(product.precision, tuple) or product.precision == _DEFAULT_PRESET
    is_narrow = is_real_float(product.dtype) and product.dtype.itemsize <= F32.itemsize
    return is_fp8(lhs.dtype) and is_fp8(rhs.dtype) and is_open and is_narrow


def long_fp8_sums(lhs: jax.Array, rhs: jax.Array, product: Product) -> jax.Array:
    """In f32, through bf16, which holds any 8-bit value.

    XLA's own FP8 kernels keep a whole sum in the tensor cores' short accumulator, and so does the
    library call that it makes at the default precision.
    """
    return bf16_sums_in_f32(lhs, rhs, product.replace(dtype=F32, precision=HIGHEST))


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
