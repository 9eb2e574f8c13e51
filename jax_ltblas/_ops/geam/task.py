"""A sum as lookup and tuning see it."""

import functools
from typing import Any

from jax_ltblas._choice.data import Operand
from jax_ltblas._choice.one_way import OneWayContest, restore_only_way
from jax_ltblas._choice.task import Candidate, Found, Rule, Task, XlaRole
from jax_ltblas._core.dtypes import BF16, BLAS_TYPES, F16, scale_dtype
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._ops.geam.execute import execute, runs_in_two_parts
from jax_ltblas._ops.geam.plain import plain_sum
from jax_ltblas._ops.geam.problem import Problem
from jax_ltblas._ops.geam.summands import TRACED, Form, Summand, swapped_if
from jax_ltblas._ops.matmul.candidates import MAX_EXTENT
from jax_ltblas._ops.matmul.checks import TOLERANCES
from jax_ltblas._runtime.gpu import cuda_major_version
from jax_ltblas._runtime.libraries import load_cublas
from jax_ltblas._table.entry import Settings

# The caller's constants could overflow the result, or hide a summand in it.
_STAND_INS = {"": None, "constant": 2, "traced": TRACED, "mapped": TRACED}


def on_cublas(problem: Problem, form: Form) -> Candidate:
    """Raises UnsupportedError if it cannot serve."""
    if problem.dtype not in (*BLAS_TYPES, F16, BF16):
        raise UnsupportedError(f"cuBLAS has no geam for {problem.dtype}")
    if any(isinstance(size, int) and size > MAX_EXTENT for size in problem.shape[1:]):
        raise UnsupportedError("cuBLAS's dimensions are limited to 32 bits")
    notes = {
        "in float32": problem.dtype not in BLAS_TYPES,
        "on the real and the imaginary parts": runs_in_two_parts(problem),
    }
    description = ", ".join(["cuBLAS's geam", *(note for note, holds in notes.items() if holds)])
    result = len(form) + sum(each.scale == TRACED for each in form)
    bare = frozenset(() if any(notes.values()) else (*range(len(form)), result))
    return Candidate("ffi", {}, description, functools.partial(execute, form), bare)


class SumTask(Task):
    operation = "geam"
    xla_role = XlaRole.DETERMINISTIC

    def __init__(self, problem: Problem, form: Form) -> None:
        self._problem, self._on_cublas = problem, on_cublas(problem, form)
        self.key = problem.key

    def library(self, gpu: Any) -> str:
        return f"cuBLAS {load_cublas(cuda_major_version(gpu)).dotted_version}"

    def rule(self, gpu: Any | None, settings: Settings | None) -> Rule:
        return Rule(False, "XLA is as fast, and can fuse it with its neighbours")

    def restore(self, gpu: Any, implementation: str, settings: Settings) -> Candidate:
        return restore_only_way(lambda: self._on_cublas, implementation, settings)

    def find(self, gpu: Any | None, like: Settings | None, *, timed: bool, insist: bool) -> Found:
        return Found(self._on_cublas, None)

    def contest(self, gpu: Any) -> OneWayContest:
        shape, dtype, terms = problem = self._problem
        form = tuple(Summand(None, term.transposed, _STAND_INS[term.scale]) for term in terms)
        matrices = [Operand(swapped_if(term.transposed, shape), dtype) for term in terms]
        scales = [
            Operand(shape[:1] if term.scale == "mapped" else (), scale_dtype(dtype), 0.1, 1.5)
            for term in terms
            if term.scale in ("traced", "mapped")
        ]
        plain = functools.partial(plain_sum, form=form)
        return OneWayContest(matrices + scales, TOLERANCES[dtype], plain, on_cublas(problem, form))
