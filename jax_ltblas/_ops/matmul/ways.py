"""Strategies and algorithms as candidates, which can be run, described and stored."""

import functools
from typing import Any

from jax_ltblas._choice.task import PLAIN, Candidate, StaleError
from jax_ltblas._ops.matmul import call as library
from jax_ltblas._ops.matmul import gemv
from jax_ltblas._ops.matmul.call import Algorithm
from jax_ltblas._ops.matmul.execute import execute, execute_padded_on_xla
from jax_ltblas._ops.matmul.problem import Problem
from jax_ltblas._ops.matmul.search import restore_algorithm
from jax_ltblas._ops.matmul.settings import GEMV, configuration_in, settings_of, strategy_in
from jax_ltblas._ops.matmul.strategy import Strategy
from jax_ltblas._runtime.gpu import cuda_major_version
from jax_ltblas._runtime.libraries import load_cublas
from jax_ltblas._table.entry import Settings


def on_library(
    strategy: Strategy, algorithm: Algorithm, how: str, addend_must_survive: bool
) -> Candidate:
    launch = functools.partial(library.call_library, strategy.call, algorithm)
    return Candidate(
        "ffi",
        settings_of(strategy, algorithm.configuration),
        f"{strategy}; {how}",
        functools.partial(execute, strategy, launch, addend_must_survive),
        bare_arrays(strategy),
    )


def on_gemv(problem: Problem, gpu: Any | None) -> Candidate | None:
    """None unless cuBLAS's gemv can run it."""
    if (strategy := gemv.strategy_for(problem)) is None:
        return None
    if gpu is not None:
        # Left to itself, the handler could take another CUDA version's copy than XLA's.
        load_cublas(cuda_major_version(gpu))
    run = functools.partial(execute, strategy, functools.partial(gemv.launch, strategy.call), False)
    description = f"{strategy}; cuBLAS's gemv"
    return Candidate("ffi", dict(GEMV), description, run, bare_arrays(strategy))


def bare_arrays(strategy: Strategy) -> frozenset[int]:
    problem, grouping, operand = strategy.problem, strategy.grouping, strategy.arithmetic.input
    result = 2 + len(problem.product.terms.array_labels)
    copied = {
        0: strategy.copies(grouping.lhs) or problem.lhs_dtype != operand,
        1: strategy.copies(grouping.rhs) or problem.rhs_dtype != operand,
        **{2 + i: i >= len(strategy.fused.terms.array_labels) for i in range(result - 2)},
        result: strategy.copies(grouping.out) or strategy.unfused.epilogue_steps,
    }
    return frozenset(index for index, is_copied in copied.items() if not is_copied)


def padded_on_xla(strategy: Strategy) -> Candidate:
    settings = {name: value for name, value in settings_of(strategy).items() if name != "fused"}
    run = functools.partial(execute_padded_on_xla, strategy)
    return Candidate("xla", settings, f"XLA, with {', '.join(strategy.copy_notes)}", run)


def restore(
    problem: Problem, addend_must_survive: bool, gpu: Any, implementation: str, settings: Settings
) -> Candidate:
    if implementation == "xla":
        return padded_on_xla(strategy_in(settings, problem)) if settings else PLAIN
    if settings == GEMV:
        if (candidate := on_gemv(problem, gpu)) is None:
            raise StaleError("cuBLAS's gemv cannot run this problem")
        return candidate
    strategy = strategy_in(settings, problem)
    algorithm, how = restore_algorithm(strategy.call, gpu, configuration_in(settings))
    return on_library(strategy, algorithm, how, addend_must_survive)
