"""The benchmark's batch normalisations. The baseline is Flax's formula."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jax_ltblas as lt
from jax_ltblas._autotune.samples import Operand, count_bytes
from jax_ltblas._bench.row import KINDS, Row, suffixes
from jax_ltblas._core.dtypes import F32

_BATCH, _MOMENTUM, _EPSILON, _GROUPS = 128, 0.99, 1e-5, 32
# The side and channels of each batch norm's input in ResNet-50 v1.5, on 224×224 images.
_RESNET_50 = (
    *((112, 64), (56, 64), (56, 128), (56, 256), (28, 128), (28, 256), (28, 512)),
    *((14, 256), (14, 512), (14, 1024), (7, 512), (7, 2048)),
)
_SOME = ((56, 256), (14, 1024), (7, 512))


def _other_axes(x: jax.Array, axis: int) -> tuple[int, ...]:
    return tuple(each for each in range(x.ndim) if each != axis)


def _flax_inference(axis: int, x: Any, scale: Any, bias: Any, moments: Any, *residual: Any) -> Any:
    mean, variance = moments
    mean, gain, bias = (
        jnp.expand_dims(each, _other_axes(x, axis))
        for each in (mean, lax.rsqrt(variance + _EPSILON) * scale, bias)
    )
    return jax.nn.relu(sum(residual, ((x - mean) * gain + bias).astype(x.dtype)))


def _flax_training(axis: int, running: Any, x: Any, scale: Any, bias: Any, *residual: Any) -> Any:
    wide, reduced = x.astype(F32), _other_axes(x, axis)
    mean = wide.mean(reduced)
    moments = mean, jnp.maximum(0, jnp.square(wide).mean(reduced) - jnp.square(mean))
    pairs = zip(running, moments, strict=True)
    updated = [_MOMENTUM * old + (1 - _MOMENTUM) * new for old, new in pairs]
    return _flax_inference(axis, x, scale, bias, moments, *residual), updated


def _our_training(
    axis: int, running: Any, x: Any, scale: Any, bias: Any, residual: Any = None
) -> Any:
    return lt.batch_norm(
        x, scale, bias, running=running, axis=axis, residual=residual, activation="relu"
    )


def _both_passes(training: Callable[..., Any], dy: Any, mean: Any, var: Any, *operands: Any) -> Any:
    step = functools.partial(training, lt.Moments(mean, var))
    y, pullback, moments = jax.vjp(step, *operands, has_aux=True)
    # The barrier stands for the rest of a network. XLA still chooses what to keep across it.
    y, dy = lax.optimization_barrier((y, dy))
    return y, *moments, *pullback(dy)


def _pytorch(torch: Any, axis: int, moments: Any, is_training: bool, x: Any, *rest: Any) -> Any:
    scale, bias, *residual = rest
    y = torch.nn.functional.batch_norm(
        x.movedim(axis, 1), *moments, scale, bias, is_training, 1 - _MOMENTUM, _EPSILON
    )
    return torch.relu(sum(residual, y.movedim(1, axis)))


def _operands(
    kind: str, batch: int, side: int, channels: int, axis: int
) -> tuple[Operand, Operand, Operand]:
    """Returns x, a per-channel array around zero, and one around one."""
    shape = [batch, side, side]
    shape.insert(axis, channels)
    by_channel = Operand((channels,), F32, 0.1)
    return Operand(tuple(shape), KINDS[kind].dtype), by_channel, by_channel._replace(mean=1.0)


def _name(kind: str, x: Operand, axis: int, what: str) -> str:
    layout = suffixes((" NCHW", axis == 1))
    return f"batch norm {kind} {'x'.join(map(str, x.shape))}{layout} {what}"


def training_row(
    kind: str, side: int, channels: int, axis: int = 3, adds: bool = False, batch: int = _BATCH
) -> Row:
    """Both passes, with ReLU and running moments."""
    x, small, near_one = _operands(kind, batch, side, channels, axis)
    residual = [x] if adds else []

    def pytorch(torch: Any, dy: Any, mean: Any, var: Any, *operands: Any) -> Any:
        with torch.enable_grad():
            operands = tuple(each.detach().requires_grad_() for each in operands)
            moments = torch.stack([mean, var]).unbind()  # PyTorch updates them in place.
            y = _pytorch(torch, axis, moments, True, *operands)
            return y.detach(), *moments, *torch.autograd.grad(y, operands, dy)

    return Row(
        _name(kind, x, axis, "residual and gradient" if adds else "and gradient"),
        # Rounding before the sum, as Flax and PyTorch do, moves elements across the kink.
        KINDS[kind]._replace(tolerance=5e-2 if adds else 1e-2),
        (x, small, near_one, x, near_one, small, *residual),
        0,
        functools.partial(_both_passes, functools.partial(_flax_training, axis)),
        functools.partial(_both_passes, functools.partial(_our_training, axis)),
        pytorch,
        has_kinks=True,
        by_device=True,
        reread_bytes=count_bytes([x]),
    )


def inference_row(kind: str, side: int, channels: int, axis: int = 3) -> Row:
    x, small, near_one = _operands(kind, _BATCH, side, channels, axis)
    return Row(
        _name(kind, x, axis, "inference"),
        KINDS[kind],
        (x, near_one, small, small, near_one),
        0,
        lambda x, scale, bias, *moments: _flax_inference(axis, x, scale, bias, moments),
        lambda x, scale, bias, *moments: lt.batch_norm_inference(
            x, scale, bias, lt.Moments(*moments), axis=axis, activation="relu"
        ),
        lambda torch, x, scale, bias, *moments: _pytorch(
            torch, axis, moments, False, x, scale, bias
        ),
        times_kernel=True,
    )


def _flax_group_norm(x: Any, scale: Any, bias: Any) -> Any:
    grouped = x.astype(F32).reshape(*x.shape[:-1], _GROUPS, -1)
    mean, square = (each.mean((1, 2, 4)) for each in (grouped, jnp.square(grouped)))
    mean, variance = (
        jnp.repeat(each, grouped.shape[-1], 1)[:, None, None]
        for each in (mean, jnp.maximum(0, square - jnp.square(mean)))
    )
    return jax.nn.silu(((x - mean) * (lax.rsqrt(variance + 1e-6) * scale) + bias).astype(x.dtype))


def group_norm_row(batch: int, side: int, channels: int) -> Row:
    """Both passes, with SiLU."""
    x, small, near_one = _operands("bf16", batch, side, channels, 3)

    def both_passes(norm: Callable[..., Any], dy: Any, *operands: Any) -> Any:
        y, pullback = jax.vjp(norm, *operands)
        y, dy = lax.optimization_barrier((y, dy))
        return y, *pullback(dy)

    def pytorch(torch: Any, dy: Any, *operands: Any) -> Any:
        with torch.enable_grad():
            x, scale, bias = operands = tuple(each.detach().requires_grad_() for each in operands)
            functions, terms = torch.nn.functional, (scale.to(x.dtype), bias.to(x.dtype))
            y = functions.silu(functions.group_norm(x.movedim(3, 1), _GROUPS, *terms, 1e-6))
            return y.movedim(1, 3).detach(), *torch.autograd.grad(y, operands, dy.movedim(3, 1))

    ours = functools.partial(lt.group_norm, num_groups=_GROUPS, activation="silu")
    return Row(
        f"group norm bf16 {'x'.join(map(str, x.shape))} and gradient",
        KINDS["bf16"],
        (x, x, near_one, small),
        0,
        functools.partial(both_passes, _flax_group_norm),
        functools.partial(both_passes, ours),
        pytorch,
        by_device=True,
        without_ffi="cuDNN has no group norm",
        reread_bytes=count_bytes([x]),
    )


def batch_norm_rows() -> list[Row]:
    return [
        *(training_row("bf16", *shape) for shape in _RESNET_50),
        *(training_row("bf16", *shape, adds=True) for shape in _SOME),
        *(training_row("bf16", *shape, axis=1) for shape in _SOME),
        training_row("f32", 14, 1024),
        *(inference_row("bf16", *shape) for shape in _SOME),
        inference_row("bf16", 14, 1024, axis=1),
        *(group_norm_row(*shape) for shape in ((16, 64, 320), (8, 256, 128), (16, 8, 1280))),
    ]
