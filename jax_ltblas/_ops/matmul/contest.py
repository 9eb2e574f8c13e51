"""Picks the few ways to run a product that the tuner times whole."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jax_ltblas._choice.budget import Budget
from jax_ltblas._choice.data import OperandSet
from jax_ltblas._choice.search import Trial
from jax_ltblas._choice.task import Candidate, HardCase, StaleError
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._ops.matmul import search, ways
from jax_ltblas._ops.matmul.call import Configuration
from jax_ltblas._ops.matmul.candidates import strategies_to_tune, tightest
from jax_ltblas._ops.matmul.checks import hard_cases_of, random_operands, tolerance_of
from jax_ltblas._ops.matmul.estimates import padding_pays, time_around_call
from jax_ltblas._ops.matmul.padding import aligned, is_aligned
from jax_ltblas._ops.matmul.plain import plain_product
from jax_ltblas._ops.matmul.problem import Problem
from jax_ltblas._ops.matmul.settings import configuration_in, settings_of, strategy_in
from jax_ltblas._ops.matmul.strategy import Strategy
from jax_ltblas._table.entry import Settings

# Shares of the time: to compare strategies, and for the last rounds among the best algorithms.
_SCREENING_SHARE, _RACE_SHARE = 0.3, 0.12
# A strategy whose copies alone take this share of the best time is not tried.
_HOPELESS_COPIES = 0.7
# An aligned strategy seldom gains more than this share by another layout or padding.
_HOPELESS_EXTRA_COPIES = 0.3
# By its estimated time, a strategy must be this near the best to be timed whole.
_NEAR = 1.15
_EXPLORED_FINALISTS, _OTHER_FINALISTS = 3, 3


class _Screened(NamedTuple):
    microseconds: float  # measured for the call, and estimated for the rest
    strategy: Strategy
    best: Trial


class ProductContest:
    def __init__(self, problem: Problem, gpu: Any) -> None:
        # The caller's constants could overflow the result, or hide the product in it.
        terms = problem.product.terms
        tame = {
            name: 2 for name, term in terms._asdict().items() if not isinstance(term, tuple | None)
        }
        product = problem.product.replace(terms=terms._replace(**tame))
        self._problem, self._gpu = dataclasses.replace(problem, product=product), gpu
        self.operands, self.tolerance = random_operands(self._problem), tolerance_of(self._problem)

    def plain(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return plain_product(*operands, product=self._problem.product)

    def hard_cases(self, operands: OperandSet) -> list[HardCase]:
        return hard_cases_of(self._problem, operands)

    def restore(self, implementation: str, settings: Settings) -> Candidate:
        return ways.restore(self._problem, True, self._gpu, implementation, settings)

    def candidates(
        self, seeds: Sequence[Settings], seconds: float, budget: Budget
    ) -> list[Candidate]:
        end = budget.spent + seconds
        screened = self._screen(_SCREENING_SHARE * seconds, budget)
        finalists = []
        if screened:
            (best_time, leader, suggested), *others = screened
            explored = self._explore(leader, seeds, end - budget.spent, budget)
            finalists = [(leader, trial) for trial in (*explored, suggested)]
            near = [each for each in others if each.microseconds < _NEAR * best_time]
            finalists += [(each.strategy, each.best) for each in near[:_OTHER_FINALISTS]]
        stored = [
            settings_of(strategy, Configuration.from_text(trial.configuration))
            for strategy, trial in finalists
        ]
        candidates: list[Candidate] = []
        for settings in (*stored, *seeds):
            if all(settings != candidate.settings for candidate in candidates):
                candidates += self._if_it_holds(settings)
        tight = tightest(self._problem)
        if padding_pays(tight, padded := aligned(tight)):
            candidates.append(ways.padded_on_xla(padded))
        return candidates

    def _if_it_holds(self, settings: Settings) -> list[Candidate]:
        try:
            return [self.restore("ffi", settings)]
        except StaleError:
            return []

    def _screen(self, seconds: float, budget: Budget) -> list[_Screened]:
        """Times the heuristic's list for each strategy that could win. The best comes first."""
        end, screened, failure = budget.spent + seconds, list[_Screened](), ""
        for strategy in strategies_to_tune(self._problem):
            around = time_around_call(strategy)
            if screened:
                if budget.spent > end:
                    break
                best_time, leader, _ = screened[0]
                extra = around - time_around_call(leader)
                share = _HOPELESS_EXTRA_COPIES if is_aligned(leader) else math.inf
                if around > _HOPELESS_COPIES * best_time or extra > share * best_time:
                    continue
            best, *_ = search.time_algorithms(
                strategy.call, self._gpu, race_seconds=seconds / 8, budget=budget
            )
            if not best.failure:
                screened.append(_Screened(best.microseconds + around, strategy, best))
                screened.sort(key=lambda each: each.microseconds)
            elif best.is_suggested:
                failure = best.failure
        if failure and not screened:
            raise UnsupportedError(f"none of cuBLASLt's algorithms ran: {failure}")
        return screened

    def _explore(
        self, strategy: Strategy, seeds: Sequence[Settings], seconds: float, budget: Budget
    ) -> list[Trial]:
        if seconds <= 0:
            return []
        trials = search.time_algorithms(
            strategy.call,
            self._gpu,
            explore_seconds=(1 - _RACE_SHARE) * seconds,
            race_seconds=_RACE_SHARE * seconds,
            seeds=[each for seed in seeds if (each := self._configuration_for(strategy, seed))],
            budget=budget,
        )
        return [trial for trial in trials if not trial.failure][:_EXPLORED_FINALISTS]

    def _configuration_for(self, strategy: Strategy, seed: Settings) -> Configuration | None:
        try:
            fits = strategy_in(seed, self._problem).call == strategy.call
            return configuration_in(seed) if fits else None
        except StaleError:
            return None
