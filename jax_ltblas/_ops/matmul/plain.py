"""A product in plain JAX: its meaning, and what runs wherever the handlers do not."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltblas._core.dtypes import BF16, F16, F32, I8, I32, is_fp8, is_real_float
from jax_ltblas._ops.matmul.call import VAST_ROW_BYTES
from jax_ltblas._ops.matmul.epilogue import apply_epilogue
from jax_ltblas._ops.matmul.product import DEFAULT, FP8_PRESETS, HIGHEST, Labels, Product, positions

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


def _axis_of_vast_rows(lhs: jax.Array, rhs: jax.Array, product: Product) -> int | None:
    """XLA can pick an algorithm of cuBLAS's that misaddresses them, and loses the GPU's context."""
    sizes = dict(zip(product.lhs + product.rhs, lhs.shape + rhs.shape, strict=True))
    if not all(isinstance(size, int) for size in sizes.values()):
        return None
    arrays = (product.lhs, lhs.dtype), (product.rhs, rhs.dtype), (product.out, product.dtype)
    groups = product.contracted, product.lhs_free, product.rhs_free
    for (labels, dtype), row in itertools.product(arrays, groups):
        length = math.prod(sizes[label] for label in row)
        has_several = math.prod(sizes[label] for label in labels) > length > 0
        if has_several and labels[-1] in row and length * dtype.itemsize >= VAST_ROW_BYTES:
            return max(row, key=sizes.__getitem__)
    return None


def _in_halves(lhs: jax.Array, rhs: jax.Array, product: Product, label: int) -> jax.Array:
    def halves(x: jax.Array, labels: Labels) -> Sequence[jax.Array]:
        return jnp.array_split(x, 2, labels.index(label)) if label in labels else (x, x)

    pairs = zip(halves(lhs, product.lhs), halves(rhs, product.rhs), strict=True)
    if label in product.out:
        return jnp.concatenate([_contract(*x, product) for x in pairs], product.out.index(label))
    partial = product.replace(dtype=F32) if product.dtype in (F16, BF16) else product
    first, second = (_contract(*pair, partial) for pair in pairs)
    return (first + second).astype(product.dtype)


def _contract(lhs: jax.Array, rhs: jax.Array, product: Product) -> jax.Array:
    if _risks_faulty_int8_kernel(lhs, rhs, product):
        sums = _contract(lhs.astype(F32), rhs.astype(F32), product.replace(dtype=F32))
        return sums.astype(I32).astype(product.dtype)
    if (label := _axis_of_vast_rows(lhs, rhs, product)) is not None:
        return _in_halves(lhs, rhs, product, label)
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
