"""A quantisation as the tuner times it: our kernel has one way, so that meets XLA."""

import functools

from jax_ltblas._arrays.blocks import scale_shape
from jax_ltblas._choice.data import Operand
from jax_ltblas._choice.one_way import OneWayContest
from jax_ltblas._choice.task import Candidate
from jax_ltblas._core.dtypes import F32
from jax_ltblas._ops.quantize.execute import execute
from jax_ltblas._ops.quantize.plain import plain_quantize
from jax_ltblas._ops.quantize.problem import Problem
from jax_ltblas._ops.quantize.quantization import Layout, Quantization

# This brings scales near one.
_DEVIATION = 100
# A tie may round either way, and e5m2's steps are a seventh of its range.
_TOLERANCE = 0.08


def contest_of(problem: Problem, on_kernel: Candidate) -> OneWayContest:
    layouts = tuple(
        Layout((1, *(e if isinstance(e, int) else None for e in copy[:2])), *copy[2:])
        for copy in problem.copies
    )
    quantization = Quantization(problem.dtype, 1, 1, layouts)
    operands = [Operand(problem.shape, problem.input_dtype, _DEVIATION)]
    for axes in quantization.weighted_axes(3).values():
        operands.append(Operand(tuple(problem.shape[axis] for axis in axes), F32, 0.1, 1))
    operands += [
        Operand(scale_shape(problem.shape, each.extents), F32, _DEVIATION / 4, 4 * _DEVIATION)
        for each in layouts
        if each.is_measured
    ]
    plain = functools.partial(plain_quantize, quantization=quantization)
    run = functools.partial(execute, quantization, False, problem.as_call())
    return OneWayContest(operands, _TOLERANCE, plain, on_kernel._replace(run=run))
