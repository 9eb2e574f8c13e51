"""From one use of the product primitive to the way it will run."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters.mlir import ir

from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._core.options import Options
from jax_ltblas._ops.matmul.call import Algorithm
from jax_ltblas._ops.matmul.candidates import strategies_for
from jax_ltblas._ops.matmul.execute import execute
from jax_ltblas._ops.matmul.problem import Problem
from jax_ltblas._ops.matmul.product import Product
from jax_ltblas._ops.matmul.rules import why_library_wins
from jax_ltblas._ops.matmul.search import Finding, find_algorithm
from jax_ltblas._ops.matmul.strategy import Strategy
from jax_ltblas._primitive.declare import Choice, Site
from jax_ltblas._primitive.values import belongs_to_caller, look_through_transposes
from jax_ltblas._runtime.gpu import compute_capability, cuda_major_version, local_gpu
from jax_ltblas._runtime.libraries import load_cublaslt

# The default's rules rest on tensor cores that older cards lack.
_OLDEST_RULED_CAPABILITY = (8, 0)


def locate(avals: Sequence[Any], values: Sequence[ir.Value], *, product: Product) -> Site:
    lhs, rhs = map(look_through_transposes, values[:2])
    problem = Problem.of(product, avals, (lhs.order, rhs.order))
    addend = product.terms.filled(values[2:]).addend
    addend_must_survive = addend is not None and belongs_to_caller(addend)
    choose = functools.partial(_choose, problem, addend_must_survive)
    return Site(problem, [lhs.value, rhs.value, *values[2:]], choose)


def _choose(problem: Problem, addend_must_survive: bool, options: Options) -> Choice:
    if problem.flops == 0:
        return Choice("it is empty, so there is nothing to multiply")
    strategies, gpu = strategies_for(problem), local_gpu()
    reason: str | None = 'implementation="ffi" was asked for'
    if options.implementation == "auto":
        if gpu is not None and compute_capability(gpu) < _OLDEST_RULED_CAPABILITY:
            return Choice(f"no measured rule covers the {gpu.device_kind}")
        if not (reason := why_library_wins(strategies[0])):
            return Choice("XLA is as fast here, and can fuse the product with its neighbours")
        # The verdict holds for that strategy only.
        strategies = strategies[:1]
    for strategy in strategies:
        algorithm, how = _find(strategy, gpu, options)
        if algorithm is not None:
            run = functools.partial(execute, strategy, algorithm, addend_must_survive)
            return Choice(f"{reason}; {strategy}; {how}", run)
    raise UnsupportedError(f"cuBLASLt has no algorithm for it on this GPU ({how})")


def _find(strategy: Strategy, gpu: Any | None, options: Options) -> Finding:
    if gpu is None:
        return Finding(Algorithm(), "the heuristic's algorithm, as there is no GPU here to search")
    version = load_cublaslt(cuda_major_version(gpu)).version
    # The hosts of one job must compile the same program, which timings would not give.
    timed = options.on_miss == "search" and not options.deterministic and jax.process_count() == 1
    return find_algorithm(strategy.call, gpu, version, timed)
