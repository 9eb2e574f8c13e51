"""Strategies and algorithms as candidates, which can be run, described and stored."""

import functools
from typing import Any

from jax_ltblas._choice.task import PLAIN, Candidate, Computation, StaleError
from jax_ltblas._ops.matmul.call import Algorithm, Configuration
from jax_ltblas._ops.matmul.search import restore_algorithm
from jax_ltblas._ops.matmul.settings import configuration_in
from jax_ltblas._ops.scaled.problem import Problem
from jax_ltblas._ops.scaled.strategy import Strategy, strategies_for
from jax_ltblas._table.entry import Settings


def settings_of(strategy: Strategy, configuration: Configuration | None) -> Settings:
    algorithm = {"algorithm": configuration.without_defaults()} if configuration else {}
    return {**strategy.settings, **algorithm}


def strategy_in(settings: Settings, problem: Problem) -> Strategy:
    own = {name: value for name, value in settings.items() if name != "algorithm"}
    for strategy in strategies_for(problem):
        if strategy.settings == own:
            return strategy
    raise StaleError("its settings name no way to run this problem")


def on_library(
    strategy: Strategy, algorithm: Algorithm, how: str, execute: Computation
) -> Candidate:
    """`execute` takes the strategy, the algorithm and the operands."""
    return Candidate(
        "ffi",
        settings_of(strategy, algorithm.configuration),
        f"{strategy}; {how}",
        functools.partial(execute, strategy, algorithm),
        bare_arrays(strategy),
    )


def bare_arrays(strategy: Strategy) -> frozenset[int]:
    problem, padded = strategy.problem, strategy.padding.keys()
    is_bare = {
        0: problem.lhs.is_k_contiguous and not padded & {"m", "k"},
        1: problem.rhs.is_k_contiguous and not padded & {"n", "k"},
        2: not (strategy.scales_after or padded & {"m", "k"}),
        3: not (strategy.scales_after or padded & {"n", "k"}),
        4: strategy.fuses_bias and "n" not in padded,
    }
    is_bare[4 + problem.has_bias] = strategy.fuses_all and not padded & {"m", "n"}
    return frozenset(index for index, bare in is_bare.items() if bare)


def restore(
    problem: Problem, gpu: Any, execute: Computation, implementation: str, settings: Settings
) -> Candidate:
    if implementation == "xla":
        return PLAIN
    strategy = strategy_in(settings, problem)
    algorithm, how = restore_algorithm(strategy.call, gpu, configuration_in(settings))
    return on_library(strategy, algorithm, how, execute)
