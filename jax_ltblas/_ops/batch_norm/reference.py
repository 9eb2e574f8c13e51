"""Batch normalisation in plain JAX: its description, its moments and its two passes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltblas._arrays.blocks import round_up
from jax_ltblas._core.dtypes import BF16, F16, F32, scale_dtype
from jax_ltblas._core.jax_internals import align_varying_axes, explicit_sharding
from jax_ltblas._core.operands import is_spread_over_devices
from jax_ltblas._core.options import Options

Axes = tuple[int, ...]
Epilogue = Literal["none", "relu", "add_relu", "silu", "add_silu"]
Extra = Literal["Nothing", "Residual", "Result", "Bits"]

# The mean of one in n values lies within sqrt(n) deviations of the mean of all, whatever they are.
# That is near enough to shift them by.
_VALUES_A_SAMPLE = 512

# cuDNN adds a residual only to a multiple of this many channels.
ADD_CHANNEL_MULTIPLE = 4
# cuDNN takes no array that has this many elements.
ELEMENT_LIMIT = 2**31
_ROW_TILE, _CHANNEL_TILE, _EXTRA_BYTES = 32, 64, 1024


class Moments(NamedTuple):
    """The mean and variance of each channel."""

    mean: jax.Array
    var: jax.Array


# Pickles and exported programs hold the class's name, so they get the public one.
Moments.__module__ = "jax_ltblas"
jax.export.register_namedtuple_serialization(Moments, serialized_name="jax_ltblas.Moments")


class Shard(NamedTuple):
    """An axis of x that devices split."""

    axis: int
    device_axes: tuple[str, ...]
    whole_size: int


class Blend(NamedTuple):
    """The weights by which running moments take in a batch's."""

    running: float
    mean: float
    variance: float

    def __call__(self, running: Sequence[Any], batch: Sequence[Any]) -> list[jax.Array]:
        terms = zip(running, batch, (self.mean, self.variance), strict=True)
        return [self.running * old + weight * new for old, new, weight in terms]


@dataclasses.dataclass(frozen=True)
class Norm:
    # These axes of x make up the channels, in order. Per-channel arrays have just these.
    axes: Axes
    epsilon: float
    epilogue: Epilogue = "none"
    # This many neighbours on x's last axis, which is one of the channels', share their statistics.
    group_size: int = 1
    has_mask: bool = False
    # With this, a forward pass's last two operands are running moments, and its first two results
    # are their updates. That spares a small norm a launch.
    blend: Blend | None = None
    # This marks a step of a training pass. Between steps, sums can be exchanged.
    is_step: bool = False
    # A step's sums span these.
    shards: tuple[Shard, ...] = ()
    # If a backward pass may follow, the two passes are one problem.
    is_differentiated: bool = False
    # With this, the forward pass also gives a bit for each positive element of its result. They
    # have the axes of x up to this one, and then one for all the rest.
    packed_axis: int | None = None
    # This says whether the forward pass saves what cuDNN's fused backward pass needs.
    is_for_cudnn: bool = False
    # This says whether that would include a reserve space. Keys in tables say so too.
    could_reserve: bool = False
    # This says why no handler may run the normalisation.
    obstacle: str | None = None
    # This says whether a collective may hold a part of the GPU meanwhile.
    has_peers: bool = False

    def replace(self, **changes: Any) -> "Norm":
        return dataclasses.replace(self, **changes)

    @property
    def activation(self) -> str:
        return self.epilogue.removeprefix("add_")

    @property
    def has_residual(self) -> bool:
        return self.epilogue.startswith("add_")

    @property
    def has_bits(self) -> bool:
        return self.packed_axis is not None

    @property
    def has_reserve(self) -> bool:
        return self.is_for_cudnn and self.could_reserve

    @property
    def kept(self) -> Extra:
        """Says what a derivative needs beside x, to find the activation's slope."""
        if self.has_bits:
            return "Bits"
        if self.epilogue == "add_silu":
            return "Residual"
        needs_result = self.has_residual or (self.is_for_cudnn and self.epilogue == "relu")
        return "Result" if needs_result else "Nothing"


