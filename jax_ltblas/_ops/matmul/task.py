"""A product as lookup and tuning see it."""

import contextlib
from typing import Any

from jax_ltblas._choice.task import Candidate, Found, Rule, StaleError, Task, XlaRole
from jax_ltblas._core.dtypes import E4M3
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._ops.matmul import gemv, ways
from jax_ltblas._ops.matmul.candidates import strategies_for
from jax_ltblas._ops.matmul.contest import ProductContest
from jax_ltblas._ops.matmul.key import problem_key
from jax_ltblas._ops.matmul.problem import Problem
from jax_ltblas._ops.matmul.rules import judge
from jax_ltblas._ops.matmul.search import first_with_algorithm
from jax_ltblas._ops.matmul.settings import GEMV, strategy_in
from jax_ltblas._ops.matmul.strategy import Strategy
from jax_ltblas._runtime.gpu import Card, compute_capability, cuda_major_version, require_fp8
from jax_ltblas._runtime.libraries import load_cublaslt
from jax_ltblas._table.entry import Settings


class ProductTask(Task):
    operation = "matmul"
    xla_role = XlaRole.AUTOTUNED

    def __init__(self, problem: Problem, addend_must_survive: bool) -> None:
        self._problem, self._addend_must_survive = problem, addend_must_survive
        self._strategies = strategies_for(problem)
        self.key = problem_key(problem)
        if self._strategies[0].call.has_vast_rows:
            self.xla_role = XlaRole.UNSAFE

    def check_card(self, card: Card) -> None:
        if self._strategies[0].arithmetic.input == E4M3:
            require_fp8(card)

    def library(self, gpu: Any) -> str:
        return f"cuBLASLt {load_cublaslt(cuda_major_version(gpu)).dotted_version}"

    def rule(self, gpu: Any | None, settings: Settings | None) -> Rule:
        settings = None if settings == GEMV else settings
        strategy = self._strategies[0] if settings is None else strategy_in(settings, self._problem)
        if _launches_each_matrix(strategy, gpu):
            return Rule(False, "on this card, a batch that shares an operand takes many launches")
        return judge(strategy)

    def restore(self, gpu: Any, implementation: str, settings: Settings) -> Candidate:
        return ways.restore(self._problem, self._addend_must_survive, gpu, implementation, settings)

    def find(self, gpu: Any | None, like: Settings | None, *, timed: bool, insist: bool) -> Found:
        wants_gemv = like == GEMV or (like is None and insist and gemv.is_preferred(self._problem))
        if wants_gemv and (candidate := ways.on_gemv(self._problem, gpu)):
            return Found(candidate, None)
        # The rule's verdict holds for the first strategy only.
        strategies = self._strategies if insist else self._strategies[:1]
        if like is not None:
            # The lookup has already said what is wrong with such settings.
            with contextlib.suppress(StaleError):
                strategies = [strategy_in(like, self._problem), *strategies]
        strategy, algorithm, how, time = first_with_algorithm(strategies, gpu, timed)
        return Found(ways.on_library(strategy, algorithm, how, self._addend_must_survive), time)

    def contest(self, gpu: Any) -> ProductContest:
        if self.xla_role is XlaRole.UNSAFE:
            raise UnsupportedError("timing XLA on rows of 2 GiB could lose the GPU's context")
        return ProductContest(self._problem, gpu)


def _launches_each_matrix(strategy: Strategy, gpu: Any | None) -> bool:
    """The handler's guard against cuBLAS's reading out of bounds there, at a zero batch stride."""
    call = strategy.call
    shares = call.batch > 1 and 0 in (call.a.batch_stride, call.b.batch_stride)
    return shares and gpu is not None and compute_capability(gpu)[0] == 12
