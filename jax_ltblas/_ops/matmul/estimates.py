"""Rough times, in microseconds on an H100.

Only comparisons between them decide anything.
"""

import math
from typing import NamedTuple

from jax_ltblas._choice.costs import BYTES_RATE, LAUNCH, pass_microseconds
from jax_ltblas._core.dtypes import BF16, E4M3, F16, F32, F64, I8
from jax_ltblas._ops.matmul.arithmetic import uses_tf32
from jax_ltblas._ops.matmul.padding import is_aligned
from jax_ltblas._ops.matmul.strategy import Strategy


class _Rates(NamedTuple):
    """Operations a microsecond."""

    library_aligned: float
    library_unaligned: float
    # With one operand, and with both, contiguous along an axis of odd length.
    xla_odd: tuple[float, float]


_RATES = {
    F16: _Rates(680e6, 150e6, (280e6, 165e6)),
    BF16: _Rates(680e6, 150e6, (280e6, 165e6)),
    F32: _Rates(340e6, 135e6, (160e6, 130e6)),  # in TF32
    F64: _Rates(57e6, 42e6, (42e6, 42e6)),
    I8: _Rates(1300e6, 480e6, (400e6, 200e6)),
}
_FP8_RATES = _Rates(1150e6, 1150e6, (680e6, 680e6))
_RATES_WITHOUT_TENSOR_CORES = _Rates(50e6, 50e6, (50e6, 50e6))
_UNALIGNED_BYTES_RATE = 1.1e6


def _rates(strategy: Strategy) -> _Rates | None:
    """None where alignment makes little difference, as without tensor cores."""
    arithmetic = strategy.arithmetic
    if arithmetic.input == F32 and not uses_tf32(strategy.problem, arithmetic):
        return None
    return _RATES.get(arithmetic.input)


def _array_bytes(strategy: Strategy, *, copied_only: bool = False) -> list[int]:
    grouping, (operand, result, _) = strategy.grouping, strategy.arithmetic
    return [
        math.prod(strategy.shape(storage.order)) * dtype.itemsize
        for storage, dtype in (
            (grouping.lhs, operand),
            (grouping.rhs, operand),
            (grouping.out, result),
        )
        if strategy.copies(storage) or not copied_only
    ]


def _library_time(strategy: Strategy, rates: _Rates) -> float:
    flops, moved = 2 * math.prod(strategy.extents.values()), sum(_array_bytes(strategy))
    if is_aligned(strategy):
        # Only the fast kernels hide their memory traffic behind their arithmetic.
        multiplying = max(flops / rates.library_aligned, moved / BYTES_RATE)
    else:
        multiplying = flops / rates.library_unaligned + moved / _UNALIGNED_BYTES_RATE
    copies = _array_bytes(strategy, copied_only=True)
    return LAUNCH + multiplying + sum(map(pass_microseconds, copies))


def _any_rates(strategy: Strategy) -> _Rates:
    is_fp8 = strategy.arithmetic.input == E4M3
    return _rates(strategy) or (_FP8_RATES if is_fp8 else _RATES_WITHOUT_TENSOR_CORES)


def library_microseconds(strategy: Strategy) -> float:
    """With the strategy's copies."""
    return _library_time(strategy, _any_rates(strategy))


def least_microseconds(strategy: Strategy) -> float:
    """Of one kernel that runs at the card's limit."""
    multiplying = strategy.problem.flops / _any_rates(strategy).library_aligned
    return LAUNCH + max(multiplying, sum(_array_bytes(strategy)) / BYTES_RATE)


def time_around_call(strategy: Strategy) -> float:
    """Of the copies, and of the epilogue that XLA applies."""
    passes = _array_bytes(strategy, copied_only=True)
    if strategy.unfused.epilogue_steps and not strategy.copies(strategy.grouping.out):
        passes.append(_array_bytes(strategy)[-1])
    return sum(map(pass_microseconds, passes))


def padding_pays(tight: Strategy, padded: Strategy) -> bool:
    rates = _rates(tight)
    return rates is not None and _library_time(padded, rates) < _library_time(tight, rates)


def speedup_on_odd_operands(strategy: Strategy) -> float | None:
    """XLA's time over the strategy's; None unless an operand's contiguous axis has an odd length.

    XLA's own kernels cope with any other misalignment, and with an odd result.
    """
    problem, rates = strategy.problem, _rates(strategy)
    operands = problem.product.lhs, problem.product.rhs
    odd = sum(problem.sizes[labels[-1]] % 2 for labels in operands if labels)
    if rates is None or not odd:
        return None
    moving = sum(_array_bytes(strategy)) / BYTES_RATE
    xla_time = 2 * LAUNCH + problem.flops / rates.xla_odd[odd - 1] + moving
    return xla_time / _library_time(strategy, rates)
