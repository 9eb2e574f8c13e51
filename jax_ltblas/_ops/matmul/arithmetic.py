"""The types in which cuBLASLt computes a problem, following jnp's rules on a GPU."""

from typing import NamedTuple

import numpy as np
from jax import lax

from jax_ltblas._core.dtypes import (
    BF16,
    C64,
    C128,
    E4M3,
    F16,
    F32,
    F64,
    I8,
    I32,
    is_real_float,
    working_dtype,
)
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._ops.matmul.problem import Problem
from jax_ltblas._ops.matmul.product import FP8_PRESETS

_Preset = lax.DotAlgorithmPreset

# The operands' type and whether they are rounded to TF32.
_PRESETS = {
    _Preset.F16_F16_F32: (F16, False),
    _Preset.BF16_BF16_F32: (BF16, False),
    _Preset.TF32_TF32_F32: (F32, True),
    _Preset.F32_F32_F32: (F32, False),
    _Preset.F64_F64_F64: (F64, False),
}

# Below this many operand elements, XLA multiplies without tensor cores.
_TINY_ELEMENTS = 100


class Arithmetic(NamedTuple):
    input: np.dtype
    # Cast afterwards where it is not the problem's.
    output: np.dtype
    allows_tf32: bool

    @property
    def has_8_bits(self) -> bool:
        """If so, tensor cores read both operands along K only."""
        return self.input.itemsize == 1


def arithmetic_of(problem: Problem) -> Arithmetic:
    precision, result = problem.product.precision, problem.product.dtype
    operand = problem.lhs_dtype if problem.lhs_dtype == problem.rhs_dtype else result
    refusal = UnsupportedError(
        f"cuBLASLt has no product of {problem.lhs_dtype} and {problem.rhs_dtype} to {result}"
    )
    if isinstance(precision, tuple):
        allows_tf32 = lax.Precision.HIGHEST not in precision
    elif precision in (_Preset.DEFAULT, *FP8_PRESETS):
        allows_tf32 = True
    elif precision in _PRESETS and is_real_float(operand) and is_real_float(result):
        operand, allows_tf32 = _PRESETS[precision]
    else:
        raise UnsupportedError(f"cuBLASLt has no algorithm {precision} for {operand}")

    if operand == I8 and result in (I8, I32):
        # Narrowing the exact sums wraps them as int8 arithmetic would.
        return Arithmetic(I8, I32, False)
    if (
        problem.lhs_dtype == problem.rhs_dtype == operand == E4M3
        and is_real_float(result)
        and result != F64
    ):
        return Arithmetic(E4M3, working_dtype(result), False)
    if not {operand, result} <= {F16, BF16, F32, F64, C64, C128}:
        raise refusal
    if operand in (F16, BF16) and result in (F16, BF16, F32):
        return Arithmetic(operand, operand if result == operand else F32, False)
    widest = np.promote_types(*(F32 if t in (F16, BF16) else t for t in (operand, result)))
    return Arithmetic(widest, widest, allows_tf32 and widest in (F32, C64))


def converts_operands(problem: Problem, arithmetic: Arithmetic) -> bool:
    return not problem.lhs_dtype == problem.rhs_dtype == arithmetic.input


def uses_tf32(problem: Problem, arithmetic: Arithmetic) -> bool:
    """It would gain nothing on vectors and tiny matrices."""
    # A symbolic size may be large.
    m, n, k = (size if isinstance(size, int) else _TINY_ELEMENTS for size in problem.mnk)
    return arithmetic.allows_tf32 and min(m, n, k) > 1 and (m + n) * k >= _TINY_ELEMENTS
