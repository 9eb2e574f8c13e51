"""A normalisation as lookup and tuning see it."""

from typing import Any

from jax_ltblas._choice.task import Candidate, Computation, Found, Rule, Task, XlaRole
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._ops.batch_norm import ways
from jax_ltblas._ops.batch_norm.contest import NormContest
from jax_ltblas._ops.batch_norm.problem import Problem
from jax_ltblas._ops.batch_norm.rules import judge
from jax_ltblas._ops.batch_norm.strategy import strategies_for
from jax_ltblas._runtime.libraries import load_cudnn
from jax_ltblas._table.entry import Settings


class NormTask(Task):
    """Both passes of a gradient have one key, and differ only in `execute`."""

    operation = "batch_norm"
    xla_role = XlaRole.AUTOTUNED

    def __init__(self, problem: Problem, execute: Computation) -> None:
        self._problem, self._execute = problem, execute
        self._strategies = strategies_for(problem)
        self.key = problem.key

    def library(self, gpu: Any) -> str:
        return f"cuDNN {load_cudnn().dotted_version}"

    def rule(self, gpu: Any | None, settings: Settings | None) -> Rule:
        return judge(ways.strategy_in(settings, self._problem) or self._strategies[0])

    def restore(self, gpu: Any, implementation: str, settings: Settings) -> Candidate:
        return ways.restore(self._problem, gpu, self._execute, implementation, settings)

    def find(self, gpu: Any | None, like: Settings | None, *, timed: bool, insist: bool) -> Found:
        first = ways.strategy_in(like, self._problem) or self._strategies[0]
        # The rule's verdict holds for the first strategy only.
        for strategy in (first, *self._strategies) if insist else (first,):
            try:
                return Found(ways.on_library(strategy, gpu, self._execute), None)
            except UnsupportedError as error:
                refusal = error
        raise UnsupportedError(f"cuDNN refuses it on this GPU: {refusal}")

    def contest(self, gpu: Any) -> NormContest:
        return NormContest(self._problem, gpu)