class Saved(NamedTuple):
    """What derivatives need of a forward pass. As operands, those that are None are left out."""

    x: jax.Array
    scale: jax.Array
    bias: jax.Array
    mean: jax.Array
    inverse_deviation: jax.Array
    # This is the array that `Norm.kept` names.
    kept: Any = None
    reserve: Any = None
    # The passes are lowered apart, maybe for other devices or under other tables, so the backward
    # one learns from this whether cuDNN wrote the reserve space. Mostly XLA sees a constant.
    is_written: Any = None

    @classmethod
    def of(cls, norm: Norm, operands: Sequence[jax.Array], results: Sequence[jax.Array]) -> "Saved":
        """Picks the saved arrays from a forward pass's operands and results."""
        (x, scale, bias, *residual), (y, mean, _, inverse, *more) = operands, results
        kept = {"Result": [y], "Residual": residual}.get(norm.kept, [])
        return cls(x, scale, bias, mean, inverse, *kept, *more)

    @property
    def operands(self) -> list[jax.Array]:
        return [each for each in self if each is not None]


def other_axes(rank: int, axes: Axes) -> Axes:
    return tuple(axis for axis in range(rank) if axis not in axes)


def spread(by_channel: jax.Array, x: jax.Array, axes: Axes) -> jax.Array:
    """Gives a per-channel array x's rank, so that it broadcasts."""
    return jnp.expand_dims(by_channel, other_axes(x.ndim, axes))


def count_values(x: jax.Array, mask: jax.Array | None, axes: Axes) -> Any:
    """Counts a channel's values, as a Python number where shapes tell."""
    reduced, dtype = other_axes(x.ndim, axes), scale_dtype(x.dtype)
    repeats = (x.shape[axis] for axis in reduced if mask is None or mask.shape[axis] == 1)
    factors = (n if isinstance(n, int) else jnp.asarray(n, dtype) for n in repeats)
    return math.prod(factors, start=1.0 if mask is None else mask.sum(reduced, dtype))


def at_least_one(count: Any) -> Any:
    return max(count, 1.0) if isinstance(count, float) else jnp.maximum(count, 1)


def average(values: jax.Array, mask: jax.Array | None, axes: Axes) -> jax.Array:
    """Averages each channel's values. A channel that has none gives zero."""
    valid = values if mask is None else jnp.where(mask, values, 0)
    total = valid.sum(other_axes(values.ndim, axes))
    return total / at_least_one(count_values(values, mask, axes))


def centred(x: jax.Array, mean: jax.Array, axes: Axes) -> jax.Array:
    return x.astype(mean.dtype) - spread(mean, x, axes)


def batch_moments(x: jax.Array, mask: jax.Array | None, axes: Axes) -> Moments:
    """Gives the moments of x, first shifted near its mean so that the variance does not cancel."""
    has_mesh = is_spread_over_devices(x) or explicit_sharding(jax.typeof(x))
    if mask is None and isinstance(x.size, int) and x.size and not has_mesh:
        guess = _mean_of_samples(x, axes)
    else:
        guess = average(x.astype(scale_dtype(x.dtype)), mask, axes)
    values = centred(x, guess, axes)
    offset = average(values, mask, axes)
    return Moments(guess + offset, jnp.maximum(average(values**2, mask, axes) - offset**2, 0))


def merged(
    parts: Moments, counts: Any, total: Callable[[jax.Array], jax.Array]
) -> tuple[Moments, jax.Array]:
    """Combines the moments and counts of the parts that `total` sums. They may differ in size."""
    counts = jnp.zeros_like(parts.mean) + counts
    count = total(counts)
    weight = counts / at_least_one(count)
    guess = total(weight * parts.mean)
    # An empty part's mean is zero, and its distance from the guess could overflow when squared.
    distance = jnp.where(weight > 0, parts.mean - guess, 0)
    offset, square = total(weight * distance), total(weight * (parts.var + distance**2))
    return Moments(guess + offset, jnp.maximum(square - offset**2, 0)), count


