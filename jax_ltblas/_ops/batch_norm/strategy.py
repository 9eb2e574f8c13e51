"""Ways to put a normalisation onto cuDNN."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jax_ltblas._core.dtypes import BF16, F16, F32, F64
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._ops.batch_norm.call import Call
from jax_ltblas._ops.batch_norm.problem import Problem
from jax_ltblas._ops.batch_norm.reserve import ADD_CHANNEL_MULTIPLE, ELEMENT_LIMIT

# cuDNN refuses a larger batch in inference.
_MAX_INFERENCE_BATCH = 65_535
# There its channels-last kernel is slow on a batch of one.
_GOOD_INFERENCE_BATCH = 256


@dataclasses.dataclass(frozen=True)
class Strategy:
    problem: Problem
    channels_last: bool
    # Whether cuDNN also does the residual and the activation.
    is_fused: bool = False

    @property
    def settings(self) -> dict[str, Any]:
        return {"channels_last": self.channels_last, "fused": self.is_fused}

    @property
    def _leading(self) -> tuple[int, ...]:
        """The axes that go before the channels."""
        problem = self.problem
        if self.channels_last:
            return problem.reduced_axes
        fits = problem.is_training or problem.size < 2 or problem.shape[0] <= _MAX_INFERENCE_BATCH
        return (0,) if problem.reduced_axes == (0, 2) and len(problem.shape) == 3 and fits else ()

    @property
    def _order(self) -> tuple[int, ...]:
        problem = self.problem
        trailing = (axis for axis in problem.reduced_axes if axis not in self._leading)
        return (*self._leading, *problem.norm.axes, *trailing)

    @property
    def transposes(self) -> bool:
        return list(self._order) != sorted(self._order)

    @property
    def call(self) -> Call:
        problem, rows = self.problem, self.problem.rows
        if not self.channels_last:
            batch = problem.shape[0] if self._leading else 1
        elif problem.is_training:
            batch = rows
        else:
            batch = next(n for n in range(_GOOD_INFERENCE_BATCH, 0, -1) if rows % n == 0)
        fusion = problem.norm.epilogue if self.is_fused else "none"
        return Call(
            problem.dtype.name, self.channels_last, batch, problem.channels, rows // batch, fusion
        )

    def to_library(self, x: jax.Array) -> jax.Array:
        return x.reshape(self.problem.shape).transpose(self._order).reshape(self.call.array.shape)

    def from_library(self, x: jax.Array) -> jax.Array:
        shape = [self.problem.shape[axis] for axis in self._order]
        return x.reshape(shape).transpose(np.argsort(self._order).tolist())

    def __str__(self) -> str:
        notes = [f"cuDNN, channels {'last' if self.channels_last else 'first'}"]
        notes += ["transposed"] * self.transposes
        if self.problem.norm.epilogue != "none":
            notes.append("activation fused" if self.is_fused else "activation in XLA")
        return ", ".join(notes)


def strategies_for(problem: Problem) -> list[Strategy]:
    """The likeliest first. Raises UnsupportedError if there is none."""
    if problem.dtype not in (F16, BF16, F32, F64):
        raise UnsupportedError(f"cuDNN has no batch norm for {problem.dtype}")
    if problem.size >= ELEMENT_LIMIT:
        raise UnsupportedError("cuDNN takes no array of 2**31 elements or more")
    found = [Strategy(problem, channels_last=False)]
    # In f64, channels last is many times slower. In training it takes cuDNN's persistent kernel,
    # which waits until it has the whole GPU, and so can deadlock with a collective.
    if problem.dtype != F64 and not problem.norm.has_peers:
        epilogue = problem.norm.epilogue
        adds = epilogue == "add_relu" and problem.channels % ADD_CHANNEL_MULTIPLE == 0
        fuses = problem.is_training and (epilogue == "relu" or adds)
        last = [Strategy(problem, True, True)] * fuses + [Strategy(problem, True)]
        # A transpose that keeps the minor axis is the cheaper one.
        is_last = problem.channels == 1 or len(problem.shape) - 1 in problem.norm.axes
        found = last + found if is_last else found + last
    return found
