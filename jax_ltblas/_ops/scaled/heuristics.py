"""Estimates whether a product of quantised operands beats XLA, where no table says."""

from jax_ltblas._autotune.candidates import Estimate, Verdict
from jax_ltblas._autotune.surroundings import BYTES_RATE, LAUNCH, pass_microseconds
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._ops.gemm_kernel import Tiling
from jax_ltblas._ops.matmul.heuristics import BF16_RATE, FP8_RATE
from jax_ltblas._ops.scaled import kernel
from jax_ltblas._ops.scaled.arrangement import Arrangement
from jax_ltblas._ops.scaled.problem import ScaledProblem

# With fewer operations and bytes than these in each matrix, its launch takes the time.
_FEWEST_FLOPS, _FEWEST_BYTES = 8e9, 16e6
# The library's shortest kernel takes this many microseconds.
_LEAST_TIME = 4
# XLA takes this much longer to read operands that it converts.
_XLA_READING = 1.2
_LEAST_EFFICIENCY = 0.7


def judge(arrangement: Arrangement) -> Verdict:
    problem = arrangement.problem
    is_small = (
        problem.flops < problem.batch * _FEWEST_FLOPS
        and (problem.m + problem.n) * problem.k < _FEWEST_BYTES
    )
    if problem.batch > 1 and is_small:
        return Verdict(False, "cuBLASLt would need a launch for each small matrix")
    operand_bytes = problem.batch * (problem.m + problem.n) * problem.k
    reading = operand_bytes / BYTES_RATE
    handler = _LEAST_TIME + max(reading, problem.flops / FP8_RATE)
    xla = LAUNCH + max(_XLA_READING * reading, problem.flops / BF16_RATE)
    reason = "cuBLASLt applies the scales as it writes the result"
    if arrangement.scales_after:
        reason = "cuBLASLt reads the 8-bit operands faster"
    if "vector128" in arrangement.modes:
        xla += 2 * pass_microseconds(operand_bytes)
        reason = "XLA would dequantise, and multiply in 16 bits or more"
    return Verdict(True, reason, Estimate(xla, handler, arrangement.direct_arrays, reason))


def fills_card(problem: ScaledProblem) -> bool:
    """Says whether our kernel's tiles would keep most of the card busy."""
    try:
        best = Tiling.of(kernel.configs_for(problem)[0])
    except UnsupportedError:
        return False
    return kernel.gemm_of(problem).efficiency(best) >= _LEAST_EFFICIENCY


def time_around_call(arrangement: Arrangement) -> float:
    """Estimates the time of the passes in which arrangements differ."""
    problem, pads_rows = arrangement.problem, "m" in arrangement.padding
    rows = problem.batch * arrangement.m
    passes = [rows * arrangement.k] if pads_rows else []
    if pads_rows or not arrangement.fuses_all:
        passes.append(rows * arrangement.n * problem.dtype.itemsize)
    return sum(map(pass_microseconds, passes))
