"""A quantisation's description, and its reference. The kernels take the same steps."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltblas._arrays import blocks
from jax_ltblas._arrays.blocks import Extents, Shape, scale_shape
from jax_ltblas._core.dtypes import F32, F64, I8, I32, I64, is_real_float


class Layout(NamedTuple):
    """One quantised copy of the input."""

    # The extents follow the order of the input's axes.
    extents: Extents
    # If this is true, the values and the scale have the columns' axes before the rows'.
    swapped: bool
    # If this is true, each block's largest magnitude is an operand, in the input's axis order.
    is_measured: bool = False
    # If this is true, x is first multiplied by weights along the copy's last group of axes.
    is_weighted: bool = False


@dataclasses.dataclass(frozen=True)
class Quantization:
    """`(x[*batch, *rows, *columns], *weights, *maxima) -> (values, scale)`, for each layout."""

    dtype: np.dtype
    batch_rank: int
    row_rank: int
    layouts: tuple[Layout, ...]
    # This is true once no device needs another's elements: see `Quantize.for_mesh`.
    is_for_mesh: bool = False

    def replace(self, **changes: Any) -> "Quantization":
        return dataclasses.replace(self, **changes)

    def groups(self, by_axis: Sequence[Any]) -> tuple[tuple[Any, ...], ...]:
        """Splits per-axis items into those of the batch, of the rows and of the columns."""
        items, columns = tuple(by_axis), self.batch_rank + self.row_rank
        return items[: self.batch_rank], items[self.batch_rank : columns], items[columns:]

    def ordered(self, by_axis: Sequence[Any], swapped: bool) -> tuple[Any, ...]:
        batch, rows, columns = self.groups(by_axis)
        return batch + columns + rows if swapped else batch + rows + columns

    def weighted_axes(self, rank: int) -> dict[int, tuple[int, ...]]:
        """Maps the index of each weighted layout to the axes of x that its weights have."""
        batch, rows, columns = self.groups(range(rank))
        return {
            index: batch + (rows if layout.swapped else columns)
            for index, layout in enumerate(self.layouts)
            if layout.is_weighted
        }

    def result_extents(self, layout: Layout) -> Extents:
        return self.ordered(layout.extents, layout.swapped)

    def result_shapes(self, shape: Shape) -> list[Shape]:
        shapes = []
        for layout in self.layouts:
            values = self.ordered(shape, layout.swapped)
            shapes += [values, scale_shape(values, self.result_extents(layout))]
        return shapes


def reference_quantize(
    x: jax.Array, *rest: jax.Array, quantization: Quantization
) -> list[jax.Array]:
    given, results = iter(rest), []
    for layout, values in zip(quantization.layouts, weighted(x, given, quantization), strict=True):
        largest = next(given) if layout.is_measured else block_maxima(values, layout.extents)
        results += _quantized(values, largest, layout, quantization)
    return results


def weighted(
    x: jax.Array, weights: Iterator[jax.Array], quantization: Quantization
) -> list[jax.Array]:
    """Gives the array that each layout quantises."""
    inputs = [x] * len(quantization.layouts)
    for index, axes in quantization.weighted_axes(x.ndim).items():
        inputs[index] = widened(x) * lax.broadcast_in_dim(next(weights), x.shape, axes)
    return inputs


def widened(x: jax.Array) -> jax.Array:
    if x.dtype in (F32, F64):
        return x
    # XLA would otherwise skip the rounding that made x, in some programs and not in others.
    return lax.reduce_precision(x.astype(F32), 8, jnp.finfo(x.dtype).nmant)


def bits_of(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, I64 if x.dtype == F64 else I32)


def block_maxima(x: jax.Array, extents: Extents) -> jax.Array:
    """Gives each block's largest magnitude, in f32 unless x is f64."""
    inner = {axis: extent for axis, extent in enumerate(extents) if extent and extent > 1}
    shared = [a for a, extent in enumerate(blocks.split_extents(extents, inner)) if extent is None]
    # As integers, magnitudes order NaN above infinity. A float maximum across GPUs can lose it.
    bits = bits_of(x := widened(x))
    magnitudes = bits & bits.dtype.type(np.iinfo(bits.dtype).max)
    largest = jnp.max(blocks.split_into_blocks(magnitudes, inner), shared, initial=0)
    return lax.bitcast_convert_type(largest, x.dtype)


def unless_too_small(maxima: jax.Array, dtype: np.dtype) -> jax.Array:
    """Puts NaN for each f64 maximum that no f32 scale takes to a normal number of `dtype`."""
    if maxima.dtype != F64:
        return maxima
    least = float(jnp.finfo(dtype).smallest_normal) if is_real_float(dtype) else 1
    is_small = maxima < least * float(np.finfo(F32).smallest_normal)
    # Only its bits tell a subnormal from zero, where XLA flushes those.
    return jnp.where(is_small & (bits_of(maxima) != 0), np.nan, maxima)


def narrowed(scale: jax.Array, dtype: np.dtype) -> jax.Array:
    """Rounds a scale before the values are. One that `dtype` cannot hold becomes NaN."""
    fits = scale <= float(jnp.finfo(dtype).max)
    # XLA may drop a conversion that a later one undoes, and with it the rounding.
    return lax.optimization_barrier(jnp.where(fits, scale, np.nan).astype(dtype))


def _reciprocal(x: jax.Array) -> jax.Array:
    """Rounds to nearest, as the kernels do. On a GPU, XLA's f32 division can be two units off."""
    rough = 1 / x
    if x.dtype == F64:
        return rough
    whole, inverse = (bits_of(each) & 0x7FFFFF | 0x800000 for each in (x, rough))
    # The exact product is a power of two, whose low 32 bits are zeros.
    twice_short = -2 * whole * inverse
    steps = sum(
        (twice_short > n * whole).astype(I32) - (twice_short < -n * whole).astype(I32)
        for n in (1, 3)
    )
    return jnp.where(jnp.isfinite(x), lax.bitcast_convert_type(bits_of(rough) + steps, F32), rough)


def _quantized(
    x: jax.Array, maxima: jax.Array, layout: Layout, quantization: Quantization
) -> list[jax.Array]:
    dtype = quantization.dtype
    limit = 127.0 if dtype == I8 else float(jnp.finfo(dtype).max)
    x, maxima = widened(x), unless_too_small(maxima, dtype)
    scale = jnp.maximum(maxima * (1 / limit), float(np.finfo(F32).smallest_normal))
    scale = jnp.where(jnp.isfinite(maxima), jnp.where(maxima == 0, 1, scale), np.nan)
    if x.dtype == F64:
        scale = narrowed(scale, F32)

    scaled = x * blocks.spread(_reciprocal(scale.astype(x.dtype)), x.shape, layout.extents)
    scaled = jnp.clip(scaled, -limit, limit)
    values = (jnp.round(scaled) if dtype == I8 else scaled).astype(dtype)

    order = quantization.ordered(range(x.ndim), layout.swapped)
    scale = lax.transpose(scale.reshape(blocks.block_counts(x.shape, layout.extents)), order)
    values = lax.transpose(values, order)
    shape = blocks.scale_shape(values.shape, quantization.result_extents(layout))
    # XLA may drop a conversion that a later one undoes, and with it the rounding.
    return [lax.optimization_barrier(values), scale.reshape(shape)]
