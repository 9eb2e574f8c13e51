"""Carries out a strategy. JAX puts the operands and their scales in cuBLASLt's layouts."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax_ltblas._arrays import blocks
from jax_ltblas._arrays.blocks import Blocked, Extents, round_up
from jax_ltblas._core.dtypes import F32
from jax_ltblas._ops.matmul import call as library
from jax_ltblas._ops.matmul.epilogue import apply_epilogue
from jax_ltblas._ops.matmul.product import Labels, Product, Terms, positions
from jax_ltblas._ops.scaled.plain import BothExtents, rescaled
from jax_ltblas._ops.scaled.problem import groups_of
from jax_ltblas._ops.scaled.strategy import GRAINS, SCALE_MULTIPLE, Strategy


def execute(
    product: Product,
    extents: BothExtents,
    strategy: Strategy,
    algorithm: library.Algorithm,
    *operands: jax.Array,
) -> Sequence[jax.Array]:
    problem, bias = strategy.problem, list(operands[4:])
    lhs, rhs = map(Blocked, operands[:2], operands[2:4], extents)
    sizes = dict(zip(product.lhs + product.rhs, lhs.values.shape + rhs.values.shape, strict=True))
    lhs_groups, rhs_groups = groups_of(product, product.lhs), groups_of(product, product.rhs)

    def packed(x: Blocked, labels: Labels, lines: int, mode: str) -> tuple[jax.Array, jax.Array]:
        groups = [positions(group, labels) for group in groups_of(product, labels)]
        shape = (problem.batch, lines, strategy.k)
        if strategy.scales_after:
            x = Blocked(x.values, jnp.ones((), F32), (None,) * x.values.ndim)
        return _packed_values(x.values, groups, shape), _packed_scale(x, groups, shape, mode)

    b, b_scale = packed(lhs, product.lhs, strategy.m, strategy.modes[0])
    a, a_scale = packed(rhs, product.rhs, strategy.n, strategy.modes[1])
    buffers, columns, left = [a, b], rhs_groups[1], product
    if strategy.fuses_bias:
        axes = positions(product.terms.bias, columns)
        row = lax.broadcast_in_dim(bias.pop(), [sizes[label] for label in columns], axes)
        buffers.append(blocks.padded_to(row.ravel(), (strategy.n,)))
        left = left.replace(terms=Terms())
    if strategy.fuses_all:
        left = left.replace(activation=None)

    (value,) = library.call_library(
        strategy.call,
        algorithm,
        [*buffers, a_scale, b_scale],
        result_shape=(problem.batch, strategy.m, strategy.n),
        alpha=1 + 0j,
        beta=0j,
        overwrite_addend=False,
    )
    stored = lhs_groups[0] + lhs_groups[1] + columns
    value = blocks.cut_to(value, (problem.batch, problem.m, problem.n))
    value = value.reshape([sizes[label] for label in stored])
    value = lax.transpose(value, positions(product.out, stored))
    if strategy.scales_after:
        value = rescaled(value, product, (lhs, product.lhs), (rhs, product.rhs))
    return apply_epilogue(value, *bias, product=left)


def _merged(x: jax.Array, groups: Sequence[tuple[int, ...]]) -> jax.Array:
    """XLA cancels this transpose against one that made x."""
    lengths = [math.prod(x.shape[axis] for axis in axes) for axes in groups]
    return lax.transpose(x, sum(groups, ())).reshape(lengths)


def _packed_values(
    x: jax.Array, groups: Sequence[tuple[int, ...]], shape: blocks.Shape
) -> jax.Array:
    return blocks.padded_to(_merged(x, groups), shape)


def _packed_scale(
    x: Blocked, groups: Sequence[tuple[int, ...]], shape: blocks.Shape, mode: str
) -> jax.Array:
    """`shape` is that of the packed values."""
    wanted: Extents = (1, *GRAINS[mode])
    scale = blocks.padded_to(_resampled(x, groups, wanted), blocks.block_counts(shape, wanted))
    batch, lines, depth = scale.shape
    if mode == "block128":
        scale = blocks.padded_to(scale, (batch, lines, round_up(depth, SCALE_MULTIPLE)))
    else:
        scale = scale.mT
    scale = scale.reshape(batch, -1)
    if batch == 1:
        return scale
    return blocks.padded_to(scale, (batch, round_up(scale.shape[1], SCALE_MULTIPLE)))


def _resampled(x: Blocked, groups: Sequence[tuple[int, ...]], wanted: Extents) -> jax.Array:
    """The scale of the merged values in blocks of `wanted`, each of which lies in one of x's."""
    shape = x.values.shape
    scale = x.scale.reshape(blocks.block_counts(shape, x.extents))
    steps, counts = [], []
    for axes, extent in zip(groups, wanted, strict=True):
        lengths, extents = (tuple(each[axis] for axis in axes) for each in (shape, x.extents))
        counts.append(blocks.block_count(math.prod(lengths), extent))
        present = math.prod(blocks.block_counts(lengths, extents))
        fits = present == 1 or (present == counts[-1] and blocks.grain(lengths, extents) == extent)
        steps.append(1 if fits else extent or 1)
        # XLA fuses these repeats with the slice below, so they take no memory.
        for axis in () if fits else axes:
            scale = blocks.repeated(scale, axis, x.extents[axis] or shape[axis], shape[axis])
    scale = _merged(scale, groups)
    return jnp.broadcast_to(lax.slice(scale, (0, 0, 0), scale.shape, steps), counts)
