"""The dense product in plain JAX, in forms that avoid XLA's inexact and faulty kernels."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltblas._core.dtypes import BF16, F16, F32, I8, I32, is_fp8, is_real_float
from jax_ltblas._ops.matmul.cublaslt import VAST_ROW_BYTES
from jax_ltblas._ops.matmul.product import (
    DEFAULT,
    FP8_PRESETS,
    HIGHEST,
    Labels,
    Product,
    apply_epilogue,
    positions,
)
from jax_ltblas._runtime.gpu import xla_checks_its_kernels

_DEFAULT_PRESET = lax.DotAlgorithmPreset.DEFAULT
_INT8_INSTRUCTION_DEPTH = 32
# Sums of this many int8 products stay below 2**24, so f32 holds them exactly.
_EXACT_F32_DEPTH = 512
# An operand that is cut into its two digits in this base allows sums this many times as long.
_DIGIT_BASE = 16
# Up to this many multiplications, a launch takes the time, so f32 costs next to nothing.
_TINY_MULTIPLICATIONS = 2**24


def reference_product(
    lhs: jax.Array, rhs: jax.Array, *terms: jax.Array, product: Product, devices: int = 1
) -> list[jax.Array]:
    """XLA may split the product among up to this many `devices`."""
    unfused = product.without_epilogue()
    if unfused.precision in FP8_PRESETS:
        # XLA's default is its fast sum. It refuses these presets on a CPU, and on wider operands.
        unfused = unfused.replace(precision=DEFAULT)
    if _needs_long_sums(lhs, rhs, unfused) and not product.allows_fast_sums:
        sums = long_fp8_sums(lhs, rhs, unfused).astype(unfused.dtype)
    elif lhs.dtype == rhs.dtype == product.dtype == BF16 and unfused.dtype == F32:
        sums = bf16_sums_in_f32(lhs, rhs, unfused)
    elif _risks_faulty_int8_kernel(lhs, rhs, unfused, devices):
        sums = _widened_int8_sums(lhs, rhs, unfused)
    else:
        sums = _contract(lhs, rhs, unfused)
    return apply_epilogue(sums, *terms, product=product)


def _needs_long_sums(lhs: jax.Array, rhs: jax.Array, product: Product) -> bool:
    """Says whether FP8 sums need care. A preset other than the default names its own types."""
    is_open = isinstance(product.precision, tuple) or product.precision == _DEFAULT_PRESET
    is_narrow = is_real_float(product.dtype) and product.dtype.itemsize <= F32.itemsize
    return is_fp8(lhs.dtype) and is_fp8(rhs.dtype) and is_open and is_narrow


def long_fp8_sums(lhs: jax.Array, rhs: jax.Array, product: Product) -> jax.Array:
    """Sums FP8 products in f32, through bf16, which holds any 8-bit value.

    XLA's own FP8 kernels keep a whole sum in the tensor cores' short accumulator, and so does the
    library call that it makes at the default precision.
    """
    return bf16_sums_in_f32(lhs, rhs, product.replace(dtype=F32, precision=HIGHEST))


@functools.partial(jax.jit, static_argnums=2, inline=True)
def bf16_sums_in_f32(lhs: jax.Array, rhs: jax.Array, product: Product) -> jax.Array:
    """Multiplies in bf16 into f32. A CPU multiplies in f32, as XLA lacks some layouts there."""

    def through(dtype: np.dtype) -> Callable[..., jax.Array]:
        return lambda a, b: _contract(a.astype(dtype), b.astype(dtype), product)

    return lax.platform_dependent(lhs, rhs, cpu=through(F32), default=through(BF16))


def _depth(lhs: jax.Array, product: Product) -> Any:
    return math.prod(lhs.shape[axis] for axis in positions(product.contracted, product.lhs))


def _risks_faulty_int8_kernel(
    lhs: jax.Array, rhs: jax.Array, product: Product, devices: int
) -> bool:
    """Spots the int8 products for which an XLA kernel can give twice the result on an H100.

    XLA's autotuner rejects that kernel unless a device's share of the product is small.
    """
    if not (lhs.dtype == rhs.dtype == I8 and jnp.issubdtype(product.dtype, jnp.signedinteger)):
        return False
    if not xla_checks_its_kernels():
        return True
    if product.out_sharding is not None:
        mesh = product.out_sharding.mesh
        devices = max(devices, math.prod(mesh.shape[axis] for axis in mesh.explicit_axes))
    if not isinstance(k := _depth(lhs, product), int) or k > _EXACT_F32_DEPTH * devices:
        return False
    columns = (rhs.shape[axis] for axis in positions(product.rhs_free, product.rhs))
    multiplications = math.prod((*lhs.shape, *columns))
    is_tiny = (
        isinstance(multiplications, int) and multiplications <= _TINY_MULTIPLICATIONS * devices
    )
    return is_tiny or k < _INT8_INSTRUCTION_DEPTH * devices


def _widened_int8_sums(lhs: jax.Array, rhs: jax.Array, product: Product) -> jax.Array:
    """Sums exactly with no int8 product. It cuts values, not axes, so any sharding holds."""
    k = _depth(lhs, product)
    if not isinstance(k, int) or k > _EXACT_F32_DEPTH * _DIGIT_BASE**2:
        # The barrier keeps XLA from folding the conversions into the product.
        lhs, rhs = lax.optimization_barrier((lhs.astype(I32), rhs.astype(I32)))
        return _contract(lhs, rhs, product.replace(dtype=I32)).astype(product.dtype)

    def parts(x: jax.Array, whole_depth: int) -> list[jax.Array]:
        if k <= whole_depth:
            return [x]
        x, half = x.astype(I32), _DIGIT_BASE // 2
        low = (x + half & _DIGIT_BASE - 1) - half
        return [x - low, low]

    pairs = itertools.product(
        parts(lhs, _EXACT_F32_DEPTH), parts(rhs, _EXACT_F32_DEPTH * _DIGIT_BASE)
    )
    first, *rest = (
        _contract(a.astype(F32), b.astype(F32), product.replace(dtype=F32)).astype(I32)
        for a, b in pairs
    )
    return sum(rest, first).astype(product.dtype)


def _axis_of_vast_rows(lhs: jax.Array, rhs: jax.Array, product: Product) -> int | None:
    """Gives the label to halve if a row has 2 GiB.

    XLA can pick an algorithm of cuBLAS that misaddresses such rows, and loses the GPU's context.
    """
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
