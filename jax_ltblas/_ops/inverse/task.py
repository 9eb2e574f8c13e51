"""An inverse as lookup and tuning see it."""

import contextlib
from typing import Any

from jax_ltblas._choice.task import PLAIN, Candidate, Found, Rule, StaleError, Task, XlaRole
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._ops.inverse import ways
from jax_ltblas._ops.inverse.contest import InverseContest
from jax_ltblas._ops.inverse.problem import Problem
from jax_ltblas._ops.inverse.rules import judge
from jax_ltblas._runtime.gpu import cuda_major_version
from jax_ltblas._runtime.libraries import load_cublas, load_nvrtc
from jax_ltblas._table.entry import Settings


class InverseTask(Task):
    operation = "inverse"
    xla_role = XlaRole.DETERMINISTIC

    def __init__(self, problem: Problem, in_place: bool) -> None:
        ways.check_type(problem)
        self._problem, self._in_place = problem, in_place
        self.key = problem.key

    def library(self, gpu: Any) -> str:
        cuda_major = cuda_major_version(gpu)
        names = [f"cuBLAS {load_cublas(cuda_major).dotted_version}"]
        if self._problem.order <= ways.MAX_KERNEL_ORDER:
            # Without it, cuBLAS serves, and says why.
            with contextlib.suppress(UnsupportedError):
                names.append(f"NVRTC {load_nvrtc(cuda_major).dotted_version}")
        return " and ".join(names)

    def rule(self, gpu: Any | None, settings: Settings | None) -> Rule:
        return judge(self._problem, self._default(gpu))

    def restore(self, gpu: Any, implementation: str, settings: Settings) -> Candidate:
        if implementation == "xla":
            return PLAIN
        try:
            if settings == ways.KERNEL:
                return ways.on_kernel(self._problem, gpu, self._in_place)
            if settings == ways.GETRI:
                return ways.on_cublas(self._problem)
        except UnsupportedError as error:
            raise StaleError(str(error)) from None
        raise StaleError("its settings name no way to run this problem")

    def find(self, gpu: Any | None, like: Settings | None, *, timed: bool, insist: bool) -> Found:
        return Found(
            ways.on_cublas(self._problem) if like == ways.GETRI else self._default(gpu), None
        )

    def contest(self, gpu: Any) -> InverseContest:
        # The tuner uses its operands again.
        task = InverseTask(self._problem, in_place=False)
        return InverseContest(self._problem, lambda *way: task.restore(gpu, *way))

    def _default(self, gpu: Any | None) -> Candidate:
        return ways.first_that_serves(self._problem, gpu, self._in_place)