def group_total(by_channel: jax.Array, size: int) -> jax.Array:
    """Gives each channel the sum over its group of `size` neighbours."""
    if size == 1:
        return by_channel
    sharding = explicit_sharding(jax.typeof(by_channel))
    *outer, last = by_channel.shape
    whole = sharding and sharding.update(spec=jax.P(*sharding.spec[:-1], None, None))
    grouped = lax.reshape(by_channel, (*outer, last // size, size), out_sharding=whole)
    totals = jnp.zeros_like(grouped) + grouped.sum(-1, keepdims=True)
    return lax.reshape(totals, by_channel.shape, out_sharding=sharding)


def in_groups(moments: Moments, counts: Any, size: int) -> tuple[Moments, Any]:
    if size == 1:
        return moments, counts
    return merged(moments, counts, functools.partial(group_total, size=size))


def _mean_of_samples(x: jax.Array, axes: Axes) -> jax.Array:
    """Estimates the mean from a few values, which costs no pass over x."""
    reduced = other_axes(x.ndim, axes)
    sizes = [x.shape[axis] for axis in reduced]
    count = math.prod(sizes)
    # The step is odd, as a round one would find only the borders of images.
    places = np.arange(min(count, _VALUES_A_SAMPLE) // 4, count, _VALUES_A_SAMPLE - 3)
    indices = np.stack(np.unravel_index(places, sizes), -1) if sizes else np.zeros((1, 0))
    # If x turns out to be sharded, XLA moves whole images for a slice, but not for a gather.
    samples = lax.gather(
        x,
        np.minimum(indices, np.iinfo(np.int32).max).astype(np.int32),
        lax.GatherDimensionNumbers(tuple(range(1, 1 + len(axes))), reduced, reduced),
        [size if axis in axes else 1 for axis, size in enumerate(x.shape)],
        mode="promise_in_bounds",
    ).astype(scale_dtype(x.dtype))
    # Averaging about the first sample makes a constant channel give its value exactly.
    return samples[0] + (samples - samples[:1]).mean(0)


def tiled_size(rows: int, channels: int) -> int:
    """Counts the elements, rounded up as cuDNN's channels-last kernels round them."""
    return round_up(rows, _ROW_TILE) * round_up(channels, _CHANNEL_TILE)


def reserve_bytes(shape: Sequence[int], axes: Axes) -> int:
    """Sizes the reserve space as cuDNN 9.19 does. A version that wants more fuses no residual.

    With a residual, the space has a bit for each element that says where the ReLU was active. Its
    size is part of a traced program, so it is fixed before any GPU can be asked.
    """
    channels = math.prod(shape[axis] for axis in axes)
    return tiled_size(math.prod(shape) // channels, channels) // 8 + _EXTRA_BYTES


def wants_reserve(x: jax.Array, norm: Norm, options: Options) -> bool:
    if norm.epilogue != "add_relu" or x.dtype not in (F16, BF16, F32) or is_spread_over_devices(x):
        return False
    if not isinstance(x.size, int) or not 0 < x.size < ELEMENT_LIMIT:
        return False
    channels = math.prod(x.shape[axis] for axis in norm.axes)
    # Elsewhere XLA would run the pass, and carry a blank space that can be as large as x.
    could_win = x.ndim - 1 in norm.axes and channels >= _CHANNEL_TILE // 4
    is_forced = options.forces_handler or options.deterministic
    return channels % ADD_CHANNEL_MULTIPLE == 0 and (could_win or is_forced)


def for_derivative(norm: Norm, x: jax.Array, options: Options | None) -> Norm:
    """Settles what the forward pass saves."""
    if options is None or norm.is_differentiated:
        return norm
    is_for_cudnn = options.implementation == "ffi" and not norm.is_step and norm.group_size == 1
    has_bits = norm.epilogue == "add_relu" and not is_for_cudnn
    return norm.replace(
        is_differentiated=True,
        is_for_cudnn=is_for_cudnn,
        could_reserve=not norm.is_step and wants_reserve(x, norm, options),
        packed_axis=_packed_axis(x) if has_bits else None,
    )


def _packed_axis(x: jax.Array) -> int | None:
    """Finds the fewest last axes that fill whole bytes. No device may have only a part of them."""
    sharding = jax.typeof(x).sharding
    may_be_split = any(sharding.mesh.shape[axis] > 1 for axis in sharding.mesh.auto_axes)
    if may_be_split or not isinstance(x.size, int):
        return None
    axis = next((a for a in range(x.ndim)[::-1] if math.prod(x.shape[a:]) % 8 == 0), None)
    return None if axis is None or any(sharding.spec[axis:]) else axis


def bits_of(y: jax.Array, norm: Norm) -> list[jax.Array]:
    """Gives the bits of the positive elements, if `norm` has them."""
    if (axis := norm.packed_axis) is None:
        return []
    positive = (y > 0).reshape(*y.shape[:axis], math.prod(y.shape[axis:]) // 8, 8)
    return [(positive.astype(np.uint8) << _bit_places(axis)).sum(-1, np.uint8)]


def _bit_places(axis: int) -> np.ndarray:
    return np.arange(8, dtype=np.uint8).reshape(*[1] * (axis + 1), 8)


def blank_reserve(x: jax.Array, norm: Norm, shape: Sequence[int]) -> list[jax.Array]:
    """Gives a blank reserve space for an x of this shape and its unset flag, if `norm` has one."""
    if not norm.has_reserve:
        return []
    _, space = align_varying_axes(x, jnp.zeros(reserve_bytes(shape, norm.axes), jnp.uint8))
    return [space, jnp.zeros((), bool)]


def inverse_deviation(variance: jax.Array, norm: Norm) -> jax.Array:
    return lax.rsqrt(variance + norm.epsilon)


def _scaled(saved: Saved, norm: Norm) -> jax.Array:
    x, gain = saved.x, saved.scale * saved.inverse_deviation
    return centred(x, saved.mean, norm.axes) * spread(gain, x, norm.axes)


def _normalised(saved: Saved, norm: Norm) -> jax.Array:
    return _scaled(saved, norm) + spread(saved.bias, saved.x, norm.axes)


def apply_epilogue(norm: Norm, value: jax.Array, *residual: jax.Array) -> jax.Array:
    if norm.has_residual:
        value += residual[0].astype(value.dtype)
    if norm.activation == "silu":
        return jax.nn.silu(value)
    return jnp.maximum(value, 0) if norm.activation == "relu" else value


def through_activation(
    values: jax.Array, saved: Saved, norm: Norm, mask: jax.Array | None = None
) -> jax.Array:
    """Multiplies the values by the activation's slope."""
    if norm.epilogue == "none":
        return values
    if norm.kept == "Bits":
        bits = saved.kept[..., None] >> _bit_places(saved.kept.ndim - 1)
        return jnp.where((bits & 1).reshape(saved.x.shape) > 0, values, 0)
    if norm.epilogue == "add_relu":
        return jnp.where(saved.kept > 0, values, 0)
    # x is read in any case, so computing from it spares a pass over y.
    before = _normalised(saved, norm)
    if norm.epilogue == "relu":
        return jnp.where(before > 0, values, 0)
    if norm.has_residual:
        before += saved.kept.astype(before.dtype)
    if mask is not None:
        before = jnp.where(mask | jnp.isfinite(before), before, 0)
    gate = jax.nn.sigmoid(before)
    return values.astype(gate.dtype) * (gate + before * (gate - gate * gate))


def sound(saved: Saved, norm: Norm, mask: jax.Array | None) -> Saved:
    """Puts the mean in place of masked elements that are not finite, as zero times NaN is NaN."""
    if mask is None:
        return saved
    x, axes = saved.x, norm.axes
    normalised = centred(x, saved.mean, axes) * spread(saved.inverse_deviation, x, axes)
    is_sound = mask | jnp.isfinite(normalised)
    wide = x.astype(saved.mean.dtype)
    return saved._replace(x=jnp.where(is_sound, wide, spread(saved.mean, x, axes)))


def reference_inference(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    mean: jax.Array,
    variance: jax.Array,
    *residual: jax.Array,
    norm: Norm,
) -> list[jax.Array]:
    value = _normalised(Saved(x, scale, bias, mean, inverse_deviation(variance, norm)), norm)
    y = apply_epilogue(norm, value, *residual).astype(x.dtype)
    return [y, *bits_of(y, norm)]


def reference_forward(
    x: jax.Array, scale: jax.Array, bias: jax.Array, *residual: jax.Array, norm: Norm
) -> list[jax.Array]:
    """Gives y, the mean, the variance, the inverse deviation, and any bits or reserve and flag."""
    (mean, variance), _ = in_groups(batch_moments(x, None, norm.axes), 1.0, norm.group_size)
    y, *bits = reference_inference(x, scale, bias, mean, variance, *residual, norm=norm)
    if residual and norm.is_differentiated:
        # XLA would compute y again, from all of its operands, for each later block that has it as
        # a residual.
        y, *bits = lax.optimization_barrier((y, *bits))
    inverse = inverse_deviation(variance, norm)
    return [y, mean, variance, inverse, *bits, *blank_reserve(x, norm, x.shape)]


def blending(forward: Callable[..., Any], norm: Norm) -> Callable[..., Any]:
    """Adds any update of running moments to a forward pass that has none."""
    if (blend := norm.blend) is None:
        return forward

    def blended(*operands: jax.Array) -> list[jax.Array]:
        results = forward(*operands[:-2])
        running = (each.reshape(results[1].shape) for each in operands[-2:])
        return [*blend(list(running), results[1:3]), *results]

    return blended


def reference_backward(dy: jax.Array, *operands: jax.Array, norm: Norm) -> list[jax.Array]:
    """Gives the cotangents of the forward pass's operands from y's. `operands` are a `Saved`."""
    saved, axes = Saved(*operands), norm.axes
    x, inverse, reduced = saved.x, saved.inverse_deviation, other_axes(dy.ndim, axes)
    gain, offsets = saved.scale * inverse, centred(x, saved.mean, axes)
    if norm.epilogue == "relu":
        wide = dy.astype(gain.dtype)
        active = through_activation(wide, saved, norm)
        # This restates the test above, as XLA would write a test that is used twice to memory.
        is_active = _scaled(saved, norm) > spread(-saved.bias, x, axes)
        direct = jnp.where(is_active, wide * spread(gain, x, axes), 0)
    else:
        dy = through_activation(dy, saved, norm)
        active = dy.astype(gain.dtype)
        direct = active * spread(gain, x, axes)
    dbias, dscale = active.sum(reduced), (active * offsets).sum(reduced) * inverse
    shift, slope = (spread(each, x, axes) for each in shift_and_slope(dscale, dbias, saved, norm))
    dx = (direct + shift + offsets * slope).astype(x.dtype)
    return [dx, dscale, dbias, dy.astype(x.dtype)] if norm.has_residual else [dx, dscale, dbias]


def shift_and_slope(
    dscale: jax.Array, dbias: jax.Array, saved: Saved, norm: Norm
) -> list[jax.Array]:
    """Through the moments, x's cotangent gains `shift + slope * (x - mean)`."""
    inverse, size = saved.inverse_deviation, norm.group_size
    count = at_least_one(count_values(saved.x, None, norm.axes)) * size
    terms = dbias, dscale * inverse
    return [-group_total(saved.scale * inverse * each, size) / count for each in terms]
