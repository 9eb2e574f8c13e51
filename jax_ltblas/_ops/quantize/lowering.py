"""From one use of the quantising primitive to its problem, and to its rule for sharding."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax

from jax_ltblas._arrays import blocks
from jax_ltblas._choice.task import Computation
from jax_ltblas._ops.quantize.execute import execute
from jax_ltblas._ops.quantize.plain import block_maxima, weighted
from jax_ltblas._ops.quantize.problem import Problem
from jax_ltblas._ops.quantize.quantization import Layout, Quantization
from jax_ltblas._ops.quantize.task import QuantizeTask
from jax_ltblas._primitive.operation import Origin, ShardingRule, Site


def locate(avals: Sequence[Any], origins: Sequence[Origin], *, quantization: Quantization) -> Site:
    x, order = avals[0], origins[0].order
    straight, flipped = (
        tuple(axis for axis in quantization.ordered(range(x.ndim), swapped) if axis in order)
        for swapped in (False, True)
    )
    is_flipped = order == flipped != straight
    problem = Problem.of(quantization, x, is_flipped)
    run = functools.partial(execute, quantization, is_flipped)
    return Site(problem, lambda: QuantizeTask(problem, run) if math.prod(x.shape) else None)


def for_mesh(
    bind: Computation, avals: Sequence[Any], *, quantization: Quantization
) -> Computation | None:
    """Blocks get axes of their own, and XLA measures those that span an axis across devices."""
    if quantization.is_for_mesh:
        return None
    layouts, shape = quantization.layouts, avals[0].shape
    inner = {a: e for layout in layouts for a, e in enumerate(layout.extents) if e and e > 1}
    rows = quantization.groups(range(len(shape)))[1]
    split = quantization.replace(
        row_rank=len(rows) + sum(axis in inner for axis in rows),
        layouts=tuple(
            Layout(blocks.split_extents(extents, inner), swapped, None in extents, is_weighted)
            for extents, swapped, _, is_weighted in layouts
        ),
        is_for_mesh=True,
    )

    def restated(x: jax.Array, *weights: jax.Array) -> list[jax.Array]:
        split_weights = [
            blocks.split_into_blocks(each, {i: inner[a] for i, a in enumerate(axes) if a in inner})
            for each, axes in zip(weights, quantization.weighted_axes(x.ndim).values(), strict=True)
        ]
        x = blocks.split_into_blocks(x, inner)
        inputs = zip(split.layouts, weighted(x, iter(split_weights), split), strict=True)
        maxima = [block_maxima(values, each.extents) for each, values in inputs if each.is_measured]
        results = bind(x, *split_weights, *maxima, quantization=split)
        padded = quantization.result_shapes(blocks.in_whole_blocks(shape, inner))
        merged = map(jax.lax.reshape, results, padded)
        return list(map(blocks.cut_to, merged, quantization.result_shapes(shape)))

    return restated


def sharding_rule(avals: Sequence[Any], *, quantization: Quantization) -> ShardingRule:
    axes = tuple(range(avals[0].ndim))
    operands, results, whole = [axes], [], set[int]()
    operands += quantization.weighted_axes(len(axes)).values()
    for layout in quantization.layouts:
        scaled = blocks.scaled_axes(axes, layout.extents)
        if layout.is_measured:
            operands.append(scaled)
        else:
            whole |= set(axes) - set(scaled)
        values = quantization.ordered(axes, layout.swapped)
        results += [values, tuple(axis for axis in values if axis in scaled)]
    params = {"quantization": quantization}
    return ShardingRule(operands, results, params, whole=tuple(sorted(whole)))
