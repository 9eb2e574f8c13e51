"""A product of two quantised operands in plain JAX."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ltblas._arrays import blocks
from jax_ltblas._arrays.blocks import Blocked, Extents
from jax_ltblas._core.dtypes import BF16, F32
from jax_ltblas._ops.matmul.epilogue import apply_epilogue
from jax_ltblas._ops.matmul.plain import long_fp8_sums, plain_product
from jax_ltblas._ops.matmul.product import HIGHEST, Labels, Product, Terms, among, positions

BothExtents = tuple[Extents, Extents]


def bare(product: Product) -> Product:
    """With no epilogue, and in f32."""
    return product.replace(dtype=F32, terms=Terms(), activation=None)


def has_one_scale_along_k(extents: Extents, labels: Labels, product: Product) -> bool:
    return all(extents[axis] is None for axis in positions(product.contracted, labels))


def _for_each_sum(operand: Blocked, labels: Labels, product: Product, shape: Any) -> jax.Array:
    scale = blocks.spread(operand.scale, operand.values.shape, operand.extents)
    scale = lax.squeeze(scale, positions(product.contracted, labels))
    kept, wanted = among(labels, product.out), among(product.out, labels)
    scale = lax.transpose(scale, positions(wanted, kept))
    return lax.broadcast_in_dim(scale, shape, positions(wanted, product.out))


def rescaled(sums: jax.Array, product: Product, *operands: tuple[Blocked, Labels]) -> jax.Array:
    """Applies to the product of the values one or two scales that do not vary along K."""
    scales = [_for_each_sum(*operand, product, sums.shape) for operand in operands]
    return times_both(sums, *scales) if len(scales) == 2 else sums * scales[0]


def times_both(sums: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """The smaller scale goes first, so that only a result that is too large overflows."""
    is_smaller = abs(a) < abs(b)
    return sums * jnp.where(is_smaller, a, b) * jnp.where(is_smaller, b, a)


def plain_scaled_product(
    *operands: jax.Array, product: Product, extents: BothExtents
) -> list[jax.Array]:
    """`(lhs, rhs, lhs_scale, rhs_scale, [bias]) -> (result,)`."""
    lhs, rhs = map(Blocked, operands[:2], operands[2:4], extents)
    pairs = (lhs, product.lhs), (rhs, product.rhs)
    if not all(has_one_scale_along_k(x.extents, labels, product) for x, labels in pairs):
        # f16 would not hold the operands' range.
        dtype = BF16 if product.dtype == BF16 and product.precision != HIGHEST else F32
        dense = (x.dequantized().astype(dtype) for x in (lhs, rhs))
        return plain_product(*dense, *operands[4:], product=product)
    sums = rescaled(long_fp8_sums(lhs.values, rhs.values, bare(product)), product, *pairs)
    return apply_epilogue(sums, *operands[4:], product=product)
