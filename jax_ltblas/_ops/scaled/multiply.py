"""Multiplies two 8-bit operands: int8 ones in exact integers, and others as a scaled product."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ltblas._arrays import blocks
from jax_ltblas._arrays.blocks import Blocked
from jax_ltblas._autotune.candidates import KERNEL, Verdict
from jax_ltblas._autotune.entries import Config
from jax_ltblas._autotune.samples import TOLERANCES, Samples
from jax_ltblas._core.dtypes import F32, I8, I32
from jax_ltblas._core.options import Options
from jax_ltblas._op.fused import Fused
from jax_ltblas._ops.gemm_kernel import MAX_INT8_DEPTH
from jax_ltblas._ops.matmul.op import dense_product
from jax_ltblas._ops.matmul.product import (
    DEFAULT,
    HIGHEST,
    Product,
    apply_epilogue,
    positions,
)
from jax_ltblas._ops.quantization import widened
from jax_ltblas._ops.scaled.heuristics import fills_card
from jax_ltblas._ops.scaled.op import SCALED_MATMUL, ScaledMatmul
from jax_ltblas._ops.scaled.problem import (
    BothExtents,
    ScaledProblem,
    has_one_scale_along_k,
    rescaled,
    unfused,
)
from jax_ltblas._runtime.target import Target

# From these M, N and K, XLA gives an int8 product to cuBLAS, as measured on an H100.
_LIBRARY_SIZES = 256, 4096, 4096


def multiply(
    product: Product,
    options: Options,
    lhs: Blocked,
    rhs: Blocked,
    *bias: jax.Array,
) -> jax.Array:
    """The product has no sharding, and no term but a bias."""
    if not product.allows_fast_sums:
        # Any other preset names types for dense operands.
        product = product.replace(precision=DEFAULT if product.has_default_precision else HIGHEST)
    pairs = (lhs, product.lhs), (rhs, product.rhs)
    sums_integers = all(isinstance(depth, int) for depth in _depths(product, lhs)) and all(
        x.values.dtype == I8 and has_one_scale_along_k(x.extents, labels, product)
        for x, labels in pairs
    )
    if not sums_integers:
        return SCALED_MATMUL.on(product, options, lhs, rhs, *bias)
    # A table that was tuned for the integer product alone lacks the fused one.
    if options.implementation == "auto":
        options = options.without_library_demands
    return INTEGER_MATMUL.on(product, options, lhs, rhs, *bias)


class IntegerMatmul(Fused, ScaledMatmul):
    """cuBLASLt has no scales for int8, so without our kernel they follow an integer product."""

    name = "integer_matmul"
    primitive_name = "ltblas_integer_product"
    routines = (KERNEL,)

    batch: Any = ScaledMatmul.batch
    jvp: Any = Fused.jvp

    def reference(
        self,
        *operands: jax.Array,
        product: Product,
        extents: BothExtents,
        options: Options | None = None,
    ) -> list[jax.Array]:
        lhs, rhs = map(Blocked, operands[:2], operands[2:4], extents)
        options, depths = options or Options("xla"), _depths(product, lhs)
        sums = _integer_sums(unfused(product), options, lhs.values, rhs.values, depths)
        scaled = rescaled(sums, product, (lhs, product.lhs), (rhs, product.rhs))
        return apply_epilogue(scaled, *map(widened, operands[4:]), product=product)

    def library(self, problem: ScaledProblem, gpu: Any) -> str:
        return self.kernel.library(gpu)

    def beats_xla(self, problem: ScaledProblem, config: Config, target: Target) -> Verdict:
        if fills_card(problem):
            return Verdict(True, "our kernel writes no 32-bit sums")
        return Verdict(False, "our kernel's tiles would leave much of the card idle")

    def sample_inputs(self, problem: ScaledProblem) -> Samples:
        flat, operands, *_ = super().sample_inputs(problem)
        reference = functools.partial(self.reference, product=flat.product, extents=flat.extents)
        return Samples(flat, operands, TOLERANCES[problem.dtype], reference)


INTEGER_MATMUL = IntegerMatmul()


def _depths(product: Product, lhs: Blocked) -> list[int]:
    return [lhs.values.shape[axis] for axis in positions(product.contracted, product.lhs)]


def _integer_sums(
    product: Product, options: Options, lhs: jax.Array, rhs: jax.Array, depths: list[int]
) -> jax.Array:
    """Gives the sums in f32. A K that could overflow int32 is cut into a batch of shorter ones."""
    product = product.replace(dtype=I32, precision=DEFAULT)
    if math.prod(depths) <= MAX_INT8_DEPTH:
        sums = dense_product(product, options, lhs, rhs)
        if _is_too_large_to_fuse(product, lhs, rhs, math.prod(depths)):
            # Else XLA joins the conversion to the product, and then gives it a pass of its own.
            sums = lax.optimization_barrier(sums)
        return sums.astype(F32)
    cut = max(i for i in range(len(depths)) if math.prod(depths[i:]) > MAX_INT8_DEPTH)
    fewest = blocks.block_count(depths[cut], MAX_INT8_DEPTH // math.prod(depths[cut + 1 :]))
    # A power of two is the likeliest to divide the axis, and to split among devices.
    length = blocks.block_count(depths[cut], 1 << (fewest - 1).bit_length())
    pieces, label = product.contracted[: cut + 1], product.contracted[cut]
    lhs, rhs = (
        blocks.split_into_blocks(x, {labels.index(label): length})
        for x, labels in ((lhs, product.lhs), (rhs, product.rhs))
    )
    product = product.with_inner_labels([label]).replace(out=pieces + product.out)
    return jnp.sum(dense_product(product, options, lhs, rhs).astype(F32), range(len(pieces)))


def _is_too_large_to_fuse(product: Product, lhs: jax.Array, rhs: jax.Array, k: int) -> bool:
    m, n = (
        math.prod(x.shape[axis] for axis in positions(free, own))
        for x, free, own in (
            (lhs, product.lhs_free, product.lhs),
            (rhs, product.rhs_free, product.rhs),
        )
    )
    sizes = zip((m, n, k), _LIBRARY_SIZES, strict=True)
    return all(isinstance(size, int) and size >= least for size, least in sizes)
