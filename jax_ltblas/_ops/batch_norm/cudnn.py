"""A normalisation's arrangements on cuDNN, and cuDNN's three calls."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltblas._core.dtypes import BF16, F16, F32, F64, scale_dtype
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._ops.batch_norm.problem import NormProblem
from jax_ltblas._ops.batch_norm.reference import (
    ADD_CHANNEL_MULTIPLE,
    ELEMENT_LIMIT,
    Epilogue,
    Saved,
    apply_epilogue,
    bits_of,
    blank_reserve,
    blending,
    reserve_bytes,
    through_activation,
    tiled_size,
)
from jax_ltblas._runtime.extension import batch_norm_spaces, workspace_result

Arrays = Sequence[jax.Array]

# cuDNN refuses a larger batch in inference.
_MAX_INFERENCE_BATCH = 65_535
# In inference, cuDNN's channels-last kernel is slow on a batch of one.
_GOOD_INFERENCE_BATCH = 256


class Call(NamedTuple):
    """A call of cuDNN on packed arrays [batch, extent, channels] or [batch, channels, extent]."""

    type: str
    channels_last: bool
    batch: int
    channels: int
    extent: int
    fusion: Epilogue

    @property
    def array(self) -> jax.ShapeDtypeStruct:
        minor = (self.extent, self.channels) if self.channels_last else (self.channels, self.extent)
        return jax.ShapeDtypeStruct((self.batch, *minor), np.dtype(self.type))

    @property
    def by_channel(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.channels,), scale_dtype(np.dtype(self.type)))

    @property
    def reserve_bytes(self) -> int:
        """Gives the size of the reserve space that the handlers get."""
        rows = self.batch * self.extent
        return reserve_bytes((rows, self.channels), (1,)) if self.fusion == "add_relu" else 0


class Workspaces(NamedTuple):
    """The bytes of workspace that each pass needs."""

    forward: int
    backward: int


@functools.lru_cache(maxsize=1024)
def workspaces_for(call: Call, gpu: Any | None) -> Workspaces:
    """Sizes the workspaces of training. Raises UnsupportedError if cuDNN cannot run it well."""
    if gpu is None:
        # This is twice what an H100 needs. The handler refuses too little.
        ample = tiled_size(call.batch * call.extent, call.channels) // 2 + 2**16
        return Workspaces(ample, ample) if call.channels_last else Workspaces(0, 0)
    forward, backward, reserve = batch_norm_spaces(gpu, call._asdict())
    if call.channels_last and not forward:
        raise UnsupportedError("it has no fast channels-last kernel for this type")
    if reserve > call.reserve_bytes:
        raise UnsupportedError(f"it wants {reserve} bytes of reserve space, which is too much")
    return Workspaces(forward, backward)


def call_inference(call: Call, epsilon: float, *operands: jax.Array) -> Sequence[jax.Array]:
    """Runs `(x, scale, bias, mean, variance) -> (y,)`."""
    return _custom_call("inference", call, epsilon, operands, [call.array])


def call_forward(
    call: Call, epsilon: float, workspace_bytes: int, *operands: jax.Array
) -> Sequence[jax.Array]:
    """Runs `(x, scale, bias, [residual]) -> (y, mean, inverse deviation, variance, [reserve])`.

    The variance is unbiased.
    """
    reserve = [jax.ShapeDtypeStruct((call.reserve_bytes,), np.uint8)] if call.reserve_bytes else []
    types = [call.array, *[call.by_channel] * 4, *reserve, workspace_result(workspace_bytes)]
    results = _custom_call("forward", call, epsilon, operands, types)
    return [*results[:4], *results[5:-1]]


def call_backward(
    call: Call, epsilon: float, workspace_bytes: int, *operands: jax.Array
) -> Sequence[jax.Array]:
    """Runs the backward pass.

    It maps `(dy, x, scale, bias, mean, inverse deviation, [y], [reserve])` to `(dx, dscale, dbias,
    [dresidual])`.
    """
    dresidual = [call.array] if call.fusion == "add_relu" else []
    types = [call.array, *[call.by_channel] * 2, *dresidual, workspace_result(workspace_bytes)]
    return _custom_call("backward", call, epsilon, operands, types)[:-1]


def _custom_call(
    name: str,
    call: Call,
    epsilon: float,
    operands: Sequence[jax.Array],
    types: Sequence[jax.ShapeDtypeStruct],
) -> Sequence[jax.Array]:
    function = jax.ffi.ffi_call(f"ltblas_batch_norm_{name}", types)
    return function(*operands, **call._asdict(), epsilon=epsilon)


@dataclasses.dataclass(frozen=True)
class Arrangement:
    problem: NormProblem
    channels_last: bool
    # This says whether cuDNN also does the residual and the activation.
    is_fused: bool = False

    @property
    def config(self) -> dict[str, Any]:
        return {"channels_last": self.channels_last, "fused": self.is_fused}

    @property
    def _leading(self) -> tuple[int, ...]:
        """Gives the axes that go before the channels."""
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
        if self.transposes:
            notes.append("transposed")
        if self.problem.norm.epilogue != "none":
            notes.append("activation fused" if self.is_fused else "activation in XLA")
        return ", ".join(notes)


def arrangements_for(problem: NormProblem) -> list[Arrangement]:
    """Lists arrangements, the likeliest first. Raises UnsupportedError if there is none."""
    if problem.norm.is_step or problem.norm.group_size > 1:
        raise UnsupportedError("cuDNN takes no groups, and gives no sums between its steps")
    if problem.is_training and problem.norm.activation == "silu" and problem.dtype in (F16, BF16):
        raise UnsupportedError("cuDNN fuses no SiLU, so would sum a cotangent rounded to 16 bits")
    if problem.dtype not in (F16, BF16, F32, F64):
        raise UnsupportedError(f"cuDNN has no batch norm for {problem.dtype}")
    if problem.size >= ELEMENT_LIMIT:
        raise UnsupportedError("cuDNN takes no array of 2**31 elements or more")
    found = [Arrangement(problem, channels_last=False)]
    # In f64, channels last is many times slower. In training it takes cuDNN's persistent kernel,
    # which waits until it has the whole GPU, and so can deadlock with a collective.
    if problem.dtype != F64 and not problem.norm.has_peers:
        epilogue = problem.norm.epilogue
        adds = epilogue == "add_relu" and problem.channels % ADD_CHANNEL_MULTIPLE == 0
        fuses = problem.is_training and (epilogue == "relu" or adds)
        last = [Arrangement(problem, channels_last=True)]
        if fuses:
            last.insert(0, Arrangement(problem, channels_last=True, is_fused=True))
        # A transpose that keeps the minor axis is the cheaper one.
        is_last = problem.channels == 1 or len(problem.shape) - 1 in problem.norm.axes
        found = last + found if is_last else found + last
    return found


def _flat(by_channel: Arrays) -> list[jax.Array]:
    return [x.ravel() for x in by_channel]


def _finished(arrangement: Arrangement, y: jax.Array, residual: Arrays) -> jax.Array:
    y, norm = arrangement.from_library(y), arrangement.problem.norm
    if arrangement.is_fused:
        return y
    wide = y.astype(scale_dtype(y.dtype)) if norm.activation == "silu" else y
    return apply_epilogue(norm, wide, *(x.reshape(y.shape) for x in residual)).astype(y.dtype)


def inference(arrangement: Arrangement, gpu: Any, x: jax.Array, *rest: jax.Array) -> Arrays:
    epsilon = arrangement.problem.norm.epsilon
    (y,) = call_inference(arrangement.call, epsilon, arrangement.to_library(x), *_flat(rest[:4]))
    return [_finished(arrangement, y, rest[4:])]


def forward(arrangement: Arrangement, gpu: Any, *operands: jax.Array) -> Arrays:
    run = functools.partial(_normalise, arrangement, gpu)
    return blending(run, arrangement.problem.norm)(*operands)


def _normalise(arrangement: Arrangement, gpu: Any, x: jax.Array, *rest: jax.Array) -> Arrays:
    problem, call, residual = arrangement.problem, arrangement.call, rest[2:]
    norm, rows = problem.norm, problem.rows
    y, mean, inverse, variance, *reserve = call_forward(
        call,
        norm.epsilon,
        workspaces_for(call, gpu).forward,
        arrangement.to_library(x),
        *_flat(rest[:2]),
        *map(arrangement.to_library, residual if arrangement.is_fused else ()),
    )
    # For a single value, cuDNN divides zero by zero.
    variance = variance * ((rows - 1) / rows) if rows > 1 else mean * 0
    statistics = (each.reshape(problem.channel_shape) for each in (mean, variance, inverse))
    if reserve and norm.has_reserve:
        kept = [*reserve, jnp.ones((), bool)]
    else:
        kept = blank_reserve(x, norm, problem.shape)
    y = _finished(arrangement, y, residual)
    return [y, *statistics, *bits_of(y, norm), *kept]


def backward(arrangement: Arrangement, gpu: Any, dy: jax.Array, *operands: jax.Array) -> Arrays:
    problem, saved = arrangement.problem, Saved(*operands)
    norm, dy = problem.norm, dy.reshape(problem.shape)

    def run(call: Call, dy: jax.Array, *more: jax.Array) -> Arrays:
        dx, dscale, dbias, *dresidual = call_backward(
            call,
            norm.epsilon,
            workspaces_for(call, gpu).backward,
            *map(arrangement.to_library, (dy, saved.x)),
            *_flat(saved[1:5]),
            *more,
        )
        by_channel = (each.reshape(problem.channel_shape) for each in (dscale, dbias))
        return [
            arrangement.from_library(dx),
            *by_channel,
            *map(arrangement.from_library, dresidual),
        ]

    def fused(*reserve: jax.Array) -> Arrays:
        return run(arrangement.call, dy, arrangement.to_library(saved.kept), *reserve)

    def unfused() -> Arrays:
        kept_shape = -1 if norm.has_bits else problem.shape
        x, by_channel = saved.x, (each.reshape(problem.channel_shape) for each in saved[1:5])
        kept = (each.reshape(kept_shape) for each in saved.operands[5:6])
        shaped = Saved._make([x.reshape(problem.shape), *by_channel, next(kept, None), None, None])
        active = through_activation(dy, shaped, norm).astype(dy.dtype)
        results = run(arrangement.call._replace(fusion="none"), active)
        return [*results, active] if norm.has_residual else results

    if arrangement.is_fused and norm.epilogue == "relu" and norm.is_for_cudnn:
        return fused()
    if arrangement.is_fused and norm.has_reserve:
        return lax.cond(saved.is_written, lambda: fused(saved.reserve), unfused)
    return unfused()
