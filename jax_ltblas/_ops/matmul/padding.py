"""Zero padding, which buys a problem the fast kernels: they need rows of whole 16-byte vectors."""

from jax_ltblas._arrays.blocks import round_up
from jax_ltblas._core.dtypes import I8
from jax_ltblas._ops.matmul.strategy import Strategy

_VECTOR_BYTES = 16
# Whole cache lines run faster still, so long axes go that far.
_LINE_BYTES = 128
_MAX_GROWTH = 1.07

# cuBLASLt has no 8-bit product at all unless contiguous axes are multiples of these.
_INT8_MULTIPLE, FP8_MULTIPLE = 4, 16


def _contiguous_groups(strategy: Strategy) -> set[str]:
    grouping = strategy.grouping
    return {storage.order[-1] for storage in (grouping.lhs, grouping.rhs, grouping.out)}


def least_padded(strategy: Strategy) -> Strategy:
    """With only the padding that the library insists on."""
    if not strategy.arithmetic.has_8_bits:
        return strategy
    multiple = _INT8_MULTIPLE if strategy.arithmetic.input == I8 else FP8_MULTIPLE
    needed = {g: round_up(strategy.length(g), multiple) for g in _contiguous_groups(strategy)}
    return strategy.replace(extents=strategy.extents | needed)


def aligned(strategy: Strategy) -> Strategy:
    """With every contiguous axis padded. Padding the strides alone would gain nothing."""
    itemsize = strategy.arithmetic.input.itemsize
    extents = dict(strategy.extents)
    for group in _contiguous_groups(strategy):
        length = extents[group]
        if length * itemsize % _VECTOR_BYTES:
            to_line = round_up(length, _LINE_BYTES // itemsize)
            to_vector = round_up(length, _VECTOR_BYTES // itemsize)
            extents[group] = to_line if to_line <= _MAX_GROWTH * length else to_vector
    return strategy.replace(extents=extents)


def paddings(tight: Strategy) -> list[Strategy]:
    """Every padding that might be the fastest, with repeats."""

    def to_multiple(size_bytes: int) -> Strategy:
        multiple = max(size_bytes // tight.arithmetic.input.itemsize, 1)
        longer = {g: round_up(tight.extents[g], multiple) for g in _contiguous_groups(tight)}
        return tight.replace(extents=tight.extents | longer)

    return [aligned(tight), to_multiple(_VECTOR_BYTES), to_multiple(_LINE_BYTES), tight]


def is_aligned(strategy: Strategy) -> bool:
    return aligned(strategy).extents == strategy.extents
