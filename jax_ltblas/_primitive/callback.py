"""Answers XLA's partitioner: from the shardings that it settled on to each device's program."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_ltblas._choice.data import count_bytes
from jax_ltblas._choice.task import Computation
from jax_ltblas._core import jax_partitioner
from jax_ltblas._primitive.decider import Decider
from jax_ltblas._primitive.dry_run import gathered_by_xla, gathered_in_moving
from jax_ltblas._primitive.resharding import axis_names, carry_out, gathered_elements, steps_between
from jax_ltblas._primitive.share import Share
from jax_ltblas._primitive.splitting import Placed, choose_split
from jax_ltblas._primitive.tiling import Tiling, common_grid, tiling_of


def partition_share(
    whole: Share, decider: Decider, tile_indices: Sequence[Any]
) -> jax_partitioner.Partition:
    rule, avals = whole.rule, [*whole.operands, *whole.results]
    grid, tilings = common_grid(tile_indices)
    arrays = [
        Placed(dict(zip(factors, tiling, strict=True)), count_bytes([aval]))
        for factors, tiling, aval in zip(
            itertools.chain(rule.operands, rule.results), tilings, avals, strict=True
        )
    ]
    count = len(rule.operands)
    main_count = rule.partial_sum.operand_count if rule.partial_sum else count

    def gather_limit() -> float:
        if rule.partial_sum is None:
            return math.inf
        params = tuple(rule.partial_sum.portable_params.items())
        main = tuple(
            (jax.ShapeDtypeStruct(avals[i].shape, avals[i].dtype), tilings[i])
            for i in (*range(main_count), count)
        )
        return gathered_by_xla(whole.operation.plain, params, grid, main)

    split = choose_split(rule, whole.sizes, grid, arrays[:main_count], arrays[count], gather_limit)
    share = whole.of({f: math.prod(grid[a] for a in axes) for f, axes in split.before_sum.items()})
    inner = [
        tiling_of(array.axes, split.before_sum if index < main_count else split.after_sum)
        for index, array in enumerate(arrays)
    ]
    moved = [index for index, tiling in enumerate(inner) if tiling != tilings[index]]
    choice = decider.settle(
        share.site.problem, lambda: decider.choose(share.site, share.arrays, moved), share.preface
    )
    program = share.program(choice.candidate.run if choice else None, split)
    return _with_resharding(program, grid, avals, tilings, inner, count)


def _with_resharding(
    program: Computation,
    grid: tuple[int, ...],
    avals: Sequence[Any],
    outer: Sequence[Tiling],
    inner: Sequence[Tiling],
    operand_count: int,
) -> jax_partitioner.Partition:
    """`outer` is how XLA has the operands and wants the results; `inner` is how `program` does."""
    mesh = AbstractMesh(grid, axis_names(range(len(grid))))
    moves, shardings = [], []
    for index, aval in enumerate(avals):
        ends = (
            (outer[index], inner[index]) if index < operand_count else (inner[index], outer[index])
        )
        steps = steps_between(*ends, grid) or []
        gathered = gathered_elements(steps, grid, aval.shape)
        # XLA does a move of its own only once for all the operations that need it.
        if gathered and gathered_in_moving(aval, *ends, grid) <= gathered:
            steps = []
        moves.append(functools.partial(carry_out, steps, grid=grid, shape=aval.shape))
        spec = PartitionSpec(*map(axis_names, (outer if steps else inner)[index]))
        shardings.append(NamedSharding(mesh, spec))

    def moved(moves: Sequence[Any], arrays: Sequence[jax.Array]) -> list[jax.Array]:
        return [move(x) for move, x in zip(moves, arrays, strict=True)]

    def with_moves(*operands: jax.Array) -> list[jax.Array]:
        return moved(moves[operand_count:], program(*moved(moves[:operand_count], operands)))

    operands, results = shardings[:operand_count], shardings[operand_count:]
    return jax_partitioner.Partition(mesh, with_moves, operands, results)
