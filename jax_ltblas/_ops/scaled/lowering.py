"""From one use of the scaled product's primitive to its problem, and to its rule for sharding."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jax_ltblas._arrays import blocks
from jax_ltblas._arrays.blocks import Blocked
from jax_ltblas._choice.task import Computation
from jax_ltblas._ops.matmul.epilogue import apply_epilogue
from jax_ltblas._ops.matmul.product import Labels, Product
from jax_ltblas._ops.scaled.execute import execute
from jax_ltblas._ops.scaled.plain import BothExtents
from jax_ltblas._ops.scaled.problem import Problem
from jax_ltblas._ops.scaled.task import ScaledTask
from jax_ltblas._primitive.operation import Origin, PartialSum, ShardingRule, Site


def locate(
    avals: Sequence[Any], origins: Sequence[Origin], *, product: Product, extents: BothExtents
) -> Site:
    problem = Problem.of(product, extents, avals, [origin.order for origin in origins[:2]])
    run = functools.partial(execute, product, extents)
    return Site(problem, lambda: ScaledTask(problem, run) if problem.flops else None)


def for_mesh(
    bind: Computation, avals: Sequence[Any], *, product: Product, extents: BothExtents
) -> Computation | None:
    """Blocks get axes of their own, so that each axis of a scale is one of its values'."""
    inner: dict[int, int] = {}
    for label, extent in zip(product.lhs + product.rhs, extents[0] + extents[1], strict=True):
        if extent and extent > 1:
            inner[label] = math.gcd(extent, inner.get(label, 0))
    if not inner:
        return None

    def restated(*operands: jax.Array) -> list[jax.Array]:
        lhs, rhs = map(Blocked, operands[:2], operands[2:4], extents)
        lhs, rhs = _split(lhs, by_axis(product.lhs)), _split(rhs, by_axis(product.rhs))
        bias = [blocks.split_into_blocks(x, by_axis(product.terms.bias)) for x in operands[4:]]
        (result,) = bind(
            *(lhs.values, rhs.values, lhs.scale, rhs.scale, *bias),
            product=product.with_inner_labels(inner),
            extents=(lhs.extents, rhs.extents),
        )
        sizes = dict(zip(product.lhs + product.rhs, avals[0].shape + avals[1].shape, strict=True))
        shape = tuple(sizes[label] for label in product.out)
        merged = result.reshape(blocks.in_whole_blocks(shape, by_axis(product.out)))
        return [blocks.cut_to(merged, shape)]

    def by_axis(labels: Labels) -> dict[int, int]:
        return {axis: inner[label] for axis, label in enumerate(labels) if label in inner}

    return restated


def _split(x: Blocked, inner: Mapping[int, int]) -> Blocked:
    """Each of `inner`'s extents divides x's, unless that is one."""
    scale, shape, by_element = x.scale, x.values.shape, {}
    for scale_axis, axis in enumerate(blocks.scaled_axes(range(len(shape)), x.extents)):
        if axis in inner and (extent := x.extents[axis] or 1) > 1:
            count = blocks.block_count(shape[axis], inner[axis])
            scale = blocks.repeated(scale, scale_axis, extent // inner[axis], count)
        elif axis in inner:
            by_element[scale_axis] = inner[axis]
    return Blocked(
        blocks.split_into_blocks(x.values, inner),
        blocks.split_into_blocks(scale, by_element),
        blocks.split_extents(x.extents, inner),
    )


def sharding_rule(avals: Sequence[Any], *, product: Product, extents: BothExtents) -> ShardingRule:
    values = product.lhs, product.rhs
    partial = {"product": product.without_epilogue(), "extents": extents}
    return ShardingRule(
        operands=[*values, *map(blocks.scaled_axes, values, extents), *product.terms.array_labels],
        results=[product.out],
        params={"product": product, "extents": extents},
        partial_sum=PartialSum(
            operand_count=4,
            params=partial,
            finish=functools.partial(apply_epilogue, product=product),
            portable_params=partial,
        ),
    )
