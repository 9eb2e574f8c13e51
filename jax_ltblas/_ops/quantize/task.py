"""A quantisation as lookup and tuning see it."""

import functools
import math
from typing import Any

from jax_ltblas._choice.one_way import OneWayContest, restore_only_way
from jax_ltblas._choice.task import Candidate, Computation, Found, Rule, Task, XlaRole
from jax_ltblas._core.dtypes import I8
from jax_ltblas._ops.quantize.call import TILE
from jax_ltblas._ops.quantize.contest import contest_of
from jax_ltblas._ops.quantize.problem import Problem
from jax_ltblas._runtime.gpu import Card, cuda_major_version, require_fp8
from jax_ltblas._runtime.kernels import prepare_quantize
from jax_ltblas._runtime.libraries import load_nvrtc
from jax_ltblas._table.entry import Settings

_FEWEST_ELEMENTS = 2**20


class QuantizeTask(Task):
    operation = "quantize"
    xla_role = XlaRole.AUTOTUNED

    def __init__(self, problem: Problem, execute: Computation) -> None:
        """`execute` takes a `Call` and the operands."""
        self._problem, self._call, self._execute = problem, problem.as_call(), execute
        self.key = problem.key

    def check_card(self, card: Card) -> None:
        if self._problem.dtype != I8:
            require_fp8(card)

    def library(self, gpu: Any) -> str:
        return f"NVRTC {load_nvrtc(cuda_major_version(gpu)).dotted_version}"

    def rule(self, gpu: Any | None, settings: Settings | None) -> Rule:
        shape, copies = self._problem.shape, self._problem.copies
        is_large = math.prod(shape) >= _FEWEST_ELEMENTS
        if is_large and self._problem.holds_rows:
            return Rule(
                True, "XLA reads or computes the input twice: for the maxima, then to round"
            )
        if not is_large or min(shape[1:]) < TILE:
            return Rule(False, "it is too small or narrow to fill the card with our kernel's tiles")
        if len(copies) > 1:
            return Rule(True, "XLA reads the input again for each layout")
        if copies[0].transposed:
            return Rule(True, "XLA is slow to transpose 8-bit values")
        return Rule(False, "XLA can fuse it with what computes its input")

    def restore(self, gpu: Any, implementation: str, settings: Settings) -> Candidate:
        return restore_only_way(lambda: self._on_kernel(gpu), implementation, settings)

    def find(self, gpu: Any | None, like: Settings | None, *, timed: bool, insist: bool) -> Found:
        return Found(self._on_kernel(gpu), None)

    def contest(self, gpu: Any) -> OneWayContest:
        return contest_of(self._problem, self._on_kernel(gpu))

    def _on_kernel(self, gpu: Any | None) -> Candidate:
        if gpu is not None:
            prepare_quantize(gpu, self._call.attributes())
        pairs = zip(self._call.layouts, self._problem.copies, strict=True)
        measures = any(layout.has_maxima and not copy.is_measured for layout, copy in pairs)
        description = f"our kernel, in {'two passes' if measures else 'one pass'}"
        run = functools.partial(self._execute, self._call)
        return Candidate("ffi", {}, description, run, frozenset({0}))
