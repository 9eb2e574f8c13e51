"""When zero padding buys a problem the fast kernels, which need 16-byte rows."""

import math
from typing import NamedTuple

from jax_ltblas._core.dtypes import BF16, F16, F32, F64, I8
from jax_ltblas._ops.matmul.arithmetic import uses_tf32
from jax_ltblas._ops.matmul.strategy import Strategy

_VECTOR_BYTES = 16
# Whole cache lines run faster still, so long axes go that far.
_LINE_BYTES = 128
_MAX_GROWTH = 1.07

# cuBLASLt has no int8 product at all unless contiguous axes are multiples of this.
_INT8_MULTIPLE = 4


class _Rates(NamedTuple):
    unaligned: float
    aligned: float


# Operations and bytes a microsecond on an H100. Only their ratios decide anything.
_RATES = {
    F16: _Rates(200e6, 700e6),
    BF16: _Rates(200e6, 700e6),
    F32: _Rates(135e6, 350e6),  # in TF32
    F64: _Rates(41e6, 57e6),
    I8: _Rates(480e6, 1300e6),
}
_COPIED_BYTES_RATE = 1.3e6
_LAUNCH_MICROSECONDS = 2.0


def _round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


def _contiguous_groups(strategy: Strategy) -> set[str]:
    grouping = strategy.grouping
    return {storage.order[-1] for storage in (grouping.lhs, grouping.rhs, grouping.out)}


def least_padded(strategy: Strategy) -> Strategy:
    """With only the padding that the library insists on."""
    if strategy.arithmetic.input != I8:
        return strategy
    needed = {
        g: _round_up(strategy.length(g), _INT8_MULTIPLE) for g in _contiguous_groups(strategy)
    }
    return strategy.replace(extents=strategy.extents | needed)


def aligned(strategy: Strategy) -> Strategy:
    """With every contiguous axis padded. Padding the strides alone would gain nothing."""
    itemsize = strategy.arithmetic.input.itemsize
    extents = dict(strategy.extents)
    for group in _contiguous_groups(strategy):
        length = strategy.length(group)
        if length * itemsize % _VECTOR_BYTES:
            to_line = _round_up(length, _LINE_BYTES // itemsize)
            to_vector = _round_up(length, _VECTOR_BYTES // itemsize)
            extents[group] = to_line if to_line <= _MAX_GROWTH * length else to_vector
    return strategy.replace(extents=extents)


def copy_microseconds(strategy: Strategy) -> float:
    grouping, types = strategy.grouping, strategy.arithmetic
    arrays = (
        (grouping.lhs, types.input),
        (grouping.rhs, types.input),
        (grouping.out, types.output),
    )
    return sum(
        _LAUNCH_MICROSECONDS
        + math.prod(strategy.shape(storage.order)) * dtype.itemsize / _COPIED_BYTES_RATE
        for storage, dtype in arrays
        if strategy.copies(storage)
    )


def padding_speedup(strategy: Strategy) -> float:
    """An estimate of the time as it is over the time padded, copies included."""
    arithmetic, padded = strategy.arithmetic, aligned(strategy)
    rates = _RATES.get(arithmetic.input)
    full_f32 = arithmetic.input == F32 and not uses_tf32(strategy.problem, arithmetic)
    if rates is None or full_f32 or padded == strategy:
        return 1.0

    def microseconds(way: Strategy, rate: float) -> float:
        return 2 * math.prod(way.extents.values()) / rate + copy_microseconds(way)

    return microseconds(strategy, rates.unaligned) / microseconds(padded, rates.aligned)
