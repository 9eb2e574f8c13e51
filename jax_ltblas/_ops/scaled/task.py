"""A product of quantised operands as lookup and tuning see it."""

import contextlib
from typing import Any

from jax_ltblas._choice.task import Candidate, Computation, Found, Rule, StaleError, Task, XlaRole
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._ops.matmul.search import first_with_algorithm
from jax_ltblas._ops.scaled import ways
from jax_ltblas._ops.scaled.contest import ScaledContest
from jax_ltblas._ops.scaled.problem import Problem
from jax_ltblas._ops.scaled.rules import judge
from jax_ltblas._ops.scaled.strategy import strategies_for
from jax_ltblas._runtime.gpu import Card, cuda_major_version, require_fp8
from jax_ltblas._runtime.libraries import load_cublaslt
from jax_ltblas._table.entry import Settings

# What cuBLASLt's manual asks for any scale finer than one a matrix.
_FINE_SCALE_CAPABILITY, _FINE_SCALE_VERSION = (9, 0), 12_09_00
_FINE_SCALES_NEED = "cuBLASLt's row and block scales need"


class ScaledTask(Task):
    operation = "scaled_matmul"
    xla_role = XlaRole.AUTOTUNED

    def __init__(self, problem: Problem, execute: Computation) -> None:
        self._problem, self._execute = problem, execute
        self._strategies = strategies_for(problem)
        self.key = problem.key

    def check_card(self, card: Card) -> None:
        require_fp8(card)
        if self._strategies[0].has_fine_scales and card.capability != _FINE_SCALE_CAPABILITY:
            raise UnsupportedError(
                f"{_FINE_SCALES_NEED} compute capability 9.0, and the {card.name} has "
                f"{card.dotted_capability}"
            )

    def library(self, gpu: Any) -> str:
        library = load_cublaslt(cuda_major_version(gpu))
        if self._strategies[0].has_fine_scales and library.version < _FINE_SCALE_VERSION:
            raise UnsupportedError(f"{_FINE_SCALES_NEED} version 12.9, and this is {library}")
        return f"cuBLASLt {library.dotted_version}"

    def rule(self, gpu: Any | None, settings: Settings | None) -> Rule:
        return judge(self._strategies[0])

    def restore(self, gpu: Any, implementation: str, settings: Settings) -> Candidate:
        return ways.restore(self._problem, gpu, self._execute, implementation, settings)

    def find(self, gpu: Any | None, like: Settings | None, *, timed: bool, insist: bool) -> Found:
        strategies = self._strategies
        if gpu is None and strategies[0].has_fine_scales:
            # With these scales, what cuBLASLt fuses depends on its version, and none can be asked.
            strategies = strategies[-1:]
        if like is not None:
            # The lookup has already said what is wrong with such settings.
            with contextlib.suppress(StaleError):
                strategies = [ways.strategy_in(like, self._problem), *strategies]
        strategy, algorithm, how, time = first_with_algorithm(strategies, gpu, timed)
        return Found(ways.on_library(strategy, algorithm, how, self._execute), time)

    def contest(self, gpu: Any) -> ScaledContest:
        return ScaledContest(self._problem, gpu)
