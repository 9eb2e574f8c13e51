"""From one use of a primitive to its problem, and to the rule that shards inference."""

from collections.abc import Sequence
from typing import Any

from jax_ltblas._choice.task import Computation
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._ops.batch_norm.norm import Norm
from jax_ltblas._ops.batch_norm.problem import Problem
from jax_ltblas._ops.batch_norm.task import NormTask
from jax_ltblas._primitive.operation import Origin, ShardingRule, Site


def locate(
    is_training: bool,
    execute: Computation,
    avals: Sequence[Any],
    origins: Sequence[Origin],
    *,
    norm: Norm,
) -> Site:
    problem = Problem.of(norm, avals[0], is_training)

    def make_task() -> NormTask | None:
        if norm.obstacle:
            raise UnsupportedError(norm.obstacle)
        return NormTask(problem, execute) if problem.size else None

    return Site(problem, make_task)


def with_peers(*, norm: Norm) -> dict[str, Any]:
    return {"norm": norm.replace(has_peers=True)}


def elementwise_rule(avals: Sequence[Any], *, norm: Norm) -> ShardingRule:
    x = tuple(range(len(avals[0].shape)))
    return ShardingRule([x, *[norm.axes] * 4, *[x] * (len(avals) - 5)], [x], {"norm": norm})
