"""Runs each pass and step of a normalisation on norm.cu."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ltblas._autotune.candidates import Verdict
from jax_ltblas._core.dtypes import BF16, F16, F32
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._ops.batch_norm.problem import NormProblem
from jax_ltblas._ops.batch_norm.reference import Saved, bits_of, blank_reserve
from jax_ltblas._ops.batch_norm.tiles import Pass, Tiling, View, tilings_for
from jax_ltblas._runtime.target import Target

Arrays = Sequence[jax.Array]

# The kernel counts rows, channels and a channel's packs in 32 bits.
_COUNT_LIMIT = 2**31 - 2**20
_FEW_VALUES = 16


def _axis_runs(problem: NormProblem) -> list[list[int]]:
    """Gives the axes that make up each of a `View`'s four."""
    long_axes = (axis for axis, size in enumerate(problem.shape) if size != 1)
    runs = [list(run) for _, run in itertools.groupby(long_axes, problem.norm.axes.__contains__)]
    if len(runs) < 2 and not (runs and runs[0][0] in problem.norm.axes):
        runs.append([])
    elif runs[-1][0] not in problem.norm.axes:
        runs, extent = runs[:-1], runs[-1]
        return [*[[]] * (3 - len(runs)), *runs, extent]
    return [*[[]] * (3 - len(runs)), *runs, []]


def view_of(problem: NormProblem) -> View:
    """Raises UnsupportedError if the kernel cannot take the problem."""
    if problem.dtype not in (F16, BF16, F32):
        raise UnsupportedError(f"our kernel has no batch norm for {problem.dtype}")
    if len(runs := _axis_runs(problem)) > 4:
        raise UnsupportedError("its channels' axes lie among the others in a way that needs a copy")
    if max(problem.rows, problem.channels) >= _COUNT_LIMIT:
        raise UnsupportedError("our kernel takes under 2**31 channels, and as few values of each")
    batch, rows, channels, extent = (math.prod(problem.shape[a] for a in run) for run in runs)
    group_size = 1 if problem.norm.is_step else problem.norm.group_size
    return View(batch, rows, channels, extent, problem.dtype, group_size)


def tilings(problem: NormProblem, target: Target) -> list[Tiling]:
    """Lists tilings, the likeliest first. Raises UnsupportedError if there is none."""
    view = view_of(problem)
    if not (found := tilings_for(view, problem.norm.has_bits, target.multiprocessors)):
        raise UnsupportedError(f"a group of {view.group_size} channels is wider than any tile")
    return found


def judge(problem: NormProblem, tiling: Tiling, target: Target) -> Verdict:
    if not problem.is_training and not problem.norm.is_step:
        return Verdict(False, "XLA's one pass is as fast, and fuses with its neighbours")
    if tiling.wastes_blocks(target.multiprocessors, waves=2):
        return Verdict(False, "with so many channels of so few values, XLA is as fast")
    if problem.rows * tiling.view.group_size <= _FEW_VALUES and not problem.norm.is_step:
        return Verdict(False, "XLA sums so few values a channel inside its other kernels")
    return Verdict(True, "our kernel comes nearer to the memory's bandwidth, in fewer launches")


def _pass(problem: NormProblem, tiling: Tiling, mask: Any = None, **arrays: Any) -> Pass:
    norm = problem.norm
    if mask is not None:
        mask = mask.reshape(mask.shape if norm.shards else problem.mask_shape)
        channel_axes = _axis_runs(problem)[2]
        is_shared = all(mask.shape[axis] == 1 for axis in channel_axes)
        shape = [1 if is_shared and a in channel_axes else n for a, n in enumerate(problem.shape)]
        mask = jnp.broadcast_to(mask, shape)
    activation = {"none": "Identity", "relu": "Relu", "silu": "Silu"}[norm.activation]
    return Pass(tiling, mask=mask, activation=activation, epsilon=norm.epsilon, **arrays)


def _normalised(
    problem: NormProblem, tiling: Tiling, residual: Arrays, **arrays: Any
) -> tuple[jax.Array, Arrays, Arrays]:
    """Gives y, any bits and any totals."""
    writes_bits = problem.norm.has_bits and tiling.has_whole_bytes
    if residual:
        arrays |= {"extra": residual[0], "extra_kind": "Bits" if writes_bits else "Residual"}
    source: Any = "Totals" if "mean" in arrays else "Elements"
    y, *rest = _pass(problem, tiling, **arrays).run(source, "Elements")
    return (y, rest[:1], rest[1:]) if writes_bits else (y, bits_of(y, problem.norm), rest)


def inference(problem: NormProblem, tiling: Tiling, *operands: jax.Array) -> Arrays:
    arrays = dict(zip(("x", "scale", "bias", "mean", "spread"), operands, strict=False))
    y, bits, _ = _normalised(problem, tiling, operands[5:], **arrays)
    return [y.reshape(problem.shape), *bits]


def forward(problem: NormProblem, tiling: Tiling, *operands: jax.Array) -> Arrays:
    norm, (x, scale, bias, *rest) = problem.norm, operands
    residual, running = rest[: norm.has_residual], rest[norm.has_residual :]
    y, bits, totals = _normalised(
        problem, tiling, residual, x=x, scale=scale, bias=bias, running=running, blend=norm.blend
    )
    mean, variance, inverse, *updated = _by_channel(problem, totals)
    reserve = blank_reserve(x, norm, problem.shape)
    return [*updated, y.reshape(problem.shape), mean, variance, inverse, *bits, *reserve]


def moments(problem: NormProblem, tiling: Tiling, x: jax.Array, *mask: jax.Array) -> Arrays:
    return _by_channel(problem, _pass(problem, tiling, *mask, x=x).run("Elements", "Totals"))


def _backward_pass(
    problem: NormProblem, tiling: Tiling, dy: jax.Array, operands: Arrays, **arrays: Any
) -> Pass:
    norm = problem.norm
    mask, saved = operands[: norm.has_mask], Saved(*operands[norm.has_mask :])
    if norm.has_residual:
        arrays |= {"extra": saved.kept, "extra_kind": norm.kept}
    arrays |= dict(zip(("x", "scale", "bias", "mean", "spread"), saved, strict=False))
    return _pass(problem, tiling, *mask, dy=dy, **arrays)


def backward(problem: NormProblem, tiling: Tiling, dy: jax.Array, *saved: jax.Array) -> Arrays:
    return backward_of_sum(problem, tiling, dy, None, *saved)


def backward_of_sum(
    problem: NormProblem, tiling: Tiling, dy: jax.Array, addend: Any, *saved: jax.Array
) -> Arrays:
    whole = _backward_pass(problem, tiling, dy, saved, addend=addend)
    *like_x, dscale, dbias = whole.run("Elements", "Elements")
    dx, *dresidual = (each.reshape(problem.shape) for each in like_x)
    return [dx, *_by_channel(problem, [dscale, dbias]), *dresidual]


def sums(problem: NormProblem, tiling: Tiling, dy: jax.Array, *operands: jax.Array) -> Arrays:
    totals = _backward_pass(problem, tiling, dy, operands).run("Elements", "Totals")
    return _by_channel(problem, totals)


def cotangent(problem: NormProblem, tiling: Tiling, dy: jax.Array, *operands: jax.Array) -> Arrays:
    shift, slope, *rest = operands
    whole = _backward_pass(problem, tiling, dy, rest, shift=shift, slope=slope)
    return [each.reshape(problem.shape) for each in whole.run("Totals", "Elements")]


def _by_channel(problem: NormProblem, totals: Arrays) -> list[jax.Array]:
    return [each.reshape(problem.channel_shape) for each in totals]
