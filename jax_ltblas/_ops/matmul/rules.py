"""Whether the default implementation prefers cuBLASLt to XLA. Measured on an H100."""

from typing import NamedTuple

from jax_ltblas._core.dtypes import BF16, F16, I8
from jax_ltblas._ops.matmul.padding import least_padded, padding_speedup
from jax_ltblas._ops.matmul.strategy import Strategy


class Verdict(NamedTuple):
    library_wins: bool
    reason: str


def judge(strategy: Strategy) -> Verdict:
    problem, operand = strategy.problem, strategy.arithmetic.input
    m, n, k = problem.mnk
    tight = least_padded(strategy.replace(extents={g: strategy.length(g) for g in "bmnk"}))
    if padding_speedup(tight) > 1.5:
        return Verdict(True, "XLA is slow on unaligned sizes")
    if operand == I8 and min(m, n) > 1000:
        return Verdict(True, "int8")
    if operand in (F16, BF16) and strategy.fused.activation == "gelu":
        return Verdict(True, "gelu")
    return Verdict(False, "XLA is as fast, and can fuse the product with its neighbours")
