"""A product of two quantised operands in plain JAX."""

import jax
from jax import lax

from jax_ltblas._arrays import blocks
from jax_ltblas._arrays.blocks import Blocked, Extents
from jax_ltblas._core.dtypes import BF16, F32
from jax_ltblas._ops.matmul.epilogue import apply_epilogue
from jax_ltblas._ops.matmul.plain import bf16_sums_in_f32, plain_product
from jax_ltblas._ops.matmul.product import Labels, Product, Terms, among, positions

BothExtents = tuple[Extents, Extents]
DEFAULT, HIGHEST = (lax.Precision.DEFAULT,) * 2, (lax.Precision.HIGHEST,) * 2


def bare(product: Product) -> Product:
    """With no epilogue, and in f32."""
    return product.replace(dtype=F32, terms=Terms(), activation=None)


def has_one_scale_along_k(extents: Extents, labels: Labels, product: Product) -> bool:
    return all(extents[axis] is None for axis in positions(product.contracted, labels))


def rescaled(sums: jax.Array, operand: Blocked, labels: Labels, product: Product) -> jax.Array:
    """Applies to the product of the values a scale that does not vary along K."""
    scale = blocks.spread(operand.scale, operand.values.shape, operand.extents)
    scale = lax.squeeze(scale, positions(product.contracted, labels))
    kept, wanted = among(labels, product.out), among(product.out, labels)
    scale = lax.transpose(scale, positions(wanted, kept))
    return sums * lax.broadcast_in_dim(scale, sums.shape, positions(wanted, product.out))


def plain_scaled_product(
    *operands: jax.Array, product: Product, extents: BothExtents
) -> list[jax.Array]:
    """`(lhs, rhs, lhs_scale, rhs_scale, [bias]) -> (result,)`."""
    lhs, rhs = map(Blocked, operands[:2], operands[2:4], extents)
    pairs = (lhs, product.lhs), (rhs, product.rhs)
    if not all(has_one_scale_along_k(x.extents, labels, product) for x, labels in pairs):
        # f16 would not hold the operands' range.
        dtype = BF16 if product.dtype == BF16 and product.precision == DEFAULT else F32
        dense = (x.dequantized().astype(dtype) for x in (lhs, rhs))
        return plain_product(*dense, *operands[4:], product=product)
    # bf16 holds any 8-bit value. XLA's own FP8 kernels keep a whole sum in the tensor cores' short
    # accumulator, and so does the library call that it makes at the default precision.
    sums = bf16_sums_in_f32(*operands[:2], bare(product).replace(precision=HIGHEST))
    for operand, labels in pairs:
        sums = rescaled(sums, operand, labels, product)
    return apply_epilogue(sums, *operands[4:], product=product)
