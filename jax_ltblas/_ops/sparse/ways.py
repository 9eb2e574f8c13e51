"""Strategies and configurations as candidates, which can be run, described and stored."""

import functools
import reprlib
from typing import Any

from jax_ltblas._choice.task import Candidate, StaleError
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._ops.sparse.execute import execute
from jax_ltblas._ops.sparse.problem import Problem
from jax_ltblas._ops.sparse.search import Finding, check_configuration
from jax_ltblas._ops.sparse.strategy import Strategy, strategies_for
from jax_ltblas._table.entry import Settings


def on_library(finding: Finding) -> Candidate:
    strategy, algorithm, _, note = finding
    settings = {"configuration": algorithm.configuration, **_settings_of(strategy)}
    run = functools.partial(execute, strategy, algorithm)
    return Candidate("ffi", settings, f"{strategy}; {algorithm}{note}", run, _bare_arrays(strategy))


def _bare_arrays(strategy: Strategy) -> frozenset[int]:
    problem, call = strategy.problem, strategy.call
    layer = problem.layer
    result = 2 + 2 * layer.is_scaled + layer.has_bias
    has_whole_tokens = strategy.call_count == 1 and call.tokens == problem.tokens
    has_whole_columns = call.weights.columns == layer.storage.columns
    is_bare = {
        0: has_whole_tokens and call.weights.depth == layer.storage.depth,
        result - 1: call.has_bias and has_whole_columns,
        1: True,
        result: has_whole_tokens and has_whole_columns and strategy.is_fused,
    }
    return frozenset(index for index, bare in is_bare.items() if bare)


def _settings_of(strategy: Strategy) -> Settings:
    """What is left out is the default."""
    default = strategies_for(strategy.problem)[0][0]
    padded = {"padded": {"m": strategy.tokens}} if strategy.tokens != default.tokens else {}
    return padded | ({"fused": False} if strategy.is_fused != default.is_fused else {})


def restore(problem: Problem, gpu: Any, implementation: str, settings: Settings) -> Candidate:
    rest = dict(settings)
    configuration = rest.pop("configuration", None)
    strategies = (each for fusion in strategies_for(problem) for each in fusion)
    strategy = next((each for each in strategies if _settings_of(each) == rest), None)
    is_number = type(configuration) is int and 0 <= configuration < 2**31
    if implementation != "ffi" or strategy is None or not is_number:
        raise StaleError(f"its settings {reprlib.repr(settings)} name no way to run this problem")
    try:
        return on_library(check_configuration(strategy, gpu, configuration))
    except UnsupportedError as error:
        raise StaleError(f"configuration {configuration} is refused: {error}") from None
