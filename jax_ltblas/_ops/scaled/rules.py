"""Whether the default implementation prefers cuBLASLt to XLA. Measured on an H100."""

from jax_ltblas._choice.costs import BYTES_RATE, LAUNCH, pass_microseconds
from jax_ltblas._choice.task import Estimate, Rule
from jax_ltblas._ops.scaled.strategy import Strategy
from jax_ltblas._ops.scaled.ways import bare_arrays

# With fewer operations and bytes than these in each matrix, its launch takes the time.
_FEWEST_FLOPS, _FEWEST_BYTES = 8e9, 16e6
# Operations a microsecond, the microseconds of the library's shortest kernel, and how much longer
# XLA takes to read operands that it converts.
_FP8_RATE, _BF16_RATE, _LEAST_TIME, _XLA_READING = 1150e6, 680e6, 4, 1.2


def judge(strategy: Strategy) -> Rule:
    problem = strategy.problem
    is_small = (
        problem.flops < problem.batch * _FEWEST_FLOPS
        and (problem.m + problem.n) * problem.k < _FEWEST_BYTES
    )
    if problem.batch > 1 and is_small:
        return Rule(False, "cuBLASLt would need a launch for each small matrix")
    operand_bytes = problem.batch * (problem.m + problem.n) * problem.k
    reading = operand_bytes / BYTES_RATE
    handler = _LEAST_TIME + max(reading, problem.flops / _FP8_RATE)
    xla = LAUNCH + max(_XLA_READING * reading, problem.flops / _BF16_RATE)
    reason = "cuBLASLt applies the scales as it writes the result"
    if "vector128" in strategy.modes:
        xla += 2 * pass_microseconds(operand_bytes)
        reason = "XLA would dequantise, and multiply in 16 bits or more"
    return Rule(True, reason, Estimate(xla, handler, bare_arrays(strategy), reason))
