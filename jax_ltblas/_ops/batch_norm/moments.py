"""The mean and variance of each channel, in plain JAX."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltblas._core.dtypes import scale_dtype
from jax_ltblas._core.jax_internals import explicit_sharding
from jax_ltblas._ops.batch_norm.norm import Axes, Moments, other_axes, spread

# The mean of one in n values lies within sqrt(n) deviations of the mean of all, whatever they are.
# That is near enough to shift them by.
_VALUES_A_SAMPLE = 512


def count_values(x: jax.Array, mask: jax.Array | None, axes: Axes) -> Any:
    """How many a channel has: a Python number where shapes tell."""
    reduced, dtype = other_axes(x.ndim, axes), scale_dtype(x.dtype)
    repeats = (x.shape[axis] for axis in reduced if mask is None or mask.shape[axis] == 1)
    factors = (n if isinstance(n, int) else jnp.asarray(n, dtype) for n in repeats)
    return math.prod(factors, start=1.0 if mask is None else mask.sum(reduced, dtype))


def at_least_one(count: Any) -> Any:
    return max(count, 1.0) if isinstance(count, float) else jnp.maximum(count, 1)


def average(values: jax.Array, mask: jax.Array | None, axes: Axes) -> jax.Array:
    """Zero for a channel with no values."""
    valid = values if mask is None else jnp.where(mask, values, 0)
    total = valid.sum(other_axes(values.ndim, axes))
    return total / at_least_one(count_values(values, mask, axes))


def centred(x: jax.Array, mean: jax.Array, axes: Axes) -> jax.Array:
    return x.astype(mean.dtype) - spread(mean, x, axes)


def is_spread_over_devices(x: jax.Array) -> bool:
    mesh = jax.typeof(x).sharding.mesh
    return any(size > 1 for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)


def batch_moments(x: jax.Array, mask: jax.Array | None, axes: Axes) -> Moments:
    """The mean square less the squared mean would cancel, so x is first moved near its mean."""
    has_mesh = is_spread_over_devices(x) or explicit_sharding(jax.typeof(x))
    if mask is None and isinstance(x.size, int) and x.size and not has_mesh:
        guess = _mean_of_samples(x, axes)
    else:
        guess = average(x.astype(scale_dtype(x.dtype)), mask, axes)
    values = centred(x, guess, axes)
    offset = average(values, mask, axes)
    return Moments(guess + offset, jnp.maximum(average(values**2, mask, axes) - offset**2, 0))


def _mean_of_samples(x: jax.Array, axes: Axes) -> jax.Array:
    """It costs no pass over x."""
    reduced = other_axes(x.ndim, axes)
    sizes = [x.shape[axis] for axis in reduced]
    count = math.prod(sizes)
    # An odd step, as a round one would find only the borders of images.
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
    # About the first, so that a constant channel gives its value exactly.
    return samples[0] + (samples - samples[:1]).mean(0)
