"""A sparse product as lookup and tuning see it."""

from typing import Any

from jax_ltblas._choice.task import Candidate, Found, Rule, Task, XlaRole
from jax_ltblas._ops.sparse import search, ways
from jax_ltblas._ops.sparse.contest import SparseContest
from jax_ltblas._ops.sparse.problem import Problem
from jax_ltblas._ops.sparse.self_check import require_right_results
from jax_ltblas._ops.sparse.stamp import check_architecture, library_for
from jax_ltblas._runtime.gpu import Card
from jax_ltblas._table.entry import Settings


class SparseTask(Task):
    operation = "sparse_matmul"
    xla_role = XlaRole.YARDSTICK

    def __init__(self, problem: Problem) -> None:
        self._problem, self.key = problem, problem.key

    def check_card(self, card: Card) -> None:
        check_architecture(self._problem.stamp, card)

    def library(self, gpu: Any) -> str:
        name = library_for(self._problem.stamp, gpu)
        require_right_results(self._problem.stamp, self._problem.layer.storage.dtype, gpu)
        return name

    def rule(self, gpu: Any | None, settings: Settings | None) -> Rule:
        return Rule(True, "only cuSPARSELt knows its format")

    def restore(self, gpu: Any, implementation: str, settings: Settings) -> Candidate:
        return ways.restore(self._problem, gpu, implementation, settings)

    def find(self, gpu: Any | None, like: Settings | None, *, timed: bool, insist: bool) -> Found:
        """It ignores `like`, as each version of the library numbers its configurations anew."""
        if timed and gpu is not None:
            finding = search.first_compile_search(self._problem, gpu)
        else:
            strategy, *_ = search.accepted_strategies(self._problem, gpu)
            finding = search.check_configuration(strategy, gpu, None)
        return Found(ways.on_library(finding), finding.microseconds)

    def contest(self, gpu: Any) -> SparseContest:
        return SparseContest(self._problem, gpu)
