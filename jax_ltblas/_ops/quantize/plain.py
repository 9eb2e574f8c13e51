"""Quantising in plain JAX. The kernels in ffi/kernels take the same steps."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltblas._arrays import blocks
from jax_ltblas._arrays.blocks import Extents
from jax_ltblas._core.dtypes import F32, I8, I32
from jax_ltblas._ops.quantize.quantization import Layout, Quantization


def plain_quantize(x: jax.Array, *rest: jax.Array, quantization: Quantization) -> list[jax.Array]:
    given, results = iter(rest), []
    for layout, values in zip(quantization.layouts, weighted(x, given, quantization), strict=True):
        largest = next(given) if layout.is_measured else block_maxima(values, layout.extents)
        results += _quantized(values, largest, layout, quantization)
    return results


def weighted(
    x: jax.Array, weights: Iterator[jax.Array], quantization: Quantization
) -> list[jax.Array]:
    """What each layout quantises."""
    inputs = [x] * len(quantization.layouts)
    for index, axes in quantization.weighted_axes(x.ndim).items():
        inputs[index] = x.astype(F32) * lax.broadcast_in_dim(next(weights), x.shape, axes)
    return inputs


def block_maxima(x: jax.Array, extents: Extents) -> jax.Array:
    inner = {axis: extent for axis, extent in enumerate(extents) if extent and extent > 1}
    shared = [a for a, extent in enumerate(blocks.split_extents(extents, inner)) if extent is None]
    # As integers, magnitudes order NaN above infinity. A float maximum across GPUs can lose it.
    magnitudes = lax.bitcast_convert_type(x.astype(F32), I32) & np.int32(0x7FFFFFFF)
    largest = jnp.max(blocks.split_into_blocks(magnitudes, inner), shared, initial=0)
    return lax.bitcast_convert_type(largest, F32)


def _quantized(
    x: jax.Array, maxima: jax.Array, layout: Layout, quantization: Quantization
) -> list[jax.Array]:
    dtype = quantization.dtype
    limit = 127.0 if dtype == I8 else float(jnp.finfo(dtype).max)
    scale = jnp.maximum(maxima * np.float32(1 / limit), np.finfo(F32).smallest_normal)
    scale = jnp.where(jnp.isfinite(maxima), jnp.where(maxima == 0, 1, scale), np.nan)

    scaled = x.astype(F32) * blocks.spread(1 / scale, x.shape, layout.extents)
    scaled = jnp.clip(scaled, -limit, limit)
    values = (jnp.round(scaled) if dtype == I8 else scaled).astype(dtype)

    order = quantization.ordered(range(x.ndim), layout.swapped)
    scale = lax.transpose(scale.reshape(blocks.block_counts(x.shape, layout.extents)), order)
    values = lax.transpose(values, order)
    shape = blocks.scale_shape(values.shape, quantization.result_extents(layout))
    # XLA may drop a conversion that a later one undoes, and with it the rounding.
    return [lax.optimization_barrier(values), scale.reshape(shape)]
