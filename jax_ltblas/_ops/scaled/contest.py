"""A product of quantised operands as the tuner times it."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ltblas._arrays.blocks import scale_shape
from jax_ltblas._choice.budget import Budget
from jax_ltblas._choice.costs import pass_microseconds
from jax_ltblas._choice.data import Operand, OperandSet
from jax_ltblas._choice.task import Candidate, HardCase
from jax_ltblas._core.dtypes import F32
from jax_ltblas._ops.matmul.checks import FP8_TOLERANCE, WHOLE_BLOCKS, last_term_alone
from jax_ltblas._ops.matmul.finalists import Heats
from jax_ltblas._ops.matmul.product import DEFAULT, Product, Terms
from jax_ltblas._ops.scaled import ways
from jax_ltblas._ops.scaled.execute import execute
from jax_ltblas._ops.scaled.plain import plain_scaled_product
from jax_ltblas._ops.scaled.problem import Problem
from jax_ltblas._ops.scaled.strategy import Strategy, strategies_for
from jax_ltblas._table.entry import Settings

_B, _M, _N, _K = range(4)
# Well inside the range of either type.
_DEVIATION = 32


class ScaledContest:
    tolerance = FP8_TOLERANCE

    def __init__(self, problem: Problem, gpu: Any) -> None:
        self._problem, self._gpu = problem, gpu
        # This keeps results near one, where activations are not trivial.
        scale = problem.k**-0.25 / _DEVIATION
        labels, extents, values, scales = [], [], [], []
        for side, line, length in ((problem.lhs, _M, problem.m), (problem.rhs, _N, problem.n)):
            step = 1 if side.is_k_contiguous else -1
            shape = (problem.batch, *(length, problem.k)[::step])
            labels.append((_B, *(line, _K)[::step]))
            extents.append((1, *(side.lines, side.terms)[::step]))
            values.append(Operand(shape, side.dtype, _DEVIATION))
            scales.append(Operand(scale_shape(shape, extents[-1]), F32, scale / 5, scale))
        bias = [Operand((problem.n,), problem.dtype)] * problem.has_bias
        self.operands = [*values, *scales, *bias]
        self._extents = extents[0], extents[1]
        self._product = Product(
            *(labels[0], labels[1], (_B, _M, _N), problem.dtype, DEFAULT),
            terms=Terms(bias=(_N,) if problem.has_bias else None),
            activation=problem.activation,
        )
        self.execute = functools.partial(execute, self._product, self._extents)

    def plain(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return plain_scaled_product(*operands, product=self._product, extents=self._extents)

    def hard_cases(self, operands: OperandSet) -> list[HardCase]:
        if (k := self._problem.k) < WHOLE_BLOCKS or k % WHOLE_BLOCKS == 0:
            return []
        return [jax.jit(self._last_term_alone)(*operands)]

    def restore(self, implementation: str, settings: Settings) -> Candidate:
        return ways.restore(self._problem, self._gpu, self.execute, implementation, settings)

    def candidates(
        self, seeds: Sequence[Settings], seconds: float, budget: Budget
    ) -> list[Candidate]:
        heats = Heats(
            self._gpu,
            time_around_call=_time_around_call,
            is_aligned=lambda _: True,
            settings_of=ways.settings_of,
            strategy_in=lambda settings: ways.strategy_in(settings, self._problem),
            restore=functools.partial(self.restore, "ffi"),
            # With block scales, cuBLASLt accepts algorithms that give wrong results.
            explores=self._problem.has_one_scale_along_k,
        )
        return heats.finalists(strategies_for(self._problem), seeds, seconds, budget)

    def _last_term_alone(self, lhs: jax.Array, rhs: jax.Array, *rest: jax.Array) -> HardCase:
        # Constant scales stay with their terms when K is reversed.
        scales = (jnp.full_like(scale, 1 / _DEVIATION) for scale in rest[:2])
        return last_term_alone(self._product, lhs, rhs, *scales, *rest[2:])


def _time_around_call(strategy: Strategy) -> float:
    """Of the passes in which strategies differ."""
    problem, pads_rows = strategy.problem, "m" in strategy.padding
    rows = problem.batch * strategy.m
    passes = [rows * strategy.k] * pads_rows
    passes += [rows * strategy.n * problem.dtype.itemsize] * (pads_rows or not strategy.fuses_all)
    return sum(map(pass_microseconds, passes))
