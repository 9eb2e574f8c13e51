"""Whether the default implementation prefers cuBLASLt to XLA. Measured on an H100.

A tie goes to XLA, which can fuse a product with its neighbours.
"""

import math

from jax_ltblas._choice.task import Estimate, Rule
from jax_ltblas._core.dtypes import BF16, E4M3, F16, F32, I8
from jax_ltblas._ops.matmul.arithmetic import converts_operands, uses_tf32
from jax_ltblas._ops.matmul.estimates import (
    least_microseconds,
    library_microseconds,
    speedup_on_odd_operands,
)
from jax_ltblas._ops.matmul.padding import is_aligned
from jax_ltblas._ops.matmul.strategy import Strategy
from jax_ltblas._ops.matmul.ways import bare_arrays

# What an estimate must promise, to allow for its error.
_MARGIN = 1.1
_PROCESSORS = 132


def judge(strategy: Strategy) -> Rule:
    problem = strategy.problem
    on_xla = Rule(False, "XLA is as fast here, and can fuse the product with its neighbours")
    # XLA converts an operand as it reads it, where the library needs a copy.
    if converts_operands(problem, strategy.arithmetic):
        return on_xla
    handler, bare = library_microseconds(strategy), bare_arrays(strategy)
    if lead := _wide_lead(strategy):
        reason, ratio = lead
        return Rule(True, reason, Estimate(ratio * handler, handler, bare, reason))
    if _is_batch_of_small_matrices(strategy):
        return on_xla
    reason, ratio = _narrow_lead(strategy) or ("", 1)
    xla = ratio * least_microseconds(strategy)
    return on_xla._replace(estimate=Estimate(xla, handler, bare, reason))


def _wide_lead(strategy: Strategy) -> tuple[str, float] | None:
    """One that outweighs any fusion of neighbours, with XLA's rough time over the library's."""
    if _long_fp8_sums_pay(strategy):
        return "XLA sums FP8 accurately only in 16 bits, at half the speed", 1.5
    if not is_aligned(strategy):
        return None
    if (speedup := speedup_on_odd_operands(strategy) or 0) > _MARGIN:
        return "XLA is slow on operands of odd length", speedup
    if _padding_an_odd_result_pays(strategy):
        return "XLA is slow on a result of odd width", 1.3
    if _transposing_int8_pays(strategy):
        return "XLA is slow on int8 operands that are not contiguous along K", 1.5
    if _has_copies(strategy):
        return None
    if _fusing_gelu_pays(strategy):
        return "XLA applies GELU in a pass of its own", 1.4
    if _splits_k_unevenly(strategy):
        return "XLA is slow on a long K that does not split evenly", 1.7
    if _is_small_weight_gradient(strategy):
        return "XLA is slower on a long sum over rows into a small result", 1.15
    return None


def _narrow_lead(strategy: Strategy) -> tuple[str, float] | None:
    """One that a fused neighbour can outweigh."""
    m, n, k = strategy.problem.mnk
    if not _is_16_bit(strategy) or not is_aligned(strategy) or _has_copies(strategy):
        return None
    narrow, wide = sorted((m, n))
    # XLA spreads a long K over the card better when there is little else to spread.
    fills_card = narrow >= 64 or (narrow >= 16 and wide >= max(1024, k / 4))
    if fills_card and k >= 384 and least_microseconds(strategy) < 35:
        return "cuBLASLt fills the card better on a product of middling size", 1.15
    return None


def _is_16_bit(strategy: Strategy) -> bool:
    return strategy.arithmetic.input in (F16, BF16)


def _tiles(strategy: Strategy) -> int:
    problem = strategy.problem
    m, n, _ = problem.mnk
    return problem.size(problem.product.batch) * math.ceil(m / 128) * math.ceil(n / 128)


def _has_copies(strategy: Strategy) -> bool:
    grouping = strategy.grouping
    return any(map(strategy.copies, (grouping.lhs, grouping.rhs, grouping.out)))


def _is_batch_of_small_matrices(strategy: Strategy) -> bool:
    """The library can take many times as long as XLA on these."""
    m, n, k = strategy.problem.mnk
    return strategy.call.batch > 1 and (max(m, n) < 512 or k < 512)


def _long_fp8_sums_pay(strategy: Strategy) -> bool:
    problem = strategy.problem
    if strategy.arithmetic.input != E4M3 or problem.product.allows_fast_sums:
        return False
    # With few rows, a transposed copy takes longer than the product.
    copies = strategy.copies(strategy.grouping.lhs) or strategy.copies(strategy.grouping.rhs)
    return problem.flops >= 2e9 and (not copies or min(problem.mnk) >= 1024)


def _transposing_int8_pays(strategy: Strategy) -> bool:
    problem, grouping = strategy.problem, strategy.grouping
    transposed = grouping.lhs.transposed or grouping.rhs.transposed
    reused = min(problem.mnk) >= 256 and problem.flops >= 2e9
    return strategy.arithmetic.input == I8 and transposed and reused


def _fusing_gelu_pays(strategy: Strategy) -> bool:
    m, n, k = strategy.problem.mnk
    fused = strategy.fused.activation == "gelu" and strategy.arithmetic.input in (F16, BF16)
    # With few rows, the pass saved is less than XLA gains by slicing or converting a weight as it
    # reads it.
    return fused and min(m, n, k) >= 16 and 4 * m >= k


def _splits_k_unevenly(strategy: Strategy) -> bool:
    """A small result leaves only K to spread over the card. XLA is fast if K halves many times."""
    problem, arithmetic = strategy.problem, strategy.arithmetic
    if _is_16_bit(strategy):
        shortest, most_tiles = 512, _PROCESSORS
    elif arithmetic.input == F32 and uses_tf32(problem, arithmetic):
        shortest, most_tiles = 1024, _PROCESSORS // 2
    else:
        return False
    m, n, k = problem.mnk
    uneven = (k >= shortest and k % 64 != 0) or (k >= 32768 and k % 8192 != 0)
    # XLA has a kernel of its own for a vector.
    return uneven and (min(m, n) > 1 or k >= 32768) and _tiles(strategy) <= most_tiles


def _is_small_weight_gradient(strategy: Strategy) -> bool:
    """XLA can also compute such a product's operands again for each tile that reads them."""
    (m, n, k), grouping = strategy.problem.mnk, strategy.grouping
    over_rows = "k" not in (grouping.lhs.order[-1], grouping.rhs.order[-1])
    is_small = min(m, n) >= 64 and _tiles(strategy) <= 2 * _PROCESSORS
    return (
        _is_16_bit(strategy) and strategy.call.batch == 1 and over_rows and is_small and k >= 2048
    )


def _padding_an_odd_result_pays(strategy: Strategy) -> bool:
    """XLA writes it an element at a time. Enough rows repay the weight's padded copy."""
    problem = strategy.problem
    is_odd = strategy.length(strategy.row_group) % 2 == 1
    return _is_16_bit(strategy) and is_odd and min(problem.mnk) >= 256 and problem.flops >= 4e9
