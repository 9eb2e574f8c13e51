"""A product as lookup and tuning see it."""

import contextlib
from typing import Any

from jax_ltblas._choice.cards import rule_for_old_card
from jax_ltblas._choice.task import Candidate, Found, Rule, StaleError, XlaRole
from jax_ltblas._ops.matmul import gemv, ways
from jax_ltblas._ops.matmul.candidates import strategies_for
from jax_ltblas._ops.matmul.contest import ProductContest
from jax_ltblas._ops.matmul.key import problem_key
from jax_ltblas._ops.matmul.problem import Problem
from jax_ltblas._ops.matmul.rules import why_library_wins
from jax_ltblas._ops.matmul.search import first_with_algorithm
from jax_ltblas._ops.matmul.settings import GEMV, strategy_in
from jax_ltblas._runtime.gpu import cuda_major_version
from jax_ltblas._runtime.libraries import load_cublaslt
from jax_ltblas._table.entry import Settings


class ProductTask:
    operation = "matmul"
    xla_role = XlaRole.AUTOTUNED

    def __init__(self, problem: Problem, addend_must_survive: bool) -> None:
        self._problem, self._addend_must_survive = problem, addend_must_survive
        self._strategies = strategies_for(problem)
        self.key = problem_key(problem)

    def library(self, gpu: Any) -> str:
        return f"cuBLASLt {load_cublaslt(cuda_major_version(gpu)).dotted_version}"

    def rule(self, gpu: Any | None, settings: Settings | None) -> Rule:
        settings = None if settings == GEMV else settings
        if verdict := rule_for_old_card(gpu):
            return verdict
        strategy = self._strategies[0] if settings is None else strategy_in(settings, self._problem)
        if reason := why_library_wins(strategy):
            return Rule(True, reason)
        return Rule(False, "XLA is as fast here, and can fuse the product with its neighbours")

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
        return ProductContest(self._problem, gpu)
