"""Products with symbolic sizes, as `jax.export` lowers them. The handler reads the real ones."""

import dataclasses
from typing import Any

import jax

from jax_ltblas._arrays.blocks import round_up
from jax_ltblas._choice.task import PLAIN, Candidate
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._ops.matmul import ways
from jax_ltblas._ops.matmul.call import Algorithm
from jax_ltblas._ops.matmul.candidates import strategies_for
from jax_ltblas._ops.matmul.problem import Problem
from jax_ltblas._ops.matmul.search import check_algorithm
from jax_ltblas._ops.matmul.strategy import Strategy

_TYPICAL_SIZE = 1024
# Enough for the fast kernels of any type, and for the pre-activation's leading dimension.
_MULTIPLE = 16


def candidate_for_any_size(problem: Problem, addend_must_survive: bool, gpu: Any) -> Candidate:
    """Planned for typical sizes. The heuristic picks an algorithm for each size that it meets."""
    if any(size == 0 for size in problem.sizes):
        return PLAIN
    typical = dataclasses.replace(problem, sizes=tuple(map(_stand_in, problem.sizes)))
    for strategy in strategies_for(typical):
        if gpu is None or check_algorithm(strategy.call, gpu, None).algorithm:
            algorithm = Algorithm()
            general = _generalised(strategy, problem)
            return ways.on_library(general, algorithm, str(algorithm), addend_must_survive)
    raise UnsupportedError("cuBLASLt has no algorithm for it on this GPU")


def _stand_in(size: Any) -> int:
    """No better aligned than the symbolic size is sure to be."""
    if isinstance(size, int):
        return size
    multiple = next(n for n in (16, 8, 4, 2, 1) if size % n == 0)
    return _TYPICAL_SIZE + multiple


def _generalised(typical: Strategy, problem: Problem) -> Strategy:
    strategy, extents = typical.replace(problem=problem), dict(typical.extents)
    for group, extent in typical.extents.items():
        if not isinstance(length := strategy.length(group), int):
            is_padded = extent != typical.length(group)
            extents[group] = round_up(length, _MULTIPLE) if is_padded else length
            # cuBLASLt has no empty matrices, and a size such as `b - 1` can be zero.
            if jax.core.max_dim(length, 1) != length:
                extents[group] += _MULTIPLE
    return strategy.replace(extents=extents)
