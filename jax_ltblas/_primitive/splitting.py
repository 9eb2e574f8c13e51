"""Which axes of the grid of devices split which factor of an operation.

Where the arrays disagree, one of them has to move. The order of preference is the one in which XLA
partitions its own products, so that the collectives are the same.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jax_ltblas._primitive.operation import ShardingRule
from jax_ltblas._primitive.tiling import Axes


class Placed(NamedTuple):
    """An array as XLA has it, or wants it."""

    axes: Mapping[int, Axes]  # by factor
    bytes: int


class Split(NamedTuple):
    before_sum: Mapping[int, Axes]
    # The axes that are summed over may go on to split the results further.
    after_sum: Mapping[int, Axes]

    def scattered(self, factor: int) -> Axes:
        return self.after_sum.get(factor, ())[len(self.before_sum.get(factor, ())) :]


def possible_parts(sizes: Mapping[int, int], axis_sizes: Sequence[int]) -> list[dict[int, int]]:
    """Every way to give each axis of a mesh to one factor or to none."""
    found = {(1,) * len(sizes)}
    for axis_size in axis_sizes:
        found |= {
            (*parts[:i], parts[i] * axis_size, *parts[i + 1 :])
            for parts in found
            for i, size in enumerate(sizes.values())
            if parts[i] * axis_size <= size
        }
    return [dict(zip(sizes, parts, strict=True)) for parts in sorted(found)]


def _common_start(*tuples: Axes) -> Axes:
    columns = itertools.takewhile(lambda axes: len(set(axes)) == 1, zip(*tuples, strict=False))
    return tuple(axes[0] for axes in columns)


def choose_split(
    rule: ShardingRule,
    sizes: Mapping[int, int],
    grid: Sequence[int],
    operands: Sequence[Placed],
    result: Placed,
) -> Split:
    chosen: dict[int, Axes] = dict.fromkeys(rule.splittable, ())
    kept = [f for f in chosen if f in result.axes]

    def extend(factor: int, axes: Axes) -> None:
        if axes[: len(chosen[factor])] == chosen[factor]:
            used = {axis for each in chosen.values() for axis in each}
            further = axes[len(chosen[factor]) :]
            chosen[factor] += tuple(itertools.takewhile(lambda axis: axis not in used, further))

    def held(factor: int) -> list[Axes]:
        return [operand.axes[factor] for operand in operands if factor in operand.axes]

    # What the result and an operand agree on.
    for factor in kept:
        for axes in held(factor):
            extend(factor, _common_start(axes, result.axes[factor]))
    # What several operands agree on.
    for factor in chosen:
        if len(held(factor)) > 1:
            extend(factor, _common_start(*held(factor)))
    for operand in sorted(operands, key=lambda operand: -operand.bytes):
        if operand.bytes > result.bytes:
            for factor in chosen:
                extend(factor, operand.axes.get(factor, ()))
    for factor in kept:
        extend(factor, result.axes[factor])

    summed = {axis for factor in rule.summed for axis in chosen[factor]}
    after = {factor: chosen[factor] for factor in kept}
    for factor in kept:
        wanted, start = result.axes[factor], chosen[factor]
        further = itertools.takewhile(summed.__contains__, wanted[len(start) :])
        axes = (*start, *further)
        if wanted[: len(start)] == start and sizes[factor] % math.prod(grid[a] for a in axes) == 0:
            after[factor] = axes
    return Split(chosen, after)
