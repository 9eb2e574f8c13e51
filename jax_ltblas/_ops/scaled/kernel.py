"""A product of two 8-bit operands as a launch of our Hopper GEMM."""

import jax
from jax import lax

from jax_ltblas._arrays.blocks import Blocked
from jax_ltblas._autotune.entries import Config
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._ops import gemm_kernel
from jax_ltblas._ops.gemm_kernel import Gemm, Scaling, Tiling
from jax_ltblas._ops.matmul.product import Labels, positions, without
from jax_ltblas._ops.scaled.arrangement import merged, resampled
from jax_ltblas._ops.scaled.problem import ScaledProblem, Side, groups_of


def _scaling(side: Side) -> Scaling:
    # Merged axes can leave blocks of any length, and each would be a kernel to compile.
    is_usual = side.lines is None or (side.lines == 128 and side.terms is not None)
    return Scaling(side.dtype, side.lines if is_usual else 1, side.terms)


def gemm_of(problem: ScaledProblem) -> Gemm:
    return Gemm(
        "Dense",
        *(problem.batch, problem.m, problem.n, problem.k, True, True),
        *(problem.lhs.dtype, problem.dtype),
        activation=problem.activation,
        scalings=(_scaling(problem.lhs), _scaling(problem.rhs)),
    )


def configs_for(problem: ScaledProblem) -> list[Config]:
    """Raises UnsupportedError if the kernel cannot run the problem."""
    product = problem.product
    if without(product.terms.bias or (), groups_of(product, product.rhs)[1]):
        raise UnsupportedError("our kernel's bias lies along the result's columns")
    return gemm_kernel.configs_for(gemm_of(problem))


def direct_arrays(problem: ScaledProblem) -> frozenset[int]:
    is_aligned = problem.k % gemm_kernel.ROW_BYTES == 0
    sides = enumerate((problem.lhs, problem.rhs))
    operands = (index for index, side in sides if side.is_k_contiguous and is_aligned)
    return frozenset({*operands, 4 + problem.has_bias})


def execute(problem: ScaledProblem, tiling: Tiling, *operands: jax.Array) -> list[jax.Array]:
    product, gemm = problem.product, gemm_of(problem)
    lhs, rhs = map(Blocked, operands[:2], operands[2:4], problem.extents)
    sizes = dict(zip(product.lhs + product.rhs, lhs.values.shape + rhs.values.shape, strict=True))

    def packed(x: Blocked, labels: Labels, scaling: Scaling) -> tuple[jax.Array, jax.Array]:
        groups = [positions(group, labels) for group in groups_of(product, labels)]
        return merged(x.values, groups), resampled(x, groups, (1, scaling.lines, scaling.terms))

    (a, a_scale), (b, b_scale) = map(
        packed, (lhs, rhs), (product.lhs, product.rhs), gemm.scalings or ()
    )
    batch, rows, _ = groups_of(product, product.lhs)
    columns, bias = groups_of(product, product.rhs)[1], None
    if problem.has_bias:
        axes = positions(product.terms.bias, columns)
        bias = lax.broadcast_in_dim(operands[4], [sizes[label] for label in columns], axes).ravel()
    [value] = gemm_kernel.call_gemm(gemm, tiling, a, b, bias=bias, scales=(a_scale, b_scale))
    stored = batch + rows + columns
    value = value.reshape([sizes[label] for label in stored])
    return [lax.transpose(value, positions(product.out, stored))]
